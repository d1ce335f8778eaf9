"""Values that `derive` and `update` have laid over a field. Each source of them finds a row for a step's id."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from diskreplay.block import portions, ranges
from diskreplay.searching import NOWHERE, shift_table, shifted
from diskreplay.storage import layers
from diskreplay.storage.backend import Backend
from diskreplay.storage.layers import CHECK, COUNT, FIRST_ID, TARGET
from diskreplay.storage.manifest import TEXT, Field, Manifest, Part
from diskreplay.storage.messages import damaged
from diskreplay.storage.read.snapshot import Snapshot
from diskreplay.store.schema import STRINGS
from diskreplay.store.staging.staged_strings import StagedStrings

_VALUES = (layers.VALUES,)
_PAGE_BITS = 8
_RECORDS_AT_ONCE = 1 << 14
_BATCH_BYTES = 16 << 20
_STAGED_BYTES = 32 << 20
_STAGED_ROWS = 1 << 16


class Overlay(ABC):
    @abstractmethod
    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """The row that has each id's value, or a negative number."""

    @abstractmethod
    def read(self, rows: np.ndarray, in_order: bool) -> np.ndarray:
        """A fresh array of these rows. With `in_order` they are read as a scan reads, which loads no compiler."""

    def check(self, rows: np.ndarray) -> None:  # noqa: B027
        """Raise `CorruptStore` unless these rows match their checksums, if they have any."""

    @property
    @abstractmethod
    def revision(self) -> object:
        """Differs whenever its values do."""


class StagedValues(Overlay):
    """Updates of one field that wait for their commit."""

    def __init__(self, array: str, row: Field, least_rows: int):
        self._name = object()
        self.array = array
        self.count = 0
        self.strings = StagedStrings()
        size = max(least_rows, min(_STAGED_BYTES // row.nbytes, _STAGED_ROWS))
        self._ids = np.empty(size, np.int64)
        self._values = np.empty((size, *row.shape), TEXT if row.dtype == STRINGS else row.dtype)
        self._order = np.zeros(0, np.int64)
        """The rows by rising id, as of the last look."""

    @property
    def free_rows(self) -> int:
        return len(self._ids) - self.count

    @property
    def revision(self) -> object:
        return self._name, self.count

    def append(self, ids: np.ndarray, values: np.ndarray) -> None:
        stop = self.count + len(ids)
        self._ids[self.count : stop] = ids
        self._values[self.count : stop] = self.strings.rows_for(values) if values.dtype == STRINGS else values
        self.count = stop

    def latest(self) -> tuple[np.ndarray, np.ndarray]:
        """Each id once, in rising order, and the row of its last value."""
        ids, from_end = np.unique(self._ids[: self.count][::-1], return_index=True)
        return ids, self.count - 1 - from_end

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        if len(self._order) < self.count:
            # A stable sort is quick on what is sorted already, and leaves the last of an id's rows last.
            rows = np.append(self._order, np.arange(len(self._order), self.count))
            self._order = rows[self._ids[rows].argsort(kind="stable")]
        rows = self._order[self._ids[: self.count].searchsorted(ids, "right", self._order) - 1]
        return np.where(self._ids[rows] == ids, rows, -1)

    def read(self, rows: np.ndarray, in_order: bool) -> np.ndarray:
        return self._values.take(rows, 0)


class StoredValues(Overlay):
    """A layer of values. Its records are read when it is first used."""

    def __init__(self, backend: Backend, layer: Part, is_text: bool):
        row = layer.arrays[layers.VALUES].row
        self._row = Field(TEXT, row.shape) if is_text else row
        self._backend = backend
        self._snapshot = Snapshot(backend)
        self.move_to(layer)

    @property
    def revision(self) -> object:
        return self.layer.number, self.layer.start["runs"], self.layer.stop["runs"]

    def move_to(self, layer: Part) -> None:
        """Take in a later state of the same layer."""
        self._snapshot.move_to(Manifest(fields={_VALUES: self._row}, parts={layer.number: layer}))
        self.layer = layer
        self.column = self._snapshot.columns[_VALUES]
        self.offset = self._snapshot.offset("steps", layer.number)
        """What turns a row's number into its address in `column`."""
        self._all_records: np.ndarray | None = None

    def read(self, rows: np.ndarray, in_order: bool) -> np.ndarray:
        addresses = rows + self.offset
        return self.column.scan(addresses) if in_order else self.column.take(addresses)

    def check(self, rows: np.ndarray) -> None:
        if self._all_records is None:
            self._all_records = records_of(self._backend, self.layer)
        records = self._all_records[np.unique(self._all_records[:, TARGET].searchsorted(rows, "right") - 1)]
        for _ in checked_batches(self._backend, self.layer, records):
            pass


class DerivedValues(StoredValues):
    """Its stretches rise and never overlap, so they are searched as they are."""

    @cached_property
    def table(self) -> np.ndarray:
        """A `shift_table` from ids to rows."""
        records = records_of(self._backend, self.layer)
        return shift_table(records[:, FIRST_ID], records[:, COUNT], records[:, TARGET], NOWHERE)

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        return shifted(self.table, ids)


class UpdatedValues(StoredValues):
    """Its stretches come in any order, so each id's row is kept in a table: a page for each 256 neighbouring ids."""

    def __init__(self, backend: Backend, layer: Part, is_text: bool):
        super().__init__(backend, layer, is_text)
        self._start_over()

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        self._catch_up()
        rows = self._table[self._slots(ids >> _PAGE_BITS), ids % (1 << _PAGE_BITS)]
        return np.where(rows >= self.layer.start["steps"], rows, -1)

    def _start_over(self) -> None:
        self._pages = np.array([-1])
        self._page_slots = np.array([0])
        self._table = np.full((1, 1 << _PAGE_BITS), -1)
        """Slot 0 stays empty, for the ids that have no page."""
        self._first_record = self._next_record = self.layer.start["runs"]

    def _slots(self, pages: np.ndarray) -> np.ndarray:
        positions = self._pages.searchsorted(pages, "right") - 1
        return np.where(self._pages[positions] == pages, self._page_slots[positions], 0)

    def _catch_up(self) -> None:
        start = self.layer.start["runs"]
        stop = self.layer.stop["runs"]
        if self._next_record == stop:
            return
        # Once the layer has turned over, a new table lets go of the pages of evicted steps.
        if self._next_record < start or start - self._first_record > stop - start:
            self._start_over()
        try:
            for numbers in portions(range(self._next_record, stop), _RECORDS_AT_ONCE):
                self._take_in(records_of(self._backend, self.layer, numbers))
        except BaseException:
            self._start_over()
            raise
        self._next_record = stop

    def _take_in(self, records: np.ndarray) -> None:
        ids = ranges(records[:, FIRST_ID], records[:, COUNT])
        pages = ids >> _PAGE_BITS
        new_pages = np.unique(pages[self._slots(pages) == 0])
        if len(new_pages):
            used = len(self._pages)
            if used + len(new_pages) > len(self._table):
                more = np.full((len(new_pages) + used // 2, 1 << _PAGE_BITS), -1)
                self._table = np.concatenate([self._table[:used], more])
            positions = self._pages.searchsorted(new_pages)
            self._page_slots = np.insert(self._page_slots, positions, used + np.arange(len(new_pages)))
            self._pages = np.insert(self._pages, positions, new_pages)
        # Of repeated ids, NumPy assigns the last one last.
        self._table[self._slots(pages), ids % (1 << _PAGE_BITS)] = ranges(records[:, TARGET], records[:, COUNT])


class _Found(NamedTuple):
    """The rows of a result that come from one source."""

    positions: np.ndarray
    rows: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]


def read_through(
    overlays: list[Overlay], ids: np.ndarray, read_stored: Callable[[np.ndarray], np.ndarray], in_order: bool
) -> np.ndarray:
    """Give each id the value of the first overlay that has one. `read_stored` gets the positions of the others."""
    shares: list[_Found] = []
    left = np.arange(len(ids))
    for overlay in overlays:
        rows = overlay.rows_of(ids[left])
        found = rows >= 0
        if found.any():
            shares.append(_Found(left[found], rows[found], partial(overlay.read, in_order=in_order)))
            left = left[~found]
    if len(left) or not shares:
        shares.append(_Found(left, left, read_stored))

    # The largest share is read straight into the result, with its first row standing in for the others' rows.
    largest, *others = sorted(shares, key=lambda share: -len(share.rows))
    if not others:
        return largest.read(largest.rows)
    rows = np.full(len(ids), largest.rows[0])
    rows[largest.positions] = largest.rows
    values = largest.read(rows)
    for share in others:
        values[share.positions] = share.read(share.rows)
    return values


def check_through(overlays: list[Overlay], ids: np.ndarray) -> None:
    """Compare the values that `read_through` gives for these ids with their checksums."""
    for overlay in overlays:
        rows = overlay.rows_of(ids)
        if (rows >= 0).any():
            overlay.check(rows[rows >= 0])
            ids = ids[rows < 0]


def records_of(backend: Backend, layer: Part, numbers: range | None = None) -> np.ndarray:
    """The stretches of a layer of values that have these numbers, or all that it keeps."""
    numbers = numbers or range(layer.start["runs"], layer.stop["runs"])
    records = backend.read_rows(layer, layers.STRETCHES, numbers)
    if not _are_sound(records, layer):
        raise damaged(backend.path, f"has a damaged list of edited steps in parts/{layer.number}")
    return records


def checked_batches(backend: Backend, layer: Part, records: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield stretches with their values, a few at a time. They are checked, so that damage gets no new checksum."""
    most_rows = max(_BATCH_BYTES // layer.arrays[layers.VALUES].row.nbytes, 1)
    for batch in np.split(records, np.flatnonzero(np.diff(records[:, TARGET] // most_rows)) + 1):
        first = int(batch[0, TARGET])
        stop = int(batch[-1, TARGET] + batch[-1, COUNT])
        values = backend.read_rows(layer, layers.VALUES, range(first, stop))
        values = values[ranges(batch[:, TARGET] - first, batch[:, COUNT])]
        if (layers.stretch_sums(batch, values) != batch[:, CHECK]).any():
            raise damaged(backend.path, f"has edited values in parts/{layer.number} that fail their checksum")
        yield batch, values


def _are_sound(records: np.ndarray, layer: Part) -> bool:
    """Whether stretches fit their layer, and their rows follow one another."""
    return bool(fit_layer(records, layer).all() and (np.diff(records[:, TARGET]) == records[:-1, COUNT]).all())


def fit_layer(records: np.ndarray, layer: Part) -> np.ndarray:
    """Whether each stretch keeps within the rows and the ids of its layer."""
    counts = records[:, COUNT]
    sound = (counts > 0) & (counts <= layers.LONGEST_STRETCH)
    sound &= (records[:, FIRST_ID] >= 0) & (records[:, FIRST_ID] <= layer.lease - counts)
    sound &= (records[:, TARGET] >= layer.start["steps"]) & (records[:, TARGET] <= layer.stop["steps"] - counts)
    return sound
