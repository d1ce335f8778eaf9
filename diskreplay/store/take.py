"""One episode, recorded step by step from observations and actions alone."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import Block, End, Info
from diskreplay.errors import InvalidInput
from diskreplay.store.edit import episodes
from diskreplay.store.view import View, handle_of
from diskreplay.store.write import slips
from diskreplay.store.write.add_block import add_block
from diskreplay.store.write.add_step import add_step
from diskreplay.store.write.open_episodes import EpisodeProgress
from diskreplay.store.write.validate import Leaves, admit, as_flag, declare_info, leaves_of, with_done
from diskreplay.store.write.writer import Writer
from diskreplay.tree import nest

_ENVS = 4
"""Buffers are sized as if for so many envs. That is 64 steps, so that a slow commit does not hold up the next add."""
_DISCARDED = "was discarded"


class _WaitingStep(NamedTuple):
    leaves: Leaves
    info: Info


class _Undo(Exception):
    """Rolls back the transaction of a take."""


class _Transaction:
    """That in which a store that cannot delete episodes records a take."""

    def __init__(self, store: View, stack: ExitStack, transaction: AbstractContextManager[None]):
        self._store = store
        self._stack = stack
        self._is_inner = handle_of(store).writing().transaction_thread == threading.get_ident()
        stack.enter_context(transaction)
        self._before = len(store), store.attrs
        self.is_undone = self.is_saved = False

    def require_only(self, take: "Take", steps: int) -> None:
        """Raise unless rolling back would take no more than this take, of so many steps. Call it with the lock."""
        store = self._store
        writer = handle_of(store).writer
        if self.is_undone:
            return
        if self.is_saved or not writer or not writer.in_transaction:
            raise InvalidInput(f"{store.path}: an HDF5 store cannot delete a take. Discard it inside its with block.")
        if self._is_inner or writer.takes.keys() - {take} or (len(store) - steps, store.attrs) != self._before:
            raise InvalidInput(
                f"{store.path}: in an HDF5 store, discarding this take would undo other writes too, so it is kept. "
                "Write nothing else during a take, or record into a Zarr store."
            )

    def undo(self) -> None:
        self.is_undone = True
        with suppress(_Undo), self._stack:
            raise _Undo


class Take:
    """An episode that is being recorded. Get one from `Store.record`."""

    def __init__(self, store: View, expert: bool, info: Mapping[str, Any] | None, transaction: _Transaction | None):
        """Without a `transaction` to roll back, a take is discarded by deleting its episode."""
        self._store = store
        self._handle = handle_of(store)
        self._expert = expert
        self._transaction = transaction
        self._steps = 0
        """How many it has staged."""
        self._newest: _WaitingStep | None = None
        """The step that waits for its next observation."""
        self._episodes: set[int] = set()
        """The ids of its episodes. There is one, unless the store was cut or cleared meanwhile."""
        self._refusal = ""
        """Why it takes no more steps, if that is so."""
        self._staging: tuple[EpisodeProgress, tuple[int, int], _WaitingStep | None] | None = None
        """While a step is being staged: the progress that it will move, from where, and the step that waits next."""
        self._info = self._handle.write(self._prepare, info)

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any = None,
        terminated: Any = None,
        truncated: Any = False,
        *,
        done: Any = None,
        info: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> None:
        """Append a step, whose next observation is that of the next call. The values are copied.

        Args:
            observation: As for `Store.add`.
            action: The same.
            reward: The same.
            terminated: This is the last step, and the episode ends as terminated.
            truncated: This is the last step, as if the `with` block were left here.
            done: As for `Store.add`.
            info: Strings and numbers that are merged into the episode's info.
            **extras: Further fields. One may be text, such as `subtask="grasp"`.

        Raises:
            InvalidInput: A value does not fit its field, which leaves the take as it was. Or the take has ended.
        """
        if self._refusal:
            self._handle.writing()  # this raises if the store is closed
            raise InvalidInput(f"this take {self._refusal}. Start another with store.record().")
        leaves = leaves_of(observation, action, reward, extras)
        if done is not None:
            terminated, truncated = self._handle.write(with_done, leaves, terminated, truncated, done)
        is_terminated = terminated is not None and as_flag("terminated", terminated)
        is_truncated = as_flag("truncated", truncated)
        self._handle.write(self._add, leaves, info)
        if is_terminated or is_truncated:
            self.finish(End.TERMINATED if is_terminated else End.TRUNCATED)

    def discard(self) -> None:
        """Drop the take, so that it leaves no episode. Like any deleted one, it takes up space until `compact`.

        This also works after the `with` block, except in an HDF5 store.

        Raises:
            InvalidInput: `mark_expert` has moved it. Or the store is HDF5, and the take is saved or has overlapped
                with other writes.
        """
        with self._handle.lock:
            if self._transaction:
                self._transaction.require_only(self, self._steps)
            elif self._episodes:
                self._handle.read(self._require_unmoved)
            self._refusal = _DISCARDED
            self._newest = None
            if self._handle.writer:
                self._handle.write(self._leave)
            if self._transaction:
                self._transaction.undo()
            elif self._episodes:
                episodes.delete(self._store, self._store.select_ids(sorted(self._episodes)), is_edit=False)
            self._episodes = set()

    def finish(self, end: End = End.TRUNCATED) -> None:
        """End the episode here, as leaving the `with` block does. A take that has ended stays as it is."""
        self._refusal = self._refusal or "has ended"
        if self._newest is not None:
            self._handle.write(self._add_last, self._newest, end)
        elif self._handle.writer:
            self._handle.write(self._leave)

    def _require_unmoved(self) -> None:
        """`mark_expert` copies an episode, and trims the original to nothing."""
        index = self._handle.index
        index.sync()
        places, known = index.places_of(np.array(sorted(self._episodes)))
        if (index.origin[places[known]] >= index.stored_stop[places[known]]).any():
            raise InvalidInput("mark_expert has made this take a demonstration with another id. Use store.delete.")

    def _prepare(self, writer: Writer, info: Mapping[str, Any] | None) -> Info:
        """Do now what would make the first steps wait for the disk."""
        writer.require_open()
        plain = declare_info(writer, {} if info is None else info)
        writer.buffer(self._expert, writer.manifest.fields, _ENVS)
        writer.reserve_episodes(1)
        writer.takes[self] = self._save
        return plain

    def _save(self, writer: Writer) -> None:
        """The store is being closed, maybe by a signal handler that has interrupted `_stage_newest`."""
        self._refusal = "was cut when its store was closed"
        if self._staging:
            progress, position, following = self._staging
            if (progress.episode, progress.step) != position:
                self._newest = following
        if self._newest is None:
            self._leave(writer)
        else:
            self._add_last(writer, self._newest, End.CUT)

    def _add(self, writer: Writer, leaves: Leaves, info: Mapping[str, Any] | None) -> None:
        writer.require_open()
        before = self._newest
        if writer.in_transaction:
            writer.on_undo.setdefault(self, partial(self._go_back, before, self._info.copy()))
        if before is None or before.leaves.keys() != leaves.keys():
            slips.check_names(writer, leaves)
        leaves, _, (plain_info,) = admit(writer, leaves, {}, [info], batched=False)
        step = _WaitingStep({key: values.copy() for key, values in leaves.items()}, plain_info)
        if before is None:
            self._newest = step
            return

        writer.buffer(self._expert, before.leaves, _ENVS)
        following = nest({key[1:]: values for key, values in step.leaves.items() if key[0] == "observation"})

        def stage(progress: EpisodeProgress, info: Info | None) -> None:
            add_step(writer, before.leaves, following, False, False, self._expert, info, progress)

        self._stage_newest(writer, stage, step)

    def _go_back(self, waiting: _WaitingStep | None, info: Info, writer: Writer) -> None:
        """A transaction is undone. The step that waited when it began has lost its successor, so it is cut."""
        self._newest = None if self._refusal == _DISCARDED else waiting
        self._info = info
        if self._newest is not None:
            self._add_last(writer, self._newest, End.CUT)
        if not self._refusal:
            writer.takes[self] = self._save

    def _add_last(self, writer: Writer, step: _WaitingStep, end: End) -> None:
        data = {}
        for key, values in step.leaves.items():
            rows = 2 if key[0] == "observation" else 1  # the second stands in for the unknown final observation
            data[key] = np.stack([values] * rows)

        def stage(progress: EpisodeProgress, info: Info | None) -> None:
            block = Block(
                data=data,
                lengths=np.array([1]),
                ends=np.array([end]),
                final=np.array([False]),
                infos=[info or {}],
                expert=self._expert,
            )
            add_block(writer, block, progress)

        self._stage_newest(writer, stage, None)
        self._leave(writer)

    def _stage_newest(
        self, writer: Writer, stage: Callable[[EpisodeProgress, Info | None], None], following: _WaitingStep | None
    ) -> None:
        """Have `stage` add the step that waits, with the info that its episode lacks. Then `following` waits."""
        assert self._newest is not None
        info = self._newest.info
        progress = self._progress(writer)
        position = progress.episode, progress.step
        try:
            self._staging = progress, position, following
            stage(progress, (info if progress.step else self._info | info) or None)
        finally:  # Ctrl-C may come just after the step is staged, but not within these lines, which call nothing.
            if (progress.episode, progress.step) != position:
                self._newest = following
                self._info |= info
                self._episodes |= {progress.episode}
                self._steps += 1
            self._staging = None

    def _progress(self, writer: Writer) -> EpisodeProgress:
        """The writer keeps it, since a rollback must drop it."""
        return writer.streams[self._expert].others.setdefault(self, EpisodeProgress())

    def _leave(self, writer: Writer) -> None:
        writer.streams[self._expert].others.pop(self, None)
        writer.takes.pop(self, None)


@contextmanager
def recording(
    store: View, transaction: Callable[[], AbstractContextManager[None]], expert: bool, info: Mapping[str, Any] | None
) -> Iterator[Take]:
    """Yield a take, and save it on leaving. A store that cannot delete episodes records it in a transaction."""
    handle = handle_of(store)
    interruption = None
    with ExitStack() as stack:
        own = None if handle.writing().backend.is_editable else _Transaction(store, stack, transaction())
        take = Take(store, expert, info, own)
        try:
            yield take
        except BaseException as error:
            interruption = error
        if handle.writer:
            take.finish(End.TRUNCATED if interruption is None else End.CUT)
            handle.flush()
        elif own:  # closing has ended the transaction
            own.undo()
    if own:
        own.is_saved = not own.is_undone
    if interruption is not None:
        raise interruption
