"""Look steps up by id for the jobs that go through a store in order, and so load no compiler."""

from typing import NamedTuple

import numpy as np

from diskreplay.block import End
from diskreplay.storage import records as r
from diskreplay.store.read.rows import Rows, damaged_index


class Steps(NamedTuple):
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

    def only(self, which: np.ndarray | slice) -> "Steps":
        return Steps(*(column[which] for column in self))


def find_steps(rows: Rows, packed_ids: np.ndarray) -> Steps:
    """Find steps that are stored and not evicted. They may be deleted or trimmed away."""
    positions = rows.spans["first_id"].searchsorted(packed_ids, "right") - 1

    def span(column: str) -> np.ndarray:
        return rows.spans[column][positions]

    def check(values: np.ndarray, start: np.ndarray | int, stop: np.ndarray) -> None:
        if not ((start <= values) & (values < stop)).all():
            raise damaged_index(rows)

    addresses = packed_ids - span("first_id") + span("first_step") + span("step_offset")
    if rows.reordered:
        addresses += rows.scan(r.ORDER, addresses)
    check(addresses, span("step_start"), span("step_stop"))
    entries = rows.scan(r.WORDS, addresses)
    runs = (entries >> 2) + span("run_offset")
    check(runs, span("run_start"), span("run_stop"))
    distinct, which = np.unique(runs, return_inverse=True)
    records = rows.scan(r.RUNS, distinct)

    row_numbers = addresses - span("step_offset")
    within_run = row_numbers - records[which, r.START]
    check(within_run, 0, records[which, r.LENGTH])
    observations = row_numbers + records[which, r.SHIFT] + span("observation_offset")
    check(observations, span("observation_start"), span("observation_stop") - 1)
    episodes = records[which, r.EPISODE] + span("episode_offset")
    numbers = records[which, r.STEP] + within_run
    has_next = (within_run + 1 < records[which, r.LENGTH]) | (records[which, r.END] < r.BLIND + End.TRUNCATED)
    ids = rows.real_ids(packed_ids)
    return Steps(ids, addresses, observations, entries, episodes, numbers, span("expert") == 1, has_next)
