"""The arrays of the episode index, and the loops that keep them up.

The loops are plain Python, so that a command which reads a small store need not load the compiler. For samplers and
large stores, compiled_table.py compiles the very same ones.
"""

from functools import partial
from typing import Any

import numpy as np

from diskreplay.block import End
from diskreplay.searching import last_at_most
from diskreplay.storage import records as r
from diskreplay.storage.layers import NO_LIMIT
from diskreplay.store.staging.buffer import COUNT, RUN_COUNT

# The columns of `episodes`, which has a row for each episode, sorted by id. A row's number is the episode's *place*.
FIRST = 0  # the first visible step
STOP = 1  # the step after the last visible one
END = 2  # an `End`, plus `BLIND` if the final observation is unknown. `OPEN` may be a cut: only the writer knows.
EXPERT = 3
ORIGIN = 4  # the step that counts as its first. It is 0 unless the episode is trimmed.
LIST_START = 5  # where the list of its runs starts in `entries`
LIST_LENGTH = 6
LIST_ROOM = 7
STORED_FIRST = 8  # FIRST, STOP and END as they would be with no trim or deletion
STORED_STOP = 9
STORED_END = 10
KEPT_STOP = 11  # where a trim stops it. It is 0 if the episode is deleted.
EPISODE_COLUMNS = 12

# The columns of `entries`, which has a row for each run.
FIRST_STEP = 0
RUN = 1  # its part and its number there
TO_ADDRESS = 2  # what turns a step's number into its address
TO_OBSERVATION = 3  # the same for the address of its observation
ENTRY_COLUMNS = 4

# The elements of `counters`.
SIZE = 0  # the rows of `episodes` that are in use
ENTRIES_USED = 1
VISIBLE = 2  # the visible online steps. The expert ones follow.
CHANGES = 4  # how many changes there have been
LOG = 5  # from here on, a ring of the places that have changed
LOG_SIZE = 1 << 14
LONG_AGO = -2 * LOG_SIZE  # a count of changes since which everything has changed

# The elements of a *cursor*, which says how far the index has followed a buffer that is taking steps.
GROWING = 0  # its first run that may still grow
MOST_RUNS = 1  # the runs from there on that are worth going through at every add
WHERE = 2  # the last five arguments of `take_runs`
TO_EVICTED = 7  # what turns its count of steps into a position in the list of the steps that go next
EVICTED = 8  # the position up to which those have gone
EVICTED_STOP = 9  # where that list ends

_OPEN = int(End.OPEN)
_TRUNCATED = int(End.TRUNCATED)


class DamagedIndex(Exception):
    """A loop has found that a store's index contradicts itself. `Handle.read` says which store."""


def trimmed(first: Any, stop: Any, origin: Any, kept_stop: Any) -> tuple[Any, Any]:
    """Narrow a range of an episode's steps to those that its trim keeps. It takes numbers or arrays."""
    first = np.minimum(np.maximum(first, origin), stop)
    return first, np.maximum(np.minimum(stop, kept_stop), first)


def last_step(episodes: np.ndarray, place: Any, needs_next: bool) -> Any:
    """The last visible step or, with `needs_next`, the last that has a next observation or is terminated."""
    return episodes[place, STOP] - 1 - (episodes[place, END] >= r.NO_NEXT) * needs_next


def entry_of(episodes: np.ndarray, entries: np.ndarray, place: int, step: int) -> int:
    """The entry of the run that holds a step."""
    start = episodes[place, LIST_START]
    length = episodes[place, LIST_LENGTH]
    return start if length == 1 else start + last_at_most(entries[start : start + length, FIRST_STEP], step)


def run_stop(episodes: np.ndarray, entries: np.ndarray, place: int, entry: int) -> int:
    """The step after the last one of an entry's run."""
    is_last = entry + 1 == episodes[place, LIST_START] + episodes[place, LIST_LENGTH]
    return episodes[place, STORED_STOP] if is_last else entries[entry + 1, FIRST_STEP]


def note_change(counters: np.ndarray, place: int) -> None:
    counters[LOG + counters[CHANGES] % LOG_SIZE] = place
    counters[CHANGES] += 1


def count_changed(counters: np.ndarray, changes: int) -> int:
    """How many places may have changed since `counters[CHANGES]` had that value. Some may count more than once."""
    count = counters[CHANGES] - changes
    return counters[SIZE] if count > LOG_SIZE else count


def changed_place(counters: np.ndarray, changes: int, turn: Any) -> Any:
    """The places that `count_changed` counts, from turn 0 on. It takes a number or an array."""
    return turn if counters[CHANGES] - changes > LOG_SIZE else counters[LOG + (changes + turn) % LOG_SIZE]


def show(episodes: np.ndarray, counters: np.ndarray, place: int) -> None:
    """Work out what is visible of an episode, after its stored steps or its trim have changed."""
    stored_stop = episodes[place, STORED_STOP]
    kept_stop = episodes[place, KEPT_STOP]
    first, stop = trimmed(episodes[place, STORED_FIRST], stored_stop, episodes[place, ORIGIN], kept_stop)
    counters[VISIBLE + episodes[place, EXPERT]] += stop - first - (episodes[place, STOP] - episodes[place, FIRST])
    episodes[place, FIRST] = first
    episodes[place, STOP] = stop
    episodes[place, END] = _TRUNCATED if kept_stop < stored_stop else episodes[place, STORED_END]
    note_change(counters, place)


def take_runs(
    ids: np.ndarray,
    episodes: np.ndarray,
    entries: np.ndarray,
    counters: np.ndarray,
    records: np.ndarray,
    start: int,
    stop: int,
    first_run: int,
    episode_offset: int,
    expert: int,
    step_offset: int,
    observation_offset: int,
) -> int:
    """Enter some `records` of one part, which may be new, or have grown or moved. `first_run` names record 0.

    Return `stop`, or the number of a record for which there is no room yet.
    """
    for number in range(start, stop):
        episode = records[number, r.EPISODE] + episode_offset
        step = records[number, r.STEP]
        size = counters[SIZE]
        if size and episode <= ids[size - 1]:
            place = last_at_most(ids[:size], episode)
            if ids[place] != episode:
                return number
        elif size == len(ids):
            return number
        else:
            place = size
            ids[place] = episode
            counters[SIZE] += 1

        length = episodes[place, LIST_LENGTH]
        if not length:
            episodes[place, EXPERT] = expert
            episodes[place, STORED_FIRST] = step
            episodes[place, STORED_STOP] = step
            episodes[place, KEPT_STOP] = NO_LIMIT
        if step == episodes[place, STORED_STOP]:
            if length == episodes[place, LIST_ROOM] and not move_list(episodes, entries, counters, place):
                return number
            entry = episodes[place, LIST_START] + length
            episodes[place, LIST_LENGTH] += 1
            entries[entry, FIRST_STEP] = step
            entries[entry, RUN] = first_run + number
        else:
            entry = entry_of(episodes, entries, place, step)
            if entries[entry, FIRST_STEP] != step or entries[entry, RUN] != first_run + number:
                raise DamagedIndex

        to_row = records[number, r.START] - step
        entries[entry, TO_ADDRESS] = to_row + step_offset
        entries[entry, TO_OBSERVATION] = to_row + records[number, r.SHIFT] + observation_offset
        if step + records[number, r.LENGTH] > episodes[place, STORED_STOP]:
            episodes[place, STORED_STOP] = step + records[number, r.LENGTH]
            episodes[place, STORED_END] = records[number, r.END]
            show(episodes, counters, place)
    return stop


def move_list(episodes: np.ndarray, entries: np.ndarray, counters: np.ndarray, place: int) -> bool:
    """Give an episode's full list of runs more room, at the end of `entries`. Return whether there was any."""
    start = episodes[place, LIST_START]
    length = episodes[place, LIST_LENGTH]
    is_at_the_end = start + length == counters[ENTRIES_USED]
    target = start if is_at_the_end else counters[ENTRIES_USED]
    room = length + 1 if is_at_the_end else max(2 * length, 1)
    if target + room > len(entries):
        return False
    for entry in range(0 if is_at_the_end else length):
        for column in range(ENTRY_COLUMNS):
            entries[target + entry, column] = entries[start + entry, column]
    episodes[place, LIST_START] = target
    episodes[place, LIST_ROOM] = room
    counters[ENTRIES_USED] = target + room
    return True


def evict_steps(
    ids: np.ndarray, episodes: np.ndarray, counters: np.ndarray, steps: np.ndarray, start: int, stop: int
) -> None:
    """Hide some `steps`, each of which is a row with its episode's id and its number there."""
    for row in range(start, stop):
        if row + 1 < stop and steps[row + 1, 0] == steps[row, 0]:
            continue
        place = last_at_most(ids[: counters[SIZE]], steps[row, 0])
        if ids[place] != steps[row, 0] or not 0 <= steps[row, 1] < episodes[place, STORED_STOP]:
            raise DamagedIndex
        episodes[place, STORED_FIRST] = max(episodes[place, STORED_FIRST], steps[row, 1] + 1)
        show(episodes, counters, place)


def take_adds(
    ids: np.ndarray,
    episodes: np.ndarray,
    entries: np.ndarray,
    counters: np.ndarray,
    records: np.ndarray,
    staged: np.ndarray,
    cursor: np.ndarray,
    next_evicted: np.ndarray,
) -> bool:
    """Follow a buffer, whose counters are `staged`. Return False if that has gone past what the cursor foresaw."""
    start = cursor[GROWING]
    stop = staged[RUN_COUNT]
    due = staged[COUNT] + cursor[TO_EVICTED]
    if stop - start > cursor[MOST_RUNS] or due > cursor[EVICTED_STOP]:
        return False
    first_run, episode_offset, expert, step_offset, observation_offset = cursor[WHERE:TO_EVICTED]
    where = (first_run, episode_offset, expert, step_offset, observation_offset)
    if take_runs(ids, episodes, entries, counters, records, start, stop, *where) < stop:
        return False
    while cursor[GROWING] < stop and records[cursor[GROWING], r.END] != _OPEN:
        cursor[GROWING] += 1
    if due > cursor[EVICTED]:
        evict_steps(ids, episodes, counters, next_evicted, cursor[EVICTED], due)
        cursor[EVICTED] = due
    return True


def follower_of_adds(*arguments: np.ndarray) -> partial[bool]:
    return partial(take_adds, *arguments)


def evict_runs(episodes: np.ndarray, entries: np.ndarray, counters: np.ndarray, start: int, stop: int) -> None:
    """Hide the steps of the runs from `start` up to `stop`, which are the oldest of their part."""
    for place in range(counters[SIZE]):
        while episodes[place, STORED_FIRST] < episodes[place, STORED_STOP]:
            entry = entry_of(episodes, entries, place, episodes[place, STORED_FIRST])
            if not start <= entries[entry, RUN] < stop:
                break
            episodes[place, STORED_FIRST] = run_stop(episodes, entries, place, entry)
            show(episodes, counters, place)


def set_trims(
    episodes: np.ndarray, counters: np.ndarray, places: np.ndarray, origins: np.ndarray, kept_stops: np.ndarray
) -> None:
    for row in range(len(places)):
        episodes[places[row], ORIGIN] = origins[row]
        episodes[places[row], KEPT_STOP] = kept_stops[row]
        show(episodes, counters, places[row])


def split_at_runs(
    episodes: np.ndarray,
    entries: np.ndarray,
    places: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    found: np.ndarray,
) -> int:
    """Fill the rows of `found` with the columns of `Stretches`, as far as they fit. Return how many there are."""
    count = 0
    for owner in range(len(places)):
        place = places[owner]
        step = starts[owner]
        entry = entry_of(episodes, entries, place, step)
        while step < min(stops[owner], episodes[place, STORED_STOP]):
            stop = min(stops[owner], run_stop(episodes, entries, place, entry))
            if count < found.shape[1]:
                found[0, count] = owner
                found[1, count] = stop - step
                found[2, count] = step + entries[entry, TO_ADDRESS]
                found[3, count] = step + entries[entry, TO_OBSERVATION]
                found[4, count] = entries[entry, RUN]
            count += 1
            entry += 1
            step = stop
    return count
