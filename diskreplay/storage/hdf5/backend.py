"""Writing a store that is one HDF5 file, without libhdf5."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.storage import disk
from diskreplay.storage.backend import ALIGNMENT, Backend
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.hdf5.commit import Hdf5Commit
from diskreplay.storage.hdf5.header import CURRENT, FIRST, Head, Slots, read_state
from diskreplay.storage.hdf5.inspection import inspect
from diskreplay.storage.hdf5.objects import Objects
from diskreplay.storage.hdf5.reader import FileExtents, Hdf5Reader, Table
from diskreplay.storage.hdf5.writer_lock import Owner
from diskreplay.storage.held_chunks import Ranges
from diskreplay.storage.inspection import Inspection
from diskreplay.storage.locks import Descriptor
from diskreplay.storage.manifest import Manifest, Part, PartArray
from diskreplay.storage.read.source import ByteSource

_GROWTH = 16
"""An array grows by at least its size divided by this, so a terabyte needs some 200 extents, and as many maps."""
_SUPERBLOCK = 0
"""Where in the file libhdf5 starts to read."""


@dataclass
class _Claim:
    """A part's space in the file, with that of rows which are not yet committed."""

    table: Table
    end: int = 0


class Hdf5File(Hdf5Reader, Backend):
    """One writer at a time, which only ever takes space at the end of the file."""

    kind = "hdf5"
    manifest_file = ""
    single_writer = True
    evicts = False
    has_codecs = False
    is_editable = False
    chunk_bytes = 1 << 20

    def __init__(self, path: Path):
        super().__init__(path)
        self._owner = Owner(path)
        self._claims: dict[int, _Claim] = {}

    @staticmethod
    def find_commit(source: ByteSource) -> Hdf5Commit | None:
        return Hdf5Commit.find(source)

    def prepare(self, manifest: Manifest) -> None:
        self._owner.create(lambda descriptor: self._commit(descriptor, Head(), manifest, {}))
        self.read()  # No lock is taken on a file of other data.
        descriptor = self._owner.take()
        if self._head(descriptor).objects.read(descriptor) is None:
            raise InvalidInput(
                f"{self.path} has HDF5 metadata that another program changed, or that is damaged. It can be read, but "
                f"appending would discard the changes. Append to a copy: diskreplay convert {self.path} NEW"
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """There is no other writer to keep out, but there may be an interrupted commit to finish."""
        descriptor = self._owner.descriptor()
        for place, content in self._head(descriptor).places().items():
            if os.pread(descriptor, len(content), place) != content:
                disk.sync(descriptor)
                disk.write(descriptor, content, place)
                disk.sync(descriptor)
        yield

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        owner = Owner(self.path)
        try:
            owner.take()
            yield
        finally:
            owner.release()

    def inspect(self) -> Inspection:
        file = self._open()
        return inspect(self.path, file.number, self._owner.may_be_taken)

    def replace_with(self, draft: Path) -> None:
        target = self.path.resolve()
        disk.replace(draft, target)
        disk.sync_path(target.parent)

    def publish(self, manifest: Manifest) -> None:
        descriptor = self._owner.descriptor()
        head, state, _ = read_state(descriptor, self.path)
        published_stops = {entry["number"]: entry["stop"] for entry in state["manifest"]["parts"]}
        tables = {number: state["extents"].get(str(number), {}) for number in manifest.parts}
        for number, claim in self._claims.items():
            part = manifest.parts.get(number)
            # The space of an open transaction stays out of the table, since its part has no new rows yet.
            if part and part.stop != published_stops.get(number):
                tables[number] = {name: claim.table[name] for name in part.arrays}
                head = head._replace(end=max(head.end, claim.end))
        self._commit(descriptor, head, manifest, tables)
        manifest.stamp = self.read().stamp

    def claim(self, number: int) -> bool:
        if number in self._claims:
            return False
        self._claims[number] = _Claim(self._table(self._open(), number))
        return True

    def release(self, number: int) -> None:
        self._claims.pop(number, None)

    def is_claimed(self, number: int) -> bool:
        if self._owner.holds:
            return number in self._claims
        return self._owner.may_be_taken()

    def write(self, part: Part, name: str, first: int, rows: np.ndarray | Encoded) -> None:
        assert not isinstance(rows, Encoded)
        descriptor = self._owner.descriptor()
        array = part.arrays[name]
        claim = self._claims[part.number]
        needed = first + len(rows)
        extents = claim.table.get(name, [])
        if _room(extents) < needed:
            claim.end, claim.table[name] = self._grow(descriptor, array, extents, needed)
        for extent_first, extent_stop, offset in claim.table[name]:
            start = max(first, extent_first)
            stop = min(needed, extent_stop)
            if start < stop:
                content = rows[start - first : stop - first].reshape(-1).view(np.uint8).data
                disk.write(descriptor, content, offset + (start - extent_first) * array.row.nbytes)

    def sync(self) -> None:
        disk.sync(self._owner.descriptor())

    def evict(self, number: int, kept: dict[str, Ranges]) -> None:
        raise AssertionError("an HDF5 store has no capacity")

    def tidy(self, part: Part) -> None:
        """The datasets are brought up to date later, by the first manifest in which no part is being written."""
        self._trim(self._owner.descriptor())

    def sweep(self, manifest: Manifest) -> None:
        self._trim(self._owner.descriptor())

    def close(self) -> None:
        self._claims = {}
        self._owner.release()

    def _table(self, file: Descriptor, number: int) -> Table:
        claim = self._claims.get(number)
        if claim and self._owner.holds:
            return claim.table
        return super()._table(file, number)

    def _head(self, descriptor: int) -> Head:
        return read_state(descriptor, self.path)[0]

    def _trim(self, descriptor: int, end: int | None = None) -> int:
        """Cut off what failed writes left past `end` and the claims, so that new space holds zeros. Return the size."""
        end = end or self._head(descriptor).end
        end = max([end, *(claim.end for claim in self._claims.values())])
        if os.fstat(descriptor).st_size > end:
            disk.resize(descriptor, end)
        return end

    def _allocate(self, descriptor: int, size: int, end: int | None = None) -> tuple[int, int]:
        """Add at least `size` zero bytes to the file, starting on a page. Return their offset and its new size."""
        offset = _round_up(self._trim(descriptor, end), ALIGNMENT)
        new_end = offset + _round_up(size, ALIGNMENT)
        disk.resize(descriptor, new_end)
        return offset, new_end

    def _grow(self, descriptor: int, array: PartArray, extents: FileExtents, needed: int) -> tuple[int, FileExtents]:
        """Make room for the rows before `needed`. Return the new size of the file and the array's new extents.

        Extents are whole chunks, with one exception that keeps small stores small: an array of less than a chunk has
        one short extent, and moves when it outgrows it. The old place stays as it is, for readers who have it mapped.
        """
        row_bytes = array.row.nbytes
        room = _room(extents)
        if room >= array.chunk:
            least_growth = (room - extents[0][0]) // _GROWTH
            stop = _round_up(max(needed, room + least_growth), array.chunk)
            offset, end = self._allocate(descriptor, (stop - room) * row_bytes)
            return end, [*extents, (room, stop, offset)]

        first = array.first // array.chunk * array.chunk
        stop = _round_up(max(needed, 2 * room) * row_bytes, ALIGNMENT) // row_bytes
        if stop >= array.chunk:
            stop = _round_up(needed, array.chunk)
        offset, end = self._allocate(descriptor, (stop - first) * row_bytes)
        if extents:
            old_offset = extents[0][2]
            disk.write(descriptor, os.pread(descriptor, room * row_bytes, old_offset), offset)
            disk.sync(descriptor)  # A commit that is tried again would not repeat the copy.
        return end, [(first, stop, offset)]

    def _commit(self, descriptor: int, head: Head, manifest: Manifest, tables: dict[int, Table]) -> None:
        """Fill spare places, then point to them: first the head's two copies, one after the other, then HDF5."""
        is_idle = not any(part.writing for part in manifest.parts.values())
        head = head._replace(serial=head.serial + 1, current=is_idle)
        head = self._write_state(descriptor, head, manifest, tables)
        if is_idle:
            head = self._write_objects(descriptor, head, manifest, tables)
        disk.sync(descriptor)
        for place, content in head.places().items():
            disk.write(descriptor, content, place)
            if place == FIRST or (place == _SUPERBLOCK and is_idle):
                disk.sync(descriptor)

    def _write_state(self, descriptor: int, head: Head, manifest: Manifest, tables: dict[int, Table]) -> Head:
        """Write what our own readers need into its spare place, and return a head that points there."""
        content = json.dumps({"manifest": manifest.to_json(), "extents": tables}).encode()
        slots = head.state
        if len(content) > slots.spare_room:
            head, slots = self._enlarge(descriptor, head, slots, len(content))
        disk.write(descriptor, content, slots.spare_offset)
        return head._replace(state=slots.swapped(content))

    def _write_objects(self, descriptor: int, head: Head, manifest: Manifest, tables: dict[int, Table]) -> Head:
        """Write what libhdf5 needs into its spare place, and return a head that points there."""
        slots = head.objects
        root, content = _describe(manifest, tables, slots.spare_offset)
        if len(content) > slots.spare_room:
            head, slots = self._enlarge(descriptor, head, slots, len(content))
            root, content = _describe(manifest, tables, slots.spare_offset)  # Objects hold their own addresses.
        disk.write(descriptor, content, slots.spare_offset)
        return head._replace(root=root, objects=slots.swapped(content))

    def _enlarge(self, descriptor: int, head: Head, slots: Slots, size: int) -> tuple[Head, Slots]:
        """Give `slots` a new spare place at the end of the file, with room to grow."""
        offset, end = self._allocate(descriptor, size * 3 // 2, head.end)
        return head._replace(end=end), slots._replace(spare_offset=offset, spare_room=end - offset)


def as_closed(commit: Hdf5Commit, manifest: Manifest) -> tuple[Head, dict[int, bytes]]:
    """For a copy of a store that is being written: a head that shows `manifest` to all readers, and bytes by offset.

    The manifest is the commit's, with no part being written. Its documents go after the end of the file.
    """
    tables = {number: commit.tables[str(number)] for number in manifest.parts}
    state = json.dumps({"manifest": manifest.to_json(), "extents": tables}).encode()
    state_slots = Slots(spare_offset=commit.head.end, spare_room=_round_up(len(state), ALIGNMENT)).swapped(state)
    offset = state_slots.offset + state_slots.room
    root, objects = _describe(manifest, tables, offset)
    slots = Slots(spare_offset=offset, spare_room=_round_up(len(objects), ALIGNMENT)).swapped(objects)
    head = commit.head._replace(end=offset + slots.room, root=root, current=True, state=state_slots, objects=slots)
    return head, head.places() | {state_slots.offset: state, offset: objects}


def _describe(manifest: Manifest, tables: dict[int, Table], offset: int) -> tuple[int, bytes]:
    """Return the address of the root group, and the HDF5 objects to be put at `offset`."""
    objects = Objects(offset)
    parts = {}
    for number, part in manifest.parts.items():
        datasets = {}
        for name, array in part.arrays.items():
            datasets[name] = _add_dataset(objects, array, part.stop[array.space], tables[number][name])
        parts[str(number)] = objects.group(datasets)
    text = objects.text(json.dumps(manifest.to_json()).encode())
    root = objects.group({"current": objects.flag(CURRENT), "manifest": text, "parts": objects.group(parts)})
    return root, bytes(objects.content)


def _add_dataset(objects: Objects, array: PartArray, length: int, extents: FileExtents) -> int:
    """Show the first `length` rows of `extents` as a chunked dataset, and return its address."""
    extent_firsts, _, extent_offsets = np.array(extents).T
    chunk_firsts = np.arange(extent_firsts[0], length, array.chunk)
    extent_of_chunk = extent_firsts.searchsorted(chunk_firsts, "right") - 1
    rows_into_extent = chunk_firsts - extent_firsts[extent_of_chunk]
    addresses = extent_offsets[extent_of_chunk] + rows_into_extent * array.row.nbytes
    return objects.array(array.row, length, min(array.chunk, length), chunk_firsts, addresses)


def _room(extents: FileExtents) -> int:
    """The first row that `extents` have no room for."""
    return extents[-1][1] if extents else 0


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
