"""Statistics of a field, from blocks of one store or of several with a weight each."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import portions
from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.store.schema import holds_strings
from diskreplay.tree import Key, depth_of, nest

_ELEMENTS = 1 << 19
"""How much of a block is widened to float64 at a time: images grow eightfold."""
SAMPLE_BYTES = 128 << 20
"""Quantiles are exact for an array up to this size, and else come from a random sample of it."""


class Moments(NamedTuple):
    """Each but `weight` has a value for each element of a row."""

    weight: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        values = rows.astype(np.float64)
        return cls(np.array(float(len(rows))), values.mean(0), values.var(0), values.min(0), values.max(0))

    def merged(self, other: "Moments") -> "Moments":
        """Merging means and variances stays exact where a sum of squares does not. An element may weigh nothing."""
        weight = self.weight + other.weight
        share = other.weight / np.where(weight > 0, weight, 1)
        gap = other.mean - self.mean
        variance = self.variance * (1 - share) + other.variance * share + gap * gap * share * (1 - share)
        low = np.minimum(self.low, other.low)
        high = np.maximum(self.high, other.high)
        return Moments(weight, self.mean + gap * share, variance, low, high)

    def placed(self, order: np.ndarray) -> "Moments":
        """Lengthen a vector with elements that weigh nothing, and then take its elements in this order."""
        weights = np.broadcast_to(self.weight, self.mean.shape)
        columns = zip((weights, *self[1:]), (0, 0, 0, np.inf, -np.inf), strict=True)
        return Moments(*(np.pad(own, (0, len(order) - len(own)), constant_values=fill)[order] for own, fill in columns))


class Summary:
    """One array of one store: its moments and, for quantiles, its rows or an even sample of them."""

    def __init__(self, keeps_rows: bool):
        self.moments: Moments | None = None
        self.rows: list[np.ndarray] = []
        self.order: np.ndarray | None = None
        """In a mix: the index that puts a vector's elements, once padded, in the order of the others."""
        self._chance = float(keeps_rows)
        self._kept_bytes = 0
        self._rng = np.random.default_rng(0)

    def add(self, rows: np.ndarray) -> None:
        at_once = max(_ELEMENTS // rows[0].size, 8)
        with np.errstate(all="ignore"):
            for own in map(Moments.of, portions(rows, at_once)):
                self.moments = own if self.moments is None else self.moments.merged(own)
        if self._chance:
            self.rows.append(self._thinned(rows, self._chance))
            self._kept_bytes += self.rows[-1].nbytes
        if self._kept_bytes > SAMPLE_BYTES:
            self._chance /= 2
            self.rows = [self._thinned(kept, 0.5) for kept in self.rows]
            self._kept_bytes = sum(kept.nbytes for kept in self.rows)

    def _thinned(self, rows: np.ndarray, chance: float) -> np.ndarray:
        return rows[self._rng.random(len(rows)) < chance]


def as_quantiles(quantiles: Any) -> np.ndarray | None:
    if quantiles is None:
        return None
    array = np.asarray(quantiles)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size:
        raise InvalidType(f"quantiles is {quantiles!r}. Give numbers from 0 to 1, such as (0.01, 0.99).")
    if not ((array >= 0) & (array <= 1)).all():
        raise InvalidInput(f"quantiles is {quantiles!r}. Give numbers from 0 to 1, and not percentages.")
    return array.astype(np.float64)


def measurable(name: str, dtypes: Mapping[Key, np.dtype]) -> list[Key]:
    """Which arrays of a field have statistics. Text is left out of a dict, but in a tuple that would move the rest."""
    keys = [key for key, dtype in dtypes.items() if not holds_strings(dtype) or int in map(type, key)]
    if not keys or any(dtypes[key].kind not in "biuf" for key in keys):
        raise InvalidType(f"{name} is complex or text, so it has no statistics. Name a field of real numbers.")
    return keys


def statistics(
    name: str, sources: Iterable[tuple[dict[Key, Summary], float]], quantiles: np.ndarray | None
) -> dict[str, Any]:
    """Return what `stats` gives for the field `name`, from each source's summaries and its weight."""
    by_key: dict[Key, list[tuple[Summary, float]]] = {}
    for summaries, weight in sources:
        for key, summary in summaries.items():
            by_key.setdefault(key[depth_of(name, key) :], []).append((summary, weight))

    with np.errstate(all="ignore"):
        results = {key: _of_array(weighted, quantiles) for key, weighted in by_key.items()}
    names = next(iter(results.values()))
    return {statistic: nest({key: own[statistic] for key, own in results.items()}) for statistic in names}


def _of_array(weighted: Sequence[tuple[Summary, float]], quantiles: np.ndarray | None) -> dict[str, np.ndarray]:
    parts = [summary.moments._replace(weight=np.array(weight)) for summary, weight in weighted if summary.moments]
    shape = max(part.mean.shape for part in parts)
    size = max([int(np.prod(shape)), *(len(summary.order) for summary, _ in weighted if summary.order is not None)])
    orders = [np.arange(size) if summary.order is None else summary.order for summary, _ in weighted]
    if len(shape) == 1:
        shape = (size,)
        parts = [part.placed(order) for part, order in zip(parts, orders, strict=True)]
    total = parts[0]
    for part in parts[1:]:
        total = total.merged(part)

    result = {"mean": total.mean, "std": np.sqrt(total.variance), "min": total.low, "max": total.high}
    if quantiles is not None:
        samples = [(np.concatenate(summary.rows), weight) for summary, weight in weighted]
        result["quantiles"] = _quantiles(samples, orders, quantiles, shape)
    return {statistic: np.asarray(values) for statistic, values in result.items()}


def _quantiles(
    samples: list[tuple[np.ndarray, float]], orders: list[np.ndarray], quantiles: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    tables = [
        (rows.reshape(len(rows), -1), weight, order) for (rows, weight), order in zip(samples, orders, strict=True)
    ]
    found = np.full((quantiles.size, int(np.prod(shape))), np.nan)
    at_once = max(_ELEMENTS // sum(len(table) for table, _, _ in tables), 1)
    holds = np.array([order < table.shape[1] for table, _, order in tables])  # padding is no part of a source
    changes = np.flatnonzero(np.diff(holds).any(0)) + 1
    for start, stop in pairwise([0, *changes.tolist(), holds.shape[1]]):
        holders = list(compress(tables, holds[:, start]))
        for first in range(start, stop, at_once) if holders else ():
            elements = slice(first, min(first + at_once, stop))
            weights = np.concatenate([np.full(len(table), weight / len(table)) for table, weight, _ in holders])
            values = np.concatenate([table[:, order[elements]] for table, _, order in holders], dtype=np.float64)
            found[:, elements] = _weighted_quantiles(values, weights, quantiles.reshape(-1))
    return found.reshape(quantiles.shape + shape)


def _weighted_quantiles(values: np.ndarray, weights: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Each value stands at the middle of its weight. Between them it interpolates, as NumPy does."""
    if (weights == weights[0]).all():
        return np.quantile(values, quantiles, axis=0)
    found = np.empty((len(quantiles), values.shape[1]))
    for element, column in enumerate(values.T):
        order = column.argsort()
        middles = weights[order].cumsum() - weights[order] / 2
        found[:, element] = np.interp(middles[0] + quantiles * (middles[-1] - middles[0]), middles, column[order])
    return np.where(np.isnan(values).any(0), np.nan, found)
