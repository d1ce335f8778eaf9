"""The chunk files of one Zarr array: their names and sizes, and how rows go into them."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from diskreplay.storage import disk
from diskreplay.storage.codecs.by_name import RAW, is_lossy
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.layout import Extent
from diskreplay.storage.manifest import PartArray
from diskreplay.storage.messages import damaged
from diskreplay.storage.read.source import VANISHED
from diskreplay.storage.zarr import shard

_CHUNKS_IN_RING = 8


def with_codec(array: PartArray, codec: str, capacity: int | None) -> PartArray:
    """Turn the plan of a raw array into that of one with this codec."""
    if codec == RAW:
        return array
    rows = array.chunk
    if is_lossy(codec):  # its rows are so much smaller that only a ring needs fewer than a full shard's
        rows = max(rows, capacity // _CHUNKS_IN_RING) if capacity else shard.rows_for(None)
    return replace(array, chunk=min(rows, shard.rows_for(capacity)), codec=codec)


def chunks(array: PartArray, rows: range) -> Iterator[int]:
    """The numbers of the chunks that hold `rows`."""
    return iter(range(rows.start // array.chunk, (rows.stop - 1) // array.chunk + 1) if rows else ())


def chunk_name(array: PartArray, chunk: int) -> str:
    return f"c.{chunk}" + ".0" * len(array.row.shape)


def number_of_chunk(file: str) -> int | None:
    """None for a file that is no chunk."""
    match = re.fullmatch(r"c\.([0-9]+)(\.0)*", file)
    return int(match[1]) if match else None


def chunk_size(array: PartArray, chunk: int, stop: int) -> int:
    """Zarr wants every chunk full size. While there is only one, it is declared as long as the array instead."""
    return (array.chunk if chunk else min(array.chunk, stop)) * array.row.nbytes


def planned_extent(path: str, array: PartArray, chunk: int, stop: int) -> Extent:
    """Where a chunk has its share of the rows before `stop`, by the manifest alone."""
    base = chunk * array.chunk
    end = base + array.chunk
    if array.codec == RAW:
        return Extent(path, 0, 0, base, end, min(end, stop))
    first = max(base, array.first)
    return Extent(path, 0, (first - base) * shard.ENTRY.size, first, end, min(end, stop), array.codec)


def extent_of(path: str, array: PartArray, chunk: int, stop: int) -> Extent:
    """Like `planned_extent`, having checked the file."""
    extent = planned_extent(path, array, chunk, stop)
    try:
        status = os.stat(path)
        size = measure(path, array, chunk, stop)[1]
    except OSError as error:
        if error.errno in VANISHED:
            raise damaged(path, "is missing") from None
        raise
    if array.codec != RAW:
        return extent._replace(inode=status.st_ino, size=size)
    if status.st_size < size:
        raise damaged(path, f"is short: {status.st_size:,} bytes of {size:,}")
    present = min(extent.stop, extent.first + status.st_size // array.row.nbytes)
    return extent._replace(inode=status.st_ino, present=present, size=status.st_size)


def measure(path: Path | str, array: PartArray, chunk: int, stop: int) -> tuple[int, int]:
    """For a chunk of an array of `stop` rows: how many of its bytes are in use, and how long it is when tidy."""
    end = min(stop, (chunk + 1) * array.chunk)
    if array.codec == RAW:
        return (end - chunk * array.chunk) * array.row.nbytes, chunk_size(array, chunk, stop)
    with disk.opened(path) as file:
        size = shard.size(file, str(path), array, end)
    return size, size


def write_rows(path: Path, array: PartArray, first: int, rows: np.ndarray | Encoded) -> None:
    """Write contiguous `rows`, which all lie in one chunk, to that chunk's file. `first` counts within the array."""
    chunk, rows_before = divmod(first, array.chunk)
    full_size = array.chunk * array.row.nbytes
    with disk.opened(path, os.O_CREAT) as file:
        if array.codec != RAW:
            shard.append(file, str(path), array, first, rows)
            return
        assert isinstance(rows, np.ndarray)
        if chunk and os.fstat(file).st_size < full_size:
            disk.resize(file, full_size)
        disk.write(file, rows.reshape(-1).view(np.uint8).data, rows_before * array.row.nbytes)


def has_leftovers(path: Path, array: PartArray, chunk: int, stop: int) -> bool:
    """Whether an array's last chunk has anything of the rows from `stop` on."""
    size = measure(path, array, chunk, stop)[1]
    offset, entries = _unused_entries(array, stop)
    with disk.opened(path) as file:
        return os.fstat(file).st_size > size or os.pread(file, len(entries), offset) != entries


def cut_back(path: Path, array: PartArray, chunk: int, stop: int) -> None:
    """Drop what an array's last chunk has of the rows from `stop` on."""
    size = measure(path, array, chunk, stop)[1]
    offset, entries = _unused_entries(array, stop)
    with disk.opened(path, os.O_RDWR) as file:
        if entries:
            disk.write(file, entries, offset)
        disk.resize(file, size)


def _unused_entries(array: PartArray, stop: int) -> tuple[int, bytes]:
    return shard.unused_entries(array, stop) if array.codec != RAW else (0, b"")
