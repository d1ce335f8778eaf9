"""The compiled loop that copies rows out of maps and staging buffers, whatever their dtype."""

import numpy as np

from diskreplay.compiling import inlined, kernel
from diskreplay.storage.read.pointers import copy_bytes, fill_bytes, pointer_to, prefetch

_AHEAD = 32
"""A row that is in none of the processor's caches takes about as long to come as this many take to copy."""


class DamagedIndex(Exception):
    """A number in the index leads outside the rows of its part."""


@kernel
def copy_rows(pointers: np.ndarray, addresses: np.ndarray, out: np.ndarray) -> None:
    """Copy a row for each address into the flat bytes `out`, given an array's `RowBytes.pointers`.

    If the committed rows are not mapped, only the staged ones are filled in.
    """
    width, committed, committed_rows, staged, staged_rows = pointers
    assert len(out) == len(addresses) * width
    target = pointer_to(out)
    for row in range(min(_AHEAD, len(addresses))):
        prefetch(committed + addresses[row] * width)

    for row in range(len(addresses)):
        if row + _AHEAD < len(addresses):
            coming = committed + addresses[row + _AHEAD] * width
            prefetch(coming)
            prefetch(coming + width - 1)
        address = addresses[row]
        if 0 <= address < committed_rows:
            _copy(target + row * width, committed + address * width, width)
        elif -staged_rows <= address < 0:
            _copy(target + row * width, staged + (staged_rows + address) * width, width)
        elif address < 0 and staged_rows == 0:  # the field is newer than the staged steps
            fill_bytes(target + row * width, 0, width)
        elif address < 0 or committed_rows > 0:
            raise DamagedIndex


@inlined
def _copy(target: int, source: int, size: int) -> None:
    """A copy of a fixed size is a few instructions, and one of any other is a call. Two that overlap cover a row."""
    if size > 128 or size < 4:
        copy_bytes(target, source, size)
    elif size >= 64:
        _copy_ends(target, source, size, 64)
    elif size >= 32:
        _copy_ends(target, source, size, 32)
    elif size >= 16:
        _copy_ends(target, source, size, 16)
    elif size >= 8:
        _copy_ends(target, source, size, 8)
    else:
        _copy_ends(target, source, size, 4)


@inlined
def _copy_ends(target: int, source: int, size: int, piece: int) -> None:
    copy_bytes(target, source, piece)
    copy_bytes(target + size - piece, source + size - piece, piece)


@kernel
def copy_arrays(
    table: np.ndarray, rows: np.ndarray, observations: np.ndarray, next_observations: np.ndarray, out: np.ndarray
) -> None:
    """`copy_rows` for several arrays. Each row of `table` has one's pointers, its kind of address and its start."""
    for array in table:
        kind = array[-2]
        addresses = rows if kind == 0 else observations if kind == 1 else next_observations
        copy_rows(array[:-2], addresses, out[array[-1] : array[-1] + len(addresses) * array[0]])
