"""Locks that die with their process, so that none is ever cleared by hand."""

import fcntl
import os
import threading
import weakref
from pathlib import Path


class Descriptor:
    """An open file that is closed when the last reference to it goes."""

    number = -1

    def __init__(self, path: Path | str, flags: int = os.O_RDONLY):
        self.number = os.open(path, flags)

    def close(self, close: object = os.close) -> None:  # the default outlives the module at interpreter exit
        number, self.number = self.number, -1
        if number >= 0:
            close(number)  # type: ignore[operator]

    __del__ = close


class Lock(Descriptor):
    """An `flock` on an existing file or folder. It also excludes other `Lock`s of this process."""

    def __init__(self, path: Path, flags: int = os.O_RDONLY):
        super().__init__(path, flags)
        self.path = path
        self.waiter: int | None = None
        _locks.add(self)

    def __enter__(self) -> None:
        self.waiter = threading.get_ident()
        fcntl.flock(self.number, fcntl.LOCK_EX)

    def __exit__(self, *error: object) -> None:
        self.release()

    def claim(self) -> bool:
        """Take the lock unless someone holds it. Those who only call `is_held` are waited for."""
        if self.is_held():
            return False
        fcntl.flock(self.number, fcntl.LOCK_EX)
        return True

    def is_held(self) -> bool:
        """Whether someone else has claimed the lock. If not, nobody can until this one is released."""
        try:
            fcntl.flock(self.number, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def release(self) -> None:
        if self.number >= 0:
            fcntl.flock(self.number, fcntl.LOCK_UN)  # closing is not enough while a child shares the descriptor
        self.close()


def thread_is_locking() -> bool:
    """Whether this thread is inside a `with Lock(...)`, where taking another could wait for ever."""
    return any(lock.number >= 0 and lock.waiter == threading.get_ident() for lock in list(_locks))


def release_entered(path: Path) -> None:
    """Release this thread's `with Lock(path)`, which Ctrl-C can leave held by striking as it is entered or left.

    The traceback keeps such a lock alive, and a notebook keeps the traceback, so every writer would wait for ever.
    """
    for lock in list(_locks):
        if (lock.path, lock.waiter) == (path, threading.get_ident()):
            lock.release()


def _forget_in_child() -> None:
    for lock in list(_locks):
        lock.close()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_in_child)
