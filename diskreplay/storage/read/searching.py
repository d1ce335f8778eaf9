"""Binary searches for compiled loops.

They use arithmetic in place of an `if`, which the processor would guess wrong half of the time.
"""

import numpy as np

from diskreplay.compiling import inlined, kernel


@inlined
def last_at_most(values: np.ndarray, wanted: int) -> int:
    """The position of the last of the sorted `values` that is at most `wanted`, or 0 if none is."""
    position = 0
    size = len(values)
    while size > 1:
        half = size >> 1
        position += half * (values[position + half] <= wanted)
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
            positions[item] += (middle - positions[item]) * (values[np.uint64(middle)] <= wanted[item])
        size -= half


@kernel
def search(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`last_at_most` for each of many. On a batch's ids it is several times as quick as `np.searchsorted`."""
    positions = np.zeros(len(wanted), np.int64)
    search_from(values, len(values), wanted, positions)
    return positions
