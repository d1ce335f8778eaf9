"""Which keys a batch has, and of what type, given the stores' fields and the sampler's settings."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.fill.mixed_fields import common_fields, common_info
from diskreplay.sampling.fill.shape import Columns, Shape
from diskreplay.storage.manifest import TEXT, Field, Manifest
from diskreplay.store.schema import NO_REWARD, REWARD, keys_named
from diskreplay.store.view import View
from diskreplay.tree import Key, covers, name_of

_FROM_INDEX = ("terminated", "truncated", "expert", "episode", "step", "id")
_MAIN_FIELDS = ("observation", "action", "reward")


class BatchSpec(NamedTuple):
    keys: dict[Key, Columns | None]
    """Everything in a batch, in order, each with the rows of an item that it holds. None is the usual."""
    stored: dict[Key, Field]
    """The wanted fields. An observation is here if it or its next one is wanted."""
    reads: dict[Key, list[Key]]
    """For each of those, the keys of the batch that come from it."""
    widened: dict[Key, np.dtype]
    """The keys that some store of a mix holds in a narrower type."""
    texts: list[Key]
    """The wanted text fields."""
    stacked_last: list[Key]
    """The keys whose stack of frames moves to the last axis."""
    info: dict[str, str]
    """The wanted keys of episode info, with their types."""
    has_row_ids: bool
    about_next_step: list[str]
    """Which of "has_next" and "n_steps" are wanted."""
    pad: bool
    """Whether vectors are lengthened to the longest of a mix, and `valid` says what is real."""
    is_nested: bool


def batch_spec(
    manifests: list[Manifest],
    shape: Shape,
    fields: Collection[str] | None,
    added: Collection[str] = (),
    later: Collection[str] = (),
    pad: bool = False,
    is_partial: bool = False,
) -> BatchSpec:
    """`added` are the keys that the selector and the source add whatever `fields` says. Transforms add `later`.

    If it `is_partial`, the shape may name what `fields` leaves out.
    """
    stored: dict[Key, Field] = {REWARD: NO_REWARD}
    stored |= common_fields([manifest.fields for manifest in manifests], partial(_is_wanted, fields), pad)
    stored = {key: row for key, row in stored.items() if key[0] not in shape.required_keys}
    info = common_info([manifest.info_keys for manifest in manifests], partial(_is_wanted, fields or ()), stored)
    if pad:
        later = {*later, "valid"}
    offered = _offered_keys(stored, shape, added)
    offers_row_ids = not shape.is_transition and "row_id" not in {*info, *(key[0] for key in stored)}
    taken = {*info, *(key[0] for key in offered)}
    about_next_step = [name for name in ("has_next", "n_steps") if name not in taken]
    next_values = {key: _next(key) for key in stored if key[0] != "reward" and _next(key)[0] not in taken}
    if fields is None:
        chosen = [key for key in offered if key[0] != "next_observation" or key[0] in shape.default_keys]
    else:
        offered += [(name,) for name in info]
        if offers_row_ids:
            offered.append(("row_id",))
        offered += [*next_values.values(), *((name,) for name in about_next_step)]
        asked = [name for name in (*fields, *shape.required_keys, *added) if name not in later]
        chosen = [key for name in asked for key in keys_named(offered, name)]
    left_out = [
        name for name in shape.columns() if is_partial and not any(covers(name, name_of(key)) for key in chosen)
    ]
    keys = _with_columns(chosen, stored, shape, added, [*later, *left_out])
    names = frozenset(str(key[0]) for key in keys)

    reads = {}
    for key in stored:
        wanted = [key, _next(key)] if key[0] == "observation" or key in next_values else [key]
        wanted = [name for name in wanted if name in keys]
        if wanted:
            reads[key] = wanted

    if shape.marks_padding:
        named = [key for key, columns in keys.items() if columns is not None]
        named += [(name,) for name in sorted(later) if name in shape.columns()]
        keys.update(_marking("is_pad", "Offsets", named, names))
    if pad:
        keys.update(_marking("valid", "a Mix that pads", [name for own in reads.values() for name in own], names))

    widened: dict[Key, np.dtype] = {}
    stacked_last = []
    for key, wanted in reads.items():
        if any(manifest.fields.get(key, stored[key]) != stored[key] for manifest in manifests):
            widened.update((name, stored[key].dtype) for name in wanted)
        if shape.stacks_last(name_of(key)):
            stacked_last += wanted
    if "discount" in names and stored[REWARD].dtype.itemsize == 8 and len(manifests) > 1:
        widened["discount",] = np.dtype(np.float64)

    return BatchSpec(
        keys=keys,
        stored={key: stored[key] for key in reads},
        reads=reads,
        widened=widened,
        texts=[key for key in reads if stored[key].dtype == TEXT],
        stacked_last=stacked_last,
        info={name: kind for name, kind in info.items() if name in names and name not in shape.required_keys},
        has_row_ids=offers_row_ids and "row_id" in names,
        about_next_step=[name for name in about_next_step if name in names],
        pad=pad,
        is_nested=any(len(key) > 1 for key in keys),
    )


def require_worked_out(view: View, *names: str) -> None:
    """For a caller that relies on these keys of a batch, which an extra or a key of info would take the place of."""
    for name in {*(key[0] for key in view.fields), *view.episodes.info_keys()}.intersection(names):
        raise InvalidInput(
            f"{view.path} has its own {name}, which would be taken for the one that a sampler works out. "
            "Rename it: an extra with store.rename, and info with store.set_info."
        )


def _offered_keys(stored: dict[Key, Field], shape: Shape, added: Collection[str]) -> list[Key]:
    """Every key that a batch can have but those of episode info, in the order that it has them."""
    keys = [key for name in _MAIN_FIELDS for key in stored if key[0] == name]
    keys += [_next(key) for key in stored if key[0] == "observation"]
    keys += [key for key in stored if key[0] not in _MAIN_FIELDS]
    others = dict.fromkeys((*_FROM_INDEX, *shape.default_keys, *shape.required_keys, *added))
    return keys + [(name,) for name in others if name != "next_observation"]


def _with_columns(
    chosen: list[Key], stored: dict[Key, Field], shape: Shape, added: Collection[str], later: Collection[str]
) -> dict[Key, Columns | None]:
    keys: dict[Key, Columns | None] = dict.fromkeys(chosen)
    # Sorted, "observation/pixels" comes after "observation", and so overrides it.
    for name, columns in sorted(shape.columns().items()):
        if name in ("id", *added):
            raise InvalidInput(f"the shape names {name}, which has one value for a whole item. Leave it out.")
        if shape.is_transition:  # both observations stack alike, whichever of them is wanted
            named = [twin for key in keys_named(stored, name) for twin in (key, _next(key)) if twin in keys]
        else:
            named = [] if name in later else keys_named(keys, name)
        keys.update(dict.fromkeys(named, columns))
    return keys


def _is_wanted(fields: Collection[str] | None, name: str) -> bool:
    """Whether the sampler's `fields` ask for the array of a store with this name."""
    return fields is None or any(covers(asked, name) or covers(asked, f"next_{name}") for asked in fields)


def _marking(mark: str, adder: str, marked: list[Key], names: Collection[str]) -> dict[Key, None]:
    if marked and mark in names:
        raise InvalidInput(
            f"{adder} adds `{mark}`, and a store has that name too. Rename it, or leave it out of fields."
        )
    return {(mark, *key): None for key in marked}


def _next(key: Key) -> Key:
    return (f"next_{key[0]}", *key[1:])
