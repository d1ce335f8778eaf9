"""From a Ray Data dataset with a row for each step to the episodes of a store."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diskreplay.block import Block, End, ranges
from diskreplay.errors import InvalidInput
from diskreplay.integrations.ray.column_names import INFO, MARKS, column_of, key_of, next_of
from diskreplay.optional import require
from diskreplay.sampling import checks
from diskreplay.store.schema import as_array
from diskreplay.store.store import Store
from diskreplay.store.view import handle_of
from diskreplay.store.write.validate import as_flags

if TYPE_CHECKING:
    from ray import data
else:
    data = require("ray.data", "ray")

Columns = dict[str, np.ndarray]

_FLAGS = {"terminated": False, "truncated": False, "expert": False, "has_next": True}
"""The columns of flags, with the value of one that is absent."""


class _DatasetRows(NamedTuple):
    """Consecutive rows of a dataset."""

    columns: Columns
    following: Columns
    """For each row, the row after it."""
    goes_on: np.ndarray
    """For each row, whether its episode goes on in the row after it."""


def write_dataset(dataset: data.Dataset, store: Store, *, expert: bool = False) -> int:
    """Append a dataset with the columns of `read_dataset` to a store, all or nothing.

    An episode is cut wherever steps are missing or the observations jump. The rows stream to this process, which alone
    touches the disk.

    Args:
        dataset: It needs `observation` and `action`. Unknown columns become extras. With `episode` and `step` the rows
            may be in any order, since Ray sorts them, through an object store that spills to disk. Without, they are
            taken in the dataset's order, and the flags end episodes. Without `next_observation`, each row has the next
            one's, and an episode's last is unknown. Absent flags are false, and `has_next` true.
        store: A store opened with mode "a".
        expert: Mark all steps as demonstrations.

    Returns:
        The number of steps.

    Raises:
        InvalidInput: A column is missing or has nulls, or a step comes twice. The store is left as it was.

    Example:
        ```python
        with dr.open("copy.zarr", "a") as store:
            write_dataset(read_dataset(dr.open("cartpole.zarr")), store)
        ```
    """
    checks.instance("dataset", dataset, data.Dataset, "read_dataset(store)")
    checks.instance("store", store, Store, 'dr.open(path, "a")')
    handle_of(store).writing()  # Refuse a store that only reads before Ray does any work.
    dataset = data.Dataset.copy(dataset, _deep_copy=True)  # The caller's dataset keeps its own settings.
    dataset.context.execution_options.preserve_order = True
    if {"episode", "step"} <= set(dataset.columns() or ()):
        dataset = dataset.sort(["episode", "step"])
    count = 0
    with store.transaction():
        for rows in _read(dataset):
            for segment_rows in _split_by_segment(rows):
                block = _block(segment_rows, expert)
                store.add_block(block)
                count += len(block)
    return count


def _read(dataset: data.Dataset) -> Iterator[_DatasetRows]:
    """Yield all rows in order. The last row of a table waits for the next table, which tells whether it goes on."""
    waiting: Columns | None = None
    table: Any
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        if not table.num_rows:
            continue
        columns = _columns(table)
        if waiting is not None:
            if waiting.keys() != columns.keys():
                uneven = ", ".join(waiting.keys() ^ columns.keys())
                raise InvalidInput(f"only some rows have {uneven}. Give it to all.")
            yield _linked(waiting, _sliced(columns, slice(1)))
        if table.num_rows > 1:
            yield _linked(_sliced(columns, slice(-1)), _sliced(columns, slice(1, None)))
        waiting = _sliced(columns, slice(-1, None))
    if waiting is not None:
        yield _DatasetRows(waiting, waiting, np.zeros(1, bool))


def _columns(table: Any) -> Columns:
    """Convert an Arrow table, and fill in the flags that it lacks."""
    columns: Columns = {}
    accessor: Any = data.block.BlockAccessor.for_block(table)
    for name in table.column_names:
        if name.startswith(INFO):
            values = table[name].to_pylist()
            columns[name] = np.fromiter(values, object, len(values))
            continue
        if table[name].null_count:
            raise InvalidInput(f"the column {name} has nulls. Fill them, or drop those rows or the column.")
        rows = accessor.to_numpy(name)
        columns[name] = rows if name == "episode" else as_array(key_of(name), _as_nested_lists(rows))
    for name, default in _FLAGS.items():
        columns[name] = as_flags(name, columns.get(name, default), table.num_rows)

    keys = {key_of(name) for name in columns}
    has_required = {"observation", "action"} <= {key[0] for key in keys}
    next_keys = {key for key in keys if key[0] == "next_observation"}
    all_next_keys = {next_of(key) for key in keys if key[0] == "observation"}
    if not has_required or next_keys not in (set(), all_next_keys):
        raise InvalidInput(
            f"the dataset has the columns {', '.join(table.column_names)}. It needs observation and action, and a "
            "next_observation for every observation column or for none. Rename them with `rename_columns`."
        )
    return columns


def _as_nested_lists(rows: np.ndarray) -> Any:
    """Columns of lists, as Parquet files have them, come as arrays of arrays."""
    if rows.dtype == object and len(rows) and isinstance(rows[0], np.ndarray):
        return [_as_nested_lists(row) for row in rows]
    return rows


def _linked(columns: Columns, following: Columns) -> _DatasetRows:
    """Work out which rows' episodes go on."""
    goes_on = ~columns["truncated"] & columns["has_next"] & (columns["expert"] == following["expert"])
    if "episode" in columns:
        same_episode = columns["episode"] == following["episode"]
        goes_on &= same_episode
    else:
        same_episode = np.zeros_like(goes_on)
        goes_on &= ~columns["terminated"]  # Only an episode number can tell an inner termination from an end.
    if "step" in columns:
        twice = same_episode & (columns["step"] == following["step"])
        if twice.any():
            raise InvalidInput(
                f"the dataset has step {columns['step'][twice][0]} of episode {columns['episode'][twice][0]} twice. "
                "Number the episodes apart, or write each source's dataset alone."
            )
        goes_on &= columns["step"] + 1 == following["step"]
    for name, next_name in _observation_names(columns).items():
        if next_name in columns:
            given = columns[next_name]
            found = following[name]
            if given.shape != found.shape:
                raise InvalidInput(f"{next_name} is {given.shape[1:]} and {name} {found.shape[1:]}. Make them alike.")
            goes_on &= _equal_rows(given, found)
    return _DatasetRows(columns, following, goes_on)


def _equal_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare bit for bit, in the dtype that holds both, so that NaN equals NaN."""
    dtype = np.result_type(first, second)
    equal = np.ascontiguousarray(first, dtype).view(np.uint8) == np.ascontiguousarray(second, dtype).view(np.uint8)
    return equal.reshape(len(first), -1).all(axis=1)


def _split_by_segment(rows: _DatasetRows) -> Iterator[_DatasetRows]:
    """A block holds expert steps or online steps, and never both."""
    changes = np.flatnonzero(np.diff(rows.columns["expert"])) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(rows.goes_on)]):
        some = slice(start, stop)
        yield _DatasetRows(_sliced(rows.columns, some), _sliced(rows.following, some), rows.goes_on[some])


def _block(rows: _DatasetRows, expert: bool) -> Block:
    columns = rows.columns
    last_rows = np.flatnonzero(np.append(~rows.goes_on[:-1], True))
    lengths = np.diff(last_rows, prepend=-1)
    left_open = rows.goes_on[last_rows]
    ends = np.select(
        [left_open, columns["terminated"][last_rows], columns["truncated"][last_rows]],
        [End.OPEN, End.TERMINATED, End.TRUNCATED],
        End.CUT,
    )
    observation_names = _observation_names(columns)
    has_next_columns = all(next_name in columns for next_name in observation_names.values())
    final = columns["has_next"][last_rows] if has_next_columns else left_open

    fields = {}
    for name, values in columns.items():
        if name in observation_names:
            next_values = columns.get(observation_names[name], rows.following[name])
            fields[key_of(name)] = _with_closing_rows(name, values, next_values, lengths, final)
        elif name not in MARKS and not name.startswith(INFO) and key_of(name)[0] != "next_observation":
            fields[key_of(name)] = values

    info_columns = {name.removeprefix(INFO): values for name, values in columns.items() if name.startswith(INFO)}
    infos = [{key: values[row] for key, values in info_columns.items() if values[row] is not None} for row in last_rows]
    return Block(fields, lengths, ends, final, columns["terminated"], infos, expert or bool(columns["expert"][0]))


def _with_closing_rows(
    name: str, values: np.ndarray, next_values: np.ndarray, lengths: np.ndarray, final: np.ndarray
) -> np.ndarray:
    """Lay observations out as a block has them: after each episode's own comes its final one, or a repeat."""
    if values.shape != next_values.shape:
        raise InvalidInput(f"{name} is {values.shape[1:]} and its next one {next_values.shape[1:]}. Make them alike.")
    last_rows = np.cumsum(lengths) - 1
    closing_rows = np.cumsum(lengths + 1) - 1
    laid_out = np.empty((len(values) + len(lengths), *values.shape[1:]), np.result_type(values, next_values))
    laid_out[ranges(closing_rows - lengths, lengths)] = values
    laid_out[closing_rows] = values[last_rows]
    laid_out[closing_rows[final]] = next_values[last_rows[final]]
    return laid_out


def _observation_names(columns: Columns) -> dict[str, str]:
    """The columns of observations, each with the name of its next observation's."""
    keys = {name: key_of(name) for name in columns}
    return {name: column_of(next_of(key)) for name, key in keys.items() if key[0] == "observation"}


def _sliced(columns: Columns, some: slice) -> Columns:
    return {name: values[some] for name, values in columns.items()}
