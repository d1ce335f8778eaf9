"""Addresses: one numbering of the rows of all parts, so that an array of a store reads as if it were a single one."""

from collections.abc import Iterable
from typing import NamedTuple

from diskreplay.storage.manifest import Part
from diskreplay.storage.read.mapping import PAGE

_LEAST_SPARE_ROWS = 1 << 18


class Region(NamedTuple):
    """Rows `start` to `stop` of a part are at their number plus `offset`."""

    offset: int
    start: int
    stop: int


class AddressLayout:
    """Gives the parts of one space their addresses, with room to grow. Address 0 belongs to none."""

    def __init__(self, space: str, parts: Iterable[Part]):
        self.space = space
        self.regions: dict[int, Region] = {}
        self.size = PAGE  # regions are multiples of PAGE rows, so they start on a page whatever a row's size
        for part in parts:
            start = part.start[space] // PAGE * PAGE
            stop = part.stop[space]
            if not part.sealed:
                stop += max(stop - start, _LEAST_SPARE_ROWS)
            stop += PAGE - stop % PAGE
            self.regions[part.number] = Region(self.size - start, start, stop)
            self.size += stop - start

    def fits(self, parts: dict[int, Part]) -> bool:
        """Whether it has an address for every row of these parts, and no others."""
        return parts.keys() == self.regions.keys() and all(
            region.start <= parts[number].start[self.space] and parts[number].stop[self.space] <= region.stop
            for number, region in self.regions.items()
        )
