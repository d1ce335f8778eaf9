"""Comparing steps with their checksums as they are copied, so that damage never gets a new and good one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from diskreplay.block import ranges
from diskreplay.storage import records as r
from diskreplay.storage.checking.runs import RUN_SPACES, batches, rows_in
from diskreplay.storage.codecs.by_name import is_lossy
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.manifest import Part
from diskreplay.storage.messages import damaged
from diskreplay.storage.read.column import Column
from diskreplay.store.read.rows import Rows, damaged_index

_PIECE_BYTES = 2 << 20


class InHand(NamedTuple):
    """Stored rows that the caller has read, which spares reading and decoding them again."""

    arrays: Mapping[str, Any]
    """By the name that a part has for each."""
    runs: np.ndarray
    starts: Mapping[str, np.ndarray]
    """For the spaces "steps" and "observations": where in those arrays each of `runs` starts."""
    lengths: np.ndarray
    """How many steps of each run they have."""


def check_runs(rows: Rows, runs: np.ndarray, in_hand: InHand) -> None:
    """Raise `CorruptStore` unless these runs, which are sorted, match their checksums. Staged ones have none yet."""
    numbers = runs >> r.RUN_BITS
    by_run = in_hand.runs.argsort()
    for number in np.unique(numbers).tolist():
        part = rows.manifest.parts[number]
        committed = runs[(numbers == number) & (runs & r.RUN_MASK < part.stop["runs"])]
        if not len(committed):
            continue
        records = rows.records(committed)
        places = by_run[in_hand.runs.searchsorted(committed, sorter=by_run)]
        is_sound = in_hand.lengths[places] == records[:, r.LENGTH]
        is_sound[is_sound] = _match(rows, part, records[is_sound], in_hand, places[is_sound])

        # What is in hand may be only a part of a run, or close on the next run's observation. The stored rows decide.
        doubtful = records[~is_sound]
        for batch in batches(part, doubtful[:, r.LENGTH]) if len(doubtful) else ():
            own = doubtful[batch]
            sums = sum((_sums(rows, part, name, own) for name in part.arrays), r.record_sums(own))
            episodes = own[sums != own[:, r.CHECK], r.EPISODE] + part.episode_offset
            if len(episodes):
                raise damaged(
                    rows.backend.path, f"has steps that fail their checksum, in the episode with id {episodes[0]}"
                )


def _match(rows: Rows, part: Part, records: np.ndarray, in_hand: InHand, places: np.ndarray) -> np.ndarray:
    """Whether runs that are in hand as a whole match their checksums."""
    sums = r.record_sums(records)
    for name, array in part.arrays.items() if len(records) else ():
        values = in_hand.arrays.get(name)
        if values is None or is_lossy(array.codec) != isinstance(values, Encoded):
            for batch in batches(part, records[:, r.LENGTH]):
                sums[batch] += _sums(rows, part, name, records[batch])
            continue
        firsts, counts = rows_in(array.space, records)
        values = values.digests() if isinstance(values, Encoded) else values
        sums += r.row_sums(values, in_hand.starts[array.space][places], counts) * (firsts >= array.first)
    return sums == records[:, r.CHECK]


def _sums(rows: Rows, part: Part, name: str, records: np.ndarray) -> np.ndarray:
    """What one array adds to the checksum of each run. Runs that share their rows, as infos do, are read once."""
    array = part.arrays[name]
    sums = np.zeros(len(records), np.int64)
    if array.space not in RUN_SPACES:
        return sums
    firsts, counts = rows_in(array.space, records)
    if ((counts < 0) | (counts > part.stop[array.space] - firsts) | (firsts < 0)).any():
        raise damaged_index(rows)
    is_stored = (counts > 0) & (firsts >= array.first) & (firsts + counts <= part.rows(array).stop)
    if not is_stored.any():
        return sums
    firsts, distinct, which = np.unique(firsts[is_stored], return_index=True, return_inverse=True)
    counts = counts[is_stored][distinct]
    firsts += rows.snapshot.offset(array.space, part.number)
    column = rows.snapshot.column_of(part, name)
    if not is_lossy(array.codec) and counts.max() * array.row.nbytes > _PIECE_BYTES:
        found = [_sum_in_pieces(column, first, count) for first, count in zip(firsts, counts, strict=True)]
        sums[is_stored] = np.array(found, np.uint64).view(np.int64)[which]
        return sums
    addresses = ranges(firsts, counts)
    encoded = column.scan_encoded(addresses, array.codec) if is_lossy(array.codec) else None
    values = column.scan(addresses) if encoded is None else encoded.digests()
    sums[is_stored] = r.row_sums(values, counts.cumsum() - counts, counts)[which]
    return sums


def _sum_in_pieces(column: Column, first: int, count: int) -> int:
    """What `row_sums` gives for one stretch of rows, which may be larger than the caller's blocks."""
    digest = xxhash.xxh3_64()
    most = max(_PIECE_BYTES // column.row.nbytes, 1)
    for start in range(first, first + count, most):
        digest.update(column.scan(np.arange(start, min(start + most, first + count))).reshape(-1).view(np.uint8).data)
    return digest.intdigest()
