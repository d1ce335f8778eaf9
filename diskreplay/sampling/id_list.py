"""A sorted list of ids that mostly grows at its end, and of which only those in some ranges count."""

import numpy as np

from diskreplay.compiling import kernel
from diskreplay.storage.read.searching import last_at_most
from diskreplay.store.read import spill
from diskreplay.store.read.rows import Ranges


class IdList:
    def __init__(self) -> None:
        self._table = spill.zeros((1, 0))
        self._ids = self._table[0]
        self.show([])

    def add(self, ids: np.ndarray) -> None:
        """None of them may be in the list."""
        if not len(ids):
            return
        size = len(self._ids)
        self._table = spill.with_room(self._table, size, size + len(ids))
        self._ids = self._table[0, : size + len(ids)]
        _merge(self._ids, size, np.sort(ids))

    def remove(self, ids: np.ndarray) -> None:
        self._keep(self._ids[~np.isin(self._ids, ids)])

    def show(self, visible: Ranges) -> int:
        """Let only the ids in these ranges count, and return how many they are. The others never come back."""
        self._edges = np.array(visible, np.int64).reshape(-1, 2)
        self._starts, self._totals = _find_ranges(self._ids, self._edges)
        count = self._totals.item(-1)
        if len(self._ids) > 2 * count + 1024:
            self._keep(self.pick(np.arange(count)))
            return self.show(visible)
        return count

    def pick(self, numbers: np.ndarray) -> np.ndarray:
        """The ids with these numbers among those that count."""
        return _pick(self._ids, self._starts, self._totals, numbers)

    def _keep(self, ids: np.ndarray) -> None:
        self._ids = self._table[0, : len(ids)]
        self._ids[:] = ids


@kernel
def _merge(ids: np.ndarray, size: int, new: np.ndarray) -> None:
    """Merge from the back, which moves only the ids that come after a new one."""
    old = size - 1
    for position in range(len(new) - 1, -1, -1):
        while old >= 0 and ids[old] > new[position]:
            ids[old + position + 1] = ids[old]
            old -= 1
        ids[old + position + 1] = new[position]


@kernel
def _find_ranges(ids: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each range starts in the list, and how many ids the ranges before it hold. The last total is of all."""
    starts = np.empty(len(edges), np.int64)
    totals = np.zeros(len(edges) + 1, np.int64)
    for position in range(len(edges)):
        starts[position] = np.searchsorted(ids, edges[position, 0])
        totals[position + 1] = totals[position] + np.searchsorted(ids, edges[position, 1]) - starts[position]
    return starts, totals


@kernel
def _pick(ids: np.ndarray, starts: np.ndarray, totals: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    picked = np.empty(len(numbers), np.int64)
    for item in range(len(numbers)):
        position = last_at_most(totals[:-1], numbers[item])
        picked[item] = ids[starts[position] + numbers[item] - totals[position]]
    return picked
