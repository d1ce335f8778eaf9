"""Reading the rows of one array from a byte source, with one request for each stretch of neighbouring rows.

Everything that is not read through a map comes this way: uncached batches, scans, `verify`, and copies from a URL.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import ranges
from diskreplay.errors import CorruptStore
from diskreplay.storage import threads
from diskreplay.storage.codecs.base import LosslessCodec, Undecodable
from diskreplay.storage.codecs.by_name import RAW, codec_named, is_lossy, lossless_codec
from diskreplay.storage.codecs.encoded import Encoded, UndecodableRow
from diskreplay.storage.codecs.packets import unpack
from diskreplay.storage.images import resize_rows
from diskreplay.storage.layout import WIDE, Extent
from diskreplay.storage.manifest import Field
from diskreplay.storage.messages import damaged
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.zarr import shard

_PORTION_BYTES = 512 << 10
"""About this much is decoded in one call, and is still in the processor's cache when it is copied to its place."""
_RESIZING_BYTES = 16 << 20
"""This much is held at full size while it is resized."""
_DECODING_COST = 24
"""Decoding takes about as long for a byte of a packet that shrank as copying this many bytes."""


class Placement(NamedTuple):
    """An extent's place among the addresses."""

    start: int
    stop: int
    shift: int
    """A row's address minus its number."""
    extent: Extent


class _FileRanges(NamedTuple):
    """Stretches of neighbouring rows, each within one extent, and where in a result their rows are wanted."""

    files: list[str]
    offsets: list[int]
    """Where in its file each one's rows start or, if they are compressed, their index entries."""
    firsts: np.ndarray
    """The number of each one's first row."""
    counts: np.ndarray
    """The rows in each."""
    positions: np.ndarray
    """The rows of the result that they fill."""
    sources: np.ndarray
    """For each position, which row goes there, counting through all the stretches. These never go down."""


class ArrayReader:
    """The extents of one array at one moment. An address that none of them covers reads as zeros."""

    def __init__(self, source: ByteSource, row: Field, placements: Sequence[Placement]):
        """The `placements` are in the order of their addresses."""
        self._source = source
        self._row = row
        self._width = row.nbytes
        extents = [placement.extent for placement in placements]
        self._files = [extent.path for extent in extents]
        self._firsts = np.array([extent.first for extent in extents], np.int64)
        self._offsets = np.array([extent.offset for extent in extents], np.int64)
        self._shifts = np.array([placement.shift for placement in placements], np.int64)
        self._edges = np.array([(placement.start, placement.stop) for placement in placements], np.int64).reshape(-1)
        # Between each two edges lies either an extent or a gap. This has the extent's codec, or -1.
        self._codecs = sorted({extent.codec for extent in extents})
        self._codec_between_edges = np.full(len(self._edges) + 1, -1, np.int16)
        self._codec_between_edges[1::2] = [self._codecs.index(extent.codec) for extent in extents]

    @property
    def codecs(self) -> list[str]:
        """Those that its extents have."""
        return self._codecs

    def read_into(self, out: np.ndarray, addresses: np.ndarray, prefetch: bool = False) -> None:
        """Fill a row of `out` for each address. A repeated image is read and decoded once.

        Args:
            out: Images are resized if it has another height or width.
            prefetch: Tell the source of all the bytes before reading any, which pays when they are not cached.

        Raises:
            CorruptStore: A file is missing, short, or does not decode.
        """
        content = out.reshape(-1).view(np.uint8).data
        for name, positions, homes in self._by_codec(addresses):
            if name is None:
                out[positions] = 0
                continue
            if is_lossy(name):
                encoded = self._read_frames(name, addresses[positions], homes, prefetch)
                self._decode_frames(encoded, out, positions, homes)
                continue
            if out.shape[1:] != self._row.shape:
                self._read_resized(out, addresses[positions], positions, prefetch)
                continue
            for stretches in self._stretches(name, addresses[positions], positions, homes):
                if name == RAW:
                    self._read_raw(content, stretches, prefetch)
                else:
                    self._decode(content, stretches, lossless_codec(name), prefetch)

    def read_ranges(self, out: np.ndarray, starts: list[int], stops: list[int]) -> None:
        """Fill `out` with ranges of addresses, one after another, with no work for each row. All must be raw."""
        edges = self._edges.tolist()
        calls = []
        for start, stop in zip(starts, stops, strict=True):
            while start < stop:
                between = bisect_right(edges, start)
                count = min([stop, *edges[between : between + 1]]) - start
                target, out = out[:count], out[count:]
                if between % 2:
                    home = between // 2
                    row = start - self._shifts.item(home) - self._firsts.item(home)
                    content = target.reshape(-1).view(np.uint8).data
                    calls.append((self._files[home], self._offsets.item(home) + row * self._width, [content]))
                else:
                    target[...] = 0
                start += count
        self._source.run(self._source.read_into, calls, (sum(stops) - sum(starts)) * self._width // 4)

    def read_encoded(self, addresses: np.ndarray, codec: str) -> Encoded | None:
        """Read rows without decoding them. Return None unless all that are stored have one lossy codec.

        A row that was never written comes as an encoded black image, which decodes to zeros. `codec` is the one to
        use if no row was.
        """
        found = {name: (positions, homes) for name, positions, homes in self._by_codec(addresses)}
        names = [name for name in found if name is not None] or [codec]
        if len(names) != 1 or not is_lossy(names[0]):
            return None
        name = names[0]
        frames = np.empty(len(addresses), object)
        if name in found:
            positions, homes = found[name]
            frames[positions] = self._read_frames(name, addresses[positions], homes, prefetch=False).frames
        if None in found:
            black = Encoded.from_pixels(name, np.zeros((1, *self._row.shape), self._row.dtype))
            frames[found[None][0]] = black.frames
        return Encoded(name, self._row, frames)

    def prefetch(self, addresses: np.ndarray) -> None:
        """Tell the source that these rows are read soon."""
        for name, positions, homes in self._by_codec(addresses):
            if name is None:
                continue
            for stretches in self._stretches(name, addresses[positions], positions, homes):
                if name == RAW:
                    self._prefetch(stretches, self._width)
                else:
                    self._locate_packets(name, stretches, prefetch=True)

    def _by_codec(self, addresses: np.ndarray) -> Iterator[tuple[str | None, np.ndarray, np.ndarray]]:
        """Yield each codec in use, or None for the gaps, with the positions of its addresses and their extents."""
        between = self._edges.searchsorted(addresses, "right")
        numbers = self._codec_between_edges.take(between)
        for number, name in enumerate([None, *self._codecs], start=-1):
            positions = np.flatnonzero(numbers == number)
            if len(positions):
                yield name, positions, between[positions] // 2

    def _stretches(
        self, name: str, addresses: np.ndarray, positions: np.ndarray, homes: np.ndarray
    ) -> Iterator[_FileRanges]:
        """Group rows of one codec, whose extents are `homes`. Yield as many stretches at a time as the source takes."""
        merges_repeats = name != RAW or self._width >= WIDE  # a narrow row is quicker to read again
        if merges_repeats:
            order = addresses.argsort(kind="stable")
            addresses, positions, homes = addresses[order], positions[order], homes[order]
        rows = addresses - self._shifts[homes]
        group = 1 if name == RAW else codec_named(name).longest_group

        steps = np.diff(rows)
        breaks = (steps > group) if merges_repeats else (steps != 1)
        breaks |= np.diff(homes) != 0
        if name != RAW and not is_lossy(name):
            longest = max(1, self._source.request_bytes // self._width)
            breaks |= np.diff(rows // longest) != 0
        starts, stops = groups(breaks)

        homes = homes[starts]
        firsts = np.maximum(rows[starts] - (group - 1), self._firsts[homes])  # far enough back to find a key frame
        counts = rows[stops - 1] + 1 - firsts
        stride = self._width if name == RAW else shard.ENTRY.size
        offsets = self._offsets[homes] + (firsts - self._firsts[homes]) * stride
        rows_before = counts.cumsum() - counts
        sources = rows + np.repeat(rows_before - firsts, stops - starts)

        for begin in range(0, len(starts), self._source.files_at_once):
            some = slice(begin, begin + self._source.files_at_once)
            wanted = slice(starts[begin], stops[some][-1])
            files = [self._files[home] for home in homes[some].tolist()]
            own_sources = sources[wanted] - rows_before[begin]
            yield _FileRanges(files, offsets[some].tolist(), firsts[some], counts[some], positions[wanted], own_sources)

    def _prefetch(self, stretches: _FileRanges, stride: int) -> None:
        self._source.prefetch(stretches.files, stretches.offsets, (stretches.counts * stride).tolist())

    def _read_raw(self, content: memoryview, stretches: _FileRanges, prefetch: bool) -> None:
        """Read each row straight into the first position that wants it, and copy it from there to any others."""
        if prefetch:
            self._prefetch(stretches, self._width)
        count = len(stretches.files)
        is_repeat = np.append(False, np.diff(stretches.sources) == 0)
        homes = np.repeat(np.arange(count), stretches.counts)
        positions = stretches.positions[~is_repeat]
        repeated = stretches.sources[is_repeat]
        reads = self._byte_runs(count, homes, positions)
        copies = self._byte_runs(count, homes[repeated], positions[repeated], stretches.positions[is_repeat])

        def fill(file: str, offset: int, reads: list[list[int]], copies: list[list[int]]) -> None:
            self._source.read_into(file, offset, [content[target : target + size] for size, target in reads])
            for size, original, target in copies:  # now, while the processor's cache has them
                content[target : target + size] = content[original : original + size]

        calls = list(zip(stretches.files, stretches.offsets, reads, copies, strict=True))
        self._source.run(fill, calls, len(positions) * self._width // 4)  # much of the work holds the GIL

    def _read_resized(self, out: np.ndarray, addresses: np.ndarray, positions: np.ndarray, prefetch: bool) -> None:
        """Read rows that are exact, a few at a time, and resize each once into its positions."""
        if prefetch:
            self.prefetch(addresses)
        distinct, firsts, which = np.unique(addresses, return_index=True, return_inverse=True)
        portion = max(1, _RESIZING_BYTES // self._width)
        originals = np.empty((min(portion, len(distinct)), *self._row.shape), self._row.dtype)
        for start in range(0, len(distinct), portion):
            some = distinct[start : start + portion]
            self.read_into(originals[: len(some)], some)
            resize_rows(originals[: len(some)], out, positions[firsts[start : start + portion]])
        for position, original in zip(positions.tolist(), positions[firsts[which]].tolist(), strict=True):
            if position != original:
                out[position] = out[original]

    def _byte_runs(self, count: int, homes: np.ndarray, *positions: np.ndarray) -> list[list[list[int]]]:
        """Join rows that can be moved in one piece, because they are in one stretch and all their `positions` count up.

        Returns:
            For each of the `count` stretches, its pieces. A piece is its size, and its start by each of `positions`.
        """
        if not len(homes):
            return [[]] * count
        breaks = np.diff(homes) != 0
        for each in positions:
            breaks |= np.diff(each) != 1
        starts, stops = groups(breaks)
        columns = [stops - starts, *(each[starts] for each in positions)]
        pieces = (np.stack(columns, axis=1) * self._width).tolist()
        cuts = homes[starts].searchsorted(np.arange(count + 1)).tolist()
        return [pieces[start:stop] for start, stop in pairwise(cuts)]

    def _locate_packets(
        self, name: str, stretches: _FileRanges, prefetch: bool
    ) -> tuple[_FileRanges, list[int], list[int], np.ndarray]:
        """Read the index entries.

        Returns:
            The stretches that are needed, where the packets of each start and stop, and each packet's length.
        """
        if prefetch:
            self._prefetch(stretches, shard.ENTRY.size)
        files, offsets, counts = stretches.files, stretches.offsets, stretches.counts
        index_stops = (counts * shard.ENTRY.size + offsets).tolist()
        entries = b"".join(map(self._source.read, files, offsets, index_stops))
        if codec_named(name).longest_group > 1:
            stretches, entries = _from_key_frames(stretches, entries)
            files, counts = stretches.files, stretches.counts
        try:
            starts, lengths = shard.parse_entries(entries, counts, self._width)
        except shard.DamagedShardIndex as error:
            raise damaged(self._source.spell(files[error.piece]), "has a damaged index") from None
        sizes = np.add.reduceat(lengths, counts.cumsum() - counts)
        if prefetch:
            self._source.prefetch(files, starts.tolist(), sizes.tolist())
        return stretches, starts.tolist(), (starts + sizes).tolist(), lengths

    def _read_frames(self, name: str, addresses: np.ndarray, homes: np.ndarray, prefetch: bool) -> Encoded:
        """Read and check the packets of rows that have this lossy codec."""
        frames = np.empty(len(addresses), object)
        for around in self._stretches(name, addresses, np.arange(len(addresses)), homes):
            stretches, starts, stops, lengths = self._locate_packets(name, around, prefetch)
            rows = self._unpack(stretches, starts, stops, lengths.tolist())
            frames[stretches.positions] = rows[stretches.sources]
        return Encoded(name, self._row, frames)

    def _unpack(self, stretches: _FileRanges, starts: list[int], stops: list[int], lengths: list[int]) -> np.ndarray:
        """Return an object array with the frames of every row in the stretches."""
        rows = np.empty(len(lengths), object)

        def fill(file: str, start: int, stop: int, first: int, edges: tuple[int, int]) -> None:
            own = slice(*edges)
            try:
                rows[own] = np.fromiter(unpack(self._source.read(file, start, stop), lengths[own], first), object)
            except Undecodable:
                raise self._undecodable(file) from None

        edges = pairwise([0, *stretches.counts.cumsum().tolist()])
        calls = list(zip(stretches.files, starts, stops, stretches.firsts.tolist(), edges, strict=True))
        self._source.run(fill, calls, sum(lengths) // 4)  # much of the work holds the GIL
        return rows

    def _decode_frames(self, encoded: Encoded, out: np.ndarray, positions: np.ndarray, homes: np.ndarray) -> None:
        try:
            encoded.decode_into(out, positions)
        except UndecodableRow as error:
            raise self._undecodable(self._files[homes[error.row]]) from None

    def _undecodable(self, file: str) -> CorruptStore:
        return damaged(self._source.spell(file), "has an image that does not decode")

    def _decode(self, content: memoryview, stretches: _FileRanges, codec: LosslessCodec, prefetch: bool) -> None:
        """Decode the stretches in portions, which threads share out, and copy each row to where it is wanted."""
        _, starts, stops, lengths = self._locate_packets(codec.name, stretches, prefetch)
        files, width = stretches.files, self._width
        edges = [0, *stretches.counts.cumsum().tolist()]

        def decoded(first: int, stop: int) -> Sequence[Any]:
            packets = b"".join(map(self._source.read, files[first:stop], starts[first:stop], stops[first:stop]))
            try:
                return codec.decode(packets, lengths[edges[first] : edges[stop]], self._row)
            except Undecodable:
                if stop - first > 1:
                    for alone in range(first, stop):  # to name the right file
                        decoded(alone, alone + 1)
                raise self._undecodable(files[first]) from None

        def fill(first: int, stop: int) -> None:
            rows = decoded(first, stop)
            low, high = stretches.sources.searchsorted([edges[first], edges[stop]]).tolist()
            targets = (stretches.positions[low:high] * width).tolist()
            sources = (stretches.sources[low:high] - edges[first]).tolist()
            for target, source in zip(targets, sources, strict=True):
                content[target : target + width] = rows[source]

        decoded_bytes = len(lengths) * width
        work = decoded_bytes + _DECODING_COST * int(lengths.sum(where=lengths < width))
        cores = threads.count_for(work)
        portions = min(cores * -(-decoded_bytes // (cores * _PORTION_BYTES)), len(files))
        cuts = [len(files) * portion // portions for portion in range(portions + 1)]
        self._source.run(fill, list(pairwise(cuts)), work)


def _from_key_frames(stretches: _FileRanges, entries: bytes) -> tuple[_FileRanges, bytes]:
    """Narrow stretches of video, and their index entries, to the wanted rows and those that they depend on."""
    table = np.frombuffer(entries, "<i8").reshape(-1, 2)
    rows_before = stretches.counts.cumsum() - stretches.counts
    can_start = table[:, 1] % 2 == 0  # see storage/codecs/packets.py
    can_start[rows_before] = True  # this only counts if the index is damaged, and then the packet says so
    latest_start = np.maximum.accumulate(np.where(can_start, np.arange(len(table)), 0))

    wanted = stretches.sources
    needed_from = latest_start[wanted]
    owners = rows_before.searchsorted(wanted, "right") - 1
    starts, stops = groups((needed_from[1:] > wanted[:-1] + 1) | (np.diff(owners) != 0))
    begins = needed_from[starts]
    owners = owners[starts]
    counts = wanted[stops - 1] + 1 - begins
    skipped = begins - rows_before[owners]
    narrowed = _FileRanges(
        files=[stretches.files[owner] for owner in owners.tolist()],
        offsets=(np.array(stretches.offsets)[owners] + skipped * shard.ENTRY.size).tolist(),
        firsts=stretches.firsts[owners] + skipped,
        counts=counts,
        positions=stretches.positions,
        sources=wanted + np.repeat(counts.cumsum() - counts - begins, stops - starts),
    )
    return narrowed, table[ranges(begins, counts)].tobytes()


def read_extent(source: ByteSource, extent: Extent, first: int, out: np.ndarray) -> None:
    """Fill `out` with the extent's rows from the row `first` on."""
    row = Field(out.dtype, out.shape[1:])
    if extent.codec == RAW:
        offset = extent.offset + (first - extent.first) * row.nbytes
        source.read_into(extent.path, offset, [out.reshape(-1).view(np.uint8).data])
    else:
        reader = ArrayReader(source, row, [Placement(extent.first, extent.stop, 0, extent)])
        reader.read_into(out, np.arange(first, first + len(out)))


def groups(breaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where groups of elements start and stop, given whether each element but the first starts one."""
    edges = np.concatenate(([True], breaks, [True])).nonzero()[0]
    return edges[:-1], edges[1:]
