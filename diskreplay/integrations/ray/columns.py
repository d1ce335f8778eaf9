"""The names of a dataset's columns: "observation/pixels" for a dict's entry, "action[0]" for a tuple's."""

import re

from diskreplay.tree import Key

INFO = "info/"
MARKS = ("episode", "step", "expert", "terminated", "truncated", "has_next")
"""The columns that are not stored fields."""

_ESCAPES = {"%": "%25", "/": "%2F", "[": "%5B"}
_SIGNS = {code: sign for sign, code in _ESCAPES.items()}


def column_of(key: Key) -> str:
    escapes = str.maketrans(_ESCAPES)
    return "".join(f"[{part}]" if isinstance(part, int) else f"/{part.translate(escapes)}" for part in key)[1:]


def key_of(column: str) -> Key:
    return tuple(
        int(position) if position else re.sub("|".join(_SIGNS), lambda code: _SIGNS[code[0]], name)
        for position, name in re.findall(r"\[(\d+)\]|/((?:(?!\[\d+\])[^/])*)", f"/{column}")
    )


def next_of(key: Key) -> Key:
    return ("next_observation", *key[1:])
