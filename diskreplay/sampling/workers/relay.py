"""Passing new priorities from the training process on to the copies of its sampler in workers."""

import os
from collections.abc import Iterator

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.workers.shared_file import SharedFile, trainer_pid

RING = 1 << 22
"""How many priority updates a worker may fall behind by."""

_HEAD = np.dtype("i8")
"""How many updates have been written."""
_UPDATE = np.dtype([("pool", "i4"), ("id", "i8"), ("priority", "f8")])

Update = tuple[int, np.ndarray, np.ndarray]
"""A pool's position, ids, and their new priorities."""


class Relay:
    """A copy starts with the priorities of the moment it was made, and replays later updates from a ring in a file."""

    def __init__(self, file: SharedFile | None = None, seen: int = 0):
        self._file = file or SharedFile()
        self._seen = 0 if self._file.owner == os.getpid() else seen
        self._is_following = False

    def __reduce__(self) -> tuple[type, tuple[SharedFile, int]]:
        return Relay, (self._file, self._seen)

    def follow(self) -> None:
        """In a worker: have `news` report from now on."""
        if self._file.owner != trainer_pid():
            raise InvalidInput(
                "this dataset was made in another process, so new priorities would not reach its workers. "
                "Make the sampler and the dataset in the process that trains."
            )
        self._is_following = True

    def post(self, position: int, ids: np.ndarray, priorities: np.ndarray) -> None:
        """In the training process: pass an update on. Anywhere else this does nothing."""
        if self._file.owner != os.getpid():
            return
        updates = np.empty(len(ids), _UPDATE)
        updates["pool"] = position
        updates["id"] = ids
        updates["priority"] = priorities
        with self._file.locked():
            for offset, rows in _places_in_ring(self._seen, len(updates)):
                self._file.write(updates[rows].tobytes(), offset)
            self._seen += len(updates)
            self._file.write(np.array(self._seen, _HEAD).tobytes())

    def news(self) -> list[Update]:
        """The updates since the last call, with only the latest for each id."""
        if not self._is_following:
            return []
        with self._file.locked():
            head = self._file.read(0, _HEAD.itemsize) or bytes(_HEAD.itemsize)
            written = np.frombuffer(head, _HEAD).item()
            unseen = written - self._seen
            if unseen <= 0:
                return []
            if unseen > RING:
                raise InvalidInput(
                    f"{unseen:,} priorities changed between two batches of a worker, and only {RING:,} "
                    "are kept for it. Make a new DataLoader after so large an update."
                )
            places = _places_in_ring(self._seen, unseen)
            content = b"".join(self._file.read(at, (rows.stop - rows.start) * _UPDATE.itemsize) for at, rows in places)
        self._seen = written

        newest_first = np.frombuffer(content, _UPDATE)[::-1]
        updates = []
        for position in np.unique(newest_first["pool"]).tolist():
            own = newest_first[newest_first["pool"] == position]
            ids, rows = np.unique(own["id"], return_index=True)
            updates.append((position, ids, own["priority"][rows]))
        return updates


def _places_in_ring(first: int, count: int) -> Iterator[tuple[int, slice]]:
    """Where `count` updates lie: each offset in the file, with the rows that go there."""
    done = 0
    while done < count:
        slot = (first + done) % RING
        rows = slice(done, min(count, done + RING - slot))
        yield _HEAD.itemsize + slot * _UPDATE.itemsize, rows
        done = rows.stop
