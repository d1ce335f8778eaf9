"""Nested dicts and tuples of arrays, and their flat form: one array for each path."""

from collections.abc import Mapping
from typing import Any

from diskreplay.errors import InvalidInput, InvalidType

Key = tuple[str | int, ...]
"""The path to one array, such as ("observation", "pixels"). A string is a dict key, an int a tuple position."""

Label = str | Key
"""A path, spelled as a plain name where it has only one part. A dict of such names is nested as it is."""

MAX_DEPTH = 16


def flatten(value: Any, key: Key = ()) -> dict[Key, Any]:
    """Return the leaves of `value`, each under its path from `key`. Lists are leaves: they spell arrays."""
    children: list[tuple[str | int, Any]]
    if isinstance(value, tuple):
        children = list(enumerate(value))
    elif isinstance(value, Mapping):
        children = list(value.items())  # iterating a TensorDict itself would go along its batch axis
        names = [name for name, _ in children]
        if not all(isinstance(name, str) for name in names):
            raise InvalidType(f"{name_of(key)} has dict keys that are not strings: {names}. Convert them.")
    else:
        return {key: value}
    if len(key) >= MAX_DEPTH:
        raise InvalidInput(f"{name_of(key)} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if key and not children:
        raise InvalidInput(f"{name_of(key)} is an empty {type(value).__name__}. Leave it out or put an array in it.")
    leaves: dict[Key, Any] = {}
    for name, child in children:
        leaves.update(flatten(child, (*key, name)))
    return leaves


def nest(leaves: Mapping[Key, Any] | Mapping[Label, Any]) -> Any:
    """Undo `flatten`."""
    if () in leaves:
        return leaves[()]
    groups: dict[Any, dict[Key, Any]] = {}
    for label, leaf in leaves.items():
        key = key_of(label)
        groups.setdefault(key[0], {})[key[1:]] = leaf
    if groups and all(isinstance(name, int) for name in groups):
        return tuple(nest(groups[position]) for position in sorted(groups))
    return {name: nest(group) for name, group in groups.items()}


def label_of(key: Key) -> Label:
    return str(key[0]) if len(key) == 1 else key


def key_of(label: Label) -> Key:
    return (label,) if isinstance(label, str) else label


def name_of(key: Key) -> str:
    """Spell a path as users do: "observation/pixels"."""
    return "/".join(map(str, key))


def covers(outer: str, inner: str) -> bool:
    """Whether one name stands for another too, as "observation" does for "observation/pixels" and for itself."""
    return f"{inner}/".startswith(f"{outer}/")


def depth_of(name: str, key: Key) -> int:
    """How much of a path is spelled by a name that covers it."""
    return next(depth for depth in range(1, len(key) + 1) if name_of(key[:depth]) == name)


def spelled_out(name: Any) -> Any:
    """Turn a path, such as a key of `View.fields`, into its name. Anything else is returned as it is."""
    return name_of(name) if isinstance(name, tuple) else name
