"""From a plan's addresses to the arrays of a batch."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from diskreplay.errors import CorruptStore
from diskreplay.sampling import n_step
from diskreplay.sampling.anchors import Anchors, ids_at
from diskreplay.sampling.batch_spec import BatchSpec, Read
from diskreplay.sampling.mixed_fields import padded, valid_mask
from diskreplay.sampling.narrow_fields import NarrowFields
from diskreplay.sampling.row_reader import RowReader
from diskreplay.sampling.shapes import Plan
from diskreplay.storage.manifest import Field
from diskreplay.storage.records import WORDS
from diskreplay.store.read.damage import name_episode
from diskreplay.store.read.episode_info import infos_in_batch
from diskreplay.store.read.strings import read_strings
from diskreplay.tree import Key

Arrays = dict[Key, np.ndarray]
"""A batch before it is nested: each array under its path."""


def gather(anchors: Anchors, plan: Plan, spec: BatchSpec, narrow: NarrowFields) -> Arrays:
    """Read one store's items. The result has every key of `spec` but `source` and `weight`, and maybe a few more."""
    if anchors.reader.maps_miss:
        anchors.reader.prefetch_mapped(reads_of(anchors, plan, spec))
    batch = _from_index(anchors, plan, spec)
    try:
        narrow.read(plan, batch)
        _add_stored(batch, anchors.reader, plan, spec, narrow.others)
    except CorruptStore:
        _name_damaged_episode(anchors, plan, spec)
        raise
    return batch


def gather_observations(anchors: Anchors, addresses: np.ndarray, spec: BatchSpec) -> Arrays:
    """Read the observations at other addresses than a batch's own, given a `spec` that asks for nothing else."""
    plan = Plan(addresses, addresses, None, addresses, addresses, None, {})
    if anchors.reader.maps_miss:
        anchors.reader.prefetch_mapped(reads_of(anchors, plan, spec))
    batch: Arrays = {}
    _add_stored(batch, anchors.reader, plan, spec, spec.reads)
    return {key: values for key, values in batch.items() if key[0] == "observation"}


def _add_stored(batch: Arrays, reader: RowReader, plan: Plan, spec: BatchSpec, unread: dict[Key, list[Read]]) -> None:
    """Read the fields that are still `unread`, and bring all to the form that the batch has them in."""
    fields = reader.rows.manifest.fields
    for key, reads in unread.items():
        if key not in fields:
            dtype, shape = spec.stored[key]
            for read in reads:
                batch[read.key] = np.zeros(_addresses(plan, read).shape + shape, dtype)
        elif len(reads) == 1 or reader.is_mapped(key):
            for read in reads:
                batch[read.key] = reader.take(key, _addresses(plan, read))
        else:
            # Taken together, a frame that both observations hold is fetched and decoded once.
            now, then = (_addresses(plan, read) for read in reads)
            values = reader.take(key, np.concatenate([now, then], None))
            batch[reads[0].key] = values[: now.size].reshape(now.shape + values.shape[1:])
            batch[reads[1].key] = values[now.size :].reshape(then.shape + values.shape[1:])

    for key in spec.texts:
        (read,) = spec.reads[key]
        batch[key] = read_strings(reader.rows, batch[key], _addresses(plan, read))
    if plan.chain is not None:
        _blank_final_rows(batch, plan.chain.is_last, spec)
    if spec.pad:
        _pad(batch, fields, plan, spec)
    for key, order in reader.orders.items():
        for read in spec.reads.get(key, ()):
            batch[read.key] = batch[read.key].take(order, -1)
            if spec.pad:
                valid = ("valid", *read.key)
                batch[valid] = batch[valid].take(order, -2 if read.key in spec.stacked_last else -1)
    for key, dtype in spec.widened.items():
        batch[key] = batch[key].astype(dtype, copy=False)
    for key in spec.stacked_last:
        batch[key] = np.stack(list(batch[key].swapaxes(0, 1)), -1)


def _name_damaged_episode(anchors: Anchors, plan: Plan, spec: BatchSpec) -> None:
    of_rows = anchors.episode if plan.chain is None else plan.chain.episodes
    for key, reads in spec.reads.items():
        for read in reads if key in anchors.reader.rows.manifest.fields else ():
            addresses = getattr(plan, read.addresses)
            episodes = np.broadcast_to(of_rows.T, addresses.T.shape).T
            episodes = episodes if read.columns is None else episodes[:, read.columns]
            name_episode(partial(anchors.reader.take, key), _addresses(plan, read).ravel(), episodes.ravel())


def _blank_final_rows(batch: Arrays, is_last: np.ndarray, spec: BatchSpec) -> None:
    """A final observation belongs to no step, so all else in its row is zero."""
    rows = is_last.nonzero()
    for key, (read, *_) in spec.reads.items() if len(rows[0]) else ():
        if key[0] != "observation":
            values = batch[read.key]
            values[rows if read.columns is None else is_last[:, read.columns]] = "" if values.dtype.kind in "OU" else 0


def _pad(batch: Arrays, fields: dict[Key, Field], plan: Plan, spec: BatchSpec) -> None:
    for key, reads in spec.reads.items():
        own = fields.get(key)
        common = spec.stored[key]
        for read in reads:
            if own and len(own.shape) == 1 and own.shape != common.shape:
                batch[read.key] = padded(batch[read.key], common.shape[0])
            mask = valid_mask(_addresses(plan, read).shape, own, common)
            batch[("valid", *read.key)] = np.moveaxis(mask, 1, -1).copy() if read.key in spec.stacked_last else mask


def reads_of(anchors: Anchors, plan: Plan, spec: BatchSpec) -> Iterator[tuple[Key | str, np.ndarray]]:
    """Each array that a batch has still to read, with all its addresses, to ask the disk for before touching any."""
    for key, reads in spec.reads.items():
        if key in anchors.reader.rows.manifest.fields and key[0] not in plan.computed:
            yield key, np.concatenate([_addresses(plan, read) for read in reads], None)
    if plan.flags is None and _wants_flags(spec):
        yield WORDS, plan.rows.ravel()


def _from_index(anchors: Anchors, plan: Plan, spec: BatchSpec) -> Arrays:
    """Everything that comes from the index or from the shape, and not straight from a field."""
    shape = plan.steps.shape
    is_sequence = len(shape) > 1
    batch: Arrays = {("episode",): anchors.episode, ("expert",): anchors.expert}
    if is_sequence:
        batch = {key: _for_each_row(values, shape) for key, values in batch.items() if key in spec.keys}
    if plan.chain is not None:
        batch["episode",] = plan.chain.episodes
    if spec.info:
        for name, values in infos_in_batch(anchors.index, plan.places(anchors), spec.info).items():
            batch[name,] = np.broadcast_to(values, shape).copy()
    if spec.has_row_ids:
        batch["row_id",] = _row_ids(anchors, plan)
    batch["step",] = plan.steps
    for name, values in plan.computed.items():
        batch[name,] = values
    flags = plan.flags
    if flags is None and _wants_flags(spec):
        flags = np.empty((2, plan.rows.size), bool)
        n_step.split_flags(anchors.reader.take(WORDS, plan.rows).ravel(), flags)
        if plan.chain is not None:
            flags &= ~plan.chain.is_last.ravel()
    if flags is not None:
        batch["terminated",] = flags[0]
        batch["truncated",] = flags[1]
    if anchors.reader.rows.edits.episodes.trims:
        _follow_trims(batch, anchors, plan)

    if is_sequence:
        for key, values in batch.items():
            columns = spec.keys.get(key)
            values = values.reshape(shape)
            batch[key] = values if columns is None else values[:, columns].copy()
    batch["id",] = anchors.id
    return batch


def _for_each_row(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    repeated = np.empty(shape, values.dtype)
    repeated[...] = values[:, None]
    return repeated


def _row_ids(anchors: Anchors, plan: Plan) -> np.ndarray:
    is_step = plan.computed["mask"] if plan.chain is None else plan.chain.is_real & ~plan.chain.is_last
    places = np.broadcast_to(plan.places(anchors), is_step.shape)
    ids = np.full(is_step.shape, -1)
    ids[is_step] = ids_at(anchors.reader, anchors.index, places[is_step], plan.steps[is_step])
    return ids


def _follow_trims(batch: Arrays, anchors: Anchors, plan: Plan) -> None:
    """A trimmed episode counts its steps from the first that it keeps, and is truncated where it has lost its tail."""
    index = anchors.index
    places = plan.places(anchors)
    batch["step",] = plan.steps - index.origin[places]
    if ("truncated",) in batch:
        stops = index.stop[places]
        is_new_end = (plan.last + 1 == stops) & (stops < index.stored_stop[places])
        batch["truncated",] |= is_new_end.ravel() & ~batch["terminated",]


def _wants_flags(spec: BatchSpec) -> bool:
    return "terminated" in spec.names or "truncated" in spec.names


def _addresses(plan: Plan, read: Read) -> np.ndarray:
    addresses = getattr(plan, read.addresses)
    return addresses if read.columns is None else addresses[:, read.columns]
