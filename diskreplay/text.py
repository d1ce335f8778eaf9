"""Spell things for people: counts, lists, URLs with no credentials, and text that must not drive a terminal."""

import json
import re
from collections.abc import Sequence

# The C0 and C1 controls but tab and newline, the marks that reorder or break a line, and undecodable bytes of a path.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# These know a URL by what follows its scheme. That may be one slash, since `Path` drops the other.
_AFTER_SCHEME = re.compile(r"(?<=\w\w:/)(?:(?!://)\S)+")
_QUERY = re.compile(r"(?<=\w\w:/)([^\s?]*)(?:\?(?:\S*[^\s'\"):,.])?)?")
_USER = re.compile(r"(/?)(?:[^/:?]*:(?!\d+[/?]).*|[^/?]*)@")
"""A password may hold any character, as the slashes in an AWS key. Digits after the colon are a port."""


def escape_controls(text: str) -> str:
    r"""Spell out the characters that a terminal would obey, so that ESC reads `\x1b`. Lines and tabs stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_credentials(text: object) -> str:
    """Take the user, the password and the query out of every URL in a text."""
    return _QUERY.sub(r"\1", _AFTER_SCHEME.sub(_without_user, str(text)))


def _without_user(rest_of_url: re.Match[str]) -> str:
    user = _USER.match(rest_of_url[0])
    return user[1] + rest_of_url[0][user.end() :] if user else rest_of_url[0]


def counted(number: int, noun: str) -> str:
    """Spell a count with its noun: "1 step", "2,000 steps"."""
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def first_few(items: Sequence[object], most: int = 10) -> str:
    """Spell the start of a list: "1, 3 and 20 more"."""
    shown = ", ".join(map(str, items[:most]))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def as_value(text: str) -> bool | int | float | str:
    """Read text from a command line as a flag or a number, unless it is neither."""
    try:
        value = json.loads(text.lower())
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, bool | int | float) else text
