"""A column's raw rows as one NumPy array, indexed by address. Its chunks are either mapped or copied into it."""

from abc import ABC, abstractmethod

import numpy as np

from diskreplay.storage.codecs.by_name import RAW
from diskreplay.storage.manifest import Field
from diskreplay.storage.read.array_reader import Placement, groups, read_extent
from diskreplay.storage.read.mapping import PAGE, Reservation
from diskreplay.storage.read.source import LocalFiles


class Contiguous(ABC):
    """Making one, and `add`, raise `OSError` if the rows cannot be had this way. They can still be read."""

    writable = False

    def __init__(self, files: LocalFiles, row: Field, size: int):
        self._files = files
        self._width = row.nbytes
        self._memory = Reservation(size * row.nbytes, self.writable)
        self.rows = self._memory.bytes.view(row.dtype).reshape(-1, *row.shape)

    @abstractmethod
    def add(self, placement: Placement, committed: int) -> None:
        """Take in an extent that is new or has changed, and whose rows are committed up to that address."""

    def remove(self, placement: Placement) -> None:
        """Let go of an extent whose rows are all evicted, and so are any before them in its part."""
        start = placement.start * self._width // PAGE * PAGE
        stop = placement.stop * self._width // PAGE * PAGE
        if start < stop:
            self._memory.clear(placement.start, start, stop - start)

    def prefetch(self, addresses: np.ndarray) -> None:  # noqa: B027
        """Start the disk on these rows, which are in order, without waiting for it."""

    def hold(self, starts: np.ndarray, counts: np.ndarray) -> None:  # noqa: B027
        """Wait until these ranges of rows are in memory."""

    def release(self, starts: np.ndarray, counts: np.ndarray) -> None:  # noqa: B027
        """Let these leave it. They stay readable."""


class MappedSideBySide(Contiguous):
    """Each chunk is mapped at its own addresses. That takes chunks that start and end on a page."""

    def add(self, placement: Placement, committed: int) -> None:
        extent, width = placement.extent, self._width
        edges = (extent.offset, extent.first * width, extent.stop * width)
        if extent.codec != RAW or any(edge % PAGE for edge in edges):
            raise OSError("this chunk cannot lie beside others")
        # Two things stay unmapped, since touching them can raise SIGBUS: what lies past the file's end, and the hole
        # before an array's first row, which tmpfs has to find room for.
        start = placement.start * width // PAGE * PAGE
        stop = min(placement.stop, extent.present + placement.shift) * width
        offset = extent.offset + start - (extent.first + placement.shift) * width
        self._files.forget(extent.path)  # the file may have been replaced by a copy
        with self._files.opened_briefly(extent.path) as descriptor:
            self._memory.place(placement.start, start, stop - start, descriptor, offset)

    def prefetch(self, addresses: np.ndarray) -> None:
        starts, stops = groups(np.diff(addresses) > max(1, PAGE // self._width))
        firsts = addresses[starts]
        counts = addresses[stops - 1] + 1 - firsts
        self._memory.prefetch(firsts * self._width, counts * self._width)

    def hold(self, starts: np.ndarray, counts: np.ndarray) -> None:
        self._memory.load(starts * self._width, counts * self._width)

    def release(self, starts: np.ndarray, counts: np.ndarray) -> None:
        self._memory.unload(starts * self._width, counts * self._width)


class CopiedToRam(Contiguous):
    """For small arrays on a network file system, where a map is unsafe and a system call for each row is slow."""

    writable = True

    def __init__(self, files: LocalFiles, row: Field, size: int):
        super().__init__(files, row, size)
        self._copied: dict[int, int] = {}
        """For each extent, by its first address: where the rows stop that have been copied."""

    def add(self, placement: Placement, committed: int) -> None:
        start = self._copied.get(placement.start, placement.start)
        stop = min(placement.stop, committed)
        if start < stop:
            read_extent(self._files, placement.extent, start - placement.shift, self.rows[start:stop])
            self._files.forget(placement.extent.path)
            self._copied[placement.start] = stop

    def remove(self, placement: Placement) -> None:
        super().remove(placement)
        self._copied.pop(placement.start, None)
