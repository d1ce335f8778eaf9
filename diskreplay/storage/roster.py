"""Who is writing a store, on any host.

Each writer keeps an empty, locked file whose name says where it runs: its *entry*. A writer that joins makes its own
entry first and looks at the others next, so of two that come at once at least one sees the other. For each other
entry there are three cases:

- Its lock is held. That writer lives and our locks reach each other, so we can take turns.
- Its lock is free, and `hosts.has_ended` shows that the writer is gone. The entry is removed.
- Its lock is free, and that may only be because locks do not reach this host. The newcomer is refused.

The facts are in the names because a name appears whole on every file system, and takes no room on a full disk.
"""

import errno
import os
import re
import secrets
import shlex
from contextlib import suppress
from pathlib import Path

from diskreplay.errors import StorageError
from diskreplay.storage import disk, hosts
from diskreplay.storage.locks import FileLock, Lock, is_locked

PREFIX = ".lock."
"""Starts the name of every file that exists only for the sake of writers at work. No copy of a store needs them."""
PASSING_FILES = (PREFIX, *disk.LINGERING)
"""How the names start of files that are no part of a store: writers' locks, and removed files that are still open."""
TAKE_OVER = "DISKREPLAY_TAKE_OVER"
"""The environment variable by which the user vouches that writers whose locks look free have ended."""


class Roster:
    """The writers of one store, and this one's place among them."""

    def __init__(self, store: Path, folder: Path, prefix: str = PREFIX):
        """The entries lie in `folder`, and their names start with `prefix`."""
        self._store = store
        self._folder = folder
        self._prefix = prefix + "writer."
        self._entry: Lock | None = None
        self.name = ""
        """What this writer is called since it last entered."""

    @property
    def has_entered(self) -> bool:
        """False again in a forked child, which must leave its parent's entry alone."""
        return self._entry is not None and self._entry.is_open

    def enter(self) -> None:
        """Make this writer's entry. The caller keeps other writers away, or they could see it before it is locked."""
        self.name = ".".join([*hosts.identify(self._folder), secrets.token_hex(4)])
        self._entry = FileLock(self._path_of(self.name))
        self._entry.acquire()

    def check_others(self) -> None:
        """Remove the entries of writers that have ended. Raise if one may be at work beyond the reach of locks."""
        for name in self.others():
            entry = self._path_of(name)
            if is_locked(entry):
                continue
            if takes_over() or self._has_ended(name):
                entry.unlink(missing_ok=True)
            elif is_present(entry):  # Otherwise it has just closed.
                raise self._refusal(name)

    def check_own(self) -> None:
        """Raise if this writer's entry is gone, or is only a copy of it. Others then take the writer for dead."""
        if self._entry is None or not is_present(self._entry.path) or not self._entry.is_in_place():
            raise displaced(self._store)

    def others(self) -> list[str]:
        """The names of the other writers that have an entry, living or not."""
        entries = [entry for entry in os.listdir(self._folder) if entry.startswith(self._prefix)]
        names = [entry.removeprefix(self._prefix) for entry in entries]
        return [name for name in names if name != self.name and _process_of(name)]

    def others_elsewhere(self) -> list[str]:
        """Those of `others` that do not use the folder through this mount, and so do not share its lock."""
        here = hosts.identify(self._folder)
        names = []
        for name in self.others():
            other = _process_of(name)
            if other and (other.boot, other.device) != (here.boot, here.device):
                names.append(name)
        return names

    def may_live(self, name: str) -> bool:
        """Whether the writer of this name is alive, or cannot be shown to have ended."""
        entry = self._path_of(name)
        return is_locked(entry) or (is_present(entry) and not self._has_ended(name))

    def leave(self) -> None:
        """Remove this writer's entry. If that fails it is left as a crash would leave it."""
        if self._entry is not None and self._entry.is_open:
            with suppress(OSError):
                self._entry.path.unlink()
            self._entry.release()

    def _path_of(self, name: str) -> Path:
        return self._folder / (self._prefix + name)

    def _has_ended(self, name: str) -> bool:
        other = _process_of(name)
        return other is None or hosts.has_ended(other, hosts.identify(self._folder))

    def _refusal(self, name: str) -> StorageError:
        other = _process_of(name)
        assert other is not None
        return StorageError(
            f"{self._store} was opened for writing by process {other.pid} on host {other.host}, which may still be "
            "at work: this mount is not known to share its locks with that one. Write from that host only, or open "
            f'the store with mode "r". If that process has ended, run again with {TAKE_OVER}=1 in the environment, '
            f"or first run: rm {shlex.quote(str(self._path_of(name)))}"
        )


def takes_over() -> bool:
    return os.environ.get(TAKE_OVER) == "1"


def is_present(path: Path) -> bool:
    """Whether a file is there. NFS asks its server when a file is opened, but answers `stat` from a cache."""
    try:
        with disk.opened(path):
            return True
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise


def displaced(store: Path) -> StorageError:
    return StorageError(
        f"{store} was replaced or deleted while it was open, or a writer on another host has taken it over. "
        "Nothing more is written to it. Open it again."
    )


def _process_of(name: str) -> hosts.Process | None:
    """Read a writer's name. A file that only looks like an entry, such as an editor's backup of one, gives None."""
    *values, _ = name.split(".")
    if len(values) != len(hosts.Process._fields):
        return None
    process = hosts.Process(*values)
    return process if re.fullmatch(r"[0-9]{1,9}", process.pid) else None
