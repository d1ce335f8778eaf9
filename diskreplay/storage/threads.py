"""Other cores, for work that is mostly outside Python: system calls and decoding."""

import _thread
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

_MOST_FOR_COPYING = 8
"""More threads than this only wait for the memory."""
ALL_CORES = 64
"""The most threads for work that is all computing, such as decoding video."""
_THREAD_BYTES = 1 << 20
"""Another thread pays once it has as much to do as copying this many bytes."""


def count_for(work: int, most: int = _MOST_FOR_COPYING) -> int:
    """How many threads are worth using for the work of copying so many bytes."""
    if work < 2 * _THREAD_BYTES:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(work // _THREAD_BYTES, cores, most)


def start(job: Callable[..., object], *arguments: Any) -> Future[Any] | None:
    """Have another thread do something that can also be left undone."""
    with suppress(RuntimeError):  # the pool takes no work once the main thread has ended
        return _pool().submit(job, *arguments)
    return None


def share(
    job: Callable[..., object], calls: Sequence[tuple[Any, ...]], work: int, most: int = _MOST_FOR_COPYING
) -> None:
    """Call `job` with each of the `calls`, on this thread and on as many more as `work` is worth."""
    queue = iter(calls)
    thread_count = min(count_for(work, most), len(calls))
    helpers = [start(_call_each, job, queue) for _ in range(thread_count - 1)]
    _call_each(job, queue)
    for helper in helpers:
        if helper and not helper.cancel():  # on a busy machine it may not even have started
            helper.result()


def share_for_commit(
    job: Callable[..., object], calls: Sequence[tuple[Any, ...]], work: int, most: int = _MOST_FOR_COPYING
) -> None:
    """Like `share`, but on new threads.

    A signal handler may be waiting for this commit, having interrupted code that holds the lock which all pools use.
    """
    queue = iter(calls)
    outcomes: SimpleQueue[Exception | None] = SimpleQueue()

    def work_through() -> None:
        try:
            _call_each(job, queue)
            outcomes.put(None)
        except Exception as error:
            outcomes.put(error)

    workers = 1
    with suppress(RuntimeError):  # there is no thread to be had
        while workers < min(count_for(work, most), len(calls)):
            _thread.start_new_thread(work_through, ())
            workers += 1
    work_through()
    errors = [outcomes.get() for _ in range(workers)]
    for error in errors:
        if error is not None:
            raise error


def _call_each(job: Callable[..., object], queue: Iterator[tuple[Any, ...]]) -> None:
    """Threads share `queue`, so each call is made by whichever of them is free first."""
    for arguments in queue:
        job(*arguments)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(ALL_CORES - 1, "diskreplay helper")


os.register_at_fork(after_in_child=_pool.cache_clear)
