"""Find the steps after which an environment was reset, from how far each observation is from what was to be expected.

The change of the observation is fitted linearly from the observation and the action. A reset changes most of its values
at once, where a collision or an angle that wraps round changes a few, so a step is judged by its median error.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod

import numpy as np

from diskreplay.block import ranges
from diskreplay.formats.arrays.lazy import BLOCK_BYTES, Array, is_real, row_bytes
from diskreplay.formats.arrays.media import Decoded, Footage
from diskreplay.tree import Key

MIN_STEPS = 16
_GAP = 8
"""Resets are cut at if the least of them is this many times as surprising as any other step."""
_MAX_VALUES = 32
"""So many of a vector's values are looked at, evenly spread."""
_MAX_PIXELS = 1024
_FITTED_STEPS = 2048


def telling_parts(observations: Mapping[Key, Array]) -> list[Key]:
    """Return the vectors in an observation, or else its smallest image, unless that would have to be decoded."""
    parts = {key: array for key, array in observations.items() if is_real(array) and row_bytes(array)}
    vectors = [key for key, array in parts.items() if prod(array.shape[1:]) <= _MAX_PIXELS]
    images = [key for key, array in parts.items() if not isinstance(array, Footage | Decoded)]
    return vectors or sorted(images, key=lambda key: row_bytes(parts[key]))[:1]


def sample_rows(arrays: Iterable[Array], most: int) -> int:
    return min(most, BLOCK_BYTES // max(1, sum(map(row_bytes, arrays))))


def as_matrix(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Return a row of floats for each step."""
    flat = [part.reshape(len(part), -1) for part in parts]
    width = sum(part.shape[1] for part in flat)
    most = _MAX_PIXELS if flat[0].shape[1] > _MAX_PIXELS else _MAX_VALUES
    spread = [part[:, :: -(-width // most)] for part in flat]
    with np.errstate(over="ignore"):
        return np.hstack(spread, dtype=np.float32) if len(flat) > 1 else spread[0].astype(np.float32, copy=False)


class Dynamics:
    """What usually follows an observation and an action. It is fitted to the rows that are flagged as `usual`."""

    def __init__(self, now: np.ndarray, action: np.ndarray, then: np.ndarray, usual: np.ndarray):
        self._is_image = now.shape[1] > 8 * _MAX_VALUES
        rows = np.flatnonzero(usual)
        rows = rows[np.random.default_rng(0).permutation(len(rows))[:_FITTED_STEPS]]
        with np.errstate(all="ignore"):
            all_changes = np.nan_to_num(then - now, posinf=0, neginf=0)
            typical = np.sqrt(np.einsum("ij,ij->j", all_changes, all_changes, dtype=float) / len(now))
            changes = all_changes[rows].astype(float)
            inputs = np.nan_to_num(np.hstack([now[rows], action[rows]]), posinf=0, neginf=0).astype(float)
            self._moves = (typical > 0) & np.isfinite(typical)
            self._weights = np.zeros((inputs.shape[1], now.shape[1]))
            self._offset = np.median(changes, axis=0)
            errors = changes - self._offset
            can_fit = not self._is_image and len(rows) >= 8 * (inputs.shape[1] + 1)
            for _ in range(3 if can_fit else 0):  # Each round leaves out the worst tenth, which has the resets.
                size = np.abs(errors[:, self._moves] / typical[self._moves]).sum(axis=1)
                kept = size <= np.quantile(size, 0.9)
                self._fit(inputs[kept], changes[kept])
                errors = changes - _product(inputs, self._weights) - self._offset
            usual_error = np.quantile(np.abs(errors), 0.8, axis=0) + 0.02 * typical
            self._pixel_error = usual_error.mean()
            self._scale = np.where(self._moves, 1 / usual_error, 0).astype(np.float32)
            self._weights = self._weights.astype(np.float32)

    def _fit(self, inputs: np.ndarray, changes: np.ndarray) -> None:
        centre, spread = inputs.mean(axis=0), inputs.std(axis=0)
        spread[spread == 0] = np.inf
        scaled = (inputs - centre) / spread
        # The small ridge keeps inputs that are nearly alike from getting huge weights.
        products = np.einsum("ij,ik->jk", scaled, scaled) + 1e-5 * len(scaled) * np.eye(len(centre))
        self._weights = np.linalg.solve(products, np.einsum("ij,ik->jk", scaled, changes)) / spread[:, None]
        self._offset = changes.mean(axis=0) - centre @ self._weights

    def errors(self, now: np.ndarray, action: np.ndarray, then: np.ndarray) -> np.ndarray:
        """Return the error of each value that ever changes, as a multiple of its usual one. An image has one a step."""
        with np.errstate(all="ignore"):
            errors = then - now
            if self._is_image:
                return np.abs(errors).mean(axis=1, keepdims=True) / self._pixel_error
            errors -= _product(now, self._weights[: now.shape[1]])
            errors -= _product(action, self._weights[now.shape[1] :])
            errors -= self._offset.astype(np.float32)
            errors *= self._scale
        return errors

    def surprise(self, now: np.ndarray, action: np.ndarray, then: np.ndarray, floor: float = 0) -> np.ndarray:
        """Return each step's median error. One that cannot reach `floor` may be given as 0."""
        errors = self.errors(now, action, then)
        moves = np.ones(1, bool) if self._is_image else self._moves
        count = int(np.count_nonzero(moves))
        found = np.zeros(len(now))
        if count:
            rows = np.flatnonzero(np.einsum("ij,ij->i", errors, errors) >= floor**2)
            found[rows] = np.sort(np.abs(errors[rows][:, moves]), axis=1)[:, count // 2 - (count == 2)]
        return found


def _product(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply a few rows at a time. For more, BLAS starts threads, which spin while the store is written."""
    whole = len(rows) - len(rows) % 64
    result = np.empty((len(rows), weights.shape[1]), np.result_type(rows, weights))
    batches = whole // 64, 64
    np.matmul(rows[:whole].reshape(*batches, len(weights)), weights, result[:whole].reshape(*batches, result.shape[1]))
    result[whole:] = rows[whole:] @ weights
    return result


def stand_out(surprise: np.ndarray, rows: np.ndarray, usual: np.ndarray) -> bool:
    """Whether nearly all of these steps are more surprising than nearly all the usual ones, and most far more."""
    if not len(rows):
        return False
    if len(rows) < 3:
        return bool(surprise[rows].min() > max(4, 2 * surprise[usual].max()))
    surprise = np.nan_to_num(surprise, posinf=0)
    typical, high = np.quantile(surprise[usual], [0.5, 0.9])
    return bool(np.mean(surprise[rows] > high) >= 0.8 and np.median(surprise[rows]) > max(4, 4 * typical, 2 * high))


@dataclass
class Resets:
    """Where a table's episodes end: at each step that is at least so surprising, and after `period` steps at most."""

    dynamics: Dynamics
    parts: list[Key]
    threshold: float
    period: int = 0
    is_regular: bool = True
    """No episode so far has been shorter than the period."""
    _elapsed: dict[int, int] = field(default_factory=lambda: {0: 0})
    """For the first step of each range, how many steps of its episode came before it."""

    def after(self, observed: Mapping[Key, np.ndarray], actions: list[np.ndarray], start: int) -> np.ndarray:
        """Flag the resets among the steps from `start` on. There is one more observation, except at the table's end."""
        count = len(actions[0])
        known = min(count, len(observed[self.parts[0]]) - 1)
        found = np.zeros(count, bool)
        if known:
            rows = as_matrix(observed[key][: known + 1] for key in self.parts)
            action = as_matrix(part[:known] for part in actions)
            for first in range(0, known, _FITTED_STEPS):  # Slices that fit in the processor's cache are quicker.
                part = slice(first, min(first + _FITTED_STEPS, known))
                surprise = self.dynamics.surprise(rows[part], action[part], rows[1:][part], self.threshold)
                found[part] = surprise >= self.threshold
        if self.period:
            firsts = np.append(-self._elapsed[start], np.flatnonzero(found) + 1)
            lengths = np.diff(firsts, append=count)
            whole = lengths // self.period
            found[np.repeat(firsts, whole) + self.period * ranges(np.ones_like(whole), whole) - 1] = True
            self._elapsed[start + count] = int(lengths[-1] % self.period)
            self.is_regular &= not (lengths[:-1] % self.period).any()
        return found


def find(observed: Mapping[Key, np.ndarray], actions: list[np.ndarray]) -> Resets | None:
    """Return how to tell a table's resets, if its first rows show them clearly."""
    rows = as_matrix(observed.values())
    now, then = rows[:-1], rows[1:]
    action = as_matrix(part[: len(now)] for part in actions)
    has_moved = (now != then).any(axis=1)  # Beside a robot at rest, any motion would stand out.
    if np.count_nonzero(has_moved) < MIN_STEPS:
        return None
    dynamics = Dynamics(now, action, then, has_moved)
    surprise = np.nan_to_num(dynamics.surprise(now, action, then), posinf=0)
    ranked = np.sort(surprise[has_moved])[::-1][: np.count_nonzero(has_moved) // 4 + 1] + 1
    gaps = ranked[:-1] / ranked[1:]
    count = int(np.flatnonzero(gaps >= _GAP)[-1]) + 1 if gaps.max() >= _GAP else 0
    threshold = float(np.sqrt(ranked[count - 1] * ranked[count])) - 1 if count else np.inf
    is_reset = surprise >= threshold

    period = _period(surprise, has_moved)
    on_period = np.arange(1, len(now) + 1) % max(period, 1) == 0
    if period and not is_reset[~on_period].any():
        at_ends = np.median(surprise[on_period])
        others = surprise[~on_period]
        if 4 * np.count_nonzero(others > at_ends) <= np.count_nonzero(on_period):
            return Resets(dynamics, list(observed), max(3 * others.max(), min(threshold, at_ends / 4)), period)
    is_isolated = 4 * np.count_nonzero(is_reset[1:] & is_reset[:-1]) <= count
    if not is_reset[2:].any() or not is_isolated or (count < 5 and not _are_leaps(then - now, is_reset, has_moved)):
        return None
    return Resets(dynamics, list(observed), threshold)


def _are_leaps(changes: np.ndarray, is_reset: np.ndarray, has_moved: np.ndarray) -> bool:
    """Whether most values change more at these steps than at others. A collision surprises too, but goes nowhere."""
    usual = np.quantile(np.abs(changes[has_moved & ~is_reset][:_FITTED_STEPS]), 0.9, axis=0)
    at_resets = np.median(np.abs(changes[is_reset]), axis=0)
    return bool(np.count_nonzero(at_resets > 1.5 * usual) > np.count_nonzero(usual + at_resets) / 2)


def _period(surprise: np.ndarray, has_moved: np.ndarray) -> int:
    """Return the length of the episodes, if at least four of one length show. Otherwise return 0."""
    order = np.argsort(-surprise)
    candidates = set()
    for count in (3, 8, 32, 128, 512, 2048):
        distances = np.diff(np.sort(order[:count]), prepend=-1)
        candidates |= {int(np.bincount(distances).argmax()), int(np.gcd.reduce(distances))}
    for period in sorted(candidates):
        rows = np.arange(period - 1, len(surprise), period)
        usual = has_moved.copy()
        usual[rows] = False
        if period >= 5 and len(rows) >= 3 and usual.sum() >= 2 * len(rows) and stand_out(surprise, rows, usual):
            return period
    return 0
