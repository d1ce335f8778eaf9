"""Between the arrays of Stable-Baselines3 and those of a store, which holds what the environment itself saw.

So recorded and imported demonstrations fit beside a model's own steps, and an export needs no model to make sense.
"""

from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.optional import require
from diskreplay.storage.manifest import Field
from diskreplay.store.view import View
from diskreplay.tree import Key, name_of

preprocessing = require("stable_baselines3.common.preprocessing", "sb3")
spaces = require("gymnasium.spaces", "sb3")

_LARGEST_SCALED = 1.001
"""A scaled action lies in [-1, 1], but for rounding."""


def is_rescaled(action_space: Any) -> bool:
    """Whether scaling this space's actions to [-1, 1], as the algorithms do, changes them."""
    if not isinstance(action_space, spaces.Box) or not action_space.is_bounded():
        return False
    return bool((action_space.low != -1).any() or (action_space.high != 1).any())


class SpaceLayout:
    """Converts the observations, or the actions, of one store.

    Args:
        root: "observation" or "action".
        scaled: Whether the caller's values are scaled to [-1, 1]. The store's never are.

    Raises:
        InvalidInput: The store holds values that do not fit the space.
    """

    def __init__(self, store: View, root: str, space: Any, scaled: bool = False):
        self._nested = isinstance(space, spaces.Dict)
        leaves: dict[Key, Any] = {(root, name): space[name] for name in space} if self._nested else {(root,): space}
        held = {key: field for key, field in store.fields.items() if key[0] == root}
        if held and held.keys() != leaves.keys():
            raise InvalidInput(
                f"{store.path} holds {', '.join(map(name_of, held))}, and the model has "
                f"{', '.join(map(name_of, leaves))}. Use another store, or the environment that filled this one."
            )
        self._leaves = {key[-1]: _Leaf(store, key, leaf, held.get(key), scaled) for key, leaf in leaves.items()}
        self._first = next(iter(self._leaves.values()))

    def to_store(self, values: Any, leading: tuple[int, ...]) -> Any:
        """Convert a row for each env. `leading` is (envs,), or () to get the value of the only env."""
        if self._nested:
            return {name: leaf.to_store(values[name], leading) for name, leaf in self._leaves.items()}
        return self._first.to_store(values, leading)

    def from_store(self, values: Any) -> Any:
        """Convert a sampled batch."""
        if self._nested:
            return {name: leaf.from_store(values[name]) for name, leaf in self._leaves.items()}
        return self._first.from_store(values)


class _Leaf:
    """Converts one array. `held` is its type in the store, if the store has it yet."""

    def __init__(self, store: View, key: Key, space: Any, held: Field | None, scaled: bool):
        is_action = key[0] == "action"
        shape = tuple(space.shape)
        self._key = key
        self._space = space
        self._held = held or Field(space.dtype, shape)
        self._held_as_bool = self._held.dtype.kind == "b"
        self._batch_shape = (preprocessing.get_action_dim(space),) if is_action else preprocessing.get_obs_shape(space)
        self._batch_dtype = np.float32 if is_action and space.dtype == np.float64 else space.dtype

        self._scaled = scaled and is_rescaled(space)
        if self._scaled:
            self._low = space.low.reshape(-1)
            self._half_range = (space.high - space.low).reshape(-1) / 2

        # The algorithm moves an image's channels to the front, and demonstrations have them last.
        is_image = not is_action and preprocessing.is_image_space(space)
        self._transposed = is_image and self._held.shape != shape and self._held.shape == (*shape[1:], shape[0])

        shapes_agree = self._transposed or _squeezed(shape) == _squeezed(self._held.shape)
        kinds_agree = not isinstance(space, spaces.Box) or (self._held.dtype.kind == "f") == (space.dtype.kind == "f")
        if not (shapes_agree and kinds_agree):
            raise InvalidInput(
                f"{store.path} holds {name_of(key)} as {self._held.dtype} {self._held.shape}, and the model's is "
                f"{space.dtype} {shape}. Use another store, or the environment that filled this one."
            )

    def to_store(self, values: Any, leading: tuple[int, ...]) -> np.ndarray:
        values = np.asarray(values)
        if values.ndim > 2 and self._space.shape not in (values.shape[1:], values.shape):
            # The reshape below would scramble it.
            raise InvalidInput(
                f"the buffer got {name_of(self._key)} of shape {values.shape[1:]}, and its space has "
                f"{self._space.shape}. For images, put VecTransposeImage inside VecNormalize."
            )
        if self._scaled:
            values = self._unscale(values)
        elif self._transposed:
            values = np.moveaxis(values, -3, -1)
        if values.dtype != self._space.dtype:
            values = values.astype(self._space.dtype)
        if self._held_as_bool:
            values = values.astype(bool)
        return values.reshape(leading + self._held.shape)

    def from_store(self, values: np.ndarray) -> np.ndarray:
        if self._transposed:
            values = values.transpose(0, 3, 1, 2)
        values = values.reshape(len(values), *self._batch_shape)
        if self._scaled:
            values = (values - self._low) / self._half_range - 1.0
        return np.ascontiguousarray(values, self._batch_dtype)

    def _unscale(self, actions: np.ndarray) -> np.ndarray:
        """From [-1, 1] to the environment's units, bit for bit as the algorithm does it."""
        largest = abs(actions).max()
        if largest > _LARGEST_SCALED:
            raise InvalidInput(
                f"the buffer takes actions scaled to [-1, 1], and got one of size {largest:g}. Scale it or, if all "
                "your actions are in the environment's units, make the buffer with scaled_actions=False."
            )
        return self._low + (actions.reshape(-1, len(self._low)) + 1.0) * self._half_range


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
