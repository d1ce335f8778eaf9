"""`Store.add_batch`: one step for each env.

A call's values are checked and copied into an inbox, which has the store's dtypes. From there one compiled loop moves
each env's step to that env's lane of the buffer.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import Info
from diskreplay.errors import InvalidInput
from diskreplay.storage.manifest import Field
from diskreplay.storage.records import ORDER, PLACE, WORDS
from diskreplay.store.schema import OBSERVATION, as_values
from diskreplay.store.staging.arena import Arena, allocate
from diskreplay.store.staging.buffer import LANE_RUN, Buffer
from diskreplay.store.write import slips
from diskreplay.store.write.open_episodes import ENV_STEP, NEXT_ID, STOP_ID
from diskreplay.store.write.validate import Leaves, admit, as_flags, cast, count_rows, next_key, next_leaves_of
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key

_ARRAY = np.ndarray
_BOOL = np.dtype(bool)
_FLAG_NAMES = "terminated", "truncated", "mask"
_NEXT_OBSERVATION = next_key(OBSERVATION)


class _Inbox:
    """Room for the values of one call, and the `layout` that tells the compiled loop where they are and go."""

    def __init__(self, arena: Arena):
        observations = {key: field for key, field in arena.fields.items() if key[0] == "observation"}
        self.observation_bytes = sum(field.nbytes for field in observations.values())
        self.fields = arena.fields | {next_key(key): field for key, field in observations.items()}
        self.memory, offsets, self.arrays = allocate(self.fields, arena.envs)
        self.flags = np.zeros((len(_FLAG_NAMES), arena.envs), bool)
        layout = []
        for key, field in arena.fields.items():
            next_offset = offsets[next_key(key)] if key in observations else -1
            layout.append((field.nbytes, arena.offsets[key], offsets[key], next_offset))
        self.layout = np.array(layout, np.int64)


class _InboxRows(NamedTuple):
    """Where in the inbox the values go, for calls with one set of fields and one number of envs."""

    given: list[tuple[Key, np.dtype, tuple[int, ...], np.ndarray]]
    """For each value: its key, the dtype and shape that need no cast, and its rows in the inbox."""
    absent: list[np.ndarray]
    """The rows of the fields that the call leaves out."""
    flags: list[np.ndarray]
    """The rows for terminated, truncated and mask."""


def add_batch(
    writer: Writer,
    leaves: Leaves,
    next_observation: Any,
    flags: tuple[Any, Any, Any],
    expert: bool,
    info: Any,
    stream: object = None,
) -> np.ndarray:
    """Check a step for each env, stage them, and return their ids.

    `flags` are terminated, truncated and mask. `stream` is the `Stream` that adds them, if one does.
    """
    values = dict(leaves)
    if type(next_observation) is _ARRAY:
        values[_NEXT_OBSERVATION] = next_observation
    else:
        values.update((next_key(key), rows) for key, rows in next_leaves_of(next_observation).items())
    first = next(iter(values.values()))
    count = len(first) if type(first) is _ARRAY and first.ndim else _count_envs(values)
    signature = (count, *values)
    envs, most_envs = writer.streams[expert].envs_of(stream, count)

    kept = _kept_rows(writer, values, flags, expert, envs)
    if kept is not None and not len(kept):
        writer.require_open()
        _infos_by_env(info, count)
        return np.full(count, -1)

    ids = np.empty(count, np.int64)
    while True:
        buffer = writer.active.get(expert)
        plan = buffer.arena.batch_plans.get(signature) if buffer and buffer.is_usable else None
        infos: list[Info] = []
        if plan is None or info is not None:
            infos = _admit(writer, values, flags, info, kept, is_first=plan is None)
        episodes = writer.episode_numbers
        if plan is None or episodes[NEXT_ID] + count > episodes[STOP_ID]:
            writer.buffer(expert, leaves, most_envs)
            writer.reserve_episodes(count)

        buffer = writer.buffer(expert, None, most_envs)
        plan = buffer.arena.batch_plans.get(signature) or _make_plan(buffer.arena, signature)
        _fill_inbox(buffer, plan, values, flags, kept)
        if _stage(writer, buffer, expert, envs, infos, ids):
            return ids
        if buffer is writer.active.get(expert):  # it is full, and was not sealed by a signal handler
            writer.rotate()


def _count_envs(values: Leaves) -> int:
    return count_rows({key: as_values(key, value) for key, value in values.items()}, "env")


def _kept_rows(
    writer: Writer, values: Leaves, flags: tuple[Any, Any, Any], expert: bool, envs: np.ndarray
) -> np.ndarray | None:
    """The rows that the mask keeps, or None if it keeps all."""
    terminated, truncated, mask = flags
    count = len(envs)
    if mask is True and count:
        return None
    if type(mask) is _ARRAY and mask.dtype == _BOOL and 0 < count == np.count_nonzero(mask):
        return None
    _count_envs(values)
    keeps = as_flags("mask", mask, count)
    ends = as_flags("terminated", terminated, count) | as_flags("truncated", truncated, count)
    steps = writer.streams[expert].envs.table[ENV_STEP]
    slips.check_mask(mask, keeps, ends, np.isin(envs, np.flatnonzero(steps)))
    return np.flatnonzero(keeps)


def _admit(
    writer: Writer, values: Leaves, flags: tuple[Any, Any, Any], info: Any, kept: np.ndarray | None, is_first: bool
) -> list[Info]:
    """Check the call in full, and declare what is new in it. Return the info of each row that is kept, if any."""
    count = _count_envs(values)
    for name, flag in zip(_FLAG_NAMES, flags, strict=True):
        as_flags(name, flag, count)
    infos = _infos_by_env(info, count)
    if infos and kept is not None:
        infos = [infos[row] for row in kept.tolist()]

    leaves = {}
    nexts = {}
    for key, value in values.items():
        rows = as_values(key, value)
        if kept is not None:  # skipped rows may hold anything
            rows = rows[kept]
        if key[0] == "next_observation":
            nexts[("observation", *key[1:])] = rows
        else:
            leaves[key] = rows
    if is_first:
        slips.check_names(writer, leaves)
        slips.warn_of_consecutive_rows(leaves, nexts)
    return admit(writer, leaves, nexts, infos, batched=True)[2]


def _infos_by_env(info: Any, count: int) -> list[Mapping[str, Any] | None]:
    if info is None:
        return []
    infos = list(info) if isinstance(info, Sequence) else [info] * count
    if len(infos) != count:
        raise InvalidInput(f"info has {len(infos)} entries for {count} envs. Give one dict, or one (or None) an env.")
    return infos


def _make_plan(arena: Arena, signature: tuple[Any, ...]) -> _InboxRows:
    count, *keys = signature
    if arena.inbox is None:
        arena.inbox = _Inbox(arena)
    plan = _InboxRows([], [], list(arena.inbox.flags[:, :count]))
    for key, array in arena.inbox.arrays.items():
        rows = array[:count]
        if key in keys:
            plan.given.append((key, rows.dtype, rows.shape, rows))
        else:
            plan.absent.append(rows)
    arena.batch_plans[signature] = plan
    return plan


def _fill_inbox(
    buffer: Buffer, plan: _InboxRows, values: Leaves, flags: tuple[Any, Any, Any], kept: np.ndarray | None
) -> None:
    given, absent, flag_rows = plan
    for key, dtype, shape, rows in given:
        value = values[key]
        if type(value) is _ARRAY and value.dtype == dtype and value.shape == shape:
            rows[...] = value
            continue
        value = as_values(key, value)
        if value.shape[:1] != shape[:1]:
            _count_envs(values)  # raises
        chosen = ... if kept is None else kept
        rows[chosen] = buffer.as_rows(cast(key, value[chosen], Field(dtype, shape[1:]), batched=True))
    for rows in absent:
        rows[...] = 0
    for position, flag in enumerate(flags):
        rows = flag_rows[position]
        if type(flag) is bool or (type(flag) is _ARRAY and flag.dtype == _BOOL and flag.shape == rows.shape):
            rows[...] = flag
        else:
            rows[...] = as_flags(_FLAG_NAMES[position], flag, len(rows))


def _stage(writer: Writer, buffer: Buffer, expert: bool, envs: np.ndarray, infos: list[Info], ids: np.ndarray) -> bool:
    """Move the steps from the inbox to `buffer`, and fill in `ids`. Return False if it is sealed or full."""
    arena = buffer.arena
    inbox = arena.inbox
    progress = writer.streams[expert].envs
    if progress.table.shape[1] < arena.envs:
        progress.grow(arena.envs, inbox.observation_bytes)
    if buffer.lanes is None:
        lanes = np.zeros((4, arena.envs), np.int64)
        lanes[LANE_RUN] = -1
        buffer.lanes = lanes

    data = buffer.data
    try:
        for position, info in enumerate(infos):
            if info:
                buffer.infos.note(buffer.count + position, info)
        staged = _kernel()(
            inbox.memory,
            inbox.flags,
            inbox.layout,
            arena.memory,
            data[WORDS],
            data[ORDER],
            data[PLACE],
            buffer.records,
            buffer.counters,
            buffer.lanes,
            progress.table,
            progress.last,
            writer.episode_ids,
            ids,
            envs,
            writer.by_flags,
            buffer.first_row,
            buffer.first_step,
            buffer.run,
            buffer.id,
        )
        if not staged:
            buffer.infos.drop_uncounted()
    except BaseException:
        buffer.infos.drop_uncounted()
        raise
    return staged


@cache
def _kernel() -> Callable[..., bool]:
    from diskreplay.store.write.add_batch_kernel import stage_batch

    return stage_batch
