"""One array, read across all parts as if it were a single one. A row's number there is its address."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from diskreplay.block import ranges
from diskreplay.errors import CorruptStore
from diskreplay.storage.codecs.by_name import RAW
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.layout import WIDE, Extent
from diskreplay.storage.manifest import Field, Part
from diskreplay.storage.messages import damaged
from diskreplay.storage.read import mapping
from diskreplay.storage.read.addresses import AddressLayout
from diskreplay.storage.read.array_reader import ArrayReader, Placement, groups
from diskreplay.storage.read.contiguous import Contiguous, CopiedToRam, MappedSideBySide
from diskreplay.storage.read.mapped_chunks import ChunkMap, MappedChunks, map_chunks
from diskreplay.storage.read.page_cache import reading_unmapped
from diskreplay.storage.read.source import ByteSource, LocalFiles
from diskreplay.storage.read.spare_memory import SpareMemory
from diskreplay.storage.reader import StoreReader

MAX_COPY_BYTES = 256 << 20
"""The largest array of narrow rows that is copied into RAM where it may not be mapped."""
_SHORTEST_SCAN = 16 << 10
"""Stretches of fewer bytes than this, on average, are quicker to take from a map."""


@dataclass
class _PartRows:
    """What a column holds of one part."""

    rows: range
    """Those that are committed and kept."""
    first: int
    """The array's first row."""
    end: int | None = None
    """The row at which it ends, if its part went on while its field was dropped. Later rows read as zeros."""
    extents: list[Extent] = field(default_factory=list)


class Column:
    """Addresses that no extent covers read as zeros. So do negative ones, which callers use for staged rows.

    There are three ways to read, and the first that is possible is used:

    1. `mapped`, one array with all the raw chunks side by side.
    2. `MappedChunks`, a compiled loop over chunks that are mapped one by one.
    3. `ArrayReader`, with system calls. It is also the fastest for long scans, and for uncached raw images.
    """

    def __init__(self, name: str, row: Field, layout: AddressLayout, files: ByteSource, may_map: bool):
        """Without `may_map`, no file is mapped, because another host could take it away."""
        self.name = name
        self.row = row
        self.layout = layout
        self.source = files
        self.is_remote = not isinstance(files, LocalFiles)
        """Its rows come from a URL. They are never mapped, and all of a read's are requested before any is awaited."""
        self._width = row.nbytes
        self._may_map = may_map and not self.is_remote
        self._parts: dict[int, _PartRows] = {}
        self._contiguous: Contiguous | None = None
        self._copy_is_due = not may_map and not self.is_remote and self._width < WIDE
        self._reader: ArrayReader | None = None
        self._chunks: MappedChunks | None = None
        self._chunks_are_due = False
        self._chunk_maps: dict[Extent, ChunkMap] = {}
        self._spare = SpareMemory()
        if self._may_map:
            self._reserve(MappedSideBySide)

    @property
    def mapped(self) -> np.ndarray | None:
        """All rows as one array that is indexed by address, if they can be had so. It can change at each `extend`."""
        if self._copy_is_due:
            self._copy_to_ram()
        return None if self._contiguous is None else self._contiguous.rows

    def extend(self, reader: StoreReader, part: Part) -> None:
        """Take in the rows that `part` has gained. The rows it had stay readable."""
        array = part.arrays.get(self.name)
        if array is None:
            return
        rows = part.rows(array)
        own = self._parts.setdefault(part.number, _PartRows(rows, array.first))
        first_unsettled = max(rows.start, own.extents[-1].first) if own.extents else rows.start
        extents = reader.extents(part, self.name, range(first_unsettled, rows.stop))
        own.rows = rows
        own.end = array.stop
        if self._contiguous and not self._is_worth_holding(type(self._contiguous)):
            self._contiguous = None
        for extent in extents:
            if not self._may_map:
                # A shared file system shows what another host has written only to those who open the file afterwards.
                self.source.forget(extent.path)
            self._take_in(part.number, extent)

    def trim(self, part: Part) -> None:
        """Let go of evicted chunks, whose disk space is not free while they are mapped or open."""
        extents = self._parts[part.number].extents if part.number in self._parts else []
        while extents and extents[0].stop <= part.start[self.layout.space]:
            extent = extents.pop(0)
            self._reader = None
            self._forget(extent)
            if self._contiguous:
                self._contiguous.remove(self._placement(part.number, extent))

    def take(self, addresses: np.ndarray, cold: bool = False) -> np.ndarray:
        """Return a fresh array with a row for each address.

        Args:
            addresses: Of any shape.
            cold: The rows are probably not cached. Images are then all requested before any is read. Narrow rows
                that are mapped are left to `prefetch_pages`.

        Raises:
            CorruptStore: An address lies beyond the column, or a chunk is damaged or has been evicted.
        """
        self._check(addresses)
        mapped = self.mapped
        if mapped is not None and not (cold and self._width >= WIDE):
            return mapped.take(addresses, axis=0, mode="clip")
        # Raw images that are not cached come quicker through system calls. LZ4 needs the compiled loop even then.
        compiled = not cold or "lz4" in self._array_reader().codecs
        return self._read(addresses, prefetch=cold, compiled=compiled, empty=self._spare.empty)

    def scan(self, addresses: np.ndarray) -> np.ndarray:
        """Like `take`, for stretches that are read once. Long ones get read-ahead and stay out of the page tables.

        It never loads Numba.
        """
        self._check(addresses)
        breaks = np.diff(addresses) != 1
        is_scattered = len(addresses) * self._width < _SHORTEST_SCAN * (1 + int(np.count_nonzero(breaks)))
        if not is_scattered and not self.is_remote and self._array_reader().codecs == [RAW]:
            starts, stops = groups(breaks)
            out = np.empty((len(addresses), *self.row.shape), self.row.dtype)
            with reading_unmapped():
                self._array_reader().read_ranges(out, addresses[starts].tolist(), (addresses[stops - 1] + 1).tolist())
            return out
        if is_scattered and self._contiguous and self._width < WIDE:
            self.prefetch_pages(addresses)
            return self._contiguous.rows.take(addresses, axis=0, mode="clip")
        return self._read(addresses, prefetch=bool(is_scattered), compiled=False, empty=np.empty)

    def read_bytes(self, starts: np.ndarray, counts: np.ndarray) -> list[bytes]:
        """The bytes of `counts` rows from each of `starts` on."""
        if self._contiguous:
            self.prefetch_pages(ranges(starts // mapping.PAGE, counts // mapping.PAGE + 2) * mapping.PAGE)
            rows = self._contiguous.rows.data
        else:
            rows = self.scan(ranges(starts, counts)).data
            starts = counts.cumsum() - counts
        return [
            rows[start:stop].tobytes() for start, stop in zip(starts.tolist(), (starts + counts).tolist(), strict=True)
        ]

    def scan_encoded(self, addresses: np.ndarray, codec: str) -> Encoded | None:
        """Like `scan`, without decoding. See `ArrayReader.read_encoded`."""
        self._check(addresses)
        if self.is_remote:
            self.prefetch_pages(addresses)
        with reading_unmapped():
            return self._array_reader().read_encoded(addresses, codec)

    def reading(self, addresses: np.ndarray, shape: tuple[int, ...], cold: bool) -> Callable[[], np.ndarray]:
        """Return a call that does what `take` does, with images resized to `shape`. It needs no lock, on any thread."""
        self._check(addresses)
        reader = self._array_reader()

        def read() -> np.ndarray:
            out = self._spare.empty((addresses.size, *shape), self.row.dtype)
            with reading_unmapped():
                reader.read_into(out, addresses.reshape(-1), cold or self.is_remote)
            return out.reshape(addresses.shape + shape)

        return read

    @property
    def is_slow_to_decode(self) -> bool:
        """Whether it has rows that take much longer to decode than to copy."""
        return self._contiguous is None and any(codec not in (RAW, "lz4") for codec in self._array_reader().codecs)

    def prefetch_pages(self, addresses: np.ndarray) -> None:
        """Start the disk on these rows. It waits only for the index entries of compressed ones."""
        self.prefetching(addresses)()

    def prefetching(self, addresses: np.ndarray) -> Callable[[], None]:
        """Return a call that does what `prefetch_pages` does. It needs no lock, on any thread."""
        source = self._contiguous or self._array_reader()

        def prefetch() -> None:
            wanted = np.sort(addresses[(addresses > 0) & (addresses < self.layout.size)])
            if len(wanted):
                with nullcontext() if isinstance(source, Contiguous) else reading_unmapped():
                    source.prefetch(wanted)

        return prefetch

    def holding(self, starts: np.ndarray, counts: np.ndarray) -> Callable[[], None]:
        """Return a call that brings these ranges of mapped rows into memory. It needs no lock, on any thread."""
        assert self._contiguous
        return partial(self._contiguous.hold, starts, counts)

    def releasing(self, starts: np.ndarray, counts: np.ndarray) -> Callable[[], None]:
        """The same for letting go of them. The column may have outgrown its map since."""
        return partial(self._contiguous.release, starts, counts) if self._contiguous else lambda: None

    def _check(self, addresses: np.ndarray) -> None:
        if addresses.size and addresses.item(addresses.argmax()) >= self.layout.size:
            raise damaged(self.source.name, f"has a damaged index, which points beyond the rows of {self.name}")

    def _read(
        self, addresses: np.ndarray, prefetch: bool, compiled: bool, empty: Callable[..., np.ndarray]
    ) -> np.ndarray:
        out = empty((addresses.size, *self.row.shape), self.row.dtype)
        flat = addresses.reshape(-1)
        if addresses.size:
            chunks = self._mapped_chunks() if compiled else None
            if chunks and prefetch:
                with reading_unmapped():
                    chunks.prefetch(flat, self._width)
            if chunks is None or not chunks.read_into(out, flat):
                with reading_unmapped():
                    self._array_reader().read_into(out, flat, prefetch or self.is_remote)
        return out.reshape(addresses.shape + self.row.shape)

    def _take_in(self, number: int, extent: Extent) -> None:
        """Add an extent to a part's, or replace the last one, which has grown, moved, or stopped being a hard link."""
        extents = self._parts[number].extents
        old = extents[-1] if extents and extents[-1].first == extent.first else None
        if self._contiguous and (extent != old or isinstance(self._contiguous, CopiedToRam)):
            self._hold(number, extent)
        if extent == old:
            return
        if old:
            extents.pop()
            self._forget(old)
        extents.append(extent)
        self._chunks = None
        self._chunks_are_due = self._may_map
        if old is None or old.offset != extent.offset:
            self._reader = None

    def _forget(self, extent: Extent) -> None:
        self.source.forget(extent.path)
        self._chunk_maps.pop(extent, None)
        self._chunks = None
        self._chunks_are_due = self._may_map

    def _reserve(self, kind: type[Contiguous]) -> None:
        assert isinstance(self.source, LocalFiles)
        if self._is_worth_holding(kind) and mapping.can_spare_addresses(self.layout.size * self._width):
            with suppress(OSError):
                self._contiguous = kind(self.source, self.row, self.layout.size)

    def _is_worth_holding(self, kind: type[Contiguous]) -> bool:
        if kind is MappedSideBySide and self._width < WIDE:
            return self.layout.size * self._width <= mapping.MAX_BYTES
        size = sum(len(own.rows) for own in self._parts.values()) * self._width
        return mapping.fits_well_in_ram(size) if kind is MappedSideBySide else size <= MAX_COPY_BYTES

    def _hold(self, number: int, extent: Extent) -> None:
        """Put an extent into the contiguous array, or give that up. A chunk that is gone raises `CorruptStore`."""
        assert self._contiguous
        placement = self._placement(number, extent)
        try:
            self._contiguous.add(placement, self._parts[number].rows.stop + placement.shift)
        except CorruptStore:
            raise
        except OSError:
            self._contiguous = None

    def _copy_to_ram(self) -> None:
        """It waits for the first use, so that opening a store reads no rows."""
        self._copy_is_due = False
        self._reserve(CopiedToRam)
        try:
            for number, own in self._parts.items():
                for extent in own.extents:
                    if self._contiguous:
                        self._hold(number, extent)
        except BaseException:
            self._contiguous = None
            self._copy_is_due = True
            raise

    def _array_reader(self) -> ArrayReader:
        if self._reader is None:
            self._reader = ArrayReader(self.source, self.row, self._placements())
        return self._reader

    def _mapped_chunks(self) -> MappedChunks | None:
        if self._chunks_are_due:
            assert isinstance(self.source, LocalFiles)
            self._chunks = map_chunks(self.source, self._width, self._placements(), self._chunk_maps)
            self._chunk_maps = dict(self._chunks.maps) if self._chunks else {}
            self._chunks_are_due = False
        return self._chunks

    def _placements(self) -> list[Placement]:
        numbers = [number for number in self.layout.regions if number in self._parts]
        return [self._placement(number, extent) for number in numbers for extent in self._parts[number].extents]

    def _placement(self, number: int, extent: Extent) -> Placement:
        region = self.layout.regions[number]
        start = max(extent.first, region.start, self._parts[number].first)
        stop = min(extent.stop, region.stop, self._parts[number].end or extent.stop)
        return Placement(start + region.offset, stop + region.offset, region.offset, extent)
