"""Rewards and flags. Each of their messages counts for one step, where any other value holds until the next message."""

import numpy as np

from diskreplay.formats.arrays.lazy import Lazy
from diskreplay.formats.bags.mapped_topics import BagField, Signal
from diskreplay.formats.bags.topics import Track
from diskreplay.formats.ingest.key_roles import END_FLAGS

_ROLES = ("reward", *END_FLAGS, "episode_start")


def is_event(name: str, field: BagField) -> bool:
    return name in _ROLES and not field.is_image and not field.signals[0].is_text


def messages_of(track: Track, ticks: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The first message of each of these steps of an episode, and the one after the last step's.

    A step has those since the tick before it. The last also has those of the step that would have followed.
    """
    gap = ticks[1] - ticks[0] if len(ticks) > 1 else 1
    edges = np.append(ticks[start - 1] if start else ticks[0] - gap, ticks[start:stop])
    if start < stop >= len(ticks):
        edges[-1] += gap
    return track.times.searchsorted(edges, "right")


def event_array(name: str, field: BagField, ticks: np.ndarray) -> Lazy:
    """Sum each step's rewards. A flag is set if any of the step's messages sets it."""

    def read(start: int, stop: int) -> np.ndarray:
        return field.joined([combined(signal, start, stop) for signal in field.signals])

    def combined(signal: Signal, start: int, stop: int) -> np.ndarray:
        bounds = messages_of(signal.track, ticks, start, stop)
        dtype = np.result_type(signal.first.dtype, np.float32) if name == "reward" else signal.first.dtype
        steps = np.zeros((len(bounds) - 1, *signal.first.shape), dtype)
        owners = np.arange(len(steps)).repeat(np.diff(bounds))
        if len(owners):
            (np.add if name == "reward" else np.maximum).at(steps, owners, signal.values(range(bounds[0], bounds[-1])))
        return steps

    sample = read(0, 1)
    return Lazy((len(ticks), *sample.shape[1:]), sample.dtype, read)
