"""A working set: how its bytes are shared among the pools, and which of their items are to be in memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from humanize import naturalsize

from diskreplay.block import ranges
from diskreplay.errors import InvalidInput
from diskreplay.sampling.draw.items import WHOLE_EPISODES, AnchorRanges
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.draw.stretches import FEWEST_STRETCHES, Stay
from diskreplay.sampling.fetch.holding import Holding, RowRanges
from diskreplay.sampling.fill.shape import Shape
from diskreplay.storage.read.array_reader import groups
from diskreplay.storage.read.mapping import PAGE
from diskreplay.store.read.episode_index import Stretches
from diskreplay.tree import Key, name_of

STRETCH_BYTES = 1 << 20
"""Longer stretches would be read no faster, and would mix worse."""
STRETCHES_A_ROW = 1.0
"""There are at least so many stretches for each row of a batch. docs/beyond-ram.md shows what fewer would cost."""
_FEWEST_BATCHES = 4
"""A working set holds at least so many batches."""
_READ_BYTES = 8 << 20
"""Stretches are asked for together until they have so many bytes, since asking takes the sampler's own time."""
_READS_A_BATCH = 64
"""From a disk, the working set grows by so many reads at each batch, so the first batches need not wait for all."""


class WorkingSet:
    """Use inside `sources.hold`. It only chooses items and reads ahead: the batches never depend on what has come."""

    _pid: int
    _holdings: list[Holding]
    _orders: list[Any]

    def __init__(self, size: float, pools: list[Pool], shape: Shape):
        self._size = size
        self._pools = pools
        self._shape = shape
        self._start_afresh()

    def stays(self, rates: Sequence[float], world: int, workers: int) -> list[Stay | None]:
        """For each pool, given its rows of a batch. One that fits into its share has None, and is sampled exactly."""
        item_bytes = [self._item_bytes(pool) for pool in self._pools]
        sizes = [pool.count * own for pool, own in zip(self._pools, item_bytes, strict=True)]
        demands = [rate * own for rate, own in zip(rates, item_bytes, strict=True)]
        stays: list[Stay | None] = [None] * len(sizes)
        left = self._size
        waiting = sorted((sizes[at] / demand, at) for at, demand in enumerate(demands) if demand)
        while waiting and waiting[0][0] <= left / sum(demands[at] for _, at in waiting):
            left -= sizes[waiting.pop(0)[1]]
        if not waiting:
            return stays

        batch_bytes = sum(demands[at] for _, at in waiting)
        batches = left / workers / batch_bytes
        if batches < _FEWEST_BATCHES:
            enough = 1.1 * _FEWEST_BATCHES * workers * sum(demands)
            raise InvalidInput(
                f"a working set of {naturalsize(self._size)} is too small to mix batches of "
                f"{naturalsize(sum(demands))}. Give working_set={enough:.2g} or, for good mixing, far more."
            )
        for _, at in waiting:
            items = batches * rates[at] * 8 / 9  # the rest is for the stretches that come next
            longest = min(STRETCH_BYTES / item_bytes[at], items / max(rates[at], FEWEST_STRETCHES) / STRETCHES_A_ROW)
            length = 1 << int(np.log2(max(min(longest, self._pools[at].count / world), 1)))
            stays[at] = Stay(length, max(int(items / length), 1))
        return stays

    def hold(self, position: int, order: Any, entered: range, items_of: Callable[[range], AnchorRanges]) -> None:
        """Have the stretches that have `entered` read, wait for those that are due, and let go of earlier ones.

        `order` numbers a pool's stretches, and has their `stay`. Another one starts afresh.
        """
        if self._pid != os.getpid():  # threads do not come along through a fork
            self._start_afresh()
        if self._orders[position] is not order:
            self.release(position)
            self._orders[position] = order
        pool = self._pools[position]
        holding = self._holdings[position]

        together = int(max(min(_READ_BYTES / order.stay.length / pool.reader.step_bytes, order.stay.ahead / 4), 1))
        oldest = entered.start // together
        released = holding.release_before(oldest)
        first = max(holding.stop, oldest)
        stop = entered.stop // together
        for read in range(first, stop if holding.is_remote else min(first + released + _READS_A_BATCH, stop)):
            stretches = range(max(read * together, entered.start), (read + 1) * together)
            holding.add(read, self._rows_of(pool, items_of(stretches)))
        holding.wait_for((entered.start + order.stay.rounds - 1) // together)

    def release(self, position: int) -> None:
        if self._pid == os.getpid():
            self._holdings[position].release_before(None)

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._holdings = [Holding(pool.reader) for pool in self._pools]
        self._orders = [None] * len(self._pools)
        for pool in self._pools:
            pool.reader.held.clear()

    def _item_bytes(self, pool: Pool) -> float:
        """The stored bytes that a stretch has for each of its items."""
        step_bytes = pool.reader.step_bytes
        span = int(self._shape.offsets[-1] - self._shape.offsets[0]) + 1
        if pool.rule.stride == WHOLE_EPISODES:
            return step_bytes * pool.selection.count_steps() / max(pool.count, 1)
        steps = min(pool.rule.stride, span + PAGE / step_bytes)
        if pool.selection.conditions and pool.selection.tests().of_steps:  # its items may lie far apart
            steps = min(pool.rows.count(pool.selection.segments) / max(pool.count, 1), span + PAGE / step_bytes)
        return step_bytes * steps

    def _rows_of(self, pool: Pool, items: AnchorRanges) -> Iterator[RowRanges]:
        """The committed rows that these items have of each array that batches read."""
        names: dict[Key | str, str] = {stored: name_of(key) for key, stored in pool.reader.stored_keys.items()}
        steps_within = cache(partial(_steps_within, pool, items))
        has_closing_rows = pool.rule.needs_next or pool.rule.across
        for key in pool.reader.wanted:
            steps = steps_within(*self._reach_of(pool, names.get(key)))
            is_committed = steps.addresses > 0
            if key[0] == "observation":
                yield key, steps.observations[is_committed], steps.lengths[is_committed] + has_closing_rows
            else:
                yield key, steps.addresses[is_committed], steps.lengths[is_committed]

    def _reach_of(self, pool: Pool, name: str | None) -> tuple[int, int]:
        """How far from an anchor the steps start and stop that are read of this field, or with no name of the index."""
        shape = self._shape
        if pool.rule.stride == WHOLE_EPISODES:
            return 0, WHOLE_EPISODES
        reads_every_row = name is None or pool.rule.needs_next or shape.is_transition
        offsets = shape.offsets if reads_every_row else shape.offsets[shape.columns_of(str(name))]
        return int(offsets.min()), int(offsets.max()) + 1


def _steps_within(pool: Pool, items: AnchorRanges, before: int, after: int) -> Stretches:
    """The steps of their own episodes that lie from `before` up to `after` these items' anchors."""
    index = pool.index
    stride = pool.rule.stride
    places, firsts, lasts = items
    if stride > after - before:  # there are rows between one item and the next
        counts = (lasts - firsts) // stride + 1
        places = places.repeat(counts)
        firsts = lasts = firsts.repeat(counts) + stride * ranges(np.zeros_like(counts), counts)
    if len(places):
        starts, stops = groups((np.diff(places) != 0) | (np.abs(firsts[1:] - lasts[:-1]) > after - before))
        places, firsts, lasts = places[starts], firsts[starts], lasts[stops - 1]
    starts = np.maximum(np.minimum(firsts + before, index.stop[places] - 1), index.first[places])
    stops = np.minimum(lasts + after, index.stop[places])
    is_left = starts < stops
    return index.stretches(places[is_left], starts[is_left], stops[is_left])
