"""The kernels of priorities.py.

Most take the same five arrays first: the table of regions; `anchors`, which has for each slot its item's episode and
1 more than its anchor, or two zeros; and the arrays of a `SumTree`.
"""

import numpy as np

from diskreplay.compiling import in_place, inlined, kernel
from diskreplay.sampling.draw import item_table, items
from diskreplay.sampling.draw.item_table import first_anchor, is_anchor, place_of
from diskreplay.sampling.draw.sum_tree import FAN, update_ancestors
from diskreplay.searching import last_at_most
from diskreplay.store.read.compiled_table import changed_place, count_changed, entry_of
from diskreplay.store.read.episode_table import ORIGIN, STORED_FIRST, STORED_STOP, TO_ADDRESS, DamagedIndex
from diskreplay.store.read.matches import REVISION

LOW, HIGH, FIRST_SLOT, USED_LOW, USED_HIGH, REGION_ROWS = range(6)
"""The rows of the table of regions. All the items of a region have ids in the range that it has used."""
SEEN_FIRST, SEEN_HIGH, SEEN_ORIGIN, SEEN_REVISION, _DOUBT_START, _DOUBT_STOP, SEEN_COLUMNS = range(7)
"""What is remembered of each episode, to tell which of its steps may have become items or ceased to be."""
ADDRESS, EPISODE, ANCHOR = range(3)
"""The rows of a list of steps. The anchor is that of the first item that goes by the step's id, or -1."""
NO_ROOM = 1 << 62


@in_place
def steps_in_doubt(
    episodes: np.ndarray,
    table: np.ndarray,
    matches: np.ndarray,
    matching_steps: np.ndarray,
    lag: int,
    stride: int,
    needs_next: bool,
    ids: np.ndarray,
    entries: np.ndarray,
    counters: np.ndarray,
    seen: np.ndarray,
    changes: int,
    with_evicted: bool,
    position: int,
    steps: np.ndarray,
) -> tuple[int, int]:
    """List the steps that need a look in the episodes that have changed. Mostly those are the newest and the oldest.

    Return the position to go on from if the list is full, or else -1, and how many it has.
    """
    count = 0
    for turn in range(position, count_changed(counters, changes)):
        place = changed_place(counters, changes, turn)
        _note_doubts(episodes, table, matches, lag, seen, place, with_evicted)
        while True:
            if seen[place, SEEN_FIRST] < min(episodes[place, STORED_FIRST], seen[place, _DOUBT_STOP]):
                column = SEEN_FIRST
            elif seen[place, _DOUBT_START] < min(episodes[place, STORED_STOP], seen[place, _DOUBT_STOP]):
                column = _DOUBT_START
            else:
                break
            if count == steps.shape[1]:
                return turn, count
            step = seen[place, column]
            seen[place, column] += 1
            anchor = first_anchor(episodes, lag, stride, needs_next, place, step)
            steps[ADDRESS, count] = step + entries[entry_of(episodes, entries, place, step), TO_ADDRESS]
            steps[EPISODE, count] = ids[place]
            steps[ANCHOR, count] = anchor if is_anchor(table, matches, matching_steps, stride, place, anchor) else -1
            count += 1
        seen[place, SEEN_FIRST] = episodes[place, STORED_FIRST]
        seen[place, _DOUBT_START] = seen[place, _DOUBT_STOP] = 0
    return -1, count


@inlined
def _note_doubts(
    episodes: np.ndarray,
    table: np.ndarray,
    matches: np.ndarray,
    lag: int,
    seen: np.ndarray,
    place: int,
    with_evicted: bool,
) -> None:
    """Compare an episode with what was seen of it, unless a list has filled up half-way through its steps."""
    if seen[place, _DOUBT_STOP]:
        return
    high = min(table[place, item_table.HIGH], episodes[place, STORED_STOP])
    revision = matches[place, REVISION] if len(matches) else 0
    start = min(high, seen[place, SEEN_HIGH])
    if lag < 0:  # what was the last step stood for the anchors past it
        start -= 1 - lag
    if revision != seen[place, SEEN_REVISION] or episodes[place, ORIGIN] != seen[place, SEEN_ORIGIN]:
        start = 0
    if not with_evicted or not seen[place, SEEN_HIGH]:
        seen[place, SEEN_FIRST] = episodes[place, STORED_FIRST]
    seen[place, _DOUBT_START] = max(start, episodes[place, STORED_FIRST])
    seen[place, _DOUBT_STOP] = max(high, seen[place, SEEN_HIGH])
    seen[place, SEEN_HIGH] = high
    seen[place, SEEN_ORIGIN] = episodes[place, ORIGIN]
    seen[place, SEEN_REVISION] = revision


@inlined
def _slot_of(regions: np.ndarray, step_id: int) -> tuple[int, int]:
    """An id's slot, or -1 if it lies in no region, and its region."""
    region = last_at_most(regions[LOW], step_id)
    is_inside = regions.shape[1] > 0 and regions[LOW, region] <= step_id < regions[HIGH, region]
    return step_id - regions[LOW, region] + regions[FIRST_SLOT, region] if is_inside else -1, region


@inlined
def _use(regions: np.ndarray, step_id: int) -> int:
    """The slot of an id that is to hold an item."""
    slot, region = _slot_of(regions, step_id)
    regions[USED_LOW, region] = min(regions[USED_LOW, region], step_id)
    regions[USED_HIGH, region] = max(regions[USED_HIGH, region], step_id + 1)
    return slot


@kernel
def slots_of(regions: np.ndarray, ids: np.ndarray) -> np.ndarray:
    slots = np.empty(len(ids), np.int64)
    for row in range(len(ids)):
        slots[row] = _slot_of(regions, ids[row])[0]
    return slots


@kernel
def empty_slots(
    regions: np.ndarray, anchors: np.ndarray, sums: np.ndarray, peaks: np.ndarray, starts: np.ndarray, ids: np.ndarray
) -> int:
    """Return how many of them held an item."""
    slots = slots_of(regions, ids)
    count = 0
    for slot in slots:
        if slot >= 0 and anchors[slot, 1]:
            anchors[slot, 1] = 0
            sums[slot // FAN, slot % FAN] = 0
            slots[count] = slot
            count += 1
    update_ancestors(sums, peaks, starts, slots[:count])
    return count


@kernel
def admit(
    regions: np.ndarray,
    anchors: np.ndarray,
    sums: np.ndarray,
    peaks: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    steps: np.ndarray,
    priorities: np.ndarray,
    others_peak: float,
) -> int:
    """Set which of the listed steps are items. Those that were keep their weights. Return how many more there are.

    Where a first priority is NaN, it is the largest of the items that are left. With `NO_ROOM` nothing has changed.
    """
    are_items = steps[ANCHOR, : len(ids)] >= 0
    for row in range(len(ids)):
        fits = anchors.itemsize == 8 or max(steps[EPISODE, row], steps[ANCHOR, row] + 1) < 1 << 32
        if are_items[row] and (_slot_of(regions, ids[row])[0] < 0 or not fits):
            return NO_ROOM
    lost = empty_slots(regions, anchors, sums, peaks, starts, ids[~are_items])

    peak = max(peaks[-1, 0], others_peak) or 1.0
    slots = np.empty(len(ids), np.int64)
    count = 0
    for row in range(len(ids)):
        if not are_items[row]:
            continue
        slot = _use(regions, ids[row])
        if not anchors[slot, 1]:
            priority = priorities[min(row, len(priorities) - 1)]
            sums[slot // FAN, slot % FAN] = peak if np.isnan(priority) else priority
            slots[count] = slot
            count += 1
        anchors[slot, 0] = steps[EPISODE, row]
        anchors[slot, 1] = steps[ANCHOR, row] + 1
    update_ancestors(sums, peaks, starts, slots[:count])
    return count - lost


@kernel
def take_over(
    regions: np.ndarray,
    anchors: np.ndarray,
    sums: np.ndarray,
    peaks: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    old_anchors: np.ndarray,
    weights: np.ndarray,
) -> int:
    """Fill the slots of these ids from those of another layout. Return how many hold an item."""
    slots = np.empty(len(ids), np.int64)
    count = 0
    for row in range(len(ids)):
        if old_anchors[row, 1]:
            slot = slots[count] = _use(regions, ids[row])
            anchors[slot, 0] = old_anchors[row, 0]
            anchors[slot, 1] = old_anchors[row, 1]
            sums[slot // FAN, slot % FAN] = weights[row]
            count += 1
    update_ancestors(sums, peaks, starts, slots[:count])
    return count


@kernel
def set_weights(
    regions: np.ndarray,
    anchors: np.ndarray,
    sums: np.ndarray,
    peaks: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    priorities: np.ndarray,
) -> int:
    """Set the weights of those ids that are items. Return how many are."""
    weights = sums.reshape(-1)
    slots = slots_of(regions, ids)
    count = 0
    for row in range(len(slots)):
        slot = slots[row]
        if slot >= 0 and anchors[slot, 1]:
            weights[slot] = priorities[row]
            slots[count] = slot
            count += 1
    update_ancestors(sums, peaks, starts, slots[:count])
    return count


@kernel
def read_slots(
    regions: np.ndarray,
    anchors: np.ndarray,
    sums: np.ndarray,
    peaks: np.ndarray,
    starts: np.ndarray,
    episode_ids: np.ndarray,
    slots: np.ndarray,
    found: np.ndarray,
) -> None:
    """Fill in the items that these slots hold."""
    weights = sums.reshape(-1)
    chances = found.view(np.float64)
    scale = len(slots) / sums[-1, 0]
    for row, slot in enumerate(slots):  # this loop has no branch, so that its loads do not wait for one another
        found[row, items.EPISODE] = anchors[slot, 0]
        found[row, items.ANCHOR] = np.int64(anchors[slot, 1]) - 1
        chances[row, items.CHANCE] = weights[slot] * scale
    for row in range(len(slots)):
        found[row, items.PLACE] = place_of(episode_ids, found[row, items.EPISODE])
        if found[row, items.PLACE] < 0:
            raise DamagedIndex
