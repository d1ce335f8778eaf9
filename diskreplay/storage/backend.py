"""The writing half of a back end. With `StoreReader`, it is all that a kind of store must provide."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar

import numpy as np

from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.held_chunks import Ranges
from diskreplay.storage.inspection import Inspection
from diskreplay.storage.layout import plan_array
from diskreplay.storage.manifest import Field, Manifest, Part, PartArray
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.reader import StoreReader

CHUNK_BYTES = 64 << 20
ALIGNMENT = 16 << 10
"""Chunks of narrow rows are a multiple of this, the larger of the common page sizes, so that they map side by side."""


class Backend(StoreReader):
    """The files of one store.

    One thread at a time calls the methods that write. `is_claimed` and the methods of `StoreReader` may be called
    meanwhile from another, and from a forked child. Callers ask what a back end can do, and never which class it is.
    """

    kind: ClassVar[str]
    """The name of the format, for people to read."""
    manifest_file: ClassVar[str]
    """The file that every commit changes, by its name below the store. It is "" for a store that is one file."""
    single_writer = False
    """Whether a second writer is refused while one has the store open."""
    evicts = True
    """Whether `capacity` and `clear` are on offer."""
    has_codecs = True
    """Whether rows can be stored with a codec. If not, `plan` and `write` are given only raw ones."""
    is_editable = True
    """Whether edits in place and `compact` are on offer."""
    chunk_bytes = CHUNK_BYTES

    @staticmethod
    def find_commit(source: ByteSource) -> StoredCommit | None:
        """Return the latest commit of a store of this kind, on a disk or at a URL. None if there is no manifest."""
        raise NotImplementedError  # Only the classes in the registry are asked.

    @staticmethod
    def is_unfinished_copy(source: ByteSource) -> bool:
        """Whether a copy has begun to make a store of this kind there."""
        return False

    @abstractmethod
    def prepare(self, manifest: Manifest) -> None:
        """Become a writer until `close`. If there is no store yet, make an empty one with this manifest, atomically.

        Raises:
            StorageError: Another writer may be at work, and the two could not take turns.
        """

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Keep other writers from publishing. Held around `publish`, `claim`, `evict`, `tidy` and `sweep`."""

    @abstractmethod
    def exclusive(self) -> AbstractContextManager[None]:
        """Keep all writers out while the store's files are replaced. It needs neither `prepare` nor a sound store.

        Raises:
            StorageError: A writer is at work, or may be.
        """

    def inspect(self) -> Inspection:
        """Look over files that may be damaged, without reading their rows. Writers may go on meanwhile.

        Raises:
            CorruptStore: Both the manifest and its spare are lost.
        """
        raise NotImplementedError

    def stored_commit(self, manifest: Manifest) -> StoredCommit:
        """Return a strict reader of the rows that one of this store's manifests counts."""
        raise NotImplementedError  # Only a store that is editable is asked.

    def replace_with(self, draft: Path) -> None:
        """Atomically and durably make this store hold what `draft`, a closed store of the same kind, does.

        The caller is inside `exclusive`. The draft's part numbers go on from this store's.
        """
        raise NotImplementedError

    def importing(self) -> AbstractContextManager[None]:
        """Keep other writers, if there can be any, from importing: each has to know what the last one brought in."""
        return nullcontext()

    @abstractmethod
    def publish(self, manifest: Manifest) -> None:
        """Make `manifest` the latest, atomically and durably, and set its stamp."""

    @abstractmethod
    def claim(self, number: int) -> bool:
        """Become the writer of a part, which may be new, until `release` or death. False if it has one."""

    @abstractmethod
    def release(self, number: int) -> None:
        """Give up the claim on a part, if this writer has it."""

    @abstractmethod
    def is_claimed(self, number: int) -> bool:
        """Whether a writer has the part: this one, another that lives, or one that cannot be shown to have ended."""

    def is_abandoned(self, part: Part) -> bool:
        """Whether the manifest has the part down as being written, though its writer has certainly let go of it."""
        return part.writing and not self.is_claimed(part.number)

    def plan(self, part: Part, space: str, row: Field, capacity: int | None, codec: str = "raw") -> PartArray:
        """Lay out a new array of `part`."""
        return plan_array(part, space, row, capacity, min(CHUNK_BYTES, self.chunk_bytes), ALIGNMENT)

    @abstractmethod
    def write(self, part: Part, name: str, first: int, rows: np.ndarray | Encoded) -> None:
        """Write contiguous `rows` past the committed ones. After a failure the same write comes again."""

    @abstractmethod
    def sync(self) -> None:
        """Make everything written so far durable."""

    @abstractmethod
    def evict(self, number: int, kept: dict[str, Ranges]) -> None:
        """Free the other chunks of these arrays of a group, which a published manifest no longer keeps."""

    @abstractmethod
    def tidy(self, part: Part) -> None:
        """Durably make a claimed part just what `part` says: no uncommitted leftovers, and plain to other readers."""

    @abstractmethod
    def sweep(self, manifest: Manifest) -> None:
        """Remove the parts that `manifest` neither lists nor holds, and that nobody has claimed."""

    @abstractmethod
    def close(self) -> None:
        """Give up every claim and descriptor. It commits nothing, waits for nobody and does not fail."""

    def can_graft(self, source: StoreReader) -> bool:
        """Whether `graft` can take parts from that store."""
        return False

    def has_more_than(self, part: Part) -> bool:
        """Whether the files of an idle group have rows past these, or other arrays."""
        return False

    def graft(self, source: StoreReader, part: Part, number: int, only: dict[str, Ranges] | None = None) -> None:
        """Make the claimed, empty group `number` hold the rows of `part`, or `only` some chunks of them."""
        raise NotImplementedError
