"""The reading half of a back end: the latest manifest, and where in the files its rows lie."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from diskreplay.block import portions
from diskreplay.errors import CorruptStore, UnknownKey
from diskreplay.storage.layers import TAGS
from diskreplay.storage.layout import Extent
from diskreplay.storage.manifest import Manifest, Part
from diskreplay.storage.messages import replaced
from diskreplay.storage.read.array_reader import read_extent
from diskreplay.storage.read.source import ByteSource, LocalFiles
from diskreplay.storage.tags import as_opened, require_tag


class StoreReader(ABC):
    """Reads the files of one store. It takes no lock and changes nothing, so any thread or forked child may call it."""

    quiet_seconds = 0.0
    """No commit returns until it has been visible for this long, so a reader need not look for one more often."""
    is_remote = False
    """Whether it is at a URL, where each request takes so long that it pays to have many under way."""

    def __init__(self, path: Path):
        self.path = path
        self._uid: str | None = None
        self.tag: str | None = None
        """If this is set, it reads the store as that tag shows it."""
        self.tag_number: int | None = None
        """That of the tag which had the name when it was first read."""
        self._tagged: tuple[Part | None, Manifest] | None = None

    def read(self) -> Manifest:
        """Return the latest published manifest, unless the path has come to hold another store."""
        manifest = self._read()
        self._uid = self._uid or manifest.uid
        if manifest.uid != self._uid:
            raise replaced(self.path)
        return manifest if self.tag is None else self._at_tag(manifest)

    def _at_tag(self, latest: Manifest) -> Manifest:
        kept = latest
        if latest.tag is None:
            try:
                if self._tagged is None or self._tagged[0] != latest.layers.get(TAGS):
                    self._tagged = latest.layers.get(TAGS), require_tag(self, latest, self.tag)
            except CorruptStore:
                if self.is_current(latest):
                    raise
                return self.read()  # the list of tags has just been written anew
            kept = as_opened(self._tagged[1], latest)
            kept.stamp = latest.stamp
        self.tag_number = self.tag_number or kept.tags_made
        if kept.tags_made != self.tag_number:
            raise UnknownKey(f"{self.path}: the tag {self.tag!r} has been removed and made anew. Open it again.")
        return kept

    @abstractmethod
    def _read(self) -> Manifest: ...

    @abstractmethod
    def is_current(self, manifest: Manifest) -> bool:
        """Whether nothing was published after `manifest`. Called for every batch."""

    def poll(self) -> None:  # noqa: B027
        """Look for a later manifest, where that is too slow for `is_current` to do. It then tells the result."""

    def source_of(self, part_numbers: Collection[int], name: str) -> ByteSource | None:
        """Where the extents of these parts' array are to be read. None if they are files on a disk."""
        return None

    @property
    def mapped_from(self) -> Path:
        """Where on a disk those files lie."""
        return self.path

    def size(self) -> int | None:
        """For a store at a URL: the bytes in its files, if they can be listed."""
        return None

    def for_pickle(self) -> object:
        """What another process needs to open the store: its path, or a back end that pickles."""
        return str(self.path)

    @abstractmethod
    def extents(self, part: Part, name: str, rows: range) -> list[Extent]:
        """Return, in order, the extents that hold `rows`. Raise `CorruptStore` if one is missing or short."""

    def records(self, group: Part, name: str) -> Iterator[np.ndarray]:
        """Read all the records of runs or of stretches that a group keeps, a bounded number at a time."""
        for rows in portions(range(group.start["runs"], group.stop["runs"]), 1 << 16):
            yield self.read_rows(group, name, rows)

    def read_rows(self, part: Part, name: str, rows: range) -> np.ndarray:
        """Read a few committed rows of an array, without mapping it or keeping its files open."""
        row = part.arrays[name].row
        out = np.zeros((len(rows), *row.shape), row.dtype)
        files = LocalFiles(self.path, keep_open=False)
        for extent in self.extents(part, name, rows):
            first = max(rows.start, extent.first)
            stop = min(rows.stop, extent.stop)
            read_extent(files, extent, first, out[first - rows.start : stop - rows.start])
        return out
