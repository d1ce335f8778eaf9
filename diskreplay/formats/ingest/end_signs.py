"""Decide what marks the end of an episode in a table, and tell the user what was assumed."""

from math import prod

import numpy as np

from diskreplay.block import ranges
from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, chunks_of, is_real, is_text, nonzero, reshaped, row_bytes
from diskreplay.formats.ingest import resets, suggestions
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.checked_table import Steps
from diskreplay.formats.ingest.key_roles import (
    AGENTS,
    COUNTERS,
    END_FLAGS,
    ENVIRONMENTS,
    FLAGS,
    ROLES,
    map_option,
    plain,
)
from diskreplay.formats.ingest.table import VARYING_LENGTH, Job
from diskreplay.tree import name_of

_SEARCHED_ROWS = 1 << 15
_SEARCHED_FILES = 20


def interpret(steps: Steps, named: Named, job: Job) -> None:
    """Settle what the flags mean. Refuse a table whose episode ends may hide under an unknown name."""
    if steps.lengths is None:
        _find_counters_and_environment(steps, named, job)
    _settle_flags(steps, named, job)
    if job.episode_length or not steps.count:
        return
    if steps.lengths is not None:
        if named.table.lists_episodes:
            job.show("the file shows which rows each episode has")
        elif not steps.flags:  # One spare observation closes the file, but need not show that it is one episode.
            _look_for_resets(steps, named, job)
        return
    shows_ends = bool(steps.flags or steps.following or steps.labels or steps.counters or steps.environment is not None)
    extras = _unexplained_extras(steps, named, job)
    likely = _likely_roles(steps, extras, named)
    if shows_ends:
        signs = [named.names[key] for key in named.arrays if key[0] in (*FLAGS, "episode")]
        if signs:
            job.show(f"episodes end where {' or '.join(signs)} says")
        for role, name in likely.items():
            job.assume(f"{name} is an extra field (if it is the {role}, pass {map_option(role, name)})")
        if not steps.flags and not likely.keys() & set(FLAGS):
            _note_unexplained_flags(extras, job)
        elif not likely:
            _note_flags_at_ends(steps, extras, job)
        return
    if likely:
        raise InvalidInput(
            f"no known key says where episodes end, but {' and '.join(likely.values())} might. It has "
            f"{named.listing()}. If so, pass {suggestions.options(likely, [])}. To keep a key as an extra field "
            "instead, map it to itself: --map KEY=KEY."
        )
    isolated = [name for name, array in extras.items() if _is_isolated(_flags_in(array))]
    if isolated:
        raise InvalidInput(
            f"no known key says where episodes end, and nothing shows what the rare flags in {', '.join(isolated)} "
            "mean. If a key marks last steps, pass --map done=KEY (not_done=KEY if it is 0 there); if first steps, "
            "--map episode_start=KEY; if two keys tell the kinds of end apart, --map terminated=KEY "
            "--map truncated=KEY. To keep a key as an extra field, map it to itself: --map KEY=KEY."
        )
    steps.lengths = np.array([steps.count])
    _look_for_resets(steps, named, job)
    _note_unexplained_flags(extras, job)


def divide(steps: Steps, job: Job) -> None:
    """Follow --episode-length, within each environment and each episode that the container keeps apart."""
    if not job.episode_length or not steps.count:
        return
    runs = np.cumsum([steps.count] if steps.lengths is None else steps.lengths)
    if steps.environment is not None:
        ids = steps.environment[:]
        runs = np.union1d(runs, np.flatnonzero(ids[1:] != ids[:-1]) + 1)
    steps.stops = runs
    steps.inner_terminations = True
    if isinstance(job.episode_length, int):
        length = job.episode_length
        starts = np.append(0, runs[:-1])
        starts -= _overwritten_steps(length, runs - starts, job)
        counts = (runs - starts) // length
        whole = np.repeat(starts, counts) + length * ranges(np.ones_like(counts), counts)
        steps.stops = np.union1d(whole, runs[:-1])
        if ((runs - starts) % length).any():
            job.assume(f"the steps that are left over from episodes of {length:,} are a shorter one")
    job.show("--episode-length says where episodes end")


def _overwritten_steps(length: int, runs: np.ndarray, job: Job) -> int:
    """How many steps of its oldest episode a ring has lost. That is known if every lap starts with an episode."""
    if job.wrapped is None:
        return 0
    first, rows = job.wrapped
    if rows % length or (runs < rows - 1).any():
        raise InvalidInput(
            f"the buffer wrapped round, so its oldest row may be anywhere in an episode of {length:,}, and "
            "--episode-length cannot count from there. Leave it out, so that flags or jumps say where episodes end."
        )
    return first % length


def _look_for_resets(steps: Steps, named: Named, job: Job) -> None:
    """Files of one episode each would all be searched in vain, so after a few, only a much longer one is."""
    observations = {key: column.array for key, column in steps.observations().items()}
    parts = {key: observations[key] for key in resets.telling_parts(observations)}
    actions = [column.array for key, column in steps.fields.items() if key[0] == "action"]
    unbroken = job.unbroken.setdefault(frozenset(named.table.arrays), [])
    if parts and (len(unbroken) < _SEARCHED_FILES or steps.count > 1.5 * max(unbroken)):
        rows = min(steps.count, resets.sample_rows([*parts.values(), *actions], _SEARCHED_ROWS))
        steps.resets = (
            resets.find({key: array[:rows] for key, array in parts.items()}, [a[:rows] for a in actions])
            if rows > 1
            else None
        )
        unbroken[:] = [] if steps.resets else [*unbroken, steps.count]
    if steps.resets is None:
        job.assume(
            "nothing says where episodes end, and the observations show no reset, so each file is one episode "
            "(otherwise pass --episode-length N)"
        )
        job.chose("--episode-length all")
        return
    period = steps.resets.period
    job.show(
        f"the observations jump every {period:,} steps, or sooner"
        if period
        else "the observations jump at some steps, far more than at any other"
    )
    job.assume(
        "nothing says where episodes end, so they end where the observations jump "
        "(otherwise pass --episode-length N, or --episode-length all)"
    )
    job.chose(f"--episode-length {period}" if period and not steps.count % period else VARYING_LENGTH)


def _find_counters_and_environment(steps: Steps, named: Named, job: Job) -> None:
    environment = None
    agent = None
    shared_counter = None
    for key, array in named.arrays.items():
        name = named.names[key]
        is_integer = array.dtype.kind in "iu"
        is_counter = is_integer and plain(name_of(key).removeprefix("source_")) in COUNTERS
        if key[0] in ROLES or array.shape not in ((steps.count,), (steps.count, 1)):
            continue
        if not steps.count or (not is_integer and not is_text(array)):
            continue
        if plain(str(key[-1])) in ENVIRONMENTS:
            environment = key
        elif plain(str(key[-1])) in AGENTS:
            agent = key
        elif is_counter and not steps.following and np.ptp(array[:10_000]):
            steps.counters.append(reshaped(array, ()))
            job.show(f"an episode ends where {name} does not rise")
            if np.mean(np.diff(steps.counters[-1][:10_000]) == 0) >= 0.4:
                shared_counter = name

    # An agent's id parts the rows only where agents act at once. In a game of turns, they share one episode.
    if environment is None and shared_counter:
        environment = agent
        if agent is None and not steps.labels:
            raise InvalidInput(
                f"many rows repeat the {shared_counter} of the row before, so they may be from several environments or "
                f"agents. It has {named.listing()}. If a key says which, pass {map_option('env_id', 'KEY')}. If the "
                f"rows are consecutive steps, pass {map_option(f'my_{shared_counter}', shared_counter)}."
            )
    if environment is not None:
        steps.environment = reshaped(named.arrays[environment], ())
        if not steps.following:
            job.assume(f"no episode runs on from one {named.names[environment]} to another")


def _settle_flags(steps: Steps, named: Named, job: Job) -> None:
    roles = set(steps.flags)
    if job.done == "truncated":
        steps.all_truncated = len(roles.intersection(END_FLAGS)) < 2
        if not steps.all_truncated:
            steps.done = named.table.done
            job.skip("--done truncated, where two flags tell terminations from time limits")
    if roles.intersection(END_FLAGS) == {"done"} and not job.done:
        other = "truncated" if steps.done == "terminated" else "terminated"
        job.assume(f"an episode flagged as done is {steps.done} (otherwise pass --done {other})")
    if steps.inner_terminations:
        return
    if roles == {"terminated"} and not job.done:
        job.assume(
            f"no key marks time limits, so every end in {named.names['terminated',]} is a termination "
            "(if they are time limits, pass --done truncated)"
        )
    if {"terminated", "truncated"} <= roles and _terminals_mark_the_goal(steps):
        steps.inner_terminations = True
        job.assume(
            "terminals mark steps at the goal, as in D4RL's antmaze: they are kept, and only timeouts end episodes"
        )


def _terminals_mark_the_goal(steps: Steps) -> bool:
    """Antmaze sets `terminals` wherever the sparse reward is earned, in long runs, and does not reset there."""
    if ("reward",) not in steps.fields or steps.lengths is not None:
        return False
    flagged = 0
    repeated = 0
    shifts = {0, 1}  # The rewards are 0 and 1, or -1 and 0.
    terminals = chunks_of(steps.flags["terminated"].array, 1 << 18)
    all_rewards = chunks_of(steps.fields["reward",].array, 1 << 18)
    for flags, rewards in zip(terminals, all_rewards, strict=True):
        shifts = {shift for shift in shifts if np.array_equal(flags, rewards + shift)}
        if not shifts:
            return False
        flagged += int(np.count_nonzero(flags))
        repeated += int(np.count_nonzero(flags[1:] & flags[:-1]))
    return 2 * repeated > flagged and any(chunk.any() for chunk in chunks_of(steps.flags["truncated"].array))


def _unexplained_extras(steps: Steps, named: Named, job: Job) -> dict[str, Array]:
    """Return the extra fields that neither the user nor their own names account for."""
    extras = {}
    for key, column in steps.fields.items():
        name = named.names[key]
        is_known = job.mentions(name) or "success" in name or plain(name) in (*ENVIRONMENTS, *COUNTERS)
        if key[0] not in ROLES and not is_known and is_real(column.array):
            extras[name] = column.array
    return extras


def _likely_roles(steps: Steps, extras: dict[str, Array], named: Named) -> dict[str, str]:
    """Return the extras that behave as a next observation or an end flag would, where the table has none."""
    observations = steps.observations()
    key = min(observations, key=lambda key: row_bytes(observations[key].array))
    observation = observations[key].array
    following = steps.following.get(key)
    likely = {}
    if following is None and len(observations) == 1:
        chained = [name for name, array in extras.items() if suggestions.follows(observation, array)]
        if len(chained) == 1:
            likely["next_observation"] = chained[0]
            following = extras[chained[0]]
    if steps.flags:
        likely |= suggestions.by_names(
            extras, named.names.values(), [role for role in END_FLAGS if role not in steps.flags]
        )
        return likely

    columns = {name: _flags_in(array) for name, array in extras.items()}
    candidates: dict[str, list[str]] = {}
    resets = _resets(observation, following) if any(flags is not None for flags in columns.values()) else None
    for name, flags in columns.items():
        role = None if flags is None else suggestions.flag_role(name, flags, resets)
        if role:
            candidates.setdefault(role, []).append(name)
    return likely | {role: names[0] for role, names in candidates.items() if len(names) == 1}


def _resets(observation: Array, following: Array | None) -> np.ndarray:
    """Flag the steps, among the first, after which the observations show a reset."""
    now = suggestions.head_of(observation)
    if following is None:
        return suggestions.leaps(now)
    jumps = nonzero(following[: len(now) - 1] != now[1:])
    return np.append(jumps, True) if len(now) == observation.shape[0] else jumps


def _flags_in(array: Array) -> np.ndarray | None:
    """Return an array's first rows as booleans, if it is one column with both 0s and 1s and nothing else."""
    if prod(array.shape[1:]) != 1:
        return None
    values = array[: 1 << 20].reshape(-1)
    return values == 1 if np.unique(values).tolist() == [0, 1] else None


def _is_isolated(flags: np.ndarray | None) -> bool:
    """Whether one of the two values is rare and seldom comes twice in a row, as the ends of episodes do."""
    if flags is None:
        return False
    rare = ~flags if flags.mean() > 0.5 else flags
    return bool(rare.mean() <= 1 / 3 and 10 * np.count_nonzero(rare[1:] & rare[:-1]) <= np.count_nonzero(rare))


def _note_flags_at_ends(steps: Steps, extras: dict[str, Array], job: Job) -> None:
    """Beside a single end flag, a column that is set at some of the ends may tell time limits from terminations."""
    end_flags = [column for role, column in steps.flags.items() if role in END_FLAGS]
    if len(end_flags) != 1:
        return
    for name, array in extras.items():
        flags = _flags_in(array)
        if flags is not None and end_flags[0].array[: len(flags)][flags].all():
            job.assume(
                f"{name} is an extra field, though it is set only where episodes end (if it marks time limits, pass "
                f"{map_option('truncated', 'KEY')} with its name for KEY)"
            )


def _note_unexplained_flags(extras: dict[str, Array], job: Job) -> None:
    names = [name for name, array in extras.items() if _flags_in(array) is not None]
    if names:
        job.assume(f"the 0s and 1s in {', '.join(names[:6])} are extra fields (to end episodes, pass --map done=KEY)")
