"""While no store changes, small batches are read several at a time: most of their cost is NumPy's for each call."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from diskreplay.sampling.pool import Pool
from diskreplay.sampling.selector import Draw
from diskreplay.tree import Key

MOST_BYTES, MOST_BATCHES = 4 << 20, 64
_CAUTION = 4
"""A change wastes the stock, which is therefore at most this fraction of the batches since the last one."""

Flat = dict[Key, np.ndarray]


class Stock:
    """Batches that were read before their turn. They are the very ones that would have been read one by one."""

    def __init__(self) -> None:
        self.batches: list[tuple[np.ndarray, ...]] = []
        """The next one is last."""
        self.is_curious = False
        """Whether to `measure` the batch that is read now."""
        self._settings: object = None
        self._version = self._streak = self._room = 0

    def review(self, settings: object, pools: list[Pool]) -> int:
        """Drop the stock if anything it depends on has changed. Return how many batches are worth reading at once."""
        version = 0
        for pool in pools:
            version += pool.version
        if settings != self._settings or version != self._version:
            self.batches, self._settings, self._version, self._streak, self._room = [], settings, version, 0, 0
        self._streak += 1
        self.is_curious = self._streak == _CAUTION
        return self._room and min(self._room, self._streak // _CAUTION)

    def measure(self, batch: Flat) -> None:
        if all(values.dtype.kind != "U" for values in batch.values()):  # their width depends on the other rows
            self._room = min(MOST_BATCHES, MOST_BYTES // sum(values.nbytes for values in batch.values()))

    def fill(self, arrays: Iterable[np.ndarray], draw: Draw, count: int) -> None:
        """Split the rows of `count` batches, which come pool by pool."""
        if len(draw) > 1:
            stops = np.cumsum([0, *(len(items.ids) for items in draw.values())])
            order = np.hstack([np.arange(*ends).reshape(count, -1) for ends in pairwise(stops)])
            split = [values.take(order, 0) for values in arrays]
        else:
            split = [values.reshape(count, len(values) // count, *values.shape[1:]) for values in arrays]
        self.batches = list(zip(*split, strict=True))[::-1]
