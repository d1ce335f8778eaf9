"""What `derive` and `compact` share: they write for a long time, while the handle goes on recording and sampling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from diskreplay.errors import DiskReplayError, StorageError
from diskreplay.storage import disk
from diskreplay.storage.kinds import backend_for
from diskreplay.storage.manifest import Manifest, Part
from diskreplay.storage.messages import replaced
from diskreplay.store.handle import Handle
from diskreplay.store.write import background
from diskreplay.store.write.layer_rows import claim_group
from diskreplay.store.write.publishing import edit
from diskreplay.store.write.writer import Writer


class LongEdit:
    """A writer of its own, whose groups nobody sees until it publishes them.

    Attributes:
        backend: Its hold on the store's files.
        reader: A handle for it alone, which stays at one commit unless the rows of that one vanish.
    """

    def __init__(self, handle: Handle):
        self.backend = backend_for(handle.backend.path)
        self.reader = Handle(self.backend, writes=False)
        if self.reader.uid != handle.uid:
            raise replaced(handle.backend.path)
        self._undos = self.reader.rows.manifest.undos
        self._claimed: list[int] = []
        self._is_published = False

    def locked(self, job: Callable[[Manifest], None]) -> None:
        """Give `job` the latest manifest while nobody can publish. What it changes there is not kept."""

        def under_lock() -> None:
            with disk.blaming(self.backend.path), self.backend.lock():
                job(self.backend.read())

        background.uninterrupted(under_lock)

    def claim(self, number: int) -> bool:
        """Keep writers from a part. Call inside `locked`."""
        if self.backend.claim(number):
            self._claimed.append(number)
        return number in self._claimed

    def new_group(self) -> Part:
        self.locked(lambda manifest: self._claimed.append(claim_group(self.backend, manifest).number))
        return Part(self._claimed[-1], expert=False)

    def publish(self, change: Callable[[Manifest], None]) -> None:
        def change_and_release(manifest: Manifest) -> None:
            manifest.next_part = max([manifest.next_part, *(number + 1 for number in self._claimed)])
            if manifest.undos != self._undos:
                raise StorageError(f"{self.backend.path}: an undo or revert came between, so nothing changed. Redo it.")
            change(manifest)
            self._release()

        edit(self.backend, change_and_release)
        self._is_published = True

    def close(self) -> None:
        """Remove what it has written and not published. If that fails, the next writer does."""

        def clean_up(manifest: Manifest) -> None:
            self._release()
            self.backend.sweep(manifest)
            self.backend.publish(manifest)  # this writes the spare manifest again, which a claim has removed

        try:
            if self._claimed and not self._is_published:
                with suppress(DiskReplayError):
                    self.locked(clean_up)
        finally:
            self.reader.close()
            self.backend.close()

    def _release(self) -> None:
        for number in self._claimed:
            self.backend.release(number)


@contextmanager
def long_edit(handle: Handle) -> Iterator[LongEdit]:
    """Afterwards `handle` is at the latest commit."""
    with disk.blaming(handle.backend.path):
        job = LongEdit(handle)
        try:
            background.uninterrupted(lambda: job.backend.prepare(Manifest()))
        except BaseException:
            job.close()
            raise
    try:
        yield job
    finally:
        job.close()
    if handle.writer:
        handle.write(Writer.follow_fields)
