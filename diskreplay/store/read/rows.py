"""One handle's picture of a store: which steps are visible, committed or staged, and the rows at their addresses."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from diskreplay.errors import CorruptStore
from diskreplay.searching import last_at_most, shifted
from diskreplay.storage import disk
from diskreplay.storage.backend import Backend
from diskreplay.storage.layers import NO_LIMIT
from diskreplay.storage.manifest import Manifest
from diskreplay.storage.messages import damaged
from diskreplay.storage.read.snapshot import Snapshot
from diskreplay.storage.records import ORDER, PLACE, RUN_MASK, RUNS
from diskreplay.store.eviction import Eviction
from diskreplay.store.read.edits import Edits, StagedEdit
from diskreplay.store.read.overlays import read_through
from diskreplay.store.read.spans import ids_by_address, span_table
from diskreplay.store.staging.buffer import COUNT, Buffer
from diskreplay.tree import Key

Ranges = list[tuple[int, int]]
"""Sorted ranges of step ids, each from its first id up to but not including its second."""

ReadRows = Callable[[Key | str, np.ndarray], np.ndarray]
"""Gives the rows of a field or an index array at some addresses."""


class Rows:
    """Call `sync` before reading. Addresses hold until the handle's lock is released."""

    _seen_buffers: tuple[Buffer, ...] | None
    _empty_buffers: list[Buffer]
    """Those that had no step when they were last seen."""

    def __init__(self, backend: Backend):
        self.backend = backend
        self.buffers: tuple[Buffer, ...] = ()
        """The writer's buffers, each part's in the order they were filled."""
        self.staged_edits: tuple[StagedEdit, ...] = ()
        """The writer's edits that the manifest may not have yet, oldest first."""
        self.edits = Edits(backend)
        self.amend: Callable[[Manifest], Manifest] = lambda manifest: manifest
        """Adds what an open transaction has written to each manifest that is read."""
        self.layout = 0
        """Goes up at each commit or edit, which may move any row to another address."""
        self.resets = 0
        """Goes up at each `reset`, after which steps that were visible may have been undone."""
        self._id_limit = 0
        """No step of an earlier layout had an id as high as this."""
        self.known_strings: dict[int, str] = {}
        """Strings of text fields that were read lately, by their hashes."""
        self.reset()

    def reset(self) -> None:
        """Let go of every map and file. The next `sync` starts afresh."""
        self.loaded = False
        self.resets += 1
        self.manifest = Manifest()
        self.snapshot = Snapshot(self.backend)
        self.edits.reset()
        self._forget_layout()

    def load(self) -> None:
        """Move to the latest commit."""
        with disk.blaming(self.backend.path, "Check the path and its permissions."):
            self.adopt(self.amend(self.backend.read()))

    def adopt(self, manifest: Manifest) -> None:
        """Move to `manifest`, mapping its new chunks first. If they were evicted meanwhile, move to a later one."""
        self._forget_layout()
        while True:
            if manifest.rewinds != self.manifest.rewinds:
                self.reset()
            try:
                self.edits.move_to(manifest)
                self.snapshot.move_to(manifest)
                break
            except CorruptStore:
                if self.backend.is_current(manifest):
                    raise
                manifest = self.amend(self.backend.read())
        self.manifest = manifest
        self.loaded = True

    def stage_edits(self, edits: tuple[StagedEdit, ...]) -> None:
        if edits is not self.staged_edits:
            self._forget_layout()
            self.staged_edits = edits

    def note_lanes(self) -> None:
        """Call when a buffer has got lanes, after which its steps may lie in another order than they were added in."""
        self._seen_buffers = None

    def note_update(self, arrays: Collection[str], ids: np.ndarray) -> None:
        """Call when these steps have got new staged values."""
        for array in self.edits.updates.keys() & arrays:
            self.edits.updates[array].note(ids)

    def sync(self) -> None:
        """Bring the spans up to date with the manifest and the buffers. Most adds leave nothing to do here."""
        if not self.loaded:
            self.load()
        if self.buffers is self._seen_buffers:
            for buffer in self._empty_buffers:
                if buffer.numbers[COUNT]:
                    break
            else:
                return
        self._seen_buffers = None  # if this is interrupted, the next call starts over
        self._empty_buffers = [buffer for buffer in self.buffers if not buffer.count]
        self._lay_out()
        self._seen_buffers = self.buffers

    def count(self, segments: Collection[bool]) -> int:
        """How many steps of these segments are not evicted. Some may be deleted."""
        self.follow_adds()
        return sum(self._visible[expert] for expert in segments)

    def ranges(self, segments: Collection[bool]) -> Ranges:
        """The ids of these segments that are not evicted. They include those of deleted steps, and of removed ones."""
        self.follow_adds()
        lows = self._lows
        highs = self._highs
        if self.edits.gaps is not None:
            is_empty = lows == highs
            lows = self.real_ids(lows)
            highs = np.where(is_empty, lows, self.real_ids(highs - 1) + 1)
        ranges: Ranges = []
        for expert, low, high in zip(self._experts, lows.tolist(), highs.tolist(), strict=True):
            if expert not in segments or low == high:
                continue
            if ranges and ranges[-1][1] == low:
                ranges[-1] = ranges[-1][0], high
            else:
                ranges.append((low, high))
        return ranges

    def highest_id(self) -> int:
        """No step that this handle has seen has had a higher id."""
        self.follow_adds()
        return max(self._id_limit - 1, int(self.real_ids(self._highs - 1).max(initial=-1)))

    def is_visible(self, ids: np.ndarray) -> np.ndarray:
        """Whether these steps are stored and not evicted. The table of episodes tells whether they are deleted."""
        self.follow_adds()
        if not len(self.spans):
            return np.zeros(len(ids), bool)
        if self.edits.gaps is not None:
            ids = self.edits.gaps.packed_if_kept(ids)
        spans = last_at_most(self.spans["first_id"], ids)
        return (self._lows[spans] <= ids) & (ids < self._highs[spans])

    def packed_ids(self, ids: np.ndarray) -> np.ndarray:
        """The numbers by which the spans know these stored steps."""
        return ids if self.edits.gaps is None else self.edits.gaps.packed(ids)

    def real_ids(self, packed_ids: np.ndarray) -> np.ndarray:
        return packed_ids if self.edits.gaps is None else self.edits.gaps.real(packed_ids)

    def ids_at(self, addresses: np.ndarray, read: ReadRows) -> np.ndarray:
        """The ids of the steps at these addresses. An address that holds no step gets a negative one."""
        if self.reordered:
            addresses = addresses + read(PLACE, addresses)
        return self.real_ids(shifted(self.ids_by_address, addresses))

    def records(self, runs: np.ndarray) -> np.ndarray:
        """Read the records of runs, each of which is named by its part and its number there."""
        spans = self.spans[self.spans["first_run"].argsort()]
        offsets = spans["run_offset"][last_at_most(spans["first_run"], runs)]
        return self.scan(RUNS, (runs & RUN_MASK) + offsets)

    def scan(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        """Read a fresh row of a field or an index array for each address, where they mostly count up."""
        if key in self.edits.overlays:
            return self.read_edited(key, addresses, self._scan_stored, in_order=True)
        return self._scan_stored(key, addresses)

    def read_edited(self, key: Key | str, addresses: np.ndarray, read_stored: ReadRows, in_order: bool) -> np.ndarray:
        """Read a field that has overlays. `read_stored` reads any array as the parts hold it."""
        flat = addresses.ravel()
        ids = self.ids_at(flat, read_stored)
        values = read_through(self.edits.overlays[key], ids, lambda left: read_stored(key, flat[left]), in_order)
        return values.reshape(addresses.shape + values.shape[1:])

    def _scan_stored(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        staged = np.flatnonzero(addresses < 0)
        if len(staged) == len(addresses) and key in self.staged_arrays:  # as when a view tests a step just added
            return self.staged_arrays[key].take(addresses, 0)
        rows = self.snapshot.columns[key].scan(addresses)
        if len(staged) and key in self.staged_arrays:
            rows[staged] = self.staged_arrays[key].take(addresses[staged], 0)
        return rows

    def _forget_layout(self) -> None:
        self._seen_buffers = None
        self._empty_buffers = []
        self.staged_arrays: dict[Key | str, np.ndarray] = {}
        self.staged: list[Buffer] = []
        """The buffers that hold steps which the manifest does not."""

    def _lay_out(self) -> None:
        """Make the table of spans, and work out all else that holds until the next commit."""
        parts = self.manifest.parts
        self.layout += 1
        self.staged = [
            buffer for buffer in self.buffers if buffer.count and buffer.first_step >= parts[buffer.part].stop["steps"]
        ]
        self.staged_arrays = self.staged[0].arena.arrays_as_in(self.manifest) if self.staged else {}
        self.edits.show(self.manifest, self.staged_edits)

        self.spans = span_table(parts, self.staged, self.snapshot)
        self.ids_by_address = ids_by_address(self.spans)
        self._lows = self.spans["low"]
        self._highs = self.spans["high"]
        # Python reads and writes single numbers through a memoryview in half the time that NumPy takes.
        self._low_of: Any = self._lows.data
        self._high_of: Any = self._highs.data
        self._experts = self.spans["expert"].tolist()
        self._staged_spans = self.spans["first_id"].searchsorted([buffer.id for buffer in self.staged]).tolist()
        self._spans_of_part = defaultdict(list)
        for position, (number, first_id, first_step) in enumerate(
            self.spans[["part", "first_id", "first_step"]].tolist()
        ):
            self._spans_of_part[number].append((position, first_id, first_step))

        self.floors: dict[int, int] = {}
        """How many steps of each part are evicted, in the order they were added."""
        for number, part in parts.items():
            self._set_floor(number, part.floor)
        self.evicting: set[int] = set()
        """The parts whose floor has risen above the manifest's, to make room for staged steps."""
        self._eviction = Eviction(self.backend, self.manifest)
        self._committed = [0, 0]
        for part in parts.values():
            self._committed[part.expert] += part.visible

        self.reordered = any(ORDER in part.arrays for part in parts.values())
        """Whether some steps lie in another order than they were added in."""
        self.reordered |= any(buffer.lanes is not None for buffer in self.staged)
        self._seen_staged = [-1, -1]
        self._id_limit = self.highest_id() + 1

    def follow_adds(self) -> None:
        """Bring `floors` and the spans' `low` and `high` up to date with the steps that have been staged."""
        staged = [0, 0]
        for span, buffer in zip(self._staged_spans, self.staged):  # noqa: B905
            count = buffer.numbers[COUNT]
            self._high_of[span] = buffer.id + count
            staged[self._experts[span]] += count
        if staged == self._seen_staged:
            return

        online = self._committed[False] + staged[False]
        capacity = self.manifest.capacity
        if capacity and online > capacity:
            room = capacity - staged[False]
            self.evicting |= self._eviction.keep(room)
            for number in self.evicting:
                self._set_floor(number, self._eviction.floors[number])
            if room < 0:  # so many of the staged steps go too
                oldest = next(buffer for buffer in self.staged if not self.manifest.parts[buffer.part].expert)
                self._set_floor(oldest.part, oldest.first_step - room)
                self.evicting.add(oldest.part)
        self.surplus = online - (capacity or NO_LIMIT // 2)
        """How many online steps the staged ones have pushed out. While there is room it is negative."""
        self._visible = (online - max(self.surplus, 0), self._committed[True] + staged[True])
        self._seen_staged = staged

    def next_to_go(self) -> tuple[int, int] | None:
        """The part that a full ring evicts from next, and how many of its steps go in a row. None if all are staged."""
        return self._eviction.next_to_go()

    def _set_floor(self, number: int, floor: int) -> None:
        self.floors[number] = floor
        for span, first_id, first_step in self._spans_of_part[number]:
            if floor <= first_step:
                break
            self._low_of[span] = min(first_id + floor - first_step, self._high_of[span])


def damaged_index(rows: Rows) -> CorruptStore:
    return damaged(rows.backend.path, "has a damaged index")
