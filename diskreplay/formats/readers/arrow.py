"""Arrow files and streams, and the folders of Hugging Face's `save_to_disk`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.whole_files import read_json, refuse_lfs_pointer
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.readers import arrow_tables
from diskreplay.optional import require

SUFFIXES = (".arrow", ".feather")
_FILE_SIGNATURE = b"ARROW1"
_STREAM_SIGNATURE = b"\xff\xff\xff\xff"


def recognises(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return (path / "state.json").is_file() and any(path.glob("*.arrow"))
    return head.startswith((_FILE_SIGNATURE, _STREAM_SIGNATURE))


def read(path: Path, job: Job) -> Iterator[Table]:
    if not path.is_dir():
        yield from arrow_tables.tables(_source([path]), "Arrow", job)
        return
    state = read_json(path / "state.json")
    files = [path / Path(entry["filename"]).name for entry in state["_data_files"]]
    for file in files:
        if not file.is_file():
            raise InvalidInput(f"it lacks {file.name}. Finish the download, or name the .arrow files that are there.")
        refuse_lfs_pointer(file)
    split = path.name if (path.parent / "dataset_dict.json").is_file() else state.get("_split")
    for table in arrow_tables.tables(_source(files), "Hugging Face Arrow", job):
        yield replace(table, info=table.info | {"split": split}) if split else table


def _source(files: list[Path]) -> arrow_tables.ArrowSource:
    """The files are the consecutive parts of one table, so an episode may span two of them."""

    def batches(columns: list[str]) -> Iterator[Any]:
        return (batch.select(columns) for file in files for batch in _batches(file))

    with require("pyarrow", "parquet").memory_map(str(files[0])) as content:
        schema = _open(content).schema
    return arrow_tables.ArrowSource(schema, sum(batch.num_rows for batch in batches([])), batches)


def _open(content: Any) -> Any:
    ipc = require("pyarrow.ipc", "parquet")
    is_file = content.read_at(len(_FILE_SIGNATURE), 0) == _FILE_SIGNATURE
    return ipc.open_file(content) if is_file else ipc.open_stream(content)


def _batches(file: Path) -> Iterator[Any]:
    with require("pyarrow", "parquet").memory_map(str(file)) as content:
        reader = _open(content)
        is_file = hasattr(reader, "get_batch")
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            batch.validate(full=True)  # a damaged offset would otherwise be followed out of the file
            if batch.num_rows:
                yield batch
