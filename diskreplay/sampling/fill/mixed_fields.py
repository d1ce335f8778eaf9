"""The fields of a `Mix`: what its stores have in common, and how each one's differ from that."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.storage.manifest import Field
from diskreplay.store.meaning import Join, Meaning
from diskreplay.store.schema import enter_info_key, keys_named
from diskreplay.tree import Key, depth_of, name_of

Fields = Mapping[Key, Field]


def common_fields(stores: Sequence[Fields], is_wanted: Callable[[str], bool], pad: bool) -> dict[Key, Field]:
    """Return, for every field of any store, the row that can hold each store's. Only wanted fields must fit."""
    stores = [fields for fields in stores if fields]
    rows_by_key = defaultdict(list)
    for fields in stores:
        for key, row in fields.items():
            rows_by_key[key].append(row)

    common = {key: rows[0] for key, rows in rows_by_key.items()}
    wanted = [key for key in common if is_wanted(name_of(key))]
    _check_nesting(wanted)
    for key in wanted:
        rows = rows_by_key[key]
        if len(rows) < len(stores) and key[0] in ("observation", "action", "reward") and not pad:
            raise _misfit(f"one has no {name_of(key)}. Leave it out of `fields`, or give the Mix pad=True.")
        if len(set(rows)) > 1:
            common[key] = Field(_common_dtype(key, rows), _common_shape(key, rows, pad))
    return common


def element_orders(
    stores: Sequence[tuple[object, Meaning]], pad: bool, keys: Collection[Key]
) -> list[dict[Key, np.ndarray]]:
    """For stores, each given with its path: those of these vectors that `lined_up` must move or pad, with their orders.

    Stores whose numbers mean different things are refused.
    """
    join = Join([(str(path), meaning) for path, meaning in stores], set(map(name_of, keys)).__contains__, pad)
    if join.conflicts:
        raise _misfit(" ".join(join.conflicts))
    for key in keys:
        shapes = [meaning.fields[key].shape if key in meaning.fields else () for _, meaning in stores]
        for orders, shape in zip(join.orders, shapes, strict=True):
            if len(shape) == 1 and shape < max(shapes):
                orders.setdefault(key, np.arange(max(shapes)[0]))
    return join.orders


def common_info(
    stores: Sequence[Mapping[str, str]], is_wanted: Callable[[str], bool], fields: Fields
) -> dict[str, str]:
    """Return the type of every key of episode info. Only wanted keys must fit."""
    common: dict[str, str] = {}
    for info_keys in stores:
        for name, kind in info_keys.items():
            if not is_wanted(name):
                common.setdefault(name, kind)
                continue
            try:
                enter_info_key(common, name, kind, fields)
            except InvalidInput as error:
                raise _misfit(str(error)) from None
    return common


def _common_dtype(key: Key, rows: list[Field]) -> np.dtype:
    if len({row.dtype.kind in "biufc" for row in rows}) > 1:
        raise _misfit(f"{name_of(key)} is text in one and numbers in another. Leave it out of `fields`.")
    return np.result_type(*(row.dtype for row in rows))


def _common_shape(key: Key, rows: list[Field], pad: bool) -> tuple[int, ...]:
    shapes = sorted({row.shape for row in rows})
    are_vectors = all(len(shape) == 1 for shape in shapes)
    if len(shapes) > 1 and not (pad and are_vectors):
        way_out = "give the Mix pad=True" if are_vectors else "if it is an image, give the sampler an image_size"
        raise _misfit(
            f"{name_of(key)} has the shape {shapes[0]} in one and {shapes[-1]} in another. "
            f"Leave it out of `fields`, or {way_out}."
        )
    return shapes[-1]


def _check_nesting(keys: list[Key]) -> None:
    """At each place, all stores must have an array, or all a dict, or all a tuple."""
    kinds: dict[Key, type | None] = dict.fromkeys(keys)
    for key in keys:
        for depth in range(1, len(key)):
            if kinds.setdefault(key[:depth], type(key[depth])) is not type(key[depth]):
                raise _misfit(f"they nest {name_of(key[:depth])} in different ways. Rename its arrays in one of them.")


def _misfit(cause: str) -> InvalidInput:
    return InvalidInput(f"the stores of this Mix do not fit together: {cause}")


def renamed_keys(fields: Fields, rename: Mapping[str, str]) -> dict[Key, Key]:
    """The key that each field has once a `Source` has renamed some fields, or groups of them."""
    moved = {key: key for key in fields}
    for old, new in sorted(rename.items()) if fields else ():  # so "observation/a/b" overrides "observation/a"
        for key in keys_named(fields, old, " to rename"):
            moved[key] = (*new.split("/"), *key[depth_of(old, key) :])
    if len(set(moved.values())) < len(moved):
        raise InvalidInput(f"rename={dict(rename)} gives two fields one name. Rename the other one too.")
    return moved
