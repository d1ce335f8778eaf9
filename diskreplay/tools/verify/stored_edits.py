"""A store's edits, read from layers that may be damaged, and applied to runs that `verify` or `repair` has read."""

import numpy as np

from diskreplay.block import End, ranges
from diskreplay.storage import layers
from diskreplay.storage import records as r
from diskreplay.storage.checking.runs import BATCH_BYTES, RunRows, Runs, read_rows
from diskreplay.storage.layers import CHECK, COUNT, FIRST_ID, TARGET
from diskreplay.storage.manifest import Part
from diskreplay.storage.read.stored_commit import Finding, StoredCommit
from diskreplay.store.read.episode_edits import EpisodeEdits
from diskreplay.store.read.gaps import Gaps
from diskreplay.store.read.overlays import fit_layer
from diskreplay.tools.verify.damage import RunTable


class StoredEdits:
    """Making one checks every layer, and notes what is wrong in the commit's `findings`.

    Attributes:
        episodes: What the sound lines of the log say.
        strings: The sound strings of edited text, by their hashes.
    """

    def __init__(self, commit: StoredCommit):
        self._commit = commit
        stored = commit.manifest.layers
        self.episodes = self._read_log(stored[layers.LOG]) if layers.LOG in stored else EpisodeEdits()
        self._gaps = self._read_gaps(stored[layers.GAPS]) if layers.GAPS in stored else None
        self.strings = self._read_strings(stored[layers.STRINGS]) if layers.STRINGS in stored else {}
        self._text_arrays = layers.text_arrays(commit.manifest)
        self._values: dict[str, list[_Values]] = {}
        for array in map(commit.manifest.array_of, commit.manifest.fields):
            for name in layers.derived(array), layers.updated(array):
                if name in stored:
                    self._values.setdefault(array, []).append(_Values(commit, stored[name]))

    def trimmed(self, table: RunTable) -> RunTable:
        """The same runs, in which steps that are deleted or trimmed away count as evicted, or are cut off."""
        if not self.episodes.trims:
            return table
        trims = self.episodes.trims_of(table.episode)
        stored_stops = table.step + table.length
        firsts, stops = trims.applied(table.step + table.evicted, stored_stops)
        length = stops - table.step
        evicted = np.where(trims.deleted, length, firsts - table.step)
        end = np.where(trims.stops <= stored_stops, int(End.TRUNCATED), table.end)
        return table._replace(length=length, evicted=evicted, end=end)

    def lay_over(self, runs: Runs, sound: np.ndarray) -> np.ndarray:
        """Give the `sound` runs their edited values. Return which of them have one that is damaged."""
        is_hit = np.zeros(len(sound), bool)
        if not self._values or not sound.any():
            return is_hit
        lengths = runs.records[:, r.LENGTH] * sound
        ids = self._ids_of(runs, lengths)
        for array, sources in self._values.items():
            row = sources[0].layer.arrays[layers.VALUES].row
            values = np.zeros((len(ids), *row.shape), row.dtype)
            if array in runs.arrays:
                stored = runs.arrays[array]
                counts = stored.counts * sound
                values[np.repeat(counts > 0, lengths)] = np.asarray(stored.values[ranges(stored.starts, counts)])
            is_damaged = np.zeros(len(ids), bool)
            is_edited = np.zeros(len(ids), bool)
            for source in sources:
                is_edited |= source.lay_over(ids, values, is_damaged)
            if array in self._text_arrays:
                is_damaged |= is_edited & self._lack_strings(values)
            runs.arrays[array] = RunRows(values, lengths.cumsum() - lengths, lengths)
            is_hit[np.arange(len(sound)).repeat(lengths)[is_damaged]] = True
        return is_hit

    def _lack_strings(self, hashes: np.ndarray) -> np.ndarray:
        """Whether each row has a hash that the layer of strings does not explain."""
        lost = [number for number in np.unique(hashes).tolist() if number and number not in self.strings]
        is_lost = np.isin(hashes, np.array(lost, np.uint64))
        return np.logical_or.reduce(is_lost, axis=tuple(range(1, hashes.ndim)))

    def _ids_of(self, runs: Runs, lengths: np.ndarray) -> np.ndarray:
        added_as = ranges(runs.records[:, r.START], lengths)
        if r.PLACE in runs.arrays:
            place = runs.arrays[r.PLACE]
            counts = place.counts * (lengths > 0)
            added_as[np.repeat(counts > 0, lengths)] += place.values[ranges(place.starts, counts)]
        first_steps, _, first_ids = np.array(runs.part.spans).T
        spans = first_steps.searchsorted(added_as, "right") - 1
        packed = added_as + (first_ids - first_steps)[spans]
        return packed if self._gaps is None else self._gaps.real(packed)

    def _read_log(self, log: Part) -> EpisodeEdits:
        entries, damaged = layers.decode_entries(self._commit.read(log, layers.TEXT, range(log.stop["info"])).tobytes())
        if damaged:
            _note(self._commit, log, "info", "the log of edits", "Labels, deletions or trims may be lost.")
        return EpisodeEdits(entries)

    def _read_strings(self, layer: Part) -> dict[int, str]:
        content = self._commit.read(layer, layers.TEXT, range(layer.stop["info"]))
        strings, damaged = layers.decode_strings(content.tobytes())
        if damaged:
            _note(self._commit, layer, "info", "the list of edited strings", "Steps that hold them may be lost.")
        return strings

    def _read_gaps(self, layer: Part) -> Gaps | None:
        records = self._commit.read(layer, layers.STRETCHES, range(layer.stop["runs"]))
        is_sound = (layers.stretch_sums(records) == records[:, CHECK]) & (records[:, COUNT] > 0)
        if not is_sound.all():
            _note(self._commit, layer, "runs", "the list of step ids", "Values edited since may be misplaced.")
        return Gaps(records[is_sound]) if is_sound.any() else None


class _Values:
    """One layer of values, as stretches that do not overlap, each with whether it matches its checksum."""

    def __init__(self, commit: StoredCommit, layer: Part):
        self._commit = commit
        self.layer = layer
        records = commit.read(layer, layers.STRETCHES, range(layer.start["runs"], layer.stop["runs"]))
        fits = fit_layer(records, layer)
        records = records[fits]
        is_sound = self._check(records)
        if not (fits.all() and is_sound.all()):
            _note(commit, layer, "runs", "a list of edited values", "Steps may be lost, or be as before the edit.")

        self._firsts, self._counts, self._targets = records[:, [FIRST_ID, COUNT, TARGET]].T
        self._is_sound = is_sound
        if (np.diff(self._firsts) < self._counts[:-1]).any():  # later updates win, so each id gets a stretch
            ids = ranges(self._firsts, self._counts)[::-1]
            self._firsts, latest = np.unique(ids, return_index=True)
            self._targets = ranges(self._targets, self._counts)[::-1][latest]
            self._is_sound = is_sound.repeat(self._counts)[::-1][latest]
            self._counts = np.ones_like(self._firsts)

    def lay_over(self, ids: np.ndarray, values: np.ndarray, is_damaged: np.ndarray) -> np.ndarray:
        """Change `values` and `is_damaged` for the ids that the layer has, and return which those are."""
        if not len(self._firsts):
            return np.zeros(len(ids), bool)
        stretches = self._firsts.searchsorted(ids, "right") - 1
        offsets = ids - self._firsts[stretches]
        found = (stretches >= 0) & (offsets < self._counts[stretches])
        values[found] = self._commit.take(self.layer, layers.VALUES, (self._targets[stretches] + offsets)[found])
        is_damaged[found] = ~self._is_sound[stretches[found]]
        return found

    def _check(self, records: np.ndarray) -> np.ndarray:
        is_sound = np.zeros(len(records), bool)
        most_rows = max(1, BATCH_BYTES // self.layer.arrays[layers.VALUES].row.nbytes)
        cuts = np.flatnonzero(np.diff(records[:, COUNT].cumsum() // most_rows)) + 1
        for batch in np.split(np.arange(len(records)), cuts) if len(records) else ():
            own = records[batch]
            rows = read_rows(self._commit, self.layer, layers.VALUES, own[:, TARGET], own[:, COUNT])
            is_sound[batch] = r.record_sums(own) + r.row_sums(rows.values, rows.starts, rows.counts) == own[:, CHECK]
        return is_sound


def _note(commit: StoredCommit, layer: Part, space: str, what: str, loss: str) -> None:
    text = f"{commit.source}: {what} in parts/{layer.number} is damaged. {loss}"
    commit.findings[layer.number, what] = Finding(text, layer.number, space, layer.stop[space])
