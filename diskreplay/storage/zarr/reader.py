"""Reading a store that is a Zarr v3 folder, without Zarr: an uncompressed chunk is just its rows."""

import errno
import os
from functools import lru_cache
from pathlib import Path

from diskreplay.errors import NotFound
from diskreplay.storage.layout import Extent
from diskreplay.storage.locks import Descriptor
from diskreplay.storage.manifest import Manifest, Part, damaged_manifest
from diskreplay.storage.messages import absent, foreign
from diskreplay.storage.read.source import VANISHED
from diskreplay.storage.reader import StoreReader
from diskreplay.storage.roster import PASSING_FILES
from diskreplay.storage.zarr.chunks import chunk_name, chunks, extent_of
from diskreplay.storage.zarr.metadata import JOURNAL, METADATA, SPARE, parse_root

_ATTEMPTS = 10
joined = lru_cache(1024)(Path.joinpath)
"""`Path.joinpath` with a cache, since joining paths would otherwise be a seventh of a small commit's work."""


class ZarrReader(StoreReader):
    """The manifest is the root's attributes, and part N is the group `parts/N`."""

    quiet_seconds = 0.0005

    def __init__(self, path: Path):
        super().__init__(path)
        self._manifest = str(path / METADATA)
        self._parsed: tuple[bytes, Manifest] | None = None
        """The last root document that was read, and its manifest. A commit reads the same one several times."""

    def _read(self) -> Manifest:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                file = Descriptor(self._manifest)
                status = os.fstat(file.number)
                text = os.pread(file.number, status.st_size, 0)
                break
            except (FileNotFoundError, NotADirectoryError):
                raise self._why_no_manifest() from None
            except OSError as error:  # on NFS, another host has just replaced the file
                if error.errno != errno.ESTALE or attempt == _ATTEMPTS:
                    raise
        parsed = self._parsed
        if parsed is None or parsed[0] != text:
            root = parse_root(text, self.path)
            if root is None:
                raise self._foreign()
            parsed = text, root[0]
            self._parsed = parsed
        manifest = parsed[1].copy()
        manifest.stamp = status.st_ino, file  # while the file is open, no other can get its inode
        return manifest

    def is_current(self, manifest: Manifest) -> bool:
        try:
            return os.stat(self._manifest).st_ino == manifest.stamp[0]
        except OSError as error:
            if error.errno in VANISHED:
                return False
            raise

    def extents(self, part: Part, name: str, rows: range) -> list[Extent]:
        array = part.arrays[name]
        folder = str(self._folder(part.number, name))
        return [extent_of(f"{folder}/{chunk_name(array, n)}", array, n, rows.stop) for n in chunks(array, rows)]

    def _why_no_manifest(self) -> Exception:
        if (self.path / JOURNAL).exists():
            return NotFound(f"{self.path} is an unfinished copy. Run the same diskreplay copy again.")
        if self.path.is_file() or (self.path.is_dir() and not holds_no_data(os.listdir(self.path))):
            return self._foreign()
        return absent(self.path)

    def _folder(self, number: int, *name: str) -> Path:
        """A part's, or one of its arrays'."""
        return joined(self.path, "parts", str(number), *name)

    def _foreign(self) -> Exception:
        if (self.path / SPARE).exists():
            return damaged_manifest(self.path, f"{METADATA} is missing, or has lost it")
        return foreign(self.path)


def holds_no_data(names: list[str]) -> bool:
    """Whether a folder with these files has only what a file system, or a store's interrupted creation, leaves."""
    return all(name in (METADATA + ".tmp", "lost+found") or name.startswith(PASSING_FILES) for name in names)
