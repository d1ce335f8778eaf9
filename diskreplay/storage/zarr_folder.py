"""A store as a Zarr v3 folder, written without Zarr: an uncompressed chunk is just its rows."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, NotFound
from diskreplay.storage import disk
from diskreplay.storage.backend import Backend, Extent, damaged
from diskreplay.storage.locks import Descriptor, Lock
from diskreplay.storage.manifest import Array, Manifest, Part, damaged_manifest

METADATA = "zarr.json"
GROUP = {"zarr_format": 3, "node_type": "group"}


class ZarrFolder(Backend):
    """The manifest is the root's attributes, and part N is the group `parts/N`. Locks are on the folders."""

    def __init__(self, path: Path):
        super().__init__(path)
        self._manifest = str(path / METADATA)
        self._claims: dict[int, Lock] = {}
        self._unsynced: set[Path] = set()

    def prepare(self, manifest: Manifest) -> None:
        if self.path.is_file():
            raise self._foreign()
        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock():
            if not os.path.exists(self._manifest):
                if set(os.listdir(self.path)) - {METADATA + ".tmp", "lost+found"}:
                    raise self._foreign()
                for folder in {self.path, *missing}:
                    disk.sync_path(folder.parent)
                self.publish(manifest)

    def read(self) -> Manifest:
        try:
            file = Descriptor(self._manifest)
        except (FileNotFoundError, NotADirectoryError):
            if self.path.is_file() or (self.path.is_dir() and set(os.listdir(self.path)) - {METADATA + ".tmp"}):
                raise self._foreign() from None
            raise NotFound(f'{self.path}: no store is there. Check the path, or make one with mode "a".') from None
        status = os.fstat(file.number)
        try:
            content = json.loads(os.pread(file.number, status.st_size, 0))["attributes"]["diskreplay"]
        except (ValueError, RecursionError) as error:
            raise damaged_manifest(self.path, f"{METADATA} is not JSON") from error
        except (KeyError, TypeError):
            raise self._foreign() from None
        manifest = Manifest.from_json(content, self.path)
        manifest.stamp = status.st_ino, file  # while the file is open, no other can get its inode
        return manifest

    def is_current(self, manifest: Manifest) -> bool:
        try:
            return os.stat(self._manifest).st_ino == manifest.stamp[0]
        except FileNotFoundError:
            return False

    def extents(self, part: Part, name: str, rows: range) -> list[Extent]:
        array, extents = part.arrays[name], []
        folder = str(self._folder(part.number) / name)
        for chunk in _chunks(array, rows):
            path, first = f"{folder}/{_chunk_name(array, chunk)}", chunk * array.chunk
            try:
                status = os.stat(path)
            except FileNotFoundError:
                raise damaged(path, "is missing") from None
            if status.st_size < (size := _chunk_size(array, chunk, rows.stop)):
                raise damaged(path, f"is short: {status.st_size:,} bytes of {size:,}")
            present = first + min(array.chunk, status.st_size // array.row.nbytes)
            extents.append(Extent(path, status.st_ino, 0, first, first + array.chunk, present))
        return extents

    def lock(self) -> Lock:
        return Lock(self.path)

    def publish(self, manifest: Manifest) -> None:
        disk.put(Path(self._manifest), _encode({**GROUP, "attributes": {"diskreplay": manifest.to_json()}}))
        disk.sync_path(self.path)
        file = Descriptor(self._manifest)
        manifest.stamp = os.fstat(file.number).st_ino, file

    def claim(self, number: int) -> bool:
        for group in (self.path / "parts", self._folder(number)):
            self._make_folder(group)
            self._describe(group, GROUP)
        self.sync()
        lock = Lock(self._folder(number))
        if claimed := lock.claim():
            self._claims[number] = lock
        return claimed

    def release(self, number: int) -> None:
        if lock := self._claims.pop(number, None):
            lock.release()

    def is_claimed(self, number: int) -> bool:
        with suppress(FileNotFoundError):
            return Lock(self._folder(number)).is_held()
        return False

    def write(self, part: Part, name: str, first: int, rows: np.ndarray) -> None:
        array, folder = part.arrays[name], self._folder(part.number) / name
        self._make_folder(folder)
        content, width = memoryview(rows.reshape(-1).view(np.uint8)), array.row.nbytes
        for chunk in _chunks(array, range(first, first + len(rows))):
            base = chunk * array.chunk
            start, stop = max(first, base), min(first + len(rows), base + array.chunk)
            path = self._own(folder / _chunk_name(array, chunk))
            with disk.opened(path, os.O_CREAT) as file:
                if chunk and os.fstat(file).st_size < array.chunk * width:
                    disk.resize(file, array.chunk * width)
                disk.write(file, content[(start - first) * width : (stop - first) * width], (start - base) * width)

    def sync(self) -> None:
        for path in sorted(self._unsynced, reverse=True):
            with suppress(FileNotFoundError):  # evicted or tidied away since
                disk.sync_path(path)
        self._unsynced.clear()

    def evict(self, before: Part, after: Part) -> None:
        for name, array in after.arrays.items():
            for chunk in range(before.start[array.space] // array.chunk, after.start[array.space] // array.chunk):
                disk.remove(self._folder(after.number) / name / _chunk_name(array, chunk))

    def tidy(self, part: Part) -> None:
        self._keep_only(self._folder(part.number), set(part.arrays))
        for name, array in part.arrays.items():
            folder, rows = self._folder(part.number) / name, part.rows(array)
            kept = range(rows.start // array.chunk, -(-rows.stop // array.chunk))
            self._keep_only(folder, {_chunk_name(array, chunk) for chunk in kept})
            first = folder / _chunk_name(array, 0)
            if first.exists() and first.stat().st_size > (size := _chunk_size(array, 0, rows.stop)):
                with disk.opened(self._own(first), os.O_RDWR) as file:
                    disk.resize(file, size)
            self._describe(folder, _array_metadata(array, rows.stop))
        self.sync()

    def sweep(self, manifest: Manifest) -> None:
        for folder in self.path.glob("parts/*"):
            name = folder.name
            if name.isdecimal() and int(name) not in manifest.parts and not self.is_claimed(int(name)):
                disk.remove(folder)

    def close(self) -> None:
        for number in list(self._claims):
            self.release(number)

    def graft(self, source: "ZarrFolder", part: Part, number: int) -> None:
        """Make the claimed, empty part `number` hold the rows of another store's `part`.

        Full chunks never change, so they are shared as hard links. The last one may still grow there, and is copied.
        """
        for name, array in part.arrays.items():
            folder, rows = self._folder(number) / name, part.rows(array)
            self._make_folder(folder)
            self._unsynced.add(folder)
            for chunk, extent in zip(_chunks(array, rows), source.extents(part, name, rows), strict=True):
                origin, target = Path(extent.path), folder / _chunk_name(array, chunk)
                if extent.stop <= rows.stop:
                    with suppress(OSError):  # another file system, or one without links
                        disk.link(origin, target)
                        continue
                used = (min(rows.stop, extent.stop) - extent.first) * array.row.nbytes
                disk.copy(origin, target, used, _chunk_size(array, chunk, rows.stop))

    def _folder(self, number: int) -> Path:
        return self.path / "parts" / str(number)

    def _make_folder(self, folder: Path) -> None:
        if not folder.exists():
            self._unsynced.add(folder.parent)
            disk.make_folder(folder)

    def _own(self, path: Path) -> Path:
        """Get a chunk ready to be written. One that another store shares through a hard link is copied first."""
        self._unsynced.add(path)
        if not path.exists():
            self._unsynced.add(path.parent)
        elif (status := path.stat()).st_nlink > 1:
            self._unsynced.add(path.parent)
            disk.copy(path, path, status.st_size, status.st_size)
        return path

    def _describe(self, folder: Path, metadata: dict[str, Any]) -> None:
        path, content = folder / METADATA, _encode(metadata)
        if not path.exists() or path.read_bytes() != content:
            self._unsynced.add(folder)
            disk.put(path, content)

    def _keep_only(self, folder: Path, names: set[str]) -> None:
        for name in set(os.listdir(folder)) - names - {METADATA}:
            self._unsynced.add(folder)
            disk.remove(folder / name)

    def _foreign(self) -> InvalidInput:
        if (self.path / "parts" / METADATA).exists():
            return InvalidInput(f"{self.path} has lost its manifest, {METADATA}. Restore the store from a copy.")
        return InvalidInput(
            f"{self.path} is not a diskreplay store, and was left as it is. "
            f"To make one from it, run: diskreplay import {self.path} STORE"
        )


def _chunks(array: Array, rows: range) -> Iterator[int]:
    return iter(range(rows.start // array.chunk, (rows.stop - 1) // array.chunk + 1) if rows else ())


def _chunk_name(array: Array, chunk: int) -> str:
    return f"c.{chunk}" + ".0" * len(array.row.shape)


def _chunk_size(array: Array, chunk: int, stop: int) -> int:
    """Zarr wants every chunk full size. While there is only one, it is declared as long as the array instead."""
    return (array.chunk if chunk else min(array.chunk, stop)) * array.row.nbytes


def _array_metadata(array: Array, stop: int) -> dict[str, Any]:
    dtype, shape = array.row
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [stop, *shape],
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [min(array.chunk, stop), *shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
    }


def _encode(metadata: dict[str, Any]) -> bytes:
    return json.dumps(metadata).encode()
