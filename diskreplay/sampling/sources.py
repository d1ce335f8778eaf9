"""A sampler's stores taken together: holding them still, and turning drawn items into one batch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.anchors import Anchors
from diskreplay.sampling.batch_spec import BatchSpec, batch_spec
from diskreplay.sampling.copying import DamagedIndex
from diskreplay.sampling.gather import Arrays, gather, reads_of
from diskreplay.sampling.items import Items
from diskreplay.sampling.mixed_fields import element_orders
from diskreplay.sampling.narrow_fields import NarrowFields
from diskreplay.sampling.pool import Pool
from diskreplay.sampling.selector import Draw
from diskreplay.sampling.shapes import Shape
from diskreplay.sampling.transform import Batch, Found, Transform
from diskreplay.storage.read.page_cache import MissDetector
from diskreplay.store.handle import read_together
from diskreplay.store.image_sizes import ImageSize, resized_fields
from diskreplay.store.meaning import Meaning
from diskreplay.store.read.rows import damaged_index
from diskreplay.store.view import View, handle_of, selection_of
from diskreplay.store.write.claims import ID_BITS
from diskreplay.tree import name_of, nest

T = TypeVar("T")

_MOST_STORES = 1 << (63 - ID_BITS)


class _Located(NamedTuple):
    """One source's items of a read."""

    pool: Pool
    anchors: Anchors
    beyond: np.ndarray | None


_anchors_of = attrgetter("anchors")


class Sources:
    """Everything but `hold` is to be called inside `hold`."""

    def __init__(
        self,
        views: list[View],
        shape: Shape,
        fields: Collection[str] | None,
        added: Collection[str],
        later: set[str],
        split: bool,
        pad: bool,
        image_size: ImageSize = None,
    ):
        """With `split`, each view has two pools: its expert items, then its online ones. See also `batch_spec`."""
        self._shape = shape
        self._make_spec = partial(batch_spec, shape=shape, fields=fields, added=added, later=later, pad=pad)
        self._is_mix = "source" in added
        names = shape.default_keys if fields is None else [name.split("/")[0] for name in fields]
        rule = shape.rule._replace(needs_next="next_observation" in names)
        self.pools = [
            Pool(source, selection_of(part), rule)
            for source, view in enumerate(views)
            for part in ([view.expert, view.online] if split else [view])
        ]
        self._handles = list({handle_of(view) for view in views})

        paths = [view.path.resolve() for view in views]
        stores = list(dict.fromkeys(paths))
        if len(stores) > _MOST_STORES:
            raise InvalidInput(f"a Mix takes {_MOST_STORES} stores at most. Merge some of them.")
        self.id_offsets = [stores.index(path) << ID_BITS for path in paths]
        """For each source, what its store's ids have added in a batch."""
        self._image_size = image_size
        self.has_remote = any(pool.rows.backend.is_remote for pool in self.pools)
        self._misses = MissDetector()
        self._manifests: list[Any] = [None] * len(self.pools)
        self._declared: list[Any] = []
        self._narrow_fields: dict[Pool, NarrowFields] = {}
        self._observation_spec: BatchSpec | None = None

    def hold(self, job: Callable[[], T], sync: bool = True) -> T:
        """Run `job` on every store's latest commit, with the stores locked. It may be run again, on a later commit."""
        inner = partial(self._synced, job) if sync else job
        return read_together(self._handles, inner, refresh=True)

    def spec(self) -> BatchSpec:
        """What a batch holds, given the fields that the stores have now."""
        for position, pool in enumerate(self.pools):
            if pool.rows.manifest is not self._manifests[position]:
                self._follow_fields()
                break
        return self._spec

    def spec_of_observations(self, shape: Shape) -> BatchSpec:
        """The spec of a batch with nothing but the observations that the sampler's have, or else with all of them."""
        spec = self.spec()
        if self._observation_spec is None:
            names = [name_of(key) for key in spec.stored if key[0] == "observation"] or ["observation"]
            self._observation_spec = self._make_spec(self._resized_manifests, shape=shape, fields=names, added=())
        return self._observation_spec

    def highest_id(self) -> int:
        """No batch has had an id above this."""
        return max(pool.rows.highest_id() + self.id_offsets[pool.source] for pool in self.pools)

    def check_cache(self) -> bool:
        """Call once for each batch. Return whether reads are going to the disk, and tell the readers."""
        reads_miss = self._misses.is_cold()
        if not reads_miss and not self.pools[0].reader.reads_miss:
            return False
        maps_miss = reads_miss and not self._misses.are_maps_warm
        for pool in self.pools:
            pool.reader.reads_miss = reads_miss
            pool.reader.maps_miss = maps_miss or (reads_miss and pool.rows.backend.is_remote)
        return reads_miss

    def read(
        self, draws: Sequence[Draw], transforms: Sequence[Transform], rng: np.random.Generator
    ) -> tuple[Arrays, list[Found]]:
        """Return the items of all the draws, one draw after another, and what each transform found for them."""
        began = perf_counter()
        spec = self.spec()
        located = self._locate(draws)
        shape = self._shape.fitted(map(_anchors_of, located))
        pieces = []
        for pool, anchors, beyond in located:
            plan = shape.plan(anchors, beyond, spec.names)
            narrow = self._narrow_fields.get(pool)
            if narrow is None or not narrow.fits(pool.reader, plan, spec):
                narrow = self._narrow_fields[pool] = NarrowFields(pool.reader, plan, spec)
            arrays = gather(anchors, plan, spec, narrow)
            if self._is_mix:
                arrays["source",] = np.full(plan.steps.shape, pool.source)
                arrays["id",] = anchors.id + self.id_offsets[pool.source]
                if spec.has_row_ids:
                    arrays["row_id",] += (arrays["row_id",] >= 0) * self.id_offsets[pool.source]
            found = []
            for transform in transforms:
                found.append(transform.gather(anchors, plan, rng))
            pieces.append((arrays, found))
        self._misses.seconds = perf_counter() - began
        if len(pieces) == 1:
            return pieces[0]

        order = self._order_by_draw(draws) if len(draws) > 1 else None
        by_transform = zip(*(found for _, found in pieces), strict=True)
        return _joined([arrays for arrays, _ in pieces], order), [_joined(own, order) for own in by_transform]

    def prefetch(self, draw: Draw) -> None:
        """Start the disk on the rows of a batch that will be read later."""
        spec = self.spec()
        for pool, anchors, beyond in self._locate([self.still_offered(draw)]):
            pool.reader.prefetch(reads_of(anchors, self._shape.plan(anchors, beyond, spec.names), spec))

    def decode_ahead(self, draws: Sequence[Draw], waiting: int) -> None:
        """Start decoding the images of batches that will be read later, of which there are `waiting` in all."""
        spec = self.spec()
        readers = [pool.reader for pool in self.pools]
        if not any(reader.is_slow_to_read(key) for reader in readers for key in spec.reads):
            return
        for draw in draws:
            located = self._locate([self.still_offered(draw)])
            if not located:
                continue
            shape = self._shape.fitted([source.anchors for source in located])
            for pool, anchors, beyond in located:
                for key, addresses in reads_of(anchors, shape.plan(anchors, beyond, spec.names), spec):
                    pool.reader.decode_ahead(key, addresses)
        for reader in readers:
            slow_fields = sum(map(reader.is_slow_to_read, spec.reads))
            reader.ahead.keep_newest(waiting * slow_fields)

    def still_offered(self, draw: Draw) -> Draw:
        kept = {position: self.pools[position].still_offered(items) for position, items in draw.items()}
        return {position: items for position, items in kept.items() if len(items.ids)}

    def find(self, ids: np.ndarray, offsets: np.ndarray) -> tuple[Draw, np.ndarray]:
        """Give each id, shifted, to the first pool that has it. Also return the rows found, in the draw's order."""
        draw = {}
        found = []
        is_left = np.ones(len(ids), bool)
        for position, pool in enumerate(self.pools):
            own_ids = ids - self.id_offsets[pool.source]
            rows = np.flatnonzero(is_left & pool.rows.is_visible(own_ids))
            anchors = pool.locate(own_ids[rows])
            places, first, last = anchors.bounds()
            steps = anchors.step + offsets[rows]
            has = pool.has(places) & (steps >= first) & (steps <= last)
            has &= (anchors.step >= first) & (anchors.step < pool.index.stop[places])  # it is not trimmed away
            if has.any():
                draw[position] = pool.items_around(places[has], steps[has])
            found.append(rows[has])
            is_left[rows[has]] = False
        return draw or {0: Items(ids[:0])}, np.concatenate(found)

    def nested(self, arrays: Arrays) -> Batch:
        """Keep the keys that were asked for, in order, as the dict that the user gets."""
        spec = self._spec
        if spec.is_nested:
            return nest({key: arrays[key] for key in spec.keys})
        return {key[0]: arrays[key] for key in spec.keys}  # type: ignore[misc]

    def _synced(self, job: Callable[[], T]) -> T:
        try:
            for pool in self.pools:
                pool.sync()
            return job()
        except DamagedIndex:
            raise damaged_index(*(pool.rows for pool in self.pools)) from None

    def _follow_fields(self) -> None:
        manifests = [pool.rows.manifest for pool in self.pools]
        declared = [
            (list(manifest.fields.items()), list(manifest.info_keys.items()), manifest.attrs) for manifest in manifests
        ]
        if declared != self._declared:
            meanings = [Meaning(manifest.attrs, manifest.fields) for manifest in manifests]
            resized = resized_fields(meanings, self._image_size)
            self._resized_manifests = []
            for pool, manifest, images in zip(self.pools, manifests, resized, strict=True):
                pool.reader.resized = dict(images.items())
                self._resized_manifests.append(replace(manifest, fields=manifest.fields | images))
            self._spec = self._make_spec(self._resized_manifests)
            self._observation_spec = None
            if self._is_mix:
                stores = [(pool.rows.backend.path, own) for pool, own in zip(self.pools, meanings, strict=True)]
                wanted = set(map(name_of, self._spec.stored))
                orders = element_orders(stores, wanted.__contains__, self._spec.pad)
                for pool, own_orders in zip(self.pools, orders, strict=True):
                    pool.reader.orders = own_orders
        self._manifests = manifests
        self._declared = declared

    def _locate(self, draws: Sequence[Draw]) -> list[_Located]:
        """Locate the items by source. Those of a source's two pools, and of all the draws, are read together."""
        if len(draws) == 1 == len(draws[0]):
            ((position, items),) = draws[0].items()
            return [_Located(self.pools[position], self.pools[position].locate(items.ids), items.beyond)]

        by_source: dict[int, list[Items]] = {}
        pools = {}
        for draw in draws:
            for position, items in draw.items():
                pool = self.pools[position]
                pools[pool.source] = pool
                by_source.setdefault(pool.source, []).append(items)

        located = []
        for source, pieces in by_source.items():
            ids, beyond, _ = pieces[0]
            if len(pieces) > 1:
                ids = np.concatenate([items.ids for items in pieces])
                beyond = None if beyond is None else np.concatenate([items.beyond for items in pieces])
            located.append(_Located(pools[source], pools[source].locate(ids), beyond))
        return located

    def _order_by_draw(self, draws: Sequence[Draw]) -> np.ndarray:
        """The permutation that takes rows from the order of `_locate` back to that of the draws."""
        sources = [self.pools[position].source for draw in draws for position in draw]
        sizes = [len(items.ids) for draw in draws for items in draw.values()]
        turn_of = {source: turn for turn, source in enumerate(dict.fromkeys(sources))}
        turns = np.repeat([turn_of[source] for source in sources], sizes)
        return turns.argsort(kind="stable").argsort()


def _joined(pieces: Sequence[dict[Any, np.ndarray]], order: np.ndarray | None) -> dict[Any, np.ndarray]:
    joined = {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
    return joined if order is None else {key: values.take(order, 0) for key, values in joined.items()}
