"""The info of a table's episodes, with an array for each key. Parsing it is slow, so what has not changed is kept."""

import sys
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.store.read.episode_edits import EpisodeEdits
from diskreplay.store.read.episode_info import read_infos
from diskreplay.store.view import View, handle_of, selection_of
from diskreplay.tools.flags.find import COLUMNS, Index

_BATCH = 1 << 14

Values = dict[str, np.ndarray]
"""Python objects for each key of info, with None where an episode lacks it."""


@dataclass(frozen=True)
class Moment:
    """A store's episodes at one commit, and what tells whether their info has changed by a later one."""

    index: Index
    kinds: dict[str, str]
    """The type of each key of info."""
    edits: EpisodeEdits
    edits_seen: int
    """The position of their journal."""
    parts: frozenset[int]

    @classmethod
    def of(cls, view: View) -> "Moment":
        """Call this inside `handle.read`."""
        rows = handle_of(view).rows
        index = view.episodes.columns(COLUMNS)
        edits = rows.edits.episodes
        return cls(index, dict(rows.manifest.info_keys), edits, edits.journal.position, frozenset(rows.manifest.parts))


class InfoCache:
    """Safe to share between threads."""

    def __init__(self, view: View):
        self._view = view
        self._lock = threading.Lock()
        self._moment: Moment | None = None
        self._values: Values = {}

    def values_at(self, moment: Moment) -> Values:
        """Return the info of every episode of `moment`."""
        with self._lock:
            if moment is not self._moment:
                ids = moment.index["id"]
                rows, earlier_rows = handle_of(self._view).read(lambda: _unchanged(moment, self._moment))
                changed = np.delete(np.arange(len(ids)), rows)
                values = {}
                for key, fresh in read_values(self._view, ids[changed], list(moment.kinds)).items():
                    values[key] = np.empty(len(ids), object)
                    values[key][changed] = fresh
                    if key in self._values:
                        values[key][rows] = self._values[key][earlier_rows]
                self._values = values
                self._moment = moment
            return self._values


def read_values(view: View, ids: np.ndarray, keys: list[str]) -> Values:
    """Read the info of these episodes. One that has gone meanwhile has none."""
    handle = handle_of(view)
    values = {key: np.empty(len(ids), object) for key in keys}

    def read_batch() -> None:
        places = selection_of(view.select_ids(batch)).places()
        if len(places):
            infos, which = read_infos(handle.index, places)
            rows = start + np.flatnonzero(np.isin(batch, handle.index.id[places]))
            for key in keys:
                values[key][rows] = np.array([_shared(info.get(key)) for info in infos], object)[which]

    # The store's lock is let go between batches, so that frames keep coming meanwhile.
    for start in range(0, len(ids) if keys else 0, _BATCH):
        batch = ids[start : start + _BATCH]
        handle.read(read_batch)
    return values


def _shared(value: Any) -> Any:
    """Intern text, so that a million episodes of one task hold one string."""
    return sys.intern(str(value)) if isinstance(value, str) else value


def _unchanged(now: Moment, earlier: Moment | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows, now and earlier, of episodes whose info must be the same: neither recorded nor edited since."""
    if earlier is None or not earlier.parts <= now.parts:  # compacting may have written edits into the episodes
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    ids, rows, earlier_rows = np.intersect1d(
        now.index["id"], earlier.index["id"], assume_unique=True, return_indices=True
    )
    same = now.index["length"][rows] == earlier.index["length"][earlier_rows]
    same &= (earlier.index["end"] != "open")[earlier_rows]
    edited = now.edits.journal.since(min(earlier.edits_seen, now.edits_seen))
    same &= False if edited is None else ~np.isin(ids, edited)
    return rows[same], earlier_rows[same]
