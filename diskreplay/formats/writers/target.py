"""Which paths an export may write or replace."""

import json
from pathlib import Path

from diskreplay.errors import AlreadyExists, InvalidInput
from diskreplay.formats.readers.lerobot_metadata import OUR_FILE, OWN_FOLDERS
from diskreplay.formats.sidecar.export_files import reopen
from diskreplay.storage.kinds import is_store


def check_target(out: Path, force: bool) -> None:
    """Refuse a target that must not be replaced. Even `force` only replaces a file or an earlier export's folder."""
    for place in (out, *out.parents):
        if is_store(place):
            where = "is a store" if place == out else f"is inside the store {place}"
            raise InvalidInput(f"{out} {where}, which an export never changes. Choose another name.")
    if not out.exists():
        return
    if out.is_dir() and not any(out.iterdir()):
        return
    if not (out.is_file() or (out.is_dir() and _is_only_an_export(out))):
        raise AlreadyExists(f"{out} exists and is neither a plain file nor an earlier export. Choose another name.")
    if not force:
        raise AlreadyExists(f"{out} already exists. Choose another name, or replace it with --force (force=True).")


def _is_only_an_export(folder: Path) -> bool:
    if (folder / OUR_FILE).is_file():
        return _is_only_our_lerobot(folder)
    export = reopen(folder)
    return export is not None and all(
        entry.name.startswith(".") or any(entry.match(pattern) for pattern in export.ENTRIES)
        for entry in folder.iterdir()
    )


def _is_only_our_lerobot(folder: Path) -> bool:
    """LeRobot can record more episodes into an export, or score it, and those are nowhere else."""
    try:
        ours = json.loads((folder / OUR_FILE).read_bytes())
        has_grown = len(ours["episodes"]) != json.loads((folder / "meta/info.json").read_bytes())["total_episodes"]
    except (OSError, ValueError, LookupError, TypeError):
        return False
    tops = [top for top in folder.iterdir() if not top.name.startswith(".") and top.name not in OWN_FOLDERS]
    beside = {path.relative_to(folder).as_posix() for top in tops for path in (top, *top.rglob("*"))}
    return not has_grown and beside.issubset(ours.get("files", ()))
