"""Arrays that are read a few rows at a time, and views of them that read nothing until they are sliced."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.memory import check_fits
from diskreplay.tree import MAX_DEPTH

BLOCK_BYTES = 8 << 20
MAX_STEP_BYTES = 32 << 20
MAX_CHUNK_BYTES = 128 << 20
MAX_ARRAYS = 10_000
MAX_EXPANSION = 10_000
"""How many times its size on disk an array of more than `MAX_CHUNK_BYTES` may claim to hold."""

TEXT: np.dtype = np.dtypes.StringDType() if hasattr(np.dtypes, "StringDType") else np.dtype(str)
"""The dtype for text of any length. NumPy 1 has only fixed widths, and there each slice gets the width it needs."""

Shape = tuple[int, ...]


class Array(Protocol):
    """What NumPy, h5py and Zarr arrays have in common. One without axes is always a NumPy array."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass
class Lazy:
    """An array whose rows `start` to `stop` come from `read(start, stop)`."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]
    flattened: "Callable[[Shape], Array] | None" = None
    """Gives the same elements in rows of another size, where the file allows that at no cost."""

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return self.read(start, stop)


def is_text(array: Array) -> bool:
    return array.dtype.kind in "SUT"


def is_real(array: Array) -> bool:
    """Whether the array holds booleans, integers or floats."""
    return array.dtype.kind in "biuf"


def as_text(values: np.ndarray) -> np.ndarray:
    """Decode an array of bytes. Any other array is returned as it is."""
    return np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values


def text_array(texts: Sequence[Any]) -> np.ndarray:
    """Make an array of strings or of bytes. At a fixed width, one long text would make every row as long."""
    if TEXT.kind == "T" and all(isinstance(text, str) for text in texts):
        with suppress(UnicodeEncodeError):  # Only a fixed width can hold half of a surrogate pair.
            return np.array(texts, TEXT)
    check_fits("text that is padded to one length", 4 * len(texts) * max(map(len, texts), default=0))
    return np.array(texts)


def row_bytes(array: Array) -> int:
    return array.dtype.itemsize * prod(array.shape[1:])


def whole(array: Array) -> np.ndarray:
    """Read all of an array, even one without axes."""
    return array[:] if array.shape else np.asarray(array)


def chunks_of(array: Array, rows: int = 0) -> Iterator[np.ndarray]:
    """Read an array in order, `rows` at a time, or by default about 2 MiB at a time."""
    rows = rows or max(1, BLOCK_BYTES // 4 // max(1, row_bytes(array)))
    return (array[start : start + rows] for start in range(0, array.shape[0], rows))


def nonzero(array: Array, axes: int = 1) -> np.ndarray:
    """Flag each place along the leading `axes` that holds anything but zeros and NaNs."""
    found = [np.zeros((0, *array.shape[1:axes]), bool)]
    for chunk in chunks_of(array):
        values = np.array(chunk.tolist()) if chunk.dtype.kind == "O" else chunk
        is_set = (values != 0) & (values == values)  # only NaN differs from itself
        found.append(is_set.any(axis=tuple(range(axes, values.ndim))))
    return np.concatenate(found)


def window(array: Array, start: int, stop: int) -> Array:
    """View rows `start` to `stop`."""
    return Lazy((stop - start, *array.shape[1:]), array.dtype, lambda a, b: array[start + a : start + b])


def rotated(array: Array, first: int) -> Array:
    """View the rows from `first` on, and then those before it."""
    older = window(array, first, array.shape[0])
    newer = window(array, 0, first)
    seam = older.shape[0]

    def read(start: int, stop: int) -> np.ndarray:
        return np.concatenate([older[start:stop], newer[max(0, start - seam) : max(0, stop - seam)]])

    return Lazy(array.shape, array.dtype, read)


def mapped(array: Array, change: Callable[[np.ndarray], np.ndarray], row: Shape = (), dtype: Any = None) -> Array:
    """Pass rows through `change`, which returns rows of shape `row`."""
    return Lazy((array.shape[0], *row), np.dtype(dtype or array.dtype), lambda start, stop: change(array[start:stop]))


def reshaped(array: Array, row: Shape) -> Array:
    """View each row in another shape."""
    if array.shape[1:] == row:
        return array
    return mapped(array, lambda rows: rows.reshape(len(rows), *row), row)


def raw_file(path: Path, dtype: np.dtype, shape: Shape) -> Array:
    """View a file that starts with raw rows."""
    width = prod(shape[1:])

    def read(start: int, stop: int) -> np.ndarray:
        values = np.fromfile(path, dtype, (stop - start) * width, offset=start * width * dtype.itemsize)
        return values.reshape(stop - start, *shape[1:])

    return Lazy(shape, dtype, read) if prod(shape) else np.empty(shape, dtype)


def flattened(array: Array) -> Array:
    """View (episodes, steps, ...) as (episodes * steps, ...). No slice of the view may span two episodes."""
    width = array.shape[1]
    shape = (array.shape[0] * width, *array.shape[2:])
    if isinstance(array, Lazy) and array.flattened:
        return array.flattened(shape)

    def read(start: int, stop: int) -> np.ndarray:
        episode, first = divmod(start, width)
        steps = slice(first, first + stop - start)
        if isinstance(array, Lazy):
            return array[episode : episode + 1][0, steps]
        return cast(np.ndarray, array)[episode, steps]  # h5py and Zarr take two indices as well.

    return Lazy(shape, array.dtype, read)


def side_by_side(columns: Sequence[Array]) -> Array:
    """Make one vector a row out of columns of single numbers."""
    dtype = np.result_type(*{column.dtype for column in columns})

    def read(start: int, stop: int) -> np.ndarray:
        return np.stack([column[start:stop] for column in columns], axis=1, dtype=dtype)

    return Lazy((columns[0].shape[0], len(columns)), dtype, read)


def ascending(array: Array, rows: np.ndarray) -> Array:
    """View the rows with the given rising numbers, which should be most of the rows that they span."""

    def read(start: int, stop: int) -> np.ndarray:
        first, last = int(rows[start]), int(rows[stop - 1])
        return array[first : last + 1][rows[start:stop] - first]

    return Lazy((len(rows), *array.shape[1:]), array.dtype, read)


def reordered(array: Array, rows: np.ndarray) -> Array:
    """View the rows with the given numbers, in any order. Numbers are copied to a temporary file, text to memory."""
    source = array[:] if is_text(array) or array.dtype.kind == "O" else spooled(array)
    return Lazy((len(rows), *array.shape[1:]), array.dtype, lambda start, stop: source[rows[start:stop]])


def streamed(shape: Shape, dtype: Any, chunks: Callable[[], Iterable[np.ndarray]]) -> Lazy:
    """Make an array of chunks that can only be decoded in order. A read that goes back calls `chunks` again."""
    return Lazy(shape, np.dtype(dtype), _DecodedChunks(shape[0], np.dtype(dtype), chunks).read)


class _DecodedChunks:
    """Holds the decoded chunks that the latest read touched, which cover the rows `first` to `end`."""

    def __init__(self, rows: int, dtype: np.dtype, chunks: Callable[[], Iterable[np.ndarray]]):
        self.rows = rows
        self.dtype = dtype
        self.chunks = chunks
        self.rewind()

    def rewind(self) -> None:
        self.source: Iterator[np.ndarray] | None = None
        self.held: deque[np.ndarray] = deque()
        self.first = 0
        self.end = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        if start < self.first:
            self.rewind()
        self._hold(start, stop)
        parts = []
        row = self.first
        for chunk in self.held:
            if row < stop:
                parts.append(chunk[max(0, start - row) : stop - row])
            row += len(chunk)
        if stop == self.rows:
            self.rewind()  # Let go of the chunks, or those of thousands of small arrays would add up.
        joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return joined.astype(self.dtype, copy=False)

    def _hold(self, start: int, stop: int) -> None:
        if self.source is None:
            self.source = iter(self.chunks())
        while True:
            while self.held and self.first + len(self.held[0]) <= start:
                self.first += len(self.held.popleft())
            if self.end >= stop:
                return
            chunk = next(self.source, None)
            if chunk is None:
                raise ValueError(f"an array ends after {self.end:,} of its {self.rows:,} rows")
            self.held.append(chunk)
            self.end += len(chunk)


def by_whole_chunks(name: str, array: Array, chunk: Shape) -> Array:
    """Read a compressed HDF5 or Zarr array so that each of its chunks is decoded once, as far as memory allows."""
    if prod(chunk) * array.dtype.itemsize > MAX_CHUNK_BYTES:
        raise InvalidInput(
            f"{name} is compressed in chunks of {chunk}, over the limit of {MAX_CHUNK_BYTES >> 20} MiB a chunk. "
            "Save it with smaller chunks."
        )
    chunk_rows = chunk[0]
    slab_bytes = chunk_rows * max(1, row_bytes(array))  # all the chunks that share the same rows
    if slab_bytes <= MAX_STEP_BYTES:
        rows = chunk_rows * max(1, (1 << 20) // slab_bytes)
    else:
        rows = -(-chunk_rows * MAX_STEP_BYTES // slab_bytes)
    return streamed(array.shape, array.dtype, lambda: chunks_of(array, rows))


def check_claim(name: str, array: Array, on_disk: int) -> None:
    """Refuse an array that is mostly fill value because it was never written, before hours go into copying it."""
    claimed = array.dtype.itemsize * prod(array.shape)
    if claimed > max(MAX_CHUNK_BYTES, MAX_EXPANSION * on_disk):
        raise InvalidInput(
            f"{name} claims {claimed:,} bytes in the shape {array.shape} but takes {on_disk:,} on disk, over the limit "
            f"of {MAX_EXPANSION:,} to 1. If it was allocated and never filled, save only the rows in use."
        )


def check_depth(name: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidInput(f"{name[:200]} is nested more than {MAX_DEPTH} deep. Flatten it.")


def spooled(array: Array) -> np.ndarray:
    """Copy an array to an unnamed temporary file and map it, for reading across its rows."""
    if isinstance(array, np.ndarray) or prod(array.shape) * array.dtype.itemsize <= 1 << 16:
        return array[:]
    with tempfile.TemporaryFile() as file:
        for chunk in chunks_of(array):
            file.write(np.ascontiguousarray(chunk).data)
        file.flush()
        return np.asarray(np.memmap(file, array.dtype, "r", shape=array.shape))
