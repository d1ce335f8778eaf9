"""Take apart tables that hold their episodes side by side: under numbered names, or along a leading axis."""

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import (
    Array,
    flattened,
    is_real,
    is_text,
    nonzero,
    reshaped,
    row_bytes,
    spooled,
    window,
)
from diskreplay.formats.ingest import agents
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.axis_order import Grid, has_episode_totals, is_time_major
from diskreplay.formats.ingest.key_roles import END_FLAGS, ENDING, is_wanted, lists_lengths, lists_stops, map_option
from diskreplay.formats.ingest.table import ORDERS, PER_AGENT, Job, Table
from diskreplay.tree import Key

_NUMBERED_GROUP = re.compile(r"[^/\d]*(?P<number>\d{1,9})/(?P<base>.+)")
_NUMBERED_ARRAY = re.compile(r"(?P<base>.+)_(?P<number>\d{1,9})")


def by_name(table: Table, job: Job) -> Iterator[Table]:
    """Split "obs_0", "act_0", "obs_1", ... or "episode_0/obs", ... into a table for each number."""
    groups: dict[int, dict[str, Array]] = {}
    others = []
    for name, array in table.arrays.items():
        match = _NUMBERED_GROUP.fullmatch(name) or _NUMBERED_ARRAY.fullmatch(name)
        if match:
            groups.setdefault(int(match["number"]), {})[match["base"]] = array
        else:
            others.append(name)
    names_collide = sum(map(len, groups.values())) + len(others) < len(table.arrays)  # as obs_1 and obs_01 do
    groups_are_whole = all(sum(is_wanted(base, job) for base in arrays) >= 2 for arrays in groups.values())
    if not groups or names_collide or not groups_are_whole or any(is_wanted(name, job) for name in others):
        yield table
        return
    job.assume("arrays with the same number in their names are one episode")
    for name in others:
        job.skip(f"{name}: not part of a numbered episode")
    for number in sorted(groups):
        yield replace(table, arrays=groups[number], episode=f"episode {number}")


def by_axis(named: Named, job: Job) -> Iterator[Named]:
    """Split arrays shaped (episodes, steps, ...) or (steps, environments, ...). Pass any other table through."""
    if job.axes == PER_AGENT:
        yield _with_listed_episodes(agents.with_shared_flags(named, job), job)
        return
    grid = _leading_axes(named, job)
    if grid is None and job.axes:
        raise InvalidInput(
            f"--layout {job.axes} is for arrays that share two leading axes, of steps and of episodes or "
            "environments. Import this one without it."
        )
    if grid is None:
        yield _with_listed_episodes(named, job)
        return
    gridded = {key: array for key, array in named.arrays.items() if _fits(array, grid) and is_real(array)}
    if job.axes != "batch-major" and all(array.shape[1] == 1 for array in gridded.values()):
        job.assume("the second axis, of length 1, counts environments; it is removed")
        squeezed = {key: reshaped(array, array.shape[2:]) for key, array in gridded.items()}
        yield replace(named, arrays=named.arrays | squeezed)
    elif is_time_major(named, grid, job):
        job.assume(
            "arrays are shaped (steps, environments, ...) (to keep several agents in one step, pass --layout per-agent)"
        )
        job.chose("--layout time-major")
        on_disk = {key: spooled(array) for key, array in gridded.items()}
        for env in range(grid[1]):
            columns: dict[Key, Array] = {key: array[:, env] for key, array in on_disk.items()}
            yield Named(replace(named.table, stream=env), named.arrays | columns, named.names)
    else:
        job.assume("arrays are shaped (episodes, steps, ...)")
        job.chose("--layout batch-major")
        yield from _episodes(named, gridded, grid, job)


def _fits(array: Array, grid: Grid) -> bool:
    """Whether the array starts with these axes, perhaps with final observations along one of them."""
    rows, columns = grid
    return array.shape[:2] in (grid, (rows + 1, columns), (rows, columns + 1))


def _with_listed_episodes(named: Named, job: Job) -> Named:
    """A table with a row a step may list its episodes' lengths, or the rows at which they stop or start."""
    action = named.first("action")
    if named.table.lists_episodes or not action.shape:
        return named
    rows = action.shape[0]
    for key, array in named.arrays.items():
        name = named.names[key]
        if len(array.shape) != 1 or not 0 < array.shape[0] < rows or array.dtype.kind not in "iuf":
            continue
        lengths: np.ndarray
        shortest = 0
        if lists_lengths(name):
            meaning = "length"
            lengths = array[:].astype(np.int64)
        elif lists_stops(name):
            meaning = "last row plus one"
            lengths = np.diff(array[:].astype(np.int64), prepend=0)
        elif key == ("episode_start",):
            meaning = "first row"
            lengths = np.diff(array[:].astype(np.int64), append=rows)
            shortest = 1  # Repeated values would be flags with rows missing, not row numbers.
        else:
            continue
        if lengths.min() < shortest or lengths.sum() != rows:
            raise InvalidInput(
                f"{name} {array.shape} should give each episode's {meaning}, but the lengths do not match the "
                f"{rows:,} steps. Correct it, or leave it out: {map_option('skip', name)}."
            )
        job.show(f"{name} gives each episode's {meaning}")
        rest = {other: each for other, each in named.arrays.items() if other != key}
        return Named(replace(named.table, lengths=lengths), rest, named.names)
    return named


def _leading_axes(named: Named, job: Job) -> Grid | None:
    """Return the two leading axes if both count steps. Rewards and flags show that, being one number a step."""
    if named.table.lists_episodes:
        return None
    action = named.first("action")
    observations = list(named.under("observation").values())
    if len(action.shape) < 2:
        return None
    grid = action.shape[0], action.shape[1]
    if any(array.shape[:2] != grid for array in named.under("action").values()):
        return None
    if not all(_fits(array, grid) for array in observations):
        return None
    singles = [array.shape for role in ("reward", *ENDING) for array in named.under(role).values()]
    if singles and not any(shape in (grid, (*grid, 1)) for shape in singles):
        return None
    if job.axes in ORDERS or (singles and grid[1] != 1) or has_episode_totals(named, grid):
        return grid

    # The second axis may as well be a column's or a vector's, unless the arrays have a third.
    has_one_environment = grid[1] == 1 and len(observations[0].shape) == 3 and not _is_own_layout(named)
    if (len(action.shape) > 2 or has_one_environment) and all(len(array.shape) > 2 for array in observations):
        return grid
    if grid[1] > 1 and len(observations[0].shape) > 2:
        job.assume(
            f"the first axis counts steps, so an action is {grid[1]:,} numbers "
            "(if the first two count steps, pass --layout time-major or --layout batch-major)"
        )
    return None


def _is_own_layout(named: Named) -> bool:
    """Whether this is the layout that is exported again bit for bit, so that its shapes must stay."""
    return {"state", "next_state"} <= set(named.names.values())


def _episodes(named: Named, gridded: dict[Key, Array], grid: Grid, job: Job) -> Iterator[Named]:
    """Yield a table for each row of the grid, without its padding."""
    count, width = grid
    flat = {key: flattened(array) for key, array in gridded.items()}
    per_episode = {
        key: array[:]
        for key, array in named.arrays.items()
        if array.shape == (count,) and (is_real(array) or is_text(array))
    }
    others = dict(named.arrays)
    lengths = None
    for key, values in per_episode.items():
        if lists_lengths(named.names[key]) and values.dtype.kind in "iuf":
            if not np.all((values >= 0) & (values <= width)):
                raise InvalidInput(
                    f"{named.names[key]} has values outside 0 to {width}. Correct or skip it with --map."
                )
            lengths = per_episode.pop(key)
            del others[key]
            break

    def first_steps(episode: int, length: int) -> dict[Key, Array]:
        arrays = {}
        for key, array in gridded.items():
            start = episode * array.shape[1]
            spare_rows = array.shape[1] - width
            arrays[key] = window(flat[key], start, start + length + spare_rows)
        return arrays

    for episode in range(count):
        length = _unpadded(first_steps(episode, width), width) if lengths is None else int(lengths[episode])
        if length < width:
            job.skip("the padding after each episode's last step")
        own_values = {key: np.asarray(values[episode]) for key, values in per_episode.items()}
        arrays = others | first_steps(episode, length) | own_values
        flags = [arrays[role,] for role in END_FLAGS if (role,) in gridded]
        # With an end before its last step, the row is an environment's stream of several episodes.
        is_stream = length > 1 and any(np.any(flag[: length - 1]) for flag in flags)
        yield Named(replace(named.table, episode=None if is_stream else f"episode {episode}"), arrays, named.names)


def _unpadded(arrays: dict[Key, Array], width: int) -> int:
    """Rows after the first end are padding if all are flagged too, or if their actions and rewards are all zero."""
    ended = np.zeros(width, bool)
    for role in END_FLAGS:
        if (role,) in arrays:
            ended |= arrays[role,][:].reshape(-1)[:width] != 0
    if not ended.any():
        return _written_rows(arrays, width)
    length = int(ended.argmax()) + 1
    outcomes = (array for key, array in arrays.items() if key[0] in ("action", "reward"))
    is_padding = ended[length:].all() or not any(array[:][length:].any() for array in outcomes)
    return length if is_padding else width


def _written_rows(arrays: dict[Key, Array], width: int) -> int:
    """Without flags, the last rows are padding if they hold only zeros or NaN, even in an observation of floats."""
    actions = [array for key, array in arrays.items() if key[0] in ("action", "reward")]
    if not width or any(nonzero(array)[-1] for array in actions):
        return width
    observations = [array for key, array in arrays.items() if key[0] == "observation" and row_bytes(array) <= 4096]
    written = np.logical_or.reduce([nonzero(array)[-width:] for array in (*actions, *observations)])
    is_continuous = any(array.dtype.kind == "f" and prod(array.shape[1:]) > 1 for array in observations)
    return int(np.flatnonzero(written)[-1]) + 1 if is_continuous and written.any() else width
