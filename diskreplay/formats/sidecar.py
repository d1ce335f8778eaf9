"""What an export carries beside the foreign layout, so that importing it again loses nothing.

An importer makes one call, on the path the user gave, before it tries to recognise the format:

    try:
        export = restore(path)      # None: not one of our exports
    except Stale as error:          # edited since it was written: read it as a foreign file, and say so
        export, notes = None, [str(error)]
    if export:
        export.format, export.steps, export.attrs
        for block in export.blocks():   # ready for Store.add_block: fields, ends, infos and expert marks restored
            ...

Readers of foreign layouts skip every array, file and attribute whose name starts with `PREFIX`.

The sidecar is one array of bytes named `PREFIX` (`writers.reopening` knows where each format keeps it): a zstd stream
of items, each after its 8-byte length. The first is a JSON manifest: the store's attributes and fields, the column
that holds each field, and a fingerprint of the rest of the export. Then come, for each block, a JSON header, the
episode index, and the closing observations that the layout has no row for. Nothing in it is pickled.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
import zstandard

from diskreplay.block import Block, End, ranges
from diskreplay.errors import DiskReplayError, InvalidInput
from diskreplay.formats.writers.columns import PREFIX, Column, Role
from diskreplay.formats.writers.reopening import Reader, reopen
from diskreplay.tree import Key

__all__ = ["PREFIX", "Recorder", "Restored", "Stale", "restore"]

VERSION = 1
MAX_ITEM_BYTES = 1 << 28
"""The most that a sidecar may claim for one item, or for the steps of one block."""

_INDEX = np.dtype([("length", "<i8"), ("end", "u1"), ("final", "?")])
Fields = dict[Key, tuple[np.dtype, tuple[int, ...]]]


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
    """Builds a sidecar block by block, in an unnamed file in `folder`."""

    def __init__(self, folder: Path, format: str, fields: Fields, columns: list[Column], attrs: dict[str, Any]):
        self._columns = [column for column in columns if column.key]
        self._manifest = {
            "version": VERSION,
            "format": format,
            "attrs": attrs,
            "fields": [[key, dtype.str, shape] for key, (dtype, shape) in fields.items()],
            "columns": [[column.name, column.role, column.key] for column in self._columns],
        }
        self._steps = 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._stream = zstandard.ZstdCompressor(level=1, write_checksum=True).stream_writer(self._file, closefd=False)

    def add(self, block: Block) -> None:
        index = np.empty(len(block.lengths), _INDEX)
        index["length"], index["end"], index["final"] = block.lengths, block.ends, block.final
        self._stream.write(_item(json.dumps({"expert": bool(block.expert), "infos": block.infos}).encode()))
        self._stream.write(_item(index.tobytes()))
        self._stream.write(_item(block.flags()[0].tobytes()))
        for key, columns in _by_field(self._columns).items():
            if key[0] == "observation":
                self._stream.write(_item(block.data[key][_closing_rows(block)[_kept_here(block, columns)]].tobytes()))
        self._steps += len(block)

    def finish(self, fingerprint: str) -> Iterator[bytes]:
        """Yield the sidecar's bytes, a few megabytes at a time."""
        self._stream.close()
        manifest = json.dumps({**self._manifest, "steps": self._steps, "fingerprint": fingerprint})
        yield zstandard.ZstdCompressor(write_checksum=True).compress(_item(manifest.encode()))
        self._file.seek(0)
        yield from iter(partial(self._file.read, 1 << 22), b"")

    def close(self) -> None:
        self._file.close()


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
            str(manifest["format"]), int(manifest["steps"]), dict(manifest["attrs"]), partial(_blocks, path, manifest)
        )


@contextmanager
def _blaming(path: Path, kind: type[InvalidInput], outcome: str) -> Iterator[None]:
    try:
        yield
    except DiskReplayError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError, zstandard.ZstdError) as error:
        raise kind(f"{path} has a {PREFIX} entry that cannot be used ({error}), {outcome}.") from error


def _blocks(path: Path, manifest: dict[str, Any]) -> Iterator[Block]:
    export = reopen(Path(path))
    if export is None:
        raise InvalidInput(f"{path} changed while it was being read. Import it again.")
    with export, _blaming(path, InvalidInput, "so it is damaged. Copy or export it again"):
        stream = _open_stream(export.reader(PREFIX))
        _read_item(stream)
        fields: Fields = {tuple(key): (np.dtype(dtype), tuple(shape)) for key, dtype, shape in manifest["fields"]}
        if any(dtype.kind not in "biufc" for dtype, _ in fields.values()):
            raise ValueError("a field is not numeric")
        columns = [Column(name, Role(role), *fields[tuple(key)], tuple(key)) for name, role, key in manifest["columns"]]
        readers = {column.name: export.reader(column.name) for column in columns}
        step_bytes = sum(dtype.itemsize * prod(shape) for dtype, shape in fields.values())
        remaining = manifest["steps"]
        while remaining:
            block = _read_index(stream)
            if len(block) > min(remaining, max(1, MAX_ITEM_BYTES // max(1, step_bytes))):
                raise ValueError(f"a block claims {len(block):,} steps")
            for key, own in _by_field(columns).items():
                block.data[key] = _read_field(block, own, readers, stream)
            remaining -= len(block)
            yield block
        if stream.read(1):  # reading to the end also checks the stream's checksum
            raise ValueError("it lists more steps than it says")


def _read_index(stream: IO[bytes]) -> Block:
    header = json.loads(_read_item(stream))
    index = np.frombuffer(_read_item(stream), _INDEX)
    terminated = np.frombuffer(_read_item(stream), bool)
    lengths, ends, infos = index["length"].copy(), index["end"].copy(), header["infos"]
    if not (
        1 <= lengths.min() <= lengths.max() <= len(terminated) == lengths.sum()
        and ends.max() <= End.CUT
        and ends[:-1].all()
        and (infos is None or len(infos) == len(index))
    ):
        raise ValueError("its episode index contradicts itself")
    return Block({}, lengths, ends, index["final"].copy(), terminated, infos, bool(header["expert"]))


def _read_field(block: Block, columns: list[Column], readers: dict[str, Reader], stream: IO[bytes]) -> np.ndarray:
    """Read one field's rows from its column, and for an observation put each piece's closing row after its steps."""
    main = columns[0]

    def read(column: Column, count: int) -> np.ndarray:
        return readers[column.name](count).astype(main.dtype, copy=False).reshape(count, *main.shape)

    if main.key[0] != "observation":
        return read(main, len(block))
    closing, counts = _closing_rows(block), block.lengths + main.closes(block)
    rows = np.empty((closing[-1] + 1, *main.shape), main.dtype)
    rows[ranges(closing - block.lengths, counts)] = read(main, int(counts.sum()))
    for following in columns[1:]:
        rows[closing] = read(following, len(block))[np.cumsum(block.lengths) - 1]
    kept = closing[_kept_here(block, columns)]
    rows[kept] = np.frombuffer(_read_item(stream), main.dtype).reshape(len(kept), *main.shape)
    rows[closing[~block.final]] = rows[closing[~block.final] - 1]
    return rows


def _by_field(columns: list[Column]) -> dict[Key, list[Column]]:
    """Group columns by field: its own column first, then the one of its next observations, if any."""
    fields: dict[Key, list[Column]] = {}
    for column in sorted(columns, key=lambda column: column.role == Role.NEXT):
        fields.setdefault(column.key, []).append(column)
    return fields


def _closing_rows(block: Block) -> np.ndarray:
    return np.cumsum(block.lengths + 1) - 1


def _kept_here(block: Block, columns: list[Column]) -> np.ndarray:
    """(E,) pieces whose closing observation is known, and in none of the field's columns."""
    return block.final & ~columns[0].closes(block) & (len(columns) == 1)


def _item(content: bytes) -> bytes:
    return len(content).to_bytes(8, "little") + content


def _read_item(stream: IO[bytes]) -> bytes:
    size = int.from_bytes(prefix := stream.read(8), "little")
    if size > MAX_ITEM_BYTES:
        raise ValueError(f"an item claims {size:,} bytes, over the limit of {MAX_ITEM_BYTES:,}")
    content = stream.read(size)
    if len(prefix) < 8 or len(content) < size:
        raise ValueError("it ends early")
    return content


@dataclass
class _Bytes:
    rows: Reader

    def read(self, size: int) -> bytes:
        return self.rows(size).tobytes()


def _open_stream(rows: Reader) -> IO[bytes]:
    source: Any = _Bytes(rows)
    return zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True, closefd=False)
