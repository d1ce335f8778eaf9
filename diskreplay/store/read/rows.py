"""One handle's picture of a store: which steps are visible, committed or staged, and the rows at their addresses."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from diskreplay.errors import CorruptStore
from diskreplay.storage import disk
from diskreplay.storage.backend import Backend
from diskreplay.storage.manifest import Field, Manifest
from diskreplay.storage.read.snapshot import Snapshot
from diskreplay.storage.records import ORDER, PLACE, RUN_MASK, RUNS, WORDS
from diskreplay.store.eviction import Eviction
from diskreplay.store.read.edits import Edits, StagedEdit
from diskreplay.store.read.gaps import Search, plain_search
from diskreplay.store.read.overlays import read_through
from diskreplay.store.read.spans import ids_by_address, span_table
from diskreplay.store.write.buffer import Buffer
from diskreplay.tree import Key

Ranges = list[tuple[int, int]]
"""Sorted ranges of step ids, each from its first id up to but not including its second."""

ReadRows = Callable[[Key | str, np.ndarray], np.ndarray]

_NO_BYTES = np.zeros(0, np.uint8)


class RowBytes(NamedTuple):
    """The memory behind one array, as flat bytes that a compiled loop can copy from whatever the dtype."""

    row: Field
    width: int
    committed: np.ndarray | None
    """None where the committed rows are not mapped."""
    staged: np.ndarray
    pointers: np.ndarray
    """The width, then where the committed rows start and how many they are, then the same for the staged ones."""
    is_plain: bool
    """Whether it is mapped, and no edit lies over it."""


class Rows:
    """Call `sync` before reading. Addresses hold until the handle's lock is released."""

    _seen_buffers: tuple[Buffer, ...] | None
    _seen_counts: list[int]

    _index_pointers: np.ndarray | None

    def __init__(self, backend: Backend):
        self.backend = backend
        self.buffers: tuple[Buffer, ...] = ()
        """The writer's buffers, each part's in the order they were filled."""
        self.staged_edits: tuple[StagedEdit, ...] = ()
        """The writer's edits that the manifest may not have yet, oldest first."""
        self.edits = Edits(backend)
        self.amend: Callable[[Manifest], Manifest] = lambda manifest: manifest
        """Adds what an open transaction has written to each manifest that is read."""
        self.version = 0
        """Goes up whenever the visible steps change, or an edit changes what they hold."""
        self.layout = 0
        """Goes up whenever the table of spans is made anew, which may move any row to another address."""
        self.resets = 0
        """Goes up at each `reset`, after which steps that were visible may have been undone."""
        self._id_limit = 0
        """No step of an earlier layout had an id as high as this."""
        self.known_strings: dict[int, str] = {}
        """Strings of text extras that were read lately, by their hashes."""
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

    def note_update(self) -> None:
        """Call when staged values have been added to."""
        self.version += 1

    def sync(self) -> None:
        """Bring the spans up to date with the manifest and the staged steps. This follows every add."""
        if not self.loaded:
            self.load()
        counts = [buffer.count for buffer in self.buffers]
        same_layout = self.buffers is self._seen_buffers
        if same_layout and counts == self._seen_counts:
            return

        self._seen_buffers = None  # if this is interrupted, the next call starts over
        if not same_layout or counts.count(0) != self._seen_counts.count(0):  # an empty buffer has no span
            self._lay_out()
        self._follow_buffers()
        self.version += 1
        self._seen_counts = counts
        self._seen_buffers = self.buffers

    def count(self, segments: Collection[bool]) -> int:
        """How many steps of these segments are not evicted. Some may be deleted."""
        total = 0
        for expert in segments:
            total += self._visible[expert]
        return total

    def ranges(self, segments: Collection[bool]) -> Ranges:
        """The ids of these segments that are not evicted. They include those of deleted steps, and of removed ones."""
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
        return max(self._id_limit - 1, int(self.real_ids(self._highs - 1).max(initial=-1)))

    def is_visible(self, ids: np.ndarray) -> np.ndarray:
        """Whether these steps are stored and not evicted. The table of episodes tells whether they are deleted."""
        if not len(self.spans):
            return np.zeros(len(ids), bool)
        if self.edits.gaps is not None:
            ids = self.edits.gaps.packed_if_kept(ids)
        spans = np.maximum(self.spans["first_id"].searchsorted(ids, "right") - 1, 0)
        return (self._lows[spans] <= ids) & (ids < self._highs[spans])

    def packed_ids(self, ids: np.ndarray, search: Search = plain_search) -> np.ndarray:
        """The numbers by which the spans know these stored steps."""
        return ids if self.edits.gaps is None else self.edits.gaps.packed(ids, search)

    def real_ids(self, packed_ids: np.ndarray, search: Search = plain_search) -> np.ndarray:
        return packed_ids if self.edits.gaps is None else self.edits.gaps.real(packed_ids, search)

    def spans_of(self, runs: np.ndarray) -> np.ndarray:
        """The position in `spans_by_run` of each run's span."""
        return self.spans_by_run["first_run"].searchsorted(runs, "right") - 1

    def records(self, runs: np.ndarray) -> np.ndarray:
        """Read the records of runs, each of which is named by its part and its number there."""
        offsets = self.spans_by_run["run_offset"][self.spans_of(runs)]
        return self.scan(RUNS, (runs & RUN_MASK) + offsets)

    def scan(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        """Read a fresh row of a field or an index array for each address, where they mostly count up."""
        if key in self.edits.overlays:
            return self.read_edited(key, addresses, self._scan_stored, in_order=True)
        return self._scan_stored(key, addresses)

    def read_edited(
        self,
        key: Key | str,
        addresses: np.ndarray,
        read_stored: ReadRows,
        in_order: bool,
        search: Search = plain_search,
    ) -> np.ndarray:
        """Read a field that has overlays. `read_stored` reads any array as the parts hold it."""
        flat = addresses.ravel()
        ids = self.ids_at(flat, read_stored, search)
        overlays = self.edits.overlays[key]
        values = read_through(overlays, ids, lambda left: read_stored(key, flat[left]), in_order)
        return values.reshape(addresses.shape + values.shape[1:])

    def ids_at(self, addresses: np.ndarray, read_stored: ReadRows, search: Search = plain_search) -> np.ndarray:
        """The ids of the steps at these addresses, in a store that has overlays."""
        ids = addresses + self._id_shifts[self._first_addresses.searchsorted(addresses, "right") - 1]
        if self.reordered:
            ids += read_stored(PLACE, addresses)
        return self.real_ids(ids, search)

    def bytes_of(self, key: Key | str) -> RowBytes:
        """The memory behind a field or an index array, for this layout."""
        found = self._bytes.get(key)
        if found is None:
            column = self.snapshot.columns[key]
            committed = None if column.mapped is None else _flat_bytes(column.mapped)
            staged = _flat_bytes(self._staged_arrays.get(key, _NO_BYTES))
            width = column.row.nbytes
            pointers = [width]
            for memory in _NO_BYTES if committed is None else committed, staged:
                pointers += [memory.ctypes.data, len(memory) // width]
            is_plain = committed is not None and key not in self.edits.overlays
            found = RowBytes(column.row, width, committed, staged, np.array(pointers), is_plain)
            self._bytes[key] = found
        return found

    def index_pointers(self) -> np.ndarray | None:
        """The `pointers` of `_order`, `_steps` and `_runs` for this layout, if those are mapped."""
        if self._index_pointers is None:
            arrays = [self.bytes_of(name) for name in (ORDER, WORDS, RUNS)]
            if all(array.is_plain for array in arrays):
                self._index_pointers = np.stack([array.pointers for array in arrays])
        return self._index_pointers

    def _scan_stored(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        rows = self.snapshot.columns[key].scan(addresses)
        staged = np.flatnonzero(addresses < 0)
        if len(staged) and key in self._staged_arrays:
            rows[staged] = self._staged_arrays[key].take(addresses[staged], 0)
        return rows

    def _forget_layout(self) -> None:
        self._seen_buffers = None
        self._seen_counts = []
        self._bytes: dict[Key | str, RowBytes] = {}
        self._index_pointers = None
        self._staged_arrays: dict[Key | str, np.ndarray] = {}
        self.staged: list[Buffer] = []
        """The buffers that hold steps which the manifest does not."""

    def _lay_out(self) -> None:
        """Make the table of spans, and work out all else that holds until the next commit."""
        parts = self.manifest.parts
        self.layout += 1
        self._bytes = {}
        self._index_pointers = None
        self.staged = [
            buffer for buffer in self.buffers if buffer.count and buffer.seq >= parts[buffer.part].stop["steps"]
        ]
        self._staged_arrays = self.staged[0].arena.arrays_as_in(self.manifest) if self.staged else {}
        self.edits.show(self.manifest, self.staged_edits)

        self.spans = span_table(parts, self.staged, self.snapshot)
        self.spans_by_run = self.spans[np.argsort(self.spans["first_run"])]
        """A copy in another order, whose `low` and `high` are not kept up to date."""
        if self.edits.overlays:
            self._first_addresses, self._id_shifts = ids_by_address(self.spans)
        self._lows = self.spans["low"]
        self._highs = self.spans["high"]
        # Python reads and writes single numbers through a memoryview in half the time that NumPy takes.
        self._low_of: Any = self._lows.data
        self._high_of: Any = self._highs.data
        self._experts = self.spans["expert"].tolist()
        self._id_limit = self.highest_id() + 1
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
        self.unknown_finals = {part.expert for part in parts.values() if part.blind}
        """The segments in which some step has no next observation."""

    def _follow_buffers(self) -> None:
        """Show the steps that were staged since the last call, and hide those that they push out of a ring."""
        staged = [0, 0]
        for position, buffer in enumerate(self.staged):
            span = self._staged_spans[position]
            expert = self._experts[span]
            count = buffer.count
            self._high_of[span] = buffer.id + count
            staged[expert] += count
            if buffer.lanes is not None:
                self.reordered = True
            if buffer.blind:
                self.unknown_finals.add(bool(expert))

        online = self._committed[False] + staged[False]
        capacity = self.manifest.capacity
        if capacity and online > capacity:
            self._evict(capacity - staged[False])
            online = capacity
        self._visible = (online, self._committed[True] + staged[True])

    def _evict(self, room: int) -> None:
        """Leave `room` committed online steps. If it is negative, so many of the staged ones go too."""
        for number in self._eviction.keep(room):
            self._set_floor(number, self._eviction.floors[number])
            self.evicting.add(number)
        if room < 0:
            oldest = next(buffer for buffer in self.staged if not self.manifest.parts[buffer.part].expert)
            self._set_floor(oldest.part, oldest.seq - room)
            self.evicting.add(oldest.part)

    def _set_floor(self, number: int, floor: int) -> None:
        self.floors[number] = floor
        for span, first_id, first_step in self._spans_of_part[number]:
            if floor <= first_step:
                break
            self._low_of[span] = min(first_id + floor - first_step, self._high_of[span])


def damaged_index(*suspects: Rows) -> CorruptStore:
    paths = " or ".join(dict.fromkeys(str(rows.backend.path) for rows in suspects))
    return CorruptStore(
        f"{paths} has a damaged index. Restore it from a copy, or keep the intact steps with: "
        "diskreplay verify STORE --repair"
    )


def _flat_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
