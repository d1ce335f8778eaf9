"""The working side of a `Sampler`: draw, read, transform, and everything that changes from one batch to the next."""

import itertools
import multiprocessing
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, NotEnoughData
from diskreplay.sampling.draw.data_watch import BATCHES_BETWEEN_LOOKS, DataWatch
from diskreplay.sampling.draw.items import Draw, Items
from diskreplay.sampling.draw.pacing import Ledger, wait_until
from diskreplay.sampling.draw.selector import SamplerContext
from diskreplay.sampling.draw.shares import Dealer
from diskreplay.sampling.draw.state import STATE_VERSION, check_state, pack_draw, unpack_draw
from diskreplay.sampling.draw.working_set import WorkingSet
from diskreplay.sampling.engine.arguments import Settings
from diskreplay.sampling.engine.sources import Sources, only
from diskreplay.sampling.epochs import EpochState
from diskreplay.sampling.fill.plan import Arrays
from diskreplay.sampling.mix import Mix
from diskreplay.sampling.shapes import Transitions
from diskreplay.sampling.transform import Batch, Found, Pipeline, Setup, check_all
from diskreplay.storage.read.page_cache import MissDetector
from diskreplay.tree import flatten, nest

_arrivals = itertools.count()
"""A worker of a process pool may be sent the same sampler many times."""
_own_pid = cache(os.getpid)
"""The system call would be a fiftieth of a small batch's time."""
os.register_at_fork(after_in_child=_own_pid.cache_clear)


class _DrawnAhead(Draw):
    """A batch in the queue. It knows its new items, so that they keep their turn if it is dropped."""

    def __init__(self, draw: Draw, new_ids: dict[int, np.ndarray]):
        super().__init__(draw)
        self.new_ids = new_ids


class BatchStream:
    sources: Sources

    def __init__(self, settings: Settings, entropy: int, seeded: bool, part_of: "BatchStream | None" = None):
        """With `part_of`, it has that one's items, and its shape may name fields that it leaves out."""
        self.settings = settings
        views = settings.views
        mix = settings.source if isinstance(settings.source, Mix) else None
        pad = bool(mix and mix.pad)
        setup = Setup(
            lambda: self.sources.fields(),
            views,
            pad,
            settings.shape,
            lambda *arguments: self.sources.read_observations(*arguments),
            settings.fields,
        )
        self._pipeline = Pipeline(settings.transforms, setup)
        built_in = self._pipeline.built_in

        split = settings.expert_ratio is not None
        added = (("source",) if mix else ()) + (("weight", "id") if settings.select.gives_weights else ())
        later = {name for transform in built_in for name in transform.adds}
        rule = part_of.sources.pools[0].rule if part_of else None
        self.sources = Sources(
            views, settings.shape, settings.fields, added, later, split, pad, settings.image_size, rule
        )
        reading = [own.title for own in built_in if own.reads_stored_values]
        if mix and reading and any(part.transforms for part in mix.parts):
            raise InvalidInput(
                f"{reading[0]} would mix stored values with those that a Source's transforms have changed. "
                "Give the transforms to the sampler, after it."
            )
        for position, part in enumerate(mix.parts if mix else ()):
            self.sources.readers[position].rename = part.rename
            if part.transforms:
                shape = settings.shape
                if isinstance(shape, Transitions):  # frames move to the last axis only after a source's own transforms
                    shape = replace(shape, stack_axis=1)
                own_setup = replace(setup, shape=shape, goals=[], is_for_one_source=True, renamed=part.rename)
                self.sources.pipelines[position] = Pipeline(part.transforms, own_setup)
                check_all(self.sources.pipelines[position].transforms, None)

        rank, world = settings.shard or (0, 1)
        rng, self.transform_rng = np.random.default_rng([entropy, rank]).spawn(2)
        seed = entropy if seeded or world == 1 else 0  # ranks must agree on each epoch's order
        self.context = SamplerContext(
            self.sources.pools, mix, settings.expert_ratio, Dealer(split), rng, seed, rank, world
        )
        if settings.working_set is not None:
            if not settings.select.keeps_to_working_set:
                raise InvalidInput(
                    f"{type(settings.select).__name__} draws from all of its source at every batch, so it cannot keep "
                    "to a working set. Leave working_set out, or use Uniform or Epochs."
                )
            self.context.working_set = WorkingSet(settings.working_set, self.sources.pools, settings.shape)
            self.sources.misses = MissDetector(this_thread_only=True)
        self.selector = settings.select.start(self.context)
        self.epochs = self.selector if isinstance(self.selector, EpochState) else None

        self.queue: list[Draw] = []
        """Batches that are chosen and not yet read."""
        self.resumed = False
        """A state was just loaded, so the next `for` goes on with its epoch."""
        self.turn: int | None = None
        """In a DataLoader's worker: the number of the pass."""
        self.pid = os.getpid()
        self.unpickled_in = -1
        self._ledger = Ledger(self.sources.pools)
        reads_neighbours = len(settings.shape.offsets) > 1 or any(own.reads_neighbours for own in built_in)
        self._watch = DataWatch(self.sources.pools, reads_neighbours)
        self._batches_until_look = 0

        has_fields = any(view.fields for view in views)
        check_all(
            self._pipeline.transforms, self.sources.lock(self.sources.follow_fields, True) if has_fields else None
        )
        if self.context.working_set and has_fields:
            with suppress(NotEnoughData):
                self.sources.hold(self._check_working_set)

    def next_batch(self, size: int) -> Batch | None:
        """Return the next batch, or None at the end of an epoch."""
        if self.pid != _own_pid() or self.settings.replay_ratio is not None:
            self._get_ready(size)
        taken = self.sources.lock(partial(self._take, size), True)
        if taken is None:
            return None
        return self._transformed(*taken) if self._pipeline.transforms else self.sources.nested(taken[0])

    def next_batches(self, size: int, count: int) -> Batch:
        """Return so many full batches, read together and stacked on a new first axis."""
        self._get_ready(size * count)
        arrays, found = self.sources.lock(partial(self._take_full, size, count), True)
        if not self._pipeline.transforms:
            return self.sources.nested(
                {key: rows.reshape(count, size, *rows.shape[1:]) for key, rows in arrays.items()}
            )
        batches = []
        for start in range(0, size * count, size):
            rows = slice(start, start + size)
            batches.append(flatten(self._transformed(only(arrays, rows), [only(own, rows) for own in found])))
        return nest({key: np.stack([batch[key] for batch in batches]) for key in batches[0]})

    def batch_of(self, pick: Callable[[], Items]) -> Batch:
        """Read and transform the items of the only pool that `pick` gives. It is called with the store held still."""

        def read() -> tuple[Arrays, list[Found]]:
            self._begin_batch()
            return self.sources.read([{0: pick()}], self._pipeline, self.transform_rng)

        self._get_ready(0)
        return self._transformed(*self.sources.lock(read, True))

    def available(self) -> int:
        """How many items there are in the pools that batches come from. Call inside `sources.hold`."""
        counts = self.selector.available()
        weights = self.context.weights
        ratio = self.context.expert_ratio
        if ratio is None:
            return sum(count for count, weight in zip(counts, weights, strict=True) if weight)
        expert = sum(count for count, weight in zip(counts[::2], weights, strict=True) if weight)
        online = sum(count for count, weight in zip(counts[1::2], weights, strict=True) if weight)
        return (expert if ratio > 0 or not online else 0) + (online if ratio < 1 else 0)

    def lacking_credit(self, items: int) -> str | None:
        """Why `replay_ratio` does not yet allow so many more items, or None if it does."""
        ratio = self.settings.replay_ratio
        if ratio is None:
            return None
        own_ratio = ratio / (self.context.world * self.context.workers)
        self.sources.hold(partial(self._ledger.earn, own_ratio))
        if self._ledger.credit >= items:
            return None
        steps = -(-(items - self._ledger.credit) // own_ratio)
        return f"replay_ratio={ratio:g} needs {steps:,.0f} more steps before the next batch"

    def state(self) -> dict[str, Any]:
        def snapshot() -> dict[str, Any]:
            return {
                "version": STATE_VERSION,
                **self._identity(),
                "seed": str(self.context.seed),
                "random": [rng.bit_generator.state for rng in (self.context.rng, self.transform_rng)],
                "selector": self.selector.state(),
                "queue": [pack_draw(draw, self.sources.pools) for draw in self.queue],
                "owed": {division: list(owed) for division, owed in self.context.dealer.owed.items()},
                "pacing": self._ledger.state(),
            }

        return self.sources.hold(snapshot)

    def load(self, state: dict[str, Any]) -> None:
        def restore() -> None:
            check_state(state, self._identity())
            self.selector.load(state["selector"])
            self.context.seed = int(state["seed"])
            self.context.rng.bit_generator.state, self.transform_rng.bit_generator.state = state["random"]
            self.queue = [unpack_draw(packed, self.sources.pools) for packed in state["queue"]]
            self.context.dealer.owed = {division: list(owed) for division, owed in state.get("owed", {}).items()}
            if "pacing" in state:
                self._ledger.load(state["pacing"])

        self.sources.hold(restore)
        self.resumed = True
        self.pid = os.getpid()

    def become_worker(self, worker: int, workers: int, turn: int = 0) -> None:
        """Make this copy one of several that share a sampler's work, for the `turn`-th pass over the copies.

        They draw different batches and split each epoch, and the same turn repeats the same batches. Call it once on
        a fresh copy, or on the same one with every turn from 0 on.
        """
        if self.turn is None:
            self._ledger.credit /= workers
        if self.epochs:
            self.epochs.restart(turn if self.turn is None else 0)
        self.context.worker = worker
        self.context.workers = workers
        self.turn = turn
        self.resumed = False
        self._reseed(worker, turn)
        self.queue.clear()

    def drop_queue(self) -> None:
        """Choose the coming batches anew."""
        while self.queue:
            self._give_back(self.queue.pop())

    def _check_working_set(self) -> None:
        context = self.context
        assert context.working_set
        context.working_set.stays(context.rates(self.settings.batch_size, self.selector.available()), context.world, 1)

    def _get_ready(self, items: int) -> None:
        if self.pid != os.getpid():
            self._moved()
        if self.settings.replay_ratio is not None:
            wait_until(partial(self.lacking_credit, items), None)

    def _take(self, size: int) -> tuple[Arrays, list[Found]] | None:
        self._begin_batch()
        if self.queue:
            self._drop_stale(size, 1, keep_short=self.epochs is not None)
        draw = self.queue.pop(0) if self.queue else self.selector.draw(size)
        while not draw:
            if draw is None:
                return None
            draw = self.selector.draw(size)
        try:
            return self._read_and_look_ahead(draw, size) if self.settings.prefetch else self._read([draw])
        except BaseException:  # the read may be run again
            self.queue.insert(0, draw)
            raise

    def _read_and_look_ahead(self, draw: Draw, size: int) -> tuple[Arrays, list[Found]]:
        """Requests to a URL go out at once. From a disk, the batch at hand comes first."""
        waiting = len(self.queue)
        while len(self.queue) < self.settings.prefetch and (later := self.selector.draw(size)) is not None:
            if later:
                self.queue.append(_DrawnAhead(later, self.selector.new_in(later)))
        taken = None if self.sources.has_remote else self._read([draw])
        for later in self.queue[waiting:]:
            self.sources.read_ahead(later, len(self.queue) + (taken is None))
        return taken or self._read([draw])

    def _take_full(self, size: int, count: int) -> tuple[Arrays, list[Found]]:
        """One epoch follows another here, and a short batch is passed over."""
        self._begin_batch()
        self._drop_stale(size, count, keep_short=False)
        queued_at_restart = -1
        while len(self.queue) < count:
            draw = self.selector.draw(size)
            if draw is not None:
                if _size_of(draw) == size:
                    self.queue.append(draw)
            elif len(self.queue) > queued_at_restart and self.epochs:
                self.epochs.restart()
                queued_at_restart = len(self.queue)
            else:
                raise NotEnoughData(f"an epoch has no full batch of {size} to stack. Use smaller batches.")
        taken = self._read(self.queue[:count])
        del self.queue[:count]
        return taken

    def _drop_stale(self, size: int, count: int, keep_short: bool) -> None:
        """See to it that the first `count` batches of the queue hold nothing that was evicted while they waited."""
        position = 0
        while position < min(count, len(self.queue)):
            draw = self.sources.still_offered(self.queue[position])
            if draw and (keep_short or _size_of(draw) == size):
                self.queue[position] = draw
                position += 1
            else:
                self._give_back(self.queue.pop(position))

    def _give_back(self, draw: Draw) -> None:
        if isinstance(draw, _DrawnAhead):
            self.selector.give_back(draw.new_ids)

    def _read(self, draws: list[Draw]) -> tuple[Arrays, list[Found]]:
        arrays, found = self.sources.read(draws, self._pipeline, self.transform_rng)
        if self.settings.select.gives_weights:
            weights = list(map(self.selector.weights, draws))
            arrays["weight"] = weights[0] if len(draws) == 1 else np.concatenate(weights)
            assert len(arrays["weight"]) == len(arrays["id"]), "a selector must give one weight for each item"
        self._batches_until_look -= 1
        if self.settings.replay_ratio is not None:
            self._ledger.credit -= sum(map(_size_of, draws))
        return arrays, found

    def _begin_batch(self) -> None:
        self.sources.begin_batch()
        if not self._batches_until_look:
            self._watch.look()
            self._batches_until_look = BATCHES_BETWEEN_LOOKS if any(pool.count for pool in self.sources.pools) else 0

    def _transformed(self, arrays: Arrays, found: list[Found]) -> Batch:
        return self._pipeline.apply(self.sources.nested(arrays), found, self.transform_rng)

    def _identity(self) -> dict[str, Any]:
        """What must be the same for a state's ids and positions to name the same items."""
        settings = self.settings
        pools = self.sources.pools
        kinds = f"{type(settings.select).__name__} over {len(pools)} pools of {type(settings.shape).__name__}"
        padding = getattr(settings.shape, "pad_before", 0)
        rule = settings.shape.rule
        items = f"items of {padding} steps before and {rule.lag} after every {rule.stride}"
        return {
            "settings": f"{kinds}, as shard {settings.shard or (0, 1)}",
            "items": f"{items}, across episodes" if rule.across else items,
            "stores": [pool.rows.manifest.uid for pool in pools],
        }

    def _moved(self) -> None:
        """In a new process. A sampler unpickled by a program of its own goes on as it was."""
        if multiprocessing.parent_process():
            self._reseed(zlib.crc32(multiprocessing.current_process().name.encode()), next(_arrivals))
        elif self.unpickled_in != os.getpid():
            self._reseed(os.getpid(), next(_arrivals))
        self.pid = os.getpid()

    def _reseed(self, *entropy: int) -> None:
        inherited = self.context.rng.bit_generator.state["state"]["state"]
        rng, self.transform_rng = np.random.default_rng([inherited, *entropy]).spawn(2)
        self.context.use(rng)
        self.selector.part_ways()
        if not self.epochs:
            self.queue.clear()
        self.pid = os.getpid()


def _size_of(draw: Draw) -> int:
    return sum(map(len, draw.values()))
