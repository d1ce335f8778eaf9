"""Discounted returns, worked out on reading so that they stay right while episodes grow."""

from dataclasses import dataclass
from math import prod

import numpy as np

from diskreplay.block import End, portions, ranges
from diskreplay.compiling import in_place
from diskreplay.sampling import checks
from diskreplay.sampling.fetch.row_reader import RowReader
from diskreplay.sampling.fill.kernels import ADDRESS, PLACE, STEP
from diskreplay.sampling.fill.mixed_fields import common_fields
from diskreplay.sampling.fill.plan import Plan
from diskreplay.sampling.transform import Batch, Found, Setup, Transform
from diskreplay.storage.records import BLIND, WORDS
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.schema import NO_REWARD, REWARD
from diskreplay.store.view import handle_of

FAN = 32
"""A cell of level 0 is one step, and a cell of each next level is this many of the level below."""
SLOTS = 1 << 18
"""How many cells of a level are remembered, in 32 bytes each. Fewer are where a reward is an array."""
_AT_ONCE = 4096
TERMINATED = int(End.TERMINATED)
_EPISODE, _STOP, _ENDED, _SUMS = range(4)

Sums = tuple[np.ndarray, np.ndarray]
"""Discounted sums of stretches of steps, as (stretches, elements of a reward), and whether a termination ended each."""


@dataclass(frozen=True)
class Returns(Transform):
    """Add `return`: the discounted sum of the stored rewards from each step to its episode's end.

    It stops at a termination inside the episode, and at the newest step of an open one. Nothing is bootstrapped.
    Each row of a window gets its own, and so does each element of a reward that is an array. An item that
    `Hindsight` gives another goal gets the return for that goal, which takes reading the rest of its episode.

    Args:
        gamma: The discount of one step.
    """

    gamma: float

    adds = ("return",)

    def __post_init__(self) -> None:
        checks.real("gamma", self.gamma, 0, 1)

    def start(self, setup: Setup) -> Transform:
        return _Summing(float(self.gamma), setup)


class _Summing(Transform):
    """One sampler's `Returns`, with a cache for each store."""

    adds = Returns.adds
    reads_neighbours = True

    def __init__(self, gamma: float, setup: Setup):
        self._gamma = gamma
        self._setup = setup
        self._tails = [_Tails(gamma, handle_of(source).index) for source in setup.sources]

    def check(self, blank: Batch) -> Batch:
        return {**blank, "return": np.zeros(1)}

    def gather(self, plan: Plan, rng: np.random.Generator) -> Found:
        columns = plan.shape.columns_of("return")
        places, steps, addresses = plan.found[[PLACE, STEP, ADDRESS]]
        is_window = isinstance(plan.shape.usual_columns, slice) and (np.diff(plan.shape.offsets) == 1).all()
        if not is_window:  # its rows need not be neighbours, so each is summed alone
            places, steps = places[:, columns].reshape(-1, 1), steps[:, columns].reshape(-1, 1)
        stores = self._setup.fields()
        stored = [fields.get(REWARD, NO_REWARD) for fields in stores]
        element_shape = max(row.shape for row in stored)
        returns = np.zeros((*steps.shape, prod(element_shape)))
        own = plan.reader.field(REWARD)
        if own is None:
            common_fields(stores, "reward".__eq__, self._setup.pad)
        else:
            tails = self._tails[plan.pool.source]
            own_returns = returns[..., : prod(own.shape)]  # a Mix may pad it
            with np.errstate(all="ignore"):
                is_step = steps < plan.index.stop[places]  # else it is a final observation
                lasts = is_step[:, -1]
                own_returns[lasts, -1] = tails.returns(plan.reader, places[lasts, -1], steps[lasts, -1])
                if steps.shape[1] > 1:
                    self._go_back(own_returns, steps, is_step, plan.reader, addresses[:, :-1])

        returns = returns.take(columns, axis=1) if is_window else returns
        returns = plan.reader.lined_up(REWARD, returns.reshape(len(plan.counts), *columns.shape, *element_shape))
        if plan.new_rewards is not None:
            places, steps = plan.found[[PLACE, STEP]].take(columns.ravel(), axis=2)
            is_new = plan.new_rewards.chosen[:, None] & (steps < plan.index.stop[places])
            rows = np.nonzero(is_new)
            summed = _sum_anew(plan, self._gamma, rows[0], places[rows], steps[rows], prod(element_shape))
            returns[is_new.reshape(len(is_new), *columns.shape)] = summed.reshape(-1, *element_shape)
        return {"return": returns.astype(np.result_type(np.float32, *(row.dtype for row in stored)), order="C")}

    def _go_back(
        self, returns: np.ndarray, steps: np.ndarray, is_step: np.ndarray, reader: RowReader, addresses: np.ndarray
    ) -> None:
        """Fill in the rows of windows from their last. A padded row is the same step as its neighbour."""
        repeats = (steps[:, :-1] == steps[:, 1:])[..., None]
        is_step = is_step[:, :-1, None]
        rewards = np.where(
            repeats | ~is_step, 0, reader.fetch(reader.stored_keys[REWARD], addresses).reshape(returns[:, :-1].shape)
        )
        goes_on = reader.fetch(WORDS, addresses)[..., None] & TERMINATED == 0
        factors = np.where(repeats, 1, self._gamma * (goes_on & is_step))
        for row in reversed(range(repeats.shape[1])):
            # Nothing gets past a factor of 0, not even a NaN.
            later = np.where(factors[:, row] > 0, factors[:, row] * returns[:, row + 1], 0)
            returns[:, row] = rewards[:, row] + later


def _sum_anew(
    plan: Plan, gamma: float, items: np.ndarray, places: np.ndarray, steps: np.ndarray, elements: int
) -> np.ndarray:
    """The returns from these steps by their items' new rewards. No other item has those, so nothing is remembered.

    The tail of each item's episode is summed once. The tails lie end to end, and are read from the last step back.
    """
    index = plan.index
    new_rewards = plan.new_rewards
    assert new_rewards is not None
    tails, tail_of = np.unique(items << 32 | places, return_inverse=True)
    tail_items, tail_places = tails >> 32, tails & 0xFFFFFFFF
    stops = index.stop[tail_places]
    firsts = stops.copy()
    np.minimum.at(firsts, tail_of, steps)
    ends = (stops - firsts).cumsum()
    wanted = (ends - stops)[tail_of] + steps

    returns = np.zeros((len(steps), elements))
    later = np.zeros(elements)
    for high in range(ends[-1] if len(ends) else 0, 0, -new_rewards.steps_at_once):
        low = max(high - new_rewards.steps_at_once, 0)
        positions = np.arange(low, high)
        owners = ends.searchsorted(positions, "right")
        own_steps = positions + (stops - ends)[owners]
        found = index.stretches(tail_places[owners], own_steps, own_steps + 1)
        is_last = own_steps == stops[owners] - 1
        is_known = ~is_last | (index.end[tail_places[owners]] < BLIND)
        sums = np.zeros((high - low, elements))
        if is_known.any():
            rewards = new_rewards.of_steps(tail_items[owners[is_known]], found.observations[is_known] + 1)
            sums[is_known] = rewards.reshape(-1, elements)
        goes_on = ~is_last & (plan.reader.fetch(WORDS, found.addresses) & TERMINATED == 0)
        _sum_backwards(sums, gamma * goes_on, later)
        later = sums[0]
        are_here = (low <= wanted) & (wanted < high)
        returns[are_here] = sums[wanted[are_here] - low]
    return returns


@in_place
def _sum_backwards(sums: np.ndarray, factors: np.ndarray, later: np.ndarray) -> None:
    """Add to each row its factor times the next, or for the last row times `later`."""
    for element in range(sums.shape[1]):
        total = later[element]
        for row in range(len(factors) - 1, -1, -1):
            if factors[row] > 0:
                sums[row, element] += factors[row] * total
            total = sums[row, element]


class _Tails:
    """Sums the tails of one store's episodes from at most `FAN` cells of each level, however long they are.

    A cell is remembered under its episode and the step it stops at, so it never goes stale: when an episode grows, its
    last cell of each level is a new one. The order of the additions is fixed, so the cache changes no bit of a result.
    """

    _reader: RowReader
    _elements: int

    def __init__(self, gamma: float, index: EpisodeIndex):
        self._gamma = gamma
        self._index = index
        self._basis: object = None
        self._tables: dict[int, np.ndarray] = {}

    def returns(self, reader: RowReader, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
        self._reader = reader
        self._elements = prod(reader.rows.manifest.fields[reader.stored_keys[REWARD]].shape)
        # After writes are undone an episode may have other steps, and after an edit other rewards.
        basis = reader.rows.resets, reader.rows.edits.revision(reader.stored_keys[REWARD])
        if self._basis != basis:
            self._tables = {}
            self._basis = basis

        totals = np.zeros((len(steps), self._elements))
        stops = self._index.stop[places]
        unfinished = np.arange(len(steps))
        cells = steps
        factors = np.ones(len(steps))
        level = 0
        while len(unfinished):
            sums, ended = self._rest_of_group(level, places[unfinished], cells)
            totals[unfinished] += factors[:, None] * sums
            level += 1
            cells = cells // FAN + 1
            next_steps = cells * FAN**level
            factors = self._gamma ** (next_steps - steps[unfinished])
            goes_on = ~ended & (next_steps < stops[unfinished]) & (factors > 0)
            unfinished, cells, factors = unfinished[goes_on], cells[goes_on], factors[goes_on]
        return totals

    def _rest_of_group(self, level: int, places: np.ndarray, cells: np.ndarray) -> Sums:
        """Sum from each cell to the last one that shares its cell of the next level."""
        cell_size = FAN**level
        powers = self._gamma ** (cell_size * np.arange(FAN))
        powers = powers[powers > 0]  # what is discounted to nothing is not read
        left_in_episode = (self._index.stop[places] - 1) // cell_size + 1 - cells
        counts = np.minimum(FAN - cells % FAN, left_in_episode).clip(max=len(powers))

        exists = np.arange(len(powers)) < counts[:, None]
        sums = np.zeros((*exists.shape, self._elements))
        ended = np.zeros(exists.shape, bool)
        if level:
            sums[exists], ended[exists] = self._cells(level, places.repeat(counts), ranges(cells, counts))
        else:
            sums[exists], ended[exists] = self._steps(places, cells, counts)
        ended = np.logical_or.accumulate(ended, 1)
        sums[:, 1:][ended[:, :-1]] = 0
        return (sums * powers[:, None]).sum(1), ended[:, -1]

    def _steps(self, places: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Sums:
        stretches = self._index.stretches(places, starts, starts + counts)
        addresses = ranges(stretches.addresses, stretches.lengths)
        rewards = self._reader.fetch(self._reader.stored_keys[REWARD], addresses).reshape(
            len(addresses), self._elements
        )
        return rewards, self._reader.fetch(WORDS, addresses) & TERMINATED

    def _cells(self, level: int, places: np.ndarray, cells: np.ndarray) -> Sums:
        """Look whole cells up in the level's hash table, and work out those that are not there."""
        width = _SUMS + self._elements
        table = self._tables.get(level)
        if table is None or table.shape[1] != width:
            table = np.zeros((max(SLOTS * 4 // width, 1), width), np.int64)
            self._tables[level] = table
        episodes = self._index.id[places]
        stops = np.minimum((cells + 1) * FAN**level, self._index.stop[places])
        slots = ((episodes * 0x9E3779B1 >> 14) + cells) % len(table)
        found = table.take(slots, 0)

        missing = np.flatnonzero((found[:, _EPISODE] != episodes) | (found[:, _STOP] != stops))
        if len(missing):
            _, firsts, which = np.unique(places[missing] << 32 | cells[missing], return_index=True, return_inverse=True)
            distinct = missing[firsts]
            for some in portions(distinct, _AT_ONCE):
                sums, ended = self._rest_of_group(level - 1, places[some], cells[some] * FAN)
                found[some] = np.column_stack([episodes[some], stops[some], ended, sums.view(np.int64)])
                table[slots[some]] = found[some]
            found[missing] = found[distinct[which]]
        return found[:, _SUMS:].view(np.float64), found[:, _ENDED]
