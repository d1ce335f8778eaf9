"""Reading a part's runs straight from their records, any of which may be damaged."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import ranges
from diskreplay.storage import records as r
from diskreplay.storage.codecs.by_name import is_lossy
from diskreplay.storage.manifest import Part
from diskreplay.storage.read.stored_commit import StoredCommit

BATCH_BYTES = 16 << 20
RUN_BYTES = 256 << 20
"""A record that claims more is believed only if the step at its end agrees."""
COMMIT_STEPS = 1 << 23
"""More than a writer's buffer holds, and so more than any one commit has."""
RUN_SPACES = ("steps", "observations", "info")
"""The spaces in which a run has rows."""


class RunRows(NamedTuple):
    """The rows that some runs have in one array. Those that two runs share are there once."""

    values: Any
    """An array or, for a lossy codec, an `Encoded`."""
    starts: np.ndarray
    """For each run, where in `values` its rows start."""
    counts: np.ndarray
    """For each run, how many it has. 0 if it is older than the array, or if its record cannot be followed."""


@dataclass
class Runs:
    """Some runs of one part.

    Attributes:
        numbers: Their numbers within the part.
        records: Their rows of `_runs`.
        readable: Whether each record can be followed, without leaving the part or filling the memory.
        arrays: By name, their rows of each array that a run's checksum covers.
    """

    part: Part
    numbers: np.ndarray
    records: np.ndarray
    readable: np.ndarray
    arrays: dict[str, RunRows]

    def count_evicted(self) -> np.ndarray:
        """How many of each run's first steps are evicted. Only the oldest commit of a ring has any."""
        part = self.part
        starts = self.records[:, r.START] * self.readable
        lengths = self.records[:, r.LENGTH] * self.readable
        if part.floor <= part.start["steps"] or starts.min() >= part.floor + COMMIT_STEPS:
            return np.zeros_like(lengths)
        added_as = ranges(starts, lengths)
        if r.PLACE in self.arrays:
            place = self.arrays[r.PLACE]
            has_place = np.repeat(place.counts > 0, lengths)
            added_as[has_place] += place.values[ranges(place.starts, place.counts)]
        run_of_step = np.repeat(np.arange(len(lengths)), lengths)
        return np.bincount(run_of_step[added_as < part.floor], minlength=len(lengths))


def read_runs(commit: StoredCommit, part: Part, numbers: np.ndarray, records: np.ndarray) -> Runs:
    """Read the rows of the runs that have these numbers and records."""
    readable = can_follow(commit, part, numbers, records)
    arrays = {}
    for name, array in part.arrays.items():
        if array.space in RUN_SPACES:
            firsts, counts = rows_in(array.space, records)
            is_stored = readable & (firsts >= array.first) & (firsts + counts <= part.rows(array).stop)
            arrays[name] = read_rows(commit, part, name, firsts, counts * is_stored)
    return Runs(part, numbers, records, readable, arrays)


def read_rows(commit: StoredCommit, part: Part, name: str, firsts: np.ndarray, counts: np.ndarray) -> RunRows:
    """Read `counts` rows of an array from each of `firsts` on. Ranges that touch or overlap are read together."""
    read = commit.read_encoded if is_lossy(part.arrays[name].codec) else commit.read
    starts = np.zeros_like(firsts)
    wanted = np.flatnonzero(counts)
    if not len(wanted):
        return RunRows(read(part, name, range(0)), starts, counts)
    wanted = wanted[np.argsort(firsts[wanted], kind="stable")]
    lows = firsts[wanted]
    highs = np.maximum.accumulate(lows + counts[wanted])

    begins_request = np.append(True, lows[1:] > highs[:-1])
    ends_request = np.append(begins_request[1:], True)
    request_starts = lows[begins_request]
    request_stops = highs[ends_request]
    requests = map(range, request_starts.tolist(), request_stops.tolist())
    pieces: list[Any] = [read(part, name, rows) for rows in requests]

    shift_of_request = np.cumsum(request_stops - request_starts) - request_stops
    request_of_run = np.cumsum(begins_request) - 1
    starts[wanted] = lows + shift_of_request[request_of_run]
    values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return RunRows(values, starts, counts)


def rows_in(space: str, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each run's first row in a space, and how many rows it has there."""
    if space == "info":
        return records[:, r.INFO_START], records[:, r.INFO_SIZE]
    if space == "steps":
        return records[:, r.START], records[:, r.LENGTH]
    return records[:, r.START] + records[:, r.SHIFT], records[:, r.LENGTH] + 1


def can_follow(commit: StoredCommit, part: Part, numbers: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Whether each record can be followed, without leaving the part or filling the memory."""
    lengths = records[:, r.LENGTH]
    readable = (lengths > 0) & (records[:, r.INFO_SIZE] < RUN_BYTES)
    for space in RUN_SPACES:
        firsts, counts = rows_in(space, records)
        is_inside = (firsts >= part.start[space]) & (counts > 0) & (counts <= part.stop[space] - firsts)
        readable &= is_inside | (counts == 0)
    is_huge = readable & (lengths > RUN_BYTES // _step_bytes(part))
    last_rows = records[is_huge, r.START] + lengths[is_huge] - 1
    readable[is_huge] = commit.take(part, r.WORDS, last_rows) >> 2 == numbers[is_huge]
    return readable


def batches(part: Part, lengths: np.ndarray) -> Iterator[slice]:
    """Group runs of these lengths so that each group takes about `BATCH_BYTES` of memory."""
    steps_in_batch = max(1, BATCH_BYTES // _step_bytes(part))
    batch_of_run = np.cumsum(lengths + 1) // steps_in_batch
    cuts = np.flatnonzero(np.diff(batch_of_run)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(lengths)]):
        yield slice(start, stop)


def _step_bytes(part: Part) -> int:
    return sum(array.row.nbytes for array in part.arrays.values() if array.space in ("steps", "observations"))
