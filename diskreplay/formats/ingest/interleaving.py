"""Put each environment's steps together, where several environments took turns in one table.

Only an id on each row, or next observations that each match exactly one later row, may settle the order.
"""

import numpy as np

from diskreplay.block import ranges
from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import BLOCK_BYTES, Array, chunks_of, reordered, row_bytes
from diskreplay.formats.ingest.checked_table import Steps
from diskreplay.formats.ingest.episode_ends import jumps
from diskreplay.formats.ingest.key_roles import END_FLAGS
from diskreplay.formats.ingest.table import Job

_KEEP = "(to keep the file's order, pass --layout aligned)"


def regroup(steps: Steps, job: Job) -> None:
    """Reorder the rows of `steps` so that episodes are whole, if the table shows how."""
    has_spare_row = any(column.array.shape[0] != steps.count for column in steps.fields.values())
    if steps.lengths is not None or steps.count < 3 or has_spare_row or job.alignment == "aligned":
        return
    if steps.environment is not None:
        order = _by_environment(steps, steps.environment, job)
        if order is not None:
            job.assume(f"environments took turns, so the rows are regrouped by their environment's id {_KEEP}")
            _reorder(steps, order)
            return
    order = _by_chaining(steps) if steps.following else None
    if order is not None:
        job.assume(f"environments took turns, so each step is followed by the one with its next observation {_KEEP}")
    elif len(steps.labels) == 1:
        order = _by_episode(steps, steps.labels[0], job)
    if order is not None:
        _reorder(steps, order)


def _reorder(steps: Steps, order: np.ndarray) -> None:
    for column in (*steps.fields.values(), *steps.flags.values(), *steps.step_info.values()):
        column.array = reordered(column.array, order)
    steps.following = {key: reordered(array, order) for key, array in steps.following.items()}
    steps.labels = [reordered(array, order) for array in steps.labels]
    steps.counters = [reordered(array, order) for array in steps.counters]
    if steps.environment is not None:
        steps.environment = reordered(steps.environment, order)


def _ended(steps: Steps, rows: int) -> np.ndarray:
    """Flag the steps, among the first `rows`, that have an end flag."""
    ended = np.zeros(rows, bool)
    for role in END_FLAGS:
        if role in steps.flags:
            ended |= steps.flags[role].array[:rows]
    return ended


def _grouped(ids: Array) -> np.ndarray | None:
    """Return the order that puts equal ids together, as they first appear, or None if they are together already."""
    head = ids[: 1 << 20]
    changes = np.flatnonzero(head[1:] != head[:-1]) + 1
    if len(np.unique(head[np.append(0, changes)])) > len(changes):
        return None
    _, first_rows, numbers = np.unique(ids[:], return_index=True, return_inverse=True)
    return np.argsort(first_rows[numbers], kind="stable")


def _by_environment(steps: Steps, environment: Array, job: Job) -> np.ndarray | None:
    order = _grouped(environment)
    if order is None:
        return None
    ids = environment[:]
    turn_ends = np.flatnonzero(ids[1:] != ids[:-1])
    if _ended(steps, steps.count)[turn_ends].all():
        return None  # Each turn is a whole episode.
    shows_ends = steps.flags or steps.following or steps.labels or steps.counters
    if not shows_ends and 2 * len(turn_ends) < steps.count:
        job.assume("each run of rows from one environment is an episode, since nothing shows that the next goes on")
        return None
    return order


def _by_episode(steps: Steps, labels: Array, job: Job) -> np.ndarray | None:
    """An episode's id may also come back because the count restarted, or because the rows were shuffled."""
    order = _grouped(labels)
    if order is None:
        return None
    ids = labels[:]
    changes = np.flatnonzero(ids[1:] != ids[:-1])
    if 2 * len(changes) < steps.count or _ended(steps, steps.count)[changes].all():
        return None
    # Environments that step together come round at a steady pace. Shuffled rows do not.
    gaps = np.diff(order)[ids[order[1:]] == ids[order[:-1]]]
    if gaps.max() > 2 * np.median(gaps):
        if steps.following:  # Each step is whole, and is joined only to a row that it leads to.
            return None
        raise InvalidInput(
            f"its episode changes {len(changes):,} times in {steps.count:,} rows, so the rows seem to be shuffled, and "
            "no step's next observation is known. Sort them by episode and time, or if they are in order, pass "
            "--layout aligned."
        )
    job.assume(f"episodes took turns, so the rows are regrouped by their episode's id {_KEEP}")
    return order


def _by_chaining(steps: Steps) -> np.ndarray | None:
    """Return the order in which each turn is followed by the turn that starts with its last next observation."""
    step_bytes = sum(row_bytes(array) for array in steps.following.values())
    trial_rows = min(steps.count, max(256, BLOCK_BYTES // 2 // step_bytes))
    # Most tables are in order, and their first rows show that without a pass over the whole file.
    if trial_rows < steps.count and not _may_take_turns(steps, trial_rows):
        return None
    turns = _turns(steps, steps.count)
    if turns is None:
        return None
    starts, earlier = turns
    first = earlier
    while not np.array_equal(first, first[first]):  # Each pass doubles how far back a turn points.
        first = first[first]
    order = np.argsort(first, kind="stable")
    return ranges(starts[order], np.diff(starts, append=steps.count)[order])


def _may_take_turns(steps: Steps, rows: int) -> bool:
    step_bytes = sum(row_bytes(array) for array in steps.following.values())
    if rows * step_bytes <= BLOCK_BYTES:
        observed = {key: steps.fields[key].array[:rows] for key in steps.following}
        following = {key: array[:rows] for key, array in steps.following.items()}
        if not (jumps(observed, following) & ~_ended(steps, rows)).any():
            return False
    return _turns(steps, rows) is not None


def _turns(steps: Steps, rows: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Split the first `rows` rows into turns, which are runs of steps that chain.

    Returns each turn's first row and the number of the turn that it continues (its own, if none), or None if the
    observations do not settle that. Digests stand in for them here. `episode_ends` compares the bytes afterwards.
    """
    observed = _digests([steps.fields[key].array for key in steps.following], rows)
    following = _digests(list(steps.following.values()), rows)
    ended = _ended(steps, rows)
    last_rows = np.flatnonzero(np.append(ended[:-1] | (following[:-1] != observed[1:]), True))
    starts = np.append(0, last_rows[:-1] + 1)
    unfinished = np.flatnonzero(~ended[last_rows])
    if len(unfinished) < 2:
        return None

    values, first_rows, counts = np.unique(observed, return_index=True, return_counts=True)
    wanted = following[last_rows[unfinished]]
    places = np.searchsorted(values, wanted).clip(max=len(values) - 1)
    is_found = values[places] == wanted
    is_unique = is_found & (counts[places] == 1) & (np.bincount(places[is_found], minlength=len(values))[places] == 1)
    tails = unfinished[is_unique]
    successor_rows = first_rows[places[is_unique]]

    # In a shuffled table, half of the successors lie earlier. Where states recur, as in a grid world, few are unique.
    is_shuffled = (successor_rows <= last_rows[tails]).any()
    is_ambiguous = 10 * len(tails) < 9 * np.count_nonzero(is_found)
    if is_shuffled or is_ambiguous or len(tails) < 2:
        return None
    starts_a_turn = np.isin(successor_rows, starts)
    earlier = np.arange(len(starts))
    earlier[np.searchsorted(starts, successor_rows[starts_a_turn])] = tails[starts_a_turn]
    return starts, earlier


def _digests(arrays: list[Array], rows: int) -> np.ndarray:
    """Return a 64-bit digest of each of the first `rows` rows, over all the arrays."""
    digests = np.zeros(rows, np.uint64)
    for seed, array in enumerate(arrays):
        start = 0
        for chunk in chunks_of(array):
            chunk = chunk[: rows - start]
            if chunk.dtype.kind == "f":
                chunk = chunk.astype(np.float64)  # The observations may be saved wider than the next ones.
            size = row_bytes(chunk)
            words = np.ascontiguousarray(chunk).reshape(len(chunk), -1).view(f"u{min(8, size & -size)}")
            weights = np.random.default_rng(seed).integers(2**63, size=words.shape[1], dtype=np.uint64) | np.uint64(1)
            mixed = words.astype(np.uint64)
            mixed ^= mixed >> np.uint64(32)  # Round floats differ only in their high bits, which a product would lose.
            digests[start : start + len(chunk)] += mixed @ weights
            start += len(chunk)
            if start == rows:
                break
    return digests
