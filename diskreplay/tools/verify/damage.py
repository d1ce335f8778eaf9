"""From the checksums of all runs to the episodes that are hit, and the runs that a repair keeps."""

from typing import NamedTuple

import numpy as np

from diskreplay.block import End
from diskreplay.storage import records as r
from diskreplay.storage.checking.checksums import Checked
from diskreplay.storage.manifest import Manifest
from diskreplay.store.read import spill
from diskreplay.store.read.episode_edits import EpisodeEdits

# How well a reading of a bad run's record fits the sound runs.
_IMPOSSIBLE = 0
_POSSIBLE = 1
_ADJOINS = 2


class RunTable(NamedTuple):
    """Columns with an entry for each run. Those of a bad run come from a record that may be wrong."""

    part: np.ndarray
    run: np.ndarray
    episode: np.ndarray
    step: np.ndarray
    """The number of its first step within the episode."""
    length: np.ndarray
    end: np.ndarray
    evicted: np.ndarray
    """How many of its first steps are evicted."""
    mismatch: np.ndarray

    @classmethod
    def with_room_for(cls, manifest: Manifest) -> "RunTable":
        count = sum(part.stop["runs"] - part.start["runs"] for part in manifest.parts.values())
        return cls(*spill.zeros((len(cls._fields), count)))

    @classmethod
    def of(cls, checked: Checked) -> "RunTable":
        runs = checked.runs
        return cls(
            part=np.full_like(runs.numbers, runs.part.number),
            run=runs.numbers,
            episode=runs.records[:, r.EPISODE] + runs.part.episode_offset,
            step=runs.records[:, r.STEP],
            length=runs.records[:, r.LENGTH],
            end=runs.records[:, r.END],
            evicted=runs.count_evicted(),
            mismatch=checked.mismatch,
        )

    def put(self, first: int, other: "RunTable") -> None:
        """Overwrite the entries from `first` on with those of `other`."""
        for column, values in zip(self, other, strict=True):
            column[first : first + len(values)] = values

    def only(self, which: np.ndarray | slice) -> "RunTable":
        return RunTable(*(column[which] for column in self))

    def still_in(self, manifest: Manifest) -> "RunTable":
        """Leave out the runs that have been evicted by the time of a later manifest."""
        is_kept = np.zeros(len(self.run), bool)
        for number, part in manifest.parts.items():
            is_kept |= (self.part == number) & (self.run >= part.start["runs"])
        return self.only(is_kept)

    def continues(self) -> np.ndarray:
        """Whether each run starts at the step after the last of the run before it in the table."""
        continues = np.zeros(len(self.run), bool)
        is_same_episode = self.episode[1:] == self.episode[:-1]
        continues[1:] = is_same_episode & (self.step[1:] == self.step[:-1] + self.length[:-1])
        return continues

    def count_steps(self) -> int:
        return int((self.length - self.evicted).sum())


class Damage(NamedTuple):
    """What the bad runs of a store amount to."""

    kept: RunTable
    """The sound runs that have a visible step, by episode and then by step."""
    episodes: list[int]
    """The ids of the episodes that have lost steps."""
    unmatched: int
    """How many bad runs belong to no episode that can be named."""


def assess(manifest: Manifest, table: RunTable, edits: EpisodeEdits, lost_values: list[int]) -> Damage:
    """`lost_values` are runs that match their checksums, but whose edited values do not."""
    sound = table.only(table.mismatch == 0)
    sound = sound.only(np.lexsort((sound.run, sound.episode)))
    bad = table.only(table.mismatch != 0)

    hit: set[int] = set()
    unmatched = 0
    for position in range(len(bad.run)):
        length = int(bad.length[position])
        is_all_evicted = length > 0 and length == bad.evicted[position]
        episode = _episode_of(bad, position, sound, manifest)
        if episode is None:
            if length == 0 or int(bad.episode[position]) not in hit:
                unmatched += 1
        elif not is_all_evicted:
            hit.add(episode)

    kept = sound.only(sound.evicted < sound.length)
    hit.update(_episodes_with_gaps(kept, manifest, edits))
    is_lost = np.isin(kept.part << r.RUN_BITS | kept.run, lost_values)
    hit.update(kept.episode[is_lost].tolist())
    return Damage(kept.only(~is_lost), sorted(hit), unmatched)


def _episode_of(bad: RunTable, position: int, sound: RunTable, manifest: Manifest) -> int | None:
    """Name the episode of a bad run, whose record may itself be what is damaged.

    So the record is also tried with the episode, and with the step, that would make its checksum right. The reading
    that best fits the sound runs wins.
    """
    part, _, episode, step, length, end, _, mismatch = (int(column[position]) for column in bad)
    if step == length == end == 0:
        return None  # The record is lost, and reads as zeros.
    readings = [
        (episode, step),
        (r.as_written(episode, r.EPISODE, mismatch), step),
        (episode, r.as_written(step, r.STEP, mismatch)),
    ]
    best_fit, best_episode = _IMPOSSIBLE, None
    for supposed_episode, supposed_step in readings:
        if 0 <= supposed_episode < manifest.episodes:
            fit = _fit(sound, part, supposed_episode, supposed_step, length)
            if fit > best_fit:
                best_fit, best_episode = fit, supposed_episode
    return best_episode


def _fit(sound: RunTable, part: int, episode: int, step: int, length: int) -> int:
    first, stop = sound.episode.searchsorted([episode, episode + 1])
    if first == stop:
        return _POSSIBLE
    siblings = sound.only(slice(first, stop))
    if siblings.part[0] != part or step in siblings.step:
        return _IMPOSSIBLE
    follows_one = (siblings.step + siblings.length == step) & (siblings.end == End.OPEN)
    precedes_one = siblings.step == step + length
    return _ADJOINS if (follows_one | precedes_one).any() else _IMPOSSIBLE


def _episodes_with_gaps(kept: RunTable, manifest: Manifest, edits: EpisodeEdits) -> list[int]:
    """Episodes that lack steps before one of their sound runs. That shows even if the records of those are lost."""
    is_first = np.diff(kept.episode, prepend=-1) != 0
    may_be_compacted = manifest.capacity and manifest.edit_marks  # then a ring's part no longer shows its evictions
    parts_that_evict = [number for number, part in manifest.parts.items() if part.floor or may_be_compacted]
    may_start_late = is_first & (
        np.isin(kept.part, parts_that_evict) | (kept.step == edits.trims_of(kept.episode).starts)
    )
    is_in_place = kept.continues() | (kept.step == 0) | may_start_late
    return kept.episode[~is_in_place].tolist()
