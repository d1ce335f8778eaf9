"""Locks that die with their process.

On NFS and Lustre a lock on a file reaches the other hosts too, and an exclusive one needs the file to be open for
writing. `roster.py` deals with mounts on which no lock reaches them.
"""

import errno
import fcntl
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from diskreplay.errors import StorageError

_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)


class NoLocks(StorageError):
    """The mount offers no locks at all."""


class Descriptor:
    """An open file that is closed when the last reference to it goes."""

    number = -1

    def __init__(self, path: Path | str, flags: int = os.O_RDONLY):
        self.number = os.open(path, flags, 0o666)

    # `os.close` is a default argument because this module's names may be gone when the interpreter exits.
    def close(self, close: Callable[[int], None] = os.close) -> None:
        number, self.number = self.number, -1
        if number >= 0:
            close(number)

    __del__ = close


class Lock(Descriptor):
    """An `flock` on a file or a folder. It also excludes other `Lock`s of this process.

    A forked child holds none of its parent's.
    """

    def __init__(self, path: Path, flags: int = os.O_RDONLY):
        super().__init__(path, flags)
        self.path = path
        self.entered_by: int | None = None
        """The thread that has used this lock in a `with` statement."""
        _locks.add(self)

    @property
    def is_open(self) -> bool:
        """False once the lock is released, and in a forked child."""
        return self.number >= 0

    def __enter__(self) -> None:
        self.entered_by = threading.get_ident()
        self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()

    def acquire(self) -> None:
        """Take the lock, waiting for whoever has it."""
        self._lock(fcntl.LOCK_EX)

    def try_acquire(self) -> bool:
        """Take the lock if that needs no waiting, not even for someone who only calls `is_held`."""
        return self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)

    def is_held(self) -> bool:
        """Whether someone else has taken the lock. If not, nobody can until this one is released."""
        return not self._lock(fcntl.LOCK_SH | fcntl.LOCK_NB)

    def is_in_place(self) -> bool:
        """Whether the path still names the file that was opened."""
        try:
            status = os.fstat(self.number)
            return status.st_nlink > 0 and os.path.samestat(status, os.stat(self.path))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            raise

    def release(self) -> None:
        try:
            if self.is_open:
                fcntl.flock(self.number, fcntl.LOCK_UN)  # Closing is not enough while a child shares the descriptor.
        except OSError:
            pass  # The file has gone from the server, or the mount has no locks. Either way nothing is held.
        self.close()

    def _lock(self, operation: int) -> bool:
        try:
            fcntl.flock(self.number, operation)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                raise NoLocks(
                    f"{self.path} is on a mount that offers no file locks, so it can only be read. Mount it with "
                    "locks (on Lustre, -o flock), or write to another disk."
                ) from error
            raise
        return True


class FileLock(Lock):
    """A lock on a file that is made if it is absent. It reaches other hosts wherever the mount's locks do."""

    def __init__(self, path: Path):
        super().__init__(path, os.O_RDWR | os.O_CREAT)


def is_locked(path: Path) -> bool:
    """Whether someone can be seen to hold a lock on a file or a folder. This needs no permission to write."""
    try:
        lock = Lock(path)
        try:
            return lock.is_held()
        finally:
            lock.release()
    except NoLocks:
        return False
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise


def thread_is_locking() -> bool:
    """Whether this thread is inside a `with Lock(...)`, where taking another could wait for ever."""
    return any(lock.is_open and lock.entered_by == threading.get_ident() for lock in list(_locks))


def _forget_in_child() -> None:
    for lock in list(_locks):
        lock.close()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_in_child)
