"""Turn a CSV column's cells into an array. A cell holds a number, text, or an array as Python or NumPy prints it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, compress, islice
from math import prod
from typing import IO

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import TEXT, Array, Shape, streamed, text_array
from diskreplay.formats.arrays.media import is_image_name
from diskreplay.formats.ingest.key_roles import ENDING, NESTED, OBSERVED, map_option
from diskreplay.formats.ingest.text_actions import is_label

_WRAPPERS = re.compile(
    r"\b(?:dtype|device|requires_grad)=[\w.':]+|\bgrad_fn=<\w+>|\b(?:np\.\w+|array|tensor)(?=\()|\{\}"
)
"""What NumPy and PyTorch print around the numbers."""
_PUNCTUATION = str.maketrans("[](),\N{MINUS SIGN}", "     -")
_THOUSANDS = re.compile(r"\s*-?([1-9]\d{0,2}(,\d{3})*|0)\s*")
_BOOLEANS = {"true": True, "false": False}
_ABSENT_FROM_FINAL_ROWS = ("action", "reward", *ENDING)


class CsvColumn:
    """One column's values so far. Its dtype is known only after its last cell, so they wait in a temporary file.

    A flaw stops the import if the column has a role. An extra with a flaw is left out, and its gaps read as NaN.
    """

    def __init__(self, name: str, role: str | None, decimal_comma: bool, spool: IO[bytes]):
        self.name = name
        self.role = role
        self.flaw = ""
        self.decimal_marks: set[str] = set()
        self.gaps: dict[int, int] = {}
        """The line of each row that is empty, as it may be beside a final observation. Zeros stand in for it."""
        self.count = 0
        self.is_text = False
        self._decimal_comma = decimal_comma
        self._spool = spool
        self._offsets: list[int] = []
        self._shape: Shape | None = None
        self._dtype: np.dtype = np.dtype(bool)

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if self.flaw or not self.name:
            return
        if self._shape is None:
            self._shape = _shape_of(next(filter(str.strip, cells), ""))
        is_filled = np.ones(len(cells), bool)
        if self.role in _ABSENT_FROM_FINAL_ROWS and not all(map(str.strip, cells)):
            is_filled = np.array([bool(cell.strip()) for cell in cells])
            self.gaps |= {self.count + row: lines[row] for row in np.flatnonzero(~is_filled).tolist()}

        numbers = None if self.is_text else self._numbers(cells, lines, is_filled)
        if self.flaw:
            return
        self._offsets.append(self._spool.tell())
        self.count += len(cells)
        if numbers is None:
            np.save(self._spool, np.frombuffer("\0".join(map(str.strip, cells)).encode(), np.uint8))
        else:
            self._dtype = np.result_type(self._dtype, numbers.dtype)
            np.save(self._spool, numbers)

    def array(self) -> Array:
        def chunks() -> Iterator[np.ndarray]:
            for offset in self._offsets:
                self._spool.seek(offset)
                values = np.load(self._spool)
                yield text_array(values.tobytes().decode().split("\0")) if self.is_text else values

        if self.is_text:
            return streamed((self.count,), TEXT, chunks)
        return streamed((self.count, *(self._shape or ())), self._dtype, chunks)

    def refusal(self, line: int, cause: str) -> InvalidInput:
        """Leaving out an observation or an action would only lead to another error, so that is not advised."""
        advice = "Correct it, or remove the line if it is not a step."
        if self.role not in NESTED:
            advice += f" To import the file without its {self.name}, pass {map_option('skip', self.name)}."
        return InvalidInput(f"line {line}: {self.name} is {cause}. {advice}")

    def _numbers(self, cells: Sequence[str], lines: Sequence[int], is_filled: np.ndarray) -> np.ndarray | None:
        """Return the cells as numbers, or None after marking the column as text or as flawed."""
        filled = cells if is_filled.all() else list(compress(cells, is_filled))
        try:
            parsed = self._parse(filled)
        except (ValueError, OverflowError):
            has_numbers = self.count or any(map(self._parses, islice(filter(str.strip, cells), 100)))
            are_labels = self.role == "action" and all(is_label(cell) for cell in filled)
            are_images = self.role in OBSERVED and is_image_name(filled[0])
            if not has_numbers and (not self.role or are_labels or are_images):
                self.is_text = True
            elif self.role:
                raise self._blame(filled, list(compress(lines, is_filled)), bool(has_numbers)) from None
            else:
                self.flaw = "its cells are not all numbers of one shape"
            return None
        numbers = np.zeros((len(cells), *parsed.shape[1:]), parsed.dtype)
        numbers[is_filled] = parsed
        return numbers

    def _parse(self, cells: Sequence[str]) -> np.ndarray:
        """Parse all the cells at once, as one text with NUL between them. Raise ValueError if any is not numbers."""
        shape = self._shape or ()
        if not cells:
            return np.zeros((0, *shape), bool)
        text = "\0".join(cells)
        # Accountants write a negative number in parentheses, and Python would read 1_0 as 10.
        is_in_parentheses = not shape and "(" in text and re.search(r"(?<![\w.])\(", text)
        if "(" in text:
            text = _WRAPPERS.sub("", text)
        if not shape:
            text = self._with_decimal_points(text, cells)
        if is_in_parentheses or "_" in text or text.count("[") != text.count("]"):
            raise ValueError("not a number")

        gap = [] if self.role else ["nan"] * prod(shape)
        words_by_cell = [cell.split() or gap for cell in text.translate(_PUNCTUATION).split("\0")]
        if set(map(len, words_by_cell)) != {prod(shape)}:
            raise ValueError("the cells differ in length")
        return _as_numbers(list(chain.from_iterable(words_by_cell)), text).reshape(-1, *shape)

    def _with_decimal_points(self, text: str, cells: Sequence[str]) -> str:
        if self._decimal_comma and "," in text:
            may_be_thousands = "," not in self.decimal_marks and all(map(_THOUSANDS.fullmatch, cells))
            if "." in text or may_be_thousands:
                raise ValueError("a comma may separate thousands")
            self.decimal_marks.add(",")
            return text.replace(",", ".")
        if "." in text:
            self.decimal_marks.add(".")
        return text

    def _parses(self, cell: str) -> bool:
        try:
            self._parse([cell])
        except (ValueError, OverflowError):
            return False
        return True

    def _blame(self, cells: Sequence[str], lines: Sequence[int], has_numbers: bool) -> InvalidInput:
        """Return the error for the first cell that is at fault."""
        row = next((row for row, cell in enumerate(cells) if not self._parses(cell)), None)
        if row is None:  # Each cell is fine alone, so they mix decimal commas and points.
            row = next((row for row, cell in enumerate(cells) if "," in cell), 0)
        if self.role == "action" and not has_numbers:
            row = next(row for row, cell in enumerate(cells) if not is_label(cell))
        cell = cells[row]
        shown = repr(cell[:80]) if cell.strip() else "empty"
        has_words = re.search(r"[^\W\d_]{2}|^\s*[^\W\d_]", _WRAPPERS.sub("", cell))
        if has_words and not has_numbers and self.role in NESTED:
            allowed = "one word a cell" if self.role == "action" else "the names of image files"
            return InvalidInput(
                f"line {lines[row]}: {self.name} is {shown}. Replace the column's text with numbers, or with {allowed}."
            )
        if "..." in cell:
            cause = "which NumPy shortened when it printed it"
        elif self._shape:
            cause = f"not {prod(self._shape)} numbers, as in the first row"
        elif "," in cell:
            cause = "where a decimal point and no thousands separator would leave no doubt"
        else:
            cause = "not a plain number"
        return self.refusal(lines[row], f"{shown}, {cause}")


def _as_numbers(words: list[str], text: str) -> np.ndarray:
    """Return booleans, integers or floats, whichever is the first to hold all the words. `text` has them joined."""
    if words and words[0].lower() in _BOOLEANS:
        flags = [_BOOLEANS.get(word.lower()) for word in words]
        if None not in flags:
            return np.array(flags)
    try:
        return np.array(words, np.int64)
    except (ValueError, OverflowError):
        if re.search("true|false", text, re.IGNORECASE):
            return np.array([_BOOLEANS.get(word.lower(), word) for word in words], object).astype(float)
        return np.array(words, np.float64)


def _shape_of(cell: str) -> Shape:
    """Read an array's shape from its brackets."""
    text = _WRAPPERS.sub("", cell).strip()
    count = len(text.translate(_PUNCTUATION).split())
    opened: Counter[int] = Counter()  # the brackets that open at each depth
    depth = 0
    for bracket in re.findall(r"[\[\]]", text):
        depth += 1 if bracket == "[" else -1
        opened[depth] += bracket == "["
    totals = [opened[level] for level in range(1, 9) if opened[level]]
    if totals:
        return tuple(inner // outer for outer, inner in zip(totals, [*totals[1:], count], strict=True))
    is_one_number = re.fullmatch(r"-?[1-9]\d{0,2}(\s\d{3})+([.,]\d+)?", text)  # such as 2 694.87
    is_tuple_or_spaced = re.search(r"\(|\d\s+[-.\d]", text)
    return (count,) if count > 1 and is_tuple_or_spaced and not is_one_number else ()
