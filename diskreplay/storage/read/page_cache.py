"""Whether reads have lately gone to the disk. Prefetching pages that are cached only costs time."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

_COLD_BLOCKS = 96
"""Of 512 bytes. Fewer misses than this are cheaper than prefetching a batch."""
_PATIENCE = 2
"""Reads count as cached once more batches than this, one after another, have had few misses."""
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)

_unmapped_blocks = 0
"""How many of the process's blocks were read for rows that are not mapped."""
_fetches = 0
"""How often the process has read from a URL, or from a part of the cache that cannot be mapped."""


class MissDetector:
    """Watches the process's count of blocks read from disk, on behalf of one sampler."""

    def __init__(self, this_thread_only: bool = False) -> None:
        """With a working set other threads read all the time, and only what a batch itself misses counts."""
        self._this_thread_only = this_thread_only
        self._blocks = 0
        self._unmapped_blocks = 0
        self._warm_batches = 0
        self._batches_with_warm_maps = 0

    def is_cold(self) -> bool:
        """Whether the next batch is likely to go to the disk. Call it once a batch, for as long as it says so."""
        self._count_misses()
        return self._warm_batches <= _PATIENCE

    @property
    def are_maps_warm(self) -> bool:
        """The index and the small fields tend to stay cached when the images no longer do."""
        return self._batches_with_warm_maps > _PATIENCE

    def _count_misses(self) -> None:
        blocks = _blocks_of(_THIS_THREAD) if self._this_thread_only else _blocks_read()
        missed = blocks - self._blocks
        missed_in_maps = missed if self._this_thread_only else missed - (_unmapped_blocks - self._unmapped_blocks)
        self._warm_batches = 0 if missed >= _COLD_BLOCKS else self._warm_batches + 1
        self._batches_with_warm_maps = 0 if missed_in_maps >= _COLD_BLOCKS else self._batches_with_warm_maps + 1
        self._blocks = blocks
        self._unmapped_blocks = _unmapped_blocks


@contextmanager
def reading_unmapped() -> Iterator[None]:
    """Keep the misses of these reads from counting against the maps."""
    global _unmapped_blocks
    before = _blocks_read()
    yield
    _unmapped_blocks += _blocks_read() - before


def count_as_missed() -> None:
    """For a source that is no local disk: have the batch under way count as one that went to the disk."""
    global _fetches
    _fetches += 1


def _blocks_read() -> int:
    return _blocks_of(resource.RUSAGE_SELF) + _COLD_BLOCKS * _fetches


def _blocks_of(whom: int) -> int:
    usage = resource.getrusage(whom)
    return usage.ru_inblock + 8 * usage.ru_majflt
