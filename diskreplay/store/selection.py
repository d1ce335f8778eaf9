"""Which episodes a view stands for."""

from typing import Any

import numpy as np

from diskreplay.store.handle import Handle


class Selection:
    """The episodes of a store, of one segment or both; and of those, all or a fixed list. Use inside `handle.read`."""

    def __init__(self, handle: Handle, segments: frozenset[bool], ids: np.ndarray | None = None):
        self.handle, self.segments, self.ids = handle, segments, ids
        """`segments` holds True for expert and False for online."""
        self._sorted: np.ndarray | None = None
        self._places: tuple[object, int, np.ndarray] = (None, 0, np.zeros(0, np.int64))

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.handle, self.segments, self.ids)

    def within(self, expert: bool) -> "Selection":
        return Selection(self.handle, self.segments & {expert}, self.ids)

    def ranges(self) -> list[tuple[int, int]]:
        """The visible step ids of the segments."""
        visible = self.handle.rows.visible
        return visible[None] if len(self.segments) == 2 else visible[True in self.segments] if self.segments else []

    def has(self, ids: np.ndarray, experts: np.ndarray) -> np.ndarray:
        """Whether episodes are selected, given their ids and segments."""
        chosen = np.where(experts, True in self.segments, False in self.segments) & np.ones(len(ids), bool)
        if self.ids is not None:
            if self._sorted is None:
                self._sorted = np.append(np.sort(self.ids), np.iinfo(np.int64).max)
            chosen &= self._sorted[self._sorted.searchsorted(ids)] == ids
        return chosen

    def places(self) -> np.ndarray:
        """Where in the index the selected episodes are that have a visible step, by their position in the view."""
        index = self.handle.index
        index.sync()
        if self._places[:2] != (index.generation, index.clock):
            alive = (index.stop > index.first) & np.where(index.expert, True in self.segments, False in self.segments)
            if self.ids is None:
                places = np.flatnonzero(alive)
            else:
                places, known = index.places_of(self.ids)
                places = places[known][alive[places[known]]]
            self._places = index.generation, index.clock, places
        return self._places[2]

    def count_steps(self) -> int:
        if self.ids is None:
            return sum(high - low for low, high in self.ranges())
        places, index = self.places(), self.handle.index
        return int(index.stop[places].sum() - index.first[places].sum())
