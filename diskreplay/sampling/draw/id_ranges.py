"""Sets of step ids, as sorted ranges."""

from collections.abc import Iterator

import numpy as np

from diskreplay.store.read.rows import Ranges

_BATCH = 1 << 16


def without(ranges: Ranges, others: Ranges) -> Ranges:
    """The ids of `ranges` that are not in `others`."""
    left = []
    position = 0
    for low, high in ranges:
        while position < len(others) and others[position][0] < high:
            other_low, other_high = others[position]
            if other_low > low:
                left.append((low, other_low))
            low = max(low, other_high)
            if low > high:  # the other range reaches into the next of ours
                break
            position += 1
        if low < high:
            left.append((low, high))
    return left


def in_both(ranges: Ranges, others: Ranges) -> Ranges:
    return without(ranges, without(ranges, others))


def ids_in(ranges: Ranges) -> Iterator[np.ndarray]:
    """Yield the ids, a bounded number at a time."""
    for low, high in ranges:
        for first in range(low, high, _BATCH):
            yield np.arange(first, min(first + _BATCH, high))


def count_ids(ranges: Ranges) -> int:
    return sum(high - low for low, high in ranges)


def deal(ids: np.ndarray, world: int) -> np.ndarray:
    """Deal each `world` neighbouring ids round from a random rank on, so that no rank gets one env or one step."""
    mixed = (ids // world).astype(np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(29)
    return (ids + (mixed >> np.uint64(32)).astype(np.int64)) % world
