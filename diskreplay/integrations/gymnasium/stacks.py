"""Observations that are stacks of the latest frames, of which only the newest needs storing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.optional import require
from diskreplay.sampling import checks
from diskreplay.store.schema import OBSERVATION
from diskreplay.tree import Key, flatten, name_of, nest

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = require("gymnasium", "gymnasium")

Unstack = int | Mapping[str, int] | None


class Stacks:
    """The stacked arrays of one env's observations. Each has its frames along its first axis, oldest first.

    The methods take one env's observation. Those that are also given `envs` take a row for each env of a vector env.
    """

    def __init__(self, space: gym.Space, unstack: Unstack):
        self._unstack = unstack
        self._keys: list[Key] = []
        self._unmatched = set(unstack) if isinstance(unstack, Mapping) else set()
        self.frame_space = space if unstack is None else self._frame_space(space, OBSERVATION)
        """The space of what is stored."""
        if self._unmatched:
            raise InvalidInput(
                f"unstack names {min(self._unmatched)!r}, which is not in {space}. "
                'Name a field, as in {"observation/pixels": 4}.'
            )

    def newest(self, observation: Any, batched: bool = False) -> Any:
        """Replace each stack by its newest frame."""
        if not self._keys:
            return observation
        leaves = flatten(observation, OBSERVATION)
        for key in self._keys:
            leaves[key] = leaves[key][:, -1] if batched else leaves[key][-1]
        return nest(leaves)["observation"]

    def check_start(self, observation: Any, envs: np.ndarray | None = None) -> None:
        """Raise unless an episode's first stack is its first frame repeated, as a sampler rebuilds it."""
        if not self._keys:
            return
        for key, stacks in self._stacks(observation, envs).items():
            if stacks[:, 1:].tobytes() != stacks[:, :-1].tobytes():
                raise InvalidInput(
                    f"the first stack of {name_of(key)} in an episode is not its first frame repeated, so the first "
                    'stacks that are sampled would differ from those the env gave. Stack with padding_type="reset", '
                    "or leave unstack out."
                )

    def check_step(self, before: Any, after: Any, envs: np.ndarray | None = None) -> None:
        """Raise unless each stack has moved on by one frame, since the frames that are dropped would be lost."""
        if not self._keys:
            return
        earlier = self._stacks(before, envs)
        for key, later in self._stacks(after, envs).items():
            if earlier[key][:, 1:].tobytes() != later[:, :-1].tobytes():
                raise InvalidInput(
                    f"{name_of(key)} did not move on by one frame in a step, so unstack would lose data. Put the "
                    'recorder right outside the frame stacking, or name the stacked fields: {"observation/pixels": 4}.'
                )

    def _stacks(self, observation: Any, envs: np.ndarray | None) -> dict[Key, np.ndarray]:
        """Each stacked array, with a first axis of envs. Indexing by None adds that axis."""
        leaves = flatten(observation, OBSERVATION)
        return {key: leaves[key][envs] for key in self._keys}

    def _frame_space(self, space: Any, key: Key) -> gym.Space:
        """Return the space without the stacks' axes, and note which arrays are stacked."""
        if isinstance(space, gym.spaces.Dict):
            return gym.spaces.Dict([(name, self._frame_space(child, (*key, name))) for name, child in space.items()])
        if isinstance(space, gym.spaces.Tuple):
            return gym.spaces.Tuple([self._frame_space(child, (*key, n)) for n, child in enumerate(space)])
        frames = self._frames_in(key)
        if frames is None:
            return space
        if space.shape[:1] != (frames,):
            raise InvalidInput(
                f"{name_of(key)} has shape {space.shape}, so its first axis is no stack of {frames} frames. "
                'Correct unstack, or name the stacked fields, as in {"observation/pixels": 4}.'
            )
        self._keys.append(key)
        if isinstance(space, gym.spaces.Box):
            return gym.spaces.Box(np.asarray(space.low[-1]), np.asarray(space.high[-1]), dtype=space.dtype.type)
        if isinstance(space, gym.spaces.MultiBinary):
            return gym.spaces.MultiBinary(space.shape[1:])
        if len(space.shape) == 1:
            return gym.spaces.Discrete(space.nvec[-1], start=space.start[-1])
        return gym.spaces.MultiDiscrete(space.nvec[-1], space.dtype, start=space.start[-1])

    def _frames_in(self, key: Key) -> int | None:
        """How many frames `unstack` says an array has. The name of a group stands for all arrays in it."""
        if not isinstance(self._unstack, Mapping):
            return checks.whole("unstack", self._unstack, 1)
        for depth in range(len(key), 0, -1):
            name = name_of(key[:depth])
            if name in self._unstack:
                self._unmatched.discard(name)
                return checks.whole("unstack", self._unstack[name], 1)
        return None
