"""Where rows lie in files, and how many go into each chunk of a new array."""

import mmap
from math import gcd
from typing import NamedTuple

from diskreplay.storage.manifest import Field, Part, PartArray

WIDE = 4096
"""From this many bytes on, a system call for each row costs little beside copying the row."""
_SMALLEST_RING_CHUNK = 64 << 10
_PAGE_SIZES = (64 << 10, 16 << 10, 4 << 10)
"""Those of the machines that may come to read a store."""
_ALIGNED_CHUNK_ALLOWANCE = 2 << 20
"""A chunk of wide rows may grow to this size, however small its ring, so as to end on a page."""


class Extent(NamedTuple):
    """Consecutive rows of an array that lie one after another in a file."""

    path: str
    inode: int
    offset: int
    """Where in the file row `first` starts or, in a compressed shard, its index entry."""
    first: int
    stop: int
    """The extent has room for the rows before this one."""
    present: int
    """The file reaches to this row now, and may grow. In a compressed shard, only committed rows count."""
    codec: str = "raw"
    size: int = 0
    """The bytes that those rows take in the file, where the back end has measured them."""


def plan_array(part: Part, space: str, row: Field, capacity: int | None, chunk_bytes: int, alignment: int) -> PartArray:
    """Lay out a new raw array of `part`, in chunks of about `chunk_bytes` at most.

    A ring gets smaller chunks, since it frees its space a chunk at a time. Chunks can only be mapped side by side if
    they are a whole number of pages, so they are that for the largest page size that leaves them small enough.
    Chunks of narrow rows are always a multiple of `alignment` bytes.
    """
    if capacity and not part.expert:
        chunks_in_ring = 8 if space in ("steps", "observations") else 512
        ring_chunk_bytes = max(capacity * row.nbytes // chunks_in_ring, _SMALLEST_RING_CHUNK)
        chunk_bytes = min(chunk_bytes, ring_chunk_bytes)
    most_rows = max(1, chunk_bytes // row.nbytes)
    multiple = _fewest_rows(row, alignment)
    for page_size in _PAGE_SIZES:
        if _rows_to_fill_pages(row, page_size) <= most_rows:
            multiple = max(multiple, _rows_to_fill_pages(row, page_size))
    return PartArray(space, row, max(1, most_rows // multiple) * multiple, part.stop[space])


def _fewest_rows(row: Field, alignment: int) -> int:
    """The rows of the smallest chunk."""
    if row.nbytes < WIDE:
        return _rows_to_fill_pages(row, max(alignment, mmap.PAGESIZE))
    rows = _rows_to_fill_pages(row, mmap.PAGESIZE)
    return rows if rows * row.nbytes <= _ALIGNED_CHUNK_ALLOWANCE else 1


def _rows_to_fill_pages(row: Field, page_size: int) -> int:
    """The fewest rows that end on a page."""
    return page_size // gcd(page_size, row.nbytes)
