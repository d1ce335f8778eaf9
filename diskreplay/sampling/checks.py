"""Refuse a bad setting when it is given, with the reason."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.store.schema import as_array
from diskreplay.tree import spelled_out

T = TypeVar("T")


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidType(f"{name} is {value!r}. Give a whole number.")
    real(name, value, least, most)
    return int(value)


def real(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, Real):
        raise InvalidType(f"{name} is {value!r}. Give a number.")
    if not (least <= float(value) <= most and math.isfinite(value)):
        bounds = f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}"
        raise InvalidInput(f"{name} is {value!r}. Give a finite number{bounds if least > -math.inf else ''}.")
    return float(value)


def instance(name: str, value: T, kind: type, example: str) -> T:
    if not isinstance(value, kind):
        raise InvalidType(f"{name} is {value!r}. Give something like {example}.")
    return value


def names(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    listed = tuple(map(spelled_out, value)) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not listed or not all(isinstance(entry, str) for entry in listed):
        raise InvalidType(f'{name} is {value!r}. Give a list of names, such as ["observation", "action"].')
    return listed


def by_field(name: str, value: Any) -> dict[str, Any]:
    """Return a copy of a setting that has a value for each of some fields, under their names."""
    if value is not None and not isinstance(value, Mapping):
        raise InvalidType(f'{name} is {value!r}. Give a dict whose keys name fields, such as "observation".')
    spelled = {spelled_out(key): given for key, given in (value or {}).items()}
    if not all(isinstance(key, str) for key in spelled):
        raise InvalidType(f'{name} has the keys {list(spelled)}. Name fields, such as "observation/pixels".')
    return spelled


def transforms(value: Any) -> tuple[Any, ...]:
    listed = () if value is None else tuple(value) if isinstance(value, Iterable) else (value,)
    for entry in listed:
        if isinstance(entry, type) or not (callable(entry) or hasattr(entry, "apply")):
            raise InvalidType(f"the transform {entry!r} is not a callable from batch to batch. Give one that is.")
    return listed


def shard(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    if not isinstance(value, Sequence) or len(value) != 2:
        raise InvalidType(f"shard is {value!r}. Give (rank, world), such as (0, 2).")
    world = whole("the world of shard", value[1], 1)
    return whole("the rank of shard", value[0], 0, world - 1), world


def integers(name: str, value: Any) -> np.ndarray:
    array = as_array((name,), value)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidType(f"{name} holds {array.dtype}. Give integers.")
    return array.astype(np.int64, order="C").reshape(-1)


def errors(value: Any, count: int) -> np.ndarray:
    """Return contiguous float64 that can be written, which is the one kind of array that the loops are compiled for."""
    array = as_array(("errors",), value)
    if array.size != count or array.dtype.kind == "c":
        raise InvalidInput(f"errors is {array.dtype} {array.shape}, for {count} ids. Give one real number for each id.")
    return array.astype(np.float64, order="C").ravel()


def weights(given: Any, count: int) -> list[float]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    if len(listed) != count:
        raise InvalidInput(f"Mix has {count} sources and {len(listed)} weights. Give one for each.")
    checked = [real("a weight of Mix", weight, 0) for weight in listed]
    if not any(checked):
        raise InvalidInput("Mix has no source with a positive weight. Give it one.")
    return checked
