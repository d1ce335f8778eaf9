"""Read what is typed in the search box: words, and conditions such as `length>100` or `task="fold towel"`."""

import json
import re
from typing import NamedTuple

from diskreplay.errors import InvalidInput

MAX_TERMS = 32
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TERM = re.compile(
    rf'(?:(?P<name>{_QUOTED}|[^\s"=<>!]+)(?P<sign>!=|<=|>=|=|<|>)|(?=\S))(?P<value>{_QUOTED}|\S*)', re.DOTALL
)


class Term(NamedTuple):
    """A condition on a column or, with no `name`, a word to find in any text."""

    name: str | None
    sign: str
    value: str | None
    """None where nothing follows the sign, which asks whether the value is missing."""


def parse(query: str) -> list[Term]:
    """Split a query into terms, all of which an episode must meet."""
    terms = []
    for match in _TERM.finditer(query):
        name, sign, value = match.group("name", "sign", "value")
        if name is None and re.match("!=|[<>=]", value):
            raise InvalidInput(f"{value} follows no column. Write a condition without spaces, as in length>100.")
        terms.append(Term(name and _unquoted(name), sign or "", _unquoted(value) if value else None))
    if len(terms) > MAX_TERMS:
        raise InvalidInput(f"the search has {len(terms)} terms. Give at most {MAX_TERMS}.")
    return terms


def _unquoted(text: str) -> str:
    if not re.fullmatch(_QUOTED, text, re.DOTALL):
        return text.lstrip('"')  # the closing quote may not be typed yet
    try:
        return json.loads(text, strict=False)  # so that \n stands for a line break, which a search box cannot hold
    except ValueError:
        return re.sub(r"\\(.)", r"\1", text[1:-1], flags=re.DOTALL)
