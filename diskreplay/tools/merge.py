"""Join stores, views and dataset files into a new store, or rewrite one store as another kind."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.block import Block
from diskreplay.errors import InvalidInput
from diskreplay.formats.dtypes import cast, wanted_dtypes
from diskreplay.formats.new_store import PathLike, check_target, new_stores, takes_settings
from diskreplay.progress import Progress, silent
from diskreplay.storage.manifest import Field
from diskreplay.store.lost_heads import with_lost_heads
from diskreplay.store.store import Store
from diskreplay.tools.encoding import Encoding
from diskreplay.tools.merge_conflicts import all_keys, merged_attrs, merged_dtypes
from diskreplay.tools.merge_inputs import Input, MergeSource, examine_all, examine_store
from diskreplay.tools.output import BLOCK_BYTES, Meter, Written, described_input, note_origin, reading
from diskreplay.tree import Key, name_of


def merge(
    sources: Iterable[MergeSource],
    out: PathLike,
    *,
    expert: Iterable[MergeSource] = (),
    dtypes: Mapping[str, Any] | None = None,
    compress: bool | None = None,
    codecs: str | Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Written:
    """Write the episodes of several sources to a new store, which has new ids and no capacity.

    Expert marks, episode info and attributes are kept. Named elements of vectors are put in the first
    source's order. Other names, units, depth scales or frame rates are refused; of other attributes the first wins.
    Observations, actions and the reward must have the same keys and shapes everywhere; absent extras read as zeros.
    A field takes the widest of its floats, or of its integers.

    The full chunks of a large Zarr store, or of a whole segment of one, are hard-linked and take no more disk space.
    Later writes to either side do not reach the other. Selections, HDF5 stores, small stores, and sources whose
    dtypes or compression change are copied. Sources given as paths are opened one at a time.

    Args:
        sources: Stores, views, and paths of stores or of dataset files that `import_data` reads with no options.
        out: The new store. It appears whole or not at all.
        expert: Sources whose episodes all become expert. Those that are not among `sources` are added after them.
        dtypes: The dtype to store a field as, by its name. Floats may be rounded; any other change is refused.
        compress: Whether to compress images losslessly. By default, whether any source does.
        codecs: As for `open`. JPEG and video fields keep their bytes unless this names another codec for them.
        progress: Called with the steps written so far and the total, which is None if a source is a dataset file.

    Returns:
        What the new store holds, with notes on what was widened or filled in.

    Raises:
        AlreadyExists: Something is at `out`.
        InvalidInput: The sources conflict. All conflicts are listed together, before anything is written.

    Example:
        ```python
        dr.merge([store.online, "tuesday.h5"], "all.zarr", expert=["demos.npz"])
        ```
    """
    check_target(out)
    inputs = examine_all(sources, expert)
    notes: list[str] = []
    chosen = wanted_dtypes(all_keys(inputs), dtypes, "the inputs")
    targets = merged_dtypes(inputs, chosen, notes)
    notes += [f"The episodes of {each.name} are marked as expert." for each in inputs if each.expert]
    attrs = merged_attrs(inputs, targets, notes)

    sizes = [each.steps for each in inputs if each.steps is not None]
    meter = Meter(progress, sum(sizes) if len(sizes) == len(inputs) else None)
    fields = {key: Field(targets.get(key, row.dtype), row.shape) for each in inputs for key, row in each.fields.items()}
    inherited = next((each.codecs for each in inputs if each.codecs), None)
    encoding = Encoding(out, fields, compress, codecs, any(each.compress for each in inputs), inherited)
    with new_stores([(out, encoding.options())]) as (store,):
        named = [described_input(each.source) | ({"expert": True} if each.expert else {}) for each in inputs]
        note_origin(store, "merge", named, {"dtypes": dtypes, "compress": compress, "codecs": codecs})
        for each in inputs:
            if each.file is None:
                _append_store(store, each, targets, encoding, meter)
                continue
            for block in meter.count(encoding.prepare(each.file.blocks(), each.recast(targets))):
                _refuse_rounding(block, each, targets, chosen)
                _append_block(store, block, each, targets)
            notes += [f"The import of {each.name} {note}" for note in each.file.notes]
        store.update_attrs(attrs)
        encoding.finish(store)
    return Written.of(out, notes)


def convert(
    source: MergeSource,
    out: PathLike,
    *,
    compress: bool | None = None,
    codecs: str | Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Written:
    """Write a store or view to a new store of another kind.

    Unless `codecs` names a lossy one, values are the same bit for bit, as are episode ends, expert marks, info and
    attributes. Ids are new. A capacity carries over to a Zarr store. Steps are written episode by episode, so a ring
    goes on to evict whole old episodes first, even ones that parallel envs recorded side by side. An episode that has
    lost its head to a ring gets the info `evicted_steps`.

    Args:
        source: A store, a view or the path of a store.
        out: The new store: HDF5 if it ends in .h5 or .hdf5, else Zarr. It appears whole or not at all.
        compress: Whether to compress images losslessly. By default, whether `source` does.
        codecs: As for `open`. JPEG and video fields keep their bytes unless this names another codec for them.
        progress: Called with the steps written so far and the total.

    Returns:
        What the new store holds.

    Raises:
        AlreadyExists: Something is at `out`.
        InvalidInput: An HDF5 store was asked to compress, or a codec does not fit its field.

    Example:
        ```python
        dr.convert("pong.h5", "small.zarr", compress=True)
        ```
    """
    notes = []
    with reading(source) as view:
        only = examine_store(view)
        encoding = Encoding(out, only.fields, compress, codecs, only.compress, only.codecs)
        options = encoding.options()
        if takes_settings(out):
            options["capacity"] = view.capacity
        elif view.capacity:
            notes.append(f"HDF5 has no capacity, so {out} grows without limit.")
        with new_stores([(out, options)]) as (store,):
            note_origin(store, "convert", [described_input(view)], {"compress": compress, "codecs": codecs})
            _append_store(store, only, {}, encoding, Meter(progress, only.steps))
            store.update_attrs(only.attrs)
            encoding.finish(store)
    return Written.of(out, notes)


def _append_store(store: Store, each: Input, targets: Mapping[Key, np.dtype], encoding: Encoding, meter: Meter) -> None:
    with reading(each.source) as view:
        if not each.recast(targets) and not each.orders and store.add_by_linking(view, expert=each.expert):
            meter.add(len(view))
            return
        stored = with_lost_heads(view, view.blocks(None, BLOCK_BYTES, encoded=True))
        blocks = encoding.prepare(stored, each.recast(targets))
        for block in meter.count(blocks):
            _append_block(store, block, each, targets)


def _append_block(store: Store, block: Block, each: Input, targets: Mapping[Key, np.dtype]) -> None:
    block = cast(block, targets, each.name)
    in_order = {key: block.data[key][:, order] for key, order in each.orders.items() if key in block.data}
    store.add_block(replace(block, data=block.data | in_order, expert=block.expert or each.expert))


def _refuse_rounding(block: Block, each: Input, targets: Mapping[Key, np.dtype], chosen: Collection[Key]) -> None:
    """A folder's dtypes were taken from its first file. Wider floats in later ones round only if the user chose so."""
    for key, rows in block.data.items():
        target = targets.get(key, rows.dtype)
        if rows.dtype.kind == "f" and key not in chosen and not np.can_cast(rows.dtype, target):
            name = name_of(key)
            raise InvalidInput(
                f"{name} is {rows.dtype} in some files of {each.name} and {target} in others. "
                f"Choose with --dtype {name}=DTYPE."
            )
