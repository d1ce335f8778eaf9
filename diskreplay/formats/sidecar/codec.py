"""What an export carries beside the foreign layout, so that importing it again loses nothing.

An import calls `restore` before it tries to recognise a format, and reads a `Stale` export as a foreign file.
Readers of foreign layouts skip every array, file and attribute whose name starts with `PREFIX`.

The sidecar is one array of bytes named `PREFIX` (`export_files` knows where each format keeps it): a zstd stream
of items, each after its 8-byte length. The first is a JSON manifest: the store's attributes and fields, the column
that holds each field, and a fingerprint of the rest of the export. Then come, for each block, a JSON header, the
episode index, and each field's rows that the layout has no place for. Nothing in it is pickled.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
import zstandard

from diskreplay.block import Block, End, ranges
from diskreplay.errors import DiskReplayError, InvalidInput
from diskreplay.formats.next_block import read_ahead
from diskreplay.formats.sidecar.export_files import Reader, is_shortage, reopen
from diskreplay.formats.writers.columns import PREFIX, ExportBlock, ExportColumn, Role, bytes_of
from diskreplay.tree import Key

VERSION = 2
"""Version 2 added `Role.AFTER_RESET`."""
MAX_ITEM_BYTES = 1 << 28
"""The most that a sidecar may claim for one item, or for the steps of one block."""

_INDEX = np.dtype([("length", "<i8"), ("end", "u1"), ("final", "?"), ("hidden", "?"), ("closes", "?")])


class Stale(InvalidInput):
    """The arrays are not the ones that the sidecar describes."""


@dataclass
class Restored:
    """An export that still matches its sidecar. It holds no file open between calls of `blocks`."""

    format: str
    steps: int
    attrs: dict[str, Any]
    blocks: Callable[[], Iterator[Block]]


class Recorder:
    """Builds a sidecar block by block, in unnamed files in `folder`."""

    def __init__(self, folder: Path):
        # The manifest comes first and is known last, so the blocks wait in `_body` and are then copied after it.
        self._body = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._whole = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._stream = zstandard.ZstdCompressor(level=1, write_checksum=True).stream_writer(self._body, closefd=False)
        self._steps = 0

    def start(self, format: str, fields: Mapping[Key, Any], columns: list[ExportColumn], attrs: dict[str, Any]) -> None:
        self._fields = _by_field(columns)
        self._manifest = {
            "version": VERSION,
            "format": format,
            "attrs": attrs,
            "fields": [[key, field.dtype.str, field.shape] for key, field in fields.items()],
            "columns": [[column.name, column.role, column.key] for column in columns if column.key],
        }

    def add(self, part: ExportBlock) -> None:
        block = part.block
        index = np.empty(len(block.lengths), _INDEX)
        index["length"] = block.lengths
        index["end"] = block.ends
        index["final"] = block.final
        index["hidden"] = part.shown < block.lengths
        index["closes"] = part.closes
        self._write(json.dumps({"expert": bool(block.expert), "infos": block.infos}).encode())
        self._write(index.tobytes())
        self._write(b"" if block.terminated is None else block.terminated.astype(bool).tobytes())
        for key, columns in self._fields.items():
            self._write(bytes_of(block.data[key][_left_over(part, columns)]))
        self._steps += len(block)

    def finish(self, fingerprint: str) -> tuple[IO[bytes], int]:
        """Return the sidecar, to be read from its start, and its size."""
        self._stream.close()
        self._stream = zstandard.ZstdCompressor(write_checksum=True).stream_writer(self._whole, closefd=False)
        self._write(json.dumps({**self._manifest, "steps": self._steps, "fingerprint": fingerprint}).encode())
        self._stream.close()
        self._body.seek(0)
        shutil.copyfileobj(self._body, self._whole)
        size = self._whole.tell()
        self._whole.seek(0)
        return self._whole, size

    def save(self, path: Path, fingerprint: str) -> int:
        """Finish the sidecar as a file of its own, and return its size."""
        sidecar, size = self.finish(fingerprint)
        with path.open("wb") as file:
            shutil.copyfileobj(sidecar, file)
        return size

    def close(self) -> None:
        try:
            self._body.close()
        finally:
            self._whole.close()

    def _write(self, item: bytes | memoryview) -> None:
        self._stream.write(len(item).to_bytes(8, "little"))
        self._stream.write(item)


def restore(path: Path) -> Restored | None:
    """Return the export at `path`, or None if it has no sidecar. Raise `Stale` if it was changed after the export."""
    export = reopen(Path(path))
    if export is None:
        return None
    with export, _blaming(path, Stale, "so it is read as a foreign file, without its episode info and expert marks"):
        manifest = json.loads(_read_item(_open_stream(export.reader(PREFIX))))
        if manifest["version"] > VERSION:
            raise ValueError("a newer diskreplay wrote it")
        if manifest["fingerprint"] != export.fingerprint():
            raise ValueError("its arrays were changed after the export")
        return Restored(
            str(manifest["format"]),
            int(manifest["steps"]),
            dict(manifest["attrs"]),
            lambda: read_ahead(_blocks(path, manifest)),
        )


@contextmanager
def _blaming(path: Path, kind: type[InvalidInput], outcome: str) -> Iterator[None]:
    """Turn whatever a malformed sidecar makes the code raise into one error of `kind`."""
    try:
        yield
    except DiskReplayError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError, OSError, zstandard.ZstdError) as error:
        if is_shortage(error):
            raise
        raise kind(f"{path} has a {PREFIX} entry that cannot be used ({error}), {outcome}.") from error


def _blocks(path: Path, manifest: dict[str, Any]) -> Iterator[Block]:
    export = reopen(Path(path))
    if export is None:
        raise InvalidInput(f"{path} changed while it was being read. Import it again.")
    with export, _blaming(path, InvalidInput, "so it is damaged. Copy or export it again"):
        stream = _open_stream(export.reader(PREFIX))
        _read_item(stream)
        fields = {tuple(key): (np.dtype(dtype), tuple(shape)) for key, dtype, shape in manifest["fields"]}
        if any(dtype.kind not in "biufcSU" for dtype, _ in fields.values()):
            raise ValueError("a field holds neither numbers nor text")
        columns = [
            ExportColumn(name, Role(role), *fields[tuple(key)], tuple(key)) for name, role, key in manifest["columns"]
        ]
        readers = {column.name: export.reader(column.name, skip=column.reset_rows) for column in columns}
        step_bytes = sum(dtype.itemsize * prod(shape) for dtype, shape in fields.values())
        most_steps = max(1, MAX_ITEM_BYTES // max(8, step_bytes))
        remaining = manifest["steps"]
        while remaining:
            part = _read_index(stream)
            block = part.block
            if len(block) > min(remaining, most_steps):
                raise ValueError(f"a block claims {len(block):,} steps")
            data = {key: _read_field(part, own, readers, stream) for key, own in _by_field(columns).items()}
            block.data = {key: _decoded(data[key]) for key in fields}
            remaining -= len(block)
            yield block
        if stream.read(1):  # reading to the end also checks the stream's checksum
            raise ValueError("it lists more steps than it says")


def _decoded(values: np.ndarray) -> np.ndarray:
    return np.char.decode(values, "utf-8", "surrogatepass") if values.dtype.kind == "S" else values


def _read_index(stream: IO[bytes]) -> ExportBlock:
    header = json.loads(_read_item(stream))
    index = np.frombuffer(_read_item(stream), _INDEX)
    terminated = np.frombuffer(_read_item(stream), bool)
    lengths = index["length"].copy()
    ends = index["end"].copy()
    infos = header["infos"]
    if not (
        1 <= lengths.min() <= lengths.max() <= MAX_ITEM_BYTES
        and len(terminated) in (0, lengths.sum())
        and ends.max() <= End.CUT
        and (ends[:-1] != End.OPEN).all()
        and (infos is None or len(infos) == len(index))
    ):
        raise ValueError("its episode index contradicts itself")
    flags = terminated if len(terminated) else None
    block = Block({}, lengths, ends, index["final"].copy(), flags, infos, bool(header["expert"]))
    return ExportBlock(block, lengths - index["hidden"], index["closes"])


def _read_field(
    part: ExportBlock, columns: list[ExportColumn], readers: dict[str, Reader], stream: IO[bytes]
) -> np.ndarray:
    """Put one field's rows together from its columns and the sidecar."""
    own = columns[0]
    left_over = _left_over(part, columns)
    rows = np.empty((len(left_over), *own.shape), own.dtype)
    rows[left_over] = np.frombuffer(_read_item(stream), own.dtype).reshape(left_over.sum(), *own.shape)
    filled = left_over.copy()
    for column in columns:
        picks = ranges(column.starts(part), column.counts(part))
        values = readers[column.name](len(picks)).astype(own.dtype, copy=False).reshape(len(picks), *own.shape)
        if len(picks) == len(rows):
            rows = values
        elif column is own:
            rows[picks] = values
        else:  # next observations, most of which the field's own column has given already
            new = ~filled[picks]
            rows[picks[new]] = values[new]
        filled[picks] = True
    if own.key[0] == "observation":
        unknown = _unknown_rows(part.block)
        unknown = unknown[~filled[unknown]]
        if len(unknown):  # `rows` may be read-only otherwise
            rows[unknown] = rows[unknown - 1]
    return rows


def _by_field(columns: list[ExportColumn]) -> dict[Key, list[ExportColumn]]:
    """Group the columns that hold a field: its own first, then the one of its next observations, if any."""
    fields: dict[Key, list[ExportColumn]] = {}
    for column in sorted(columns, key=lambda column: column.role == Role.NEXT):
        if column.key:
            fields.setdefault(column.key, []).append(column)
    return fields


def _unknown_rows(block: Block) -> np.ndarray:
    return (np.cumsum(block.lengths + 1) - 1)[~block.final]


def _left_over(part: ExportBlock, columns: list[ExportColumn]) -> np.ndarray:
    """Mark the rows of a field that are known and in none of its columns."""
    observed = columns[0].key[0] == "observation"
    closing_rows = len(part.shown) if observed else 0
    left_over = np.ones(len(part.block) + closing_rows, bool)
    for column in columns:
        left_over[ranges(column.starts(part), column.counts(part))] = False
    if observed:
        left_over[_unknown_rows(part.block)] = False
    return left_over


def _read_item(stream: IO[bytes]) -> bytes:
    prefix = stream.read(8)
    size = int.from_bytes(prefix, "little")
    if size > MAX_ITEM_BYTES:
        raise ValueError(f"an item claims {size:,} bytes, over the limit of {MAX_ITEM_BYTES:,}")
    content = stream.read(size)
    if len(prefix) < 8 or len(content) < size:
        raise ValueError("it ends early")
    return content


@dataclass
class _Bytes:
    """A column of bytes as a file that can be read."""

    rows: Reader

    def read(self, size: int) -> bytes:
        return self.rows(size).tobytes()


def _open_stream(rows: Reader) -> IO[bytes]:
    source: Any = _Bytes(rows)
    return zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True, closefd=False)
