"""Orders of items that keep to a few *stretches* of neighbouring ones at a time, for a store that is larger than RAM.

Items are drawn in rounds, each as long as a stretch. In every round one stretch enters and the oldest leaves, and all
that are there give equally many items. So each of a stretch's items comes once, at a random time during its stay.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import ranges
from diskreplay.compiling import in_place, inlined
from diskreplay.sampling.draw import item_table
from diskreplay.sampling.draw.items import ANCHOR, EPISODE, ITEM_COLUMNS, AnchorRanges, Items
from diskreplay.sampling.draw.permutation import Permutation
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.draw.randomness import RandomSource, next_double
from diskreplay.sampling.draw.state import pack, unpack

FEWEST_STRETCHES = 256
"""A working set has at least so many, where its items allow."""
_UNKNOWN = -2
_NO_EPISODE = -1


class Stay(NamedTuple):
    length: int
    """The items of a stretch. It is a power of two."""
    rounds: int
    """How many rounds a stretch stays for, which is also how many stretches are there."""

    @property
    def ahead(self) -> int:
        """How many more are being read."""
        return self.rounds // 8 + 1


class RandomStretches:
    """For `Uniform`. Each stretch is chosen from the pool as it is then, and is known by its first item.

    One whose first item has since been evicted or deleted gives no more items. It starts with `FEWEST_STRETCHES` and
    empty places for the rest, so that the first batch does not wait for all of a large working set.

    Attributes:
        entered: The numbers of the stretches that are there, which count up from 0, and of those that come next.
    """

    def __init__(self, pool: Pool, stay: Stay, key: int):
        self.stay = stay
        self._pool = pool
        self._key = key
        self._firsts = np.zeros((stay.rounds + stay.ahead, ITEM_COLUMNS), np.int64)
        """A ring, with the first item of each of those."""
        self._progress = np.zeros(2, np.int64)
        """How many turns there have been, and how many stretches have been chosen."""
        self._starts = np.full(len(self._firsts), _UNKNOWN)
        """The numbers of those first items in the pool, as it was after so many `_changes`."""
        self._changes = pool.changes

    @property
    def entered(self) -> range:
        chosen = int(self._progress[1])
        return range(chosen - len(self._firsts), chosen)

    def draw(self, count: int, random: RandomSource, rank: int, world: int) -> Items:
        """A rank has every `world`-th stretch. The pool must have at least one for each."""
        items = np.empty((count, ITEM_COLUMNS), np.int64)
        if self._changes != self._pool.changes:
            self._starts[:] = _UNKNOWN
            self._changes = self._pool.changes
        schedule = (*self.stay, self._key, self._firsts, self._starts, self._progress)
        _draw(
            *self._pool.picking, self._pool.matching[0], self._pool.index.size, *schedule, *random, rank, world, items
        )
        return items

    def items_of(self, stretches: range) -> AnchorRanges:
        pool = self._pool
        number_of = partial(item_table.number_of, *pool.picking, pool.matching[0], pool.index.size)
        firsts = self._firsts.take(stretches, 0, mode="wrap")[:, [EPISODE, ANCHOR]].tolist()
        lows = np.array([number_of(*first) for first in firsts])
        lows = lows[lows >= 0]
        return pool.pick_ranges(lows, np.minimum(lows + self.stay.length, pool.count))

    def state(self) -> dict[str, Any]:
        return {"stay": list(self.stay), "key": self._key, "firsts": pack(self._firsts), "at": self._progress.tolist()}

    @classmethod
    def load(cls, pool: Pool, state: dict[str, Any]) -> "RandomStretches":
        loaded = cls(pool, Stay(*state["stay"]), state["key"])
        loaded._firsts[:] = unpack(state["firsts"]).reshape(-1, ITEM_COLUMNS)
        loaded._progress[:] = state["at"]
        return loaded


class StretchOrder:
    """For `Epochs`: a permutation of a rank's share of so many items. A rank has every `world`-th stretch.

    The last stretches to enter are the first ones again, which give the items that they had no time for.
    """

    def __init__(self, total: int, rank: int, world: int, stay: Stay, seed: list[int], epoch: int):
        self.stay = stay
        self._deal = (total, rank, world)
        self._size = len(range(rank, total, world))
        self._count = -(-self._size // stay.length)
        self._order = Permutation(self._count, seed)
        self._key = int(np.random.default_rng(seed).integers(1 << 62))
        self._rotation = int(np.random.default_rng(epoch).integers(total))
        """Moves the edges of the stretches, alike on all ranks."""

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        own = self._shuffled(positions)
        while len(outside := np.flatnonzero(own >= self._size)):  # the last stretch may be short
            own[outside] = self._shuffled(own[outside])
        return self._numbers(own)

    def entered(self, position: int) -> range:
        first = position // self.stay.length
        return range(first, min(first + self.stay.ahead, self._count) + self.stay.rounds - 1)

    def numbers_of(self, stretches: range) -> np.ndarray:
        firsts = self._order[np.array(stretches) % self._count] * self.stay.length
        return self._numbers(ranges(firsts, np.minimum(self.stay.length, self._size - firsts)))

    def _shuffled(self, positions: np.ndarray) -> np.ndarray:
        found = np.empty((2, len(positions)), np.int64)
        _schedule_all(positions, *self.stay, self._count, self._key, found)
        return self._order[found[0]] * self.stay.length + found[1]

    def _numbers(self, own: np.ndarray) -> np.ndarray:
        """The items that are too few for a stretch on every rank are dealt one by one."""
        total, rank, world = self._deal
        length = self.stay.length
        whole = total // (length * world) * length
        in_whole = own + (own // length * (world - 1) + rank) * length
        return (np.where(own < whole, in_whole, own * world + rank) + self._rotation) % total


@inlined
def _shuffle(number: int, length: int, key: int) -> int:
    """A permutation of the numbers below a power of two, which is another for each key."""
    mask = np.uint64(length - 1)
    state = np.uint64(key)
    shuffled = np.uint64(number)
    for shift in (5, 3, 7, 2):
        state = (state ^ state >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) + np.uint64(0x9E3779B97F4A7C15)
        shuffled = (shuffled + (state >> np.uint64(20))) * (state >> np.uint64(40) | np.uint64(1)) & mask
        shuffled ^= shuffled >> np.uint64(shift)
    return int(np.int64(shuffled))


@inlined
def _schedule(turn: int, length: int, rounds: int, key: int) -> tuple[int, int]:
    """Which stretch gives an item at this turn, and how many it will have given before the item's share of its stay."""
    current = turn // length
    given = _shuffle(turn % length, length, key + current)
    return current + rounds - 1 - given * rounds // length, given


@in_place
def _schedule_all(turns: np.ndarray, length: int, rounds: int, count: int, key: int, found: np.ndarray) -> None:
    for row, turn in enumerate(turns):
        stretch, given = _schedule(turn, length, rounds, key)
        found[0, row] = stretch % count
        found[1, row] = _shuffle(given, length, key - 1 - stretch % count)


@in_place
def _draw(
    table: np.ndarray,
    steps: np.ndarray,
    stride: int,
    ids: np.ndarray,
    before: np.ndarray,
    blocks: np.ndarray,
    matches: np.ndarray,
    size: int,
    length: int,
    rounds: int,
    key: int,
    firsts: np.ndarray,
    starts: np.ndarray,
    progress: np.ndarray,
    function: int,
    state: int,
    rank: int,
    world: int,
    items: np.ndarray,
) -> None:
    """A turn whose item is not there is passed over, so that a short stretch makes its items no likelier."""
    total = blocks[0, -1] + blocks[1, -1]
    own_stretches = ((total + length - 1) // length - rank + world - 1) // world
    count = 0
    while count < len(items):
        turn = progress[0]
        while progress[1] < turn // length + len(firsts):
            row = progress[1] % len(firsts)
            firsts[row, ANCHOR] = (int(next_double(function, state) * own_stretches) * world + rank) * length
            item_table.pick_items(table, steps, stride, ids, before, blocks, firsts[row : row + 1])
            if progress[1] < rounds - FEWEST_STRETCHES:
                firsts[row, EPISODE] = _NO_EPISODE
            starts[row] = _UNKNOWN
            progress[1] += 1
        stretch, given = _schedule(turn, length, rounds, key)
        row = stretch % len(firsts)
        if starts[row] == _UNKNOWN:
            starts[row] = item_table.number_of(
                table, steps, stride, ids, before, blocks, matches, size, firsts[row, EPISODE], firsts[row, ANCHOR]
            )
        start = starts[row]
        items[count, ANCHOR] = start + _shuffle(given, length, key - 1 - stretch)
        count += start >= 0 and items[count, ANCHOR] < total
        progress[0] += 1
    item_table.pick_items(table, steps, stride, ids, before, blocks, items)
