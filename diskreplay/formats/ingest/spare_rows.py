"""Rows that are not steps: those that a buffer never filled, and those that hold only a final observation."""

from dataclasses import replace
from math import prod

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, ascending, chunks_of, is_real, nonzero, row_bytes, window
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.key_roles import END_FLAGS, ROLES
from diskreplay.formats.ingest.ring_buffers import NEVER_FILLED
from diskreplay.formats.ingest.table import Job

_TELLING_ZEROS = 8
"""This many zeros in a row among the observations are not taken for chance."""


def separate(named: Named, job: Job) -> Named:
    """Leave out a table's unwritten tail, and turn rows without an action into their episodes' final observations."""
    table = named.table
    if table.final_rows is not None:
        return _with_final_rows(named, table.final_rows, job)
    if table.episode is not None or table.lengths is not None or not named.first("action").shape:
        return named
    rows = named.first("action").shape[0]
    # Observations may have one more row, so those from the second on are compared with the steps.
    closed = {key: array for key, array in named.under("observation").items() if array.shape[:1] == (rows + 1,)}
    per_step = named.arrays | {key: window(array, 1, rows + 1) for key, array in closed.items()}
    with_roles = [array for key, array in per_step.items() if key[0] in ROLES and key[0] != "episode"]
    if rows < 2 or any(array.shape[:1] != (rows,) or not is_real(array) for array in with_roles):
        return named

    # A compressed array is decoded from its start to reach its last row, so look at the smallest arrays first.
    outcomes = [*named.under("reward").values(), *named.under("action").values()]
    if any(nonzero(array[-1:]).any() for array in sorted(outcomes, key=row_bytes)):
        return named
    final_rows = None if closed else _rows_of_nan(named, outcomes)
    if final_rows is not None:
        return _with_final_rows(named, final_rows, job)
    if job.layout == "aligned" or any(nonzero(array[-1:]).any() for array in sorted(with_roles, key=row_bytes)):
        return named
    return _without_blank_tail(named, with_roles, rows, job)


def _without_blank_tail(named: Named, with_roles: list[Array], rows: int, job: Job) -> Named:
    """A buffer that was saved without its size still shows it: every array holds zeros from some row on."""
    is_written = np.logical_or.reduce([nonzero(array) for array in with_roles])
    if not is_written.any():
        job.assume(f"all {rows:,} rows are steps, though they hold nothing but zeros")
        return named
    size = int(np.flatnonzero(is_written)[-1]) + 1
    blank = rows - size
    observations = [*named.under("observation").values(), *named.under("next_observation").values()]
    zeros = blank * sum(prod(array.shape[1:]) for array in observations)
    per_row = {key: array for key, array in named.arrays.items() if array.shape[:1] in ((rows,), (rows + 1,))}
    others = [array for key, array in per_row.items() if key[0] not in ROLES and is_real(array)]

    # In a grid world, a real step can be all zeros. Then earlier ones are too, or an extra shows that it was written.
    may_be_real = not is_written[:size].all() or any(nonzero(array)[-blank:].any() for array in others)
    if zeros < _TELLING_ZEROS or may_be_real:
        if blank > 1:
            job.assume(
                f"the last {blank:,} rows are steps, though their observations, actions and rewards are all zero "
                f"(if a buffer never filled them, save only the first {size:,})"
            )
        return named
    job.skip(f"{NEVER_FILLED}: the last {blank:,} of {rows:,} are all zero (to keep them, pass --layout aligned)")
    trimmed = {key: window(array, 0, array.shape[0] - blank) for key, array in per_row.items()}
    return replace(named, arrays=named.arrays | trimmed)


def _rows_of_nan(named: Named, outcomes: list[Array]) -> np.ndarray | None:
    """Return the rows whose action and reward are NaN, as pandas fills a gap, if the table ends with such a row."""
    if named.under("next_observation") or any(array.dtype.kind != "f" for array in outcomes):
        return None
    if any(prod(array.shape[1:]) != 1 for array in named.under("reward").values()):
        return None
    if not all(array.shape[1:] != (0,) and np.isnan(array[-1:]).all() for array in outcomes):
        return None
    is_missing = np.ones(outcomes[0].shape[0], bool)
    for array in outcomes:
        is_missing &= np.concatenate([np.isnan(rows).reshape(len(rows), -1).all(axis=1) for rows in chunks_of(array)])
    if (is_missing[1:] & is_missing[:-1]).any():
        return None  # Several in a row are padding, or a buffer that was filled with NaN.
    return np.flatnonzero(is_missing)


def _with_final_rows(named: Named, final_rows: np.ndarray, job: Job) -> Named:
    """End an episode at each of these rows, and take them out of every array but the observations."""
    rows = named.first("action").shape[0]
    is_final = np.zeros(rows, bool)
    is_final[final_rows] = True
    step_rows = np.flatnonzero(~is_final)
    _check_episodes_end_there(named, is_final)
    job.assume("a row without an action holds its episode's final observation")
    late = _late_rewards(named, is_final, job)

    arrays = dict(named.arrays)
    for key, array in named.arrays.items():
        if named.names[key] in late:
            continue  # It keeps its spare row, as the observations do.
        if key[0] in END_FLAGS and is_real(array):
            # The flag may be on the last step or beside the final observation.
            flags = np.array(array[:])
            flags[final_rows - 1] = np.fmax(flags[final_rows - 1], flags[final_rows])
            arrays[key] = flags[step_rows]
        elif key[0] != "observation" and array.shape[:1] == (rows,):
            arrays[key] = ascending(array, step_rows)
    lengths = np.diff(final_rows, prepend=-1) - 1
    return Named(replace(named.table, lengths=lengths, final_rows=None, late=late), arrays, named.names)


def _late_rewards(named: Named, is_final: np.ndarray, job: Job) -> list[str]:
    """Return the names of the rewards if each is a row after its action. Otherwise a final row's would be lost."""
    rewards = {named.names[key]: array for key, array in named.under("reward").items() if is_real(array)}
    is_late = job.layout == "late-reward" or bool(named.table.late)
    dropped_rows = np.roll(is_final, 1) if is_late else is_final
    for name, array in rewards.items():
        if array.shape[:1] != is_final.shape or not nonzero(array)[dropped_rows].any():
            continue
        if not job.layout:
            raise InvalidInput(
                f"rows without an action hold a {name}. Pass --layout late-reward if each row holds the reward for "
                "the previous row's action, or --layout aligned to leave the rewards of those rows out."
            )
        job.skip(f"the {name} in an episode's {'first' if is_late else 'last'} row, though it is not zero")
    if is_late:
        job.assume("a row holds the reward of the step before it")
    return list(rewards) if is_late else []


def _check_episodes_end_there(named: Named, is_final: np.ndarray) -> None:
    """A gap in the middle of an episode is a missing value, so whatever else marks the ends must agree."""
    marked = np.zeros(len(is_final), bool)
    labels = list(named.under("episode").values())
    flags = [array for role in END_FLAGS for array in named.under(role).values() if is_real(array)]
    for array in labels:
        values = array[:].reshape(len(marked))
        marked[:-1] |= values[1:] != values[:-1]
    if not labels:
        for array in flags:
            is_set = nonzero(array)
            marked |= is_set & is_final
            marked[1:] |= is_set[:-1] & ~is_final[:-1]
    disagreeing = np.flatnonzero(marked[:-1] != is_final[:-1])
    if (labels or flags) and len(disagreeing):
        row = int(disagreeing[0])
        cause = "has no action, but its episode goes on" if is_final[row] else "ends an episode, but has an action"
        raise InvalidInput(
            f"most episodes seem to end with a row that holds only the final observation, but row {row + 1:,} of "
            f"the data {cause}. Correct or remove that row."
        )
