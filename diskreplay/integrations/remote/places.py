"""The two sides of a copy: byte sources that can also be listed and written, on a disk or behind a URL."""

import os
import resource
import socket
import tempfile
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from diskreplay.errors import DiskReplayError, NotFound, StorageError
from diskreplay.storage import disk
from diskreplay.storage.locks import Descriptor, FileLock
from diskreplay.storage.read.source import ByteSource, LocalFiles
from diskreplay.storage.remote.fsspec_client import filesystem
from diskreplay.storage.remote.url_source import ADVICE, UrlSource
from diskreplay.storage.roster import PASSING_FILES
from diskreplay.storage.url import Address

T = TypeVar("T")
R = TypeVar("R")

_MOST_UPLOAD_PARTS = 9_000
"""S3 takes 10,000 parts of 5 MiB to 5 GiB each."""
_SMALLEST_UPLOAD_PART = 5 << 20
_CLAIM_WAIT_SECONDS = 5
_CLOSE_WAIT_SECONDS = 5


class Place(ByteSource):
    """A file goes by its name below the store, and "" is the store itself."""

    def __init__(self, name: str):
        super().__init__(name)
        self.real_name = name
        """The same for all names of one place, as far as can be told."""
        self._moves: list[int] = []  # threads can append without a lock

    @property
    def bytes_moved(self) -> int:
        """How many were read and written."""
        return sum(self._moves)

    def count(self, size: int) -> None:
        self._moves.append(size)

    @contextmanager
    def pinning(self, files: Iterable[str]) -> Iterator[None]:
        """Where that can be done, keep the first so many `files` readable even if they are removed."""
        yield

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """List every file."""

    @abstractmethod
    def put(self, file: str, content: bytes, size: int = 0) -> None:
        """Durably replace a file whole, with zeros after `content` up to `size`."""

    @abstractmethod
    def remove(self, file: str) -> None:
        """Remove a file, if it is there."""

    def check_room(self, files: Iterable[str]) -> None:
        """Raise if the place cannot hold all these files."""

    def lock_name(self) -> str | None:
        """Names the lock that `changing` holds, if it is one that other machines do not see."""
        return None

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Surrounds a copy to here."""
        yield

    @contextmanager
    def claimed(self, folder: str, seconds: float) -> Iterator[None]:
        """Keep out other machines for a moment, where `changing` does not. A claim lapses after so many `seconds`."""
        yield


class Local(Place):
    def __init__(self, path: Path):
        super().__init__(str(path))
        self.path = path
        self.real_name = os.path.realpath(path)
        self._files = LocalFiles(path, keep_open=False)
        self._pinned: dict[str, Descriptor] = {}

    def fetch(self, file: str, start: int, stop: int | None) -> bytes:
        pinned = self._pinned.get(file)
        if pinned is not None and stop is not None:
            content = os.pread(pinned.number, stop - start, start)
        else:
            content = self._files.fetch(file, start, stop)
        self.count(len(content))
        return content

    @contextmanager
    def pinning(self, files: Iterable[str]) -> Iterator[None]:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        try:
            for file in islice(files, allowed // 2 if allowed > 0 else None):
                with suppress(FileNotFoundError):  # reading it will say so
                    self._pinned[file] = Descriptor(self.path / file)
            yield
        finally:
            self._pinned.clear()

    def sizes(self) -> dict[str, int]:
        """Writers' locks are left out, and so are removed files that linger while someone has them open."""
        sizes = {}
        for path in (self.path, *self.path.rglob("*")):
            file = "/".join(path.relative_to(self.path).parts)
            if file and path.name.startswith(PASSING_FILES):
                continue
            with suppress(FileNotFoundError):
                if not path.is_dir():
                    sizes[file] = path.stat().st_size
        return sizes

    def put(self, file: str, content: bytes, size: int = 0) -> None:
        path = self.path / file
        draft = path.with_name(path.name + ".tmp")
        make_folders(path.parent)
        disk.remove(draft)
        write_pieces(draft, [(0, content)], max(size, len(content)))
        disk.replace(draft, path)
        disk.sync_path(path.parent)

    def patch(self, file: str, pieces: Iterable[tuple[int, bytes]], size: int) -> None:
        """Write into a file that readers may have open, as a store's writer does."""
        path = self.path / file
        status = path.stat()
        if status.st_nlink > 1:  # another store shares it, and must not change
            disk.copy(path, path, status.st_size, status.st_size)
            disk.sync_path(path.parent)
        write_pieces(path, pieces, size)

    def remove(self, file: str) -> None:
        disk.remove(self.path / file)
        with suppress(OSError):  # a folder that is not empty
            for folder in Path(file).parents[:-1]:
                (self.path / folder).rmdir()


class Remote(Place):
    """An object store, which shows an object whole or not at all. Reads are retried here, and writes by fsspec."""

    def __init__(self, address: Address):
        super().__init__(address.url)
        self.address = address
        self._reads = UrlSource(address)
        self.service_options = self._reads.client_options

    def fetch(self, file: str, start: int, stop: int | None) -> bytes:
        content = self._reads.fetch(file, start, stop)
        self.count(len(content))
        return content

    def get(self, file: str, stop: int | None = None) -> bytes | None:
        content = self._reads.get(file, stop)
        self.count(len(content or b""))
        return content

    def lock_name(self) -> str:
        facts = socket.gethostname(), os.getuid(), tempfile.gettempdir(), self.name
        return xxhash.xxh3_64_hexdigest(repr(facts).encode())

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Object stores have no locks, so this keeps out only this machine's copies. A journal keeps out the others."""
        with drafting(Path(tempfile.gettempdir(), f"diskreplay-{self.lock_name()}"), shown=self.name):
            yield

    @contextmanager
    def claimed(self, folder: str, seconds: float) -> Iterator[None]:
        """Each puts up its claim before it looks for others, so of two at least one sees the other.

        Of those that see each other, the first by name waits for the rest to withdraw.
        """
        own = f"{folder}/{time.time():.0f}-{self.lock_name()}"

        def rivals() -> list[str]:
            others = self._listing(folder).keys() - {own}
            times = {file: int(file.removeprefix(f"{folder}/").partition("-")[0]) for file in others}
            lapsed = {file for file in others if file.endswith(self.lock_name()) or time.time() > times[file] + seconds}
            for file in lapsed:
                self.remove(file)
            return sorted(others - lapsed)

        self.put(own, b"")
        try:
            deadline = time.monotonic() + _CLAIM_WAIT_SECONDS
            while others := rivals():
                if others[0] < own or time.monotonic() > deadline:
                    raise StorageError(f"another copy is writing {self}. Wait for it, then run this one again.")
                time.sleep(0.1)
            yield
        finally:
            self.remove(own)

    def sizes(self) -> dict[str, int]:
        return self._listing("")

    def _listing(self, folder: str) -> dict[str, int]:
        fs, root = self._filesystem
        fs.invalidate_cache()
        try:
            with self._blaming(""):
                entries = fs.find(self._key(folder), detail=True)
        except FileNotFoundError:
            return {}
        sizes = {}
        for name, entry in entries.items():
            if entry["type"] == "file" and not name.endswith("/"):  # some tools mark a folder with an empty object
                sizes[name[len(root) + 1 :]] = entry["size"]
        return sizes

    def put(self, file: str, content: bytes, size: int = 0) -> None:
        content = content.ljust(size, b"\0")
        with self._blaming(file):
            self._filesystem[0].pipe_file(self._key(file), content)
        self.count(len(content))

    def stream(self, pieces: Iterable[bytes], size: int) -> None:
        """Replace the one object that is the store, of `size` bytes, unless `pieces` raises."""
        fs, root = self._filesystem
        with self._blaming(""):
            file = fs.open(root, "wb", block_size=upload_part_size(size), autocommit=False)
        try:
            for piece in pieces:
                with self._blaming(""):
                    file.write(piece)
                self.count(len(piece))
            with self._blaming(""):
                file.close()
                file.commit()
        except BaseException:
            with suppress(Exception):
                file.discard()
            file.closed = True  # else the garbage collector would flush it
            raise

    def remove(self, file: str) -> None:
        with suppress(FileNotFoundError), self._blaming(file):
            self._filesystem[0].rm_file(self._key(file))

    @cached_property
    def _filesystem(self) -> tuple[Any, str]:
        """The fsspec file system, and the store's path in it. Only a target needs them."""
        return filesystem(self.address, self.service_options)

    def _key(self, file: str) -> str:
        root = self._filesystem[1]
        return f"{root}/{file}" if file else root

    @contextmanager
    def _blaming(self, file: str) -> Iterator[None]:
        """Each service's client has errors of its own, with no common base. They may quote credentials."""
        try:
            yield
        except DiskReplayError:
            raise
        except Exception as error:
            cause = self.address.scrubbed(error).rstrip(".") or type(error).__name__
            if isinstance(error, FileNotFoundError):
                raise NotFound(f"{self.spell(file)}: {cause}. Check the URL, and that the bucket exists.") from None
            raise StorageError(f"{self.spell(file)}: {cause}. {ADVICE}") from None


def upload_part_size(size: int) -> int:
    """The bytes in each part of an object of `size`. A whole number of MiB suits S3, GCS and Azure alike."""
    mebibytes = -(-size // (_MOST_UPLOAD_PARTS << 20))
    return max(mebibytes << 20, _SMALLEST_UPLOAD_PART)


def overlaid(content: bytes, start: int, patches: Mapping[int, bytes | memoryview]) -> bytes:
    """Some bytes of a file, from `start` on, with whatever falls among them of the `patches`, which go by offset."""
    result = bytearray(content)
    for offset, patch in patches.items():
        low = max(start, offset)
        high = min(start + len(content), offset + len(patch))
        if low < high:
            result[low - start : high - start] = patch[low - offset : high - offset]
    return bytes(result)


def make_folders(folder: Path) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    for each in reversed(missing):
        disk.make_folder(each)
        disk.sync_path(each.parent)


def write_pieces(path: Path, pieces: Iterable[tuple[int, bytes]], size: int) -> None:
    """Durably write some bytes, each at its offset, and give the file this size."""
    with disk.opened(path, os.O_CREAT) as descriptor:
        for offset, content in pieces:
            disk.write(descriptor, content, offset)
        disk.resize(descriptor, size)
        disk.sync(descriptor)


@contextmanager
def drafting(target: Path, shown: str | None = None) -> Iterator[Path]:
    """Keep other copies from `target`, and give a hidden path beside it that is the same at each attempt."""
    folder = target.with_name(f".{target.name}.partial")
    make_folders(folder)
    marker = folder / f"{target.name}.lock"  # a file, since a folder's lock reaches no other host
    with closing(FileLock(marker)) as lock:
        if not lock.try_acquire() or not lock.is_in_place():
            raise StorageError(f"another copy is writing {shown or target}. Wait for it, or choose another target.")
        try:
            yield folder / target.name
        finally:
            disk.remove(marker)
            lock.release()  # on NFS the marker lingers until now
            with suppress(OSError):  # it holds a draft to go on from
                _wait_for_closed_files(folder)
                folder.rmdir()


def _wait_for_closed_files(folder: Path) -> None:
    """FUSE hears of a close a moment after it has returned, and a removed file lingers until then."""
    deadline = time.monotonic() + _CLOSE_WAIT_SECONDS
    while any(name.startswith(disk.LINGERING) for name in os.listdir(folder)) and time.monotonic() < deadline:
        time.sleep(0.01)


def in_threads(job: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Requests mostly wait. After an error or Ctrl-C, those that have not begun are dropped."""
    pool = ThreadPoolExecutor(threads, "diskreplay copy")
    try:
        yield from pool.map(job, items)
    finally:
        pool.shutdown(cancel_futures=True)
