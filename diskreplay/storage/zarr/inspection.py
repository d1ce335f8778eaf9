"""Looking over the files of a Zarr store that may be damaged: its manifest, chunk sizes and Zarr's own documents."""

import json
from pathlib import Path
from typing import Any

from diskreplay.errors import CorruptStore
from diskreplay.storage.inspection import Inspection, no_spare
from diskreplay.storage.manifest import Manifest, Part
from diskreplay.storage.messages import without_remedy
from diskreplay.storage.read.source import LocalFiles
from diskreplay.storage.read.stored_commit import Finding, StoredCommit, counting_as_damage
from diskreplay.storage.zarr.commit import ZarrCommit
from diskreplay.storage.zarr.metadata import GROUP, METADATA, SPARE, part_documents
from diskreplay.storage.zarr.reader import ZarrReader

_KEYS_OF_OTHER_PROGRAMS = ("attributes", "consolidated_metadata")


def inspect(reader: ZarrReader) -> Inspection:
    """See `Backend.inspect`."""
    problems = []
    try:
        manifest = reader.read()
    except CorruptStore:
        manifest = _spare_manifest(reader.path)
        problems.append(f"{reader.path} has a damaged manifest. Its spare, from when it was last closed, is used.")
    commit = ZarrCommit(LocalFiles(reader.path, keep_open=False), manifest, b"", tolerant=True)

    wrong_documents: list[Path] = []
    for part in manifest.groups():
        for name in part.arrays:
            _check_chunks(reader, commit, part, name)
        wrong_documents += [] if manifest.tag else _wrong_documents(reader, part)
    for path in dict.fromkeys(wrong_documents):
        problems.append(f"{path} is missing or damaged, so Zarr cannot read it.")
    return Inspection(commit, problems)


def _spare_manifest(store: Path) -> Manifest:
    try:
        document = json.loads((store / SPARE).read_bytes())
        return Manifest.from_json(document["attributes"]["spare"], store)
    except (OSError, ValueError, LookupError, TypeError):
        raise no_spare(store) from None


def _check_chunks(reader: ZarrReader, commit: StoredCommit, part: Part, name: str) -> None:
    """Note each chunk of an array that is missing or short."""
    array = part.arrays[name]
    kept = part.rows(array)
    for extent in commit.extents(part, name, kept):
        path = commit.source.spell(extent.path)
        try:
            with counting_as_damage(path):
                reader.extents(part, name, range(max(kept.start, extent.first), extent.present))
        except CorruptStore as error:
            commit.findings[path] = Finding(without_remedy(error), part.number, array.space, extent.present)


def _wrong_documents(reader: ZarrReader, part: Part) -> list[Path]:
    """Zarr's own documents are only up to date while a part has no writer."""
    if part.writing:
        return []
    expected = {METADATA: GROUP, SPARE: GROUP, **part_documents(part)}
    wrong = [reader.path / file for file, content in expected.items() if _differs(reader.path / file, content, part)]
    if wrong and _has_changed(reader, part):
        return []
    return wrong


def _differs(path: Path, expected: dict[str, Any], part: Part) -> bool:
    """The arrays of a sealed group may go on past the rows that count."""
    found = read_document(path)
    if found and part.sealed:
        found |= {name: expected[name] for name in ("shape", "chunk_grid") if name in expected and name in found}
    return found != expected


def _has_changed(reader: ZarrReader, part: Part) -> bool:
    """Whether a writer has taken the part since it was read."""
    try:
        return part not in reader.read().groups()
    except CorruptStore:
        return False  # No writer gets past a damaged manifest.


def read_document(path: Path) -> dict[str, Any] | None:
    """A Zarr document without the keys that other programs may add, or None if it cannot be read."""
    try:
        with counting_as_damage(str(path)):
            document = json.loads(path.read_bytes())
        return {name: value for name, value in document.items() if name not in _KEYS_OF_OTHER_PROGRAMS}
    except (CorruptStore, ValueError, AttributeError):
        return None
