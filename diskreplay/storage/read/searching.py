"""Binary searches for compiled loops.

They `choose` in place of an `if`, which the processor would guess wrong half of the time.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic, overload

from diskreplay.compiling import inlined, kernel


def choose(condition: bool, if_true: int, if_false: int) -> int:
    """Compiled, this has no branch. The compiler turns plain arithmetic that does the same back into one."""
    return if_true if condition else if_false


@intrinsic
def _select(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chosen = builder.select(*arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate


@overload(choose)
def _compiled_choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    def compiled(condition: Any, if_true: Any, if_false: Any) -> Any:
        return _select(condition, if_true, if_false)

    return compiled


@inlined
def last_at_most(values: np.ndarray, wanted: int) -> int:
    """The position of the last of the sorted `values` that is at most `wanted`, or 0 if none is."""
    position = 0
    size = len(values)
    while size > 1:
        half = size >> 1
        middle = position + half
        position = choose(values[np.uint64(middle)] <= wanted, middle, position)
        size -= half
    return position


@kernel
def search_from(values: np.ndarray, size: int, wanted: np.ndarray, positions: np.ndarray) -> None:
    """Move each position on to `last_at_most` of the `size` values that start there, or of as many as are left.

    All searches take each step together, so that the processor can wait for several cache misses at once.
    """
    last = len(values) - 1
    while size > 1:
        half = size >> 1
        for item in range(len(wanted)):
            middle = min(positions[item] + half, last)
            positions[item] = choose(values[np.uint64(middle)] <= wanted[item], middle, positions[item])
        size -= half


@kernel
def search(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`last_at_most` for each of many. On a batch's ids it is several times as quick as `np.searchsorted`."""
    positions = np.zeros(len(wanted), np.int64)
    search_from(values, len(values), wanted, positions)
    return positions
