"""The two kernels that turn items into a batch: `walk` finds the addresses of their rows, and `fill` copies from those.

Whatever they read from a store's files is checked before it leads to an address. An index that is cast to `uint64`
spares the instructions that would count a negative one from the end.
"""

from typing import Any

import numpy as np

from diskreplay.block import End
from diskreplay.compiling import in_place, inlined
from diskreplay.sampling.draw import items as item_columns
from diskreplay.sampling.draw.chains import AFTER, AHEAD, go_back, has_final_row
from diskreplay.sampling.fetch.copying import POINTERS, WIDTH, copy_rows
from diskreplay.searching import shifted
from diskreplay.storage.read.pointers import pointer_to, prefetch
from diskreplay.storage.records import RUN_MASK
from diskreplay.store.read import episode_table as table
from diskreplay.store.read.compiled_table import entry_of, last_step, run_stop
from diskreplay.store.read.episode_table import DamagedIndex

# The tracks of `found`, each of which has a number for each row of each item.
PLACE = 0
STEP = 1  # its number in its episode, as stored. That of a final observation is the episode's stop.
IS_REAL = 2  # 0 on padding
RUN = 3  # the number of its run in its part
ADDRESS = 4  # 0 for a final observation, which is an address that reads as zeros
OBSERVATION = 5
NEXT_OBSERVATION = 6
ID = 7
NEXT_ADDRESS = 8  # that of the step which the next observation belongs to, or 0. The plan fills this one in.
TRACKS = 9

# The columns of `copies`, which has a row for each array to copy. The array's pointers come first.
TRACK = POINTERS  # which track has its addresses
FIRST_COLUMN = TRACK + 1  # the range of `columns` that says which of each item's rows it takes. If empty, all
COLUMN_STOP = TRACK + 2
TARGET = TRACK + 3  # where in the batch's bytes it goes
FIRST_SHIFT = TRACK + 4  # for derived values: the range of `shifts` that leads from ids to their addresses
SHIFT_STOP = TRACK + 5
WORDS_COPY, PLACES_COPY, FIRST_FIELD = range(3)
"""The first two copies are of `_steps` and `_place`. The second has no width if all steps lie in order."""

OUTPUTS = ("id", "row_id", "episode", "step", "expert", "terminated", "truncated", "mask", "is_first", "is_last")
"""What `fill` works out itself. `targets` says where each goes."""
_ID, _ROW_ID, _EPISODE, _STEP, _EXPERT, _TERMINATED, _TRUNCATED, _MASK, _IS_FIRST, _IS_LAST, _DISCOUNT = range(11)

_CACHED_EPISODES = 4096
_TERMINATED_BIT = int(End.TERMINATED)
_TRUNCATED_BIT = int(End.TRUNCATED)


@in_place
def walk(
    offsets: np.ndarray,
    own: int,
    n_step: int,
    needs_next: bool,
    with_final: bool,
    found: np.ndarray,
    counts: np.ndarray,
    episodes: np.ndarray,
    entries: np.ndarray,
    links: np.ndarray,
    items: np.ndarray,
) -> None:
    """Visit the rows at `offsets` from each anchor, of which number `own` is 0. Beyond an episode, its edge repeats.

    With `links` they run on along its chain, and `with_final` up to its final observation. With `n_step`, `counts`
    gets how many steps each item sums if none of them is terminated.
    """
    if len(episodes) > _CACHED_EPISODES:  # each of these loads would otherwise wait for the one before
        for place in items[:, item_columns.PLACE]:
            prefetch(pointer_to(episodes) + place * episodes.strides[0])
            prefetch(pointer_to(episodes) + (place + 1) * episodes.strides[0] - 1)
        for place in items[:, item_columns.PLACE]:
            prefetch(pointer_to(entries) + episodes[place, table.LIST_START] * entries.strides[0])

    across = len(links) > 0
    for item in range(len(items)):
        place = items[item, item_columns.PLACE]
        anchor = items[item, item_columns.ANCHOR]
        if across:
            place, anchor = go_back(episodes, links, place, anchor, own)
            anchor += own
        column = 0
        while column < len(offsets):  # each round takes a row of padding, or the rows that lie in one run
            wanted = anchor + offsets[column]
            episode: Any = np.uint64(place)
            stop = episodes[episode, table.STOP]
            if across and wanted > stop and links[place, AHEAD] > 1:
                anchor -= stop + 1
                place = links[place, AFTER]
                continue
            has_final = with_final or (across and has_final_row(episodes, place))
            last = stop if has_final else last_step(episodes, episode, needs_next)
            row = max(min(wanted, last), episodes[episode, table.FIRST])
            is_step = row < stop
            entry = entry_of(episodes, entries, episode, min(row, stop - 1))
            limit = min(run_stop(episodes, entries, episode, entry), stop, last + 1) if row == wanted else row

            run = (entries[entry, table.RUN] & RUN_MASK) * is_step
            to_address = entries[entry, table.TO_ADDRESS] if is_step else -row
            to_observation = entries[entry, table.TO_OBSERVATION]
            to_step = row - offsets[column]
            while True:  # A `for` would be vectorised, which costs more than it gains on so few rows.
                each = np.uint64(column)
                step = offsets[each] + to_step
                found[PLACE, item, each] = place
                found[STEP, item, each] = step
                found[IS_REAL, item, each] = row == wanted
                found[RUN, item, each] = run
                found[ADDRESS, item, each] = step + to_address
                found[OBSERVATION, item, each] = step + to_observation
                found[NEXT_OBSERVATION, item, each] = step + to_observation + is_step
                column += 1
                if column == len(offsets) or offsets[np.uint64(column)] + to_step >= limit:
                    break
    if n_step:
        for item in range(len(items)):
            counts[item] = found[STEP, item, own + n_step - 1] + 1 - found[STEP, item, own]
    if n_step > 1 or (n_step and own):
        _aim_next_observations(found, own, counts)


@in_place
def _aim_next_observations(found: np.ndarray, own: int, counts: np.ndarray) -> None:
    """A transition's next observation is that of the last of its `counts` steps, stacked on the frames before it."""
    for column in range(own + 1):
        is_own = column == own
        for item in range(len(counts)):
            later = np.uint64(column + counts[item] - is_own)
            found[NEXT_OBSERVATION, item, column] = found[OBSERVATION, item, later] + is_own


@in_place
def fill(
    found: np.ndarray,
    counts: np.ndarray,
    own: int,
    id_offset: int,
    powers: np.ndarray,
    copies: np.ndarray,
    columns: np.ndarray,
    shifts: np.ndarray,
    ids_by_address: np.ndarray,
    real_ids: np.ndarray,
    targets: np.ndarray,
    spare: np.ndarray,
    episodes: np.ndarray,
    ids: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill a batch's bytes with the `OUTPUTS` and the `copies`. `powers` are those of gamma, for a transition."""
    for copy in copies[:FIRST_FIELD]:
        if copy[WIDTH]:
            _copy(found, copy, columns, shifts, spare, out)
    _find_ids(found, copies[PLACES_COPY], columns, ids_by_address, real_ids, out)
    words = out[copies[WORDS_COPY, TARGET] :].view(np.int64)
    if len(powers):
        _end_transitions(episodes, ids, found, counts, own, powers, words, targets, out)
    else:
        _describe_rows(episodes, ids, found, id_offset, words, targets, out)
    batch_ids = out[targets[_ID] :].view(np.int64)
    for item in range(found.shape[1]):
        batch_ids[item] = found[ID, item, own] + id_offset
    for copy in copies[FIRST_FIELD:]:
        _copy(found, copy, columns, shifts, spare, out)


@in_place
def _copy(
    found: np.ndarray, copy: np.ndarray, columns: np.ndarray, shifts: np.ndarray, spare: np.ndarray, out: np.ndarray
) -> None:
    track = found[copy[TRACK]]
    taken = columns[copy[FIRST_COLUMN] : copy[COLUMN_STOP]]
    addresses = track.reshape((track.size,))
    if len(taken):
        addresses = spare[: len(track) * len(taken)]
        for position in range(len(taken)):
            column = np.uint64(taken[position])
            for item in range(len(track)):
                addresses[np.uint64(item * len(taken) + position)] = track[item, column]
    if copy[FIRST_SHIFT] < copy[SHIFT_STOP]:
        to_address = shifts[:, copy[FIRST_SHIFT] : copy[SHIFT_STOP]]
        for row in range(len(addresses)):
            spare[row] = shifted(to_address, addresses[row])
        addresses = spare[: len(addresses)]
    copy_rows(copy, addresses, spare, out[copy[TARGET] :])


@in_place
def _find_ids(
    found: np.ndarray,
    copy: np.ndarray,
    columns: np.ndarray,
    ids_by_address: np.ndarray,
    real_ids: np.ndarray,
    out: np.ndarray,
) -> None:
    """`Rows.ids_at`, for the rows whose `_place` this `copy` has read."""
    taken = columns[copy[FIRST_COLUMN] : copy[COLUMN_STOP]]
    count = len(taken) or found.shape[2]
    moves = out[copy[TARGET] :].view(np.int32)
    for position in range(count):
        column = np.uint64(taken[position] if len(taken) else position)
        for item in range(found.shape[1]):
            address = found[ADDRESS, item, column]
            packed = shifted(ids_by_address, address + (moves[item * count + position] if copy[WIDTH] else 0))
            if packed < 0 and address:
                raise DamagedIndex
            found[ID, item, column] = shifted(real_ids, packed)


@inlined
def _new_end(episodes: np.ndarray, place: int) -> int:
    """The step at which a trim has truncated an episode, unless that step is terminated. -1 if there is none."""
    stop = episodes[place, table.STOP]
    return stop - 1 if stop < episodes[place, table.STORED_STOP] else -1


@in_place
def _end_transitions(
    episodes: np.ndarray,
    ids: np.ndarray,
    found: np.ndarray,
    counts: np.ndarray,
    own: int,
    powers: np.ndarray,
    words: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Stop each sum at a termination, and give the flags of its last step."""
    episode_ids = out[targets[_EPISODE] :].view(np.int64)
    steps = out[targets[_STEP] :].view(np.int64)
    discounts = out[targets[_DISCOUNT] :].view(powers.dtype)
    experts = out[targets[_EXPERT] :]
    terminated = out[targets[_TERMINATED] :]
    truncated = out[targets[_TRUNCATED] :]
    has_stopped_early = False
    for item in range(len(counts)):
        count = word = 0
        while count < counts[item] and not word & _TERMINATED_BIT:
            word = words[np.uint64(item * len(powers) + count)]
            if word >> 2 != found[RUN, item, np.uint64(own + count)]:
                raise DamagedIndex
            count += 1
        has_stopped_early |= count < counts[item]
        counts[item] = count
        place: Any = np.uint64(found[PLACE, item, own])
        step = found[STEP, item, own]
        episode_ids[item] = ids[place]
        steps[item] = step - episodes[place, table.ORIGIN]
        experts[item] = episodes[place, table.EXPERT]
        terminated[item] = word & _TERMINATED_BIT
        is_new_end = step + count - 1 == _new_end(episodes, place) and not word & _TERMINATED_BIT
        truncated[item] = word & _TRUNCATED_BIT != 0 or is_new_end
        discounts[item] = 0 if word & _TERMINATED_BIT else powers[count - 1]
    if has_stopped_early:
        _aim_next_observations(found, own, counts)


@in_place
def _describe_rows(
    episodes: np.ndarray,
    ids: np.ndarray,
    found: np.ndarray,
    id_offset: int,
    words: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Give every row its own flags, and say where it is from."""
    rows = found.reshape((TRACKS, found.shape[1] * found.shape[2]))
    size = rows.shape[1]
    episode_ids = out[targets[_EPISODE] :].view(np.int64)
    steps = out[targets[_STEP] :].view(np.int64)
    experts = out[targets[_EXPERT] :]
    terminated = out[targets[_TERMINATED] :]
    truncated = out[targets[_TRUNCATED] :]
    mask = out[targets[_MASK] :]
    mismatch = 0
    for row in range(size):
        mismatch |= words[row] >> 2 ^ rows[RUN, row]
        terminated[row] = words[row] & _TERMINATED_BIT
        truncated[row] = words[row] & _TRUNCATED_BIT != 0
        mask[row] = rows[IS_REAL, row]
    if mismatch:
        raise DamagedIndex

    place = episode = origin = expert = new_end = -1
    for row in range(size):
        if rows[PLACE, row] != place:
            place = rows[PLACE, row]
            episode = ids[place]
            origin = episodes[place, table.ORIGIN]
            expert = episodes[place, table.EXPERT]
            new_end = _new_end(episodes, place)
        step = rows[STEP, row]
        episode_ids[row] = episode
        steps[row] = step - origin
        experts[row] = expert
        if step == new_end:
            truncated[row] = not terminated[row]
    for row in range(size if targets[_IS_FIRST] >= 0 else 0):
        out[targets[_IS_FIRST] + row] = steps[row] == 0
        out[targets[_IS_LAST] + row] = rows[ADDRESS, row] == 0
    if targets[_ROW_ID] >= 0:
        row_ids = out[targets[_ROW_ID] :].view(np.int64)
        for row in range(size):
            row_ids[row] = rows[ID, row] + id_offset if rows[IS_REAL, row] and rows[ADDRESS, row] else -1


@in_place
def discounted_sums(rewards: np.ndarray, counts: np.ndarray, gamma: float, sums: np.ndarray) -> None:
    """Sum the first `counts` rewards of each item in float64. They come as (items, steps, elements of a reward)."""
    for item in range(rewards.shape[0]):
        for element in range(rewards.shape[2]):
            total = 0.0
            factor = 1.0
            for step in range(counts[item]):
                total += factor * rewards[item, step, element]
                factor *= gamma
            sums[item * rewards.shape[2] + element] = total
