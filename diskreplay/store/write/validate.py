"""Checking what a call gives: its values are cast to their fields, and its flags and info are made plain."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.block import Info
from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.storage.codecs.settings import check_codecs
from diskreplay.storage.manifest import TEXT, Field, Manifest
from diskreplay.store.schema import (
    ACTION,
    OBSERVATION,
    REQUIRED,
    RESERVED,
    REWARD,
    STRINGS,
    as_array,
    as_values,
    check_fields,
    check_tuples,
    dtype_name,
    enter_info_key,
)
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key, flatten, name_of, spelled_out

Leaves = dict[Key, Any]
"""A call's values, with nested dicts and tuples taken apart."""

_CASTS_FROM = {"b": "b", "i": "iu", "u": "iu", "f": "fiu", "c": "cfiu", TEXT.kind: STRINGS.kind}
"""For each kind of dtype that a field can have, the kinds that are cast to it."""
_INFO_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}


def leaves_of(observation: Any, action: Any, reward: Any, extras: Mapping[str, Any]) -> Leaves:
    """Take a call's values apart. A reward or an extra that is None is left out."""
    leaves: Leaves
    leaves = {OBSERVATION: observation} if type(observation) is np.ndarray else flatten(observation, OBSERVATION)
    if type(action) is np.ndarray or type(action) is int:
        leaves[ACTION] = action
    else:
        leaves.update(flatten(action, ACTION))
    if reward is not None:
        leaves[REWARD] = reward
    if extras:
        for name, value in extras.items():
            if value is not None:
                leaves.update(flatten(value, (name,)))
    return leaves


def next_leaves_of(next_observation: Any) -> Leaves:
    """Take a next observation apart, under the keys of the observation."""
    if next_observation is None:
        raise InvalidType("next_observation is missing. Give it with every step, or use add_episode.")
    leaves = flatten(next_observation, next_key(OBSERVATION))
    return {("observation", *key[1:]): value for key, value in leaves.items()}


def next_key(key: Key) -> Key:
    """What an array of the observation is called in the next observation."""
    return ("next_observation", *key[1:])


def admit(
    writer: Writer, leaves: Leaves, nexts: Leaves, infos: Sequence[Any], batched: bool
) -> tuple[Leaves, Leaves, list[Info]]:
    """Check and cast everything, and only then declare the fields and info keys that are new.

    If `batched`, each value has a row for each step. Return the three arguments as they are to be stored.
    """
    if not leaves.keys() <= writer.manifest.fields.keys():
        writer.reread_manifest()  # another writer may have declared them
    manifest = writer.manifest
    leaves, new_fields = conform(manifest, leaves, batched)
    for key in manifest.fields:
        if key[0] in REQUIRED and key not in leaves:
            raise InvalidInput(f"{name_of(key)} is missing. Every step of this store has it, so give it too.")
    fields = manifest.fields | new_fields
    if nexts:
        nexts = _conform_nexts(fields, nexts, batched)
    info_keys = dict(manifest.info_keys)
    distinct = {id(info): info for info in infos}  # All the episodes of a file may share one.
    plain = {which: {} if info is None else as_info(info, info_keys, fields) for which, info in distinct.items()}
    plain_infos = [plain[id(info)] for info in infos]
    if new_fields or info_keys != manifest.info_keys:
        writer.declare(new_fields, info_keys, {})
    return leaves, nexts, plain_infos


def declare_info(writer: Writer, info: Any) -> Info:
    """Check an episode's info, declare its new keys, and return it in plain types."""
    writer.reread_manifest()
    info_keys = dict(writer.manifest.info_keys)
    plain = as_info(info, info_keys, writer.manifest.fields)
    if info_keys != writer.manifest.info_keys:
        writer.declare({}, info_keys, {})
    return plain


def cast(key: Key, array: np.ndarray, field: Field, batched: bool) -> np.ndarray:
    """Return `array` in the field's dtype. Refuse another shape, another kind of dtype, and values that do not fit.

    Text stays as strings, which the buffer that it goes to turns into rows.
    """
    step_axes = 1 if batched else 0
    if key == REWARD:
        array = _as_rewards(array, step_axes)
        if array.ndim > step_axes and not field.shape:
            raise InvalidInput(
                f"reward has shape {array.shape[step_axes:]} a step, and this store's is one number. "
                "Store the rest as an extra, or use another store."
            )
    if array.shape[step_axes:] != field.shape:
        raise InvalidInput(
            f"{name_of(key)} has shape {array.shape[step_axes:]} a step, and the store holds {field.shape}. "
            "Reshape it, or use another store."
        )
    if array.dtype == field.dtype:
        return array
    if array.dtype.kind not in _CASTS_FROM.get(field.dtype.kind, ""):
        raise InvalidType(
            f"{name_of(key)} is {dtype_name(array.dtype)}, which is not cast to the store's "
            f"{dtype_name(field.dtype)}. Convert it, or make the store with other dtypes."
        )
    if field.dtype == TEXT:
        return array
    try:
        with np.errstate(over="raise"):
            result = array.astype(field.dtype)
        fits = field.dtype.kind not in "iu" or (result == array).all()
    except FloatingPointError:
        fits = False
    if not fits:
        raise InvalidInput(
            f"{name_of(key)} holds values from {array.min()} to {array.max()}, which do not fit the store's "
            f"{field.dtype}. Scale them, or make the store with other dtypes."
        )
    return result


def count_rows(arrays: Mapping[Key, np.ndarray], unit: str) -> int:
    """Return how many rows the arrays have, one for each `unit`. Refuse them if they differ in that."""
    counts = {key: len(rows) if rows.ndim else None for key, rows in arrays.items()}
    if None in counts.values() or len(set(counts.values())) > 1:
        found = ", ".join(f"{name_of(key)} has {'none' if count is None else count}" for key, count in counts.items())
        raise InvalidInput(f"the numbers of rows do not agree: {found}. Give each one row for each {unit}.")
    return next(iter(counts.values())) or 0


def as_flag(name: str, value: Any) -> bool:
    if type(value) is bool or type(value) is np.bool_:
        return bool(value)
    return bool(as_flags(name, value, 1)[0])


def as_flags(name: str, value: Any, count: int) -> np.ndarray:
    """Return (count,) booleans from as many booleans, or zeros and ones, or from a single one."""
    array = as_array((name,), value)
    if array.ndim and array.shape not in ((count,), (count, 1)):
        raise InvalidInput(f"{name} has shape {array.shape}. Give one flag, or {count}.")
    flags = array.astype(bool)
    if array.dtype.kind != "b" and np.count_nonzero(flags != array):
        raise InvalidInput(f"{name} holds values other than 0 and 1. Give booleans.")
    return flags.reshape(count) if array.ndim else np.full(count, flags)


def ends_of(terminated: Any, truncated: Any, done: Any, in_episode: bool = False) -> tuple[Any, Any]:
    """Return `terminated` and `truncated` for steps that come with `done`, which means either.

    A single flag beside several is that of every env or, `in_episode`, that of the last step.
    """
    given = {"terminated": False if terminated is None else terminated, "truncated": truncated, "done": done}
    arrays = {name: as_array((name,), value) for name, value in given.items()}
    count = max(array.size for array in arrays.values())
    stops, timeouts, ends = flags = [as_flags(name, array, count) for name, array in arrays.items()]
    if in_episode:
        for own, array in zip(flags, arrays.values(), strict=True):
            own[:-1] &= array.ndim > 0
        if (inner := ends & ~stops)[:-1].any():
            raise InvalidInput(
                f"done is set at step {inner.argmax()} of {count}, so these are several episodes. Add each alone."
            )
    if terminated is None:
        stops = ends & ~timeouts
    timeouts |= ends & ~stops
    return (stops, timeouts) if any(array.ndim for array in arrays.values()) else (stops[0], timeouts[0])


def with_done(
    writer: Writer, leaves: Leaves, terminated: Any, truncated: Any, done: Any, in_episode: bool = False
) -> tuple[Any, Any]:
    """`ends_of`, unless the store has an extra called "done". That goes into `leaves`."""
    if not writer.manifest.fields:
        writer.reread_manifest()
    if not any(key[0] == "done" for key in writer.manifest.fields):
        return ends_of(terminated, truncated, done, in_episode)
    leaves.update(flatten(done, ("done",)))
    return terminated, truncated


def as_segment(expert: Any) -> bool:
    if type(expert) is not bool and np.ndim(expert):
        raise InvalidInput("expert is one flag for the whole call. For a mix, call add_batch twice, each with a mask.")
    return bool(expert)


def as_rows(envs: Any) -> np.ndarray:
    """The envs that a mask or a list of rows picks."""
    array = np.atleast_1d(envs)
    if array.size and array.dtype.kind not in "biu":
        raise InvalidType(f"envs is {envs!r}. Give rows of add_batch, or a mask of them.")
    return np.flatnonzero(array) if array.dtype == bool else array


def as_info(info: Any, types: dict[str, str], fields: Mapping[Key, Field]) -> Info:
    """Return `info` in plain types, and enter its keys in `types`."""
    if not isinstance(info, Mapping):
        raise InvalidType(f"info is {type(info).__name__}. Give a dict of strings and numbers.")
    plain = {}
    for name, value in info.items():
        if isinstance(value, np.generic | np.ndarray) and not value.ndim:
            value = value.item()
        kind = next((kind for kind in _INFO_TYPES if isinstance(value, kind)), None)
        if not isinstance(name, str) or kind is None:
            raise InvalidType(
                f"info {name!r} is {type(value).__name__}, and info maps names to strings and numbers. "
                "Convert it, or store an array as an extra."
            )
        if kind is int and not -(2**63) <= value < 2**63:
            raise InvalidInput(f"info {name!r} is {value}, which does not fit in 64 bits. Give it as a string.")
        if types.get(name) != _INFO_TYPES[kind]:
            enter_info_key(types, name, _INFO_TYPES[kind], fields)
        plain[name] = str.__str__(value) if kind is str else kind(value)  # an enum becomes its value
    return plain


def as_dtypes(dtypes: Mapping[str, Any]) -> dict[str, str]:
    """Spell the `dtypes` setting for the manifest: a dtype's name for each path."""
    if not isinstance(dtypes, Mapping):
        raise InvalidType('dtypes maps fields to dtypes, such as {"observation": "float32"}. Give such a dict.')
    spelled = {}
    for key, given in flatten({spelled_out(name): given for name, given in dtypes.items()}).items():
        try:
            dtype = as_array(key, np.empty(0, given)).dtype
        except TypeError as error:
            raise InvalidType(f"dtypes gives {given!r} for {name_of(key)}. Name a numeric NumPy dtype.") from error
        if key == REWARD and dtype.kind != "f":
            raise InvalidType(f"dtypes gives {dtype} for reward, and rewards are always floats. Name a float dtype.")
        if key[0] in RESERVED:
            raise InvalidInput(f"dtypes names {key[0]}, whose dtype is not a choice. Leave it out.")
        spelled[name_of(key)] = dtype.name
    return spelled


def check_dtypes(manifest: Manifest) -> None:
    """Refuse a `dtypes` setting that differs from a field which the store already has."""
    for key, field in manifest.fields.items():
        dtype = _chosen_dtype(manifest, key)
        if dtype is not None and dtype != field.dtype:
            raise InvalidInput(
                f"dtypes asks for {dtype} in {name_of(key)}, and the store holds {field.dtype}. "
                "Leave it out, or cast into a new store with `diskreplay resample`."
            )


def conform(manifest: Manifest, leaves: Leaves, batched: bool) -> tuple[Leaves, dict[Key, Field]]:
    """Cast `leaves` to their fields, and return them with the fields that are new."""
    fields = manifest.fields
    arrays = {}
    new = {}
    for key, value in leaves.items():
        array = as_values(key, value)
        if batched and not array.ndim:
            raise InvalidInput(f"{name_of(key)} is a single value. Give an array with a row for each step.")
        if key not in fields:
            new[key] = new_field(manifest, key, array.dtype, array.shape[1:] if batched else array.shape)
        arrays[key] = cast(key, array, new.get(key) or fields[key], batched)
    if new:
        check_fields(fields, new, manifest.info_keys)
        check_codecs(manifest.codecs, fields | new)
    check_tuples(fields, leaves)
    return arrays, new


def _conform_nexts(fields: Mapping[Key, Field], nexts: Leaves, batched: bool) -> Leaves:
    observed = [key for key in fields if key[0] == "observation"]
    if nexts.keys() != set(observed):
        raise InvalidInput(
            f"next_observation has {', '.join(name_of(next_key(key)) for key in nexts)}, and observation has "
            f"{', '.join(map(name_of, observed))}. Nest them the same way."
        )
    return {
        key: cast(next_key(key), as_values(next_key(key), value), fields[key], batched) for key, value in nexts.items()
    }


def new_field(manifest: Manifest, key: Key, given: np.dtype, shape: tuple[int, ...]) -> Field:
    """The type that a field gets from its first values."""
    dtype = _chosen_dtype(manifest, key)
    if dtype is None:
        dtype = TEXT if given == STRINGS else np.dtype(given.name)  # in this machine's byte order
    if key == REWARD:
        return Field(dtype if dtype.kind == "f" else np.dtype(np.float64), () if shape == (1,) else shape)
    return Field(dtype, shape)


def _chosen_dtype(manifest: Manifest, key: Key) -> np.dtype | None:
    """The dtype that the `dtypes` setting gives an array. The longest path that names it counts."""
    for depth in range(len(key), 0, -1):
        name = name_of(key[:depth])
        if name in manifest.dtypes:
            return np.dtype(manifest.dtypes[name])
    return None


def _as_rewards(array: np.ndarray, step_axes: int) -> np.ndarray:
    """A reward may come as a boolean, and an array of one number is that number."""
    if array.dtype.kind == "b":
        array = array.astype(np.int8)
    return array.reshape(array.shape[:step_axes]) if array.shape[step_axes:] == (1,) else array
