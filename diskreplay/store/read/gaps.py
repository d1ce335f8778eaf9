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
        real, packed, counts = records[:, FIRST_ID], records[:, TARGET], records[:, COUNT]
        self._to_real = _Shifts(packed, real, counts)
        self._to_packed = _Shifts(real, packed, counts)

    def real(self, packed: np.ndarray, search: Search = plain_search) -> np.ndarray:
        return self._to_real.apply(packed, search)

    def packed(self, ids: np.ndarray, search: Search = plain_search) -> np.ndarray:
        """For ids of steps that are stored."""
        return self._to_packed.apply(ids, search)

    def packed_if_kept(self, ids: np.ndarray) -> np.ndarray:
        """For any ids: -1 for that of a removed step, whose number now stands for another."""
        packed = self.packed(ids)
        return np.where(self.real(packed) == ids, packed, -1)


class _Shifts:
    """Moves each stretch of `counts` ids from its first to its target, and leaves the ids between them as they are."""

    def __init__(self, firsts: np.ndarray, targets: np.ndarray, counts: np.ndarray):
        # Odd positions are the stretches, and even ones are what lies around them, which may be empty.
        self._starts = np.zeros(2 * len(firsts) + 1, np.int64)
        self._starts[1::2] = firsts
        self._starts[2::2] = firsts + counts
        self._shifts = np.zeros_like(self._starts)
        self._shifts[1::2] = targets - firsts

    def apply(self, ids: np.ndarray, search: Search) -> np.ndarray:
        return ids + self._shifts[search(self._starts, ids)]
