"""Read a few keys of the info of very many episodes.

Parsing a million JSON objects takes seconds. So their texts are searched as one array, and only the distinct values of
the wanted keys are parsed.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.block import ranges
from diskreplay.storage.records import INFO
from diskreplay.store.handle import Handle
from diskreplay.store.read.episode_info import locate_texts
from diskreplay.store.read.rows import Rows, damaged_index
from diskreplay.tools.viewer.table_columns import EpisodeColumn

_VALUE = re.compile(rb'"(?:[^"\\]|\\.)*"|[^,}]*')
_WORD = 8
_MASKS = np.array([2 ** (8 * size) - 1 for size in range(_WORD + 1)], np.uint64)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def fill_from_info(handle: Handle, columns: Mapping[str, EpisodeColumn], rows: np.ndarray, ids: np.ndarray) -> None:
    """Fill `rows` of each key's column from the episodes with these ids. Call it inside `handle.read`."""
    handle.index.sync()
    places, known = handle.index.places_of(ids)
    known &= handle.index.stop[places] > handle.index.first[places]
    rows, ids, places = rows[known], ids[known], places[known]
    labels = handle.rows.edits.episodes.labels
    labelled = np.flatnonzero(np.fromiter(map(labels.__contains__, ids.tolist()), bool) if labels else ())
    try:
        texts = _Texts(handle.rows, handle.index.last_runs(places))
        for key, column in columns.items():
            values, numbers = texts.values_of(key)
            column.fill(rows[numbers >= 0], values, numbers[numbers >= 0])
    except (ValueError, TypeError, IndexError):
        raise damaged_index(handle.rows) from None

    for key, column in columns.items():
        edited = {rows[line]: labels[ids[line]][key] for line in labelled if key in labels[ids[line]]}
        column.present[list(edited)] = False
        kept = {row: value for row, value in edited.items() if value is not None}
        column.fill(np.array(list(kept), np.int64), list(kept.values()))


class _Texts:
    """The texts of some runs, joined. Each is a JSON object that is not nested, as `run_text.compose` spells it."""

    def __init__(self, rows: Rows, runs: np.ndarray):
        addresses, sizes = locate_texts(rows, runs)
        starts, firsts, self._which = np.unique(np.where(sizes, addresses, -1), return_index=True, return_inverse=True)
        sizes = sizes[firsts]
        self._stops = sizes.cumsum()
        # Texts that lie side by side are read together.
        edges = np.flatnonzero(starts != np.append(-2, (starts + sizes)[:-1]))
        pieces = (
            rows.snapshot.columns[INFO].read_bytes(starts[edges], np.add.reduceat(sizes, edges)) if len(runs) else []
        )
        self._joined = b"".join([*pieces, bytes(_WORD)])
        self._words = np.ndarray(len(self._joined) - _WORD + 1, "<u8", self._joined, strides=(1,))
        """The eight bytes from each position on."""
        has_escapes = b"\\" in self._joined
        unescaped = self._joined.replace(b"\\\\", b"..").replace(b'\\"', b"..") if has_escapes else self._joined
        quotes = np.flatnonzero(np.frombuffer(unescaped, np.uint8) == ord('"'))
        self._opens, self._closes = np.append(quotes, [len(self._joined)] * 2).reshape(-1, 2).T.copy()

    def values_of(self, key: str) -> tuple[list[Any], np.ndarray]:
        """Return values of a key, and for each run the position of its own among them, or -1."""
        opening = json.dumps(key).encode() + b": "
        strings = np.flatnonzero(self._closes - self._opens == len(opening) - 3)
        for offset in range(0, len(opening), _WORD):
            part = opening[offset : offset + _WORD]
            words = self._words[self._opens[strings] + offset] & _MASKS[len(part)]
            strings = strings[words == int.from_bytes(part, "little")]
        starts = self._opens[strings] + len(opening)
        texts = self._stops.searchsorted(starts, "right")

        # A value that is not a string has ended by the next key, or by the end of its text.
        following = self._opens[strings + 1]
        stops = np.where(following == starts, self._closes[strings + 1], np.minimum(following, self._stops[texts]))
        _, firsts, which = np.unique(self._hashes(starts, stops), return_index=True, return_inverse=True)
        spellings = [match[0] for start in starts[firsts].tolist() if (match := _VALUE.match(self._joined, start))]
        numbers = np.full(len(self._stops), -1)
        numbers[texts] = which
        return json.loads(b"[%s]" % b",".join(spellings)), numbers[self._which]

    def _hashes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return 64 bits for each stretch of bytes. They tell stretches apart without an object for each."""
        counts = (stops - starts + _WORD - 1) // _WORD
        numbers = ranges(np.zeros_like(counts), counts)
        positions = starts.repeat(counts) + _WORD * numbers
        words = self._words[positions] & _MASKS[np.minimum(stops.repeat(counts) - positions, _WORD)]
        words += numbers.astype(np.uint64) * _MIXER
        for _ in range(2):
            words = (words ^ (words >> np.uint64(32))) * _MIXER
        return np.add.reduceat(words ^ (words >> np.uint64(29)), counts.cumsum() - counts)
