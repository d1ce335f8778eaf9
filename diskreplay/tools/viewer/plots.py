"""Reduce a range of steps to what fits in a plot, without losing a spike, a NaN or a change of text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.tools.flags.reading import real
from diskreplay.tools.viewer.episode_steps import EpisodeSteps
from diskreplay.tools.viewer.panels import Panels
from diskreplay.tree import name_of

BINS = 500
"""More steps than this share bins, each of which has the lowest and the highest of its values."""
_TEXT_CHARACTERS = 100


def plots(steps: EpisodeSteps, start: int, stop: int, firsts: Mapping[str, int]) -> dict[str, Any]:
    """Return the plots of the steps from `start` up to `stop`. `firsts` is as for `Panels.lines`."""
    layout = Panels(steps.view)
    bin_steps = max(1, -(-(stop - start) // BINS))
    bin_count = max(0, -(-(stop - start) // bin_steps))
    envelopes = {key: _Envelope(layout.lines(key, firsts), bin_count) for key in layout.plots}
    changes = {key: _Changes(bin_steps, start) for key in layout.texts}
    for first, block in steps.portions([*envelopes, *changes], start, stop):
        bins, edges = np.unique((first - start + np.arange(len(block))) // bin_steps, return_index=True)
        for key, envelope in envelopes.items():
            envelope.add(block.data[key][: len(block)], bins, edges)
        for key, found in changes.items():
            found.add(block.data[key][: len(block)], first)
    return {
        "start": start,
        "stop": stop,
        "bin_steps": bin_steps,
        "numbers": {name_of(key): envelope.drawn() for key, envelope in envelopes.items()},
        "texts": {name_of(key): list(found.by_bin.values()) for key, found in changes.items()},
    }


class _Envelope:
    """For each bin and line: the lowest and the highest finite value, and whether there is one that is not finite."""

    def __init__(self, lines: range, bin_count: int):
        self._lines = lines
        self._base: int | None = None
        self._lows = np.full((bin_count, len(lines)), np.nan)
        self._highs = self._lows.copy()
        self._broken = np.zeros(self._lows.shape, bool)

    def add(self, rows: np.ndarray, bins: np.ndarray, edges: np.ndarray) -> None:
        values = real(rows).reshape(len(rows), -1)[:, self._lines.start : self._lines.stop]
        if self._base is None:  # A float cannot tell nanoseconds since 1970 apart, so those count from the first.
            first = values[0, 0].item()
            self._base = first if isinstance(first, int) and abs(first) > 2**53 else 0
        values = (values.astype(object) - self._base if self._base else values).astype(np.float64)
        is_broken = ~np.isfinite(values)
        values[is_broken] = np.nan
        self._lows[bins] = np.fmin(self._lows[bins], np.fmin.reduceat(values, edges))
        self._highs[bins] = np.fmax(self._highs[bins], np.fmax.reduceat(values, edges))
        self._broken[bins] |= np.logical_or.reduceat(is_broken, edges)

    def drawn(self) -> dict[str, Any]:
        lines = [
            {"lows": lows, "highs": None if np.array_equal(lows, highs) else highs, "broken": np.flatnonzero(broken)}
            for lows, highs, broken in zip(self._lows.T, self._highs.T, self._broken.T, strict=True)
        ]
        return {"base": str(self._base or 0), "lines": lines}


class _Changes:
    """The first step in each bin at which a text takes a new value, with that value."""

    def __init__(self, bin_steps: int, start: int):
        self._bin_steps = bin_steps
        self._start = start
        self._previous: str | None = None
        self.by_bin: dict[int, tuple[int, str]] = {}

    def add(self, texts: np.ndarray, first: int) -> None:
        rows = np.flatnonzero(np.append(texts[0] != self._previous, texts[1:] != texts[:-1]))
        self._previous = texts[-1]
        bins, firsts = np.unique((first - self._start + rows) // self._bin_steps, return_index=True)
        for number, row in zip(bins.tolist(), rows[firsts].tolist(), strict=True):
            self.by_bin.setdefault(number, (first + row, texts[row][:_TEXT_CHARACTERS]))
