"""Parquet files, with a row for each step or for each episode."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from diskreplay.formats.arrays.arrow_columns import convert
from diskreplay.formats.arrays.lazy import Array
from diskreplay.formats.arrays.whole_files import refuse_lfs_pointer
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.readers import arrow_tables
from diskreplay.optional import require

_BATCH_BYTES = 1 << 20
_MAX_BATCH_ROWS = 1 << 16


def recognises(path: Path, head: bytes) -> bool:
    return head.startswith(b"PAR1")


def read(path: Path, job: Job) -> Iterator[Table]:
    return arrow_tables.tables(_source(path), "Parquet", job)


def arrays_in(path: Path, job: Job) -> dict[str, Array]:
    """Return the columns of a file with a row a step."""
    source = _source(path)
    return convert(source.schema, source.rows, source.column, job)


def _source(path: Path) -> arrow_tables.ArrowSource:
    parquet = require("pyarrow.parquet", "parquet")
    refuse_lfs_pointer(path)
    metadata = parquet.read_metadata(path)

    def batches(columns: list[str]) -> Iterator[Any]:
        with parquet.ParquetFile(path, metadata=metadata, buffer_size=1 << 18, pre_buffer=False) as file:
            in_batches = partial(file.iter_batches, columns=columns, use_threads=False)
            first_row = next(in_batches(batch_size=1), None)
            row_bytes = max(1, first_row.nbytes if first_row else 1)
            yield from in_batches(batch_size=min(_MAX_BATCH_ROWS, max(1, _BATCH_BYTES // row_bytes)))

    return arrow_tables.ArrowSource(metadata.schema.to_arrow_schema(), metadata.num_rows, batches)
