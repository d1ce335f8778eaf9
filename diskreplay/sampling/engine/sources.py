"""A sampler's stores taken together: holding them still, and turning drawn items into one batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise, starmap
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.draw.items import ANCHOR, PLACE, WHOLE_EPISODES, Draw, ItemRule, Items, items_at
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.fetch.row_reader import RowReader
from diskreplay.sampling.fill.batch_spec import BatchSpec, batch_spec
from diskreplay.sampling.fill.mixed_fields import element_orders, renamed_keys
from diskreplay.sampling.fill.plan import Arrays, Plan
from diskreplay.sampling.fill.shape import Shape
from diskreplay.sampling.transform import Batch, Found, Pipeline
from diskreplay.storage.manifest import Field
from diskreplay.storage.read.page_cache import MissDetector
from diskreplay.store.claims import ID_BITS
from diskreplay.store.handle import read_together
from diskreplay.store.image_sizes import ImageSize, resized_fields
from diskreplay.store.meaning import Meaning
from diskreplay.store.view import View, handle_of, selection_of
from diskreplay.tree import Key, flatten, key_of, label_of, name_of, nest

T = TypeVar("T")

_MOST_STORES = 1 << (63 - ID_BITS)
_MOST_PLANS = 32
_QUICK_SECONDS = 1e-3
"""A read that took less time missed few pages of the cache, so the system need not be asked how many."""


class Sources:
    """Everything but `hold` and `lock` is to be called inside one of those.

    Attributes:
        lock: `Handle.read`, for all the stores.
        id_offsets: For each source, what its store's ids have added in a batch.
        spec: What a batch holds, given the fields that the stores had at the last `follow_fields`.
    """

    spec: BatchSpec

    def __init__(
        self,
        views: list[View],
        shape: Shape,
        fields: Collection[str] | None,
        added: Collection[str],
        later: set[str],
        split: bool,
        pad: bool,
        image_size: ImageSize,
        rule: ItemRule | None,
    ):
        """With `split`, each view has two pools: its expert items, then its online ones. See also `batch_spec`.

        A `rule` is that of a sampler with more fields, of which the shape may name any.
        """
        self._shape = shape
        self._make_spec = partial(
            batch_spec, shape=shape, fields=fields, added=added, later=later, pad=pad, is_partial=rule is not None
        )
        self._split = split
        names = shape.default_keys if fields is None else [name.split("/")[0] for name in fields]
        rule = rule or shape.rule._replace(needs_next="next_observation" in names)
        self._has_whole_episodes = rule.stride == WHOLE_EPISODES
        self.readers = [RowReader(handle_of(view).rows) for view in views]
        self.pools = [
            Pool(source, selection_of(part), rule, self.readers[source])
            for source, view in enumerate(views)
            for part in ([view.expert, view.online] if split else [view])
        ]
        self._pool_of_source = self.pools[:: 1 + split]
        """Either of a source's two pools serves to read the items of both."""
        handles = list({handle_of(view) for view in views})
        self.lock: Callable[..., Any] = handles[0].read if len(handles) == 1 else partial(read_together, handles)

        paths = [(view.path.resolve(), handle_of(view).backend.tag) for view in views]
        stores = list(dict.fromkeys(paths))
        if len(stores) > _MOST_STORES:
            raise InvalidInput(f"a Mix takes {_MOST_STORES} stores at most. Merge some of them.")
        self.id_offsets = [stores.index(path) << ID_BITS for path in paths]
        self.pipelines: dict[int, Pipeline] = {}
        """The transforms of those sources that have their own."""
        self._views = views
        self._image_size = image_size
        self.has_remote = any(reader.rows.backend.is_remote for reader in self.readers)
        self.misses = MissDetector()
        self._may_miss = True
        self._layouts = [-1] * len(views)
        self._declared: list[Any] = []
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def hold(self, job: Callable[[], T]) -> T:
        """Run `job` on every store's latest commit, with the stores locked. It may be run again, on a later commit."""

        def synced() -> T:
            for pool in self.pools:
                pool.sync()
            return job()

        return self.lock(synced, True)

    def begin_batch(self) -> None:
        """Sync the pools, drop the plans that are out of date, and tell the readers whether reads go to the disk."""
        for pool in self.pools:
            pool.sync()
            if pool.rows.layout != self._layouts[pool.source]:
                self.follow_fields()
        if self._may_miss:
            self._may_miss = self.misses.is_cold()
            for reader in self.readers:
                reader.reads_miss = self._may_miss
                reader.maps_miss = self._may_miss and not self.misses.are_maps_warm

    def follow_fields(self) -> BatchSpec:
        manifests = [reader.rows.manifest for reader in self.readers]
        declared = [(list(own.fields.items()), list(own.info_keys.items()), own.attrs) for own in manifests]
        if declared != self._declared:
            meanings = []
            for reader, manifest in zip(self.readers, manifests, strict=True):
                moved = renamed_keys(manifest.fields, reader.rename)
                reader.stored_keys = {new: old for old, new in moved.items()}
                meaning = Meaning(manifest.attrs, manifest.fields)
                fields = {new: manifest.fields[old] for old, new in moved.items()}
                reader.meaning = meaning.changed(fields, moved) if reader.rename else meaning
                meanings.append(reader.meaning)
            resized = resized_fields(meanings, self._image_size)
            self._resized_manifests = []
            for reader, manifest, meaning, images in zip(self.readers, manifests, meanings, resized, strict=True):
                reader.resized = {reader.stored_keys[key]: row for key, row in images.items()}
                self._resized_manifests.append(replace(manifest, fields={**meaning.fields, **images}))
            self.spec = self._make_spec(self._resized_manifests)
            self._labels = list(map(label_of, self.spec.keys))
            if len(self.readers) > 1:
                stores = [(reader.rows.backend.path, own) for reader, own in zip(self.readers, meanings, strict=True)]
                orders_of = cache(partial(element_orders, stores, self.spec.pad))
                orders_of(tuple(self.spec.reads))  # this refuses stores that do not fit together
                for source, reader in enumerate(self.readers):
                    reader.orders_of = partial(lambda source, keys: orders_of(keys)[source], source)
            self._declared = declared
        for reader in self.readers:
            reader.want(self.spec.reads)
        self._plans = {}
        self._layouts = [reader.rows.layout for reader in self.readers]
        return self.spec

    def fields(self) -> list[Mapping[Key, Field]]:
        """Each source's, under the keys that batches know them by."""
        stores = [view.fields for view in self._views]
        return [
            {new: fields[old] for old, new in renamed_keys(fields, reader.rename).items()}
            for fields, reader in zip(stores, self.readers, strict=True)
        ]

    def highest_id(self) -> int:
        """No batch has had an id above this."""
        return max(pool.rows.highest_id() + self.id_offsets[pool.source] for pool in self.pools)

    def read(
        self, draws: Sequence[Draw], pipeline: Pipeline | None, rng: np.random.Generator
    ) -> tuple[Arrays, list[Found]]:
        """Return the items of all the draws, one draw after another, and what each transform found for them.

        With no `pipeline`, the transforms of the sources are left out too.
        """
        began = perf_counter()
        by_source = self._by_source(draws) if self._split or len(draws) > 1 else draws[0]
        longest = self._longest_episode(by_source) if self._has_whole_episodes else 0
        pieces = []
        for source, items in by_source.items():
            plan = self._plans.get((source, len(items), longest)) or self._plan(source, len(items), longest)
            arrays = plan.read(items)
            if pipeline and source in self.pipelines:
                arrays = self._transformed_by_source(plan, arrays, draws, rng)
            for stage in plan.conforming:
                stage(arrays)
            found = pipeline.gather(plan, rng) if pipeline and pipeline.built_in else []
            pieces.append((arrays, found))
        if perf_counter() - began > _QUICK_SECONDS:
            self._may_miss = True
        if len(pieces) == 1:
            return pieces[0]

        order = self._order_by_draw(draws) if len(draws) > 1 else None
        by_transform = zip(*(found for _, found in pieces), strict=True)
        return _joined([arrays for arrays, _ in pieces], order), [_joined(own, order) for own in by_transform]

    def read_ahead(self, draw: Draw, waiting: int) -> None:
        """Start on the rows of a batch that was just drawn and will be read later. So many are `waiting` in all."""
        by_source = self._by_source([draw])
        longest = self._longest_episode(by_source) if self._has_whole_episodes else 0
        for source, items in by_source.items():
            plan = self._plans.get((source, len(items), longest)) or self._plan(source, len(items), longest)
            plan.read_ahead(items, waiting)

    def read_observations(self, pool: Pool, items: Items, shape: Shape) -> Batch:
        """The observations that the sampler's batches have, or else all, at other anchors. Those may be final ones."""
        plan = self._plans.get((pool, len(items)))
        if plan is None:
            names = [name_of(key) for key in self.spec.stored if key[0] == "observation"] or ["observation"]
            spec = self._make_spec(self._resized_manifests, shape=shape, fields=names, added=())
            plan = self._plans[pool, len(items)] = Plan(pool, spec, shape, len(items), with_final=True)
        arrays = plan.read(items)
        for stage in plan.conforming:
            stage(arrays)
        return nest(arrays)

    def still_offered(self, draw: Draw) -> Draw:
        kept = {position: self.pools[position].still_offered(items) for position, items in draw.items()}
        return {position: items for position, items in kept.items() if len(items)}

    def find(self, ids: np.ndarray, offsets: np.ndarray, clamp: bool) -> tuple[Draw, np.ndarray]:
        """Give each id, shifted, to the first pool that has it. Also return the rows found, in the draw's order.

        With `clamp`, a shift stops at the episode's edge.
        """
        renames = [reader.rename for reader in self.readers]
        if renames != [renames[self.id_offsets.index(offset)] for offset in self.id_offsets]:
            raise InvalidInput(
                "a store is in this Mix twice under different names, so its ids do not say which is meant. "
                "Get the steps from a sampler that has it once."
            )
        draw = {}
        found = []
        is_left = np.ones(len(ids), bool)
        for position, pool in enumerate(self.pools):
            own_ids = ids - self.id_offsets[pool.source]
            rows = np.flatnonzero(is_left & pool.rows.is_visible(own_ids))
            places, steps = pool.places_and_steps(own_ids[rows])
            firsts = pool.index.first[places]
            lasts = pool.last_steps(places)
            has = pool.has(places) & (steps >= firsts) & (steps < pool.index.stop[places])
            steps += offsets[rows]
            if clamp:
                steps = np.where(offsets[rows] == 0, steps, steps.clip(firsts, lasts))
            has &= (steps >= firsts) & (steps <= lasts)
            if pool.rule.lag < 0:  # a last step gives the first window that goes by its id
                beyond = (pool.index.origin[places] - steps) % pool.rule.stride
                steps += beyond * ((steps == lasts) & (beyond <= -pool.rule.lag))
            if has.any():
                draw[position] = items_at(pool.index, places[has], steps[has])
            found.append(rows[has])
            is_left[rows[has]] = False
        return draw or {0: self.pools[0].pick(ids[:0])}, np.concatenate(found)

    def nested(self, arrays: Arrays) -> Batch:
        """Keep the keys that were asked for, in order, as the dict that the user gets."""
        if [*arrays] != self._labels:
            arrays = {label: arrays[label] for label in self._labels}
        return nest(arrays) if self.spec.is_nested else arrays  # type: ignore[return-value]

    def _transformed_by_source(
        self, plan: Plan, arrays: Arrays, draws: Sequence[Draw], rng: np.random.Generator
    ) -> Arrays:
        """Run a source's own transforms on its rows of each draw alone."""
        source = plan.pool.source
        pipeline = self.pipelines[source]
        found = pipeline.gather(plan, rng)
        sizes = [len(self._by_source([draw]).get(source, ())) for draw in draws]
        pieces = []
        for rows in starmap(slice, pairwise(np.unique([0, *accumulate(sizes)]))):
            given = only(arrays, rows)
            changed = flatten(pipeline.apply(nest(given), [only(own, rows) for own in found], rng))
            shapes = {(key_of(label), values.shape) for label, values in given.items()}
            if misfits := shapes ^ {(key, np.shape(values)) for key, values in changed.items()}:
                names = ", ".join(sorted({name_of(key) for key, _ in misfits}))
                raise InvalidInput(
                    f"a Source's transforms added, removed or reshaped {names}. Do that in the sampler's instead."
                )
            pieces.append({label_of(key): values for key, values in changed.items()})
        return pieces[0] if len(pieces) == 1 else _joined(pieces, None)

    def _by_source(self, draws: Sequence[Draw]) -> dict[int, Items]:
        """The items of a source's two pools, and of all the draws, are read together."""
        by_source: dict[int, Items] = {}
        for draw in draws:
            assert [*draw] == sorted(draw), "a selector must give its pools in rising order"
            for position, items in draw.items():
                source = position >> self._split
                by_source[source] = np.concatenate([by_source[source], items]) if source in by_source else items
        return by_source

    def _plan(self, source: int, size: int, longest: int) -> Plan:
        if len(self._plans) >= _MOST_PLANS:
            self._plans = {}
        plan = Plan(self._pool_of_source[source], self.spec, self._shape.fitted(longest), size, self.id_offsets[source])
        self._plans[source, size, longest] = plan
        return plan

    def _longest_episode(self, by_source: dict[int, Items]) -> int:
        longest = 1
        for source, items in by_source.items():
            lasts = self._pool_of_source[source].last_steps(items[:, PLACE])
            longest = int((lasts + 1 - items[:, ANCHOR]).max(initial=longest))
        return longest

    def _order_by_draw(self, draws: Sequence[Draw]) -> np.ndarray:
        """The permutation that takes rows from the order of `_by_source` back to that of the draws."""
        sources = [self.pools[position].source for draw in draws for position in draw]
        sizes = [len(items) for draw in draws for items in draw.values()]
        turn_of = {source: turn for turn, source in enumerate(dict.fromkeys(sources))}
        turns = np.repeat([turn_of[source] for source in sources], sizes)
        return turns.argsort(kind="stable").argsort()


def only(arrays: dict[Any, np.ndarray], rows: slice) -> dict[Any, np.ndarray]:
    return {key: values[rows] for key, values in arrays.items()}


def _joined(pieces: Sequence[dict[Any, np.ndarray]], order: np.ndarray | None) -> dict[Any, np.ndarray]:
    joined = {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
    return joined if order is None else {key: values.take(order, 0) for key, values in joined.items()}
