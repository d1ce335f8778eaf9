"""Comparing steps with their checksums as they are copied, so that damage never gets a new and good one."""

import numpy as np

from diskreplay.block import ranges
from diskreplay.storage import records as r
from diskreplay.storage.checking.runs import RUN_SPACES, batches, rows_in
from diskreplay.storage.codecs.registry import is_lossy
from diskreplay.storage.manifest import Part
from diskreplay.storage.messages import damaged
from diskreplay.store.read.rows import Rows, damaged_index


def check_runs(rows: Rows, runs: np.ndarray) -> None:
    """Raise `CorruptStore` unless these runs match their checksums. Staged ones have none yet."""
    numbers = runs >> r.RUN_BITS
    for number in np.unique(numbers).tolist():
        part = rows.manifest.parts[number]
        records = rows.records(np.sort(runs[(numbers == number) & (runs & r.RUN_MASK < part.stop["runs"])]))
        for batch in batches(part, records[:, r.LENGTH]) if len(records) else ():
            own = records[batch]
            sums = sum((_sums(rows, part, name, own) for name in part.arrays), r.record_sums(own))
            episodes = own[sums != own[:, r.CHECK], r.EPISODE] + part.episode_offset
            if len(episodes):
                raise damaged(
                    rows.backend.path, f"has steps that fail their checksum, in the episode with id {episodes[0]}"
                )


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
    addresses = ranges(firsts + rows.snapshot.offset(array.space, part.number), counts)
    column = rows.snapshot.column_of(part, name)
    encoded = column.scan_encoded(addresses, array.codec) if is_lossy(array.codec) else None
    values = column.scan(addresses) if encoded is None else encoded.digests()
    sums[is_stored] = r.row_sums(values, counts.cumsum() - counts, counts)[which]
    return sums
