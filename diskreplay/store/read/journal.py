"""The ids that edits have touched, so that whatever follows a store can catch up at the cost of the change."""

from collections.abc import Sequence

import numpy as np

_MOST_IDS = 1 << 20
_MOST_NOTES = 1 << 12


class Journal:
    """Remembers the latest changes only.

    Attributes:
        position: Counts the changes. A follower keeps it, and asks what has happened `since`.
    """

    def __init__(self) -> None:
        self.position = 0
        self._notes: list[np.ndarray] = []
        self._size = 0

    def note(self, ids: Sequence[int] | np.ndarray) -> None:
        if not len(ids):
            return
        self._notes.append(np.array(ids, np.int64))
        self._size += len(ids)
        self.position += 1
        if self._size > _MOST_IDS or len(self._notes) > _MOST_NOTES:
            self._notes = self._notes[(len(self._notes) + 1) // 2 :]
            self._size = sum(map(len, self._notes))

    def note_all(self) -> None:
        """Note that anything may have changed."""
        self._notes = []
        self._size = 0
        self.position += 1

    def since(self, position: int) -> np.ndarray | None:
        """The distinct ids, in rising order. None if that is too long ago, and the follower must start over."""
        count = self.position - position
        if count > len(self._notes):
            return None
        return np.unique(np.concatenate([np.zeros(0, np.int64), *self._notes[len(self._notes) - count :]]))
