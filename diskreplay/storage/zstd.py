"""Rows to zstd frames and back, many in one call, on more than one core when there is enough to do."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import zstandard

from diskreplay.storage.backend import damaged

PIECE_BYTES = 256 << 10
"""Longer stretches of rows are best decoded in pieces of this size, which threads can share out."""
_MAX_THREADS = 8
_THREAD_BYTES = 1 << 20
"""Another thread pays once it has this much to encode, or to decode."""
_FRAME_COST = 24
"""Decoding takes about as long for a byte of a frame that shrank as for this many bytes of its row."""

_idle: list[zstandard.ZstdDecompressor] = []

Piece = tuple[str, bytes, list[memoryview]]
"""A file's path, neighbouring frames from it, and the places in the result that they fill, one after another."""


def level_for(width: int) -> int:
    """On small images level 3 is as quick as level 1, and its frames are smaller and decode faster."""
    return 3 if width <= 32 << 10 else 1


def encode(rows: np.ndarray) -> list[Any]:
    """Return a frame for each of the contiguous `rows`.

    It is one call into zstd, because beside a busy training loop a thread waits 5 ms for the GIL after each.
    """
    width = rows[:1].nbytes
    segments = np.stack([np.arange(len(rows)) * width, np.full(len(rows), width)], 1).astype(np.uint64)
    content = zstandard.BufferWithSegments(rows.reshape(-1).view(np.uint8).data, segments.tobytes())
    encoder = zstandard.ZstdCompressor(level_for(width), write_checksum=True)
    frames = encoder.multi_compress_to_buffer(content, threads=_threads(rows.nbytes))
    return [frames[row] for row in range(len(rows))]


def decode(pieces: list[Piece], size: int) -> None:
    """Decode pieces of `size` bytes in all. Raise `CorruptStore` for one that fails, or does not fit its targets."""
    queue, helpers = iter(pieces), []
    coded = sum([len(frames) for _, frames, targets in pieces if len(frames) < sum(map(len, targets))])
    with suppress(RuntimeError):  # the pool takes no work once the main thread has ended
        for _ in range(_threads(size + _FRAME_COST * coded) - 1):
            helpers.append(_pool().submit(_work_off, queue))
    _work_off(queue)
    for helper in helpers:
        if not helper.cancel():  # on a busy machine it may not even have started
            helper.result()


def _work_off(queue: Iterator[Piece]) -> None:
    try:
        decoder = _idle.pop()
    except IndexError:
        decoder = zstandard.ZstdDecompressor()
    for path, frames, targets in queue:
        reader = decoder.stream_reader(frames, len(frames), True)
        with suppress(zstandard.ZstdError):
            if list(map(reader.readinto, targets)) == list(map(len, targets)) and not reader.read(1):
                continue
        raise damaged(path, "has an image that does not decode")
    _idle.append(decoder)


def _threads(work: int) -> int:
    if work < 2 * _THREAD_BYTES:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(work // _THREAD_BYTES, cores, _MAX_THREADS)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS - 1, "diskreplay decoder")


os.register_at_fork(after_in_child=_pool.cache_clear)
