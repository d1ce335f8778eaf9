"""Hooks in Stable-Baselines3's off-policy algorithms, which tell a custom buffer nothing about themselves.

An algorithm passes neither `n_steps` nor `gamma` to a `replay_buffer_class`, and `load_replay_buffer` swaps the buffer
without asking it. There is no extension point for either, so three methods of `OffPolicyAlgorithm` are wrapped. For a
model with any other buffer they do just what they did.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.integrations.sb3.buffer import TIMEOUT, DiskReplayBuffer
from diskreplay.optional import require

off_policy = require("stable_baselines3.common.off_policy_algorithm", "sb3")


def install_hooks() -> None:
    """Wrap the methods in which a model gets its buffer or begins to use it."""
    _wrap("_setup_model", _setup_model)
    _wrap("_setup_learn", _setup_learn)
    _wrap("load_replay_buffer", _load_replay_buffer)


def _wrap(name: str, hook: Callable[..., Any]) -> None:
    original = getattr(off_policy.OffPolicyAlgorithm, name)

    @functools.wraps(original)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(model, functools.partial(original, model, *args, **kwargs))

    setattr(off_policy.OffPolicyAlgorithm, name, method)


def _setup_model(model: Any, original: Callable[[], None]) -> None:
    buffer_class = model.replay_buffer_class
    if buffer_class is None or not issubclass(buffer_class, DiskReplayBuffer):
        original()
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")  # It is not ignored: see `_introduce`.
        original()
    _introduce(model)


def _setup_learn(model: Any, original: Callable[[], Any]) -> Any:
    _introduce(model)  # The buffer may have been assigned by hand.
    return original()


def _load_replay_buffer(model: Any, original: Callable[[], None]) -> None:
    """Keep the model on its store if the file holds a RAM buffer, and move that buffer's steps there."""
    own = model.replay_buffer
    try:
        original()
        loaded = model.replay_buffer
        if isinstance(own, DiskReplayBuffer) and not isinstance(loaded, DiskReplayBuffer):
            model.replay_buffer = own
            _copy_steps(loaded, own)
        _introduce(model)
    except BaseException:
        if isinstance(own, DiskReplayBuffer):
            model.replay_buffer = own
        raise


def _introduce(model: Any) -> None:
    if isinstance(model.replay_buffer, DiskReplayBuffer):
        model.replay_buffer.serve_algorithm(model.n_steps, model.gamma, has_trained=model.num_timesteps > 0)


def _copy_steps(ram: Any, disk: DiskReplayBuffer) -> None:
    """Add all steps of a RAM buffer, oldest first, or none of them."""
    if (ram.observation_space, ram.action_space) != (disk.observation_space, disk.action_space):
        raise InvalidInput(
            f"the loaded buffer has the spaces {ram.observation_space} and {ram.action_space}, and the model has "
            f"{disk.observation_space} and {disk.action_space}. Load a buffer of the model's environment."
        )
    store = disk.store
    if len(store.online):
        raise InvalidInput(
            f"the loaded buffer is a RAM buffer, and {store.path} already holds {len(store.online):,} online steps. "
            "To go on from the store, leave load_replay_buffer out. To start from the loaded steps, use a new path."
        )
    with store.transaction():
        for row in _filled_rows(ram):
            if ram.optimize_memory_usage:
                next_observations = _row(ram.observations, (row + 1) % ram.buffer_size)
            else:
                next_observations = _row(ram.next_observations, row)
            infos = [{TIMEOUT: timeout} for timeout in ram.timeouts[row]]
            observations = _row(ram.observations, row)
            disk.add(observations, next_observations, ram.actions[row], ram.rewards[row], ram.dones[row], infos)
        store.cut()


def _filled_rows(ram: Any) -> np.ndarray:
    """The rows of a RAM buffer that hold steps, oldest first."""
    if not ram.full:
        return np.arange(ram.pos)
    rows = np.roll(np.arange(ram.buffer_size), -ram.pos)
    # To save memory, the newest next observation is written over the oldest step's observation.
    return rows[1:] if ram.optimize_memory_usage else rows


def _row(observations: Any, row: int) -> Any:
    if isinstance(observations, dict):
        return {name: values[row] for name, values in observations.items()}
    return observations[row]
