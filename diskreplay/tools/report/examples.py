"""Choose a few episodes of a segment, and draw them."""

from collections import deque
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from diskreplay.errors import OutOfRange
from diskreplay.store.view import View
from diskreplay.text import counted
from diskreplay.tools.flags.reading import blocks_of, spaced_steps, step_bytes
from diskreplay.tools.pictures import is_camera
from diskreplay.tools.report import charts
from diskreplay.tools.report.ranges import MAX_DIMENSIONS
from diskreplay.tools.report.thumbnails import pictures
from diskreplay.tree import Key, name_of

FIELDS_DRAWN = 8
LINES = 8
POINTS = 1000
FRAMES = 8
TEXTS = 12
CHECKED_BYTES = 64 << 20
"""An episode up to this size is compared with its checksums before it is drawn."""


def choose(index: Mapping[str, np.ndarray], positions: np.ndarray) -> dict[int, str]:
    """Map up to three of `positions` to why each is shown.

    They are ranked by return. Where all returns are tied, as in data without rewards, they are ranked by length, and
    where those are tied too they are not ranked.
    """
    if len(positions) == 1:
        return {int(positions[0]): ""}
    by_return = _ranked(positions, index["return"][positions], ("highest return", "median return", "lowest return"))
    by_length = _ranked(positions, index["length"][positions], ("longest", "median length", "shortest"))
    by_age = {0: "the first", len(positions) // 2: "the middle one", len(positions) - 1: "the last"}
    return by_return or by_length or {int(positions[place]): role for place, role in by_age.items()}


def _ranked(positions: np.ndarray, values: np.ndarray, roles: tuple[str, str, str]) -> dict[int, str]:
    """Choose episodes with the highest, median and lowest of the finite `values`, or none if all are equal."""
    finite = values[np.isfinite(values)]
    if not len(finite) or finite.min() == finite.max():
        return {}
    highest = finite.max()
    lowest = finite.min()
    median = np.quantile(finite, 0.5, method="lower")
    chosen = {}
    for role, value in zip(roles, (highest, median, lowest), strict=True):
        if role == roles[1] and value in (highest, lowest):
            continue
        tied = positions[values == value]
        chosen[int(tied[0])] = role if len(tied) == 1 else f"{role}, tied with {counted(len(tied) - 1, 'other')}"
    return chosen


def draw(view: View, episode: int) -> dict[str, Any] | None:
    """Return the facts, plots and film strips of the episode with this id, or None if it has been evicted."""
    alone = view.select_ids([episode])
    facts = alone.episodes.columns(["id", "length", "return", "end"])
    try:
        info = alone.episode_info(0)
    except OutOfRange:
        return None

    if len(alone) * step_bytes(view, list(view.fields)) <= CHECKED_BYTES:
        actions = [key for key in view.fields if key[0] == "action"]
        deque(blocks_of(view, np.array([episode]), actions, check=True), 0)  # a checksum covers every field

    shapes = {key: field.shape for key, field in view.fields.items() if field.dtype != object}
    texts = [key for key in view.fields if key not in shapes]
    images = [key for key in shapes if is_camera(key, view.fields[key])]
    series = [key for key in shapes if key not in images and prod(shapes[key]) <= MAX_DIMENSIONS]
    wanted_most = sorted(series, key=lambda key: key[0] not in ("action", "reward"))[:FIELDS_DRAWN]
    return {
        **{name: column[0] for name, column in facts.items()},
        "info": info,
        "charts": _plots(view, episode, [key for key in series if key in wanted_most]),
        "texts": {name_of(key): _texts(view, episode, key) for key in texts[:FIELDS_DRAWN]},
        "strips": {name_of(key): _film_strip(view, episode, key) for key in images[:FIELDS_DRAWN]},
    }


def _plots(view: View, episode: int, keys: list[Key]) -> list[charts.Chart]:
    spaced = spaced_steps(view, episode, keys, POINTS) if keys else None
    if spaced is None:
        return []
    steps, rows = spaced
    x_label = "step" if len(steps) == steps[-1] + 1 else f"step ({len(steps)} of them drawn)"
    plots = []
    for key in keys:
        columns = rows[key].reshape(len(steps), -1)
        title = name_of(key)
        if columns.shape[1] > LINES:
            title += f" (first {LINES} of {columns.shape[1]})"
        plots.append(charts.lines(title, x_label, steps, columns[:, :LINES]))
    return plots


def _texts(view: View, episode: int, key: Key) -> list[tuple[int, str]]:
    """Return the first few values of a field of text, each with the step at which it begins."""
    spaced = spaced_steps(view, episode, [key], POINTS)
    if spaced is None:
        return []
    steps, rows = spaced
    texts = rows[key]
    changes = np.flatnonzero(np.append(True, texts[1:] != texts[:-1]))[:TEXTS]
    return list(zip(steps[changes].tolist(), texts[changes].tolist(), strict=True))


def _film_strip(view: View, episode: int, key: Key) -> list[tuple[int, str]]:
    spaced = spaced_steps(view, episode, [key], FRAMES)
    if spaced is None:
        return []
    steps, rows = spaced
    return list(zip(steps.tolist(), pictures(rows[key]), strict=True))
