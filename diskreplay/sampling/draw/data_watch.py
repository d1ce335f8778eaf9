"""Noticing data that a sampler would train on wrongly, or could never draw much of."""

import numpy as np

from diskreplay.block import End
from diskreplay.errors import InvalidInput, warn
from diskreplay.sampling.draw.pool import Pool
from diskreplay.storage.records import BLIND
from diskreplay.store.read.episode_columns import returns_of
from diskreplay.store.read.episode_index import Extents
from diskreplay.store.schema import REWARD
from diskreplay.text import counted

BATCHES_BETWEEN_LOOKS = 100
_NEWEST_EPISODES = 10_000
"""Only so many are looked at, so that a look costs little whatever the store's size."""
_FEWEST_CUTS = 16
"""Fewer episodes of one step than this may well be the first steps of as many envs."""

Newest = list[tuple[Pool, np.ndarray]]
"""Each pool, with the places of its newest episodes."""


class DataWatch:
    """Looks at the first batch, and again whenever twice as many steps have been added. Use inside `sources.hold`."""

    def __init__(self, pools: list[Pool], reads_neighbours: bool):
        self._pools = pools
        self._reads_neighbours = reads_neighbours
        self._checks = [_steps_in_no_window, _rewards_left_out]
        self._next_look = 0

    def look(self) -> None:
        """Raise `InvalidInput` for as long as the batches would be wrong, and warn once of what is never drawn."""
        steps = sum(pool.rows.count(pool.selection.segments) + sum(pool.rows.floors.values()) for pool in self._pools)
        if steps < self._next_look:
            return
        newest = [(pool, pool.selection.places()[-_NEWEST_EPISODES:]) for pool in self._pools]
        for pool, places in newest if self._reads_neighbours else ():
            _refuse_single_steps(pool, places)
        if not any(pool.count for pool in self._pools):
            return
        for check in list(self._checks):
            message = check(newest)
            if message:
                self._checks.remove(check)
                warn(message)
        self._next_look = 2 * steps


def _refuse_single_steps(pool: Pool, places: np.ndarray) -> None:
    index = pool.index
    is_cut = np.isin(index.stored_end[places] % BLIND, (End.OPEN, End.CUT)) & (index.stored_stop[places] == 1)
    cuts = len(np.setdiff1d(index.ids[places[is_cut]], pool.selection.handle.open_episodes()))
    steps = int((index.stop[places] - index.first[places]).sum())
    if cuts >= _FEWEST_CUTS and 2 * cuts > steps:
        raise InvalidInput(
            f"{cuts:,} of {steps:,} steps in {pool.rows.backend.path} are episodes of their own, since the next step "
            "did not start on their next_observation. So sums, stacks, windows, returns and goals would all stop "
            "after one step. If envs take turns, give each its own store.stream(). If observations are changed "
            'between steps, record with open(..., continuity="flags"). Single transitions can be sampled as they are.'
        )


def _steps_in_no_window(newest: Newest) -> str | None:
    total = 0
    lost = 0
    for pool, places in newest:
        if pool.rule.lag <= 0:
            continue
        lengths = pool.last_steps(places) + 1 - pool.index.first[places]
        rows = lengths if pool.chains is None else pool.chains.lengths(places)
        total += lengths.sum()
        lost += lengths[(rows <= pool.rule.lag) & (pool.index.end[places] != 0)].sum()
    if 2 * lost <= total:
        return None
    way_out = "Shorten or pad the windows" if newest[0][0].chains else "Give Windows across=True, pad it, or shorten it"
    return (
        f"{lost / total:.0%} of the steps in {_paths(newest)} are in episodes too short for a window, "
        f"and are never drawn. {way_out}."
    )


def _rewards_left_out(newest: Newest) -> str | None:
    count = 0
    has_other_rewards = False
    for pool, places in newest:
        index = pool.index
        if not pool.rule.needs_next or REWARD not in pool.rows.manifest.fields or not len(places):
            continue
        stops = index.stop[places]
        is_left_out = pool.last_steps(places) < stops - 1
        rewards = np.zeros(len(places))
        if is_left_out.any():
            addresses = index.stretches(places[is_left_out], stops[is_left_out] - 1, stops[is_left_out]).addresses
            rewards[is_left_out] = pool.reader.fetch(REWARD, addresses).reshape(len(addresses), -1).sum(1, np.float64)
        count += int(np.count_nonzero(rewards))
        if not rewards.any() or has_other_rewards:
            has_other_rewards = True
        else:
            returns = returns_of(index, places, Extents(index.first[places], stops, index.end[places]))
            has_other_rewards = not np.allclose(returns, rewards)
    if not count:
        return None
    message = (
        f"the last step of {counted(count, 'episode')} in {_paths(newest)} holds a reward and is never drawn, since it "
        "has no next observation. Leave next_observation out of `fields`, or store the episodes with their final "
        "observations, or as terminated."
    )
    if not has_other_rewards:
        raise InvalidInput(f"no batch would hold any reward: {message}")
    return message


def _paths(newest: Newest) -> str:
    return ", ".join(dict.fromkeys(str(pool.rows.backend.path) for pool, _ in newest))
