"""From a buffer to a commit of its part. A buffer may have gaps, since each env has a lane of its own."""

from dataclasses import replace

import numpy as np

from diskreplay.block import End, ranges
from diskreplay.storage import records as r
from diskreplay.storage import run_text
from diskreplay.storage.backend import Backend
from diskreplay.storage.codecs.by_name import is_lossy
from diskreplay.storage.codecs.settings import choose_codec
from diskreplay.storage.manifest import TEXT, Field, Manifest, Part, space_of
from diskreplay.store.staging.buffer import DISTANCE, Buffer
from diskreplay.store.write.layer_rows import GroupWriter
from diskreplay.store.write.lossy_rows import encode_staged
from diskreplay.store.write.part_rows import InfoTexts, PartCommit
from diskreplay.tree import Key


def write_buffer(
    backend: Backend, manifest: Manifest, part: Part, buffer: Buffer, known_texts: InfoTexts
) -> tuple[Part, InfoTexts]:
    """Write a buffer that has steps. Return the part that includes them, and the infos that their runs point to."""
    output = GroupWriter(backend, part, manifest.capacity)
    written = {*buffer.arena.names.values(), *r.INDEX}
    for name, array in part.arrays.items():
        if name not in written and array.stop is None:  # its field was dropped
            output.group.arrays[name] = replace(array, stop=part.stop[array.space])

    runs = buffer.records[: buffer.runs]
    shares_first = np.diff(runs[:, r.EPISODE], prepend=buffer.previous) == 0
    shares_first &= not buffer.arena.by_flags
    commit = PartCommit(output, runs, shares_first, known_texts)

    firsts = runs[:, r.START] - buffer.first_step
    left_out = np.append(False, shares_first[1:])
    steps = ranges(firsts, commit.lengths)
    observations = ranges(firsts + runs[:, r.SHIFT] + left_out, commit.lengths + 1 - left_out)
    for key in (*buffer.arena.fields, *buffer.encoded):
        _write_field(commit, output, buffer, key, steps if space_of(key) == "steps" else observations)
    commit.write_texts(*_run_texts(buffer, runs))
    flags = _gather(buffer.data[r.WORDS], steps) & (End.TERMINATED | End.TRUNCATED)
    commit.finish(flags, steps + _gather(buffer.data[r.PLACE], steps), manifest.ticket)
    return output.group, commit.texts


def _write_field(commit: PartCommit, output: GroupWriter, buffer: Buffer, key: Key, staged: np.ndarray) -> None:
    name = buffer.arena.names[key]
    encoded = buffer.encoded.get(key)
    if encoded is not None:
        output.plan(name, space_of(key), encoded.row, encoded.codec)
    elif name not in output.group.arrays:
        rows = _gather(buffer.data[key], staged)
        if key[0] not in ("observation", "action", "reward") and not rows.reshape(-1).view(np.uint8).any():
            return  # an extra gets its array with its first value
        output.plan(name, space_of(key), Field(rows.dtype, rows.shape[1:]), choose_codec(output.group, key, rows))

    codec = output.group.arrays[name].codec
    if is_lossy(codec):
        encoded = encode_staged(buffer, key, codec, output.group.open) if encoded is None else encoded
        assert encoded.codec == codec
        commit.write_field(key, name, encoded[staged])
    else:
        commit.write_field(key, name, _gather(buffer.data[key], staged))


def _run_texts(buffer: Buffer, records: np.ndarray) -> tuple[list[int], list[bytes]]:
    """The runs that have a text, and those texts."""
    infos = buffer.infos.by_episode()
    texts = [key for key, row in buffer.arena.fields.items() if row.dtype == TEXT]
    has_text = (records[:, DISTANCE] > 0) | np.isin(records[:, r.EPISODE], list(infos)) | bool(texts)
    columns = [r.START, r.SHIFT, r.LENGTH, r.EPISODE, DISTANCE]
    contents = []
    for start, shift, length, episode, distance in records[has_text][:, columns].tolist():
        first = start - buffer.first_step
        rows = {"steps": slice(first, first + length), "observations": slice(first + shift, first + shift + length + 1)}
        strings = buffer.strings.named_by([buffer.data[key][rows[space_of(key)]] for key in texts]) if texts else []
        contents.append(run_text.compose(infos.get(episode, {}), distance, strings))
    return np.flatnonzero(has_text).tolist(), contents


def _gather(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return these rows as the disk holds them, without a copy if they are consecutive."""
    if array.dtype == TEXT:
        array = array.view(np.uint64)
    if (np.diff(rows) == 1).all():
        return array[rows[0] : rows[-1] + 1]
    return array.take(rows, 0)
