"""Wrappers that append every step of an env, or of a vector env, to a store."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from diskreplay.block import Info
from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.integrations.gymnasium import autoreset, env_spaces, infos
from diskreplay.integrations.gymnasium.stacks import Stacks, Unstack
from diskreplay.optional import require
from diskreplay.sampling import checks
from diskreplay.store.store import Store
from diskreplay.store.stream import Stream
from diskreplay.tree import flatten

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = require("gymnasium", "gymnasium")


class _EnvRecording:
    """What both wrappers share: their settings, and the stream of the store that they add to."""

    env: Any
    _stream: Stream | None = None
    """None before the first reset. Gymnasium 1.0 also closes a wrapper whose constructor has raised."""

    def _set_up(self, store: Store, extras: Iterable[str], expert: bool, unstack: Unstack) -> None:
        observation_space, action_space = env_spaces.single_spaces(self.env)
        self._store = checks.instance("store", store, Store, 'dr.open(path, "a")')
        self._extras = infos.checked_names(extras)
        self._expert = bool(expert)
        self._unstack = unstack
        self._copy_observation = env_spaces.copier(observation_space, ("observation",))
        self._copy_action = env_spaces.copier(action_space, ("action",))
        self._stacks = Stacks(observation_space, unstack)
        env_spaces.describe(store, self.env, self._stacks.frame_space)

    @property
    def store(self) -> Store:
        """The store that steps go to. To record into another, wrap the env anew."""
        return self._store

    @property
    def extras(self) -> tuple[str, ...]:
        """The keys of `info` that are kept. Assigning it holds from the next step on."""
        return self._extras

    @extras.setter
    def extras(self, names: Iterable[str]) -> None:
        self._extras = infos.checked_names(names)

    @property
    def expert(self) -> bool:
        """Whether steps go to the expert segment. It cannot be assigned, since an episode lies in one segment."""
        return self._expert

    @property
    def unstack(self) -> Unstack:
        """The argument of that name. It cannot be assigned."""
        return self._unstack

    def _started_stream(self) -> Stream:
        if self._stream is None:
            raise InvalidInput("the recorder has not seen the first observation. Call reset on the wrapper first.")
        return self._stream

    def _finish(self) -> None:
        """Cut the open episodes and flush, unless the store was closed first."""
        stream = self._stream
        self._stream = None
        if stream is not None and self._store.writable:
            stream.cut()
            self._store.flush()


class Record(_EnvRecording, gym.Wrapper):
    """Appends each step of an env to a store, in the dtypes of the env's spaces. The env behaves as it did.

    A `reset` or `close` inside an episode cuts it. So does an error in `step`; if the env raised it, the next step is
    left out too, since its start is unknown. A step after an episode's end is left out: under `Autoreset` it is the
    reset. `close` flushes the store and leaves it open.

    The seed of a reset goes into the new episode's info as `seed` or, from 2^63 on, as the text `long_seed`. The
    `options` of a reset are not kept.

    The store gains the spaces and the env's spec as attributes, unless it has them. No spec is kept if the env was not
    made by `gym.make`, or if it or a wrapper has an argument that JSON cannot hold.

    Args:
        env: An env with Box, Discrete, MultiDiscrete and MultiBinary spaces, nested in any way in Dict and Tuple.
            A part of its observation may be text, as MiniGrid's `mission` is.
        store: A store opened with mode "a".
        extras: Keys of `info` to keep with each step. Where a step's info lacks one, it reads as zeros.
        expert: Record demonstrations.
        unstack: The observations are stacks of this many frames along their first axis, as `FrameStackObservation`
            makes them. Only the newest frame is stored. A dict gives the number for some fields alone.

    Raises:
        InvalidType: A space has no fixed shape.
        InvalidInput: In `step`, before the env moves: the action has the wrong shape, or a value that its integer
            dtype cannot hold. After it: a stack has not moved on by exactly one frame. In `reset`: a stack is not one
            frame repeated.

    Example:
        ```python
        env = Record(gym.make("CartPole-v1"), dr.open("cartpole.zarr", "a"))
        ```
    """

    def __init__(
        self, env: gym.Env, store: Store, *, extras: Iterable[str] = (), expert: bool = False, unstack: Unstack = None
    ):
        super().__init__(checks.instance("env", env, gym.Env, "gym.make(id), or use RecordVector for a vector env"))
        self._set_up(store, extras, expert, unstack)
        self._observation: Any = None
        """What the next step starts from. None: that step is not a transition."""
        self._episode_info: Info | None = None
        self._has_just_ended = False
        """Whether the env's last step ended an episode and was recorded, so that the next episode follows it."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The env's own spec: one that listed this wrapper could not be made again."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env, and begin a new episode."""
        if self._stream is None:
            self._stream = self._store.stream(expert=self._expert)
        if not self._has_just_ended:
            self._stream.cut()
        self._observation = None
        observation, info = self.env.reset(seed=seed, options=options)
        first = self._copy_observation(observation)
        self._stacks.check_start(first)
        self._observation = first
        self._episode_info = _seed_info("seed", seed)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the env, and append the step."""
        stream = self._started_stream()
        taken = self._copy_action(action)
        before = self._observation
        episode_info = self._episode_info
        # If the env raises, nobody knows where the next step starts.
        self._observation = None
        self._episode_info = None
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            after = self._copy_observation(observation)
            if not (terminated or truncated):
                self._observation = after
            if before is not None:
                self._stacks.check_step(before, after)
                step = {name: info[name] for name in self._extras if info.get(name) is not None}
                step.update(
                    observation=self._stacks.newest(before),
                    action=taken,
                    reward=reward,
                    next_observation=self._stacks.newest(after),
                    terminated=terminated,
                    truncated=truncated,
                )
                stream.add(**step, info=episode_info)
                self._has_just_ended = bool(terminated or truncated)
        except BaseException:
            stream.cut()  # A step is missing, though the observations may not show it.
            raise
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        """Cut the open episode, flush the store and close the env."""
        try:
            self._finish()
        finally:
            super().close()


class RecordVector(_EnvRecording, gym.vector.VectorWrapper):
    """`Record` for a vector env. Every autoreset mode gives the same episodes, and no step spans a reset.

    With `NextStep`, the step that only resets is left out. With `SameStep`, an episode's last step takes its next
    observation from `info["final_obs"]` and its extras from `info["final_info"]`. Outside `SyncVectorEnv` and
    `AsyncVectorEnv` a seed need not give a single env the same episode, so it is kept as `vector_seed`.

    The store gains the spec of the first sub-environment, without vector wrappers. To read it from an `AsyncVectorEnv`
    with wrappers or functions of your own, one more copy of that env is made and closed. No spec is kept if a vector
    wrapper changes a space, for another package's own vector env, such as ALE's, or for an asynchronous `make_vec`
    with `wrappers` under Gymnasium 1.0.

    Args:
        envs: A vector env.
        store: A store opened with mode "a".
        extras: As in `Record`.
        expert: As in `Record`.
        unstack: As in `Record`.

    Raises:
        InvalidInput: The env's metadata has no `autoreset_mode` (from Gymnasium 1.1 on), or it steps only some of its
            envs at a time, as with ALE's `batch_size`.

    Example:
        ```python
        envs = RecordVector(gym.make_vec("CartPole-v1", 4), dr.open("cartpole.zarr", "a"))
        ```
    """

    def __init__(
        self,
        envs: gym.vector.VectorEnv,
        store: Store,
        *,
        extras: Iterable[str] = (),
        expert: bool = False,
        unstack: Unstack = None,
    ):
        example = "gym.make_vec(id, num_envs), or use Record for a single env"
        super().__init__(checks.instance("envs", envs, gym.vector.VectorEnv, example))
        count = envs.num_envs
        if getattr(envs.unwrapped, "batch_size", count) != count:
            raise InvalidInput(f"{envs} steps only some of its envs at a time. Make it without batch_size.")
        self._same_step = autoreset.mode_of(envs) == autoreset.SAME_STEP
        self._set_up(store, extras, expert, unstack)
        self._copy_observations = env_spaces.copier(envs.single_observation_space, ("observation",), (count,))
        self._copy_actions = env_spaces.copier(envs.single_action_space, ("action",), (count,))
        self._observations: Any = None
        self._in_episode = np.zeros(count, bool)
        """The envs whose next step is a transition, and not a reset."""
        self._episode_infos: list[Info | None] = [None] * count
        self._has_just_ended = np.zeros(count, bool)
        """The envs whose last recorded step ended an episode, so that their next episode follows it."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`, and begin new episodes for them."""
        envs = autoreset.envs_to_reset(self.env, options)  # Read it first, since the env pops the mask.
        observations, info = self.env.reset(seed=seed, options=options)
        firsts = self._copy_observations(observations)
        self._stacks.check_start(firsts, envs)
        if self._stream is None or not autoreset.resets_twice(self.env):
            self._in_episode[envs] = True
        if self._stream is None:
            self._stream = self._store.stream(self.num_envs, expert=self._expert)
        self._stream.cut(envs[~self._has_just_ended[envs]])
        self._observations = firsts
        for env in envs.tolist():
            self._episode_infos[env] = self._seed_info_of(env, seed)
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the envs, and append the steps that are transitions."""
        stream = self._started_stream()
        taken = self._copy_actions(actions)
        before = self._observations
        stepped = self._in_episode
        episode_infos = self._episode_infos
        # If the env raises, nobody knows where the next steps start.
        self._in_episode = np.zeros_like(stepped)
        self._episode_infos = [None] * len(stepped)
        try:
            observations, rewards, terminated, truncated, info = self.env.step(actions)
            if not isinstance(info, dict | Mapping):
                raise InvalidType(f"info is a {type(info).__name__}. Put DictInfoToList outside RecordVector.")
            if not self._same_step:
                autoreset.check_next_step(self.env, info)
            ended = np.asarray(terminated, bool) | np.asarray(truncated, bool)
            reset = ended & self._same_step
            self._observations = self._copy_observations(observations)
            self._in_episode = reset | ~ended
            after = self._with_finals(observations, info, reset) if reset.any() else self._observations
            self._stacks.check_step(before, after, stepped)
            steps = infos.columns(self._extras, info, stepped, reset & stepped) if self._extras else {}
            steps.update(
                observation=self._stacks.newest(before, batched=True),
                action=taken,
                reward=rewards,
                next_observation=self._stacks.newest(after, batched=True),
                terminated=terminated,
                truncated=truncated,
                mask=stepped,
            )
            stream.add_batch(**steps, info=episode_infos if any(episode_infos) else None)
            self._has_just_ended = np.where(stepped, ended, self._has_just_ended)
        except BaseException:
            stream.cut()  # A step is missing, though the observations may not show it.
            raise
        return observations, rewards, terminated, truncated, cast("dict[str, Any]", info)

    def close(self, **kwargs: Any) -> None:
        """Cut the open episodes, flush the store and close the envs."""
        try:
            self._finish()
        finally:
            super().close(**kwargs)

    def _with_finals(self, observations: Any, info: Mapping[str, Any], reset: np.ndarray) -> Any:
        """Return the observations, with the last one of the old episode for each env that has just been reset."""
        if "final_obs" not in info:
            raise InvalidInput(
                f'{self.env} resets in the same step, and its info has no "final_obs". Use another autoreset mode.'
            )
        after = self._copy_observations(observations)
        leaves = flatten(after)
        for env in np.flatnonzero(reset):
            for key, value in flatten(self._copy_observation(info["final_obs"][env])).items():
                leaves[key][env, ...] = value
        return after

    def _seed_info_of(self, env: int, seed: Any) -> Info | None:
        """Only Gymnasium's own two classes are known to seed a sub-environment as a single env is seeded."""
        if seed is None or not isinstance(self.env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            return _seed_info("vector_seed", seed)
        return _seed_info("seed", seed + env if isinstance(seed, int) else seed[env])


def _seed_info(name: str, seed: Any) -> Info | None:
    if not isinstance(seed, Integral):
        return None
    return {name: int(seed)} if int(seed) < 2**63 else {"long_seed": str(seed)}
