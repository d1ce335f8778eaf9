"""Name fields as users do, and change their dtypes without losing values unseen."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.block import Block
from diskreplay.errors import InvalidInput
from diskreplay.store.schema import REWARD, STRINGS, dtype_name, holds_strings, keys_named
from diskreplay.tree import Key, name_of

IMPORTED = "diskreplay_imported"
"""The attribute that has a token for each file imported."""


def named(fields: Collection[Key], names: Iterable[str], where: object) -> set[Key]:
    """The fields that `names` spell. A name such as "observation" stands for everything under it."""
    keys: set[Key] = set()
    for name in [names] if isinstance(names, str) else names:
        keys.update(keys_named(fields, name, f" in {where}"))
    return keys


def wanted_dtypes(fields: Collection[Key], dtypes: Mapping[str, Any] | None, where: object) -> dict[Key, np.dtype]:
    """Give each named field its dtype. A longer name overrides the group that it is in."""
    wanted: dict[Key, np.dtype] = {}
    for name, spelling in sorted((dtypes or {}).items()):
        try:
            dtype = np.dtype(spelling)
        except (TypeError, ValueError, SyntaxError):
            dtype = np.dtype(object)
        if dtype.kind not in ("f" if name == "reward" else "biufc"):
            raise InvalidInput(f"{name} cannot be stored as {spelling}. Give a dtype such as float32.")
        wanted |= dict.fromkeys(named(fields, [name], where), dtype)
    return wanted


def cast(block: Block, dtypes: Mapping[Key, np.dtype], where: object) -> Block:
    """Cast fields. Floats may be rounded to a narrower float; any other change of a value is refused."""
    data = dict(block.data)
    for key, array in block.data.items():
        if (dtype := dtypes.get(key, array.dtype)) == array.dtype:
            continue
        if holds_strings(dtype) and holds_strings(array.dtype):
            continue
        if holds_strings(dtype) or holds_strings(array.dtype):
            given = STRINGS if holds_strings(array.dtype) else array.dtype
            raise InvalidInput(
                f"{name_of(key)} in {where} is {dtype_name(given)}, and cannot become {dtype_name(dtype)}. "
                "Keep its dtype, or leave the field out."
            )
        with np.errstate(all="ignore"):
            data[key] = (array if dtype.kind == "c" else array.real).astype(dtype)
        if dtype.kind not in "fc":
            lost = data[key] != array
        elif array.dtype.kind in "iu":
            lost = rounded_integers(array, data[key])
        else:
            lost = np.isfinite(array) & ~np.isfinite(data[key])
        if array.dtype.kind == "c" and dtype.kind != "c":
            lost |= array.imag != 0
        if lost.any():
            raise InvalidInput(
                f"{name_of(key)} in {where} has the value {array[lost][0]}, which {dtype} cannot hold. "
                "Choose a dtype that can."
            )
    return replace(block, data=data)


def rounded_integers(integers: np.ndarray, floats: np.ndarray) -> np.ndarray:
    """Flag the integers that a cast to `floats` changed. NumPy would compare the two as float64, which rounds too."""
    values = floats.real.astype(np.float64)
    limits = np.iinfo(integers.dtype)
    in_range = (values >= float(limits.min)) & (values < float(limits.max + 1))
    return np.asarray(~in_range | (np.where(in_range, values, 0).astype(integers.dtype) != integers))


def still_true(attrs: Mapping[str, Any], changed: Collection[Key], *, whole: bool) -> dict[str, Any]:
    """Leave out the records of earlier imports that an edit makes false. `Meaning` sees to the other attributes.

    A part of a store must not list the files imported into the whole, or importing them would be skipped.
    """
    stale = {"npz_columns"} if REWARD in changed else set()
    if not whole:
        stale.add(IMPORTED)
    return {name: value for name, value in attrs.items() if name not in stale}
