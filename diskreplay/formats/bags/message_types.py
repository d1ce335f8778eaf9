"""Deserialize a channel's messages, by the definition in the bag or else by ROS 2's standard types."""

import re
import struct
from collections import deque
from functools import lru_cache, reduce
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.formats.bags.bag_files import Channel
from diskreplay.optional import require

_IDL_HEADING = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)
_STAMP_OFFSET = 4
"""In ROS 1 a sequence number comes before the stamp, and in ROS 2 the byte order does."""
_STAMP_END = 12
_LITTLE_ENDIAN_STAMP = struct.Struct("<II")
_BIG_ENDIAN_STAMP = struct.Struct(">II")


class UnknownType(InvalidInput):
    """A topic's messages cannot be deserialized."""


class MessageType:
    """What a topic's messages are.

    Attributes:
        name: In ROS 2's spelling, such as "sensor_msgs/msg/Image".
        fields: The names of its fields.
        joint_field: The field that lists the joints which its arrays are about, if it has one.
    """

    def __init__(self, name: str, store: Any, is_ros1: bool):
        self.name = name
        described = dict(store.fielddefs[name][1])
        self.fields = list(described)
        self._is_ros1 = is_ros1
        self._deserialize = store.deserialize_ros1 if is_ros1 else store.deserialize_cdr
        self._has_header = "header" in described and described["header"][1] == "std_msgs/msg/Header"
        lists = [field for field, (kind, _) in described.items() if kind.name in ("ARRAY", "SEQUENCE")]
        self.joint_field = next((field for field in ("name", "joint_names") if field in lists), None)
        self._recent_joints: deque[tuple[bytes, tuple[str, ...]]] = deque(maxlen=4)

    def read(self, data: bytes) -> Any:
        return self._deserialize(data, self.name)

    def joints(self, data: bytes) -> tuple[str, ...]:
        """Return the joints that a message lists. Most repeat an earlier list byte for byte, and are not parsed."""
        for serialized, names in self._recent_joints:
            if data.startswith(serialized, _STAMP_END):
                return names
        message = self.read(data)
        names = tuple(getattr(message, str(self.joint_field)))
        if self._has_header and self.fields[:2] == ["header", self.joint_field]:
            end = self._after_string(_STAMP_END, message.header.frame_id) + 4  # the number of joints
            end = reduce(self._after_string, names, end)
            self._recent_joints.appendleft((data[_STAMP_END:end], names))
        return names

    def _after_string(self, position: int, text: str) -> int:
        """A string is its length and its bytes. ROS 2 adds a zero, and pads it to a multiple of four."""
        size = len(text.encode())
        return position + 4 + (size if self._is_ros1 else size // 4 * 4 + 4)

    def stamp(self, data: bytes) -> int:
        """Return a message's header stamp in nanoseconds, or 0 if it has none."""
        if not self._has_header:
            return 0
        if self.fields[0] == "header":  # Most messages are never taken by a tick, so they need not be deserialized.
            layout = _LITTLE_ENDIAN_STAMP if self._is_ros1 or data[1] else _BIG_ENDIAN_STAMP
            seconds, nanoseconds = layout.unpack_from(data, _STAMP_OFFSET)
        else:
            stamp = self.read(data).header.stamp
            seconds, nanoseconds = stamp.sec, stamp.nanosec
        return seconds * 10**9 + nanoseconds


def type_of(channel: Channel) -> MessageType:
    if channel.encoding not in ("ros1", "cdr"):
        raise UnknownType(
            f"the messages of {channel.topic} are {channel.encoding or 'of no known encoding'}, and not ROS messages. "
            "Read them with the mcap library, and give the arrays to dr.align."
        )
    try:
        return _defined(channel.type, channel.definition, channel.is_idl, channel.encoding == "ros1")
    except (KeyError, require("rosbags.typesys", "ros").TypesysError) as error:
        raise UnknownType(
            f"{channel.topic} has the type {channel.type}, of which the bag holds no usable definition. Where that "
            "type is installed, `ros2 bag convert` to MCAP adds it."
        ) from error


@lru_cache(256)
def _defined(name: str, definition: str, is_idl: bool, is_ros1: bool) -> MessageType:
    """Each type has a store of its own, so that one bad definition spoils no other topic."""
    typesys = require("rosbags.typesys", "ros")
    if name.count("/") == 1:
        name = name.replace("/", "/msg/")
    # Only ROS 2 up to Humble leaves the definitions out.
    store = typesys.get_typestore(typesys.Stores.EMPTY if definition else typesys.Stores.ROS2_HUMBLE)
    if is_idl:
        for part in filter(str.strip, _IDL_HEADING.split(definition)):
            store.register(typesys.get_types_from_idl(part))
    elif definition:
        store.register(typesys.get_types_from_msg(definition, name))
    store.get_msgdef(name)  # This fails if the type, or one inside it, is not defined.
    return MessageType(name, store, is_ros1)
