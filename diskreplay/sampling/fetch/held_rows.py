"""Copies of some ranges of one column's rows, from which a batch takes its own."""

import threading
from collections.abc import Callable

import numpy as np

from diskreplay.compiling import in_place
from diskreplay.searching import last_at_most
from diskreplay.storage.manifest import Field
from diskreplay.storage.read.pointers import copy_bytes, pointer_to

_START, _STOP, _POINTER, _REACH = range(4)
"""The reach is the greatest stop up to that range. Ranges may overlap, since a stretch can be there twice."""


class HeldRows:
    """Any thread may bring rows or take them away."""

    def __init__(self, row: Field):
        self._row = row
        self._lock = threading.Lock()
        self._expected: set[object] = set()
        self._held: tuple[np.ndarray, dict[object, np.ndarray]] = (np.zeros((4, 1), np.int64), {})
        """The ranges, sorted by start after an empty one, and the rows that they point into. Both are only replaced."""

    def expect(self, starts: np.ndarray, counts: np.ndarray) -> tuple[Callable[[np.ndarray], None], Callable[[], None]]:
        """Return the call that takes the rows of these sorted ranges, and the one that drops them again."""
        name = object()
        self._expected.add(name)

        def arrive(rows: np.ndarray) -> None:
            pointers = rows.ctypes.data + (counts.cumsum() - counts) * self._row.nbytes
            new = [starts, starts + counts, pointers, starts + counts]
            with self._lock:
                ranges, copies = self._held
                if name in self._expected:
                    ranges = np.insert(ranges, ranges[_START].searchsorted(starts, "right"), new, axis=1)
                    self._held = _with_reach(ranges), copies | {name: rows}

        def drop() -> None:
            with self._lock:
                self._expected.discard(name)
                ranges, copies = self._held
                if name in copies:
                    copies = copies.copy()
                    rows = copies.pop(name)
                    into = ranges[_POINTER] - rows.ctypes.data
                    self._held = _with_reach(ranges.compress((into < 0) | (into >= rows.nbytes), axis=1)), copies

        return arrive, drop

    def take(self, addresses: np.ndarray, read: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A fresh array with a row for each address. Those that are not here are left to `read`."""
        values = np.empty((len(addresses), *self._row.shape), self._row.dtype)
        missing = np.empty(len(addresses), np.int64)
        ranges, _copies = self._held  # the name keeps them alive
        count = _copy_held(ranges, addresses, self._row.nbytes, values.reshape(-1).view(np.uint8), missing)
        if count:
            values[missing[:count]] = read(addresses[missing[:count]])
        return values


def _with_reach(ranges: np.ndarray) -> np.ndarray:
    ranges[_REACH] = np.maximum.accumulate(ranges[_STOP])
    return np.ascontiguousarray(ranges)


@in_place
def _copy_held(ranges: np.ndarray, addresses: np.ndarray, width: int, out: np.ndarray, missing: np.ndarray) -> int:
    """List the positions of the rows that are not held in `missing`, and return how many they are."""
    count = 0
    for row, address in enumerate(addresses):
        held = last_at_most(ranges[_START], address)
        while ranges[_STOP, held] <= address < ranges[_REACH, held]:
            held -= 1
        if ranges[_START, held] <= address < ranges[_STOP, held]:
            source = ranges[_POINTER, held] + (address - ranges[_START, held]) * width
            copy_bytes(pointer_to(out) + row * width, source, width)
        else:
            missing[count] = row
            count += 1
    return count
