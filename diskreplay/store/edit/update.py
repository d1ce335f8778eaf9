"""`update`: new values for some steps. They wait in RAM beside new steps, and are committed with them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, UnknownKey
from diskreplay.store.claims import ID_BITS
from diskreplay.store.edit.preconditions import editing
from diskreplay.store.handle import Handle
from diskreplay.store.ids import as_ids
from diskreplay.store.schema import REQUIRED, as_values
from diskreplay.store.write.validate import conform
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key, flatten, name_of


def update(handle: Handle, ids: Any, values: Mapping[str, Any]) -> None:
    editing(handle)
    ids = as_ids(ids, partial(handle.read, handle.rows.highest_id, refresh=True))
    given = {key: value for name, value in values.items() for key, value in flatten(value, (name,)).items()}
    arrays = {key: _one_row_each(key, value, ids.shape) for key, value in given.items()}
    ids = ids.ravel()

    def stage(writer: Writer, is_stored: np.ndarray) -> None:
        if writer.manifest.stamp is None or not writer.backend.is_current(writer.manifest):
            writer.reread_manifest()  # another writer may have declared, renamed or replaced the fields
        rows, new_fields = conform(writer.manifest, arrays, batched=True)
        if new_fields:
            writer.declare(new_fields, {}, {})
        if rows and is_stored.any():
            kept = slice(None) if is_stored.all() else is_stored
            values = {writer.manifest.array_of(key): own[kept] for key, own in rows.items()}
            try:
                writer.stage_values(ids[kept], values)
            finally:
                handle.rows.note_update(values.keys(), ids[kept])

    with handle.lock:
        is_stored = handle.read(lambda: handle.rows.is_visible(ids))
        # A sampler in another process may have drawn from a later commit than this handle's.
        if (ids[~is_stored] >= 0).any() and handle.refresh(wait=True):
            is_stored = handle.read(lambda: handle.rows.is_visible(ids))
        if not is_stored.all():
            _refuse_foreign(handle, int(ids.max()))
        handle.write(stage, is_stored)


def _refuse_foreign(handle: Handle, highest: int) -> None:
    if highest >= 1 << ID_BITS:
        raise InvalidInput(
            f"the ids include {highest}, which comes from a later store of a Mix. "
            f'Update each store with its own rows, and with batch["id"] % 2**{ID_BITS}.'
        )
    if highest >= handle.rows.manifest.next_id:
        raise UnknownKey(f"{handle.backend.path} has never had a step with id {highest}. Give this store's own ids.")


def _one_row_each(key: Key, value: Any, leading: tuple[int, ...]) -> np.ndarray:
    if key[0] in REQUIRED:
        raise InvalidInput(f"update changes the reward and extras, and not the {key[0]}. For an action, use derive.")
    array = as_values(key, value)
    if array.shape[: len(leading)] != leading:
        raise InvalidInput(f"{name_of(key)} has shape {array.shape}, and the ids {leading}. Give a value for each id.")
    return array.reshape(np.prod(leading, dtype=int), *array.shape[len(leading) :])
