"""The priorities of one pool's items, following the store as it grows, evicts and is edited."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.sampling.draw import slots as kernels
from diskreplay.sampling.draw.id_ranges import deal, ids_in, in_both, without
from diskreplay.sampling.draw.items import ITEM_COLUMNS, Items
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.draw.slots import FIRST_SLOT, HIGH, LOW, NO_ROOM, SEEN_HIGH, SEEN_REVISION, USED_HIGH, USED_LOW
from diskreplay.sampling.draw.state import pack, unpack
from diskreplay.sampling.draw.sum_tree import SumTree
from diskreplay.store.read.follower import Follower
from diskreplay.store.read.rows import Ranges, damaged_index

FirstPriority = Callable[[Pool, np.ndarray], np.ndarray]
"""Gives the priority of a pool's new items from their addresses: one for each, or one for all."""

LARGEST = np.array([np.nan])
"""A first priority that stands for the largest there is."""

_LEAST_ROOM = 1024
_STEPS_AT_ONCE = 1 << 16


class Priorities:
    """Each step has a slot in a tree of sums. Slots lie in *regions*: ranges of ids, with room to grow.

    Attributes:
        count: How many slots hold an item. The others weigh nothing.
    """

    count: int
    tree: SumTree
    _follower: Follower
    _layout: int
    _changes: int
    _resets: int
    _arrays: tuple[np.ndarray, ...]
    """The first arguments of the kernels in slots.py."""

    def __init__(self, pool: Pool, rank: int, world: int):
        self.pool = pool
        self._rank = rank
        self._world = world
        self._steps = np.empty((3, _STEPS_AT_ONCE), np.int64)
        self._start_over([])

    def sync(self, first_priority: FirstPriority | None, others_peak: float) -> None:
        """Give a priority to each step that has become an item, and take it from each that has ceased to be one."""
        pool = self.pool
        rows = pool.rows
        is_same_layout = self._layout == rows.layout
        if is_same_layout and self._changes == pool.changes:
            return
        if not is_same_layout:
            self._follow_commit()
        self._layout = self._resets = -1  # if this is interrupted, the next call looks at every step

        index = pool.index
        follower = self._follower
        follower.align()
        position = 0
        while position >= 0:
            position, count = kernels.steps_in_doubt(
                *pool.testing,
                *(index.ids, index.entries, index.counters, follower.table, follower.changes),
                *(is_same_layout, position, self._steps),
            )
            if count:
                self._admit(count, first_priority, others_peak)
        follower.caught_up()
        self._changes = pool.changes
        self._layout = rows.layout
        self._resets = rows.resets

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> int:
        """Ids of anything but this pool's items are ignored. Return how many were not."""
        return kernels.set_weights(*self._arrays, ids, priorities)

    def items_in(self, slots: np.ndarray) -> Items:
        """The first item that goes by each slot's step, with its chance in a batch of these."""
        items = np.empty((len(slots), ITEM_COLUMNS), np.int64)
        kernels.read_slots(*self._arrays, self.pool.index.id, slots, items)
        return items

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return kernels.slots_of(self._arrays[0], ids)

    def state(self) -> dict[str, Any]:
        """Which slot a random number leads to depends on the regions. An item of priority 0 is saved as -0.0."""
        regions, anchors, *_ = self._arrays
        weights = []
        for low, _, first_slot, used_low, used_high in regions.T.tolist():
            if used_low < used_high:
                slots = slice(first_slot + used_low - low, first_slot + used_high - low)
                own = self.tree.weights[slots]
                weights.append([used_low, pack(np.where((anchors[slots, 1] > 0) & (own == 0), -0.0, own))])
        return {"regions": regions[[LOW, HIGH]].T.tolist(), "weights": weights}

    def load(self, state: dict[str, Any], first_priority: FirstPriority | None) -> None:
        """Items that are still there get their saved priorities. New ones get the largest, unless told otherwise."""
        saved = [(low, unpack(text, np.float64)) for low, text in state["weights"]]
        self._start_over([(low, high) for low, high in state["regions"]])
        self.sync(first_priority, max((weights.max() for _, weights in saved), default=0.0))
        for low, weights in saved:
            for ids in ids_in([(low, low + len(weights))]):
                items = ids[weights[ids - low].view(np.int64) != 0]
                self.update(items, np.abs(weights[items - low]))

    def _start_over(self, regions: Ranges) -> None:
        self.count = 0
        self._layout = self._resets = self._changes = -1
        self._gaps = self.pool.rows.edits.gaps
        self._lay_out(regions, [])

    def _used(self) -> Ranges:
        return [(low, high) for low, high in self._arrays[0][[USED_LOW, USED_HIGH]].T.tolist() if low < high]

    def _follow_commit(self) -> None:
        """The rows of steps that a commit has evicted or removed may be gone, so those are found by their ids."""
        pool = self.pool
        rows = pool.rows
        stored = pool.ranges()
        is_compacted = self._gaps is not rows.edits.gaps
        for ids in ids_in(self._used() if is_compacted else without(self._used(), stored)):
            self.count -= kernels.empty_slots(*self._arrays, ids[~rows.is_visible(ids)])
        for region in self._arrays[0].T:
            left = in_both([(region[USED_LOW], region[USED_HIGH])], stored) or [(region[HIGH], region[LOW])]
            region[USED_LOW], region[USED_HIGH] = left[0][0], left[-1][1]
        self._gaps = rows.edits.gaps

        # Undone steps take their windows along, and leave their episodes' ids to others.
        if self._resets != rows.resets:
            self._follower = Follower(pool.index, kernels.SEEN_COLUMNS)
            places = self._follower.changed()
            if self.count:
                is_own = np.isin(pool.index.expert, list(pool.selection.segments))
                self._follower.table[places, SEEN_HIGH] = pool.index.stored_stop * is_own
                self._follower.table[places, kernels.SEEN_FIRST] = pool.index.stored_first
                self._follower.table[places, SEEN_REVISION] = -1

    def _admit(self, count: int, first_priority: FirstPriority | None, others_peak: float) -> None:
        pool = self.pool
        addresses = self._steps[kernels.ADDRESS, :count]
        ids = pool.reader.ids_at(addresses)
        if self._world > 1:
            self._steps[kernels.ANCHOR, :count][deal(ids, self._world) != self._rank] = -1
        arguments = (ids, self._steps, first_priority(pool, addresses) if first_priority else LARGEST, others_peak)
        gained = kernels.admit(*self._arrays, *arguments)
        if gained == NO_ROOM:
            self._lay_out(_with_room(pool.ranges()), self._used())
            gained = kernels.admit(*self._arrays, *arguments)
        if gained == NO_ROOM:
            raise damaged_index(pool.rows)
        self.count += gained

    def _lay_out(self, regions: Ranges, used: Ranges) -> None:
        """Give each region its slots, in order, in a new tree. It takes over what the `used` ids have."""
        index = self.pool.index
        table = np.zeros((kernels.REGION_ROWS, len(regions)), np.int64)
        table[[LOW, HIGH]] = table[[USED_HIGH, USED_LOW]] = np.array(regions, np.int64).reshape(-1, 2).T
        sizes = table[HIGH] - table[LOW]
        table[FIRST_SLOT] = sizes.cumsum() - sizes
        tree = SumTree(int(sizes.sum()))
        is_small = max(index.id.max(initial=0), index.stored_stop.max(initial=0)) < 1 << 31
        anchors = np.zeros((len(tree.weights), 2), np.uint32 if is_small else np.int64)
        arrays = (table, anchors, *tree.arrays)
        count = 0
        for ids in ids_in(in_both(used, regions)):
            old = self.slots(ids)
            count += kernels.take_over(*arrays, ids, self._arrays[1][old], self.tree.weights[old])
        self.tree, self._arrays, self.count = tree, arrays, count


def _with_room(ranges: Ranges) -> Ranges:
    """Lengthen each range by a quarter, but not into the next."""
    limits = [low for low, _ in ranges[1:]] + [np.iinfo(np.int64).max]
    regions = []
    for (low, high), limit in zip(ranges, limits, strict=False):
        room = max((high - low) // 4, _LEAST_ROOM)
        regions.append((low, min(high + room, limit)))
    return regions
