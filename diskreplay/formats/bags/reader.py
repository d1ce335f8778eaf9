"""The reader for bags: a table for each stretch of a bag in which all the mapped topics have values."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.align import check_tolerance, checked_rate, latest
from diskreplay.formats.arrays.lazy import Array, Lazy
from diskreplay.formats.bags import bag_files
from diskreplay.formats.bags.contents import listing
from diskreplay.formats.bags.events import event_array, is_event
from diskreplay.formats.bags.mapped_topics import BagField, TopicPath, field_of
from diskreplay.formats.bags.timeline import Timeline
from diskreplay.formats.bags.topics import SECOND, Recording, Topic, Track, record
from diskreplay.formats.ingest.key_roles import SKIP, usual_field
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.store.meaning import DEPTH, FPS, NAMES, Meaning
from diskreplay.text import first_few

SUFFIXES = (".bag", ".bag.active", ".db3", ".mcap")
TIME = "time_ns"
SOURCE_TIME = "source_time_ns"
_SAME_RATE = 0.02
"""Two measured rates are the same if they differ by less than this share."""


def recognises(path: Path, head: bytes) -> bool:
    if path.is_dir():
        metadata = path / bag_files.METADATA_FILE
        return metadata.is_file() and bag_files.METADATA_KEY.encode() in metadata.read_bytes()
    is_database = head.startswith(bag_files.SQLITE_MAGIC) and path.suffix.lower() == ".db3"
    return is_database or head.startswith((bag_files.ROS1_MAGIC, bag_files.MCAP_MAGIC))


def read(path: Path, job: Job) -> Iterator[Table]:
    sources = _sources(path, job)
    clock = _rate_or_topic(job.clock)
    wanted = [source.topic for listed in sources.values() for source in listed]
    wanted = list(dict.fromkeys([*wanted, clock] if isinstance(clock, str) else wanted))
    check_tolerance(job.tolerance, wanted)
    with ExitStack() as stack:
        recording = record(path, wanted, job, stack)
        sources = _readable(sources, recording, wanted, path, job)
        use_stamps = _share_a_clock(list(recording.topics.values()), job)
        track_of = cache(lambda topic, joint_sets: Track.of(topic, joint_sets, use_stamps))
        fields = {name: field_of(listed, recording.topics, track_of) for name, listed in sources.items()}

        signals = [signal for name, field in fields.items() if not is_event(name, field) for signal in field.signals]
        tracks = list(dict.fromkeys(signal.track for signal in signals))
        texts = [track for track in tracks if all(signal.is_text for signal in signals if signal.track is track)]
        ticking: Track | float
        if isinstance(clock, str):
            # Where several publishers share the topic, each one's messages would otherwise be ticks.
            own = [track for track in tracks if track.topic.name == clock]
            ticking = max(own, key=lambda track: len(track.times)) if own else track_of(recording.topics[clock], ())
        else:
            ticking = clock or _default_clock(fields, job)
        timed = [*tracks, ticking] if isinstance(ticking, Track) and ticking not in tracks else tracks
        every = dict.fromkeys(signal.track for field in fields.values() for signal in field.signals)
        events = [track for track in every if track not in timed]
        timeline = Timeline(path.name, timed, texts, events, ticking, job)
        _note_rate(ticking, job)

        ends_early = recording.is_cut_off or any(track.jump for track in timed + events)
        for number, ticks in enumerate(timeline.stretches, 1):
            table = _table(fields, tracks, ticks, job)
            table.episode = f"the episode from {ticks[0] / SECOND:.3f} s"
            table.is_cut = ends_early or number < len(timeline.stretches)
            yield table


def _sources(path: Path, job: Job) -> dict[str, list[TopicPath]]:
    sources: dict[str, list[TopicPath]] = {}
    for name, text in job.mapping:
        if name.startswith("/") and not text.startswith("/"):  # It was written as TOPIC=FIELD.
            name, text = text, name
        if name != SKIP:
            sources.setdefault(usual_field(name) or name, []).append(TopicPath.parse(text))
    missing = [role for role in ("observation", "action") if not any(name.split("/")[0] == role for name in sources)]
    if missing:
        raise InvalidInput(f"a bag does not say which topics are the {' and the '.join(missing)}. {listing(path)}")
    return sources


def _rate_or_topic(clock: str | float | None) -> str | float | None:
    if isinstance(clock, str):
        with suppress(ValueError):
            clock = float(clock)
    if isinstance(clock, str):
        return TopicPath.parse(clock).topic
    return None if clock is None else checked_rate(clock)


def _readable(
    sources: dict[str, list[TopicPath]], recording: Recording, wanted: list[str], path: Path, job: Job
) -> dict[str, list[TopicPath]]:
    """Refuse a topic that is absent or cannot be read. With --partial, a field that can be done without is left out."""
    absent = [topic for topic in wanted if topic not in recording.topics and topic not in recording.unknown]
    if absent:
        raise InvalidInput(f"it has no messages on {first_few(absent)}. {listing(path)}")
    kept = {name: listed for name, listed in sources.items() if all(s.topic in recording.topics for s in listed)}
    is_enough = {"observation", "action"} <= {name.split("/")[0] for name in kept}
    for topic, error in recording.unknown.items():
        if not is_enough or topic == _rate_or_topic(job.clock):
            raise error
        if not job.partial:
            raise InvalidInput(f"{error} Or pass --partial to import the other fields.")
        job.skip(f"the fields from {topic}: {error}")
    return kept


def _share_a_clock(topics: list[Topic], job: Job) -> bool:
    """Whether the header stamps can be compared with each other, and with the times of topics that have none."""
    leads = {}
    for topic in topics:
        first = topic.entries[:5]
        if len(first) > 1:  # A latched message may have been stamped long ago.
            leads[topic.name] = np.median(first["stamp"] - first["received"]) / SECOND if topic.is_stamped else 0
    ahead, behind = (choose(leads, key=leads.__getitem__, default="") for choose in (max, min))
    if leads and leads[ahead] - leads[behind] > 1:
        job.assume(
            f"all messages are timed by when they were recorded, since {ahead} and {behind} keep different clocks"
        )
        return False
    for topic in topics:
        if not topic.is_stamped:
            job.assume(f"{topic.name} has no header stamps, so its messages are timed by when they were recorded")
    return True


def _default_clock(fields: dict[str, BagField], job: Job) -> Track:
    """The slowest camera, or with none, the slowest of the observation's topics."""
    observed = [field for name, field in fields.items() if name.startswith("observation")]
    candidates = [field for field in observed if field.is_image] or observed
    tracks = [signal.track for field in candidates for signal in field.signals if not signal.is_text]
    periodic = [track for track in tracks if len(track.times) > 1]
    if not periodic:
        raise InvalidInput("no topic of the observation has two messages. Name a topic or a rate with --clock.")
    slowest = max(track.period() for track in periodic)
    track = next(track for track in periodic if track.period() >= 0.9 * slowest)
    job.assume(f"each message of {track.topic.name} is a step (otherwise name a topic or a rate with --clock)")
    return track


def _note_rate(clock: Track | float, job: Job) -> None:
    rate = clock
    if isinstance(rate, Track):
        measured = SECOND / rate.period()
        rate = round(measured) if abs(round(measured) - measured) < _SAME_RATE * measured else round(measured, 2)
    earlier = Meaning({**job.attrs, **(job.store_attrs or {})}, {}).fps
    if not rate:
        return
    if earlier is None:
        job.attrs[FPS] = int(rate) if rate == int(rate) else rate
    elif abs(rate - earlier) > _SAME_RATE * earlier:
        raise InvalidInput(
            f"its steps come at {rate:g} Hz, and the earlier ones at {earlier:g} Hz. Pass --clock {earlier:g}, or use "
            "another store."
        )


def _table(fields: dict[str, BagField], tracks: list[Track], ticks: np.ndarray, job: Job) -> Table:
    table = Table("ROS bag", {}, is_mapped=True, done="truncated")
    roles: dict[str, str] = {}
    described: dict[str, dict[str, Any]] = {NAMES: {}, DEPTH: {}}
    for name, field in fields.items():
        label = f"{field.label} as {name}" if field.label in roles else field.label
        roles[label] = name
        table.arrays[label] = event_array(name, field, ticks) if is_event(name, field) else field.array(ticks)
        if field.names:
            described[NAMES][label] = field.names
        if field.depth_unit:
            described[DEPTH][label] = {"depth_unit": field.depth_unit}
    if (SKIP, TIME) not in job.mapping:
        roles["the ticks"] = TIME
        table.arrays["the ticks"] = ticks
    if (SKIP, SOURCE_TIME) not in job.mapping:
        for topic in dict.fromkeys(track.topic for track in tracks):
            label = f"the times of {topic.name}"
            roles[label] = f"{SOURCE_TIME}/{topic.name[1:].replace('/', '_')}"
            table.arrays[label] = _source_times([track for track in tracks if track.topic is topic], ticks)
    table.roles = roles
    table.field_attrs = described
    return table


def _source_times(tracks: list[Track], ticks: np.ndarray) -> Array:
    """The time of the oldest message that each tick takes from these tracks."""

    def read_rows(start: int, stop: int) -> np.ndarray:
        return np.min([track.times[latest(track.times, ticks[start:stop])] for track in tracks], axis=0)

    return Lazy(ticks.shape, ticks.dtype, read_rows)
