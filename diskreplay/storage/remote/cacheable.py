"""A commit's chunks, as the cache sees them: each is some bytes that never change, counted from 0."""

import os
from typing import NamedTuple

import xxhash

from diskreplay.errors import CorruptStore
from diskreplay.storage import disk
from diskreplay.storage.codecs.by_name import RAW
from diskreplay.storage.layout import WIDE, Extent
from diskreplay.storage.manifest import Part
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.zarr import shard


class Chunk(NamedTuple):
    part: Part
    array: str
    extent: Extent
    """Its `path` names the chunk in this commit, and its `present` is where the committed rows stop."""
    file: str
    base: int
    """Where in `file` it starts. In an HDF5 store, all chunks lie in one file."""

    @property
    def rows(self) -> int:
        return self.extent.present - self.extent.first

    @property
    def width(self) -> int:
        """The bytes in a decoded row."""
        return self.part.arrays[self.array].row.nbytes

    @property
    def size(self) -> int | None:
        """None for a shard, whose size only its last index entry tells."""
        return self.rows * self.width if self.extent.codec == RAW else None

    @property
    def narrow_bytes(self) -> int:
        """How much of it, from the start, is read a few bytes at a time: narrow rows, or a shard's index."""
        if self.extent.codec != RAW:
            return self.extent.offset + self.rows * shard.ENTRY.size
        return self.rows * self.width if self.width < WIDE else 0

    @property
    def unused_share(self) -> float:
        """The share of its rows that nobody reads, since they are evicted or were never written."""
        return (self.first_kept(self.part) - self.extent.first) / self.rows

    def first_kept(self, part: Part) -> int:
        """Its first row that is not evicted, in some state of its part. A copy may have zeros before that."""
        return max(part.rows(self.part.arrays[self.array]).start, self.extent.first)

    def fits(self, path: str) -> bool:
        """Whether a local file is long enough to hold it. Reading a map past a file's end would kill the process."""
        if self.size is not None:
            return os.stat(path).st_size >= self.size
        with disk.opened(path) as file:
            try:
                shard.size(file, path, self.part.arrays[self.array], self.extent.present)
            except CorruptStore:
                return False
        return True

    def key(self, history: str) -> str:
        """A name for its bytes, given that of its part's history."""
        rows = self.extent.first, self.first_kept(self.part), self.extent.present
        identity = history, self.array, self.part.arrays[self.array], rows
        return xxhash.xxh3_128_hexdigest(repr(identity).encode())


def chunks_of(commit: StoredCommit, part: Part, name: str) -> list[Chunk]:
    """The chunks that hold the kept rows of one array, in order."""
    rows = part.rows(part.arrays[name])
    chunks = []
    for extent in commit.extents(part, name, rows):
        base = extent.offset if extent.codec == RAW else 0
        own = extent._replace(
            path=extent.path or f"@{base}",
            offset=extent.offset - base,
            present=min(extent.present, rows.stop),
        )
        chunks.append(Chunk(part, name, own, extent.path, base))
    return chunks
