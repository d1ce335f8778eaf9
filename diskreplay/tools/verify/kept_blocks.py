"""Turning the runs that a repair keeps into blocks for the new store."""

from collections import ChainMap
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay.block import Block, End, ranges
from diskreplay.errors import StorageError
from diskreplay.storage import records as r
from diskreplay.storage import run_text
from diskreplay.storage.checking.checksums import check_runs
from diskreplay.storage.checking.runs import RunRows, Runs, batches
from diskreplay.storage.codecs.cuts import BlockCuts
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.manifest import TEXT, Part, space_of
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.tools.verify.damage import RunTable
from diskreplay.tools.verify.stored_edits import StoredEdits


def kept_blocks(commit: StoredCommit, edits: StoredEdits, kept: RunTable) -> Iterator[Block]:
    """Yield the steps of `kept`. Runs that continue one another make one episode, and a gap starts another."""
    if not len(kept.run):
        return
    ends_episode = np.append(~kept.continues()[1:], True)
    # An episode's info grows from run to run, so the stretches before a gap take theirs from its last sound run.
    last_sound_run = kept.run[kept.episode.searchsorted(kept.episode, "right") - 1]
    info_runs = np.where(ends_episode, last_sound_run, kept.run)

    cuts = BlockCuts()
    part_changes = np.flatnonzero(np.diff(kept.part)) + 1
    for start, stop in pairwise([0, *part_changes.tolist(), len(kept.run)]):
        part = commit.manifest.parts[int(kept.part[start])]
        for batch in batches(part, kept.length[start:stop]):
            some = slice(start + batch.start, start + batch.stop)
            block = _block(commit, edits, part, kept.only(some), ends_episode[some], info_runs[some])
            yield cuts.mend(block, steps_left=0 if ends_episode[some][-1] else 1)


def _block(
    commit: StoredCommit,
    edits: StoredEdits,
    part: Part,
    table: RunTable,
    ends_episode: np.ndarray,
    info_runs: np.ndarray,
) -> Block:
    """Join some runs of one part. The last one closes a piece of the block even if its episode goes on."""
    runs = _read_sound(commit, part, table.run)
    edits.lay_over(runs, runs.readable)
    ends_piece = np.append(ends_episode[:-1], True)
    steps = table.length - table.evicted
    # A run's closing observation is the first of the next, so only the last run of a piece gives its own.
    row_counts = {"steps": steps, "observations": steps + ends_piece}
    data = {}
    for key, row in commit.manifest.fields.items():
        if commit.manifest.array_of(key) in runs.arrays:
            data[key] = _joined(runs.arrays[commit.manifest.array_of(key)], table.evicted, row_counts[space_of(key)])
            if row.dtype == TEXT:
                data[key] = _as_strings(data[key], runs, edits.strings)

    ends = table.end % r.BLIND
    ends[ends_episode & (ends == End.OPEN)] = End.CUT
    infos = None
    if r.INFO in runs.arrays:
        infos = []
        for position in np.flatnonzero(ends_piece).tolist():
            if info_runs[position] == table.run[position]:
                infos.append(run_text.info_of(_text_of(runs, position)))
            else:
                infos.append(run_text.info_of(_text_of(_read_sound(commit, part, info_runs[[position]]), 0)))
    if edits.episodes.labels:
        ids = table.episode[ends_piece]
        edited, which = edits.episodes.labelled(ids, infos or [{}] * len(ids), np.arange(len(ids)))
        infos = [edited[position] for position in which.tolist()]
    return Block(
        data=data,
        lengths=np.diff(np.cumsum(steps)[ends_piece], prepend=0),
        ends=ends[ends_piece],
        final=table.end[ends_piece] < r.BLIND,
        terminated=_joined(runs.arrays[r.WORDS], table.evicted, steps) & 1 == 1,
        infos=infos,
        expert=part.expert,
        links=_links(runs, table, ends_piece) if r.INFO in runs.arrays else None,
    )


def _read_sound(commit: StoredCommit, part: Part, numbers: np.ndarray) -> Runs:
    """Read runs that were sound a moment ago, and check them once more."""
    checked = check_runs(commit, part, numbers, commit.take(part, r.RUNS, numbers))
    if checked.mismatch.any():
        raise StorageError(f"{commit.source} reads differently each time, so it was left as it is. Check the disk.")
    return checked.runs


def _joined(rows: RunRows, skipped: np.ndarray, counts: np.ndarray) -> Any:
    """Put together `counts` rows of each run, after those that are `skipped`. Encoded rows stay encoded."""
    is_stored = rows.counts > 0
    stored = rows.values[ranges(rows.starts + skipped, counts * is_stored)]
    if is_stored.all():
        return stored
    # Runs that are older than an extra have zeros in it.
    zeros: Any = np.zeros((1, *stored.shape[1:]), stored.dtype)
    if isinstance(stored, Encoded):
        zeros = Encoded.from_pixels(stored.codec, zeros)
    row_is_stored = np.repeat(is_stored, counts)
    return np.concatenate([zeros, stored])[np.cumsum(row_is_stored) * row_is_stored]


def _as_strings(hashes: np.ndarray, runs: Runs, edited: dict[int, str]) -> np.ndarray:
    count = len(runs.records) if r.INFO in runs.arrays else 0
    listed = [string for position in range(count) for string in run_text.strings_of(_text_of(runs, position))]
    strings = ChainMap({run_text.hash_of(string): string for string in ("", *listed)}, edited)
    return np.array([strings[number] for number in hashes.ravel().tolist()], object).reshape(hashes.shape)


def _links(runs: Runs, table: RunTable, ends_piece: np.ndarray) -> np.ndarray:
    """The `links` of a block. Only the first run of an episode names a predecessor."""
    firsts = np.flatnonzero(np.roll(ends_piece, 1))
    distances = np.array([run_text.distance_of(_text_of(runs, position)) for position in firsts.tolist()])
    episodes = table.episode[firsts]
    follows = (distances > 0) & (table.evicted[firsts] == 0)
    return np.stack([episodes, np.where(follows, episodes - distances, -1)], axis=1)


def _text_of(runs: Runs, position: int) -> bytes:
    rows = runs.arrays[r.INFO]
    start = rows.starts[position]
    return rows.values[start : start + rows.counts[position]].tobytes()
