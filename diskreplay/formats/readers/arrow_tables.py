"""What Parquet and Arrow files share: a table whose rows are steps, or whose rows are whole episodes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import media
from diskreplay.formats.arrays.arrow_columns import convert, is_list, list_lengths
from diskreplay.formats.arrays.lazy import Array
from diskreplay.formats.ingest.expected_roles import roles_of, wanted_roles
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects.episode_lists import episode_tables
from diskreplay.formats.objects.field_lookup import has_data
from diskreplay.optional import require

_ROLES = {"__index_level_0__": "skip"}
_EPISODES_AT_ONCE = 256


@dataclass
class ArrowSource:
    schema: Any
    rows: int
    batches: Callable[[list[str]], Iterable[Any]]
    """Yields record batches of the named columns, from the first row on."""

    def column(self, name: str) -> Iterator[Any]:
        return (batch.column(name) for batch in self.batches([name]))


def tables(source: ArrowSource, format: str, job: Job) -> Iterator[Table]:
    steps_column = _column_of_steps(source.schema, job)
    if steps_column is None and not _has_episode_rows(source, job):
        arrays = convert(source.schema, source.rows, source.column, job)
        yield Table(format, _with_images(arrays, job), _ROLES)
        return
    job.assume("each row is one episode")
    template = Table(format, {}, _ROLES)
    count = 0
    for batch in source.batches(source.schema.names):
        for start in range(0, batch.num_rows, _EPISODES_AT_ONCE):
            rows = range(start, min(start + _EPISODES_AT_ONCE, batch.num_rows))
            episodes = [_episode(batch, row, steps_column, job) for row in rows]
            yield from episode_tables(episodes, template, job, first_number=count)
            count += len(episodes)


def _with_images(arrays: dict[str, Array], job: Job) -> dict[str, Array]:
    """Keep the images, which Hugging Face saves as structs of `bytes` and `path`. Leave out any other objects."""
    for camera in [name.removesuffix("/path") for name in arrays if name.endswith("/path")]:
        if arrays.pop(f"{camera}/timestamp", None) is not None:
            del arrays[f"{camera}/path"]
            job.skip(f"{camera}: its frames are in videos, as in LeRobot v1 (to import them, convert it with LeRobot)")
    wanted = wanted_roles(arrays, job)
    for name in [name for name, array in arrays.items() if array.dtype.kind == "O"]:
        array = arrays.pop(name)
        group = name.removesuffix("/bytes")
        if name != group and arrays.pop(f"{group}/path", None) is not None:
            arrays[group] = array
        elif media.holds_files(array):
            arrays[name] = array
        elif name in wanted:
            raise InvalidInput(f"{name} holds bytes or objects. Save it as numbers, or choose another with --map.")
        else:
            job.skip(f"{name}: not numbers or text")
    return arrays


def _column_of_steps(schema: Any, job: Job) -> str | None:
    """Find a column whose cells are lists of steps, each a struct."""
    if has_data(schema.names, job):
        return None
    types = require("pyarrow", "parquet").types
    found = [field.name for field in schema if is_list(field.type) and types.is_struct(field.type.value_type)]
    return found[0] if len(found) == 1 else None


def _has_episode_rows(source: ArrowSource, job: Job) -> bool:
    """Lists of actions that differ in length are episodes. Those of one length are left to the pipeline."""
    roles = roles_of(source.schema.names, job)
    fields = {roles[field.name]: field for field in source.schema}
    if not all(is_list(fields[role].type) for role in ("action", "reward") if role in fields):
        return False
    if {"obs", "acts", "terminal"} <= set(source.schema.names):  # the imitation library's columns
        return "infos" in source.schema.names or _lengths_differ(source, "acts")
    counted = fields.get("reward") or fields.get("action")
    if counted is not None:
        return _lengths_differ(source, counted.name)
    lists = [field.name for field in source.schema if is_list(field.type)]
    return len(lists) > 1 and all(_lengths_differ(source, name) for name in lists)


def _lengths_differ(source: ArrowSource, name: str) -> bool:
    lengths: set[int] = set()
    for chunk in source.column(name):
        lengths.update(list_lengths(chunk.drop_null()).tolist())
        if len(lengths) > 1:
            return True
    return False


def _episode(batch: Any, row: int, steps_column: str | None, job: Job) -> dict[str, Array]:
    """A list in a cell has a value a step, and any other cell describes the whole episode."""
    arrow = require("pyarrow", "parquet")
    arrays: dict[str, Array] = {}
    pending = [(name, batch.column(name).slice(row, 1)) for name in batch.schema.names]
    for name, cell in pending:
        cell = getattr(cell, "storage", cell)
        if arrow.types.is_struct(cell.type):
            pending += [(f"{name}/{field.name}", child) for field, child in zip(cell.type, cell.flatten(), strict=True)]
        elif not is_list(cell.type):
            value = cell[0].as_py()
            if value is not None:
                arrays[name] = np.array(value)
        elif name == steps_column:
            arrays |= _steps(arrow.RecordBatch.from_struct_array(cell.flatten()), job)
        else:
            arrays |= _steps(arrow.record_batch([cell.flatten()], [name]), job, batch.schema.names)
    return arrays


def _steps(batch: Any, job: Job, beside: Sequence[str] = ()) -> dict[str, Array]:
    arrays = convert(batch.schema, batch.num_rows, lambda name: [batch.column(name)], job, beside)
    return _with_images(arrays, job)
