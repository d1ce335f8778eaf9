"""Which episodes a view stands for."""

from collections.abc import Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from diskreplay.block import spliced
from diskreplay.errors import InvalidInput
from diskreplay.store.conditions import Condition, Tests, sort_conditions
from diskreplay.store.handle import Handle
from diskreplay.store.read.episode_table import CHANGES, LONG_AGO, changed_place, count_changed
from diskreplay.store.stamps import Stamp, stamps_of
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
        self._steps: int | None = None
        self._places_as_of = LONG_AGO
        self._last_shown: dict[frozenset[bool], Stamp] = {}
        """By segments, since each use of `view.online` makes another selection."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.handle, self.segments, self.ids, self.conditions)

    @property
    def is_whole_segments(self) -> bool:
        return self.ids is None and not self.conditions

    @cached_property
    def definition(self) -> tuple[Hashable, ...]:
        """Equal for selections that were made alike."""
        return tuple(sorted(self.segments)), None if self.ids is None else _digest(self.ids), self.conditions

    def within(self, expert: bool) -> "Selection":
        narrower = Selection(self.handle, self.segments & {expert}, self.ids, self.conditions)
        narrower._matches = self._matches  # they do not depend on the segments
        narrower._last_shown = self._last_shown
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
        if self.conditions and (matches := self.matches()):
            matches.sync()
        as_of = self._places_as_of
        if as_of == index.numbers[CHANGES]:
            return self._places
        self._places_as_of = LONG_AGO  # if this is interrupted, the next call starts over
        count = count_changed(index.counters, as_of)
        if self.ids is not None:
            places, known = index.places_of(self.ids)
            self._places = places[known][self._count_each(places[known]) > 0]
        elif count >= index.size:
            self._places = np.flatnonzero(self._count_each(np.arange(index.size)))
        else:
            self._follow(np.unique(changed_place(index.counters, as_of, np.arange(count))))
        self._steps = None
        self._places_as_of = index.numbers[CHANGES]
        return self._places

    def _follow(self, changed: np.ndarray) -> None:
        """Look again at only these places, so that editing episodes one by one does not go through all each time."""
        positions = self._places.searchsorted(changed)
        was_in = self._places.searchsorted(changed, "right") > positions
        is_in = self._count_each(changed) > 0
        is_new = is_in & ~was_in
        self._places = spliced(self._places, positions[was_in & ~is_in], positions[is_new], changed[is_new])

    def _count_each(self, places: np.ndarray) -> np.ndarray:
        """How many of each episode's steps are selected, if its id is."""
        index = self.handle.index
        matches = self.matches() if self.conditions else None
        is_in_segment = np.where(index.expert[places], True in self.segments, False in self.segments)
        return is_in_segment * (matches.count_steps(places) if matches else index.stop[places] - index.first[places])

    def stamp_for_columns(self) -> Stamp:
        """The stamp of the columns that are being read, from which the user may make a mask."""
        self._last_shown[self.segments] = self._stamp()
        return self._last_shown[self.segments]

    def is_stale(self, mask: object) -> bool:
        """Whether a mask seems to fit, but is of other episodes. Without stamps, it counts as of the last columns."""
        now = self._stamp()
        stamps = stamps_of(mask) or [self._last_shown.get(self.segments, now)]
        return any(stamp.is_outdated_by(now) for stamp in stamps)

    def _stamp(self) -> Stamp:
        places = self.places()
        return Stamp((self.handle.uid, self.definition), len(places), _digest(self.handle.index.id[places]))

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
        places = self.places()
        if self._steps is None:
            self._steps = int(self._count_each(places).sum())
        return self._steps


def _digest(ids: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(ids.tobytes())
