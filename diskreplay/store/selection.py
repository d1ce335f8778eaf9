"""Which episodes a view stands for."""

from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.store.conditions import Condition, Tests, sort_conditions
from diskreplay.store.handle import Handle
from diskreplay.store.read.episode_table import CHANGES
from diskreplay.text import counted

if TYPE_CHECKING:
    from diskreplay.store.read.matches import Matches


class Selection:
    """Some of a store's episodes. Use inside `handle.read`.

    Attributes:
        segments: Holds True for the expert segment and False for the online one.
        ids: None, or the ids of the only episodes that it may have, in the view's order.
        conditions: Those of `where`. If some are on steps, it has the episodes in which a step meets them.
    """

    def __init__(
        self,
        handle: Handle,
        segments: frozenset[bool],
        ids: np.ndarray | None = None,
        conditions: tuple[Condition, ...] = (),
    ):
        self.handle = handle
        self.segments = segments
        self.ids = ids
        self.conditions = conditions
        self._matches: dict[int, Matches] = {}
        self._places = np.zeros(0, np.int64)
        self._steps = 0
        self._places_as_of = -1
        self._shown_ids: np.ndarray | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.handle, self.segments, self.ids, self.conditions)

    @property
    def is_whole_segments(self) -> bool:
        return self.ids is None and not self.conditions

    def within(self, expert: bool) -> "Selection":
        narrower = Selection(self.handle, self.segments & {expert}, self.ids, self.conditions)
        narrower._matches = self._matches  # they do not depend on the segments
        return narrower

    def listing(self, ids: np.ndarray) -> "Selection":
        return Selection(self.handle, self.segments, ids, self.conditions)

    def tests(self) -> Tests:
        return sort_conditions(self.conditions, self.handle.rows.manifest)

    def matches(self, stride: int = 1) -> "Matches | None":
        """Follows what it has of its segments, unless that is all of them. This loads the compiler."""
        from diskreplay.store.read.matches import Matches

        if self.is_whole_segments:
            return None
        if stride not in self._matches:
            self._matches[stride] = Matches(self.handle.index, self.ids, self.conditions, stride)
        return self._matches[stride]

    def places(self) -> np.ndarray:
        """Where in the index the selected episodes are that have a visible step, by their position in the view."""
        index = self.handle.index
        index.sync()
        matches = self.matches() if self.conditions else None
        if matches:
            matches.sync()
        if self._places_as_of != index.numbers[CHANGES]:
            if self.ids is None:
                places = np.arange(index.size)
            else:
                places, known = index.places_of(self.ids)
                places = places[known]
            places = places[np.where(index.expert[places], True in self.segments, False in self.segments)]
            counts = matches.count_steps(places) if matches else index.stop[places] - index.first[places]
            self._places = places[counts > 0]
            self._steps = int(counts.sum())
            self._places_as_of = index.numbers[CHANGES]
        return self._places

    def show_places(self) -> np.ndarray:
        """`places`, for columns from which the user may make a mask."""
        places = self.places()
        self._shown_ids = self.handle.index.id[places]
        return places

    def has_shifted(self) -> bool:
        """Whether it has other episodes than when it last gave columns, but as many, so that a mask seems to fit."""
        ids = self.handle.index.id[self.places()]
        return self._shown_ids is not None and len(ids) == len(self._shown_ids) and (ids != self._shown_ids).any()

    def require_whole_episodes(self, job: str) -> None:
        """Refuse a job that works on episodes, if it would take along steps that `where` has left out."""
        if not self.tests().of_steps:
            return
        index = self.handle.index
        places = self.places()
        others = int((index.stop[places] - index.first[places]).sum()) - self.count_steps()
        if others:
            raise InvalidInput(
                f"{job} takes whole episodes, and those of this view also have {counted(others, 'step')} that `where` "
                'leaves out. To take them whole, give store.select_ids(view.episodes["id"]).'
            )

    def count_steps(self) -> int:
        rows = self.handle.rows
        index = self.handle.index
        if self.is_whole_segments and not rows.edits.episodes.trims:
            return rows.count(self.segments)
        if self.is_whole_segments:
            index.sync()
            return index.count_steps(self.segments)
        self.places()
        return self._steps
