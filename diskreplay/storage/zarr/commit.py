"""One commit of a Zarr store: its rows, and its files as a copy needs them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from diskreplay.errors import StorageError
from diskreplay.storage.codecs.by_name import RAW, is_lossy
from diskreplay.storage.held_chunks import Ranges, by_number, envelope, joined
from diskreplay.storage.history import groups_of_versions
from diskreplay.storage.layout import Extent
from diskreplay.storage.manifest import Part, PartArray
from diskreplay.storage.messages import not_a_store
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.read.stored_commit import StoredCommit, check_names
from diskreplay.storage.zarr import shard
from diskreplay.storage.zarr.chunks import chunk_name, chunk_size, chunks, planned_extent
from diskreplay.storage.zarr.metadata import METADATA, parse_root

Pieces = list[tuple[int, bytes]]
"""Bytes of a file, each with its offset."""


class ChunkFile(NamedTuple):
    """A file that holds the rows from `base` up to `stop` at a commit."""

    part: Part
    array: PartArray
    base: int
    stop: int
    kept: Ranges
    """Those of them that some version keeps."""

    @property
    def full(self) -> bool:
        return self.stop == self.base + self.array.chunk

    @property
    def size(self) -> int | None:
        """How long the file must be, or None if that depends on how well its rows compress."""
        if self.array.codec != RAW:
            return None
        return chunk_size(self.array, self.base // self.array.chunk, self.stop)


class ZarrCommit(StoredCommit):
    ancestry: Sequence[list[Any]] = ()
    """What a copy that published this commit has noted. See storage/descent.py."""

    @classmethod
    def find(cls, source: ByteSource) -> "ZarrCommit | None":
        """See `Backend.find_commit`."""
        document = source.get(METADATA)
        if document is None:
            return None
        root = parse_root(document, source.name)
        if root is None:
            raise not_a_store(source.name)
        manifest, attributes = root
        commit = cls(source, manifest, document)
        commit.copied = "copied" in attributes
        commit.ancestry = attributes.get("ancestry", [])
        return commit

    def extents(self, part: Part, name: str, rows: range) -> list[Extent]:
        array = part.arrays[name]
        return [planned_extent(_file(part, name, n), array, n, rows.stop) for n in chunks(array, rows)]

    @cached_property
    def states(self) -> dict[int, list[Part]]:
        """For each group, the states of it that the store, its tags and its undos need."""
        others = groups_of_versions(self, self.manifest)
        check_names(others, self.source.name)
        return by_number([*self.manifest.groups_in_use(), *others])

    def chunks(self) -> dict[str, ChunkFile]:
        """The chunk files of all those, by name, the oldest roughly first."""
        found = []
        for states in self.states.values():
            whole = envelope(states)
            for name, array in whole.arrays.items():
                wanted = [state.rows(state.arrays[name]) for state in states if name in state.arrays]
                kept = joined((rows.start, rows.stop) for rows in wanted if rows)
                for number in sorted({number for first, stop in kept for number in chunks(array, range(first, stop))}):
                    base = number * array.chunk
                    own = [[max(first, base), min(stop, base + array.chunk)] for first, stop in kept]
                    own = [[first, stop] for first, stop in own if first < stop]
                    chunk = ChunkFile(whole, array, base, min(base + array.chunk, kept[-1][1]), own)
                    newness = (chunk.stop - kept[0][0]) / (kept[-1][1] - kept[0][0])
                    found.append((newness, _file(whole, name, number), chunk))
        found.sort(key=lambda entry: entry[0])
        return {file: chunk for _, file, chunk in found}

    def evictable(self) -> list[str]:
        return [file for file, chunk in self.chunks().items() if not chunk.part.expert]

    def committed_bytes(self, file: str, chunk: ChunkFile, first: int) -> tuple[Pieces, int]:
        """Read what a tidy copy of a chunk holds from the row `first` on, without decoding it.

        Returns:
            The pieces, and the size of the file. From the chunk's `base` on, they lie end to end.
        """
        array = chunk.array
        if chunk.size is not None:
            start = (first - chunk.base) * array.row.nbytes
            stop = (chunk.stop - chunk.base) * array.row.nbytes
            return [(start, self.source.read(file, start, stop))], chunk.size
        first = min(first, chunk.stop - 1)  # the last packet tells where the file ends
        rows = range(max(first, array.first), chunk.stop)
        entries, packets = self._locate(file, chunk, rows)
        index = shard.ABSENT_ENTRY * (rows.start - first) + entries + shard.unused_entries(array, chunk.stop)[1]
        content = self.source.read(file, packets.start, packets.stop)
        return [((first - chunk.base) * shard.ENTRY.size, index), (packets.start, content)], packets.stop

    def evicted_bytes(self, file: str, chunk: ChunkFile) -> Iterator[range]:
        """Where a chunk's file still has evicted rows that no kept row needs."""
        array = chunk.array
        bounds = [max(chunk.base, array.first), *(bound for rows in chunk.kept for bound in rows), chunk.stop]
        for first, stop in zip(bounds[::2], bounds[1::2], strict=True):
            if first >= stop:
                continue
            if chunk.size is not None:
                yield range((first - chunk.base) * array.row.nbytes, (stop - chunk.base) * array.row.nbytes)
                continue
            index, packets = self._locate(file, chunk, range(first, min(stop + 1, chunk.stop)))
            entries = list(shard.ENTRY.iter_unpack(index))
            while is_lossy(array.codec) and len(entries) > 1 and entries[-1][1] % 2:  # it builds on the packet before
                entries.pop()
            yield range(packets.start, entries[-1][0] if stop < chunk.stop else packets.stop)

    def is_long_enough(self, file: str, chunk: ChunkFile, size: int) -> bool:
        """Whether a chunk's file, which has `size` bytes, reaches to the last row that this commit has in it."""
        if chunk.size is not None:
            return size >= chunk.size
        try:
            return self._locate(file, chunk, range(chunk.stop - 1, chunk.stop))[1].stop <= size
        except StorageError:
            return False

    def _locate(self, file: str, chunk: ChunkFile, rows: range) -> tuple[bytes, range]:
        """The index entries of some rows of a shard, and the bytes that hold their packets."""
        start = (rows.start - chunk.base) * shard.ENTRY.size
        entries = self.source.read(file, start, start + len(rows) * shard.ENTRY.size)
        return entries, shard.packet_range(entries, self.source.spell(file), chunk.array.row.nbytes)


def _file(part: Part, name: str, chunk: int) -> str:
    return f"parts/{part.number}/{name}/{chunk_name(part.arrays[name], chunk)}"
