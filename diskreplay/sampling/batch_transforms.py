"""Transforms that need only the batch, and so can also be called on one. They leave the given batch as it is."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidType, UnknownKey
from diskreplay.sampling import checks
from diskreplay.sampling.transform import Batch, Found, Transform, absent, arrays_named, replaced
from diskreplay.sampling.workers.assignments import Assignable
from diskreplay.store.schema import as_array
from diskreplay.tree import Key


@dataclass(frozen=True)
class ScaleReward(Transform):
    """Multiply `reward` by `scale`. `return` stays that of the stored rewards."""

    scale: float

    changes = ("reward",)

    def __post_init__(self) -> None:
        checks.real("scale", self.scale)

    def __call__(self, batch: Batch) -> Batch:
        if "reward" not in batch:
            raise UnknownKey(absent(self, "reward", batch))
        return {**batch, "reward": batch["reward"] * float(self.scale)}

    def check(self, blank: Batch) -> Batch:
        return self(blank)

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        return self(batch)


class GaussianNoise(Assignable, Transform):
    """Add independent noise to every element of the float arrays in `fields`, padding included. Dtypes are kept.

    Integers and booleans, such as discrete actions and uint8 images, are never changed.

    Args:
        std: The noise's standard deviation. Like the other settings, it can be assigned during training.
        relative: Multiply `std` by each array's mean absolute value over the batch.
        fields: Names such as "action" or "observation/state". None: "observation" and "action", and so not
            "next_observation".
    """

    def __init__(self, std: float, relative: bool = False, fields: Iterable[str] | None = None):
        self.std = std
        self.relative = relative
        self.fields = fields

    def _checked(self, name: str, value: Any) -> Any:
        if name == "std":
            return checks.real(name, value, 0)
        if name == "relative":
            return checks.instance(name, value, bool, "True")
        return checks.names(name, value) if name == "fields" else value

    def __call__(self, batch: Batch, rng: np.random.Generator | int | None = None) -> Batch:
        """`rng` is a generator or a seed."""
        return self.apply(batch, {}, np.random.default_rng(rng))

    def check(self, blank: Batch) -> Batch:
        return self(blank, 0)

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        floats: dict[Key, np.ndarray] = {}
        # Each field that is named must hold floats. By default it is enough that one of the two does.
        groups: list[tuple[str, ...]] = (
            [(name,) for name in self.fields] if self.fields else [("observation", "action")]
        )
        for names in groups:
            named = {key: as_array(key, rows) for name in names for key, rows in arrays_named(batch, name).items()}
            if not named:
                raise UnknownKey(absent(self, " or ".join(names), batch))
            own = {key: rows for key, rows in named.items() if rows.dtype.kind == "f"}
            if not own:
                raise InvalidType(
                    f"GaussianNoise changes only floats, and there are none in {' or '.join(names)}. "
                    "Convert them in an earlier transform, or name other fields."
                )
            floats.update(own)
        return replaced(batch, {key: self._noisy(rows, rng) for key, rows in floats.items()})

    def _noisy(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal(rows.shape, np.float64 if rows.itemsize > 4 else np.float32)
        noise *= self.std * (_magnitude(rows) if self.relative else 1)
        noise += rows
        return noise.astype(rows.dtype, copy=False)


def _magnitude(rows: np.ndarray) -> float:
    """The mean absolute value. One NaN or infinity must not spread to the whole batch."""
    sizes = np.abs(rows)
    mean = sizes.sum(dtype=np.float64) / max(sizes.size, 1)
    if np.isfinite(mean):
        return float(mean)
    sizes = sizes[np.isfinite(sizes)]
    return float((sizes / np.float64(sizes.size)).sum())
