"""Choose episodes from the index alone. `chosen`, and what each function returns, are sorted positions."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, NotEnoughData, OutOfRange, UnknownKey
from diskreplay.store.view import View, handle_of

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}

Index = Mapping[str, np.ndarray]
"""Columns of `View.episodes`, all read at one moment."""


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
    """Choose the episodes whose columns lie within `bounds` and hold one of `values` (a value or a list of them)."""
    keep = np.ones(len(index["id"]), bool)
    for name, (low, high) in bounds.items():
        if low is not None:
            keep &= index[name] >= low
        if high is not None:
            keep &= index[name] <= high
    for name, wanted in values.items():
        keep &= _is_one_of(index[name], name, [wanted] if np.isscalar(wanted) else wanted)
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
    ranking = np.argsort(-index["return"][chosen], kind="stable")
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


def balance(chosen: np.ndarray, index: Index, share: float, rng: np.random.Generator) -> np.ndarray:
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


def _by_segment(chosen: np.ndarray, index: Index) -> tuple[np.ndarray, np.ndarray]:
    is_expert = index["expert"][chosen]
    return chosen[is_expert], chosen[~is_expert]
