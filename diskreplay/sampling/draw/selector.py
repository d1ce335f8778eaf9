"""What a way of choosing items must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from diskreplay.errors import NotEnoughData
from diskreplay.sampling.draw.items import Draw, Items
from diskreplay.sampling.draw.new_items import NewItems
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.draw.randomness import source_of
from diskreplay.sampling.draw.shares import Dealer, Rates, rates_of
from diskreplay.sampling.draw.working_set import WorkingSet


@dataclass
class SamplerContext:
    """What a sampler shares with its selector."""

    pools: list[Pool]
    """One for each source or, with an expert ratio, each source's expert pool and then its online one."""
    mix: Any
    """The `Mix`, whose weights may change, or None."""
    expert_ratio: float | None
    dealer: Dealer
    rng: np.random.Generator
    seed: int
    """The same on all ranks."""
    rank: int
    world: int
    worker: int = 0
    workers: int = 1
    working_set: WorkingSet | None = None

    def __post_init__(self) -> None:
        self.use(self.rng)

    def use(self, rng: np.random.Generator) -> None:
        """Draw from this generator from now on, in compiled loops too."""
        self.rng = rng
        self.random_source = source_of(rng)

    @property
    def weights(self) -> Sequence[float]:
        """One for each source."""
        return (1.0,) if self.mix is None else self.mix.weights

    def rates(self, size: int, available: Sequence[int]) -> Rates:
        """How many rows each pool gives to a batch on average, when so many items are available in each."""
        rates = rates_of(size, tuple(self.weights), self.expert_ratio, tuple(map(bool, available)))
        if not any(rates):
            raise _nothing_to_draw(self.pools)
        return rates


class SelectorState(ABC):
    """One sampler's state of a selector. It is called with the stores held still and the pools in sync."""

    def __init__(self, context: SamplerContext, new_first: bool = False):
        self.context = context
        self.pools = context.pools
        self.new_items = [NewItems(pool) for pool in self.pools if new_first]

    def take_new(self, position: int, count: int) -> Items:
        """Up to `count` of a pool's new items, which leave their queue."""
        context = self.context
        return self.new_items[position].take(count, (context.rank, context.world), (context.worker, context.workers))

    def new_in(self, draw: Draw) -> dict[int, np.ndarray]:
        """The ids of each pool's new items in the batch that was just drawn."""
        return {position: self.new_items[position].last_taken for position in draw if self.new_items}

    def give_back(self, new_ids: dict[int, np.ndarray]) -> None:
        """The batch that these were `new_in` will not be read."""
        for position, ids in new_ids.items():
            self.new_items[position].put_first(ids)

    def available(self) -> list[int]:
        """How many items of each pool this rank can draw. Override it in a selector that draws from only some."""
        context = self.context
        return [(pool.count - context.rank + context.world - 1) // context.world for pool in self.pools]

    def counts(self, size: int) -> Iterable[tuple[int, int]]:
        """The position of each pool that gives rows to the next batch, and how many."""
        context = self.context
        if len(self.pools) == 1 == context.world and self.pools[0].count:
            return ((0, size),)
        counts = context.dealer.deal(context.rates(size, self.available()))
        return compress(enumerate(counts), counts)

    @abstractmethod
    def draw(self, size: int) -> Draw | None:
        """Choose a batch, with `counts` rows from each pool, in that order. None means that the epoch is over."""

    def part_ways(self) -> None:  # noqa: B027
        """This copy has been reseeded, and is to draw other batches than the sampler that it was copied from."""

    def weights(self, draw: Draw) -> np.ndarray:
        """One importance weight for each item, in the draw's order. Only a selector that `gives_weights` is asked."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        """Whatever it needs besides the context's generator to go on from here, as plain data."""
        return {"new": [queue.state() for queue in self.new_items]} if self.new_items else {}

    def load(self, state: dict[str, Any]) -> None:
        """Go on from `state`."""
        for queue, saved in zip(self.new_items, state.get("new", ()), strict=False):
            queue.load(saved)


class Selector(ABC):
    """The settings of a way of choosing. It holds no state, so samplers may share one."""

    gives_weights = False
    """Whether its state has `weights`. Batches then have `weight` and `id`, whatever `fields` says."""
    keeps_to_working_set = False
    """Whether its state heeds `context.working_set`. If not, a sampler with one is refused."""

    @abstractmethod
    def start(self, context: SamplerContext) -> SelectorState:
        """Return the state for one sampler."""


def too_few(pool: Pool, available: int, wanted: int) -> NotEnoughData:
    segments = pool.selection.segments
    kind = "" if len(segments) == 2 else "expert " if True in segments else "online "
    return NotEnoughData(
        f"{pool.rows.backend.path} offers {available} {kind}items, and a batch without repeats needs {wanted}. "
        "Add more first (see `sampler.available`), or ask for a smaller batch."
    )


def _nothing_to_draw(pools: list[Pool]) -> NotEnoughData:
    where = ", ".join(dict.fromkeys(str(pool.rows.backend.path) for pool in pools))
    steps = sum(pool.selection.count_steps() for pool in pools)
    unknown = [name for pool in pools for name in pool.selection.tests().unknown]
    if unknown:
        return NotEnoughData(
            f"`where` names {unknown[0]}, and {where} has no such field or episode info so far. Check the name."
        )
    if not steps:
        return NotEnoughData(
            f"there are no steps to sample in {where}. Add some first; `sampler.available` says how many."
        )
    if pools[0].rule.across:
        return NotEnoughData(
            f"the {steps:,} steps in {where} offer no window: no env has recorded that many in a row. Episodes that "
            "were imported or added whole belong to no env, and are not joined. Add more, or pad the windows."
        )
    return NotEnoughData(
        f"the {steps:,} steps in {where} offer nothing to draw: the episodes are shorter than a window, have no "
        "next observation, or are too few for the ranks. Add more, pad the windows, or leave out next_observation."
    )
