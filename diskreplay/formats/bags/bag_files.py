"""Read a bag's messages in the order of its files.

The readers of `rosbags` go by the index. A bag that was cut off has none, and a ROS 1 bag's takes memory for every
message. So the records are walked here, and only parsed and decompressed by that library.
"""

import io
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import IO

import zstandard

from diskreplay.errors import DiskReplayError, InvalidInput
from diskreplay.optional import require

METADATA_FILE = "metadata.yaml"
METADATA_KEY = "rosbag2_bagfile_information"
ROS1_MAGIC = b"#ROSBAG V2.0\n"
MCAP_MAGIC = b"\x89MCAP0\r\n"
SQLITE_MAGIC = b"SQLite format 3\0"

_MCAP_RECORD = struct.Struct("<BQ")
_MCAP_MESSAGE = struct.Struct("<HIQQ")


class _McapRecord(IntEnum):
    FOOTER = 2
    SCHEMA = 3
    CHANNEL = 4
    MESSAGE = 5
    CHUNK = 6


@dataclass(frozen=True, eq=False)
class Channel:
    """A topic, as one publisher wrote it."""

    topic: str
    type: str
    encoding: str
    """How its messages are serialized: "ros1", "cdr", or something that is not ROS."""
    definition: str = ""
    is_idl: bool = False


Message = tuple[Channel, int, bytes]
"""The number is when the recorder received it, in nanoseconds."""


class CutOff(Exception):
    """The rest of the bag cannot be read."""


def messages(path: Path) -> Iterator[Message]:
    """Yield the messages of a file, or of a ROS 2 bag's folder.

    Raises:
        CutOff: After the last message that is whole.
    """
    try:
        yield from _of_folder(path) if path.is_dir() else _of_file(path)
    except (DiskReplayError, CutOff):
        raise
    except Exception as error:  # Parsers and decompressors raise almost anything on damage.
        if isinstance(error, OSError) and error.errno:
            raise
        raise CutOff(str(error)[:200] or type(error).__name__) from error


def _of_folder(folder: Path) -> Iterator[Message]:
    metadata = require("ruamel.yaml", "ros").YAML(typ="safe").load(folder / METADATA_FILE)[METADATA_KEY]
    compression = str(metadata.get("compression_mode")).lower()
    for listed in metadata["relative_file_paths"]:
        file = folder / Path(listed).name  # Early releases put the folder's own name in front.
        if not file.is_file():
            raise CutOff(f"{file.name} is missing")
        if compression == "file":
            with file.open("rb") as packed, tempfile.NamedTemporaryFile() as unpacked:
                zstandard.ZstdDecompressor().copy_stream(packed, unpacked)
                unpacked.flush()
                yield from _of_file(Path(unpacked.name))
        elif compression == "message":
            unpack = zstandard.ZstdDecompressor().decompress
            yield from ((channel, time, unpack(data)) for channel, time, data in _of_file(file))
        else:
            yield from _of_file(file)


def _of_file(path: Path) -> Iterator[Message]:
    with path.open("rb") as file:
        head = file.peek(100)
        if head.startswith(SQLITE_MAGIC):
            yield from _of_whole_pages(path, head)
        elif head.startswith(ROS1_MAGIC):
            yield from _of_ros1(_WholeReads(file, path.stat().st_size))
        else:
            yield from _of_mcap(_WholeReads(file, path.stat().st_size))


class _WholeReads:
    """A file that gives all the bytes that were asked for, or raises."""

    def __init__(self, file: IO[bytes], size: int):
        self._file = file
        self.left = size

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.left:
            raise CutOff("the file ends too soon")
        self.left -= size
        return self._file.read(size)


def _of_mcap(file: _WholeReads) -> Iterator[Message]:
    mcap = require("rosbags.rosbag2.storage_mcap", "ros")
    schemas = {0: ("", "", False)}
    channels: dict[int, Channel] = {}
    file.read(len(MCAP_MAGIC))
    sources = [file]  # and after it, the chunk that is being read
    while True:
        if not sources[-1].left and len(sources) > 1:
            sources.pop()
        kind, size = _MCAP_RECORD.unpack(sources[-1].read(_MCAP_RECORD.size))
        if kind == _McapRecord.MESSAGE:
            number, _, time, _ = _MCAP_MESSAGE.unpack(sources[-1].read(_MCAP_MESSAGE.size))
            yield channels[number], time, sources[-1].read(size - _MCAP_MESSAGE.size)
            continue
        record = io.BytesIO(sources[-1].read(size))
        if kind == _McapRecord.FOOTER:
            return
        if kind == _McapRecord.SCHEMA:
            number = int.from_bytes(record.read(2), "little")
            type_name, language = mcap.read_string(record), mcap.read_string(record)
            schemas[number] = type_name, mcap.read_bytes(record).decode(errors="replace"), language.endswith("idl")
        elif kind == _McapRecord.CHANNEL:
            number, schema = struct.unpack("<HH", record.read(4))
            topic, encoding = mcap.read_string(record), mcap.read_string(record)
            type_name, definition, is_idl = schemas[schema]
            channels.setdefault(number, Channel(topic, type_name, encoding, definition, is_idl))
        elif kind == _McapRecord.CHUNK:
            _, _, size, checksum = struct.unpack("<QQQI", record.read(28))
            compression = mcap.read_string(record)
            chunk = mcap.decompress(mcap.read_sized(record), compression, size, checksum)
            sources.append(_WholeReads(io.BytesIO(chunk), size))


def _of_whole_pages(path: Path, head: bytes) -> Iterator[Message]:
    """SQLite fills up a page that was cut short with zeros, so it is given a copy without that page."""
    page_size = 1 << 16 if head[16:18] == b"\0\1" else int.from_bytes(head[16:18], "big")
    spare = path.stat().st_size % page_size
    if not spare:
        yield from _of_sqlite(path)
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfile(path, copy.name)
        copy.truncate(path.stat().st_size - spare)
        yield from _of_sqlite(Path(copy.name))
    raise CutOff("the file ends too soon")


def _of_sqlite(path: Path) -> Iterator[Message]:
    # A recorder that was killed leaves its last messages in a log beside the file, which "immutable" would ignore.
    has_log = any(path.with_name(path.name + suffix).exists() for suffix in ("-wal", "-journal"))
    address = f"{path.resolve().as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
    with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as database:
        # Without this, SQLite refuses even the pages that a truncated file still has.
        database.execute("PRAGMA writable_schema = ON")
        definitions = {}
        if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'").fetchone():
            query = "SELECT topic_type, encoded_message_definition, encoding FROM message_definitions"
            definitions = {name: (text, language == "ros2idl") for name, text, language in database.execute(query)}
        channels = {
            number: Channel(topic, type_name, encoding, *definitions.get(type_name, ("", False)))
            for number, topic, type_name, encoding in database.execute(
                "SELECT id, name, type, serialization_format FROM topics"
            )
        }
        for number, time, data in database.execute("SELECT topic_id, timestamp, data FROM messages ORDER BY id"):
            yield channels[number], time, data


def _of_ros1(file: _WholeReads) -> Iterator[Message]:
    ros1 = require("rosbags.rosbag1.reader", "ros")
    channels: dict[int, Channel] = {}
    indexed_chunks = 0

    def read_records(source: _WholeReads) -> Iterator[Message]:
        nonlocal indexed_chunks
        while source.left:
            header = ros1.Header.read(source)
            kind = header.get_uint8("op")
            size = ros1.read_uint32(source)
            if kind == ros1.RecordType.CHUNK and header.get_string("compression") == "none":
                continue  # Its records follow as they are, even if the recorder never wrote their size.
            data = source.read(size)
            if kind == ros1.RecordType.MSGDATA:
                yield channels[header.get_uint32("conn")], header.get_time("time"), data
            elif kind == ros1.RecordType.CHUNK:
                chunk = ros1.decompressors[header.get_string("compression")](data)
                yield from read_records(_WholeReads(io.BytesIO(chunk), len(chunk)))
            elif kind == ros1.RecordType.CONNECTION:
                about = ros1.Header.read(io.BytesIO(size.to_bytes(4, "little") + data))
                type_name, definition = about.get_string("type"), about.get_string("message_definition")
                channel = Channel(header.get_string("topic"), type_name, "ros1", definition)
                channels.setdefault(header.get_uint32("conn"), channel)
            elif kind == ros1.RecordType.CHUNK_INFO:
                indexed_chunks += 1

    file.read(len(ROS1_MAGIC))
    bag = ros1.Header.read(file)
    file.read(ros1.read_uint32(file))
    if bag.get("encryptor"):
        raise InvalidInput("it is encrypted. Decrypt it first, with: rosbag decrypt")
    yield from read_records(file)
    if not bag.get_uint64("index_pos") or indexed_chunks < bag.get_uint32("chunk_count"):
        raise CutOff("it ends without its index")
