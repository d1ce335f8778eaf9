"""From addresses to values: the one way that a sampler reads a field or an index array."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from diskreplay.compiling import in_place
from diskreplay.sampling.fetch.copying import COMMITTED_ROWS, STAGED_ROWS, copy_rows
from diskreplay.sampling.fetch.held_rows import HeldRows
from diskreplay.sampling.fetch.read_ahead import ReadAhead
from diskreplay.searching import shifted
from diskreplay.storage import threads
from diskreplay.storage.codecs.by_name import is_lossy
from diskreplay.storage.codecs.encoded import lossy_codec
from diskreplay.storage.codecs.settings import codecs_in_use
from diskreplay.storage.images import resize_rows
from diskreplay.storage.layout import WIDE
from diskreplay.storage.manifest import Field
from diskreplay.storage.read.column import Column
from diskreplay.storage.records import INDEX, PLACE, WORDS
from diskreplay.store.meaning import Meaning
from diskreplay.store.read.rows import Rows
from diskreplay.store.schema import holds_strings
from diskreplay.tree import Key

Reads = Iterable[tuple[Key | str, np.ndarray]]
"""Arrays, each with the flat addresses that are to be read from it."""

_PREFETCH_BYTES = 16 << 10
"""Asking the disk for one row costs the processor about as much as copying this many bytes."""


class RowReader:
    """Reads the committed and the staged rows of one store. Use inside `handle.read`.

    Rows that are mapped are copied by a kernel. All others are fetched and decoded by their `Column`.
    """

    def __init__(self, rows: Rows):
        self.rows = rows
        self.reads_miss = False
        """Whether reads have lately gone to the disk. Asking ahead for pages that are cached only costs time."""
        self.maps_miss = False
        """The same for mapped arrays alone, which tend to stay cached when big images no longer do."""
        self.rename: Mapping[str, str] = {}
        """What the store's `Source` in a mix renames."""
        self.stored_keys: dict[Key, Key] = {}
        """For each field, under the key that batches know it by, the key that the store has for it."""
        self.meaning = Meaning({}, {})
        """The store's fields and what they mean, under those keys too."""
        self.orders_of: Callable[[tuple[Key, ...]], dict[Key, np.ndarray]] = lambda keys: {}
        """In a mix: gives this store's `element_orders` for some fields."""
        self.resized: dict[Key | str, Field] = {}
        """The images that are read at another size than they are stored at."""
        self.wanted: list[Key | str] = []
        """The arrays that batches read."""
        self.step_bytes = 1.0
        """About how many bytes a step takes in those."""
        self.held: WeakKeyDictionary[Column, HeldRows] = WeakKeyDictionary()
        """Rows that a working set keeps here, since they are not mapped."""
        self.ahead = ReadAhead(rows.backend.is_remote)
        self._pointers: dict[Key | str, np.ndarray] = {}
        self._layout = -1
        self._requested: list[tuple[Column, np.ndarray]] = []

    def want(self, keys: Iterable[Key]) -> None:
        """Set `wanted` and `step_bytes`, for these fields."""
        manifest = self.rows.manifest
        codecs = codecs_in_use(manifest)
        fields = [self.stored_keys[key] for key in keys if key in self.stored_keys]
        self.wanted = [WORDS, *[PLACE] * self.rows.reordered, *fields]
        ratios = [lossy_codec(codecs[key]).usual_ratio if is_lossy(codecs[key]) else 1 for key in fields]
        sizes = [manifest.fields[key].nbytes / ratio for key, ratio in zip(fields, ratios, strict=True)]
        self.step_bytes = sum(sizes, float(INDEX[WORDS][1].nbytes))

    def field(self, key: Key) -> Field | None:
        """The stored row of the field that batches know by this key, if the store has it."""
        return self.rows.manifest.fields[self.stored_keys[key]] if key in self.stored_keys else None

    def pointers(self, key: Key | str) -> np.ndarray:
        """An array's, as copying.py describes them. They hold for as long as the layout of `rows` does."""
        rows = self.rows
        if self._layout != rows.layout:
            self._pointers = {}
            self._layout = rows.layout
        if key not in self._pointers:
            self._pointers[key] = pointers_to(rows.snapshot.columns[key], rows.staged_arrays.get(key))
        return self._pointers[key]

    def take(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        """Return a fresh array with a row for each of the flat addresses."""
        if key not in self.rows.edits.overlays:
            return self._take_stored(key, addresses, self.resized.get(key))
        values = self.rows.read_edited(key, addresses, self._take_stored, in_order=False)
        if key not in self.resized:
            return values
        resized = np.empty((len(values), *self.resized[key].shape), values.dtype)
        resize_rows(values, resized, np.arange(len(values)))
        return resized

    def fetch(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        """`take`, for addresses of any shape that have not been asked for along with the rest of a batch's."""
        flat = addresses.ravel()
        if self.maps_miss and self.is_copied(key):
            self.rows.snapshot.columns[key].prefetch_pages(flat)
        values = self.take(key, flat)
        return values if addresses.ndim == 1 else values.reshape(addresses.shape + values.shape[1:])

    def lined_up(self, key: Key, values: np.ndarray) -> np.ndarray:
        """A field's values with their elements where a mix has them, whether or not its batches have that field."""
        order = self.orders_of((key,)).get(key)
        return values if order is None else lined_up(values, order)

    def ids_at(self, addresses: np.ndarray) -> np.ndarray:
        """`Rows.ids_at`, in a kernel."""
        rows = self.rows
        if rows.reordered:
            addresses = addresses + self.fetch(PLACE, addresses)
        ids = addresses.copy()
        _shift(rows.ids_by_address, ids)
        return rows.real_ids(ids)

    def is_copied(self, key: Key | str) -> bool:
        """Whether its stored rows come from a map. Images that are not cached come quicker through system calls."""
        column = self.rows.snapshot.columns[key]
        is_cold_image = self.reads_miss and column.row.nbytes >= WIDE
        return column.mapped is not None and key not in self.resized and not is_cold_image

    def is_worth_a_thread(self, key: Key | str) -> bool:
        """Whether its rows take much longer to fetch, decode or resize than to copy."""
        column = self.rows.snapshot.columns[key]
        is_slow = column.is_remote or key in self.resized or column.is_slow_to_decode
        return is_slow and key not in self.rows.edits.overlays

    def request(self, reads: Reads) -> None:
        """For the batch at hand: ask for the rows of all its arrays, so that they do not wait for one another."""
        columns = self.rows.snapshot.columns
        for column, addresses in self._requested:  # a sum that stopped early has led its batch to other rows
            self.ahead.drop(column, addresses)
        self._requested = []
        mapped = []
        for key, addresses in reads:
            if columns[key].is_remote:
                self._start(key, addresses)
                self._requested.append((columns[key], addresses))
            elif self.maps_miss and self.is_copied(key):
                mapped.append((columns[key], addresses))
        threads.share(Column.prefetch_pages, mapped, sum(len(addresses) for _, addresses in mapped) * _PREFETCH_BYTES)

    def read_ahead(self, reads: Reads) -> None:
        """For a later batch: have threads read what is slow, and start the disk on the rest."""
        for key, addresses in reads:
            if self.is_worth_a_thread(key):
                self._start(key, addresses)
            elif self.reads_miss:
                self.ahead.run(self.rows.snapshot.columns[key].prefetching(addresses))

    def _start(self, key: Key | str, addresses: np.ndarray) -> None:
        column = self.rows.snapshot.columns[key]
        if key not in self.rows.edits.overlays and column not in self.held:
            shape = self.resized.get(key, column.row).shape
            self.ahead.start(column, addresses, column.reading(addresses, shape, self.reads_miss))

    def _take_stored(self, key: Key | str, addresses: np.ndarray, resized: Field | None = None) -> np.ndarray:
        column = self.rows.snapshot.columns[key]
        pointers = self.pointers(key)
        row = column.row
        if resized is None and pointers[COMMITTED_ROWS] and not (self.reads_miss and row.nbytes >= WIDE):
            content = np.empty(len(addresses) * row.nbytes, np.uint8)
            copy_rows(pointers, addresses, np.empty_like(addresses), content)
            return np.ndarray((len(addresses), *row.shape), row.dtype, content)

        values = self.ahead.claim(column, addresses) if self.ahead.started else None
        if values is None and resized is None and self.held and column in self.held:
            values = self.held[column].take(addresses, partial(column.take, cold=True))
        elif values is None and resized is None:
            values = column.take(addresses, self.reads_miss)
        elif values is None:
            values = column.reading(addresses, resized.shape, self.reads_miss)()  # type: ignore[union-attr]
        if pointers[STAGED_ROWS] and len(positions := np.flatnonzero(addresses < 0)):
            staged = self.rows.staged_arrays[key][addresses[positions]]
            if resized is None:
                values[positions] = staged
            else:
                resize_rows(staged, values, positions)
        return values


def lined_up(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Pad the vectors on the last axis to the length of `order`, and take their elements in that order."""
    padded = np.full((*values.shape[:-1], len(order)), "" if holds_strings(values.dtype) else 0, values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded.take(order, -1)


def pointers_to(column: Column, staged: np.ndarray | None) -> np.ndarray:
    pointers = [column.row.nbytes]
    for array in column.mapped, staged:
        pointers += [0, 0] if array is None else [array.ctypes.data, len(array)]
    return np.array(pointers, np.int64)


@in_place
def _shift(table: np.ndarray, numbers: np.ndarray) -> None:
    for row in range(len(numbers)):
        numbers[row] = shifted(table, numbers[row])
