"""Items in proportion to their priorities, with the weights that correct for it."""

import copy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet, finalize

import numpy as np

from diskreplay.compiling import in_place
from diskreplay.errors import InvalidInput, NotEnoughData
from diskreplay.sampling import checks
from diskreplay.sampling.draw.items import ANCHOR, CHANCE, Draw, Items, chances
from diskreplay.sampling.draw.new_items import first_then
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.draw.priorities import LARGEST, Priorities
from diskreplay.sampling.draw.selector import SamplerContext, Selector, SelectorState, too_few
from diskreplay.sampling.fill.mixed_fields import renamed_keys
from diskreplay.sampling.workers.assignments import Assignable
from diskreplay.sampling.workers.relay import Relay
from diskreplay.store.schema import keys_named

_LARGEST = 1e250
"""No sum of priorities below this overflows."""


@dataclass
class Prioritized(Assignable, Selector):
    """Draw items in proportion to `(|error| + eps) ** alpha`. Report errors with `Sampler.update_priorities`.

    Batches gain `weight`: the row's probability to the power `-beta`, over the batch's largest. The sampler holds the
    priorities, at about 20 bytes a step. Each setting but `new_first` can be assigned, and holds from then on.

    Args:
        alpha: How much the errors matter. 0 draws evenly.
        beta: How much the weights correct for that. Assign to it to anneal it.
        eps: Keeps items with no error in play.
        replace: With False, no source gives an item twice in one batch.
        initial: The name of an extra that holds each step's first error, whichever process wrote it. Without it, and
            where that value is 0 or not finite, a new step gets the largest priority there is. So steps that were
            stored without the extra are not starved.
        within_segments: Give each segment, and each source of a `Mix`, the share of the weight that it has of the rows.
            With False the weights also correct for `expert_ratio` and the mix, and so at `beta=1` they undo those.
        new_first: As in `Uniform`. Such an item's weight is the one that its priority gives.

    Example:
        ```python
        sampler = dr.Sampler(store, 256, select=dr.Prioritized())
        batch = sampler.sample()
        sampler.update_priorities(batch["id"], td_errors)
        ```
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    replace: bool = True
    initial: str | None = field(default=None, kw_only=True)
    within_segments: bool = field(default=True, kw_only=True)
    new_first: bool = field(default=False, kw_only=True)

    gives_weights = True
    fixed = ("new_first",)

    def _checked(self, name: str, value: Any) -> Any:
        if name == "initial" and value is not None:
            return checks.instance(name, value, str, '"priority"')
        return checks.real(name, value, 0) if name in ("alpha", "beta", "eps") else value

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for state in _users.get(id(self), ()):
            if state.options is not self:
                setattr(state.options, name, value)

    def start(self, context: SamplerContext) -> SelectorState:
        if id(self) not in _users:
            _users[id(self)] = WeakSet()
            finalize(self, _users.pop, id(self))
        state = PriorityState(context, self)
        _users[id(self)].add(state)
        return state


_users: dict[int, WeakSet["PriorityState"]] = {}
"""The samplers that were given each `Prioritized`. One that has made itself a copy still follows what is assigned."""


class PriorityState(SelectorState):
    def __init__(self, context: SamplerContext, options: Prioritized):
        super().__init__(context, options.new_first)
        self.options = options
        self._tables = [Priorities(pool, context.rank, context.world) for pool in self.pools]
        self.relay: Relay | None = None
        """Connects it to its copies in a DataLoader's workers."""

    def available(self) -> list[int]:
        self.sync()
        return [table.count if self.context.world > 1 else table.pool.count for table in self._tables]

    def draw(self, size: int) -> Draw:
        self.sync()
        if self.relay:
            self._catch_up(self.relay)
        return {position: self._draw_from(position, count) for position, count in self.counts(size)}

    def weights(self, draw: Draw) -> np.ndarray:
        batches = list(draw.values())
        if len(batches) > 1 and not self.options.within_segments:
            batches = [np.concatenate(batches)]
        weights = np.empty(sum(map(len, batches)), np.float32)
        start = 0
        least_mean = np.inf
        for items in batches:
            least_mean = _add_weights(items, self.options.beta, weights, start, least_mean)
            start += len(items)
        return weights

    def priorities(self, errors: np.ndarray) -> np.ndarray:
        """Turn float64 errors into the weights of `Priorities`."""
        priorities = np.empty(len(errors))
        if not _to_priorities(errors, self.options.alpha, self.options.eps, priorities):
            largest = np.abs(errors).max()
            raise InvalidInput(f"the errors include {largest}, so no priority was changed. Give finite ones.")
        return priorities

    def update(self, position: int, ids: np.ndarray, priorities: np.ndarray) -> int:
        """Return how many of the ids are items of that pool, as it was at the last `sync`."""
        return self._tables[position].update(ids, priorities)

    def sync(self) -> None:
        """New items get the largest priority among the items that are left, in whichever pool."""
        tables = self._tables
        first_priority = self._first_priority if self.options.initial else None
        if len(tables) == 1:
            tables[0].sync(first_priority, 0.0)
            return
        peaks = [table.tree.peak() for table in tables]
        for position, table in enumerate(tables):
            table.sync(first_priority, max(peaks[:position] + peaks[position + 1 :]))

    def state(self) -> dict[str, Any]:
        self.sync()
        return super().state() | {"beta": self.options.beta, "priorities": [table.state() for table in self._tables]}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        if state["beta"] != self.options.beta and len(_users.get(id(self.options), ())) > 1:
            self.options = copy.copy(self.options)  # the other samplers keep their beta
        self.options.beta = state["beta"]
        for table, saved in zip(self._tables, state["priorities"], strict=True):
            table.load(saved, self._first_priority if self.options.initial else None)

    def _catch_up(self, relay: Relay) -> None:
        for update in relay.news():
            self.update(*update)

    def _draw_from(self, position: int, count: int) -> Items:
        table = self._tables[position]
        pool = table.pool
        slots = table.tree.draw(count, self.context.random_source)
        if not len(slots):
            raise NotEnoughData(f"every item of {pool.rows.backend.path} has priority 0. Use a positive eps.")
        if not self.options.replace:
            slots = self._distinct(table, slots)
        if self.new_items:
            new = table.slots(pool.ids_of(self.take_new(position, count)))
            new = new[table.tree.weights[new] > 0]
            slots = np.concatenate([new, slots[first_then(new, slots, self.options.replace)]])
        items = table.items_in(slots)
        if pool.rule.lag < 0:  # windows that go by the same id share its priority
            sharing = pool.items_sharing(items)
            items[:, ANCHOR] += self.context.rng.integers(sharing) * pool.rule.stride
            chances(items)[:] /= sharing
        return items

    def _first_priority(self, pool: Pool, addresses: np.ndarray) -> np.ndarray:
        name = str(self.options.initial)
        fields = {new: old for old, new in renamed_keys(pool.rows.manifest.fields, pool.reader.rename).items()}
        if (name,) not in fields and not pool.rows.count(pool.selection.segments - {True}):
            return LARGEST  # demonstrations come before any actor has written it
        key = keys_named(fields, name, " for Prioritized to take first errors from")[0]
        errors = pool.reader.fetch(fields[key], addresses)
        if errors.size != len(addresses) or errors.dtype.kind not in "biuf":
            raise InvalidInput(f"initial names {name!r}, which is not one real number a step. Name an extra that is.")
        errors = errors.astype(np.float64).ravel()
        is_given = np.isfinite(errors) & (errors != 0)
        return np.where(is_given, self.priorities(np.where(is_given, errors, 0)), LARGEST)

    def _distinct(self, table: Priorities, drawn: np.ndarray) -> np.ndarray:
        """Draw again for the repeats, without putting back: drawn slots weigh nothing until the batch is full."""
        tree = table.tree
        count = len(drawn)
        slots = np.zeros(0, np.int64)
        weights = np.zeros(0)
        try:
            while len(drawn):
                _, firsts = np.unique(drawn, return_index=True)
                drawn = drawn[np.sort(firsts)]
                if len(slots) + len(drawn) == count:
                    return np.append(slots, drawn)
                slots, weights = np.append(slots, drawn), np.append(weights, tree.weights[drawn])
                tree.assign(drawn, 0.0)
                drawn = tree.draw(count - len(slots), self.context.random_source)
            raise too_few(table.pool, len(slots), count)
        finally:
            tree.assign(slots, weights)


@in_place
def _add_weights(items: Items, beta: float, weights: np.ndarray, start: int, least_mean: float) -> float:
    """Put one pool's weights after those of the pools before it, and scale all pools' to the least of their means."""
    chances = items.view(np.float64)[:, CHANCE]
    least = np.inf
    for chance in chances:
        least = min(least, chance)
    mean = 0.0
    for item, chance in enumerate(chances):
        weights[start + item] = np.float32(least / chance) ** np.float32(beta)
        mean += weights[start + item] / len(chances)
    if start:
        for row in range(start + len(chances)):
            weights[row] *= min(mean, least_mean) / (least_mean if row < start else mean)
    return min(mean, least_mean)


@in_place
def _to_priorities(errors: np.ndarray, alpha: float, eps: float, priorities: np.ndarray) -> bool:
    """Return False if an error is not finite, or is too large."""
    limit = _LARGEST ** (1 / max(alpha, 1.0))
    for item, error in enumerate(errors):
        size = abs(error) + eps
        if not size < limit:
            return False
        priorities[item] = size**alpha
    return True
