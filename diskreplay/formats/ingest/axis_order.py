"""Tell arrays shaped (steps, environments, ...), which are time-major, from (episodes, steps, ...)."""

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import BLOCK_BYTES, flattened, is_real, nonzero, row_bytes, window
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.key_roles import END_FLAGS, lists_lengths, plain
from diskreplay.formats.ingest.table import ORDERS, Job

_TOTALS = (
    *("lengths", "episodelengths", "eplengths", "eplens", "trajlens", "trajlengths", "lenb"),
    *("eprets", "episodereturns"),
)
"""Names of arrays that can only have a value for each episode."""

Grid = tuple[int, int]
"""The sizes of the two leading axes."""
Signs = tuple[bool, bool]
"""Whether time seems to run down the first axis, and whether across the second."""


def has_episode_totals(named: Named, grid: Grid) -> bool:
    """Whether an array such as `episode_returns` shows that the first axis counts episodes."""
    return grid[1] > 1 and any(plain(name) in _TOTALS for name in _names_along_first_axis(named, grid))


def _names_along_first_axis(named: Named, grid: Grid) -> list[str]:
    return [named.names[key] for key, array in named.arrays.items() if array.shape == grid[:1]]


def is_time_major(named: Named, grid: Grid, job: Job) -> bool:
    """Decide by the first sign that is present, or ask.

    Which axis is longer says nothing: a simulator on a GPU has more environments than a rollout has steps.
    """
    key, observation = next(iter(named.under("observation").items()))
    if observation.shape[:2] != grid:
        has_spare_row = observation.shape[0] > grid[0]
        if job.axes == ("batch-major" if has_spare_row else "time-major"):
            raise InvalidInput(
                f"{named.names[key]} {observation.shape} has its final observations along the other axis than "
                f"--layout {job.axes} says. Leave the option out."
            )
        return has_spare_row
    if job.axes in ORDERS:
        return job.axes == "time-major"
    if grid[0] < 2 or not grid[1]:
        return False
    if has_episode_totals(named, grid) or any(map(lists_lengths, _names_along_first_axis(named, grid))):
        return False
    for signs in (_by_next_observations, _by_gaps, _by_flags, _by_resets):
        down, across = signs(named, grid)
        if down != across:
            return down
    raise InvalidInput(
        f"its arrays start with the axes {grid}, and nothing shows which of them counts steps. Pass --layout "
        "time-major for (steps, environments, ...), --layout batch-major for (episodes or environments, steps, ...), "
        "or --layout per-agent for (steps, agents, ...) of one environment."
    )


def _by_next_observations(named: Named, grid: Grid) -> Signs:
    """Look for the first row's next observations one row down, and one column across."""
    width = grid[1]
    down = 0
    across = 0
    for key, observation in named.under("observation").items():
        following = named.arrays.get(("next_observation", *key[1:]))
        if following is None or following.shape != observation.shape or not is_real(observation):
            continue
        now = flattened(observation)
        count = min(width - 1, max(1, BLOCK_BYTES // max(1, row_bytes(now))))
        then = flattened(following)[:count]
        across += int(np.count_nonzero(~nonzero(then != now[1 : count + 1])))
        down += int(np.count_nonzero(~nonzero(then != now[width : width + count])))
    return down > across, across > down


def _by_gaps(named: Named, grid: Grid) -> Signs:
    """See along which axis all first or all last actions are NaN, as they are beside an episode's spare observation."""
    action = named.first("action")
    rows = min(grid[0], max(2, BLOCK_BYTES // max(1, row_bytes(action))))
    if action.dtype.kind != "f":
        return False, False
    gaps = np.isnan(action[:rows]).reshape(rows, grid[1], -1).all(axis=2)
    return bool(gaps[0].all() or gaps[-1].all()), bool(gaps[:, 0].all() or gaps[:, -1].all())


def _by_flags(named: Named, grid: Grid) -> Signs:
    """See whether the flags fit each column being a run of steps, and whether each row."""
    starts = _any_set(named, grid, ("episode_start",))
    if starts[0].all() != starts[:, 0].all():
        return bool(starts[0].all()), bool(starts[:, 0].all())
    ends = _any_set(named, grid, END_FLAGS)
    if not ends.any():
        return False, False
    active = _any_set(named, grid, ("action", "reward"))
    return _rows_are_runs(ends.T, active.T), _rows_are_runs(ends, active)


def _rows_are_runs(ends: np.ndarray, active: np.ndarray) -> bool:
    """Whether the rows all end at the same steps, or most hold one flagged episode and then only padding."""
    if (ends == ends[0]).all():
        return True
    after_first_end = np.cumsum(ends, axis=1, dtype=np.int32) > ends
    stays_flagged = ~(after_first_end & ~ends).any(axis=1)
    stays_idle = ~(after_first_end & active).any(axis=1)
    return bool((stays_flagged | stays_idle).all() and ends.any(axis=1).mean() > 0.5)


def _by_resets(named: Named, grid: Grid) -> Signs:
    """See along which axis the observations change little from step to step, but jump after each end."""
    observation = min(named.under("observation").values(), key=row_bytes)
    rows = BLOCK_BYTES // 4 // max(1, row_bytes(observation))
    ends = _any_set(named, grid, END_FLAGS)[:rows]
    if observation.shape[:2] != grid or not is_real(observation) or len(ends) < 2:
        return False, False
    values = observation[: len(ends)].reshape(*ends.shape, -1)
    usual_change = []
    jump_ratio = []
    with np.errstate(all="ignore"):
        for axis, ended in enumerate((ends[:-1], ends[:, :-1])):
            if min(np.count_nonzero(ended), np.count_nonzero(~ended)) < 3:
                return False, False
            change = np.abs(np.diff(values.astype(np.float32), axis=axis)).sum(axis=2)
            usual_change.append(change[~ended].mean())
            jump_ratio.append(np.median(change[ended]) / usual_change[axis])

    def is_time(axis: int, other: int) -> bool:
        return bool(usual_change[axis] < usual_change[other] and jump_ratio[axis] > max(3, 2 * jump_ratio[other]))

    return is_time(0, 1), is_time(1, 0)


def _any_set(named: Named, grid: Grid, roles: tuple[str, ...]) -> np.ndarray:
    """Flag the steps, among the first million or so, at which an array with one of the roles is not zero."""
    rows = min(grid[0], max(2, (1 << 20) // grid[1]))
    found = np.zeros((rows, grid[1]), bool)
    for key, array in named.arrays.items():
        if key[0] in roles and array.shape[:2] == grid and is_real(array):
            found |= nonzero(window(array, 0, rows), axes=2)
    return found
