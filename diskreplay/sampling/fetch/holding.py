"""Keeping the rows of some stretches in memory for a while."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import ranges
from diskreplay.sampling.fetch.held_rows import HeldRows
from diskreplay.sampling.fetch.read_ahead import ReadAhead
from diskreplay.sampling.fetch.row_reader import RowReader
from diskreplay.storage.layout import WIDE
from diskreplay.storage.read.array_reader import groups
from diskreplay.storage.read.column import Column
from diskreplay.store.read.overlays import StoredValues
from diskreplay.tree import Key

RowRanges = tuple[Key | str, np.ndarray, np.ndarray]
"""An array, and the first addresses and the lengths of some ranges of its rows."""

_LOCAL_THREADS = 8
"""A disk is fastest with many requests under way."""
_GAP_BYTES = 16 << 10
"""Rows that lie closer together than this are read as one range."""


class _HeldRead(NamedTuple):
    reads: list[Future[Any]]
    mapped: list[tuple[Column, np.ndarray, np.ndarray]]
    """For each mapped array, the starts and the counts of its ranges of rows."""
    drops: list[Callable[[], None]]
    """The calls that drop its copies of rows."""


class Holding:
    """Threads read the stretches, in the order of their numbers. Use inside `handle.read`.

    Mapped rows stay in the page cache, and images in that or in the cache of their URL. Narrow rows that are not mapped
    would cost a request each, so they get a copy here.

    Attributes:
        stop: The number after that of the last read added.
    """

    def __init__(self, reader: RowReader):
        self._reader = reader
        self._threads = ReadAhead(reader.rows.backend.is_remote, _LOCAL_THREADS)
        self._held: dict[int, _HeldRead] = {}
        self._holders: Counter[tuple[Column, int]] = Counter()
        """For the start of each mapped range, how many reads have it. A stretch may have entered twice."""
        self.is_remote = reader.rows.backend.is_remote
        self._is_filled = False
        self.stop = 0

    def add(self, number: int, wanted: Iterable[RowRanges]) -> None:
        held = _HeldRead([], [], [])
        jobs = []
        for column, starts, counts, can_be_copied in self._columns_of(wanted):
            starts, counts = _joined(column.row.nbytes, starts, counts)
            if column.mapped is not None:
                held.mapped.append((column, starts, counts))
                self._holders.update((column, start) for start in starts.tolist())
            elif can_be_copied:
                jobs.append(self._copying(column, starts, counts, held))
            else:
                jobs.append(column.prefetching(ranges(starts, counts)))
        if held.mapped:
            jobs.append(partial(_run_all, [column.holding(*own) for column, *own in held.mapped]))
        held.reads.extend(filter(None, map(self._threads.run, jobs)))
        self._held[number] = held
        self.stop = number + 1

    def wait_for(self, number: int) -> None:
        """Until all that were wanted at the start have come, batches from a disk read their own rows, and do not wait.

        From a URL, the rows of one batch would take as many requests as a good part of the working set.
        """
        held = self._held.get(number)
        if held is None:
            return
        self._is_filled = self._is_filled or all(read.done() for read in held.reads)
        for read in held.reads if self._is_filled or self.is_remote else ():
            with suppress(Exception):  # the batch that needs these rows will meet the error too
                read.result()

    def release_before(self, number: int | None) -> int:
        """Return how many that were. With None, release all and start afresh."""
        count = len(self._held)
        while self._held and (number is None or next(iter(self._held)) < number):
            held = self._held.pop(next(iter(self._held)))
            for read in held.reads:
                read.cancel()
            _run_all(held.drops)
            if held.mapped:
                self._threads.run(partial(_run_all, [self._releasing(*own) for own in held.mapped]))
        if number is None:
            self._is_filled = False
            self.stop = 0
        return count - len(self._held)

    def _columns_of(self, wanted: Iterable[RowRanges]) -> Iterator[tuple[Column, np.ndarray, np.ndarray, bool]]:
        """Where the rows lie, with the values that edits have laid over them, and whether a copy here would be used."""
        rows = self._reader.rows
        for key, starts, counts in wanted:
            if not len(starts):
                continue
            column = rows.snapshot.columns[key]
            yield column, starts, counts, column.row.nbytes < WIDE
            for overlay in rows.edits.overlays.get(key, ()):
                if isinstance(overlay, StoredValues):
                    found = overlay.rows_of(self._reader.ids_at(ranges(starts, counts)))
                    found = found[found >= 0]
                    if len(found):
                        yield overlay.column, found + overlay.offset, np.ones_like(found), False

    def _releasing(self, column: Column, starts: np.ndarray, counts: np.ndarray) -> Callable[[], None]:
        is_last_holder = []
        for start in starts.tolist():
            others = self._holders.pop((column, start)) - 1
            if others:
                self._holders[column, start] = others
            is_last_holder.append(not others)
        return column.releasing(starts[is_last_holder], counts[is_last_holder])

    def _copying(self, column: Column, starts: np.ndarray, counts: np.ndarray, held: _HeldRead) -> Callable[[], None]:
        copies = self._reader.held.setdefault(column, HeldRows(column.row))
        read = column.reading(ranges(starts, counts), column.row.shape, cold=True)
        arrive, drop = copies.expect(starts, counts)
        held.drops.append(drop)
        return lambda: arrive(read())


def _run_all(jobs: list[Callable[[], None]]) -> None:
    for job in jobs:
        job()


def _joined(width: int, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort ranges of rows, and join those that touch or lie close together."""
    order = starts.argsort()
    starts = starts[order]
    stops = np.maximum.accumulate(starts + counts[order])
    firsts, ends = groups(starts[1:] - stops[:-1] > min(_GAP_BYTES // width, 256))
    return starts[firsts], stops[ends - 1] - starts[firsts]
