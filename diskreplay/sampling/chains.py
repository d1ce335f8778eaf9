"""Chains: the episodes of one env that follow one another without a gap, for windows that run across them.

A chain's rows are each episode's steps and then its final observation.
"""

from typing import NamedTuple

import numpy as np

from diskreplay.block import End
from diskreplay.compiling import kernel
from diskreplay.sampling.addressing import last_step, locate_run
from diskreplay.store.read import episode_table, spill
from diskreplay.store.read.episode_edits import NO_LIMIT
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_links import previous_episodes
from diskreplay.store.read.episode_table import END, FIRST, ID, ORIGIN, STOP

# The rows of the table, which has a column for each place in the index.
_SEEN_ID = 0
_BEFORE = 1  # the place of the episode that its env played before it, or -1
_AFTER = 2
_AHEAD = 3  # how many rows of its chain follow its last step
_ONWARD = 4  # how many rows a window gains by running into it: 0 if it cannot. Both stop counting at a window's length.

_TERMINATED = int(End.TERMINATED)
_TRUNCATED = int(End.TRUNCATED)
_EPISODES_AT_ONCE = 1 << 16


class ChainRows(NamedTuple):
    """The rows of windows, each array as (windows, rows). A final observation has the address of the step before."""

    places: np.ndarray
    episodes: np.ndarray
    steps: np.ndarray
    addresses: np.ndarray
    observations: np.ndarray
    is_first: np.ndarray
    is_last: np.ndarray
    is_real: np.ndarray
    """False on padding."""


class Chains:
    """Follows an index for one view and one length of window. Use inside `handle.read`, after `sync`.

    Attributes:
        ahead: For each place, how many rows follow the episode's last step.
        stamps: Like the index's, but a block also changes when `ahead` does.
        generation: Goes up whenever everything is worked out anew.
    """

    def __init__(self, index: EpisodeIndex, length: int, needs_next: bool):
        self._index = index
        self._limit = length + 1
        self._needs_next = needs_next
        self._basis: tuple[int, ...] | None = None
        self.generation = 0

    def sync(self, until: np.ndarray, view_generation: int) -> None:
        """`until` says which episodes the view has, as `Matches` does. It is empty if the view has all."""
        index = self._index
        basis = (index.generation, index.rows.edits.episodes.journal.position, view_generation)
        if basis != self._basis:
            self._table = spill.zeros((_ONWARD + 1, 0))
            self.ahead = self.stamps = np.zeros(0, np.int64)
            self._clock = -1
            self.generation += 1
        elif self._clock == index.clock:
            return
        self._basis = None  # if this is interrupted, the next call starts over

        if len(self.ahead) < index.size:
            self._link_new_episodes()
        _measure(
            index.episodes,
            self._table,
            index.size,
            episode_table.BLOCK,
            index.stamps,
            self.stamps,
            self._clock,
            index.clock,
            until,
            self._limit,
        )
        self._clock = index.clock
        self._basis = basis

    def rows(self, places: np.ndarray, steps: np.ndarray, before: int, length: int) -> ChainRows:
        """The windows that have these steps in row `before`. Beyond a chain's ends, its edge repeats."""
        index = self._index
        spans = index.rows.spans_by_run
        return ChainRows(
            *_walk(spans, index.episodes, index.entries, self._table, places, steps, before, length, self._needs_next)
        )

    def windows_completed_by(self, places: np.ndarray, steps: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
        """The places and numbers of the anchors that came to have `lag` rows after them when these steps arrived."""
        return _windows_completed_by(self._index.episodes, self._table, places, steps, lag)

    def with_earlier(self, places: np.ndarray) -> np.ndarray:
        """These episodes, and all those from which a window could run into one of them."""
        found = [places]
        for _ in range(self._limit // 2 + 1):  # an episode has at least two rows
            before = self._table[_BEFORE, found[-1]]
            found.append(before[before >= 0])
        return np.unique(np.concatenate(found))

    def lengths(self, places: np.ndarray) -> np.ndarray:
        """How many rows each episode's chain has, counted no further than a window reaches either way."""
        return _lengths(self._index.episodes, self._table, places, self._limit)

    def _link_new_episodes(self) -> None:
        """Link the episodes from the first place on that does not hold the one it did."""
        index = self._index
        known = len(self.ahead)
        start = known
        if known and self._table[_SEEN_ID, known - 1] != index.id[known - 1]:
            start = int(np.argmax(self._table[_SEEN_ID, :known] != index.id[:known]))
        self._table = table = spill.with_room(self._table, known, index.size)
        self.ahead = table[_AHEAD, : index.size]
        if len(self.stamps) < len(index.stamps):
            self.stamps = np.pad(self.stamps, (0, len(index.stamps) - len(self.stamps)))

        cut_short = [episode for episode, trim in index.rows.edits.episodes.trims.items() if trim.stop < NO_LIMIT]
        _unlink(table, start, known, index.size)
        for first in range(start, index.size, _EPISODES_AT_ONCE):
            places = np.arange(first, min(first + _EPISODES_AT_ONCE, index.size))
            previous = previous_episodes(index, places)
            if len(cut_short):
                previous[np.isin(previous, cut_short)] = -1
            _link(index.id, table, places, previous)


@kernel
def _has_final_row(episodes: np.ndarray, place: int) -> bool:
    """Whether an episode has really ended, and its final observation is known."""
    return episodes[END, place] == _TERMINATED or episodes[END, place] == _TRUNCATED


@kernel
def _unlink(table: np.ndarray, start: int, known: int, size: int) -> None:
    for place in range(start, known):
        if table[_BEFORE, place] >= 0:
            table[_AFTER, table[_BEFORE, place]] = -1
    table[_BEFORE, start:size] = -1
    table[_AFTER, start:size] = -1
    table[_ONWARD, start:size] = -1  # so that it counts as changed


@kernel
def _link(ids: np.ndarray, table: np.ndarray, places: np.ndarray, previous: np.ndarray) -> None:
    for item, place in enumerate(places):
        table[_SEEN_ID, place] = ids[place]
        before = np.searchsorted(ids, previous[item])
        if before < place and ids[before] == previous[item] and table[_AFTER, before] < 0:
            table[_BEFORE, place] = before
            table[_AFTER, before] = place


@kernel
def _measure(
    episodes: np.ndarray,
    table: np.ndarray,
    size: int,
    block_size: int,
    index_stamps: np.ndarray,
    stamps: np.ndarray,
    since: int,
    clock: int,
    until: np.ndarray,
    limit: int,
) -> None:
    """Go through the blocks that have changed from the newest back, since a change reaches earlier episodes only."""
    for block in range(len(stamps) - 1, -1, -1):
        if index_stamps[block] <= since and stamps[block] != clock:
            continue
        stamps[block] = clock
        for place in range(min((block + 1) * block_size, size) - 1, block * block_size - 1, -1):
            first = episodes[FIRST, place]
            steps = episodes[STOP, place] - first
            is_shown = steps > 0 and (len(until) == 0 or first <= until[place])
            ahead = 0
            if is_shown and _has_final_row(episodes, place):
                after = table[_AFTER, place]
                ahead = min(1 + (table[_ONWARD, after] if after >= 0 else 0), limit)
            onward = 0
            if is_shown and first == 0:
                onward = min(steps + ahead, limit)

            table[_AHEAD, place] = ahead
            if table[_ONWARD, place] != onward and table[_BEFORE, place] >= 0:
                stamps[table[_BEFORE, place] // block_size] = clock
            table[_ONWARD, place] = onward


@kernel
def _go_back(episodes: np.ndarray, table: np.ndarray, place: int, step: int, distance: int) -> tuple[int, int]:
    """The row so many before a step. Before the chain's start, the steps of its first episode count on downwards."""
    step -= distance
    while step < episodes[FIRST, place]:
        before = table[_BEFORE, place]
        if before < 0 or table[_AHEAD, before] <= 1:
            break
        place = before
        step += episodes[STOP, place] + 1
    return place, step


@kernel
def _windows_completed_by(
    episodes: np.ndarray, table: np.ndarray, places: np.ndarray, steps: np.ndarray, lag: int
) -> tuple[np.ndarray, np.ndarray]:
    found_places = np.empty(2 * len(places), np.int64)
    found_steps = np.empty(2 * len(places), np.int64)
    count = 0
    for item in range(len(places)):
        # An episode's last step brings the final observation's row with it.
        is_last = steps[item] + 1 == episodes[STOP, places[item]] and _has_final_row(episodes, places[item])
        for row in range(steps[item], steps[item] + 1 + is_last):
            place, step = _go_back(episodes, table, places[item], row, lag)
            if episodes[FIRST, place] <= step < episodes[STOP, place]:
                found_places[count] = place
                found_steps[count] = step
                count += 1
    return found_places[:count], found_steps[:count]


@kernel
def _lengths(episodes: np.ndarray, table: np.ndarray, places: np.ndarray, limit: int) -> np.ndarray:
    lengths = np.empty(len(places), np.int64)
    for item, place in enumerate(places):
        earliest, step = _go_back(episodes, table, place, episodes[STOP, place], limit)
        lengths[item] = limit - max(episodes[FIRST, earliest] - step, 0) + table[_AHEAD, place]
    return lengths


@kernel
def _walk(
    spans: np.ndarray,
    episodes: np.ndarray,
    entries: np.ndarray,
    table: np.ndarray,
    anchor_places: np.ndarray,
    anchor_steps: np.ndarray,
    before: int,
    length: int,
    needs_next: bool,
) -> tuple[np.ndarray, ...]:
    shape = (len(anchor_places), length)
    places = np.empty(shape, np.int64)
    ids = np.empty(shape, np.int64)
    steps = np.empty(shape, np.int64)
    addresses = np.empty(shape, np.int64)
    observations = np.empty(shape, np.int64)
    is_first = np.empty(shape, np.bool_)
    is_last = np.empty(shape, np.bool_)
    is_real = np.empty(shape, np.bool_)
    for item in range(len(anchor_places)):
        place, wanted = _go_back(episodes, table, anchor_places[item], anchor_steps[item], before)
        column = 0
        while column < length:
            first = episodes[FIRST, place]
            stop = episodes[STOP, place]
            last_row = stop if _has_final_row(episodes, place) else last_step(episodes, place, needs_next)
            goes_on = table[_AHEAD, place] > 1
            run_start = run_stop = to_address = to_observation = 0
            while column < length and (wanted <= last_row or not goes_on):
                row = max(min(wanted, last_row), first)
                step = min(row, stop - 1)
                if not run_start <= step < run_stop:
                    run_start, run_stop, to_address, to_observation = locate_run(spans, episodes, entries, place, step)
                places[item, column] = place
                ids[item, column] = episodes[ID, place]
                steps[item, column] = row
                addresses[item, column] = step + to_address
                observations[item, column] = row + to_observation
                is_first[item, column] = row == episodes[ORIGIN, place]
                is_last[item, column] = row == stop
                is_real[item, column] = row == wanted
                column += 1
                wanted += 1
            if goes_on:
                place = table[_AFTER, place]
                wanted = 0
    return places, ids, steps, addresses, observations, is_first, is_last, is_real
