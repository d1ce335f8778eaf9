"""Open one of our exports again: find its sidecar, fingerprint the rest, and read its columns in order."""

import base64
import errno
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from diskreplay.formats.arrays.lazy import Array, chunks_of, raw_file
from diskreplay.formats.arrays.npy import open_npz
from diskreplay.formats.ingest.table import Job
from diskreplay.formats.writers.columns import PREFIX, bytes_of
from diskreplay.optional import require

Reader = Callable[[int], np.ndarray]
"""Returns a column's next rows: as many as asked for, or fewer at its end."""

SIDECAR_FILE = f"{PREFIX}.bin"
_DIGEST_BYTES = 1 << 18
"""Small enough to stay in the processor's cache between the read and the digest."""


class Export(ExitStack):
    """An open export. The sidecar is its column `PREFIX`, of bytes."""

    ENTRIES: tuple[str, ...] = ()
    """For a folder, patterns for all that an export puts at its top."""

    def __init__(self, path: Path):
        super().__init__()
        self.path = path

    def reader(self, name: str, skip: int = 0) -> Reader:
        """Read a column, without the first `skip` rows of each of its arrays."""
        return _InOrder(self.sidecar() if name == PREFIX else self.arrays(name), skip)

    def sidecar(self) -> Iterator[Array]:
        return _file_bytes(self.path / SIDECAR_FILE)

    def arrays(self, name: str) -> Iterator[Array]:
        """Yield the arrays that hold a column's rows, in order. Each is valid until the next is asked for."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Return a digest of everything but the sidecar."""
        raise NotImplementedError


class Npz(Export):
    def sidecar(self) -> Iterator[Array]:
        return self.arrays(PREFIX)

    def arrays(self, name: str) -> Iterator[Array]:
        return _member(self.path, name)

    def fingerprint(self) -> str:
        with zipfile.ZipFile(self.path) as archive:
            return members_fingerprint(archive.infolist())


class NpzEpisodes(Export):
    ENTRIES = (SIDECAR_FILE, "episode_*.npz")

    def _files(self) -> list[Path]:
        return sorted(self.path.glob("[!.]*.npz"))

    def arrays(self, name: str) -> Iterator[Array]:
        for file in self._files():
            yield from _member(file, name)

    def fingerprint(self) -> str:
        return _files_fingerprint(self.path, self._files())


class Hdf5(Export):
    """D4RL and robomimic. A dataset would confuse their readers, so the sidecar is in attributes of the root."""

    def __init__(self, path: Path):
        import h5py

        super().__init__(path)
        self.file = self.enter_context(h5py.File(path, "r"))

    def sidecar(self) -> Iterator[Array]:
        for number in range(sum(name.startswith(PREFIX) for name in self.file.attrs)):
            yield self.file.attrs[f"{PREFIX}_{number}"]

    def arrays(self, name: str) -> Iterator[Array]:
        is_robomimic = "data/demo_0" in self.file and "terminals" not in self.file
        if not is_robomimic:
            return iter([self.file[name]])
        return _episode_arrays(self.file["data"], "demo_", name)

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()

        def add(name: str, node: Any) -> None:
            attrs = {key: np.asarray(node.attrs[key]).tolist() for key in node.attrs if not key.startswith(PREFIX)}
            digest.update(json.dumps([name, attrs], sort_keys=True, default=str).encode())
            if not hasattr(node, "dtype"):  # a group
                return
            digest.update(f"{node.dtype.str} {node.shape}".encode())
            offset = node.id.get_offset()
            if offset is not None:
                _digest_bytes(digest, self.path, offset, node.nbytes)
            elif node.shape and node.size and not node.dtype.hasobject:  # compressed since, as by h5repack
                for rows in chunks_of(node):
                    digest.update(bytes_of(rows))

        add("", self.file)
        self.file.visititems(add)
        return digest.hexdigest()


class Minari(Export):
    """`path` is the dataset's `data` folder."""

    ENTRIES = ("data",)

    def arrays(self, name: str) -> Iterator[Array]:
        import h5py

        with h5py.File(self.path / "main_data.hdf5", "r") as file:
            yield from _episode_arrays(file, "episode_", name)

    def fingerprint(self) -> str:
        return _files_fingerprint(self.path, [self.path / "main_data.hdf5"])


class DiffusionPolicy(Export):
    """The sidecar is a Zarr array of one raw chunk, since a stray file in a group makes Zarr warn."""

    ENTRIES = (PREFIX, "data", "meta")

    def sidecar(self) -> Iterator[Array]:
        return _file_bytes(self.path / PREFIX / "0")

    def arrays(self, name: str) -> Iterator[Array]:
        """The fingerprint has matched, so the chunks are still the raw rows that the export wrote."""
        array = json.loads((self.path / name / ".zarray").read_text())
        size, *shape = array["shape"]
        rows = array["chunks"][0]
        for number, start in enumerate(range(0, size, rows)):
            file = self.path / name / f"{number}{'.0' * len(shape)}"
            yield raw_file(file, np.dtype(array["dtype"]), (min(rows, size - start), *shape))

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

    def sidecar(self) -> Iterator[Array]:
        yield np.frombuffer(base64.b64decode(self.metadata[PREFIX.encode()]), np.uint8)

    def arrays(self, name: str) -> Iterator[Array]:
        position = self.file.schema_arrow.names.index(name)  # by position: pyarrow takes a dot in a name for nesting
        for group in range(self.file.num_row_groups):
            values = self.file.reader.read_row_group(group, [position]).column(0).combine_chunks().drop_null()
            rows = len(values)
            if not rows:
                continue
            while hasattr(values.type, "value_type"):
                values = values.flatten()
            if self.types.is_binary(values.type) or self.types.is_fixed_size_binary(values.type):  # images
                yield np.frombuffer(values.buffers()[-1], np.uint8, rows * len(values[0].as_py())).reshape(rows, -1)
            else:
                yield values.to_numpy(zero_copy_only=False).reshape(rows, -1)

    def fingerprint(self) -> str:
        footer_bytes = self.file.metadata.serialized_size + 8  # its length and the magic number follow it
        return table_fingerprint(self.path, self.path.stat().st_size - footer_bytes, self.file.schema_arrow.names)


def reopen(path: Path) -> Export | None:
    """Return the export at `path`, or None if there is no sidecar or the file does not open."""
    if path.is_dir():
        return _reopen_folder(path)
    try:
        return _reopen_file(path)
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        if is_shortage(error):
            raise
        return None  # the reader of the foreign format says what is wrong


def is_shortage(error: Exception) -> bool:
    """Whether the process ran out of descriptors or memory, which says nothing about the file that it was reading."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def _reopen_folder(path: Path) -> Export | None:
    for folder in (path, path / "data"):
        if (folder / SIDECAR_FILE).is_file():
            return Minari(folder) if (folder / "main_data.hdf5").is_file() else NpzEpisodes(folder)
    return DiffusionPolicy(path) if (path / PREFIX / "0").is_file() else None


def _reopen_file(path: Path) -> Export | None:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PK\x03\x04":
        with zipfile.ZipFile(path) as archive:
            return Npz(path) if f"{PREFIX}.npy" in archive.namelist() else None
    if magic == b"\x89HDF":
        hdf5 = Hdf5(path)
        if f"{PREFIX}_0" in hdf5.file.attrs:
            return hdf5
        hdf5.close()
    if magic == b"PAR1":
        parquet = Parquet(path)
        if PREFIX.encode() in parquet.metadata:
            return parquet
        parquet.close()
    return None


def members_fingerprint(members: Iterable[zipfile.ZipInfo]) -> str:
    """A zip lists a checksum of each member, so no data is read."""
    listed = sorted((item.filename, item.file_size, item.CRC) for item in members if item.filename != f"{PREFIX}.npy")
    return xxhash.xxh3_128_hexdigest(json.dumps(listed).encode())


def npz_sidecar_fingerprint(path: Path) -> bytes:
    """Return the size and checksum of the member that `members_fingerprint` leaves out, or b"" if there is none."""
    if path.suffix != ".npz" or not zipfile.is_zipfile(path):
        return b""
    with zipfile.ZipFile(path) as archive:
        sidecars = [item for item in archive.infolist() if item.filename == f"{PREFIX}.npy"]
    return b"".join(b"%d %d" % (item.file_size, item.CRC) for item in sidecars)


def table_fingerprint(path: Path, size: int, names: list[str]) -> str:
    """Digest a Parquet file's column names and its first `size` bytes, which are those before the footer."""
    digest = xxhash.xxh3_128(json.dumps(names).encode())
    _digest_bytes(digest, path, 0, size)
    return digest.hexdigest()


def _files_fingerprint(folder: Path, files: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for file in files:
        size = file.stat().st_size
        digest.update(json.dumps([file.relative_to(folder).as_posix(), size]).encode())
        _digest_bytes(digest, file, 0, size)
    return digest.hexdigest()


def _digest_bytes(digest: xxhash.xxh3_128, path: Path, start: int, size: int) -> None:
    buffer = memoryview(bytearray(min(size, _DIGEST_BYTES)))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while size and (count := file.readinto(buffer[:size])):
            digest.update(buffer[:count])
            size -= count


def _file_bytes(path: Path) -> Iterator[Array]:
    yield raw_file(path, np.dtype(np.uint8), (path.stat().st_size,))


def _episode_arrays(group: Any, prefix: str, name: str) -> Iterator[Array]:
    return (group[f"{prefix}{number}/{name}"] for number in range(len(group)))


def _member(path: Path, name: str) -> Iterator[Array]:
    with open_npz(path, Job()) as arrays:
        yield arrays[name]


class _InOrder:
    """A `Reader` of several arrays, one after another."""

    def __init__(self, arrays: Iterator[Array], skip: int):
        self._arrays = arrays
        self._skip = skip
        self._array: Array = np.empty(0, np.uint8)
        self._used = 0

    def __call__(self, count: int) -> np.ndarray:
        parts = []
        while count:
            taken = min(count, self._array.shape[0] - self._used)
            if taken > 0:
                parts.append(self._array[self._used : self._used + taken])
                self._used += taken
                count -= taken
                continue
            following = next(self._arrays, None)
            if following is None:
                break
            self._array = following
            self._used = self._skip
        if not parts:
            return np.empty(0, np.uint8)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
