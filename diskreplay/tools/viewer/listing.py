"""The episode table: filter, sort and count a store's episodes, give one page of them, and find the next to review."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.store.read.episode_info import read_infos
from diskreplay.store.view import View, handle_of, selection_of
from diskreplay.tools.flags.find import Flag
from diskreplay.tools.viewer.index import Index
from diskreplay.tools.viewer.query import Term, parse
from diskreplay.tools.viewer.table_columns import EpisodeColumn, rounded_returns

PAGE_ROWS = 100
TASKS_LISTED = 50
CELL_CHARACTERS = 200

FlagsById = Mapping[int, Sequence[Flag]]


@dataclass(frozen=True)
class Listing:
    """Which episodes are listed, and in what order."""

    query: str = ""
    sort: str = "position"
    descending: bool = False


class EpisodeTable:
    """The episodes of `index` that a listing has. Use it while nothing else uses the index."""

    def __init__(self, view: View, index: Index, flags: FlagsById, listing: Listing):
        self._view = view
        self._index = index
        self._flags = flags
        self._listing = listing
        self._is_listed = np.ones(len(index.ids), bool)
        for term in parse(listing.query):
            self._is_listed &= self._flagged(term) if term.name == "flag" else self._meeting(term)

    def page(self, offset: int, around: int | None) -> dict[str, Any]:
        """Return the page that holds the episode with id `around` or, failing that, the `offset`-th row."""
        rows = self._sort_column().sort(self._is_listed, self._listing.descending)
        ids = self._index.ids[rows]
        found = np.flatnonzero(ids == (-1 if around is None else around))
        offset = int(found[0]) if len(found) else max(0, min(offset, len(rows) - 1))
        start = offset - offset % PAGE_ROWS
        leading = [name for name in (self._index.roles["task"], self._index.roles["success"]) if name]
        return {
            "leading": [name for name in leading if name in self._index.info_keys],
            "trailing": [name for name in self._index.info_keys if name not in leading],
            "rows": handle_of(self._view).read(lambda: self._lines(ids[start : start + PAGE_ROWS])),
            "offset": start,
            "size": PAGE_ROWS,
            "total": len(rows),
        }

    def position(self, episode: int) -> int:
        return int(self._index.ids.searchsorted(episode))

    def cursor(self, episode: int) -> str | None:
        """Return an episode's place in the order. It stays good after the episode is edited, filtered out or gone."""
        rows = self._index.rows_of([episode])
        return json.dumps([self._sort_column().value(rows[0]), episode]) if len(rows) else None

    def neighbour(self, cursor: str | None, backwards: bool, also: Sequence[int]) -> int | None:
        """Return the id of the next episode from a cursor, or with none, of the first. Those in `also` count too."""
        is_candidate = self._is_listed.copy()
        is_candidate[self._index.rows_of(also)] = True
        column = self._sort_column()
        descending = self._listing.descending
        ids = self._index.ids
        if cursor is not None:
            try:
                value, episode = json.loads(cursor)
                is_after = column.after(descending, value, ids > episode)
            except (ValueError, TypeError, OverflowError):
                raise InvalidInput("that is not a place in this table. Reload the page.") from None
            is_candidate &= (is_after != backwards) & (ids != episode)
        return int(ids[column.extreme(is_candidate, descending, last=backwards)]) if is_candidate.any() else None

    def summary(self) -> dict[str, Any]:
        """Count the steps, the flags and the successes: in all, and for the most common tasks."""
        index = self._index
        success_key, task_key = index.roles["success"], index.roles["task"]
        success, *task = index.columns(name for name in (success_key, task_key) if name)
        labelled = self._is_listed & success.present & (success.kind != "str")
        succeeded = labelled & (success.values > 0)
        tasks, task_count = self._tasks(task[0], labelled, succeeded) if task else ([], 0)
        flagged = index.rows_of(list(self._flags))
        flagged_ids = index.ids[flagged[self._is_listed[flagged]]].tolist()
        flags = Counter(kind for episode in flagged_ids for kind in self._flag_kinds(episode))
        return {
            "episodes": np.count_nonzero(self._is_listed),
            "steps": index.lengths @ self._is_listed,
            "labelled": np.count_nonzero(labelled),
            "successes": np.count_nonzero(succeeded),
            "success_key": success_key,
            "task_key": task_key,
            "tasks": tasks,
            "task_count": task_count,
            "flags": sorted(flags.items()),
        }

    def _tasks(
        self, task: EpisodeColumn, labelled: np.ndarray, succeeded: np.ndarray
    ) -> tuple[list[dict[str, Any]], int]:
        names: Any = task.texts
        groups = task.values
        if task.kind != "str":
            names, groups = np.unique(task.values, return_inverse=True)
        marks = {"episodes": self._is_listed, "labelled": labelled, "successes": succeeded}
        counts = {name: np.bincount(groups[task.present & mark], minlength=len(names)) for name, mark in marks.items()}
        task_count = int(np.count_nonzero(counts["episodes"]))
        commonest = np.argsort(-counts["episodes"], kind="stable")[: min(task_count, TASKS_LISTED)]
        tasks = [{"task": names[group]} | {name: counts[name][group] for name in counts} for group in commonest]
        return tasks, task_count

    def _lines(self, ids: np.ndarray) -> list[dict[str, Any]]:
        """An episode that has just gone is left out."""
        chosen = self._view.select_ids(ids)
        index = chosen.episodes.columns(["id", "length", "return", "end", "expert"])
        if not len(index["id"]):
            return []
        infos, which = read_infos(handle_of(chosen).index, selection_of(chosen).places())
        index |= {"position": self._index.ids.searchsorted(index["id"]), "return": rounded_returns(index["return"])}
        index["segment"] = np.where(index.pop("expert"), "expert", "online")
        lines = []
        for line, info in enumerate(infos[position] for position in which):
            cells = [(name, column[line]) for name, column in index.items()]
            cells += [(name, _shortened(info[key])) for name, key in self._index.info_keys.items() if key in info]
            lines.append({"id": index["id"][line], "cells": cells, "flags": self._flag_kinds(index["id"][line])})
        return lines

    def _flag_kinds(self, episode: int) -> list[str]:
        return list(dict.fromkeys(flag.kind for flag in self._flags.get(episode, ())))

    def _meeting(self, term: Term) -> np.ndarray:
        index = self._index
        if term.name is None:
            word = (term.value or "").casefold()
            found = np.zeros(len(index.ids), bool)
            for column in index.columns(name for name in index.info_keys if index.kind(name) == "str"):
                found |= column.where_text(lambda text: word in text.casefold())
            return found
        if term.name == "position":
            column = EpisodeColumn("int", len(index.ids))
            column.fill(np.arange(len(index.ids)), np.arange(len(index.ids)))
        else:  # "success" stands for whichever key holds that in this store.
            alias = None if term.name in index.info_keys else index.roles.get(term.name)
            (column,) = index.columns([alias or term.name])
        if term.value is None:
            return ~column.present if term.sign == "=" else column.present
        return column.compare(term.name, term.sign, term.value)

    def _flagged(self, term: Term) -> np.ndarray:
        """`flag=idle` asks for a flag with that word in its kind. As with info, `flag=` asks for none."""
        ids = [episode for episode, own in self._flags.items() if any((term.value or "") in flag.kind for flag in own)]
        has_flag = np.isin(self._index.ids, ids)
        wanted = (term.sign == "=") == (term.value is not None)
        return has_flag == wanted

    def _sort_column(self) -> EpisodeColumn:
        """Ids are in the order of positions, and unlike those they never shift."""
        return self._index.columns(["id" if self._listing.sort == "position" else self._listing.sort])[0]


def _shortened(value: Any) -> Any:
    if isinstance(value, str) and len(value) > CELL_CHARACTERS:
        return value[:CELL_CHARACTERS] + "…"
    return value
