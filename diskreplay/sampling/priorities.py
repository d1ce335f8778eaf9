"""The priorities of one pool's items, following the store as it grows and evicts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.sampling.packing import pack, unpack
from diskreplay.sampling.pool import Pool
from diskreplay.sampling.sum_tree import SumTree
from diskreplay.store.rows import Ranges

_BATCH = 1 << 16


class Priorities:
    """Each visible step has a slot. One that is no item weighs 0.0, and an item of priority zero weighs -0.0."""

    def __init__(self, pool: Pool, rank: int, world: int):
        self.pool, self._rank, self._world = pool, rank, world
        self.count = 0
        self.version = -1
        self._held: Ranges = []
        self._regions: Ranges = []
        self._lay_out([])

    def drop_evicted(self) -> None:
        ranges = self.pool.selection.ranges()
        for ids in _ids(_without(self._held, ranges)):
            slots = self.slots(ids)
            self.count -= self._items_among(slots)
            self.tree.assign(slots, 0.0)

    def arrivals(self) -> Ranges:
        return _without(self.pool.selection.ranges(), self._held)

    def admit(self, arrivals: Ranges, priority: float) -> None:
        ranges = self.pool.selection.ranges()
        if _without(arrivals, self._regions):
            self._lay_out(ranges)
        for ids in _ids(arrivals):
            ids = ids if self.pool.plain else self.pool.opened_by(ids)
            slots = self.slots(ids[ids % self._world == self._rank] if self._world > 1 else ids)
            self.count += len(slots) - self._items_among(slots)
            self.tree.assign(slots, priority)
        self._held, self.version = ranges, self.pool.version

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Ids of anything but this pool's items are ignored. A priority of zero must be -0.0."""
        inside = self._edges.searchsorted(ids, "right") & 1
        if np.count_nonzero(inside) < len(ids):
            ids, priorities = ids[inside == 1], priorities[inside == 1]
        slots = self.slots(ids)
        if np.count_nonzero(items := self.tree.weights.take(slots).view(np.int64)) < len(slots):
            slots, priorities = slots[items != 0], priorities[items != 0]
        self.tree.assign(slots, priorities)

    def slots(self, ids: np.ndarray) -> np.ndarray:
        if len(self._shifts) == 1:
            return ids + self._shifts[0]
        return ids + self._shifts[self._edges.searchsorted(ids, "right") >> 1]

    def ids(self, slots: np.ndarray) -> np.ndarray:
        if len(self._shifts) == 1:
            return slots - self._shifts[0]
        return slots - self._shifts[self._firsts.searchsorted(slots, "right") - 1]

    def state(self) -> list[Any]:
        return [[low, pack(self._stretch(low, high))] for low, high in self._held]

    def load(self, state: list[Any]) -> None:
        """Restore the priorities of items that are still there. Those that are new since get the largest."""
        saved = [(low, unpack(text, np.float64)) for low, text in state]
        self.count, self._held = 0, []
        self._lay_out([])
        self.admit(self.arrivals(), max((weights.max() for _, weights in saved), default=0.0) or 1.0)
        for low, weights in saved:
            for ids in _ids([(low, low + len(weights))]):
                ids = ids[weights[ids - low].view(np.int64) != 0]
                self.update(ids, weights[ids - low])

    def _items_among(self, slots: np.ndarray) -> int:
        return int(np.count_nonzero(self.tree.weights[slots].view(np.int64)))

    def _stretch(self, low: int, high: int) -> np.ndarray:
        """The weights of held ids, which may lie in neighbouring regions."""
        first, last = self.slots(np.array([low, high - 1])).tolist()
        return self.tree.weights[first : last + 1]

    def _lay_out(self, ranges: Ranges) -> None:
        """Give each range of ids its slots, in order, with room to grow. The priorities move along."""
        kept = [(low, self._stretch(low, high)) for low, high in _without(self._held, _without(self._held, ranges))]
        limits = [*(low for low, _ in ranges[1:]), np.iinfo(np.int64).max]
        self._regions = [
            (low, min(limit, high + max((high - low) // 4, 1024)))
            for (low, high), limit in zip(ranges, limits, strict=False)
        ]
        self._edges = np.array(self._regions, np.int64).reshape(-1)
        sizes = self._edges[1::2] - self._edges[::2]
        self._firsts = np.cumsum(sizes) - sizes
        self._shifts = self._firsts - self._edges[::2]
        weights = np.zeros(SumTree.room_for(int(sizes.sum())))
        for low, stretch in kept:
            weights[self.slots(np.array([low]))[0] :][: len(stretch)] = stretch
        self.tree = SumTree(weights)


def _without(ranges: Ranges, others: Ranges) -> Ranges:
    """Subtract sorted ranges from sorted ranges."""
    left, position = [], 0
    for low, high in ranges:
        while position < len(others) and others[position][0] < high:
            if others[position][0] > low:
                left.append((low, others[position][0]))
            low = max(low, others[position][1])
            if low > high:
                break
            position += 1
        if low < high:
            left.append((low, high))
    return left


def _ids(ranges: Ranges) -> Iterator[np.ndarray]:
    for low, high in ranges:
        for first in range(low, high, _BATCH):
            yield np.arange(first, min(first + _BATCH, high))
