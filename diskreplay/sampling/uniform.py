"""Every item equally likely."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diskreplay.sampling.draw.items import Draw, Items
from diskreplay.sampling.draw.new_items import first_then
from diskreplay.sampling.draw.selector import SamplerContext, Selector, SelectorState, too_few
from diskreplay.sampling.draw.stretches import RandomStretches, Stay
from diskreplay.sampling.draw.working_set import WorkingSet


@dataclass(frozen=True)
class Uniform(Selector):
    """Draw each batch at random.

    Args:
        replace: With False, no source gives an item twice in one batch.
        new_first: Queue the items that arrive after the sampler is made, and begin each batch with those, oldest
            first, as Dreamer does. Of an env's windows, those that do not overlap are queued. One that would
            start on a final observation starts a row later.
    """

    replace: bool = True
    new_first: bool = field(default=False, kw_only=True)

    keeps_to_working_set = True

    def start(self, context: SamplerContext) -> SelectorState:
        return _UniformState(context, self)


class _UniformState(SelectorState):
    def __init__(self, context: SamplerContext, options: Uniform):
        super().__init__(context, options.new_first)
        self._replace = options.replace
        self._stretches: dict[int, RandomStretches] = {}
        """For each pool that does not fit into the working set."""
        self._settled_by: object = None
        """What those were last chosen from."""

    def draw(self, size: int) -> Draw:
        context = self.context
        if context.working_set:
            self._follow_working_set(context.working_set, size)
        draw = {}
        for position, count in self.counts(size):
            pool = self.pools[position]
            if position in self._stretches:
                items = self._from_stretches(position, count)
            elif self._replace:
                items = pool.draw(count, context.random_source, context.rank, context.world)
            elif count <= (available := self.available()[position]):
                numbers = context.rng.choice(available, count, replace=False)
                items = pool.pick(numbers * context.world + context.rank)
            else:
                raise too_few(pool, available, count)
            draw[position] = self._after_new(position, items) if self.new_items else items
        return draw

    def part_ways(self) -> None:
        self._stretches = {}
        self._settled_by = None

    def state(self) -> dict[str, Any]:
        stretches = [[position, own.state()] for position, own in self._stretches.items()]
        return super().state() | ({"stretches": stretches} if stretches else {})

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        saved = state.get("stretches", ()) if self.context.working_set else ()
        self._stretches = {position: RandomStretches.load(self.pools[position], own) for position, own in saved}
        self._settled_by = None

    def _follow_working_set(self, working_set: WorkingSet, size: int) -> None:
        """A pool keeps its stretches for as long as it is too large to do without."""
        context = self.context
        rates = context.rates(size, self.available())
        settled_by = rates, context.workers, [(pool.changes, pool.reader.step_bytes) for pool in self.pools]
        if settled_by == self._settled_by:
            return
        stays = working_set.stays(rates, context.world, context.workers)
        for position, (pool, stay) in enumerate(zip(self.pools, stays, strict=True)):
            own = self._stretches.get(position)
            if own and (stay is None or not _can_stand_for(own.stay, stay, pool.count // context.world)):
                del self._stretches[position]
                working_set.release(position)
            if stay and position not in self._stretches:
                self._stretches[position] = RandomStretches(pool, stay, int(context.rng.integers(1 << 62)))
        self._settled_by = settled_by

    def _from_stretches(self, position: int, count: int) -> Items:
        context = self.context
        assert context.working_set
        stretches = self._stretches[position]
        items = stretches.draw(count, context.random_source, context.rank, context.world)
        if not self._replace and count > (available := self.available()[position] // 2):
            raise too_few(self.pools[position], available, count)
        while not self._replace and len(items := _without_repeats(items)) < count:  # a stretch may enter twice
            more = stretches.draw(count - len(items), context.random_source, context.rank, context.world)
            items = np.concatenate([items, more])
        context.working_set.hold(position, stretches, stretches.entered, stretches.items_of)
        return items

    def _after_new(self, position: int, drawn: Items) -> Items:
        pool = self.pools[position]
        new = self.take_new(position, len(drawn))
        return np.concatenate([new, drawn[first_then(pool.ids_of(new), pool.ids_of(drawn), self._replace)]])


def _can_stand_for(stay: Stay, wanted: Stay, items: int) -> bool:
    """Whether stretches that were chosen earlier still take about the bytes that their pool of `items` may have."""
    return stay.length <= items and 0.5 < stay.length * stay.rounds / (wanted.length * wanted.rounds) < 1.1


def _without_repeats(items: Items) -> Items:
    return items[np.sort(np.unique(items, axis=0, return_index=True)[1])]
