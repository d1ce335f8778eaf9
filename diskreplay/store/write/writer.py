"""When staged steps are committed: in the background, at a flush, or all together at the end of a transaction."""

import threading
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np

from diskreplay.errors import DiskReplayError, InvalidInput, ReadOnly, StorageError
from diskreplay.storage import disk
from diskreplay.storage.backend import Backend
from diskreplay.storage.history import Action
from diskreplay.storage.layers import Entry
from diskreplay.storage.manifest import Field, Manifest
from diskreplay.store import claims
from diskreplay.store.eviction import emptied
from diskreplay.store.read.edits import StagedEdit, StagedEntries
from diskreplay.store.read.overlays import StagedValues
from diskreplay.store.read_state import ReadState
from diskreplay.store.staging.arena import Arena
from diskreplay.store.staging.buffer import Buffer
from diskreplay.store.write import background
from diskreplay.store.write.history_rows import begin_history, record
from diskreplay.store.write.open_episodes import NEXT_ID, STOP_ID, OpenEpisodes
from diskreplay.store.write.publishing import Commit, Draft, Troubles, edit
from diskreplay.tree import Key

COMMIT_SECONDS = 1.0
EPISODE_LEASE = 4096
"""How many episode ids a writer takes at first. Each further lease is twice as long, up to the next constant."""
_LONGEST_EPISODE_LEASE = 1 << 20

CLOSED = 'is closed. Open it again with mode "a" to write.'

Method = TypeVar("Method", bound=Callable[..., Any])


def _operation(method: Method) -> Method:
    """Make a method of `Writer` run whole, and one at a time, whatever signal arrives.

    It runs on a background thread while its caller waits. A signal handler that lands in that wait may start another
    operation, which takes its turn after this one.
    """

    @wraps(method)
    def operation(writer: "Writer", *arguments: Any) -> Any:
        def in_turn() -> Any:
            with writer.turn:
                return method(writer, *arguments)

        if background.in_background():
            return in_turn()
        was_busy = writer.busy
        try:
            writer.busy = True
            return background.uninterrupted(in_turn)
        finally:
            writer.busy = was_busy
            writer.reads.catch_up_if_idle()

    return cast(Method, operation)


class Writer:
    """The appending side of a handle. Callers hold the handle's `lock`.

    Attributes:
        manifest: The latest manifest that it knows of, with what an open transaction has written.
        draft: Its side of the manifest, as of its last commit.
        active: For each segment in use (True is expert), the buffer that takes new steps.
        edits: The edits that wait for the next commit: updates, and those of an open transaction.
        job: The commit in flight, or one that failed and will be tried again.
        streams: For each segment, the episodes that are open.
        episode_ids: The episode ids that it has leased, as the entries `NEXT_ID` and `STOP_ID`.
        episode_jumps: Where its episode ids have jumped in this transaction: the first left out, and the next used.
        busy: Whether a write call is under way, so that another can only come from a signal handler.
        by_flags: Whether a step goes on with its episode whatever observation it starts on.
        takes: For each take that is being recorded, the call that stages the step which it holds back.
        on_undo: For whoever has to hear of it, the call to make if the open transaction is undone.
        transaction_thread: The thread that has a transaction open, if one has.
    """

    def __init__(self, reads: ReadState, lock: threading.RLock, by_flags: bool):
        self.reads = reads
        self.rows = reads.rows
        self.backend = reads.rows.backend
        self.lock = lock
        self.turn = threading.RLock()
        self.closed = threading.Event()
        self.busy = False
        self.by_flags = by_flags
        self.takes: dict[object, Callable[[Writer], None]] = {}

        self.manifest = reads.rows.manifest
        self.draft = Draft()
        self.active: dict[bool, Buffer] = {}
        self.edits: tuple[StagedEdit, ...] = ()
        self.job: Commit | None = None
        self.streams = {False: OpenEpisodes(), True: OpenEpisodes()}
        self.episode_ids = np.full(2, -1, np.int64)
        self.episode_numbers: Any = self.episode_ids.data
        """The same array as a memoryview, through which Python handles single numbers faster."""
        self.episode_jumps: list[tuple[int, int]] = []
        self.on_undo: dict[object, Callable[[Writer], None]] = {}
        self.transaction_thread: int | None = None

        self._episode_lease = EPISODE_LEASE
        self._draft_before_transaction = self.draft
        self._transaction_is_spoiled = False
        self._last_commit_time = time.monotonic()
        self._troubles = Troubles(self.backend.path)
        self.rows.amend = self._amended
        background.start(self._commit_periodically)

    @property
    def in_transaction(self) -> bool:
        return self.transaction_thread is not None

    @property
    def next_episode(self) -> int:
        return self.episode_numbers[NEXT_ID]

    @next_episode.setter
    def next_episode(self, episode: int) -> None:
        self.episode_numbers[NEXT_ID] = episode

    # What an add needs: room, ids, and its fields declared.

    def require_open(self) -> None:
        if self.closed.is_set():
            raise ReadOnly(f"{self.backend.path} {CLOSED}")

    def buffer(self, expert: bool, keys: Mapping[Key, Any] | None = None, envs: int = 1) -> Buffer:
        """Return the segment's buffer, able to hold these declared fields for so many envs. It may be full."""
        while True:
            if self.job and self.job.failed:
                self.settle()
            buffer = self.active.get(expert)
            suits = buffer is not None and buffer.is_usable and envs <= buffer.arena.envs
            if buffer is not None and suits and (not keys or keys.keys() <= buffer.arena.fields.keys()):
                return buffer
            self._make_buffers(expert, envs)
            if keys and not keys.keys() <= self.manifest.fields.keys():
                self.require_open()  # a signal handler may have closed it
                raise InvalidInput(
                    f"{self.backend.path}: another writer has just renamed or dropped a field. Add again."
                )

    def reserve_episodes(self, count: int) -> None:
        """See to it that `next_episode` can go up by `count`."""
        if self.episode_numbers[NEXT_ID] + count > self.episode_numbers[STOP_ID]:
            self._lease_episodes(count)

    def reread_manifest(self) -> None:
        with disk.blaming(self.backend.path, "Check the path and its permissions."):
            self.manifest = self._amended(self.backend.read())

    @_operation
    def declare(self, fields: Mapping[Key, Field], info_keys: Mapping[str, str], attrs: Mapping[str, Any]) -> None:
        """Publish these at once, so that a clash with another writer is the error of the call that causes it."""
        self.require_open()
        if self.in_transaction:
            self.settle()
            self.draft = replace(
                self.draft,
                fields={**self.draft.fields, **fields},
                info_keys={**self.draft.info_keys, **info_keys},
                attrs={**self.draft.attrs, **attrs},
            )
            self.reread_manifest()
            arrays = {key: self.manifest.array_of(key) for key in self.draft.fields}
            self.draft = replace(self.draft, arrays=arrays)
            self._post()
        else:
            self.edit(Draft(fields=dict(fields), info_keys=dict(info_keys), attrs=dict(attrs)).apply)
        if fields:
            self._renew_stale_buffers()

    # What an edit in place needs.

    def staged_entries(self) -> StagedEntries:
        return next((edit for edit in self.edits if isinstance(edit, StagedEntries)), StagedEntries())

    @_operation
    def stage_entries(self, lines: list[Entry], action: Action | None = None, after: int | None = None) -> None:
        """Have the open transaction add lines to the log, and an action to the history.

        The action takes the place of all that were staged `after` the first so many.
        """
        self.require_open()
        entries = self.staged_entries()
        entries += lines
        if action:
            entries.actions = [*entries.actions[:after], action]
        self.edits = (*(edit for edit in self.edits if edit is not entries), entries)
        self._post()

    @_operation
    def stage_values(self, ids: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """Have one commit update these steps. `values` has their rows, by the name of each field's array."""
        self.require_open()
        if self.job and self.job.failed:
            self.settle()
        latest = {edit.array: edit for edit in self.edits if isinstance(edit, StagedValues)}
        if not self.in_transaction and any(latest[name].free_rows < len(ids) for name in latest.keys() & values.keys()):
            self.rotate()
            latest = {}
        new = {
            name: StagedValues(name, Field(rows.dtype, rows.shape[1:]), len(ids))
            for name, rows in values.items()
            if name not in latest or latest[name].free_rows < len(ids)
        }
        for name, rows in values.items():
            (latest | new)[name].append(ids, rows)
        if new:
            self.edits += tuple(new.values())
            self._post()

    @_operation
    def give_back_parts(self) -> None:
        """Commit everything and cut the open episodes, so that this writer holds no part until its next add."""
        self.require_open()
        self.flush()
        self._release(list(self.draft.parts))

    @_operation
    def follow_fields(self) -> None:
        """Take in fields that were renamed, dropped or replaced, so that the next add is checked against them."""
        self.edit(lambda manifest: None)
        self._renew_stale_buffers()

    # Commits.

    @_operation
    def rotate(self) -> None:
        """Commit the active buffers in the background, and go on in the other ones."""
        self.require_open()
        self._hand_over(publish=not self.in_transaction).start()

    @_operation
    def flush(self) -> None:
        """Commit everything, and wait for that. In a transaction the rows are written and stay unseen."""
        self.settle()
        if self._has_news():
            self._hand_over(publish=not self.in_transaction)
            self.settle()

    @_operation
    def settle(self) -> None:
        """Wait for the commit in flight, or try it again, and take in its result."""
        if self.job:
            self.draft, self.manifest = self.job.run()
            self.job = None
            self._post()

    @_operation
    def write_unstaged(self, buffer: Buffer, open_episodes: tuple[int, ...]) -> None:
        """Write a buffer that is not an active one, inside a transaction. Reads see its steps once they are written."""
        self.require_open()
        self.flush()
        commit = Commit(self.backend, self.draft, [(buffer, open_episodes)], (), publish=False, troubles=self._troubles)
        self.draft, self.manifest = commit.run()
        self._post()

    @_operation
    def edit(self, change: Callable[[Manifest], object]) -> Manifest:
        """Change the manifest at once, even inside a transaction, and return it."""
        self.require_open()
        self.settle()
        return self._edit(change)

    # Transactions.

    def atomically(self, job: Callable[[], None]) -> None:
        """Run `job` in a transaction. A with-block would stay open if Ctrl-C struck as it is entered or left."""
        transaction = self.transaction()
        try:
            next(transaction)
            job()
            next(transaction, None)
        finally:
            transaction.close()

    def transaction(self) -> Generator[None, None, None]:
        """Yield once. What was written meanwhile is committed on resuming, and undone on closing or an error."""
        if self.in_transaction:
            # An inner transaction cannot be undone alone. If it does not get to its end, it spoils the outer one.
            was_spoiled = self._transaction_is_spoiled
            self._transaction_is_spoiled = True
            yield
            self._transaction_is_spoiled = was_spoiled
            return
        try:
            self._begin_transaction(threading.get_ident())
            yield
            self._commit_transaction()
        except BaseException:
            self._undo_transaction()
            raise

    # Giving parts back.

    @_operation
    def clear(self) -> None:
        """Empty the online segment. What is staged for it is dropped unwritten, so that this can free a full disk."""
        self.require_open()
        if self.in_transaction:
            raise InvalidInput("clear() cannot be undone, so it cannot be part of a transaction. Call it before.")
        if self.job:
            self.job.pause()
            if self.job.result:
                self.settle()
        self._edit(partial(_empty_online_parts, self.backend))

        online = self.active.get(False)
        if online is not None:
            if self.job:
                self.job.leave_out(online.part)
            self._release([online.part], first_unused_id=online.id + online.count)
        self.flush()

    @_operation
    def close(self) -> None:
        """If this fails the writer stays open, and can be closed again once there is room."""
        if self.closed.is_set():
            return
        # A store that cannot delete records a take in a transaction, which is the outermost unless it is spoiled.
        is_take = bool(self.takes) and not self.backend.is_editable and not self._transaction_is_spoiled
        if self.in_transaction and not is_take:
            self._roll_back()
            self.takes.clear()
        if self.takes:
            self.rotate()  # a signal handler may have interrupted an add, which must find its buffer sealed
        for save in list(self.takes.values()):
            save(self)
        if self.in_transaction:
            self._commit_transaction()
        self.flush()
        self._release(list(self.draft.parts))
        self.abandon()

    @_operation
    def abandon(self) -> None:
        """Stop without committing, as a crash would."""
        self.closed.set()
        self.takes.clear()
        if self.job:
            self.job.cancel()
        self._forget()
        self.backend.close()

    def disown(self) -> None:
        """In a forked child: what is staged is the parent's to commit. Its threads may have held these locks."""
        self.turn = threading.RLock()
        self.closed = threading.Event()
        self.closed.set()
        self._forget()

    # The rest runs inside operations.

    @_operation
    def _make_buffers(self, expert: bool, envs: int) -> None:
        """Commit what is staged, then make buffers for today's fields, with a part and ids for each segment in use."""
        self.require_open()
        self.flush()
        parts = dict(self.draft.parts)
        part_numbers = {segment: buffer.part for segment, buffer in self.active.items()}

        def change(manifest: Manifest) -> None:
            claims.recover(self.backend, manifest)
            for number in part_numbers.values():
                published = manifest.parts[number]
                parts[number] = claims.lease_ids(manifest, parts[number])
                manifest.parts[number] = published  # the new ids are used up, but the rows may not be committed
            if expert not in part_numbers:
                part = claims.take(self.backend, manifest, expert)
                part_numbers[expert] = part.number
                parts[part.number] = part

        try:
            self.edit(change)
            most_envs = max([envs, *(buffer.arena.envs for buffer in self.active.values())])
            arena = Arena(self.manifest, most_envs, self.by_flags)
        except BaseException:
            for number in parts.keys() - self.draft.parts.keys():
                self.backend.release(number)
            raise
        active = {segment: Buffer.first(arena, parts[number]) for segment, number in part_numbers.items()}
        for segment, before in self.active.items():
            active[segment].carry_on_from(before, self.streams[segment].open_episodes())
        self.draft = replace(self.draft, parts=parts)
        self._activate(active)

    def _renew_stale_buffers(self) -> None:
        """Buffers go on filling the arrays that they were made for, though a field's name may lead to another now."""
        for expert, buffer in self.active.items():
            if not buffer.arena.has_names_of(self.manifest):
                self._make_buffers(expert, 1)
                return

    @_operation
    def _lease_episodes(self, count: int) -> None:
        # A call with many envs will soon ask again, and each lease waits for the disk.
        size = max(count + 32 * (count - 1), self._episode_lease)

        def lease(manifest: Manifest) -> None:
            manifest.next_episode += size

        stop = self.edit(lease).next_episode
        if stop - size != self.episode_ids[STOP_ID]:  # another writer has leased the ids in between
            if self.in_transaction:
                self.episode_jumps.append((self.next_episode, stop - size))
            self.episode_ids[NEXT_ID] = stop - size
        self.episode_ids[STOP_ID] = stop
        self._episode_lease = min(2 * self._episode_lease, _LONGEST_EPISODE_LEASE)

    def _end_episode_lease(self) -> Callable[[Manifest], None]:
        """Hand out no more of the leased episode ids. Return the change that gives back those that were not used."""
        unused, stop = self.episode_ids.tolist()
        self.episode_ids[:] = -1

        def give_back(manifest: Manifest) -> None:
            if manifest.next_episode == stop:  # nobody has leased any since
                manifest.next_episode = unused

        return give_back

    @_operation
    def _begin_transaction(self, thread: int) -> None:
        self.require_open()
        self.flush()
        self._draft_before_transaction = self.draft
        self._transaction_is_spoiled = False
        self.episode_jumps = []
        self.transaction_thread = thread

    @_operation
    def _commit_transaction(self) -> None:
        if self.closed.is_set() or not self.in_transaction:
            raise StorageError(f"{self.backend.path} was closed inside a transaction, so none of it is kept.")
        if self._transaction_is_spoiled:
            raise InvalidInput("a write inside the transaction failed half-way, so none of it is kept. Redo it.")
        self._hand_over(publish=True)
        self.settle()
        self.draft = Draft(self.draft.parts)
        self.transaction_thread = None
        self.on_undo = {}
        linked = [number for number, part in self.draft.parts.items() if part.sealed]
        if linked:
            self._release(linked)

    @_operation
    def _undo_transaction(self) -> None:
        if not self.in_transaction:
            return
        if self.draft is not self._draft_before_transaction or self.job or self._has_news():
            self._roll_back()
        self.transaction_thread = None
        while self.on_undo:
            self.on_undo.popitem()[1](self)

    def _roll_back(self) -> None:
        """Go back to the last commit, as if this writer had crashed and opened the store again."""
        if self.job:
            self.job.cancel()
        numbers = list(self.draft.parts)
        give_back_episodes = self._end_episode_lease()
        self._forget()
        for number in numbers:
            self.backend.release(number)

        def change(manifest: Manifest) -> None:
            give_back_episodes(manifest)
            claims.recover(self.backend, manifest)

        with suppress(DiskReplayError):  # the next writer tidies up instead
            self._edit(change)

    def _release(self, numbers: list[int], first_unused_id: int | None = None) -> None:
        """Give back parts. They have nothing staged, but for the one that `clear` gives with its first unused id."""
        leases = {self.draft.parts[number].lease for number in numbers}
        for expert, buffer in self.active.items():
            if buffer.part in numbers:
                self.streams[expert].cut()
        self.draft = Draft({number: part for number, part in self.draft.parts.items() if number not in numbers})
        self._activate({expert: buffer for expert, buffer in self.active.items() if buffer.part not in numbers})
        give_back_episodes = self._end_episode_lease()

        def change(manifest: Manifest) -> None:
            for number in numbers:
                # The ids of steps that were dropped must not be handed out again.
                claims.give_back(self.backend, manifest, number, keep_ids=first_unused_id is None)
            if first_unused_id is not None and manifest.next_id in leases:
                manifest.next_id = first_unused_id
            give_back_episodes(manifest)
            claims.recover(self.backend, manifest)

        try:
            self._edit(change)
        finally:
            for number in numbers:
                self.backend.release(number)

    def _hand_over(self, publish: bool) -> Commit:
        """Make a commit of the active buffers, which is yet to be run, and put empty ones in their place."""
        self.settle()
        full = []
        active = {}
        for expert, buffer in self.active.items():
            open_episodes = self.streams[expert].open_episodes()
            full.append((buffer, open_episodes))
            active[expert] = buffer.following(self.draft.parts[buffer.part])
            active[expert].carry_on_from(buffer, open_episodes)
        self.job = Commit(self.backend, self.draft, full, self.edits if publish else (), publish, self._troubles)
        if publish:
            self.edits = ()
        self._last_commit_time = time.monotonic()
        self._activate(active)
        return self.job

    def _activate(self, active: dict[bool, Buffer]) -> None:
        """Make these the buffers that take steps. An add that is under way in another will find that sealed."""
        for expert, buffer in self.active.items():
            if buffer is not active.get(expert):
                buffer.seal()
        self.active = active
        self._post()

    def _edit(self, change: Callable[[Manifest], object]) -> Manifest:
        try:
            manifest = edit(self.backend, change)
        except BaseException:
            self.reads.post(None, *self._staged())  # the change may be published all the same
            raise
        self.manifest = self._amended(manifest.copy())
        self._post()
        return manifest

    def _post(self) -> None:
        for buffer in self.active.values():
            if buffer.arena.has_replaced_field(self.manifest):
                buffer.is_usable = False
        self.reads.post(self.manifest, *self._staged())

    def _staged(self) -> tuple[tuple[Buffer, ...], tuple[StagedEdit, ...]]:
        """The buffers and the edits that may not be in the manifest yet, oldest first."""
        if self.job is None:
            return tuple(self.active.values()), self.edits
        return (*self.job.buffers, *self.active.values()), self.job.edits + self.edits

    def _forget(self) -> None:
        """Drop everything that is not committed."""
        for buffer in self.active.values():
            buffer.seal()
        self.active = {}
        self.edits = ()
        self.job = None
        self.draft = Draft()
        self.manifest = Manifest()  # the next add reads the real one
        self.streams = {False: OpenEpisodes(), True: OpenEpisodes()}
        self.episode_ids[:] = -1
        self.transaction_thread = None
        self._episode_lease = EPISODE_LEASE
        self.reads.post_restart()

    def _amended(self, manifest: Manifest) -> Manifest:
        """Add to a published manifest what an open transaction has written."""
        return self.draft.apply(manifest) if self.in_transaction else manifest

    def _has_news(self) -> bool:
        """Whether a commit would change anything: there are steps or edits, or episodes were cut."""
        return bool(self.edits) or any(
            buffer.count or self.streams[expert].open_episodes() != self.draft.parts[buffer.part].open
            for expert, buffer in self.active.items()
        )

    def _commit_periodically(self) -> None:
        """The timer thread. No error ends it, since most pass: a full disk, or no free descriptor or thread."""
        while not self.closed.wait(COMMIT_SECONDS / 8):
            try:
                with self.lock:
                    self._commit_if_due()
            except Exception as error:
                self._troubles.note_failure(error)

    def _commit_if_due(self) -> None:
        if self.job and self.job.result:
            self.settle()
        # The timer wakes eight times a period. Starting one wake early keeps commits from coming late.
        if time.monotonic() - self._last_commit_time > COMMIT_SECONDS * 7 / 8:
            if self.job:
                self._last_commit_time = time.monotonic()
                self.job.start()
            elif self._has_news():
                self.rotate()
        self.reads.catch_up_if_idle()


def _empty_online_parts(backend: Backend, manifest: Manifest) -> None:
    if steps := sum(part.visible for part in manifest.parts.values() if not part.expert):
        begin_history(backend, manifest)
        record(backend, manifest, Action("clear", {"steps": steps}, undo=None, removes=("", 0)))
    for number, part in manifest.parts.items():
        if not part.expert:
            manifest.parts[number] = emptied(part)
