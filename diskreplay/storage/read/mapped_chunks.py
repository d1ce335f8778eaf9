"""Batches from chunks that cannot lie side by side: LZ4 shards, and raw chunks that do not end on a page.

Each chunk gets a map of its own, and one compiled loop copies or decodes every row straight into the batch.
"""

import os
from collections.abc import Sequence

import numpy as np

from diskreplay.errors import CorruptStore
from diskreplay.storage import threads
from diskreplay.storage.codecs.by_name import RAW
from diskreplay.storage.layout import Extent
from diskreplay.storage.read import mapping
from diskreplay.storage.read.array_reader import Placement
from diskreplay.storage.read.mapping import PAGE, Reservation
from diskreplay.storage.read.source import LocalFiles
from diskreplay.storage.zarr import shard

_CODECS = (RAW, "lz4")
"""Those that the loop can read."""


class ChunkMap:
    """The bytes of a file that hold one extent's rows."""

    def __init__(self, files: LocalFiles, extent: Extent, width: int):
        if extent.codec == RAW:
            start = extent.offset // PAGE * PAGE
            stop = extent.offset + (extent.present - extent.first) * width
        else:
            last_entry = extent.offset + (extent.present - 1 - extent.first) * shard.ENTRY.size
            entry = files.read(extent.path, last_entry, last_entry + shard.ENTRY.size)
            start = 0
            stop = max(shard.packet_range(entry, extent.path, width).stop, last_entry + shard.ENTRY.size)
        self.size = stop - start
        with files.opened_briefly(extent.path) as descriptor:
            if os.fstat(descriptor).st_size < stop:
                raise OSError("the chunk is short")
            self._memory = Reservation(self.size)
            self._memory.place(0, 0, self.size, descriptor, start)
        self.pointer = self._memory.address
        self.first_row_pointer = self.pointer + extent.offset - start
        """Where in memory the extent's first row is, or its index entry."""


class MappedChunks:
    """The chunks of one column at one moment."""

    def __init__(self, placements: Sequence[Placement], maps: dict[Extent, ChunkMap]):
        from diskreplay.storage.read import chunk_kernels  # here, so that only sampling loads Numba

        self.maps = maps
        self._read_rows = chunk_kernels.read_rows
        self._ranges_to_read = chunk_kernels.ranges_to_read
        table = [
            chunk_kernels.ChunkRow(
                start=start,
                stop=min(stop, extent.present + shift),
                origin=extent.first + shift,
                is_lz4=extent.codec != RAW,
                first_row_pointer=maps[extent].first_row_pointer,
                pointer=maps[extent].pointer,
                size=maps[extent].size,
            )
            for start, stop, shift, extent in placements
        ]
        self._table = np.array(table, np.int64).reshape(-1, len(chunk_kernels.ChunkRow._fields))

    def prefetch(self, addresses: np.ndarray, width: int) -> None:
        """Start the disk on these rows. It waits only for the index entries, which say where the packets are."""
        rising = np.sort(addresses).astype(np.int64, copy=False)
        for of_packets in False, True:
            mapping.prefetch_ranges(*self._ranges_to_read(self._table, rising, width, of_packets))

    def read_into(self, out: np.ndarray, addresses: np.ndarray) -> bool:
        """Fill a row of `out` for each address. Return False if that failed, as it does for a damaged packet."""
        addresses = np.ascontiguousarray(addresses, np.int64)
        order = addresses.argsort()
        content = out.reshape(len(addresses), -1).view(np.uint8)
        cores = threads.count_for(out.nbytes // 2)
        if cores == 1:
            return self._read_rows(self._table, addresses, order, content)
        results = []

        def read_portion(portion: np.ndarray) -> None:
            results.append(self._read_rows(self._table, addresses, portion, content))

        threads.share(read_portion, [(portion,) for portion in np.array_split(order, 2 * cores)], out.nbytes // 2)
        return all(results)


def map_chunks(
    files: LocalFiles, width: int, placements: Sequence[Placement], known: dict[Extent, ChunkMap]
) -> MappedChunks | None:
    """Map every extent that is not among the `known` ones. Return None if they cannot or should not all be mapped."""
    extents = [placement.extent for placement in placements]
    if not 0 < len(extents) <= mapping.MAX_MAPS // 4 or any(extent.codec not in _CODECS for extent in extents):
        return None
    size = sum(extent.size for extent in extents)
    if not mapping.fits_well_in_ram(size) or not mapping.can_spare_addresses(size):
        return None
    try:
        maps = {extent: known.get(extent) or ChunkMap(files, extent, width) for extent in extents}
    except (OSError, CorruptStore):  # reading the rows says what is wrong, if anything is
        return None
    return MappedChunks(placements, maps)
