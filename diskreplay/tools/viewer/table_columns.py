"""The columns of the episode table. Each can be compared and sorted with no loop over its rows."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diskreplay.block import spliced
from diskreplay.errors import InvalidInput

COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
RETURN_DIGITS = 7
_TRUTHS = {"true": 1, "false": 0}
_DTYPES = {"int": np.int64, "float": np.float64, "bool": np.int8, "str": np.int64}


class EpisodeColumn:
    """A value for each episode, where it has one.

    Attributes:
        kind: "int", "float", "bool" or "str".
        values: Numbers, or for text, positions in `texts`. So a long text costs its length once, and not in every row.
    """

    def __init__(self, kind: str, size: int):
        self.kind = kind
        self.values = np.zeros(size, _DTYPES[kind])
        self.present = np.zeros(size, bool)
        self.texts: list[str] = []
        self._codes: dict[str, int] = {}
        self._sorted_texts: list[str] = []
        self._ranks = np.zeros(0, np.int64)

    def fill(self, rows: np.ndarray, values: Sequence[Any] | np.ndarray, which: Any = slice(None)) -> None:
        """Give these rows the values `values[which]`."""
        if self.kind == "str":
            values = [self._code(text) for text in values]
        self.values[rows] = np.asarray(values, self.values.dtype)[which]
        self.present[rows] = True

    def _code(self, text: str) -> int:
        if text not in self._codes:
            self._codes[text] = len(self.texts)
            self.texts.append(str(text))
        return self._codes[text]

    def splice(self, gone: np.ndarray, before: np.ndarray) -> None:
        """As `spliced`. The new rows have no value."""
        self.values = spliced(self.values, gone, before, 0)
        self.present = spliced(self.present, gone, before, False)

    def value(self, row: int) -> Any:
        """A row's value, or None if it has none to sort by."""
        value = self.values[row].item()
        if not self.present[row] or value != value:
            return None
        return self.texts[value] if self.kind == "str" else value

    def compare(self, name: str, sign: str, value: str) -> np.ndarray:
        """Mark the rows that meet a condition, as a user typed it. A missing value meets none."""
        compare = COMPARISONS[sign]
        if self.kind == "str":
            return self.where_text(lambda text: compare(text, value))
        return self.present & compare(self.values, _as_number(name, value))

    def where_text(self, test: Callable[[str], bool]) -> np.ndarray:
        """Mark the rows whose text passes `test`, which is called once for each distinct text."""
        return self.present & np.array([*map(test, self.texts), False])[self.values]

    def sort(self, is_listed: np.ndarray, descending: bool) -> np.ndarray:
        """Order the marked rows by their values. Ties keep their order, and missing values and NaNs come last."""
        keys, has_key = self._keys(descending)
        rows = np.flatnonzero(is_listed & has_key)
        return np.concatenate([rows[np.argsort(keys[rows], kind="stable")], np.flatnonzero(is_listed & ~has_key)])

    def after(self, descending: bool, value: Any, is_later_tie: np.ndarray) -> np.ndarray:
        """Mark the rows that `sort` puts after a row with this value, which need not be there any longer."""
        keys, has_key = self._keys(descending)
        if value is None:
            return ~has_key & is_later_tie
        key = bisect_left(self._sorted_texts, value) if self.kind == "str" else value
        key = _reversed(np.asarray(key, keys.dtype)) if descending else key
        return ~has_key | (keys > key) | ((keys == key) & is_later_tie)

    def extreme(self, is_listed: np.ndarray, descending: bool, last: bool) -> int:
        """Return the marked row that `sort` puts first, or last."""
        keys, has_key = self._keys(descending)
        keyed = is_listed & has_key
        ties = is_listed & ~has_key
        if keyed.any() and not (last and ties.any()):
            ties = keyed & (keys == (keys[keyed].max() if last else keys[keyed].min()))
        return int(np.flatnonzero(ties)[-1 if last else 0])

    def _keys(self, descending: bool) -> tuple[np.ndarray, np.ndarray]:
        keys = self.values
        if self.texts:
            if len(self._ranks) < len(self.texts):
                self._sorted_texts = sorted(self.texts)
                self._ranks = np.argsort([self._codes[text] for text in self._sorted_texts])
            keys = self._ranks[keys]
        return _reversed(keys) if descending else keys, self.present & (keys == keys)


def _reversed(keys: np.ndarray) -> np.ndarray:
    return -keys if keys.dtype.kind == "f" else ~keys


def rounded_returns(returns: np.ndarray) -> np.ndarray:
    """Drop the digits that come only from summing 32-bit rewards, so that a search finds the number that is shown."""
    with np.errstate(all="ignore"):
        decimals = (RETURN_DIGITS - 1 - np.floor(np.log10(np.abs(returns)))).clip(0, 22)
        rounded = np.rint(returns * 10**decimals) / 10**decimals
    return np.where(decimals < 22, rounded, returns)


def _as_number(name: str, text: str) -> float:
    try:
        return int(text) if text.lstrip("+-").isdecimal() else float(_TRUTHS.get(text.lower(), text))
    except ValueError:
        raise InvalidInput(f"{name} cannot be {text!r}. Give a number, true or false.") from None
