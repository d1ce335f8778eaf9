"""A Stable-Baselines3 replay buffer that keeps its steps in a store."""

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay.errors import FixedSetting, InvalidInput, NotEnoughData, NotFound
from diskreplay.integrations.sb3.space_layout import SpaceLayout, is_rescaled
from diskreplay.optional import require
from diskreplay.sampling import checks
from diskreplay.sampling.sampler import Sampler
from diskreplay.sampling.shapes import Transitions
from diskreplay.storage.kinds import backend_for
from diskreplay.store.store import Store, open

if TYPE_CHECKING:
    import torch
    from stable_baselines3.common import buffers
else:
    buffers = require("stable_baselines3.common.buffers", "sb3")
    torch = require("torch", "sb3")

TIMEOUT = "TimeLimit.truncated"
"""The key of a step's info that tells a time limit from a termination."""

_FIXED = frozenset({"buffer_size", "observation_space", "action_space", "obs_shape", "action_dim", "pos", "full"})
"""Attributes that the base class sets, and that could not take effect later."""
_SAMPLER_SETTINGS = frozenset({"n_steps", "gamma", "expert_ratio", "handle_timeout_termination"})

_only_writers: "weakref.WeakValueDictionary[Path, DiskReplayBuffer]" = weakref.WeakValueDictionary()
"""An HDF5 store has one writer, and the buffer that a load replaces lives on until the garbage collector runs."""


class DiskReplayBuffer(buffers.ReplayBuffer):
    """A replay buffer for SAC, TD3 and DQN that lives in a store.

    The store is opened on first use, so loading a model only to predict touches no file. Pickling the buffer flushes
    it and saves its path and random state, not its steps. `pos` and `full` never change: ask `size()`.

    `n_steps`, `gamma`, `expert_ratio`, `handle_timeout_termination` and `device` can be assigned, and hold from the
    next batch on. Assigning another setting raises `AttributeError`.

    Batches have images with channels first. So does the store, unless it had them last before the model's first step.
    Under `VecNormalize`, put `VecTransposeImage` inside it, as for the RAM buffers. Each reward is normalised before an
    n-step sum.

    Importing this class wraps `_setup_model`, `_setup_learn` and `load_replay_buffer` of `OffPolicyAlgorithm`, which
    tells a custom buffer neither its `n_steps` nor that it is being replaced. Other buffers behave as before.

    Args:
        buffer_size: The store's capacity. An HDF5 store has none, and keeps every step.
        optimize_memory_usage: Makes no difference, since observations are stored once anyway.
        handle_timeout_termination: Bootstrap after a time limit. The store keeps the two ends apart either way.
        path: The store. It is made if need be.
        resume: Train on the online steps that the store already holds. A model or a buffer that is loaded from a
            checkpoint does so in any case.
        n_steps: Sum this many rewards, discounted by `gamma`. An algorithm's own `n_steps` needs neither.
        gamma: The discount of that sum.
        expert_ratio: The share of each batch that is demonstrations. None: every step is equally likely.
        compress: Compress images losslessly. None: as the store is set.
        scaled_actions: Whether `add` takes, and `sample` gives, Box actions scaled to [-1, 1]. The store has them in
            the environment's units either way. None: True for a Stable-Baselines3 algorithm, and False if `infos` is
            one dict, as in CleanRL. Any other caller has to say, unless the two are the same.

    Raises:
        InvalidInput: A setting is invalid. On first use: the store holds another environment's steps, more online
            steps than `buffer_size`, or any that the buffer is not to resume from.

    Example:
        ```python
        model = SAC("MlpPolicy", env, replay_buffer_class=DiskReplayBuffer, replay_buffer_kwargs={"path": "a.zarr"})
        ```
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str] | None = None,
        resume: bool = False,
        n_steps: int = 1,
        gamma: float | None = None,
        expert_ratio: float | None = None,
        compress: bool | None = None,
        scaled_actions: bool | None = None,
    ):
        if path is None:
            raise InvalidInput('DiskReplayBuffer has no store. Give replay_buffer_kwargs={"path": "replay.zarr"}.')
        self._capacity = checks.whole("buffer_size", buffer_size, 1)
        # ReplayBuffer's own constructor would allocate the whole buffer in RAM.
        rows = max(buffer_size // n_envs, 1)
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self._path = backend_for(path).path
        self._compress = compress
        self._scaled_actions = scaled_actions
        self._resume = bool(resume)
        self._was_opened = False
        self._store: Store | None = None
        self._layouts: tuple[SpaceLayout, SpaceLayout] | None = None
        self._seed = int(np.random.randint(1 << 31))  # The algorithm has just seeded this generator.
        self._sampler: Sampler | None = None
        self._state: dict[str, Any] | None = None
        """Where the sampler goes on from, while there is none."""
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.expert_ratio = expert_ratio
        self.gamma = gamma
        self.n_steps = n_steps

    def __setattr__(self, name: str, value: Any) -> None:
        is_set = name in vars(self)
        if name in _FIXED and is_set:
            raise FixedSetting(f"{name} of a DiskReplayBuffer cannot change. Call reset(), or make another buffer.")
        if name in _SAMPLER_SETTINGS:
            value = self._checked(name, value)
            if is_set and value != getattr(self, name):
                self._forget_sampler()
        super().__setattr__(name, value)

    @property
    def path(self) -> Path:
        """Where the store is."""
        return self._path

    @property
    def resume(self) -> bool:
        """Whether it goes on from online steps that were in the store before it."""
        return self._resume

    @property
    def compress(self) -> bool | None:
        """The argument of that name."""
        return self._compress

    @property
    def scaled_actions(self) -> bool | None:
        """Whether the caller's actions are scaled to [-1, 1]. None until that is known."""
        return self._scaled_actions

    @property
    def store(self) -> Store:
        """The store, open for appending."""
        if self._store is None:
            self._store = self._open()
            self._was_opened = True
        return self._store

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Append a step for each env.

        Args:
            infos: A dict for each env, as a `VecEnv` gives them, or the one dict of a Gymnasium vector env.

        Raises:
            InvalidInput: A value does not fit its space, or a scaled action lies outside [-1, 1].
        """
        if self._scaled_actions is None:
            self._infer_action_units(is_cleanrl=isinstance(infos, Mapping))
        observations, actions = self._layouts or self._make_layouts()
        ended = np.asarray(done, bool).reshape(-1)
        count = len(ended)
        leading = () if count == 1 else (count,)
        step = (
            observations.to_store(obs, leading),
            actions.to_store(action, leading),
            np.asarray(reward, np.float32).reshape(leading),
            observations.to_store(next_obs, leading),
        )
        if count == 1:  # `add` costs a fraction of `add_batch`.
            over = bool(ended[0])
            timeout = over and bool(_timeouts(infos, 1)[0])
            self.store.add(*step, over and not timeout, timeout)
        else:
            timeouts = ended & _timeouts(infos, count) if ended.any() else ended
            self.store.add_batch(*step, ended & ~timeouts, timeouts)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw a batch.

        Args:
            env: A `VecNormalize`, to normalise observations and rewards with.

        Returns:
            `ReplayBufferSamples`, or `DictReplayBufferSamples` for dict observations.

        Raises:
            NotEnoughData: The store has no steps, or none of a segment that `expert_ratio` asks for.
        """
        sampler = self._make_sampler() if self._sampler is None else self._sampler
        if self._scaled_actions is None:
            self._infer_action_units(is_cleanrl=False)
        observation_layout, action_layout = self._layouts or self._make_layouts()
        self._rewards.env = env
        batch = sampler.sample(batch_size)
        observations = observation_layout.from_store(batch["observation"])
        next_observations = observation_layout.from_store(batch["next_observation"])
        if env is not None:
            observations = env.normalize_obs(observations)
            next_observations = env.normalize_obs(next_observations)
        dones = batch["terminated"] if self.handle_timeout_termination else batch["terminated"] | batch["truncated"]
        samples = buffers.DictReplayBufferSamples if isinstance(observations, dict) else buffers.ReplayBufferSamples
        return samples(
            self._tensor(observations),
            self._tensor(action_layout.from_store(batch["action"])),
            self._tensor(next_observations),
            self._column(dones),
            self._column(batch["reward"]),
            self._column(batch["discount"]) if "discount" in batch else None,
        )

    def size(self) -> int:
        """Return the number of steps for each env, as the RAM buffers count. Demonstrations are included."""
        return len(self.store) // self.n_envs

    def reset(self) -> None:
        """Delete the store's online steps. Demonstrations stay."""
        self.store.clear()

    def close(self) -> None:
        """Flush and let go of the store. Using the buffer afterwards opens it again."""
        if self._store is None:
            return
        self._state = self._sampler_state()
        self._store.close()
        self._store = None
        self._sampler = None
        self._layouts = None

    def serve_algorithm(self, n_steps: int, gamma: float, has_trained: bool) -> None:
        """Take on the settings of the Stable-Baselines3 algorithm that uses this buffer. This is called for you.

        Raises:
            InvalidInput: The buffer was given settings that contradict the algorithm's.
        """
        if self._scaled_actions is False and is_rescaled(self.action_space):
            raise InvalidInput("the algorithm scales its actions, and the buffer has scaled_actions=False. Drop that.")
        if n_steps > 1:
            if self.n_steps not in (1, n_steps):
                raise InvalidInput(f"the algorithm has n_steps={n_steps}, and its buffer {self.n_steps}. Give one.")
            if self.gamma is None:
                self.gamma = gamma
            self.n_steps = n_steps
        self._scaled_actions = True
        self._resume |= has_trained

    def __getstate__(self) -> dict[str, Any]:
        if self._store is not None:
            self._store.flush()
        live = {"_store": None, "_sampler": None, "_layouts": None, "_rewards": None, "_replaced": None}
        return vars(self) | live | {"_state": self._sampler_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_shape" in state:  # It was pickled by release 0.1.
            shape = state.pop("_shape")
            state["n_steps"] = shape.n_step
            state["gamma"] = shape.gamma if shape.n_step > 1 else None
            state["expert_ratio"] = state.pop("_expert_ratio")
            state["_scaled_actions"] = True
        vars(self).update({"_resume": False} | state)  # Pickles from before 0.3 lack that.
        # This keeps it for `_open` to close. The garbage collector might still be closing it by then.
        self._replaced = _only_writers.get(self._path)

    def _checked(self, name: str, value: Any) -> Any:
        """Validate one of the sampler's settings."""
        if name == "handle_timeout_termination":
            return bool(value)
        if name == "n_steps":
            value = checks.whole(name, value, 1)
        elif value is not None:
            value = checks.real(name, value, 0, 1)
        settings = vars(self) | {name: value}
        if settings.get("n_steps", 1) > 1 and settings["gamma"] is None:
            raise InvalidInput(
                f"n_steps is {settings['n_steps']} and gamma is missing. Give the buffer the model's gamma, "
                "or give n_steps to the algorithm instead."
            )
        return value

    def _infer_action_units(self, is_cleanrl: bool) -> None:
        """Settle `scaled_actions` for a caller that is no Stable-Baselines3 algorithm."""
        if not is_cleanrl and is_rescaled(self.action_space):
            raise InvalidInput(
                "DiskReplayBuffer cannot tell the units of this loop's actions. Make it with scaled_actions=True if "
                "they are scaled to [-1, 1], or with scaled_actions=False if they are in the environment's units."
            )
        self._scaled_actions = not is_cleanrl
        self._layouts = None

    def _open(self) -> Store:
        if self._was_opened and not self._path.exists():
            raise NotFound(f"{self._path} is gone, and a saved buffer only points to its store. Put the store back.")
        backend = backend_for(self._path)
        if backend.single_writer:
            if self._path.exists():  # The writer of a deleted file is not in the way, and can no longer commit.
                _only_writers.pop(self._path, self).close()
            _only_writers[self._path] = self
            self._replaced = None
        capacity = self._capacity if backend.evicts else None

        # This may be another task's store, so look at it before changing any of its settings.
        store = open(self._path, "a")
        try:
            self._layouts_for(store)
            held = len(store.online)
            if capacity and held > capacity:
                raise InvalidInput(
                    f"{self._path} holds {held:,} online steps, and buffer_size={capacity:,} would delete the oldest. "
                    f'Raise buffer_size, or delete them first with dr.open(path, "a", capacity={capacity}).close().'
                )
            if held and not (self._resume or self._was_opened):
                raise InvalidInput(
                    f"{self._path} already holds {held:,} online steps, which a new model would train on. For a new "
                    "experiment, use a new path. To go on, load the model's checkpoint, or give the buffer "
                    'resume=True, as in replay_buffer_kwargs={"path": ..., "resume": True}.'
                )
        except BaseException:
            store.close()
            raise
        if store.capacity == capacity and self._compress in (None, store.compress):
            return store
        store.close()
        return open(self._path, "a", capacity=capacity, compress=self._compress)

    def _layouts_for(self, store: Store) -> tuple[SpaceLayout, SpaceLayout]:
        observations = SpaceLayout(store, "observation", self.observation_space)
        actions = SpaceLayout(store, "action", self.action_space, scaled=self._scaled_actions is not False)
        return observations, actions

    def _make_layouts(self) -> tuple[SpaceLayout, SpaceLayout]:
        """Called as late as can be, so that demonstrations added through `store` still decide the layout."""
        self._layouts = self._layouts_for(self.store)
        return self._layouts

    def _make_sampler(self) -> Sampler:
        self.store.refresh()
        if not self.store.fields:
            raise NotEnoughData(f"there are no steps to sample in {self._path}. Add some, or raise learning_starts.")
        fields = ["observation", "action", "reward", "next_observation", "terminated"]
        if not self.handle_timeout_termination:
            fields.append("truncated")
        if self.n_steps > 1:
            fields.append("discount")
        self._rewards = _RewardNormalizer()
        shape = Transitions(self.n_steps, 1.0 if self.gamma is None else self.gamma, reward=self._rewards)
        sampler = Sampler(self.store, 1, seed=self._seed, expert_ratio=self.expert_ratio, shape=shape, fields=fields)
        if self._state:
            sampler.load_state_dict(self._state)
        self._sampler = sampler
        return sampler

    def _sampler_state(self) -> dict[str, Any] | None:
        return self._state if self._sampler is None else self._sampler.state_dict()

    def _forget_sampler(self) -> None:
        """Make the next batch come from a new sampler, which does not repeat the draws of the last."""
        if self._sampler is not None or self._state is not None:
            self._seed += 1
        self._sampler = None
        self._state = None

    def _tensor(self, values: Any) -> Any:
        if isinstance(values, dict):
            return {name: self._tensor(leaf) for name, leaf in values.items()}
        return torch.as_tensor(values, device=self.device)

    def _column(self, values: np.ndarray) -> torch.Tensor:
        return self._tensor(values.astype(np.float32, copy=False)[:, None])


def _timeouts(infos: Any, count: int) -> np.ndarray:
    """For each env, whether its info says that a time limit was reached."""
    if isinstance(infos, Mapping):
        return np.broadcast_to(np.asarray(infos.get(TIMEOUT, False), bool), count)
    if infos is None or len(infos) == 0:
        return np.zeros(count, bool)
    return np.array([info.get(TIMEOUT, False) for info in infos], bool)


class _RewardNormalizer:
    """`VecNormalize` clips each reward, so an n-step sum has to be made of rewards that are already normalised."""

    env: Any = None

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        return rewards if self.env is None else self.env.normalize_reward(rewards)
