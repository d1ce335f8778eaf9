"""Saved ring buffers: leave out the rows that were never written, and put the others in order, oldest first."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, chunks_of, nonzero, rotated, window
from diskreplay.formats.ingest.key_roles import FLAGS, lists_episodes, map_option, role_of
from diskreplay.formats.ingest.table import Job

NEVER_FILLED = "the rows that the buffer never filled"

_SIZES = ("size", "crt_size", "current_size", "_size", "stored_size", "num_in_buffer")
"""Names for the number of rows in use."""
_POINTERS = ("ptr", "_insertion_idx", "next_index", "next_idx", "_next_idx", "insert_index", "mem_cntr", "_top")
"""Names for the row that would be written next, which may count on past the end."""
_POINTERS_BESIDE_FULL = ("pos", "idx")
"""These names are too common to mean a pointer unless there is a flag called `full` as well."""
POSITION_NAMES = (*_SIZES, *_POINTERS, *_POINTERS_BESIDE_FULL, "full")


def in_order(arrays: dict[str, Array], job: Job) -> dict[str, Array]:
    """Trim and turn a buffer by the single values saved with it, such as `size`, `ptr`, or `pos` and `full`.

    Arrays without such values are returned as they are. Otherwise those values are left out of the result.
    """
    marks = _marks(arrays, job)
    main = _main_arrays(arrays)
    if not marks or not main:
        return arrays
    for name in marks:
        job.skip(f"{name}: the buffer's own bookkeeping")
    arrays = {name: array for name, array in arrays.items() if name not in marks}
    rows = _allocated_rows(arrays)
    pointer = next((name for name in (*_POINTERS, *_POINTERS_BESIDE_FULL) if name in marks), "")
    head = marks.get(pointer)
    size = next((marks[name] for name in _SIZES if name in marks), None)

    if not marks.get("full"):
        # Where two values agree that the buffer is part full, the rest may hold anything, as after numpy.empty.
        is_sure = head is not None and ("full" in marks or head == size)
        stops = [head, size] if size is None or size >= rows or is_sure else [size]
        for stop in stops:
            if stop is not None and 0 <= stop < rows and (is_sure or _is_blank_from(stop, rows, main)):
                return oldest_first(arrays, job, size=stop)
    if size is not None and size < rows:
        job.assume(f"all {rows:,} rows are steps: a size of {size:,} was saved, but the rows past it are not zeros")
    if head is None or head == rows or not rows or size not in (None, rows):
        return arrays

    # To save memory, Stable-Baselines3 keeps the newest next observation in place of the oldest observation.
    overwritten = pointer == "pos" and "next_observation" not in map(role_of, arrays)
    if not head % rows and not overwritten:
        return arrays
    _check_can_turn(arrays, rows, pointer, head % rows)
    job.assume(
        f"the buffer wrapped round, so its oldest row is at {pointer} (otherwise pass {map_option('skip', pointer)})"
    )
    if overwritten:
        job.skip("the row at pos, whose observation may have been overwritten by the newest step's next one")
    job.wrapped = head % rows + overwritten, rows
    return _change_rows(arrays, rows, lambda array: window(rotated(array, head % rows), int(overwritten), rows))


def oldest_first(arrays: dict[str, Array], job: Job, *, size: int, head: int = 0) -> dict[str, Array]:
    """Return the `size` rows in use of a buffer that would write next at row `head`."""
    rows = _allocated_rows(arrays)
    if not 0 <= size <= rows:
        raise InvalidInput(f"the buffer claims to hold {size:,} steps, but it has {rows:,} rows. Save it again.")
    if size < rows:
        job.skip(NEVER_FILLED)
        return _change_rows(arrays, rows, partial(window, start=0, stop=size))
    if not rows or not head % rows:
        return arrays
    job.assume("the buffer wrapped round, so it is read from its oldest row on")
    job.wrapped = head % rows, rows
    return _change_rows(arrays, rows, partial(rotated, first=head % rows))


def _marks(arrays: dict[str, Array], job: Job) -> dict[str, int]:
    """Return the single integers and flags that say how the buffer was used."""
    names = [*_SIZES, *_POINTERS]
    if "full" in arrays and any(name in arrays for name in (*_POINTERS, *_POINTERS_BESIDE_FULL)):
        names += [*_POINTERS_BESIDE_FULL, "full"]
    marks = {}
    for name in names:
        array = arrays.get(name)
        if array is not None and not array.shape and array.dtype.kind in "biu" and not job.mentions(name):
            marks[name] = int(np.asarray(array))
    return marks


def _main_arrays(arrays: dict[str, Array]) -> list[Array]:
    """Return the observations, actions and rewards, or all arrays if their names are unknown."""
    with_rows = {name: array for name, array in arrays.items() if array.shape}
    known = [array for name, array in with_rows.items() if role_of(name) not in (None, *FLAGS)]
    return known or list(with_rows.values())


def _allocated_rows(arrays: dict[str, Array]) -> int:
    return max((array.shape[0] for array in _main_arrays(arrays)), default=0)


def _is_blank_from(start: int, rows: int, arrays: Iterable[Array]) -> bool:
    tails = (window(array, start, rows) for array in arrays if array.shape[0] == rows)
    return not any(nonzero(chunk).any() for tail in tails for chunk in chunks_of(tail))


def _check_can_turn(arrays: dict[str, Array], rows: int, pointer: str, head: int) -> None:
    for name, array in arrays.items():
        if array.shape and array.shape[0] != rows and (role_of(name) or lists_episodes(name)):
            raise InvalidInput(
                f"{pointer} says that the buffer wrapped round at row {head:,}, but {name} {array.shape} "
                f"cannot be turned with its {rows:,} rows. If they are in order, pass {map_option('skip', pointer)}."
            )


def _change_rows(arrays: dict[str, Array], rows: int, change: Callable[[Array], Array]) -> dict[str, Array]:
    """Apply `change` to each array that has a row for every slot of the buffer."""
    changed = dict(arrays)
    for name, array in arrays.items():
        if array.shape[:1] == (rows,):
            view = change(array)
            changed[name] = view[:] if array.dtype.kind == "O" else view  # Objects are unpacked from NumPy arrays.
    return changed
