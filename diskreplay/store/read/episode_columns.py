"""`view.episodes`: the index as a mapping of columns."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from diskreplay.block import End, portions, ranges
from diskreplay.errors import UnknownKey
from diskreplay.storage import records as r
from diskreplay.storage.manifest import array_name
from diskreplay.store.read.episode_index import EpisodeIndex, Extents
from diskreplay.store.read.episode_info import info_column, read_infos
from diskreplay.store.schema import INDEX_COLUMNS, REWARD
from diskreplay.store.selection import Selection
from diskreplay.store.stamps import Stamp, stamped, stamps_of

COLUMNS = (*INDEX_COLUMNS, "first_step")
"""Those that every store has. A key of episode info that is called "first_step" hides that one."""

_END_NAMES = np.array([end.name.lower() for end in End])
_BATCH = 1 << 14
_SUMMED_STEPS = 1 << 20


class EpisodeColumns(Mapping[str, np.ndarray]):
    """Each column is a fresh array with a row for each episode, as the view is when the column is asked for.

    The columns are "id", "length", "return" (float64), "end" ("terminated", "truncated", "cut" or "open"), "expert",
    "final" (whether the final observation is known), "first_step" (how many steps a ring has evicted from its head),
    and one for each key of episode info. Where some episode lacks a key, its column is a masked array, so that the
    episode meets no condition on it, negated or not. A column with a text of more than 256 characters holds Python
    strings, and has the dtype `object`. A mask that is computed from columns remembers their episodes, so that it is
    refused once it would choose others.
    """

    def __init__(self, selection: Selection):
        self._selection = selection
        self._handle = selection.handle

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns([name])[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return f"<episode index with columns {', '.join(self)}>"

    def columns(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Return several columns as of one moment, so that their rows agree while the store is being recorded."""
        wanted = list(names)
        for name in wanted:
            if name not in self:
                raise UnknownKey(f"the episode index has no column {name!r}. Use one of: {', '.join(self)}.")

        def read() -> dict[str, np.ndarray]:
            places = self._places()
            stamps = self._stamps()
            return {name: stamped(self._column(name, places), stamps) for name in wanted}

        return self._handle.read(read)

    def has(self, name: str) -> np.ndarray:
        """Return whether each episode has this key of info."""
        if name not in self:
            return np.zeros_like(self["id"], bool)
        column = self[name]
        return stamped(~np.ma.getmaskarray(column), stamps_of(column))

    def evicted_steps(self) -> np.ndarray:
        """Return the column "first_step", even if a key of episode info hides it."""
        return self._handle.read(lambda: stamped(self._evicted_steps(self._places()), self._stamps()))

    def info_keys(self) -> list[str]:
        """Return the names of the columns that are episode info."""
        return self._handle.read(lambda: list(self._handle.rows.manifest.info_keys))

    def _evicted_steps(self, places: np.ndarray) -> np.ndarray:
        return self._extents(places).firsts - self._handle.index.origin[places]

    def _places(self) -> np.ndarray:
        return self._selection.places()

    def _stamps(self) -> frozenset[Stamp]:
        return frozenset([self._selection.stamp_for_columns()])

    def _extents(self, places: np.ndarray) -> Extents:
        index = self._handle.index
        return Extents(index.first[places], index.stop[places], index.end[places])

    def _names(self) -> list[str]:
        return list(dict.fromkeys([*COLUMNS, *self.info_keys()]))

    def _column(self, name: str, places: np.ndarray) -> np.ndarray:
        index = self._handle.index
        info_keys = self._handle.rows.manifest.info_keys
        if name == "first_step" and name not in info_keys:
            return self._evicted_steps(places)
        if name == "id":
            return index.id[places]
        if name == "length":
            firsts, stops, _ = self._extents(places)
            return stops - firsts
        if name == "expert":
            return index.expert[places] == 1
        if name == "final":
            return self._extents(places).ends < r.BLIND
        if name == "end":
            ends = self._extents(places).ends % r.BLIND
            has_writer = np.isin(index.id[places], self._handle.open_episodes())
            ends[(ends == End.OPEN) & ~has_writer] = End.CUT
            return _END_NAMES[ends]

        batches = portions(places, _BATCH)
        if name == "return":
            return np.concatenate([np.zeros(0), *(returns_of(index, batch, self._extents(batch)) for batch in batches)])
        pieces = [info_column([], name, info_keys[name])]
        missing = [np.zeros(0, bool)]
        for batch in batches:
            infos, which = read_infos(index, batch)
            pieces.append(info_column(infos, name, info_keys[name])[which])
            missing.append(np.array([name not in info for info in infos])[which])
        values = np.concatenate(pieces)
        is_missing = np.concatenate(missing)
        return np.ma.masked_array(values, is_missing, fill_value=values.dtype.type()) if is_missing.any() else values


class DeletedEpisodes(EpisodeColumns):
    """The same columns for the episodes that are deleted and can be restored."""

    def _places(self) -> np.ndarray:
        index = self._handle.index
        index.sync()
        places, known = index.places_of(index.rows.edits.episodes.deleted())
        firsts, stops, _ = index.if_restored(places[known])
        return places[known][stops > firsts]

    def _stamps(self) -> frozenset[Stamp]:
        return frozenset()

    def _extents(self, places: np.ndarray) -> Extents:
        return self._handle.index.if_restored(places)


def returns_of(index: EpisodeIndex, places: np.ndarray, extents: Extents) -> np.ndarray:
    """A committed run's record has its summed reward. Only staged, shortened and edited runs are summed here."""
    rows = index.rows
    if REWARD not in rows.manifest.fields:
        return np.zeros(len(places))
    stretches = index.stretches(places, extents.firsts, extents.stops)
    records = rows.records(stretches.runs)
    sums = records[:, r.RETURN].copy().view(np.float64)

    is_edited = REWARD in rows.edits.overlays or rows.manifest.array_of(REWARD) != array_name(REWARD)
    stale = np.flatnonzero(is_edited | (stretches.addresses < 0) | (stretches.lengths < records[:, r.LENGTH]))
    portions = stretches.lengths[stale].cumsum() // _SUMMED_STEPS
    for unsummed in np.split(stale, np.flatnonzero(np.diff(portions)) + 1) if len(stale) else ():
        lengths = stretches.lengths[unsummed]
        rewards = rows.scan(REWARD, ranges(stretches.addresses[unsummed], lengths))
        sums[unsummed] = r.total_rewards(rewards, lengths.cumsum() - lengths)
    return np.bincount(stretches.owners, sums, len(places))
