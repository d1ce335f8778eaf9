"""Step ids after `compact`, which closes the gaps that deleted steps leave, and yet keeps every id.

A part's spans count *packed* ids, which have no gaps. They are the real ids everywhere but in compacted parts.
"""

import numpy as np

from diskreplay.searching import shift_table, shifted
from diskreplay.storage.layers import COUNT, FIRST_ID, TARGET


class Gaps:
    """Translates between the two. Both rise together, and a packed id is never above its real one."""

    def __init__(self, records: np.ndarray):
        """`records` are the stretches of ids that differ from their packed ones, by rising id."""
        self.records = records
        real, packed, counts = records[:, FIRST_ID], records[:, TARGET], records[:, COUNT]
        self.to_real = shift_table(packed, counts, real, elsewhere=0)
        self._to_packed = shift_table(real, counts, packed, elsewhere=0)

    def real(self, packed: np.ndarray) -> np.ndarray:
        return shifted(self.to_real, packed)

    def packed(self, ids: np.ndarray) -> np.ndarray:
        """For ids of steps that are stored."""
        return shifted(self._to_packed, ids)

    def packed_if_kept(self, ids: np.ndarray) -> np.ndarray:
        """For any ids: -1 for that of a removed step, whose number now stands for another."""
        packed = self.packed(ids)
        return np.where(self.real(packed) == ids, packed, -1)
