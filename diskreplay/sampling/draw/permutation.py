"""A seeded shuffle of any number of items, in bounded memory."""

import numpy as np

_LISTED = 1 << 20
_ROUNDS = 6


class Permutation:
    """A small one is listed. A big one is a Feistel network, applied again wherever it lands out of range."""

    def __init__(self, size: int, seed: list[int]):
        rng = np.random.default_rng(seed)
        self._size, self._half = size, np.uint64(((size - 1).bit_length() + 1) // 2)
        self._listed = rng.permutation(size) if size <= _LISTED else None
        self._keys = rng.integers(1 << 64, size=_ROUNDS, dtype=np.uint64)

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        if self._listed is not None:
            return self._listed[positions]
        values = self._scramble(positions.astype(np.uint64))
        while len(outside := np.flatnonzero(values >= self._size)):
            values[outside] = self._scramble(values[outside])
        return values.astype(np.int64)

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        half, spare = self._half, np.uint64(64) - self._half
        left, right = values >> half, values << spare >> spare
        for key in self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ mixed >> spare
        return left << half | right
