"""A view's items by number, for trainers that want something to index."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from diskreplay.errors import InvalidType, NotEnoughData, OutOfRange, UnknownKey
from diskreplay.sampling import checks
from diskreplay.sampling.draw.items import FrozenItems, Items
from diskreplay.sampling.draw.state import pack, unpack
from diskreplay.sampling.engine.arguments import Settings, entropy_of
from diskreplay.sampling.engine.batches import BatchStream
from diskreplay.sampling.engine.real_rows import REAL_ROWS, RealRows
from diskreplay.sampling.fill.shape import Shape
from diskreplay.sampling.goals import Goals
from diskreplay.sampling.shapes import Offsets
from diskreplay.sampling.transform import Batch, Transform
from diskreplay.sampling.uniform import Uniform
from diskreplay.storage.layout import WIDE
from diskreplay.store.schema import holds_strings
from diskreplay.store.stats import Summary, as_quantiles, statistics
from diskreplay.store.view import View
from diskreplay.tree import Key, covers, flatten, name_of, nest, spelled_out

_STATS_BYTES = 4 << 20
_MOST_STATS_ITEMS = 1 << 14


class Dataset:
    """Numbers a view's items episode by episode and step by step, as they are when it is made.

    `data[7]` is an item, `data[[7, 9]]` a batch, and `data.__getitems__([7, 9])` a list of items that are read
    together, which is how a PyTorch DataLoader asks. It pickles small, and works in forked and spawned workers.
    Reading an item that has since been evicted, deleted or trimmed away raises `UnknownKey`.

    Args:
        source: A store or a view.
        shape: As for `Sampler`. Without one an item is a single step, with no next observation.
        fields: As for `Sampler`.
        image_size: The same.
        transforms: The same. They get a batch, even for one item.
        seed: For the generator that transforms get. Each worker reseeds it.

    Example:
        ```python
        data = dr.Dataset(store, shape=dr.Offsets({"action": range(50)}))
        loader = torch.utils.data.DataLoader(data, batch_size=64, shuffle=True, num_workers=4)
        ```
    """

    def __init__(
        self,
        source: View,
        shape: Shape | None = None,
        fields: Iterable[str] | None = None,
        image_size: tuple[int, int] | Mapping[str, Any] | None = None,
        transforms: Iterable[Callable[..., Batch] | Transform] | None = None,
        *,
        seed: int | None = None,
    ):
        if not isinstance(source, View):
            raise InvalidType(f"the source is {type(source).__name__}. Give a store or a view; a Mix needs a Sampler.")
        shape = Offsets({}) if shape is None else shape
        self._settings = Settings(source, 1, Uniform(), shape, fields, transforms, image_size)
        self._entropy = entropy_of(seed)
        self._stream = BatchStream(self._settings, self._entropy, seeded=True)
        pool = self._stream.sources.pools[0]
        self._items = _in_order(self._stream.sources.hold(pool.freeze), pool.selection.ids)

    @property
    def source(self) -> View:
        return self._settings.views[0]

    def __len__(self) -> int:
        return int(self._items.stops[-1]) if len(self._items.stops) else 0

    def __getitem__(self, index: Any) -> Batch:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        batch = self._read(self._stream, index)
        return batch if np.ndim(index) else _split(batch, 1)[0]

    def __getitems__(self, indices: Any) -> list[Batch]:
        return _split(self._read(self._stream, indices), len(indices))

    def stats(self, name: Key | str, quantiles: Any = None) -> dict[str, Any]:
        """Like `Store.stats`, for a field as the items hold it: after the transforms, and with padding left out.

        All of an item's rows count alike. The result has a value for each element of a row or, for an image, for each
        channel. Only the fields that this one depends on are read. Where a function of yours is among the transforms,
        that is all but the images, or everything if it fails without those.

        Raises:
            NotEnoughData: There are no items.
        """
        name = spelled_out(name)
        quantiles = as_quantiles(quantiles)
        if not len(self):
            raise NotEnoughData(f"{self.source.path} has no items here, so it has no statistics. Add some first.")
        stream = self._stream_for(name)
        summaries: dict[Key, Summary] = {}
        done = 0
        size = 1
        while done < len(self):
            batch = self._read(stream, np.arange(done, min(done + size, len(self))))
            for key, rows in batch[REAL_ROWS].items():
                if len(rows):
                    summaries.setdefault(key, Summary(quantiles is not None)).add(rows)
            del batch[REAL_ROWS]
            item_bytes = sum(np.asarray(values).nbytes for values in flatten(batch).values()) / size
            done += size
            size = int(np.clip(_STATS_BYTES // item_bytes, 1, _MOST_STATS_ITEMS))
        if not summaries:
            raise NotEnoughData(f"every row of {name} is padding, so it has no statistics. Give it other offsets.")
        return statistics(name, [(summaries, 1.0)], quantiles)

    def __getstate__(self) -> dict[str, Any]:
        """Episodes mostly differ little from one to the next, so their differences pack into a few bytes."""
        items = [pack(np.diff(column, prepend=0)) for column in self._items if column is not None]
        own = {name: value for name, value in vars(self).items() if name not in ("_settings", "_stream", "_items")}
        return {"attributes": own, "settings": vars(self._settings), "items": items, "pid": self._stream.pid}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        self._settings = Settings(**pickled["settings"])
        self._items = FrozenItems(*(unpack(column).cumsum() for column in pickled["items"]))
        self._stream = BatchStream(self._settings, self._entropy, seeded=True)
        self._stream.pid = pickled["pid"]

    def _read(self, stream: BatchStream, indices: Any) -> Batch:
        numbers = checks.integers("the index", indices)
        if np.ndim(indices) > 1:
            raise InvalidType("a Dataset takes one index, or a flat list of them.")
        outside = numbers[(numbers < -len(self)) | (numbers >= len(self))]
        if len(outside):
            raise OutOfRange(f"there is no item {outside[0]}: this dataset has {len(self):,}.")
        return stream.batch_of(partial(self._pick, stream, numbers % max(len(self), 1)))

    def _pick(self, stream: BatchStream, numbers: np.ndarray) -> Items:
        pool = stream.sources.pools[0]
        items = pool.pick_frozen(self._items, numbers)
        if len(items) < len(numbers):
            gone = next(number for number in numbers if not len(pool.pick_frozen(self._items, np.array([number]))))
            raise UnknownKey(
                f"item {gone} has been evicted, deleted or edited out of {self.source.path} since this dataset was "
                "made. Make it again, or make it from a tag, which holds still."
            )
        return items

    def _stream_for(self, name: str) -> BatchStream:
        """One that gives the `RealRows` of this name, and reads as little else as it can."""
        settings = self._settings
        goals = [own.name for own in settings.transforms if isinstance(own, Goals)]
        needed = [name, *("observation" + name.removeprefix(goal) for goal in goals if covers(goal, name))]
        transforms: list[Any] = []
        is_known = True
        for transform in reversed(settings.transforms):
            changes = transform.changes if isinstance(transform, Transform) else None
            is_known &= changes is not None
            if not is_known or any(covers(a, b) or covers(b, a) for a in changes or () for b in needed):
                transforms.insert(0, transform)
                needed += getattr(transform, "needs", ())

        spec = self._stream.sources.lock(self._stream.sources.follow_fields, True)
        wide = {own for key, names in spec.reads.items() if spec.stored[key].nbytes >= WIDE for own in names}
        keys = [key for key in spec.keys if key[0] != "is_pad" or len(key) == 1]
        kept = [
            key for key in keys if any(covers(own, name_of(key)) for own in needed) or not (is_known or key in wide)
        ]
        try:
            lean = replace(settings, fields=tuple(map(name_of, kept)), transforms=(*transforms, RealRows(name)))
            stream = BatchStream(lean, self._entropy, seeded=True, part_of=self._stream)
            self._read(stream, [0])
        except KeyError:
            whole = replace(settings, transforms=(*settings.transforms, RealRows(name)))
            stream = BatchStream(whole, self._entropy, seeded=True)
        return stream


def _in_order(items: FrozenItems, episode_ids: np.ndarray | None) -> FrozenItems:
    """Put the episodes in the order that a view lists them in."""
    if episode_ids is None:
        return items
    assert items.episodes is not None
    by_id = episode_ids.argsort()
    order = by_id[episode_ids.searchsorted(items.episodes, sorter=by_id)].argsort(kind="stable")
    return FrozenItems(items.firsts[order], np.diff(items.stops, prepend=0)[order].cumsum(), items.episodes[order])


def _split(batch: Batch, count: int) -> list[Batch]:
    """Text comes as Python's own strings, which a DataLoader can collate."""
    arrays = {key: rows.tolist() if _is_text(rows) else rows for key, rows in flatten(batch).items()}
    return [nest({key: rows[item] for key, rows in arrays.items()}) for item in range(count)]


def _is_text(rows: Any) -> bool:
    return isinstance(rows, np.ndarray) and holds_strings(rows.dtype)
