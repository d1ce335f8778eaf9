"""What becomes of open stores when a handle is dropped, a process exits, or it forks. See docs/concurrency.md."""

import os
import signal
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from typing import Protocol

from diskreplay.errors import DiskReplayError
from diskreplay.storage.locks import thread_is_locking
from diskreplay.store.locking import RECHECK_SECONDS, holding_within
from diskreplay.store.write import background
from diskreplay.store.write.writer import Writer
from diskreplay.text import escape_controls


class Watched(Protocol):
    """What this module needs of a `Handle`."""

    lock: threading.RLock

    @property
    def writer(self) -> Writer | None: ...
    def share(self) -> None: ...
    def in_foreign_transaction(self) -> bool: ...
    def after_fork(self, was_held: bool) -> None: ...


class _Forking(threading.local):
    """Several threads may fork at once."""

    def __init__(self) -> None:
        self.held: list[Watched] = []


class _WorkerExit:
    """Closes the writers of a `multiprocessing` child, which ends by `os._exit` and so runs no `atexit` hook."""

    def __init__(self) -> None:
        self._registered_in: int | None = None
        self._follows_forks = False

    def register(self) -> None:
        util = sys.modules.get("multiprocessing.util")  # every such child has it loaded
        if util is None:
            return
        _commit_when_terminated()
        if self._registered_in == os.getpid():
            return
        self._registered_in = os.getpid()
        util.Finalize(None, _close_when_alone, exitpriority=-100)  # the lowest priorities run last
        if not self._follows_forks:
            # A child may open a store while it imports the main module, and only then are its finalizers cleared.
            util.register_after_fork(self, _WorkerExit._register_again)
            self._follows_forks = True

    def _register_again(self) -> None:
        self._registered_in = None
        self.register()


_handles: dict[int, weakref.ref[Watched]] = {}
"""A plain dict, since one can be copied while other threads open stores, and a WeakSet cannot."""
_forking = _Forking()
_worker_exit = _WorkerExit()


def watch(handle: Watched, writer: Writer | None) -> None:
    """Look after a new handle from now on."""
    key = id(handle)
    _handles[key] = weakref.ref(handle, lambda _, forget=_handles.pop: forget(key, None))  # type: ignore[misc]
    if writer:
        weakref.finalize(handle, _close_dropped, writer)  # this also runs when the interpreter exits
        _worker_exit.register()


def _open_handles() -> list[Watched]:
    handles = [reference() for reference in _handles.copy().values()]
    return [handle for handle in handles if handle is not None]


def _close_dropped(writer: Writer) -> None:
    if writer.closed.is_set():
        return
    if background.in_background() or thread_is_locking():
        # The garbage collector has struck inside a commit, whose locks closing may need.
        threading.Thread(target=_close, args=(writer,), daemon=False).start()
    else:
        _close(writer)


def _close(writer: Writer) -> None:
    with writer.lock:
        try:
            writer.close()
        except DiskReplayError as error:
            cause = escape_controls(str(error))
            warnings.warn(f"a store was left open, and may have lost its last steps: {cause}", stacklevel=1)
        finally:
            if not writer.closed.is_set():
                writer.abandon()


def _close_when_alone() -> None:
    """Close every writer, once the threads that keep a child alive have ended. They may still be adding."""
    if sys.modules["multiprocessing"].parent_process() is None:
        return  # the main process has `atexit`
    others = [thread for thread in threading.enumerate() if not thread.daemon]
    others = [thread for thread in others if thread not in (threading.current_thread(), threading.main_thread())]

    def close_all() -> None:
        for thread in others:
            thread.join()
        for handle in _open_handles():
            if handle.writer:
                _close_dropped(handle.writer)

    if others:
        threading.Thread(target=close_all, daemon=False).start()
    else:
        close_all()


def _commit_when_terminated() -> None:
    """`with Pool():` ends its workers by SIGTERM. A handler that the program has set is left as it is."""
    is_worker = sys.modules["multiprocessing"].parent_process() is not None
    if (
        is_worker
        and any(handle.writer for handle in _open_handles())
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    ):
        with suppress(ValueError):  # only the main thread may set one
            signal.signal(signal.SIGTERM, _close_and_die)


def _close_and_die(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    try:
        for handle in _open_handles():
            if handle.writer and not handle.in_foreign_transaction():
                _close(handle.writer)
    finally:
        signal.raise_signal(number)


def _before_fork() -> None:
    """Commit what is staged, for the child to read. Then hold every lock, so that it copies no half-done call.

    A handle that is in another thread's transaction is left alone: that may last for ever, or wait for the child.
    """
    for handle in _open_handles():
        handle.share()
    while True:
        contested = _try_to_hold_all()
        if contested is None:
            return
        _let_go()
        holding_within(contested.lock, RECHECK_SECONDS, _hold_if_all_are_free)
        if _forking.held:
            return


def _try_to_hold_all() -> Watched | None:
    """Take the locks without waiting. Return the first handle whose lock another thread has."""
    for handle in _open_handles():
        if handle.lock.acquire(blocking=False):
            _forking.held.append(handle)
        elif not handle.in_foreign_transaction():
            return handle
    return None


def _hold_if_all_are_free() -> None:
    if _try_to_hold_all() is not None:
        _let_go()


def _let_go() -> None:
    while _forking.held:
        _forking.held.pop().lock.release()


def _after_fork_in_child() -> None:
    held = set(map(id, _forking.held))
    _forking.held = []
    for handle in _open_handles():
        handle.after_fork(was_held=id(handle) in held)


os.register_at_fork(before=_before_fork, after_in_parent=_let_go, after_in_child=_after_fork_in_child)
