"""The compiled loop that copies rows out of maps and staging buffers, whatever their dtype."""

import numpy as np

from diskreplay.compiling import in_place, inlined
from diskreplay.storage.read.pointers import copy_bytes, fill_bytes, pointer_to, prefetch
from diskreplay.store.read.episode_table import DamagedIndex

_AHEAD = 32
"""A row that is in none of the processor's caches takes about as long to come as this many take to copy."""


WIDTH, COMMITTED, COMMITTED_ROWS, STAGED, STAGED_ROWS, POINTERS = range(6)
"""An array's *pointers*: the bytes of a row, then where its mapped rows start and how many, and so for staged ones.

No committed rows means that they are not mapped, and no staged ones that the field is newer than the staged steps.
"""
LEAVE_STAGED = -1
"""As the number of staged rows: a negative address leaves its row as it is."""
_LEAVE, _ZEROS = range(2)
"""In place of the pointer to a row."""


@in_place
def copy_rows(pointers: np.ndarray, addresses: np.ndarray, sources: np.ndarray, out: np.ndarray) -> None:
    """Copy a row for each address into the flat bytes `out`. Committed rows that are not mapped are left out.

    `sources` is room to work in. It may be the array of addresses itself.
    """
    width = pointers[WIDTH]
    committed = pointers[COMMITTED]
    committed_rows = pointers[COMMITTED_ROWS]
    staged_rows = pointers[STAGED_ROWS]
    staged_end = pointers[STAGED] + staged_rows * width
    size = len(addresses)
    assert len(out) >= size * width and len(sources) >= size

    # The processor could not foresee which rows are staged, so this loop has no branch.
    lowest = highest = 0
    for row in range(size):
        address = addresses[row]
        lowest = min(lowest, address)
        highest = max(highest, address)
        base = staged_end if address < 0 else committed
        no_row = _LEAVE if address >= 0 or staged_rows == LEAVE_STAGED else _ZEROS
        sources[row] = base + address * width if base > 0 else no_row
    if 0 < committed_rows <= highest or 0 < staged_rows < -lowest:
        raise DamagedIndex

    sources = sources[:size]
    for row in range(min(_AHEAD, size)):
        prefetch(sources[row])
        prefetch(sources[row] + width - 1)
    target = pointer_to(out)
    has_every_row = committed_rows > 0 and (staged_rows > 0 or lowest == 0)
    has_neighbours = size > 2 and sources[1] - sources[0] == width == sources[2] - sources[1]
    if not has_every_row or has_neighbours or not 4 <= width <= 128:
        _copy_stretches(sources, target, width)
    elif width >= 64:
        _copy_each(sources, target, width, 64)
    elif width >= 32:
        _copy_each(sources, target, width, 32)
    elif width >= 16:
        _copy_each(sources, target, width, 16)
    elif width >= 8:
        _copy_each(sources, target, width, 8)
    else:
        _copy_each(sources, target, width, 4)


@inlined
def _copy_each(sources: np.ndarray, target: int, width: int, piece: int) -> None:
    """A copy of a fixed size is a few instructions, and one of any other is a call. Two that overlap cover a row."""
    for row in range(len(sources)):
        _prefetch_coming(sources, row, width)
        copy_bytes(target, sources[row], piece)
        copy_bytes(target + width - piece, sources[row] + width - piece, piece)
        target += width


@inlined
def _copy_stretches(sources: np.ndarray, target: int, width: int) -> None:
    """Rows that are neighbours, as in a window, are copied in one piece."""
    size = 0
    for row in range(len(sources)):
        _prefetch_coming(sources, row, width)
        size += width
        source = sources[row]
        if source > _ZEROS and row + 1 < len(sources) and sources[row + 1] == source + width:
            continue
        if source > _ZEROS:
            copy_bytes(target, source + width - size, size)
        elif source == _ZEROS:
            fill_bytes(target, 0, size)
        target += size
        size = 0


@inlined
def _prefetch_coming(sources: np.ndarray, row: int, width: int) -> None:
    if row + _AHEAD < len(sources):
        coming = sources[np.uint64(row + _AHEAD)]
        prefetch(coming)
        prefetch(coming + width - 1)
