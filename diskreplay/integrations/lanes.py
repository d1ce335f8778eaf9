"""Keeps apart the episodes of several recorders that write through one store handle."""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from diskreplay.block import Info
from diskreplay.store.store import Store
from diskreplay.tree import flatten, nest

_HELD: WeakKeyDictionary[Store, WeakSet["Lanes"]] = WeakKeyDictionary()


class Lanes:
    """Rows of `add_batch` that no other recorder has. The first lone env gets the stream of `add`, which is quicker.

    They are free again once this object is dropped.
    """

    def __init__(self, store: Store, expert: bool, envs: int | None = None):
        self._store, self._expert = store, expert
        with store._handle.lock:
            held = _HELD.setdefault(store, WeakSet())
            self._solo: bool = envs is None and not any(other._solo and other._expert == expert for other in held)
            start, count = 0, 0 if self._solo else envs or 1
            for taken in sorted((other._rows for other in held), key=lambda rows: rows.start):
                if start + count > taken.start:
                    start = max(start, taken.stop)
            self._rows: range = range(start, start + count)
            held.add(self)

    def add(self, step: dict[str, Any], info: Info | None) -> None:
        """Append the step of a lone env. `step` holds arguments of `Store.add`."""
        if self._solo:
            self._store.add(**step, expert=self._expert, info=info)
        else:
            rows = nest({key: np.asarray(value)[None] for key, value in flatten(step).items()})
            self.add_batch(rows | {"mask": np.ones(1, bool)}, [info] if info else None)

    def add_batch(self, steps: dict[str, Any], infos: list[Info | None] | None) -> None:
        """Append a step for each env. `steps` holds arguments of `Store.add_batch`, with `mask`."""
        if start := self._rows.start:
            steps = nest({key: _shifted(np.asarray(rows), start) for key, rows in flatten(steps).items()})
            infos = infos and [None] * start + infos
        self._store.add_batch(**steps, expert=self._expert, info=infos)

    def cut(self, envs: np.ndarray | slice = slice(None)) -> None:
        """End these envs' open episodes, and no one else's."""
        if not self._solo:
            self._store.cut(np.asarray(self._rows)[envs])
            return
        with self._store._handle.lock:
            self._store._handle.writing().streams[self._expert].single.step = 0


def _shifted(rows: np.ndarray, start: int) -> np.ndarray:
    shifted = np.zeros((start + len(rows), *rows.shape[1:]), rows.dtype)
    shifted[start:] = rows
    return shifted
