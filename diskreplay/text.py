"""Spell things for people: counts, lists, and text from files that must not drive a terminal."""

import re
from collections.abc import Sequence

# The C0 and C1 controls but tab and newline, the marks that reorder or break a line, and undecodable bytes of a path.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    r"""Spell out the characters that a terminal would obey, so that ESC reads `\x1b`. Lines and tabs stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(number: int, noun: str) -> str:
    """Spell a count with its noun: "1 step", "2,000 steps"."""
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def first_few(items: Sequence[object], most: int = 10) -> str:
    """Spell the start of a list: "1, 3 and 20 more"."""
    shown = ", ".join(map(str, items[:most]))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown
