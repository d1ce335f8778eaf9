"""A compressed chunk: a Zarr shard with one packet for each row.

The file starts with an index, which has an offset and a length for every row the shard can hold. The packets follow
in row order, with no gaps. Appending changes only the entries of new rows and the bytes after the last packet, and
nothing ever reads the entry of an uncommitted row. So a torn or lost write cannot reach a committed packet.
"""

import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.storage import disk
from diskreplay.storage.codecs.base import LITTLE_ENDIAN_BYTES
from diskreplay.storage.codecs.by_name import codec_named, lossless_codec
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.codecs.packets import pack
from diskreplay.storage.manifest import PartArray
from diskreplay.storage.messages import damaged

ENTRY = struct.Struct("<QQ")
ABSENT_ENTRY = b"\xff" * ENTRY.size
_PACKET_ALLOWANCE = 64 << 20
"""How much larger than twice its row a packet may be. One of video can hold a whole group of frames."""


class DamagedShardIndex(Exception):
    def __init__(self, piece: int):
        self.piece = piece


def rows_for(capacity: int | None) -> int:
    """The rows of a shard. Its whole index is written up front, so they are few unless the store is known to be big."""
    return max(2048, (capacity or 0) // 512)


def zarr_codecs(array: PartArray) -> list[dict[str, Any]]:
    """The layout in Zarr's words. The index has no checksum, since each append would have to overwrite it."""
    layout = {
        "chunk_shape": [1, *array.row.shape],
        "index_location": "start",
        "index_codecs": [LITTLE_ENDIAN_BYTES],
        "codecs": codec_named(array.codec).zarr_codecs(array.row),
    }
    return [{"name": "sharding_indexed", "configuration": layout}]


def append(file: int, path: str, array: PartArray, first: int, rows: np.ndarray | Encoded) -> None:
    """Write `rows`, which all belong in this shard, after the array's row `first` - 1."""
    if isinstance(rows, Encoded):
        packets: Sequence[Any] = pack(rows.frames, first, codec_named(array.codec).longest_group)
    else:
        packets = lossless_codec(array.codec).encode(rows)
    slot = first % array.chunk
    if slot and first > array.first:
        start = size(file, path, array, first)
    else:
        start = array.chunk * ENTRY.size
        disk.write(file, ABSENT_ENTRY * array.chunk, 0)
    lengths = np.array([len(packet) for packet in packets])
    if lengths.max() >= 2 * array.row.nbytes + _PACKET_ALLOWANCE:
        raise InvalidInput(f"an encoded image for {path} has {lengths.max():,} bytes. Decode it, and add the pixels.")
    offsets = start + np.cumsum(lengths) - lengths
    entries = np.stack([offsets, lengths], axis=1).astype("<u8")
    disk.write(file, b"".join(packets), start)
    disk.write(file, entries.tobytes(), slot * ENTRY.size)


def size(file: int, path: str, array: PartArray, stop: int) -> int:
    """Where the packet of the array's row `stop` - 1 ends, having checked that the file reaches there."""
    entry = os.pread(file, ENTRY.size, (stop - 1) % array.chunk * ENTRY.size)
    if len(entry) < ENTRY.size:
        raise damaged(path, "is short")
    end = packet_range(entry, path, array.row.nbytes).stop
    file_size = os.fstat(file).st_size
    if file_size < end:
        raise damaged(path, f"is short: {file_size:,} bytes of {end:,}")
    return end


def unused_entries(array: PartArray, stop: int) -> tuple[int, bytes]:
    """Where the entries of the rows from `stop` on are in an array's last shard, and what they hold once it is tidy."""
    used = (stop - 1) % array.chunk + 1
    return used * ENTRY.size, ABSENT_ENTRY * (array.chunk - used)


def packet_range(entries: bytes, path: str, width: int) -> range:
    """The bytes of the file `path` that hold the packets of some neighbouring rows, given their index entries."""
    try:
        starts, lengths = parse_entries(entries, np.array([len(entries) // ENTRY.size]), width)
    except DamagedShardIndex:
        raise damaged(path, "has a damaged index") from None
    return range(starts.item(), starts.item() + int(lengths.sum()))


def parse_entries(entries: bytes, counts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Check and unpack pieces of shards' indexes, each of which has the entries of some neighbouring rows.

    Args:
        entries: The pieces, end to end.
        counts: The entries in each.
        width: The bytes in a decoded row.

    Returns:
        Where the packets of each piece start, and the lengths of all packets.

    Raises:
        DamagedShardIndex: Packets overlap, leave a gap, or have an impossible length.
    """
    offsets, lengths = np.frombuffer(entries, "<i8").reshape(-1, 2).T
    stops = counts.cumsum()
    firsts = stops - counts
    starts = offsets[firsts]
    sound = np.empty(len(offsets), bool)
    sound[1:] = offsets[1:] == (offsets + lengths)[:-1]
    sound[firsts] = (starts > 0) & (starts < 1 << 62)
    sound &= (lengths > 0) & (lengths < 2 * width + _PACKET_ALLOWANCE)
    if not sound.all():
        raise DamagedShardIndex(int(stops.searchsorted(sound.argmin(), "right")))
    return starts, lengths
