"""Which keys a batch has, and of what type, given the stores' fields and the sampler's settings."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.shapes import Shape
from diskreplay.storage.manifest import Field, Manifest
from diskreplay.store.fields import NO_REWARD, REWARD, check_fields, enter_info_key, keys_named
from diskreplay.tree import Key, name_of

ABOUT = ("terminated", "truncated", "expert", "episode", "step", "id")


class Contents(NamedTuple):
    keys: dict[Key, slice | None]
    """Everything in a batch, in order, with the leading rows to keep of a window."""
    names: frozenset[str]
    """The top-level keys."""
    stored: dict[Key, Field]
    """The wanted fields. An observation is here if it or its next one is wanted."""
    info: dict[str, str]
    flat: bool


def contents_of(
    manifests: list[Manifest], shape: Shape, fields: Collection[str] | None, added: tuple[str, ...]
) -> Contents:
    """`added` are the keys that the selector and the source add, whatever `fields` says."""
    stored, info = _combined(manifests)
    roots = ("observation", "action", "reward")
    observed = [key for key in stored if key[0] == "observation"]
    offered = [key for root in roots for key in stored if key[0] == root]
    offered += [("next_observation", *key[1:]) for key in observed]
    offered += [key for key in stored if key[0] not in roots]
    offered += [(name,) for name in dict.fromkeys((*ABOUT, *shape.names, *added)) if name != "next_observation"]
    if fields is None:
        chosen = [key for key in offered if key[0] != "next_observation" or key[0] in shape.names]
    else:
        offered += [(name,) for name in info]
        chosen = [key for name in (*fields, *shape.required, *added) for key in keys_named(offered, name)]
    keys: dict[Key, slice | None] = dict.fromkeys(chosen)
    for name, length in sorted((shape.lengths or {}).items()):  # "observation/pixels" comes after "observation"
        if name in ("id", *added):
            raise InvalidInput(f"lengths names {name}, which has one value for a whole window. Leave it out.")
        keys.update(dict.fromkeys(keys_named(keys, name), slice(length)))
    read = {
        key: row
        for key, row in stored.items()
        if key in keys or (("next_observation", *key[1:]) in keys and key in observed)
    }
    names = frozenset(str(key[0]) for key in keys)
    return Contents(
        keys,
        names,
        read,
        {name: info[name] for name in info if name in names},
        len(names) == len(keys) and all(len(key) == 1 for key in keys),
    )


def _combined(manifests: list[Manifest]) -> tuple[dict[Key, Field], dict[str, str]]:
    """Stores in a mix must agree on shapes. Dtypes are widened, and what one lacks reads as zeros there."""
    stored: dict[Key, Field] = {}
    info: dict[str, str] = {}
    for manifest in manifests:
        widened = {
            key: Field(np.result_type(row.dtype, stored.get(key, row).dtype), row.shape)
            for key, row in manifest.fields.items()
        }
        stored = {key: Field(widened.get(key, row).dtype, row.shape) for key, row in stored.items()}
        try:
            check_fields(stored, widened, info)
            if missing := [
                key for key in stored if widened and key not in widened and key[0] in ("observation", "action")
            ]:
                raise InvalidInput(f"one has no {name_of(missing[0])}.")
            stored.update(widened)
            for name, kind in manifest.info_keys.items():
                enter_info_key(info, name, kind, stored)
        except InvalidInput as error:
            raise InvalidInput(f"the stores of this Mix do not fit together: {error}") from None
    return {REWARD: NO_REWARD} | stored, info
