"""What the log of edits says about each episode."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import Info
from diskreplay.storage.layers import NO_LIMIT, Entry
from diskreplay.store.read.episode_table import trimmed
from diskreplay.store.read.journal import Journal

Label = dict[str, Any]
"""Values to merge into an episode's info. None removes a key. Episodes share one, so it is never changed."""

_NO_LABEL: Label = {}


class Trim(NamedTuple):
    """What is kept of an episode. Steps go by the numbers that they were stored with."""

    start: int = 0
    stop: int = NO_LIMIT
    deleted: bool = False


_WHOLE = Trim()


class Trims(NamedTuple):
    """A `Trim` for each of some episodes, as arrays."""

    starts: np.ndarray
    stops: np.ndarray
    deleted: np.ndarray

    def applied(self, firsts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Narrow a range of steps in each episode to those that its trim keeps, whether or not it is deleted."""
        return trimmed(firsts, stops, self.starts, self.stops)


class EpisodeEdits:
    """An entry costs what it names, however many came before. Applying entries a second time changes nothing.

    Attributes:
        trims: The episodes that are trimmed or deleted, by id.
        labels: The episodes whose info is edited, by id.
        journal: Notes the episodes that change.
    """

    def __init__(self, entries: Iterable[Entry] = ()):
        self.trims: dict[int, Trim] = {}
        self.labels: dict[int, Label] = {}
        self.journal = Journal()
        self.apply(entries)

    def apply(self, entries: Iterable[Entry]) -> None:
        entries = list(entries)
        self.journal.note([episode for entry in entries for episode in entry["episodes"]])
        for entry in entries:
            if "info" in entry:
                self._label(entry["episodes"], entry["info"])
            elif entry.get("reset") == "info":
                for episode in entry["episodes"]:
                    self.labels.pop(episode, None)
            else:
                self._trim(entry)

    def start_over(self, entries: Iterable[Entry]) -> None:
        """Say what another log says."""
        new = EpisodeEdits(entries)
        for before, after in (self.trims, new.trims), (self.labels, new.labels):
            self.journal.note([episode for episode in before | after if before.get(episode) != after.get(episode)])
        self.trims = new.trims
        self.labels = new.labels

    def edited(self) -> set[int]:
        return self.trims.keys() | self.labels.keys()

    def only(self, episodes: Collection[int]) -> "EpisodeEdits":
        """A copy that knows of just these episodes."""
        some = EpisodeEdits()
        some.trims = {episode: self.trims[episode] for episode in episodes if episode in self.trims}
        some.labels = {episode: self.labels[episode] for episode in episodes if episode in self.labels}
        return some

    def inverse_of(self, entry: Entry) -> list[Entry]:
        """The entries that would take back one that is about to be applied."""
        episodes = entry["episodes"]
        if "deleted" in entry:
            changed = [episode for episode in episodes if self.trims.get(episode, _WHOLE).deleted != entry["deleted"]]
            return [{"episodes": changed, "deleted": not entry["deleted"]}] if changed else []
        kinds = {"info"} if "info" in entry else {"start", "stop"}
        earlier = [own for own in self.entries(episodes) if own.keys() & kinds]
        return [{"episodes": episodes, "reset": "info" if "info" in entry else "trim"}, *earlier]

    def trims_of(self, ids: np.ndarray) -> Trims:
        """The trims of these episodes, whether or not they were edited."""
        distinct, which = np.unique(ids, return_inverse=True)
        table = np.tile(np.array(_WHOLE, np.int64), (len(distinct), 1))
        edited = sorted(self.trims.keys() & distinct.tolist()) if self.trims else []
        if edited:
            table[distinct.searchsorted(edited)] = [self.trims[episode] for episode in edited]
        return Trims(table[which, 0], table[which, 1], table[which, 2] == 1)

    def deleted(self) -> np.ndarray:
        return np.array(sorted(episode for episode, trim in self.trims.items() if trim.deleted), np.int64)

    def labelled(self, ids: np.ndarray, infos: list[Info], which: np.ndarray) -> tuple[list[Info], np.ndarray]:
        """Edit the infos of these episodes, which are given, and returned, as distinct ones and a position for each."""
        if not self.labels:
            return infos, which
        edited: list[Info] = []
        known: dict[tuple[int, int], int] = {}
        positions = []
        for episode, stored in zip(ids.tolist(), which.tolist(), strict=True):
            label = self.labels.get(episode, _NO_LABEL)
            position = known.setdefault((stored, id(label)), len(edited))
            if position == len(edited):
                edited.append({name: value for name, value in (infos[stored] | label).items() if value is not None})
            positions.append(position)
        return edited, np.array(positions, np.int64)

    def entries(self, episodes: Collection[int]) -> list[Entry]:
        """A short log that says the same about these episodes."""
        some = self.only(episodes)
        trims = dict(sorted(some.trims.items()))
        starts = {episode: trim.start for episode, trim in trims.items() if trim.start}
        stops = {episode: trim.stop for episode, trim in trims.items() if trim.stop < NO_LIMIT}
        entries: list[Entry] = [
            {"episodes": list(starts), "start": list(starts.values())},
            {"episodes": list(stops), "stop": list(stops.values())},
            {"episodes": [episode for episode, trim in trims.items() if trim.deleted], "deleted": True},
        ]
        alike = defaultdict(list)
        for episode, label in sorted(some.labels.items()):
            if label:
                alike[repr(label)].append(episode)
        entries += [{"episodes": group, "info": self.labels[group[0]]} for group in alike.values()]
        return [entry for entry in entries if entry["episodes"]]

    def forget_removals(self, episodes: Collection[int]) -> None:
        """For episodes whose stored info has none of the keys that their labels remove."""
        for episode, label in self.labels.items():
            if episode in episodes:
                self.labels[episode] = {name: value for name, value in label.items() if value is not None}

    def _label(self, episodes: list[int], changes: Label) -> None:
        merged: dict[int, tuple[Label, Label]] = {}  # each earlier label is kept, so that its id stays its own
        for episode in episodes:
            earlier = self.labels.get(episode, _NO_LABEL)
            if id(earlier) not in merged:
                merged[id(earlier)] = earlier, earlier | changes
            self.labels[episode] = merged[id(earlier)][1]

    def _trim(self, entry: Entry) -> None:
        """Trims only narrow, until they are reset."""
        for position, episode in enumerate(entry["episodes"]):
            start, stop, deleted = self.trims.get(episode, _WHOLE)
            if "reset" in entry:
                start, stop, _ = _WHOLE
            if "start" in entry:
                start = max(start, entry["start"][position])
            if "stop" in entry:
                stop = min(stop, entry["stop"][position])
            self.trims[episode] = Trim(start, stop, entry.get("deleted", deleted))
            if self.trims[episode] == _WHOLE:
                del self.trims[episode]
