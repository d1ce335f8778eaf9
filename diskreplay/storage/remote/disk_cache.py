"""A folder of fetched bytes, bounded in size, which any number of processes share.

Each chunk of a store has a key, which no other content ever has, and one of two files:

- `KEY.log`: a random header, then records in the order they arrived. A record is a byte range with its checksum, so
  one that a kill or a power cut has torn is never believed.
- `KEY.whole`: the chunk just as a local store has it. It gets that name only once it is complete and synced.

Every change is made under one lock, on the file `ledger`, which counts the space in use. Reading takes no lock. The
cache is never needed: when it cannot be written, or a file has gone, the bytes are fetched again.
"""

import fcntl
import logging
import os
import re
import struct
import threading
import time
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import xxhash

from diskreplay.storage import disk
from diskreplay.storage.locks import FileLock
from diskreplay.storage.remote.intervals import Intervals, Range

_LEDGER = struct.Struct("<qq")
"""The bytes in use, and a count of the times that whole files have come or gone."""
_RECORD = struct.Struct("<qIIQ")
"""A range's start, its length, a checksum of those two, and a checksum of its bytes, which follow."""
_LOG_HEADER_BYTES = 8
_LONGEST_RECORD = 32 << 10
"""A record is checked whole each time that any of it is read."""
_BLOCK = 4096
_OUR_FILE = re.compile(r"[0-9a-f]{16}(\.history|-[0-9a-f]{32}\.(log|whole|draft))")
_LEFT_AFTER_EVICTION = 0.85
_LOCK_SECONDS = 2
_REST_SECONDS = 30
"""After a failure, writes are left out for this long."""

_log = logging.getLogger("diskreplay")


class DiskCache:
    """One process's use of the folder. Threads may share it."""

    def __init__(self, folder: Path, size: int):
        self.folder = folder
        self.size = size
        self._threads = threading.Lock()
        self._rests_until = 0.0
        self._used = 0
        self._changes = 0
        self._ledger = self._open_ledger()

    def changes(self) -> bytes:
        """Something that differs once a whole file has come or gone."""
        return os.pread(self._ledger.number, 8, 8)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep all others from changing the cache. Raise `OSError` if they cannot be, and after a recent failure."""
        with self._threads:
            if time.monotonic() < self._rests_until:
                raise OSError("the cache failed a moment ago")
            try:
                with self._holding_ledger():
                    yield
            except OSError as error:
                self._rests_until = time.monotonic() + _REST_SECONDS
                _log.warning("The cache %s cannot be written (%s). Reading goes on without it.", self.folder, error)
                raise

    def make_room(self, size: int) -> bool:
        """Evict until so many more bytes fit, and count them. Return False if they never can. Call inside `locked`."""
        if size > self.size * _LEFT_AFTER_EVICTION:
            return False
        if self._used + size > self.size:
            self._evict(int(self.size * _LEFT_AFTER_EVICTION) - size)
        self.count(size)
        return True

    def count(self, size: int, is_change: bool = False) -> None:
        """Note that so many more bytes are in use. Call inside `locked`, and for growth before it happens."""
        self._used += size
        self._changes += is_change
        os.pwrite(self._ledger.number, _LEDGER.pack(self._used, self._changes), 0)

    def _open_ledger(self) -> FileLock:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        return FileLock(self.folder / "ledger")

    @contextmanager
    def _holding_ledger(self) -> Iterator[None]:
        if not os.fstat(self._ledger.number).st_nlink:  # someone has emptied the cache by hand
            self._ledger = self._open_ledger()
        ledger = self._ledger
        deadline = time.monotonic() + _LOCK_SECONDS  # the holder may have been stopped, with Ctrl-Z or a debugger
        while not ledger.try_acquire():
            if time.monotonic() > deadline:
                raise OSError("another process keeps it locked")
            time.sleep(0.0005)
        try:
            content = os.pread(ledger.number, _LEDGER.size, 0)
            if len(content) == _LEDGER.size:
                self._used, self._changes = _LEDGER.unpack(content)
            else:
                self._evict(self.size)
            yield
        finally:
            fcntl.flock(ledger.number, fcntl.LOCK_UN)

    def _evict(self, keep: int) -> None:
        """Remove the files that were used longest ago, down to `keep` bytes. This also mends the count."""
        files = []
        for entry in os.scandir(self.folder):
            if _OUR_FILE.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    files.append((entry.name.endswith(".history"), status.st_mtime_ns, entry.name, status.st_size))
        files.sort()
        used = sum(on_disk(size) for *_, size in files)
        stores_left = set()
        for is_history, _, name, size in files:
            # A store's history names all its other files, so it stays as long as they do. Histories come last.
            if (name[:16] not in stores_left and used > keep) if is_history else used > keep:
                (self.folder / name).unlink(missing_ok=True)
                used -= on_disk(size)
            else:
                stores_left.add(name[:16])
        self.count(used - self._used, is_change=True)


class CachedChunk:
    """What the cache has of one chunk, as far as this process has seen. Threads may share it."""

    def __init__(self, cache: DiskCache, key: str):
        self._cache = cache
        self._stem = f"{cache.folder}/{key}"
        self._lock = threading.Lock()
        self.is_whole = False
        self._start_over(b"")

    def look(self) -> None:
        """Take in what other processes have added or evicted, and mark the chunk as recently used."""
        with self._lock:
            try:
                with disk.opened(f"{self._stem}.log") as log:
                    self._follow(log)
                    self.is_whole = False
                    with suppress(PermissionError):
                        os.utime(log)
            except OSError:
                self._start_over(b"")
                self.is_whole = touch(f"{self._stem}.whole")

    def gaps(self, start: int, stop: int) -> list[Range]:
        """The parts of a range that were not there at the last `look`."""
        with self._lock:
            return [] if self.is_whole else self.records.gaps(start, stop)

    def read(self, start: int, stop: int) -> bytes | None:
        """Return a range, or None if any of it is not there."""
        try:
            if self.is_whole:
                with disk.opened(f"{self._stem}.whole") as whole:
                    content: bytes | None = os.pread(whole, stop - start, start)
            else:
                content = self._read_records(start, stop)
        except OSError:
            return None
        return content if content is not None and len(content) == stop - start else None

    def add(self, start: int, content: bytes) -> None:
        """Keep a range, if that can be done."""
        with suppress(OSError), self._cache.locked(), self._lock:
            most = on_disk(len(content) + _RECORD.size * (1 + len(content) // _LONGEST_RECORD) + _LOG_HEADER_BYTES)
            if os.path.exists(f"{self._stem}.whole") or not self._cache.make_room(most):
                return
            with disk.opened(f"{self._stem}.log", os.O_CREAT) as log:
                size = self._follow(log)
                if not self._header:
                    self._start_over(os.urandom(_LOG_HEADER_BYTES))
                    os.pwrite(log, self._header, 0)
                if size > self._end:  # a writer was killed
                    os.ftruncate(log, self._end)
                self._append(log, start, memoryview(content))
            self._cache.count(on_disk(self._end) - on_disk(size) - most)

    def make_whole(self, size: int) -> None:
        """Turn a log that has all `size` bytes into the whole file, unless another process is at it."""
        cache = self._cache
        with suppress(OSError):
            with cache.locked():
                if os.path.exists(f"{self._stem}.whole") or not cache.make_room(on_disk(size)):
                    return
                draft = FileLock(Path(f"{self._stem}.draft"))
                if not draft.try_acquire():
                    cache.count(-on_disk(size))
                    return
                os.ftruncate(draft.number, size)
            with closing(draft):
                is_complete = self._fill(draft.number, size)
                with cache.locked():
                    if not draft.is_in_place():  # it was evicted
                        return
                    if is_complete:
                        os.replace(draft.path, f"{self._stem}.whole")
                    self._remove(".log" if is_complete else ".draft")
        self.look()

    def discard_whole(self) -> None:
        """Remove a whole file that has turned out to be damaged, so that its bytes are fetched again."""
        with suppress(OSError), self._cache.locked():
            self._remove(".whole")

    def _start_over(self, header: bytes) -> None:
        self._header = header
        self._end = len(header)
        """Where in the log the sound records end."""
        self.records: Intervals[int] = Intervals(array("q"))
        """For each range, where in the log its record starts."""

    def _follow(self, log: int) -> int:
        """Take in the log's new records, and return its size. One that was evicted and begun again has a new header."""
        size = os.fstat(log).st_size
        header = os.pread(log, _LOG_HEADER_BYTES, 0)
        if header != self._header or size < self._end:
            self._start_over(header if len(header) == _LOG_HEADER_BYTES else b"")
        while self._header and self._end + _RECORD.size <= size:
            start, length, check, _ = _RECORD.unpack(os.pread(log, _RECORD.size, self._end).ljust(_RECORD.size))
            is_sound = check == _check_of(start, length) and self._end + _RECORD.size + length <= size
            if not is_sound or self.records.gaps(start, start + length) != [(start, start + length)]:
                break
            self.records.add(start, start + length, self._end)
            self._end += _RECORD.size + length
        return size

    def _append(self, log: int, start: int, content: memoryview) -> None:
        ranges = []
        for low, high in self.records.gaps(start, start + len(content)):
            ranges += [(first, min(first + _LONGEST_RECORD, high)) for first in range(low, high, _LONGEST_RECORD)]
        pieces: list[bytes | memoryview] = []
        for low, high in ranges:
            own = content[low - start : high - start]
            pieces += [_RECORD.pack(low, len(own), _check_of(low, len(own)), xxhash.xxh3_64_intdigest(own, low)), own]
        disk.write(log, b"".join(pieces), self._end)
        for low, high in ranges:
            self.records.add(low, high, self._end)
            self._end += _RECORD.size + high - low

    def _read_records(self, start: int, stop: int) -> bytes | None:
        with self._lock:
            if self.records.gaps(start, stop):
                return None
            header = self._header
            records = list(self.records.overlapping(start, stop))
        pieces = []
        with disk.opened(f"{self._stem}.log") as log:
            if os.pread(log, _LOG_HEADER_BYTES, 0) != header:
                return None
            for low, high, offset in records:
                record = memoryview(os.pread(log, _RECORD.size + high - low, offset).ljust(_RECORD.size))
                own = record[_RECORD.size :]
                if xxhash.xxh3_64_intdigest(own, low) != _RECORD.unpack_from(record)[3]:
                    with self._cache.locked():
                        self._remove(".log")
                    return None
                pieces.append(own[max(start - low, 0) : stop - low])
        return b"".join(pieces)

    def _fill(self, draft: int, size: int) -> bool:
        for start in range(0, size, 1 << 20):
            content = self._read_records(start, min(start + (1 << 20), size))
            if content is None:
                return False
            disk.write(draft, content, start)
        disk.sync(draft)
        return True

    def _remove(self, suffix: str) -> None:
        size = 0
        with suppress(FileNotFoundError):
            size = os.stat(self._stem + suffix).st_size
            os.unlink(self._stem + suffix)
        self._cache.count(-on_disk(size), is_change=True)


def touch(path: str) -> bool:
    """Mark a file as recently used. Return whether it is there."""
    try:
        os.utime(path)
    except OSError:
        return os.path.exists(path)  # it may be another user's
    return True


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _check_of(start: int, length: int) -> int:
    return xxhash.xxh32_intdigest(struct.pack("<qI", start, length))
