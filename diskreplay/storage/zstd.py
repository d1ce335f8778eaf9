"""Rows to zstd frames and back, many in one call, on more than one core when there is enough to do."""

import os
import threading
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import zstandard

from diskreplay.storage.backend import damaged

PIECE_BYTES = 256 << 10
"""Longer stretches of rows are best decoded in pieces of this size, which threads can share out."""
_MAX_THREADS = 8
_THREAD_BYTES = 2 << 20
"""Starting a thread pays once it has this much to encode, or to decode."""
_FRAME_COST = 24
"""Decoding takes about as long for a byte of a frame as for this many bytes of its row."""

_idle: list[zstandard.ZstdDecompressor] = []


class Piece(NamedTuple):
    """Neighbouring frames of one file, and the bytes of the result that they decode into."""

    path: str
    frames: bytes
    start: int
    stop: int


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


def decode(pieces: list[Piece], out: memoryview) -> None:
    """Decode each piece into its place in `out`. Raise `CorruptStore` for one that fails, or has the wrong size."""
    count = _threads(sum(stop - start + _FRAME_COST * len(frames) for _, frames, start, stop in pieces))
    count = min(count, len(pieces))
    shares = {n: pieces[n * len(pieces) // count : (n + 1) * len(pieces) // count] for n in range(count)}

    def work(number: int) -> None:
        if _decodes(shares[number], out):
            del shares[number]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(1, count)]
    for thread in threads:
        thread.start()
    work(0)
    for thread in threads:
        thread.join()
    for piece in (piece for share in shares.values() for piece in share):
        if not _decodes([piece], out):
            raise damaged(piece.path, "has an image that does not decode")


def _decodes(pieces: list[Piece], out: memoryview) -> bool:
    places: list[list[int]] = []
    for _, _, start, stop in pieces:
        if places and places[-1][1] == start:
            places[-1][1] = stop
        else:
            places.append([start, stop])
    try:
        decoder = _idle.pop()
    except IndexError:
        decoder = zstandard.ZstdDecompressor()
    frames = b"".join([piece.frames for piece in pieces])
    with suppress(zstandard.ZstdError):
        reader = decoder.stream_reader(frames, len(frames), read_across_frames=True)
        if all(reader.readinto(out[start:stop]) == stop - start for start, stop in places) and not reader.read(1):
            _idle.append(decoder)
            return True
    return False


def _threads(work: int) -> int:
    if work < 2 * _THREAD_BYTES:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(work // _THREAD_BYTES, cores, _MAX_THREADS)
