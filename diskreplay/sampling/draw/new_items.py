"""A queue of the items that have just arrived, so that a learner sees each one before any at random."""

from typing import Any

import numpy as np

from diskreplay.block import End, ranges
from diskreplay.sampling.draw.chains import AFTER, AHEAD
from diskreplay.sampling.draw.id_ranges import deal, ids_in, without
from diskreplay.sampling.draw.items import ANCHOR, PLACE, WHOLE_EPISODES, Items
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.draw.state import pack, unpack
from diskreplay.storage.records import BLIND
from diskreplay.store.read.follower import Follower

_MOST_EPISODES = 1 << 14
"""A state says where the next window starts for so many of the newest episodes."""


class NewItems:
    """One pool's queue. Of an env's windows it takes those that do not overlap. Use inside `sources.hold`."""

    _follower: Follower

    def __init__(self, pool: Pool):
        self._pool = pool
        self._queue = self.last_taken = np.zeros(0, np.int64)
        pool.selection.handle.read(self._start, refresh=True)

    def take(self, count: int, rank: tuple[int, int], worker: tuple[int, int]) -> Items:
        """Return the oldest, `count` at most. `rank` and `worker` are each a number, and how many there are."""
        ids = self._arrived()
        is_own = (deal(ids, rank[1]) == rank[0]) & (deal(ids // rank[1], worker[1]) == worker[0])
        self._queue = np.concatenate([self._queue, ids[is_own]])

        waiting = self._queue
        taken = self._pool.pick(ids[:0])
        while len(self._queue) and len(taken) < count:
            oldest, self._queue = np.split(self._queue, [count - len(taken)])
            taken = np.concatenate([taken, self._pool.named(oldest)])
        self.last_taken = waiting[: len(waiting) - len(self._queue)].copy()
        return taken

    def put_first(self, ids: np.ndarray) -> None:
        self._queue = np.concatenate([ids, self._queue])

    def state(self) -> dict[str, Any]:
        index = self._pool.index
        self._follower.changed()
        anchors = self._follower.table[: index.size, 0]
        places = np.flatnonzero(anchors != self._reached(np.arange(index.size)))[-_MOST_EPISODES:]
        pairs = np.column_stack([index.ids[places], anchors[places]]).tolist()
        return {"seen": [list(ids) for ids in self._seen], "queue": pack(self._queue), "anchors": pairs}

    def load(self, state: dict[str, Any]) -> None:
        pool = self._pool
        self._start()
        anchors = self._follower.table[:, 0]
        self._seen = [(low, high) for low, high in state["seen"]]
        lag = WHOLE_EPISODES if pool.rule.stride == WHOLE_EPISODES else max(pool.rule.lag, 0)
        for ids in ids_in(without(pool.ranges(), self._seen)):
            places, steps = pool.places_and_steps(ids[pool.rows.is_visible(ids)])
            np.minimum.at(anchors, places, np.maximum(steps - lag, 0))
        episodes, saved = np.array(state["anchors"], np.int64).reshape(-1, 2).T
        places, known = pool.index.places_of(episodes)
        anchors[places[known]] = saved[known]
        pool.index.note_all()
        self._queue = unpack(state["queue"])

    def _start(self) -> None:
        """Count all that the pool has now as old."""
        self._pool.sync()
        self._seen = self._pool.ranges()
        self._follower = Follower(self._pool.index, 1)
        """Its one column has the first step of each episode that may still be queued."""
        places = self._follower.changed()
        self._follower.table[places, 0] = self._reached(places)
        self._follower.caught_up()

    def _reached(self, places: np.ndarray) -> np.ndarray:
        """In each episode, the step before which every item has all its rows."""
        pool = self._pool
        stops = pool.last_steps(places) + 1
        if pool.rule.stride == WHOLE_EPISODES:  # an episode is an item from its first step on, and new once it ends
            return stops * np.isin(pool.index.end[places] % BLIND, (End.TERMINATED, End.TRUNCATED))
        ahead = pool.links[places, AHEAD] if pool.rule.across else 0
        return np.maximum(stops - np.maximum(pool.rule.lag - ahead, 0), 0)

    def _arrived(self) -> np.ndarray:
        """The ids of the items that have been completed since the last call, oldest first."""
        pool = self._pool
        places = np.unique(self._follower.changed())
        anchors = self._follower.table[:, 0]
        reached = self._reached(places)
        starts = np.maximum(anchors[places], pool.index.first[places])
        counts = np.maximum(reached - starts, 0)
        items = pool.first_items(pool.index.ids[places].repeat(counts), ranges(starts, counts))
        ids = pool.ids_of(items)
        order = ids.argsort()
        if pool.rule.length > 1:
            order = order[self._clear_of_each_other(items[order], anchors)]
        anchors[places] = np.maximum(anchors[places], reached)
        self._follower.caught_up()
        self._seen = pool.ranges()
        return ids[order]

    def _clear_of_each_other(self, windows: Items, anchors: np.ndarray) -> list[int]:
        """The positions of the windows that start after the one before has ended."""
        pool = self._pool
        steps = np.minimum(windows[:, ANCHOR], pool.last_steps(windows[:, PLACE]))
        kept = []
        for position, (place, step) in enumerate(zip(windows[:, PLACE].tolist(), steps.tolist(), strict=True)):
            if step < anchors[place]:
                continue
            kept.append(position)
            step += pool.rule.length
            anchors[place] = step
            while pool.rule.across and pool.links[place, AHEAD] > 1 and step > pool.index.stop[place] + 1:
                step -= pool.index.stop[place] + 1
                place = pool.links[place, AFTER]
                anchors[place] = step
        return kept


def first_then(new: np.ndarray, drawn: np.ndarray, replace: bool) -> np.ndarray:
    """Given the ids of both: the positions of the `drawn` that fill up a batch which starts with the `new`."""
    others = np.arange(len(drawn)) if replace else np.flatnonzero(~np.isin(drawn, new))
    return others[: len(drawn) - len(new)]
