"""TFRecord files of `tf.train.Example` messages, read without TensorFlow."""

import os
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.formats.arrays.memory import check_fits
from diskreplay.optional import require

Values = np.ndarray | list[bytes]
"""A feature of an example: float32 or int64 numbers in a flat array, or byte strings."""

_HEADER = struct.Struct("<8sI")

# tf.train.Example as it is on the wire. A map is a list of entries there, and a list of floats is their raw bytes.
# Older releases of protobuf do not take a field's type from its type_name.
_SCHEMA = """
name: "example.proto"  syntax: "proto3"
message_type { name: "Bytes"  field { name: "values" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Integers"  field { name: "values" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
message_type {
  name: "Feature"  oneof_decl { name: "kind" }
  field { name: "strings" number: 1 type: TYPE_MESSAGE type_name: "Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type: TYPE_MESSAGE type_name: "Bytes" oneof_index: 0 }
  field { name: "integers" number: 3 type: TYPE_MESSAGE type_name: "Integers" oneof_index: 0 }
}
message_type {
  name: "Entry"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type: TYPE_MESSAGE type_name: "Feature" }
}
message_type {
  name: "Features"
  field { name: "entries" number: 1 type: TYPE_MESSAGE type_name: "Entry" label: LABEL_REPEATED }
}
message_type { name: "Example"  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: "Features" } }
"""


def examples(path: Path) -> Iterator[dict[str, Values]]:
    """Yield each example's features by name. One example is in memory at a time."""
    example_class = _message_classes()["Example"]
    for record in _records(path):
        example = example_class.FromString(record)
        yield {entry.name: _values(entry.feature) for entry in example.features.entries}


def _records(path: Path) -> Iterator[bytes]:
    """A record is its length and its content, each followed by a checksum."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while file.tell() < size:
            where = f"the record at byte {file.tell():,} of {path.name}"
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise ValueError(f"{where} is cut short")
            length_bytes, length_checksum = _HEADER.unpack(header)
            if _checksum(length_bytes) != length_checksum:
                raise ValueError(f"{where} fails its checksum")
            length = int.from_bytes(length_bytes, "little")
            if file.tell() + length + 4 > size:
                raise ValueError(f"{where} is cut short")
            check_fits("an episode", 3 * length)  # the record, the parsed message and its values
            content = file.read(length)
            if _checksum(content) != int.from_bytes(file.read(4), "little"):
                raise ValueError(f"{where} fails its checksum")
            yield content


def _checksum(content: bytes) -> int:
    """TFRecord stores a CRC-32C that is rotated and offset."""
    crc = require("google_crc32c", "rlds").value(content)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _message_classes() -> dict[str, Any]:
    """Older releases of protobuf crash on a part of a message whose class has not been made and kept."""
    file = require("google.protobuf.descriptor_pb2", "rlds").FileDescriptorProto()
    require("google.protobuf.text_format", "rlds").Parse(_SCHEMA, file)
    pool = require("google.protobuf.descriptor_pool", "rlds").DescriptorPool()
    pool.Add(file)
    class_of = require("google.protobuf.message_factory", "rlds").GetMessageClass
    return {message.name: class_of(pool.FindMessageTypeByName(message.name)) for message in file.message_type}


def _values(feature: Any) -> Values:
    kind = feature.WhichOneof("kind")
    if kind == "floats":
        return np.frombuffer(b"".join(feature.floats.values), "<f4")
    if kind == "integers":
        return np.array(feature.integers.values, np.int64)
    return list(feature.strings.values)
