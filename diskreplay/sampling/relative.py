"""Actions as offsets from where the robot is now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType, UnknownKey
from diskreplay.sampling import checks
from diskreplay.sampling.fetch.row_reader import RowReader
from diskreplay.sampling.fill.kernels import ADDRESS, OBSERVATION
from diskreplay.sampling.fill.plan import Plan
from diskreplay.sampling.transform import (
    Batch,
    Found,
    Setup,
    Transform,
    absent,
    arrays_named,
    in_goals,
    replaced,
    with_next,
)
from diskreplay.storage.manifest import Field
from diskreplay.store.meaning import Meaning
from diskreplay.store.schema import keys_named
from diskreplay.tree import Key, covers, flatten, name_of, spelled_out


@dataclass(frozen=True)
class Relative(Transform):
    """Subtract the item's current state from every row of a field, as policies that predict chunks of actions want.

    The state is the batch's own at the item's step. Where the batch does not hold that, it is read from the store,
    and `Relative` must then come before any transform that changes values. Elements are paired by their positions, and
    refused where their names show that to be wrong.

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
        self._goals = tuple(setup.goals)
        self._paired: dict[int, Meaning] = {}
        """For each source, what its fields meant when their elements were last compared."""
        shape = setup.shape
        columns = shape.columns_of(options.to)
        positions = np.flatnonzero(columns == shape.own_column)
        is_asked = setup.asked is None or any(covers(name, options.to) for name in setup.asked)
        self.changes = options.changes
        self.reads_stored_values = not (is_asked and len(positions))
        self._now = positions[0] if columns.ndim and len(positions) else None
        """The row of the batch's state that is the item's own step, if it has several."""

    def check(self, blank: Batch) -> Batch:
        states = [self._vector(fields, self._options.to)[1] for fields in filter(None, self._setup.fields())]
        values = self._array(blank, self._options.field)
        if values.ndim != 2:
            raise self._no_vector(self._options.field)
        self._dims(values.shape[-1], max(states))
        return blank

    def gather(self, plan: Plan, rng: np.random.Generator) -> Found:
        reader = plan.reader
        if self._paired.get(plan.pool.source) is not reader.meaning:
            self._require_pairs(reader)
            self._paired[plan.pool.source] = reader.meaning
        if not self.reads_stored_values:
            return {}
        key, _ = self._vector(reader.meaning.fields, self._options.to)
        addresses = plan.found[OBSERVATION if key[0] == "observation" else ADDRESS, :, plan.shape.own_column]
        states = reader.fetch(reader.stored_keys[key], addresses)
        return {"state": states if self._setup.is_for_one_source else reader.lined_up(key, states)}

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        options = self._options
        for name in with_next(options.field, batch, self._setup.fields)[1:] + in_goals(options.field, self._goals):
            if arrays_named(batch, name):
                raise InvalidInput(f"Relative would leave {name} absolute. Leave that out of the batch.")
        values = self._elements_last(batch, options.field)
        states = found["state"] if found else self._elements_last(batch, options.to)
        states = states if found or self._now is None else states[:, self._now]
        dims = self._dims(values.shape[-1], states.shape[-1])
        shifts = np.zeros((len(values), values.shape[-1]), np.result_type(values.dtype, np.float32))
        shifts[:, dims] = states[:, dims]
        relative = values - np.expand_dims(shifts, tuple(range(1, values.ndim - 1)))
        if self._setup.shape.stacks_last(options.field):
            relative = np.ascontiguousarray(np.moveaxis(relative, 1, -1))
        (key,) = arrays_named(batch, options.field)
        if isinstance(batch.get("valid"), dict):  # the padding of a Mix stays zero
            relative *= flatten(batch["valid"])[key]
        return replaced(batch, {key: relative})

    def _require_pairs(self, reader: RowReader) -> None:
        """Refuse if the names, or the way that a mix lines the two vectors up, would pair unlike elements."""
        options = self._options
        meaning = reader.meaning
        state, state_length = self._vector(meaning.fields, options.to)
        if options.field not in map(name_of, meaning.fields):
            return  # a transform adds it, or a mix pads it
        key, length = self._vector(meaning.fields, options.field)
        orders = {} if self._setup.is_for_one_source else reader.orders_of((key, state))
        order = orders.get(key, np.arange(length))
        state_order = orders.get(state, np.arange(state_length))
        names = meaning.names(key) or []
        state_names = meaning.names(state) or []

        for dim in self._dims(len(order), len(state_order)):
            own, other = order[dim], state_order[dim]
            if own >= length:
                continue  # padding
            are_named = names and other < len(state_names)
            if are_named and names[own] == state_names[other]:
                continue
            is_named_elsewhere = are_named and (names[own] in state_names or state_names[other] in names)
            if own != other or other >= state_length or is_named_elsewhere:
                raise InvalidInput(
                    f"element {dim} of {options.field} ({names[own] if names else 'unnamed'}) and that of {options.to} "
                    f"do not stand for the same thing in {reader.rows.backend.path}. Give Relative the dims that do "
                    "or, in a Mix, give each Source a Relative of its own."
                )

    def _vector(self, fields: Mapping[Key, Field], name: str) -> tuple[Key, int]:
        """The key of the field with this name, and its length."""
        key, *others = keys_named(fields, name)
        if others or len(fields[key].shape) != 1:
            raise self._no_vector(name)
        return key, fields[key].shape[0]

    def _no_vector(self, name: str) -> InvalidInput:
        return InvalidInput(f"Relative subtracts one vector from another. Name such in place of {name}.")

    def _array(self, batch: Batch, name: str) -> np.ndarray:
        arrays = list(arrays_named(batch, name).values())
        if len(arrays) != 1:
            raise UnknownKey(absent(self._options, f"one array called {name}", batch))
        return arrays[0]

    def _elements_last(self, batch: Batch, name: str) -> np.ndarray:
        values = self._array(batch, name)
        return np.moveaxis(values, -1, 1) if self._setup.shape.stacks_last(name) else values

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
