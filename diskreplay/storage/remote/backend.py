"""A store at a URL, as a back end that only reads."""

import logging
import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np

from diskreplay.errors import CorruptStore, InvalidInput, ReadOnly, StorageError
from diskreplay.optional import require
from diskreplay.storage import disk
from diskreplay.storage.backend import Backend
from diskreplay.storage.descent import Marks, marks_of
from diskreplay.storage.inspection import Inspection
from diskreplay.storage.kinds import backend_class, latest_commit
from diskreplay.storage.layout import Extent
from diskreplay.storage.manifest import Manifest, Part
from diskreplay.storage.messages import AT_A_URL, replaced
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.remote import url_source
from diskreplay.storage.remote.cacheable import Chunk, chunks_of
from diskreplay.storage.remote.cached_source import CachedSource
from diskreplay.storage.remote.disk_cache import CachedChunk, DiskCache, touch
from diskreplay.storage.remote.keys import history_names, store_key
from diskreplay.storage.remote.url_source import UrlSource
from diskreplay.storage.remote.watch import is_later_state
from diskreplay.storage.url import Address

DEFAULT_CACHE_SIZE = 10 * 10**9
_ATTEMPTS = 3

_ColumnName = tuple[int | None, str]
"""An array that is read as one: a layer's number, or None for all the parts together, and the array's name."""


@dataclass(frozen=True)
class CacheSettings:
    """The arguments of `open`. What is None is looked up by each process, so that a pickle suits another machine."""

    folder: Path | None = None
    size: int | None = None

    @classmethod
    def checked(cls, folder: Any, size: Any) -> "CacheSettings":
        if not isinstance(folder, str | os.PathLike | None) or "://" in str(folder):
            raise InvalidInput("cache must name a folder on a local disk. To keep nothing, give cache_size=0.")
        return cls(
            None if folder is None else Path(folder).expanduser().absolute(),
            None if size is None else _as_size("cache_size", size),
        )

    def open(self) -> DiskCache | None:
        size = self.size
        if size is None:
            size = _as_size("DISKREPLAY_CACHE_SIZE", os.environ.get("DISKREPLAY_CACHE_SIZE") or DEFAULT_CACHE_SIZE)
        if not size:
            return None
        named = self.folder or os.environ.get("DISKREPLAY_CACHE")
        folder = Path(named or require("platformdirs", "remote").user_cache_dir("diskreplay")).expanduser().absolute()
        try:
            with disk.blaming(folder, "Name another folder for the cache, with cache= or DISKREPLAY_CACHE."):
                return DiskCache(folder, size)
        except StorageError as error:
            if named:
                raise
            logging.getLogger("diskreplay").warning("Reading goes on with no cache. %s", error)
            return None


class _Opened:
    """One commit, and the means to read it."""

    def __init__(self, origin: UrlSource, commit: StoredCommit, caches: "_Caches"):
        self.commit = commit
        self.marks: Marks = marks_of(commit)
        self._layers = {layer.number for layer in commit.manifest.layers.values()}
        self.chunks: dict[_ColumnName, dict[int, list[Chunk]]] = {}
        """By their column, and by the number of their group."""
        for group in commit.manifest.groups_in_use():
            for name in group.arrays:
                column = self.column_of([group.number], name)
                self.chunks.setdefault(column, {})[group.number] = chunks_of(commit, group, name)
        cache = caches.own()
        self.key_of = partial(_key, store_key(commit), history_names(cache, commit, self.marks) if cache else {})
        every_chunk = (chunk for column in self.chunks for chunk in self.chunks_in(column))
        self.source = CachedSource(origin, commit, self.marks, every_chunk, caches.own, self.key_of)

    def column_of(self, group_numbers: Collection[int], name: str) -> _ColumnName:
        return next(iter(self._layers.intersection(group_numbers)), None), name

    def chunks_in(self, column: _ColumnName) -> Iterator[Chunk]:
        return chain.from_iterable(self.chunks[column].values())


class _Caches:
    """Each process opens the cache for itself, since a lock is not to be shared with a forked child."""

    def __init__(self, settings: CacheSettings):
        self._settings = settings
        self._by_process: dict[int, DiskCache | None] = {}

    def own(self) -> DiskCache | None:
        pid = os.getpid()
        if pid not in self._by_process:
            self._by_process[pid] = self._settings.open()
        return self._by_process[pid]


class RemoteStore(Backend):
    """It stays on one commit until `poll`, so a batch costs no request for the manifest.

    An array that the cache holds whole is read from there like a local one. When the set of those changes, the manifest
    stops counting as current, and the handle sets up its columns again.
    """

    is_remote = True

    def __init__(self, address: Address, cache: CacheSettings):
        super().__init__(cast(Path, address.url))
        local_kind = backend_class(address.url)
        self.kind = local_kind.kind  # type: ignore[misc]
        self.evicts = local_kind.evicts
        self.has_codecs = local_kind.has_codecs
        self.is_editable = local_kind.is_editable
        self._settings = cache
        self._caches = _Caches(cache)
        self.origin = UrlSource(address)
        self._opened: _Opened | None = None
        self._whole: frozenset[_ColumnName] = frozenset()
        """The arrays that were whole in the cache at the last `read`."""
        self._changes_seen: bytes | None = None
        self._has_other_whole = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self.origin.address, self._settings)

    def for_pickle(self) -> Backend:
        return self

    @property
    def mapped_from(self) -> Path:
        cache = self._caches.own()
        return cache.folder if cache else Path()

    def size(self) -> int | None:
        return self.origin.total_size()

    def poll(self) -> None:
        self._changes_seen = None
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                self._move_to(latest_commit(self.origin).at(self.tag))
                return
            except CorruptStore:  # the manifest came cut short, or an upload has since removed what it names
                if attempt == _ATTEMPTS:
                    raise
                time.sleep(url_source.FIRST_PAUSE * attempt)

    def _read(self) -> Manifest:
        if self._opened is None:
            self.poll()
        assert self._opened
        self._whole = self._find_whole_arrays()
        self._has_other_whole = False
        manifest = self._opened.commit.manifest.copy()
        manifest.stamp = self._opened, self._whole
        return manifest

    def is_current(self, manifest: Manifest) -> bool:
        opened, whole = manifest.stamp
        cache = self._caches.own()
        if cache and cache.changes() != self._changes_seen:
            self._has_other_whole = self._find_whole_arrays() != self._whole
        return opened is self._opened and whole == self._whole and not self._has_other_whole

    def source_of(self, part_numbers: Collection[int], name: str) -> ByteSource | None:
        assert self._opened
        column = self._opened.column_of(part_numbers, name)
        is_local = column in self._whole or column not in self._opened.chunks
        return None if is_local else self._opened.source

    def extents(self, part: Part, name: str, rows: range) -> list[Extent]:
        assert self._opened
        column = self._opened.column_of([part.number], name)
        chunks = self._opened.chunks.get(column, {}).get(part.number, [])
        chunks = [chunk for chunk in chunks if chunk.extent.first < rows.stop and rows.start < chunk.extent.present]
        if column not in self._whole:
            return [chunk.extent for chunk in chunks]
        extents = []
        for chunk in chunks:
            path = self._whole_path(chunk)
            try:
                status = os.stat(path)
            except FileNotFoundError:
                self._changes_seen = None
                raise CorruptStore(f"{path} has just been evicted from the cache.") from None
            extents.append(chunk.extent._replace(path=path, inode=status.st_ino, size=status.st_size))
        return extents

    def read_rows(self, part: Part, name: str, rows: range) -> np.ndarray:
        assert self._opened
        return self._opened.commit.read(part, name, rows)

    def inspect(self) -> Inspection:
        """Rows are read past the cache, since it is the upload that is in question."""
        commit = latest_commit(self.origin).at(self.tag)
        commit.tolerant = True
        return Inspection(commit)

    def is_claimed(self, number: int) -> bool:
        return False

    def close(self) -> None:
        pass

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ReadOnly(f"{self.path} {AT_A_URL}")

    prepare = lock = exclusive = publish = claim = release = write = sync = evict = tidy = sweep = _refuse

    def _move_to(self, commit: StoredCommit) -> None:
        old = self._opened
        if old and old.commit.stamp == commit.stamp and marks_of(commit) == old.marks:
            return
        if old and not is_later_state(commit, old.commit, old.marks):
            raise replaced(self.path)
        self._opened = _Opened(self.origin, commit, self._caches)

    def _find_whole_arrays(self) -> frozenset[_ColumnName]:
        """This also marks their files as recently used, which reading through a map does not."""
        cache = self._caches.own()
        if cache is None or self._opened is None:
            return frozenset()
        self._changes_seen = cache.changes()
        opened = self._opened
        return frozenset(
            column for column in opened.chunks if all(self._is_whole(cache, each) for each in opened.chunks_in(column))
        )

    def _is_whole(self, cache: DiskCache, chunk: Chunk) -> bool:
        assert self._opened
        path = self._whole_path(chunk)
        with suppress(OSError):  # it is absent, or has just been evicted
            if chunk.fits(path):
                return touch(path)
            CachedChunk(cache, self._opened.key_of(chunk)).discard_whole()
        return False

    def _whole_path(self, chunk: Chunk) -> str:
        assert self._opened
        return f"{self.mapped_from}/{self._opened.key_of(chunk)}.whole"


def _key(store: str, histories: dict[int, str], chunk: Chunk) -> str:
    return f"{store}-{chunk.key(histories[chunk.part.number])}"


def _as_size(name: str, value: Any) -> int:
    try:
        if isinstance(value, bool) or not isinstance(value, Real | str) or float(value) < 0:
            raise ValueError
        return int(float(value))
    except (ValueError, OverflowError):
        raise InvalidInput(f"{name} is {value!r}. Give a number of bytes, such as 50e9, or 0 for no cache.") from None
