"""One Parquet table with a row for each step."""

import base64
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import End, ranges
from diskreplay.errors import InvalidInput
from diskreplay.formats.sidecar.export_files import table_fingerprint
from diskreplay.formats.writers.columns import PREFIX, ExportBlock, ExportColumn, Role, bytes_of
from diskreplay.formats.writers.job import ExportJob, as_valid_utf8
from diskreplay.optional import require
from diskreplay.text import counted
from diskreplay.tree import name_of

pa = require("pyarrow", "parquet")
pq = require("pyarrow.parquet", "parquet")

MAX_SIDECAR_BYTES = 32 << 20
"""Readers load the whole footer, and refuse one of 100 MB."""


def write(job: ExportJob, path: Path) -> None:
    index_names = [job.claim(name) for name in ("episode", "step", "expert")]
    _add_columns(job)
    info_names = [job.claim(as_valid_utf8(key)) for key in job.survey.info_types]
    names = [*index_names, *(column.name for column in job.columns), *info_names]

    tables = _tables(job, names)
    first = next(tables)
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": index_names}
    with pa.OSFile(str(path), "wb") as file, pq.ParquetWriter(file, first.schema, **options) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
        sidecar, size = job.sidecar.finish(table_fingerprint(path, file.tell(), names))
        if size > MAX_SIDECAR_BYTES:
            raise InvalidInput(
                f"{job.out}: the episode index and info take {size:,} bytes, and a Parquet footer has room for "
                f"{MAX_SIDECAR_BYTES:,}. Export fewer episodes, or to npz."
            )
        writer.add_key_value_metadata({PREFIX: base64.b64encode(sidecar.read())})


def _add_columns(job: ExportJob) -> None:
    job.add_tree("observation", "observation", separator=".")
    job.add_tree("action", "action", separator=".")
    job.add_tree("reward", "reward")
    job.add_tree("next_observation", "observation", Role.NEXT, separator=".")
    job.add("terminated", Role.TERMINATED)
    job.add("truncated", Role.STOPPED)
    job.add_extras(separator=".")
    for column in job.columns:
        if column.dtype.kind == "c" or 0 in column.shape:
            raise InvalidInput(f"Parquet cannot hold {name_of(column.key)}: it is complex or empty. Export to npz.")
        if _is_image(column):
            job.notes.append(f"Each {column.name} is the raw bytes of a uint8 array of shape {column.shape}.")
    if job.survey.dangling:
        job.notes.append(f"next_observation is null where it is unknown: on {counted(job.survey.dangling, 'step')}.")
    job.note_hidden()


def _tables(job: ExportJob, names: list[str]) -> Iterator[Any]:
    """Yield an Arrow table for each block."""
    metadata = {column.name: {"shape": ",".join(map(str, column.shape))} for column in job.columns if _is_image(column)}
    first_episode = 0
    first_step = 0  # above 0 where an episode goes on from the last block
    for part in job.parts(copy_finals=False):  # the footer has little room
        block = part.block
        piece_of_step = np.repeat(np.arange(len(block.lengths)), block.lengths)
        first_steps = np.zeros_like(block.lengths)
        first_steps[0] = first_step
        steps = ranges(first_steps, block.lengths)

        arrays = [first_episode + piece_of_step, steps, np.full(len(block), block.expert)]
        arrays += [_array(column, part, job.survey.dangling > 0) for column in job.columns]
        arrays += [_info(part, key, kind).take(piece_of_step) for key, kind in job.survey.info_types.items()]
        table = pa.table(arrays, names=names)
        yield table.cast(pa.schema(field.with_metadata(metadata.get(field.name, {})) for field in table.schema))

        first_episode += int(part.closes.sum())
        first_step = int(steps[-1]) + 1 if block.ends[-1] == End.OPEN else 0


def _is_image(column: ExportColumn) -> bool:
    """Parquet would widen each byte of a list to 32 bits and give it a nesting level."""
    return column.dtype == np.uint8 and len(column.shape) >= 2


def _array(column: ExportColumn, part: ExportBlock, any_dangling: bool) -> Any:
    """Return a column's rows as an Arrow array with a value, or a null, for each step."""
    rows = column.rows(part)
    has_nulls = any_dangling and column.role == Role.NEXT
    if _is_image(column):
        # Not binary of a fixed size, which Hugging Face `datasets` has no type for.
        offsets = np.arange(len(rows) + 1, dtype=np.int32) * np.int32(column.row_bytes)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(bytes_of(rows))]
        array = pa.Array.from_buffers(pa.binary(), len(rows), buffers)
    else:
        array = pa.array(rows.reshape(-1))
        for size in reversed(column.shape):
            if has_nulls:  # many readers fail on a null among lists of a fixed size
                array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
            else:
                array = pa.FixedSizeListArray.from_arrays(array, size)
    if not has_nulls:
        return array
    known = np.zeros(len(part.block), bool)
    known[ranges(part.block.starts, column.counts(part))] = True
    return array.take(pa.array(np.cumsum(known) - 1, mask=~known))


def _info(part: ExportBlock, key: str, kind: type) -> Any:
    """Return one info key's value for each piece. Text is a dictionary, so that repeating it costs no memory."""
    values = [info.get(key) for info in part.block.infos or [{}] * len(part.shown)]
    if kind is str:
        return pa.array([value and as_valid_utf8(str(value)) for value in values], pa.string()).dictionary_encode()
    return pa.array([None if value is None else kind(value) for value in values], pa.from_numpy_dtype(kind))
