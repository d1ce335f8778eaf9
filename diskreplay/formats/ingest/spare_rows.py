"""Rows that are not steps: those that a buffer never filled, and those that pad each episode."""

from dataclasses import replace
from math import prod

import numpy as np

from diskreplay.formats.arrays.lazy import Array, ascending, is_real, nonzero, row_bytes, window
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.key_roles import END_FLAGS, ROLES
from diskreplay.formats.ingest.ring_buffers import NEVER_FILLED
from diskreplay.formats.ingest.table import Job

_TELLING_ZEROS = 8
"""This many zeros in a row among the observations are not taken for chance."""


def separate(named: Named, job: Job) -> Named:
    """Leave out a table's rows of zeros, where they show themselves to be no steps."""
    table = named.table
    if table.final_rows is not None or table.alignment or job.alignment == "aligned":
        return named
    if table.lists_episodes or not named.first("action").shape:
        return named
    rows = named.first("action").shape[0]
    # Observations may have one more row, so those from the second on are compared with the steps.
    closed = {key: array for key, array in named.under("observation").items() if array.shape[:1] == (rows + 1,)}
    per_step = named.arrays | {key: window(array, 1, rows + 1) for key, array in closed.items()}
    with_roles = [array for key, array in per_step.items() if key[0] in ROLES and key[0] != "episode"]
    if rows < 2 or any(array.shape[:1] != (rows,) or not is_real(array) for array in with_roles):
        return named

    # A compressed array is decoded from its start to reach its last row, so look at the smallest arrays first.
    outcomes = sorted([*named.under("reward").values(), *named.under("action").values()], key=row_bytes)
    others = sorted((array for array in with_roles if all(array is not each for each in outcomes)), key=row_bytes)
    if not any(nonzero(array[-1:]).any() for array in (*outcomes, *others)):
        named = _without_blank_tail(named, with_roles, rows, job)
    rows = named.first("action").shape[0]
    if closed or rows < 2:
        return named
    return _without_blank_frames(named, [window(array, 0, rows) for array in with_roles], rows, job)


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


def _without_blank_frames(named: Named, with_roles: list[Array], rows: int, job: Job) -> Named:
    """Dopamine puts rows of zeros before each episode, so that its first observation has a full stack of frames."""
    flags = [array for role in END_FLAGS for array in named.under(role).values() if array.shape in ((rows,), (rows, 1))]
    if not flags or named.under("next_observation"):
        return named
    ends = np.flatnonzero(np.logical_or.reduce([nonzero(window(array, 0, min(rows, 1 << 16) - 1)) for array in flags]))
    start = int(ends[0]) + 1 if len(ends) else 0
    if any(nonzero(array[start : start + 2]).any() for array in sorted(with_roles, key=row_bytes)):
        return named

    is_written = np.logical_or.reduce([nonzero(array) for array in with_roles])
    after_ends = np.flatnonzero(np.logical_or.reduce([nonzero(array)[:-1] for array in flags])) + 1
    written = np.flatnonzero(is_written)
    gaps = np.diff(written) - 1
    sizes = np.unique(gaps[gaps > 0])
    if len(sizes) != 1 or sizes[0] < 2 or written[0] > sizes[0] or is_written[after_ends].any():
        return named
    job.show(f"{sizes[0]:,} rows of zeros stand before each episode")
    job.skip("the rows of zeros before each episode, which pad a stack of frames (to keep them, pass --layout aligned)")
    arrays = {key: ascending(array, written) for key, array in named.arrays.items() if array.shape[:1] == (rows,)}
    lengths = np.diff(np.flatnonzero(np.append(gaps, 1)), prepend=-1)
    table = replace(named.table, lengths=lengths, is_cut=bool(is_written[-1]))
    return Named(table, named.arrays | arrays, named.names)
