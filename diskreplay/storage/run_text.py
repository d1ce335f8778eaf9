"""The text that a run points to in a part's `_info` array. This is part of the file format.

It is the episode's info, as JSON. Two things may stand around that:

- Before it, how far back the episode's predecessor is, as a binary number spelled in blanks. JSON ignores those.
- After it, on a line of its own, the strings that the run's text fields hold, by rising hash. Those of its closing
  observation count too.
"""

import json
from collections.abc import Sequence
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import Any

import xxhash

LONGEST_DISTANCE = 64
"""The most blanks that a distance takes."""

_BYTES_FOR_A_SEARCH = 1024
"""Searching for one string takes about as long as parsing so much text."""
_BLANKS = b" \t"
_TO_BLANKS = bytes.maketrans(b"01", _BLANKS)
_TO_DIGITS = bytes.maketrans(_BLANKS, b"01")


def compose(info: dict[str, Any], distance: int, strings: Sequence[str]) -> bytes:
    """Return a run's text. `distance` is the episode's id minus its predecessor's, or 0 for none."""
    content = json.dumps(info).encode() if info else b"{}"
    if distance:
        content = f"{distance:b}".encode().translate(_TO_BLANKS) + content
    if strings:
        content += b"\n" + json.dumps(strings).encode()
    return content


def hash_of(string: str) -> int:
    """What a text field's row holds for a string. It is 0 for the empty one, so an absent value reads as that."""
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


def strings_in(content: bytes, hashes: Sequence[int]) -> dict[int, str]:
    """The strings of a run's text that have these hashes. Raises KeyError, ValueError or TypeError if it is damaged."""
    if len(hashes) * _BYTES_FOR_A_SEARCH < len(content):
        line = content.partition(b"\n")[2].decode()
        found = {number: _search(line, number) for number in hashes}
        if all(found.values()):
            return found
    listed = {hash_of(string): string for string in strings_of(content)}
    return {number: listed[number] for number in hashes}


def _search(line: str, wanted: int) -> str:
    """Find a string in a JSON list that is sorted by hash, without parsing the rest.

    This gives "" if it is misled: by a string that holds the list's separator, or by a list in another order, as
    `compact` wrote them in format 2.
    """
    low, high = 0, len(line)
    while low < high:
        middle = (low + high) // 2
        start = line.rfind('", "', 0, middle + 4)
        start = start + 4 if start >= 0 else 2
        try:
            string, stop = scanstring(line, start)
        except ValueError:
            break
        number = hash_of(string)
        if number == wanted:
            return string
        if number < wanted:
            low = max(stop - 1, middle + 1)
        else:
            high = min(start - 4, middle)
    return ""
