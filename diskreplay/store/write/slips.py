"""Calls that are probably not what was meant. Those that would lose ends or rewards are refused."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache

import numpy as np

from diskreplay.errors import InvalidInput, warn
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key

_ARGUMENTS = {
    "done": ["dones", "is_done", "is_last", "end", "ended", "episode_end"],
    "terminated": ["terminated", "terminal", "terminals", "is_terminal", "term", "termination", "terminations"],
    "truncated": ["truncated", "timeout", "timeouts", "time_out", "time_outs", "trunc", "truncation", "truncations"],
    "reward": ["reward", "rewards", "rew", "rews"],
    "next_observation": ["next_observation", "next_obs", "obs_next", "next_state"],
    "info": ["info", "infos"],
    "expert": ["expert", "is_expert"],
    "mask": ["masks"],
}
"""For arguments of the ways to add, the names that people give in their place."""
_MEANT = {name: argument for argument, names in _ARGUMENTS.items() for name in names}
_MISSPELT = ["terminated", "truncated"]
"""A slip in these loses the ends of episodes, so names that are merely close to them count too."""
_LEAST_ROWS = 16
"""Fewer rows could follow on from one another by chance."""


def check_names(writer: Writer, keys: Iterable[Key]) -> None:
    """Look at new extras that are named much like an argument. A store that has one goes on taking it."""
    names = {str(key[0]): None for key in keys}
    for name in names:
        meant = _argument_like(name)
        if meant is None or meant in names:
            continue
        writer.reread_manifest()
        if any(key[0] == name for key in writer.manifest.fields):
            continue
        if meant in ("done", "terminated", "truncated", "reward"):
            effect = "give no reward" if meant == "reward" else "end no episode"
            raise InvalidInput(f"{name} would be stored as an extra, and {effect}. Give {meant}, or rename the extra.")
        warn(f"{name} is stored as an extra. Give {meant}, or rename the extra.")


def check_mask(mask: object, keeps: np.ndarray, ends: np.ndarray, is_open: np.ndarray) -> None:
    """Refuse `mask=1 - done`, which is a discount in some libraries, and here would drop each episode's last step.

    Args:
        mask: As it was given.
        keeps: The mask, as booleans.
        ends: Whether each row is terminated or truncated.
        is_open: Whether each row's env is in the middle of an episode.
    """
    if keeps[is_open].all():
        return
    skips_just_the_ends = (keeps != ends).all()
    is_arithmetic = np.asarray(mask).dtype != bool
    if skips_just_the_ends or is_arithmetic:
        raise InvalidInput(
            "mask skips rows, and seems to be 1 - done, which would drop the last step of each episode. To stop "
            "bootstrapping, give terminated and no mask. To skip an env on purpose, give booleans and no flag for it."
        )


def warn_of_consecutive_rows(leaves: Mapping[Key, np.ndarray], nexts: Mapping[Key, np.ndarray]) -> None:
    """Warn if most rows of a batch start on the next observation of the row before, as one env's steps would."""
    count = len(next(iter(leaves.values())))
    if count < _LEAST_ROWS:
        return
    follows = np.ones(count - 1, bool)
    moves = np.zeros(count - 1, bool)
    for key, following in nexts.items():
        if key not in leaves or leaves[key].shape != following.shape:
            return  # the call is about to be refused
        now = leaves[key].reshape(count, -1)
        then = following.reshape(count, -1)
        follows &= (now[1:] == then[:-1]).all(axis=1)
        moves |= (now[1:] != now[:-1]).any(axis=1)
    if (follows & moves).mean() >= 0.75:
        warn(
            f"the {count:,} rows of add_batch seem to be consecutive steps, but each row is an env of its own, so they "
            "make as many episodes. Use add_episode for one episode, or diskreplay.import_data for a dataset."
        )


@lru_cache(1024)
def _argument_like(name: str) -> str | None:
    lowered = name.lower()
    if lowered in _MEANT:
        return _MEANT[lowered]
    close = get_close_matches(lowered, _MISSPELT, 1, 0.85)
    return close[0] if close else None
