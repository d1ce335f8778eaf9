"""The steps that a batch is built around, and the way to their neighbours."""

from typing import NamedTuple

import numpy as np

from diskreplay.sampling import addressing
from diskreplay.sampling.chains import Chains
from diskreplay.sampling.row_reader import RowReader
from diskreplay.storage import records as r
from diskreplay.storage.read.searching import search
from diskreplay.store.read.episode_index import EpisodeIndex

_HERE = np.zeros(1, np.int64)


class Neighbours(NamedTuple):
    """Steps around the anchors, each array as (anchors, steps)."""

    steps: np.ndarray
    """Their numbers in their episodes."""
    addresses: np.ndarray
    observations: np.ndarray
    """The addresses of their observations. A next observation is at the address after."""


class Bounds(NamedTuple):
    """The anchors' episodes."""

    places: np.ndarray
    first: np.ndarray
    """The first visible step."""
    last: np.ndarray
    """The last step that the sampler can return."""


class Anchors:
    """Located steps of one store, one for each item of a batch. Valid while the handle stays locked.

    Attributes:
        source: The position of their view in a `Mix`.
        chains: Set if windows run across episodes.
        id: Their ids.
        address: Their addresses.
        observation: The addresses of their observations.
        entry: Their rows of `_steps`, which hold the flags.
        episode: Their episodes' ids.
        step: Their numbers in those episodes, as stored: a trimmed episode starts at its `origin` in the index.
        expert: Their segments.
    """

    def __init__(
        self,
        reader: RowReader,
        index: EpisodeIndex,
        needs_next: bool,
        ids: np.ndarray,
        source: int,
        chains: Chains | None,
    ):
        self.chains = chains
        self.source = source
        self.reader = reader
        self.index = index
        self.id = ids
        self._needs_next = needs_next
        self._bounds: Bounds | None = None

        rows = reader.rows
        found = np.empty((addressing.FOUND_ROWS, len(ids)), np.int64)
        self.expert = np.empty(len(ids), bool)
        pointers = None if reader.maps_miss else rows.index_pointers()
        if pointers is None:
            self._locate_in_rounds(rows.packed_ids(ids, search), found)
        else:
            addressing.locate(rows.spans, pointers, rows.reordered, rows.packed_ids(ids, search), found, self.expert)
        self.address = found[addressing.ADDRESS]
        self.entry = found[addressing.ENTRY]
        self.observation = found[addressing.OBSERVATION]
        self.episode = found[addressing.EPISODE_ID]
        self.step = found[addressing.STEP_NUMBER]

    def bounds(self) -> Bounds:
        """Where the anchors' episodes start and end. Only this needs the table of episodes."""
        if self._bounds is None:
            self.index.sync()
            found = np.empty((3, len(self.id)), np.int64)
            addressing.find_episodes(self.index.episodes, self.index.size, self.episode, self._needs_next, found)
            self._bounds = Bounds(found[0], found[1], found[2])
        return self._bounds

    def around(self, centres: np.ndarray, offsets: np.ndarray) -> Neighbours:
        """The steps at these offsets from a centre in each anchor's episode. Beyond its ends, the edge repeats."""
        places, first, last = self.bounds()
        return self._walk(places, centres, offsets, first, last)

    def at(self, steps: np.ndarray, places: np.ndarray | None = None) -> Neighbours:
        """Any visible steps, given as (anchors, steps): of the anchors' episodes, or of those at `places`."""
        if places is None:
            places = self.bounds().places[:, None]
        places = np.broadcast_to(places, steps.shape).flatten()
        flat = steps.ravel()
        found = self._walk(places, flat, _HERE, flat, flat)
        return Neighbours(*(column.reshape(steps.shape) for column in found))

    def _locate_in_rounds(self, ids: np.ndarray, found: np.ndarray) -> None:
        """Ask for all the rows of an index array at once, since they come from the disk or from a URL."""
        reader = self.reader
        spans = reader.rows.spans
        addressing.find_spans(spans, ids, found)
        if reader.rows.reordered:
            addressing.reorder(spans, reader.fetch(r.ORDER, found[addressing.ADDRESS]), found)
        found[addressing.ENTRY] = reader.fetch(r.WORDS, found[addressing.ADDRESS])
        addressing.find_runs(spans, found)
        addressing.read_runs(spans, reader.fetch(r.RUNS, found[addressing.RUN_ADDRESS]), found, self.expert)

    def _walk(
        self, places: np.ndarray, centres: np.ndarray, offsets: np.ndarray, first: np.ndarray, last: np.ndarray
    ) -> Neighbours:
        index = self.index
        spans = self.reader.rows.spans_by_run
        found = np.empty((3, len(places), len(offsets)), np.int64)
        addressing.walk(spans, index.episodes, index.entries, places, centres, offsets, first, last, found)
        return Neighbours(found[0], found[1], found[2])


def ids_at(reader: RowReader, index: EpisodeIndex, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The ids of visible steps, given their episodes' places and their numbers there."""
    ids, addresses = addressing.find_ids(reader.rows.spans_by_run, index.episodes, index.entries, places, steps)
    if reader.rows.reordered:
        ids += reader.fetch(r.PLACE, addresses)
    return reader.rows.real_ids(ids, search)
