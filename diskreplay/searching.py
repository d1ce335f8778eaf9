"""Looking numbers up in sorted tables. Both NumPy code and kernels call these, and compiling.py sees to the latter."""

from typing import Any

import numpy as np

NOWHERE = -(1 << 62)
"""A shift that makes any id or address negative."""


def last_at_most(values: np.ndarray, wanted: Any) -> Any:
    """The position of the last of the sorted `values` that is at most `wanted`, or 0 if none is."""
    return np.maximum(values.searchsorted(wanted, "right") - 1, 0)


def shift_table(firsts: np.ndarray, counts: np.ndarray, targets: np.ndarray, elsewhere: int) -> np.ndarray:
    """A table for `shifted` that moves each stretch of `counts` numbers from its first to its target.

    The stretches rise and do not overlap. The numbers between them are shifted by `elsewhere`.
    """
    starts = np.full(2 * len(firsts) + 1, NOWHERE)
    starts[1::2] = firsts
    starts[2::2] = firsts + counts
    shifts = np.full(len(starts), elsewhere)
    shifts[1::2] = targets - firsts
    is_used = np.append(starts[1:] > starts[:-1], True)
    starts = starts[is_used]
    shifts = shifts[is_used]
    is_new = np.append(True, shifts[1:] != shifts[:-1])
    return np.stack([starts[is_new], shifts[is_new]])


def shifted(table: np.ndarray, numbers: Any) -> Any:
    return numbers + table[1][last_at_most(table[0], numbers)]
