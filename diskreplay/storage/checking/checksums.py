"""Comparing runs with their checksums, and rebuilding the index arrays that follow from the rest.

A run's checksum is a sum: one term for its record, and one for its rows of each array. So if a single array is
wrong, a guess at its rows can be tested without touching the other terms.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from diskreplay.block import End, portions, ranges
from diskreplay.storage import records as r
from diskreplay.storage.checking.runs import COMMIT_STEPS, RunRows, Runs, batches, can_follow, read_runs
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.manifest import Part
from diskreplay.storage.read.stored_commit import StoredCommit

RECORDS_AT_ONCE = 1 << 16
_REBUILDABLE = (r.WORDS, r.ORDER, r.PLACE)


class Checked(NamedTuple):
    """Runs, and how they compare with their checksums."""

    runs: Runs
    mismatch: np.ndarray
    """For each run, its checksum as computed minus as stored. 0 if it is sound."""
    rebuilt: list[str]
    """The index arrays that were damaged, and whose rows in `runs` have been worked out from the others."""


def check_part(commit: StoredCommit, part: Part, runs: range | None = None) -> Iterator[Checked]:
    """Yield these `runs`, or all that a part keeps, in order and in batches of a bounded size."""
    for rows in portions(range(part.start["runs"], part.stop["runs"]) if runs is None else runs, RECORDS_AT_ONCE):
        numbers = np.arange(rows.start, rows.stop)
        records = commit.read(part, r.RUNS, rows)
        lengths = records[:, r.LENGTH] * can_follow(commit, part, numbers, records)
        for batch in batches(part, lengths):
            yield check_runs(commit, part, numbers[batch], records[batch])


def check_runs(commit: StoredCommit, part: Part, numbers: np.ndarray, records: np.ndarray) -> Checked:
    """Read and check the runs that have these numbers and records."""
    runs = read_runs(commit, part, numbers, records)
    terms = {name: _checksum_terms(rows) for name, rows in runs.arrays.items()}
    mismatch = sum(terms.values(), r.record_sums(records)) - records[:, r.CHECK]
    rebuilt = []
    for name in _REBUILDABLE:
        if name in terms and mismatch[runs.readable].any():
            is_mended = _rebuild(commit, runs, name, mismatch, terms[name])
            if is_mended.any():
                mismatch[is_mended] = 0
                rebuilt.append(name)
    return Checked(runs, mismatch, rebuilt)


def commit_records_are_sound(commit: StoredCommit, part: Part) -> bool:
    for rows in portions(range(part.start["commits"], part.stop["commits"]), RECORDS_AT_ONCE):
        records = commit.read(part, r.COMMITS, rows)
        if (r.record_sums(records) != records[:, -1]).any():
            return False
    return True


def _checksum_terms(rows: RunRows) -> np.ndarray:
    """What one array adds to the checksum of each run. For a lossy codec that covers the stored bytes."""
    values = rows.values.digests() if isinstance(rows.values, Encoded) else rows.values
    return r.row_sums(values, rows.starts, rows.counts) * (rows.counts > 0)


def _rebuild(commit: StoredCommit, runs: Runs, name: str, mismatch: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Guess the bad runs' rows of an index array. Where that makes a checksum right, put the guess in, and say so."""
    stored = runs.arrays[name]
    counts = stored.counts * (mismatch != 0)
    if not counts.any():
        return np.zeros(len(counts), bool)
    if name == r.WORDS:
        values = _step_entries(runs, counts)
    else:
        other = r.PLACE if name == r.ORDER else r.ORDER
        values = _inverse_of(commit, runs.part, other, ranges(runs.records[:, r.START], counts))
    guess = RunRows(values, np.cumsum(counts) - counts, counts)

    is_mended = (counts > 0) & (mismatch - terms + _checksum_terms(guess) == 0)
    mended_counts = counts * is_mended
    stored.values[ranges(stored.starts, mended_counts)] = guess.values[ranges(guess.starts, mended_counts)]
    return is_mended


def _step_entries(runs: Runs, counts: np.ndarray) -> np.ndarray:
    """The rows of `_steps` for the runs with a count, supposing that only their last steps have flags."""
    entries = np.repeat(runs.numbers << 2, counts)
    ends = runs.records[:, r.END] % r.BLIND
    flags = np.where(ends == End.CUT, 0, ends)
    last_steps = np.cumsum(counts) - 1
    entries[last_steps[counts > 0]] |= flags[counts > 0]
    return entries


def _inverse_of(commit: StoredCommit, part: Part, other: str, rows: np.ndarray) -> np.ndarray:
    """Some rows of `_order` worked out from `_place`, or the other way round. Within a commit each undoes the other."""
    low = max(int(rows.min()) - COMMIT_STEPS, 0)
    high = min(int(rows.max()) + COMMIT_STEPS, part.stop["steps"])
    shifts = commit.read(part, other, range(low, high))
    moved = np.flatnonzero(shifts)
    inverse = np.zeros_like(shifts)
    inverse.put(moved + shifts[moved], -shifts[moved], mode="clip")
    return inverse[rows - low]
