"""What a kind of store must provide. Everything above this interface is the same for all kinds."""

import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from math import gcd
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diskreplay.errors import CorruptStore, InvalidInput, NotFound, StorageError
from diskreplay.storage import disk
from diskreplay.storage.manifest import Array, Field, Manifest, Part

CHUNK_BYTES = 64 << 20
ALIGNMENT = 16 << 10
"""Chunks of narrow rows are a multiple of this, the larger of the common page sizes, so that they map side by side."""
WIDE = 4096
"""Rows of at least this many bytes are read with `preadv`: as fast as a map, and it grows no page tables."""
_REMEDY = " Restore it from a copy, or keep the intact episodes with: diskreplay verify STORE --repair"


class Extent(NamedTuple):
    """Consecutive rows of an array that lie one after another in a file."""

    path: str
    inode: int
    offset: int
    """Where in the file row `first` starts or, in a compressed shard, its index entry."""
    first: int
    stop: int
    """The extent has room for the rows before this one."""
    present: int
    """The file reaches to this row now. It may grow."""
    codec: str = "raw"


class Backend(ABC):
    """The files of one store.

    One thread at a time calls the methods that write. `read`, `is_current`, `is_claimed` and `extents` may be called
    meanwhile from another, and from a forked child.
    """

    evicts = True
    """Whether `capacity`, `clear` and `compress` are on offer."""
    chunk_bytes = CHUNK_BYTES

    def __init__(self, path: Path):
        self.path = path
        self._uid: str | None = None

    @abstractmethod
    def prepare(self, manifest: Manifest) -> None:
        """Get ready to write. If there is no store yet, make an empty one with this manifest, atomically."""

    def read(self) -> Manifest:
        """Return the latest published manifest, unless the path has come to hold another store."""
        manifest = self._read()
        self._uid = self._uid or manifest.uid
        if manifest.uid != self._uid:
            raise replaced(self.path)
        return manifest

    @abstractmethod
    def _read(self) -> Manifest: ...

    @abstractmethod
    def is_current(self, manifest: Manifest) -> bool:
        """Whether nothing was published after `manifest`. Called for every batch."""

    @abstractmethod
    def extents(self, part: Part, name: str, rows: range) -> list[Extent]:
        """Return, in order, the extents that hold `rows`. Raise `CorruptStore` if one is missing or short."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Keep other writers from publishing. Held around `publish`, `claim`, `evict`, `tidy` and `sweep`."""

    def importing(self) -> AbstractContextManager[None]:
        """Keep other writers, if there can be any, from importing: each has to know what the last one brought in."""
        return nullcontext()

    @abstractmethod
    def publish(self, manifest: Manifest) -> None:
        """Make `manifest` the latest, atomically and durably, and set its stamp."""

    @abstractmethod
    def claim(self, number: int) -> bool:
        """Become the writer of a part, which may be new, until `release` or death. False if it has one."""

    @abstractmethod
    def release(self, number: int) -> None: ...

    @abstractmethod
    def is_claimed(self, number: int) -> bool:
        """Whether a living writer, this one included, has the part."""

    def plan(self, part: Part, space: str, row: Field, capacity: int | None) -> Array:
        """Lay out a new array of `part`. A ring gets smaller chunks, since it frees its space a chunk at a time."""
        size = min(CHUNK_BYTES, self.chunk_bytes)
        if capacity and not part.expert:
            size = min(size, max(capacity * row.nbytes // (8 if space in ("steps", "observations") else 512), 1 << 16))
        unit = 1 if row.nbytes >= WIDE else ALIGNMENT // gcd(ALIGNMENT, row.nbytes)
        return Array(space, row, max(1, size // row.nbytes // unit) * unit, part.stop[space])

    @abstractmethod
    def write(self, part: Part, name: str, first: int, rows: np.ndarray) -> None:
        """Write contiguous `rows` past the committed ones. After a failure the same write comes again."""

    @abstractmethod
    def sync(self) -> None:
        """Make everything written so far durable."""

    @abstractmethod
    def evict(self, before: Part, after: Part) -> None:
        """Free the space of rows that a published manifest no longer keeps."""

    @abstractmethod
    def tidy(self, part: Part) -> None:
        """Durably make a claimed part just what `part` says: no uncommitted leftovers, and plain to other readers."""

    @abstractmethod
    def sweep(self, manifest: Manifest) -> None:
        """Remove the parts that `manifest` does not list and nobody has claimed."""

    @abstractmethod
    def close(self) -> None:
        """Give up every claim and descriptor. Writes nothing."""

    def read_rows(self, part: Part, name: str, rows: range) -> np.ndarray:
        """Read a few committed rows of a raw array, without mapping it."""
        row = part.arrays[name].row
        content = bytearray()
        for extent in self.extents(part, name, rows):
            first, stop = max(rows.start, extent.first), min(rows.stop, extent.stop)
            try:
                with disk.opened(extent.path) as file:
                    offset = extent.offset + (first - extent.first) * row.nbytes
                    content += os.pread(file, (stop - first) * row.nbytes, offset)
            except FileNotFoundError:
                raise damaged(extent.path, "is missing") from None
        return np.frombuffer(content, row.dtype).reshape(len(rows), *row.shape)


def absent(path: Path) -> NotFound:
    return NotFound(f'{path}: no store is there. Check the path, or make one with diskreplay import or with mode "a".')


def replaced(path: Path) -> StorageError:
    return StorageError(f"{path} was replaced by another store while it was open. Open it again.")


def foreign(path: Path) -> InvalidInput:
    return InvalidInput(
        f"{path} is not a diskreplay store, and was left as it is. "
        f"To make one from it, run: diskreplay import {path} STORE"
    )


def damaged(file: Path | str, cause: str) -> CorruptStore:
    return CorruptStore(f"{file} {cause}.{_REMEDY}")


def without_remedy(error: CorruptStore) -> str:
    """Just what `damaged` found."""
    return str(error).removesuffix(_REMEDY)
