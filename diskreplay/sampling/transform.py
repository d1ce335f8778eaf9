"""What a built-in transform is. A user's is any callable from batch to batch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.draw.items import Items
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.fill.batch_spec import BatchSpec
from diskreplay.sampling.fill.plan import Arrays, Plan
from diskreplay.sampling.fill.shape import Shape
from diskreplay.store.schema import NO_REWARD
from diskreplay.store.view import View
from diskreplay.tree import Key, covers, flatten, name_of, nest

Batch = dict[str, Any]
Found = dict[Any, np.ndarray]


@dataclass
class Setup:
    """What a transform learns of its sampler."""

    sources: list[View]
    pad: bool
    shape: Shape
    read_observations: Callable[[Pool, Items, Shape], Arrays]
    observation_keys: list[str] = field(default_factory=lambda: ["observation", "next_observation"])
    """The keys that hold observations, with those that the transforms so far have added."""


class Transform:
    """A transform that draws on its sampler: on its random state, which resumes exactly, or on its stores."""

    adds: tuple[str, ...] = ()
    """The keys that it adds to a batch, which `fields` and `lengths` may therefore name."""
    reads_stored_values = False
    """Whether it puts stored values into the batch, which would undo an earlier change for some rows only."""
    reads_neighbours = False
    """Whether it looks at other steps of an item's episode."""

    @property
    def title(self) -> str:
        """What messages call it."""
        return type(self).__name__

    def start(self, setup: Setup) -> "Transform":
        """Refuse settings that do not fit the sampler, and return the transform that it is to use."""
        return self

    def check(self, blank: Batch) -> Batch:
        """Refuse batches with these keys, dtypes and shapes of a step, or return the like of what they become."""
        return blank

    def gather(self, plan: Plan, rng: np.random.Generator) -> Found:
        """Read more for the items that `plan` has just read, while the store holds still. Give a row for each."""
        return {}

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        """Transform a batch, given what `gather` found for all its rows. By default that is added to it."""
        return {**batch, **found}


def check_all(transforms: Iterable[Any], spec: BatchSpec | None) -> None:
    """Refuse built-in transforms that are out of order, or do not fit the batches. Empty stores have no `spec`."""
    blank = None if spec is None else _blank(spec)
    changed_by = None
    for transform in transforms:
        if not isinstance(transform, Transform):
            blank = None  # there is no telling what a user's transform makes of it
            changed_by = changed_by or "a function"
            continue
        name = transform.title
        if transform.reads_stored_values and changed_by:
            raise InvalidInput(
                f"{name} comes after {changed_by}, and would mix stored values with changed ones. Put it first."
            )
        if not (transform.adds or transform.reads_stored_values):
            changed_by = name
        if blank is not None:
            blank = transform.check(blank)


def _blank(spec: BatchSpec) -> Batch:
    """A batch of one step of zeros. Whatever is not stored stands as a float."""
    batch = {}
    for key in spec.keys:
        row = spec.stored.get(("observation", *key[1:]) if key[0] == "next_observation" else key, NO_REWARD)
        batch[key] = np.zeros((1, *row.shape), row.dtype)
    return nest(batch)


def arrays_named(batch: Batch, name: str) -> dict[Key, Any]:
    """The arrays of a batch that "observation" or "observation/pixels" stands for. There may be none."""
    root = next((root for root in batch if covers(root, name)), None)
    if root is None:
        return {}
    return {key: values for key, values in flatten(batch[root], (root,)).items() if covers(name, name_of(key))}


def with_next(name: str) -> list[str]:
    """A name, and if it is an observation's, that of the next observation too."""
    return [name, f"next_{name}"] if covers("observation", name) else [name]


def replaced(batch: Batch, arrays: Mapping[Key, Any]) -> Batch:
    """Return a batch with these arrays in place of its own, and leave the given one as it is."""
    old = flatten({root: batch[root] for root in {str(key[0]) for key in arrays}})
    return {**batch, **nest({**old, **arrays})}


def absent(transform: Transform, name: str, batch: Batch) -> str:
    return (
        f"{type(transform).__name__} needs {name}, and the batch has: {', '.join(map(str, batch))}. "
        "Check the name, and that the sampler's `fields` has it."
    )
