"""From addresses to values: the one way that a sampler reads a field or an index array."""

from collections.abc import Iterable

import numpy as np

from diskreplay.sampling.copying import copy_rows
from diskreplay.sampling.decode_ahead import DecodeAhead
from diskreplay.storage import threads
from diskreplay.storage.images import resize_rows
from diskreplay.storage.manifest import Field
from diskreplay.storage.read.searching import search
from diskreplay.store.read.rows import Rows
from diskreplay.tree import Key

_PREFETCH_BYTES = 16 << 10
"""Asking the disk for one row costs the processor about as much as copying this many bytes."""


class RowReader:
    """Reads the committed and the staged rows of one store. Use inside `handle.read`."""

    def __init__(self, rows: Rows):
        self.rows = rows
        self.reads_miss = False
        """Whether reads have lately gone to the disk. Asking ahead for pages that are cached only costs time."""
        self.maps_miss = False
        """The same for mapped arrays alone, which tend to stay cached when big images no longer do."""
        self.orders: dict[Key, np.ndarray] = {}
        """In a mix: the vectors whose elements are in another order than the first store's. See `Join`."""
        self.resized: dict[Key | str, Field] = {}
        """The images that are read at another size than they are stored at."""
        self.ahead = DecodeAhead()

    def take(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        """Return a fresh array with a row for each address, however many axes those have."""
        row, width, _, _, pointers, is_plain = self.rows.bytes_of(key)
        if is_plain and key not in self.resized:
            content = np.empty(addresses.size * width, np.uint8)
            copy_rows(pointers, addresses.ravel(), content)
            return np.ndarray(addresses.shape + row.shape, row.dtype, content)
        if key in self.rows.edits.overlays:
            return self._take_edited(key, addresses)
        if key in self.resized or self.ahead.started:
            return self._take_images(key, addresses)
        return self._take_stored(key, addresses)

    def _take_edited(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        values = self.rows.read_edited(key, addresses, self._take_stored, in_order=False, search=search)
        if key not in self.resized:
            return values
        dtype, shape = self.resized[key]
        out = np.empty((addresses.size, *shape), dtype)
        resize_rows(values.reshape(-1, *values.shape[addresses.ndim :]), out, np.arange(len(out)))
        return out.reshape(addresses.shape + shape)

    def _take_stored(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        memory = self.rows.bytes_of(key)
        if memory.committed is None:
            values = self.rows.snapshot.columns[key].take(addresses, self.reads_miss)
        else:
            values = np.empty(addresses.shape + memory.row.shape, memory.row.dtype)
        if memory.committed is not None or len(memory.staged):
            copy_rows(memory.pointers, addresses.ravel(), values.reshape(-1).view(np.uint8))
        return values

    def fetch(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        """`take`, for an array whose pages have not been asked for along with the rest of the batch's."""
        if self.maps_miss:
            self.prefetch_mapped([(key, addresses)])
        return self.take(key, addresses)

    def is_mapped(self, key: Key | str) -> bool:
        return key not in self.resized and self.rows.bytes_of(key).committed is not None

    def is_slow_to_read(self, key: Key | str) -> bool:
        """Whether a field's rows take much longer to decode or resize than to copy."""
        column = self.rows.snapshot.columns.get(key)
        return column is not None and (key in self.resized or column.is_slow_to_decode)

    def decode_ahead(self, key: Key | str, addresses: np.ndarray) -> None:
        """If these rows are slow to read, start on the committed ones now, for a later `take` of the same addresses."""
        if self.is_slow_to_read(key) and key not in self.rows.edits.overlays:
            column = self.rows.snapshot.columns[key]
            shape = self.resized.get(key, column.row).shape
            self.ahead.start(column, addresses, column.reading(addresses, shape, self.reads_miss))

    def prefetch(self, reads: Iterable[tuple[Key | str, np.ndarray]]) -> None:
        """Start the disk on these rows, without waiting for it."""
        for key, addresses in reads:
            self.rows.snapshot.columns[key].prefetch_pages(addresses)

    def prefetch_mapped(self, reads: Iterable[tuple[Key | str, np.ndarray]]) -> None:
        """A map would fault its rows in one by one. `take` sees to the local arrays that are not mapped.

        Arrays at a URL are asked for here too, so that their requests are under way together.
        """
        columns = self.rows.snapshot.columns
        mapped = [read for read in reads if self.is_mapped(read[0]) or columns[read[0]].is_remote]
        work = sum(len(addresses) for _, addresses in mapped) * _PREFETCH_BYTES
        threads.share(self.prefetch, [([read],) for read in mapped], work)

    def _take_images(self, key: Key | str, addresses: np.ndarray) -> np.ndarray:
        """`take`, for rows that are resized or may have been decoded ahead."""
        row, _, _, staged, _, _ = self.rows.bytes_of(key)
        column = self.rows.snapshot.columns[key]
        shape = self.resized.get(key, row).shape
        flat = addresses.ravel()
        values = self.ahead.claim(column, flat)
        if values is None and key in self.resized:
            values = column.reading(flat, shape, self.reads_miss)()
        elif values is None:
            values = column.take(flat, self.reads_miss)

        positions = np.flatnonzero(flat < 0)
        if len(positions) and len(staged):
            images = staged.view(row.dtype).reshape(-1, *row.shape)[flat[positions]]
            if key in self.resized:
                resize_rows(images, values, positions)
            else:
                values[positions] = images
        return values.reshape(addresses.shape + shape)
