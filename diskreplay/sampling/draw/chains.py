"""Chains: the episodes of one env that follow one another without a gap, for windows that run across them.

A chain's rows are each episode's steps and then its final observation.
"""

import numpy as np

from diskreplay.block import End, portions
from diskreplay.compiling import in_place, inlined, kernel
from diskreplay.searching import last_at_most
from diskreplay.store.read.compiled_table import note_change
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_links import recorded_previous
from diskreplay.store.read.episode_table import END, FIRST, STOP, STORED_STOP
from diskreplay.store.read.follower import Follower
from diskreplay.store.read.matches import IS_CHOSEN

# The columns of `links`, which has a row for each place in the index.
AHEAD = 0  # how many rows of its chain follow its last step, counted no further than a window reaches
AFTER = 1  # the place of the episode that its env played next, or -1
_BEFORE = 2
_PREVIOUS = 3  # 2 more than the id of the episode before it, which is -1 for none. So 0 means that it is not read yet.
_COLUMNS = 4

NO_LINKS = np.zeros((0, _COLUMNS), np.int64)

_TERMINATED = int(End.TERMINATED)
_TRUNCATED = int(End.TRUNCATED)
_EPISODES_AT_ONCE = 1 << 16


class Chains:
    """Follows an index for one view and one length of window. Use inside `handle.read`, with the index in sync."""

    _follower: Follower

    def __init__(self, index: EpisodeIndex, length: int):
        self._index = index
        self._limit = length + 1
        self._generation = -1
        self._moves = -1
        self._linked = 0
        """How many places have their links."""

    def sync(self, matches: np.ndarray) -> np.ndarray:
        """Return `links`. The index's other followers are told of the episodes whose `AHEAD` has changed."""
        index = self._index
        if self._generation != index.generation:  # compacting parts the episodes that a trim lay between
            self._follower = Follower(index, _COLUMNS)
            self._generation, self._moves = index.generation, -1
        places = self._follower.changed()
        links = self._follower.table
        size = index.size
        linked = self._linked if self._moves == index.moves else 0
        if linked < size:
            unread = linked + np.flatnonzero(links[linked:size, _PREVIOUS] == 0)
            for some in portions(unread, _EPISODES_AT_ONCE):
                links[some, _PREVIOUS] = recorded_previous(index, some) + 2
            _link(index.id, links, linked)
        self._linked, self._moves = size, index.moves
        _measure(index.episodes, index.counters, matches, links, places, self._limit)
        self._follower.caught_up()
        return links

    def lengths(self, places: np.ndarray) -> np.ndarray:
        """How many rows each episode's chain has, counted no further than a window reaches either way."""
        return _lengths(self._index.episodes, self._follower.table, places, self._limit)


@inlined
def has_final_row(episodes: np.ndarray, place: int) -> bool:
    """Whether an episode has really ended, and its final observation is known."""
    return episodes[place, END] == _TERMINATED or episodes[place, END] == _TRUNCATED


@inlined
def go_back(episodes: np.ndarray, links: np.ndarray, place: int, step: int, distance: int) -> tuple[int, int]:
    """The row so many before a step. Before the chain's start, the steps of its first episode count on downwards."""
    step -= distance
    while step < episodes[place, FIRST]:
        before = links[place, _BEFORE]
        if before < 0 or links[before, AHEAD] <= 1:
            break
        place = before
        step += episodes[place, STOP] + 1
    return place, step


@in_place
def _link(ids: np.ndarray, links: np.ndarray, start: int) -> None:
    for place in range(start, len(ids)):
        links[place, AFTER] = -1
        links[place, _BEFORE] = -1
        before = last_at_most(ids, links[place, _PREVIOUS] - 2)
        if before < place and ids[before] == links[place, _PREVIOUS] - 2 and links[before, AFTER] in (-1, place):
            links[place, _BEFORE] = before
            links[before, AFTER] = place


@inlined
def _is_shown(episodes: np.ndarray, matches: np.ndarray, place: int) -> bool:
    return episodes[place, STOP] > episodes[place, FIRST] and (len(matches) == 0 or matches[place, IS_CHOSEN] == 1)


@in_place
def _measure(
    episodes: np.ndarray, counters: np.ndarray, matches: np.ndarray, links: np.ndarray, places: np.ndarray, limit: int
) -> None:
    """Work `AHEAD` out anew for these episodes, and for as many before each as that reaches."""
    for changed in places[::-1]:
        place = changed
        while place >= 0:
            ahead = 0
            if _is_shown(episodes, matches, place) and has_final_row(episodes, place):
                ahead = 1
                after = links[place, AFTER]
                is_whole = episodes[place, STOP] == episodes[place, STORED_STOP]
                if is_whole and after >= 0 and episodes[after, FIRST] == 0 and _is_shown(episodes, matches, after):
                    ahead = min(1 + episodes[after, STOP] + links[after, AHEAD], limit)
            if ahead != links[place, AHEAD]:
                links[place, AHEAD] = ahead
                note_change(counters, place)
            elif place != changed:
                break
            place = links[place, _BEFORE]


@kernel
def _lengths(episodes: np.ndarray, links: np.ndarray, places: np.ndarray, limit: int) -> np.ndarray:
    lengths = np.empty(len(places), np.int64)
    for item, place in enumerate(places):
        earliest, step = go_back(episodes, links, place, episodes[place, STOP], limit)
        lengths[item] = limit - max(episodes[earliest, FIRST] - step, 0) + links[place, AHEAD]
    return lengths
