"""A pool: the items that one view, or one segment of it, offers to a selector."""

import numpy as np

from diskreplay.block import ranges
from diskreplay.sampling import numbering
from diskreplay.sampling.addressing import bounds
from diskreplay.sampling.anchors import Anchors, ids_at
from diskreplay.sampling.chains import Chains
from diskreplay.sampling.id_list import IdList
from diskreplay.sampling.id_ranges import ids_in, without
from diskreplay.sampling.items import WHOLE_EPISODES, ItemRule, Items, ItemSnapshot
from diskreplay.sampling.row_reader import RowReader
from diskreplay.storage.read.searching import search
from diskreplay.store.conditions import Tests
from diskreplay.store.read.matches import Revisions
from diskreplay.store.read.rows import Ranges
from diskreplay.store.selection import Selection

_NONE = np.zeros(0, np.int64)


class Pool:
    """Numbers its items from 0 to `count`, in the cheapest of three ways. Use inside `handle.read`, after `sync`.

    If every step is an item, the table of spans is enough. If `where` tests each step, the items are listed. Otherwise
    they are counted by episode.

    Attributes:
        source: The position of its view in a `Mix`.
        version: That of `rows` at the last `sync`.
        rebuilds: Goes up when an edit may have made or unmade any item.
        is_every_step: Whether every visible step of its segments is an item.
        chains: For windows that run across episodes.
    """

    def __init__(self, source: int, selection: Selection, rule: ItemRule):
        self.source = source
        self.selection = selection
        self.rule = rule
        self.rows = selection.handle.rows
        self.index = selection.handle.index
        self.reader = RowReader(self.rows)
        self.chains = Chains(self.index, rule.length, rule.needs_next) if rule.across else None
        self.count = 0
        self.version = -1
        self.rebuilds = 0
        self.is_every_step = True

        self._rule_allows_every_step = selection.ids is None and rule.lag == 0 and rule.stride == 1 and not rule.across
        self._spans_are_items = True
        """Whether each packed id of the spans stands for an item."""
        self._only_step_tests_exclude = True
        """Whether every visible step that passes `_step_tests` is an item."""
        self._segments = np.array([False in selection.segments, True in selection.segments])
        self._matches = selection.matches(by_steps=rule.stride == WHOLE_EPISODES)
        self._trims = self.rows.edits.episodes.journal.position
        self._gaps = self.rows.edits.gaps
        self._matches_generation = 0
        self._by_episode = numbering.ByEpisode(self.index, self._segments)

        self._step_tests: Tests | None = None
        self._list = IdList()
        self._listed: Ranges = []
        self._listed_as_of = (-1, -1)
        self._revisions = self.follow_revisions()

    def sync(self) -> None:
        rows = self.rows
        if self.version == rows.version:
            return
        if self._trims != rows.edits.episodes.journal.position or self._gaps is not rows.edits.gaps:
            self._trims = rows.edits.episodes.journal.position
            self._gaps = rows.edits.gaps
            self.rebuilds += 1
        chooses_episodes = self._matches is not None and self._follow_matches()
        if self.chains is not None:
            self.index.sync()
            self.chains.sync(self._until(), self._matches_generation)

        segments = self.selection.segments
        loses_steps = bool(rows.edits.episodes.trims) or (
            self.rule.needs_next and not rows.unknown_finals.isdisjoint(segments)
        )
        takes_stored_steps = self._rule_allows_every_step and not loses_steps and not chooses_episodes
        self._spans_are_items = takes_stored_steps and self._step_tests is None
        # After `compact`, a range of real ids includes some whose steps are gone.
        self._only_step_tests_exclude = takes_stored_steps and rows.edits.gaps is None
        self.is_every_step = self._spans_are_items and rows.edits.gaps is None
        if self.is_every_step:
            self.count = rows.count(segments)
        elif self._step_tests is not None:
            self.count = self._follow_list()
        else:
            self.count = self._by_episode.count(self.rule, self._until(), self._matches_generation, self.chains)
        self.version = rows.version

    def ranges(self) -> Ranges:
        """The visible ids of its segments, whether or not they are items."""
        return self.rows.ranges(self.selection.segments)

    def locate(self, ids: np.ndarray) -> Anchors:
        return Anchors(self.reader, self.index, self.rule.needs_next, ids, self.source, self.chains)

    def has(self, places: np.ndarray) -> np.ndarray:
        """Whether these episodes are its own."""
        has = self._segments[self.index.expert[places]]
        if self._matches is not None:
            self._matches.sync()
            has &= self.index.first[places] <= self._matches.until[places]
        return has

    def pick(self, numbers: np.ndarray) -> Items:
        if self._spans_are_items:
            return Items(self.rows.real_ids(numbering.pick_steps(self.rows.spans, self._segments, numbers), search))
        if self._step_tests is not None:
            return Items(self._list.pick(numbers))
        return self._items_at(*self._by_episode.pick(numbers, self.rule.stride))

    def snapshot(self) -> ItemSnapshot:
        if self.is_every_step:
            lows, highs = np.array(self.ranges(), np.int64).reshape(-1, 2).T
            return ItemSnapshot(lows, np.cumsum(highs - lows), None)
        if self._step_tests is not None:
            ids = self._list.pick(np.arange(self.count))
            starts = np.flatnonzero(np.diff(ids, prepend=-2) != 1)
            return ItemSnapshot(ids[starts], np.append(starts[1:], self.count), None)
        places, stops = self._by_episode.running_totals()
        firsts = self.index.first[places] + self.steps_to_anchor(places, self.index.first[places])
        return ItemSnapshot(firsts, stops, self.index.id[places])

    def pick_from(self, snapshot: ItemSnapshot, numbers: np.ndarray) -> Items:
        """Pick by an earlier numbering. Items that have gone since are left out."""
        groups = snapshot.stops.searchsorted(numbers, "right")
        numbers = numbers - np.where(groups > 0, snapshot.stops[groups - 1], 0)
        if snapshot.episodes is None:
            return self.still_offered(Items(snapshot.firsts[groups] + numbers))
        self.index.sync()
        places, known = self.index.places_of(snapshot.episodes[groups])
        places = places[known]
        steps = (snapshot.firsts[groups] + numbers * self.rule.stride)[known]
        offered = self._anchors_item(places, steps)
        return self._items_at(places[offered], steps[offered])

    def could_have_made(self, snapshot: ItemSnapshot) -> bool:
        """Whether what is left of a saved snapshot consists of this pool's items."""
        if snapshot.episodes is None:
            return self._rule_allows_every_step or self._step_tests is not None
        if self.selection.conditions or self.chains is not None:  # edits to other episodes can unmake their items
            return True
        self.index.sync()
        places, known = self.index.places_of(snapshot.episodes)
        counts = np.diff(snapshot.stops, prepend=0)
        last_anchors = (snapshot.firsts + (counts - 1) * self.rule.stride)[known]
        places = places[known]
        is_evicted = np.minimum(last_anchors, self.index.stop[places] - 2) < self.index.first[places]
        is_trimmed = np.isin(self.index.id[places], list(self.rows.edits.episodes.trims))
        return bool((is_evicted | is_trimmed | self._anchors_item(places, last_anchors)).all())

    def still_offered(self, items: Items) -> Items:
        """Leave out those that have gone since they were drawn."""
        items = items.keep(self.rows.is_visible(items.ids))
        if self.is_every_step or not len(items.ids):
            return items
        anchors = self.locate(items.ids)
        steps = anchors.step if items.beyond is None else anchors.step + items.beyond
        places, _, lasts = anchors.bounds()
        return items.keep(self._anchors_item(places, steps) & (anchors.step <= lasts) & self._pass_tests(anchors))

    def first_items(self, ids: np.ndarray) -> Items:
        """The first item that goes by each id, where there is one."""
        if self.rule.lag >= 0:
            return self.still_offered(Items(ids))
        anchors = self.locate(ids[self.rows.is_visible(ids)])
        items = Items(anchors.id, self.steps_to_anchor(anchors.bounds().places, anchors.step))
        return self.still_offered(items.keep(self.items_sharing(anchors) > 0))

    def completed_by(self, ids: np.ndarray) -> np.ndarray:
        """The ids of the items that these steps made available by arriving."""
        if self.is_every_step:
            return ids
        if not self._only_step_tests_exclude:
            ids = self._anchors_completed_by(ids if self.rows.edits.gaps is None else ids[self.rows.is_visible(ids)])
        return ids if self._step_tests is None else ids[self._pass_tests(self.locate(ids))]

    def displaced_by(self, ids: np.ndarray) -> np.ndarray:
        """The ids of the steps that were items only while they were their episodes' last, before these arrived."""
        if self.rule.lag >= 0 or self.rule.stride == 1:
            return _NONE
        anchors = self.locate(ids[self.rows.is_visible(ids)])
        places, firsts, lasts = anchors.bounds()
        earlier = anchors.step - 1
        is_displaced = (earlier >= firsts) & (earlier < lasts) & (self.steps_to_anchor(places, earlier) > 0)
        return ids_at(self.reader, self.index, places[is_displaced], earlier[is_displaced])

    def items_around(self, places: np.ndarray, steps: np.ndarray) -> Items:
        """An item for each of these steps, anchored there. For a last step it is the first item that goes by its id."""
        if self.rule.lag < 0:
            beyond = self.steps_to_anchor(places, steps)
            is_last = steps == bounds(self.index.episodes, places, self.rule.needs_next)[1]
            steps = steps + beyond * (is_last & (beyond <= -self.rule.lag))
        return self._items_at(places, steps)

    def follow_revisions(self) -> Revisions:
        """Return a set that collects the episodes which enter or leave the view as their info changes."""
        revisions = Revisions()
        if self._matches is not None:
            self._matches.follow(revisions)
        return revisions

    def revised_steps(self, revisions: Revisions) -> np.ndarray:
        """Empty the set, and return the ids of the steps that may have become items, or ceased to be."""
        places, known = self.index.places_of(np.array(sorted(revisions), np.int64))
        revisions.clear()
        places = places[known]
        return self.steps_of(places if self.chains is None else self.chains.with_earlier(places))

    def steps_of(self, places: np.ndarray) -> np.ndarray:
        """The ids of the visible steps of those episodes that are in its segments."""
        places = places[self._segments[self.index.expert[places]]]
        lengths = np.maximum(self.index.stop[places] - self.index.first[places], 0)
        return ids_at(self.reader, self.index, places.repeat(lengths), ranges(self.index.first[places], lengths))

    def items_sharing(self, anchors: Anchors) -> np.ndarray:
        """How many items go by each of these steps' ids. An episode's last step stands for the anchors past it."""
        places, _, lasts = anchors.bounds()
        steps = anchors.step - self.index.origin[places]
        latest = steps + (anchors.step == lasts) * max(-self.rule.lag, 0)
        return latest // self.rule.stride - (steps - 1) // self.rule.stride

    def steps_to_anchor(self, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """How far it is from each of these steps to the next that the stride lets anchor an item."""
        return (self.index.origin[places] - steps) % self.rule.stride

    def _follow_matches(self) -> bool:
        """Return whether the view leaves out some episodes of its segments."""
        matches = self._matches
        assert matches is not None
        matches.follow_the_store()
        tests = matches.tests
        if self._matches_generation != matches.generation:
            self._matches_generation = matches.generation
            self.rebuilds += bool(self.selection.conditions)
        self._step_tests = tests if tests.of_steps and self.rule.stride != WHOLE_EPISODES else None
        if self._step_tests is not None and self.rule.lag < 0:  # an anchor past the end is no step to test
            self.rule = self.rule._replace(lag=0)
        only_tests_steps = self._step_tests and not tests.of_info and not tests.unknown and self.selection.ids is None
        if not only_tests_steps or self.chains is not None:
            matches.sync()
        return not only_tests_steps

    def _until(self) -> np.ndarray:
        return _NONE if self._matches is None else self._matches.until

    def _follow_list(self) -> int:
        if self._listed_as_of != (self.rebuilds, self.rows.resets):
            self._list = IdList()
            self._listed = []
            self._revisions.clear()
        self._listed_as_of = (-1, -1)  # if this is interrupted, the next call starts over

        visible = self.ranges()
        for arrived in ids_in(without(visible, self._listed)):
            self._list.add(self.completed_by(arrived))
        if self._revisions:
            steps = self.revised_steps(self._revisions)
            self._list.remove(steps)
            self._list.add(self.first_items(steps).ids)
        self._listed = visible
        self._listed_as_of = (self.rebuilds, self.rows.resets)
        return self._list.show(visible)

    def _pass_tests(self, anchors: Anchors) -> np.ndarray | bool:
        if self._step_tests is None:
            return True
        return self._step_tests.steps_match(self.reader.fetch, anchors.address, anchors.observation)

    def _anchors_completed_by(self, ids: np.ndarray) -> np.ndarray:
        anchors = self.locate(ids)
        places, firsts, lasts = anchors.bounds()
        counts = self.has(places) & (anchors.step >= firsts) & (anchors.step <= lasts)
        if self.rule.lag < 0:
            return ids[counts & (self.items_sharing(anchors) > 0)]
        if self.chains is None:
            steps = anchors.step - self.rule.lag
            counts &= steps >= firsts
            places, steps = places[counts], steps[counts]
        else:
            places, steps = self.chains.windows_completed_by(places[counts], anchors.step[counts], self.rule.lag)
        if self.rule.stride > 1:
            on_stride = self.steps_to_anchor(places, steps) == 0
            places, steps = places[on_stride], steps[on_stride]
        return ids_at(self.reader, self.index, places, steps)

    def _items_at(self, places: np.ndarray, steps: np.ndarray) -> Items:
        if self.rule.lag >= 0:
            return Items(ids_at(self.reader, self.index, places, steps))
        _, lasts = bounds(self.index.episodes, places, self.rule.needs_next)
        inside = np.minimum(steps, lasts)
        return Items(ids_at(self.reader, self.index, places, inside), steps - inside)

    def _anchors_item(self, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
        firsts, lasts = bounds(self.index.episodes, places, self.rule.needs_next)
        lag = self.rule.lag if self.chains is None else np.maximum(self.rule.lag - self.chains.ahead[places], 0)
        fits = (np.minimum(steps, lasts) >= firsts) & (steps + lag <= lasts)
        return fits & (self.steps_to_anchor(places, steps) == 0) & self.has(places)
