"""Being the one writer of an HDF5 store's file."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from diskreplay.errors import StorageError
from diskreplay.storage import disk
from diskreplay.storage.locks import FileLock, Lock, is_locked
from diskreplay.storage.roster import PREFIX, Roster, displaced

_PATIENCE_SECONDS = 1.0
"""Our readers share the lock for an instant, to see whether the writer lives. One who keeps it is another program."""


class Owner:
    """Holds the lock that libhdf5 takes to write, so that it keeps out other programs as well.

    For hosts that the lock does not reach, the writer also has an entry on a roster, in the folder of the file.
    """

    def __init__(self, path: Path):
        self._path = path
        self._file: Lock | None = None
        self._roster: Roster | None = None
        self._name_is_durable = False

    @property
    def holds(self) -> bool:
        """False again in a forked child."""
        return self._file is not None and self._file.is_open

    def create(self, fill: Callable[[int], None]) -> None:
        """Unless the file is there, make it appear whole, as `fill` writes it."""
        if self._path.exists():
            return
        target = Path(os.path.realpath(self._path))
        missing = [folder for folder in target.parents if not folder.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            disk.sync_path(folder.parent)
        # There is no file to lock yet. The folder's lock keeps out this host, and the roster keeps out the others.
        roster = self._new_roster()
        with Lock(target.parent):
            try:
                roster.enter()
                roster.check_others()
                others = roster.others_elsewhere()  # one here can only be the writer of a file since deleted
                # Looking for the file last leaves no gap in which another could make it and leave unseen.
                if os.path.lexists(target):
                    return
                if others:
                    raise self._taken()
                with _draft_of(target) as draft:
                    with disk.opened(draft, os.O_CREAT) as descriptor:
                        fill(descriptor)
                    disk.replace(draft, target)
            finally:
                roster.leave()

    def take(self) -> int:
        """Become the writer, and return a descriptor for reading."""
        self._file = self._lock_file()
        self._roster = self._new_roster()
        try:
            try:
                self._roster.enter()
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EROFS):
                    raise
            self._roster.check_others()
        except BaseException:
            self.release()
            raise
        return self._file.number

    def may_be_taken(self) -> bool:
        """Whether some other process is the writer, or cannot be shown to have ended."""
        if is_locked(self._path):
            return True
        roster = self._new_roster()
        try:
            return any(roster.may_live(name) for name in roster.others())
        except (FileNotFoundError, PermissionError):  # A reader need not be allowed to list the folder.
            return False

    def descriptor(self) -> int:
        """Return a descriptor for writing. A file that is shared through a hard link is copied first."""
        if self._file is None or self._roster is None:
            raise StorageError(f'{self._path} is closed. Open it again with mode "a" to write.')
        if not self._file.is_in_place():
            raise displaced(self._path)
        if self._roster.has_entered:
            self._roster.check_own()
        status = os.fstat(self._file.number)
        if status.st_nlink > 1:
            shared = self._file
            self._name_is_durable = False
            self._file = self._private_copy(status.st_size)
            shared.release()
        if not self._name_is_durable:
            disk.sync_path(self._path.resolve().parent)
            self._name_is_durable = True
        return self._file.number

    def release(self) -> None:
        # The attributes are cleared last, so that after Ctrl-C another call finishes the job.
        if self._roster:
            self._roster.leave()
        if self._file:
            self._file.release()
        self._file = None

    def _lock_file(self) -> Lock:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            file = Lock(self._path, os.O_RDWR)
            if file.try_acquire() and file.is_in_place():
                return file
            file.release()
            if is_locked(self._path):
                raise self._taken()
            if time.monotonic() > deadline:
                raise StorageError(
                    f"{self._path} is locked by another HDF5 program that has it open. Close it there, "
                    "or open it there with h5py.File(path, locking=False)."
                )
            time.sleep(0.01)

    def _private_copy(self, size: int) -> Lock:
        """Put a copy of the file in its place, locked before anyone else can see it."""
        target = self._path.resolve()
        with _draft_of(target) as draft:
            disk.copy(target, draft, size, size)
            copy = FileLock(draft)
            copy.acquire()
            disk.replace(draft, target)
        copy.path = self._path
        return copy

    def _new_roster(self) -> Roster:
        """Many stores may share a folder, so the entries of each start with a digest of its name."""
        target = Path(os.path.realpath(self._path))
        digest = xxhash.xxh32_hexdigest(os.fsencode(target.name))
        return Roster(self._path, target.parent, f"{PREFIX}{digest}.")

    def _taken(self) -> StorageError:
        return StorageError(
            f"{self._path} is locked by another writer, and an HDF5 store has only one. Close that writer, "
            'open this with mode "r", or use a Zarr store, which takes many writers.'
        )


@contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    """The name is always the same, so what a crash leaves is removed by the next attempt."""
    draft = target.with_name(f".{target.name}.draft")
    disk.remove(draft)
    try:
        yield draft
    except BaseException:
        disk.remove(draft)
        raise
