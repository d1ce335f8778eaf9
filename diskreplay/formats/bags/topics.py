"""Keep the wanted topics' messages and their times in temporary files, so that memory does not grow with a bag."""

import os
import struct
import tempfile
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from diskreplay.block import portions
from diskreplay.errors import InvalidInput
from diskreplay.formats.bags import bag_files
from diskreplay.formats.bags.bag_files import Channel, CutOff
from diskreplay.formats.bags.message_types import MessageType, UnknownType, type_of
from diskreplay.formats.ingest.table import Job

SECOND = 10**9
ROWS_AT_ONCE = 1 << 14
ENTRY = np.dtype([(name, "<i8") for name in ("received", "stamp", "offset", "size", "joints")])
"""What is known of a message. `joints` numbers the set of joints that it lists."""
_PACKED_ENTRY = struct.Struct("<5q")


def on_disk(pieces: Iterable[np.ndarray], dtype: Any = np.int64) -> np.ndarray:
    """Concatenate arrays into one that is mapped from a temporary file."""
    with tempfile.TemporaryFile() as file:
        for piece in pieces:
            file.write(piece.tobytes())
        return _mapped(file, dtype)


def _mapped(file: IO[bytes], dtype: Any) -> np.ndarray:
    file.flush()
    return np.asarray(np.memmap(file, dtype, "r")) if file.tell() else np.empty(0, dtype)


class Topic:
    """A topic's messages, in the order in which they were written.

    Attributes:
        entries: An `ENTRY` for each message, once `finish` has been called.
        joints: The joints in the order in which they first came, each with the numbers of the sets that list it.
    """

    def __init__(self, channel: Channel, stack: ExitStack):
        self.name = name_of_topic(channel.topic)
        self.type: MessageType = type_of(channel)
        self.entries = np.empty(0, ENTRY)
        self.joints: dict[str, tuple[int, ...]] = {}
        self._joint_sets: dict[frozenset[str], int] = {}
        self._data = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._index = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._size = 0

    def add(self, received: int, data: bytes) -> None:
        joints = self._joint_set(data) if self.type.joint_field else 0
        self._index.write(_PACKED_ENTRY.pack(received, self.type.stamp(data), self._size, len(data), joints))
        self._size += self._data.write(data)

    def _joint_set(self, data: bytes) -> int:
        """An arm and its gripper often share a topic, and each lists only its own joints."""
        names = self.type.joints(data)
        key = frozenset(names)
        if key not in self._joint_sets:
            self._joint_sets[key] = len(self._joint_sets)
            for name in dict.fromkeys(names):
                self.joints[name] = (*self.joints.get(name, ()), self._joint_sets[key])
        return self._joint_sets[key]

    def finish(self) -> None:
        self._data.flush()
        self.entries = _mapped(self._index, ENTRY)

    def message(self, entry: np.void) -> Any:
        return self.type.read(os.pread(self._data.fileno(), entry["size"], entry["offset"]))

    @property
    def is_stamped(self) -> bool:
        """Publishers that never set the header's stamp leave it at zero."""
        return bool(self.entries["stamp"][-1])


@dataclass(eq=False)
class Track:
    """The messages that give one value over time: all of a topic's, or those that list certain joints."""

    topic: Topic
    entries: np.ndarray
    times: np.ndarray
    """Nanoseconds, which never decrease."""
    jump: int = 0
    """How many nanoseconds the clock went back after the last of `times`. Later messages are left out."""

    @classmethod
    def of(cls, topic: Topic, joint_sets: tuple[int, ...], use_stamps: bool) -> "Track":
        entries = topic.entries
        if joint_sets:
            entries = on_disk(
                (some[np.isin(some["joints"], joint_sets)] for some in portions(entries, ROWS_AT_ONCE)), ENTRY
            )
        column = "stamp" if use_stamps and topic.is_stamped else "received"
        times = on_disk(some[column] for some in portions(entries, ROWS_AT_ONCE))
        for start in range(0, len(times), ROWS_AT_ONCE):
            gaps = np.diff(times[start : start + ROWS_AT_ONCE + 1])
            for row in np.flatnonzero(gaps < 0)[:1]:
                return cls(topic, entries[: start + row + 1], times[: start + row + 1], -int(gaps[row]))
        return cls(topic, entries, times)

    def message(self, row: int) -> Any:
        return self.topic.message(self.entries[row])

    def period(self) -> float:
        """The usual time from one message to the next, in nanoseconds. It is infinite if there is only one."""
        rows = np.arange(0, len(self.times) - 1, len(self.times) // ROWS_AT_ONCE + 1)
        gaps = self.times[rows + 1] - self.times[rows]
        if not gaps.any():
            return np.inf
        # The mean evens out jitter, and the median keeps pauses and lost messages out of it.
        return float(gaps[(gaps > 0) & (gaps <= 1.5 * np.median(gaps[gaps > 0]))].mean())


def name_of_topic(spelling: str) -> str:
    """ROS 1 lets a bag leave out the first slash."""
    return "/" + spelling.strip("/")


@dataclass
class Recording:
    """What one pass through a bag has found."""

    topics: dict[str, Topic]
    unknown: dict[str, UnknownType]
    """Why each of the other wanted topics cannot be read."""
    is_cut_off: bool = False


def record(path: Path, wanted: Collection[str], job: Job, stack: ExitStack) -> Recording:
    """Read the bag, and keep the wanted topics until `stack` closes."""
    found = Recording({}, {})
    by_channel: dict[Channel, Topic | None] = {}

    def topic_of(channel: Channel) -> Topic | None:
        name = name_of_topic(channel.topic)
        if name not in wanted:
            return None
        try:
            if name not in found.topics:
                found.topics[name] = Topic(channel, stack)
            elif type_of(channel).name != found.topics[name].type.name:
                types = f"{found.topics[name].type.name} and {channel.type}"
                raise InvalidInput(f"{name} has messages of two types, {types}. Leave it out, or filter the bag.")
        except UnknownType as error:
            found.unknown[name] = error
            return None
        return found.topics[name]

    count = 0
    try:
        for channel, received, data in bag_files.messages(path):
            count += 1
            if channel not in by_channel:
                by_channel[channel] = topic_of(channel)
            if topic := by_channel[channel]:
                topic.add(received, data)
    except CutOff as error:
        what = f"cut off or damaged after {count:,} messages ({error})"
        if not count:
            raise InvalidInput(f"it is {what}. Copy it again, or leave it out.") from error
        if not job.partial:
            raise InvalidInput(f"it is {what}. Copy it again, or pass --partial to import those.") from error
        job.skip(f"the end of {path.name}, which is {what}")
        found.is_cut_off = True
    for topic in found.topics.values():
        topic.finish()
    return found
