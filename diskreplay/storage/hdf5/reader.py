"""Reading a store that is one HDF5 file, without libhdf5: the chunks of a dataset are just its rows."""

import os
from functools import cached_property
from pathlib import Path

from diskreplay.storage.hdf5.header import first_copy, read_state
from diskreplay.storage.layout import Extent
from diskreplay.storage.locks import Descriptor
from diskreplay.storage.manifest import Manifest, Part
from diskreplay.storage.messages import absent, damaged, foreign
from diskreplay.storage.read.mapping import is_on_network
from diskreplay.storage.read.source import VANISHED
from diskreplay.storage.reader import StoreReader

FileExtents = list[tuple[int, int, int]]
"""For each extent of an array: its first row, the first that it has no room for, and its offset in the file."""
Table = dict[str, FileExtents]


class Hdf5Reader(StoreReader):
    """The head of the file leads to the manifest and the extents."""

    def __init__(self, path: Path):
        super().__init__(path)
        self._name = str(path)

    def _read(self) -> Manifest:
        file = self._open()
        head, state, copy = read_state(file.number, self.path)
        manifest = Manifest.from_json(state["manifest"], self.path)
        manifest.stamp = os.fstat(file.number).st_ino, head.end, file, copy
        return manifest

    def is_current(self, manifest: Manifest) -> bool:
        inode, end, file, copy = manifest.stamp
        try:
            if self._is_on_network:
                file = Descriptor(self._name)  # Only opening it again shows what another host has written.
            status = os.stat(self._name)
            return status.st_ino == inode and status.st_size >= end and first_copy(file.number) == copy
        except OSError as error:
            if error.errno in VANISHED:
                return False
            raise

    def extents(self, part: Part, name: str, rows: range) -> list[Extent]:
        file = self._open()
        inode = os.fstat(file.number).st_ino
        table = self._table(file, part.number)
        found = extents_in(table, part, name, rows, self._name, inode)
        if rows and (not found or found[-1].present < rows.stop):
            raise damaged(self.path, f"lacks rows of parts/{part.number}/{name}")
        return found

    @cached_property
    def _is_on_network(self) -> bool:
        return is_on_network(self.path)

    def _open(self) -> Descriptor:
        if self.path.is_file():
            return Descriptor(self._name)
        if self.path.exists():
            raise foreign(self.path)
        raise absent(self.path)

    def _table(self, file: Descriptor, number: int) -> Table:
        """The extents of a part's arrays. A writer adds those that it has not committed yet."""
        return read_state(file.number, self.path)[1]["extents"].get(str(number), {})


def extents_in(table: Table, part: Part, name: str, rows: range, file: str, inode: int = 0) -> list[Extent]:
    """The extents that hold some of `rows`, by a part's table.

    An array of less than a chunk moves as it grows, so it counts as having the room of a whole one.
    """
    array = part.arrays[name]
    return [
        Extent(file, inode, offset, first, max(stop, array.chunk), stop, size=(stop - first) * array.row.nbytes)
        for first, stop, offset in table.get(name, [])
        if max(first, rows.start) < min(stop, rows.stop)
    ]
