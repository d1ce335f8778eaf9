"""A pool: the items that one view, or one segment of it, offers to a selector."""

from operator import is_not
from typing import Any

import numpy as np

from diskreplay.block import ranges
from diskreplay.compiling import bound
from diskreplay.sampling.draw import item_table
from diskreplay.sampling.draw.chains import NO_LINKS, Chains
from diskreplay.sampling.draw.item_table import BLOCK, COUNT, HIGH, LISTED, LOW
from diskreplay.sampling.draw.items import (
    ANCHOR,
    EPISODE,
    ITEM_COLUMNS,
    NO_ITEMS,
    PLACE,
    WHOLE_EPISODES,
    AnchorRanges,
    FrozenItems,
    ItemRule,
    Items,
)
from diskreplay.sampling.draw.randomness import RandomSource
from diskreplay.sampling.fetch.row_reader import RowReader
from diskreplay.store.read import matches
from diskreplay.store.read.episode_table import CHANGES, LONG_AGO, SIZE, last_step
from diskreplay.store.read.rows import Ranges, damaged_index
from diskreplay.store.read.steps import locate
from diskreplay.store.selection import Selection

_INT64 = np.dtype(np.int64)
_NO_MATCHES = (np.zeros((0, matches.COLUMNS), np.int64), np.zeros(0, np.int64))


class Pool:
    """Numbers its items from 0 to `count`, episode by episode and step by step. Use inside `handle.read`, after `sync`.

    The numbers do not depend on when commits happened. They do not give an item's age, since envs take turns.

    Attributes:
        source: The position of its view in a `Mix`.
        changes: The index's count of changes at the last `sync`.
        table: See item_table.py.
        matching: The table and the steps of the view's `Matches`.
        links: See chains.py. It is empty unless windows run across episodes.
    """

    def __init__(self, source: int, selection: Selection, rule: ItemRule, reader: RowReader):
        self.source = source
        self.selection = selection
        self.rule = rule
        self.reader = reader
        self.rows = selection.handle.rows
        self.index = selection.handle.index
        self.index.use_compiler()
        self.chains = Chains(self.index, rule.length) if rule.across else None
        self.count = 0
        self.changes = LONG_AGO
        self.matching = _NO_MATCHES
        self.links = NO_LINKS
        self.table = np.zeros((0, item_table.TABLE_COLUMNS), np.int64)
        self._matches = selection.matches(1 if rule.stride == WHOLE_EPISODES else rule.stride)
        self._has_followers = self._matches is not None or rule.across
        self._segments = sum(1 << expert for expert in selection.segments)
        self._tests_steps = False
        self._followed = (*self.matching, self.links, self._tests_steps)
        self._generation = -1
        self._room = -1
        self._episodes: np.ndarray | None = None
        """The index's array that the kernels were given, or None if they need new arguments."""

    def sync(self) -> None:
        """Count again the items of the episodes that have changed."""
        index = self.index
        index.sync()
        if self._matches is not None:
            self._matches.sync()
        if self.changes == index.numbers[CHANGES]:
            return
        if self._has_followers:
            self._take_followers_arrays()
        if self._episodes is not index.episodes or index.numbers[SIZE] > self._room:
            self._gather_arrays()
        self.count = self._recount(self.changes)
        self.changes = index.numbers[CHANGES]

    def _take_followers_arrays(self) -> None:
        if self._matches is not None:
            self.matching = (self._matches.table, self._matches.steps)
            self._tests_steps = bool(self._matches.tests.of_steps)
        if self._tests_steps and self.rule.lag < 0:  # an anchor past the end is no step to test
            self.rule = self.rule._replace(lag=0)
        if self.chains is not None:
            self.links = self.chains.sync(self.matching[0])
        followed = (*self.matching, self.links, self._tests_steps)
        if any(map(is_not, followed, self._followed)):
            self._episodes = None
            self._followed = followed

    def _gather_arrays(self) -> None:
        """The kernels' arguments stay the same from one add to the next, unless one of their arrays has to grow."""
        index = self.index
        if self._generation != index.generation or index.size > self._room:
            self.changes = LONG_AGO
            blocks = (index.size + index.size // 4) // BLOCK + 1
            self._totals = (np.zeros(blocks * BLOCK, np.int64), np.zeros((2, blocks), np.int64))
            self.table = np.zeros((blocks * BLOCK, item_table.TABLE_COLUMNS), np.int64)
            self._generation, self._room = index.generation, len(self.table)

        self.testing: tuple[Any, ...] = (index.episodes, self.table, *self.matching, *self.rule[:3])
        """The first arguments of the kernels that tell which steps are items."""
        counting = (*self.testing, self._segments, self._tests_steps, self.links, index.counters, *self._totals)
        self._recount = bound(item_table.recount, *counting, like=(self.changes,))
        self.picking: tuple[Any, ...] = (self.table, self.matching[1], self.rule.stride, index.ids, *self._totals)
        """The same for those that go by items' numbers."""
        self._draw = bound(item_table.draw_items, *self.picking, like=(0, 0, 0, 0, NO_ITEMS))
        self._episodes = index.episodes

    # By number.

    def draw(self, count: int, random: RandomSource, rank: int = 0, world: int = 1) -> Items:
        """Draw evenly, with repeats, from a rank's share of the items. That must not be empty."""
        items = np.empty((count, ITEM_COLUMNS), _INT64)
        function, state = random
        self._draw(function, state, rank, world, items)
        return items

    def pick(self, numbers: np.ndarray) -> Items:
        """The items with these numbers. The kernel checks none, so that is done here."""
        assert not len(numbers) or 0 <= numbers.min() <= numbers.max() < self.count, "no item has such a number"
        items = np.empty((len(numbers), ITEM_COLUMNS), np.int64)
        items[:, ANCHOR] = numbers
        item_table.pick_items(*self.picking, items)
        return items

    def pick_ranges(self, lows: np.ndarray, highs: np.ndarray) -> AnchorRanges:
        """The items whose numbers lie from each of `lows` up to its high."""
        table, *_, before, blocks = self.picking
        pieces = item_table.split_numbers(table, before, blocks, self.pick(lows)[:, PLACE].copy(), lows, highs)
        edges = self.pick(pieces.ravel())
        return AnchorRanges(edges[::2, PLACE], edges[::2, ANCHOR], edges[1::2, ANCHOR])

    def pick_frozen_ranges(self, frozen: FrozenItems, numbers: np.ndarray) -> AnchorRanges:
        """The same by an earlier numbering, for numbers that mostly count up. Episodes that have gone are left out."""
        if frozen.episodes is None:
            items = self.pick_frozen(frozen, numbers)
            return AnchorRanges(items[:, PLACE], items[:, ANCHOR], items[:, ANCHOR])
        is_last = np.append(np.diff(numbers) != 1, True)
        is_last[:-1] |= np.diff(frozen.stops.searchsorted(numbers, "right")) != 0
        firsts = item_table.thaw(*frozen, self.rule.stride, numbers[np.roll(is_last, 1)])
        lasts = item_table.thaw(*frozen, self.rule.stride, numbers[is_last])
        places, known = self.index.places_of(firsts[:, EPISODE])
        return AnchorRanges(places[known], firsts[known, ANCHOR], lasts[known, ANCHOR])

    def freeze(self) -> FrozenItems:
        places = np.flatnonzero(self.table[:, COUNT])
        counts = self.table[places, COUNT]
        if not len(places) or self.table[places[0], LISTED] < 0:
            return FrozenItems(self.table[places, LOW], counts.cumsum(), self.index.ids[places])
        anchors = self.matching[1][ranges(self.table[places, LISTED], counts)]
        places = places.repeat(counts)
        starts = np.flatnonzero((np.diff(anchors, prepend=0) != self.rule.stride) | (np.diff(places, prepend=-1) != 0))
        return FrozenItems(anchors[starts], np.append(starts[1:], self.count), self.index.ids[places[starts]])

    def pick_frozen(self, frozen: FrozenItems, numbers: np.ndarray) -> Items:
        """Pick by an earlier numbering. Items that have gone since are left out."""
        firsts, stops, episodes = frozen
        if episodes is None:
            return self.named(item_table.thaw(firsts, stops, firsts, 1, numbers)[:, ANCHOR])
        return self.still_offered(item_table.thaw(firsts, stops, episodes, self.rule.stride, numbers))

    def could_have_frozen(self, frozen: FrozenItems) -> bool:
        """Whether what is left of some saved items consists of this pool's."""
        if self.selection.conditions or self.rule.across:  # edits to other episodes can unmake their items
            return True
        if frozen.episodes is None:
            return self.selection.ids is None and self.rule.lag == 0 and self.rule.stride == 1
        index = self.index
        lasts = item_table.thaw(frozen.firsts, frozen.stops, frozen.episodes, self.rule.stride, frozen.stops - 1)
        places, known = index.places_of(frozen.episodes)
        lasts = lasts[known]
        places = places[known]
        is_evicted = np.minimum(lasts[:, ANCHOR], index.stop[places] - 2) < index.first[places]
        is_trimmed = np.isin(index.ids[places], list(self.rows.edits.episodes.trims))
        lasts = lasts[~is_evicted & ~is_trimmed]
        return len(self.still_offered(lasts)) == len(lasts)

    def still_offered(self, items: Items) -> Items:
        """Leave out those that have gone since they were drawn, and give the others their places of now."""
        return item_table.find_again(self.table, *self.matching, self.rule.stride, self.index.id, items)

    # By episode.

    def has(self, places: np.ndarray) -> np.ndarray:
        """Whether these episodes are its own, even if they are too short for an item."""
        has = self._segments >> self.index.expert[places] & 1 == 1
        if self._matches is None:
            return has
        if self.rule.stride == WHOLE_EPISODES:
            return has & (self._matches.count_steps(np.ascontiguousarray(places)) > 0)
        return has & (self.matching[0][places, matches.IS_CHOSEN] == 1)

    def last_steps(self, places: np.ndarray) -> np.ndarray:
        """Each episode's last step that a batch can hold."""
        return last_step(self.index.episodes, places, self.rule.needs_next)

    def first_items(self, episodes: np.ndarray, steps: np.ndarray) -> Items:
        """The first item that goes by each step's id, where there is one. The episodes are given by their ids."""
        items = np.empty((len(steps), ITEM_COLUMNS), np.int64)
        return items[: item_table.first_items(*self.testing, self.index.id, episodes, steps, items)]

    def items_sharing(self, items: Items) -> np.ndarray:
        """How many items go by the same id as each of these `first_items`."""
        places = items[:, PLACE]
        is_last = items[:, ANCHOR] >= self.last_steps(places)
        return 1 + is_last * ((self.table[places, HIGH] - 1 - items[:, ANCHOR]) // self.rule.stride)

    # By id.

    def ranges(self) -> Ranges:
        """The ids of its segments that are not evicted, whether or not they are items."""
        return self.rows.ranges(self.selection.segments)

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For steps that are not evicted: the ids of their episodes, and their numbers there."""
        return locate(self.rows, self.rows.packed_ids(ids), self.reader.fetch)[:2]

    def places_and_steps(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`locate`, with the episodes' places."""
        episodes, steps = self.locate(ids)
        places, known = self.index.places_of(episodes)
        if not known.all():
            raise damaged_index(self.rows)
        return places, steps

    def named(self, ids: np.ndarray) -> Items:
        """The first item that goes by each id, where there is one."""
        return self.first_items(*self.locate(ids[self.rows.is_visible(ids)]))

    def ids_of(self, items: Items) -> np.ndarray:
        steps = np.minimum(items[:, ANCHOR], self.last_steps(items[:, PLACE]))
        return self.reader.ids_at(self.index.stretches(items[:, PLACE], steps, steps + 1).addresses)
