"""The names under which the cache keeps a store's chunks. A name must never come to stand for other bytes.

Within one history of a part, a chunk's bytes follow from its array and its rows. But a store can be copied, appended to
in two places and uploaded from each in turn. So the cache gives each history that it meets a random name, and keeps
that name for as long as each commit that it sees continues the last one.
"""

import json
import secrets
from contextlib import suppress
from pathlib import Path

import xxhash

from diskreplay.storage import disk
from diskreplay.storage.descent import Ancestry, Marks, continues, descends, noted_ancestry
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.remote.disk_cache import DiskCache, on_disk

_ATTEMPTS = 5


def store_key(commit: StoredCommit) -> str:
    """How the names of all the store's files in the cache start."""
    manifest = commit.manifest
    tag = [manifest.tag, manifest.tags_made] if manifest.tag else []
    return xxhash.xxh3_64_hexdigest(json.dumps([commit.source.name, manifest.uid, *tag]).encode())


def history_names(cache: DiskCache, commit: StoredCommit, marks: Marks) -> dict[int, str]:
    """Name the history of each part, as every other user of the cache does."""
    path = cache.folder / f"{store_key(commit)}.history"
    ancestry = noted_ancestry(commit)
    with suppress(OSError):
        for _ in range(_ATTEMPTS):
            before = _content_of(path)
            saved_marks, saved_ancestry, names = _parse(before)
            if ancestry and saved_ancestry and not descends(ancestry, saved_ancestry):
                names = {}
            moved = {part: mark for part, mark in saved_marks.items() if part in marks and mark != marks[part]}
            lost = {str(number) for number, same in continues(commit, moved).items() if not same}
            names = {part: names[part] if part in names.keys() - lost else secrets.token_hex(8) for part in marks}
            after = json.dumps({"marks": marks, "ancestry": ancestry, "names": names}, sort_keys=True).encode()
            if after == before or _replace(cache, path, before, after):
                return {int(part): name for part, name in names.items()}
    return {int(part): secrets.token_hex(8) for part in marks}


def _content_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _parse(content: bytes) -> tuple[Marks, Ancestry, dict[str, str]]:
    try:
        saved = json.loads(content)
        return {part: tuple(mark) for part, mark in saved["marks"].items()}, saved["ancestry"], saved["names"]
    except (ValueError, KeyError):  # there is none yet, or it is torn, or from another release
        return {}, [], {}


def _replace(cache: DiskCache, path: Path, before: bytes, after: bytes) -> bool:
    """Write the file, unless another process has written it since `before` was read."""
    with cache.locked():
        if _content_of(path) != before or not cache.make_room(on_disk(len(after)) - on_disk(len(before))):
            return False
        with path.open("wb") as file:
            file.write(after)
            file.flush()
            disk.sync(file.fileno())  # else a power cut could bring back marks that the cached chunks have outgrown
        return True
