"""The rows that the statistics of a `Dataset` count: those of steps, and no padding."""

import numpy as np

from diskreplay.errors import InvalidInput, UnknownKey
from diskreplay.sampling.fill.kernels import ADDRESS, IS_REAL, NEXT_ADDRESS
from diskreplay.sampling.fill.plan import Plan
from diskreplay.sampling.transform import Batch, Found, Setup, Transform, arrays_named
from diskreplay.storage.images import channels_last, is_picture
from diskreplay.storage.manifest import Field
from diskreplay.store.stats import measurable
from diskreplay.tree import Key, name_of

REAL_ROWS = "real rows"


class RealRows(Transform):
    """Comes last, and adds all items' real rows for each array of one name. Those of an image are its pixels."""

    adds = (REAL_ROWS,)

    def __init__(self, name: str):
        self._name = name

    def start(self, setup: Setup) -> Transform:
        self._setup = setup
        return self

    def gather(self, plan: Plan, rng: np.random.Generator) -> Found:
        """Which rows have an observation, a step, and a next step. A stack's repeated frames count as real."""
        self._shape = plan.shape
        has_observation = (plan.found[IS_REAL] != 0) | plan.shape.is_transition
        has_step = has_observation & (plan.found[ADDRESS] != 0)
        return {"observation": has_observation, "step": has_step, "next": has_step & (plan.found[NEXT_ADDRESS] != 0)}

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        arrays = {key: np.asarray(values) for key, values in arrays_named(batch, self._name).items()}
        if not arrays:
            raise UnknownKey(f"the items have no {self._name}, only: {', '.join(map(str, batch))}. Name one of those.")
        rows = {}
        for key in measurable(self._name, {key: values.dtype for key, values in arrays.items()}):
            values = self._real(key, arrays[key], found)
            if is_picture(Field(values.dtype, values.shape[1:])):
                values = channels_last(values, values.shape[1:])
                values = values.reshape(-1, values.shape[-1])
            rows[key] = values
        return {**batch, REAL_ROWS: rows}

    def _real(self, key: Key, values: np.ndarray, found: Found) -> np.ndarray:
        shape = self._shape
        goals = self._setup.goals
        root = str(key[0])
        if root in ("id", *(f"{goal}_steps" for goal in goals)) or (root in goals and not shape.is_transition):
            return values  # one for each item

        stored = {name_of(own) for fields in self._setup.fields() for own in fields}
        name = name_of(key)
        is_next_value = root != "next_observation" and name not in stored and name.removeprefix("next_") in stored
        if shape.is_transition and root in ("next_observation", *goals):  # these stack as the observation does
            name = name_of(("observation", *key[1:]))
        kind = "observation" if root == "observation" else "next" if is_next_value else "step"
        is_real = found[kind].take(shape.columns_of(name), axis=1)

        values = np.moveaxis(values, -1, 1) if shape.stacks_last(name) else values
        if values.shape[: is_real.ndim] == is_real.shape:
            return values.reshape(-1, *values.shape[is_real.ndim :]) if is_real.all() else values[is_real]
        if name in stored:
            raise InvalidInput(
                f"a transform has changed the rows of {name}, so its padding cannot be left out. "
                "Take the statistics from a Dataset without that transform."
            )
        return values  # a function has added it, for each item
