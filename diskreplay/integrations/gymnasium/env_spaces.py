"""Gymnasium spaces and specs: values in a space's own dtypes, and the JSON that Minari describes an env with."""

import json
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.optional import require
from diskreplay.store.schema import STRINGS, as_array, may_be_text
from diskreplay.store.store import Store
from diskreplay.tree import Key, name_of

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = require("gymnasium", "gymnasium")

_VECTOR_ARGUMENTS = ("num_envs", "vectorization_mode", "vector_kwargs")
_LARGE_BOX = 256
"""A larger Box's uniform bound is kept as one number, since attributes are written again at every commit."""


def copier(space: gym.Space, key: Key, rows: tuple[int, ...] = ()) -> Callable[[Any], Any]:
    """Return a function that copies a value of the space, or `rows` of them, into arrays of its dtypes and shapes."""
    if isinstance(space, gym.spaces.Dict):
        return _dict_copier(space, key, rows)
    if isinstance(space, gym.spaces.Tuple):
        return _tuple_copier(space, key, rows)
    if isinstance(space, gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        return _array_copier(np.dtype(space.dtype), (*rows, *(space.shape or ())), key)
    if _is_text(space) and may_be_text(key):
        return lambda value: np.array(value, STRINGS).reshape(rows)
    raise InvalidType(
        f"{name_of(key)} is in a {type(space).__name__} space, and a store holds arrays of fixed shapes. Wrap the env "
        "so that it has only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple spaces, and text only as a "
        "part of its observation."
    )


def single_spaces(env: gym.Env | gym.vector.VectorEnv) -> tuple[gym.Space, gym.Space]:
    """Return the observation space and the action space of an env, or of one sub-environment."""
    if isinstance(env, gym.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def describe(store: Store, env: gym.Env | gym.vector.VectorEnv, stored_observations: gym.Space) -> None:
    """Give the store the spaces and the spec of one env. Those that it has already stay."""
    observation_space, action_space = single_spaces(env)
    attrs = {
        "observation_space": json.dumps(_as_json(stored_observations)),
        "action_space": json.dumps(_as_json(action_space)),
    }
    held = store.attrs
    if "env_spec" not in held:
        spec = _single_spec(env) if isinstance(env, gym.vector.VectorEnv) else env.spec
        if spec and stored_observations is not observation_space:
            spec = _without_stacking(spec)
        if spec:
            with suppress(TypeError, ValueError):  # It holds functions or arrays, which JSON cannot.
                attrs["env_spec"] = spec.to_json()
    store.update_attrs({name: text for name, text in attrs.items() if name not in held})


def _is_text(space: gym.Space) -> bool:
    """MiniGrid's missions have a space of their own, whose dtype is `str` as that of `Text` is."""
    return space.dtype is not None and space.dtype.kind == "U"


def _dict_copier(space: gym.spaces.Dict, key: Key, rows: tuple[int, ...]) -> Callable[[Any], Any]:
    copiers = {name: copier(child, (*key, name), rows) for name, child in space.spaces.items()}

    def copy(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping) or value.keys() != copiers.keys():
            raise _nested_otherwise(key, space)
        return {name: copy_child(value[name]) for name, copy_child in copiers.items()}

    return copy


def _tuple_copier(space: gym.spaces.Tuple, key: Key, rows: tuple[int, ...]) -> Callable[[Any], Any]:
    copiers = [copier(child, (*key, position), rows) for position, child in enumerate(space.spaces)]

    def copy(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(copiers):
            raise _nested_otherwise(key, space)
        return tuple(copy_child(child) for copy_child, child in zip(copiers, value, strict=True))

    return copy


def _array_copier(dtype: np.dtype, shape: tuple[int, ...], key: Key) -> Callable[[Any], np.ndarray]:
    squeezed_shape = tuple(size for size in shape if size != 1)

    def copy(value: Any) -> np.ndarray:
        given = as_array(key, value)
        if given.shape != shape and given.squeeze().shape != squeezed_shape:
            raise InvalidInput(f"{name_of(key)} has shape {given.shape}, and its space has {shape}. Reshape it.")
        array = given.astype(dtype, order="C")
        if given.dtype != dtype and dtype.kind != "f" and (array != given).any():
            raise InvalidInput(
                f"{name_of(key)} has the value {given[array != given][0]}, which its space's {dtype} cannot hold. "
                "Convert it, or correct the space."
            )
        return array.reshape(shape)

    return copy


def _nested_otherwise(key: Key, space: gym.Space) -> InvalidInput:
    return InvalidInput(f"{name_of(key)} is not nested as its space is: {space}. Correct the one or the other.")


def _as_json(space: Any) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Dict):
        return {"type": "Dict", "subspaces": {name: _as_json(child) for name, child in space.spaces.items()}}
    if isinstance(space, gym.spaces.Tuple):
        return {"type": "Tuple", "subspaces": [_as_json(child) for child in space.spaces]}
    if isinstance(space, gym.spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, gym.spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    if _is_text(space):
        return {"type": "Text"}
    common = {"dtype": space.dtype.name}
    if isinstance(space, gym.spaces.Discrete):
        return {"type": "Discrete", **common, "start": int(space.start), "n": int(space.n)}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **common, "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    return {"type": "Box", **common, "shape": space.shape, "low": _bound(space.low), "high": _bound(space.high)}


def _bound(values: np.ndarray) -> Any:
    if values.size > _LARGE_BOX and values.min() == values.max():
        return values.flat[0].tolist()
    return values.tolist()


def _single_spec(envs: gym.vector.VectorEnv) -> Any:
    """The spec that makes the first sub-environment, if one does."""
    base = envs.unwrapped
    spec = envs.spec
    if single_spaces(envs) != single_spaces(base):
        return None
    if isinstance(base, gym.vector.SyncVectorEnv):
        return base.envs[0].spec
    if isinstance(base, gym.vector.AsyncVectorEnv):
        if spec is not None and "wrappers" in spec.kwargs and gym.__version__.startswith("1.0."):
            return None  # There `make_vec` alters the spec that its `env_fns` use, so they cannot be called again.
        if spec is None or "wrappers" in spec.kwargs:
            # A worker that is asked for its spec dies if that holds a lambda, so make one more env here.
            with closing(base.env_fns[0]()) as env:
                return env.spec
    elif spec is None or not type(base).__module__.startswith("gymnasium."):
        # Another package's vector env need not be the single env of that id: ALE's preprocesses its frames.
        return None
    kwargs = {name: value for name, value in spec.kwargs.items() if name not in _VECTOR_ARGUMENTS}
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    return replace(spec, kwargs=kwargs, max_episode_steps=None if limit == -1 else limit)


def _without_stacking(spec: Any) -> Any:
    """The spec of the env that gives single frames. None unless the stacking is its outermost wrapper."""
    wrappers = spec.additional_wrappers
    if not wrappers or wrappers[-1].name != "FrameStackObservation":
        return None
    return replace(spec, additional_wrappers=wrappers[:-1])
