"""Goals for goal-conditioned RL: observations from now, from later in the episode, or from anywhere."""

import math
from dataclasses import dataclass, field

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling import checks
from diskreplay.sampling.anchors import Anchors
from diskreplay.sampling.gather import gather_observations
from diskreplay.sampling.items import ItemRule
from diskreplay.sampling.pool import Pool
from diskreplay.sampling.shapes import Plan, Transitions
from diskreplay.sampling.transform import Batch, Found, Setup, Transform
from diskreplay.storage.records import BLIND
from diskreplay.store.view import selection_of
from diskreplay.tree import nest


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

    def __post_init__(self) -> None:
        total = sum(checks.real(name, getattr(self, name), 0, 1) for name in ("current", "future", "random"))
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise InvalidInput(f"current, future and random add up to {total:g}. Give chances that add up to 1.")
        if self.geometric is not None and checks.real("geometric", self.geometric, 0, 1) == 1:
            raise InvalidInput("geometric is 1. Give a discount below that, or None to draw future goals evenly.")
        checks.instance("name", self.name, str, '"goal"')

    def start(self, setup: Setup) -> Transform:
        setup.observation_keys.append(self.name)
        return _ChoosingGoals(self, setup)


class _ChoosingGoals(Transform):
    """One sampler's `Goals`."""

    title = "Goals"
    reads_stored_values = True

    def __init__(self, options: Goals, setup: Setup):
        self.adds = (options.name, f"{options.name}_steps")
        self._options = options
        self._setup = setup
        self._pools = [Pool(source, selection_of(view), ItemRule()) for source, view in enumerate(setup.sources)]
        self._frames = setup.shape if isinstance(setup.shape, Transitions) else Transitions()

    def check(self, blank: Batch) -> Batch:
        return {**blank, self.adds[0]: blank.get("observation", np.zeros(1)), self.adds[1]: np.zeros(1, np.int64)}

    def gather(self, anchors: Anchors, plan: Plan, rng: np.random.Generator) -> Found:
        options = self._options
        luck = rng.random(len(anchors.id))
        is_future = luck < options.future
        elsewhere = np.flatnonzero(luck >= 1 - options.random)

        places, firsts, _ = anchors.bounds()
        distances = np.where(is_future, self._distances(anchors, rng), 0)
        places = places.copy()
        firsts = firsts.copy()
        targets = anchors.step + distances
        if len(elsewhere):
            others = self._random_steps(anchors, len(elsewhere), rng)
            places[elsewhere], firsts[elsewhere], _ = others.bounds()
            targets[elsewhere] = others.step
            distances[elsewhere] = np.where(others.id == anchors.id[elsewhere], 0, -1)

        # An episode's final observation lies right after that of its last step.
        frames = np.maximum(targets[:, None] + self._frames.frame_offsets, firsts[:, None])
        steps = np.minimum(frames, anchors.index.stop[places][:, None] - 1)
        addresses = anchors.at(steps, places[:, None]).observations + (frames - steps)
        if addresses.shape[1] == 1:
            addresses = addresses[:, 0]

        spec = self._setup.spec_of_observations(self._frames)
        goals = gather_observations(anchors, addresses, spec)
        return {(self.adds[1],): distances, **{(self.adds[0], *key[1:]): values for key, values in goals.items()}}

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        return {**batch, **nest(found)}

    def _distances(self, anchors: Anchors, rng: np.random.Generator) -> np.ndarray:
        """How far ahead each anchor's future goal would lie."""
        places = anchors.bounds().places
        farthest = anchors.index.stop[places] - (anchors.index.end[places] >= BLIND) - anchors.step
        if self._options.geometric is None:
            return np.minimum(1 + (rng.random(len(places)) * farthest).astype(np.int64), farthest)
        return np.minimum(rng.geometric(1 - self._options.geometric, len(places)), farthest)

    def _random_steps(self, anchors: Anchors, count: int, rng: np.random.Generator) -> Anchors:
        pool = self._pools[anchors.source]
        pool.sync()
        pool.reader = anchors.reader
        return pool.locate(pool.pick(rng.integers(pool.count, size=count)).ids)
