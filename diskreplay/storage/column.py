"""One array, read across all parts as if it were a single one. A row's number there is its address."""

import os
import resource
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from diskreplay.storage.backend import WIDE, Backend, Extent, damaged
from diskreplay.storage.locks import Descriptor
from diskreplay.storage.manifest import Field, Part
from diskreplay.storage.memory import PAGE, Reservation

MAX_MAPS = 8192
"""A column with more chunks than this is read with `preadv`, as Linux allows a process only 65,530 maps."""
_MAX_VECTORS = 1024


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
    """Addresses that no extent covers read as zeros. So do negative ones, which callers use for staged rows."""

    def __init__(self, name: str, row: Field, layout: Layout, files: Files):
        self.name, self.row, self.layout, self._files = name, row, layout, files
        self._width = row.nbytes
        self._parts: dict[int, list[Extent]] = {}
        self._table: tuple[list[Extent], np.ndarray] | None = None
        self._memory: Reservation | None = None
        self._mapped: np.ndarray | None = None
        if self._width < WIDE:
            self._memory = Reservation(layout.size * self._width)
            self._mapped = self._memory.bytes.view(row.dtype).reshape(-1, *row.shape)

    def extend(self, backend: Backend, part: Part) -> None:
        """Take in the rows that `part` has gained. The rows it had stay readable."""
        if self.name not in part.arrays:
            return
        known, rows = self._parts.setdefault(part.number, []), part.rows(part.arrays[self.name])
        if known:
            rows = range(max(rows.start, known[-1].first), rows.stop)
        for extent in backend.extents(part, self.name, rows):
            if again := bool(known) and known[-1].first == extent.first:
                if known[-1].inode == extent.inode and known[-1].present >= min(rows.stop, extent.stop):
                    continue
                # It is growing, or was copied to end a hard link. Map all it will ever hold, and be done with it.
                self._files.forget(known[-1])
                extent = extent._replace(present=extent.stop)
            self._map(part.number, extent)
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
        if self._mapped is not None:
            return self._mapped.take(addresses, 0, None, "clip")
        return self._read(addresses.reshape(-1)).reshape(*addresses.shape, *self.row.shape)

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
        if self._memory:
            breaks = _starts(np.diff(wanted) * self._width > PAGE)
            sizes = wanted[np.append(breaks[1:], len(wanted)) - 1] + 1 - wanted[breaks]
            with suppress(OSError):
                self._memory.announce(wanted[breaks] * self._width, sizes * self._width)
        elif hasattr(os, "posix_fadvise"):
            wanted = np.unique(wanted)
            for extent, row, start, stop in self._stretches(wanted):
                offset, size = extent.offset + row * self._width, (stop - start) * self._width
                os.posix_fadvise(self._files.get(extent).number, offset, size, os.POSIX_FADV_WILLNEED)

    def _map(self, number: int, extent: Extent) -> None:
        if not self._memory:
            return
        region, width = self.layout.regions[number], self._width
        first, stop = max(extent.first, region.start), min(extent.present, region.stop)
        start, offset = (first + region.offset) * width, extent.offset + (first - extent.first) * width
        unaligned = start % PAGE or offset % PAGE or extent.stop * width % PAGE
        if unaligned or extent.codec != "raw" or sum(map(len, self._parts.values())) >= MAX_MAPS:
            self._memory = self._mapped = None
        else:
            self._memory.place(start, (stop - first) * width, self._files.get(extent).number, offset)
            self._files.forget(extent)

    def _read(self, addresses: np.ndarray) -> np.ndarray:
        """Read each distinct row once, and each stretch of neighbours with one call, straight into the result."""
        out, width = np.empty((len(addresses), *self.row.shape), self.row.dtype), self._width
        if not len(addresses):
            return out
        order = np.argsort(addresses, kind="stable")
        ranked = addresses[order]
        distinct = _starts(ranked[1:] != ranked[:-1])
        places = order[distinct]
        stretches = self._stretches(ranked[distinct])

        # A vector is a stretch, or a piece of one, whose rows are neighbours in the result too.
        begins = np.append(True, np.diff(places) != 1)
        unread = np.ones(len(places), bool)
        for _, _, start, stop in stretches:
            begins[start], begins[stop : stop + 1], unread[start:stop] = True, True, False
        edges = np.flatnonzero(begins)
        content = memoryview(out.reshape(-1).view(np.uint8))
        offsets, sizes = places[edges] * width, np.diff(edges, append=len(places)) * width
        vectors = [content[low:high] for low, high in zip(offsets.tolist(), (offsets + sizes).tolist(), strict=True)]
        vector_of = np.append(np.cumsum(begins) - 1, len(edges))
        for extent, row, start, stop in stretches:
            self._read_into(vectors[vector_of[start] : vector_of[stop]], extent, row, stop - start)
        out[places[unread]] = 0

        if len(distinct) < len(order):
            repeats = np.flatnonzero(ranked[1:] == ranked[:-1]) + 1
            out[order[repeats]] = out[places[np.searchsorted(distinct, repeats) - 1]]
        return out

    def _read_into(self, vectors: list[memoryview], extent: Extent, row: int, count: int) -> None:
        file, offset, left = self._files.get(extent), extent.offset + row * self._width, count * self._width
        while (done := os.preadv(file.number, vectors[:_MAX_VECTORS], offset)) < left:
            if not done:
                raise damaged(extent.path, "is short")
            offset, left, whole = offset + done, left - done, 0
            while done >= len(vectors[whole]):
                done, whole = done - len(vectors[whole]), whole + 1
            vectors = [vectors[whole][done:], *vectors[whole + 1 :]]

    def _stretches(self, wanted: np.ndarray) -> list[tuple[Extent, int, int, int]]:
        """Split sorted, distinct addresses into neighbours in one extent: (extent, row in it, slice of `wanted`)."""
        if self._table is None:
            extents, bounds = [], [(np.iinfo(np.int64).min, 0, 0)]
            for number, region in self.layout.regions.items():
                for extent in self._parts.get(number, []):
                    edges = max(extent.first, region.start), min(extent.stop, region.stop), extent.first
                    bounds.append(tuple(edge + region.offset for edge in edges))  # type: ignore[arg-type]
                    extents.append(extent)
            bounds[0] = (bounds[0][0],) * 3
            self._table = extents, np.array(bounds).T.copy()
        extents, (lows, highs, origins) = self._table
        homes = lows.searchsorted(wanted, "right") - 1
        homes[wanted >= highs[homes]] = 0
        starts = _starts((np.diff(wanted) != 1) | (np.diff(homes) != 0))
        stops = np.append(starts[1:], len(wanted))
        found = np.stack([homes[starts], wanted[starts] - origins[homes[starts]], starts, stops], 1)
        return [(extents[home - 1], row, start, stop) for home, row, start, stop in found.tolist() if home]


def _starts(breaks: np.ndarray) -> np.ndarray:
    """Where groups begin, given whether each element but the first begins one."""
    return np.append(0, np.flatnonzero(breaks) + 1)
