"""The episode table: filter, sort and count a store's episodes, and give one page of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.block import End, Info
from diskreplay.errors import UnknownKey
from diskreplay.store.view import View, handle_of
from diskreplay.tools.flags.find import Flag
from diskreplay.tools.viewer.columns import Column
from diskreplay.tools.viewer.infos import InfoCache, Moment, read_values
from diskreplay.tools.viewer.query import Term, parse

PAGE_ROWS = 100
TASKS_LISTED = 50
CELL_CHARACTERS = 200
SUCCESS_KEYS = ("success", "is_success")
_BUILT_IN = ("position", "id", "length", "return", "end", "segment", "flag")
_ENDS = sorted(end.name.lower() for end in End)

FlagsById = Mapping[int, Sequence[Flag]]


class Table:
    """A store's episodes at one moment. A row is named by its position.

    Making one reads only the index. The info of all episodes is read once a filter, a sort or a count needs it.

    Attributes:
        index: The columns of `View.episodes` that every store has.
        kinds: The type of each key of episode info.
    """

    def __init__(self, view: View, infos: InfoCache):
        self._view = view
        self._infos = infos
        handle = handle_of(view)
        self._manifest, self._moment = handle.read(lambda: (handle.rows.manifest, Moment.of(view)))
        self.index = self._moment.index
        self.kinds = self._moment.kinds
        self._info_keys = {f"info.{key}" if key in _BUILT_IN else key: key for key in self.kinds}
        self._columns: dict[str, Column] = {}

    def is_current(self) -> bool:
        """Whether the store has had no commit since. This asks the disk, or the server of a URL."""
        self._view.refresh()
        handle = handle_of(self._view)
        return handle.read(lambda: handle.rows.manifest) is self._manifest

    def matching(self, query: str, flags: FlagsById) -> np.ndarray:
        """Return the rows that meet every term of `query`."""
        keep = np.ones(len(self.index["id"]), bool)
        for term in parse(query):
            keep &= self._flagged(term, flags) if term.name == "flag" else self._meeting(term)
        return np.flatnonzero(keep)

    def sort(self, rows: np.ndarray, name: str, descending: bool) -> np.ndarray:
        return self._column(name).sort(rows, descending)

    def page(self, rows: np.ndarray, offset: int, around: int | None, flags: FlagsById) -> dict[str, Any]:
        """Return the page of `rows` that holds the episode with id `around` or, failing that, the `offset`-th row."""
        ids = self.index["id"][rows]
        found = np.flatnonzero(ids == around)
        offset = int(found[0]) if len(found) else max(0, min(offset, len(rows) - 1))
        start = offset - offset % PAGE_ROWS
        stop = start + PAGE_ROWS
        values = read_values(self._view, ids[start:stop], list(self.kinds))
        infos = [{key: values[key][line] for key in values} for line in range(len(ids[start:stop]))]
        return {
            "info": list(self._info_keys),
            "rows": [self._row(row, info, flags) for row, info in zip(rows[start:stop], infos, strict=True)],
            "offset": start,
            "total": len(rows),
            "before": ids[start - 1] if start else None,
            "after": ids[stop] if stop < len(rows) else None,
        }

    def summary(self, rows: np.ndarray) -> dict[str, Any]:
        """Count the steps and the successes of `rows`, in all and for the most common tasks."""
        labelled = succeeded = np.zeros(len(rows), bool)
        success = success_key(self.kinds)
        if self.kinds.get(success, "str") != "str":
            column = self._column(success).take(rows)
            labelled = column.present
            succeeded = labelled & (column.values > 0)

        tasks = []
        task_count = 0
        if "task" in self.kinds:
            column = self._column("task").take(rows)
            values, groups = np.unique(column.values[column.present], return_inverse=True)
            episodes = np.bincount(groups, minlength=len(values))
            labels = np.bincount(groups[labelled[column.present]], minlength=len(values))
            successes = np.bincount(groups[succeeded[column.present]], minlength=len(values))
            task_count = len(values)
            for group in np.argsort(-episodes, kind="stable")[:TASKS_LISTED]:
                task = values[group] if column.texts is None else column.texts[values[group]]
                tasks.append(
                    {
                        "task": task,
                        "episodes": episodes[group],
                        "labelled": labels[group],
                        "successes": successes[group],
                    }
                )
        return {
            "episodes": len(rows),
            "steps": self.index["length"][rows].sum(),
            "labelled": np.count_nonzero(labelled),
            "successes": np.count_nonzero(succeeded),
            "success_key": success,
            "tasks": tasks,
            "task_count": task_count,
        }

    def _row(self, row: int, info: Info, flags: FlagsById) -> dict[str, Any]:
        episode = int(self.index["id"][row])
        cells = {name: _shortened(info[key]) for name, key in self._info_keys.items() if info[key] is not None}
        return {
            "position": row,
            "id": episode,
            "length": self.index["length"][row],
            "return": self.index["return"][row],
            "end": self.index["end"][row],
            "segment": "expert" if self.index["expert"][row] else "online",
            "flags": list(dict.fromkeys(flag.kind for flag in flags.get(episode, ()))),
            "info": cells,
        }

    def _meeting(self, term: Term) -> np.ndarray:
        if term.name is None:
            word = (term.value or "").casefold()
            found = np.zeros(len(self.index["id"]), bool)
            text_keys = [name for name, key in self._info_keys.items() if self.kinds[key] == "str"]
            for name in ("end", "segment", *text_keys):
                found |= self._column(name).where_text(lambda text: word in text.casefold())
            return found
        column = self._column(term.name)
        if term.value is None:
            return ~column.present if term.sign == "=" else column.present
        return column.compare(term.name, term.sign, term.value)

    def _flagged(self, term: Term, flags: FlagsById) -> np.ndarray:
        """`flag=idle` asks for a flag with that word in its kind. As with info, `flag=` asks for none."""
        ids = [episode for episode, own in flags.items() if any((term.value or "") in flag.kind for flag in own)]
        has_flag = np.isin(self.index["id"], ids)
        wanted = (term.sign == "=") == (term.value is not None)
        return has_flag == wanted

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = self._make_column(name)
        return self._columns[name]

    def _make_column(self, name: str) -> Column:
        index = self.index
        if name == "position":
            return Column.complete(np.arange(len(index["id"])))
        if name in ("id", "length", "return"):
            return Column.complete(index[name])
        if name == "end":
            return Column.complete(np.searchsorted(_ENDS, index["end"]), _ENDS)
        if name == "segment":
            return Column.complete((~index["expert"]).astype(np.int64), ["expert", "online"])
        # The keys that the page writes can be searched for before any episode has them.
        if name not in self._info_keys and name not in (*SUCCESS_KEYS, "note"):
            raise UnknownKey(f"there is no column {name!r}. Use one of: {', '.join([*_BUILT_IN, *self._info_keys])}.")
        key = self._info_keys.get(name, name)
        if key not in self.kinds:
            return Column.of(np.empty(len(index["id"]), object), "str" if key == "note" else "bool")
        return Column.of(self._infos.values_at(self._moment)[key], self.kinds[key])


def success_key(kinds: Mapping[str, str]) -> str:
    """The key of episode info that says whether an episode succeeded: the store's own, or the one to give it."""
    own = [key for key in SUCCESS_KEYS if kinds.get(key) in ("bool", "int", "float")]
    unused = [key for key in SUCCESS_KEYS if key not in kinds]
    return [*own, *unused, SUCCESS_KEYS[0]][0]


def _shortened(value: Any) -> Any:
    if isinstance(value, str) and len(value) > CELL_CHARACTERS:
        return value[:CELL_CHARACTERS] + "…"
    return value
