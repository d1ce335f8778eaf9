"""How many rows of a batch each pool gives: exactly where that divides the batch, and else right over time."""

import math
from collections.abc import Sequence
from functools import lru_cache

from diskreplay.errors import NotEnoughData
from diskreplay.sampling import checks

Rates = tuple[float, ...]
"""For each pool, the rows that it gives to a batch on average."""

_ROUNDING = 1e-9


@lru_cache(256)
def rates_of(size: int, weights: tuple[float, ...], expert_ratio: float | None, offers: tuple[bool, ...]) -> Rates:
    """There is a pool for each source or, with a ratio, each source's expert pool and then its online one."""
    checks.weights(weights, len(offers) if expert_ratio is None else len(offers) // 2)
    if expert_ratio is None:
        return tuple(_in_proportion(size, _offered(weights, offers)))

    expert_weights = _offered(weights, offers[::2])
    online_weights = _offered(weights, offers[1::2])
    if expert_ratio and not any(expert_weights):
        raise NotEnoughData(
            f"expert_ratio is {expert_ratio:g}, but there are no expert steps to sample (with shard: for this rank). "
            "Add or import some as expert, or leave expert_ratio out."
        )
    expert_rows = _tidy(size * expert_ratio)
    if not any(online_weights):
        expert_rows = size
    elif expert_rows >= 1:
        expert_rows = int(expert_rows)
    experts = _in_proportion(expert_rows, expert_weights)
    online = _in_proportion(size - expert_rows, online_weights)
    return tuple(_interleaved(experts, online))


@lru_cache(256)
def whole_counts(rates: Rates) -> tuple[int, ...] | None:
    """The counts of every batch, if they are the same each time."""
    return tuple(map(int, rates)) if all(rate % 1 == 0 for rate in rates) else None


class Dealer:
    """Turns rates into the counts of one batch after another, and carries the remainders over."""

    def __init__(self, split: bool):
        self._split = split
        """Whether each source has an expert pool and an online one."""
        self.owed: dict[str, list[float]] = {}
        """For each division of the batch, how many rows each party has had too few of."""

    def deal(self, rates: Rates) -> Sequence[int]:
        counts = whole_counts(rates)
        if counts is not None:
            return counts
        if not self._split:
            return self._round("sources", rates)

        expert_rates = rates[::2]
        online_rates = rates[1::2]
        expert_rows, online_rows = self._round("segments", [_tidy(sum(expert_rates)), _tidy(sum(online_rates))])
        experts = self._round("experts", _in_proportion(expert_rows, expert_rates))

        # Where it always leaves room for a source's expert rows, the source's total is what gets rounded.
        totals = [_tidy(expert + online) for expert, online in zip(expert_rates, online_rates, strict=True)]
        if all(int(total) >= math.ceil(expert) for total, expert in zip(totals, expert_rates, strict=True)):
            online = [total - expert for total, expert in zip(self._round("sources", totals), experts, strict=True)]
        else:
            online = self._round("online", _in_proportion(online_rows, online_rates))
        return _interleaved(experts, online)

    def _round(self, division: str, rates: Sequence[float]) -> list[int]:
        """Round each rate down, and give the rows that are left to those who are owed the most."""
        owed = self.owed.setdefault(division, [0.0] * len(rates))
        counts = [int(rate) for rate in rates]
        fractional = [party for party, rate in enumerate(rates) if rate % 1]
        for party in fractional:
            owed[party] += rates[party] % 1
        fractional.sort(key=lambda party: -owed[party])
        for party in fractional[: round(sum(rates)) - sum(counts)]:
            counts[party] += 1
            owed[party] -= 1
        return counts


def _in_proportion(rows: float, weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [_tidy(rows * weight / total) if total else 0.0 for weight in weights]


def _tidy(rate: float) -> float:
    """Undo the rounding of floats, by which 0.7 of 10 rows would not be a whole number."""
    return float(round(rate)) if abs(rate - round(rate)) < _ROUNDING else rate


def _offered(weights: Sequence[float], offers: Sequence[bool]) -> list[float]:
    return [weight if offered else 0.0 for weight, offered in zip(weights, offers, strict=True)]


def _interleaved(experts: list, online: list) -> list:
    return [value for pair in zip(experts, online, strict=True) for value in pair]
