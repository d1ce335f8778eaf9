"""One array, read across all parts as if it were a single one. A row's number there is its address."""

import os
import resource
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from diskreplay.storage import memory, shard, zstd
from diskreplay.storage.backend import WIDE, Backend, Extent, damaged
from diskreplay.storage.locks import Descriptor
from diskreplay.storage.manifest import Field, Part
from diskreplay.storage.memory import PAGE, Reservation

_END = 1 << 63
_MOST_TARGETS = 1024
"""What one `preadv` takes."""

Stretch = tuple[Extent | None, int, int, int]
"""Neighbouring rows: their extent, the first one's number in it, its place among those asked for, and how many."""


class Region(NamedTuple):
    """Rows `start` to `stop` of a part are at their number plus `offset`."""

    offset: int
    start: int
    stop: int


class Layout:
    """Gives the parts of one space their addresses, with room to grow. Address 0 belongs to none."""

    def __init__(self, space: str, parts: Iterable[Part]):
        self.space = space
        self.regions: dict[int, Region] = {}
        self.size = PAGE  # regions are multiples of PAGE rows, so they start on a page whatever a row's size
        for part in parts:
            start, stop = part.start[space] // PAGE * PAGE, part.stop[space]
            stop += 0 if part.sealed else max(stop - start, 1 << 18)
            stop += PAGE - stop % PAGE
            self.regions[part.number] = Region(self.size - start, start, stop)
            self.size += stop - start

    def fits(self, parts: dict[int, Part]) -> bool:
        return parts.keys() == self.regions.keys() and all(
            region.start <= parts[number].start[self.space] and parts[number].stop[self.space] <= region.stop
            for number, region in self.regions.items()
        )


class Files:
    """Keeps the most recently used chunk files open, within a share of the process's allowance."""

    def __init__(self) -> None:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._limit = 4096 if allowed < 0 else min(4096, allowed // 8)
        self._open: dict[tuple[str, int], Descriptor] = {}

    def get(self, extent: Extent) -> Descriptor:
        key = extent[:2]
        try:
            self._open[key] = file = self._open.pop(key, None) or Descriptor(extent.path)
        except FileNotFoundError:
            raise damaged(extent.path, "is missing") from None
        if len(self._open) > self._limit:
            del self._open[next(iter(self._open))]
        return file

    def forget(self, extent: Extent) -> None:
        self._open.pop(extent[:2], None)

    def clear(self) -> None:
        self._open.clear()


class Column:
    """Addresses that no extent covers read as zeros. So do negative ones, which callers use for staged rows.

    Narrow rows are mapped. Wide or compressed ones, and those that the process has no room to map, are read.
    """

    def __init__(self, name: str, row: Field, layout: Layout, files: Files):
        self.name, self.row, self.layout, self._files = name, row, layout, files
        self._width = row.nbytes
        self._parts: dict[int, list[Extent]] = {}
        self._table: tuple[list[int], list[Extent | None], list[int]] | None = None
        self._compressed = False
        self._piece = max(1, min(zstd.PIECE_BYTES // self._width, _MOST_TARGETS))
        self._memory: Reservation | None = None
        self.mapped: np.ndarray | None = None
        if self._width < WIDE and layout.size * self._width <= memory.MAX_BYTES:
            self._memory = Reservation(layout.size * self._width)
            self.mapped = self._memory.bytes.view(row.dtype).reshape(-1, *row.shape)

    def extend(self, backend: Backend, part: Part) -> None:
        """Take in the rows that `part` has gained. The rows it had stay readable."""
        if self.name not in part.arrays:
            return
        known, rows = self._parts.setdefault(part.number, []), part.rows(part.arrays[self.name])
        if known:
            rows = range(max(rows.start, known[-1].first), rows.stop)
        for extent in backend.extents(part, self.name, rows):
            if again := bool(known) and known[-1].first == extent.first:
                if known[-1][:3] == extent[:3] and known[-1].present >= min(rows.stop, extent.stop):
                    continue
                # It grew, moved, or was copied to end a hard link. Map all it will ever hold, and be done with it.
                self._files.forget(known[-1])
                extent = extent._replace(present=extent.stop)
            self._map(part.number, extent)
            self._compressed |= extent.codec != "raw"
            self._table, known[len(known) - again :] = None, [extent]

    def trim(self, part: Part) -> None:
        """Let go of evicted chunks, whose disk space is not free while they are mapped or open."""
        known, region = self._parts.get(part.number, []), self.layout.regions[part.number]
        while known and known[0].stop <= part.start[self.layout.space]:
            extent, self._table = known.pop(0), None
            self._files.forget(extent)
            if self._memory:
                first = max(extent.first, region.start)
                self._memory.clear((first + region.offset) * self._width, (extent.stop - first) * self._width)

    def take(self, addresses: np.ndarray) -> np.ndarray:
        """Return a fresh array with a row for each address."""
        if self.mapped is not None:
            return self.mapped.take(addresses, 0, None, "clip")
        return self._read(addresses.reshape(-1)).reshape(*addresses.shape, *self.row.shape)

    def take_windows(self, addresses: np.ndarray, broken: np.ndarray) -> np.ndarray:
        """Like `take`, with one copy for each row of `addresses`. They count up, but in the rows `broken`."""
        count, length = addresses.shape
        if self._memory is None or 4 * len(broken) > count or length > PAGE:
            return self.take(addresses)
        firsts = addresses[:, 0].copy()
        firsts[broken] = 0  # theirs could run past a file's end, and the first `PAGE` addresses are in no file
        kind, width = np.dtype((np.void, length * self._width)), (self._width,)
        windows = np.ndarray(self.layout.size - length + 1, kind, self._memory.bytes, strides=width)[firsts]
        rows = windows.view(self.row.dtype).reshape(count, length, *self.row.shape)
        if len(broken):
            rows[broken] = self.take(addresses[broken])
        return rows

    def scan(self, addresses: np.ndarray) -> np.ndarray:
        """Like `take`, for long stretches that are read once: they get read-ahead and stay out of the page tables."""
        if len(addresses) * self._width < 4 * WIDE * (1 + np.count_nonzero(np.diff(addresses) != 1)):
            self.announce(addresses)
            return self.take(addresses)
        return self._read(addresses)

    def announce(self, addresses: np.ndarray) -> None:
        """Start the disk on these rows, without waiting for it."""
        wanted = np.sort(addresses[addresses > 0])
        if not len(wanted):
            return
        starts, stops = _groups(wanted[1:] - wanted[:-1] > (PAGE // self._width if self._memory else 1))
        firsts, counts = wanted[starts], wanted[stops - 1] + 1 - wanted[starts]
        if self._memory:
            with suppress(OSError):
                self._memory.announce(firsts * self._width, counts * self._width)
        elif hasattr(os, "posix_fadvise"):
            stretches = [
                (extent, row, count) for extent, row, _, count in self._split(firsts, starts, counts) if extent
            ]
            for extent, row, count in stretches:
                width = self._width if extent.codec == "raw" else shard.ENTRY.size
                self._advise(extent, extent.offset + row * width, count * width)
            for extent, row, count in stretches if self._compressed else ():
                if extent.codec != "raw":  # only its index, which is on its way now, tells where the frames are
                    self._advise(extent, *self._locate(extent, row, count)[1:])

    def _map(self, number: int, extent: Extent) -> None:
        if not self._memory:
            return
        region, width = self.layout.regions[number], self._width
        first, stop = max(extent.first, region.start), min(extent.present, region.stop)
        start, offset = (first + region.offset) * width, extent.offset + (first - extent.first) * width
        unaligned = start % PAGE or offset % PAGE or extent.stop * width % PAGE
        file, size = self._files.get(extent), (stop - first) * width
        if unaligned or extent.codec != "raw" or not self._memory.place(start, size, file.number, offset):
            self._memory = self.mapped = None
        self._files.forget(extent)

    def _read(self, addresses: np.ndarray) -> np.ndarray:
        """Read each stretch of neighbours with one call, straight into the result. A repeated row is read once."""
        out, width = np.empty((len(addresses), *self.row.shape), self.row.dtype), self._width
        content, places = out.reshape(-1).view(np.uint8).data, np.arange(len(addresses))
        if not len(addresses) or not (self._compressed or width >= WIDE):  # finding a narrow row's repeats does not pay
            self._fill(content, addresses, places)
            return out
        order = addresses.argsort(kind="stable")
        ranked = addresses[order]
        starts, stops = _groups(ranked[1:] != ranked[:-1])
        self._fill(content, ranked[starts], order[starts])
        sources = np.empty_like(order)
        sources[order] = order[starts].repeat(stops - starts)
        repeats = (sources != places).nonzero()[0]
        for source, place, count in zip(*(a.tolist() for a in _runs(sources[repeats], repeats)), strict=True):
            content[place * width : (place + count) * width] = content[source * width : (source + count) * width]
        return out

    def _fill(self, content: memoryview, addresses: np.ndarray, places: np.ndarray) -> None:
        width = self._width
        reads: list[list[Any]] = []  # neighbouring rows: their extent, first row, stop, and targets
        for extent, row, place, count in self._split(*_runs(addresses, places)):
            target = content[place * width : (place + count) * width]
            if extent is None:
                target[:] = bytes(len(target))
            elif reads and (last := reads[-1])[0] is extent and last[2] == row < last[1] + self._piece:
                last[2] += count
                last[3].append(target)
            else:
                reads.append([extent, row, row + count, [target]])
        pieces = []
        for extent, row, stop, targets in reads:
            if extent.codec != "raw":
                pieces.append(self._fetch(extent, row, stop, targets))
                continue
            file, offset = self._files.get(extent), extent.offset + row * width
            if os.preadv(file.number, targets, offset) < (stop - row) * width:
                _read_patiently(file, extent.path, targets, offset)
        if pieces:
            zstd.decode(pieces, len(addresses) * width)

    def _fetch(self, extent: Extent, row: int, stop: int, targets: list[memoryview]) -> zstd.Piece:
        file, offset, size = self._locate(extent, row, stop - row)
        if len(frames := os.pread(file.number, size, offset)) < size:
            raise damaged(extent.path, "is short")
        return extent.path, frames, targets

    def _locate(self, extent: Extent, row: int, count: int) -> tuple[Descriptor, int, int]:
        file, entry = self._files.get(extent), extent.offset + row * shard.ENTRY.size
        return file, *shard.locate(file.number, extent.path, entry, count, self._width)

    def _advise(self, extent: Extent, offset: int, size: int) -> None:
        os.posix_fadvise(self._files.get(extent).number, offset, size, os.POSIX_FADV_WILLNEED)

    def _split(self, addresses: np.ndarray, places: np.ndarray, counts: np.ndarray) -> Iterator[Stretch]:
        """Cut runs of neighbouring addresses where their extents end."""
        stops, extents, origins = self._table = self._table or self._tabulate()
        most = self._piece if self._compressed else _END
        for address, place, count in zip(addresses.tolist(), places.tolist(), counts.tolist(), strict=True):
            while count:
                home = bisect_right(stops, address)
                some = min(count, stops[home] - address, most)
                yield extents[home], address - origins[home], place, some
                address, place, count = address + some, place + some, count - some

    def _tabulate(self) -> tuple[list[int], list[Extent | None], list[int]]:
        """For each extent, and each gap between two: where its addresses stop, itself, and its first row's address."""
        table: list[tuple[int, Extent | None, int]] = []
        for number, (offset, start, stop) in self.layout.regions.items():
            for extent in self._parts.get(number, []):
                low = max(extent.first, start) + offset
                if not table or table[-1][0] < low:
                    table.append((low, None, 0))
                table.append((min(extent.stop, stop) + offset, extent, extent.first + offset))
        stops, extents, origins = zip(*table, (_END, None, 0), strict=True)
        return list(stops), list(extents), list(origins)


def _read_patiently(file: Descriptor, path: str, targets: list[memoryview], offset: int) -> None:
    """A call may read less than it is asked to. Only one that reads nothing has met the file's end."""
    for target in targets:
        while len(target):
            if not (done := os.preadv(file.number, [target], offset)):
                raise damaged(path, "is short")
            target, offset = target[done:], offset + done


def _runs(addresses: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first address, the first place and the length of each run in which both count up."""
    if not len(addresses):
        return addresses, places, places
    starts, stops = _groups((addresses[1:] - addresses[:-1] != 1) | (places[1:] - places[:-1] != 1))
    return addresses[starts], places[starts], stops - starts


def _groups(breaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where groups start and stop, given whether each element but the first starts one."""
    edges = np.concatenate(([True], breaks, [True])).nonzero()[0]
    return edges[:-1], edges[1:]
