"""Draw slots in proportion to their weights, down a tree of sums."""

import numpy as np

from diskreplay.compiling import kernel
from diskreplay.sampling.draw.randomness import RandomSource, next_double
from diskreplay.storage.read.pointers import pointer_to, prefetch

FAN = 8
"""How many children a node has. They are a *family*, whose sums fill one line of the processor's cache."""


class SumTree:
    """A node is always worked out afresh from its children, so that no rounding error builds up.

    Attributes:
        weights: Those of the slots. For reading only.
        arrays: What the compiled loops take: the nodes' sums, a family in each row; the largest weight under each
            node above the slots, laid out alike; and the row at which each level starts, from the slots up.
    """

    def __init__(self, slots: int):
        families = [_families_for(max(slots, 1))]
        while families[-1] > 1:
            families.append(_families_for(families[-1]))
        families.append(1)  # the root has a family to itself
        self._sums = np.zeros((sum(families), FAN))
        self._peaks = np.zeros((sum(families[1:]), FAN))
        self.arrays = (self._sums, self._peaks, np.cumsum([0, *families]))
        self.weights = self._sums[: families[0]].reshape(-1)

    def total(self) -> float:
        return self._sums.item(-FAN)

    def peak(self) -> float:
        return self._peaks.item(-FAN)

    def assign(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[slots] = weights
        update_ancestors(*self.arrays, slots)

    def draw(self, count: int, source: RandomSource) -> np.ndarray:
        """A slot of weight zero is never returned, and so none at all if the total is zero."""
        slots = np.empty(count if self._sums.item(-FAN) else 0, np.int64)
        _draw(*source, self._sums, self.arrays[2], slots)
        return slots


def _families_for(nodes: int) -> int:
    return -(-nodes // FAN)


@kernel
def update_ancestors(sums: np.ndarray, peaks: np.ndarray, starts: np.ndarray, slots: np.ndarray) -> None:
    """Call after changing the weights of these slots."""
    changed = slots // FAN
    for level in range(len(starts) - 2):
        # Near the root, there are fewer families than changes.
        families = starts[level + 1] - starts[level]
        if families <= len(changed):
            changed = np.arange(families)
        largest = sums if level == 0 else peaks
        first_largest = 0 if level == 0 else starts[level] - starts[1]

        for item in range(len(changed)):
            family = changed[item]
            row = np.uint64(starts[level] + family)
            row_of_largest = np.uint64(first_largest + family)
            total = 0.0
            peak = 0.0
            for child in range(FAN):
                total += sums[row, child]
                peak = largest[row_of_largest, child] if largest[row_of_largest, child] > peak else peak
            parent = starts[level + 1] + family // FAN
            sums[parent, family % FAN] = total
            peaks[parent - starts[1], family % FAN] = peak
            changed[item] = family // FAN


@kernel
def _draw(function: int, state: int, sums: np.ndarray, starts: np.ndarray, slots: np.ndarray) -> None:
    targets = np.empty(len(slots))
    for item in range(len(slots)):
        targets[item] = next_double(function, state) * sums[-1, 0]
    for item, slot in enumerate(descend(sums, starts, targets)):
        slots[item] = slot


@kernel
def descend(sums: np.ndarray, starts: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The slots at which the running total of the weights passes these targets.

    All targets go down a level together, so that the processor can wait for several cache misses at once.
    """
    nodes = np.zeros(len(targets), np.int64)
    zero_or_one = np.arange(2.0)  # the compiler would turn a product with a flag back into an `if`
    first_sum = pointer_to(sums)
    for level in range(len(starts) - 3, -1, -1):
        first_row = starts[level]
        first_row_below = starts[max(level - 1, 0)]
        for item in range(len(targets)):
            row = np.uint64(first_row + nodes[item])
            target = targets[item]

            # Halve the family three times, with arithmetic in place of an `if`, which would be guessed wrong.
            half = (sums[row, 0] + sums[row, 1]) + (sums[row, 2] + sums[row, 3])
            passes = target >= half
            target -= half * zero_or_one[np.uint64(passes)]
            child = 4 * passes
            half = sums[row, np.uint64(child)] + sums[row, np.uint64(child + 1)]
            passes = target >= half
            target -= half * zero_or_one[np.uint64(passes)]
            child += 2 * passes
            half = sums[row, np.uint64(child)]
            passes = target >= half
            target -= half * zero_or_one[np.uint64(passes)]
            child += passes

            if sums[row, np.uint64(child)] <= 0:  # rounding has led past the last child that weighs anything
                while child > 0 and sums[row, child] <= 0:
                    child -= 1
                target = np.inf
            nodes[item] = nodes[item] * FAN + child
            targets[item] = target
            prefetch(first_sum + (first_row_below + nodes[item]) * FAN * 8)
    return nodes
