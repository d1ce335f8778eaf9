"""Tables that give each episode's final observation a row of its own, so that one action and one reward are dummies.

Such a row is the last of its episode. What is late in the table is one row after the observation that it follows, so
its dummy is in the first row.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import (
    BLOCK_BYTES,
    Array,
    ascending,
    chunks_of,
    is_real,
    is_text,
    nonzero,
    row_bytes,
    window,
)
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.key_roles import COUNTERS, END_FLAGS, ENDING, ENVIRONMENTS, FLAGS, plain
from diskreplay.formats.ingest.table import Job
from diskreplay.tree import Key

DISCOUNT = "source_discount"
LATE = {"aligned": (), "late-reward": ("reward", DISCOUNT), "late-action-reward": ("action", "reward", DISCOUNT)}
"""For each alignment, the fields that are late."""
_MEANINGS = {
    "aligned": "the action taken at its observation and the reward for it",
    "late-reward": "the action taken at its observation and the reward that led to it",
    "late-action-reward": "the action and the reward that led to its observation",
}
_IS_LAST = ("is_last",)
_STEP_TYPE = ("step_type",)
"""dm_env's mark of a first (0), a middle (1) or a last (2) row."""
_HEAD_ROWS = 1 << 14


@dataclass
class _RowReading:
    is_final: np.ndarray | None
    """Flags the rows that hold only a final observation. None if every row is a step."""
    alignment: str = "aligned"
    flags_states: bool = False
    """An end flag describes its row's observation, whatever the alignment."""


def settle(named: Named, job: Job) -> Named:
    """List the table's episodes and say what is late, if it has rows for final observations."""
    if not _has_equal_rows(named):
        if LATE.get(job.alignment or ""):
            raise InvalidInput(
                f"--layout {job.alignment} is for files without next observations, in which the observations, actions "
                f"and rewards have equally many rows. It has {named.listing()}. Import it without that option."
            )
        return named
    reading = _by_marks(named, job) or _by_gaps(named, job) or _by_option(named, job) or _by_zeros(named, job)
    if reading is None or reading.is_final is None:
        return named
    if LATE[reading.alignment]:
        job.chose(f"--layout {reading.alignment}")
    return with_final_rows(named, reading.is_final, reading.alignment, job, flags_states=reading.flags_states)


def _rows(named: Named) -> int:
    return named.first("action").shape[0]


def _has_equal_rows(named: Named) -> bool:
    rows = named.first("action").shape[:1]
    lengths = named.table.lengths
    if rows in ((), (0,)) or named.under("next_observation") or (lengths is not None and (lengths.sum(),) != rows):
        return False
    return all(array.shape[:1] == rows for array in named.under("observation").values() if is_real(array))


def _per_row(named: Named, *roles: str) -> dict[Key, Array]:
    """Return the arrays of numbers under these roles, or of these names, that have a value for each row."""
    rows = (_rows(named),)
    return {k: a for k, a in named.arrays.items() if k[0] in roles and is_real(a) and a.shape[:1] == rows}


def _is_set(named: Named, *roles: str, rows: int | None = None) -> np.ndarray:
    """Flag the rows, or the first so many, in which any of these fields is not zero."""
    found = np.zeros(_rows(named) if rows is None else rows, bool)
    for array in _per_row(named, *roles).values():
        found |= nonzero(window(array, 0, len(found)))
    return found


def _last_rows(named: Named, rows: int) -> np.ndarray:
    """Flag each episode's last row among the first `rows`, by all that the table says of its ends."""
    last = _is_set(named, "is_last", rows=rows)
    last[:-1] |= _is_set(named, "episode_start", rows=rows)[1:]
    if named.table.lists_episodes:
        stops = np.cumsum([_rows(named)] if named.table.lengths is None else named.table.lengths)
        return np.isin(np.arange(1, rows + 1), stops)
    for key, array in named.arrays.items():
        name = plain(str(key[-1]).removeprefix("source_"))
        if array.shape[:1] == (_rows(named),) and prod(array.shape[1:]) == 1 and (is_real(array) or is_text(array)):
            if key[0] == "episode":
                values = array[:rows].reshape(-1)
                last[:-1] |= values[1:] != values[:-1]
            elif name in COUNTERS and array.dtype.kind in "iu":
                values = array[:rows].reshape(-1)
                last[:-1] |= values[1:] < values[:-1]
    if not last.any():
        last = _is_set(named, *END_FLAGS, rows=rows)
        if _per_row(named, "not_done"):
            last |= ~_is_set(named, "not_done", rows=rows)
    last[-1] |= rows == _rows(named)
    return last


def _by_marks(named: Named, job: Job) -> _RowReading | None:
    """Read rows that are marked with `is_first` and `is_last`, as by RLDS and Dreamer, or with a `step_type`."""
    if named.table.final_rows is not None:
        return None
    types = _step_types(named, job)
    has_marks = _IS_LAST in _per_row(named, "is_last") and named.under("episode_start") and not job.mentions("is_last")
    if types is None and not has_marks and not named.table.alignment:
        return None
    for key, array in _per_row(named, "episode_start", "is_last").items():
        if prod(array.shape[1:]) != 1:
            raise InvalidInput(
                f"{named.names[key]} has the shape {array.shape}, but it is one flag a row. Pass --layout time-major "
                "or --layout batch-major, or save each episode or environment in its own file."
            )
    last = _last_rows(named, _rows(named))
    closing = _is_set(named, "is_last") & last if _IS_LAST in named.arrays else last
    if types is not None:
        closing = types == 2
        last = np.append(closing[:-1] | (types[1:] == 0), True)
    marks = "step_type" if types is not None else "is_first" if named.under("episode_start") else ""
    if marks:
        job.show(f"{marks} marks each episode's first row")

    alignment = job.alignment or named.table.alignment or _fitting(named, np.roll(last, 1), closing, job)
    job.chose(f"--layout {alignment}")
    for key in (_STEP_TYPE, _IS_LAST) if types is not None else (_IS_LAST,):
        named.arrays.pop(key, None)
    if alignment == "aligned" and _are_steps(named, closing):
        job.assume("an episode's last row is a step, not only a final observation: it has an action or a reward")
        named.arrays.pop(("episode_start",), None)
        named.table = replace(named.table, lengths=np.diff(np.flatnonzero(last), prepend=-1))
        return _RowReading(None)
    return _RowReading(last, alignment, flags_states=True)


def _step_types(named: Named, job: Job) -> np.ndarray | None:
    array = _per_row(named, "step_type").get(_STEP_TYPE)
    if array is None or prod(array.shape[1:]) != 1 or job.mentions("step_type"):
        return None
    types = array[:].reshape(-1)
    return types if np.isin(types, (0, 1, 2)).all() and (types[1:][types[:-1] == 2] == 0).all() else None


def _fitting(named: Named, first: np.ndarray, last: np.ndarray, job: Job) -> str:
    """An alignment fits if the rows that it would drop hold zeros. Real steps may too, so other signs are sought."""
    acted = _is_set(named, "action")
    rewarded = _is_set(named, "reward")
    continues = _is_set(named, DISCOUNT)
    if rewarded[first].any():
        return _choose(["aligned"], named, job)
    dropped = {"aligned": rewarded[last], "late-reward": acted[last], "late-action-reward": acted[first]}
    fits = {alignment for alignment, values in dropped.items() if not values.any()}
    # A discount that comes late is zero in a terminal row and nowhere else.
    stops_early = (~continues[:-1] & ~first[:-1] & last[1:]).any()
    has_dummy = bool(named.under("terminated")) and (~continues & last & ~_is_set(named, "terminated")).any()
    signs = {
        "aligned": continues.any() and (stops_early or has_dummy),
        "late-reward": "stepid" in named.table.arrays,
        "late-action-reward": _are_dummies(named.first("action"), first),
    }
    fits = {alignment for alignment in fits if signs[alignment]} or fits

    # Alignments that differ only in where they put constant values give the same steps.
    varies = {"action": acted.any(), "reward": rewarded.any(), DISCOUNT: continues.any() and not continues.all()}
    moved = {tuple(role for role in LATE[alignment] if varies[role]) for alignment in fits}
    return _choose(fits, named, job, alike=len(moved) == 1)


def _are_steps(named: Named, closing: np.ndarray) -> bool:
    """Whether episodes end with a real step.

    RLDS says that the action and the reward of an `is_last` row mean nothing, but the builders of Open X-Embodiment
    put the last real action there, and often the only reward.
    """
    if not closing.any() or _is_set(named, "reward")[closing].any():
        return True
    continues = _is_set(named, DISCOUNT)
    if continues.any() and not continues[np.maximum(np.flatnonzero(closing) - 1, 0)].all():
        return False  # A discount of zero shows that the task ended one row earlier.
    return bool(_is_set(named, "action")[closing].any())


def _by_gaps(named: Named, job: Job) -> _RowReading | None:
    """Read rows whose action or reward is empty or NaN, if the table starts or ends with one."""
    rows = _rows(named)
    alignment = job.alignment or named.table.alignment
    outcomes = _per_row(named, "action", "reward").values()
    is_whole = all(isinstance(array, np.ndarray) and not np.isnan(array).any() for array in outcomes)
    if is_whole and named.table.final_rows is None:
        return None
    if named.table.final_rows is not None:
        last = np.isin(np.arange(rows), named.table.final_rows)
    elif alignment != "aligned" and (first := _leading_gaps(named, "action")) is not None:
        last = np.roll(first, -1)
        alignment = alignment or "late-action-reward"
    elif alignment != "aligned" and (first := _leading_gaps(named, "reward")) is not None:
        last = np.roll(first, -1)
        is_chance = np.count_nonzero(first) == 1 and named.table.episode is None and _is_set(named, "action")[-1]
        alignment = alignment or _choose(["aligned", "late-reward"] if is_chance else ["late-reward"], named, job)
    elif (gaps := _gaps(named, "action", -1)) is not None:
        last = gaps
    else:
        return None
    _check_episodes_end_there(named, last)
    job.show("each episode has one row without an action or without a reward")
    if not alignment and _is_set(named, "reward")[last].any():
        raise InvalidInput(
            "rows without an action hold a reward. Pass --layout late-reward if each row holds the reward for the "
            "previous row's action, or --layout aligned to leave the rewards of those rows out."
        )
    return _RowReading(last, alignment or "aligned")


def _leading_gaps(named: Named, role: str) -> np.ndarray | None:
    """Flag the rows in which the field is NaN, if they are the episodes' first and hold no reward."""
    first = _gaps(named, role, 0)
    if first is None or _is_set(named, "reward")[first].any():
        return None
    marked = _last_rows(named, len(first))
    return first if not marked[:-1].any() or np.array_equal(marked, np.roll(first, -1)) else None


def _gaps(named: Named, role: str, row: int) -> np.ndarray | None:
    """Flag the rows in which the field is NaN, if this row is one of them and no two are together."""
    arrays = sorted(_per_row(named, role).values(), key=row_bytes)
    if not arrays or _rows(named) < 2 or any(array.dtype.kind != "f" or not row_bytes(array) for array in arrays):
        return None
    # A compressed array is decoded from its start to reach its last row, so look at the small reward first.
    is_small = _rows(named) * row_bytes(arrays[0]) <= BLOCK_BYTES // 8
    if row and not is_small and any(nonzero(reward[-1:]).any() for reward in _per_row(named, "reward").values()):
        return None
    values = arrays[0][:] if is_small else arrays[0][-1:] if row else arrays[0][:1]
    if not np.isnan(values[row]).all():
        return None
    missing = np.ones(_rows(named), bool)
    for array in arrays:
        missing &= np.concatenate([np.isnan(rows).reshape(len(rows), -1).all(axis=1) for rows in chunks_of(array)])
    return missing if missing[row] and not (missing[1:] & missing[:-1]).any() else None


def _check_episodes_end_there(named: Named, is_final: np.ndarray) -> None:
    """A gap in the middle of an episode is a missing value, so whatever else marks the ends must agree."""
    marked = _last_rows(named, len(is_final))
    if not named.under("episode"):  # A flag may be on the last step or beside the final observation.
        marked[1:] |= marked[:-1] & ~is_final[:-1] & is_final[1:]
        marked[:-1] &= is_final[:-1] | ~is_final[1:]
    disagreeing = np.flatnonzero(marked[:-1] != is_final[:-1])
    if (named.table.lists_episodes or named.under("episode") or _per_row(named, *FLAGS)) and len(disagreeing):
        row = int(disagreeing[0])
        cause = "has no action, but its episode goes on" if is_final[row] else "ends an episode, but has an action"
        raise InvalidInput(
            f"most episodes seem to end with a row that holds only the final observation, but row {row + 1:,} of "
            f"the data {cause}. Correct or remove that row."
        )


def _by_option(named: Named, job: Job) -> _RowReading | None:
    if not job.alignment or not LATE[job.alignment]:
        return None
    for key, array in named.arrays.items():
        if plain(str(key[-1])) in ENVIRONMENTS and array.shape and len(np.unique(array[:_HEAD_ROWS])) > 1:
            raise InvalidInput(
                f"--layout {job.alignment} needs each environment's rows together, and {named.names[key]} changes. "
                "Save each environment in its own file, or shape the arrays (steps, environments, ...)."
            )
    rows = _rows(named)
    last = _last_rows(named, rows)
    if job.episode_length:
        last = np.arange(1, rows + 1) % (rows if job.episode_length == "all" else int(job.episode_length) + 1) == 0
        last[-1] = True
    elif not last[:-1].any() and named.table.episode is None:
        # Nothing else marks the episodes, so the dummy actions do.
        idle = ~_is_set(named, "action")
        dummies = np.roll(idle, -1) if "action" in LATE[job.alignment] else idle
        if dummies[-1] and not (idle[1:] & idle[:-1]).any() and _are_dummies(named.first("action"), idle):
            last = dummies
    return _RowReading(last, job.alignment)


def _by_zeros(named: Named, job: Job) -> _RowReading | None:
    """Look for first or last rows that hold zeros in place of an action and a reward."""
    action = named.first("action")
    if job.alignment or not named.table.is_plain:
        return None
    rows = min(_rows(named), _HEAD_ROWS)
    # DrQ saves an episode as observation, action, reward and discount, and a plain table may have the same keys.
    is_like_drq = _per_row(named, DISCOUNT) and _per_row(named, "reward") and not _per_row(named, *FLAGS, "episode")
    if is_like_drq:
        last = _last_rows(named, _rows(named))
        first = np.roll(last, 1)
        fits = ["late-action-reward"] if _are_dummies(action, first) else ["aligned", "late-action-reward"]
        alignment = _choose(["aligned"] if _is_set(named, "action", "reward")[first].any() else fits, named, job)
        return None if alignment == "aligned" else _RowReading(last, alignment)
    if action.dtype.kind != "f" or rows < 4 or _is_set(named, "action", rows=rows).all():
        return None

    last = _last_rows(named, rows)
    first = np.append(True, last[:-1])
    rewarded = _is_set(named, "reward", rows=rows)
    is_dense = bool(rewarded[~first & ~last].mean() > 0.9) if (~first & ~last).any() else False
    is_telling = np.count_nonzero(first) > 2
    if _are_dummies(window(action, 0, rows), first) and not rewarded[first].any() and (is_dense or is_telling):
        alignment = _choose(["late-action-reward", *([] if is_dense and is_telling else ["aligned"])], named, job)
    elif is_dense and _are_dummies(window(action, 0, rows), last):
        fits = [name for name, dummies in (("aligned", last), ("late-reward", first)) if not rewarded[dummies].any()]
        if not fits or (not is_telling and _is_set(named, *END_FLAGS, rows=rows).any()):
            return None
        alignment = fits[0] if is_telling or fits[0] == "aligned" else _choose(["aligned", *fits], named, job)
    else:
        return None
    job.show("each episode has one row with zeros for an action, and one with zeros for a reward")
    return _RowReading(_last_rows(named, _rows(named)), alignment)


def _are_dummies(action: Array, rows: np.ndarray) -> bool:
    """Whether the flagged rows, and no others, hold zeros that no policy would choose. A discrete 0 may be real."""
    if not is_real(action) or rows.all() or not rows.any() or not np.array_equal(~nonzero(action), rows):
        return False
    one_hot = True
    for chunk in chunks_of(action):
        values = chunk.reshape(len(chunk), -1)
        if action.dtype.kind == "f" and (values.shape[1] > 1 or (values > np.floor(values)).any()):
            return True
        one_hot &= values.shape[1] > 1 and values.min() >= 0 and values.sum(1).max() <= 1
    return one_hot


def _choose(fits: Collection[str], named: Named, job: Job, *, alike: bool = False) -> str:
    """Return the alignment that fits, or the first of several that are `alike` in the steps that they give."""
    listed = [alignment for alignment in LATE if alignment in fits]
    if len(listed) != 1 and not alike:
        options = "; ".join(f"--layout {each} if it holds {_MEANINGS[each]}" for each in listed or LATE)
        raise InvalidInput(f"its values do not show which step a row's action and reward belong to. Pass {options}.")
    keys = frozenset(named.table.arrays)
    earlier = job.fitting.setdefault(keys, listed)
    shared = [alignment for alignment in listed if alignment in earlier]
    if not shared:
        raise InvalidInput(
            f"a row seems to hold {_MEANINGS[listed[0]]}, but in an earlier file with the same keys, "
            f"{_MEANINGS[earlier[0]]}. Pass --layout {listed[0]} or --layout {earlier[0]} for all of them, or "
            "import them separately."
        )
    job.fitting[keys] = shared
    return shared[0]


def with_final_rows(
    named: Named, is_final: np.ndarray, alignment: str, job: Job, *, flags_states: bool = False
) -> Named:
    """End an episode at each flagged row. Arrays keep their spare rows, but for the end flags, which get one a step."""
    late = LATE[alignment]
    is_first = np.roll(is_final, 1)
    job.assume(f"an episode's last row holds its final observation, and a row holds {_MEANINGS[alignment]}")
    for role in ("action", "reward"):
        if _is_set(named, role)[is_first if role in late else is_final].any():
            job.skip(f"the {role} in an episode's {'first' if role in late else 'last'} row, though it is not zero")

    arrays = {key: array for key, array in named.arrays.items() if key[0] not in ("episode", "episode_start")}
    names = dict(named.names)
    flags = {key: array[:] for key, array in _per_row(named, *ENDING).items()}
    if not any(map(named.under, ENDING)) and DISCOUNT in late and (DISCOUNT,) in _per_row(named, DISCOUNT):
        flags["terminated",] = ~_is_set(named, DISCOUNT)
        names["terminated",] = "discount is zero"
    last_steps = np.flatnonzero(is_final & ~is_first) - 1
    for key, values in flags.items():
        on_steps = np.roll(values, -1, axis=0) if late or flags_states else np.array(values)
        if not late and not flags_states:  # The flag may be on the last step or beside the final observation.
            either = np.fmin if key[0] == "not_done" else np.fmax
            on_steps[last_steps] = either(values[last_steps], values[last_steps + 1])
        arrays[key] = on_steps[~is_final]
    if is_text(named.first("action")):  # Its dummies are not words.
        key = next(iter(named.under("action")))
        arrays[key] = ascending(arrays[key], np.flatnonzero(~(is_first if "action" in late else is_final)))
    lengths = np.diff(np.flatnonzero(is_final), prepend=-1) - 1
    late_names = [name for key, name in names.items() if key[0] in late]
    return Named(replace(named.table, lengths=lengths, final_rows=None, late=late_names), arrays, names)
