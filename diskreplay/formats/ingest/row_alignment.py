"""Check a table's row counts, and sort its arrays into fields, end flags and episode info."""

import re
from math import prod
from typing import Any

import numpy as np

from diskreplay.block import Info
from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import (
    MAX_STEP_BYTES,
    Array,
    Lazy,
    as_text,
    chunks_of,
    is_real,
    is_text,
    mapped,
    reshaped,
    row_bytes,
    whole,
)
from diskreplay.formats.ingest import suggestions, text_actions
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.checked_table import StepColumn, Steps
from diskreplay.formats.ingest.key_roles import (
    COUNTERS,
    FLAGS,
    NESTED,
    PICKLE_ADVICE,
    ROLES,
    SKIP,
    map_option,
    role_of,
    words_of,
)
from diskreplay.formats.ingest.table import PER_AGENT, Job
from diskreplay.store.schema import INDEX_COLUMNS, RESERVED
from diskreplay.tree import Key, name_of

_TIMES = ("time", "times", "timestamp", "timestamps", "stamp", "tick", "ticks")
_NO_REWARDS = {*COUNTERS, *_TIMES, "index", "idx", "id", "frame", "seed"}
"""Words for columns that count or tell the time."""


def align(named: Named, job: Job) -> Steps:
    """Line every array up with the steps, which the actions count. What fits nowhere is reported as skipped."""
    steps = _empty_steps(named, job)
    # The flags come first, because they may show that the observations have a spare row for each episode.
    for key in sorted(named.arrays, key=lambda key: (key[0] not in FLAGS, key[0] != "observation")):
        _add(steps, named, key, job)
    _check_observations(steps, named)
    _name_info(steps, named.table.info, job)
    has_reward = ("reward",) in steps.fields
    if steps.count:
        _refuse_partial_rewards(named.names.get(("reward",), "reward") if has_reward else "", job)
    if not has_reward:
        _note_missing_reward(named, job)
    return steps


def _empty_steps(named: Named, job: Job) -> Steps:
    table = named.table
    action = named.first("action")
    count = action.shape[0] if action.shape else 0
    flag_shapes = {array.shape for key, array in named.arrays.items() if key[0] in FLAGS}
    lengths = table.lengths
    if lengths is None and (table.episode is not None or flag_shapes == {()}):
        lengths = np.array([count])
    if lengths is not None:
        count = int(lengths.sum())
    inner_terminations = lengths is not None or table.inner_terminations
    steps = Steps(count, lengths, job.done or table.done, inner_terminations=inner_terminations, is_cut=table.is_cut)
    steps.ends_in_resets = table.ends_in_resets
    if lengths is None and isinstance(job.episode_length, int):
        stated = np.diff(np.append(np.arange(0, count, job.episode_length), count))
        if named.first("observation").shape[:1] == (count + len(stated),):  # Each has its final observation.
            steps.lengths = stated
    return steps


def info_name(key: Key) -> str:
    """Return what an array is called if it turns out to be episode info: "task" for observation/task."""
    return name_of(key[1:] if key[0] in NESTED else key)


def _add(steps: Steps, named: Named, key: Key, job: Job) -> None:
    array = named.arrays[key]
    name = named.names[key]
    target = name_of(key)
    if key[0] in FLAGS:
        _add_flag(steps, named, key, job)
    elif key[0] == "episode" and array.shape in ((steps.count,), (steps.count, 1)):
        steps.labels.append(reshaped(array, ()))
    elif key[0] == "next_observation" and is_text(array) and key[1:] and ("observation", *key[1:]) in named.arrays:
        return  # It goes with the observation's own text.
    elif key[0] == "episode" or not _add_field(steps, named, key, job):
        if not _add_info(steps, info_name(key), array, late=name in named.table.late):
            job.skip(f"{name}: {_why_not(array, job)}")
        if info_name(key) not in steps.episode_info:
            return  # `_name_info` reports the other kinds of info.
        target = "episode info"
    if array.shape:
        job.note("mapped", f"{name} -> {target}")


def _mismatch(steps: Steps, named: Named, key: Key) -> InvalidInput:
    shape = named.arrays[key].shape
    rows = f"{shape[0]:,}" if shape else "no"
    extra = shape[0] - steps.count if shape and key[0] == "observation" and not steps.flags else 0
    advice = ""
    if extra > 1 and not steps.count % extra:
        advice = f" If it holds {extra:,} episodes of one length, pass --episode-length {steps.count // extra}."
    return InvalidInput(
        f"the lengths do not match: {named.names[key]} has {rows} rows for {steps.count:,} steps. "
        f"It has {named.listing()}. Save one row a step in each array; observations may have one more an episode."
        + advice
    )


def _column(steps: Steps, named: Named, key: Key, array: Array) -> StepColumn | None:
    """Return the array as a column, if it has a row a step and perhaps a spare row an episode."""
    if array.shape[:1] == (steps.count,):
        return StepColumn(array)
    if steps.lengths is None or array.shape[:1] != (steps.count + len(steps.lengths),):
        return None
    # A spare reward or flag could be the first or the last, so the format has to have listed the episodes and said so.
    if named.table.lengths is not None or key[0] not in ROLES or key[0] == "observation":
        return StepColumn(array, closed=True, late=named.names[key] in named.table.late)
    return None


def _one_number(named: Named, key: Key) -> Array:
    """Return a flag without its axes of length 1."""
    array = named.arrays[key]
    name = named.names[key]
    if prod(array.shape[1:]) != 1:
        raise InvalidInput(
            f"{name} has the shape {array.shape}, but a {key[0]} flag is one number a step. If it has one for each "
            "agent, pass --layout per-agent. If it is something else, keep it as an extra field: "
            f"{map_option(f'my_{key[0]}', name)}."
        )
    return reshaped(array, ())


def _reward(named: Named, key: Key, job: Job) -> Array:
    """Return a reward as one number a step, or as one for each agent or objective."""
    array = named.arrays[key]
    name = named.names[key]
    if prod(array.shape[1:]) == 1:
        return reshaped(array, ())
    action = named.first("action")
    may_count_steps = len(action.shape) > 1 and abs(array.shape[1] - action.shape[1]) <= 1
    if may_count_steps and not named.table.lists_episodes and job.axes != PER_AGENT:
        raise InvalidInput(
            f"{name} has the shape {array.shape}. It has {named.listing()}. If a step has a reward for each agent or "
            "objective, pass --layout per-agent. If the second axis counts steps or environments, save every array "
            "with the same two leading axes."
        )
    job.assume(f"{name} holds {prod(array.shape[1:]):,} rewards a step, such as one for each agent")
    return array


def _add_flag(steps: Steps, named: Named, key: Key, job: Job) -> None:
    array = named.arrays[key]
    name = named.names[key]
    role = str(key[0])
    if array.dtype.kind == "O":
        raise _not_numbers(name, array, job)
    column = _column(steps, named, key, array)
    if column:
        column.array = mapped(_one_number(named, key), lambda rows: _as_flags(rows, name, role), (), bool)
    elif steps.lengths is not None and prod(array.shape) == len(steps.lengths):
        # There is one flag for each episode, which belongs to its last step.
        is_set = _as_flags(whole(array).reshape(-1), name, role) & (steps.lengths > 0)
        flagged = (np.cumsum(steps.lengths) - 1)[is_set]
        column = StepColumn(Lazy((steps.count,), np.dtype(bool), lambda a, b: np.isin(np.arange(a, b), flagged)))
    else:
        raise _mismatch(steps, named, key)
    if role == "not_done":
        # Beside a flag for every end, it is the mask that a learner bootstraps by, which is 0 only at terminations.
        steps.flags.setdefault("terminated" if named.under("done") else "done", column)
    else:
        steps.flags[role] = column


def _as_flags(values: np.ndarray, name: str, role: str) -> np.ndarray:
    """Return booleans that are true where the episode ends (or starts), so `not_done` is inverted."""
    if is_text(values):
        words = np.char.lower(np.char.strip(as_text(values)))
        true = np.isin(words, ["true", "1", "1.0"])
        false = np.isin(words, ["false", "0", "0.0"])
    else:
        true = values == 1
        false = values == 0
    if not (true | false).all():
        raise InvalidInput(
            f"{name} holds {values[~(true | false)].tolist()[0]!r}, but a {role} flag is 0 or 1. If it is something "
            f"else, keep it as an extra field: {map_option(f'my_{role}', name)}."
        )
    return false if role == "not_done" else true


def _add_field(steps: Steps, named: Named, key: Key, job: Job) -> bool:
    """Take the array as a field, if it is numbers with a row a step. Only an extra may fail to be."""
    array = named.arrays[key]
    name = named.names[key]
    has_role = key[0] in ROLES
    if key == ("action",) and is_text(array) and array.shape:
        array = text_actions.numbered(name, array, job) or array
    if array.dtype.kind not in "biufc":
        is_caption = is_text(array) and len(key) > 1  # such as an instruction among the observations
        if has_role and not is_caption:
            raise _not_numbers(name, array, job)
        return False

    if key[0] == "observation" and array.shape[:1] != (steps.count,) and steps.lengths is None:
        _find_closing_rows(steps, named, array)
    column = _column(steps, named, key, array)
    if column is None and key[0] == "observation" and array.shape[:1] == (steps.count + 1,) and steps.lengths is None:
        column = StepColumn(array)  # The one spare row follows the table's very last step.
    if column is None or (column.closed and key[0] == "next_observation"):
        if has_role:
            raise _mismatch(steps, named, key)
        return False
    if row_bytes(array) == 0:
        if has_role and len(key) == 1:
            raise InvalidInput(f"{name} is empty: its shape is {array.shape}. Choose another array with --map.")
        return False

    if key[0] == "next_observation":
        steps.following[("observation", *key[1:])] = array
        return True
    if key[0] == "reward":
        column.array = _reward(named, key, job)
    elif column.closed and not has_role:
        where = "before each episode's first step" if column.late else "after each episode's last step"
        job.skip(f"{name}: the row {where}")
    steps.fields[key] = column
    return True


def _not_numbers(name: str, array: Array, job: Job) -> InvalidInput:
    if array.dtype.kind != "O":
        content = f"text such as {_telling_text(array)!r}" if is_text(array) else array.dtype
        return InvalidInput(
            f"{name} holds {content}, not numbers. Convert it to numbers, or choose another array with --map."
        )
    if job.allow_pickle:
        return InvalidInput(f"{name} is {_why_not(array, job)}. Save it as numbers.")
    return InvalidInput(f"{name} is pickled. {PICKLE_ADVICE}")


def _telling_text(array: Array) -> str:
    """Return an example of a text array's values. One "n/a" among numbers makes them all text, so that is preferred."""
    head = suggestions.head_of(array) if array.shape else whole(array)
    texts = as_text(head).ravel().tolist() or [""]
    return str(next((text for text in texts if not re.fullmatch(r"[-+.\deE]+", text)), texts[0]))[:80]


def _find_closing_rows(steps: Steps, named: Named, observation: Array) -> None:
    """Take the episodes' lengths from the flags, if the observations then have one spare row for each episode."""
    if named.under("next_observation") or not observation.shape or observation.shape[0] < steps.count:
        return
    bounds = [np.array([0, steps.count])]
    for role, column in steps.flags.items():
        offset = 0 if role == "episode_start" else 1
        for chunk in chunks_of(column.array):
            bounds.append(np.flatnonzero(chunk) + offset)
            offset += len(chunk)
    lengths = np.diff(np.unique(np.concatenate(bounds)))
    if observation.shape[0] == steps.count + len(lengths):
        steps.lengths = lengths


def _add_info(steps: Steps, name: str, array: Array, *, late: bool) -> bool:
    """Take the array as episode info, if it is one value, a value an episode, or a text a step."""
    if not name or not (is_real(array) or is_text(array)):
        return False
    if array.shape == () or (array.shape == (1,) and steps.count != 1):
        steps.info[name] = whole(array).item()
    elif is_text(array) and array.shape == (steps.count,):
        steps.step_info[name] = StepColumn(array)
    elif steps.lengths is None:
        return False
    elif array.shape == steps.lengths.shape:
        steps.episode_info[name] = as_text(array[:])
    elif is_text(array) and array.shape == (steps.count + len(steps.lengths),):
        steps.step_info[name] = StepColumn(array, closed=True, late=late)
    else:
        return False
    return True


def _why_not(array: Array, job: Job) -> str:
    if array.dtype.kind == "O":
        return "not numbers of one shape" if job.allow_pickle else "pickled or ragged, and --allow-pickle was not given"
    return "not numbers" if array.dtype.kind not in "biufc" else "not one row of numbers a step"


def _check_observations(steps: Steps, named: Named) -> None:
    observations = {key: column.array for key, column in steps.observations().items()}
    if not observations or not any(key[0] == "action" for key in steps.fields):
        raise InvalidInput("its observation or its action holds no numbers. Choose other arrays with --map.")
    counts = {array.shape[0] for array in observations.values()}
    if len(counts) > 1 or (steps.following and counts != {steps.count}):
        raise _mismatch(steps, named, max(observations, key=lambda key: observations[key].shape[0]))
    shapes = {name_of(key): array.shape for key, array in observations.items()}
    next_shapes = {name_of(key): array.shape for key, array in steps.following.items()}
    if steps.following and shapes != next_shapes:
        raise InvalidInput(
            f"the observations are {shapes} but the next observations are {next_shapes}. They must be alike: choose "
            "the right arrays with --map, or leave the next ones out with --map skip=KEY."
        )
    size = sum(row_bytes(column.array) for column in (*steps.fields.values(), *steps.step_info.values()))
    if size > MAX_STEP_BYTES:
        raise InvalidInput(
            f"one step takes {size:,} bytes, over the limit of {MAX_STEP_BYTES >> 20} MiB. Check that the first axis "
            "counts steps, or leave large arrays out with --map skip=KEY."
        )


def _name_info(steps: Steps, from_format: dict[str, Any], job: Job) -> None:
    """Add the format's own episode info, and keep all of its names clear of the fields' and the store's."""
    taken = {*INDEX_COLUMNS, *RESERVED, *ROLES, *(key[0] for key in steps.fields)}

    def free(name: str) -> str:
        return f"source_{name}" if name in taken else name

    info: Info = {}
    for name, value in (from_format | steps.info).items():
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, int) and not -(2**63) <= value < 2**63:  # Half of Minari's seeds are this large.
            name = f"{name}_text"
            value = str(value)
        info[free(name)] = value
    steps.info = info
    steps.episode_info = {free(name): values for name, values in steps.episode_info.items()}
    steps.step_info = {free(name): column for name, column in steps.step_info.items()}
    for name in (*steps.info, *steps.step_info):
        if name not in job.text_fields:
            job.note("mapped", f"{name} -> episode info")


def _refuse_partial_rewards(name: str, job: Job) -> None:
    """`name` is what this table calls its reward, or "" if it has none."""
    if job.reward_name is None:
        job.reward_name = name
    if bool(name) != bool(job.reward_name):
        here, earlier = (f"the reward {name}", "none") if name else ("no reward", "one")
        raise InvalidInput(
            f"it has {here}, and earlier steps have {earlier}. Zeros would pass for real rewards. Import those "
            f"without on their own, with {map_option('reward', 'KEY')} if they have it under another name, "
            f"or leave out all rewards: {map_option(SKIP, name or job.reward_name)}."
        )


def _note_missing_reward(named: Named, job: Job) -> None:
    rows = named.first("action").shape[:1]
    columns = {
        name: array
        for name, array in named.extras().items()
        if array.shape in (rows, (*rows, 1)) and array.dtype.kind in "iuf" and not job.mentions(name)
    }
    columns = {name: array for name, array in columns.items() if _NO_REWARDS.isdisjoint(words_of(name))}
    likely = suggestions.by_names(columns, named.names.values(), ["reward"]).get("reward")
    advice = ""
    groups = {name.partition("/")[0] for name in named.extras() if "/" in name and not job.mentions(name)}
    likely = likely or next((group for group in sorted(groups) if role_of(group) == "reward"), None)
    if likely:
        advice = f" (if {likely} is the reward, pass {map_option('reward', likely)})"
    elif columns:
        advice = f" (if it is one of {', '.join(list(columns)[:6])}, pass {map_option('reward', 'KEY')})"
    job.assume(f"there is no reward; it reads as zero{advice}")
