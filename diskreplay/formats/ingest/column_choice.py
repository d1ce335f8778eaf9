"""Columns of an array, which `--map` names by number, as in `pairs[0:3]`, or by name, as in `state[elbow,wrist]`."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, mapped, side_by_side
from diskreplay.formats.ingest.key_roles import SKIP, listing, role_of
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.store.meaning import NAMES
from diskreplay.text import first_few

_SELECTION = re.compile(r"(?P<array>.+)\[(?P<columns>[^\[\]]+)\]")
_NUMBER = re.compile(r"-?\d{1,9}")
_RANGE = re.compile(r"(-?\d{1,9})?:(-?\d{1,9})?")


def select(table: Table, job: Job) -> Table:
    """Add an array for each choice of columns, under the name that `--map` gives it.

    An array that is divided up is left out. One that keeps some columns to itself stays as well.
    """
    arrays = dict(table.arrays)
    names = dict(table.field_attrs.get(NAMES, {}))
    unused: dict[str, set[int]] = {}
    for field, text in job.mapping:
        match = _SELECTION.fullmatch(text)
        if not match or text in table.arrays:
            continue
        name = match["array"]
        items = [item.strip() for item in match["columns"].split(",")]
        if name not in table.arrays:
            members = [_member(name, item, table) for item in items]
            arrays[text] = side_by_side([table.arrays[member] for member in members])
            names[text] = items
            arrays = {key: array for key, array in arrays.items() if key not in members or job.mentions(key)}
            continue
        array = table.arrays[name]
        numbers = [number for item in items for number in _numbers(item, name, array, names.get(name, []))]
        is_single = len(items) == 1 and ":" not in items[0]
        left = unused.setdefault(name, set(range(array.shape[-1])))
        left.difference_update(numbers)
        if field == SKIP:
            text = name
            numbers = [number for number in range(array.shape[-1]) if number not in numbers]
            is_single = False
        arrays[text] = _columns(array, numbers[0] if is_single else numbers)
        if name in names and not is_single:
            names[text] = [table.field_attrs[NAMES][name][number] for number in numbers]

    mapped_roles = {role_of(field) for field, _ in job.mapping}
    for name, left in unused.items():
        keeps_role = role_of(name) not in (None, *mapped_roles)
        if not left and not keeps_role and not job.mentions(name):
            del arrays[name]
    return replace(
        table, arrays=arrays, field_attrs={**table.field_attrs, NAMES: names} if names else table.field_attrs
    )


def _columns(array: Array, numbers: int | list[int]) -> Array:
    return mapped(array, lambda rows: rows.take(numbers, axis=-1), (*array.shape[1:-1], *np.shape(numbers)))


def _member(group: str, column: str, table: Table) -> str:
    """Find a column that the file keeps as an array of its own: state/elbow, state.elbow, state_elbow or elbow."""
    for name in (*(f"{group}{separator}{column}" for separator in "/._"), column):
        if name in table.arrays and len(table.arrays[name].shape) == 1:
            return name
    raise InvalidInput(f"it has no array {group}, and no column {column}. It has {listing(table.arrays)}. Name those.")


def _numbers(item: str, name: str, array: Array, names: list[str]) -> list[int]:
    """Return the columns that `item` stands for, or refuse it. They lie along the last axis."""
    if len(array.shape) < 2:
        raise InvalidInput(f"{name} {array.shape} has no columns. Name it without brackets.")
    width = array.shape[-1]
    if numbers := column_numbers(item, names, width):
        return numbers
    by_name = f", or names among {first_few(names, 40)}" if names else ", since the file does not name them"
    raise InvalidInput(f"{name} {array.shape} has no columns {item}. Give numbers from 0 to {width - 1}{by_name}.")


def column_numbers(item: str, names: Sequence[str], width: int) -> list[int]:
    """Return which of `width` columns a name, a number or a range stands for: none, if it reaches beyond them."""
    if item in names:
        return [names.index(item)]
    if _NUMBER.fullmatch(item) and -width <= int(item) < width:
        return [int(item) % width]
    if match := _RANGE.fullmatch(item):
        bounds = [None if bound is None else int(bound) for bound in match.groups()]
        if all(abs(bound or 0) <= width for bound in bounds):
            return list(range(width)[slice(*bounds)])
    return []
