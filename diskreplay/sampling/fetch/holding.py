"""Keeping the rows of some stretches in memory for a while."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import ranges
from diskreplay.sampling.fetch.held_rows import HeldRows
from diskreplay.sampling.fetch.read_ahead import ReadAhead
from diskreplay.sampling.fetch.row_reader import RowReader
from diskreplay.storage.layout import WIDE
from diskreplay.storage.read.array_reader import groups
from diskreplay.storage.read.column import Column
from diskreplay.store.read.episode_index import Stretches

_LOCAL_THREADS = 8
"""A disk is fastest with many requests under way."""
_GAP_BYTES = 16 << 10
"""Rows that lie closer together than this are read as one range."""


class _Held(NamedTuple):
    name: tuple[int, int]
    """The same for the same rows, which may have entered twice."""
    reads: list[Future[Any]]
    releases: list[Callable[[], object]]


class Holding:
    """Threads read the stretches, in the order of their numbers. Use inside `handle.read`.

    Mapped rows stay in the page cache, and images in that or in the cache of their URL. Narrow rows that are not mapped
    would cost a request each, so they get a copy here.

    Attributes:
        stop: The number after that of the last stretch added.
    """

    def __init__(self, reader: RowReader):
        self._reader = reader
        self._threads = ReadAhead(reader.rows.backend.is_remote, _LOCAL_THREADS)
        self._held: dict[int, _Held] = {}
        self._names: Counter[tuple[int, int]] = Counter()
        self.is_remote = reader.rows.backend.is_remote
        self._is_filled = False
        self.stop = 0

    def add(self, number: int, rows: Stretches) -> None:
        reader = self._reader
        is_committed = rows.addresses > 0
        lengths = rows.lengths[is_committed]
        steps = rows.addresses[is_committed], lengths
        observations = rows.observations[is_committed], lengths + 1
        held = _Held((int(steps[0].sum()), int(lengths.sum())), [], [])
        for key in reader.wanted if len(lengths) else ():
            column = reader.rows.snapshot.columns[key]
            starts, counts = _joined(column.row.nbytes, *(observations if key[0] == "observation" else steps))
            if future := self._threads.run(self._reading(column, starts, counts, held.releases)):
                held.reads.append(future)
        self._held[number] = held
        self._names[held.name] += 1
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
            self._names[held.name] -= 1
            if not self._names[held.name]:
                del self._names[held.name]
                for release in held.releases:
                    release()
        if number is None:
            self._is_filled = False
            self.stop = 0
        return count - len(self._held)

    def _reading(
        self, column: Column, starts: np.ndarray, counts: np.ndarray, releases: list[Callable[[], object]]
    ) -> Callable[[], object]:
        """Return the job that reads these ranges of rows, and note how to let go of them."""
        if (holding := column.holding(starts, counts)) is not None:
            releases.append(lambda: self._threads.run(holding[1]))
            return holding[0]
        if column.row.nbytes >= WIDE:
            return column.prefetching(ranges(starts, counts))
        copies = self._reader.held.setdefault(column, HeldRows(column.row))
        read = column.reading(ranges(starts, counts), column.row.shape, cold=True)
        arrive, release = copies.expect(starts, counts)
        releases.append(release)
        return lambda: arrive(read())


def _joined(width: int, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort ranges of rows, and join those that touch or lie close together."""
    order = starts.argsort()
    starts = starts[order]
    stops = np.maximum.accumulate(starts + counts[order])
    firsts, ends = groups(starts[1:] - stops[:-1] > min(_GAP_BYTES // width, 256))
    return starts[firsts], stops[ends - 1] - starts[firsts]
