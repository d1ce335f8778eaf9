"""Which online steps go first: those of the oldest commit, in the order they were added."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from diskreplay.storage.backend import Backend
from diskreplay.storage.manifest import SPACES, Manifest, Part
from diskreplay.storage.records import COMMITS, TICKET

_COMMITS_AT_ONCE = 256


class _Share(NamedTuple):
    """One part's share of a commit. These sort from the oldest to the newest."""

    ticket: int
    part: int
    number: int
    next_start: dict[str, int]
    """For each space, the first row that the part keeps once this commit is gone."""


class Eviction:
    """Walks a manifest's online steps from the oldest on. The cost follows the commits passed, not the steps."""

    def __init__(self, backend: Backend, manifest: Manifest):
        parts = [part for part in manifest.parts.values() if not part.expert]
        self.floors = {part.number: part.floor for part in parts}
        self.starts = {part.number: part.start for part in parts}
        self._left = sum(part.visible for part in parts)
        self._commits = heapq.merge(*(_commits(backend, part) for part in parts if part.visible))
        self._oldest: _Share | None = None

    def next_to_go(self) -> tuple[int, int] | None:
        """The part that has the oldest step, and how many of its steps go in a row. None if no step is left."""
        if not self._left:
            return None
        self._oldest = self._oldest or next(self._commits)
        return self._oldest.part, self._oldest.next_start["steps"] - self.floors[self._oldest.part]

    def keep(self, count: int) -> set[int]:
        """Evict until at most `count` steps are left. Return the parts that lost some."""
        touched = set()
        while self._left > count and (next_to_go := self.next_to_go()):
            assert self._oldest
            part, in_a_row = next_to_go
            gone = min(self._left - count, in_a_row)
            self.floors[part] += gone
            self._left -= gone
            touched.add(part)
            if gone == in_a_row:
                self.starts[part] = self._oldest.next_start
                self._oldest = None
        return touched


def evict(backend: Backend, manifest: Manifest) -> None:
    """Hide the steps of `manifest` that are over its capacity."""
    if manifest.capacity:
        eviction = Eviction(backend, manifest)
        for number in eviction.keep(manifest.capacity):
            manifest.parts[number] = _starting_at(
                manifest.parts[number], eviction.floors[number], eviction.starts[number]
            )


def emptied(part: Part) -> Part:
    return _starting_at(part, part.stop["steps"], _end_of(part))


def _starting_at(part: Part, floor: int, start: dict[str, int]) -> Part:
    spans_gone = sum(span.step <= start["steps"] for span in part.spans[1:])
    return replace(part, floor=floor, start=start, spans=part.spans[spans_gone:])


def _end_of(part: Part) -> dict[str, int]:
    """The last observation is kept, since the writer's next run may start on it."""
    return {**part.stop, "observations": max(part.stop["observations"] - 1, 0)}


def _commits(backend: Backend, part: Part) -> Iterator[_Share]:
    """A commit's record says where it starts, so the next record says what is kept without it."""
    stop = part.stop["commits"]
    for first in range(part.start["commits"], stop, _COMMITS_AT_ONCE):
        records = backend.read_rows(part, COMMITS, range(first, min(first + _COMMITS_AT_ONCE + 1, stop))).tolist()
        next_starts = [dict(zip(SPACES, record, strict=False)) for record in records[1:]] + [_end_of(part)]
        for offset, record in enumerate(records[:_COMMITS_AT_ONCE]):
            yield _Share(record[TICKET] + part.ticket_offset, part.number, first + offset, next_starts[offset])
