"""Step ids after `compact`, which closes the gaps that deleted steps leave, and yet keeps every id.

A part's spans count *packed* ids, which have no gaps. They are the real ids everywhere but in compacted parts.
"""

from collections.abc import Callable

import numpy as np

from diskreplay.storage.layers import COUNT, FIRST_ID, TARGET

Search = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""For sorted values and some ids: the position of the last value that is at most each id, or 0 if none is."""


def plain_search(values: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """For the reads that must not load the compiler."""
    return np.maximum(values.searchsorted(ids, "right") - 1, 0)


class Gaps:
    """Translates between the two. Both rise together, and a packed id is never above its real one."""

    def __init__(self, records: np.ndarray):
        """`records` are the stretches of ids that differ from their packed ones, by rising id."""
        self.records = records
        self._real = records[:, FIRST_ID].copy()
        self._packed = records[:, TARGET].copy()
        self._counts = records[:, COUNT].copy()

    def real(self, packed: np.ndarray, search: Search = plain_search) -> np.ndarray:
        return self._moved(packed, self._packed, self._real, search)

    def packed(self, ids: np.ndarray, search: Search = plain_search) -> np.ndarray:
        """For ids of steps that are stored."""
        return self._moved(ids, self._real, self._packed, search)

    def packed_if_kept(self, ids: np.ndarray) -> np.ndarray:
        """For any ids: -1 for that of a removed step, whose number now stands for another."""
        packed = self.packed(ids)
        return np.where(self.real(packed) == ids, packed, -1)

    def _moved(self, ids: np.ndarray, firsts: np.ndarray, targets: np.ndarray, search: Search) -> np.ndarray:
        stretches = search(firsts, ids)
        offsets = ids - firsts[stretches]
        is_inside = (offsets >= 0) & (offsets < self._counts[stretches])
        return np.where(is_inside, targets[stretches] + offsets, ids)
