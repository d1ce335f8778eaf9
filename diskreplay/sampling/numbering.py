"""Number a pool's items from 0, in an order that does not depend on when commits happened."""

import numpy as np

from diskreplay.compiling import inlined, kernel
from diskreplay.sampling.addressing import last_step
from diskreplay.sampling.chains import Chains
from diskreplay.sampling.items import ItemRule
from diskreplay.sampling.randomness import next_double
from diskreplay.storage.read.searching import last_at_most, search, search_from
from diskreplay.store.read import episode_table, spill
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_table import EXPERT, FIRST, ORIGIN

_NONE = np.zeros(0, np.int64)


class ByEpisode:
    """Numbers items through a count for each episode. Only the blocks of episodes that change are counted again."""

    def __init__(self, index: EpisodeIndex, segments: np.ndarray):
        self._index = index
        self._segments = segments
        self._basis: tuple[int, ...] | None = None

    def count(self, rule: ItemRule, until: np.ndarray, view_generation: int, chains: Chains | None) -> int:
        """`until` says which episodes the view has, as `Matches` does. It is empty if the view has all."""
        index = self._index
        index.sync()
        basis = (index.generation, view_generation, chains.generation if chains else 0)
        if self._basis != basis:
            self._table = spill.zeros((1, 0))
            self._items_before = self._block_counts = self._block_starts = _NONE
            self._clock = -1
        self._basis = None  # if this is interrupted, the next call starts over
        if len(self._items_before) < index.size:
            self._table = spill.with_room(self._table, len(self._items_before), index.size)
            self._items_before = self._table[0, : index.size]
        if len(self._block_counts) < len(index.stamps):
            self._block_counts = np.pad(self._block_counts, (0, len(index.stamps) - len(self._block_counts)))
            self._block_starts = np.empty_like(self._block_counts)

        self._total = _count_items(
            index.episodes,
            index.size,
            episode_table.BLOCK,
            chains.stamps if chains else index.stamps,
            self._clock,
            self._segments,
            until,
            chains.ahead if chains else _NONE,
            rule.lag,
            rule.stride,
            rule.needs_next,
            self._items_before,
            self._block_counts,
            self._block_starts,
        )
        self._clock = index.clock
        self._basis = basis
        return self._total

    def pick(self, numbers: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
        """For items with these numbers: their episodes' places, and the steps that they are anchored at."""
        episodes = self._index.episodes
        return _pick_items(episodes, episode_table.BLOCK, stride, self._items_before, self._block_starts, numbers)

    def running_totals(self) -> tuple[np.ndarray, np.ndarray]:
        """The places of the episodes that have items, and the number of items up to the end of each."""
        starts = self._items_before + self._block_starts.repeat(episode_table.BLOCK)[: self._index.size]
        stops = np.append(starts[1:], self._total)
        places = np.flatnonzero(stops > starts)
        return places, stops[places]


@kernel
def draw_numbers(function: int, state: int, size: int, count: int, rank: int, world: int) -> np.ndarray:
    """Draw `size` numbers of items, of which this rank has `count`. The first two arguments are a `RandomSource`.

    Scaling a double is quicker than drawing an integer, and as even below 2**40 items.
    """
    numbers = np.empty(size, np.int64)
    for item in range(size):
        numbers[item] = int(next_double(function, state) * count) * world + rank
    return numbers


@kernel
def pick_steps(spans: np.ndarray, segments: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The ids that have these numbers among the visible steps. `segments` has a flag for online and for expert."""
    starts = np.empty(len(spans), np.int64)
    total = 0
    for position in range(len(spans)):
        span = spans[position]
        starts[position] = total
        if segments[span["expert"]]:
            total += span["high"] - span["low"]

    ids = np.empty(len(numbers), np.int64)
    for item in range(len(numbers)):
        position = last_at_most(starts, numbers[item])
        ids[item] = spans[position]["low"] + numbers[item] - starts[position]
    return ids


@inlined
def first_anchor(episodes: np.ndarray, place: int, stride: int) -> int:
    """An episode's first visible step that is a multiple of `stride` past its origin."""
    first = episodes[FIRST, place]
    return first if stride == 1 else first + (episodes[ORIGIN, place] - first) % stride


@kernel
def _count_items(
    episodes: np.ndarray,
    size: int,
    block_size: int,
    stamps: np.ndarray,
    since: int,
    segments: np.ndarray,
    until: np.ndarray,
    ahead: np.ndarray,
    lag: int,
    stride: int,
    needs_next: bool,
    items_before: np.ndarray,
    block_counts: np.ndarray,
    block_starts: np.ndarray,
) -> int:
    """Count again the items in each block of episodes that has changed `since`, and return the total.

    `ahead` is empty, or has the number of rows that follow each episode's last step in its chain.
    `items_before` gets, for each episode, the number of items that come before it in its block.
    """
    total = 0
    for block in range(len(stamps)):
        if stamps[block] > since:
            count = 0
            for place in range(block * block_size, min((block + 1) * block_size, size)):
                items_before[place] = count
                first = episodes[FIRST, place]
                if not segments[episodes[EXPERT, place]] or (len(until) and first > until[place]):
                    continue
                last = last_step(episodes, place, needs_next)
                own_lag = max(lag - ahead[place], 0) if len(ahead) else lag
                room = last - own_lag - first_anchor(episodes, place, stride)
                if last >= first and room >= 0:
                    count += 1 + (room if stride == 1 else room // stride)
            block_counts[block] = count
        block_starts[block] = total
        total += block_counts[block]
    return total


@kernel
def _pick_items(
    episodes: np.ndarray,
    block_size: int,
    stride: int,
    items_before: np.ndarray,
    block_starts: np.ndarray,
    numbers: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    places = search(block_starts, numbers)
    in_block = np.empty(len(numbers), np.int64)
    for item in range(len(numbers)):
        in_block[item] = numbers[item] - block_starts[places[item]]
        places[item] *= block_size
    search_from(items_before, block_size, in_block, places)

    steps = np.empty(len(numbers), np.int64)
    for item, place in enumerate(places):
        steps[item] = first_anchor(episodes, place, stride) + (in_block[item] - items_before[place]) * stride
    return places, steps
