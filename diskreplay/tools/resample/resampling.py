"""Write chosen episodes, steps and fields of a store to a new one."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.formats.dtypes import cast, named, still_true, wanted_dtypes
from diskreplay.formats.filters import Filters, check_whole_number
from diskreplay.formats.new_store import PathLike, new_stores, takes_settings
from diskreplay.progress import Progress, silent
from diskreplay.storage.codecs.by_name import is_lossy
from diskreplay.storage.codecs.settings import named_codec
from diskreplay.storage.manifest import Field
from diskreplay.store.image_sizes import as_image_size, resized_fields
from diskreplay.store.lost_heads import with_lost_heads
from diskreplay.store.meaning import SPACES, Meaning, as_distances
from diskreplay.store.schema import REWARD
from diskreplay.store.view import View, field_codecs
from diskreplay.tools.encoding import Encoding
from diskreplay.tools.output import BLOCK_BYTES, Meter, Written, described_input, note_origin, reading
from diskreplay.tools.resample.frame_skip import could_be_state, skip_frames, state_moved_by
from diskreplay.tree import Key, flatten, name_of, nest


def resample(
    source: View | PathLike,
    out: PathLike,
    *,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    where: Mapping[str, Any] | None = None,
    drop: Collection[int] = (),
    drop_ids: Collection[int] = (),
    top: float | None = None,
    fraction: float | None = None,
    count: int | None = None,
    expert_share: float | None = None,
    balance: str | None = None,
    validation: tuple[float, PathLike] | None = None,
    every: int = 1,
    actions: str | None = None,
    keep_fields: Collection[str] = (),
    drop_fields: Collection[str] = (),
    dtypes: Mapping[str, Any] | None = None,
    image_size: tuple[int, int] | Mapping[str, Any] | None = None,
    depth_unit: str | None = None,
    mark_expert: bool = False,
    seed: int = 0,
    compress: bool | None = None,
    codecs: str | Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> list[Written]:
    """Write chosen episodes, steps and fields to a new store.

    The options combine, and apply in the order below. Episodes keep their order, ends and info, and get new ids.
    The frame rate, names, depth scales and spaces follow what is done to the steps.

    Args:
        source: A store, a view or the path of a store.
        out: The new store. It appears whole or not at all.
        min_return: Keep episodes with at least this return. An episode has none to go by, here and for `top`, if a
            ring has evicted its first steps, it is still being recorded, or it was cut and `where` names no end.
        max_return: Keep episodes with at most this return.
        min_length: Keep episodes with at least this many steps.
        max_length: Keep episodes with at most this many steps.
        where: Maps columns of `source.episodes` ("end", "expert", info keys) to a value or a list of values. An
            episode must have one of the values of every column. A missing value is not False, 0 or "".
        drop: Positions in `source` of episodes to leave out.
        drop_ids: Ids of episodes to leave out.
        top: Keep this share of the episodes that are left, the best by return, and at least one.
        fraction: Keep this share of them at random, with expert and online in the proportion they had.
        count: Keep this many, in the same way.
        expert_share: Drop random episodes of one segment until about this share of the steps is expert.
        balance: A key of episode info. Each of its values keeps the same number of episodes, drawn at random, and
            episodes that lack it are left out. The four options above, and `validation`, then apply to each value.
        validation: A share and a path. That share of the episodes goes, at random, to a second new store. It appears
            just before `out`. If a kill strikes between the two, the same call may be made again.
        every: Keep each k-th step, with the summed reward of the k steps that it stands for. Ends and final
            observations stay.
        actions: What becomes of the k actions, where they are floats: the "first" suits targets, their "sum" suits
            changes of position, and their "mean" velocities. By default the first, which is refused if the state is
            seen to move by the action at each step.
        keep_fields: Keep only these fields. Observations and actions stay whole unless a part of them is named.
        drop_fields: Leave out these fields.
        dtypes: The dtype to store a field as, by its name. Floats may be rounded; any other change is refused.
        image_size: Resize images, as `Sampler` does: (height, width), or a dict of those by field. A resized JPEG or
            video field is encoded again if `codecs` or the source's own setting names a codec, and else kept exact.
        depth_unit: Convert every depth image to "mm", as uint16, or to "m", as float32.
        mark_expert: Write all chosen episodes as expert.
        seed: The same seed gives the same random choices.
        compress: Whether to compress images losslessly. By default, whether `source` does.
        codecs: As for `open`. JPEG and video fields keep their bytes unless this names another codec for them.
        progress: Called with the steps read so far and the total.

    Returns:
        What `out` holds and then, with `validation`, what the second store holds.

    Raises:
        AlreadyExists: Something is at `out` or at the path of `validation`.
        NotEnoughData: No episode passes the filters, or too few for `count` or `validation`.
        UnknownKey: A field, a column or an episode id is not in `source`.
        InvalidInput: An option is out of its range.

    Example:
        ```python
        train, val = dr.resample("all.zarr", "train.zarr", where={"task": "lift"}, validation=(0.1, "val.zarr"))
        ```
    """
    options = {name: value for name, value in locals().items() if name not in ("source", "out", "progress")}
    bounds = min_return, max_return, min_length, max_length
    filters = Filters(*bounds, where, drop, drop_ids, top, fraction, count, expert_share, balance, seed)
    check_whole_number("every", every, least=1)
    if actions not in (None, "first", "sum", "mean"):
        raise InvalidInput(f"actions cannot be {actions!r}. Give first, sum or mean.")
    if validation:
        _check_validation(*validation, out)
    paths = [out, validation[1]] if validation else [out]
    sizes = as_image_size(image_size)
    notes: list[str] = []

    with reading(source) as view:
        inputs = [described_input(view)]
        options["validation"] = validation and validation[0]
        groups = filters.choose(view, notes, validation[0] if validation else None)
        new_keys = _kept_fields(view, keep_fields, drop_fields)
        targets = wanted_dtypes(view.fields, dtypes, view.path)
        left_out = [key for key in view.fields if key not in new_keys]
        if left_out:
            notes.append(f"Left out: {', '.join(map(name_of, left_out))}.")
        combined = _actions_to_combine(groups[0], new_keys, actions, notes) if every > 1 else []
        if every > 1 and ("language_events",) in new_keys:
            notes.append("The language events of the steps that are skipped are left out with them.")
        summed, averaged = (combined, []) if actions == "sum" else ([], combined)
        recast = [key for key, dtype in targets.items() if dtype != view.fields[key].dtype]
        if every > 1:  # totals go back to their fields' dtypes, if they fit
            targets = {key: view.fields[key].dtype for key in (REWARD, *combined) if key in new_keys} | targets

        before = Meaning(still_true(view.attrs, [*left_out, *recast], whole=False), view.fields)
        kept = before.thinned(every, actions or "first").changed({key: view.fields[key] for key in new_keys})
        (resized,) = resized_fields([kept], sizes)
        converted = kept.depth_images() if depth_unit else []
        after = kept.in_depth_unit(depth_unit) if depth_unit else kept
        fields = {
            key: Field(targets.get(key, row.dtype), resized.get(key, row).shape) for key, row in after.fields.items()
        }
        attrs = after.changed({new_keys[key]: row for key, row in fields.items()}, new_keys).attrs

        encodings = [Encoding(path, fields, compress, codecs, view.compress, view.codecs) for path in paths]
        for path, encoding in zip(paths, encodings, strict=True):
            if takes_settings(path):
                encoding.ask_for(_own_lossy_codecs(view, resized))

        meter = Meter(progress, sum(map(len, groups)))
        with new_stores([(path, each.options()) for path, each in zip(paths, encodings, strict=True)]) as stores:
            for store, episodes, encoding in zip(stores, groups, encodings, strict=True):
                note_origin(store, "resample", inputs, options | {"is_validation": store is not stores[0] or None})
                blocks = episodes.blocks(list(new_keys), BLOCK_BYTES, encoded=True)
                blocks = meter.count(with_lost_heads(episodes, blocks))
                if every > 1:
                    blocks = skip_frames(blocks, every, summed, averaged)
                for block in encoding.prepare(blocks, [*recast, *converted], resized):
                    for key in converted:
                        block.data[key] = as_distances(block.data[key], kept.depth(key) or {}, str(depth_unit))
                    data = {new_keys[key]: array for key, array in cast(block, targets, view.path).data.items()}
                    store.add_block(replace(block, data=data, expert=block.expert or mark_expert))
                store.update_attrs(attrs)
                encoding.finish(store)
        notes += _notes_on_resizing(view, resized, out)
    return [Written.of(out, notes), *(Written.of(path, ()) for path in paths[1:])]


def _actions_to_combine(view: View, kept: Collection[Key], actions: str | None, notes: list[str]) -> list[Key]:
    """Return the parts of the action to add up or to average when steps are skipped."""
    floats = [key for key in kept if key[0] == "action" and view.fields[key].dtype.kind == "f"]
    if actions in ("sum", "mean"):
        if not floats:
            raise InvalidInput(f"the actions of {view.path} are not floats, so they have no {actions}. Give first.")
        return floats
    if actions is None and floats:
        vectors = [key for key, row in view.fields.items() if key[0] in SPACES and could_be_state(row.shape, row.dtype)]
        block = next(view.blocks(vectors, BLOCK_BYTES, check=False))
        for key in floats:
            if key in vectors and (state := state_moved_by(block, key)):
                raise InvalidInput(
                    f"{name_of(state)} moves by {name_of(key)} at each step, so one action of several would fall "
                    "short. Give --actions sum (actions=) to add them up, or first or mean."
                )
        notes.append("Each step keeps the first of the actions that it stands for. --actions can sum or average them.")
    return []


def _own_lossy_codecs(view: View, keys: Collection[Key]) -> dict[str, str]:
    """The lossy codecs that these fields have because the store's setting names them."""
    in_use = field_codecs(view)
    lossy = [key for key in keys if is_lossy(in_use[key])]
    return {
        name_of(key): in_use[key] for key in lossy if named_codec(view.codecs, key, view.fields[key]) == in_use[key]
    }


def _notes_on_resizing(view: View, resized: Collection[Key], out: PathLike) -> Iterator[str]:
    before = field_codecs(view)
    with reading(out) as written:
        after = field_codecs(written)
    for key in resized:
        if not is_lossy(before[key]) or key not in after:
            continue
        if is_lossy(after[key]):
            yield f"{name_of(key)} was decoded to be resized, and encoded again as {after[key]}."
        else:
            yield f"{name_of(key)} was {before[key]}, and is now exact. With --codec it would take far less space."


def _check_validation(share: float, path: PathLike, out: PathLike) -> None:
    if not 0 < share < 1:
        raise InvalidInput(f"validation cannot be {share}. Give a share between 0 and 1.")
    second = Path(path).expanduser().resolve()
    first = Path(out).expanduser().resolve()
    if second.is_relative_to(first):
        raise InvalidInput(f"the validation store would be written at or inside {out}. Give it a path of its own.")
    if first.is_relative_to(second):
        raise InvalidInput(f"{out} would be written inside the validation store. Give it a path of its own.")


def _kept_fields(view: View, keep: Collection[str], drop: Collection[str]) -> dict[Key, Key]:
    """Map each field that stays to its key in the new store."""
    wanted = named(view.fields, keep, view.path)
    unwanted = named(view.fields, drop, view.path)
    if wanted:
        kept_whole = set(SPACES) - {key[0] for key in wanted}
        keys = [key for key in view.fields if key in wanted or key[0] in kept_whole]
    else:
        keys = list(view.fields)
    keys = [key for key in keys if key not in unwanted]

    lost = {key[0] for key in view.fields} - {key[0] for key in keys}
    for name in sorted(SPACES):
        if name in lost:
            raise InvalidInput(f"a store needs its {name}. Keep at least one part of it.")

    # Nesting the keys and flattening them again numbers the rest of a tuple from 0.
    renumbered = flatten(nest({key: number for number, key in enumerate(keys)}))
    return {keys[number]: new_key for new_key, number in renumbered.items()}
