"""Say so, once, when a sampler can never draw much of its data."""

import numpy as np

from diskreplay.errors import warn
from diskreplay.sampling.addressing import bounds
from diskreplay.sampling.pool import Pool
from diskreplay.store.schema import REWARD
from diskreplay.text import counted

_NEWEST_EPISODES = 10_000
"""Only so many are looked at, so that a look costs little whatever the store's size."""


class UndrawnWatch:
    """Looks at the first batch, and again whenever the number of steps has doubled. Use inside `sources.hold`."""

    def __init__(self, pools: list[Pool]):
        self._pools = pools
        self._checks = [_steps_in_no_window, _rewards_left_out]
        self._next_look = 0
        self._batches_to_wait = 0

    def look(self) -> None:
        self._batches_to_wait -= 1
        if self._batches_to_wait > 0:
            return
        self._batches_to_wait = 100
        steps = sum(pool.rows.count(pool.selection.segments) for pool in self._pools)
        if steps < self._next_look:
            return
        self._next_look = 2 * steps

        pools = [pool for pool in self._pools if not pool.is_every_step]
        for check in list(self._checks):
            message = check(pools)
            if message:
                self._checks.remove(check)
                warn(message)


def _steps_in_no_window(pools: list[Pool]) -> str | None:
    total = 0
    lost = 0
    for pool in pools:
        if pool.rule.lag <= 0:
            continue
        places = pool.selection.places()[-_NEWEST_EPISODES:]
        firsts, lasts = bounds(pool.index.episodes, places, pool.rule.needs_next)
        lengths = lasts + 1 - firsts
        rows = lengths if pool.chains is None else pool.chains.lengths(places)
        total += lengths.sum()
        lost += lengths[(rows <= pool.rule.lag) & (pool.index.end[places] != 0)].sum()
    if 2 * lost <= total:
        return None
    way_out = "Shorten or pad the windows" if pools[0].chains else "Give Windows across=True, pad it, or shorten it"
    return (
        f"{lost / total:.0%} of the steps in {_paths(pools)} are in episodes too short for a window, "
        f"and are never drawn. {way_out}."
    )


def _rewards_left_out(pools: list[Pool]) -> str | None:
    count = 0
    for pool in pools:
        if not pool.rule.needs_next or REWARD not in pool.rows.manifest.fields:
            continue
        places = pool.selection.places()[-_NEWEST_EPISODES:]
        stops = pool.index.stop[places]
        is_left_out = bounds(pool.index.episodes, places, True)[1] < stops - 1
        if is_left_out.any():
            stops = stops[is_left_out]
            addresses = pool.index.stretches(places[is_left_out], stops - 1, stops).addresses
            count += int(np.count_nonzero(pool.reader.fetch(REWARD, addresses).reshape(len(stops), -1).any(1)))
    if not count:
        return None
    return (
        f"the last step of {counted(count, 'episode')} in {_paths(pools)} holds a reward and is never drawn, since it "
        "has no next observation. Leave next_observation out of `fields`, or store the episodes with their final "
        "observations, or as terminated."
    )


def _paths(pools: list[Pool]) -> str:
    return ", ".join(dict.fromkeys(str(pool.rows.backend.path) for pool in pools))
