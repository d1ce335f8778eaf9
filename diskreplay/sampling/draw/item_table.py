"""The kernels over a pool's table, which says for each episode which of its steps anchor an item.

`matches` and `steps` are the table and the lists of the view's `Matches`. They are empty if the view has everything.
"""

import numpy as np

from diskreplay.compiling import in_place, inlined, kernel
from diskreplay.sampling.draw.chains import AHEAD
from diskreplay.sampling.draw.items import ANCHOR, CHANCE, EPISODE, ITEM_COLUMNS, PLACE, WHOLE_EPISODES
from diskreplay.sampling.draw.randomness import next_double
from diskreplay.searching import last_at_most
from diskreplay.store.read.compiled_table import changed_place, count_changed, last_step
from diskreplay.store.read.episode_table import EXPERT, FIRST, ORIGIN, STOP
from diskreplay.store.read.matches import IS_CHOSEN, position_in_list

# The columns of the table, which has a row for each place in the index.
LOW = 0  # its first anchor
HIGH = 1  # its anchors lie before this step, which is 0 if it has none
LISTED = 2  # where they start in the list of matching steps, or -1 if they are simply a stride apart
COUNT = 3
TABLE_COLUMNS = 4

BLOCK = 128
"""Running totals start again with each block of so many episodes, so that a change need not be added to them all.

`before` has, for each episode, the items before it in its block. `blocks` has each block's items in one row, and those
of the blocks before it in another.
"""


@in_place
def recount(
    episodes: np.ndarray,
    table: np.ndarray,
    matches: np.ndarray,
    steps: np.ndarray,
    lag: int,
    stride: int,
    needs_next: bool,
    segments: int,
    tests_steps: bool,
    links: np.ndarray,
    counters: np.ndarray,
    before: np.ndarray,
    blocks: np.ndarray,
    changes: int,
) -> int:
    """Work out the rows of the episodes that have changed since then, and return the pool's count.

    `segments` has a bit for online episodes and one for expert ones.
    """
    for turn in range(count_changed(counters, changes)):
        place = changed_place(counters, changes, turn)
        first = episodes[place, FIRST]
        last = last_step(episodes, place, needs_next)
        low = first if stride == 1 else first + (episodes[place, ORIGIN] - first) % stride
        high = last + 1 - (max(lag - links[place, AHEAD], 0) if len(links) else lag)
        is_own = segments >> episodes[place, EXPERT] & 1 and (len(matches) == 0 or matches[place, IS_CHOSEN])
        count = 0
        listed = -1
        if is_own and first <= last and low < high:
            count = high - low if stride == 1 else (high - low - 1) // stride + 1
            if tests_steps and stride == WHOLE_EPISODES:  # any matching step will do
                after = position_in_list(matches, steps, place, episodes[place, STOP])
                count *= after > position_in_list(matches, steps, place, first)
            elif tests_steps:
                listed = position_in_list(matches, steps, place, low)
                count = position_in_list(matches, steps, place, high) - listed
        table[place, LOW] = low
        table[place, HIGH] = high if count else 0
        table[place, LISTED] = listed
        gained = count - table[place, COUNT]
        table[place, COUNT] = count
        blocks[0, place // BLOCK] += gained
        for later in range(np.uint64(place + 1), np.uint64((place // BLOCK + 1) * BLOCK)):
            before[later] += gained

    total = 0
    for block in range(blocks.shape[1]):
        blocks[1, block] = total
        total += blocks[0, block]
    return total


@in_place
def pick_items(
    table: np.ndarray,
    steps: np.ndarray,
    stride: int,
    ids: np.ndarray,
    before: np.ndarray,
    blocks: np.ndarray,
    items: np.ndarray,
) -> None:
    """Fill in the items whose numbers stand in their column ANCHOR."""
    for item in range(len(items)):
        block = np.uint64(last_at_most(blocks[1], items[item, ANCHOR]))
        items[item, PLACE] = block * np.uint64(BLOCK)
        items[item, ANCHOR] -= blocks[1, block]
    half = BLOCK // 2
    while half:  # all searches take each step together, so that none waits for its own last step
        for item in range(len(items)):
            is_further = before[np.uint64(items[item, PLACE] + half)] <= items[item, ANCHOR]
            items[item, PLACE] += half * is_further
        half //= 2

    for item in range(len(items)):
        place = np.uint64(items[item, PLACE])
        number = items[item, ANCHOR] - before[place]
        listed = table[place, LISTED]
        items[item, EPISODE] = ids[place]
        items[item, ANCHOR] = table[place, LOW] + number * stride if listed < 0 else steps[listed + number]
        items[item, CHANCE] = 0


@in_place
def draw_items(
    table: np.ndarray,
    steps: np.ndarray,
    stride: int,
    ids: np.ndarray,
    before: np.ndarray,
    blocks: np.ndarray,
    function: int,
    state: int,
    rank: int,
    world: int,
    items: np.ndarray,
) -> None:
    """Pick evenly among a rank's items. `function` and `state` are a `RandomSource`.

    Scaling a double is quicker than drawing an integer, and as even below 2**40 items.
    """
    count = (blocks[0, -1] + blocks[1, -1] - rank + world - 1) // world
    for item in range(len(items)):
        items[item, ANCHOR] = int(next_double(function, state) * count) * world + rank
    pick_items(table, steps, stride, ids, before, blocks, items)


@inlined
def is_anchor(table: np.ndarray, matches: np.ndarray, steps: np.ndarray, stride: int, place: int, step: int) -> bool:
    if not table[place, LOW] <= step < table[place, HIGH] or (stride > 1 and (step - table[place, LOW]) % stride):
        return False
    if table[place, LISTED] < 0:
        return True
    return position_in_list(matches, steps, place, step + 1) > position_in_list(matches, steps, place, step)


@in_place
def number_of(
    table: np.ndarray,
    steps: np.ndarray,
    stride: int,
    ids: np.ndarray,
    before: np.ndarray,
    blocks: np.ndarray,
    matches: np.ndarray,
    size: int,
    episode: int,
    anchor: int,
) -> int:
    """The reverse of `pick_items`, for one item of an index with `size` episodes. It is -1 if the item has gone."""
    place = place_of(ids[:size], episode)
    if place < 0 or not is_anchor(table, matches, steps, stride, place, anchor):
        return -1
    first = blocks[1, place // BLOCK] + before[place]
    if table[place, LISTED] < 0:
        return first + (anchor - table[place, LOW] if stride == 1 else (anchor - table[place, LOW]) // stride)
    return first + position_in_list(matches, steps, place, anchor) - table[place, LISTED]


@kernel
def split_numbers(
    table: np.ndarray, before: np.ndarray, blocks: np.ndarray, places: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> np.ndarray:
    """Split ranges of numbers, which start at `places`, where episodes end and after each listed step.

    The result has a row for each piece, with its first number and its last.
    """
    pieces = np.empty(((highs - lows).sum(), 2), np.int64)
    count = 0
    for row in range(len(places)):
        place = places[row]
        low = lows[row]
        while low < highs[row]:
            stop = min(blocks[1, place // BLOCK] + before[place] + table[place, COUNT], highs[row])
            while low < stop:
                pieces[count, 0] = low
                low = stop if table[place, LISTED] < 0 else low + 1
                pieces[count, 1] = low - 1
                count += 1
            place += 1
    return pieces[:count]


@inlined
def first_anchor(episodes: np.ndarray, lag: int, stride: int, needs_next: bool, place: int, step: int) -> int:
    """Where the first item that goes by a step's id would be anchored, or -1. A last step stands for those past it."""
    last = last_step(episodes, place, needs_next)
    if step == last and lag < 0:
        return step + (episodes[place, ORIGIN] - step) % stride
    return step if step <= last else -1


@in_place
def first_items(
    episodes: np.ndarray,
    table: np.ndarray,
    matches: np.ndarray,
    steps: np.ndarray,
    lag: int,
    stride: int,
    needs_next: bool,
    ids: np.ndarray,
    wanted_episodes: np.ndarray,
    wanted_steps: np.ndarray,
    items: np.ndarray,
) -> int:
    """Fill in the first item that goes by each wanted step's id, where there is one. Return how many there are."""
    count = 0
    for row, episode in enumerate(wanted_episodes):
        place = place_of(ids, episode)
        if place >= 0:
            anchor = first_anchor(episodes, lag, stride, needs_next, place, wanted_steps[row])
            items[count, PLACE] = place
            items[count, EPISODE] = episode
            items[count, ANCHOR] = anchor
            items[count, CHANCE] = 0
            count += is_anchor(table, matches, steps, stride, place, anchor)
    return count


@inlined
def place_of(ids: np.ndarray, episode: int) -> int:
    """-1 if it has none. Ids mostly count up without a gap, which spares the search."""
    if not len(ids):
        return -1
    place = episode - ids[0]
    if not (0 <= place < len(ids) and ids[place] == episode):
        place = last_at_most(ids, episode)
    return place if ids[place] == episode else -1


@kernel
def find_again(
    table: np.ndarray, matches: np.ndarray, steps: np.ndarray, stride: int, ids: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """Those items that are still in the table, with the places that they have now."""
    kept = np.empty_like(items)
    count = 0
    for item in items:
        place = place_of(ids, item[EPISODE])
        if place >= 0 and is_anchor(table, matches, steps, stride, place, item[ANCHOR]):
            for column in range(len(item)):
                kept[count, column] = item[column]
            kept[count, PLACE] = place
            count += 1
    return kept[:count]


@kernel
def thaw(firsts: np.ndarray, stops: np.ndarray, episodes: np.ndarray, stride: int, numbers: np.ndarray) -> np.ndarray:
    """The items with these numbers among some `FrozenItems`, with no places yet."""
    items = np.zeros((len(numbers), ITEM_COLUMNS), np.int64)
    for item, number in enumerate(numbers):
        group = 0 if number < stops[0] else last_at_most(stops, number) + 1
        items[item, EPISODE] = episodes[group]
        items[item, ANCHOR] = firsts[group] + (number - (stops[group - 1] if group else 0)) * stride
    return items
