"""What a `SamplerDataset` and its copies in a `DataLoader`'s workers tell each other while those run."""

import struct

from diskreplay.sampling.workers.shared_file import SharedFile

_NUMBER = struct.Struct("q")
_IS_RETIRED, _REFRESHES, _WORKERS, _FIRST_WORKER = range(4)
"""Places in the file. Each worker has one, which says whether it has batches of its pass left to draw."""


class LoaderBoard:
    """Numbers in a file that all those processes share. One that nobody has written is 0."""

    _refreshes = 0
    """How many of the refreshes this process has followed."""

    def __init__(self) -> None:
        self._file = SharedFile()

    def begin_pass(self, worker: int, workers: int) -> None:
        self._write(_WORKERS, workers)
        self._write(_FIRST_WORKER + worker, True)

    def end_pass(self, worker: int) -> None:
        self._write(_FIRST_WORKER + worker, False)

    def is_inside_pass(self) -> bool:
        """Whether a worker of the latest pass has yet to draw its last batch."""
        return any(self._read(_FIRST_WORKER + worker) for worker in range(self._read(_WORKERS)))

    def retire(self) -> None:
        """Tell the workers that have this board that their copies of the sampler are out of date."""
        self._write(_IS_RETIRED, True)

    def is_retired(self) -> bool:
        return bool(self._read(_IS_RETIRED))

    def post_refresh(self) -> None:
        """Tell the other processes that this one has moved a store to its latest commit."""
        self._refreshes = self._read(_REFRESHES) + 1
        self._write(_REFRESHES, self._refreshes)

    def take_refresh(self) -> bool:
        """Whether another process has posted a refresh since this one last asked."""
        followed, self._refreshes = self._refreshes, self._read(_REFRESHES)
        return followed != self._refreshes

    def _read(self, place: int) -> int:
        content = self._file.read(place * _NUMBER.size, _NUMBER.size)
        return _NUMBER.unpack(content)[0] if content else 0

    def _write(self, place: int, number: int) -> None:
        self._file.write(_NUMBER.pack(number), place * _NUMBER.size)
