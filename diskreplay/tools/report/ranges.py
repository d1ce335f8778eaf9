"""Find the range of each dimension of each field, from all steps or from a bounded sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from diskreplay.block import End
from diskreplay.sampling.sampler import Sampler
from diskreplay.store.view import View
from diskreplay.tools.flags.reading import BATCH_BYTES, Rows, blocks_of, real, step_bytes
from diskreplay.tools.pictures import is_camera
from diskreplay.tree import Key, flatten, name_of

READ_BYTES = 128 << 20
"""The most step data that one pass reads: fields up to this size are read whole."""
SAMPLED_STEPS = 10_000
MAX_DIMENSIONS = 4096
"""Fields with more elements are summarised as one dimension, as images are."""


@dataclass
class Ranges:
    """Running statistics of a field's finite values, for each dimension."""

    labels: list[str]
    low: np.ndarray
    high: np.ndarray
    total: np.ndarray
    count: np.ndarray
    nans: int = 0
    infinities: int = 0
    sampled: int = 0
    """How many random steps were read, or 0 if every step was."""

    @classmethod
    def empty(cls, shape: tuple[int, ...], is_image: bool) -> "Ranges":
        if is_image or not 1 < prod(shape) <= MAX_DIMENSIONS:
            labels = ["all"]
        else:
            labels = [str(list(index)) for index in np.ndindex(shape)]
        size = len(labels)
        return cls(labels, np.full(size, np.inf), np.full(size, -np.inf), np.zeros(size), np.zeros(size))

    @property
    def constant(self) -> list[str]:
        """The labels of the dimensions that have one value."""
        return [self.labels[dimension] for dimension in np.flatnonzero(self.low == self.high)]

    def add(self, rows: np.ndarray) -> None:
        rows = real(rows).reshape(-1, len(self.labels))
        self.count += len(rows)
        if rows.dtype.kind == "f" and not np.isfinite(rows).all():
            self.nans += int(np.isnan(rows).sum())
            self.infinities += int(np.isinf(rows).sum())
            rows = np.where(np.isfinite(rows), rows, np.nan)
            self.count -= np.isnan(rows).sum(0)
        self.total += np.nansum(rows, 0, np.float64)
        self.low = np.fmin(self.low, np.fmin.reduce(rows))
        self.high = np.fmax(self.high, np.fmax.reduce(rows))


def field_ranges(view: View, ids: np.ndarray) -> dict[Key, Ranges]:
    """Read the episodes `ids` of `view`, or if they are too many a sample of it.

    Images are read in a pass of their own, so that they do not use up the reading of the small fields.
    """
    fields = {key: field for key, field in view.fields.items() if field.dtype != object}  # text has no range
    images = [key for key, field in fields.items() if is_camera(key, field)]
    ranges = {key: Ranges.empty(field.shape, key in images) for key, field in fields.items()}
    others = [key for key in fields if key not in images]
    for keys in filter(None, (others, images)):
        read_whole = len(view) * step_bytes(view, keys) <= READ_BYTES
        for rows in _every_row(view, ids, keys) if read_whole else _random_rows(view, keys):
            for key in keys:
                ranges[key].add(rows[key])
                if not read_whole:
                    ranges[key].sampled += len(rows[key])
    return ranges


def _every_row(view: View, ids: np.ndarray, keys: list[Key]) -> Iterator[Rows]:
    """Yield every stored row once: no stand-in for an unknown final observation, no repeat where blocks meet."""
    for _, block in blocks_of(view, ids, keys):
        closing_rows = np.cumsum(block.lengths + 1) - 1
        repeats = closing_rows[~block.final | (block.ends == End.OPEN)]
        yield {
            key: np.delete(rows, repeats, 0) if key[0] == "observation" else rows for key, rows in block.data.items()
        }


def _random_rows(view: View, keys: list[Key]) -> Iterator[Rows]:
    width = step_bytes(view, keys)
    batch_size = min(max(1, BATCH_BYTES // width), SAMPLED_STEPS)
    batches = min(SAMPLED_STEPS // batch_size, READ_BYTES // (batch_size * width))
    sampler = Sampler(view, batch_size=batch_size, seed=0, fields=list(map(name_of, keys)))
    for _ in range(max(1, batches)):
        yield flatten(sampler.sample())
