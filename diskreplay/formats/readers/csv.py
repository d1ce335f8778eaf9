"""CSV with a row for each step: one table with a header, or a folder with a file for each field."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, is_real, side_by_side
from diskreplay.formats.ingest import episode_axes
from diskreplay.formats.ingest.expected_roles import wanted_roles
from diskreplay.formats.ingest.key_roles import COUNTERS, ENVIRONMENTS, is_wanted, plain, qualified_field, role_of
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.readers import csv_rows
from diskreplay.formats.readers.csv_columns import CsvColumn
from diskreplay.formats.readers.csv_rows import Row, Sheet
from diskreplay.store.meaning import NAMES

_SUFFIXES = (".csv", ".tsv")
_ARRAY_SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf", ".parquet")
_SPELLED_VALUE = re.compile(r"true|false|nan|inf|(np\.\w+|array|tensor)\(.*", re.IGNORECASE | re.DOTALL)
_UNNAMED = re.compile(r"|Unnamed: \d+")


def recognises(path: Path, head: bytes) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in _SUFFIXES and path.is_file()
    roles = {_role_of_file(file) for file in _files(path)}
    return roles >= {"observation", "action"} and not any(file.suffix in _ARRAY_SUFFIXES for file in path.iterdir())


def read(path: Path, job: Job) -> Iterator[Table]:
    with tempfile.TemporaryFile() as spool:
        if path.is_dir():
            yield from episode_axes.by_name(_file_for_each_field(path, spool, job), job)
        else:
            yield _one_table(path, spool, job)


def _open(path: Path) -> IO[str]:
    return path.open(encoding="utf-8-sig", newline="")


def _one_table(path: Path, spool: IO[bytes], job: Job) -> Table:
    with _open(path) as file:
        sheet = csv_rows.with_header(file, job) if job.header else csv_rows.without_header(file, job)
        columns = _columns(sheet, wanted_roles(sheet.header, job), spool, job)
    table = Table("CSV", {column.name: column.array() for column in columns})
    _explain_gaps(table, columns)
    return table


def _columns(sheet: Sheet, roles: Mapping[str, str], spool: IO[bytes], job: Job) -> list[CsvColumn]:
    """Read the rest of the file, and return the columns that have a name and no flaw."""
    columns = [CsvColumn(name, roles.get(name), sheet.delimiter != ",", spool) for name in sheet.header]
    for batch in csv_rows.batches(sheet):
        lines, rows = zip(*batch, strict=True)
        for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
            column.add(cells, lines)

    numeric = [column for column in columns if not column.is_text and not column.flaw]
    marked = {mark: column.name for column in numeric for mark in column.decimal_marks}
    if len(marked) > 1:
        raise InvalidInput(
            f"{marked[',']} has decimal commas and {marked['.']} has points, which may then separate thousands. "
            "Save it with decimal points and no separators."
        )
    kept = []
    for column in columns:
        if _UNNAMED.fullmatch(column.name):
            job.skip("a column without a name, such as pandas' index")
        elif column.flaw:
            job.skip(f"{column.name}: {column.flaw}")
        else:
            kept.append(column)
    return kept


def _explain_gaps(table: Table, columns: list[CsvColumn]) -> None:
    """Take rows without an action for final observations, if the table ends with one. Refuse any other gap."""
    actions = [column for column in columns if column.role == "action"]
    final_rows = set.intersection(*(set(column.gaps) for column in actions)) if actions else set()
    first_rows = {0, *(row + 1 for row in final_rows)}
    has_next = any(column.role == "next_observation" for column in columns)
    if has_next or not final_rows or max(final_rows) != actions[0].count - 1 or first_rows & final_rows:
        final_rows = set()
    else:
        table.final_rows = np.array(sorted(final_rows))
        first_rows.remove(actions[0].count)

    for column in columns:
        if final_rows and column.role == "reward" and column.gaps.keys() == first_rows:
            table.alignment = "late-reward"  # Each reward is beside the observation that it came with.
            continue
        unexplained = column.gaps.keys() - final_rows
        if unexplained:
            cause = "empty"
            if column in actions and not has_next:
                cause += ", which it may be only in the last row of every episode"
            raise column.refusal(column.gaps[min(unexplained)], cause)


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in _SUFFIXES)


def _role_of_file(file: Path) -> str | None:
    """One letter is no sign here: a.csv is more often the first of several tables than the actions."""
    field, _ = qualified_field(file.stem) or (None, "")
    return (role_of(file.stem) or field) if len(file.stem) > 1 else None


def _file_for_each_field(folder: Path, spool: IO[bytes], job: Job) -> Table:
    files = _files(folder)
    roles = wanted_roles([file.stem for file in files], job)
    for other in sorted(set(folder.glob("[!.]*")) - set(files)):
        job.skip(f"{other.name}: not a CSV file")
    numbered_headers = job.header and _have_numbered_headers([file for file in files if _role_of_file(file)])
    if numbered_headers:
        job.assume("each file's first line, 0,1,2,..., numbers its columns, as pandas writes it")

    arrays: dict[str, Array] = {}
    names: dict[str, list[str]] = {}
    delimited: dict[str, str] = {}  # a file with each delimiter
    for file in files:
        role = roles.get(file.stem) or (None if job.mentions(file.stem) else _role_of_file(file))
        try:
            with _rows_of(file) as (delimiter, rows):
                sheet = _with_optional_header(file.stem, delimiter, rows, numbered_headers, job)
                found, columns = _field(file.stem, role, sheet, spool, job)
            arrays |= found
            if any(text.startswith(f"{file.stem}[") for _, text in job.mapping):
                names[file.stem] = columns
            if role:
                delimited[delimiter] = file.name
        except InvalidInput as error:
            if role:
                raise
            job.skip(str(error).partition(". ")[0])
    if ";" in delimited and "," in delimited:
        raise InvalidInput(
            f"{delimited[';']} has semicolons between its cells, so the commas in {delimited[',']} may be decimal "
            "marks or delimiters. Save all the files with one delimiter and with decimal points."
        )
    return Table("CSV, a file for each field", arrays, field_attrs={NAMES: names} if names else {})


@contextmanager
def _rows_of(file: Path) -> Iterator[tuple[str, Iterator[Row]]]:
    """Give a file's delimiter and rows. Errors name the file."""
    try:
        with _open(file) as opened:
            yield csv_rows.all_rows(opened)
    except InvalidInput as error:
        raise InvalidInput(f"{file.name}: {error}") from error


def _counts_columns(cells: list[str]) -> bool:
    return cells == [str(number) for number in range(len(cells))]


def _have_numbered_headers(files: list[Path]) -> bool:
    """Whether every file starts with 0,1,2,... A lone 0 is as likely a value, so some file must show more."""
    is_telling = False
    for file in files:
        with _rows_of(file) as (_, rows):
            head = [cells for _, cells in islice(rows, 2)]
        if len(head) < 2 or not _counts_columns(head[0]):
            return False
        is_telling |= len(head[0]) > 1 or "." in head[1][0]
    return is_telling


def _with_optional_header(name: str, delimiter: str, rows: Iterator[Row], numbered_header: bool, job: Job) -> Sheet:
    head = list(islice(rows, 2))
    if not head:
        raise InvalidInput("it is empty. Check that whatever wrote it finished.")
    first = [cell.strip() for cell in head[0][1]]
    while not first[-1]:
        first.pop()
    if _is_words(first[1:] if not first[0] else first):  # pandas leaves its index without a name.
        # In a file of words, such as text actions, only the name of a field tells the header from a value.
        has_header = not _is_words(head[-1][1]) or any(is_wanted(cell, job) or cell == name for cell in first)
    else:
        has_index = len(first) > 1 and not first[0] and _counts_columns(first[1:])
        has_header = has_index or (numbered_header and _counts_columns(first))
    has_header &= job.header
    if not has_header:
        first = [str(number) for number in range(len(first))]
    header = [f"column {int(cell) + 1}" if cell.isdecimal() else cell for cell in csv_rows.checked_header(first)]
    first_rows = head[1:] if has_header else head
    return Sheet(delimiter, header, chain(first_rows, rows))


def _is_words(cells: list[str]) -> bool:
    return all(csv_rows.is_name(cell.strip()) and not _SPELLED_VALUE.fullmatch(cell.strip()) for cell in cells)


def _field(name: str, role: str | None, sheet: Sheet, spool: IO[bytes], job: Job) -> tuple[dict[str, Array], list[str]]:
    """Make one array of a file's columns, and list them. Those that count episodes, steps or envs stay apart."""
    apart = {cell for cell in sheet.header if role_of(cell) == "episode" or plain(cell) in (*COUNTERS, *ENVIRONMENTS)}
    if not role or len(apart) == len(sheet.header):
        apart = set()
    own = [cell for cell in sheet.header if cell not in apart and not _UNNAMED.fullmatch(cell)]
    columns = _columns(sheet, dict.fromkeys(own, role) if role else {}, spool, job)
    for column in columns:
        if column.gaps:
            raise InvalidInput(f"line {min(column.gaps.values())}: {column.name} is empty. Fill it in.")
    parts = [column.array() for column in columns if column.name in own]
    are_numbers = all(len(part.shape) == 1 and is_real(part) for part in parts)
    if not parts or len(parts) < len(own) or (len(parts) > 1 and not are_numbers):
        raise InvalidInput("its columns do not make one vector of numbers. Keep one field in each file.")
    arrays = {column.name: column.array() for column in columns if column.name in apart}
    return arrays | {name: parts[0] if len(parts) == 1 else side_by_side(parts)}, own
