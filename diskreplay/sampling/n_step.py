"""Compiled loops over the flags and rewards of consecutive steps."""

import numpy as np

from diskreplay.block import End
from diskreplay.compiling import kernel

TERMINATED = int(End.TERMINATED)
TRUNCATED = int(End.TRUNCATED)
"""The two lowest bits of a row of `_steps`."""

COUNT, LAST_STEP, NEXT_OBSERVATION, END_ROWS = range(4)
"""The rows of what `find_ends` fills in."""


@kernel
def split_flags(entries: np.ndarray, flags: np.ndarray) -> None:
    """Fill a row of `flags` with `terminated` and one with `truncated`, from flat rows of `_steps`."""
    for row in range(len(entries)):
        flags[0, row] = entries[row] & TERMINATED != 0
        flags[1, row] = entries[row] & TRUNCATED != 0


@kernel
def find_ends(
    steps: np.ndarray,
    entries: np.ndarray,
    observations: np.ndarray,
    powers: np.ndarray,
    ends: np.ndarray,
    flags: np.ndarray,
    discounts: np.ndarray,
) -> None:
    """Follow each item's steps to a termination, to the episode's end (where a step repeats), or to the last one.

    The first three arrays are flat, with a value for each step of each item. `powers` are those of gamma, from the
    first on. The last three are filled in, with a column for each item.
    """
    length = len(powers)
    for item in range(len(discounts)):
        last = item * length
        while last + 1 < (item + 1) * length and not entries[last] & TERMINATED and steps[last + 1] != steps[last]:
            last += 1
        count = last + 1 - item * length
        ends[COUNT, item] = count
        ends[LAST_STEP, item] = steps[last]
        ends[NEXT_OBSERVATION, item] = observations[last] + 1
        flags[0, item] = entries[last] & TERMINATED != 0
        flags[1, item] = entries[last] & TRUNCATED != 0
        discounts[item] = 0 if flags[0, item] else powers[count - 1]


@kernel
def discounted_sums(rewards: np.ndarray, counts: np.ndarray, gamma: float, sums: np.ndarray) -> None:
    """Sum the first `counts` rewards of each item in float64. They come as (items, steps, elements of a reward)."""
    for item in range(rewards.shape[0]):
        for element in range(rewards.shape[2]):
            total = 0.0
            factor = 1.0
            for step in range(counts[item]):
                total += factor * rewards[item, step, element]
                factor *= gamma
            sums[item, element] = total
