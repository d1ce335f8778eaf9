"""Arrow's columns as arrays that are read a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import TEXT, Array, Shape, streamed
from diskreplay.formats.ingest.expected_roles import wanted_roles
from diskreplay.formats.ingest.key_roles import map_option
from diskreplay.formats.ingest.table import Job
from diskreplay.optional import require

Chunks = Callable[[], Iterable[Any]]
"""Yields a column as Arrow arrays."""


def convert(
    schema: Any, rows: int, column: Callable[[str], Iterable[Any]], job: Job, beside: Sequence[str] = ()
) -> dict[str, Array]:
    """Make an array of each column, and of each field of a struct. Binary values of any size come as objects.

    `beside` names the table's other columns, which help to tell the roles of these.
    """
    types = require("pyarrow", "parquet").types
    if len(set(schema.names)) < len(schema.names):
        raise InvalidInput(f"two of its columns have the same name: {', '.join(schema.names)}. Rename one.")
    leaves = {}
    pending: list[tuple[str, Any, Chunks]] = [(field.name, field, partial(column, field.name)) for field in schema]
    for name, field, chunks in pending:
        if types.is_struct(field.type):
            pending += [(f"{name}/{child.name}", child, partial(_child, chunks, child.name)) for child in field.type]
        else:
            leaves[name] = field, chunks

    wanted = wanted_roles(dict.fromkeys([*beside, *leaves]), job)
    arrays: dict[str, Array] = {}
    for name, (field, chunks) in leaves.items():
        try:
            arrays[name] = _array(name, field, rows, chunks, name in wanted)
        except InvalidInput:
            if name in wanted:
                raise
            job.skip(f"{name}: its rows have gaps or differ in length")
    return arrays


def is_list(arrow_type: Any) -> bool:
    types = require("pyarrow", "parquet").types
    return bool(types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type))


def list_lengths(values: Any) -> np.ndarray:
    """Return the different lengths of the lists in an Arrow array."""
    return np.unique(require("pyarrow.compute", "parquet").list_value_length(values).fill_null(0).to_numpy())


def _child(chunks: Chunks, name: str) -> Iterator[Any]:
    return (chunk.flatten()[chunk.type.get_field_index(name)] for chunk in chunks())


def _array(name: str, field: Any, rows: int, chunks: Chunks, is_wanted: bool) -> Array:
    first = next(iter(chunks()), None) if rows else None
    if first is None:
        return np.empty(0)
    # Minari's infos and our own images are flattened, with their shape in the field's metadata.
    listed = (field.metadata or {}).get(b"shape")
    listed_shape = tuple(map(int, listed.split(b","))) if listed else None
    sample = _values(name, first, listed_shape, is_wanted)
    shape = listed_shape or sample.shape[1:]

    def all_values() -> Iterator[np.ndarray]:
        for chunk in chunks():
            values = _values(name, chunk, listed_shape, is_wanted)
            if values.shape[1:] != sample.shape[1:]:
                raise _uneven(name, "differ in length")
            yield values.reshape(len(values), *shape)

    return streamed((rows, *shape), TEXT if sample.dtype.kind == "U" else sample.dtype, all_values)


def _uneven(name: str, how: str) -> InvalidInput:
    return InvalidInput(f"the rows of {name} {how}. Correct them, or leave the column out: {map_option('skip', name)}.")


def _values(name: str, values: Any, listed_shape: Shape | None, is_wanted: bool) -> np.ndarray:
    types = require("pyarrow", "parquet").types
    rows = len(values)
    tensor_shape = getattr(values.type, "shape", None)
    values = getattr(values, "storage", values)
    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    shape = [rows]
    while is_list(values.type) and not values.null_count:
        lengths = list_lengths(values)
        if len(lengths) > 1:
            raise _uneven(name, "differ in length")
        shape.append(int(lengths.sum()))
        values = values.flatten()

    if types.is_string(values.type) or types.is_large_string(values.type):
        return values.fill_null("").to_numpy(zero_copy_only=False).astype(TEXT).reshape(shape)
    if values.null_count and (is_wanted or not types.is_floating(values.type)):
        raise _uneven(name, "have missing values")
    if types.is_fixed_size_binary(values.type):
        return np.frombuffer(b"".join(values.to_pylist()), np.uint8).reshape(*shape, values.type.byte_width)
    if listed_shape and (types.is_binary(values.type) or types.is_large_binary(values.type)):
        contents = values.to_pylist()
        if set(map(len, contents)) - {prod(listed_shape)}:
            raise _uneven(name, f"are not all the {prod(listed_shape):,} bytes of the shape {listed_shape}")
        return np.frombuffer(b"".join(contents), np.uint8).reshape(*shape, prod(listed_shape))
    return values.to_numpy(zero_copy_only=False).reshape([rows, *tensor_shape] if tensor_shape else shape)
