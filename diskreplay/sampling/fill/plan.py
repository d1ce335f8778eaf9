"""A plan: all that can be decided once about reading so many items from one store, until its next commit or edit."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from diskreplay.compiling import bound
from diskreplay.errors import CorruptStore
from diskreplay.sampling.draw.items import NO_ITEMS, Items
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.fetch.copying import COMMITTED_ROWS, LEAVE_STAGED, POINTERS, STAGED_ROWS
from diskreplay.sampling.fetch.row_reader import lined_up, pointers_to
from diskreplay.sampling.fill import kernels
from diskreplay.sampling.fill.batch_spec import BatchSpec
from diskreplay.sampling.fill.kernels import (
    ADDRESS,
    ID,
    IS_REAL,
    NEXT_ADDRESS,
    NEXT_OBSERVATION,
    OBSERVATION,
    PLACE,
    STEP,
)
from diskreplay.sampling.fill.shape import Columns, Shape
from diskreplay.storage import records as r
from diskreplay.storage.layout import WIDE
from diskreplay.storage.manifest import Field
from diskreplay.store.read.damaged_episodes import name_episode
from diskreplay.store.read.episode_info import infos_in_batch
from diskreplay.store.read.overlays import DerivedValues
from diskreplay.store.read.strings import read_strings
from diskreplay.store.schema import REWARD
from diskreplay.tree import Key, Label, label_of, name_of

Arrays = dict[Label, np.ndarray]
"""A batch before it is nested."""

_BYTE = np.dtype(np.uint8)
_ALIGNMENT = 64
_MOST_BYTES = 1 << 30
"""No dtype can describe twice as many."""
_NO_SHIFT = np.array([[0], [0]])
_NUMBERS = ("id", "row_id", "episode", "step")


class Output(NamedTuple):
    """One array of a batch that comes from a stored one."""

    key: Key
    track: int
    columns: np.ndarray
    """Positions among an item's rows. It has no axis if the field gets none for them."""

    @property
    def label(self) -> Label:
        return label_of(self.key)


class NewRewards(NamedTuple):
    """The rewards that the episodes of some items have in place of their stored ones."""

    chosen: np.ndarray
    """Whether each item has them."""
    of_steps: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Takes the position of an item and the address of a next observation for each step, and gives its reward."""
    steps_at_once: int


class Plan:
    """Kernels copy the narrow fields that are mapped into one allocation. Each other field takes one `RowReader.take`.

    Images so get memory of their own, and keeping a batch's ids does not keep its frames. Use inside `handle.read`,
    and only while `rows.layout` stays as it was when the plan was made.

    Attributes:
        found: The tracks that kernels.py describes, for the last items read.
        counts: For transitions, how many steps each of those sums.
        new_rewards: What a transform has put in the place of their rewards, if one does so for every batch.
    """

    new_rewards: NewRewards | None = None

    def __init__(
        self,
        pool: Pool,
        spec: BatchSpec,
        shape: Shape,
        size: int,
        id_offset: int = 0,
        with_final: bool = False,
    ):
        """`with_final` lets an anchor be an episode's final observation."""
        self.pool = pool
        self.index = pool.index
        self.reader = reader = pool.reader
        self.shape = shape
        self.found = np.empty((kernels.TRACKS, size, len(shape.offsets)), np.int64)
        self.counts = np.empty(size, np.int64)
        self._spec = spec
        self._orders = reader.orders_of(tuple(spec.reads))
        self._bytes = 0
        self._views: dict[Key, tuple[tuple[np.dtype, tuple[int, ...]], int]] = {}
        """The type and the start of each array that lies in a batch's bytes."""
        self._copies: list[list[int]] = []
        self._columns: list[int] = []
        self._shifts = [_NO_SHIFT]
        self._outputs: dict[Key | str, list[Output]] = {}
        """For each stored array that is read, what comes from it."""
        self._unmapped_index: list[tuple[Output, int]] = []
        self._stages: list[Callable[[Arrays], None]] = []
        """What is left to do after the kernels, in order."""

        rows = reader.rows
        stored_reward = reader.field(REWARD)
        powers = shape.discounts.astype(
            np.float64 if stored_reward and stored_reward.dtype.itemsize == 8 else np.float32
        )
        own = shape.own_column
        self._step_columns = np.arange(own, own + len(powers)) if len(powers) else np.arange(len(shape.offsets))
        self.conforming: list[Callable[[Arrays], None]] = []
        """What the caller does after a source's own transforms, to bring its arrays to the form of the batch."""
        self._has_next_steps = bool(spec.about_next_step) or any(
            _track_of(key, names[-1]) == NEXT_ADDRESS for key, names in spec.reads.items()
        )
        if self._has_next_steps:
            self._stages.append(self._find_next_steps)
        self._plan_index()
        targets = self._plan_worked_out(powers)
        for key in spec.reads:
            self._plan_field(key)
        self._plan_finishing()

        self._walk = bound(
            kernels.walk,
            *(shape.offsets, own, len(powers), pool.rule.needs_next, with_final, self.found, self.counts),
            like=(self.index.episodes, self.index.entries, pool.links, NO_ITEMS),
        )
        self._fill = bound(
            kernels.fill,
            *(self.found, self.counts, own, id_offset, powers),
            *(np.array(self._copies), np.array(self._columns, np.int64), np.concatenate(self._shifts, axis=1)),
            *(rows.ids_by_address, rows.edits.gaps.to_real if rows.edits.gaps else _NO_SHIFT, targets),
            np.empty(size * max(len(self._columns), len(shape.offsets)), np.int64),
            like=(self.index.episodes, self.index.ids, np.empty(0, _BYTE)),
        )
        keys = [key for key in spec.keys if key in self._views]
        self._labels = tuple(map(label_of, keys))
        kinds = [self._views[key][0] for key in keys]
        starts = [self._views[key][1] for key in keys]
        fields: Any = {"names": list(map(repr, keys)), "formats": kinds, "offsets": starts}
        self._record = np.dtype(fields if keys else [("unused", _BYTE)])  # NumPy reads no record of zero bytes
        """With this dtype, one call of NumPy makes all the arrays that lie in a batch's bytes."""
        self._is_remote = rows.backend.is_remote

    def read(self, items: Items) -> Arrays:
        """After `conforming`, the result has every key of the spec but `weight`."""
        index = self.index
        self._walk(index.episodes, index.entries, self.pool.links, np.ascontiguousarray(items))
        if self.reader.maps_miss or self._is_remote:
            self.reader.request(self._reads())
        content = np.empty(self._bytes, _BYTE)
        for output, start in self._unmapped_index:
            values = self.reader.take(str(output.key[0]), self.addresses(output).ravel()).view(np.uint8)
            content[start : start + len(values)] = values
        self._fill(index.episodes, index.ids, content)
        views: Any = np.frombuffer(content, self._record, 1).item()
        batch = dict(zip(self._labels, views))  # noqa: B905
        for stage in self._stages:
            stage(batch)
        return batch

    def read_ahead(self, items: Items, waiting: int) -> None:
        """Start on the rows of a batch that will be read later. So many batches are `waiting` in all."""
        reader = self.reader
        slow_arrays = sum(map(reader.is_worth_a_thread, self._outputs))
        if slow_arrays or reader.reads_miss:
            self._walk(self.index.episodes, self.index.entries, self.pool.links, np.ascontiguousarray(items))
            reader.read_ahead(self._reads())
            reader.ahead.keep_newest(waiting * slow_arrays)

    def rows(self, track: int, key: Key) -> np.ndarray:
        """One track of `found`, for the rows that a key of the batch has."""
        return self.found[track].take(self._columns_of(key), axis=1)

    def addresses(self, output: Output) -> np.ndarray:
        return self.found[output.track].take(output.columns, axis=1)

    # Planning.

    def _plan_index(self) -> None:
        rows = self.reader.rows
        has_derived = any(self._derived(self.reader.stored_keys.get(key, ())) for key in self._spec.reads)
        own = np.array([self.shape.own_column])
        id_columns = self._step_columns if has_derived or self._spec.has_row_ids else own
        for name, columns in (r.WORDS, self._step_columns), (r.PLACE, id_columns):
            output = Output((name,), ADDRESS, columns)
            start = self._reserve((len(self.counts), len(columns)), r.INDEX[name][1].dtype)
            if name == r.PLACE and not rows.reordered:
                self._add_copy(np.zeros(POINTERS, np.int64), output, start)
                continue
            self._outputs[name] = [output]
            self._add_copy(self.reader.pointers(name), output, start)
            if not self.reader.pointers(name)[COMMITTED_ROWS]:
                self._unmapped_index.append((output, start))

    def _plan_worked_out(self, powers: np.ndarray) -> np.ndarray:
        """Make room for what the kernel works out itself, and return its `targets`."""
        spec = self._spec
        size = len(self.counts)
        each_row = (size,) if len(powers) else self.found.shape[1:]
        optional = {"row_id": spec.has_row_ids, "is_first": self.pool.rule.across, "is_last": self.pool.rule.across}
        optional["mask"] = not len(powers)
        targets = []
        for name in (*kernels.OUTPUTS, "discount"):
            if not optional.get(name, name != "discount" or len(powers)):
                targets.append(-1)
                continue
            shape = (size,) if name == "id" else each_row
            dtype = powers.dtype if name == "discount" else np.dtype(np.int64 if name in _NUMBERS else bool)
            targets.append(self._reserve(shape, dtype))
            if (name,) in spec.keys and (name,) not in spec.reads:
                self._views[name,] = (dtype, shape), targets[-1]
                if len(shape) > 1 and not np.array_equal(self._columns_of((name,)), self._step_columns):
                    self._stages.append(partial(self._cut, name))
        return np.array(targets)

    def _plan_field(self, key: Key) -> None:
        reader = self.reader
        outputs = [Output(name, _track_of(key, name), self._columns_of(name)) for name in self._spec.reads[key]]
        row = reader.field(key)
        if row is None:
            self.conforming.append(partial(self._add_zeros, outputs, self._spec.stored[key], key in self._spec.texts))
            return
        is_summed = key == REWARD and self.shape.changes_rewards
        if is_summed:
            outputs = [Output(key, ADDRESS, self._step_columns)]
        stored = reader.stored_keys[key]
        self._outputs[stored] = outputs

        derived = self._derived(stored)
        is_plain = stored not in reader.rows.edits.overlays or derived is not None
        size = len(self.counts) * row.nbytes * sum(output.columns.size for output in outputs)
        is_narrow = row.nbytes < WIDE and self._bytes + size < _MOST_BYTES
        if is_plain and is_narrow and reader.is_copied(stored) and outputs[-1].track != NEXT_ADDRESS:
            for output in outputs:
                shape = (len(self.counts), *output.columns.shape, *row.shape)
                start = self._reserve(shape, row.dtype)
                self._views[output.key] = (row.dtype, shape), start
                self._add_copy(reader.pointers(stored), output, start)
                if derived:
                    self._lay_over(derived, output, start)
        else:
            self._stages.append(partial(self._take, stored, outputs))
        if key in self._spec.texts:
            self._stages += [partial(self._look_up_strings, stored, output) for output in outputs]
        if is_summed:
            self._stages.append(self._sum_rewards)

    def _plan_finishing(self) -> None:
        spec = self._spec
        if spec.info:
            self._stages.append(self._add_info)
        for key in spec.keys if self.shape.marks_padding else ():
            if key[0] == "is_pad" and len(key) > 1:
                self._stages.append(partial(self._mark_padding, key, self.shape.columns_of(name_of(key[1:]))))
        for stage, is_needed in (
            (self._add_source, ("source",) in spec.keys),
            (self._line_up, self._orders),
            (self._mark_valid, spec.pad),
            (self._widen, spec.widened),
            (self._stack_last, spec.stacked_last),
        ):
            if is_needed:
                self.conforming.append(stage)

    def _columns_of(self, key: Key) -> np.ndarray:
        columns: Columns | None = self._spec.keys.get(key)
        return np.asarray(np.arange(self.found.shape[2])[self.shape.usual_columns if columns is None else columns])

    def _derived(self, key: Key) -> DerivedValues | None:
        """A field's derived values, if they are mapped and no update lies over them."""
        overlay, *others = self.reader.rows.edits.overlays.get(key, [None])
        is_alone = isinstance(overlay, DerivedValues) and not others
        return overlay if is_alone and overlay.column.mapped is not None else None  # type: ignore[union-attr,return-value]

    def _reserve(self, shape: tuple[int, ...], dtype: np.dtype) -> int:
        start = self._bytes
        self._bytes += -(-max(prod(shape) * dtype.itemsize, 1) // _ALIGNMENT) * _ALIGNMENT
        return start

    def _add_copy(self, pointers: np.ndarray, output: Output, start: int, shifts: tuple[int, int] = (0, 0)) -> None:
        first = len(self._columns)
        columns = output.columns.ravel().tolist()
        if columns != list(range(self.found.shape[2])):
            self._columns += columns
        self._copies.append([*pointers, output.track, first, len(self._columns), start, *shifts])

    def _lay_over(self, derived: DerivedValues, output: Output, start: int) -> None:
        """Copy again into the same rows, for the ids that have a derived value."""
        pointers = pointers_to(derived.column, None)
        pointers[STAGED_ROWS] = LEAVE_STAGED
        first = sum(table.shape[1] for table in self._shifts)
        self._shifts.append(derived.table + np.array([[0], [derived.offset]]))
        self._add_copy(pointers, output._replace(track=ID), start, (first, first + derived.table.shape[1]))

    # The stages after the kernels.

    def _reads(self) -> Iterator[tuple[Key | str, np.ndarray]]:
        if self._has_next_steps:
            self._find_next_steps({})
        for key, outputs in self._outputs.items():
            yield key, np.concatenate([self.addresses(output) for output in outputs], None)

    def _take(self, key: Key, outputs: list[Output], batch: Arrays) -> None:
        """A frame that both observations hold is fetched and decoded once. Where it is only copied, it is twice."""
        is_copied = self.reader.is_copied(key)
        for together in [[output] for output in outputs] if is_copied else [outputs]:
            addresses = [self.addresses(output) for output in together]
            flat = np.concatenate(addresses, None)
            try:
                values = self.reader.take(key, flat)
            except CorruptStore:
                places = [self.addresses(output._replace(track=PLACE)) for output in together]
                name_episode(partial(self.reader.take, key), flat, self.index.ids[np.concatenate(places, None)])
                raise
            for output, own in zip(together, addresses, strict=True):
                batch[output.label] = values[: own.size].reshape(own.shape + values.shape[1:])
                values = values[own.size :]

    def _find_next_steps(self, batch: Arrays) -> None:
        places = self.found[PLACE]
        counts = self.counts[:, None] if self.shape.is_transition else 1
        steps = self.found[STEP] + counts
        has_next = steps < self.index.stop[places]
        following = self.index.stretches(places[has_next], steps[has_next], steps[has_next] + 1)
        self.found[NEXT_ADDRESS] = 0
        self.found[NEXT_ADDRESS][has_next] = following.addresses
        for name in self._spec.about_next_step:
            values = has_next if name == "has_next" else np.where(self.found[ADDRESS] != 0, counts, 0)
            batch[name] = values.take(self._columns_of((name,)), axis=1)

    def _sum_rewards(self, batch: Arrays) -> None:
        batch["reward"] = self.shape.sum_rewards(batch["reward"], self.counts)

    def _mark_padding(self, key: Key, columns: np.ndarray, batch: Arrays) -> None:
        batch[key] = self.found[IS_REAL].take(columns, axis=1) == 0

    def _add_zeros(self, outputs: list[Output], row: Field, is_text: bool, batch: Arrays) -> None:
        for output in outputs:
            shape = (len(self.counts), *output.columns.shape, *row.shape)
            batch[output.label] = np.zeros(shape, "U1" if is_text else row.dtype)

    def _look_up_strings(self, key: Key, output: Output, batch: Arrays) -> None:
        batch[output.label] = read_strings(self.reader.rows, key, batch[output.label], self.addresses(output))

    def _cut(self, name: str, batch: Arrays) -> None:
        batch[name] = batch[name].take(self._columns_of((name,)), axis=1)

    def _add_info(self, batch: Arrays) -> None:
        for name, kind in self._spec.info.items():
            batch[name] = infos_in_batch(self.index, self.rows(PLACE, (name,)), {name: kind})[name]

    def _add_source(self, batch: Arrays) -> None:
        batch["source"] = np.full(self.rows(PLACE, ("source",)).shape, self.pool.source)

    def _line_up(self, batch: Arrays) -> None:
        for key, order in self._orders.items():
            for label in map(label_of, self._spec.reads[key]):
                batch[label] = lined_up(batch[label], order)

    def _mark_valid(self, batch: Arrays) -> None:
        """Say which elements of a vector the store really has, or whether it has any other array at all."""
        for key, names in self._spec.reads.items():
            own = self.reader.field(key)
            common = self._spec.stored[key].shape
            is_real = np.array(own is not None)
            if len(common) == 1:
                is_real = self._orders.get(key, np.arange(common[0])) < (own.shape[0] if own else 0)
            for name in names:
                mask = np.broadcast_to(is_real, (len(self.counts), *self._columns_of(name).shape, *is_real.shape))
                batch[("valid", *name)] = (np.moveaxis(mask, 1, -1) if name in self._spec.stacked_last else mask).copy()

    def _widen(self, batch: Arrays) -> None:
        for key, dtype in self._spec.widened.items():
            label = label_of(key)
            batch[label] = batch[label].astype(np.promote_types(batch[label].dtype, dtype), copy=False)

    def _stack_last(self, batch: Arrays) -> None:
        for label in map(label_of, self._spec.stacked_last):
            batch[label] = np.stack(list(batch[label].swapaxes(0, 1)), -1)


def _track_of(field: Key, name: Key) -> int:
    """Which addresses lead to the array of a batch that has this name and comes from this field."""
    if field[0] == "observation":
        return OBSERVATION if name == field else NEXT_OBSERVATION
    return ADDRESS if name == field else NEXT_ADDRESS
