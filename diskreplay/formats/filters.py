"""Choose episodes from the index alone, for `resample`, `export` and `edit`.

`chosen`, and what the functions here return, are sorted positions.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, NotEnoughData, OutOfRange, UnknownKey
from diskreplay.store.lost_heads import EVICTED_STEPS
from diskreplay.store.view import View, handle_of
from diskreplay.text import counted

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}

Index = Mapping[str, np.ndarray]
"""Columns of `View.episodes`, all read at one moment."""


@dataclass(frozen=True)
class Filters:
    """The options that choose episodes. `resample` describes them."""

    min_return: float | None = None
    max_return: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    where: Mapping[str, Any] | None = None
    drop: Collection[int] = ()
    drop_ids: Collection[int] = ()
    top: float | None = None
    fraction: float | None = None
    count: int | None = None
    expert_share: float | None = None
    balance: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, share in (("top", self.top), ("fraction", self.fraction)):
            if share is not None and not 0 < share <= 1:
                raise InvalidInput(f"{name} cannot be {share}. Give a share above 0 and at most 1.")
        if self.expert_share is not None and not 0 <= self.expert_share <= 1:
            raise InvalidInput(f"the expert share cannot be {self.expert_share}. Give a share from 0 to 1.")
        check_whole_number("count", self.count, least=1)
        check_whole_number("seed", self.seed, least=0)

    def choose(self, view: View, notes: list[str], held_out: float | None = None) -> list[View]:
        """Return the episodes that pass and then, with `held_out`, that share of them apart."""
        if len(self.drop):
            check_positions_hold(view, "--drop-id (drop_ids=)")
        else:  # positions are those that the caller's handle shows, and a refresh could shift them
            handle_of(view).refresh()
        index = handle_of(view).read(partial(self._read_index, view))
        passing = self._passing(index, view.path, notes)

        # With `balance`, each value's episodes are thinned and split by themselves, so that they stay as many.
        rng = np.random.default_rng(self.seed)
        groups = [passing] if self.balance is None else _by_value(passing, index, self.balance, notes)
        if self.count is not None and self.count % len(groups):
            raise InvalidInput(
                f"{self.balance} has {len(groups):,} values, which cannot share {counted(self.count, 'episode')} "
                f"equally. Give a count that is a multiple of {len(groups):,}."
            )
        groups = [self._thinned(group, index, len(groups), rng) for group in groups]
        if self.balance is not None:
            fewest = min(map(len, groups))
            groups = [draw(group, index, fewest, rng) for group in groups]
            notes.append(f"Each value of {self.balance} has {counted(fewest, 'episode')}.")
        if self.expert_share is not None:
            chosen = np.concatenate(groups)
            reached = np.average(index["expert"][chosen], weights=index["length"][chosen])
            notes.append(f"With whole episodes, {reached:.1%} of the chosen steps are expert.")

        parts = [(group,) if held_out is None else split(group, index, held_out, rng) for group in groups]
        return [view.select_ids(index["id"][np.sort(np.concatenate(side))]) for side in zip(*parts, strict=True)]

    @property
    def _needs_returns(self) -> bool:
        return (self.min_return, self.max_return, self.top) != (None, None, None)

    def _read_index(self, view: View) -> Index:
        """The return of an episode that is not all there is masked: a few steps could pass for the best."""
        names = {"id", "length", "expert", *(self.where or ()), *([] if self.balance is None else [self.balance])}
        check_columns(view, names)
        index = view.episodes.columns(names | {"return", "end"} if self._needs_returns else names)
        if self._needs_returns:
            # Whoever chooses cut episodes by their end knows that they are.
            unfinished = ["open"] if "end" in (self.where or ()) else ["open", "cut"]
            lacks_start = (view.episodes.evicted_steps() > 0) | view.episodes.has(EVICTED_STEPS)
            is_partial = lacks_start | np.isin(index["end"], unfinished)
            index["return"] = np.ma.masked_array(index["return"], is_partial)
        return index

    def _passing(self, index: Index, path: Path, notes: list[str]) -> np.ndarray:
        chosen = matching(index, {"length": (self.min_length, self.max_length)}, self.where or {})
        chosen = without(chosen, index, self.drop, self.drop_ids, path)
        reason = ""
        if self._needs_returns:
            unknown = np.ma.getmaskarray(index["return"])[chosen]
            if unknown.any():
                reason = (
                    f"Left out: {counted(int(unknown.sum()), 'episode')} with no return to go by, since a ring has "
                    "evicted the first steps, the recording was cut, or the last are still to come. To rank cut ones "
                    "too, list the ends to keep: --end cut --end terminated --end truncated (where={'end': [...]}). "
                )
                notes.append(reason.strip())
            within = matching(index, {"return": (self.min_return, self.max_return)}, {})
            chosen = np.intersect1d(chosen[~unknown], within)
        if not len(chosen):
            raise NotEnoughData(
                f"none of the {len(index['id']):,} episodes of {path} passes the filters. {reason}"
                "`diskreplay info --episodes` lists them."
            )
        return chosen

    def _thinned(self, chosen: np.ndarray, index: Index, groups: int, rng: np.random.Generator) -> np.ndarray:
        if self.top is not None:
            chosen = best(chosen, index, self.top)
        if self.fraction is not None:
            chosen = draw(chosen, index, share_of(chosen, self.fraction), rng)
        if self.count is not None:
            if groups > 1 and self.count // groups > len(chosen):
                raise NotEnoughData(
                    f"{self.balance}={index[str(self.balance)][chosen[0]]} has {counted(len(chosen), 'episode')}, and "
                    f"a count of {self.count:,} needs {self.count // groups:,} of each value. Ask for fewer."
                )
            chosen = draw(chosen, index, self.count // groups, rng)
        if self.expert_share is not None:
            chosen = with_expert_share(chosen, index, self.expert_share, rng)
        return chosen


def check_whole_number(name: str, value: Any, least: int) -> None:
    if value is None:
        return
    if not isinstance(value, int | np.integer) or not least <= int(value) < 1 << 62:
        raise InvalidInput(f"{name} cannot be {value}. Give a whole number from {least}.")


def check_columns(view: View, names: Collection[str]) -> None:
    """Refuse a name that is neither a column of the index nor a key of episode info."""
    for name in names:
        if name not in view.episodes:
            raise UnknownKey(f"{view.path} has no episode info {name!r}. Use one of: {', '.join(view.episodes)}.")


def check_positions_hold(view: View, instead: str) -> None:
    """Refuse positions in a full ring that another writer records into: they may have shifted since they were seen."""
    handle = handle_of(view)

    def is_turning() -> bool:
        manifest = handle.rows.manifest
        if not manifest.capacity or handle.rows.count(frozenset({False})) < manifest.capacity:
            return False
        own = handle.writer.draft.parts if handle.writer else {}
        others = [number for number, part in manifest.parts.items() if not part.expert and number not in own]
        return any(map(handle.backend.is_claimed, others))

    if handle.read(is_turning):
        raise InvalidInput(
            f"{view.path} is a full ring that is being recorded, so a position may name another episode by now. "
            f"Give {instead}. `diskreplay info --episodes` lists the ids."
        )


def matching(
    index: Index, bounds: Mapping[str, tuple[float | None, float | None]], values: Mapping[str, Any]
) -> np.ndarray:
    """Choose the episodes whose columns lie within `bounds` and hold one of `values` (a value or a list of them).

    A missing value is none of them.
    """
    keep = np.ones(len(index["id"]), bool)
    for name, (low, high) in bounds.items():
        if low is not None:
            keep &= np.asarray(index[name]) >= low
        if high is not None:
            keep &= np.asarray(index[name]) <= high
    for name, wanted in values.items():
        keep &= ~np.ma.getmaskarray(index[name])
        keep &= _is_one_of(np.asarray(index[name]), name, [wanted] if np.isscalar(wanted) else wanted)
    return np.flatnonzero(keep)


def _is_one_of(column: np.ndarray, name: str, choices: Collection[Any]) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return np.isin(column, [_as_number(column, name, choice) for choice in choices])
    # `np.isin` would pad every text to the length of the longest.
    texts = set(map(str, choices))
    return np.fromiter((text in texts for text in column), bool, len(column))


def _as_number(column: np.ndarray, name: str, value: Any) -> Any:
    """Read `value`, which may be text from a command line, as the column's type."""
    if not isinstance(value, str):
        return value
    try:
        if column.dtype.kind == "b":
            return _TRUTHS[value.lower()]
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    except (KeyError, ValueError):
        kind = "true or false" if column.dtype.kind == "b" else "a number"
        raise InvalidInput(f"episode info {name!r} is {kind}, so it cannot be {value!r}. Give {kind}.") from None


def without(
    chosen: np.ndarray, index: Index, positions: Collection[int], ids: Collection[int], path: Path
) -> np.ndarray:
    """Leave out episodes named by position or by id. Naming one that is not in the store at `path` is an error."""
    count = len(index["id"])
    for position in positions:
        if not -count <= position < count:
            raise OutOfRange(f"{path} has no episode at position {position}. Give positions below {count}.")
    dropped = np.isin(index["id"], [each for each in ids if 0 <= each <= np.iinfo(np.int64).max])
    unknown = set(ids) - set(index["id"][dropped].tolist())
    if unknown:
        raise UnknownKey(f"{path} has no episode with id {min(unknown)}. `info --episodes` lists the ids.")
    dropped[list(positions)] = True
    return chosen[~dropped[chosen]]


def share_of(chosen: np.ndarray, share: float) -> int:
    """Return the nearest whole number of episodes, and at least one."""
    return max(1, int(share * len(chosen) + 0.5))


def best(chosen: np.ndarray, index: Index, share: float) -> np.ndarray:
    """Choose the top share by return. Earlier episodes win ties, and a NaN return comes last."""
    ranking = np.argsort(-np.asarray(index["return"])[chosen], kind="stable")
    return np.sort(chosen[ranking[: share_of(chosen, share)]])


def draw(chosen: np.ndarray, index: Index, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `count` episodes, each equally likely, with expert and online in the proportion they had."""
    if count > len(chosen):
        raise NotEnoughData(f"{count:,} episodes were asked for, out of {len(chosen):,}. Ask for fewer.")
    expert, online = _by_segment(chosen, index)
    expert_count = (count * len(expert) + int(rng.integers(len(chosen)))) // len(chosen)  # rounds up or down by chance
    drawn_expert = rng.choice(expert, expert_count, replace=False)
    drawn_online = rng.choice(online, count - expert_count, replace=False)
    return np.sort(np.concatenate([drawn_expert, drawn_online]))


def split(chosen: np.ndarray, index: Index, share: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Hold out a random `share` of the episodes. Return the rest, then those. Each side gets at least one."""
    if len(chosen) < 2:
        raise NotEnoughData("a split needs two episodes, and one was chosen. Choose more.")
    held_out = draw(chosen, index, min(share_of(chosen, share), len(chosen) - 1), rng)
    return np.setdiff1d(chosen, held_out), held_out


def with_expert_share(chosen: np.ndarray, index: Index, share: float, rng: np.random.Generator) -> np.ndarray:
    """Drop random episodes of the segment that has too many, until about `share` of the steps are expert."""
    expert, online = _by_segment(chosen, index)
    for name, positions, wanted in (("expert", expert, share), ("online", online, 1 - share)):
        if wanted and not len(positions):
            raise InvalidInput(
                f"an expert share of {share:g} needs {name} episodes, and none is among those chosen. "
                "Merge some in, or loosen the filters."
            )
    if share == 1:
        return expert
    if share == 0:
        return online
    lengths = index["length"]
    if lengths[expert].sum() > share * lengths[chosen].sum():
        return _fill_up(online, rng.permutation(expert), lengths, share)
    return _fill_up(expert, rng.permutation(online), lengths, 1 - share)


def _fill_up(scarce: np.ndarray, plentiful: np.ndarray, lengths: np.ndarray, share: float) -> np.ndarray:
    """Keep all of `scarce`, and as many from the start of `plentiful` as come nearest to `share` of the steps."""
    steps = np.cumsum(lengths[plentiful])
    shares = steps / (steps + lengths[scarce].sum())
    count = np.abs(shares - share).argmin() + 1
    return np.sort(np.concatenate([scarce, plentiful[:count]]))


def _by_value(chosen: np.ndarray, index: Index, name: str, notes: list[str]) -> list[np.ndarray]:
    """Group the episodes by their value of a column. Those that have none are left out."""
    labelled = chosen[~np.ma.getmaskarray(index[name])[chosen]]
    if not len(labelled):
        raise NotEnoughData(f"none of the chosen episodes has {name}, so there is nothing to balance. Label them.")
    if len(labelled) < len(chosen):
        notes.append(f"Left out: {counted(len(chosen) - len(labelled), 'episode')} with no {name}.")
    _, group_of, sizes = np.unique(np.asarray(index[name])[labelled], return_inverse=True, return_counts=True)
    return np.split(labelled[np.argsort(group_of, kind="stable")], sizes.cumsum()[:-1])


def _by_segment(chosen: np.ndarray, index: Index) -> tuple[np.ndarray, np.ndarray]:
    is_expert = index["expert"][chosen]
    return chosen[is_expert], chosen[~is_expert]
