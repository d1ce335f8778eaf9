"""Choose a bag's ticks, and cut the episode where a topic is stale. All times here are nanoseconds."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from diskreplay.block import portions
from diskreplay.errors import InvalidInput
from diskreplay.formats.align import is_stale, latest, tick_count, tolerance_of
from diskreplay.formats.bags.events import messages_of
from diskreplay.formats.bags.topics import ROWS_AT_ONCE, SECOND, Track, on_disk
from diskreplay.formats.ingest.table import Job

PERIODS_OF_TOLERANCE = 5
LEAST_TOLERANCE = 0.1
"""With no `--tolerance`, a value may be five of its topic's periods old, or this many seconds if that is more."""


class Timeline:
    """The ticks at which every track has a value that is new enough.

    Attributes:
        stretches: The ticks of each episode.
    """

    def __init__(
        self, bag: str, tracks: list[Track], texts: list[Track], events: list[Track], clock: Track | float, job: Job
    ):
        """`texts` are those of the tracks that only give text, which holds until the next message.

        `events` are further tracks, of rewards and flags, which a step can do without. A float clock is a rate.
        """
        self._bag = bag
        self._job = job
        self._tracks = tracks
        self._events = events
        self._clock = clock
        self._limits = {track: math.inf if track in texts else self._tolerance(track) for track in tracks}
        self._start = max(int(track.times[0]) for track in tracks)
        self._stop = self._end()
        self._counts = {track: Counter[str]() for track in tracks}
        self._cuts: list[int] = []
        ticks = on_disk(self._fresh_ticks())
        if not len(ticks):
            spans = ", ".join(
                f"{t.topic.name} {t.times[0] / SECOND:.3f} to {t.times[-1] / SECOND:.3f} s" for t in tracks
            )
            raise InvalidInput(
                f"at no tick does every topic have a value within its tolerance. They span: {spans}. Leave out a "
                "topic that comes too late, or raise the tolerance of a rare one, as in --tolerance TOPIC=inf."
            )
        self.stretches = [ticks[start:stop] for start, stop in pairwise([0, *self._cuts, len(ticks)])]
        self._report(ticks)

    def _tolerance(self, track: Track) -> float:
        default = max(LEAST_TOLERANCE, PERIODS_OF_TOLERANCE * track.period() / SECOND)
        return float(np.rint(tolerance_of(track.topic.name, self._job.tolerance, default) * SECOND))

    def _end(self) -> int:
        """The time of the last message, or of the last before a clock was set back."""
        jumped = [track for track in self._tracks + self._events if track.jump]
        if not jumped:
            return max(int(track.times[-1]) for track in self._tracks)
        track = min(jumped, key=lambda track: track.times[-1])
        what = (
            f"the clock of {track.topic.name} runs backwards by {track.jump / SECOND:g} s, "
            f"{(track.times[-1] - track.times[0]) / SECOND:.3f} s after its first message"
        )
        if not self._job.partial:
            raise InvalidInput(f"{what}. Pass --partial to import what comes before, or leave that topic out.")
        self._job.skip(f"the rest of {self._bag}, where {what}")
        return int(track.times[-1])

    def _ticks(self) -> Iterator[np.ndarray]:
        if isinstance(self._clock, Track):
            previous = self._start - 1
            for times in portions(self._clock.times, ROWS_AT_ONCE):
                times = np.unique(times[(times > previous) & (times <= self._stop)])
                if len(times):
                    previous = times[-1]
                    yield times
            return
        samples = sum(len(track.times) for track in self._tracks)
        count = tick_count(self._clock, (self._stop - self._start) / SECOND, samples)
        for first in range(0, count, ROWS_AT_ONCE):
            numbers = np.arange(first, min(first + ROWS_AT_ONCE, count))
            yield self._start + np.rint(numbers * SECOND / self._clock).astype(np.int64)

    def _longest_step(self) -> float:
        """A pause in the clock's own topic has no ticks that could be stale, and yet no step may span it."""
        if not isinstance(self._clock, Track):
            return math.inf
        return max(self._limits[self._clock], PERIODS_OF_TOLERANCE * self._clock.period())

    def _fresh_ticks(self) -> Iterator[np.ndarray]:
        """Yield the ticks that are kept, and note where they are not consecutive."""
        longest_step = self._longest_step()
        kept = 0
        previous_tick = self._start
        was_fresh = True
        for ticks in self._ticks():
            is_fresh = np.ones(len(ticks), bool)
            for track in self._tracks:
                stale = is_stale(ticks - track.times[latest(track.times, ticks)], ticks, self._limits[track])
                self._counts[track]["stale"] += int(np.count_nonzero(stale))
                is_fresh &= ~stale
            is_break = np.append(not was_fresh, ~is_fresh[:-1]) | (np.diff(ticks, prepend=previous_tick) > longest_step)
            self._cuts += [kept + row for row in np.flatnonzero(is_break[is_fresh]).tolist() if kept + row]
            kept += int(np.count_nonzero(is_fresh))
            previous_tick = ticks[-1]
            was_fresh = is_fresh[-1]
            yield ticks[is_fresh]

    def _report(self, ticks: np.ndarray) -> None:
        for track, counts in self._counts.items():
            counts.update(messages=len(track.times), used=_used(track, ticks))
            counts.update(lost=_lost(track) if self._limits[track] < math.inf else 0)
            self._add_to_report(track.topic.name, counts)
        for track in self._events:
            used = sum(int(np.ptp(_span(track, own))) for own in self.stretches)
            self._add_to_report(track.topic.name, Counter(messages=len(track.times), used=used))
        wait = (self._start - min(int(track.times[0]) for track in self._tracks)) / SECOND
        if wait >= 1:
            last = max(self._tracks, key=lambda track: track.times[0])
            self._job.skip(f"the first {wait:.1f} s of {self._bag}, before {last.topic.name} has begun")
        if self._cuts:
            before, after = (int(ticks[self._cuts[0] + side]) for side in (-1, 0))
            self._job.skip(
                f"the gaps in {self._bag}, which is cut into {len(self.stretches):,} episodes: the first is from "
                f"{(before - self._start) / SECOND:.3f} to {(after - self._start) / SECOND:.3f} s, where "
                f"{self._stale_between(before, after)} (to hold its values longer, raise --tolerance)"
            )

    def _stale_between(self, before: int, after: int) -> str:
        def overdue(track: Track) -> float:
            first, last = latest(track.times, np.array([before, after]))
            times = np.append(track.times[first : min(last, first + ROWS_AT_ONCE) + 1], after)
            return np.diff(times).max() - self._limits[track]

        track = max(self._tracks, key=overdue)
        return f"{track.topic.name} is older than {self._limits[track] / SECOND:.3g} s"

    def _add_to_report(self, topic: str, counts: Counter[str]) -> None:
        """A topic has one line, however many bags there are."""
        total = self._job.topic_counts.setdefault(topic, Counter())
        self._job.notes["skipped"].pop(_line(topic, total), None)
        total.update(counts)
        self._job.skip(_line(topic, total))


def _line(topic: str, counts: Counter[str]) -> str:
    return (
        f"{topic}: {counts['messages'] - counts['used']:,} of {counts['messages']:,} messages dropped, since no tick "
        f"took them; {counts['stale']:,} ticks stale; about {counts['lost']:,} messages missing from the recording"
    )


def _used(track: Track, ticks: np.ndarray) -> int:
    """Count the messages that some tick takes."""
    count = 0
    previous = -1
    for some in portions(ticks, ROWS_AT_ONCE):
        rows = latest(track.times, some)
        count += int(np.count_nonzero(np.diff(rows, prepend=previous)))
        previous = rows[-1]
    return count


def _span(track: Track, ticks: np.ndarray) -> tuple[int, int]:
    """The first of the events that an episode has, and the one after its last."""
    return messages_of(track, ticks, 0, 1)[0], messages_of(track, ticks, len(ticks) - 1, len(ticks))[-1]


def _lost(track: Track) -> int:
    """Estimate how many more messages the track would have at its usual rate."""
    return max(0, round(int(track.times[-1] - track.times[0]) / track.period()) + 1 - len(track.times))
