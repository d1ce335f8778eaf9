"""Find the numbers or the text that a path such as `pose.position` names in a message."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.text import first_few

_ABOUT_THE_MESSAGE = ("header", "layout", "covariance")
"""These are taken only when they are named."""


def members(message: Any) -> dict[str, Any]:
    """Return a message's fields, without its constants."""
    return {field.name: getattr(message, field.name) for field in fields(message) if not _is_constant(field)}


def _is_constant(field: Any) -> bool:
    return field.name.startswith("__") or field.name.isupper()


def value_at(message: Any, path: Sequence[str]) -> Any:
    """Follow field names, and positions in lists."""
    value = message
    for step in path:
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif is_dataclass(value) and not step.startswith("__") and hasattr(value, step):
            value = getattr(value, step)
        else:
            raise InvalidInput(f"the message has no {'.'.join(path)}. Name one of {first_few(choices(message), 20)}.")
    return value


def numbers(value: Any) -> np.ndarray:
    """Return a number or an array as it is, and all the numbers in a message as one vector."""
    if not isinstance(value, list) and not is_dataclass(value):
        return np.asarray(value)
    found = [np.ravel(leaf) for _, leaf in _leaves(value, ()) if not isinstance(leaf, str)]
    if not found:
        raise InvalidInput("it holds no numbers. Name another field.")
    return np.concatenate(found)


def column_names(value: Any) -> list[str] | None:
    """Return a name for each number that `numbers` finds in a message, such as "position.x"."""
    if not is_dataclass(value):
        return None
    names = []
    for path, leaf in _leaves(value, ()):
        if not isinstance(leaf, str):
            names += [f"{path}.{number}" for number in range(len(leaf))] if np.ndim(leaf) else [path]
    return names


def choices(message: Any) -> list[str]:
    """Return the paths to a message's numbers and text, with the length of each array."""
    return [f"{path} ({len(leaf):,})" if np.ndim(leaf) else path for path, leaf in _leaves(message, ())]


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if is_dataclass(value):
        for name, member in members(value).items():
            if not name.endswith(_ABOUT_THE_MESSAGE):
                yield from _leaves(member, (*path, name))
    elif not isinstance(value, list):
        yield ".".join(path), value
    elif value and is_dataclass(value[0]):
        for number, member in enumerate(value):
            yield from _leaves(member, (*path, str(number)))
