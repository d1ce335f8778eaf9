"""Statistics of fields, a block at a time."""

from collections.abc import Iterable

import numpy as np

from diskreplay.block import Block
from diskreplay.tree import Key

STATISTICS = ("mean", "std", "min", "max")
_ELEMENTS = 1 << 19
"""How much of a block is widened to float64 at a time: images grow eightfold."""


class Moments:
    """Blocks are merged by their means and squared deviations, which stays exact where a sum of squares does not."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, rows: np.ndarray) -> None:
        values = rows.astype(np.float64)
        mean, low, high = values.mean(0), values.min(0), values.max(0)
        values -= mean
        squares = np.square(values, out=values).sum(0)
        if self.count:
            share, gap = len(rows) / (self.count + len(rows)), mean - self.mean
            mean, squares = self.mean + gap * share, self.squares + squares + gap * gap * self.count * share
            low, high = np.minimum(low, self.low), np.maximum(high, self.high)
        self.mean: np.ndarray = mean
        self.squares: np.ndarray = squares
        self.low: np.ndarray = low
        self.high: np.ndarray = high
        self.count += len(rows)

    def result(self) -> dict[str, np.ndarray]:
        values = self.mean, np.sqrt(self.squares / self.count), self.low, self.high
        return {name: np.asarray(value) for name, value in zip(STATISTICS, values, strict=True)}


def statistics(blocks: Iterable[Block]) -> dict[Key, dict[str, np.ndarray]]:
    """Count each step once: an episode's final observation belongs to none."""
    moments: dict[Key, Moments] = {}
    with np.errstate(all="ignore"):
        for block in blocks:
            for key, rows in block.data.items():
                own = moments.setdefault(key, Moments())
                rows = rows[block.observation_rows] if key[0] == "observation" else rows
                at_once = max(_ELEMENTS // rows[0].size, 8)
                for start in range(0, len(rows), at_once):
                    own.add(rows[start : start + at_once])
    return {key: own.result() for key, own in moments.items()}
