"""What one item of a batch is: which rows around its anchor it holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.sampling import checks
from diskreplay.sampling.draw.items import WHOLE_EPISODES, ItemRule
from diskreplay.sampling.fill.kernels import discounted_sums
from diskreplay.sampling.fill.shape import Columns, Shape
from diskreplay.tree import covers

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class Transitions(Shape):
    """Single steps, or `n_step` of them summed.

    `reward` is the discounted sum. `discount` is `gamma` to the number of steps really summed, or 0 after a
    termination, so a target is always `reward + discount * value(next_observation)`. `next_observation` and the flags
    are those of the last step summed.

    Args:
        n_step: The most steps to sum. A sum stops early at a termination or at the episode's end.
        gamma: The discount of one step.
        frame_stack: Above 1, both observations are stacks of so many frames, oldest first, which repeat the episode's
            first visible frame. A dict such as `{"observation/pixels": 3}` stacks just those fields.
        stack_axis: 1 puts the stack's axis after the batch axis, and -1 puts it last.
        reward: A function that maps an array of stored rewards, element by element, before they are summed.

    Example:
        ```python
        dr.Sampler(store, 32, shape=dr.Transitions(n_step=3, frame_stack=4, reward=np.sign))
        ```
    """

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int | Mapping[str, int] = field(default=1, hash=False)
    stack_axis: int = 1
    reward: Callable[[np.ndarray], Any] | None = None

    default_keys = ("next_observation", "discount")

    def __post_init__(self) -> None:
        checks.whole("n_step", self.n_step, 1)
        checks.real("gamma", self.gamma, 0, 1)
        if isinstance(self.frame_stack, Mapping):
            object.__setattr__(self, "frame_stack", checks.by_field("frame_stack", self.frame_stack))
        for name, depth in self.stacks.items():
            checks.whole("frame_stack", depth, 1)
            if not covers("observation", name):
                raise InvalidInput(f"frame_stack names {name!r}. Only observations stack; use Windows for the rest.")
        if self.stack_axis not in (1, -1):
            raise InvalidInput(f"stack_axis is {self.stack_axis!r}. Give 1 (after the batch axis) or -1 (last).")
        if self.reward is not None and not callable(self.reward):
            raise InvalidType(f"reward is {self.reward!r}. Give a function of an array of rewards, such as np.sign.")

    @property
    def stacks(self) -> Mapping[str, int]:
        """How many frames are stacked, by the name of a field."""
        return self.frame_stack if isinstance(self.frame_stack, Mapping) else {"observation": self.frame_stack}

    def is_stacked(self, name: str) -> bool:
        """Whether the array of an observation with this name gains an axis."""
        covering = [given for given in self.stacks if covers(given, name)]
        return bool(covering) and self.stacks[max(covering, key=len)] > 1

    def stacks_last(self, name: str) -> bool:
        return self.stack_axis == -1 and self.is_stacked(name)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.arange(1 - int(max(self.stacks.values(), default=1)), int(self.n_step))

    @property
    def usual_columns(self) -> Columns:
        return self.own_column

    def columns(self) -> dict[str, Columns]:
        own = self.own_column
        stacks = self.stacks.items() if own else ()
        return {name: own if depth == 1 else slice(own + 1 - int(depth), own + 1) for name, depth in stacks}

    @property
    def discounts(self) -> np.ndarray:
        return self.gamma ** np.arange(1.0, self.n_step + 1)

    @property
    def changes_rewards(self) -> bool:
        return self.n_step > 1 or self.reward is not None

    def sum_rewards(self, rewards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        items, steps, *element_shape = rewards.shape
        if self.reward is not None:
            rewards = self._mapped(rewards if steps > 1 else rewards[:, 0])
        dtype = rewards.dtype if rewards.dtype == _FLOAT32 else _FLOAT64  # the two that the loop is compiled for
        elements = np.ascontiguousarray(rewards, dtype).reshape(items, steps, prod(element_shape))
        sums = np.empty((items, *element_shape), dtype)
        discounted_sums(elements, counts, float(self.gamma), sums.ravel())
        return sums if dtype is rewards.dtype else sums.astype(rewards.dtype)

    def _mapped(self, rewards: np.ndarray) -> np.ndarray:
        """Pass rewards through the `reward` function, keeping their dtype."""
        assert self.reward is not None
        mapped = np.asarray(self.reward(rewards))
        if mapped.shape != rewards.shape or mapped.dtype.kind not in "biuf":
            raise InvalidInput(
                f"the reward function returned {mapped.dtype} {mapped.shape} for rewards of shape {rewards.shape}. "
                "Have it return one number for each."
            )
        return mapped.astype(rewards.dtype, copy=False)


@dataclass(frozen=True)
class Windows(Shape):
    """`length` consecutive steps of one episode, as `(batch, length, ...)`.

    In an episode of T steps a window starts from `-pad_before` to `T - length + pad_after`. Padding repeats the edge
    row, and `mask` is true on real rows. `next_observation` comes only when the sampler's `fields` names it.

    `id` and `weight` have one value for a whole window. Its id is that of the step `pad_before` rows into it. Where
    that row is padding, the id is the episode's last step's, and `Sampler.get` gives the earliest window with that id.
    Name `row_id` in `fields` for each row's own id, as `Store.update` takes them. It is -1 where a row is no step.

    Args:
        length: The number of rows.
        pad_before: How many rows a window may start before its episode does.
        pad_after: How many rows it may run past the episode's end.
        lengths: Read only so many leading rows of a field, as in `{"observation": 2}`.
        stride: Start a window only at every so many steps of an episode, counted from `-pad_before`.
        rows: Read only these rows of a field, as in `{"observation": [0, 5, 10]}`.
        across: Run on into the next episode of the same env. The final observation of an episode that terminated or
            was truncated is then a row of its own, where all else that is stored is zero and the flags are false.
            Batches gain `is_last`, which marks that row, and `is_first`, which marks an episode's first step. Row
            `pad_before` is always a step. A window never joins two envs or crosses a gap: a cut, an episode that is
            deleted or not in the view, or trimmed steps. Episodes that were added whole belong to no env.

    Example:
        ```python
        dr.Sampler(store, 64, shape=dr.Windows(16, pad_before=1, pad_after=7, lengths={"observation": 2}))
        ```
    """

    length: int
    pad_before: int = 0
    pad_after: int = 0
    lengths: Mapping[str, int] | None = field(default=None, hash=False)
    stride: int = field(default=1, kw_only=True)
    rows: Mapping[str, Sequence[int]] | None = field(default=None, hash=False, kw_only=True)
    across: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        checks.whole("length", self.length, 1)
        checks.whole("pad_before", self.pad_before, 0, self.length - 1)
        checks.whole("pad_after", self.pad_after, 0, self.length - 1)
        checks.whole("stride", self.stride, 1, WHOLE_EPISODES - 1)
        checks.instance("across", self.across, bool, "True")
        lengths = checks.by_field("lengths", self.lengths)
        for name, length in lengths.items():
            checks.whole(f"lengths[{name!r}]", length, 1, self.length)
        for name, rows in checks.by_field("rows", self.rows).items():
            if name in lengths:
                raise InvalidInput(f"both lengths and rows name {name!r}. Keep one of them.")
            if np.ndim(rows) != 1 or not len(rows):
                raise InvalidType(f"rows[{name!r}] is {rows!r}. Give a list of rows of the window, such as [0, 5].")
            for row in rows:
                checks.whole(f"a row of rows[{name!r}]", row, 0, self.length - 1)

    @property
    def rule(self) -> ItemRule:
        lag = int(self.length) - 1 - int(self.pad_before) - int(self.pad_after)
        if self.across:
            lag = max(lag, 0)
        return ItemRule(lag, int(self.stride), length=int(self.length), across=self.across)

    @property
    def required_keys(self) -> tuple[str, ...]:
        return ("mask", "is_first", "is_last") if self.across else ("mask",)

    def columns(self) -> dict[str, Columns]:
        leading = {name: slice(length) for name, length in checks.by_field("lengths", self.lengths).items()}
        return {**leading, **{name: np.array(rows) for name, rows in checks.by_field("rows", self.rows).items()}}

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.arange(int(self.length)) - int(self.pad_before)


@dataclass(frozen=True)
class Episodes(Shape):
    """Whole episodes, as `(batch, steps, ...)`, padded to the batch's longest.

    Padding repeats the last row, and `mask` is true on real rows. Every episode is equally likely, and its `id` is that
    of its first step. One that is still being recorded comes as far as it has got. One whose start a ring has evicted
    is no longer whole, and is not drawn. `next_observation` comes only when the sampler's `fields` names it.

    Args:
        max_length: Give only so many leading steps of a longer episode.
    """

    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None:
            checks.whole("max_length", self.max_length, 1)

    @property
    def rule(self) -> ItemRule:
        return ItemRule(stride=WHOLE_EPISODES)

    @property
    def required_keys(self) -> tuple[str, ...]:
        return ("mask",)

    @property
    def offsets(self) -> np.ndarray:
        return np.arange(1 if self.max_length == 1 else 2)  # each batch is read in the shape that `fitted` gives

    def fitted(self, longest: int) -> Shape:
        return Windows(min(longest, self.max_length or longest))


@dataclass(frozen=True)
class Offsets(Shape):
    """Single steps, in which some fields hold other steps of the episode too: chunks of actions, and histories.

    Every step is an item. A field that is named gains an axis, with a row for each of its offsets. Outside the episode
    the edge row repeats, and `is_pad`, which is nested like the batch, is true. `next_observation` comes only when
    `fields` names it.

    Args:
        steps: For each field or group of fields, how far from the item's own step its rows lie.

    Example:
        ```python
        dr.Dataset(store, shape=dr.Offsets({"action": range(50), "observation/images": [-1, 0]}))
        ```
    """

    steps: Mapping[str, Sequence[int]] = field(hash=False)

    marks_padding = True

    def __post_init__(self) -> None:
        steps = {}
        for name, given in checks.by_field("Offsets", self.steps).items():
            if np.ndim(given) != 1 or not len(given):
                raise InvalidType(f"Offsets has {given!r} for {name}. Give a list of steps, such as [-1, 0].")
            limit = WHOLE_EPISODES - 1
            steps[name] = tuple(checks.whole(f"an offset of {name}", offset, -limit, limit) for offset in given)
        object.__setattr__(self, "steps", steps)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.unique([0, *(offset for own in self.steps.values() for offset in own)])

    @property
    def usual_columns(self) -> Columns:
        return self.own_column

    def columns(self) -> dict[str, Columns]:
        return {name: self.offsets.searchsorted(own) for name, own in self.steps.items()}
