"""The statistics that LeRobot normalises by, gathered in bounded memory."""

import numpy as np

_QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
_SAMPLE_VALUES = 2 << 20
"""Quantiles are exact up to this many values of a feature, and beyond it are those of a random sample."""


class Statistics:
    """Gathers the statistics of each element along the last axis of a feature's rows."""

    def __init__(self) -> None:
        self.rows = 0
        self._count = 0
        self._mean = np.zeros(1)
        self._squares = np.zeros(1)
        """The sum of the squared distances from the mean."""
        self._min = np.full(1, np.inf)
        self._max = np.full(1, -np.inf)
        self._sample: list[np.ndarray] = []
        self._sample_size = 0
        self._share = 1.0
        """The fraction of new values that go into the sample."""

    def add(self, rows: np.ndarray) -> None:
        values = rows.reshape(-1, rows.shape[-1] if rows.ndim > 1 else 1).astype(np.float64)
        total = self._count + len(values)
        with np.errstate(all="ignore"):
            mean = values.mean(axis=0)
            shift = mean - self._mean
            squares = np.square(values - mean).sum(axis=0)
            self._squares = self._squares + squares + shift**2 * self._count * len(values) / total
            self._mean = self._mean + shift * len(values) / total
        self._min = np.minimum(self._min, values.min(axis=0))
        self._max = np.maximum(self._max, values.max(axis=0))
        self._count = total
        self.rows += len(rows)
        self._add_to_sample(values)

    def result(self, shape: tuple[int, ...] = (-1,)) -> dict[str, list[float]]:
        with np.errstate(all="ignore"):
            quantiles = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), axis=0)
        found = {"min": self._min, "max": self._max, "mean": self._mean, "std": np.sqrt(self._squares / self._count)}
        found |= dict(zip(_QUANTILES, quantiles, strict=True))
        return {name: values.reshape(shape).tolist() for name, values in found.items()} | {"count": [self.rows]}

    def _add_to_sample(self, values: np.ndarray) -> None:
        self._sample.append(self._thinned(values, self._share))
        self._sample_size += self._sample[-1].size
        while self._sample_size > max(_SAMPLE_VALUES, 100 * values.shape[1]):
            self._sample = [self._thinned(np.concatenate(self._sample), 0.5)]
            self._sample_size = self._sample[0].size
            self._share /= 2

    def _thinned(self, values: np.ndarray, share: float) -> np.ndarray:
        if share == 1:
            return values
        generator = np.random.default_rng([self._count, self._sample_size])
        return values[generator.random(len(values)) < share]
