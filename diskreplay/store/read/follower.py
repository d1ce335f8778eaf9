"""What a view or a sampler remembers about each episode, and which episodes it has to look at again."""

import numpy as np

from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_table import CHANGES, LONG_AGO, SIZE, changed_place, count_changed


class Follower:
    """Take the places that have `changed`, bring their rows up to date, and then say that you have `caught_up`.

    Attributes:
        table: A row of numbers for each place in the index. It starts as zeros, and moves with its episode.
        changes: The index's count of changes when it last caught up.
    """

    def __init__(self, index: EpisodeIndex, columns: int):
        self._index = index
        self.table = np.zeros((0, columns), np.int64)
        self._ids = np.zeros(0, np.int64)
        self._size = 0
        self._moves = index.moves
        self.changes = LONG_AGO

    def changed(self) -> np.ndarray:
        """Call with the index in sync. A place may come more than once, and may have changed in no way that matters."""
        self.align()
        counters = self._index.counters
        return changed_place(counters, self.changes, np.arange(count_changed(counters, self.changes)))

    def align(self) -> None:
        """Give `table` a row for each episode, in its place of now."""
        index = self._index
        size = index.numbers[SIZE]
        if self._moves != index.moves or size > len(self._ids):
            self._lay_out(size)
        elif size > self._size:
            self._ids[self._size : size] = index.ids[self._size : size]
            self._size = size

    def caught_up(self) -> None:
        self.changes = self._index.numbers[CHANGES]

    def _lay_out(self, size: int) -> None:
        index = self._index
        ids = np.zeros(size + size // 4 + 256, np.int64)
        ids[:size] = index.id
        table = np.zeros((len(ids), self.table.shape[1]), np.int64)
        places, known = index.places_of(self._ids[: self._size])
        table[places[known]] = self.table[: self._size][known]
        self.table, self._ids, self._size, self._moves = table, ids, size, index.moves
