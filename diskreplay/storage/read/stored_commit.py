"""One commit of a store, read by byte ranges from wherever the store is. storage/kinds.py finds the latest."""

import copy
import errno
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.errors import CorruptStore
from diskreplay.storage.codecs.by_name import RAW
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.layout import Extent
from diskreplay.storage.manifest import Manifest, Part, damaged_manifest
from diskreplay.storage.messages import damaged, without_remedy
from diskreplay.storage.read.array_reader import ArrayReader, Placement, read_extent
from diskreplay.storage.read.source import VANISHED, ByteSource
from diskreplay.storage.tags import as_opened, require_tag

_LARGEST_REQUEST = 8 << 20
_ExtentReader = Callable[[Extent, int, np.ndarray], None]
"""Fills an array with an extent's rows, from the given one on."""


class Finding(NamedTuple):
    """Something wrong with the rows of a part before `stop`. It stops mattering once they are evicted."""

    text: str
    part: int
    space: str
    stop: int

    def matters(self, manifest: Manifest) -> bool:
        return any(group.number == self.part and group.start[self.space] < self.stop for group in manifest.groups())


class StoredCommit(ABC):
    """A manifest, and the means to read the rows that it counts.

    A strict one raises `CorruptStore` for rows that it cannot read. A tolerant one gives zeros for them, and notes why
    in `findings`.
    """

    copied = False
    """Whether a copy published this commit, so that no writer has been here since."""

    def __init__(self, source: ByteSource, manifest: Manifest, stamp: bytes, tolerant: bool = False):
        self.source = source
        self.manifest = manifest
        self.stamp = stamp
        """Bytes that differ from one commit to the next: the root document, or the start of an HDF5 file."""
        self.tolerant = tolerant
        self.findings: dict[object, Finding] = {}
        """One for each file that is at fault, under its spelled-out name."""
        check_names(manifest.groups(), source.name)

    @abstractmethod
    def extents(self, part: Part, name: str, rows: range) -> list[Extent]:
        """The extents that should hold `rows`, in order. No file is looked at."""

    def evictable(self) -> list[str]:
        """The files that a writer may remove, those first that it will remove first."""
        return []

    def read(self, part: Part, name: str, rows: range) -> np.ndarray:
        """Read neighbouring rows of one of the part's arrays. Those that were never written are zeros.

        A tolerant commit also gives zeros for rows that the part has evicted.
        """
        array = part.arrays[name]
        out = np.zeros((len(rows), *array.row.shape), array.row.dtype)
        self._fill(out, part, name, rows, partial(read_extent, self.source), blank=0)
        return out

    read_rows = read

    @property
    def path(self) -> str:
        return self.source.name

    def at(self, tag: str | None) -> "StoredCommit":
        """The same files, as one of the commit's tags shows them."""
        return self if tag is None else self.showing(as_opened(require_tag(self, self.manifest, tag), self.manifest))

    def showing(self, manifest: Manifest) -> "StoredCommit":
        """The same files, as another of the store's manifests counts them."""
        other = copy.copy(self)
        other.manifest = manifest
        other.findings = {}
        check_names(manifest.groups(), self.source.name)
        return other

    def read_encoded(self, part: Part, name: str, rows: range) -> Encoded:
        """Like `read`, for an array with a lossy codec, and decoding nothing. In place of zeros come no frames."""
        array = part.arrays[name]

        def read_frames(extent: Extent, first: int, target: np.ndarray) -> None:
            reader = ArrayReader(self.source, array.row, [Placement(extent.first, extent.stop, 0, extent)])
            encoded = reader.read_encoded(np.arange(first, first + len(target)), array.codec)
            assert encoded is not None
            target[:] = encoded.frames

        frames = np.empty(len(rows), object)
        frames.fill(())
        self._fill(frames, part, name, rows, read_frames, blank=())
        return Encoded(array.codec, array.row, frames)

    def take(self, part: Part, name: str, rows: np.ndarray) -> np.ndarray:
        """Like `read`, for any rows in any order. Those that lie close together come in one request."""
        row = part.arrays[name].row
        out = np.zeros((len(rows), *row.shape), row.dtype)
        if not len(rows):
            return out
        order = np.argsort(rows, kind="stable")
        ranked = rows[order]
        is_far = np.diff(ranked) > 1 + self.source.gap_bytes // row.nbytes
        is_too_long = np.diff(ranked // max(1, _LARGEST_REQUEST // row.nbytes)) > 0

        def fill(positions: np.ndarray) -> None:
            wanted = rows[positions]
            first = int(wanted[0])
            out[positions] = self.read(part, name, range(first, int(wanted[-1]) + 1))[wanted - first]

        requests = np.split(order, np.flatnonzero(is_far | is_too_long) + 1)
        self.source.run(fill, [(positions,) for positions in requests], out.nbytes)
        return out

    def _fill(self, out: np.ndarray, part: Part, name: str, rows: range, read: _ExtentReader, blank: Any) -> None:
        """Call `read` for each extent's share of the stored `rows`. A row that is damaged is left `blank`."""
        array = part.arrays[name]
        kept = part.rows(array)
        lowest = kept.start if self.tolerant else array.first
        stored = range(max(rows.start, lowest), min(rows.stop, kept.stop))
        for extent in self.extents(part, name, stored):
            first = max(stored.start, extent.first)
            stop = min(stored.stop, extent.present)
            target = out[first - rows.start : stop - rows.start]
            if not self.tolerant:
                read(extent, first, target)
                continue
            file = self.source.spell(extent.path)
            try:
                with counting_as_damage(file):
                    read(extent, first, target)
            except CorruptStore as error:
                self.findings.setdefault(file, Finding(without_remedy(error), part.number, array.space, stop))
                if extent.codec != RAW:  # Compressed rows fail together, though most may be sound on their own.
                    target.fill(blank)
                    for number in range(len(target)):
                        with suppress(CorruptStore), counting_as_damage(file):
                            read(extent, first + number, target[number : number + 1])


def check_names(groups: Iterable[Part], store: str) -> None:
    """Their numbers and the names of their arrays become file names."""
    for part in groups:
        if type(part.number) is not int or not all(re.fullmatch(r"[\w-][\w.-]*", name) for name in part.arrays):
            raise damaged_manifest(store, "it has an invalid name")


@contextmanager
def counting_as_damage(file: str) -> Iterator[None]:
    """A missing file or a bad sector is damage. A missing permission is not, or repair would drop what is intact."""
    try:
        yield
    except OSError as error:
        if error.errno in VANISHED:
            raise damaged(file, "is missing") from None
        if error.errno == errno.EIO:
            raise damaged(file, f"cannot be read: {error.strerror}") from error
        raise
