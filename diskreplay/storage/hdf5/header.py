"""The fixed places at the start of an HDF5 store, which lead to everything else without libhdf5."""

import json
import os
from pathlib import Path
from struct import Struct
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from diskreplay.errors import CorruptStore
from diskreplay.storage.hdf5.objects import superblock
from diskreplay.storage.manifest import damaged_manifest
from diskreplay.storage.messages import foreign

SIGNATURE = b"diskreplay store"
CURRENT = 112
"""The byte after the superblock and the signature. It says whether the HDF5 objects show the latest commit."""
FIRST, SECOND = 4096, 8192
"""The two copies of the head. Each has a disk block to itself, so a torn write cannot spoil both."""
SIZE = 12288
_HEAD = Struct("<16s16Q")
_LENGTH = _HEAD.size + 8


class Slots(NamedTuple):
    """Where a document is, and a spare place for its next version."""

    offset: int = 0
    room: int = 0
    size: int = 0
    checksum: int = 0
    spare_offset: int = 0
    spare_room: int = 0

    def read(self, descriptor: int) -> bytes | None:
        """Return the document, or None if the place holds something else."""
        content = os.pread(descriptor, self.size, self.offset)
        return content if checksum(content) == self.checksum else None

    def swapped(self, content: bytes) -> "Slots":
        """The slots once `content` is in the spare place."""
        return Slots(self.spare_offset, self.spare_room, len(content), checksum(content), self.offset, self.room)


class Head(NamedTuple):
    """One commit."""

    serial: int = 0
    end: int = SIZE
    """The size of the file. What lies beyond it was never committed."""
    root: int = 0
    """The address of the root group, which is one of `objects`."""
    current: int = 0
    """1 if `objects` were made from `state`, and 0 if from an earlier one."""
    state: Slots = Slots()
    """JSON: the manifest, and each array's extents."""
    objects: Slots = Slots()

    def places(self) -> dict[int, bytes]:
        """What the fixed places hold, in the order they are written."""
        copy = _sealed(
            _HEAD.pack(SIGNATURE, self.serial, self.end, self.root, self.current, *self.state, *self.objects)
        )
        return {FIRST: copy, SECOND: copy, 0: superblock(self.root, self.end) + SIGNATURE + bytes([self.current])}


def first_copy(descriptor: int) -> bytes:
    """Bytes that change with every commit."""
    return os.pread(descriptor, _LENGTH, FIRST)


def latest_head(start: bytes) -> Head | None:
    """Return the first intact copy of the head in a file's first `SIZE` bytes."""
    for place in (FIRST, SECOND):
        copy = start[place : place + _LENGTH]
        if copy == _sealed(copy[:-8]):
            return _decode(copy)
    return None


def read_state(descriptor: int, path: Path, *, whole: bool = True) -> tuple[Head, Any, bytes]:
    """Return the latest head, its state, and `first_copy` as it was. A writer may be at work meanwhile.

    Unless `whole`, the file may have lost its end.
    """
    seen = None
    while True:
        start = os.pread(descriptor, SECOND + _LENGTH, 0)
        if start == seen:
            break  # No commit came between the two tries, so the fault is in the file.
        seen = start
        head = latest_head(start)
        if head is None:
            continue
        size = os.fstat(descriptor).st_size
        if whole and size < head.end:
            raise _truncated(path, f"{size:,} bytes of {head.end:,}")
        state = head.state.read(descriptor)
        if state:
            return head, json.loads(state), start[FIRST : FIRST + _LENGTH]
    if not any(start.startswith(SIGNATURE, place) for place in (CURRENT - len(SIGNATURE), FIRST, SECOND)):
        raise foreign(path)
    if len(start) < SECOND + _LENGTH:
        raise _truncated(path, f"{len(start):,} bytes")
    raise damaged_manifest(path, "its checksum does not match")


def _decode(copy: bytes) -> Head:
    _, serial, end, root, current, *slots = _HEAD.unpack_from(copy)
    return Head(serial, end, root, current, Slots(*slots[:6]), Slots(*slots[6:]))


def _sealed(content: bytes) -> bytes:
    return content + checksum(content).to_bytes(8, "little")


def _truncated(path: Path, size: str) -> CorruptStore:
    return CorruptStore(f"{path} is truncated: it has only {size}. Copy it again from the original, or from a backup.")
