"""Say what a bag holds, and suggest the options that import it."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, MissingDependency
from diskreplay.formats.bags import bag_files, image_messages, message_paths
from diskreplay.formats.bags.bag_files import Channel, CutOff
from diskreplay.formats.bags.mapped_topics import TRANSFORMS
from diskreplay.formats.bags.message_types import type_of
from diskreplay.formats.bags.topics import SECOND, name_of_topic
from diskreplay.formats.ingest.key_roles import map_option
from diskreplay.text import counted, first_few

_COMMAND = re.compile(r"command|cmd|action|target|goal|leader|master|desired|teleop", re.IGNORECASE)
_INSTRUCTION = re.compile(r"task|instruction|language", re.IGNORECASE)
_NOT_A_CAMERAS_NAME = ("image", "image_raw", "image_rect", "image_rect_raw", "compressed", "compressedDepth")
_USUAL_PATHS = ("position", "points.0.positions", "twist.linear.x", "pose.position.x")
"""A message that has one of these is best taken by it, or by the group that it starts with."""


@dataclass
class Seen:
    """A topic's first message, and when its messages came."""

    channel: Channel
    data: bytes
    first_time: int
    last_time: int
    count: int = 0

    @property
    def rate(self) -> float:
        return (self.count - 1) * SECOND / (self.last_time - self.first_time) if self.last_time > self.first_time else 0

    def message(self) -> Any:
        """Return the first message, or None if it or its image cannot be read."""
        try:
            message = type_of(self.channel).read(self.data)
            if _is_image(message):
                image_messages.pixels(message)
        except MissingDependency:
            raise
        except Exception:  # The other topics may be all that is wanted.
            return None
        return message


def listing(path: Path) -> str:
    """Return a line for each topic, and then the suggested options."""
    seen: dict[str, Seen] = {}
    with suppress(CutOff):  # The import will say so.
        for channel, time, data in bag_files.messages(path):
            if channel.topic not in seen:
                seen[channel.topic] = Seen(channel, data, time, time)
            seen[channel.topic].count += 1
            seen[channel.topic].last_time = time
    if not seen:
        raise InvalidInput("it holds no message that can be read. Check that the recording, or its copy, finished.")
    topics = {name_of_topic(name): seen[name] for name in sorted(seen)}
    messages = {name: topic.message() for name, topic in topics.items()}
    width = max(map(len, topics))
    lines = [
        f"  {name:{width}}  {topic.channel.type}, {_how_many(topic)}: {_contents(messages[name])}"
        for name, topic in topics.items()
    ]
    readable = {name: message for name, message in messages.items() if message is not None}
    options = _suggestion(readable, {name: topic.rate for name, topic in topics.items()})
    return "\n".join(["Its topics are:", *lines, "Going by their names, add:", f"  {options}"])


def _how_many(topic: Seen) -> str:
    return f"{topic.count:,} at {topic.rate:.3g} Hz" if topic.rate else counted(topic.count, "message")


def _is_image(message: Any) -> bool:
    return message.__msgtype__ in (image_messages.RAW, image_messages.COMPRESSED)


def _contents(message: Any) -> str:
    if message is None:
        return "cannot be read"
    if _is_image(message):
        image = image_messages.pixels(message)
        return f"{image.dtype} {image.shape}"
    joints = getattr(message, "name", getattr(message, "joint_names", None))
    named = f"; joints {first_few(joints, 20)}" if isinstance(joints, list) and joints else ""
    return first_few(message_paths.choices(message), 14) + named


def _suggestion(messages: dict[str, Any], rates: dict[str, float]) -> str:
    cameras = [name for name, message in messages.items() if _is_image(message)]
    cameras = [name for name in cameras if f"{name}/compressed" not in cameras]
    state = []
    action = []
    instructions = []
    for name, message in messages.items():
        if _is_image(message) or message.__msgtype__ == TRANSFORMS:
            continue
        if isinstance(getattr(message, "data", None), str):
            instructions += [name] if _INSTRUCTION.search(name) else []
        elif _COMMAND.search(name) and (source := _numbers_of(name, message)):
            action.append(source)
        elif message.__msgtype__ == "sensor_msgs/msg/JointState" and len(message.position):
            state.append(f"{name}.position")
    options = [map_option(f"observation/images/{short}", name) for name, short in _short_names(cameras).items()]
    if state or not cameras:
        options.append(map_option("observation/state", ",".join(state) or "TOPIC.FIELD"))
    options.append(map_option("action", ",".join(action) or "TOPIC.FIELD"))
    options += [map_option("task", name) for name in instructions[:1]]
    if cameras:
        options.append(f"--clock {min(cameras, key=rates.__getitem__)}")
    return " ".join(options)


def _numbers_of(topic: str, message: Any) -> str | None:
    for path in _USUAL_PATHS:
        with suppress(InvalidInput):
            value = message_paths.value_at(message, path.split("."))
            if np.size(value):
                return f"{topic}.{path if np.ndim(value) else path.partition('.')[0]}"
    with suppress(InvalidInput):
        is_jointed = hasattr(message, "name") or hasattr(message, "joint_names")
        return topic if message_paths.numbers(message).size and not is_jointed else None
    return None


def _short_names(cameras: list[str]) -> dict[str, str]:
    """Call /wrist/image_raw/compressed "wrist", unless that makes two alike."""
    parts = {name: name[1:].split("/") for name in cameras}
    short = {name: "_".join(part for part in parts[name] if part not in _NOT_A_CAMERAS_NAME) for name in cameras}
    counts = Counter(short.values())
    return {name: each if each and counts[each] == 1 else "_".join(parts[name]) for name, each in short.items()}
