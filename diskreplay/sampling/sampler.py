"""The sampler: a selector chooses items, a shape says which rows they hold, and transforms change the batch."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from diskreplay.errors import FixedSetting, InvalidInput, InvalidType, NotEnoughData, UnknownKey
from diskreplay.sampling import checks
from diskreplay.sampling.draw.pacing import wait_until
from diskreplay.sampling.draw.selector import Selector
from diskreplay.sampling.engine.arguments import Settings, entropy_of
from diskreplay.sampling.engine.batches import BatchStream
from diskreplay.sampling.fill.shape import Shape
from diskreplay.sampling.mix import Mix
from diskreplay.sampling.prioritized import PriorityState
from diskreplay.sampling.shapes import Transitions
from diskreplay.sampling.transform import Batch, Transform
from diskreplay.sampling.uniform import Uniform
from diskreplay.sampling.workers.assignments import announce
from diskreplay.store.ids import as_ids
from diskreplay.store.image_sizes import ImageSize
from diskreplay.store.schema import holds_strings
from diskreplay.store.view import View, handle_of
from diskreplay.tree import label_of, nest

_SETTINGS = tuple(field.name for field in dataclasses.fields(Settings))


class Sampler:
    """Draws batches, each a dict of fresh NumPy arrays, and follows its stores as they grow and evict.

    Each argument but `seed` is an attribute too. `batch_size`, `prefetch` and the two ratios can be assigned, and hold
    from the next batch on or, with `Epochs`, from the next epoch. A ratio cannot change to or from None. Assigning any
    other setting raises `FixedSetting`.

    A sampler pickles with its state. In a forked or `multiprocessing` child it reseeds its draws and transforms, except
    that `Epochs` keeps its order.

    Args:
        source: A store, a view or a `Mix`.
        batch_size: The number of items in a batch.
        seed: The same seed and the same adds give the same batches, whenever the commits happen.
        expert_ratio: `int(batch_size * expert_ratio)` rows of every batch are expert steps, first in each source. Less
            than one row comes out right over time. While there are no online steps, all rows are expert. With None,
            every item is equally likely.
        select: `Uniform()` (the default), `Epochs()` or `Prioritized()`.
        shape: `Transitions()` (the default), `Windows(length)`, `Offsets(...)` or `Episodes()`.
        fields: Just these keys; the rest is never read. "observation/pixels" and keys of episode info can be named.
            `mask`, `source`, and `weight` with `id`, come with the options that add them.
        transforms: Callables from batch to batch, run in order.
        shard: `(rank, world)`: draw only from this rank's share of the items. With `Uniform` the shares are dealt anew
            whenever the store changes.
        prefetch: Choose this many batches ahead, and have threads fetch and decode their rows meanwhile. New steps
            and priorities then take effect that many batches later.
        replay_ratio: Draw at most so many items for each step that the sources have had added, those already there
            included. A view counts all the steps of its segments. Beyond that, a batch waits for another thread or
            process to add more. Ranks and DataLoader workers share the allowance evenly. A newly assigned ratio holds
            for the steps that arrive from then on.
        image_size: `(height, width)` for every image, or a dict of those by field. Images are resized as they are
            decoded. Pictures are blended bilinearly, and depth and masks take the nearest pixel.
        working_set: For a source that is larger than RAM: draw from about so many of its bytes, in stretches that are
            chosen at random and renewed all the time. Over a long run every item is equally likely, and with `Epochs`
            each comes once. A source that fits is sampled exactly. `Prioritized` refuses it.

    Example:
        ```python
        sampler = dr.Sampler(store, 256, expert_ratio=0.25, shape=dr.Transitions(n_step=3))
        batch = sampler.sample()
        ```
    """

    source: View | Mix
    batch_size: int
    expert_ratio: float | None
    select: Any
    shape: Shape
    fields: tuple[str, ...] | None
    transforms: tuple[Any, ...]
    shard: tuple[int, int] | None
    prefetch: int
    replay_ratio: float | None
    image_size: ImageSize
    working_set: float | None

    def __init__(
        self,
        source: View | Mix,
        batch_size: int,
        *,
        seed: int | None = None,
        expert_ratio: float | None = None,
        select: Selector | None = None,
        shape: Shape | None = None,
        fields: Iterable[str] | None = None,
        transforms: Iterable[Callable[[Batch], Batch] | Transform] | None = None,
        shard: tuple[int, int] | None = None,
        prefetch: int = 0,
        replay_ratio: float | None = None,
        image_size: tuple[int, int] | Mapping[str, Any] | None = None,
        working_set: float | None = None,
    ):
        settings = Settings(
            source=source,
            batch_size=batch_size,
            expert_ratio=expert_ratio,
            select=Uniform() if select is None else select,
            shape=Transitions() if shape is None else shape,
            fields=fields,
            transforms=transforms,
            shard=shard,
            prefetch=prefetch,
            replay_ratio=replay_ratio,
            image_size=image_size,
            working_set=working_set,
        )
        self._start(settings, entropy_of(seed), seeded=seed is not None)

    def sample(self, batch_size: int | None = None, *, batches: int | None = None) -> Batch:
        """Return the next batch. With `Epochs`, one epoch follows another.

        Args:
            batch_size: Another size for this batch alone. `Epochs` has only one size.
            batches: Return so many batches at once, as `(batches, batch_size, ...)`. Each has its own expert rows,
                shares and weights, and is transformed alone. With `Epochs`, short batches are passed over.

        Raises:
            NotEnoughData: There is nothing to draw, or too little for a batch without repeats.
        """
        stream = self._stream
        size = self.batch_size if batch_size is None else checks.whole("batch_size", batch_size, 1)
        if stream.epochs and size != self.batch_size:
            raise InvalidInput("an epoch is cut into batches of one size. Make another sampler for another size.")
        stream.resumed = False
        if batches is not None:
            return stream.next_batches(size, checks.whole("batches", batches, 1))

        batch = stream.next_batch(size)
        if batch is None and stream.epochs:
            stream.epochs.restart()
            batch = stream.next_batch(size)
        if batch is None:
            raise NotEnoughData("an epoch has no batch for this worker. Use fewer workers, or smaller batches.")
        return batch

    def __next__(self) -> Batch:
        return self.sample()

    def __iter__(self) -> Iterator[Batch]:
        """With `Epochs`: a fresh epoch, or the rest of the one in a state just loaded. Otherwise it never ends."""
        stream = self._stream
        if stream.epochs and not stream.resumed:
            stream.epochs.restart()
            stream.queue.clear()
        stream.resumed = False
        while (batch := stream.next_batch(self.batch_size)) is not None:
            yield batch
        if stream.epochs:
            stream.epochs.restart()

    def __len__(self) -> int:
        """With `Epochs`: the number of batches in the epoch under way, or else in one that would start now."""
        epochs = self._stream.epochs
        if epochs is None:
            raise InvalidType("this sampler never ends, so it has no length. For epochs, give it select=dr.Epochs().")
        try:
            return self._stream.sources.hold(partial(epochs.length, self.batch_size))
        except NotEnoughData:
            return 0

    def __bool__(self) -> bool:
        return True

    @property
    def available(self) -> int:
        """How many items can be drawn now."""
        return self._stream.sources.hold(self._stream.available)

    def wait(self, count: int = 1, timeout: float | None = None) -> None:
        """Return once `count` items are available and `replay_ratio`, if there is one, allows another batch.

        Args:
            count: The least value of `available`.
            timeout: The most seconds to wait. With 0 it only checks, and with None it may wait for ever.

        Raises:
            TimedOut: The time ran out first.
        """
        checks.whole("count", count, 0)

        def shortfall() -> str | None:
            available = self.available
            if available < count:
                return f"{available:,} of {count:,} items are available"
            return self._stream.lacking_credit(self.batch_size)

        wait_until(shortfall, None if timeout is None else checks.real("timeout", timeout, 0))

    def get(self, ids: Any, offset: Any = 0, *, missing: str = "raise") -> Batch:
        """Return these steps in this sampler's shape, with no transforms and no `weight`.

        Args:
            ids: Those of a batch, or of an add.
            offset: Shift the steps by so many, one number or one each. The shift stops at the episode's edge.
            missing: "raise", or "mask" to add `found` and give zeros for the steps that cannot be returned, and for
                those that `offset` leads out of their episode. It hides a stored extra called `found`.

        Raises:
            UnknownKey: A step was evicted, is not in this sampler's source, or has no next observation.
            InvalidInput: `Normalize`, `ScaleReward` or `Relative` puts the batches on another scale.
            InvalidType: The ids have been narrowed to 32 bits, as JAX does, and may name other steps.
        """
        sources = self._stream.sources
        for transform in [*self.transforms, *(own for each in sources.pipelines.values() for own in each.transforms)]:
            if isinstance(transform, Transform) and transform.changes:
                raise InvalidInput(
                    f"get gives stored values, which {transform.title} would not have changed as it does this "
                    "sampler's batches. Get them from a sampler with no transforms, and change the result likewise."
                )
        ids = as_ids(ids, partial(sources.hold, sources.highest_id)).reshape(-1)
        offsets = checks.integers("offset", offset)
        if not len(ids) or len(offsets) not in (1, len(ids)):
            raise InvalidInput(
                f"get has {len(ids)} ids and {len(offsets)} offsets. Give ids, and one offset or one each."
            )
        if missing not in ("raise", "mask"):
            raise InvalidInput(f'missing is {missing!r}. Give "raise" or "mask".')

        def read() -> Batch:
            sources.begin_batch()
            draw, rows = sources.find(ids, np.broadcast_to(offsets, ids.shape), clamp=missing == "raise")
            found = np.zeros(len(ids), bool)
            found[rows] = True
            if missing == "raise" and not found.all():
                raise UnknownKey(
                    f"there is no step to return for the id {ids[found.argmin()]}: it was evicted, is not in this "
                    "sampler's source, or has no next observation. "
                    'Use recent ids, or give missing="mask".'
                )
            arrays, _ = sources.read([draw], None, self._stream.transform_rng)
            labels = filter(arrays.__contains__, map(label_of, sources.spec.keys))
            batch = {label: _placed(arrays[label], rows, len(ids)) for label in labels}
            if missing == "mask":
                batch["found"] = found
            return nest(batch)

        return sources.lock(read, True)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set the priorities of items from their errors. Ids that have vanished are ignored.

        Raises:
            InvalidInput: An error is NaN or infinite, or the selector is not `Prioritized`. Nothing was changed.
            InvalidType: The ids have been narrowed to 32 bits, as JAX does, and may name other steps.
        """
        selector = self._stream.selector
        sources = self._stream.sources
        if not isinstance(selector, PriorityState):
            raise InvalidInput("this sampler keeps no priorities. Make it with select=dr.Prioritized().")
        ids = as_ids(ids, partial(sources.hold, sources.highest_id)).reshape(-1)
        priorities = selector.priorities(checks.errors(errors, len(ids)))

        def update() -> bool:
            found = 0
            for position, pool in enumerate(sources.pools):
                offset = sources.id_offsets[pool.source]
                own_ids = ids - offset if offset else ids
                found += selector.update(position, own_ids, priorities)
                if selector.relay:
                    selector.relay.post(position, own_ids, priorities)
            return found >= len(ids)

        def catch_up_and_update() -> None:
            selector.sync()
            update()

        # Mostly the ids are those of the last batch. Others may come from an add, or from a DataLoader's worker.
        if selector.relay or len(sources.id_offsets) > 1 or not sources.lock(update):
            sources.hold(catch_up_and_update)

    def state_dict(self) -> dict[str, Any]:
        """Return the random state, the place in the epoch and the priorities, as plain data that JSON can hold."""
        return self._stream.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state_dict`: with the very same batches if the stores are unchanged, and sensibly if not.

        Raises:
            InvalidInput: The state is of another store, rank, selector or length of window.
        """
        self._stream.load(state)
        if isinstance(self._stream.selector, PriorityState):
            vars(self)["select"] = self._stream.selector.options

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            self._change(name, value)
        elif name == "seed" or (not name.startswith("_") and self._belongs_to_a_part(name)):
            raise FixedSetting(
                f"assigning a sampler's {name} would change nothing. Assign it on `sampler.select` if it is a setting "
                "of that, or else make another sampler."
            )
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        for view in self._stream.settings.views:
            handle_of(view).share()
        return {"public": public, "state": self.state_dict(), "pid": self._stream.pid}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        public = pickled["public"]
        vars(self).update(public)
        self._start(Settings(**{name: public[name] for name in _SETTINGS if name in public}), 0, seeded=True)
        self.load_state_dict(pickled["state"])
        self._stream.pid = pickled["pid"]
        self._stream.unpickled_in = os.getpid()

    def _start(self, settings: Settings, entropy: int, seeded: bool) -> None:
        self._stream = BatchStream(settings, entropy, seeded)
        vars(self).update(vars(settings))

    def _change(self, name: str, value: Any) -> None:
        stream = self._stream
        if name not in ("batch_size", "prefetch", "expert_ratio", "replay_ratio"):
            raise FixedSetting(f"a sampler's {name} is fixed once it is made. Make another sampler.")
        old = getattr(self, name)
        if name.endswith("ratio") and (value is None) != (old is None):
            raise FixedSetting(
                f"{name} cannot change from {old} to {value}, only between numbers. Make another sampler."
            )
        setattr(stream.settings, name, value)
        value = vars(self)[name] = getattr(stream.settings, name)
        announce(self, name, value)
        if name == "expert_ratio" and value != old:
            stream.context.expert_ratio = value
            if not stream.epochs:
                stream.drop_queue()

    def _belongs_to_a_part(self, name: str) -> bool:
        """Whether this names a setting of the selector or the shape, as `beta` and `n_step` do."""
        parts = [vars(self).get("select"), vars(self).get("shape")]
        return any(name in getattr(part, "__dataclass_fields__", ()) for part in parts)


def stream_of(sampler: Sampler) -> BatchStream:
    """The working side of a sampler. This is for the package's own layers, and not for users."""
    return sampler._stream


def _placed(values: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Put `values` at these rows of an array of `count` rows of zeros."""
    if np.array_equal(rows, np.arange(count)):
        return values
    placed = np.full((count, *values.shape[1:]), "" if holds_strings(values.dtype) else 0, values.dtype)
    placed[rows] = values
    return placed
