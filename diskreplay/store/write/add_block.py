"""`Store.add_episode` and `Store.add_block`: many steps at once, which are kept whole or not at all."""

from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.block import Block, End, ranges
from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.storage import records as r
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.store.schema import as_values
from diskreplay.store.staging.arena import BUFFER_BYTES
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
from diskreplay.store.write import pass_through, slips
from diskreplay.store.write.continuity import goes_on
from diskreplay.store.write.open_episodes import NEXT_ID, EpisodeProgress
from diskreplay.store.write.validate import Leaves, admit, as_flags, count_rows
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key, name_of


def add_episode(writer: Writer, leaves: Leaves, terminated: Any, truncated: Any, expert: bool, info: Any) -> np.ndarray:
    """Append an episode, and return its steps' ids."""
    slips.check_names(writer, leaves)
    block = _episode_block(leaves, terminated, truncated, expert, info)
    id_ranges = add_block(writer, block, EpisodeProgress())
    return np.concatenate([np.arange(ids.start, ids.stop) for ids in id_ranges])


def add_block(writer: Writer, block: Block, progress: EpisodeProgress | None = None) -> list[range]:
    """Append a block, and return its steps' ids.

    Its first piece goes on with the episode that `progress` has open, if it starts on the observation that this left
    off at. By default that is the episode which the segment's last block left open.
    """
    block = _checked(block)
    if any(isinstance(rows, Encoded) for rows in block.data.values()):
        return _add_encoded(writer, block)
    data, _, infos = admit(writer, block.data, {}, block.infos or [], batched=True)
    block = replace(block, data=data, infos=infos or None)
    buffer = writer.buffer(block.expert, data)
    source = progress or writer.streams[block.expert].blocks
    writer.reserve_episodes(len(block.lengths))

    needed = len(block) + len(block.lengths)
    id_ranges: list[range] = []
    if needed > buffer.slots or writer.in_transaction:
        writer.atomically(lambda: id_ranges.extend(_stage_in_portions(writer, block, source)))
        return id_ranges

    # A block that fits in one buffer goes into one commit, so it needs no transaction.
    while True:
        buffer = writer.buffer(block.expert)
        if needed > buffer.slots:  # another writer has lowered the capacity, and buffers have shrunk
            return add_block(writer, block, progress)
        if needed > buffer.free_rows:
            writer.rotate()
            continue
        ids = _stage(writer, buffer, block, source)
        if ids is not None:
            return [ids]


def _add_encoded(writer: Writer, block: Block) -> list[range]:
    """Append a block whose `Encoded` fields keep their bytes, unless the store holds only pixels, or casts them."""
    encoded = {key: rows for key, rows in block.data.items() if isinstance(rows, Encoded)}
    stand_ins = {key: np.zeros((0, *rows.row.shape), rows.dtype) for key, rows in encoded.items()}
    data, _, infos = admit(writer, block.data | stand_ins, {}, block.infos or [], batched=True)
    can_keep = writer.backend.has_codecs and all(data[key].dtype == rows.dtype for key, rows in encoded.items())
    block = replace(block, data=data | encoded, infos=infos or None)
    id_ranges: list[range] = []

    def pass_on() -> None:
        writer.reserve_episodes(len(block.lengths))
        streams = writer.streams[block.expert]
        done = 0
        while done < len(block):
            buffer = pass_through.next_buffer(writer, block.expert, encoded)
            portion = _portion(block, done, buffer.free_rows)
            buffer.encoded = {key: _as_stored(portion, key) for key in writer.manifest.fields if key in encoded}
            ids = _stage(writer, buffer, portion, streams.encoded)
            assert ids is not None  # nothing seals a buffer that is not active
            writer.write_unstaged(buffer, streams.encoded.open_episodes())
            streams.encoded_buffer = buffer
            id_ranges.append(ids)
            done += len(portion)

    def decode() -> None:
        most_rows = max(2, BUFFER_BYTES // sum(rows.row.nbytes for rows in encoded.values()))
        done = 0
        while done < len(block):
            portion = _portion(block, done, most_rows)
            pixels = {key: np.asarray(rows) for key, rows in portion.data.items()}
            id_ranges.extend(add_block(writer, replace(portion, data=pixels)))
            done += len(portion)

    writer.atomically(pass_on if can_keep else decode)
    return id_ranges


def _as_stored(block: Block, key: Key) -> Encoded:
    """An encoded field's rows, with each unknown final observation as a copy of the one before."""
    rows = np.arange(len(block.data[key]))
    if key[0] == "observation":
        rows[(np.cumsum(block.lengths + 1) - 1)[~block.final]] -= 1
    return block.data[key][rows]


def _episode_block(leaves: Leaves, terminated: Any, truncated: Any, expert: bool, info: Any) -> Block:
    """Turn the arguments of `add_episode` into a block of one piece."""
    data: dict[Key, Any] = {
        key: value if isinstance(value, Encoded) else as_values(key, value) for key, value in leaves.items()
    }
    observations = {key: rows for key, rows in data.items() if key[0] == "observation"}
    length = count_rows({key: rows for key, rows in data.items() if key not in observations}, "step")
    observed = count_rows(observations, "observation")
    if not length or observed not in (length, length + 1):
        raise InvalidInput(
            f"the episode has {observed} observations and {length} actions. "
            "Give at least one action, and one observation more than actions, or as many."
        )
    has_final = observed > length
    if not has_final:
        for key, rows in observations.items():
            data[key] = np.concatenate([rows, rows[-1:]])

    stops = as_flags("terminated", terminated, length)
    timeouts = as_flags("truncated", truncated, length)
    if np.ndim(truncated) and timeouts[:-1].any():
        raise InvalidInput(
            f"truncated is set at step {timeouts.argmax()} of {length}, so these are several episodes. Add each alone."
        )
    end = End.TERMINATED if stops[-1] else End.TRUNCATED if timeouts[-1] else End.CUT
    return Block(
        data=data,
        lengths=np.array([length]),
        ends=np.array([end]),
        final=np.array([has_final]),
        terminated=stops if np.ndim(terminated) else None,
        infos=None if info is None else [info],
        expert=expert,
    )


def _checked(block: Block) -> Block:
    """Refuse a block whose arrays do not agree, and return it with the dtypes that the rest relies on."""
    if not isinstance(block, Block):
        raise InvalidType(f"the block is {type(block).__name__}. Give one from `blocks()`, or use add_episode.")
    lengths = np.asarray(block.lengths, np.int64)
    ends = np.asarray(block.ends)
    final = np.asarray(block.final, bool)
    size = int(lengths.sum())
    pieces = len(lengths)
    is_consistent = (
        pieces
        and lengths.min() > 0
        and lengths.shape == ends.shape == final.shape == (pieces,)
        and End.OPEN <= ends.min() <= ends.max() <= End.CUT
        and ends[:-1].all()  # only the last piece may be open,
        and (ends[-1] or final[-1])  # and then the observation to go on from is known
        and (block.infos is None or len(block.infos) == pieces)
        and (block.terminated is None or block.terminated.shape == (size,))
        and {"observation", "action"} <= {key[0] for key in block.data}
    )
    if not is_consistent:
        raise InvalidInput("the block lacks observations or actions, or its lengths, ends and infos do not agree.")
    for key, rows in block.data.items():
        wanted = size + pieces if key[0] == "observation" else size
        if np.shape(rows)[:1] != (wanted,):
            raise InvalidInput(f"{name_of(key)} has shape {np.shape(rows)}, and the block needs {wanted} rows of it.")
    return replace(block, lengths=lengths, ends=ends.astype(np.int64), final=final, expert=bool(block.expert))


def _stage_in_portions(writer: Writer, block: Block, progress: EpisodeProgress) -> list[range]:
    """Fill one buffer after another with slices of `block`. A piece that is split goes on as an open episode."""
    size = len(block)
    id_ranges = []
    done = 0
    while done < size:
        buffer = writer.buffer(block.expert)
        if buffer.free_rows < 2:
            writer.rotate()
            continue
        portion = _portion(block, done, buffer.free_rows)
        ids = _stage(writer, buffer, portion, progress)
        if ids is not None:
            id_ranges.append(ids)
            done += len(portion)
    return id_ranges


def _portion(block: Block, start: int, most_rows: int) -> Block:
    """As many steps from `start` on as have at most so many observations, which take the most room."""
    starts = block.starts
    closing_rows = starts + block.lengths + np.arange(len(starts))
    size = len(block)
    piece = int(starts.searchsorted(start, "right")) - 1
    last_row = start + piece + most_rows - 1
    stop = min(size, last_row - int(closing_rows.searchsorted(last_row)))
    return block if stop - start == size else block.slice(start, stop)


def _stage(writer: Writer, buffer: Buffer, block: Block, progress: EpisodeProgress) -> range | None:
    """Put a block that fits in `buffer`, by the rule in buffer.py. Return its ids, or None if it was sealed."""
    numbers = buffer.numbers
    count = numbers[COUNT]
    size = len(block)
    pieces = len(block.lengths)
    block = replace(block, data={key: buffer.as_rows(rows) for key, rows in block.data.items()})
    observations = [block.data[key] for key in buffer.arena.fields if key[0] == "observation"]
    observations += [rows[[0, -1]].digests() for key, rows in buffer.encoded.items() if key[0] == "observation"]

    has_jumped = [rows[0].tobytes() for rows in observations] != progress.last
    continues = goes_on(progress.step, has_jumped, writer.by_flags)
    episodes = writer.next_episode - continues + np.arange(pieces)
    first_steps = np.zeros(pieces, np.int64)
    if continues:
        episodes[0] = progress.episode
        first_steps[0] = progress.step
    distances = writer.streams[block.expert].block_links.distances(block, episodes)
    runs = _fill_free_rows(buffer, block, episodes, first_steps, distances)

    last_episode = int(episodes[-1])
    next_step = int(first_steps[-1] + block.lengths[-1]) if block.ends[-1] == End.OPEN else 0
    ends_on = [rows[-1].tobytes() for rows in observations]
    ids = range(buffer.id + count, buffer.id + count + size)
    try:
        for start, info in zip(block.starts.tolist(), block.infos or (), strict=False):
            if info:
                buffer.infos.note(count + start, info)
        if numbers[IS_OPEN]:  # No call, loop or branch from here to the return.
            numbers[OBSERVATIONS_TOP] += size + pieces
            numbers[STEPS_TOP] += size
            numbers[RUN_COUNT] += runs
            numbers[COUNT] += size
            writer.episode_numbers[NEXT_ID] += pieces - continues
            progress.episode = last_episode
            progress.step = next_step
            progress.last = ends_on
            return ids
    except BaseException:
        buffer.infos.drop_uncounted()
        raise
    return None


def _fill_free_rows(
    buffer: Buffer, block: Block, episodes: np.ndarray, first_steps: np.ndarray, distances: np.ndarray
) -> int:
    """Write a block's values and its runs. Return how many runs that makes."""
    count = buffer.count
    row = buffer.numbers[STEPS_TOP]
    top = buffer.numbers[OBSERVATIONS_TOP]
    size = len(block)
    pieces = len(block.lengths)
    starts = block.starts
    step_rows = slice(row, row + size)
    first_observations = top + starts + np.arange(pieces)

    unknown = (first_observations + block.lengths)[~block.final]
    for key in buffer.arena.fields:
        array = buffer.data[key]
        if key[0] != "observation":
            array[step_rows] = block.data.get(key, 0)
            continue
        array[top : top + size + pieces] = block.data[key]
        if len(unknown):  # an unknown final observation is stored as a copy of the one before
            array[unknown] = array[unknown - 1]

    terminated, truncated = block.flags()
    is_terminated = (block.ends != End.OPEN) & terminated[starts + block.lengths - 1]
    records = np.zeros((pieces, DISTANCE + 1), np.int64)
    records[:, r.START] = buffer.first_step + row + starts
    records[:, r.SHIFT] = first_observations - row - starts
    records[:, r.LENGTH] = block.lengths
    records[:, r.EPISODE] = episodes
    records[:, r.STEP] = first_steps
    records[:, r.END] = np.where(is_terminated, End.TERMINATED, block.ends) + r.BLIND * ~block.final
    records[:, DISTANCE] = np.where(first_steps, 0, distances)
    if size > LONGEST_RUN:
        records = _split_long_runs(records)
    buffer.records[buffer.runs : buffer.runs + len(records), : DISTANCE + 1] = records

    runs = buffer.run + buffer.runs + np.arange(len(records))
    buffer.data[r.WORDS][step_rows] = np.repeat(runs << 2, records[:, r.LENGTH]) | 2 * truncated | terminated
    buffer.data[r.ORDER][count : count + size] = row - count
    buffer.data[r.PLACE][step_rows] = count - row
    return len(records)


def _split_long_runs(records: np.ndarray) -> np.ndarray:
    """Return shorter runs over the same rows. Each starts on the closing row of the one before it."""
    counts = (records[:, r.LENGTH] + LONGEST_RUN - 1) // LONGEST_RUN
    steps_before = ranges(np.zeros_like(counts), counts) * LONGEST_RUN
    split = np.repeat(records, counts, axis=0)
    steps_left = split[:, r.LENGTH] - steps_before
    split[:, r.START] += steps_before
    split[:, r.STEP] += steps_before
    split[:, r.LENGTH] = np.minimum(steps_left, LONGEST_RUN)
    split[steps_left > LONGEST_RUN, r.END] = End.OPEN
    split[steps_before > 0, DISTANCE] = 0
    return split
