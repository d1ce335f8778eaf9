"""A store's episodes and their runs: built on first use, then kept up at the cost of what changes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import End
from diskreplay.searching import last_at_most
from diskreplay.storage import records as r
from diskreplay.storage.layers import NO_LIMIT
from diskreplay.storage.manifest import Part
from diskreplay.store.read import episode_table as table
from diskreplay.store.read import spill
from diskreplay.store.read.episode_table import CHANGES, ENTRIES_USED, LOG, LOG_SIZE, SIZE
from diskreplay.store.read.rows import Rows, damaged_index
from diskreplay.store.read.steps import find_steps
from diskreplay.store.staging.buffer import IS_OPEN, RUN_COUNT, Buffer

STEP_BITS = 34
"""An episode has fewer steps than 2 to this power."""

_BATCH = 1 << 16
"""How many runs are read at a time."""
_NEXT_EVICTED = 4096
"""A full ring evicts a step at every add, so the episodes of this many steps are looked up together."""
_MOST_PLAIN_ROUNDS = 30_000
"""So many rounds of a loop take about as long in plain Python as loading the compiler does."""
_NO_STEPS = np.zeros((0, 2), np.int64)


class Stretches(NamedTuple):
    """Ranges of steps, split where their runs end. Each array has a value for each stretch."""

    owners: np.ndarray
    """Which of the ranges it belongs to."""
    lengths: np.ndarray
    addresses: np.ndarray
    observations: np.ndarray
    """The address of its first observation."""
    runs: np.ndarray


class Extents(NamedTuple):
    """For each of some episodes: its first step, the step after its last, and its end."""

    firsts: np.ndarray
    stops: np.ndarray
    ends: np.ndarray


@dataclass
class _PartSeen:
    """How much of one part the index has taken in."""

    offsets: tuple[int, int]
    """What turns the part's step rows and observation rows into addresses."""
    kept: int
    """The runs before this one are evicted."""
    committed: int
    finished: int
    """The runs before this one can no longer grow."""
    floor: int = 0
    """How many steps are evicted."""
    next_evicted: tuple[int, Any] = (0, ())
    """A value of `floor`, and the episode and the number of each step that goes from there on."""


def _column(number: int) -> Any:
    return property(lambda index: index.episodes[: index.size, number])


class EpisodeIndex:
    """Follows one handle's `Rows`. Call `sync` before reading. episode_table.py describes the arrays.

    An evicted episode stays, with no visible step, until the index starts over.

    Attributes:
        generation: Goes up when it starts over.
        moves: Goes up when episodes get other places, as they also do when one with a lower id comes late.
    """

    first = _column(table.FIRST)
    stop = _column(table.STOP)
    end = _column(table.END)
    expert = _column(table.EXPERT)
    origin = _column(table.ORIGIN)
    stored_first = _column(table.STORED_FIRST)
    stored_stop = _column(table.STORED_STOP)
    stored_end = _column(table.STORED_END)

    _adding: list[partial[bool]]
    """`take_adds` with its arguments, for each buffer that is taking steps."""

    def __init__(self, rows: Rows):
        self.rows = rows
        self.generation = 0
        self.moves = 0
        self.counters = np.zeros(LOG + LOG_SIZE, np.int64)
        self.numbers: Any = self.counters.data
        """The same array as a memoryview, through which Python reads single numbers faster."""
        self._loops: Any = table
        self._plain_rounds = 0
        self.forget()

    @property
    def size(self) -> int:
        return self.numbers[SIZE]

    @property
    def id(self) -> np.ndarray:
        return self.ids[: self.size]

    def use_compiler(self) -> None:
        from diskreplay.store.read import compiled_table

        self._loops = compiled_table
        self._adding = [compiled_table.follower_of_adds(*call.args) for call in self._adding]

    def forget(self) -> None:
        self._layout = -1
        self.generation += 1
        self.moves += 1
        self.note_all()
        self.counters[:CHANGES] = 0
        self.ids = spill.zeros((0,))
        self.episodes = spill.zeros((0, table.EPISODE_COLUMNS))
        self.entries = spill.zeros((0, table.ENTRY_COLUMNS))
        self._progress: dict[int, _PartSeen] = {}
        self._edits_seen: int | None = None
        self._evicted_runs = 0
        self._resets = self.rows.resets
        self._adding = []
        self._evicting: tuple[_PartSeen, np.ndarray] | None = None
        """The part whose steps those calls evict, and the cursor that says how far they have got."""

    def sync(self) -> None:
        """Call inside `handle.read`. This follows every add, so a loop does all that it can foresee."""
        if self._layout == self.rows.layout:
            self._layout = -1  # if this is interrupted, the next call starts over
            for take_adds in self._adding:
                if not take_adds():
                    break
            else:
                self._layout = self.rows.layout
                return
            self._layout = self.rows.layout
        self._catch_up()

    def note_all(self) -> None:
        """Tell the followers that any episode may have changed."""
        self.numbers[CHANGES] += LOG_SIZE + 1

    def places_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a place for each id, and whether that episode is really there."""
        if not self.size:
            return np.zeros(len(ids), np.int64), np.zeros(len(ids), bool)
        places = last_at_most(self.id, ids)
        return places, self.ids[places] == ids

    def first_runs(self, places: np.ndarray) -> np.ndarray:
        """They may be evicted."""
        return self.entries[self.episodes[places, table.LIST_START], table.RUN]

    def last_runs(self, places: np.ndarray) -> np.ndarray:
        entries = self.episodes[places, table.LIST_START] + self.episodes[places, table.LIST_LENGTH] - 1
        return self.entries[entries, table.RUN]

    def stretches(self, places: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Stretches:
        """Split a range of stored steps in each episode where its runs end."""
        split = self._loops_for(len(places)).split_at_runs
        arrays = [np.ascontiguousarray(array) for array in (places, starts, stops)]
        found = np.empty((len(Stretches._fields), len(places)), np.int64)
        while (count := split(self.episodes, self.entries, *arrays, found)) > found.shape[1]:
            split = self._loops_for(count).split_at_runs
            found = np.empty((len(found), count), np.int64)
        return Stretches(*found[:, :count])

    def count_steps(self, segments: Collection[bool]) -> int:
        return sum(self.numbers[table.VISIBLE + expert] for expert in segments)

    def if_restored(self, places: np.ndarray) -> Extents:
        """The episodes as they are trimmed, whether or not they are deleted."""
        stored_stops = self.stored_stop[places]
        trims = self.rows.edits.episodes.trims_of(self.ids[places])
        firsts, stops = trims.applied(self.stored_first[places], stored_stops)
        return Extents(firsts, stops, np.where(stops < stored_stops, int(End.TRUNCATED), self.stored_end[places]))

    def _catch_up(self) -> None:
        rows = self.rows
        rows.follow_adds()
        if self._evicting:
            progress, cursor = self._evicting
            progress.floor = progress.next_evicted[0] + int(cursor[table.EVICTED])
        is_new_layout = self._layout != rows.layout
        if self._layout < 0 or self._resets != rows.resets or (is_new_layout and self._should_start_over()):
            self.forget()
            is_new_layout = True
        self._layout = -1  # if this is interrupted, the next call starts over
        self._evicting = None

        if is_new_layout:
            if rows.backend.is_remote and not self._progress:
                self._request_runs()
            for part in rows.manifest.parts.values():
                self._follow_commits(part)
        for buffer in rows.staged:
            self._follow_buffer(buffer)
        for number in rows.evicting:
            self._follow_floor(number, rows.floors[number])
        if self._edits_seen != rows.edits.episodes.journal.position:
            self._follow_edits()
        self._adding = [self._foresee(buffer) for buffer in rows.staged if buffer.numbers[IS_OPEN]]
        self._layout = rows.layout

    def _foresee(self, buffer: Buffer) -> partial[bool]:
        """The call of `take_adds` that follows a buffer from here on."""
        rows = self.rows
        growing = self._progress[buffer.part].finished - buffer.run
        surplus = -NO_LIMIT // 2 if rows.manifest.parts[buffer.part].expert else rows.surplus
        most_runs = 2 * (buffer.runs - growing) + 64
        cursor = np.array([growing, most_runs, *self._where(buffer), min(surplus, 0) - buffer.count, 0, 0])
        steps = _NO_STEPS
        if surplus >= 0 and (next_to_go := rows.next_to_go()):
            progress = self._progress[next_to_go[0]]
            start, steps = self._next_evicted(next_to_go[0], progress)
            cursor[table.TO_EVICTED] += progress.floor - start
            cursor[table.EVICTED] = progress.floor - start
            cursor[table.EVICTED_STOP] = min(progress.floor - start + next_to_go[1], len(steps))
            self._evicting = progress, cursor
        arrays = self.ids, self.episodes, self.entries, self.counters
        return self._loops.follower_of_adds(*arrays, buffer.records, buffer.counters, cursor, steps)

    def _where(self, buffer: Buffer) -> tuple[int, ...]:
        part = self.rows.manifest.parts[buffer.part]
        offset = buffer.address - buffer.first_step
        return (buffer.part << r.RUN_BITS) + buffer.run, part.episode_offset, int(part.expert), offset, offset

    def _loops_for(self, rounds: int) -> Any:
        """The module whose loops are to do so many rounds."""
        self._plain_rounds += rounds
        if self._loops is table and self._plain_rounds > _MOST_PLAIN_ROUNDS:
            self.use_compiler()
        return self._loops

    def _should_start_over(self) -> bool:
        """Whether changes were missed, rows have other addresses, or most of the index is evicted."""
        rows = self.rows
        for number, progress in self._progress.items():
            part = rows.manifest.parts.get(number)
            if part is None or progress.offsets != self._offsets(number):
                return True
            if progress.committed < part.start["runs"] or rows.floors[number] < progress.floor:
                return True
        kept_runs = sum(progress.committed - progress.kept for progress in self._progress.values())
        return self._evicted_runs > max(kept_runs, 1024)

    def _offsets(self, number: int) -> tuple[int, int]:
        return self.rows.snapshot.offset("steps", number), self.rows.snapshot.offset("observations", number)

    def _request_runs(self) -> None:
        """Ask for every part's first runs at once. Otherwise each part would wait for a round trip of its own."""
        snapshot = self.rows.snapshot
        for part in self.rows.manifest.parts.values():
            runs = np.arange(part.start["runs"], min(part.stop["runs"], part.start["runs"] + _BATCH))
            snapshot.columns[r.RUNS].prefetch_pages(runs + snapshot.offset("runs", part.number))

    def _follow_commits(self, part: Part) -> None:
        kept = part.start["runs"]
        stop = part.stop["runs"]
        progress = self._progress.setdefault(part.number, _PartSeen(self._offsets(part.number), kept, kept, kept))
        part_bits = part.number << r.RUN_BITS

        # Runs that were staged are read again, since a commit packs their rows together.
        for first in range(progress.committed, stop, _BATCH):
            records = self.rows.records(part_bits + np.arange(first, min(first + _BATCH + 1, stop)))
            if not _are_sound(records, part, are_last=first + len(records) == stop):
                raise damaged_index(self.rows)
            records = records[:_BATCH]
            where = (part_bits + first, part.episode_offset, int(part.expert), *progress.offsets)
            self._loops_for(len(records))
            self._take_in(records, 0, len(records), where, (stop - first) / len(records))
            if self._edits_seen is not None and self.rows.edits.episodes.trims:
                self._set_trims(np.unique(records[:, r.EPISODE]) + part.episode_offset)
        progress.committed = stop
        progress.finished = max(progress.finished, stop)

        if progress.floor < part.start["steps"] and progress.kept < kept:  # steps have gone before they were looked up
            evict_runs = self._loops_for(self.size).evict_runs
            evict_runs(self.episodes, self.entries, self.counters, part_bits, part_bits + kept)
        self._evicted_runs += kept - progress.kept
        progress.kept = kept
        progress.floor = max(progress.floor, part.start["steps"])
        if part.number not in self.rows.evicting:  # else it follows once the staged runs are listed
            self._follow_floor(part.number, part.floor)

    def _follow_buffer(self, buffer: Buffer) -> None:
        progress = self._progress[buffer.part]
        start = progress.finished - buffer.run
        stop = buffer.numbers[RUN_COUNT]
        if start < stop:
            self._loops_for(stop - start)
            self._take_in(buffer.records, start, stop, self._where(buffer))
            growing = buffer.first_growing() if buffer.numbers[IS_OPEN] else buffer.run + stop
            progress.finished = max(growing, progress.finished)

    def _take_in(self, records: np.ndarray, start: int, stop: int, where: tuple[int, ...], batches: float = 1) -> None:
        """`where` has the last five arguments of `take_runs`. So many `batches` are to come, with this one."""
        while True:
            arrays = (self.ids, self.episodes, self.entries, self.counters)
            start = self._loops.take_runs(*arrays, records, start, stop, *where)
            if start == stop:
                return
            self._make_room(records[start:stop, r.EPISODE] + where[1], batches)

    def _make_room(self, ids: np.ndarray, batches: float) -> None:
        """Give these episodes places, and see to it that the first one's list of runs can grow."""
        places, known = self.places_of(ids)
        listed = self.episodes[places[0], table.LIST_LENGTH] if known[0] else 0
        used = self.numbers[ENTRIES_USED]
        self.entries = spill.with_room(self.entries, used, used + 2 * listed + int(len(ids) * batches))

        new = np.sort(ids[~known])
        new = np.append(new[:1], new[1:][new[1:] != new[:-1]])  # `np.unique` hashes, which is far slower here
        size = self.size
        self.ids = spill.with_room(self.ids, size, size + int(len(new) * batches))
        self.episodes = spill.with_room(self.episodes, size, size + int(len(new) * batches))
        places = self.id.searchsorted(new)
        if len(new) and (start := places[0]) < size:
            self.moves += 1
            self.note_all()
            self.ids[start : size + len(new)] = np.insert(self.ids[start:size], places - start, new)
            self.episodes[start : size + len(new)] = np.insert(self.episodes[start:size], places - start, 0, axis=0)
        else:
            self.ids[size : size + len(new)] = new
        self.numbers[SIZE] += len(new)

    def _follow_floor(self, number: int, floor: int) -> None:
        """Hide a part's steps before the `floor`-th that was added."""
        progress = self._progress[number]
        while progress.floor < floor:
            start, steps = self._next_evicted(number, progress)
            stop = min(floor, start + len(steps))
            evict_steps = self._loops_for((stop - progress.floor) // 16).evict_steps
            evict_steps(self.ids, self.episodes, self.counters, steps, progress.floor - start, stop - start)
            progress.floor = stop

    def _next_evicted(self, number: int, progress: _PartSeen) -> tuple[int, np.ndarray]:
        """`progress.next_evicted`, looked up anew if the floor has passed it."""
        start, steps = progress.next_evicted
        if progress.floor >= start + len(steps):
            spans = self.rows.spans
            span = spans[(spans["part"] == number) & (spans["first_step"] <= progress.floor)][-1]
            first_id = span["first_id"] + progress.floor - span["first_step"]
            found = find_steps(self.rows, np.arange(first_id, min(first_id + _NEXT_EVICTED, span["high"])))
            progress.next_evicted = progress.floor, np.column_stack([found.episode, found.number])
        return progress.next_evicted

    def _follow_edits(self) -> None:
        edits = self.rows.edits.episodes
        changed = None if self._edits_seen is None else edits.journal.since(self._edits_seen)
        if changed is None:
            is_trimmed = (self.origin > 0) | (self.stop < self.stored_stop)
            changed = np.union1d(self.id[is_trimmed], np.fromiter(edits.trims, np.int64))
            self.note_all()
        self._set_trims(changed)
        self._edits_seen = edits.journal.position

    def _set_trims(self, ids: np.ndarray) -> None:
        places, known = self.places_of(ids)
        trims = self.rows.edits.episodes.trims_of(ids[known])
        kept_stops = np.where(trims.deleted, 0, trims.stops)
        self._loops_for(len(ids)).set_trims(self.episodes, self.counters, places[known], trims.starts, kept_stops)


def _are_sound(records: np.ndarray, part: Part, are_last: bool) -> bool:
    """Whether committed runs keep within their part, and follow one another there. No sum can overflow unnoticed."""
    starts = records[:, r.START]
    lengths = records[:, r.LENGTH]
    observations = starts + records[:, r.SHIFT]
    sound = (lengths > 0) & (lengths < 1 << STEP_BITS)
    sound &= (starts >= part.start["steps"]) & (starts <= part.stop["steps"] - lengths)
    sound &= (observations >= part.start["observations"]) & (observations < part.stop["observations"] - lengths)
    sound &= (records[:, r.STEP] >= 0) & (records[:, r.STEP] < (1 << STEP_BITS) - lengths)
    sound &= (records[:, r.END] >= 0) & (records[:, r.END] < 2 * r.BLIND)

    # A run starts on the row after its neighbour's last observation, or on that very row if it goes on from it.
    sound[:-1] &= starts[1:] == (starts + lengths)[:-1]
    gaps = np.diff(records[:, r.SHIFT])
    sound[:-1] &= (gaps == 1) | ((gaps == 0) & (np.diff(records[:, r.EPISODE]) == 0))
    if are_last:
        sound[-1] &= starts[-1] + lengths[-1] == part.stop["steps"]
        sound[-1] &= observations[-1] + lengths[-1] + 1 == part.stop["observations"]
    return bool(sound.all())
