"""Giving a store, or a part of one, a second name."""

from pathlib import Path

from diskreplay.storage import disk
from diskreplay.storage.roster import PASSING_FILES


def mirror(source: Path, target: Path) -> None:
    """Make `target` hold what a file or a folder does, through hard links where that works.

    Writers' locks are left out. All is durable on return but the name `target` itself.
    """
    if source.is_dir():
        disk.make_folder(target)
        for child in sorted(source.iterdir()):
            if not child.name.startswith(PASSING_FILES):
                mirror(child, target / child.name)
        disk.sync_path(target)
        return
    disk.remove(target)
    try:
        disk.link(source, target)
    except OSError:  # It is on another file system, or on one without links.
        size = source.stat().st_size
        disk.copy(source, target, size, size)
