"""Compiled loops that find the addresses of steps, by their ids or by their places in their episodes.

Whatever they read from a store's index is checked before it leads to an address.
"""

import numpy as np

from diskreplay.block import End
from diskreplay.compiling import inlined, kernel
from diskreplay.sampling.copying import DamagedIndex, copy_rows
from diskreplay.storage.read.pointers import pointer_to, prefetch
from diskreplay.storage.read.searching import last_at_most
from diskreplay.storage.records import BLIND, EPISODE, INDEX, LENGTH, RUNS, SHIFT, START, STEP
from diskreplay.store.read.episode_table import (
    END,
    FIRST,
    ID,
    KEY,
    KEY_BASE,
    LIST_LENGTH,
    LIST_START,
    OBSERVATION_SHIFT,
    ROW_SHIFT,
    RUN,
    STOP,
)

Arrays2 = tuple[np.ndarray, np.ndarray]

# What is found out about steps, as the rows of one array, since each array that a loop returns costs a microsecond.
ADDRESS, ENTRY, OBSERVATION, EPISODE_ID, STEP_NUMBER, RUN_ADDRESS, _SPAN, FOUND_ROWS = range(8)

_RECORD_COLUMNS = INDEX[RUNS][1].shape[0]
_NO_NEXT = BLIND + int(End.TRUNCATED)
"""An episode with this end or a higher one did not terminate, and its last step has no next observation."""


@kernel
def find_spans(spans: np.ndarray, ids: np.ndarray, found: np.ndarray) -> None:
    """For visible ids: each one's span, and its address if that span's steps lay in the order they were added."""
    first_ids = spans["first_id"]
    for item in range(len(ids)):
        position = last_at_most(first_ids, ids[item])
        span = spans[position]
        if not span["first_id"] <= ids[item] < span["high"]:
            raise DamagedIndex
        found[_SPAN, item] = position
        found[ADDRESS, item] = ids[item] - span["first_id"] + span["first_step"] + span["step_offset"]


@kernel
def reorder(spans: np.ndarray, shifts: np.ndarray, found: np.ndarray) -> None:
    """Move each address to where its step really lies, given its row of `_order`."""
    for item in range(len(shifts)):
        span = spans[found[_SPAN, item]]
        found[ADDRESS, item] += shifts[item]
        if not span["step_start"] <= found[ADDRESS, item] < span["step_stop"]:
            raise DamagedIndex


@kernel
def find_runs(spans: np.ndarray, found: np.ndarray) -> None:
    """The address of each step's run, given its row of `_steps`."""
    for item in range(found.shape[1]):
        span = spans[found[_SPAN, item]]
        found[RUN_ADDRESS, item] = (found[ENTRY, item] >> 2) + span["run_offset"]
        if not span["run_start"] <= found[RUN_ADDRESS, item] < span["run_stop"]:
            raise DamagedIndex


@kernel
def read_runs(spans: np.ndarray, records: np.ndarray, found: np.ndarray, experts: np.ndarray) -> None:
    """Given each step's run: the address of its observation, its episode, its number there, and its segment."""
    for item in range(len(records)):
        span = spans[found[_SPAN, item]]
        row = found[ADDRESS, item] - span["step_offset"]
        within_run = row - records[item, START]
        observation = row + records[item, SHIFT] + span["observation_offset"]
        if not 0 <= within_run < records[item, LENGTH]:
            raise DamagedIndex
        if not span["observation_start"] <= observation < span["observation_stop"] - 1:  # the next one follows it
            raise DamagedIndex
        found[OBSERVATION, item] = observation
        found[EPISODE_ID, item] = records[item, EPISODE] + span["episode_offset"]
        found[STEP_NUMBER, item] = records[item, STEP] + within_run
        experts[item] = span["expert"]


@kernel
def locate(
    spans: np.ndarray,
    index_pointers: np.ndarray,
    reordered: bool,
    ids: np.ndarray,
    found: np.ndarray,
    experts: np.ndarray,
) -> None:
    """The four loops above in one call, for an index that is mapped and cached."""
    find_spans(spans, ids, found)
    if reordered:
        shifts = np.empty(len(ids), np.int32)
        copy_rows(index_pointers[0], found[ADDRESS], shifts.view(np.uint8))
        reorder(spans, shifts, found)
    copy_rows(index_pointers[1], found[ADDRESS], found[ENTRY].view(np.uint8))
    find_runs(spans, found)
    records = np.empty(len(ids) * _RECORD_COLUMNS, np.int64)
    copy_rows(index_pointers[2], found[RUN_ADDRESS], records.view(np.uint8))
    read_runs(spans, records.reshape(len(ids), _RECORD_COLUMNS), found, experts)


@kernel
def find_episodes(episodes: np.ndarray, size: int, wanted: np.ndarray, needs_next: bool, found: np.ndarray) -> None:
    """For episodes that are in the table, fill in a row of their places, then the two of `bounds`."""
    ids = episodes[ID, :size]
    for item in range(len(wanted)):
        # Ids mostly count up without a gap, which spares the search.
        place = wanted[item] - ids[0] if size else -1
        if not (0 <= place < size and ids[place] == wanted[item]):
            place = last_at_most(ids, wanted[item])
            if not size or ids[place] != wanted[item]:
                raise DamagedIndex
        found[0, item] = place
        found[1, item] = episodes[FIRST, place]
        found[2, item] = last_step(episodes, place, needs_next)


@inlined
def _find_run(episodes: np.ndarray, entries: np.ndarray, place: int, step: int) -> tuple[int, int, int]:
    """The entry of the run that holds a step of an episode, the run's first step, and the next run's."""
    start = episodes[LIST_START, place]
    stop = start + episodes[LIST_LENGTH, place]
    base = episodes[KEY_BASE, place]
    entry = start + last_at_most(entries[KEY, start:stop], base + step)
    following = entries[KEY, entry + 1] - base if entry + 1 < stop else np.iinfo(np.int64).max
    return entry, entries[KEY, entry] - base, following


@inlined
def locate_run(
    spans: np.ndarray, episodes: np.ndarray, entries: np.ndarray, place: int, step: int
) -> tuple[int, int, int, int]:
    """Where the run that holds a step starts and stops, and what turns its steps into addresses of both kinds."""
    entry, start, stop = _find_run(episodes, entries, place, step)
    span = spans[last_at_most(spans["first_run"], entries[RUN, entry])]
    to_address = entries[ROW_SHIFT, entry] + span["step_offset"]
    to_observation = entries[OBSERVATION_SHIFT, entry] + span["observation_offset"]
    return start, stop, to_address, to_observation


@kernel
def walk(
    spans: np.ndarray,
    episodes: np.ndarray,
    entries: np.ndarray,
    places: np.ndarray,
    centres: np.ndarray,
    offsets: np.ndarray,
    firsts: np.ndarray,
    lasts: np.ndarray,
    found: np.ndarray,
) -> None:
    """Visit the steps at `offsets` from each item's centre, but not beyond its first and last. `spans` are by run.

    Fill `found` with the steps' numbers, their addresses and those of their observations, each as (items, offsets).
    """
    for item in range(len(places)):
        place = places[item]
        run_start = run_stop = to_address = to_observation = 0
        for column in range(len(offsets)):
            step = max(min(centres[item] + offsets[column], lasts[item]), firsts[item])
            if not run_start <= step < run_stop:
                run_start, run_stop, to_address, to_observation = locate_run(spans, episodes, entries, place, step)
            found[0, item, column] = step
            found[1, item, column] = step + to_address
            found[2, item, column] = step + to_observation


@kernel
def mark_real_rows(steps: np.ndarray, centres: np.ndarray, offsets: np.ndarray, mask: np.ndarray) -> None:
    """Mark the steps from `walk` that are the ones asked for, and so are not padding."""
    for item in range(len(centres)):
        for column in range(len(offsets)):
            mask[item, column] = steps[item, column] == centres[item] + offsets[column]


@kernel
def find_ids(
    spans: np.ndarray, episodes: np.ndarray, entries: np.ndarray, places: np.ndarray, steps: np.ndarray
) -> Arrays2:
    """For visible steps of episodes: their ids if they lay in the order they were added, and their addresses."""
    ids = np.empty(len(places), np.int64)
    addresses = np.empty(len(places), np.int64)
    first_runs = spans["first_run"]
    for place in places:  # in a large table, each of these loads would otherwise wait for the one before
        _prefetch_column(episodes, (LIST_START, LIST_LENGTH, KEY_BASE), place)
    for place in places:
        _prefetch_column(entries, (KEY, RUN, ROW_SHIFT), episodes[LIST_START, place])
    for item in range(len(places)):
        entry, _, _ = _find_run(episodes, entries, places[item], steps[item])
        span = spans[last_at_most(first_runs, entries[RUN, entry])]
        row = steps[item] + entries[ROW_SHIFT, entry]
        ids[item] = row - span["first_step"] + span["first_id"]
        addresses[item] = row + span["step_offset"]
    return ids, addresses


@inlined
def _prefetch_column(table: np.ndarray, rows: tuple[int, ...], column: int) -> None:
    for row in rows:
        prefetch(pointer_to(table) + row * table.strides[0] + column * table.strides[1])


@inlined
def last_step(episodes: np.ndarray, place: int, needs_next: bool) -> int:
    """An episode's last step that a sampler can return."""
    lacks_next = episodes[END, place] >= _NO_NEXT
    return episodes[STOP, place] - 1 - (needs_next and lacks_next)


@kernel
def bounds(episodes: np.ndarray, places: np.ndarray, needs_next: bool) -> Arrays2:
    """Each episode's first and last step that a sampler can return."""
    firsts = np.empty(len(places), np.int64)
    lasts = np.empty(len(places), np.int64)
    for item in range(len(places)):
        firsts[item] = episodes[FIRST, places[item]]
        lasts[item] = last_step(episodes, places[item], needs_next)
    return firsts, lasts
