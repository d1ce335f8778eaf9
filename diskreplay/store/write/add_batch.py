"""`Store.add_batch`: one step for each env.

A call's values are checked, cast to the store's dtypes, and joined into one array of bytes, the *inbox*. From there one
compiled loop moves each env's step to that env's lane of the buffer.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import Info
from diskreplay.errors import InvalidInput
from diskreplay.storage.manifest import Field
from diskreplay.storage.records import ORDER, PLACE, WORDS
from diskreplay.store.schema import OBSERVATION, as_values
from diskreplay.store.staging.arena import Arena
from diskreplay.store.staging.buffer import LANE_RUN, Buffer
from diskreplay.store.write import slips
from diskreplay.store.write.open_episodes import ENV_STEP, NEXT_ID, STOP_ID, EnvProgress
from diskreplay.store.write.validate import Leaves, admit, as_flags, cast, count_rows, next_key, next_leaves_of
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key

_ARRAY = np.ndarray
_BOOL = np.dtype(bool)
_BYTE = np.dtype(np.uint8)
_INT64 = np.dtype(np.int64)
_FLAG_NAMES = "terminated", "truncated", "mask"
_NEXT_OBSERVATION = next_key(OBSERVATION)


class _BatchLayout(NamedTuple):
    """Where the values lie in the inbox and where they go, for calls with one set of fields and one number of envs."""

    given: list[tuple[Key, np.dtype, tuple[int, ...]]]
    """For each value: its key, and the dtype and shape that need no cast."""
    flags: tuple[np.ndarray, np.ndarray]
    """False for each env, and True for each."""
    fields: np.ndarray
    """The `layout` of the compiled loop."""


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
    if type(next_observation) is _ARRAY:
        values = {**leaves, _NEXT_OBSERVATION: next_observation}
    else:
        values = leaves | {next_key(key): rows for key, rows in next_leaves_of(next_observation).items()}
    first = next(iter(values.values()))
    count = len(first) if type(first) is _ARRAY and first.ndim else _count_envs(values)
    signature = (count, *values)
    envs, most_envs = writer.streams[expert].envs_of(stream, count)

    kept = None if flags[2] is True and count else _kept_rows(writer, values, flags, expert, envs)
    if kept is not None and not len(kept):
        writer.require_open()
        _infos_by_env(info, count)
        return np.full(count, -1)

    ids = np.empty(count, _INT64)
    while True:
        buffer = writer.active.get(expert)
        layout = buffer.arena.batch_layouts.get(signature) if buffer and buffer.is_usable else None
        infos: Sequence[Info] = ()
        if layout is None or info is not None:
            infos = _admit(writer, values, flags, info, kept, is_first=layout is None)
        episodes = writer.episode_numbers
        if layout is None or episodes[NEXT_ID] + count > episodes[STOP_ID]:
            writer.buffer(expert, leaves, most_envs)
            writer.reserve_episodes(count)

        ready = writer.buffer(expert, None, most_envs)
        if layout is None or ready is not buffer:
            layout = ready.arena.batch_layouts[signature] = _lay_out(ready.arena, signature)
        inbox = _inbox(ready, layout, values, flags, kept)
        if _stage(writer, ready, expert, inbox, layout.fields, envs, infos, ids):
            return ids
        if ready is writer.active.get(expert):  # it is full, and was not sealed by a signal handler
            writer.rotate()


def _count_envs(values: Leaves) -> int:
    return count_rows({key: as_values(key, value) for key, value in values.items()}, "env")


def _kept_rows(
    writer: Writer, values: Leaves, flags: tuple[Any, Any, Any], expert: bool, envs: np.ndarray
) -> np.ndarray | None:
    """The rows that the mask keeps, or None if it keeps all."""
    terminated, truncated, mask = flags
    count = len(envs)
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


def _lay_out(arena: Arena, signature: tuple[Any, ...]) -> _BatchLayout:
    count, *keys = signature
    observations = {key: field for key, field in arena.fields.items() if key[0] == "observation"}
    fields = arena.fields | {next_key(key): field for key, field in observations.items()}
    keys = [key for key in keys if key in fields]  # another writer may just have dropped one
    given = [(key, fields[key].dtype, (count, *fields[key].shape)) for key in keys]
    sizes = [count * fields[key].nbytes for key in keys]
    starts = dict(zip(keys, accumulate(sizes, initial=len(_FLAG_NAMES) * count), strict=False))
    layout = [
        (field.nbytes, arena.offsets[key], starts.get(key, -1), starts[next_key(key)] if key in observations else -1)
        for key, field in arena.fields.items()
    ]
    return _BatchLayout(given, (np.zeros(count, bool), np.ones(count, bool)), np.array(layout, np.int64))


def _inbox(
    buffer: Buffer, layout: _BatchLayout, values: Leaves, flags: tuple[Any, Any, Any], kept: np.ndarray | None
) -> np.ndarray:
    """The bytes of the three flags, and then those of each value."""
    given, same_flags, _ = layout
    (count,) = shape = same_flags[0].shape
    pieces: list[np.ndarray] = []
    for flag in flags:
        if type(flag) is bool:
            flag = same_flags[flag]
        elif type(flag) is not _ARRAY or flag.dtype != _BOOL or flag.shape != shape:
            flag = as_flags(_FLAG_NAMES[len(pieces)], flag, count)
        pieces.append(flag)
    for key, dtype, shape in given:
        value = values[key]
        if type(value) is not _ARRAY or value.dtype != dtype or value.shape != shape:
            value = as_values(key, value)
            if value.shape[:1] != shape[:1]:
                _count_envs(values)  # raises
            chosen = ... if kept is None else kept
            rows = buffer.as_rows(cast(key, value[chosen], Field(dtype, shape[1:]), batched=True))
            value = np.empty(shape, dtype)
            value[chosen] = rows
        pieces.append(value)
    contiguous: Any = map(np.ascontiguousarray, pieces)
    return np.frombuffer(bytearray().join(contiguous), _BYTE)


def _stage(
    writer: Writer,
    buffer: Buffer,
    expert: bool,
    inbox: np.ndarray,
    layout: np.ndarray,
    envs: np.ndarray,
    infos: Sequence[Info],
    ids: np.ndarray,
) -> bool:
    """Move the steps from the inbox to `buffer`, and fill in `ids`. Return False if it is sealed or full."""
    progress = writer.streams[expert].envs
    stage_batch = buffer.stage_batch or _make_lanes(writer, buffer, progress)
    try:
        for position, info in enumerate(infos):
            if info:
                buffer.infos.note(buffer.count + position, info)
        staged = stage_batch(progress.table, progress.last, writer.episode_ids, inbox, layout, envs, ids)
        if not staged:
            buffer.infos.drop_uncounted()
    except BaseException:
        buffer.infos.drop_uncounted()
        raise
    return staged


def _make_lanes(writer: Writer, buffer: Buffer, progress: EnvProgress) -> Callable[..., bool]:
    """Get a buffer ready for its first batch."""
    from diskreplay.store.write.add_batch_kernel import stage_batch

    arena = buffer.arena
    if progress.table.shape[1] < arena.envs:
        progress.grow(arena.envs, sum(field.nbytes for key, field in arena.fields.items() if key[0] == "observation"))
    lanes = np.zeros((4, arena.envs), np.int64)
    lanes[LANE_RUN] = -1
    buffer.lanes = lanes
    writer.rows.note_lanes()
    data = buffer.data
    arrays = arena.memory, data[WORDS], data[ORDER], data[PLACE], buffer.records, buffer.counters, lanes
    numbers = arena.by_flags, buffer.first_row, buffer.first_step, buffer.run, buffer.id
    buffer.stage_batch = partial(stage_batch, *arrays, *numbers)
    return buffer.stage_batch
