"""Work out what each `--map` names in a bag, and read it at given ticks."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.align import latest
from diskreplay.formats.arrays import media
from diskreplay.formats.arrays.lazy import TEXT, Array, Lazy
from diskreplay.formats.bags import image_messages, message_paths
from diskreplay.formats.bags.topics import Topic, Track, name_of_topic
from diskreplay.formats.ingest.blame import blaming
from diskreplay.formats.ingest.column_choice import column_numbers
from diskreplay.text import first_few

_SOURCE = re.compile(r"(?P<topic>[^.\[\]]+)(?P<path>(\.\w+)*)(\[(?P<columns>[^\]]+)\])?")
TRANSFORMS = "tf2_msgs/msg/TFMessage"

Tracks = Callable[[Topic, tuple[int, ...]], Track]
"""Gives the track of a topic's messages that list certain sets of joints, or with no sets, of all its messages."""


@dataclass(frozen=True)
class TopicPath:
    """The right side of a `--map`: TOPIC.FIELD[COLUMNS]."""

    text: str
    topic: str
    path: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "TopicPath":
        match = _SOURCE.fullmatch(text)
        if not match:
            raise InvalidInput(f"{text} is not a topic, or a field of one. Write it as /joint_states.position.")
        columns = tuple(each.strip() for each in match["columns"].split(",")) if match["columns"] else ()
        return cls(text, name_of_topic(match["topic"]), tuple(match["path"].split(".")[1:]), columns)

    def positions(self, names: Sequence[str]) -> list[int]:
        """Return where the chosen columns are among those with these names."""
        chosen: list[int] = []
        for column in self.columns:
            found = column_numbers(column, names, len(names))
            if not found:
                raise InvalidInput(f"it has no column {column}. Choose among {first_few(names, 40)}.")
            chosen += found
        return chosen or list(range(len(names)))


@dataclass
class Signal:
    """One value from each message of a track."""

    label: str
    track: Track
    take: Callable[[Any], Any]
    first: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.first = np.asarray(self.take(self.track.message(0)))

    def at(self, ticks: np.ndarray) -> np.ndarray:
        rows, repeats = np.unique(latest(self.track.times, ticks), return_inverse=True)
        found = self.values(rows.tolist())
        return found if len(rows) == len(ticks) else found[repeats]

    def values(self, rows: Sequence[int]) -> np.ndarray:
        return np.array([self._checked(row) for row in rows], TEXT if self.is_text else self.first.dtype)

    def _checked(self, row: int) -> Any:
        try:
            value = self.take(self.track.message(row))
            if np.shape(value) != self.first.shape or not (self.is_text or value.dtype == self.first.dtype):
                raise InvalidInput(
                    f"it is {value.dtype} {value.shape}, and the first was {self.first.dtype} {self.first.shape}. "
                    "A field keeps one shape, so choose columns that every message has, or leave it out."
                )
        except InvalidInput as error:
            raise InvalidInput(f"{self.label}, message {row:,}: {error}") from error
        return value

    @property
    def is_text(self) -> bool:
        return self.first.dtype.kind == "U"


@dataclass
class BagField:
    """Signals side by side, or a single one of any shape."""

    label: str
    signals: list[Signal]
    names: list[str] | None = None
    order: list[int] | None = None
    """Where each column is among those of the signals."""
    is_image: bool = False
    depth_unit: str | None = None

    def array(self, ticks: np.ndarray) -> Array:
        sample = self._at(ticks[:1])
        shape = (len(ticks), *sample.shape[1:])
        track = self.signals[0].track
        kind = media.Decoded if track.topic.type.name == image_messages.COMPRESSED and self.is_image else Lazy
        rows = kind(shape, sample.dtype, lambda start, stop: self._at(ticks[start:stop]))
        if not self.is_image or not image_messages.is_jpeg(track.message(0)):
            return rows

        def files(start: int, stop: int) -> np.ndarray:
            return np.array([track.message(row).data.tobytes() for row in latest(track.times, ticks[start:stop])], "O")

        encoded = Lazy(shape[:1], np.dtype(object), files)
        return media.with_files(
            rows, encoded, sample[0], reverse_channels=image_messages.has_swapped_colours(track.message(0))
        )

    def joined(self, of_signals: list[np.ndarray]) -> np.ndarray:
        return of_signals[0] if self.order is None else np.column_stack(of_signals)[:, self.order]

    def _at(self, ticks: np.ndarray) -> np.ndarray:
        return self.joined([signal.at(ticks) for signal in self.signals])


def field_of(sources: list[TopicPath], topics: dict[str, Topic], tracks: Tracks) -> BagField:
    """Return the field that has these sources side by side."""
    parts = []
    for source in sources:
        with blaming(source.text, is_file=False):
            parts.append(_part(source, topics[source.topic], tracks))
    if len(parts) == 1:
        return parts[0]
    signals: list[Signal] = []
    order: list[int] = []
    names: list[str] = []
    full_names: list[str] = []
    for source, part in zip(sources, parts, strict=True):
        if part.is_image or part.signals[0].is_text:
            raise InvalidInput(f"{source.text} is not numbers, so it cannot be joined. Give it a field of its own.")
        stem = ".".join([source.topic[1:], *source.path])
        positions = part.order or [0]
        own = part.names or [f"{stem}.{position}" if part.order else stem for position in positions]
        order += [sum(signal.first.size for signal in signals) + position for position in positions]
        signals += part.signals
        names += own
        full_names += [f"{stem}.{name}" for name in own] if part.names else own
    label = ",".join(source.text for source in sources)
    return BagField(label, signals, names if len(set(names)) == len(names) else full_names, order)


def _part(source: TopicPath, topic: Topic, tracks: Tracks) -> BagField:
    if topic.type.name == TRANSFORMS:
        raise InvalidInput("its messages are about different frames. Publish the one that you need as a pose.")
    if topic.type.name in (image_messages.RAW, image_messages.COMPRESSED) and source.path in ((), ("data",)):
        if source.columns:
            raise InvalidInput("it is an image, which has no columns. Leave out the brackets.")
        signal = Signal(source.text, tracks(topic, ()), image_messages.pixels)
        unit = image_messages.depth_unit(signal.track.message(0), topic.name)
        return BagField(source.text, [signal], is_image=True, depth_unit=unit)

    first = topic.message(topic.entries[0])
    has_only_data = set(topic.type.fields) <= {"header", "layout", "data"}
    path = source.path or (("data",) if has_only_data else ())
    value = message_paths.value_at(first, path)
    if topic.joints and isinstance(value, np.ndarray):
        return _joints(source, topic, tracks)
    if isinstance(value, str):
        return BagField(
            source.text, [Signal(source.text, tracks(topic, ()), partial(message_paths.value_at, path=path))]
        )
    names = message_paths.column_names(value)
    if topic.joints and (names or isinstance(value, list)):
        raise InvalidInput(
            f"its arrays go by joint name. Name one of them: {first_few(message_paths.choices(first), 20)}."
        )
    sample = message_paths.numbers(value)
    if not sample.size:
        raise InvalidInput(f"it is empty. Name one of {first_few(message_paths.choices(first), 20)}.")
    positions = source.positions(names or [str(position) for position in range(sample.size)])

    def take(message: Any) -> np.ndarray:
        found = message_paths.numbers(message_paths.value_at(message, path))
        return found.ravel()[: max(positions) + 1] if source.columns else found

    signal = Signal(source.text, tracks(topic, ()), take)
    chosen = [names[position] for position in positions] if names else None
    return BagField(source.text, [signal], chosen, positions if signal.first.ndim else None)


def _joints(source: TopicPath, topic: Topic, tracks: Tracks) -> BagField:
    """Joints that always come together make one signal."""
    known = list(topic.joints)
    names = [known[position] for position in source.positions(known)]
    together: dict[tuple[int, ...], list[str]] = {}
    for name in dict.fromkeys(names):
        together.setdefault(topic.joints[name], []).append(name)

    def take(message: Any, wanted: list[str]) -> np.ndarray:
        listed = getattr(message, str(topic.type.joint_field))
        array = message_paths.value_at(message, source.path)
        if len(array) != len(listed) or len(set(listed)) != len(listed):
            raise InvalidInput(
                f"it has {len(array):,} values for the joints {first_few(listed)}. Name another field, or choose the "
                "joints that have one value each, as in FIELD[elbow,wrist]."
            )
        return array if listed == wanted else array[[listed.index(name) for name in wanted]]

    signals = [
        Signal(source.text, tracks(topic, sets), partial(take, wanted=wanted)) for sets, wanted in together.items()
    ]
    side_by_side = [name for wanted in together.values() for name in wanted]
    return BagField(source.text, signals, names, [side_by_side.index(name) for name in names])
