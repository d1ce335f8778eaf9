"""Rows marked with `is_first`, `is_last` and `is_terminal`, as RLDS and Dreamer save them."""

import numpy as np

from diskreplay.formats.arrays.lazy import Array, is_real, nonzero
from diskreplay.formats.ingest.key_roles import role_of
from diskreplay.formats.ingest.reward_timing import LATE
from diskreplay.formats.ingest.table import Job, Table


def marked_table(format: str, arrays: dict[str, Array], layout: str, job: Job, *, episode: str | None = None) -> Table:
    """Make a table whose episodes start at `is_first`, and whose rows are laid out as `layout` says.

    The rows are one whole episode if `episode` names it, or if they have no `is_first`.
    """
    arrays = dict(arrays)
    is_first = arrays.pop("is_first", None)
    is_last = arrays.pop("is_last", None)
    if is_first is not None:
        rows = is_first.shape[0]
    else:
        actions = [array for name, array in arrays.items() if role_of(name) == "action"]
        rows = max((array.shape[0] for array in actions or arrays.values() if array.shape), default=0)
    starts = np.flatnonzero(nonzero(is_first)) if is_first is not None and episode is None else np.zeros(0, int)
    bounds = np.union1d(starts, [0, rows])
    acted = _rows_with(arrays, "action", rows)
    rewarded = _rows_with(arrays, "reward", rows)
    table = Table(format, arrays, {"discount": "source_discount"}, episode=episode)

    first_rows = bounds[:-1]
    last_rows = bounds[1:] - 1
    closing_rows = last_rows if is_last is None else last_rows[nonzero(is_last)[last_rows]]
    if layout == "aligned" and _are_steps(closing_rows, acted, rewarded, arrays):
        job.assume("an episode's last row is a step, not only a final observation: it has an action or a reward")
        table.lengths = np.diff(bounds)
        return table

    late = LATE[layout]
    shift = f", and a row holds the {' and '.join(late[:-1])} of the step before it" if late else ""
    job.assume(f"is_first starts an episode, whose last row holds its final observation{shift}")
    for role, is_set in (("action", acted), ("reward", rewarded)):
        dropped = first_rows if role in late else last_rows
        if is_set[dropped].any():
            job.skip(f"the {role} in an episode's {'first' if role in late else 'last'} row, though it is not zero")
    table.lengths = np.diff(bounds) - 1
    table.late = (*late, "is_terminal")
    return table


def _rows_with(arrays: dict[str, Array], role: str, rows: int) -> np.ndarray:
    """Flag the rows in which any array with this role is not zero."""
    found = np.zeros(rows, bool)
    for name, array in arrays.items():
        if role_of(name) == role and is_real(array) and array.shape[:1] == (rows,):
            found |= nonzero(array)
    return found


def _are_steps(closing_rows: np.ndarray, acted: np.ndarray, rewarded: np.ndarray, arrays: dict[str, Array]) -> bool:
    """Whether episodes end with a real step.

    RLDS says that the action and the reward of an `is_last` row mean nothing, but the builders of Open X-Embodiment
    put the last real action there, and often the only reward.
    """
    if not len(closing_rows) or rewarded[closing_rows].any():
        return True
    discount = arrays.get("discount")
    if discount is not None and is_real(discount) and discount.shape[:1] == acted.shape:
        continues = nonzero(discount)
        if continues.any() and not continues[np.maximum(closing_rows - 1, 0)].all():
            return False  # A discount of zero shows that the task ended one row earlier.
    return bool(acted[closing_rows].any())
