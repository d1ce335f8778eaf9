"""Draw slots in proportion to their weights."""

from typing import Any

import numpy as np

_BITS = 4
FAN = 1 << _BITS
_TOP = 8192
_ONES = np.ones(FAN)
_RUNNING = np.tri(FAN)
"""Multiplying by this is the quickest way to many short running sums."""


class SumTree:
    """A wide tree, so a batch takes a few NumPy calls. Sums are recomputed from the children, and never drift."""

    def __init__(self, weights: np.ndarray):
        """Takes over `weights`, whose length comes from `room_for`."""
        self.weights, self._sums = weights, [weights]
        self._families: list[np.ndarray] = []
        """Each level but the top, with a row for each parent."""
        while len(self._sums[-1]) > _TOP:
            self._families.append(self._sums[-1].reshape(-1, FAN))
            self._sums.append(self._families[-1] @ _ONES)
        self._peaks: list[np.ndarray] = []
        self._changed: list[np.ndarray] = []
        """Slots that the peaks do not know of yet. Only new steps ask for the peak, so it can wait."""
        self._backlog = 0
        self._stops: np.ndarray | None = None

    @staticmethod
    def room_for(slots: int) -> int:
        unit = 1
        while slots > _TOP * unit:
            unit *= FAN
        return max(1, -(-slots // unit)) * unit

    def assign(self, slots: np.ndarray, weights: Any) -> None:
        if self._peaks:
            self._changed.append(slots)
            self._backlog += len(slots) + FAN
            if self._backlog > max(_TOP, len(self.weights) // (4 * FAN)):  # it is as quick to work them all out again
                self._peaks = []
        self._stops = None
        self.weights[slots] = weights
        for families, parents in zip(self._families, self._sums[1:], strict=True):
            slots = slots >> _BITS
            if len(slots) > _TOP:
                slots = np.unique(slots)
            parents[slots] = families.take(slots, 0).dot(_ONES)

    def peak(self) -> float:
        if not self._peaks:
            peaks = [self.weights]
            for _ in self._families:
                peaks.append(peaks[-1].reshape(-1, FAN).max(1))
            self._peaks = peaks
        elif self._changed:
            slots = np.concatenate(self._changed)
            for children, parents in zip(self._peaks, self._peaks[1:], strict=False):
                slots = slots >> _BITS
                parents[slots] = children.reshape(-1, FAN).take(slots, 0).T.copy().max(0)
        self._changed, self._backlog = [], 0
        return self._peaks[-1].item(self._peaks[-1].argmax())

    def total(self) -> float:
        return self._running().item(-1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Needs a positive total. A slot of weight zero is never returned."""
        slots = self.locate(*rng.random((len(self._sums), count)))
        while missing := count - np.count_nonzero(weights := self.weights.take(slots)):  # rounding can step past a slot
            slots[weights == 0] = self.locate(*rng.random((len(self._sums), missing)))
        return slots

    def locate(self, shares: np.ndarray, *below: np.ndarray) -> np.ndarray:
        """The slots at these shares of the total, then at the next shares of the nodes found, and so on down."""
        stops = self._running()
        slots = stops[:-1].searchsorted(shares * stops[-1], "right")
        for families, shares in zip(self._families[::-1], below, strict=True):
            stops = _RUNNING.dot(families.take(slots, 0).T)
            passed = (stops[:-1] <= shares * stops[-1]).view(np.uint8)
            slots = (slots << _BITS) + np.add.reduce(passed, 0, np.uint8)
        return slots

    def _running(self) -> np.ndarray:
        if self._stops is None:
            self._stops = self._sums[-1].cumsum()
        return self._stops
