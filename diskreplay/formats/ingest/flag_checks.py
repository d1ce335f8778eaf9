"""Test a table's end flags against where its observations jump, and mend the reading where that settles it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import prod
from typing import cast

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, Lazy, ascending, is_real, nonzero, window
from diskreplay.formats.ingest import resets, row_timing
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.episode_ends import jumps
from diskreplay.formats.ingest.key_roles import ENDING, map_option
from diskreplay.formats.ingest.table import Job
from diskreplay.tree import Key

_SAMPLE_ROWS = 8192
_SAMPLE_TABLES = 256
_KEEP = "(to take the rows as they are, pass --layout aligned)"

Mend = Callable[[Named, Job], Iterator[Named]]


def checked(tables: Iterator[Named], job: Job) -> Iterator[Named]:
    """Pass on the parts of one table, such as its environments, which are judged together and mended alike."""
    first: list[Named] = []
    rows = 0
    for named in tables:
        first.append(named)
        rows += sum(named.first("action").shape[:1])
        if rows >= _SAMPLE_ROWS or len(first) == _SAMPLE_TABLES:
            break
    sampled = [named for named in first if _can_be_checked(named)]
    inverted = _inverted_flag(_Sample(sampled), job) if sampled else None
    mend = _mend_for(_Sample([_with_meaning(named, inverted) for named in sampled]), job) if sampled else None
    for named in chain(first, tables):
        named = _with_meaning(named, inverted)
        yield from mend(named, job) if mend and _can_be_checked(named) else [named]


def _flags(named: Named) -> dict[str, Array]:
    return {role: named.arrays[role,] for role in ENDING if (role,) in named.arrays}


def _can_be_checked(named: Named) -> bool:
    """Whether it has flags, and a row a step in all that the checks read."""
    rows = named.first("action").shape[:1]
    flags = _flags(named).values()
    if not flags or rows in ((), (0,)) or any(prod(flag.shape[1:]) != 1 for flag in flags):
        return False
    observations = named.under("observation")
    following = named.under("next_observation")
    shapes = {key[1:]: array.shape for key, array in observations.items()}
    if following and shapes != {key[1:]: array.shape for key, array in following.items()}:
        return False
    parts = [observations[key] for key in resets.telling_parts(observations)]
    arrays = [*flags, *parts, *following.values(), *named.under("action").values(), *named.under("reward").values()]
    return bool(parts) and all(is_real(array) and array.shape[:1] == rows for array in arrays)


class _Sample:
    """The first rows of some tables, one after another. Only the flags are read until more is asked for."""

    def __init__(self, tables: list[Named]):
        self.named = tables[0]
        self.parts = resets.telling_parts(self.named.under("observation"))
        self.has_following = bool(self.named.under("next_observation"))
        self._heads: list[tuple[Named, int]] = []
        room = max(2, resets.sample_rows((self.named.arrays[key] for key in self.parts), _SAMPLE_ROWS))
        for named in tables:
            if room:
                self._heads.append((named, min(room, named.first("action").shape[0])))
                room -= self._heads[-1][1]
        self.flags = {role: nonzero(self._read((role,))) for role in _flags(self.named)}
        self.goes_on = np.concatenate([np.arange(rows) < rows - 1 for _, rows in self._heads])
        """Flags the rows that another of their table follows."""
        self.ends = np.logical_or.reduce([flags ^ (role == "not_done") for role, flags in self.flags.items()])

    def _read(self, key: Key) -> np.ndarray:
        return np.concatenate([named.arrays[key][:rows] for named, rows in self._heads])

    @cached_property
    def _observed(self) -> list[np.ndarray]:
        return [self._read(key) for key in self.parts]

    @cached_property
    def _following(self) -> list[np.ndarray]:
        if not self.has_following:
            return [np.roll(rows, -1, axis=0) for rows in self._observed]
        return [self._read(("next_observation", *key[1:])) for key in self.parts]

    @cached_property
    def chains(self) -> np.ndarray:
        """Flags the steps whose next observation is the following row's."""
        observed = dict(zip(self.parts, self._observed, strict=True))
        return ~jumps(observed, dict(zip(self.parts, self._following, strict=True))) & self.goes_on

    @cached_property
    def has_moved(self) -> np.ndarray:
        return np.logical_or.reduce([nonzero(a != b) for a, b in zip(self._observed, self._following, strict=True)])

    @cached_property
    def rewarded(self) -> np.ndarray:
        return nonzero(self._read(("reward",))) if ("reward",) in self.named.arrays else np.zeros_like(self.ends)

    def reset_test(self, ends: np.ndarray) -> "_ResetTest | None":
        """Return a test of whether some steps are resets, if there are enough others, away from `ends`."""
        usual = ~(ends | np.roll(ends, 1) | np.roll(ends, -1)) & self.goes_on & self.has_moved
        if np.count_nonzero(usual) < resets.MIN_STEPS:
            return None
        now, then = resets.as_matrix(self._observed), resets.as_matrix(self._following)
        action = resets.as_matrix(map(self._read, self.named.under("action")))
        dynamics = resets.Dynamics(now, action, then, usual)
        largest = np.abs(dynamics.errors(now, action, then)).max(axis=1)
        return _ResetTest(dynamics.surprise(now, action, then), largest, usual)


@dataclass
class _ResetTest:
    """At rows that the flags single out, a jump in only a few of the values is telling too."""

    median_error: np.ndarray
    largest_error: np.ndarray
    usual: np.ndarray

    def __call__(self, rows: np.ndarray) -> bool:
        return any(resets.stand_out(errors, rows, self.usual) for errors in (self.median_error, self.largest_error))

    def outweigh(self, rows: np.ndarray, others: np.ndarray) -> bool:
        """Whether these steps are resets, and the others are far less like them."""
        return self(rows) and np.median(self.largest_error[rows]) > 4 * np.quantile(self.largest_error[others], 0.75)


def _inverted_flag(sample: _Sample, job: Job) -> str | None:
    """Return the role of a flag that says the opposite of its name, as a `dones` that holds 1 - done does."""
    named = sample.named
    for role, values in sample.flags.items():
        name = named.names[role,]
        says_end = values ^ (role == "not_done")
        opposite = "done" if role == "not_done" else "not_done"
        if says_end.mean() <= 0.5 or role == "truncated" or job.mentions(name) or opposite in sample.flags:
            continue
        if named.table.lists_episodes or named.table.inner_terminations:
            if not np.array_equal(says_end, _not_last(sample)) or len(says_end) < 5:
                continue
            is_inverted = True
        elif "truncated" in sample.flags and ("reward",) in named.arrays and len(set(sample.rewarded ^ values)) == 1:
            continue  # Antmaze flags every step at its goal.
        elif sample.has_following:
            joined = sample.chains & sample.has_moved
            if says_end[joined].sum() <= max(1, joined.sum() / 2):
                continue
            is_inverted = bool(says_end[joined].all() and not says_end.all())
            if not is_inverted and len(says_end) < resets.MIN_STEPS:
                continue
        elif len(says_end) < resets.MIN_STEPS or says_end.mean() < 0.75:
            continue
        else:
            are_resets = sample.reset_test(~says_end)
            is_inverted = bool(are_resets and are_resets(np.flatnonzero(~says_end & sample.goes_on)))
        if not is_inverted:
            raise InvalidInput(
                f"{name} would end an episode at {says_end.sum():,} of the first {len(says_end):,} steps, and the "
                f"observations do not bear that out. If it means the opposite, pass {map_option(opposite, name)}. If "
                f"it is right, pass {map_option(role, name)}."
            )
        job.show(f"{name} is {int(role == 'not_done')} where episodes end, and {int(role != 'not_done')} elsewhere")
        job.assume(f"{name} means {opposite} (otherwise pass {map_option(role, name)})")
        job.chose(map_option(opposite, name))
        return role
    return None


def _not_last(sample: _Sample) -> np.ndarray:
    """Flag the steps that are not the last of an episode which the table lists."""
    lengths = sample.named.table.lengths
    steps = np.arange(1, len(sample.goes_on) + 1)
    return sample.goes_on if lengths is None else ~np.isin(steps, np.cumsum(lengths))


def _with_meaning(named: Named, inverted: str | None) -> Named:
    if inverted is None:
        return named
    renamed: dict[Key, Key] = {(inverted,): ("done" if inverted == "not_done" else "not_done",)}
    arrays = {renamed.get(key, key): array for key, array in named.arrays.items()}
    return Named(named.table, arrays, {renamed.get(key, key): name for key, name in named.names.items()})


def _mend_for(sample: _Sample, job: Job) -> Mend | None:
    """Return what the tables need. With too few ends to show that, they go by the earlier files with their keys."""
    if job.alignment == "aligned" or job.episode_length:
        return None
    keys = frozenset(sample.named.table.arrays)
    ends = np.flatnonzero(sample.ends & sample.goes_on)
    mend = None
    if 0 < len(ends) <= len(sample.ends) / 2:
        mend = _by_next_observations(sample, ends, job) if sample.has_following else _by_leaps(sample, ends, job)
    if mend or len(ends) >= 3:
        job.findings[keys] = mend
    return cast(Mend | None, job.findings.get(keys))


def _by_next_observations(sample: _Sample, ends: np.ndarray, job: Job) -> Mend | None:
    chained = ends[sample.chains[ends]]
    if not len(chained):
        job.show("the next observations jump at every flagged end that was sampled")
        return None
    is_listed = sample.named.table.lists_episodes
    inner = ends[(ends > 0) & sample.goes_on[ends - 1]]
    if not is_listed and len(inner) > 1 and len(chained) == len(ends) and not sample.chains[inner - 1].any():
        return _shifted_flags
    are_resets = sample.reset_test(sample.ends)
    if are_resets and are_resets(chained):
        return _without_final_observations
    if are_resets and not is_listed and are_resets(chained + 1) and not sample.rewarded[chained + 1].any():
        return _without_reset_rows if len(chained) == len(ends) else None
    return None


def _by_leaps(sample: _Sample, ends: np.ndarray, job: Job) -> Mend | None:
    inner = ends[(ends > 0) & sample.goes_on[ends - 1] & sample.goes_on[ends + 1]]
    are_resets = sample.reset_test(sample.ends) if len(inner) and not sample.named.table.lists_episodes else None
    if are_resets is None:
        return None
    if are_resets.outweigh(inner - 1, inner):
        return _shifted_flags
    if are_resets(inner):
        job.show("the observations jump after the flagged ends")
        return None
    if not are_resets.outweigh(inner + 1, inner):
        return None
    if sample.rewarded[inner + 1].any():
        raise InvalidInput(
            "its observations jump one row after each flagged end, and that row holds a reward. If the flags are "
            "right, pass --layout aligned. Otherwise move each flag to its episode's last row."
        )
    return _with_final_observations


def _ended(named: Named) -> np.ndarray:
    return np.logical_or.reduce([nonzero(array) ^ (role == "not_done") for role, array in _flags(named).items()])


def _shifted_flags(named: Named, job: Job) -> Iterator[Named]:
    """CleanRL and others save beside each observation whether the step before it ended an episode."""
    job.show("the observations jump just before each flagged row")
    job.assume(f"an end flag stands one row after its episode's last step {_KEEP}")

    def shifted(array: Array, fill: bool) -> Array:
        def read(start: int, stop: int) -> np.ndarray:
            rows = array[start + 1 : stop + 1]
            return np.concatenate([rows, np.full((stop - start - len(rows), *array.shape[1:]), fill, array.dtype)])

        return Lazy(array.shape, array.dtype, read)

    flags: dict[Key, Array] = {(role,): shifted(array, role == "not_done") for role, array in _flags(named).items()}
    yield replace(named, arrays=named.arrays | flags)


def _without_final_observations(named: Named, job: Job) -> Iterator[Named]:
    """An environment that resets itself returns the next episode's first observation in place of the final one."""
    job.show("at a flagged end, the next observation is far from the step's own, and is the following row's")
    job.assume(f"such a next observation is the next episode's first, so the final one is unknown {_KEEP}")
    yield replace(named, table=replace(named.table, ends_in_resets=True))


def _without_reset_rows(named: Named, job: Job) -> Iterator[Named]:
    """A Gymnasium vector environment spends the step after an end on the reset, and ignores its action."""
    job.show("the row after each flagged end has no reward, and leads from the final observation to a new one")
    job.skip(f"the row after each end, in which the environment was only reset {_KEEP}")
    is_step = np.append(True, ~_ended(named)[:-1])
    yield _with_rows(named, lambda array: ascending(array, np.flatnonzero(is_step)))


def _with_final_observations(named: Named, job: Job) -> Iterator[Named]:
    """Without next observations, the row of such a reset is where the final observation is."""
    job.show(f"the observations jump one row after each flagged end, and that row has no reward {_KEEP}")
    is_final = np.append(False, _ended(named)[:-1])
    stop = int(np.flatnonzero(is_final)[-1]) + 1 if is_final.any() else 0
    if stop:
        finished = _with_rows(named, lambda array: window(array, 0, stop))
        yield row_timing.with_final_rows(finished, is_final[:stop], "aligned", job)
    if stop < len(is_final):
        yield _with_rows(named, lambda array: window(array, stop, len(is_final)))


def _with_rows(named: Named, view: Callable[[Array], Array]) -> Named:
    rows = named.first("action").shape[:1]
    views = {key: view(array) for key, array in named.arrays.items() if array.shape[:1] == rows}
    return replace(named, arrays=named.arrays | views)
