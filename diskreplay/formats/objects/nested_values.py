"""Turn nested Python values into named arrays. A "/" in a name stands for a level of nesting."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import chain
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import MAX_ARRAYS, Array, Lazy, check_depth, text_array
from diskreplay.formats.arrays.memory import check_fits
from diskreplay.formats.arrays.unpickler import PickledCall
from diskreplay.tree import MAX_DEPTH

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)


def is_array(value: Any) -> bool:
    """Whether this is an array of any library. A data frame and a TensorDict convert to one, but hold named ones."""
    kind = type(value)
    if kind is np.ndarray or kind is Lazy:
        return True
    if issubclass(kind, (Mapping, np.generic)) or hasattr(kind, "columns"):
        return False
    return hasattr(kind, "__array__")


def host_array(value: Any) -> np.ndarray:
    """Return any library's array as NumPy's, without a copy where that is possible. bfloat16 widens to float32."""
    if hasattr(value, "detach"):  # a PyTorch tensor
        value = value.detach().cpu()
        if str(value.dtype).startswith(("torch.bfloat16", "torch.float8")):
            value = value.float()
    array = np.asarray(value)
    if array.dtype.type.__module__ == "ml_dtypes":  # the narrow types of JAX and TensorFlow
        return array.astype(np.float32)
    return array


def simplified(value: Any) -> Any:
    """Return a dict, a list or a tuple for any container, and a NumPy array for any array. Its content is left as is.

    Scalars and objects of other classes are returned unchanged.
    """
    if type(value) in (dict, list, tuple, Lazy) or isinstance(value, _SCALARS):
        return value
    if is_array(value):
        array = host_array(value)
        if array.dtype.names:
            return {name: array[name] for name in array.dtype.names}
        if array.dtype.kind == "O":
            return array.tolist() if array.ndim else _simplified_item(array.item())
        return array
    if isinstance(value, PickledCall):
        return _simplified_record(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, Sequence | deque):
        return list(value)
    if isinstance(value, Mapping) or hasattr(type(value), "keys"):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118 (a TensorDict iterates over its rows)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value


def _simplified_item(item: Any) -> Any:
    """An array without axes may hold itself, so an array inside one is not opened again."""
    is_wrapper = isinstance(item, np.ndarray) and item.dtype.kind == "O" and not item.ndim
    return None if is_wrapper else simplified(item)


def _simplified_record(record: PickledCall) -> Any:
    if "_tensordict" in record.attributes:
        return dict(record.attributes["_tensordict"])
    if type(record).__name__ == "Batch" and type(record).__module__.startswith("tianshou"):
        return record.attributes
    if record.elements:
        return record.elements
    if record.arguments and not record.attributes:  # a named tuple
        return record.arguments
    return record


def attributes_of(value: Any) -> dict[Any, Any] | None:
    """Return an object's attributes, whether it is alive or was pickled, or None if it has none."""
    if isinstance(value, PickledCall):
        return value.attributes or None
    if isinstance(value, type) or callable(value):
        return None
    return getattr(value, "__dict__", None) or None


def named_arrays(values: Mapping[Any, Any]) -> dict[str, Array]:
    """Make an array of each value, and of each key of a value that is a dict or a list of dicts.

    A list whose elements differ in shape, or are not numbers or text, becomes an array of objects. Where a dict in a
    list lacks a key that others have, its element is None.
    """
    collector = _Collector()
    for key, value in values.items():
        collector.add(name_of_key(key), value, depth=1)
    return collector.arrays


def columns_of(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Turn a list of dicts into a dict of lists, with None where a dict lacks a key."""
    keys = rows[0].keys()
    if set(map(len, rows)) == {len(keys)}:
        try:
            return {key: list(map(itemgetter(key), rows)) for key in keys}
        except KeyError:
            pass
    every_key = dict.fromkeys(key for row in rows for key in row)
    _check_count(len(every_key))
    check_fits("a list of dicts with different keys", 8 * len(every_key) * len(rows))
    return {key: [row.get(key) for row in rows] for key in every_key}


def name_of_key(key: Any) -> str:
    """TensorDict spells a nested key as a tuple."""
    if isinstance(key, tuple) and all(isinstance(part, str) for part in key):
        return "/".join(key)
    if isinstance(key, bytes):
        return key.decode(errors="replace")
    return str(key) if isinstance(key, _SCALARS) else type(key).__name__


def _check_count(count: int) -> None:
    if count > MAX_ARRAYS:
        raise InvalidInput(f"it has more than {MAX_ARRAYS:,} keys. Save a list of episodes or of steps instead.")


class _Collector:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.visited = 0

    def add(self, name: str, value: Any, depth: int) -> None:
        check_depth(name, depth)
        self.visited += 1
        _check_count(self.visited)
        value = simplified(value)
        if isinstance(value, list | tuple):
            value = _split_rows(value) or _stack(name, value)
        if isinstance(value, dict):
            for key, child in value.items():
                self.add(f"{name}/{name_of_key(key)}", child, depth + 1)
        elif name in self.arrays:
            raise InvalidInput(f"two of its keys are both spelled {name}. Rename one.")
        elif is_array(value):
            self.arrays[name] = value
        elif isinstance(value, _SCALARS):
            self.arrays[name] = host_array(value)
        else:
            self.arrays[name] = _objects([value]).reshape(())


def _split_rows(rows: Sequence[Any]) -> dict[Any, Any] | None:
    """Return the columns of rows that are dicts, or tuples of unlike parts, such as a Tuple space's observations."""
    first = simplified(next((row for row in rows if row is not None), None))
    if isinstance(first, dict):
        if set(map(type, rows)) != {dict}:
            rows = [{} if row is None else simplified(row) for row in rows]
        if all(isinstance(row, dict) for row in rows):
            return columns_of(rows)
    elif (
        isinstance(first, tuple)
        and (len({shape_of(part) for part in first}) > 1 or any(isinstance(part, dict) for part in first))
        and all(isinstance(row, tuple) and len(row) == len(first) for row in rows)
    ):
        return {f"_index_{position}": list(map(itemgetter(position), rows)) for position in range(len(first))}
    return None


def shape_of(value: Any) -> tuple[int, ...]:
    """Return the shape that a value would have as an array, going by the first element at each level."""
    shape: list[int] = []
    while isinstance(value, list | tuple | deque):
        if len(shape) > MAX_DEPTH:
            raise InvalidInput(f"it has lists nested more than {MAX_DEPTH} deep. Flatten them.")
        shape.append(len(value))
        value = value[0] if value else None
    return (*shape, *getattr(value, "shape", ())) if is_array(value) else tuple(shape)


def _stack(name: str, rows: Sequence[Any]) -> np.ndarray:
    if not rows:
        return np.empty(0)
    first = rows[0]
    itemsize = first.itemsize if isinstance(first, np.ndarray) else 8
    check_fits(name, int(np.prod(shape_of(rows), dtype=float)) * itemsize)
    if is_array(first) and not isinstance(first, np.ndarray):
        rows = [host_array(row) if is_array(row) else row for row in rows]
    # NumPy would spell numbers as text if there is any text among them, and pad all text to the longest.
    leaves = rows
    shape = shape_of(rows)
    kinds = set(map(type, leaves))
    for length in shape[1:]:
        if kinds.isdisjoint((list, tuple)):
            break
        if any(not hasattr(kind, "__len__") for kind in kinds) or set(map(len, leaves)) != {length}:
            return _objects(rows)
        leaves = list(chain.from_iterable(leaves))
        kinds = set(map(type, leaves))
    are_texts = [issubclass(kind, str | bytes) for kind in kinds]
    if any(are_texts):
        return text_array(leaves).reshape(shape) if all(are_texts) and len(leaves) == prod(shape) else _objects(rows)
    try:
        array = host_array(np.array(rows))
    except (ValueError, TypeError, RuntimeError):  # the rows differ in shape, or hold tensors that do not convert
        are_single = all(isinstance(row, int | float | np.generic | np.ndarray) and np.size(row) == 1 for row in rows)
        return np.concatenate([np.ravel(row) for row in rows]) if are_single else _objects(rows)
    return _objects(rows) if array.dtype.kind == "O" else array


def _objects(elements: Sequence[Any]) -> np.ndarray:
    return np.fromiter(elements, object, len(elements))


def why_not_numbers(name: str, array: Array) -> str:
    """Say what kept the elements of an array of objects from being stacked."""
    rows = array[:].tolist() if array.shape else [np.asarray(array).item()]
    for number, row in enumerate(rows):
        where = f"{name} in row {number:,}" if array.shape else name
        if row is None:
            return f"{where} is missing"
        if not isinstance(row, (*_SCALARS, list, tuple)) and not is_array(row):
            return f"{where} is a {type(row).__name__} object"
        for part in row if isinstance(row, list | tuple) else ():
            if part is None or isinstance(part, str):
                return f"{where} holds {str(part)[:40]!r} among its numbers"
        if shape_of(row) != shape_of(rows[0]):
            return f"{where} has the shape {shape_of(row)}, and in row 0 it has {shape_of(rows[0])}"
        if isinstance(row, str) != isinstance(rows[0], str):
            return f"{where} is {str(row)[:40]!r}, and in row 0 it is {str(rows[0])[:40]!r}: text is mixed with numbers"
    return f"{name} has rows with gaps, with parts of different lengths, or with other things than numbers"
