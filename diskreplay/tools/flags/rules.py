"""What counts as idle, as frozen, and as an unusual length. These look at arrays, and read nothing."""

from collections.abc import Sequence

import numpy as np

LEAST_STEPS = 10
"""A pause or a freeze that is shorter than this is not flagged."""
LEAST_IDLE_SHARE = 0.1
"""Nor is a pause of less than this share of its episode."""
STILL = 0.005
"""A field is still while it stays within this share of its widest range in the episode.

That is above the jitter of a joint's encoder. A motion that starts smoothly from rest passes it within the first tenth
of its time, and so is not taken for a pause.
"""
LEAST_EPISODES = 8
"""Among fewer episodes than this, no length is unusual."""


def idle_steps(fields: Sequence[np.ndarray]) -> tuple[int, int]:
    """Count the steps at the start and at the end of an episode during which all `fields` are still.

    Each field has a row a step. If nothing ever moves, both counts are the episode's length.
    """
    at_start = min(_rows_near_first(rows, _tolerance(rows)) for rows in fields)
    at_end = min(_rows_near_first(rows[::-1], _tolerance(rows)) for rows in fields)
    return at_start, at_end


def is_long_pause(steps: int, length: int) -> bool:
    return steps >= max(LEAST_STEPS, LEAST_IDLE_SHARE * length)


def frozen_steps(steps: np.ndarray, frames: np.ndarray, motion: Sequence[np.ndarray]) -> range | None:
    """Return the longest span of steps over which a camera repeats one frame, bit for bit, although it should not.

    A simulator repeats frames whenever nothing moves. So a span counts only if one of `motion` changes during it, or
    if it is the whole episode.

    Args:
        steps: The rising numbers of some of an episode's steps, with its first and its last.
        frames: The camera's frames at those steps.
        motion: Other fields at those steps.
    """
    flat = frames.reshape(len(frames), -1)
    changes = np.flatnonzero((flat[1:] != flat[:-1]).any(axis=1)) + 1
    spans = []
    for run in np.split(np.arange(len(steps)), changes):
        span = range(steps[run[0]], steps[run[-1]] + 1)
        if len(run) < 3 or len(span) < LEAST_STEPS:  # two equal frames far apart may be a scene that has come back
            continue
        before_last = run[:-1]  # the last step's action shows only in the frame after it
        moved = any(_rows_near_first(rows[before_last], _tolerance(rows)) < len(before_last) for rows in motion)
        if moved or len(run) == len(steps):
            spans.append(span)
    return max(spans, key=len, default=None)


def unusual_lengths(lengths: np.ndarray) -> np.ndarray:
    """Mark the lengths that are far outside the quartiles, and also under half or over twice the median.

    Lengths are compared by their logarithms, with Tukey's fences at three times the distance between the quartiles.
    """
    if len(lengths) < LEAST_EPISODES:
        return np.zeros(len(lengths), bool)
    logs = np.log2(lengths)
    lower, median, upper = np.quantile(logs, [0.25, 0.5, 0.75])
    reach = 3 * (upper - lower)
    return (logs < min(lower - reach, median - 1)) | (logs > max(upper + reach, median + 1))


def _tolerance(rows: np.ndarray) -> float:
    """All dimensions share one tolerance. With its own, a dimension that holds only noise would never seem still."""
    with np.errstate(all="ignore"):
        ranges = np.fmax.reduce(rows).astype(np.float64) - np.fmin.reduce(rows)
    return STILL * float(np.max(ranges, initial=0, where=np.isfinite(ranges)))


def _rows_near_first(rows: np.ndarray, tolerance: float) -> int:
    """Count the leading rows that are within `tolerance` of the first. A NaN is near nothing."""
    first = rows[0].astype(np.float64)
    with np.errstate(all="ignore"):
        near = (rows >= first - tolerance) & (rows <= first + tolerance)
    near = near.reshape(len(rows), -1).all(axis=1)
    return len(rows) if near.all() else int(near.argmin())
