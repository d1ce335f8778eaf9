"""Bring streams that were sampled at different times onto one clock."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.text import first_few

Tolerance = float | Mapping[str, float] | None
OTHER_STREAMS = "*"
MAX_TICKS_A_SAMPLE = 1000
"""A rate that gives more ticks than this for each sample means that the times are not in seconds."""


def align(
    streams: Mapping[str, tuple[Any, Any]], clock: str | float, tolerance: Tolerance = None
) -> dict[str, np.ndarray]:
    """Return each stream's latest value at or before each tick, so that no row holds a value from its future.

    Ticks before every stream has begun are left out. To learn which times were taken, add a stream whose values are
    its times.

    Args:
        streams: `(times, values)` by name. Times are seconds, and never decrease. Values have a row for each time.
        clock: The name of the stream whose times are the ticks. Or a rate in Hz, which ticks from the moment that
            every stream has begun until the last one ends.
        tolerance: How many seconds old a value may be. A dict gives it by stream, with "*" for the others. By default
            there is no limit.

    Returns:
        An array for each stream, with a row for each tick. They are copies.

    Raises:
        InvalidInput: A value is older than the tolerance, times run backwards, or the streams do not overlap.

    Example:
        ```python
        rows = dr.align({"cam": (cam_times, frames), "force": (force_times, forces)}, clock="cam", tolerance=0.05)
        ```
    """
    if not isinstance(streams, Mapping) or not streams:
        raise InvalidInput("streams is not a dict with a stream in it. Give {name: (times, values), ...}.")
    check_tolerance(tolerance, list(streams))
    checked = {name: _checked(name, stream) for name, stream in streams.items()}
    ticks = _ticks({name: times for name, (times, _) in checked.items()}, clock)
    aligned = {}
    for name, (times, values) in checked.items():
        rows = latest(times, ticks)
        ages = ticks - times[rows]
        limit = tolerance_of(name, tolerance, math.inf)
        stale = np.flatnonzero(is_stale(ages, ticks, limit))
        if len(stale):
            raise InvalidInput(
                f"at {len(stale):,} of {len(ticks):,} ticks, {name} is older than the tolerance of {limit:g}. At the "
                f"first, {ticks[stale[0]]}, it is {ages[stale[0]]:.6g} old. Align the stretches on either side of the "
                "gap apart, or raise the tolerance."
            )
        aligned[name] = values[rows]
    return aligned


def latest(times: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    """Return the position of the last time at or before each tick."""
    return np.searchsorted(times, ticks, "right") - 1


def is_stale(ages: np.ndarray, ticks: np.ndarray, limit: float) -> np.ndarray:
    """Flag the ages that pass the limit by more than subtracting two rounded times can account for."""
    return ages > limit + (2 * np.spacing(np.abs(ticks)) if ticks.dtype.kind == "f" else 0)


def tolerance_of(name: str, tolerance: Tolerance, default: float) -> float:
    if isinstance(tolerance, Mapping):
        return tolerance.get(name, tolerance.get(OTHER_STREAMS, default))
    return default if tolerance is None else tolerance


def check_tolerance(tolerance: Tolerance, names: list[str]) -> None:
    limits = tolerance if isinstance(tolerance, Mapping) else {OTHER_STREAMS: 0 if tolerance is None else tolerance}
    for name, limit in limits.items():
        if name not in (*names, OTHER_STREAMS):
            raise InvalidInput(f"the tolerance names {name}, which is not among {first_few(names)}. Use one of those.")
        if not isinstance(limit, Real) or not limit >= 0:
            raise InvalidInput(f"the tolerance is {limit!r}. Give seconds, such as 0.05.")


def checked_rate(rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
        raise InvalidInput(f"the clock is {rate!r}. Give the name of a stream, or a rate in Hz such as 30.")
    return float(rate)


def tick_count(rate: float, seconds: float, samples: int) -> int:
    """Return how many ticks fall within so many seconds, counting the one at their start."""
    count = math.floor(seconds * rate + 1e-6) + 1
    if count > MAX_TICKS_A_SAMPLE * samples:
        raise InvalidInput(
            f"{rate:g} Hz over {seconds:g} seconds would make {count:,} ticks out of {samples:,} samples. Check the "
            "rate and the unit of the times, or name a stream as the clock."
        )
    return count


def _checked(name: str, stream: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(stream, tuple | list) or len(stream) != 2:
        raise InvalidInput(f"the stream {name} is not a pair. Give (times, values).")
    times, values = (np.asarray(each) for each in stream)
    if times.ndim != 1 or not len(times) or values.shape[:1] != times.shape:
        raise InvalidInput(
            f"{name} has times of the shape {times.shape}, and values of {values.shape}. Give at least one time, and "
            "a row for each."
        )
    if times.dtype.kind not in "iuf" or not np.isfinite(times).all():
        raise InvalidInput(f"the times of {name} are not all finite numbers. Give seconds.")
    backwards = np.flatnonzero(times[1:] < times[:-1])
    if len(backwards):
        row = backwards[0]
        raise InvalidInput(
            f"the times of {name} run backwards at row {row + 1:,}, from {times[row]} to {times[row + 1]}. Sort the "
            "stream, or if its clock was reset, align the two stretches apart."
        )
    # Nanoseconds stay integers, since a float cannot hold them exactly.
    return times.astype(np.float64 if times.dtype.kind == "f" else np.int64, copy=False), values


def _ticks(times: dict[str, np.ndarray], clock: str | float) -> np.ndarray:
    last_to_begin = max(times, key=lambda name: times[name][0])
    start = times[last_to_begin][0]
    if not isinstance(clock, str):
        rate = checked_rate(clock)
        seconds = max(each[-1] for each in times.values()) - start
        return start + np.arange(tick_count(rate, seconds, sum(map(len, times.values())))) / rate
    if clock not in times:
        raise InvalidInput(f"the clock {clock} is not among {first_few(list(times))}. Name one, or give a rate.")
    if times[clock][-1] < start:
        raise InvalidInput(
            f"{last_to_begin} begins at {start}, after the last tick at {times[clock][-1]}. Give all times in one "
            "unit, from one origin."
        )
    return times[clock][times[clock] >= start]
