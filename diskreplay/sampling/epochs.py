"""Every item once, in a fresh order each time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.draw.items import AnchorRanges, Draw, FrozenItems
from diskreplay.sampling.draw.permutation import Permutation
from diskreplay.sampling.draw.selector import SamplerContext, Selector, SelectorState
from diskreplay.sampling.draw.shares import Dealer, Rates, whole_counts
from diskreplay.sampling.draw.state import pack, unpack
from diskreplay.sampling.draw.stretches import Stay, StretchOrder


@dataclass(frozen=True)
class Epochs(Selector):
    """Each `for` over the sampler is one permutation of the items that are there when it starts.

    The short last batch is kept. Items that are evicted meanwhile are left out, and so are those that an edit removes
    or gives another start. With `shard`, ranks get disjoint shares and equally many batches, so the items may change
    only between epochs. With `expert_ratio` or a `Mix`, the epoch lasts until every source has given all its items, and
    those that finish early go round again. `len(sampler)` is the number of batches.
    """

    keeps_to_working_set = True

    def start(self, context: SamplerContext) -> SelectorState:
        return EpochState(context)


class _Schedule:
    """Which positions of each pool's order go into each batch of an epoch, for one rank."""

    def __init__(self, context: SamplerContext, rates: Rates, totals: dict[int, int]):
        self.rates = rates
        self._own = {pool: len(range(context.rank, total, context.world)) for pool, total in totals.items()}
        most = {pool: -(-total // context.world) for pool, total in totals.items()}
        self._given = None if whole_counts(rates) else _deal_epoch(rates, context.expert_ratio is not None, most)

        # All ranks get as many batches as the one with the most items needs, if the one with the fewest can fill them.
        self._needs = {}
        for pool, total in totals.items():
            if self._given is None:
                needed = -(-most[pool] // int(rates[pool]))
            else:
                needed = int(self._given[:, pool].searchsorted(most[pool]))
            self._needs[pool] = min(needed, total // context.world) if rates[pool] >= 1 else needed
        self.batches = max(self._needs.values())

    def positions(self, batch: int) -> dict[int, range]:
        """The pools that last the whole epoch stop at their last item. The others go round again."""
        is_last = batch == self.batches - 1
        positions = {pool: range(self._before(pool, batch), self._before(pool, batch + 1)) for pool in self._needs}
        lasting = [pool for pool, needed in self._needs.items() if needed == self.batches]

        planned = sum(len(positions[pool]) for pool in lasting)
        for pool in lasting:
            # One item is held back for the last batch, so that no rank finds that one empty.
            start = min(positions[pool].start, self._own[pool] - 1)
            stop = min(positions[pool].stop, self._own[pool] - (not is_last))
            positions[pool] = range(start, stop)
        if is_last:  # the short batch keeps the proportions
            fill = min(sum(len(positions[pool]) for pool in lasting) / planned, 1)
            for pool in positions.keys() - lasting:
                positions[pool] = positions[pool][: round(len(positions[pool]) * fill)]
        return positions

    def _before(self, pool: int, batch: int) -> int:
        """How many rows a pool gives to the batches before this one."""
        return batch * int(self.rates[pool]) if self._given is None else int(self._given[batch, pool])


def _deal_epoch(rates: Rates, split: bool, wanted: dict[int, int]) -> np.ndarray:
    """Deal batches until each pool has given the rows `wanted`. Return the running totals before and after each."""
    dealer = Dealer(split)
    given = [0] * len(rates)
    history = [given]
    while any(given[pool] < rows for pool, rows in wanted.items()):
        given = [before + count for before, count in zip(given, dealer.deal(rates), strict=True)]
        history.append(given)
    return np.array(history)


class EpochState(SelectorState):
    def __init__(self, context: SamplerContext):
        super().__init__(context)
        self._epoch = 0
        self._batch = 0
        self._schedule: _Schedule | None = None
        self._frozen: dict[int, FrozenItems] = {}
        """The items of each pool that takes part in the epoch under way."""
        self._shared: dict[int, tuple[int, FrozenItems]] = {}
        """With several ranks: each of those pools' count of changes, and its items when this one joined the epoch."""
        self._deals_alike = context.world > 1
        """Whether ranks deal the items in one order whatever their seeds. An epoch saved before 0.3 does not."""
        self._stays: dict[int, Stay] = {}
        """For each of those pools that does not fit into the working set."""
        self._edits = 0
        """How many edits the stores had had when the epoch began."""
        self._stretch_orders: dict[int, tuple[int, StretchOrder]] = {}
        self._orders: dict[tuple[int, bool], tuple[int, Permutation]] = {}

    @property
    def is_under_way(self) -> bool:
        return self._schedule is not None

    def length(self, size: int) -> int:
        """The number of batches in the epoch under way, or else in one that would start now."""
        if self._schedule is not None:
            return self._schedule.batches
        rates = self._rates(size)
        totals = {position: self.pools[position].count for position, rate in enumerate(rates) if rate}
        return _Schedule(self.context, rates, totals).batches

    def begin(self, size: int) -> None:
        """Fix the items of the next epoch."""
        rates = self._rates(size)
        working_set = self.context.working_set
        stays = working_set.stays(rates, self.context.world, 1) if working_set else []  # workers share their stretches
        self._stays = {position: stay for position, stay in enumerate(stays) if stay}
        present = {position: self.pools[position].freeze() for position, rate in enumerate(rates) if rate}
        self._plan(rates, present, present)
        self._edits = self._count_edits()
        self._batch = self.context.worker
        self._deals_alike = self.context.world > 1

    def draw(self, size: int) -> Draw | None:
        if self._schedule is None:
            self.begin(size)
        assert self._schedule is not None
        if self._batch >= self._schedule.batches:
            return None
        self._require_same_items()
        draw = {}
        for pool, positions in self._schedule.positions(self._batch).items():
            if positions:
                draw[pool] = self.pools[pool].pick_frozen(self._frozen[pool], self._numbers(pool, positions))
        self._batch += self.context.workers
        return {pool: items for pool, items in draw.items() if len(items)}

    def restart(self, skipped: int = 0) -> None:
        """Leave the epoch under way, and skip so many more."""
        self._epoch += self.is_under_way + skipped
        self._plan((), {}, {})

    def state(self) -> dict[str, Any]:
        shares = []
        for pool, items in self._frozen.items():
            assert self._schedule is not None
            shares.append([pool, self._schedule.rates[pool], [pack(column) for column in items]])
        order = {"deals_alike": self._deals_alike, "stays": [[pool, *stay] for pool, stay in self._stays.items()]}
        return {"epoch": self._epoch, "batch": self._batch, "shares": shares, "edits": self._edits, **order}

    def load(self, state: dict[str, Any]) -> None:
        rates = [0.0] * len(self.pools)
        frozen = {}
        edits_now = self._count_edits()
        edits = state.get("edits", edits_now)
        is_unedited = edits == edits_now  # an edit may unmake any of the items
        for pool, rate, columns in state["shares"]:
            rates[pool] = rate
            frozen[pool] = FrozenItems(*map(unpack, columns))
            if is_unedited and not self.pools[pool].could_have_frozen(frozen[pool]):
                raise InvalidInput(
                    "the state is in the middle of an epoch over other items than this sampler's. "
                    "Make the sampler with the same view, shape and fields."
                )
        self._plan(tuple(rates), frozen, {pool: self.pools[pool].freeze() for pool in frozen if self.context.world > 1})
        self._edits = edits
        self._epoch = state["epoch"]
        self._batch = state["batch"]
        self._deals_alike = state.get("deals_alike", False)
        self._stays = {pool: Stay(*stay) for pool, *stay in state.get("stays", ())}

    def _count_edits(self) -> int:
        return sum(pool.rows.manifest.edit_count for pool in self.pools)

    def _rates(self, size: int) -> Rates:
        return self.context.rates(size, [pool.count // self.context.world for pool in self.pools])

    def _plan(self, rates: Rates, frozen: dict[int, FrozenItems], present: dict[int, FrozenItems]) -> None:
        """`frozen` are the epoch's items. With several ranks, the pools must go on having those that are `present`."""
        totals = {pool: int(items.stops[-1]) for pool, items in frozen.items()}
        self._orders = {}
        self._stretch_orders = {}
        self._frozen = frozen
        self._schedule = _Schedule(self.context, rates, totals) if frozen else None
        shared = present if self.context.world > 1 else {}
        self._shared = {position: (self.pools[position].changes, items) for position, items in shared.items()}

    def _require_same_items(self) -> None:
        """Ranks do not talk. If one started the epoch on a later commit than another, that other sees it arrive."""
        for position, (changes, items) in self._shared.items():
            pool = self.pools[position]
            if pool.changes == changes:
                continue
            columns: Any = zip(pool.freeze(), items, strict=True)
            if not all(np.array_equal(now, before) for now, before in columns):
                raise InvalidInput(
                    f"the items of {pool.rows.backend.path} have changed during an epoch that {self.context.world} "
                    "ranks share, so their shares could overlap and differ in length. Write only between epochs, or "
                    "give the store a tag and have every rank open it with at=TAG, or draw with Uniform()."
                )
            self._shared[position] = pool.changes, items

    def _numbers(self, pool: int, positions: range) -> np.ndarray:
        """This rank's items at these positions of the epoch. Each further lap has them in another order."""
        rank = self.context.rank
        world = self.context.world
        total = int(self._frozen[pool].stops[-1])
        own = len(range(rank, total, world))
        laps, in_lap = np.divmod(np.arange(positions.start, positions.stop), own)
        if pool in self._stays:
            numbers = [
                self._by_stretches(pool, total, lap, in_lap[laps == lap]) for lap in range(laps[0], laps[-1] + 1)
            ]
            return np.concatenate(numbers)
        for lap in range(max(not self._deals_alike, laps[0]), laps[-1] + 1):
            in_lap[laps == lap] = self._order(pool, own, lap + self._deals_alike)[in_lap[laps == lap]]
        return self._order(pool, total, 0)[in_lap * world + rank]

    def _by_stretches(self, position: int, total: int, lap: int, in_lap: np.ndarray) -> np.ndarray:
        context = self.context
        stay = self._stays[position]
        if self._stretch_orders.get(position, (-1,))[0] != lap:
            seed = [context.seed, self._epoch, position, lap, context.rank]
            self._stretch_orders[position] = (
                lap,
                StretchOrder(total, context.rank, context.world, stay, seed, self._epoch),
            )
        order = self._stretch_orders[position][1]

        def items_of(stretches: range) -> AnchorRanges:
            return self.pools[position].pick_frozen_ranges(self._frozen[position], order.numbers_of(stretches))

        if context.working_set:
            context.working_set.hold(position, order, order.entered(int(in_lap[-1])), items_of)
        return order[in_lap]

    def _order(self, pool: int, size: int, turn: int) -> Permutation:
        """Turn 0 deals the items to the ranks, which may have different seeds. Each later one orders a rank's lap."""
        key = (pool, turn > 0)
        if key not in self._orders or self._orders[key][0] != turn:
            seed = 0 if self._deals_alike and not turn else self.context.seed
            self._orders[key] = turn, Permutation(size, [seed, self._epoch, pool, turn])
        return self._orders[key][1]
