"""What a built-in transform is. A user's is any callable from batch to batch."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.sampling.draw.items import Items
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.fill.batch_spec import BatchSpec
from diskreplay.sampling.fill.plan import Plan
from diskreplay.sampling.fill.shape import Shape
from diskreplay.storage.manifest import Field
from diskreplay.store.schema import NO_REWARD
from diskreplay.store.view import View
from diskreplay.tree import Key, covers, flatten, name_of, nest

Batch = dict[str, Any]
Found = dict[Any, np.ndarray]


@dataclass
class Setup:
    """What a transform learns of its sampler."""

    fields: Callable[[], list[Mapping[Key, Field]]]
    """Gives each source's fields, under the keys that batches know them by."""
    sources: list[View]
    pad: bool
    shape: Shape
    read_observations: Callable[[Pool, Items, Shape], Batch]
    asked: tuple[str, ...] | None
    """The sampler's `fields`."""
    goals: list[str] = field(default_factory=list)
    """The keys under which the transforms so far have added observations."""
    is_for_one_source: bool = False
    """Whether it is among the transforms of a `Source`, whose rows are not yet padded."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """For the transforms of one `Source`: its `rename`."""


class Transform:
    """A transform that draws on its sampler: on its random state, which resumes exactly, or on its stores."""

    adds: tuple[str, ...] = ()
    """The keys that it adds to a batch, which `fields` and `lengths` may therefore name."""
    reads_stored_values = False
    """Whether it puts stored values into the batch, which would undo an earlier change for some rows only."""
    reads_neighbours = False
    """Whether it looks at other steps of an item's episode."""
    changes: tuple[str, ...] | None = None
    """The names whose values it puts on another scale, if it changes nothing else."""
    needs: tuple[str, ...] = ()
    """Other names, whose values those depend on."""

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


class Pipeline:
    """The transforms of a sampler, or of one of its sources, once they have started."""

    def __init__(self, transforms: Iterable[Any], setup: Setup):
        self.transforms = [own.start(setup) if isinstance(own, Transform) else own for own in transforms]
        self.built_in = [own for own in self.transforms if isinstance(own, Transform)]
        self._gathering = sorted(enumerate(self.built_in), key=lambda numbered: not numbered[1].reads_stored_values)
        self._takes_rng = list(map(_takes_rng, self.transforms))

    def gather(self, plan: Plan, rng: np.random.Generator) -> list[Found]:
        """Those that read stored values go first, since a sum of rewards has to know of new goals."""
        found: list[Found] = [{}] * len(self.built_in)
        for position, transform in self._gathering:
            found[position] = transform.gather(plan, rng)
        return found

    def apply(self, batch: Batch, found: list[Found], rng: np.random.Generator) -> Batch:
        found_by_each = iter(found)
        for transform, takes_rng in zip(self.transforms, self._takes_rng, strict=True):
            if isinstance(transform, Transform):
                batch = transform.apply(batch, next(found_by_each), rng)
            else:
                batch = transform(batch, rng=rng) if takes_rng else transform(batch)
            if batch is None:
                raise InvalidType(f"the transform {transform!r} returned None. Have it return the batch.")
        return batch


def _takes_rng(transform: Any) -> bool:
    """One that `functools.partial` has already given a generator keeps its own."""
    with suppress(TypeError, ValueError):  # some callables have no signature
        parameter = inspect.signature(transform).parameters.get("rng")
        return parameter is not None and parameter.default in (parameter.empty, None)
    return False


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
        if transform.changes or not (transform.adds or transform.reads_stored_values):
            changed_by = name
        if blank is not None:
            blank = transform.check(blank)


def _blank(spec: BatchSpec) -> Batch:
    """A batch of one step of zeros. Whatever is not stored stands as a float."""
    batch = {}
    rows = {name: spec.stored[key] for key, names in spec.reads.items() for name in names}
    for key in spec.keys:
        row = rows.get(key, NO_REWARD)
        batch[key] = np.zeros((1, *row.shape), row.dtype)
    return nest(batch)


def arrays_named(batch: Batch, name: str) -> dict[Key, Any]:
    """The arrays of a batch that "observation" or "observation/pixels" stands for. There may be none."""
    root = next((root for root in batch if covers(root, name)), None)
    if root is None:
        return {}
    return {key: values for key, values in flatten(batch[root], (root,)).items() if covers(name, name_of(key))}


def with_next(name: str, batch: Batch, fields: Callable[[], list[Mapping[Key, Field]]]) -> list[str]:
    """A field's name, and that of its next values if the batch has them. An extra stored as `next_NAME` is none."""
    root = f"next_{name.split('/')[0]}"
    if root not in batch or (root != "next_observation" and any(key[0] == root for own in fields() for key in own)):
        return [name]
    return [name, f"next_{name}"]


def in_goals(name: str, goals: Iterable[str]) -> list[str]:
    """The names that a part of the observation has in these goals. Any other field has none."""
    return [goal + name.removeprefix("observation") for goal in goals if covers("observation", name)]


def replaced(batch: Batch, arrays: Mapping[Key, Any]) -> Batch:
    """Return a batch with these arrays in place of its own, and leave the given one as it is."""
    old = flatten({root: batch[root] for root in {str(key[0]) for key in arrays}})
    return {**batch, **nest({**old, **arrays})}


def absent(transform: Transform, name: str, batch: Batch) -> str:
    return (
        f"{type(transform).__name__} needs {name}, and the batch has: {', '.join(map(str, batch))}. "
        "Check the name, and that the sampler's `fields` has it."
    )
