"""The compiled loop of `add_batch`. Importing this loads Numba, so only the first `add_batch` does.

It copies rows as bytes, so it is compiled once for all dtypes. Every index comes from the writer's own counters and
none from a file.
"""

import numpy as np

from diskreplay.block import End
from diskreplay.compiling import allow_in_kernels, in_place, inlined
from diskreplay.storage.read.pointers import copy_bytes, fill_bytes, pointer_to
from diskreplay.storage.records import END, EPISODE, LENGTH, SHIFT, START, STEP
from diskreplay.store.staging.buffer import (
    COUNT,
    DISTANCE,
    IS_OPEN,
    LANE_OBSERVATION_ROW,
    LANE_RUN,
    LANE_STEP_ROW,
    LANE_STOP,
    LONGEST_RUN,
    OBSERVATIONS_TOP,
    RUN_COUNT,
    STEPS_TOP,
)
from diskreplay.store.write.continuity import distance_back, goes_on
from diskreplay.store.write.open_episodes import ENV_EPISODE, ENV_STEP, NEXT_ID

_TERMINATED, _TRUNCATED = int(End.TERMINATED), int(End.TRUNCATED)

allow_in_kernels(goes_on, distance_back)


@in_place
def stage_batch(
    memory: np.ndarray,
    words: np.ndarray,
    order: np.ndarray,
    place: np.ndarray,
    records: np.ndarray,
    counters: np.ndarray,
    lanes: np.ndarray,
    by_flags: bool,
    first_row: int,
    first_step: int,
    first_run: int,
    first_id: int,
    progress: np.ndarray,
    last: np.ndarray,
    episode_ids: np.ndarray,
    inbox: np.ndarray,
    layout: np.ndarray,
    envs: np.ndarray,
    ids: np.ndarray,
) -> bool:
    """Move a step for each env from the inbox to a buffer. Return False, with none moved, if it is sealed or full.

    Args:
        memory: The arena's bytes.
        words, order, place, records, counters, lanes: The buffer's arrays of those names.
        by_flags: Whether an episode goes on whatever its next observation is.
        first_row, first_step, first_run, first_id: The buffer's `first_row`, `first_step`, `run` and `id`.
        progress, last: The arrays of the segment's `EnvProgress`.
        episode_ids: The writer's leased episode ids, of which there is one for each row.
        inbox: The bytes of the call. They start with three flags for each row: terminated, truncated, and added.
        layout: For each field: its bytes a row, and its offsets in `memory`, in `inbox`, and in `inbox` again for the
            next observation. An offset in `inbox` is -1 if the call has no such value.
        envs: The env of each of the call's rows.
        ids: Gets the id of each row's step, or -1.
    """
    flags = inbox[: 3 * len(ids)].reshape((3, len(ids)))
    if not counters[IS_OPEN] or not _give_lanes(flags[2], envs, len(words), counters, lanes):
        return False
    observation_bytes = len(last) // progress.shape[1]

    for given in range(len(ids)):
        if not flags[2, given]:
            ids[given] = -1
            continue
        env = envs[given]

        has_jumped = False
        remembered = env * observation_bytes
        for field in range(len(layout)):
            size = layout[field, 0]
            if layout[field, 3] >= 0:
                has_jumped |= _differ(last, remembered, inbox, layout[field, 2] + given * size, size)
                _copy(last, remembered, inbox, layout[field, 3] + given * size, size)
                remembered += size
        step = progress[ENV_STEP, env]
        distance = 0
        if not goes_on(step, has_jumped, by_flags):
            distance = distance_back(episode_ids[NEXT_ID], progress[ENV_EPISODE, env], step)
            step = 0
            progress[ENV_EPISODE, env] = episode_ids[NEXT_ID]
            episode_ids[NEXT_ID] += 1

        run = lanes[LANE_RUN, env]
        row = lanes[LANE_STEP_ROW, env]
        observation_row = lanes[LANE_OBSERVATION_ROW, env]
        is_new_run = run < 0 or step == 0 or records[run, LENGTH] == LONGEST_RUN
        if is_new_run:
            run = counters[RUN_COUNT]
            counters[RUN_COUNT] += 1
            records[run, START] = first_step + row
            records[run, SHIFT] = observation_row - row
            records[run, LENGTH] = 0
            records[run, EPISODE] = progress[ENV_EPISODE, env]
            records[run, STEP] = step
            records[run, DISTANCE] = distance
            observation_row += 1  # the row before it takes the step's own observation

        for field in range(len(layout)):
            size = layout[field, 0]
            array = layout[field, 1] + first_row * size
            value = layout[field, 2] + given * size
            if layout[field, 2] < 0:
                fill_bytes(pointer_to(memory) + array + row * size, 0, size)
            elif layout[field, 3] < 0:
                _copy(memory, array + row * size, inbox, value, size)
            else:
                if is_new_run or by_flags:
                    _copy(memory, array + (observation_row - 1) * size, inbox, value, size)
                _copy(memory, array + observation_row * size, inbox, layout[field, 3] + given * size, size)

        end = _TERMINATED if flags[0, given] else _TRUNCATED if flags[1, given] else 0
        count = counters[COUNT]
        words[row] = (first_run + run) << 2 | end
        order[count] = row - count
        place[row] = count - row
        records[run, LENGTH] += 1
        records[run, END] = end
        lanes[LANE_RUN, env] = run
        lanes[LANE_STEP_ROW, env] = row + 1
        lanes[LANE_OBSERVATION_ROW, env] = observation_row + 1
        progress[ENV_STEP, env] = 0 if end else step + 1
        counters[COUNT] = count + 1
        ids[given] = first_id + count
    return True


@in_place
def _give_lanes(added: np.ndarray, envs: np.ndarray, slots: int, counters: np.ndarray, lanes: np.ndarray) -> bool:
    """See to it that each env that adds a step has a lane with two free rows. Return whether that is possible."""
    lacking = 0
    for given in range(len(added)):
        env = envs[given]
        if added[given] and lanes[LANE_OBSERVATION_ROW, env] + 2 > lanes[LANE_STOP, env]:
            if lanes[LANE_STOP, env]:
                return False
            lacking += 1
    if not lacking:
        return True

    # An eighth of the buffer is left for the other ways to add.
    top = counters[OBSERVATIONS_TOP]
    fair_share = max(2, slots * 7 // 8 // lanes.shape[1])
    width = min(fair_share, (slots - top) // lacking)
    if width < 2:
        return False
    for given in range(len(added)):
        env = envs[given]
        if added[given] and not lanes[LANE_STOP, env]:
            lanes[LANE_STEP_ROW, env] = top
            lanes[LANE_OBSERVATION_ROW, env] = top
            top += width
            lanes[LANE_STOP, env] = top
    counters[STEPS_TOP] = top
    counters[OBSERVATIONS_TOP] = top
    return True


@inlined
def _copy(target: np.ndarray, target_start: int, source: np.ndarray, source_start: int, size: int) -> None:
    """Copy between flat arrays of bytes. Numba would compile an assignment of slices to a loop over single bytes."""
    assert 0 <= target_start <= target_start + size <= len(target)
    assert 0 <= source_start <= source_start + size <= len(source)
    copy_bytes(pointer_to(target) + target_start, pointer_to(source) + source_start, size)


@in_place
def _differ(one: np.ndarray, one_start: int, other: np.ndarray, other_start: int, size: int) -> bool:
    # With unsigned indexes and no early return, many bytes can be compared at a time.
    found = False
    for byte in range(size):
        found |= one[np.uint64(one_start + byte)] != other[np.uint64(other_start + byte)]
    return found
