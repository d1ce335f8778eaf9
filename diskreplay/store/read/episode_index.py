"""The table of a store's episodes: built from its runs on first use, then kept up at the cost of what changes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import End, ranges
from diskreplay.storage import records as r
from diskreplay.storage.manifest import Part
from diskreplay.store.read import episode_table
from diskreplay.store.read.episode_edits import Trims
from diskreplay.store.read.episode_table import OBSERVATION_SHIFT, ROW_SHIFT, RUN, STEP_BITS, EpisodeTable
from diskreplay.store.read.rows import Rows, damaged_index
from diskreplay.store.write.buffer import Buffer

_BATCH = 1 << 16
"""How many runs are read at a time."""
_NEXT_EVICTED = 4096
"""A full ring evicts a step at every add, so the episodes of this many steps are looked up together."""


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


class _Growing(NamedTuple):
    """The staged runs that can still gain steps. The first three are live views of their records."""

    first_steps: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray
    places: np.ndarray
    blocks: np.ndarray


class _Evictions(NamedTuple):
    """What evicting each of a part's steps from `start` on will do: in which episode, and to its first step."""

    start: int
    places: np.ndarray
    blocks: np.ndarray
    firsts: np.ndarray


@dataclass
class _Progress:
    """How much of one part the table has taken in. All but `floor` count runs."""

    kept: int
    committed: int
    finished: int
    """The runs before this one can no longer grow."""
    listed: int
    floor: int = 0
    growing: _Growing | None = None
    evictions: _Evictions | None = None


class EpisodeIndex(EpisodeTable):
    """Follows one handle's `Rows`. Call `sync` before reading."""

    def __init__(self, rows: Rows):
        super().__init__()
        self.rows = rows
        self.forget()

    def forget(self) -> None:
        self.clear()
        self._progress: dict[int, _Progress] = {}
        self._edits_seen = self.rows.edits.episodes.journal.position
        self._hidden = np.zeros((0, 2), np.int64)
        """For each block of episodes and each segment: the steps that are deleted or trimmed away."""
        self._hidden_clock = 0
        self._evicted_runs = 0
        self._version = -1
        self._layout = -1
        self._resets = -1

    def sync(self) -> None:
        rows = self.rows
        rows.sync()
        if self._version == rows.version:
            return
        if self._resets != rows.resets or (self._layout != rows.layout and self._should_start_over()):
            self.forget()
        self._resets = -1  # if this is interrupted, the next call starts over
        self.clock += 1

        if self._layout != rows.layout:
            if rows.backend.is_remote and not self._progress:
                self._request_runs()
            for part in rows.manifest.parts.values():
                self._follow_commits(part)
        for buffer in rows.staged:
            self._follow_buffer(buffer)
        for number in rows.evicting:
            self._follow_floor(number, rows.floors[number])
        if self.has_stored_rows or rows.edits.episodes.trims:
            self._follow_trims()

        self._layout = rows.layout
        self._version = rows.version
        self._resets = rows.resets

    def stretches(self, places: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Stretches:
        """Split a range of visible steps in each episode where its runs end."""
        first_entries = self.entries_at(places, starts)
        counts = self.entries_at(places, stops - 1) + 1 - first_entries
        entries = ranges(first_entries, counts)
        owners = np.arange(len(places)).repeat(counts)

        firsts = np.maximum(self.first_steps(places[owners], entries), starts[owners])
        ends = np.roll(firsts, -1)
        ends[counts.cumsum() - 1] = stops

        runs = self.entries[RUN, entries]
        spans = self.rows.spans_of(runs)
        offsets = self.rows.spans_by_run
        addresses = firsts + self.entries[ROW_SHIFT, entries] + offsets["step_offset"][spans]
        observations = firsts + self.entries[OBSERVATION_SHIFT, entries] + offsets["observation_offset"][spans]
        return Stretches(owners, ends - firsts, addresses, observations, runs)

    def hidden_steps(self, segments: Collection[bool]) -> int:
        """How many steps of these segments are stored and not evicted, but deleted or trimmed away."""
        if not self.has_stored_rows:
            return 0
        if len(self._hidden) < len(self.stamps):
            self._hidden = np.pad(self._hidden, ((0, len(self.stamps) - len(self._hidden)), (0, 0)))
        for block, places in self._blocks_changed_after(self._hidden_clock):
            hidden = self.stored_stop[places] - self.stored_first[places] - (self.stop[places] - self.first[places])
            of_experts = hidden @ self.expert[places]
            self._hidden[block] = hidden.sum() - of_experts, of_experts
        self._hidden_clock = self.clock
        return sum(int(self._hidden[:, int(expert)].sum()) for expert in segments)

    def if_restored(self, places: np.ndarray | slice) -> Extents:
        """The episodes as they are trimmed, whether or not they are deleted."""
        return self._trimmed(places, self.rows.edits.episodes.trims_of(self.id[places]))

    def _trimmed(self, places: np.ndarray | slice, trims: Trims) -> Extents:
        stored_stops = self.stored_stop[places]
        firsts, stops = trims.applied(self.stored_first[places], stored_stops)
        return Extents(firsts, stops, np.where(stops < stored_stops, int(End.TRUNCATED), self.stored_end[places]))

    def _follow_trims(self) -> None:
        """Work out the visible steps anew, wherever an edit or the stored steps have changed them."""
        edits = self.rows.edits.episodes
        if not self.has_stored_rows:
            self.keep_stored_rows()
        changed = edits.journal.since(self._edits_seen)
        places, known = self.places_of(self.id if changed is None else changed)
        self.mark_changed(places[known])
        self._edits_seen = edits.journal.position
        for _, block in self._blocks_changed_after(self.clock - 1):
            own = edits.trims_of(self.id[block])
            firsts, stops, self.end[block] = self._trimmed(block, own)
            self.first[block] = firsts
            self.stop[block] = np.where(own.deleted, firsts, stops)
            self.origin[block] = own.starts

    def _blocks_changed_after(self, clock: int) -> Iterator[tuple[int, slice]]:
        for block in np.flatnonzero(self.stamps > clock).tolist():
            yield block, slice(block * episode_table.BLOCK, (block + 1) * episode_table.BLOCK)

    def _should_start_over(self) -> bool:
        """Whether changes were missed, or most of the table is evicted."""
        for number, progress in self._progress.items():
            part = self.rows.manifest.parts.get(number)
            if part is None or progress.committed < part.start["runs"] or self.rows.floors[number] < progress.floor:
                return True
        return 2 * self._evicted_runs > max(self.run_count, 2048)

    def _request_runs(self) -> None:
        """Ask for every part's first runs at once. Otherwise each part would wait for a round trip of its own."""
        snapshot = self.rows.snapshot
        for part in self.rows.manifest.parts.values():
            runs = np.arange(part.start["runs"], min(part.stop["runs"], part.start["runs"] + _BATCH))
            snapshot.columns[r.RUNS].prefetch_pages(runs + snapshot.offset("runs", part.number))

    def _follow_commits(self, part: Part) -> None:
        kept = part.start["runs"]
        stop = part.stop["runs"]
        progress = self._progress.setdefault(part.number, _Progress(kept, kept, kept, kept))
        progress.growing = None
        part_bits = part.number << r.RUN_BITS

        # Runs that were staged are read again, since a commit packs their rows together.
        for first in range(progress.committed, stop, _BATCH):
            records = self.rows.records(part_bits + np.arange(first, min(first + _BATCH, stop)))
            if not _are_sound(records, part):
                raise damaged_index(self.rows)
            self._take_in(part, first, records, expected=stop - first)
        progress.committed = stop
        progress.finished = max(progress.finished, stop)

        if kept > progress.kept:
            self.hide_runs(part_bits, part_bits + kept)
            self._evicted_runs += kept - progress.kept
            progress.kept = kept
        progress.floor = max(progress.floor, part.start["steps"])
        if part.number not in self.rows.evicting:  # else it follows once the staged runs are listed
            self._follow_floor(part.number, part.floor)

    def _follow_buffer(self, buffer: Buffer) -> None:
        progress = self._progress[buffer.part]
        stop = buffer.run + buffer.runs
        if progress.finished >= stop:
            return

        growing = progress.growing
        if growing is not None and progress.listed == stop:
            # Indexing by an array costs ten times as much as by a number, and one env has one run that grows.
            runs: Any = 0 if len(growing.places) == 1 else slice(None)
            places = growing.places[runs]
            self.stored_stop[places] = growing.first_steps[runs] + growing.lengths[runs]
            self.stored_end[places] = growing.ends[runs]
            self.stamps[growing.blocks[runs]] = self.clock
            return

        part = self.rows.manifest.parts[buffer.part]
        first = progress.finished
        places = self._take_in(part, first, buffer.records[first - buffer.run : buffer.runs], expected=0)
        is_full = any(other.part == buffer.part and other.run > buffer.run for other in self.rows.staged)
        progress.finished = stop if is_full else max(buffer.first_growing(), first)
        records = buffer.records[progress.finished - buffer.run : buffer.runs]
        places = places[progress.finished - first :]
        blocks = places // episode_table.BLOCK
        progress.growing = _Growing(records[:, r.STEP], records[:, r.LENGTH], records[:, r.END], places, blocks)

    def _follow_floor(self, number: int, floor: int) -> None:
        """Hide a part's steps before the `floor`-th that was added."""
        progress = self._progress[number]
        while progress.floor < floor:
            evictions = progress.evictions
            if evictions is None or progress.floor >= evictions.start + len(evictions.places):
                evictions = self._next_evictions(number, progress.floor)
                progress.evictions = evictions
            stop = min(floor, evictions.start + len(evictions.places))
            first = progress.floor - evictions.start
            due: Any = first if stop == progress.floor + 1 else slice(first, stop - evictions.start)
            self.stored_first[evictions.places[due]] = evictions.firsts[due]
            self.stamps[evictions.blocks[due]] = self.clock
            progress.floor = stop

    def _next_evictions(self, number: int, start: int) -> _Evictions:
        rows = self.rows
        spans = rows.spans
        span = spans[(spans["part"] == number) & (spans["first_step"] <= start)][-1]
        span_stop = span["first_step"] + span["high"] - span["first_id"]
        addresses = np.arange(start, min(start + _NEXT_EVICTED, span_stop)) + span["step_offset"]

        addresses += rows.scan(r.ORDER, addresses)
        if addresses.min() < span["step_start"] or addresses.max() >= span["step_stop"]:
            raise damaged_index(rows)
        runs = (rows.scan(r.WORDS, addresses) >> 2) + span["run_offset"]
        if runs.min() < span["run_start"] or runs.max() >= span["run_stop"]:
            raise damaged_index(rows)
        records = rows.scan(r.RUNS, runs)

        within_run = addresses - span["step_offset"] - records[:, r.START]
        places, known = self.places_of(records[:, r.EPISODE] + span["episode_offset"])
        if not (known & (within_run >= 0) & (within_run < records[:, r.LENGTH])).all():
            raise damaged_index(rows)
        return _Evictions(start, places, places // episode_table.BLOCK, records[:, r.STEP] + within_run + 1)

    def _take_in(self, part: Part, first: int, records: np.ndarray, expected: int) -> np.ndarray:
        """Enter a part's runs from number `first` on, of which some may be listed already. Return their places."""
        progress = self._progress[part.number]
        ids = records[:, r.EPISODE] + part.episode_offset
        listed = min(progress.listed - first, len(records))
        if listed:
            self._update_runs(ids[:listed], records[:listed])
        if listed < len(records):
            runs = (part.number << r.RUN_BITS) + np.arange(first + listed, first + len(records))
            self._list_runs(ids[listed:], runs, records[listed:], part.expert, expected)
            progress.listed = first + len(records)
        return self.id.searchsorted(ids)

    def _update_runs(self, ids: np.ndarray, records: np.ndarray) -> None:
        """Take in where listed runs lie now, and what they have gained."""
        places, known = self.places_of(ids)
        if not known.all():
            raise damaged_index(self.rows)
        self._point_at_rows(self.entries_at(places, records[:, r.STEP]), records)

        # Only an episode's last run says where it stops. Of repeated places, NumPy assigns the last one last.
        stops = records[:, r.STEP] + records[:, r.LENGTH]
        is_last = stops >= self.stored_stop[places]
        self.stored_stop[places[is_last]] = stops[is_last]
        self.stored_end[places[is_last]] = records[is_last, r.END]
        self.mark_changed(places)

    def _list_runs(self, ids: np.ndarray, runs: np.ndarray, records: np.ndarray, expert: bool, expected: int) -> None:
        """Add new runs to their episodes, which may be new too."""
        order = ids.argsort(kind="stable")
        ids = ids[order]
        records = records[order]
        starts = records[:, r.STEP]
        stops = starts + records[:, r.LENGTH]
        edges = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1], [True]]))
        first_runs = edges[:-1]
        last_runs = edges[1:] - 1

        episode_ids = ids[first_runs]
        is_new = ~self.places_of(episode_ids)[1]
        if is_new.any():
            expected_episodes = expected * int(is_new.sum()) // len(ids)
            if self.insert(episode_ids[is_new], starts[first_runs[is_new]], expert, expected_episodes):
                self._forget_places()
        places = self.id.searchsorted(episode_ids)

        # Each run starts where the one before stops. The compiled loops rely on that.
        previous_stops = np.empty_like(stops)
        previous_stops[1:] = stops[:-1]
        previous_stops[first_runs] = self.stored_stop[places]
        if (starts != previous_stops).any():
            raise damaged_index(self.rows)

        ends = records[last_runs, r.END]
        entries = self.append_runs(places, last_runs + 1 - first_runs, runs[order], starts, ends == End.OPEN)
        self._point_at_rows(entries, records)
        self.stored_stop[places] = stops[last_runs]
        self.stored_end[places] = ends
        self.mark_changed(places)

    def _point_at_rows(self, entries: np.ndarray, records: np.ndarray) -> None:
        row_shifts = records[:, r.START] - records[:, r.STEP]
        self.entries[ROW_SHIFT, entries] = row_shifts
        self.entries[OBSERVATION_SHIFT, entries] = row_shifts + records[:, r.SHIFT]

    def _forget_places(self) -> None:
        for progress in self._progress.values():
            progress.growing = None
            progress.evictions = None


def _are_sound(records: np.ndarray, part: Part) -> bool:
    """Whether committed runs keep within the rows of their part. No sum here can overflow unnoticed."""
    starts = records[:, r.START]
    lengths = records[:, r.LENGTH]
    observations = starts + records[:, r.SHIFT]
    sound = (lengths > 0) & (lengths < 1 << STEP_BITS)
    sound &= (starts >= part.start["steps"]) & (starts <= part.stop["steps"] - lengths)
    sound &= (observations >= part.start["observations"]) & (observations < part.stop["observations"] - lengths)
    sound &= (records[:, r.STEP] >= 0) & (records[:, r.STEP] < (1 << STEP_BITS) - lengths)
    sound &= (records[:, r.END] >= 0) & (records[:, r.END] < 2 * r.BLIND)
    return bool(sound.all())
