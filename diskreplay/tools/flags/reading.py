"""Read episodes by id from a store that may be recorded meanwhile.

A ring shifts positions as it evicts, so nothing here uses them. An episode that is evicted is passed over.
"""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from diskreplay.block import Block, End
from diskreplay.errors import CorruptStore, StorageError
from diskreplay.store.read.scan import scan
from diskreplay.store.view import View, handle_of, selection_of
from diskreplay.tree import Key

BATCH_BYTES = 8 << 20
_SPACED_BYTES = 32 << 20

Rows = dict[Key, np.ndarray]


def step_bytes(view: View, keys: Sequence[Key]) -> int:
    fields = view.fields
    return max(1, sum(fields[key].dtype.itemsize * prod(fields[key].shape) for key in keys))


def real(array: np.ndarray) -> np.ndarray:
    """Return values that can be ordered and drawn: magnitudes for complex numbers, 0 and 1 for flags."""
    if array.dtype.kind == "c":
        return np.abs(array)
    return array.view(np.uint8) if array.dtype.kind == "b" else array


def blocks_of(
    view: View, ids: np.ndarray, keys: Sequence[Key], check: bool = False
) -> Iterator[tuple[np.ndarray, Block]]:
    """Yield blocks of these episodes, each with the ids of its pieces. An evicted episode may break off unclosed."""
    while len(ids):
        with handle_of(view).lock:
            episodes = view.select_ids(ids)
            index = episodes.episodes.columns(["id", "length"])
            blocks = episodes.blocks(keys, BATCH_BYTES, check=check)
            if not np.array_equal(index["id"], episodes.episodes["id"]):
                continue  # a commit has just evicted some, so the blocks may not be these episodes
        done = 0
        try:
            for block in blocks:
                yield index["id"][done : done + len(block.lengths)], block
                done += int(np.count_nonzero(block.ends != End.OPEN))
            return
        except CorruptStore:
            raise
        except StorageError:
            ids = _untouched(episodes, index["id"][done:], index["length"][done:])
            if len(ids) == len(index["id"]) - done:
                raise  # nothing was evicted, so the fault is real


def _untouched(view: View, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the episodes that have surely lost no step since they had `lengths`."""
    now = view.select_ids(ids).episodes.columns(["id", "length", "end"])
    whole = now["length"] >= lengths[np.isin(ids, now["id"])]
    if view.capacity:  # an episode that grows may have lost as many steps at its start
        whole &= now["end"] != "open"
    return now["id"][whole]


def whole_episodes(view: View, ids: np.ndarray, keys: Sequence[Key]) -> Iterator[tuple[int, Rows]]:
    """Yield each episode's id and its rows: one a step, and for observations the final one too if it is known."""
    current = None
    pieces: list[Rows] = []
    for block_ids, block in blocks_of(view, ids, keys):
        for episode, piece in zip(block_ids.tolist(), block.pieces(), strict=True):
            if episode != current:
                current = episode
                pieces = []
            ends_here = piece.ends[0] != End.OPEN
            row_count = len(piece) + 1 if ends_here and piece.final[0] else len(piece)
            pieces.append({key: rows[:row_count] for key, rows in piece.data.items()})
            if ends_here:
                yield episode, {key: np.concatenate([each[key] for each in pieces]) for key in keys}


def spaced_steps(view: View, episode: int, keys: Sequence[Key], limit: int) -> tuple[np.ndarray, Rows] | None:
    """Return up to `limit` evenly spaced step numbers of an episode and the rows at them, or None if it is evicted."""
    limit = min(limit, max(1, _SPACED_BYTES // step_bytes(view, keys)))
    handle = handle_of(view)

    def read() -> tuple[np.ndarray, Rows] | None:
        places = selection_of(view.select_ids([episode])).places()
        if not len(places):
            return None
        first, stop = handle.index.first[places[0]], handle.index.stop[places[0]]
        steps = np.linspace(0, stop - first - 1, min(limit, stop - first)).round().astype(np.int64)
        bounds = first + steps, first + steps + 1
        blocks = list(scan(handle, places.repeat(len(steps)), list(keys), 1 << 62, check=False, steps=bounds))
        pieces = [piece for block in blocks for piece in block.pieces()]
        return steps, {key: real(np.concatenate([piece.data[key][:1] for piece in pieces])) for key in keys}

    return handle.read(read)
