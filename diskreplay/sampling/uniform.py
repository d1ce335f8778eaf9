"""Every item equally likely."""

from dataclasses import dataclass, field

import numpy as np

from diskreplay.sampling.draw.items import Draw, Items
from diskreplay.sampling.draw.new_items import first_then
from diskreplay.sampling.draw.selector import SamplerContext, Selector, SelectorState, too_few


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

    def start(self, context: SamplerContext) -> SelectorState:
        return _UniformState(context, self)


class _UniformState(SelectorState):
    def __init__(self, context: SamplerContext, options: Uniform):
        super().__init__(context, options.new_first)
        self._replace = options.replace

    def draw(self, size: int) -> Draw:
        context = self.context
        draw = {}
        for position, count in enumerate(self.counts(size)):
            if not count:
                continue
            pool = self.pools[position]
            if self._replace:
                items = pool.draw(count, context.random_source, context.rank, context.world)
            elif count <= (available := self.available()[position]):
                numbers = context.rng.choice(available, count, replace=False)
                items = pool.pick(numbers * context.world + context.rank)
            else:
                raise too_few(pool, available, count)
            draw[position] = self._after_new(position, items) if self.new_items else items
        return draw

    def _after_new(self, position: int, drawn: Items) -> Items:
        pool = self.pools[position]
        new = self.take_new(position, len(drawn))
        return np.concatenate([new, drawn[first_then(pool.ids_of(new), pool.ids_of(drawn), self._replace)]])
