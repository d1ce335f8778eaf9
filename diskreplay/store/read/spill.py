"""Working arrays that move to a temporary file once they outgrow the heap."""

import os
import tempfile
from math import prod
from pathlib import Path

import numpy as np

from diskreplay.storage import disk

HEAP_BYTES = 64 << 20


def zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Return int64 zeros. A big array lives in an unnamed temporary file, so the system can page it out."""
    size = 8 * prod(shape)
    if size <= HEAP_BYTES:
        return np.zeros(shape, np.int64)
    advice = "The episode index needs room there. Free some, or point TMPDIR elsewhere."
    with disk.blaming(Path(tempfile.gettempdir()), advice), tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)  # a full disk is then an error here, and not a signal later
        return np.asarray(np.memmap(file, np.int64, "r+", shape=shape))


def with_room(table: np.ndarray, used: int, needed: int) -> np.ndarray:
    """Return `table`, or a longer one with its first `used` rows, so that there are at least `needed`."""
    if needed <= len(table):
        return table
    longer = zeros((max(needed, used * 3 // 2, 256), *table.shape[1:]))
    longer[:used] = table[:used]
    return longer
