"""Episodes' info, read from the JSON text that their runs point into."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.block import Info
from diskreplay.errors import InvalidInput
from diskreplay.storage import records as r
from diskreplay.storage import run_text
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.rows import Rows, damaged_index

_DTYPES = {"str": str, "int": np.int64, "float": np.float64, "bool": bool}
_SHORT_TEXT = 256
"""NumPy pads every string of an array to the longest, which is cheap up to this many characters."""


def read_infos(index: EpisodeIndex, places: np.ndarray) -> tuple[list[Info], np.ndarray]:
    """Return distinct infos, which must not be changed, and for each episode the position of its own."""
    return index.rows.edits.episodes.labelled(index.id[places], *recorded_infos(index, places))


def relabelled(index: EpisodeIndex) -> np.ndarray:
    """The places of the episodes whose stored info holds a value that `set_info` has removed or replaced."""
    labels = index.rows.edits.episodes.labels
    places, known = index.places_of(np.array(sorted(labels), np.int64))
    places = places[known][(index.stored_stop > index.stored_first)[places[known]]]
    infos, which = recorded_infos(index, places)
    pairs = zip(index.id[places].tolist(), which.tolist(), strict=True)
    return places[[not infos[position].keys().isdisjoint(labels[episode]) for episode, position in pairs]]


def infos_in_batch(index: EpisodeIndex, places: np.ndarray, kinds: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Some keys of info, with a value for each place. A missing text is "", but no number could stand for none."""
    distinct, of_rows = np.unique(places, return_inverse=True)
    infos, which = read_infos(index, distinct)
    for name, kind in kinds.items():
        is_missing = np.array([kind != "str" and name not in info for info in infos], bool)[which]
        is_missing &= index.stop[distinct] > index.first[distinct]  # `derive` also reads deleted episodes
        if is_missing.any():
            raise InvalidInput(
                f"the episode with id {index.id[distinct[is_missing][0]]} of {index.rows.backend.path} has no {name}, "
                f"which would read as 0. Label the rest with store.set_info(~store.episodes.has({name!r}), ...), "
                "or sample a view of those that have it."
            )
    which = which[of_rows.reshape(places.shape)]
    return {name: info_column(infos, name, kind)[which] for name, kind in kinds.items()}


def recorded_infos(index: EpisodeIndex, places: np.ndarray) -> tuple[list[Info], np.ndarray]:
    rows = index.rows
    runs = index.last_runs(places)  # the last run has the latest info
    texts, which = read_run_texts(rows, runs)
    try:
        infos = [run_text.info_of(text) for text in texts]
    except (ValueError, TypeError):
        raise damaged_index(rows) from None

    for buffer in rows.staged:
        positions, records = buffer.find_runs(runs)
        which[positions] = len(infos) + np.arange(len(positions))
        infos += map(buffer.infos.of, records[:, r.EPISODE].tolist())
    return infos, which


def read_run_texts(rows: Rows, runs: np.ndarray, most_bytes: int | None = None) -> tuple[list[bytes], np.ndarray]:
    """Return distinct texts, and for each run the position of its own. A staged run's is empty."""
    addresses, sizes = locate_texts(rows, runs)
    starts, firsts, which = np.unique(np.where(sizes, addresses, -1), return_index=True, return_inverse=True)
    sizes = sizes[firsts].clip(0, most_bytes)
    return rows.snapshot.columns[r.INFO].read_bytes(starts, sizes), which


def info_column(infos: list[Info], name: str, kind: str) -> np.ndarray:
    """One key of each info as an array, with "", 0 or False where it is absent. Long texts are Python strings."""
    dtype = _DTYPES[kind]
    values: list[Any] = [info.get(name, dtype()) for info in infos]
    return string_array(values) if kind == "str" else np.array(values, dtype)


def string_array(strings: list[str]) -> np.ndarray:
    """NumPy's strings, or Python's if one is long or ends in a NUL, which NumPy would drop."""
    fits = all(len(string) <= _SHORT_TEXT and not string.endswith("\0") for string in strings)
    return np.array(strings, str if fits else object)


def locate_texts(rows: Rows, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The address and the size of each run's text. Both are 0 where it has none, or is not committed."""
    records = rows.records(runs)
    addresses = np.zeros(len(runs), np.int64)
    sizes = np.zeros(len(runs), np.int64)
    part_numbers = runs >> r.RUN_BITS
    for number in np.unique(part_numbers).tolist():
        part = rows.manifest.parts[number]
        has_text = (part_numbers == number) & ((runs & r.RUN_MASK) < part.stop["runs"]) & (records[:, r.INFO_SIZE] > 0)
        starts = records[has_text, r.INFO_START]
        sizes[has_text] = records[has_text, r.INFO_SIZE]
        if ((starts < part.start["info"]) | (starts > part.stop["info"] - sizes[has_text])).any():
            raise damaged_index(rows)
        addresses[has_text] = starts + rows.snapshot.offset("info", number)
    return addresses, sizes
