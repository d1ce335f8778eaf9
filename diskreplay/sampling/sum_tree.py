"""Draw slots in proportion to their weights: by trial while the weights are alike, and else down a tree of sums."""

from collections.abc import Callable
from math import sqrt

import numpy as np

_BITS = 4
FAN = 1 << _BITS
_TOP = 8192
_ONES = np.ones(FAN)
_RUNNING = np.tri(FAN)
"""Multiplying by this is the quickest way to many short running sums."""
_MOST_TRIALS = 8000
"""For a batch, about as many trials take as long as keeping up the tree and going down it."""
_MOST_TRIALS_EACH = 20
"""So do this many for each slot of a large batch."""


class SumTree:
    """Both ways of drawing are exact. What the last survey found decides only which is used, and how many trials."""

    def __init__(self, weights: np.ndarray):
        """Takes over `weights`, whose length comes from `room_for`."""
        self.weights, self.used = weights, len(weights)
        """The slots from `used` on weigh nothing."""
        self._sums = _Levels(weights, lambda families: families.dot(_ONES))
        self._peaks = _Levels(weights, _largest)
        self._stops: np.ndarray | None = None
        self._ceiling = self._total = 0.0
        """From the first survey on, no weight is above the ceiling."""
        self._due = 0
        """How many slots to draw before the next survey."""

    @staticmethod
    def room_for(slots: int) -> int:
        unit = 1
        while slots > _TOP * unit:
            unit *= FAN
        return max(1, -(-slots // unit)) * unit

    def assign(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        if len(slots):
            top = weights.item(weights.argmax()) if isinstance(weights, np.ndarray) else weights
            self._ceiling, self._stops = max(self._ceiling, top), None
            self._sums.note(slots)
            self._peaks.note(slots)
            self.weights[slots] = weights

    def peak(self) -> float:
        top = self._peaks.levels()[-1]
        return top.item(top.argmax())

    def total(self) -> float:
        return self._running().item(-1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A slot of weight zero is never returned, and so none at all if the total is zero."""
        if len(self.weights) <= _TOP:
            return self._descend(count, rng)
        if self._due <= 0:
            self._ceiling, self._total = float(self.weights.max()), float(self.weights.sum())
            self._due = len(self.weights) // 8
        self._due -= count
        if not self._total:
            return self._descend(count, rng)
        each = self.used * self._ceiling / self._total
        if each * count > max(_MOST_TRIALS, _MOST_TRIALS_EACH * count):
            return self._descend(count, rng)
        if len(slots := self._try(count + sqrt(count), each, rng)) < count:  # about one time in eight
            slots = np.concatenate([slots, self._try(2 * (count - len(slots)) + 8, each, rng)])
        if len(slots) >= count:
            return slots[:count]
        self._due = 0
        return np.concatenate([slots, self._descend(count - len(slots), rng)])

    def survey(self) -> list[float]:
        """Besides the weights, all that decides which slots random numbers lead to."""
        return [self._ceiling, self._total, self._due]

    def resume(self, survey: list[float]) -> None:
        self._ceiling, self._total, self._due = max(survey[0], float(self.weights.max())), survey[1], int(survey[2])

    def locate(self, shares: np.ndarray, *below: np.ndarray) -> np.ndarray:
        """The slots at these shares of the total, then at the next shares of the nodes found, and so on down."""
        stops = self._running()
        slots = stops[:-1].searchsorted(shares * stops[-1], "right")
        for level, shares in zip(self._sums.levels()[-2::-1], below, strict=True):
            stops = _RUNNING.dot(level.reshape(-1, FAN).take(slots, 0).T)
            passed = (stops[:-1] <= shares * stops[-1]).view(np.uint8)
            slots = (slots << _BITS) + np.add.reduce(passed, 0, np.uint8)
        return slots

    def _try(self, count: float, each: float, rng: np.random.Generator) -> np.ndarray:
        """Return about `count` slots: of `each` times as many random ones, those that reach a random height."""
        places = rng.random(int(count * each) + 1)
        places *= float(self.used)
        whole = np.floor(places)
        slots = whole.astype(np.int64)
        places -= whole  # the fraction is a fresh share
        places *= self._ceiling
        return slots.compress(self.weights.take(slots, 0, None, "clip") > places)

    def _descend(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if not self.total():
            return np.zeros(0, np.int64)
        depth = len(self._sums.levels())
        slots = self.locate(*rng.random((depth, count)))
        while missing := count - np.count_nonzero(weights := self.weights.take(slots)):  # rounding can step past a slot
            slots[weights == 0] = self.locate(*rng.random((depth, missing)))
        return slots

    def _running(self) -> np.ndarray:
        if self._stops is None:
            self._stops = self._sums.levels()[-1].cumsum()
        return self._stops


class _Levels:
    """A wide tree, brought up to date only when it is asked for. Nodes are redone from their children: none drifts."""

    def __init__(self, weights: np.ndarray, combine: Callable[[np.ndarray], np.ndarray]):
        """`combine` turns a row of children for each node into the nodes."""
        self._weights, self._combine = weights, combine
        self._levels: list[np.ndarray] = []
        self._changed: list[np.ndarray] = []
        self._backlog = 0

    def note(self, slots: np.ndarray) -> None:
        if self._levels:
            self._changed.append(slots)
            self._backlog += len(slots) + FAN
            if self._backlog > max(_TOP, len(self._weights) // (4 * FAN)):  # it is as quick to work them all out again
                self._levels, self._changed, self._backlog = [], [], 0

    def levels(self) -> list[np.ndarray]:
        """From the weights up."""
        if not self._levels:
            levels = [self._weights]
            while len(levels[-1]) > _TOP:
                levels.append(self._combine(levels[-1].reshape(-1, FAN)))
            self._levels = levels
        elif self._changed:
            slots = self._changed[0] if len(self._changed) == 1 else np.concatenate(self._changed)
            for children, parents in zip(self._levels, self._levels[1:], strict=False):
                slots = slots >> _BITS
                parents[slots] = self._combine(children.reshape(-1, FAN).take(slots, 0))
            self._changed, self._backlog = [], 0
        return self._levels


def _largest(families: np.ndarray) -> np.ndarray:
    """NumPy is slow along short rows, so a few are turned over first. Many are not, since that takes a copy."""
    return families.T.copy().max(0) if len(families) <= _TOP else families.max(1)
