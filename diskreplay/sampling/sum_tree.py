"""Draw slots in proportion to their weights."""

from typing import Any

import numpy as np

_BITS = 4
FAN = 1 << _BITS
_TOP = 4096
_ONES = np.ones(FAN)


class SumTree:
    """A wide tree, so a batch takes a few NumPy calls. Sums are recomputed from the children, and never drift."""

    def __init__(self, weights: np.ndarray):
        """Takes over `weights`, whose length comes from `room_for`."""
        self.weights, self._sums, self._peaks = weights, [weights], [weights]
        while len(self._sums[-1]) > _TOP:
            self._sums.append(self._sums[-1].reshape(-1, FAN) @ _ONES)
            self._peaks.append(self._peaks[-1].reshape(-1, FAN).max(1))
        self._changed: list[np.ndarray] = []
        """Slots that the peaks do not know of yet. Only new steps ask for the peak, so it can wait."""

    @staticmethod
    def room_for(slots: int) -> int:
        unit = 1
        while slots > _TOP * unit:
            unit *= FAN
        return max(1, -(-slots // unit)) * unit

    def assign(self, slots: np.ndarray, weights: Any) -> None:
        self.weights[slots] = weights
        self._changed.append(slots)
        for children, parents in zip(self._sums, self._sums[1:], strict=False):
            slots = slots >> _BITS
            if len(slots) > _TOP:
                slots = np.unique(slots)
            parents[slots] = children.reshape(-1, FAN).take(slots, 0) @ _ONES
        if len(self._changed) > 256 or len(self._changed[-1]) > _TOP:
            self.peak()

    def peak(self) -> float:
        if self._changed:
            slots = np.concatenate(self._changed)
            for children, parents in zip(self._peaks, self._peaks[1:], strict=False):
                slots = slots >> _BITS
                if len(slots) > len(parents):
                    slots = np.arange(len(parents))
                parents[slots] = children.reshape(-1, FAN).take(slots, 0).T.copy().max(0)
            self._changed = []
        return float(self._peaks[-1].max())

    def total(self) -> float:
        return float(self._sums[-1].sum())

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Needs a positive total. A slot of weight zero is never returned."""
        slots = self.locate(rng.random(count))
        while not (weights := self.weights.take(slots)).all():  # rounding can step just past a slot
            slots[weights == 0] = self.locate(rng.random(count - np.count_nonzero(weights)))
        return slots

    def locate(self, shares: np.ndarray) -> np.ndarray:
        """The slots at these shares of the total."""
        stops = self._sums[-1].cumsum()
        targets = shares * stops[-1]
        slots = np.minimum(stops.searchsorted(targets, "right"), len(stops) - 1)
        left = targets - stops.take(slots) + self._sums[-1].take(slots)
        firsts = np.arange(0, FAN * len(shares), FAN)
        for level in self._sums[-2::-1]:
            # One running sum over all the drawn nodes' children is quicker than one for each.
            weights = level.reshape(-1, FAN).take(slots, 0).reshape(-1)
            stops = weights.cumsum()
            targets = stops[::FAN] - weights[::FAN] + left
            found = np.minimum(np.maximum(stops.searchsorted(targets, "right"), firsts), firsts + (FAN - 1))
            left = targets - stops.take(found) + weights.take(found)
            slots = (slots << _BITS) + (found - firsts)
        return slots
