"""One process's hold on a store, which its views and samplers share. docs/concurrency.md has the rules it keeps."""

import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from diskreplay.errors import CorruptStore, DiskReplayError, InvalidInput, InvalidType, ReadOnly
from diskreplay.storage.backend import Backend
from diskreplay.storage.kinds import backend_for
from diskreplay.storage.messages import AT_A_URL
from diskreplay.store import lifecycle
from diskreplay.store.ids import as_ids
from diskreplay.store.locking import RECHECK_SECONDS, holding, holding_within
from diskreplay.store.read.episode_table import DamagedIndex
from diskreplay.store.read.rows import damaged_index
from diskreplay.store.read_state import ReadState
from diskreplay.store.write.writer import CLOSED, Writer

T = TypeVar("T")

_OPENED_TO_READ = 'is open for reading. Open it with mode "a" to write.'
AT_A_TAG = 'is frozen at a tag. To go on from there, open it with mode "a" and no tag, and call revert.'
_FORKED = 'came through a fork, so it only reads. Open it here with mode "a".'
_UNPICKLED = 'came through a pickle, so it only reads. Open it here with mode "a".'


class RefreshListener(Protocol):
    def post_refresh(self) -> None: ...


class Handle:
    """The lock, the read state and, in mode "a", the writer of one opened store.

    Attributes:
        lock: Held by every call on the store, and for the whole of a transaction. It is re-entrant.
        rows: Where the steps are. Use it only inside `read`.
        index: The episodes. Use it only inside `read`.
        uid: The store's random name, which its copies share.
        followers: Told when the user refreshes, since at a URL copies in other processes would not move on.
        salt: A random number. Added to episode ids, it gives names that differ from those of any other handle.
    """

    def __init__(self, backend: Backend, writes: bool, refusal: str = _OPENED_TO_READ, by_flags: bool = False):
        self.backend = backend
        self.lock = threading.RLock()
        self._reads = ReadState(backend)
        self._next_look = 0.0
        self.rows = self._reads.rows
        self.index = self._reads.index
        self.uid = self.rows.manifest.uid
        self.followers: WeakSet[RefreshListener] = WeakSet()
        self.salt = secrets.randbits(62)
        self._writer = Writer(self._reads, self.lock, by_flags) if writes else None
        if backend.is_remote:
            refusal = AT_A_URL
        elif backend.tag is not None:
            refusal = AT_A_TAG
        self._refusal = CLOSED if writes else refusal
        """Why it does not write, if that is so."""
        lifecycle.watch(self, self._writer)

    def __reduce__(self) -> tuple[Any, ...]:
        self.share()
        return reopen, self.whereabouts()

    def whereabouts(self) -> tuple[Any, ...]:
        """The arguments with which `reopen` gives another process the same store, at the same tag."""
        return self.backend.for_pickle(), self.uid, self.backend.tag, self.backend.tag_number

    @property
    def writer(self) -> Writer | None:
        """None if the handle only reads, or is closed."""
        writer = self._writer
        return None if writer is None or writer.closed.is_set() else writer

    def writing(self) -> Writer:
        """Return the writer, or raise `ReadOnly`."""
        writer = self.writer
        if writer is None:
            raise ReadOnly(f"{self.backend.path} {self._refusal}")
        return writer

    def read(self, job: Callable[[], T], refresh: bool = False) -> T:
        """Run `job` while `rows` and `index` hold still. If a writer has evicted its chunks, run it again.

        With `refresh`, first move to other processes' latest commit. A read inside another sees what that one sees.
        """
        reads = self._reads
        with self.lock:
            if reads.in_use:
                self.rows.sync()
                return job()
            try:
                reads.in_use = True
                if refresh and monotonic() >= self._next_look:
                    self._refresh(wait=False)
                while True:
                    try:
                        if reads.posted is not reads.shown:
                            reads.catch_up()
                        self.rows.sync()
                        return job()
                    except CorruptStore:
                        if not self._refresh(wait=True):
                            raise
                    except DamagedIndex:
                        raise damaged_index(self.rows) from None
            finally:
                reads.in_use = False

    def write(self, job: Callable[..., T], *arguments: Any) -> T:
        """Call `job` with the writer and `arguments`."""
        with self.lock:
            writer = self._writer or self.writing()
            if writer.busy or self._reads.in_use:
                raise self._interrupted()
            try:
                writer.busy = True
                return job(writer, *arguments)
            finally:
                writer.busy = False

    def refresh(self, wait: bool = False) -> bool:
        """Move to the latest commit, and return whether there was one. With `wait`, also to our own one in flight."""
        with self.lock:
            return self._reads.using(partial(self._refresh, wait))

    def open_episodes(self) -> list[int]:
        """The ids of the episodes that a living writer may still continue. Call it inside `read`."""
        writer = self.writer
        found: list[int] = []
        for number, part in self.rows.manifest.parts.items():
            if writer and number in writer.draft.parts:
                found += writer.streams[part.expert].open_episodes()
            elif part.open and self.backend.is_claimed(number):
                found += part.open
        return found

    def episode_ids(self, given: Any) -> np.ndarray:
        """Check a user's episode ids, and return them as a flat array."""

        def highest() -> int:
            self.index.sync()
            return max(self.rows.manifest.episodes - 1, int(self.index.id.max(initial=0)))

        ids = np.atleast_1d(as_ids(given, partial(self.read, highest)))
        if ids.ndim > 1:
            raise InvalidType(f"the ids have shape {ids.shape}. Give a list of episode ids.")
        return ids

    def flush(self) -> None:
        """Make every completed add durable. A signal handler may call this."""
        writer = self.writer
        # A transaction begins with a flush, so there is nothing to wait for once another thread is in one.
        while writer and not self.in_foreign_transaction():
            if holding_within(self.lock, RECHECK_SECONDS, writer.flush):
                return

    def share(self) -> None:
        """Commit what is staged, for another process that is about to read. A failure shows at the next write."""
        writer = self.writer
        if writer and not writer.in_transaction:
            with suppress(DiskReplayError):
                self.flush()

    def close(self, whatever_happens: bool = False) -> None:
        """Close the writer, and let go of all files. If closing fails it stays open, unless `whatever_happens`."""
        with self.lock:
            writer = self.writer
            if writer is None:
                self._reads.post_restart()
                self._reads.catch_up_if_idle()
            else:
                try:
                    writer.close()
                finally:
                    if whatever_happens and not writer.closed.is_set():
                        writer.abandon()
            self._writer = None

    def in_foreign_transaction(self) -> bool:
        """Whether another thread has a transaction open, and so may keep the lock for any length of time."""
        writer = self._writer
        return writer is not None and writer.transaction_thread not in (None, threading.get_ident())

    def after_fork(self, was_held: bool) -> None:
        """Turn a forked child's copy into a reader. `was_held`: no other thread of the parent was using the handle."""
        self.lock = threading.RLock()
        self.index.forget()  # its scratch files are shared with the parent
        if not was_held:
            self._reads.in_use = False
        if self.writer:
            self._refusal = _FORKED
        if self._writer:
            self._writer.disown()
            self._writer = None
        self._reads.catch_up_if_idle()

    def _refresh(self, wait: bool) -> bool:
        reads = self._reads
        writer = self._writer
        job = writer.job if writer else None
        if writer and job:
            if not (wait or job.result):
                return False  # our own commit will bring the latest manifest
            writer.settle()
        moved = reads.posted is not reads.shown
        if moved:
            reads.catch_up()
        now = monotonic()
        if wait:
            self.backend.poll()
        self._next_look = now + self.backend.quiet_seconds
        if self.rows.loaded and not self.backend.is_current(self.rows.manifest):
            self._next_look = 0.0  # in case this fails
            self.rows.load()
            return True
        return moved

    def _interrupted(self) -> InvalidInput:
        return InvalidInput(
            f"{self.backend.path} cannot be written from inside another of its calls, as a signal handler or a "
            "callback would. Call only flush or close there, or set a flag and write once the call has returned."
        )


def read_together(handles: Sequence[Handle], job: Callable[[], T], refresh: bool = False) -> T:
    """`Handle.read` for several distinct handles, in any order. It never waits for one while it holds another."""
    for handle in handles:
        job = partial(handle.read, job, refresh)
    return holding([handle.lock for handle in handles], job)


def reopen(place: str | Backend, uid: str | None = None, tag: str | None = None, number: int | None = None) -> Handle:
    """Open for reading what `Handle.whereabouts` gave. Pickles of the first release give no `uid`."""
    backend = place if isinstance(place, Backend) else backend_for(place)
    backend.tag, backend.tag_number = tag, number
    path = backend.path
    handle = Handle(backend, writes=False, refusal=_UNPICKLED)
    if uid is not None and uid != handle.uid:
        handle.close()
        raise InvalidInput(
            f"{path} is not the store that was pickled: it has since been replaced, repaired or made anew, so the same "
            "ids and positions would name other steps. Put the old store back, or open this one and select afresh."
        )
    return handle


_reopen = reopen  # the name in pickles of the first release
