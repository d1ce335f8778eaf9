"""Reading rows on other threads before they are asked for: from the disk, from a URL, or through a slow decoder."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from diskreplay.storage.read.column import Column

_REMOTE_THREADS = 32
"""These mostly wait for replies."""


class ReadAhead:
    """Reads that were started early, each known by its column and its addresses.

    A committed row never changes, and rows get a new column whenever they get new addresses. So a read that is found
    here gives just what it would give now, and one that is out of date is never found.
    """

    def __init__(self, is_remote: bool, local_threads: int = 2) -> None:
        """Of two threads, one can wait for the disk while the other decodes, which uses every core by itself."""
        self.started: dict[tuple[Column, bytes], Future[np.ndarray]] = {}
        """The oldest first."""
        self._thread_count = _REMOTE_THREADS if is_remote else local_threads
        self._threads: ThreadPoolExecutor | None = None
        self._pid = os.getpid()

    def run(self, job: Callable[[], Any]) -> Future[Any] | None:
        """Have `job`, which must need no lock, run in its turn."""
        self._forget_if_forked()
        self._threads = self._threads or ThreadPoolExecutor(self._thread_count, "diskreplay reading ahead")
        with suppress(RuntimeError):  # it takes no work once the main thread has ended
            return self._threads.submit(job)
        return None

    def start(self, column: Column, addresses: np.ndarray, read: Callable[[], np.ndarray]) -> None:
        """`run` a read whose rows are to be claimed."""
        self._forget_if_forked()
        key = column, addresses.tobytes()
        if key not in self.started and (future := self.run(read)):
            self.started[key] = future

    def claim(self, column: Column, addresses: np.ndarray) -> np.ndarray | None:
        """Wait for a read's rows. None if it was not started, or has failed: the caller's own read then says why."""
        self._forget_if_forked()
        future = self.started.pop((column, addresses.tobytes()), None)
        if future is None or future.cancel() or future.exception() is not None:
            return None
        return future.result()

    def drop(self, column: Column, addresses: np.ndarray) -> None:
        """Forget a read, if nobody has claimed it."""
        self.started.pop((column, addresses.tobytes()), None)

    def keep_newest(self, count: int) -> None:
        """Drop the reads of batches that were called off."""
        self._forget_if_forked()
        while len(self.started) > count:
            self.started.pop(next(iter(self.started))).cancel()

    def _forget_if_forked(self) -> None:
        """The threads have not come along, so their reads would never end."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self.started = {}
            self._threads = None
