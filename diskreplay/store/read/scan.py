"""Read episodes in order, in blocks of bounded size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from diskreplay.block import Block, End, ranges
from diskreplay.errors import CorruptStore, StorageError
from diskreplay.storage import records as r
from diskreplay.storage.codecs.by_name import is_lossy
from diskreplay.storage.codecs.cuts import BlockCuts
from diskreplay.storage.codecs.encoded import Encoded, lossy_codec
from diskreplay.storage.manifest import TEXT, Field, Part
from diskreplay.store.handle import Handle
from diskreplay.store.read import spill
from diskreplay.store.read.checked import InHand, check_runs
from diskreplay.store.read.damaged_episodes import name_episode
from diskreplay.store.read.episode_index import EpisodeIndex, Stretches
from diskreplay.store.read.episode_info import read_infos
from diskreplay.store.read.episode_links import previous_episodes
from diskreplay.store.read.overlays import check_through
from diskreplay.store.read.rows import Rows
from diskreplay.store.read.strings import read_strings
from diskreplay.tree import Key, name_of

_STEP_BYTES = 96
"""What a step's addresses and index rows take while a block is read."""
_MOST_EPISODES = 1 << 15
_WIDE_STEP = 1 << 10
_RUN_BYTES = 32 << 20
"""Steps of more than `_WIDE_STEP` bytes are read up to this far ahead, or three blocks. Few runs are longer."""


class _Extracts(NamedTuple):
    """A range of steps from each of some episodes, as they were when the scan began."""

    ids: np.ndarray
    firsts: np.ndarray
    stops: np.ndarray
    ends: np.ndarray
    experts: np.ndarray
    encodings: np.ndarray
    """Episodes share a block only if this number is the same. It tells the codecs of their `Encoded` fields."""

    def only(self, which: slice | np.ndarray) -> "_Extracts":
        return _Extracts(*(column[which] for column in self))


def scan(
    handle: Handle,
    places: np.ndarray,
    keys: list[Key],
    max_bytes: int,
    check: bool = True,
    is_live: bool = False,
    encoded: bool = False,
    steps: tuple[np.ndarray, np.ndarray] | None = None,
) -> Iterator[Block]:
    """Call inside `handle.read`, with the index in sync. The episodes are read later, at the length they have now.

    `check` and `encoded` are as for `View.blocks`. Steps that are evicted, deleted or updated meanwhile are an error,
    unless the scan `is_live`. A field that is derived, renamed or dropped meanwhile always is.
    `steps` are the first and the stop of a range in each episode, which counts as cut unless that reaches its end.
    """
    index = handle.index
    extracts = _Extracts(*spill.zeros((len(_Extracts._fields), len(places))))
    for target, source in zip(extracts[:-1], (index.id, index.first, index.stop, index.end, index.expert), strict=True):
        target[:] = source[places]
    if steps is not None:
        extracts.ends[steps[1] < extracts.stops] = End.CUT
        extracts.firsts[:], extracts.stops[:] = steps

    fields = handle.rows.manifest.fields
    step_bytes = _STEP_BYTES + sum(fields[key].nbytes for key in keys)
    if encoded:
        step_bytes -= _number_encodings(handle, places, keys, extracts.encodings)
    most_rows = max(2, max_bytes // step_bytes)
    reach = min(_RUN_BYTES, 3 * max_bytes) // step_bytes if check and step_bytes > _WIDE_STEP else 0
    portions = _portions(extracts, most_rows, partial(_end_of_run, handle, reach))
    reading = _Reading(handle, keys, check, is_live, encoded)
    blocks = (handle.read(partial(reading.block, portion)) for portion in portions)
    cuts = BlockCuts()
    mended = (cuts.mend(block, reading.steps_left) for block in blocks if block is not None)
    return (piece for block in mended for piece in _within(block, most_rows))


class _Reading:
    """What the blocks of one scan have in common."""

    def __init__(self, handle: Handle, keys: list[Key], check: bool, is_live: bool, encoded: bool):
        self._handle = handle
        self._keys = keys
        self._check = check
        self._is_live = is_live
        self._encoded = encoded
        self._revisions = self._revisions_now()
        self._checked_runs = np.zeros(0, np.int64)
        """The last of the last block, since a long run goes on in the next."""
        self.steps_left = 0
        """How many steps of the last block's last episode are still to be read."""

    def block(self, extracts: _Extracts) -> Block | None:
        rows = self._handle.rows
        index = self._handle.index
        index.sync()
        for key, before, now in zip(self._keys, self._revisions, self._revisions_now(), strict=True):
            if now != before:
                raise StorageError(
                    f"{rows.backend.path}: {name_of(key)} was edited while it was being read, which would mix old "
                    "values with new ones. Read it again once the edits are done."
                )
        if self._is_live:
            extracts = _what_is_left(index, extracts)
            if not len(extracts.ids):
                return None
        places, known = index.places_of(extracts.ids)
        if not (known & (index.first[places] <= extracts.firsts) & (index.stop[places] >= extracts.stops)).all():
            raise StorageError(
                f"{rows.backend.path}: steps were evicted or deleted while they were being read. "
                "Pause the writers, or choose newer episodes."
            )
        stretches = index.stretches(places, extracts.firsts, extracts.stops)
        block, words = _read(self._handle, extracts, places, stretches, self._keys, self._encoded)
        if self._check:
            unchecked = np.sort(stretches.runs[~np.isin(stretches.runs, self._checked_runs)])
            check_runs(rows, unchecked, _in_hand(rows, block, words, stretches))
            self._checked_runs = stretches.runs[-1:]
            for key in self._keys:
                if key in rows.edits.overlays:
                    ids = rows.ids_at(ranges(stretches.addresses, stretches.lengths), rows.scan)
                    check_through(rows.edits.overlays[key], ids)
        self.steps_left = int(index.stop[places[-1]] - extracts.stops[-1]) if extracts.ends[-1] == End.OPEN else 0
        return block

    def _revisions_now(self) -> list[object]:
        rows = self._handle.rows
        return [rows.edits.revision(key, with_updates=not self._is_live) for key in self._keys]


def _number_encodings(handle: Handle, places: np.ndarray, keys: list[Key], encodings: np.ndarray) -> int:
    """Fill in `_Extracts.encodings`. Return about how many bytes any step takes less for not being decoded."""
    manifest = handle.rows.manifest
    codecs = {number: _lossy_codecs(handle.rows, part, keys) for number, part in manifest.parts.items()}
    if not len(places) or not any(codecs.values()):
        return 0
    index = handle.index
    runs = index.stretches(places, index.first[places], index.first[places] + 1).runs
    numbers, which = np.unique(runs >> r.RUN_BITS, return_inverse=True)
    kinds = [codecs[number] for number in numbers.tolist()]
    encodings[:] = np.array([kinds.index(kind) for kind in kinds])[which]
    return min(sum(_bytes_saved(manifest.fields[key], codec) for key, codec in kind.items()) for kind in kinds)


def _bytes_saved(row: Field, codec: str) -> int:
    return row.nbytes - row.nbytes // lossy_codec(codec).usual_ratio


def _lossy_codecs(rows: Rows, part: Part, keys: list[Key]) -> dict[Key, str]:
    """The fields that can stay encoded. Edited values are pixels."""
    arrays = {key: part.arrays.get(rows.manifest.array_of(key)) for key in keys if key not in rows.edits.overlays}
    return {key: array.codec for key, array in arrays.items() if array and is_lossy(array.codec)}


def _portions(extracts: _Extracts, most_rows: int, end_of_run: Callable[[_Extracts, int], int]) -> Iterator[_Extracts]:
    """Yield what each block holds: whole episodes of one segment, or the next piece of one that is too long."""
    done = 0
    while done < len(extracts.ids):
        coming = extracts.only(slice(done, done + min(most_rows // 2, _MOST_EPISODES)))
        fits = np.cumsum(coming.stops - coming.firsts + 1) <= most_rows
        are_alike = (coming.experts == coming.experts[0]) & (coming.encodings == coming.encodings[0])
        count = int(np.count_nonzero(fits & np.logical_and.accumulate(are_alike)))
        if count:
            done += count
            ends = coming.ends[:count]
            yield coming.only(slice(count))._replace(ends=np.where(ends == End.OPEN, End.CUT, ends))
        else:
            piece = coming.only(np.array([0]))
            stop = end_of_run(piece, int(piece.firsts[0]) + most_rows - 1)
            if stop < piece.stops[0]:
                piece.stops[0] = coming.firsts[0] = stop
                piece.ends[0] = End.OPEN
            else:
                done += 1
                piece.ends[piece.ends == End.OPEN] = End.CUT
            yield piece


def _end_of_run(handle: Handle, reach: int, piece: _Extracts, stop: int) -> int:
    """Move a stop on to the end of its run, within `reach`. A run that is read whole is not read again for its sum."""

    def find() -> int:
        index = handle.index
        index.sync()
        places, known = index.places_of(piece.ids)
        limit = min(int(piece.stops[0]), stop + reach)
        if not (known[0] and index.first[places[0]] < stop and limit <= index.stop[places[0]]):
            return stop  # reading it will say what became of the steps
        return stop - 1 + int(index.stretches(places, np.array([stop - 1]), np.array([limit])).lengths[0])

    return handle.read(find) if reach else stop


def _within(block: Block, most_rows: int) -> Iterator[Block]:
    """Split a block that was read to the end of a run."""
    if len(block) < most_rows:
        yield block
        return
    for start in range(0, len(block), most_rows - 1):
        yield block.slice(start, min(start + most_rows - 1, len(block)))


def _what_is_left(index: EpisodeIndex, extracts: _Extracts) -> _Extracts:
    places, known = index.places_of(extracts.ids)
    extracts = extracts.only(known)
    firsts = np.maximum(extracts.firsts, index.first[places[known]])
    extracts = extracts._replace(firsts=firsts, stops=np.minimum(extracts.stops, index.stop[places[known]]))
    return extracts.only(extracts.firsts < extracts.stops)


def _read(
    handle: Handle, extracts: _Extracts, places: np.ndarray, stretches: Stretches, keys: list[Key], encoded: bool
) -> tuple[Block, np.ndarray]:
    """Return the block, and its steps' rows of `WORDS`."""
    rows = handle.rows
    index = handle.index
    closes_episode = np.diff(stretches.owners, append=-1) != 0
    steps = ranges(stretches.addresses, stretches.lengths)
    observations = ranges(stretches.observations, stretches.lengths + closes_episode)
    if extracts.ends[-1] == End.OPEN and extracts.stops[-1] < index.stop[places[-1]]:
        # It closes on the very row that the next block starts on.
        following = index.stretches(places[-1:], extracts.stops[-1:], extracts.stops[-1:] + 1)
        observations[-1] = following.observations[0]
    codecs: dict[Key, str] = {}
    if encoded and observations.min() >= 0:  # staged steps are still pixels
        codecs = _lossy_codecs(rows, rows.manifest.parts[int(stretches.runs[0] >> r.RUN_BITS)], keys)
    data = {}
    for key in keys:
        is_observation = key[0] == "observation"
        read = partial(_read_field, rows, key, codecs.get(key))
        addresses = observations if is_observation else steps
        try:
            data[key] = read(addresses)
        except CorruptStore:
            name_episode(read, addresses, extracts.ids.repeat(extracts.stops - extracts.firsts + is_observation))
            raise

    ends = (extracts.ends % r.BLIND).astype(np.uint8)
    final = extracts.ends < r.BLIND
    block = Block(data, extracts.stops - extracts.firsts, ends, final, expert=bool(extracts.experts[0]))
    words = rows.scan(r.WORDS, steps)
    terminated = words & 1 == 1
    if np.count_nonzero(terminated) > np.count_nonzero(ends == End.TERMINATED):
        block.terminated = terminated
    if rows.staged or any(r.INFO in part.arrays for part in rows.manifest.parts.values()):
        previous = previous_episodes(index, places)
        follows = (previous >= 0) & (extracts.firsts == 0)
        block.links = np.stack([extracts.ids + handle.salt, np.where(follows, previous + handle.salt, -1)], axis=1)
    if rows.manifest.info_keys:
        infos, which = read_infos(index, places)
        block.infos = [dict(infos[position]) for position in which.tolist()]
    return block, words


def _in_hand(rows: Rows, block: Block, words: np.ndarray, stretches: Stretches) -> InHand:
    """Text and edited values are not what the parts store."""
    manifest = rows.manifest
    keys = [key for key in block.data if key not in rows.edits.overlays and manifest.fields[key].dtype != TEXT]
    arrays = {manifest.array_of(key): block.data[key] for key in keys} | {r.WORDS: words}
    starts = stretches.lengths.cumsum() - stretches.lengths
    spaces = {"steps": starts, "observations": starts + stretches.owners}
    return InHand(arrays, stretches.runs, spaces, stretches.lengths)


def _read_field(rows: Rows, key: Key, codec: str | None, addresses: np.ndarray) -> np.ndarray | Encoded:
    """With a `codec`, the rows stay encoded."""
    encoded = None if codec is None else rows.snapshot.columns[key].scan_encoded(addresses, codec)
    if encoded is not None:
        return encoded
    values = rows.scan(key, addresses)
    return read_strings(rows, key, values, addresses) if values.dtype == TEXT else values
