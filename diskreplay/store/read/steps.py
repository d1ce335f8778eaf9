"""From the ids of steps to their addresses and episodes."""

from typing import NamedTuple

import numpy as np

from diskreplay.searching import last_at_most
from diskreplay.storage import records as r
from diskreplay.store.read.rows import ReadRows, Rows, damaged_index
from diskreplay.tree import Key


class FoundSteps(NamedTuple):
    """Each array has a value for each step."""

    id: np.ndarray
    address: np.ndarray
    observation: np.ndarray
    """The address of its observation. The next observation is at the address after."""
    entry: np.ndarray
    """Its row of `_steps`, which holds the flags."""
    episode: np.ndarray
    number: np.ndarray
    """The number that it was stored with in its episode."""
    expert: np.ndarray
    has_next: np.ndarray
    """False if its next observation is unknown, and it is not terminated either."""

    def only(self, which: np.ndarray | slice) -> "FoundSteps":
        return FoundSteps(*(column[which] for column in self))


class Located(NamedTuple):
    """What the index arrays hold for each of some steps."""

    episode: np.ndarray
    number: np.ndarray
    address: np.ndarray
    entry: np.ndarray
    record: np.ndarray
    """That of its run."""
    span: np.ndarray
    """A position in the table of spans."""


def locate(rows: Rows, packed_ids: np.ndarray, read: ReadRows) -> Located:
    """Find steps that are stored and not evicted. They may be deleted or trimmed away."""
    spans = rows.spans
    span = last_at_most(spans["first_id"], packed_ids)
    addresses = packed_ids + (spans["first_step"] + spans["step_offset"] - spans["first_id"])[span]
    if rows.reordered:
        addresses += read(r.ORDER, addresses)
    entries = read(r.WORDS, addresses)
    runs = (entries >> 2) + spans["run_offset"][span]
    if ((runs < spans["run_start"][span]) | (runs >= spans["run_stop"][span])).any():
        raise damaged_index(rows)
    records = read(r.RUNS, runs)
    within_run = addresses - spans["step_offset"][span] - records[:, r.START]
    if ((within_run < 0) | (within_run >= records[:, r.LENGTH])).any():
        raise damaged_index(rows)
    episodes = records[:, r.EPISODE] + spans["episode_offset"][span]
    return Located(episodes, records[:, r.STEP] + within_run, addresses, entries, records, span)


def find_steps(rows: Rows, packed_ids: np.ndarray) -> FoundSteps:
    """`locate` for the jobs that go through a store in order."""

    def scan(name: Key | str, addresses: np.ndarray) -> np.ndarray:
        if name != r.RUNS:
            return rows.scan(name, addresses)
        distinct, which = np.unique(addresses, return_inverse=True)
        return rows.scan(name, distinct)[which]

    episodes, numbers, addresses, entries, records, span = locate(rows, packed_ids, scan)
    spans = rows.spans
    observations = addresses + records[:, r.SHIFT] + (spans["observation_offset"] - spans["step_offset"])[span]
    if (
        (observations < spans["observation_start"][span]) | (observations >= spans["observation_stop"][span] - 1)
    ).any():
        raise damaged_index(rows)
    is_last = numbers + 1 == records[:, r.STEP] + records[:, r.LENGTH]
    has_next = ~is_last | (records[:, r.END] < r.NO_NEXT)
    ids = rows.real_ids(packed_ids)
    return FoundSteps(ids, addresses, observations, entries, episodes, numbers, spans["expert"][span] == 1, has_next)
