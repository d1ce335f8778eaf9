"""The priorities of one pool's items, following the store as it grows and evicts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.compiling import kernel
from diskreplay.sampling.copying import DamagedIndex
from diskreplay.sampling.id_ranges import deal, ids_in, in_both, without
from diskreplay.sampling.pool import Pool
from diskreplay.sampling.state import pack, unpack
from diskreplay.sampling.sum_tree import SumTree, update_ancestors
from diskreplay.storage.read.searching import last_at_most
from diskreplay.store.read.rows import Ranges

FirstPriority = Callable[[Pool, np.ndarray], np.ndarray | float]
"""Gives the priority of a pool's new items, from their ids."""

_LEAST_ROOM = 1024
_LOW, _HIGH, _FIRST_SLOT = range(3)
"""The rows of the table of regions."""


class PriorityTable:
    """Each visible step has a slot in a tree. Slots are laid out in *regions*: ranges of ids, with room to grow.

    A slot that is no item weighs 0.0, and an item of priority zero weighs -0.0.
    """

    def __init__(self, pool: Pool, rank: int, world: int):
        self.pool = pool
        self.count = 0
        """How many slots are items."""
        self.version = -1
        self._rank = rank
        self._world = world
        self._held: Ranges = []
        """The ids that were visible at the last look."""
        self._resets = pool.rows.resets
        self._rebuilds = pool.rebuilds
        self._revisions = pool.follow_revisions()
        self._lay_out([], [])

    def drop_evicted(self, visible: Ranges) -> None:
        gone = without(self._held, visible)
        was_reset = self._resets != self.pool.rows.resets
        self._resets = self.pool.rows.resets
        was_edited = self._rebuilds != self.pool.rebuilds
        self._rebuilds = self.pool.rebuilds
        # Undone steps take with them the windows that they had completed, and an edit can make or unmake any item.
        if (gone and was_reset) or (self._held and was_edited):
            self._restore(self._regions, self._weights_by_range(self._held))
            return
        for ids in ids_in(gone):
            self._drop(ids)

    def admit(self, visible: Ranges, first_priority: FirstPriority) -> None:
        """Give a priority to each item that new steps have brought."""
        arrivals = without(visible, self._held)
        if without(arrivals, self._regions):
            self._lay_out(_with_room(visible), self._weights_by_range(in_both(self._held, visible)))
        for arrived in ids_in(arrivals):
            self._enter(self.pool.completed_by(arrived), first_priority)
            self._drop(self.pool.displaced_by(arrived))
        self._held = visible
        if self._revisions:
            self._revise(self.pool.revised_steps(self._revisions), first_priority)
        self.version = self.pool.version

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Ids of anything but this pool's items are ignored. A priority of zero must be -0.0."""
        _update(self._regions_table, *self.tree.arrays, ids, priorities)

    def items_at(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids in the slots of one batch, and how often each is expected to come in such a batch."""
        ids = np.empty(len(slots), np.int64)
        chances = np.empty(len(slots))
        _read_slots(self._regions_table, self.tree.weights, len(slots) / self.tree.total(), slots, ids, chances)
        return ids, chances

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return _slots_of(self._regions_table, ids)

    def state(self) -> dict[str, Any]:
        """Which slot a random number leads to depends on the regions, so they are part of it."""
        weights = [[low, pack(weights)] for low, weights in self._weights_by_range(self._held)]
        return {"regions": [list(region) for region in self._regions], "weights": weights}

    def load(self, state: dict[str, Any], first_priority: FirstPriority | None = None) -> None:
        regions = [(low, high) for low, high in state["regions"]]
        self._restore(regions, [(low, unpack(text, np.float64)) for low, text in state["weights"]], first_priority)

    def _restore(
        self, regions: Ranges, saved: list[tuple[int, np.ndarray]], first_priority: FirstPriority | None = None
    ) -> None:
        """Items that are still there get their saved priorities. New ones get the largest, unless told otherwise."""
        largest = max((weights.max() for _, weights in saved), default=0.0) or 1.0
        self.count = 0
        self._held = []
        self._lay_out(regions, [])
        self.admit(self.pool.ranges(), first_priority or (lambda pool, ids: largest))
        for low, weights in saved:
            for ids in ids_in([(low, low + len(weights))]):
                items = ids[weights[ids - low].view(np.int64) != 0]
                self.update(items, weights[items - low])

    def _enter(self, ids: np.ndarray, first_priority: FirstPriority) -> None:
        if self._world > 1:
            ids = ids[deal(ids, self._world) == self._rank]
        if len(ids):
            priorities = np.empty(len(ids))
            priorities[:] = first_priority(self.pool, ids)
            self.count += _assign(self._regions_table, *self.tree.arrays, ids, priorities)

    def _revise(self, steps: np.ndarray, first_priority: FirstPriority) -> None:
        """Of these steps, drop those that are no longer items, and enter those that have become so."""
        was_item = self.tree.weights[self.slots(steps)].view(np.int64) != 0
        is_item = np.isin(steps, self.pool.first_items(steps).ids)
        self._drop(steps[~is_item])
        self._enter(steps[is_item & ~was_item], first_priority)

    def _drop(self, ids: np.ndarray) -> None:
        if len(ids):
            self.count += _assign(self._regions_table, *self.tree.arrays, ids, np.zeros(len(ids)))

    def _weights_by_range(self, ranges: Ranges) -> list[tuple[int, np.ndarray]]:
        """Each range's first id, and the weights from there on. A range may lie in neighbouring regions."""
        found = []
        for low, high in ranges:
            first = self.slots(np.array([low])).item()
            found.append((low, self.tree.weights[first : first + high - low]))
        return found

    def _lay_out(self, regions: Ranges, kept: list[tuple[int, np.ndarray]]) -> None:
        """Give each region its slots, in order, in a new tree that has the `kept` weights."""
        self._regions = regions
        lows, highs = np.array(regions, np.int64).reshape(-1, 2).T
        sizes = highs - lows
        self._regions_table = np.stack([lows, highs, sizes.cumsum() - sizes])
        self.tree = SumTree(int(sizes.sum()))
        for low, weights in kept:
            for ids in ids_in([(low, low + len(weights))]):
                self.tree.assign(self.slots(ids), weights[ids - low])


def _with_room(ranges: Ranges) -> Ranges:
    """Lengthen each range by a quarter, but not into the next."""
    limits = [low for low, _ in ranges[1:]] + [np.iinfo(np.int64).max]
    regions = []
    for (low, high), limit in zip(ranges, limits, strict=False):
        room = max((high - low) // 4, _LEAST_ROOM)
        regions.append((low, min(high + room, limit)))
    return regions


@kernel
def _read_slots(
    regions: np.ndarray, weights: np.ndarray, scale: float, slots: np.ndarray, ids: np.ndarray, chances: np.ndarray
) -> None:
    first_slots = regions[_FIRST_SLOT]
    for item in range(len(slots)):
        region = last_at_most(first_slots, slots[item])
        ids[item] = slots[item] - first_slots[region] + regions[_LOW, region]
        chances[item] = weights[slots[item]] * scale


@kernel
def _slots_of(regions: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """An id that lies in no region gets -1."""
    slots = np.empty(len(ids), np.int64)
    lows = regions[_LOW]
    for item in range(len(ids)):
        region = last_at_most(lows, ids[item])
        is_inside = len(lows) > 0 and lows[region] <= ids[item] < regions[_HIGH, region]
        slots[item] = ids[item] - lows[region] + regions[_FIRST_SLOT, region] if is_inside else -1
    return slots


@kernel
def _is_item(weight: float) -> bool:
    """The weight of an item is positive, or else a zero with the minus sign."""
    return weight > 0 or np.signbit(weight)


@kernel
def _assign(
    regions: np.ndarray, sums: np.ndarray, peaks: np.ndarray, starts: np.ndarray, ids: np.ndarray, new: np.ndarray
) -> int:
    """Set the weights of visible steps. Return how many more of them are items now."""
    weights = sums.reshape(-1)
    slots = _slots_of(regions, ids)
    for slot in slots:
        if slot < 0:
            raise DamagedIndex
    gained = 0
    for item in range(len(slots)):
        gained += int(_is_item(new[item])) - int(_is_item(weights[slots[item]]))
        weights[slots[item]] = new[item]
    update_ancestors(sums, peaks, starts, slots)
    return gained


@kernel
def _update(
    regions: np.ndarray, sums: np.ndarray, peaks: np.ndarray, starts: np.ndarray, ids: np.ndarray, new: np.ndarray
) -> None:
    """Set the weights of those ids that are items."""
    weights = sums.reshape(-1)
    slots = _slots_of(regions, ids)
    count = 0
    for item in range(len(slots)):
        slot = slots[item]
        if slot >= 0 and _is_item(weights[slot]):
            weights[slot] = new[item]
            slots[count] = slot
            count += 1
    update_ancestors(sums, peaks, starts, slots[:count])
