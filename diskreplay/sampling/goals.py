"""Goals for goal-conditioned RL: observations from now, from later in the episode, or from anywhere."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling import checks
from diskreplay.sampling.draw.items import ANCHOR, PLACE, ItemRule, items_at
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.draw.randomness import source_of
from diskreplay.sampling.fill import kernels
from diskreplay.sampling.fill.plan import Plan
from diskreplay.sampling.shapes import Transitions
from diskreplay.sampling.transform import Batch, Found, Setup, Transform
from diskreplay.storage.records import BLIND
from diskreplay.store.view import selection_of
from diskreplay.tree import flatten, nest


@dataclass(frozen=True)
class Goals(Transform):
    """Add `goal`, an observation to reach, and `goal_steps`, how many steps ahead it lies.

    `goal` is nested and stacked like the batch's `observation`. `goal_steps` is 0 for the item's own observation, and
    -1 for a goal from elsewhere. A window gets one goal, counted from the step that gives it its id.

    Args:
        current: The chance that the goal is the item's own observation.
        future: The chance that it is a later one of the same episode, up to the final observation.
        random: The chance that it is that of any step of the item's source. The three add up to 1.
        geometric: A discount. A future goal is then k steps ahead with a chance in proportion to `geometric ** k`,
            and one that would lie past the episode's end is its last observation. With None, every later one is
            equally likely.
        name: The key to add, so that a sampler can give several goals. It hides a stored extra of the same name.

    Example:
        ```python
        sampler = dr.Sampler(store, 256, transforms=[dr.Goals(current=0.2, future=0.5, random=0.3, geometric=0.99)])
        batch = sampler.sample()
        reward = (batch["goal_steps"] == 0) - 1.0
        ```
    """

    current: float = 0.0
    future: float = 0.0
    random: float = 0.0
    geometric: float | None = None
    name: str = field(default="goal", kw_only=True)

    reads_stored_values = True

    def __post_init__(self) -> None:
        total = sum(checks.real(name, getattr(self, name), 0, 1) for name in ("current", "future", "random"))
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise InvalidInput(f"current, future and random add up to {total:g}. Give chances that add up to 1.")
        if self.geometric is not None and checks.real("geometric", self.geometric, 0, 1) == 1:
            raise InvalidInput("geometric is 1. Give a discount below that, or None to draw future goals evenly.")
        checks.instance("name", self.name, str, '"goal"')

    def start(self, setup: Setup) -> Transform:
        setup.goals.append(self.name)
        return _ChoosingGoals(self, setup)


class _ChoosingGoals(Transform):
    """One sampler's `Goals`."""

    title = "Goals"
    reads_stored_values = True

    def __init__(self, options: Goals, setup: Setup):
        self.adds = (options.name, f"{options.name}_steps")
        self._options = options
        self._setup = setup
        self._pools: dict[int, Pool] = {}
        """For each source, one in which every step is an item."""
        shape = setup.shape if isinstance(setup.shape, Transitions) else Transitions()
        self._frames = replace(shape, n_step=1, reward=None)
        self.reads_neighbours = options.future > 0

    def check(self, blank: Batch) -> Batch:
        return {**blank, self.adds[0]: blank.get("observation", np.zeros(1)), self.adds[1]: np.zeros(1, np.int64)}

    def gather(self, plan: Plan, rng: np.random.Generator) -> Found:
        options = self._options
        source = plan.pool.source
        if source not in self._pools:
            self._pools[source] = Pool(source, selection_of(self._setup.sources[source]), ItemRule(), plan.reader)
        pool = self._pools[source]

        places, steps = plan.found[[kernels.PLACE, kernels.STEP], :, plan.shape.own_column]
        luck = rng.random(len(steps))
        farthest = plan.index.stop[places] - (plan.index.end[places] >= BLIND) - steps
        distances = np.where(luck < options.future, self._distances(farthest, rng), 0)
        goals = items_at(plan.index, places, steps + distances)

        elsewhere = np.flatnonzero(luck >= 1 - options.random)
        if len(elsewhere):
            pool.sync()
            others = pool.draw(len(elsewhere), source_of(rng))
            is_own_step = (others[:, PLACE] == places[elsewhere]) & (others[:, ANCHOR] == steps[elsewhere])
            goals[elsewhere] = others
            distances[elsewhere] = np.where(is_own_step, 0, -1)

        found = self._setup.read_observations(pool, goals, self._frames)
        arrays = {(self.adds[1],): distances, **flatten(found["observation"], self.adds[:1])}
        return arrays | (flatten(found["valid"]["observation"], ("valid", options.name)) if self._setup.pad else {})

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        added = nest(found)
        if self._setup.pad:
            added["valid"] = batch.get("valid", {}) | added["valid"]
        return {**batch, **added}

    def _distances(self, farthest: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """How far ahead each item's future goal would lie."""
        if self._options.geometric is None:
            return np.minimum(1 + (rng.random(len(farthest)) * farthest).astype(np.int64), farthest)
        return np.minimum(rng.geometric(1 - self._options.geometric, len(farthest)), farthest)
