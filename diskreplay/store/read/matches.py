"""Which episodes a view has, as an array that compiled loops can read, kept up at the cost of what changes."""

from typing import Any
from weakref import WeakSet

import numpy as np

from diskreplay.compiling import kernel
from diskreplay.store.conditions import Condition, Tests, matching_steps, sort_conditions
from diskreplay.store.read import episode_table, spill
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_info import read_infos
from diskreplay.store.read.episode_table import ID, STOP

ALWAYS = np.iinfo(np.int64).max
NEVER = -1

# The rows of the table, which has a column for each place in the index.
_SEEN_ID = 0  # one more than the id that the episode there had when it was last tested, so that 0 is none
_SEEN_STOP = 1
_LAST_MATCH = 2  # its last step that meets the conditions, or NEVER
_UNTIL = 3

_EPISODES_AT_ONCE = 1 << 14


class Revisions(set[int]):
    """Collects the ids of episodes that may have entered or left a view, for one follower to take out."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class Matches:
    """Follows an index for a list of episodes, for conditions, or for both. Use inside `handle.read`, after `sync`.

    Attributes:
        until: For each place, a step. The episode is in the view while its first visible step is no later than that.
        generation: Goes up whenever everything was tested again.
        tests: The conditions, as the store is now.
    """

    until: np.ndarray
    _table: np.ndarray

    def __init__(self, index: EpisodeIndex, ids: np.ndarray | None, conditions: tuple[Condition, ...], by_steps: bool):
        """With `by_steps` an episode needs a step that meets the conditions on steps. Without, those are ignored."""
        self._index = index
        self._sorted_ids = None if ids is None else np.append(np.sort(ids), ALWAYS)
        self._conditions = conditions
        self._by_steps = by_steps
        self._followers: WeakSet[Revisions] = WeakSet()
        self._layout = -1
        self._basis: Any = None
        self._clock = 0
        self._tested_news: list[int] = []
        self.generation = 0
        self.tests = Tests()

    def follow(self, revisions: Revisions) -> None:
        self._followers.add(revisions)

    def sync(self) -> None:
        index = self._index
        index.sync()
        self.follow_the_store()
        news = self._news()
        if self._clock >= 0 and news == self._tested_news:
            return
        basis = self._basis
        self._basis = None  # if this is interrupted, the next call starts over
        if len(self.until) < index.size:
            self._table = spill.with_room(self._table, len(self.until), index.size)
            self.until = self._table[_UNTIL, : index.size]
        changed = _changed_places(
            index.episodes, self._table, episode_table.BLOCK, index.stamps, self._clock, index.size
        )
        for first in range(0, len(changed), _EPISODES_AT_ONCE):
            self._test(changed[first : first + _EPISODES_AT_ONCE])
        self._clock = index.clock
        self._tested_news = news
        self._basis = basis

    def follow_the_store(self) -> None:
        """The first part of `sync`, which needs no episodes: start over after an edit, or once a name is known."""
        rows = self._index.rows
        if self._layout != rows.layout:
            self.tests = sort_conditions(self._conditions, rows.manifest)
            self._layout = rows.layout
        basis: list[Any] = [self._index.generation, rows.resets]
        if self._conditions:
            basis += [self.tests, rows.edits.episodes.journal.position]
            basis += [rows.edits.revision(key) for key, _ in self.tests.of_steps]
        if basis != self._basis:
            self._table = spill.zeros((_UNTIL + 1, 0))
            self.until = self._table[_UNTIL]
            self._clock = -1
            self.generation += 1
            self._basis = basis

    def _news(self) -> list[int]:
        """Something that differs when a test may give another result. Most adds bring no episode and no info."""
        index = self._index
        if self._by_steps and self.tests.of_steps:
            return [index.clock]
        return [index.size, index.rows.layout, *[buffer.infos.count_changes() for buffer in index.rows.staged]]

    def _test(self, places: np.ndarray) -> None:
        """Test episodes that are new, have grown, or have moved to another place."""
        index = self._index
        until = np.full(len(places), ALWAYS)
        if self._by_steps and self.tests.of_steps:
            until = self._last_matching_steps(places)
        if self._sorted_ids is not None:
            ids = index.id[places]
            until[self._sorted_ids[self._sorted_ids.searchsorted(ids)] != ids] = NEVER
        if self.tests.of_info or self.tests.unknown:
            until[~self._infos_match(places)] = NEVER

        revised = _enter(index.episodes, self._table, places, until)
        if len(revised) and self._conditions:
            for revisions in self._followers:
                revisions.update(revised.tolist())

    def _infos_match(self, places: np.ndarray) -> np.ndarray:
        index = self._index
        found = np.zeros(len(places), bool)
        is_visible = index.stop[places] > index.first[places]
        infos, which = read_infos(index, places[is_visible])
        found[is_visible] = np.array([self.tests.info_matches(info) for info in infos], bool)[which]
        return found

    def _last_matching_steps(self, places: np.ndarray) -> np.ndarray:
        """Only the steps that were not tested before are read."""
        index = self._index
        is_known = self._table[_SEEN_ID, places] == index.id[places] + 1
        lasts = np.where(is_known, self._table[_LAST_MATCH, places], NEVER)
        starts = np.maximum(index.first[places], self._table[_SEEN_STOP, places] * is_known)
        for owners, steps in matching_steps(index, self.tests, places, starts):
            lasts[owners] = steps  # of repeated owners, NumPy assigns the last one last
        self._table[_LAST_MATCH, places] = lasts
        return lasts


@kernel
def _changed_places(
    episodes: np.ndarray, table: np.ndarray, block_size: int, stamps: np.ndarray, since: int, size: int
) -> np.ndarray:
    blocks = np.flatnonzero(stamps > since)
    places = np.empty(len(blocks) * block_size, np.int64)
    count = 0
    for block in blocks:
        first = int(block) * block_size
        for place in range(first, min(first + block_size, size)):
            if table[_SEEN_ID, place] != episodes[ID, place] + 1 or table[_SEEN_STOP, place] != episodes[STOP, place]:
                places[count] = place
                count += 1
    return places[:count]


@kernel
def _enter(episodes: np.ndarray, table: np.ndarray, places: np.ndarray, until: np.ndarray) -> np.ndarray:
    """Note what the tests gave. Return the ids of the episodes that were known, and may have entered or left."""
    revised = np.empty(len(places), np.int64)
    count = 0
    for item, place in enumerate(places):
        seen_id = table[_SEEN_ID, place] - 1
        has_moved = seen_id != episodes[ID, place]
        has_changed = (table[_UNTIL, place] == NEVER) != (until[item] == NEVER)
        was_shifted_here = seen_id < 0 and count > 0  # an insertion pushes known episodes into new places too
        if was_shifted_here or (seen_id >= 0 and (has_moved or has_changed)):
            revised[count] = episodes[ID, place]
            count += 1
        table[_SEEN_ID, place] = episodes[ID, place] + 1
        table[_SEEN_STOP, place] = episodes[STOP, place]
        table[_UNTIL, place] = until[item]
    return revised[:count]
