"""Actions as offsets from where the robot is now."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType, UnknownKey
from diskreplay.sampling import checks
from diskreplay.sampling.fill.kernels import ADDRESS, OBSERVATION
from diskreplay.sampling.fill.plan import Plan
from diskreplay.sampling.transform import Batch, Found, Setup, Transform, absent, arrays_named, replaced
from diskreplay.store.schema import keys_named
from diskreplay.tree import flatten, spelled_out


@dataclass(frozen=True)
class Relative(Transform):
    """Subtract the item's current state from every row of a field, as policies that predict chunks of actions want.

    The state is the batch's own at the item's step. Where the batch does not hold that, it is read from the store.

    Args:
        field: The vector to change.
        to: The vector to subtract.
        dims: The elements to change, as a list of positions or a flag for each. The others, such as a gripper, stay
            absolute. Without it the two vectors must be equally long.

    Example:
        ```python
        relative = dr.Relative("action", to="observation/state", dims=range(6))
        dr.Dataset(store, shape=dr.Offsets({"action": range(50)}), transforms=[relative])
        ```
    """

    field: str = "action"
    to: str = "observation/state"
    dims: Sequence[int] | Sequence[bool] | None = None

    def __post_init__(self) -> None:
        for name in "field", "to":
            object.__setattr__(self, name, checks.instance(name, spelled_out(getattr(self, name)), str, '"action"'))
        if self.dims is not None:
            dims = np.asarray(self.dims)
            if dims.ndim != 1 or (dims.size and dims.dtype.kind not in "biu"):
                raise InvalidType(f"dims is {self.dims!r}. Give a list of positions, or a flag for each element.")
            object.__setattr__(self, "dims", tuple((np.flatnonzero(dims) if dims.dtype == bool else dims).tolist()))

    @property
    def changes(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.field,)

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.to,)

    def start(self, setup: Setup) -> Transform:
        return _Subtracting(self, setup)


class _Subtracting(Transform):
    """One sampler's `Relative`."""

    title = "Relative"

    def __init__(self, options: Relative, setup: Setup):
        self._options = options
        self._setup = setup
        shape = setup.shape
        columns = shape.columns_of(options.to)
        positions = np.flatnonzero(columns == shape.own_column)
        self._now: Any = slice(None) if not columns.ndim else None
        """Where the batch's state has the item's own step, if it has."""
        if columns.ndim and len(positions):
            self._now = np.s_[..., positions[0]] if shape.stacks_last(options.to) else np.s_[:, positions[0]]

    def check(self, blank: Batch) -> Batch:
        options = self._options
        states = [
            fields[key] for fields in filter(None, self._setup.fields()) for key in keys_named(fields, options.to)
        ]
        values = self._array(blank, options.field)
        if len(states) > len(self._setup.sources) or values.ndim != 2 or any(len(row.shape) != 1 for row in states):
            raise InvalidInput(f"Relative subtracts one vector from another. Name such in place of {options.to}.")
        self._dims(values.shape[-1], max(row.shape[0] for row in states))
        return blank

    def gather(self, plan: Plan, rng: np.random.Generator) -> Found:
        if self._now is not None and plan.reads(self._options.to):
            return {}
        reader = plan.reader
        (key,) = keys_named(reader.stored_keys, self._options.to)
        addresses = plan.found[OBSERVATION if key[0] == "observation" else ADDRESS, :, plan.shape.own_column]
        states = reader.fetch(reader.stored_keys[key], addresses)
        return {"state": states if self._setup.is_for_one_source else reader.lined_up(key, states)}

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        options = self._options
        values = self._array(batch, options.field)
        (key,) = arrays_named(batch, options.field)
        if arrays_named(batch, f"next_{options.field}"):
            raise InvalidInput(f"Relative would leave next_{options.field} absolute. Leave that out of `fields`.")
        states = found["state"] if found else self._array(batch, options.to)[self._now]
        dims = self._dims(values.shape[-1], states.shape[-1])
        shifts = np.zeros((len(values), values.shape[-1]), np.result_type(values.dtype, np.float32))
        shifts[:, dims] = states[:, dims]
        relative = values - np.expand_dims(shifts, tuple(range(1, values.ndim - 1)))
        if isinstance(batch.get("valid"), dict):  # the padding of a Mix stays zero
            relative *= flatten(batch["valid"])[key]
        return replaced(batch, {key: relative})

    def _array(self, batch: Batch, name: str) -> np.ndarray:
        arrays = list(arrays_named(batch, name).values())
        if len(arrays) != 1:
            raise UnknownKey(absent(self._options, f"one array called {name}", batch))
        return arrays[0]

    def _dims(self, length: int, state_length: int) -> list[int]:
        options = self._options
        dims = [int(dim) for dim in options.dims] if options.dims is not None else list(range(length))
        is_in_both = all(0 <= dim < min(length, state_length) for dim in dims)
        if not is_in_both or (options.dims is None and length != state_length):
            raise InvalidInput(
                f"{options.field} has {length} elements, and {options.to} has {state_length}. "
                "Give Relative the dims, counted from 0, that mean the same in both."
            )
        return dims
