"""What a view or a sampler remembers about each episode, and which episodes it has to look at again."""

import numpy as np

from diskreplay.store.read.compiled_table import changed_since
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_table import CHANGES, LONG_AGO


class Follower:
    """Take the places that have `changed`, bring their rows up to date, and then say that you have `caught_up`.

    Attributes:
        table: A row of numbers for each place in the index. It starts as zeros, and moves with its episode.
    """

    def __init__(self, index: EpisodeIndex, columns: int):
        self._index = index
        self.table = np.zeros((0, columns), np.int64)
        self._ids = np.zeros(0, np.int64)
        self._size = 0
        self._moves = index.moves
        self._changes = LONG_AGO

    def changed(self) -> np.ndarray:
        """Call with the index in sync. A place may come more than once, and may have changed in no way that matters."""
        index = self._index
        size = index.size
        if self._moves != index.moves or size > len(self._ids):
            self._lay_out(size)
        elif size > self._size:
            self._ids[self._size : size] = index.ids[self._size : size]
            self._size = size
        return changed_since(index.counters, self._changes)

    def caught_up(self) -> None:
        self._changes = self._index.numbers[CHANGES]

    def _lay_out(self, size: int) -> None:
        index = self._index
        ids = np.zeros(size + size // 4 + 256, np.int64)
        ids[:size] = index.id
        table = np.zeros((len(ids), self.table.shape[1]), np.int64)
        places, known = index.places_of(self._ids[: self._size])
        table[places[known]] = self.table[: self._size][known]
        self.table, self._ids, self._size, self._moves = table, ids, size, index.moves
