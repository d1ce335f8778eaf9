"""The names of a dataset's columns: "observation/pixels" for a dict's entry, "action[0]" for a tuple's."""

import re

from diskreplay.tree import Key

INFO = "info/"
MARKS = ("episode", "step", "expert", "terminated", "truncated", "has_next")
"""The columns that are not stored fields."""

_ESCAPES = {"%": "%25", "/": "%2F", "[": "%5B"}
_SIGNS = {code: sign for sign, code in _ESCAPES.items()}
_KEY_PART = re.compile(r"\[(?P<position>\d+)\]|/(?P<name>(?:(?!\[\d+\])[^/])*)")
"""A tuple's position in brackets, or a slash and a name, which runs up to the next slash or position."""


def column_of(key: Key) -> str:
    """Name the column of a field."""
    escapes = str.maketrans(_ESCAPES)
    parts = [f"[{part}]" if isinstance(part, int) else f"/{part.translate(escapes)}" for part in key]
    return "".join(parts).removeprefix("/")


def key_of(column: str) -> Key:
    """The reverse of `column_of`."""
    parts = _KEY_PART.findall(f"/{column}")
    return tuple(int(position) if position else _unescaped(name) for position, name in parts)


def next_of(key: Key) -> Key:
    """The key of an observation's next observation."""
    return ("next_observation", *key[1:])


def _unescaped(name: str) -> str:
    return re.sub("|".join(_SIGNS), lambda code: _SIGNS[code[0]], name)
