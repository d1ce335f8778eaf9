"""How many rows of a batch each source, and each segment, gives."""

from collections.abc import Iterable, Sequence
from typing import Any

from diskreplay.errors import InvalidInput, InvalidType, NotEnoughData
from diskreplay.sampling import checks
from diskreplay.store.view import View


class Mix:
    """Several stores or views, each with a weight, as one source.

    The weights become exact counts in every batch, and an empty source yields its share to the others. Batches gain
    `source`, the position in this list, and their ids stay distinct across stores.
    """

    def __init__(self, sources: Iterable[tuple[View, float]]):
        pairs: list[Any] = list(sources) if isinstance(sources, Iterable) else [sources]
        if not all(isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], View) for pair in pairs):
            raise InvalidType("Mix takes pairs of a store or view and its weight, as in Mix([(a, 0.7), (b, 0.3)]).")
        self.sources: list[View] = [source for source, _ in pairs]
        self.weights = [checks.real("a weight of Mix", weight, 0) for _, weight in pairs]
        if not any(self.weights):
            raise InvalidInput("Mix has no source with a positive weight. Give it one.")


def quotas(size: int, weights: Sequence[float], expert_ratio: float | None, available: Sequence[int]) -> list[int]:
    """Split a batch among pools: one for each source or, with a ratio, each source's expert and then its online one."""
    if expert_ratio is None:
        return apportion(size, _offered(weights, available))
    experts, others = _offered(weights, available[::2]), _offered(weights, available[1::2])
    if expert_ratio and not any(experts):
        raise NotEnoughData(
            f"expert_ratio is {expert_ratio:g}, but there are no expert steps to sample (with shard: for this rank). "
            "Add or import some as expert, or leave expert_ratio out."
        )
    share = int(size * expert_ratio) if any(others) else size
    first, second = apportion(share, experts), apportion(size - share, others)
    if experts == others:  # so that each source's total is exact too
        rest = [total - count for total, count in zip(apportion(size, others), first, strict=True)]
        second = rest if min(rest) >= 0 else second
    return [count for pair in zip(first, second, strict=True) for count in pair]


def apportion(size: int, weights: list[float]) -> list[int]:
    """Whole numbers in proportion to `weights`; what is left over goes to the largest remainders."""
    if not (total := sum(weights)):
        return [0] * len(weights)
    shares = [size * weight / total for weight in weights]
    counts = [int(share) for share in shares]
    for position in sorted(range(len(counts)), key=lambda n: counts[n] - shares[n])[: size - sum(counts)]:
        counts[position] += 1
    return counts


def _offered(weights: Sequence[float], available: Sequence[int]) -> list[float]:
    return [weight if count else 0.0 for weight, count in zip(weights, available, strict=True)]
