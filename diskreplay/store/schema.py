"""What a store can hold: the names and types of fields and of episode info, and which may stand beside which."""

import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType, UnknownKey
from diskreplay.storage.manifest import TEXT, Field, Manifest, array_name
from diskreplay.tree import Key, name_of, spelled_out

OBSERVATION = ("observation",)
ACTION = ("action",)
REWARD = ("reward",)
REQUIRED = ("observation", "action")
"""Every step has all the arrays under these."""
NO_REWARD = Field(np.dtype(np.float32), ())
"""How rewards read in a store that was never given one."""
STRINGS = np.dtype(object)
"""The dtype that users see for a text field, and that its values have until they are staged."""
INDEX_COLUMNS = ("id", "length", "return", "end", "expert", "final")
"""No key of episode info may have one of these names."""
RESERVED = frozenset(
    {"next_observation", "terminated", "truncated", "expert", "episode", "step", "id", "info"}
    | {"discount", "mask", "weight", "source", "return"}
)
"""Names that samplers produce, so no extra may have one."""


def keys_named(fields: Collection[Key], name: Key | str, where: str = "") -> list[Key]:
    """The arrays that a name stands for: "observation" is all of them, "observation/pixels" one."""
    if isinstance(name, tuple) and name in fields:
        return [name]
    spelled = spelled_out(name)
    keys = [key for key in fields if any(name_of(key[: depth + 1]) == spelled for depth in range(len(key)))]
    if not keys:
        raise UnknownKey(f"there is no field {spelled!r}{where}. Use one of: {', '.join(map(name_of, fields))}.")
    return keys


def keys_listed(fields: Collection[Key], names: Iterable[Key | str] | None) -> list[Key]:
    """The arrays that a `fields` argument stands for, each once. None stands for all."""
    if names is None:
        return list(fields)
    listed = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(key for name in listed for key in keys_named(fields, name)))


def as_array(key: Key, value: Any) -> np.ndarray:
    """Return any library's host array, a list or a number as a NumPy array of a dtype that fields can have."""
    try:
        array = value if type(value) is np.ndarray else np.asarray(_readable_by_numpy(value))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidType(f"{name_of(key)} is not an array of numbers ({error}). Convert it to one.") from error
    if array.dtype.kind in "biufc" and array.dtype.type not in (np.longdouble, np.clongdouble):
        return array
    if array.dtype.name == "bfloat16":  # JAX's, which NumPy does not count as a float
        return array.astype(np.float32)
    raise InvalidType(
        f"{name_of(key)} holds {'None' if value is None else array.dtype}, and fields hold booleans and numbers "
        "of up to 64 bits. Convert it, or put text in a dict of observations, an extra or the episode's info."
    )


def as_values(key: Key, value: Any) -> np.ndarray:
    """`as_array`, but an extra or a part of an observation may be text. None stands for the empty string there."""
    first = value
    while isinstance(first, list) and first:
        first = next((each for each in first if each is not None), None)
    is_like_text = isinstance(first, str) or (isinstance(first, np.ndarray) and first.dtype.kind in "UOT")
    if is_like_text and may_be_text(key):
        array = np.array(value, STRINGS)
        listed = ["" if each is None else each for each in array.ravel().tolist()]
        if all(isinstance(each, str) for each in listed):
            return np.array([str.__str__(each) for each in listed], STRINGS).reshape(array.shape)
    return as_array(key, value)


def may_be_text(key: Key) -> bool:
    return len(key) > 1 if key[0] in ("observation", "next_observation") else key[0] not in ("action", "reward")


def holds_strings(dtype: np.dtype) -> bool:
    """Whether an array of a batch or a block is text. Short strings come as NumPy's, and others as Python's."""
    return dtype.kind in "OU"


def dtype_name(dtype: np.dtype) -> str:
    return "text" if dtype in (TEXT, STRINGS) else str(dtype)


def as_shown(field: Field) -> Field:
    """A field as users see it."""
    return Field(STRINGS, field.shape) if field.dtype == TEXT else field


def check_fields(fields: Mapping[Key, Field], new: Mapping[Key, Field], info_keys: Mapping[str, str]) -> None:
    """Refuse `new` fields that cannot stand beside `fields`."""
    # For each dict or tuple that the fields are nested in, the type of its keys: str or int.
    containers = {key[:depth]: type(key[depth]) for key in fields for depth in range(1, len(key))}
    for key, field in new.items():
        if key in fields:
            if fields[key] != field:
                raise InvalidInput(
                    f"{name_of(key)} is {dtype_name(field.dtype)} {field.shape}, and the store holds "
                    f"{dtype_name(fields[key].dtype)} {fields[key].shape}. Convert it, or use another store."
                )
            continue
        if key[0] == "next_observation":
            raise InvalidInput("an episode takes no next_observation. Give one observation more than actions.")
        if key[0] in RESERVED or key[0] in info_keys or not key[0]:
            owner = "episode info" if key[0] in info_keys else "samplers"
            raise InvalidInput(f"an extra cannot be named {key[0]!r}: the name is taken by {owner}. Rename it.")
        if not field.nbytes:
            raise InvalidInput(f"{name_of(key)} has the empty shape {field.shape}. Leave it out.")
        if not _nests_with(fields, containers, key):
            held = ", ".join(name_of(other) for other in fields if other[0] == key[0]) or "one array a step"
            raise InvalidInput(
                f"{name_of(key)} does not fit the store's {key[0]}, which is: {held}. "
                "Nest it the same way, or use another store."
            )


def retire_arrays(manifest: Manifest, keys: Iterable[Key]) -> None:
    """Part these keys from their arrays. A field that has one of the keys from now on starts with no rows."""
    for key in keys:
        manifest.renamed[array_name(key)] = f"{array_name(key)}-{uuid.uuid4().hex[:12]}"


def assign_arrays(manifest: Manifest, arrays: Mapping[Key, str]) -> None:
    """Have these keys lead to these arrays. The manifest lists only those that are not under their usual name."""
    renamed = manifest.renamed | {array_name(key): array for key, array in arrays.items()}
    manifest.renamed = {usual: array for usual, array in renamed.items() if usual != array}


def check_tuples(fields: Collection[Key], given: Collection[Key]) -> None:
    """Refuse a tuple of another length than the store's. Its missing positions would read as zeros."""
    held = _tuple_lengths(fields)
    for key, length in _tuple_lengths(given).items():
        if held.get(key, length) != length:
            raise InvalidInput(
                f"{name_of(key)} is a tuple of {length}, and the store holds tuples of {held[key]}. "
                "Pad it to that length with a value of your choice, or store a mask."
            )


def _tuple_lengths(keys: Collection[Key]) -> dict[Key, int]:
    lengths: dict[Key, int] = {}
    for key in keys:
        for depth, position in enumerate(key):
            if isinstance(position, int):
                lengths[key[:depth]] = max(lengths.get(key[:depth], 0), position + 1)
    return lengths


def enter_info_key(types: dict[str, str], name: str, kind: str, fields: Mapping[Key, Field]) -> None:
    """Enter in `types` that info `name` is of this kind: "str", "int", "float" or "bool". Ints may turn into floats."""
    if name in RESERVED or name in INDEX_COLUMNS or name == "reward" or any(key[0] == name for key in fields):
        raise InvalidInput(f"info cannot have the key {name!r}: batches or the index use that name. Rename it.")
    held = types.setdefault(name, kind)
    if {held, kind} == {"int", "float"}:
        types[name] = "float"
    elif held != kind:
        raise InvalidType(f"info {name!r} is {kind} here and {held} in other episodes. Convert it.")


def _readable_by_numpy(value: Any) -> Any:
    """Torch will not hand over a tensor that is in a graph, or one of bfloat16."""
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if type(value).__module__.startswith("torch") and str(getattr(value, "dtype", "")) == "torch.bfloat16":
        return value.float()
    return value


def _nests_with(fields: Mapping[Key, Field], containers: Mapping[Key, type], key: Key) -> bool:
    """Whether a new array can have this path."""
    if key[0] == "reward":
        return key == REWARD
    if key[0] in REQUIRED and any(other[0] == key[0] for other in fields):
        return False  # the first step fixes these
    if key in containers:
        return False
    for depth in range(1, len(key)):
        kind = type(key[depth])
        if key[:depth] in fields or containers.get(key[:depth], kind) is not kind:
            return False
    return True
