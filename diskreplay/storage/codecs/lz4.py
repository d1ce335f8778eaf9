"""Lossless compression with LZ4 at high compression, which decodes the fastest.

Zarr has no codec for bare LZ4, so a packet is a Blosc buffer with a CRC32C after it. A Blosc buffer is a header, then
an int32 offset for each block, and then the blocks. Each block is an int32 size and so many bytes of LZ4.
Batches are decoded by storage/read/chunk_kernels.py where it can be used, which reads the same layout.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numcodecs import blosc

from diskreplay.storage import threads
from diskreplay.storage.codecs import crc32c
from diskreplay.storage.codecs.base import LITTLE_ENDIAN_BYTES, LosslessCodec, Undecodable
from diskreplay.storage.manifest import Field

_LEVEL = 7
_HEADER = struct.Struct("<BBBBiii")
"""Blosc's version, LZ4's version, flags, bytes in an element, in the data, in a block, and in the whole buffer."""
_INT32 = struct.Struct("<i")
_UNCOMPRESSED_FLAG = 0x02
_UNSPLIT_ELEMENT_SIZES = range(17, 256)
"""With elements of these sizes Blosc keeps the block size that it is given, and makes one LZ4 stream of each block."""
_PORTION_BYTES = 4 << 20

# Zarr 3 sets this too. Otherwise the main thread takes a lock that forked processes share, and can die holding.
blosc.use_threads = False


class Lz4(LosslessCodec):
    name = "lz4"

    def encode(self, rows: np.ndarray) -> Sequence[Any]:
        content = rows.reshape(len(rows), -1).view(np.uint8)
        portion = max(1, _PORTION_BYTES // content.shape[1])
        packets: list[bytes] = [b""] * len(rows)

        def encode_portion(start: int) -> None:
            some = content[start : start + portion]
            buffers = _compress_together(some) or [_compress(row, len(row)) for row in some]
            packets[start : start + portion] = map(crc32c.with_checksum, buffers)

        threads.share_for_commit(encode_portion, [(start,) for start in range(0, len(rows), portion)], rows.nbytes)
        return packets

    def decode(self, content: bytes, lengths: np.ndarray, row: Field) -> Sequence[Any]:
        width = row.nbytes
        rows = []
        for buffer in crc32c.checked_packets(content, lengths):
            if len(buffer) < _HEADER.size:
                raise Undecodable
            *_, data_size, _, buffer_size = _HEADER.unpack_from(buffer)
            if data_size != width or buffer_size != len(buffer):  # Blosc would trust both
                raise Undecodable
            try:
                rows.append(blosc.decompress(buffer))
            except RuntimeError:
                raise Undecodable from None
        return rows

    def zarr_codecs(self, row: Field) -> list[dict[str, Any]]:
        settings = {"cname": "lz4hc", "clevel": _LEVEL, "shuffle": "noshuffle", "typesize": 1, "blocksize": 0}
        return [LITTLE_ENDIAN_BYTES, {"name": "blosc", "configuration": settings}, crc32c.ZARR_CODEC]


def _compress(elements: np.ndarray, block_size: int) -> bytes:
    return blosc.compress(elements, b"lz4hc", _LEVEL, blosc.NOSHUFFLE, block_size)


def _compress_together(rows: np.ndarray) -> list[bytes] | None:
    """Return a Blosc buffer for each row from one call to Blosc, or None if it cannot make each row a block.

    Each call gives up the GIL, and beside a busy training loop a thread waits 5 ms to get it back. A call for each
    row would hold commits to 200 images a second.
    """
    count, width = rows.shape
    element_size = next((size for size in _UNSPLIT_ELEMENT_SIZES if width % size == 0), None)
    if element_size is None:
        return None
    joint = _compress(rows.reshape(-1).view(f"S{element_size}"), width)
    version, lz4_version, flags, _, _, block_size, _ = _HEADER.unpack_from(joint)
    if block_size != width or flags & _UNCOMPRESSED_FLAG:
        return None
    block_offset = _HEADER.size + _INT32.size
    buffers = []
    for offset in np.frombuffer(joint, "<i4", count, _HEADER.size).tolist():
        (size,) = _INT32.unpack_from(joint, offset)
        block = joint[offset : offset + _INT32.size + size]
        if size < width - 2 * _INT32.size:
            header = _HEADER.pack(version, lz4_version, flags, 1, width, width, block_offset + len(block))
            buffers.append(header + _INT32.pack(block_offset) + block)
        else:  # a buffer may be at most a header longer than its data
            plain_flags = flags | _UNCOMPRESSED_FLAG
            header = _HEADER.pack(version, lz4_version, plain_flags, 1, width, width, _HEADER.size + width)
            buffers.append(header + rows[len(buffers)].tobytes())
    return buffers
