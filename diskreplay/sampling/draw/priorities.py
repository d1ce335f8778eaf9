"""The priorities of one pool's items, following the store as it grows and evicts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.compiling import in_place, kernel
from diskreplay.sampling.draw.id_ranges import deal, ids_in, in_both, without
from diskreplay.sampling.draw.item_table import HIGH, first_anchor, is_anchor
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.draw.state import pack, unpack
from diskreplay.sampling.draw.sum_tree import SumTree, update_ancestors
from diskreplay.searching import last_at_most
from diskreplay.store.read.compiled_table import entry_of
from diskreplay.store.read.episode_table import (
    ORIGIN,
    STORED_FIRST,
    STORED_STOP,
    TO_ADDRESS,
    DamagedIndex,
)
from diskreplay.store.read.follower import Follower
from diskreplay.store.read.matches import REVISION
from diskreplay.store.read.rows import Ranges

FirstPriority = Callable[[Pool, np.ndarray], np.ndarray]
"""Gives the priority of a pool's new items, from their addresses: one for each, or one for all."""

_LEAST_ROOM = 1024
_STEPS_AT_ONCE = 1 << 16
_LOW, _HIGH, _FIRST_SLOT = range(3)
"""The rows of the table of regions."""
_SEEN_HIGH, _SEEN_ORIGIN, _SEEN_REVISION = range(3)
"""What is remembered of each episode, to tell which of its steps may have become items or ceased to be."""


class Priorities:
    """Each step that is not evicted has a slot in a tree. Slots lie in *regions*: ranges of ids, with room to grow.

    Attributes:
        count: How many slots are items. The others weigh nothing.
    """

    count: int
    _held: Ranges
    _resets: int
    _gaps: object

    def __init__(self, pool: Pool, rank: int, world: int):
        self.pool = pool
        self.changes = -1
        self._rank = rank
        self._world = world
        self._addresses, self._are_items = np.empty((2, _STEPS_AT_ONCE), np.int64)
        self._start_over([])

    def drop_evicted(self, visible: Ranges) -> None:
        rows = self.pool.rows
        for low, high in without(self._held, visible):
            self.count -= _drop(*self._arrays, low, high)
        if self._gaps is not rows.edits.gaps:  # `compact` has removed steps from inside the ranges
            for ids in ids_in(self._held):
                removed = ids[~rows.is_visible(ids)]
                self.count += _admit(*self._arrays, removed, np.zeros_like(removed), np.zeros(1))
            self._gaps = rows.edits.gaps

    def admit(self, visible: Ranges, first_priority: FirstPriority) -> None:
        """Give a priority to each step that has become an item, and take it from each that has ceased to be one."""
        pool = self.pool
        if without(visible, self._regions):
            self._lay_out(_with_room(visible), in_both(self._held, visible))
        self._held = visible
        if self._resets != pool.rows.resets:
            self._doubt_everything()
        self._resets = -1  # if this is interrupted, the next call looks at every step

        index = pool.index
        places = self._follower.changed()
        doubts = _in_doubt(index.episodes, pool.table, pool.matching[0], pool.rule.lag, self._follower.table, places)
        count = _STEPS_AT_ONCE
        while count == _STEPS_AT_ONCE:
            count = _next_steps(*pool.testing, index.entries, doubts, self._addresses, self._are_items)
            addresses = self._addresses[:count]
            ids = pool.reader.ids_at(addresses)
            if self._world > 1:
                self._are_items[:count] &= deal(ids, self._world) == self._rank
            self.count += _admit(*self._arrays, ids, self._are_items, first_priority(pool, addresses))
        self._follower.caught_up()
        self._resets = pool.rows.resets
        self.changes = pool.changes

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Ids of anything but this pool's items are ignored."""
        _update(*self._arrays, ids, priorities)

    def ids_in(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids in the slots of one batch, and how often each is expected to come in such a batch."""
        ids = np.empty(len(slots), np.int64)
        chances = np.empty(len(slots))
        _read_slots(self._arrays[0], self.tree.weights, len(slots) / self.tree.total(), slots, ids, chances)
        return ids, chances

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return _slots_of(self._arrays[0], ids)

    def state(self) -> dict[str, Any]:
        """Which slot a random number leads to depends on the regions. An item of priority 0 is saved as -0.0."""
        weights = []
        for low, slots in self._slices(self._held):
            own = self.tree.weights[slots]
            weights.append([low, pack(np.where(self._is_item[slots] & (own == 0), -0.0, own))])
        return {"regions": [list(region) for region in self._regions], "weights": weights}

    def load(self, state: dict[str, Any], first_priority: FirstPriority | None = None) -> None:
        """Items that are still there get their saved priorities. New ones get the largest, unless told otherwise."""
        saved = [(low, unpack(text, np.float64)) for low, text in state["weights"]]
        largest = max((weights.max() for _, weights in saved), default=0.0) or 1.0
        self._start_over([(low, high) for low, high in state["regions"]])
        self.admit(self.pool.ranges(), first_priority or (lambda *_: np.array([largest])))
        for low, weights in saved:
            for ids in ids_in([(low, low + len(weights))]):
                items = ids[weights[ids - low].view(np.int64) != 0]
                self.update(items, np.abs(weights[items - low]))

    def _start_over(self, regions: Ranges) -> None:
        self.count = 0
        self._held = []
        """The ids that were not evicted at the last look."""
        self._resets = -1
        self._gaps = self.pool.rows.edits.gaps
        self._lay_out(regions, [])

    def _doubt_everything(self) -> None:
        """Undone steps take with them the windows that they had completed, and leave their episodes' ids to others."""
        index = self.pool.index
        follower = Follower(index, 3)
        places = follower.changed()
        if self.count:
            is_own = np.isin(index.expert, list(self.pool.selection.segments))
            follower.table[places, _SEEN_HIGH] = index.stored_stop * is_own
            follower.table[places, _SEEN_REVISION] = -1
        self._follower = follower

    def _slices(self, ranges: Ranges) -> list[tuple[int, slice]]:
        """Each range's first id, and its slots. A range may lie in neighbouring regions."""
        firsts = self.slots(np.array([low for low, _ in ranges], np.int64)).tolist() if ranges else []
        return [(low, slice(first, first + high - low)) for first, (low, high) in zip(firsts, ranges, strict=True)]

    def _lay_out(self, regions: Ranges, kept: Ranges) -> None:
        """Give each region its slots, in order, in a new tree that has the weights of the `kept` ids."""
        lows, highs = np.array(regions, np.int64).reshape(-1, 2).T
        sizes = highs - lows
        table = np.stack([lows, highs, sizes.cumsum() - sizes])
        tree = SumTree(int(sizes.sum()))
        is_item = np.zeros(len(tree.weights), bool)
        for ids in ids_in(kept):
            slots = _slots_of(table, ids)
            old_slots = self.slots(ids)
            tree.assign(slots, self.tree.weights[old_slots])
            is_item[slots] = self._is_item[old_slots]
        self._regions: Ranges = regions
        self.tree: SumTree = tree
        self._is_item: np.ndarray = is_item
        self._arrays: tuple[np.ndarray, ...] = (table, is_item, *tree.arrays)


def _with_room(ranges: Ranges) -> Ranges:
    """Lengthen each range by a quarter, but not into the next."""
    limits = [low for low, _ in ranges[1:]] + [np.iinfo(np.int64).max]
    regions = []
    for (low, high), limit in zip(ranges, limits, strict=False):
        room = max((high - low) // 4, _LEAST_ROOM)
        regions.append((low, min(high + room, limit)))
    return regions


@in_place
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
def _in_doubt(
    episodes: np.ndarray, table: np.ndarray, matches: np.ndarray, lag: int, seen: np.ndarray, places: np.ndarray
) -> np.ndarray:
    """For each episode its place, and the range of its stored steps that need a look. Mostly those are its newest."""
    doubts = np.empty((len(places), 3), np.int64)
    for row, place in enumerate(places):
        high = min(table[place, HIGH], episodes[place, STORED_STOP])
        revision = matches[place, REVISION] if len(matches) else 0
        start = min(high, seen[place, _SEEN_HIGH])
        if lag < 0:  # what was the last step stood for the anchors past it
            start -= 1 - lag
        if revision != seen[place, _SEEN_REVISION] or episodes[place, ORIGIN] != seen[place, _SEEN_ORIGIN]:
            start = 0
        doubts[row, 0] = place
        doubts[row, 1] = max(start, episodes[place, STORED_FIRST])
        doubts[row, 2] = min(max(high, seen[place, _SEEN_HIGH]), episodes[place, STORED_STOP])
        seen[place, _SEEN_HIGH] = high
        seen[place, _SEEN_ORIGIN] = episodes[place, ORIGIN]
        seen[place, _SEEN_REVISION] = revision
    return doubts


@in_place
def _next_steps(
    episodes: np.ndarray,
    table: np.ndarray,
    matches: np.ndarray,
    steps: np.ndarray,
    lag: int,
    stride: int,
    needs_next: bool,
    entries: np.ndarray,
    doubts: np.ndarray,
    addresses: np.ndarray,
    are_items: np.ndarray,
) -> int:
    """Take steps out of `doubts` until `addresses` is full, noting whether an item goes by each. Return how many."""
    count = 0
    for row in range(len(doubts)):
        place = doubts[row, 0]
        while doubts[row, 1] < doubts[row, 2] and count < len(addresses):
            step = doubts[row, 1]
            anchor = first_anchor(episodes, lag, stride, needs_next, place, step)
            addresses[count] = step + entries[entry_of(episodes, entries, place, step), TO_ADDRESS]
            are_items[count] = is_anchor(table, matches, steps, stride, place, anchor)
            doubts[row, 1] += 1
            count += 1
    return count


@kernel
def _admit(
    regions: np.ndarray,
    is_item: np.ndarray,
    sums: np.ndarray,
    peaks: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    are_items: np.ndarray,
    priorities: np.ndarray,
) -> int:
    """Set which of these steps are items. Those that were keep their weights. Return how many more there are."""
    weights = sums.reshape(-1)
    slots = _slots_of(regions, ids)
    for slot in slots:
        if slot < 0:
            raise DamagedIndex
    gained = 0
    for row, slot in enumerate(slots):
        if is_item[slot] != are_items[row]:
            gained += 1 if are_items[row] else -1
            weights[slot] = priorities[min(row, len(priorities) - 1)] if are_items[row] else 0.0
            is_item[slot] = are_items[row]
    update_ancestors(sums, peaks, starts, slots)
    return gained


@kernel
def _drop(
    regions: np.ndarray,
    is_item: np.ndarray,
    sums: np.ndarray,
    peaks: np.ndarray,
    starts: np.ndarray,
    low: int,
    high: int,
) -> int:
    """Empty the slots of a range of ids. Return how many were items."""
    gained = 0
    for first in range(low, high, _STEPS_AT_ONCE):
        ids = np.arange(first, min(first + _STEPS_AT_ONCE, high))
        gained += _admit(regions, is_item, sums, peaks, starts, ids, np.zeros_like(ids), np.zeros(1))
    return -gained


@kernel
def _update(
    regions: np.ndarray,
    is_item: np.ndarray,
    sums: np.ndarray,
    peaks: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    priorities: np.ndarray,
) -> None:
    """Set the weights of those ids that are items."""
    weights = sums.reshape(-1)
    slots = _slots_of(regions, ids)
    count = 0
    for row in range(len(slots)):
        slot = slots[row]
        if slot >= 0 and is_item[slot]:
            weights[slot] = priorities[row]
            slots[count] = slot
            count += 1
    update_ancestors(sums, peaks, starts, slots[:count])
