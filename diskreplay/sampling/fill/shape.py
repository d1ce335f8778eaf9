"""What a shape must say: which steps anchor an item, and which rows around its anchor an item holds."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.draw.items import ItemRule
from diskreplay.tree import covers

Columns = slice | int | np.ndarray
"""Some of an item's rows, as positions in its shape's `offsets`. A single number gives the field no axis for them."""


class Shape(ABC):
    """Only `offsets` is required. A batch then has `(items, rows, ...)` for each field.

    Rows outside the anchor's episode repeat its edge. So list `mask` in `required_keys`, which says where that is so.
    A `rule` with a `lag` of the last offset keeps the rows that are drawn from running past the end.
    """

    default_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that a batch has by default besides the stored fields, the flags and where its rows are from."""
    marks_padding: ClassVar[bool] = False
    """Whether batches have `is_pad`, for each key that `columns` names."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is only cached."""
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    @property
    @abstractmethod
    def offsets(self) -> np.ndarray:
        """How far from the anchor each of an item's rows lies. They rise, and one of them is 0."""

    def check_offsets(self) -> None:
        """The kernels rely on what `offsets` promises, and would otherwise read other episodes' rows."""
        offsets = self.offsets
        is_array = isinstance(offsets, np.ndarray) and offsets.dtype == np.int64 and offsets.ndim == 1
        if not (is_array and 0 in offsets and (np.diff(offsets) > 0).all()):
            raise InvalidInput(
                f"the offsets of {type(self).__name__} are {offsets!r}. Give a rising array of int64 that includes 0."
            )

    @property
    def own_column(self) -> int:
        """The position of the anchor among the rows."""
        return int(self.offsets.searchsorted(0))

    @property
    def rule(self) -> ItemRule:
        """Which steps anchor an item."""
        return ItemRule()

    @property
    def required_keys(self) -> tuple[str, ...]:
        """The keys that a batch has whatever `fields` says."""
        return ()

    @property
    def usual_columns(self) -> Columns:
        """The rows that a field has unless `columns` names it."""
        return slice(None)

    def columns(self) -> dict[str, Columns]:
        """The fields that hold other rows than that, by name. A longer name overrides a shorter one."""
        return {}

    def columns_of(self, name: str) -> np.ndarray:
        """The positions of the rows that the array with this name holds. It has no axis if the array gets none."""
        named = {given: columns for given, columns in self.columns().items() if covers(given, name)}
        return np.asarray(np.arange(len(self.offsets))[named[max(named, key=len)] if named else self.usual_columns])

    def fitted(self, longest: int) -> "Shape":
        """For whole episodes: the shape of a batch whose longest has so many steps."""
        return self

    # The rest is for a shape whose item is one transition, with one value for each flag.

    @property
    def discounts(self) -> np.ndarray:
        """The discount after each number of steps that it may sum, from one on. Any other shape has none."""
        return np.zeros(0)

    @cached_property
    def is_transition(self) -> bool:
        return len(self.discounts) > 0

    @property
    def changes_rewards(self) -> bool:
        """Whether rewards go through `sum_rewards`."""
        return False

    def sum_rewards(self, rewards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Turn rewards, which are (items, steps, ...), into one for each item: that of its first `counts`."""
        raise NotImplementedError

    def stacks_last(self, name: str) -> bool:
        """Whether the array of an observation with this name has its frames on the last axis."""
        return False
