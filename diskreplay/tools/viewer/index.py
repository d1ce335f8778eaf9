"""The columns of a store's episodes. Each is read when it is first wanted, and after that only where it changes."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import portions, spliced
from diskreplay.errors import UnknownKey
from diskreplay.store.read.episode_edits import EpisodeEdits
from diskreplay.store.schema import REWARD
from diskreplay.store.view import View, handle_of
from diskreplay.tools.viewer.episode_steps import revision
from diskreplay.tools.viewer.info_search import fill_from_info
from diskreplay.tools.viewer.panels import info_roles
from diskreplay.tools.viewer.table_columns import EpisodeColumn, rounded_returns

_KINDS = {"id": "int", "length": "int", "return": "float", "end": "str", "segment": "str"}
BUILT_IN = ("position", *_KINDS, "flag")
_BATCH = 1 << 14


class _CommitSeen(NamedTuple):
    """What tells which episodes have changed between two commits."""

    manifest: Any
    open_ids: list[int]
    edits: EpisodeEdits
    edits_seen: int
    rewards: str


class Index:
    """A store's episodes as of the last `follow`. A row is an episode's position. It is for one thread at a time.

    Attributes:
        ids: The id of each episode. They rise.
        info_keys: The key of info that each column shows, by the column's name.
        roles: The names of the columns that hold the success, the note and the task.
    """

    def __init__(self, view: View):
        self._view = view
        self._handle = handle_of(view)
        self._commit: _CommitSeen | None = None
        self._columns: dict[str, EpisodeColumn] = {}
        self._kinds: dict[str, str] = {}
        self.ids = np.zeros(0, np.int64)
        self.lengths = np.zeros(0, np.int64)
        self.info_keys: dict[str, str] = {}
        self.roles: dict[str, str | None] = {}

    def follow(self) -> None:
        """Move to the latest commit. This asks the disk, or the server of a URL."""
        self._view.refresh()
        changed = self._handle.read(self._move)
        try:
            self._fill(self._columns, changed)
        except BaseException:
            self._columns = {}
            raise

    def kind(self, name: str) -> str:
        """The keys that the page writes can be searched for before any episode has them."""
        unwritten = {self.roles["success"]: "bool", self.roles["note"]: "str"}
        kind = _KINDS.get(name) or self._kinds.get(self.info_keys.get(name, "")) or unwritten.get(name)
        if kind is None:
            raise UnknownKey(f"there is no column {name!r}. Use one of: {', '.join([*BUILT_IN, *self.info_keys])}.")
        return kind

    def columns(self, names: Iterable[str]) -> list[EpisodeColumn]:
        """Columns that are wanted together are read in one pass."""
        names = list(names)
        new = {name: EpisodeColumn(self.kind(name), len(self.ids)) for name in names if name not in self._columns}
        self._fill(new, np.arange(len(self.ids) if new else 0))
        self._columns |= new
        return [self._columns[name] for name in names]

    def _move(self) -> np.ndarray:
        """Line the columns up with the episodes that there are now, and return the rows to read again."""
        rows = self._handle.rows
        edits = rows.edits.episodes
        before = self._commit
        rewards = revision(self._view, [REWARD])
        now = _CommitSeen(rows.manifest, self._handle.open_episodes(), edits, edits.journal.position, rewards)
        if before and before.manifest is now.manifest and before.open_ids == now.open_ids:
            return np.zeros(0, np.int64)

        edited = _edited(before, now) if before and len(self.ids) else None
        self._kinds = dict(now.manifest.info_keys)
        self.info_keys = {f"info.{key}" if key in BUILT_IN else key: key for key in self._kinds}
        self.roles = info_roles(self._kinds, self._view.fields)

        if before is None or edited is None:
            self.ids, self.lengths = map(np.array, self._view.episodes.columns(["id", "length"]).values())
            self._columns = {}
            changed = np.zeros(0, np.int64)
        else:
            kinds = _KINDS | {name: self._kinds[key] for name, key in self.info_keys.items()}
            self._columns = {name: each for name, each in self._columns.items() if each.kind == kinds.get(name)}
            has_same_steps = before.manifest.parts == now.manifest.parts
            changed = np.union1d(self._line_up(np.unique(edited) if has_same_steps else None), edited)
        self._commit = now
        return self.rows_of(changed)

    def _line_up(self, chosen: np.ndarray | None) -> np.ndarray:
        """Look again at the episodes with these ids, or with None, at all. Return the ids of new and resized ones."""
        view = self._view if chosen is None else self._view.select_ids(chosen)
        ids, lengths = view.episodes.columns(["id", "length"]).values()
        rows = np.arange(len(self.ids)) if chosen is None else self.rows_of(chosen)
        is_kept = np.isin(self.ids[rows], ids)
        is_new = ~np.isin(ids, self.ids[rows])
        is_changed = is_new.copy()
        is_changed[~is_new] = self.lengths[rows[is_kept]] != lengths[~is_new]
        self.lengths[rows[is_kept]] = lengths[~is_new]

        gone = rows[~is_kept]
        before = self.ids.searchsorted(ids[is_new])
        self.ids = spliced(self.ids, gone, before, ids[is_new])
        self.lengths = spliced(self.lengths, gone, before, lengths[is_new])
        for column in self._columns.values():
            column.splice(gone, before)
        return ids[is_changed]

    def rows_of(self, ids: Any) -> np.ndarray:
        """The rows of those of these episodes that are there."""
        ids = np.asarray(ids, np.int64)
        rows = self.ids.searchsorted(ids)
        is_inside = rows < len(self.ids)
        return rows[is_inside][self.ids[rows[is_inside]] == ids[is_inside]]

    def _fill(self, columns: dict[str, EpisodeColumn], rows: np.ndarray) -> None:
        # The store's lock is let go between batches, so that frames keep coming meanwhile.
        for some in portions(rows, _BATCH) if columns else ():
            self._handle.read(partial(self._fill_batch, columns, some))

    def _fill_batch(self, columns: dict[str, EpisodeColumn], rows: np.ndarray) -> None:
        ids = self.ids[rows]
        for name, column in columns.items():
            column.present[rows] = False
            if name in ("id", "length"):
                column.fill(rows, ids if name == "id" else self.lengths[rows])
            elif name in _KINDS:
                stored = "expert" if name == "segment" else name
                found, values = self._view.select_ids(ids).episodes.columns(["id", stored]).values()
                if name == "return":
                    column.fill(self.rows_of(found), rounded_returns(values))
                elif name == "end":
                    column.fill(self.rows_of(found), *np.unique(values, return_inverse=True))
                else:
                    column.fill(self.rows_of(found), ["online", "expert"], values.astype(int))
        by_key = {self.info_keys[name]: column for name, column in columns.items() if name in self.info_keys}
        if by_key:
            fill_from_info(self._handle, by_key, rows, ids)


def _edited(before: _CommitSeen, now: _CommitSeen) -> np.ndarray | None:
    """The ids of the episodes that may have changed though their length has not, or None if any may have."""
    is_compacted = not before.manifest.parts.keys() <= now.manifest.parts.keys()
    if is_compacted or before.edits is not now.edits or before.rewards != now.rewards:
        return None
    edited = now.edits.journal.since(before.edits_seen)
    return None if edited is None else np.append(edited, np.array(before.open_ids, np.int64))
