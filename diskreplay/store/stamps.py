"""Columns of the episode index remember which episodes they were read from, and so does a mask made of them.

A full ring often has as many episodes after an add as before it, so a mask's length does not show that it is stale.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np


class Stamp(NamedTuple):
    """The episodes that a view had at one moment."""

    view: Hashable
    length: int
    digest_of_ids: str

    def is_outdated_by(self, now: "Stamp") -> bool:
        """Whether the same view now has as many episodes, but other ones."""
        return (self.view, self.length) == (now.view, now.length) and self.digest_of_ids != now.digest_of_ids


class StampedArray(np.ndarray):
    """An array that passes its stamps on. NumPy computes on it, prints it and pickles it as a plain one."""

    stamps: frozenset[Stamp]

    def __array_finalize__(self, source: Any) -> None:
        self.stamps = stamps_of(source)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        options = {name: _plain(value) for name, value in options.items()}
        result = getattr(ufunc, method)(*_plain(inputs), **options)
        if not isinstance(result, np.ndarray) or result.ndim != 1:
            return result
        return stamped(result, stamps_of(*inputs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Flags, such as those of `np.isin`, are about the first argument."""
        result = super().__array_function__(function, types, _plain(args), kwargs)
        are_flags = isinstance(result, np.ndarray) and result.ndim == 1 and result.dtype == bool
        return stamped(result, stamps_of(args[0])) if are_flags and args else result

    def __repr__(self) -> str:
        return repr(_plain(self))

    def __reduce__(self) -> Any:
        return _plain(self).__reduce__()


class StampedMaskedArray(np.ma.MaskedArray):
    """The same for a label that some episodes lack. NumPy itself passes on only the first operand's stamps."""

    def __array_wrap__(self, result: Any, context: Any = None, *more: Any) -> Any:
        result = super().__array_wrap__(result, context, *more)
        if context and result.ndim:
            _attributes(result)["stamps"] = stamps_of(*context[1])
        return result

    def __reduce__(self) -> Any:
        return self.view(np.ma.MaskedArray).__reduce__()


def stamped(array: np.ndarray, stamps: frozenset[Stamp]) -> np.ndarray:
    array = array.view(StampedMaskedArray if isinstance(array, np.ma.MaskedArray) else StampedArray)
    _attributes(array)["stamps"] = stamps
    return array


def stamps_of(*values: object) -> frozenset[Stamp]:
    """The stamps of the arrays that still have a row for each episode. What has been through a list has none."""
    return frozenset(
        stamp
        for value in values
        if isinstance(value, StampedArray | StampedMaskedArray)
        for stamp in _attributes(value).get("stamps", ())
        if value.shape == (stamp.length,)
    )


def _attributes(array: np.ndarray) -> dict[str, Any]:
    """A masked array has a place of its own for the attributes that it passes on."""
    return vars(array).get("_optinfo", vars(array))


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, StampedArray) else value
