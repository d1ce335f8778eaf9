"""Which episodes and steps a view has, as arrays that kernels can read, kept up at the cost of what changes."""

from typing import Any

import numpy as np

from diskreplay.block import portions
from diskreplay.compiling import inlined, kernel
from diskreplay.errors import UnknownKey
from diskreplay.searching import last_at_most
from diskreplay.storage.manifest import array_name
from diskreplay.store.conditions import Condition, Tests, sort_conditions
from diskreplay.store.read import spill
from diskreplay.store.read.compiled_table import entry_of, note_change
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_info import read_infos
from diskreplay.store.read.episode_table import CHANGES, FIRST, ORIGIN, STOP, TO_ADDRESS, TO_OBSERVATION
from diskreplay.store.read.follower import Follower
from diskreplay.store.read.journal import Journal
from diskreplay.store.read.steps import find_steps

# The columns of the table, which has a row for each place in the index.
IS_CHOSEN = 0  # whether its id and its info are the view's
REVISION = 1  # differs whenever steps that were tested are tested again
LIST_START = 2  # where the list of its matching steps starts in `steps`
_LIST_LENGTH = 3
_LIST_ROOM = 4
_STEPS_TESTED = 5  # the episode's stop at the last test of its steps
_INFO_TESTED = 6  # the same for its info
COLUMNS = 7

_EPISODES_AT_ONCE = 1 << 14
_STEPS_AT_ONCE = 1 << 18


class Matches:
    """Follows an index for a list of episodes, for conditions, or for both. Use inside `handle.read`, after `sync`.

    Attributes:
        table: See the columns above.
        steps: The numbers of the matching steps, in a sorted list for each episode. Evicted ones may still be there.
        tests: The conditions, as the store is now.
    """

    def __init__(self, index: EpisodeIndex, ids: np.ndarray | None, conditions: tuple[Condition, ...], stride: int):
        """Only every `stride`-th step of an episode is listed."""
        index.use_compiler()
        self._index = index
        self._sorted_ids = None if ids is None else np.append(np.sort(ids), np.iinfo(np.int64).max)
        self._conditions = conditions
        self._stride = stride
        self._layout = -1
        self._changes = -1
        self._basis: Any = None
        self._revision = 0
        self._news: list[int] = []
        self.tests = Tests()

    def sync(self) -> None:
        index = self._index
        rows = index.rows
        index.sync()
        is_same = self._basis and self._layout == rows.layout and self._changes == index.numbers[CHANGES]
        if is_same and all(journal.position == seen for journal, seen in self._seen.items()):
            return
        basis = self._basis
        self._basis = None  # if this is interrupted, the next call starts over
        if not basis or self._layout != rows.layout or basis[0] != index.generation:
            basis = self._follow_the_store(basis)

        edited = self._edited_places()
        if edited is None:
            self._start_over()
        places = self._follower.changed()
        self.table = self._follower.table
        if edited is not None and len(edited):
            self._revision += 1
            _forget(self.table, index.counters, edited, self._revision)
            places = np.concatenate([places, edited])

        # Most adds bring no episode and no info.
        news = [index.size, rows.layout, self._revision, *[buffer.infos.count_changes() for buffer in rows.staged]]
        if news != self._news:
            self._test_episodes(np.unique(places))
        if self.tests.of_steps:
            self._test_steps(places)
        self._follower.caught_up()
        self._news = news
        self._changes = index.numbers[CHANGES]
        self._basis = basis

    def count_steps(self, places: np.ndarray) -> np.ndarray:
        """How many visible steps of each episode meet all the conditions."""
        index = self._index
        if self.tests.of_steps:
            return _count_steps(index.episodes, self.table, self.steps, places)
        return (index.stop[places] - index.first[places]) * self.table[places, IS_CHOSEN]

    def _follow_the_store(self, before: Any) -> Any:
        """Start over if a name has come to be known, or has passed to other values. Return what that rests on."""
        rows = self._index.rows
        tests = sort_conditions(self._conditions, rows.manifest)
        for key, condition in self.tests.of_steps:
            if condition.name in tests.unknown and array_name(key) in rows.manifest.renamed:
                raise UnknownKey(
                    f"`where` names {condition.name}, which has been renamed or dropped in {rows.backend.path}. "
                    "Make the view again, with a name that the store has."
                )
        self.tests = tests
        revisions = [rows.edits.revision(key, with_updates=False) for key, _ in self.tests.of_steps]
        basis = (self._index.generation, self.tests, revisions)
        if basis != before:
            self._start_over()
        self._layout = rows.layout
        return basis

    def _start_over(self) -> None:
        rows = self._index.rows
        self._follower = Follower(self._index, COLUMNS)
        self.steps = spill.zeros((0,))
        self._used = 0
        self._revision += 1
        self._index.note_all()
        arrays = [rows.manifest.array_of(key) for key, _ in self.tests.of_steps]
        journals = [rows.edits.episodes.journal, *(rows.edits.updates.setdefault(name, Journal()) for name in arrays)]
        self._seen = {journal: journal.position for journal in journals}

    def _edited_places(self) -> np.ndarray | None:
        """The episodes that were labelled, trimmed or updated since the last call. None if that is not known."""
        rows = self._index.rows
        episodes = []
        for journal, position in self._seen.items():
            if position == journal.position:
                continue
            ids = journal.since(position)
            if ids is None:
                return None
            if journal is not rows.edits.episodes.journal:
                ids = find_steps(rows, rows.packed_ids(ids[rows.is_visible(ids)])).episode
            episodes.append(ids)
            self._seen[journal] = journal.position
        if not episodes:
            return self.steps[:0]
        places, known = self._index.places_of(np.unique(np.concatenate(episodes)))
        return places[known]

    def _test_episodes(self, places: np.ndarray) -> None:
        index = self._index
        places = places[self.table[places, _INFO_TESTED] != index.stop[places]]
        places = places[index.stop[places] > index.first[places]]
        for some in portions(places, _EPISODES_AT_ONCE):
            is_chosen = np.ones(len(some), bool)
            if self._sorted_ids is not None:
                is_chosen = self._sorted_ids[self._sorted_ids.searchsorted(index.ids[some])] == index.ids[some]
            if self.tests.of_info or self.tests.unknown:
                infos, which = read_infos(index, some)
                is_chosen &= np.array([self.tests.info_matches(info) for info in infos], bool)[which]
            self.table[some, IS_CHOSEN] = is_chosen
            self.table[some, _INFO_TESTED] = index.stop[some]

    def _test_steps(self, places: np.ndarray) -> None:
        """Only the steps that were not tested before are read."""
        index = self._index
        while len(places):
            places, found = _untested(
                index.episodes, index.entries, self.table, places, self._revision, self._stride, _STEPS_AT_ONCE
            )
            if not found.size:
                continue
            owners, steps, addresses, observations = found
            trimmed_after = self._are_new_ends(owners, steps) if index.rows.edits.episodes.trims else False
            is_match = self.tests.steps_match(index.rows.scan, addresses, observations, trimmed_after)
            owners, steps = found[:2].compress(is_match, axis=1)
            done = 0
            while done < len(steps):
                done, self._used, needed = _list_steps(self.table, self.steps, self._used, owners, steps, done)
                self.steps = spill.with_room(self.steps, self._used, needed)

    def _are_new_ends(self, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
        stops = self._index.stop[places]
        return (steps + 1 == stops) & (stops < self._index.stored_stop[places])


@inlined
def position_in_list(table: np.ndarray, steps: np.ndarray, place: int, step: int) -> int:
    """Where in `steps` an episode's matches from this step on start."""
    start = table[place, LIST_START]
    listed = steps[start : start + table[place, _LIST_LENGTH]]
    if not len(listed) or listed[0] >= step:
        return start
    return start + last_at_most(listed, step - 1) + 1


@kernel
def _count_steps(episodes: np.ndarray, table: np.ndarray, steps: np.ndarray, places: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(places), np.int64)
    for row, place in enumerate(places):
        if table[place, IS_CHOSEN]:
            first = position_in_list(table, steps, place, episodes[place, FIRST])
            counts[row] = position_in_list(table, steps, place, episodes[place, STOP]) - first
    return counts


@kernel
def _forget(table: np.ndarray, counters: np.ndarray, places: np.ndarray, revision: int) -> None:
    """Have these episodes tested again from their start, and let the index's other followers know."""
    for place in places:
        table[place, IS_CHOSEN] = 0
        table[place, REVISION] = revision
        table[place, _LIST_LENGTH] = 0
        table[place, _STEPS_TESTED] = 0
        table[place, _INFO_TESTED] = 0
        note_change(counters, place)


@kernel
def _untested(
    episodes: np.ndarray,
    entries: np.ndarray,
    table: np.ndarray,
    places: np.ndarray,
    revision: int,
    stride: int,
    most: int,
) -> tuple[np.ndarray, np.ndarray]:
    """List up to `most` new steps of the chosen episodes, which count as tested from now on.

    Returns:
        The places that may have more. Then rows with each step's place, number, address and observation's address.
    """
    room = 0
    for place in places:
        room += max(episodes[place, STOP] - max(episodes[place, FIRST], table[place, _STEPS_TESTED]), 0)
        if room >= most:
            break
    found = np.empty((4, min(room, most)), np.int64)
    count = 0
    for done, place in enumerate(places):
        start = max(episodes[place, FIRST], table[place, _STEPS_TESTED])
        for step in range(start, episodes[place, STOP] if table[place, IS_CHOSEN] else 0):
            if count == found.shape[1]:
                return places[done:], found[:, :count]
            if not table[place, _STEPS_TESTED]:
                table[place, REVISION] = revision
            table[place, _STEPS_TESTED] = step + 1
            entry = entry_of(episodes, entries, place, step)
            found[0, count] = place
            found[1, count] = step
            found[2, count] = step + entries[entry, TO_ADDRESS]
            found[3, count] = step + entries[entry, TO_OBSERVATION]
            count += stride == 1 or (step - episodes[place, ORIGIN]) % stride == 0
    return places[:0], found[:, :count]


@kernel
def _list_steps(
    table: np.ndarray, lists: np.ndarray, used: int, places: np.ndarray, steps: np.ndarray, done: int
) -> tuple[int, int, int]:
    """Append steps to their episodes' lists, from number `done` on, until `lists` has no room.

    Return how many are done, how much of `lists` is used, and how much it needs to have.
    """
    for row in range(done, len(steps)):
        place = places[row]
        start = table[place, LIST_START]
        length = table[place, _LIST_LENGTH]
        if length == table[place, _LIST_ROOM]:
            is_at_the_end = start + length == used
            target = start if is_at_the_end else used
            room = length + 1 if is_at_the_end else max(2 * length, 1)
            if target + room > len(lists):
                return row, used, target + room + len(steps) - row
            for position in range(0 if is_at_the_end else length):
                lists[target + position] = lists[start + position]
            table[place, LIST_START] = target
            table[place, _LIST_ROOM] = room
            used = target + room
        lists[table[place, LIST_START] + length] = steps[row]
        table[place, _LIST_LENGTH] += 1
    return len(steps), used, used
