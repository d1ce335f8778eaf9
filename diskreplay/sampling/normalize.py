"""Bring a field to a standard range, by its statistics."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType, UnknownKey
from diskreplay.sampling import checks
from diskreplay.sampling.shapes import Transitions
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
from diskreplay.sampling.workers.assignments import Assignable
from diskreplay.store.schema import as_array
from diskreplay.tree import Key, covers, flatten, name_of

_STATISTICS = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantiles": ("quantiles",)}
"""What each method needs."""

Numbers = dict[str, np.ndarray]
"""One statistic for each array of a field, by the array's name."""


class Normalize(Assignable, Transform):
    """Bring a field to a standard range.

    An observation's statistics serve `next_observation` and goals too,
    and an action's serve `next_action`.

    Floats keep their dtype, and integers become float32. The padding of a `Mix` stays zero.

    Args:
        stats: What `store.stats(field)` gives, or any such dict whose values are nested like the field and broadcast
            against one step of it. They are copied. Arrays that they leave out are not changed.
        field: The field that they are of.
        eps: An element whose std, or half of whose range, is no more than this counts as constant, and is only centred.
        method: "mean_std" gives `(value - mean) / std`. "min_max" maps the minimum to -1 and the maximum to 1, and
            "quantiles" does that with the first and the last quantile. Nothing is clipped.

    Example:
        ```python
        stats = store.stats("action", quantiles=(0.01, 0.99))
        dr.Sampler(store, 256, transforms=[dr.Normalize(stats, "action", method="quantiles")])
        ```
    """

    fixed = ("field", "eps", "method")
    method = "mean_std"
    _goals: tuple[str, ...] = ()
    _fields: Any = None

    def __init__(
        self, stats: Mapping[str, Any], field: str = "observation", *, eps: float = 1e-6, method: str = "mean_std"
    ):
        self.field = checks.instance("field", field, str, '"action"')
        self.eps = checks.real("eps", eps, 0)
        if method not in _STATISTICS:
            raise InvalidInput(f"method is {method!r}. Give one of: {', '.join(_STATISTICS)}.")
        self.method = method
        self._numbers: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for name, (centre, spread) in _centres_and_spreads(stats, field, method).items():
            rounding = 1e-10 * np.abs(centre)  # what summing leaves as the std of a large constant
            self._numbers[name] = centre, np.where(spread > self.eps + rounding, spread, 1.0)
        self._shape = Transitions()

    def __call__(self, batch: Batch, *, stack_axis: int = 1) -> Batch:
        """Give `stack_axis=-1` for observations that are stacked last. In a sampler that is known."""
        return self._normalized(batch, Transitions(frame_stack=2, stack_axis=stack_axis))

    def start(self, setup: Setup) -> "Normalize":
        started = copy.copy(self)
        started._shape = setup.shape if isinstance(setup.shape, Transitions) else Transitions()
        started._goals = tuple(setup.goals)
        started._fields = setup.fields
        started._numbers = {self._renamed(name, setup.renamed): own for name, own in self._numbers.items()}
        return started

    @property
    def changes(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.field, f"next_{self.field}")

    def check(self, blank: Batch) -> Batch:
        return self({key: values for key, values in blank.items() if key != "valid"})

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        return self._normalized(batch, self._shape)

    def _normalized(self, batch: Batch, shape: Transitions) -> Batch:
        valid = flatten(batch["valid"]) if isinstance(batch.get("valid"), dict) else {}
        arrays = {}
        for name, (centre, spread) in self._numbers.items():
            is_observation = covers("observation", name)
            for own_name in with_next(name, batch, partial(self._stored_fields, batch)) + in_goals(name, self._goals):
                for key, rows in arrays_named(batch, own_name).items():
                    stored_name = name_of(("observation", *key[1:]) if is_observation else key).removeprefix("next_")
                    is_stacked_last = shape.stack_axis == -1 and shape.is_stacked(stored_name)
                    numbers = (centre[..., None], spread[..., None]) if is_stacked_last else (centre, spread)
                    arrays[key] = _standardised(key, as_array(key, rows), *numbers)
                    if key in valid:
                        arrays[key][~valid[key]] = 0
        if not arrays:
            raise UnknownKey(absent(self, " or ".join(self._numbers), batch))
        return replaced(batch, arrays)

    def _stored_fields(self, batch: Batch) -> list[Any]:
        """Outside a sampler, only `has_next` shows that a `next_action` is no stored extra of that name."""
        if self._fields is None and "has_next" not in batch:
            raise InvalidInput(
                f"Normalize cannot tell whether the batch's next_{self.field} is on the scale of its {self.field}. "
                "If it is, put has_next in the sampler's `fields`. If not, take it out of the batch first."
            )
        return self._fields() if self._fields else []

    def _renamed(self, name: str, rename: Mapping[str, str]) -> str:
        """The statistics of a group of fields may have been taken under the stored names."""
        old = max((old for old in rename if covers(old, name)), key=len, default=None)
        if old is None or rename[old] == old:
            return name
        if not any(covers(new, name) for new in rename.values()):
            return rename[old] + name.removeprefix(old)
        if covers(old, self.field):
            return name
        raise InvalidInput(
            f"the statistics have {name}, which is one field's stored name and another's new one. "
            "Give each of the two a Normalize of its own, which names it by its new name."
        )


def _centres_and_spreads(stats: Mapping[str, Any], field: str, method: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    needed = _STATISTICS[method]
    if not isinstance(stats, Mapping) or not stats.keys() >= set(needed):
        more = ", quantiles=(0.01, 0.99)" if method == "quantiles" else ""
        spelled = " and ".join(f'"{statistic}"' for statistic in needed)
        raise InvalidType(f"stats has no {spelled}. Give store.stats({field!r}{more}), or a dict like it.")

    firsts = _numbers(stats, needed[0], field)
    seconds = _numbers(stats, needed[-1], field)
    if firsts.keys() != seconds.keys():
        raise InvalidInput(
            f"{needed[0]} has {', '.join(firsts)}, and {needed[-1]} has {', '.join(seconds)}. Nest them the same way."
        )
    found = {}
    for name, first in firsts.items():
        second = seconds[name]
        if method == "quantiles":
            if not first.ndim or len(first) < 2:
                raise InvalidInput(f"{name} has one quantile. Give a low and a high one, such as (0.01, 0.99).")
            first, second = first[0], first[-1]
        try:
            first, second = np.broadcast_arrays(first, second)
        except ValueError:
            raise InvalidInput(f"the {' and the '.join(needed)} of {name} differ in shape. Give them one.") from None
        centre = first.copy() if method == "mean_std" else (first + second) / 2
        spread = second if method == "mean_std" else (second - first) / 2
        if (spread < 0).any():
            what = "std" if method == "mean_std" else "range"
            raise InvalidInput(f"the {what} of {name} is negative. Give what store.stats({field!r}) gives.")
        found[name] = np.asarray(centre), np.asarray(spread)
    return found


def _numbers(stats: Mapping[str, Any], which: str, field: str) -> Numbers:
    numbers = {}
    for key, value in flatten(stats[which], (field,)).items():
        values = as_array((f"the {which} of {name_of(key)}",), value)
        if values.dtype.kind == "c" or not np.isfinite(values).all():
            raise InvalidInput(
                f"the {which} of {name_of(key)} is not all finite real numbers. "
                "Take the statistics from episodes with no NaN or infinity."
            )
        numbers[name_of(key)] = values.astype(np.float64)
    return numbers


def _standardised(key: Key, rows: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    sizes = zip(centre.shape[::-1], rows.shape[::-1], strict=False)
    if centre.ndim > rows.ndim or any(given not in (1, size) for given, size in sizes):
        raise InvalidInput(
            f"the statistics have shape {centre.shape}, which does not fit {name_of(key)} of shape {rows.shape[1:]}. "
            "Give that field's own, and name the field: Normalize(store.stats(name), name)."
        )
    wide = np.result_type(rows.dtype, np.float32)
    values = rows - centre.astype(wide)
    values /= spread.astype(wide)
    return values.astype(rows.dtype if rows.dtype.kind in "fc" else np.float32, copy=False)
