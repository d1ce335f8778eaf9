"""How the writers of a Zarr store keep out of each other's way.

    to publish      lock .lock.commit
    to import       lock .lock.import
    to own part N   make parts/N/.lock.<the writer's name on the roster>, which counts for as long as that writer lives

The last writer to leave removes the files, so a store at rest holds nothing that Zarr does not know.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from diskreplay.storage import disk
from diskreplay.storage.locks import FileLock
from diskreplay.storage.roster import PREFIX, Roster, displaced, is_present

COMMIT = PREFIX + "commit"
IMPORT = PREFIX + "import"
RESERVE = PREFIX + "reserve"
"""Holds a little space, for the manifest that frees a full disk."""


class Turn(FileLock):
    """A lock on a file that the last writer to leave may remove, even while somebody waits for it."""

    def __init__(self, path: Path, check: Callable[[], None] = lambda: None):
        """`check` is called once the lock is held, and may raise."""
        super().__init__(path)
        self._check = check

    def acquire(self) -> None:
        try:
            while not self._acquire_in_place():
                self.release()
                self.number = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            # Opening a folder makes NFS forget the names in it that another host has changed meanwhile.
            with disk.opened(self.path.parent):
                self._check()
        except BaseException:
            self.release()
            raise

    def _acquire_in_place(self) -> bool:
        try:
            super().acquire()
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.ENOENT):
                raise
            return False
        return self.is_in_place()


class WriterLocks:
    """One writer's locks on a store."""

    def __init__(self, path: Path):
        self._path = path
        self._roster = Roster(path, path)
        self._claims: set[int] = set()

    @property
    def has_joined(self) -> bool:
        return self._roster.has_entered

    def join(self) -> None:
        """Become one of the store's writers, unless there may be one whom locks cannot keep out."""
        try:
            with Turn(self._path / COMMIT):
                self._roster.enter()
            # A writer that left without seeing our entry may be removing the lock's file. A second turn waits for
            # that, and from then on our entry keeps the file in place.
            with Turn(self._path / COMMIT):
                self._roster.check_others()
        except BaseException:
            self.leave()
            raise

    def leave(self) -> None:
        """Give up every claim, and this writer's entry. It never waits and never fails."""
        for number in list(self._claims):
            self.release(number)
        if self.has_joined:
            with suppress(OSError):
                self._remove_files_if_last()
            self._roster.leave()

    def committing(self) -> Turn:
        """The lock under which the manifest changes."""
        self._roster.check_own()  # Before the turn as well, which would make a file in somebody else's store.
        return Turn(self._path / COMMIT, self._check_all)

    def importing(self) -> Turn:
        return Turn(self._path / IMPORT)

    def claim(self, number: int) -> bool:
        """Take a part whose folder exists, unless it has a writer. The caller is `committing`."""
        if self.is_claimed(number):
            return False
        for owner in self._owners(number):
            self._mark(number, owner).unlink(missing_ok=True)
        self._mark(number, self._roster.name).touch()
        self._claims.add(number)
        return True

    def release(self, number: int) -> None:
        if number in self._claims and self.has_joined:
            with suppress(OSError):  # If the mark stays, others take the part for ours until we leave.
                self._mark(number, self._roster.name).unlink()
        self._claims.discard(number)

    def is_claimed(self, number: int) -> bool:
        """Whether a writer that lives, or may live, has the part."""
        owners = self._owners(number)
        if self.has_joined:
            if number in self._claims:
                return True
            owners.discard(self._roster.name)
        return any(map(self._roster.may_live, owners))

    def check_claim(self, number: int) -> None:
        """Raise unless the part is still this writer's. Whoever takes a part removes the marks of others."""
        self._roster.check_own()
        if number not in self._claims or not is_present(self._mark(number, self._roster.name)):
            raise displaced(self._path)

    def _check_all(self) -> None:
        self._roster.check_own()
        for number in list(self._claims):
            self.check_claim(number)

    def _remove_files_if_last(self) -> None:
        # A writer that has been displaced has no right to the files.
        self._roster.check_own()
        turn = Turn(self._path / COMMIT)
        try:
            # Whoever has the turn is a writer too, and leaves later.
            if turn.try_acquire() and turn.is_in_place():
                self._roster.leave()
                if not self._roster.others():
                    for name in RESERVE, IMPORT, COMMIT:
                        (self._path / name).unlink(missing_ok=True)
        finally:
            turn.release()

    def _owners(self, number: int) -> set[str]:
        """The names on a part's marks. There is one at most, unless a writer was killed as it took the part."""
        try:
            names = os.listdir(self._folder(number))
        except FileNotFoundError:
            return set()
        return {name.removeprefix(PREFIX) for name in names if name.startswith(PREFIX)}

    def _folder(self, number: int) -> Path:
        return self._path / "parts" / str(number)

    def _mark(self, number: int, owner: str) -> Path:
        return self._folder(number) / (PREFIX + owner)
