"""One actor beside the store writes it, and collectors anywhere send it whole episodes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import Info
from diskreplay.errors import DiskReplayError, FixedSetting, InvalidInput, ReadOnly, StorageError
from diskreplay.integrations.ray.held_episodes import Arrays, HeldEpisode, HeldEpisodes, Step
from diskreplay.optional import require
from diskreplay.storage.kinds import backend_for
from diskreplay.store.schema import OBSERVATION, as_array
from diskreplay.store.store import open
from diskreplay.store.write.slips import check_mask
from diskreplay.store.write.validate import as_flags, as_info, as_rows, as_segment, ends_of, leaves_of
from diskreplay.tree import Key, flatten, nest

ray = require("ray", "ray")
strategies = require("ray.util.scheduling_strategies", "ray")

_SETTINGS = frozenset({"path", "capacity", "compress", "dtypes", "codecs"})


class StoreWriter:
    """Appends to a store on this node's disk. Pass it to actors and tasks on any node, and add as to a store.

    Each copy keeps its own unfinished episodes, and sends one when it ends. That call waits until the store has taken
    the episode. So a slow disk slows the collectors and nothing queues up, and a killed collector loses only what it
    had not finished. A value that the store refuses raises there, and its episode is dropped. Adds return no ids.

    Give each thread its own `copy.copy` of the writer. Its settings cannot be assigned.

    Args:
        path: The store, which is made if need be.
        capacity: As in `diskreplay.open`.
        compress: As in `diskreplay.open`.
        dtypes: As in `diskreplay.open`.
        **options: Other keywords of `diskreplay.open`.

    Raises:
        InvalidInput: This process is not connected to Ray.
        StorageError: At a send: the original writer was closed, or has died.

    Example:
        ```python
        with StoreWriter("cartpole.zarr") as writer:
            ray.get([collector.run.remote(writer) for collector in collectors])
        ```
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        capacity: int | None = None,
        compress: bool | None = None,
        dtypes: Mapping[str, Any] | None = None,
        **options: Any,
    ):
        self._path = backend_for(path).path
        if not ray.is_initialized():
            raise InvalidInput("this process is not connected to Ray. Call ray.init() first.")
        here = strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._actor = ray.remote(_StoreActor).options(num_cpus=0, scheduling_strategy=here).remote()
        self._is_original = True
        self._by_flags = options.get("continuity") == "flags"
        self._episodes = HeldEpisodes(self._by_flags)
        self._call("open", self._path, "a", capacity=capacity, compress=compress, dtypes=dtypes, **options)
        with open(self._path) as store:
            self._has_done_extra = any(key[0] == "done" for key in store.fields)

    @property
    def path(self) -> Path:
        """Where the store is, on the node that made the writer."""
        return self._path

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            raise FixedSetting(f"{name} of a StoreWriter cannot change. Close the writer, and make another.")
        super().__setattr__(name, value)

    def __enter__(self) -> "StoreWriter":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_original": False, "_episodes": HeldEpisodes(self._by_flags)}

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any = None,
        next_observation: Any = None,
        terminated: Any = None,
        truncated: Any = False,
        *,
        done: Any = None,
        expert: bool = False,
        info: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> None:
        """Add one step, as `Store.add` does."""
        terminated, truncated = self._ends(terminated, truncated, done, extras)
        values, following = _arrays(leaves_of(observation, action, reward, extras), next_observation)
        terminated = as_flags("terminated", terminated, 1)[0]
        truncated = as_flags("truncated", truncated, 1)[0]
        step = Step(values, following, terminated, truncated, _as_info(info))
        self._send(self._episodes.append(as_segment(expert), None, step))

    def add_batch(
        self,
        observation: Any,
        action: Any,
        reward: Any = None,
        next_observation: Any = None,
        terminated: Any = None,
        truncated: Any = False,
        *,
        done: Any = None,
        mask: Any = None,
        expert: bool = False,
        info: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        **extras: Any,
    ) -> None:
        """Add one step for each env, as `Store.add_batch` does."""
        terminated, truncated = self._ends(terminated, truncated, done, extras)
        values, following = _arrays(leaves_of(observation, action, reward, extras), next_observation)
        sizes = {rows.shape[:1] for rows in (*values.values(), *following.values())}
        if isinstance(info, Sequence):
            sizes.add((len(info),))
        if len(sizes) > 1 or () in sizes:
            raise InvalidInput("the numbers of rows do not agree. Give each field one row for each env.")
        (count,) = sizes.pop()
        terminated = as_flags("terminated", terminated, count)
        truncated = as_flags("truncated", truncated, count)
        keeps = as_flags("mask", True if mask is None else mask, count)
        check_mask(mask, keeps, terminated | truncated, self._episodes.are_open(as_segment(expert), count))
        infos = list(map(_as_info, info)) if isinstance(info, Sequence) else [_as_info(info)] * count
        finished = []
        for env in np.flatnonzero(keeps).tolist():
            step = Step(_row(values, env), _row(following, env), terminated[env], truncated[env], infos[env])
            finished += self._episodes.append(as_segment(expert), env, step)
        self._send(finished)

    def add_episode(
        self,
        observation: Any,
        action: Any,
        reward: Any = None,
        terminated: Any = None,
        truncated: Any = False,
        *,
        done: Any = None,
        expert: bool = False,
        info: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> None:
        """Send a whole episode, as `Store.add_episode` takes it."""
        terminated, truncated = self._ends(terminated, truncated, done, extras)
        leaves = {key: as_array(key, rows) for key, rows in leaves_of(observation, action, reward, extras).items()}
        settings = {"terminated": terminated, "truncated": truncated, "expert": as_segment(expert), "info": info}
        self._call("add_episodes", [nest(leaves) | settings])

    def cut(self, envs: Any = None) -> None:
        """Send this copy's unfinished episodes as cut: all, or those of the listed rows of `add_batch`."""
        self._send(self._episodes.cut(None if envs is None else as_rows(envs).tolist()))

    def flush(self) -> None:
        """Return once every episode that any copy has finished is durable, and readers can see it."""
        self._call("flush")

    def close(self) -> None:
        """Cut and flush. On the original, and not on a copy, also close the store and end its actor."""
        if self._actor is None:
            return
        try:
            self.cut()
        finally:
            self._call("close" if self._is_original else "flush")
            if self._is_original:
                ray.kill(self._actor)
                self._actor = None

    def _ends(self, terminated: Any, truncated: Any, done: Any, extras: dict[str, Any]) -> tuple[Any, Any]:
        if done is not None and not self._has_done_extra:
            return ends_of(terminated, truncated, done)
        extras["done"] = done
        return False if terminated is None else terminated, truncated

    def _send(self, episodes: list[HeldEpisode]) -> None:
        if episodes:
            self._call("add_episodes", [episode.arguments() for episode in episodes])

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> None:
        advice = "Keep the original StoreWriter open while its copies collect."
        if self._actor is None:
            raise StorageError(f"the writer of {self.path} is closed. {advice}")
        try:
            error = ray.get(self._actor.call.remote(name, arguments, keywords))
        except ray.exceptions.RayActorError as died:
            error = died
        # The actor outlives its store for a moment, and then answers that the store only reads.
        if isinstance(error, ray.exceptions.RayActorError | ReadOnly):
            raise StorageError(f"the writer of {self.path} was closed or has died. {advice}") from error
        if error:
            raise error


class _StoreActor:
    """The actor. It returns our errors, so that they reach the caller as they are and not wrapped by Ray."""

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> DiskReplayError | None:
        try:
            if name == "open":
                self.store = open(*arguments, **keywords)
            elif name == "add_episodes":
                return self._add_episodes(*arguments)
            else:
                getattr(self.store, name)()
        except DiskReplayError as error:
            return error
        return None

    def _add_episodes(self, episodes: list[dict[str, Any]]) -> DiskReplayError | None:
        first_error = None
        for episode in episodes:
            try:
                self.store.add_episode(**episode)
            except DiskReplayError as error:  # The other envs' episodes are still good.
                first_error = first_error or error
        return first_error


def _arrays(leaves: dict[Key, Any], next_observation: Any) -> tuple[Arrays, Arrays]:
    """Return a step's values, and its next observation under the keys of its observation."""
    step = {key: as_array(key, value) for key, value in leaves.items()}
    nexts = flatten(next_observation, ("next_observation",))
    following = {(*OBSERVATION, *key[1:]): as_array(key, value) for key, value in nexts.items()}
    if following.keys() != {key for key in step if key[0] == "observation"}:
        raise InvalidInput("next_observation and observation are nested differently. Nest them the same way.")
    return step, following


def _row(arrays: Arrays, env: int) -> Arrays:
    return {key: rows[env, ...] for key, rows in arrays.items()}


def _as_info(info: Any) -> Info:
    return {} if info is None else as_info(info, {}, {})
