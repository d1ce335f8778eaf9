"""Open one of our exports again: find its sidecar, fingerprint the rest, and read its columns in order."""

import base64
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from diskreplay.formats.writers.columns import PREFIX, raw
from diskreplay.optional import require

Reader = Callable[[int], np.ndarray]
"""Returns a column's next rows: as many as asked for, or fewer at its end."""

SIDECAR_FILE = f"{PREFIX}.bin"
_CHUNK_BYTES = 1 << 22


class Export(ExitStack):
    """An open export. The sidecar is its column `PREFIX`, of bytes."""

    ENTRIES: tuple[str, ...] = ()
    """For a folder, patterns for all that an export puts at its top."""

    def __init__(self, path: Path):
        super().__init__()
        self.path = path

    def reader(self, name: str) -> Reader:
        return _regroup(self.sidecar() if name == PREFIX else self.chunks(name))

    def sidecar(self) -> Iterator[np.ndarray]:
        return _file_chunks(self.path / SIDECAR_FILE)

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        """Yield all rows of a column, a few megabytes at a time."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Return a digest of everything but the sidecar."""
        raise NotImplementedError


class Npz(Export):
    def sidecar(self) -> Iterator[np.ndarray]:
        return self.chunks(PREFIX)

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        return _member_chunks(self.path, name)

    def fingerprint(self) -> str:
        with zipfile.ZipFile(self.path) as archive:
            return members_fingerprint(archive.infolist())


class NpzEpisodes(Export):
    ENTRIES = (SIDECAR_FILE, "episode_*.npz")

    def _files(self) -> list[Path]:
        return sorted(self.path.glob("[!.]*.npz"))

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        for file in self._files():
            yield from _member_chunks(file, name)

    def fingerprint(self) -> str:
        return _files_fingerprint(self.path, self._files())


class Hdf5(Export):
    """D4RL and robomimic. A dataset would confuse their readers, so the sidecar is in attributes of the root."""

    def __init__(self, path: Path):
        import h5py

        super().__init__(path)
        self.file = self.enter_context(h5py.File(path, "r"))

    def sidecar(self) -> Iterator[np.ndarray]:
        for number in range(sum(name.startswith(PREFIX) for name in self.file.attrs)):
            yield self.file.attrs[f"{PREFIX}_{number}"]

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        if "data/demo_0" not in self.file or "terminals" in self.file:
            return _array_chunks(self.file[name])
        return _episode_chunks(self.file["data"], "demo_", name)

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()

        def add(name: str, node: Any) -> None:
            attrs = {key: np.asarray(node.attrs[key]).tolist() for key in node.attrs if not key.startswith(PREFIX)}
            digest.update(json.dumps([name, attrs], sort_keys=True, default=str).encode())
            if hasattr(node, "dtype"):
                digest.update(f"{node.dtype.str} {node.shape}".encode())
                if node.shape and node.size and node.dtype.kind in "biufc":
                    for chunk in _array_chunks(node):
                        digest.update(raw(chunk))

        add("", self.file)
        self.file.visititems(add)
        return digest.hexdigest()


class Minari(Export):
    """`path` is the dataset's `data` folder."""

    ENTRIES = ("data",)

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        import h5py

        with h5py.File(self.path / "main_data.hdf5", "r") as file:
            yield from _episode_chunks(file, "episode_", name)

    def fingerprint(self) -> str:
        return _files_fingerprint(self.path, [self.path / "main_data.hdf5"])


class DiffusionPolicy(Export):
    """The sidecar is a Zarr array of one raw chunk, since a stray file in a group makes Zarr warn."""

    ENTRIES = (PREFIX, "data", "meta")

    def sidecar(self) -> Iterator[np.ndarray]:
        return _file_chunks(self.path / PREFIX / "0")

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        array = json.loads((self.path / name / ".zarray").read_text())  # raw chunks, or the fingerprint had differed
        (size, *shape), rows = array["shape"], array["chunks"][0]
        for number, start in enumerate(range(0, size, rows)):
            count, file = min(rows, size - start), self.path / name / f"{number}{'.0' * len(shape)}"
            values = np.fromfile(file, array["dtype"], count * prod(shape)) if prod(shape) else np.empty(0)
            yield values.reshape(count, *shape)

    def fingerprint(self) -> str:
        files = [file for group in ("data", "meta") for file in (self.path / group).rglob("*") if file.is_file()]
        litter = (".DS_Store", "._")  # what macOS leaves in folders
        return _files_fingerprint(self.path, sorted(file for file in files if not file.name.startswith(litter)))


class Parquet(Export):
    """The sidecar is in the footer's key-value metadata."""

    def __init__(self, path: Path):
        super().__init__(path)
        self.file = self.enter_context(require("pyarrow.parquet", "parquet").ParquetFile(path, pre_buffer=False))
        self.types = require("pyarrow.types", "parquet")
        self.metadata = self.file.metadata.metadata or {}

    def sidecar(self) -> Iterator[np.ndarray]:
        yield np.frombuffer(base64.b64decode(self.metadata[PREFIX.encode()]), np.uint8)

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        position = self.file.schema_arrow.names.index(name)  # by position: pyarrow takes a dot in a name for nesting
        for group in range(self.file.num_row_groups):
            values = self.file.reader.read_row_group(group, [position]).column(0).combine_chunks().drop_null()
            if not (rows := len(values)):
                continue
            while hasattr(values.type, "value_type"):
                values = values.flatten()
            if self.types.is_fixed_size_binary(values.type):
                yield np.frombuffer(values.buffers()[1], np.uint8, rows * values.type.byte_width).reshape(rows, -1)
            else:
                yield values.to_numpy(zero_copy_only=False).reshape(rows, -1)

    def fingerprint(self) -> str:
        pages = self.path.stat().st_size - self.file.metadata.serialized_size - 8
        return table_fingerprint(self.path, pages, self.file.schema_arrow.names)


def reopen(path: Path) -> Export | None:
    """Return the export at `path`, or None if there is no sidecar or the file does not open."""
    if path.is_dir():
        for folder in (path, path / "data"):
            if (folder / SIDECAR_FILE).is_file():
                return Minari(folder) if (folder / "main_data.hdf5").is_file() else NpzEpisodes(folder)
        return DiffusionPolicy(path) if (path / PREFIX / "0").is_file() else None
    export: Export
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PK\x03\x04":
            with zipfile.ZipFile(path) as archive:
                return Npz(path) if f"{PREFIX}.npy" in archive.namelist() else None
        if magic == b"\x89HDF":
            export = Hdf5(path)
            found = f"{PREFIX}_0" in export.file.attrs
        elif magic == b"PAR1":
            export = Parquet(path)
            found = PREFIX.encode() in export.metadata
        else:
            return None
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None  # the reader of the foreign format says what is wrong
    if not found:
        export.close()
    return export if found else None


def members_fingerprint(members: Iterable[zipfile.ZipInfo]) -> str:
    """A zip lists a checksum of each member, so no data is read."""
    listed = sorted((item.filename, item.file_size, item.CRC) for item in members if item.filename != f"{PREFIX}.npy")
    return xxhash.xxh3_128_hexdigest(json.dumps(listed).encode())


def table_fingerprint(path: Path, size: int, names: list[str]) -> str:
    """Digest a Parquet file's column names and its first `size` bytes, which are those before the footer."""
    digest = xxhash.xxh3_128(json.dumps(names).encode())
    for start, chunk in zip(range(0, size, _CHUNK_BYTES), _file_chunks(path), strict=False):
        digest.update(chunk[: size - start].data)
    return digest.hexdigest()


def _files_fingerprint(folder: Path, files: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for file in files:
        digest.update(json.dumps([file.relative_to(folder).as_posix(), file.stat().st_size]).encode())
        for chunk in _file_chunks(file):
            digest.update(chunk.data)
    return digest.hexdigest()


def _file_chunks(path: Path) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield np.frombuffer(chunk, np.uint8)


def _row_slices(shape: tuple[int, ...], dtype: np.dtype) -> Iterator[slice]:
    step = max(1, _CHUNK_BYTES // max(1, dtype.itemsize * prod(shape[1:])))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def _array_chunks(array: Any) -> Iterator[np.ndarray]:
    return (array[rows] for rows in _row_slices(array.shape, array.dtype))


def _episode_chunks(group: Any, prefix: str, name: str) -> Iterator[np.ndarray]:
    for number in range(len(group)):
        yield from _array_chunks(group[f"{prefix}{number}/{name}"])


def _member_chunks(path: Path, name: str) -> Iterator[np.ndarray]:
    member: IO[bytes]
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            for rows in _row_slices(shape, dtype):
                count = rows.stop - rows.start
                content = member.read(count * dtype.itemsize * prod(shape[1:]))
                yield np.frombuffer(content, dtype).reshape(count, *shape[1:])
    except zipfile.BadZipFile as error:
        raise ValueError(str(error)) from error


def _regroup(chunks: Iterator[np.ndarray]) -> Reader:
    rest = np.empty(0, np.uint8)

    def read(count: int) -> np.ndarray:
        nonlocal rest
        parts = []
        while count > len(rest) and (chunk := next(chunks, None)) is not None:
            parts += [rest] if len(rest) else []
            count, rest = count - len(rest), chunk
        last, rest = rest[:count], rest[count:]
        return np.concatenate([*parts, last]) if parts else last

    return read
