"""`Store.add`: one step.

This runs once for every step of an environment, so it is written for speed. The first call with a set of fields is
checked in full and leaves a plan, and after that a value of the right dtype and shape costs two comparisons.
"""

from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import End, Info
from diskreplay.storage.manifest import Field
from diskreplay.store.schema import OBSERVATION, as_values
from diskreplay.store.staging.arena import Arena
from diskreplay.store.staging.buffer import (
    COUNT,
    DISTANCE,
    IS_OPEN,
    LONGEST_RUN,
    OBSERVATIONS_TOP,
    RUN_COUNT,
    STEPS_TOP,
    Buffer,
)
from diskreplay.store.write import slips
from diskreplay.store.write.continuity import distance_back, goes_on
from diskreplay.store.write.open_episodes import NEXT_ID, EpisodeProgress
from diskreplay.store.write.validate import Leaves, admit, as_flag, cast, next_key, next_leaves_of
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key

_ARRAY = np.ndarray
_ANY = float("inf")
_OPEN, _TERMINATED, _TRUNCATED = int(End.OPEN), int(End.TERMINATED), int(End.TRUNCATED)


class _StepTargets(NamedTuple):
    """Where in an arena the values of a call go. Its entries are plain tuples, which Python unpacks the quickest."""

    observations: list[tuple[Key, np.dtype, tuple[int, ...], np.ndarray]]
    """For each array of the observation: its key, dtype, shape and array in the arena."""
    given: list[tuple[Key, np.dtype, tuple[int, ...], np.ndarray, dict[type, float]]]
    """The same for the call's other fields, and the result of `_scalar_limits`."""
    absent: list[np.ndarray]
    """The arrays of the fields that the call leaves out."""


def add_step(
    writer: Writer,
    leaves: Leaves,
    next_observation: Any,
    terminated: Any,
    truncated: Any,
    expert: bool,
    info: Any,
    progress: EpisodeProgress | None = None,
) -> int:
    """Check a step, stage it, and return its id. `progress` is that of its source, if this is not `Store.add`."""
    if terminated is not None and type(terminated) is not bool:
        terminated = as_flag("terminated", terminated)
    if type(truncated) is not bool:
        truncated = as_flag("truncated", truncated)
    end = _TERMINATED if terminated else _TRUNCATED if truncated else _OPEN
    nexts: Leaves
    nexts = {OBSERVATION: next_observation} if type(next_observation) is _ARRAY else next_leaves_of(next_observation)
    keys = (*leaves, *nexts)

    while True:
        buffer = writer.active.get(expert)
        plan = buffer.arena.step_plans.get(keys) if buffer and buffer.is_usable else None
        if buffer is None or plan is None or info is not None:
            if plan is None:
                slips.check_names(writer, leaves)
            leaves, nexts, (info,) = admit(writer, leaves, nexts, [info], batched=False)
            buffer, plan = _make_room(writer, expert, leaves, keys)
        elif buffer.numbers[OBSERVATIONS_TOP] + 2 > buffer.slots or (writer.job and writer.job.failed):
            buffer, plan = _make_room(writer, expert, leaves, keys)

        step_id = _stage(writer, buffer, plan, progress or writer.streams[expert].single, leaves, nexts, end, info)
        if step_id is not None:
            return step_id


def _make_room(writer: Writer, expert: bool, leaves: Leaves, keys: tuple[Key, ...]) -> tuple[Buffer, _StepTargets]:
    """Return a buffer with room for a step, and the plan for it. A commit that has failed is raised here."""
    buffer = writer.active.get(expert)
    planned = buffer is not None and keys in buffer.arena.step_plans
    buffer = writer.buffer(expert, None if planned else leaves)
    if buffer.free_rows < 2:
        writer.rotate()
        buffer = writer.buffer(expert)
    plans = buffer.arena.step_plans
    if keys not in plans:
        plans[keys] = _make_plan(buffer.arena, leaves)
    return buffer, plans[keys]


def _make_plan(arena: Arena, leaves: Leaves) -> _StepTargets:
    plan = _StepTargets([], [], [])
    for key, field in arena.fields.items():
        array = arena.arrays[key]
        if key[0] == "observation":
            plan.observations.append((key, field.dtype, field.shape, array))
        elif key in leaves:
            plan.given.append((key, field.dtype, field.shape, array, _scalar_limits(field)))
        else:
            plan.absent.append(array)
    return plan


def _scalar_limits(field: Field) -> dict[type, float]:
    """The types of single numbers that a field takes without `cast`, each with the largest magnitude that fits."""
    if field.shape:
        return {}
    limits: dict[type, float] = {}
    if field.dtype.kind == "f":
        limits[float] = float(np.finfo(field.dtype).max)
        if field.dtype.itemsize == 8:
            limits[np.float32] = _ANY
    elif field.dtype.kind == "i":
        limits[int] = np.iinfo(field.dtype).max
    elif field.dtype.kind == "b":
        limits[bool] = _ANY
    limits[field.dtype.type] = _ANY
    return limits


def _stage(
    writer: Writer,
    buffer: Buffer,
    plan: _StepTargets,
    progress: EpisodeProgress,
    leaves: Leaves,
    nexts: Leaves,
    end: int,
    info: Info | None,
) -> int | None:
    """Put a step in `buffer`, by the rule in buffer.py. Return its id, or None if the buffer was sealed meanwhile."""
    numbers = buffer.numbers
    count = numbers[COUNT]
    row = numbers[STEPS_TOP]
    top = numbers[OBSERVATIONS_TOP]
    first_row = buffer.first_row
    observations, given, absent = plan

    # Write the values into free rows. A value that is refused half-way leaves no trace.
    starts_on = []
    ends_on = []
    for key, dtype, shape, array in observations:
        now = leaves[key]
        if type(now) is not _ARRAY or now.dtype != dtype or now.shape != shape:
            now = _as_row(buffer, key, now, dtype, shape)
        then = nexts[key]
        if type(then) is not _ARRAY or then.dtype != dtype or then.shape != shape:
            then = _as_row(buffer, next_key(key), then, dtype, shape)
        array[first_row + top] = then
        starts_on.append(now.tobytes())
        ends_on.append(then.tobytes())
    for key, dtype, shape, array, limits in given:
        value = leaves[key]
        kind = type(value)
        if kind is _ARRAY:
            fits = value.dtype == dtype and value.shape == shape
        else:
            fits = kind in limits and (limits[kind] is _ANY or abs(value) <= limits[kind])
        if not fits:
            value = _as_row(buffer, key, value, dtype, shape)
        array[first_row + row] = value
    for array in absent:
        array[first_row + row] = 0

    # Find the step's episode, and its run.
    episode = progress.episode
    step = progress.step
    has_jumped = starts_on != progress.last
    is_new_episode = not goes_on(step, has_jumped, writer.by_flags)
    distance = 0
    if is_new_episode:
        writer.reserve_episodes(1)
        distance = distance_back(writer.next_episode, episode, step)
        episode = writer.next_episode
        step = 0
    run = buffer.single_run
    runs = numbers[RUN_COUNT]
    if episode != buffer.single_episode or top != buffer.single_top or buffer.lengths[run] == LONGEST_RUN:
        run = runs
        runs += 1
        for _, _, _, array in observations:  # a run's first step needs its own observation too, before the next one
            array[first_row + top + 1] = array[first_row + top]
        _place_observation(plan, starts_on, first_row + top)
        start = buffer.first_step + row
        shift = top - row
        length = 0
        buffer.records[run, : DISTANCE + 1] = start, shift, length, episode, step, _OPEN, distance
        top += 1
    elif has_jumped:
        _place_observation(plan, starts_on, first_row + top - 1)
    buffer.words[row] = (buffer.run + run) << 2 | end
    buffer.order[count] = row - count
    buffer.place[row] = count - row
    next_step = 0 if end else step + 1

    try:
        if info:
            buffer.infos.note(count, info)
        if numbers[IS_OPEN]:  # No call, loop or branch from here to the return.
            buffer.lengths[run] += 1
            buffer.ends[run] = end
            buffer.single_run = run
            buffer.single_episode = episode
            buffer.single_top = top + 1
            numbers[OBSERVATIONS_TOP] = top + 1
            numbers[STEPS_TOP] = row + 1
            numbers[RUN_COUNT] = runs
            numbers[COUNT] = count + 1
            writer.episode_numbers[NEXT_ID] += is_new_episode
            progress.episode = episode
            progress.step = next_step
            progress.last = ends_on
            return buffer.id + count
    except BaseException:
        buffer.infos.drop_uncounted()
        raise
    return None


def _as_row(buffer: Buffer, key: Key, value: Any, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return buffer.as_rows(cast(key, as_values(key, value), Field(dtype, shape), batched=False))


def _place_observation(plan: _StepTargets, observation: list[bytes], row: int) -> None:
    for (_, dtype, shape, array), content in zip(plan.observations, observation, strict=True):
        array[row] = np.ndarray(shape, dtype, content)
