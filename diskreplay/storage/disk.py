"""Every call that changes a store's files. Nothing else writes, so tests can fail, tear or drop each one."""

import ctypes
import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from diskreplay.errors import DiskReplayError, StorageError

_PIECE = 4 << 20
"""A big write hands each piece of this size to the disk while it copies the next."""

if sys.platform == "linux":
    _sync_file_range = ctypes.CDLL(None).sync_file_range
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    _START_WRITING = 2


@contextmanager
def blaming(path: Path, advice: str = "Check the free space and the permissions, then try again.") -> Iterator[None]:
    """Turn the system's errors into ours, keeping `errno`."""
    try:
        yield
    except DiskReplayError:
        raise
    except OSError as cause:
        error = StorageError(f"{path}: {cause.strerror or cause}. {advice}")
        error.errno = cause.errno
        raise error from cause


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = create(path) if flags & os.O_CREAT else os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def create(path: Path | str) -> int:
    """Open a file for writing, making it if it is absent."""
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)


def write(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write with `pwrite`, never through a map: a full disk is then an error and not a signal."""
    rest = memoryview(data)
    while rest:
        done = os.pwrite(descriptor, rest[:_PIECE], offset)
        if sys.platform == "linux" and done >= _PIECE // 4:
            _sync_file_range(descriptor, offset, done, _START_WRITING)
        rest, offset = rest[done:], offset + done


def resize(descriptor: int, size: int) -> None:
    os.ftruncate(descriptor, size)


def sync(descriptor: int) -> None:
    """Return once the file's bytes, or the folder's names, would survive a power loss."""
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def make_folder(path: Path) -> None:
    path.mkdir(exist_ok=True)


def replace(source: Path, target: Path) -> None:
    os.replace(source, target)


def link(source: Path, target: Path) -> None:
    os.link(source, target)


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    with opened(path) as descriptor:
        sync(descriptor)


def put(path: Path, content: bytes) -> None:
    """Replace a small file whole. The new name is durable once its folder is synced."""
    with _replacing(path) as descriptor:
        write(descriptor, content, 0)


def copy(source: Path, target: Path, used: int, size: int) -> None:
    """Make `target`, which may be `source` itself, a new file of `size` bytes that starts with `used` of `source`."""
    with opened(source) as original, _replacing(target) as descriptor:
        for offset in range(0, used, _PIECE):
            write(descriptor, os.pread(original, min(_PIECE, used - offset), offset), offset)
        resize(descriptor, size)


@contextmanager
def _replacing(path: Path) -> Iterator[int]:
    draft = path.with_name(path.name + ".tmp")
    remove(draft)
    try:
        with opened(draft, os.O_CREAT) as descriptor:
            yield descriptor
            sync(descriptor)
        replace(draft, path)
    except BaseException:
        remove(draft)
        raise
