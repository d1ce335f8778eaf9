"""Apply the rules to a store, reading a bounded part of it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import xxhash

from diskreplay.store.view import View
from diskreplay.tools.flags import rules
from diskreplay.tools.flags.reading import Rows, real, spaced_steps, step_bytes, whole_episodes
from diskreplay.tools.pictures import is_camera
from diskreplay.tree import Key, name_of

COLUMNS = ("id", "length", "return", "expert", "end")
"""The columns of `View.episodes` that `find_flags` needs."""
READ_BYTES = 128 << 20
"""The most step data that one check reads."""
CHECKED_EPISODES = 10_000
SUSPECTED_EPISODES = 1_000_000
"""Duplicates are sought among this many of the latest episodes."""
CAMERA_BYTES = 1 << 30
CAMERA_EPISODES = 500
CAMERA_FRAMES = 16
"""A camera is judged by this many evenly spaced frames of an episode."""

Index = Mapping[str, np.ndarray]
Kind = Literal["not finite", "idle start", "idle end", "frozen camera", "unusual length", "duplicate"]


@dataclass(frozen=True)
class Flag:
    """Something odd about one episode."""

    position: int
    """The episode's row in the index that was given."""
    kind: Kind
    text: str
    steps: range | None = None
    """Which of its steps are meant, if not all."""


@dataclass
class Findings:
    """The flags, and how many episodes each check could afford. All lengths and returns are checked."""

    flags: list[Flag] = field(default_factory=list)
    duplicates: list[list[int]] = field(default_factory=list)
    """The positions of each group of identical episodes."""
    read: int = 0
    """Episodes that were checked for NaNs and for idle starts and ends."""
    watched: int | None = None
    """Episodes that were checked for frozen cameras, or None if there is no camera."""
    suspects: int = 0
    """Episodes that share a length and a return with another."""
    compared: int = 0
    """Those of them whose steps were compared."""


def find_flags(view: View, index: Index, *, ignore: Collection[Key] = ()) -> Findings:
    """Flag the episodes of `index`, which holds the `COLUMNS` of `view.episodes`. The same store gives the same flags.

    Cameras in `ignore` are not checked for freezes.
    """
    found = Findings()
    found.flags += _length_flags(index, is_ring=bool(view.capacity))
    _check_steps(view, index, found)
    _check_cameras(view, index, ignore, found)
    _check_duplicates(view, index, found)
    found.flags.sort(key=lambda flag: flag.position)
    return found


def _length_flags(index: Index, is_ring: bool) -> Iterator[Flag]:
    for expert in (True, False):
        positions = np.flatnonzero(index["expert"] == expert)
        if is_ring and not expert:
            positions = positions[1:]  # the oldest may have lost its start
        positions = positions[index["end"][positions] != "open"]
        lengths = index["length"][positions]
        unusual = rules.unusual_lengths(lengths)
        if unusual.any():
            median = np.median(lengths)
            for position, length in zip(positions[unusual].tolist(), lengths[unusual].tolist(), strict=True):
                yield Flag(position, "unusual length", f"its length is {length:,}, and the median {median:,.0f}")


def _check_steps(view: View, index: Index, found: Findings) -> None:
    keys = [key for key, each in view.fields.items() if not is_camera(key, each)]
    motion = motion_keys(view)
    positions = _affordable(index["length"] * step_bytes(view, keys), READ_BYTES, CHECKED_EPISODES)
    broken: dict[int, list[str]] = {position: ["the return"] for position in _not_finite(index["return"])}

    for position, rows in _episodes_at(view, index, positions, keys):
        found.read += 1
        names = [name_of(key) for key in keys if rows[key].dtype.kind in "fc" and not np.isfinite(rows[key]).all()]
        if names:
            broken[position] = names
        if motion:
            length = min(len(rows[key]) for key in motion)  # observations may have one more row than there are steps
            found.flags += _idle_flags(position, [real(rows[key][:length]) for key in motion])
    for position, names in broken.items():
        found.flags.append(Flag(position, "not finite", f"NaN or infinity in {', '.join(names)}"))


def _not_finite(values: np.ndarray) -> list[int]:
    return np.flatnonzero(~np.isfinite(values)).tolist()


def motion_keys(view: View) -> list[Key]:
    """Return the fields that tell whether anything moves: none where all are discrete, as with Atari's buttons."""
    fields = {key: each for key, each in view.fields.items() if each.dtype != object and not is_camera(key, each)}
    keys = [key for key in fields if key[0] in ("observation", "action")]
    return keys if any(fields[key].dtype.kind == "f" for key in keys) else []


def _idle_flags(position: int, motion: list[np.ndarray]) -> Iterator[Flag]:
    length = len(motion[0])
    if length < rules.LEAST_STEPS:
        return
    at_start, at_end = rules.idle_steps(motion)
    if rules.is_long_pause(at_start, length):
        yield Flag(
            position, "idle start", f"nothing moves in the first {at_start:,} of {length:,} steps", range(at_start)
        )
    if rules.is_long_pause(at_end, length) and at_start < length:
        steps = range(length - at_end, length)
        yield Flag(position, "idle end", f"nothing moves in the last {at_end:,} of {length:,} steps", steps)


def _check_cameras(view: View, index: Index, ignore: Collection[Key], found: Findings) -> None:
    cameras = [key for key, each in view.fields.items() if is_camera(key, each) and key not in ignore]
    if not cameras:
        return
    motion = motion_keys(view)
    costs = np.minimum(index["length"], CAMERA_FRAMES) * step_bytes(view, cameras)
    positions = _affordable(costs, CAMERA_BYTES, CAMERA_EPISODES)
    found.watched = len(positions)
    for position in positions[index["length"][positions] >= rules.LEAST_STEPS].tolist():
        for camera in cameras:
            spaced = spaced_steps(view, index["id"][position], [camera, *motion], CAMERA_FRAMES)
            if spaced is None:
                continue
            steps, rows = spaced
            span = rules.frozen_steps(steps, rows[camera], [rows[key] for key in motion])
            if span:
                text = f"{name_of(camera)} shows the same frame from step {span[0]:,} to {span[-1]:,}"
                found.flags.append(Flag(position, "frozen camera", text, span))


def _check_duplicates(view: View, index: Index, found: Findings) -> None:
    """Episodes are identical if their observations, actions and rewards are, the final observation aside."""
    keys = [key for key in view.fields if key[0] in ("observation", "action", "reward")]
    suspects = _suspects(index)
    affordable = np.searchsorted(np.cumsum(index["length"][suspects]), READ_BYTES // step_bytes(view, keys), "right")
    compared = np.sort(suspects[: min(int(affordable), CHECKED_EPISODES)])

    groups: dict[int, list[int]] = {}
    for position, rows in _episodes_at(view, index, compared, keys):
        length = min(map(len, rows.values()))
        digest = xxhash.xxh3_128()
        for key in keys:
            values = rows[key][:length]
            digest.update(repr(values.tolist()).encode() if values.dtype.kind in "OU" else values.tobytes())
        groups.setdefault(digest.intdigest(), []).append(position)
    found.suspects = len(suspects)
    found.compared = len(compared)
    found.duplicates = [group for group in groups.values() if len(group) > 1]
    for first, *copies in found.duplicates:
        found.flags += [Flag(position, "duplicate", f"the same as episode {first}") for position in copies]


def _suspects(index: Index) -> np.ndarray:
    """Return the episodes that share a length and a return with another, since only they can be identical.

    Small groups come first, because they are the least likely to share both by chance.
    """
    start = max(0, len(index["id"]) - SUSPECTED_EPISODES)
    # As complex numbers, the pairs sort far faster than rows would.
    pairs = index["length"][start:] + 1j * np.nan_to_num(index["return"][start:])
    _, group, sizes = np.unique(pairs, return_inverse=True, return_counts=True)
    by_group_size = np.lexsort((group, sizes[group]))
    return start + by_group_size[np.count_nonzero(sizes == 1) :]


def _affordable(costs: np.ndarray, budget: int, most: int) -> np.ndarray:
    """Return the sorted positions of a seeded random choice of episodes whose `costs` fit in `budget`."""
    candidates = np.flatnonzero(costs <= budget)
    drawn = np.random.default_rng(0).choice(candidates, min(most, len(candidates)), replace=False)
    return np.sort(drawn[np.cumsum(costs[drawn]) <= budget])


def _episodes_at(view: View, index: Index, positions: np.ndarray, keys: list[Key]) -> Iterator[tuple[int, Rows]]:
    ids = index["id"][positions]
    position_of = dict(zip(ids.tolist(), positions.tolist(), strict=True))
    for episode, rows in whole_episodes(view, ids, keys):
        yield position_of[episode], rows
