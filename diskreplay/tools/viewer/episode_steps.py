"""Read an episode's steps by numbers that stay true while a ring evicts its head.

An episode goes by its id, since a ring or an edit shifts positions. Its steps count from its start, evicted or not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from diskreplay.block import Block
from diskreplay.errors import InvalidInput, UnknownKey
from diskreplay.store.read.scan import scan
from diskreplay.store.view import View, handle_of
from diskreplay.tools.flags.reading import BATCH_BYTES, step_bytes
from diskreplay.tree import Key

_MOST_STEPS = 1 << 17


class Outdated(InvalidInput):
    """The store has changed since the page showed what a request is about."""


class Gone(UnknownKey):
    """An episode has been deleted or evicted."""


@dataclass(frozen=True)
class StoredSteps:
    """The steps that an episode has."""

    first: int
    stop: int
    version: str
    """It changes whenever a step's number may come to stand for other values: by a trim, or by an edit of a field."""


class EpisodeSteps:
    """One episode. With a `version`, it refuses to be read once it has another."""

    def __init__(self, view: View, episode: int, version: str | None = None):
        self.view = view
        self.episode = episode
        self._version = version
        self._handle = handle_of(view)

    def extent(self) -> StoredSteps:
        return self._handle.read(self._find)[2]

    def read(self, keys: Sequence[Key], start: int, stop: int) -> tuple[int, Block | None]:
        """Return the first step from `start` that is still there, and those from it up to `stop`, if there are any."""

        def read_block() -> tuple[int, Block | None]:
            place, origin, extent = self._find()
            first, end = max(start, extent.first), min(stop, extent.stop)
            if first >= end:
                return first, None
            bounds = np.array([origin + first]), np.array([origin + end])
            return first, next(scan(self._handle, place, list(keys), 1 << 62, check=False, steps=bounds))

        return self._handle.read(read_block)

    def portions(self, keys: Sequence[Key], start: int, stop: int) -> Iterator[tuple[int, Block]]:
        """Yield what `read` returns, a few MiB at a time, so that other requests get their turn."""
        size = min(_MOST_STEPS, BATCH_BYTES // step_bytes(self.view, keys) + 1)
        while start < stop:
            start = max(start, self.extent().first)
            first, block = self.read(keys, start, min(start + size, stop))
            if block is None and first >= min(stop, self.extent().stop):
                return
            start = first + len(block or ())
            if block is not None:
                yield first, block

    def _find(self) -> tuple[np.ndarray, int, StoredSteps]:
        index = self._handle.index
        index.sync()
        place, known = index.places_of(np.array([self.episode]))
        if not known[0] or index.first[place[0]] >= index.stop[place[0]]:
            raise Gone(f"the episode with id {self.episode} has been deleted or evicted.")
        origin, first, stop = (int(column[place[0]]) for column in (index.origin, index.first, index.stop))
        version = f"{origin}-{revision(self.view, list(self._handle.rows.manifest.fields))}"
        if self._version not in (None, version):
            raise Outdated(f"the episode with id {self.episode} has been edited since it was shown. Look at it again.")
        return place, origin, StoredSteps(first - origin, stop - origin, version)


def revision(view: View, keys: Sequence[Key]) -> str:
    """Return a word that changes when these fields' values are edited. Call it inside `handle.read`."""
    rows = handle_of(view).rows
    revisions = [(key, rows.edits.revision(key)) for key in keys if key in rows.manifest.fields]
    return xxhash.xxh32_hexdigest(repr(revisions).encode())
