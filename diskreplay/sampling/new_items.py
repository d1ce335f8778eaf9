"""A queue of the items that have just arrived, so that a learner sees each one before any at random."""

from typing import Any

import numpy as np

from diskreplay.sampling.id_ranges import deal, ids_in, without
from diskreplay.sampling.items import WHOLE_EPISODES
from diskreplay.sampling.n_step import TERMINATED, TRUNCATED
from diskreplay.sampling.pool import Pool
from diskreplay.sampling.state import pack, unpack

_MOST_EPISODES = 1 << 14
"""The episodes that windows were lately queued from are remembered, up to so many."""


class NewItems:
    """One pool's queue. Of an env's windows it takes those that do not overlap. Use inside `sources.hold`."""

    def __init__(self, pool: Pool):
        self._pool = pool
        self._seen = pool.selection.handle.read(pool.ranges, refresh=True)
        self._queue = np.zeros(0, np.int64)
        self._next_anchors: dict[int, int] = {}
        """For an episode, the first step that anchors a window clear of the last one queued."""

    def take(self, count: int, rank: tuple[int, int], worker: tuple[int, int]) -> np.ndarray:
        """Return the oldest ids, `count` at most. `rank` and `worker` are each a number, and how many there are."""
        visible = self._pool.ranges()
        for arrived in ids_in(without(visible, self._seen)):
            ids = self._completed_by(arrived)
            is_own = (deal(ids, rank[1]) == rank[0]) & (deal(ids // rank[1], worker[1]) == worker[0])
            self._queue = np.concatenate([self._queue, ids[is_own]])
        self._seen = visible

        taken = self._queue[:0]
        while len(self._queue) and len(taken) < count:
            oldest, self._queue = np.split(self._queue, [count - len(taken)])
            taken = np.concatenate([taken, self._pool.first_items(oldest).ids])
        return taken

    def state(self) -> dict[str, Any]:
        anchors = [list(pair) for pair in self._next_anchors.items()]
        return {"seen": [list(ids) for ids in self._seen], "queue": pack(self._queue), "anchors": anchors}

    def load(self, state: dict[str, Any]) -> None:
        self._seen = [(low, high) for low, high in state["seen"]]
        self._queue = unpack(state["queue"])
        self._next_anchors = dict(state["anchors"])

    def _completed_by(self, arrived: np.ndarray) -> np.ndarray:
        pool = self._pool
        if pool.rule.stride == WHOLE_EPISODES:  # an episode is an item from its first step on, and new once it ends
            anchors = pool.locate(arrived[pool.rows.is_visible(arrived)])
            has_ended = anchors.entry & (TERMINATED | TRUNCATED) != 0
            return pool.first_items(pool.steps_of(np.unique(anchors.bounds().places[has_ended]))).ids
        ids = pool.completed_by(arrived)
        return self._without_overlaps(ids) if pool.rule.length > 1 and len(ids) else ids

    def _without_overlaps(self, ids: np.ndarray) -> np.ndarray:
        """An env's windows arrive in order."""
        pool = self._pool
        length = pool.rule.length
        anchors = pool.locate(ids)
        kept = []
        for item, (episode, step) in enumerate(zip(anchors.episode.tolist(), anchors.step.tolist(), strict=True)):
            if step < self._next_anchors.get(episode, 0):
                continue
            kept.append(item)
            self._next_anchors[episode] = step + length
            if pool.chains is not None:
                rows = pool.chains.rows(anchors.bounds().places[item : item + 1], np.array([step]), 0, length)
                self._next_anchors.update(zip(rows.episodes[0].tolist(), (rows.steps[0] + 1).tolist(), strict=True))
        if len(self._next_anchors) > 2 * _MOST_EPISODES:
            self._next_anchors = dict(sorted(self._next_anchors.items())[-_MOST_EPISODES:])
        return ids[kept]


def first_then(new: np.ndarray, drawn: np.ndarray, replace: bool) -> np.ndarray:
    """Which of the `drawn` fill up a batch that starts with the `new`: their positions."""
    others = np.arange(len(drawn)) if replace else np.flatnonzero(~np.isin(drawn, new))
    return others[: len(drawn) - len(new)]
