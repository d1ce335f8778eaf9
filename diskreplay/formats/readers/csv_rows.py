"""Split a CSV file into its header and rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import MAX_ARRAYS
from diskreplay.formats.arrays.media import is_image_name
from diskreplay.formats.ingest.key_roles import is_wanted
from diskreplay.formats.ingest.table import Job

MAX_LINE_CHARACTERS = 16 << 20
_BATCH_CHARACTERS = 1 << 20
_HEAD_LINES = 50
_DELIMITERS = ",;\t|"
_NOT_UTF8 = "it is not UTF-8 text, or has NUL bytes in it. Save it again as CSV in UTF-8."

Row = tuple[int, list[str]]
"""A line's number and its cells."""


@dataclass
class Sheet:
    """A file that is open after its header. A column without a name has an empty one."""

    delimiter: str
    header: list[str]
    rows: Iterator[Row]
    is_header_written: bool = True


def with_header(file: IO[str], job: Job) -> Sheet:
    """Find the header: the first line with the most names of fields, under whichever delimiter gives the most."""
    lines = _lines(file)
    head = ["\n" if line.startswith("sep=") else line for line in _head(lines)]  # Excel's hint at the delimiter
    best_score = (0, 0)
    header_line = 0
    delimiter = ""
    for number, line in enumerate(head):
        for candidate in _DELIMITERS:
            cells = [cell.strip() for cell in line.lstrip("# ").replace('"', "").split(candidate, MAX_ARRAYS)]
            names = [cell for cell in cells[:MAX_ARRAYS] if is_name(cell)]
            score = sum(is_wanted(name, job) for name in names), len(names)
            if score > best_score:
                best_score = score
                header_line = number
                delimiter = candidate if len(cells) > 1 else " "  # numpy.savetxt writes spaces by default.
    if not delimiter or (not best_score[0] and _looks_like_a_step(head[header_line].split(delimiter))):
        raise InvalidInput(
            "it has no header. Pass --no-header, which calls the columns 0, 1, 2 and so on, and say which is which, as "
            "in --map observation=N,N --map action=N. Or, if each field has its own file, call those observations.csv, "
            "actions.csv and so on, and import their folder."
        )
    if any(line.strip(" \r\n,;\t") for line in head[:header_line]):
        job.skip("the lines above the header")
    # Blank lines stand in for those above the header, so that lines keep their numbers.
    rest = chain(["\n"] * header_line, [head[header_line].lstrip("# ")], head[header_line + 1 :], lines)
    rows = _rows(rest, delimiter)
    return Sheet(delimiter, checked_header(next(rows)[1]), rows)


def _looks_like_a_step(cells: list[str]) -> bool:
    """A header may number some columns, but holds no fractions, no negative numbers and no number twice."""
    cells = [cell.strip().strip('"') for cell in cells]
    numbers = [cell for cell in cells if re.fullmatch(r"-?\d*[.,]?\d+([eE][-+]?\d+)?", cell)]
    are_values = not all(map(str.isdecimal, numbers)) or len(set(numbers)) < len(numbers)
    return are_values or any(map(is_image_name, cells))


def without_header(file: IO[str], job: Job) -> Sheet:
    """Call the columns 0, 1, 2 and so on."""
    delimiter, rows = all_rows(file)
    head = list(islice(rows, _HEAD_LINES))
    if not head:
        raise InvalidInput("it is empty. Check that whatever wrote it finished.")
    # A delimiter at the end of every line makes no column.
    width = max(position for _, cells in head for position, cell in enumerate(cells, 1) if cell.strip())
    header = checked_header([str(number) for number in range(width)])
    if len(header) > 3 and head[0][1] == header:
        job.skip("the first line, which numbers the columns as pandas does")
        del head[0]
    return Sheet(delimiter, header, chain(head, rows), is_header_written=False)


def all_rows(file: IO[str]) -> tuple[str, Iterator[Row]]:
    """Return the delimiter and the rows of a file that may have no header. NumPy's and Excel's remarks are left out."""
    lines = ("\n" if line.startswith(("# ", "sep=")) else line for line in _lines(file))
    head = _head(lines)
    sample = next((line for line in reversed(head) if line.strip()), "")  # The first line may be a title.
    unquoted = re.sub(r'"[^"]*"', "", sample)
    # A comma comes last, because beside another delimiter it is a decimal mark.
    delimiter = next((each for each in reversed(_DELIMITERS) if each in unquoted), " ")
    if sample.lstrip().startswith(("[", "(")):
        delimiter = "\t"  # The line is one printed array.
    return delimiter, _rows(chain(head, lines), delimiter)


def is_name(cell: str) -> bool:
    return bool(re.match(r"[^\W\d]", cell)) and len(cell) < 200


def checked_header(cells: list[str]) -> list[str]:
    header = [name.strip() for name in cells]
    if len(header) > MAX_ARRAYS:
        raise InvalidInput(f"it has more than {MAX_ARRAYS:,} columns. Save it as .npz.")
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InvalidInput(f"{count} of its columns are called {name}. Rename or remove all but one.")
    return header


def batches(sheet: Sheet) -> Iterator[list[Row]]:
    """Yield the rows, about a million characters at a time, each with as many cells as the header."""
    header = sheet.header
    width = len(header)
    last_named = max(position for position, name in enumerate(header) if name)
    batch: list[Row] = []
    size = 0
    for line, cells in sheet.rows:
        if len(cells) != width:
            if len(cells) <= last_named or "".join(cells[width:]).strip():
                raise InvalidInput(
                    f"line {line} has {len(cells)} cells but the first has {width}. Remove the line if it is not a "
                    "step or was cut short, and put quotes around cells that contain the delimiter."
                )
            cells = [*cells, *[""] * width][:width]
        if cells == header and sheet.is_header_written:  # Files that were joined with cat repeat it.
            continue
        batch.append((line, cells))
        size += sum(map(len, cells)) + 8 * width
        if size > _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _lines(file: IO[str]) -> Iterator[str]:
    try:
        while line := file.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise InvalidInput(f"a line is over the limit of {MAX_LINE_CHARACTERS:,} characters. Save it as .npz.")
            if "\0" in line:
                raise InvalidInput(_NOT_UTF8)
            yield line
    except UnicodeDecodeError as error:
        raise InvalidInput(_NOT_UTF8) from error


def _head(lines: Iterator[str]) -> list[str]:
    head = []
    for line in lines:
        head.append(line)
        if len(head) == _HEAD_LINES or sum(map(len, head)) >= _BATCH_CHARACTERS:
            break
    return head


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
