"""What a handle's reads see, and how the handle's own writer passes its changes on to them."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from diskreplay.errors import DiskReplayError
from diskreplay.storage import disk
from diskreplay.storage.backend import Backend
from diskreplay.storage.manifest import Manifest
from diskreplay.store.read.edits import StagedEdit
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.rows import Rows
from diskreplay.store.staging.buffer import Buffer

T = TypeVar("T")


class Posted(NamedTuple):
    """The store as the writer has left it."""

    manifest: Manifest | None
    """None if it has to be read from the disk."""
    buffers: tuple[Buffer, ...]
    edits: tuple[StagedEdit, ...]
    restarts: int
    """Goes up when steps that reads may have seen are gone, and all that was worked out from them is void."""


class ReadState:
    """A handle's `rows` and `index`.

    The writer never changes them itself, since a signal handler may call it in the middle of a read. It posts an
    update, which whoever holds the handle's lock takes in between two reads.
    """

    def __init__(self, backend: Backend):
        self.rows = Rows(backend)
        self.rows.load()
        self.index = EpisodeIndex(self.rows)
        self.posted = self.shown = Posted(self.rows.manifest, (), (), 0)
        self.in_use = False
        """Whether a read is under way. Only the thread that holds the handle's lock looks at this or sets it."""

    def post(self, manifest: Manifest | None, buffers: tuple[Buffer, ...], edits: tuple[StagedEdit, ...]) -> None:
        self.posted = Posted(manifest, buffers, edits, self.posted.restarts)

    def post_restart(self) -> None:
        """Have reads let go of every file, and start afresh from what is on the disk."""
        self.posted = Posted(None, (), (), self.posted.restarts + 1)

    def catch_up(self) -> None:
        """Take in what was posted. Call this with `in_use` set. If it is interrupted, the next call finishes it."""
        while self.posted is not self.shown:
            update = self.posted
            if update.restarts != self.shown.restarts:
                self.rows.reset()
                self.index.forget()
            if update.manifest is None:
                self.rows.loaded = False
            elif update.manifest is not self.shown.manifest:
                with disk.blaming(self.rows.backend.path):
                    self.rows.adopt(update.manifest)
            self.rows.buffers = update.buffers
            self.rows.stage_edits(update.edits)
            self.shown = update

    def catch_up_if_idle(self) -> None:
        """Catch up now, so that evicted files are let go of. If this fails, the next read does it or raises."""
        if not self.in_use:
            with suppress(DiskReplayError):
                self.using(self.catch_up)

    def using(self, job: Callable[[], T]) -> T:
        """Run `job`, which changes `rows`, with `in_use` set."""
        was_in_use = self.in_use
        try:
            self.in_use = True
            return job()
        finally:
            self.in_use = was_in_use
