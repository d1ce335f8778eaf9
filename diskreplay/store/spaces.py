"""Gymnasium spaces as Minari spells them in JSON, taken apart into one space for each array. It needs no Gymnasium."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.storage.manifest import Field
from diskreplay.tree import Key, nest

Space = dict[str, Any]

_LARGE_BOX = 256
"""A larger Box's uniform bound is kept as one number, since attributes are written again at every commit."""


def leaves_of(recorded: Any, key: Key) -> dict[Key, Space]:
    """Return the space of each array, from a space or its text. There are none if that is not a space."""
    try:
        space = json.loads(recorded) if isinstance(recorded, str) else recorded
        if space["type"] not in ("Dict", "Tuple"):
            if space["type"] != "Text":
                bounds_of(space)
            return {key: space}
        children = space["subspaces"].items() if space["type"] == "Dict" else enumerate(space["subspaces"])
        return {leaf: own for name, child in children for leaf, own in leaves_of(child, (*key, name)).items()}
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return {}


def as_text(leaves: Mapping[Key, Space]) -> str:
    """Undo `leaves_of`."""

    def joined(tree: Any) -> Space:
        if isinstance(tree, list):
            return tree[0]
        if isinstance(tree, tuple):
            return {"type": "Tuple", "subspaces": [joined(child) for child in tree]}
        return {"type": "Dict", "subspaces": {name: joined(child) for name, child in tree.items()}}

    # Each leaf is in a list of its own, to tell it from a dict of leaves.
    return json.dumps(joined(nest({key[1:]: [space] for key, space in leaves.items()})))


def bounds_of(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest value of each element."""
    if space["type"] == "Box":
        low, high = (np.broadcast_to(np.array(space[name], float), space["shape"]) for name in ("low", "high"))
        return low, high
    if space["type"] == "MultiBinary":
        return np.zeros(space["n"]), np.ones(space["n"])
    counts = np.array(space["nvec" if space["type"] == "MultiDiscrete" else "n"], float)
    low = np.broadcast_to(np.array(space.get("start", 0), float), counts.shape)
    return low, low + counts - 1


def box(row: Field, low: Any = -np.inf, high: Any = np.inf) -> Space:
    """Return the Box with these bounds, as far as the dtype can hold them."""
    bounds = {}
    for name, bound in ("low", low), ("high", high):
        values = _as_dtype(np.broadcast_to(bound, row.shape), row.dtype)
        is_one_number = values.size > _LARGE_BOX and values.min() == values.max()
        bounds[name] = (values.flat[0] if is_one_number else values).tolist()
    return {"type": "Box", "dtype": row.dtype.name, "shape": list(row.shape), **bounds}


def fitted(space: Space, row: Field) -> Space:
    """Return the space of the same values once they are cast or resized to `row`."""
    low, high = bounds_of(space)
    if low.shape != row.shape:
        return box(row, low.min(initial=np.inf), high.max(initial=-np.inf))
    if space["type"] == "Box" or row.dtype.kind == "f":
        return box(row, low, high)
    return space


def reordered(space: Space, order: np.ndarray, row: Field) -> Space:
    """Return the space of `vector[order]`."""
    low, high = bounds_of(fitted(space, row))
    return _like(space, row, low[order], high[order])


def union(first: Space, second: Space, row: Field) -> Space:
    """Return a space that has the values of both."""
    if first == second or "Text" in (first["type"], second["type"]):
        return first
    lows, highs = zip(*(bounds_of(fitted(space, row)) for space in (first, second)), strict=True)
    low, high = np.minimum(*lows), np.maximum(*highs)
    return _like(first, row, low, high) if first["type"] == second["type"] else box(row, low, high)


def _like(space: Space, row: Field, low: np.ndarray, high: np.ndarray) -> Space:
    """A space of the same type with other bounds."""
    space = fitted(space, row)
    if space["type"] in ("Discrete", "MultiDiscrete"):
        counts = "n" if space["type"] == "Discrete" else "nvec"
        return space | {"start": low.astype(int).tolist(), counts: (high - low + 1).astype(int).tolist()}
    return box(row, low, high) if space["type"] == "Box" else space


def _as_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        if dtype.kind == "b":
            return values > 0
        if dtype.kind == "f":
            return values.astype(dtype)
        limits = np.iinfo(dtype)  # clipping as floats would round those of 64 bits
        inside = values.astype(dtype)
        lowest, highest = dtype.type(limits.min), dtype.type(limits.max)
        return np.where(values <= limits.min, lowest, np.where(values >= limits.max, highest, inside))
