"""Keeps apart the episodes of several recorders that write through one store handle."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.store.handle import Handle
from diskreplay.store.schema import as_values
from diskreplay.store.write.add_batch import add_batch
from diskreplay.store.write.add_step import add_step
from diskreplay.store.write.open_episodes import EpisodeProgress
from diskreplay.store.write.validate import Leaves, as_flag, as_rows, leaves_of, next_leaves_of, with_done
from diskreplay.store.write.writer import Writer
from diskreplay.tree import nest


class Stream:
    """The steps of one env or one vector env, whose episodes no other stream continues or cuts.

    Get one from `Store.stream`.
    """

    def __init__(self, handle: Handle, expert: bool, envs: int | None):
        self._handle = handle
        self._expert = expert
        self._envs = envs
        self._is_batch_of_one: bool | None = None
        """For a lone env, decided at its first step. One that has the segment to itself adds the quicker way."""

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
        info: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> int:
        """Append a step of a lone env, as `Store.add` does, and return its id."""
        leaves = leaves_of(observation, action, reward, extras)
        if self._envs not in (None, 1):
            raise InvalidInput(f"this stream is for {self._envs} envs. Use add_batch, or store.stream() for one.")
        if done is not None:
            terminated, truncated = self._handle.write(with_done, leaves, terminated, truncated, done)
        return self._handle.write(self._add, leaves, next_observation, terminated, truncated, info)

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
        info: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        **extras: Any,
    ) -> np.ndarray:
        """Append a step for each of the stream's envs, as `Store.add_batch` does, and return the ids."""
        if self._envs is None:
            raise InvalidInput("this stream is for a lone env. Use add, or store.stream(envs=N) for a vector env.")
        leaves = leaves_of(observation, action, reward, extras)
        rows = np.shape(as_values(*next(iter(leaves.items()))))[:1]
        if rows and rows[0] != self._envs:
            raise InvalidInput(
                f"the batch has {rows[0]} rows, and its stream is for {self._envs} envs. Give a row each."
            )
        if done is not None:
            terminated, truncated = self._handle.write(with_done, leaves, terminated, truncated, done)
        flags = False if terminated is None else terminated, truncated, True if mask is None else mask
        return self._handle.write(add_batch, leaves, next_observation, flags, self._expert, info, self)

    def cut(self, envs: Any = None) -> None:
        """End this stream's open episodes as cut: all of them, or those of the listed rows of `add_batch`."""
        self._handle.write(self._cut, envs)

    def _add(self, writer: Writer, leaves: Leaves, following: Any, terminated: Any, truncated: Any, info: Any) -> int:
        """Lone envs that take turns are rows of a batch, which keeps each one's steps together."""
        streams = writer.streams[self._expert]
        if self._is_batch_of_one is None:
            self._is_batch_of_one = bool(self._envs or streams.others or streams.single.step)
        if not self._is_batch_of_one:
            progress = streams.others.get(self) or streams.others.setdefault(self, EpisodeProgress())
            return add_step(writer, leaves, following, terminated, truncated, self._expert, info, progress)
        rows = {key: as_values(key, value)[None] for key, value in leaves.items()}
        nexts = {key[1:]: as_values(key, value)[None] for key, value in next_leaves_of(following).items()}
        flags = terminated is not None and as_flag("terminated", terminated), as_flag("truncated", truncated), True
        return int(add_batch(writer, rows, nest(nexts), flags, self._expert, None if info is None else [info], self)[0])

    def _cut(self, writer: Writer, envs: Any) -> None:
        writer.require_open()
        streams = writer.streams[self._expert]
        streams.others.get(self, EpisodeProgress()).cut()
        streams.cut_rows(self, None if envs is None else as_rows(envs))
