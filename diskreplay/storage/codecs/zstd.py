"""Lossless compression with zstd, which makes the smallest packets."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import zstandard

from diskreplay.storage import threads
from diskreplay.storage.codecs.base import LITTLE_ENDIAN_BYTES, LosslessCodec, Undecodable
from diskreplay.storage.manifest import Field


class Zstd(LosslessCodec):
    """A packet is one zstd frame, with zstd's own checksum.

    Many rows go into each call to the library. Each call gives up the GIL, and beside a busy training loop a thread
    waits 5 ms to get it back. A build that links the system's zstd, as conda-forge's does, takes one row a call.
    """

    name = "zstd"

    def __init__(self) -> None:
        self._idle_decoders: list[zstandard.ZstdDecompressor] = []

    def encode(self, rows: np.ndarray) -> Sequence[Any]:
        width = rows[:1].nbytes
        content = rows.reshape(-1).view(np.uint8).data
        encoder = zstandard.ZstdCompressor(_level_for(width), write_checksum=True)
        if "multi_compress_to_buffer" not in zstandard.backend_features:
            return [encoder.compress(content[start : start + width]) for start in range(0, len(content), width)]
        segments = _segmented(content, np.full(len(rows), width))
        packets = encoder.multi_compress_to_buffer(segments, threads=threads.count_for(rows.nbytes))
        return [packets[number] for number in range(len(rows))]

    def decode(self, content: bytes, lengths: np.ndarray, row: Field) -> Sequence[Any]:
        try:
            decoder = self._idle_decoders.pop()
        except IndexError:
            decoder = zstandard.ZstdDecompressor()
        try:
            rows = _decompress(decoder, content, lengths, row.nbytes)
        except zstandard.ZstdError:
            raise Undecodable from None
        self._idle_decoders.append(decoder)
        return rows

    def zarr_codecs(self, row: Field) -> list[dict[str, Any]]:
        settings = {"level": _level_for(row.nbytes), "checksum": True}
        return [LITTLE_ENDIAN_BYTES, {"name": "zstd", "configuration": settings}]


def _decompress(decoder: zstandard.ZstdDecompressor, content: bytes, lengths: np.ndarray, width: int) -> Any:
    if "multi_decompress_to_buffer" in zstandard.backend_features:
        widths = np.full(len(lengths), width, np.uint64).tobytes()
        return decoder.multi_decompress_to_buffer(_segmented(content, lengths), widths)
    packets = [memoryview(content)[start:stop] for start, stop in pairwise([0, *lengths.cumsum().tolist()])]
    if any(zstandard.frame_content_size(packet) != width for packet in packets):  # so many bytes would be allocated
        raise Undecodable
    return [decoder.decompress(packet) for packet in packets]


def _level_for(width: int) -> int:
    """On small images level 3 is as quick as level 1, and its frames are smaller and decode faster."""
    return 3 if width <= 32 << 10 else 1


def _segmented(content: bytes | memoryview, lengths: np.ndarray) -> "zstandard.BufferWithSegments":
    segments = np.empty((len(lengths), 2), np.uint64)
    segments[:, 0] = lengths.cumsum() - lengths
    segments[:, 1] = lengths
    return zstandard.BufferWithSegments(content, segments.tobytes())
