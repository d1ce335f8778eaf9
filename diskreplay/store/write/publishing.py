"""From staged steps to a published manifest: rows past the committed ones, a sync, then one atomic replacement."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diskreplay.errors import StorageError
from diskreplay.storage import disk, layers
from diskreplay.storage.backend import Backend
from diskreplay.storage.descent import age_of
from diskreplay.storage.held_chunks import held_numbers, is_within, kept_chunks
from diskreplay.storage.manifest import Field, Manifest, Part
from diskreplay.storage.records import EPISODE
from diskreplay.store.eviction import evict
from diskreplay.store.read.edits import StagedEdit
from diskreplay.store.schema import check_fields, enter_info_key
from diskreplay.store.staging.buffer import Buffer
from diskreplay.store.write import background
from diskreplay.store.write.buffer_rows import write_buffer
from diskreplay.store.write.history_rows import write_with_history
from diskreplay.store.write.part_rows import InfoTexts
from diskreplay.text import escape_controls
from diskreplay.tree import Key, name_of

LASTING_FAILURES = 3
"""Background commits that fail this many times in a row are logged as an error."""

_log = logging.getLogger("diskreplay")


def edit(backend: Backend, change: Callable[[Manifest], object]) -> Manifest:
    """Let `change` alter the latest manifest. Publish it, within its capacity, and only then free what it hides."""

    def under_lock() -> Manifest:
        with disk.blaming(backend.path), backend.lock():
            before = backend.read()
            manifest = before.copy()
            change(manifest)
            _publish(backend, before, manifest)
            return manifest

    return background.uninterrupted(under_lock)


def _publish(backend: Backend, before: Manifest, manifest: Manifest) -> None:
    if manifest.attrs != before.attrs and age_of(manifest) == age_of(before):
        manifest.ticket += 1  # so that `copy` can tell that the store has moved on
    evict(backend, manifest)
    _drop_empty_parts(manifest)
    layers.drop_unused(manifest)
    if manifest != before:
        backend.publish(manifest)
        _free(backend, before, manifest)


def _free(backend: Backend, before: Manifest, after: Manifest) -> None:
    """Remove the chunks and the groups that only `before` needed."""
    earlier = {group.number: group for group in before.groups()}
    later = {group.number: group for group in after.groups()}
    changed = {number for number, own in earlier.items() if number not in later or later[number].start != own.start}
    if any(getattr(before, name) != getattr(after, name) for name in ("held_by_tags", "held_whole", "held_for_undo")):
        changed |= held_numbers(before)
    gone = changed and changed - later.keys() - held_numbers(after)
    for number in changed - gone:
        if is_within(number, after.held_whole):
            continue
        kept_before = kept_chunks(before, number, earlier.get(number))
        kept = kept_chunks(after, number, later.get(number))
        backend.evict(number, {name: kept.get(name, []) for name in kept_before if kept.get(name) != kept_before[name]})
    if gone:
        backend.sweep(after)


def _drop_empty_parts(manifest: Manifest) -> None:
    for part in list(manifest.parts.values()):
        if part.visible or part.writing:
            continue
        del manifest.parts[part.number]
        if part.spans and part.lease == manifest.next_id:  # its lease is the latest, so the rest of it can be returned
            span = part.spans[-1]
            manifest.next_id = span.id + part.stop["steps"] - span.step


@dataclass
class Draft:
    """One writer's side of the manifest. Applying it twice is the same as once, so a commit can be tried again."""

    parts: dict[int, Part] = field(default_factory=dict)
    fields: dict[Key, Field] = field(default_factory=dict)
    info_keys: dict[str, str] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    episodes: int = 0
    ticket: int = 0
    info_texts: dict[int, InfoTexts] = field(default_factory=dict)
    """For each part, the infos that its last commit points to. They are not in the manifest."""
    arrays: dict[Key, str] = field(default_factory=dict)
    """For each field that a transaction has declared, the array that its rows go to."""

    def apply(self, manifest: Manifest) -> Manifest:
        for key, array in self.arrays.items():
            if manifest.array_of(key) != array:
                raise StorageError(
                    f"another writer has renamed, replaced or dropped a field {name_of(key)} while this transaction "
                    "was adding one of that name, so none of the transaction is kept. Redo it."
                )
        check_fields(manifest.fields, self.fields, manifest.info_keys)
        manifest.fields.update(self.fields)
        for name, kind in self.info_keys.items():
            enter_info_key(manifest.info_keys, name, kind, manifest.fields)
        manifest.attrs = {name: value for name, value in (manifest.attrs | self.attrs).items() if value is not None}
        manifest.episodes = max(manifest.episodes, self.episodes)
        manifest.ticket = max(manifest.ticket, self.ticket)
        for number, part in self.parts.items():
            published = manifest.parts[number]
            if published.floor > part.floor:  # any writer may have evicted from it
                part = replace(part, floor=published.floor, start=published.start)
            manifest.parts[number] = part
        return manifest

    def without(self, number: int) -> "Draft":
        return replace(self, parts={other: part for other, part in self.parts.items() if other != number})


class Troubles:
    """Logs background commits that keep failing, since a program that has stopped adding would hear nothing else."""

    def __init__(self, path: Path):
        self._name = escape_controls(str(path))
        self._failures = 0

    def note_failure(self, error: Exception) -> None:
        self._failures += 1
        if self._failures == LASTING_FAILURES:
            cause = escape_controls(str(error))
            _log.error("%s: commits keep failing. New steps wait in RAM, and it is tried again. %s", self._name, cause)

    def note_success(self) -> None:
        if self._failures >= LASTING_FAILURES:
            # Not on this thread: a signal handler may be waiting for it, having interrupted `logging`.
            with suppress(RuntimeError):
                background.start(lambda: _log.warning("%s: commits work again, and no step was lost.", self._name))
        self._failures = 0


class _InfoEvicted(Exception):
    """Another writer has evicted an info text that a commit points to, between its writing and its publishing."""


class Commit:
    """Writes full buffers out. It needs no lock of the store's handle, so it can run beside adds and samples.

    Attributes:
        buffers: The sealed buffers that it writes.
        edits: The staged edits that it publishes along with them.
        result: Once it has succeeded, the writer's new draft and the manifest.
        failed: Whether its last attempt failed.
    """

    def __init__(
        self,
        backend: Backend,
        draft: Draft,
        buffers: list[tuple[Buffer, tuple[int, ...]]],
        edits: tuple[StagedEdit, ...],
        publish: bool,
        troubles: Troubles,
    ):
        """`buffers` come with their part's open episodes. Without `publish` the rows are written and stay unseen."""
        self.buffers = tuple(buffer for buffer, _ in buffers)
        self.edits = edits
        self.result: tuple[Draft, Manifest] | None = None
        self.failed = False
        self._backend = backend
        self._draft = draft
        self._open_episodes = {buffer.part: episodes for buffer, episodes in buffers}
        self._publish = publish
        self._troubles = troubles
        self._lock = threading.Lock()
        self._written: Draft | None = None
        """The draft that includes the rows, once they are on the disk."""
        self._paused = False

    def start(self) -> None:
        """Make an attempt in the background. If it fails, the next add, flush or close tries again, and raises."""
        self._paused = False
        try:
            background.start(self._attempt)
        except RuntimeError:  # there is no thread to be had, so whoever next needs the commit runs it
            self.failed = True

    def run(self) -> tuple[Draft, Manifest]:
        """Finish the commit, waiting for a thread that is at it, and starting over where an attempt has failed."""
        with self._lock:
            return self._run()

    def pause(self) -> None:
        """Wait for an attempt that is under way, and call off one that has yet to begin."""
        with self._lock:
            self._paused = True

    def cancel(self) -> None:
        """Wait for an attempt that is under way, and make no more."""
        with self._lock:
            self.result = self._draft, Manifest()

    def leave_out(self, number: int) -> None:
        """Have a paused commit forget one of its parts."""
        self.buffers = tuple(buffer for buffer in self.buffers if buffer.part != number)
        self._draft = self._draft.without(number)
        if self._written:
            self._written = self._written.without(number)

    def _attempt(self) -> None:
        try:
            with self._lock:
                if not self._paused:
                    self._run()
        except Exception as error:
            self._troubles.note_failure(error)

    def _run(self) -> tuple[Draft, Manifest]:
        self.failed = False
        try:
            with disk.blaming(self._backend.path):
                while self.result is None:
                    self._written = self._written or self._write()
                    try:
                        self.result = self._written, self._finish(self._written)
                    except _InfoEvicted:
                        self._written = None
        finally:
            self.failed = self.result is None
        self._troubles.note_success()
        return self.result

    def _write(self) -> Draft:
        """Write the rows, and return the draft that includes them."""
        manifest = self._draft.apply(self._backend.read())
        draft = replace(
            self._draft,
            parts=dict(self._draft.parts),
            info_texts=dict(self._draft.info_texts),
            ticket=manifest.ticket + 1,
        )
        for buffer in self.buffers:
            part = replace(manifest.parts[buffer.part], open=self._open_episodes[buffer.part])
            if buffer.count:
                # Rows that stay unseen for a while cannot point back, since what they point to may be evicted by then.
                known_texts = draft.info_texts.get(part.number, {}) if self._publish else {}
                part, texts = write_buffer(self._backend, manifest, part, buffer, known_texts)
                draft.info_texts[part.number] = texts
                draft.episodes = max(draft.episodes, int(buffer.records[: buffer.runs, EPISODE].max()) + 1)
            draft.parts[part.number] = part
        if self._publish:
            self._backend.sync()
        return draft

    def _finish(self, draft: Draft) -> Manifest:
        if not self._publish:
            return draft.apply(self._backend.read())

        def change(manifest: Manifest) -> None:
            for buffer in self.buffers:
                published = manifest.parts[buffer.part]
                is_new = published.stop != draft.parts[buffer.part].stop
                starts = draft.info_texts.get(buffer.part, {}).values()
                if buffer.count and is_new and any(start < published.start["info"] for start in starts):
                    raise _InfoEvicted
            draft.apply(manifest)
            manifest.ticket += 1
            write_with_history(self._backend, manifest, self.edits)

        return edit(self._backend, change)
