"""Hindsight experience replay: pretend that the goal was one which the episode went on to achieve."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType, UnknownKey
from diskreplay.sampling import checks
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.fill.kernels import NEXT_OBSERVATION, OBSERVATION, PLACE, STEP
from diskreplay.sampling.fill.plan import NewRewards, Plan
from diskreplay.sampling.shapes import Episodes, Transitions
from diskreplay.sampling.transform import Batch, Found, Setup, Transform, absent, arrays_named, replaced, with_next
from diskreplay.sampling.workers.assignments import Assignable
from diskreplay.storage import records as r
from diskreplay.storage.manifest import Field
from diskreplay.store.schema import NO_REWARD, REWARD, keys_named
from diskreplay.tree import Key, covers, name_of

_BYTES_AT_ONCE = 8 << 20
_STEP_BYTES = 128
"""What summing a step takes, besides its goal."""


class Hindsight(Assignable, Transform):
    """Give some items a goal that their own episode achieved, and the rewards that they would have had for it.

    An item gets one goal, in every frame and row of both observations. It was achieved by the item's last step or a
    later one. Reaching it ends nothing: the episode goes on as it did, with its own flags and `discount`.

    Each reward that `n_step` or `Returns` sums is worked out anew. A step whose next observation is unknown keeps its
    goal, and adds nothing to the return for another.

    Args:
        reward: `reward(achieved, desired)` takes two `(n, ...)` arrays of goals and returns n rewards, each
            shaped like a stored one. `achieved` is from each step's next observation.
        strategy: "future" draws that step evenly, and "final" takes the episode's last so far.
        probability: The chance that an item is relabelled.
        achieved: The array of the observation that holds the achieved goal.
        desired: The array to put the new goal in: one of the observation, or an extra.
    """

    reads_stored_values = True
    fixed = ("achieved", "desired")

    def __init__(
        self,
        reward: Callable[[np.ndarray, np.ndarray], Any],
        strategy: str = "future",
        *,
        probability: float = 0.8,
        achieved: str = "observation/achieved_goal",
        desired: str = "observation/desired_goal",
    ):
        self.reward = reward
        self.strategy = strategy
        self.probability = probability
        self.achieved = checks.instance("achieved", achieved, str, '"observation/achieved_goal"')
        self.desired = checks.instance("desired", desired, str, '"observation/desired_goal"')
        if not covers("observation", achieved) or achieved == desired:
            raise InvalidInput(f"achieved is {achieved!r}. Name a part of the observation, other than desired.")

    def _checked(self, name: str, value: Any) -> Any:
        if name == "reward" and not callable(value):
            raise InvalidType(f"reward is {value!r}. Give a function from achieved and desired goals to rewards.")
        if name == "strategy" and value not in ("future", "final"):
            raise InvalidInput(f'strategy is {value!r}. Give "future" or "final".')
        return checks.real(name, value, 0, 1) if name == "probability" else value

    def start(self, setup: Setup) -> Transform:
        return _Relabelling(self, setup)


class _Relabelling(Transform):
    """One sampler's `Hindsight`. It reads the settings anew for each batch."""

    title = "Hindsight"
    reads_neighbours = True
    reads_stored_values = True

    def __init__(self, options: Hindsight, setup: Setup):
        self._options = options
        self._shape = setup.shape
        self._fields = setup.fields

    def check(self, blank: Batch) -> Batch:
        for fields in filter(None, self._fields()):
            _achieved_key(self._options, fields)
        self._desired_in(blank)
        return blank

    def gather(self, plan: Plan, rng: np.random.Generator) -> Found:
        index = plan.index
        row_places, steps, next_observations = plan.found[[PLACE, STEP, NEXT_OBSERVATION]]
        if isinstance(self._shape, Transitions):  # its rows are the steps that it sums
            columns = plan.shape.own_column + np.minimum(np.arange(self._shape.n_step), plan.counts[:, None] - 1)
            row_places, steps, observations = np.take_along_axis(
                plan.found[[PLACE, STEP, OBSERVATION]], columns[None], 2
            )
            next_observations = observations + 1
        is_step = steps < index.stop[row_places]  # else it is a final observation
        steps = steps - ~is_step
        last = steps[:, -1]

        # A goal is a next observation, so a last step without one has achieved nothing.
        places = row_places[:, -1]
        latest = index.stop[places] - 1 - (index.end[places] >= r.BLIND)
        chosen = (rng.random(len(last)) < self._options.probability) & (last <= latest)
        latest = np.maximum(latest, last)
        goal_steps = rng.integers(last, latest + 1) if self._options.strategy == "future" else latest

        goal_addresses = index.stretches(places, goal_steps, goal_steps + 1).observations + 1
        reached = self._achieved(plan.pool, np.column_stack([next_observations, goal_addresses]))
        goals = reached[:, -1]
        new_rewards = partial(self._rewards_at, plan.pool, goals)
        plan.new_rewards = NewRewards(chosen, new_rewards, max(1, _BYTES_AT_ONCE // (goals[:1].nbytes + _STEP_BYTES)))
        return {"chosen": chosen, "steps": steps, "is_step": is_step, "reached": reached[:, :-1], "goals": goals}

    def _achieved(self, pool: Pool, addresses: np.ndarray) -> np.ndarray:
        """The goals that are achieved in the observations at these (items, rows) addresses."""
        key = _achieved_key(self._options, self._fields()[pool.source])
        return pool.reader.lined_up(key, pool.reader.fetch(pool.reader.stored_keys[key], addresses))

    def _rewards_at(self, pool: Pool, goals: np.ndarray, items: np.ndarray, addresses: np.ndarray) -> np.ndarray:
        reward_shape = max(fields.get(REWARD, NO_REWARD).shape for fields in self._fields())
        return self._rewards(self._achieved(pool, addresses[:, None]), goals[items], reward_shape)[:, 0]

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        chosen = np.flatnonzero(found["chosen"])
        desired = self._desired_in(batch)
        if not len(chosen):
            return batch
        goals = found["goals"][chosen]
        shape = self._shape

        arrays = {key: rows.copy() for key, rows in desired.items()}
        for rows in arrays.values():
            if rows.ndim == goals.ndim:
                rows[chosen] = goals
            else:  # every frame of a stack, or row of a window, gets it
                rows[chosen] = np.expand_dims(goals, shape.stack_axis if isinstance(shape, Transitions) else 1)
        if "reward" in batch:
            is_each_row = isinstance(shape, Episodes)  # each batch of these has another number of rows
            reward_shape = batch["reward"].shape[1 + shape.columns_of("reward").ndim :]
            rewards = self._rewards(found["reached"][chosen], goals, reward_shape)
            arrays[REWARD] = batch["reward"].copy()
            if isinstance(shape, Transitions):
                steps = found["steps"][chosen]
                arrays[REWARD][chosen] = shape.sum_rewards(rewards.astype(np.float64), steps[:, -1] - steps[:, 0] + 1)
            else:
                is_step = found["is_step"][chosen]
                rewards = np.where(is_step.reshape(is_step.shape + (1,) * len(reward_shape)), rewards, 0)
                arrays[REWARD][chosen] = rewards if is_each_row else rewards[:, shape.columns_of("reward")]
        return replaced(batch, arrays)

    def _desired_in(self, batch: Batch) -> dict[Key, Any]:
        names = with_next(self._options.desired, batch, self._fields)
        arrays = {key: rows for name in names for key, rows in arrays_named(batch, name).items()}
        if not arrays:
            raise UnknownKey(absent(self._options, self._options.desired, batch))
        return arrays

    def _rewards(self, reached: np.ndarray, goals: np.ndarray, reward_shape: tuple[int, ...]) -> np.ndarray:
        items, steps = reached.shape[:2]
        achieved = reached.reshape(items * steps, *goals.shape[1:])
        rewards = np.asarray(self._options.reward(achieved, goals.repeat(steps, 0)))
        is_one_number = math.prod(reward_shape) == 1
        accepted = [reward_shape, (), (1,)] if is_one_number else [reward_shape]
        if rewards.shape not in [(items * steps, *shape) for shape in accepted] or rewards.dtype.kind not in "biuf":
            wanted = "one number" if is_one_number else f"an array of shape {reward_shape}, like the stored reward,"
            raise InvalidInput(
                f"Hindsight's reward function returned {rewards.dtype} {rewards.shape} for {items * steps} pairs of "
                f"goals. Have it return {wanted} for each row."
            )
        return rewards.reshape(items, steps, *reward_shape)


def _achieved_key(options: Hindsight, fields: Mapping[Key, Field]) -> Key:
    keys = keys_named(fields, options.achieved) + keys_named(fields, options.desired)
    achieved = fields[keys[0]]
    desired = fields[keys[-1]]
    if len(keys) > 2 or achieved.shape != desired.shape or not np.can_cast(achieved.dtype, desired.dtype, "same_kind"):
        held = ", ".join(f"{name_of(key)} is {fields[key].dtype} {fields[key].shape}" for key in keys)
        raise InvalidInput(
            f"Hindsight copies one array of achieved goals into one of desired goals, and {held}. "
            "Name two arrays of one shape and kind."
        )
    return keys[0]
