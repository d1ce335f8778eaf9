"""Writing a store that is a Zarr v3 folder, without Zarr."""

import errno
import json
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import StorageError
from diskreplay.storage import disk
from diskreplay.storage.backend import Backend
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.held_chunks import Ranges, held_numbers, is_within, kept_chunks
from diskreplay.storage.inspection import Inspection
from diskreplay.storage.locks import Descriptor
from diskreplay.storage.manifest import Field, Manifest, Part, PartArray
from diskreplay.storage.mirror import mirror
from diskreplay.storage.read.source import ByteSource, LocalFiles
from diskreplay.storage.reader import StoreReader
from diskreplay.storage.roster import PREFIX
from diskreplay.storage.zarr.chunks import (
    chunk_name,
    chunks,
    cut_back,
    has_leftovers,
    measure,
    number_of_chunk,
    with_codec,
    write_rows,
)
from diskreplay.storage.zarr.commit import ZarrCommit
from diskreplay.storage.zarr.inspection import inspect, read_document
from diskreplay.storage.zarr.metadata import GROUP, JOURNAL, METADATA, SPARE, array_metadata, encode, part_documents
from diskreplay.storage.zarr.reader import ZarrReader, holds_no_data, joined
from diskreplay.storage.zarr.writer_locks import RESERVE, WriterLocks

_OUR_ATTRIBUTES = ("diskreplay", "spare", "copied")
"""The manifest, its spare, and the note that a copy has not been written to. All other attributes are the user's."""
_LEAST_RESERVE = 64 << 10


class ZarrFolder(ZarrReader, Backend):
    """Many writers, each of which appends to parts of its own. They take turns to replace the manifest."""

    kind = "zarr"
    manifest_file = METADATA

    def __init__(self, path: Path):
        super().__init__(path)
        self._locks = WriterLocks(path)
        self._unsynced: set[Path] = set()

    @staticmethod
    def find_commit(source: ByteSource) -> ZarrCommit | None:
        return ZarrCommit.find(source)

    @staticmethod
    def is_unfinished_copy(source: ByteSource) -> bool:
        return source.get(JOURNAL) is not None

    def prepare(self, manifest: Manifest) -> None:
        if self.path.is_file():
            raise self._foreign()
        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        for folder in reversed(missing):
            disk.make_folder(folder)
        self._holds_store()  # No lock file is made in a folder of other data.
        if not self._locks.has_joined:
            self._locks.join()
        with self.lock():
            if not self._holds_store():
                for folder in {self.path, *missing}:
                    disk.sync_path(folder.parent)
                self.publish(manifest)

    def lock(self) -> AbstractContextManager[None]:
        return self._locks.committing() if self._locks.has_joined else self._lock_as_visitor()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self.lock():
            if any(self.is_claimed(number) for number in self._part_folders()):
                raise StorageError(f"{self.path} has a writer at work. Close it, then try again.")
            yield

    def inspect(self) -> Inspection:
        return inspect(self)

    def stored_commit(self, manifest: Manifest) -> ZarrCommit:
        return ZarrCommit(LocalFiles(self.path, keep_open=False), manifest, b"")

    def replace_with(self, draft: Path) -> None:
        """The draft's parts are linked in beside the old ones, and one manifest then turns from those to these."""
        manifest = ZarrReader(draft).read()
        parts = self.path / "parts"
        for number in (group.number for group in manifest.groups()):
            disk.make_folder(parts)
            disk.remove(self._folder(number))  # An attempt that was cut short may have left one of this number.
            mirror(draft / "parts" / str(number), self._folder(number))
            disk.sync_path(parts)
        disk.sync_path(self.path)
        self.publish(manifest)
        self.sweep(manifest)

    def importing(self) -> AbstractContextManager[None]:
        return self._locks.importing()

    def publish(self, manifest: Manifest) -> None:
        root = self.path / METADATA
        content = manifest.to_json()
        document = _document(root, GROUP, diskreplay=content)
        spent_reserve = False
        try:
            disk.put(root, document)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._frees_space(manifest):
                raise
            (self.path / RESERVE).unlink(missing_ok=True)
            spent_reserve = True
            disk.put(root, document)
        visible_since = time.monotonic()
        disk.sync_path(self.path)
        time.sleep(max(visible_since + self.quiet_seconds - time.monotonic(), 0))  # the sync mostly takes longer
        file = Descriptor(root)
        manifest.stamp = os.fstat(file.number).st_ino, file
        if spent_reserve:
            return  # The room is left for the commit that removes the emptied parts.
        with suppress(OSError):  # The store is whole without a reserve or a spare.
            if any(part.writing for part in manifest.parts.values()):
                self._fill_reserve(max(_LEAST_RESERVE, 2 * len(document)))
            else:
                disk.put(self.path / SPARE, _document(self.path / SPARE, GROUP, spare=content))

    def claim(self, number: int) -> bool:
        folder = self._folder(number)
        for group in (folder.parent, folder):
            self._make_folder(group)
            self._describe(group, GROUP)
        self.sync()
        return self._locks.claim(number)

    def release(self, number: int) -> None:
        self._locks.release(number)

    def is_claimed(self, number: int) -> bool:
        return self._locks.is_claimed(number)

    def plan(self, part: Part, space: str, row: Field, capacity: int | None, codec: str = "raw") -> PartArray:
        return with_codec(super().plan(part, space, row, capacity), codec, capacity)

    def write(self, part: Part, name: str, first: int, rows: np.ndarray | Encoded) -> None:
        self._locks.check_claim(part.number)
        array = part.arrays[name]
        folder = self._folder(part.number, name)
        self._make_folder(folder)
        for chunk in chunks(array, range(first, first + len(rows))):
            start = max(first, chunk * array.chunk)
            stop = min(first + len(rows), (chunk + 1) * array.chunk)
            path = self._own(joined(folder, chunk_name(array, chunk)))
            write_rows(path, array, start, rows[start - first : stop - first])

    def sync(self) -> None:
        # In reverse order, a file comes before the folder that names it.
        for path in sorted(self._unsynced, reverse=True):
            with suppress(FileNotFoundError):  # It has been evicted or tidied away since.
                disk.sync_path(path)
        self._unsynced.clear()

    def evict(self, number: int, kept: dict[str, Ranges]) -> None:
        for name, ranges in kept.items():
            folder = self._folder(number, name)
            for file in os.listdir(folder) if folder.exists() else ():
                if (chunk := number_of_chunk(file)) is not None and not is_within(chunk, ranges):
                    disk.remove(folder / file)

    def tidy(self, part: Part) -> None:
        held = kept_chunks(self.read(), part.number, None)
        if part.floor and not part.visible and not held:
            return  # All of it is evicted, so the next manifest drops it. Writing here could fail on a full disk.
        self._keep_only(self._folder(part.number), set(part.arrays))
        for name, array in part.arrays.items():
            folder = self._folder(part.number, name)
            rows = part.rows(array)
            kept = range(rows.start // array.chunk, -(-rows.stop // array.chunk))
            needed = [*kept, *(chunk for first, stop in held.get(name, ()) for chunk in range(first, stop))]
            self._keep_only(folder, {chunk_name(array, chunk) for chunk in needed})
            if kept:
                last = folder / chunk_name(array, kept[-1])
                if last.exists() and has_leftovers(last, array, kept[-1], rows.stop):
                    cut_back(self._own(last), array, kept[-1], rows.stop)
            self._describe(folder, array_metadata(array, rows.stop))
        self.sync()

    def sweep(self, manifest: Manifest) -> None:
        listed = {group.number for group in manifest.groups()} | held_numbers(manifest)
        for number in self._part_folders():
            if number not in listed and not self.is_claimed(number):
                disk.remove(self._folder(number))

    def close(self) -> None:
        self._locks.leave()

    def can_graft(self, source: StoreReader) -> bool:
        return isinstance(source, ZarrReader)

    def has_more_than(self, part: Part) -> bool:
        arrays = {name for name in os.listdir(self._folder(part.number)) if not name.startswith(PREFIX)} - {METADATA}
        documents = part_documents(part).items()
        return arrays != part.arrays.keys() or any(read_document(self.path / file) != own for file, own in documents)

    def graft(self, source: StoreReader, part: Part, number: int, only: dict[str, Ranges] | None = None) -> None:
        """Full chunks never change, so they are shared as hard links. The last one may still grow, and is copied."""
        for name, array in part.arrays.items():
            folder = self._folder(number, name)
            rows = part.rows(array)
            self._make_folder(folder)
            self._unsynced.add(folder)
            for chunk in chunks(array, rows):
                if only is not None and not is_within(chunk, only.get(name, [])):
                    continue
                base = chunk * array.chunk
                (extent,) = source.extents(part, name, range(max(base, rows.start), min(base + array.chunk, rows.stop)))
                origin = Path(extent.path)
                target = folder / chunk_name(array, chunk)
                if extent.stop <= rows.stop:
                    with suppress(OSError):  # The source is on another file system, or on one without links.
                        disk.link(origin, target)
                        continue
                disk.copy(origin, target, *measure(origin, array, chunk, rows.stop))

    @contextmanager
    def _lock_as_visitor(self) -> Iterator[None]:
        """A caller that has not called `prepare` is one of the writers only while it holds the lock."""
        try:
            self._locks.join()
            with self._locks.committing():
                yield
        finally:
            self._locks.leave()

    def _holds_store(self) -> bool:
        """True for a store, and False for a folder in which one can be made. Anything else raises."""
        names = os.listdir(self.path)
        if METADATA in names:
            self.read()
            return True
        if not holds_no_data(names):
            raise self._foreign()
        return False

    def _part_folders(self) -> list[int]:
        """The numbers of the parts that have a folder, whether or not the manifest lists them."""
        return [int(folder.name) for folder in self.path.glob("parts/*") if folder.name.isdecimal()]

    def _frees_space(self, manifest: Manifest) -> bool:
        """Whether `manifest` keeps fewer steps than the published one, as it does after `clear`."""
        if not (self.path / RESERVE).exists():
            return False
        kept_before = sum(part.visible for part in self.read().parts.values())
        return sum(part.visible for part in manifest.parts.values()) < kept_before

    def _fill_reserve(self, size: int) -> None:
        with open(self.path / RESERVE, "ab", buffering=0) as reserve:
            missing = size - reserve.tell()
            if missing > 0:
                reserve.write(os.urandom(missing))  # Zeros would take no space where files are compressed.

    def _make_folder(self, folder: Path) -> None:
        if not folder.exists():
            self._unsynced.add(folder.parent)
            disk.make_folder(folder)

    def _own(self, path: Path) -> Path:
        """Get a chunk ready to be written. One that another store shares through a hard link is copied first."""
        self._unsynced.add(path)
        try:
            status = path.stat()
        except FileNotFoundError:
            self._unsynced.add(path.parent)
            return path
        if status.st_nlink > 1:
            self._unsynced.add(path.parent)
            disk.copy(path, path, status.st_size, status.st_size)
        return path

    def _describe(self, folder: Path, metadata: dict[str, Any]) -> None:
        """Write the document of a group or an array, unless it is right already."""
        path = folder / METADATA
        document = _document(path, metadata)
        if not path.exists() or path.read_bytes() != document:
            self._unsynced.add(folder)
            disk.put(path, document)

    def _keep_only(self, folder: Path, names: set[str]) -> None:
        for name in set(os.listdir(folder)) - names - {METADATA}:
            if not name.startswith(PREFIX):
                self._unsynced.add(folder)
                disk.remove(folder / name)


def _document(path: Path, metadata: dict[str, Any], **attributes: Any) -> bytes:
    """The next version of a `zarr.json`, with our `attributes` and those that the user has added through Zarr.

    Consolidated metadata is left out, since it would go stale. Zarr then reads each array's own document.
    """
    attributes = _user_attributes(path) | attributes
    return encode({**metadata, "attributes": attributes} if attributes else metadata)


def _user_attributes(path: Path) -> dict[str, Any]:
    try:
        attributes = json.loads(path.read_bytes())["attributes"]
        return {name: value for name, value in attributes.items() if name not in _OUR_ATTRIBUTES}
    except (FileNotFoundError, ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return {}  # The document is new, has no attributes, or is damaged and about to be mended.
