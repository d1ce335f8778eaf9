"""The compiled loop that fills a batch from mapped chunks, and its LZ4 decoder.

A call to a library for each image would cost more than decoding it does. The loop works on pointers, and whatever it
reads from a file is checked against the ends of the map and of the row before it is followed. It never raises: on
anything unexpected it returns False, and the caller reads the rows again with `ArrayReader`, which names the fault.
"""

from typing import NamedTuple

import numpy as np

from diskreplay.compiling import kernel
from diskreplay.searching import last_at_most
from diskreplay.storage.read.pointers import copy_bytes, fill_bytes, load_8, load_16, load_32, load_64, pointer_to


class ChunkRow(NamedTuple):
    """A row of the table of chunks, which is in the order of addresses."""

    start: int
    stop: int
    origin: int
    """The address of the row that `first_row_pointer` points to."""
    is_lz4: bool
    first_row_pointer: int
    pointer: int
    size: int


START, STOP, ORIGIN, IS_LZ4, FIRST_ROW_POINTER, POINTER, SIZE = range(len(ChunkRow._fields))
ENTRY_SIZE = 16
CHECKSUM_SIZE = 4
BLOSC_HEADER_SIZE = 16
BLOSC_UNCOMPRESSED = 0x02
BLOSC_IGNORED_FLAGS = 0x10
"""It says that blocks are not split by the bytes of an element, and our elements have one byte."""
BLOSC_LZ4 = 0x20
SHORTEST_MATCH = 4


def _crc32c_tables() -> np.ndarray:
    """Row n has the CRC of each byte when n zero bytes follow it, so that eight bytes can be taken at a time."""
    tables = np.empty((8, 256), np.int64)
    crc = np.arange(256)
    for table in tables:
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
        table[:] = crc
    return tables.astype(np.uint32)


CRC32C_TABLES = _crc32c_tables()


@kernel
def read_rows(chunks: np.ndarray, addresses: np.ndarray, order: np.ndarray, out: np.ndarray) -> bool:
    """Fill the rows `order` of the contiguous bytes `out`. Their addresses must not go down."""
    width = out.shape[1]
    starts = chunks[:, START]
    first_target = pointer_to(out)
    for turn in range(len(order)):
        address = addresses[order[turn]]
        target = first_target + order[turn] * width
        if turn > 0 and address == addresses[order[turn - 1]]:
            copy_bytes(target, first_target + order[turn - 1] * width, width)
            continue
        chunk = chunks[last_at_most(starts, address)]
        if not chunk[START] <= address < chunk[STOP]:
            fill_bytes(target, 0, width)
        elif not chunk[IS_LZ4]:
            copy_bytes(target, chunk[FIRST_ROW_POINTER] + (address - chunk[ORIGIN]) * width, width)
        elif not _read_packet(chunk, address - chunk[ORIGIN], target, width):
            return False
    return True


@kernel
def ranges_to_read(chunks: np.ndarray, addresses: np.ndarray, width: int, of_packets: bool) -> np.ndarray:
    """The memory that `read_rows` will touch for these rising addresses, as a row of pointers and a row of sizes.

    That takes two rounds. The first gives the raw rows and the index entries. The second, `of_packets`, reads those
    entries and gives what they point to.
    """
    ranges = np.empty((2, len(addresses)), np.int64)
    count = 0
    starts = chunks[:, START]
    for address in addresses:
        chunk = chunks[last_at_most(starts, address)]
        if not chunk[START] <= address < chunk[STOP] or (of_packets and not chunk[IS_LZ4]):
            continue
        size = ENTRY_SIZE if chunk[IS_LZ4] else width
        pointer = chunk[FIRST_ROW_POINTER] + (address - chunk[ORIGIN]) * size
        if of_packets:
            offset = load_64(pointer)
            size = load_64(pointer + 8)
            if offset < 0 or not 0 < size <= chunk[SIZE] - offset:
                continue
            pointer = chunk[POINTER] + offset

        if count and 0 <= pointer - ranges[0, count - 1] <= ranges[1, count - 1]:  # it joins on to the range before
            ranges[1, count - 1] = pointer + size - ranges[0, count - 1]
        else:
            ranges[0, count] = pointer
            ranges[1, count] = size
            count += 1
    return ranges[:, :count]


@kernel
def _read_packet(chunk: np.ndarray, slot: int, target: int, width: int) -> bool:
    """Find a row's packet by the shard's index, check it, and decode it."""
    entry = chunk[FIRST_ROW_POINTER] + slot * ENTRY_SIZE
    offset = load_64(entry)
    length = load_64(entry + 8)
    if offset < 0 or length < BLOSC_HEADER_SIZE + CHECKSUM_SIZE or length > chunk[SIZE] - offset:
        return False
    # A damaged entry could point to another sound packet, but that would not follow the one before.
    if slot > 0 and offset != load_64(entry - ENTRY_SIZE) + load_64(entry - ENTRY_SIZE + 8):
        return False
    start = chunk[POINTER] + offset
    size = length - CHECKSUM_SIZE
    return _crc32c(start, size) == load_32(start + size) and _decode_blosc(start, size, target, width)


@kernel
def _crc32c(source: int, size: int) -> int:
    crc: int | np.int64 = 0xFFFFFFFF
    stop = source + size
    while stop - source >= 8:
        word = load_64(source) ^ crc
        crc = 0
        for byte in range(8):
            crc ^= np.int64(CRC32C_TABLES[7 - byte, (word >> 8 * byte) & 0xFF])
        source += 8
    while source < stop:
        crc = np.int64(CRC32C_TABLES[0, (crc ^ load_8(source)) & 0xFF]) ^ (crc >> 8)
        source += 1
    return int(crc) ^ 0xFFFFFFFF


@kernel
def _decode_blosc(buffer: int, size: int, target: int, width: int) -> bool:
    """Decode a Blosc buffer as storage/codecs/lz4.py writes it."""
    flags = load_8(buffer + 2) & ~BLOSC_IGNORED_FLAGS
    element_size = load_8(buffer + 3)
    block_size = load_32(buffer + 8)
    if element_size != 1 or load_32(buffer + 4) != width or block_size == 0:
        return False
    if flags == BLOSC_LZ4 | BLOSC_UNCOMPRESSED and size == BLOSC_HEADER_SIZE + width:
        copy_bytes(target, buffer + BLOSC_HEADER_SIZE, width)
        return True
    blocks = (width + block_size - 1) // block_size
    if flags != BLOSC_LZ4 or BLOSC_HEADER_SIZE + 4 * blocks > size:
        return False
    for block in range(blocks):
        start = load_32(buffer + BLOSC_HEADER_SIZE + 4 * block) + 4
        if start > size:
            return False
        stored = load_32(buffer + start - 4)
        if stored > size - start:
            return False
        block_target = target + block * block_size
        wanted = min(block_size, width - block * block_size)
        if stored == wanted:  # Blosc keeps a block as it is if it did not shrink
            copy_bytes(block_target, buffer + start, wanted)
        elif not _decode_lz4(buffer + start, buffer + start + stored, block_target, block_target + wanted):
            return False
    return True


@kernel
def _decode_lz4(source: int, source_stop: int, target: int, target_stop: int) -> bool:
    """Decode an LZ4 block, which must fill the target exactly.

    A block is a series of sequences. Each has a token with two lengths, then so many literal bytes, and then, except
    in the last, a match: how far back in the output to copy from. A copy of a fixed size is a single instruction, so
    where there is room more bytes are copied than are due, and the next copy overwrites them.
    """
    target_start = target
    while source < source_stop:
        token = load_8(source)
        literals, source = _full_length(token >> 4, source + 1, source_stop)
        room = min(source_stop - source, target_stop - target)
        if literals > room:
            return False
        if literals <= 16 <= room:
            copy_bytes(target, source, 16)
        else:
            copy_bytes(target, source, literals)
        source += literals
        target += literals
        if source_stop - source < 2:
            break

        distance = load_16(source)
        length, source = _full_length(token & 15, source + 2, source_stop)
        match_stop = target + length + SHORTEST_MATCH
        if distance == 0 or distance > target - target_start or match_stop > target_stop:
            return False
        if distance >= 32 and target_stop - match_stop >= 32:
            while target < match_stop:
                copy_bytes(target, target - distance, 32)
                target += 32
        elif distance == 1:
            fill_bytes(target, load_8(target - 1), match_stop - target)
        else:
            pattern = target - distance
            while target < match_stop:  # the match repeats a pattern, of which each copy can take twice as much
                count = min(match_stop - target, target - pattern)
                copy_bytes(target, pattern, count)
                target += count
        target = match_stop
    return source == source_stop and target == target_stop


@kernel
def _full_length(length: int, source: int, source_stop: int) -> tuple[int, int]:
    """A length of 15 goes on in further bytes, up to one that is not 255. Return it, and where those bytes stop."""
    if length == 15:
        byte = 255
        while byte == 255 and source < source_stop:
            byte = load_8(source)
            length += byte
            source += 1
    return length, source
