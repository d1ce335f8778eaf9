"""The text that a run points to in a part's `_info` array. This is part of the file format.

It is the episode's info, as JSON. Two things may stand around that:

- Before it, how far back the episode's predecessor is, as a binary number spelled in blanks. JSON ignores those, so
  a store that records predecessors is still one of version 1.
- After it, on a line of its own, the strings that the run's text extras hold.
"""

import json
from collections.abc import Sequence
from typing import Any

import xxhash

LONGEST_DISTANCE = 64
"""The most blanks that a distance takes."""

_BLANKS = b" \t"
_TO_BLANKS = bytes.maketrans(b"01", _BLANKS)
_TO_DIGITS = bytes.maketrans(_BLANKS, b"01")


def compose(info: dict[str, Any], distance: int = 0, strings: Sequence[str] = ()) -> bytes:
    """Return a run's text. `distance` is the episode's id minus its predecessor's, or 0 for none."""
    content = json.dumps(info).encode() if info else b"{}"
    if distance:
        content = f"{distance:b}".encode().translate(_TO_BLANKS) + content
    if strings:
        content += b"\n" + json.dumps(strings).encode()
    return content


def hash_of(string: str) -> int:
    """What a text extra's row holds for a string. It is 0 for the empty one, so an absent extra reads as that."""
    return xxhash.xxh3_64_intdigest(string.encode(errors="surrogatepass")) if string else 0


def info_of(content: bytes) -> dict[str, Any]:
    """Raises ValueError or TypeError if the text is damaged."""
    return dict(json.loads(content.partition(b"\n")[0])) if content else {}


def distance_of(content: bytes) -> int:
    """The first `LONGEST_DISTANCE` bytes of the text are enough for this."""
    blanks = len(content) - len(content.lstrip(_BLANKS))
    return int(content[:blanks].translate(_TO_DIGITS), 2) if blanks else 0


def strings_of(content: bytes) -> list[str]:
    """Raises ValueError or TypeError if the text is damaged."""
    line = content.partition(b"\n")[2]
    # Unlike `str`, `str.__str__` raises TypeError for anything but a string.
    return [str.__str__(string) for string in json.loads(line)] if line else []
