"""Renaming and dropping fields. Only the manifest changes: which array, if any, each name leads to."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from diskreplay.errors import InvalidInput, InvalidType, StorageError
from diskreplay.storage.backend import Backend
from diskreplay.storage.history import Action
from diskreplay.storage.manifest import Field, Manifest, space_of
from diskreplay.store.edit.differences import recorded
from diskreplay.store.edit.preconditions import editing, flush_before, other_recorders, require_no_take
from diskreplay.store.handle import Handle
from diskreplay.store.meaning import Meaning
from diskreplay.store.schema import REQUIRED, REWARD, assign_arrays, check_fields, keys_named, retire_arrays
from diskreplay.store.write.writer import Writer
from diskreplay.tree import MAX_DEPTH, Key, covers, depth_of, name_of, spelled_out

Change = Callable[[Manifest], list[Key]]
"""Changes the fields of a manifest, and returns the keys that it has touched."""


def rename(handle: Handle, old: Key | str, new: Key | str) -> None:
    action = Action("rename", {"old": spelled_out(old), "new": spelled_out(new)})
    _change_fields(handle, action, lambda manifest: rename_in(manifest, old, new))


def drop(handle: Handle, names: Collection[Key | str]) -> None:
    _change_fields(
        handle, Action("drop", {"fields": list(map(spelled_out, names))}), lambda manifest: drop_from(manifest, names)
    )


def rename_in(manifest: Manifest, old: Key | str, new: Key | str) -> list[Key]:
    keys = keys_named(manifest.fields, old)
    depth = depth_of(spelled_out(old), keys[0])
    prefix = as_key(new, manifest.fields)
    moved = {key: prefix + key[depth:] for key in keys}
    if prefix == keys[0][:depth]:
        return []
    if space_of(prefix) != space_of(keys[0]):
        raise InvalidInput(
            f"{spelled_out(old)} cannot become {name_of(prefix)}, since an episode has one more observation than it "
            "has of anything else. Rename within observation, or outside of it."
        )

    others = {key: row for key, row in manifest.fields.items() if key not in moved}
    taken = [key for key in others if key[: len(prefix)] == prefix or key == prefix[: len(key)]]
    if taken:
        raise InvalidInput(f"there is a field {name_of(taken[0])} already. Drop it first, or choose another name.")
    if prefix[0] not in REQUIRED:
        check_fields(others, {target: manifest.fields[key] for key, target in moved.items()}, manifest.info_keys)
    if prefix == REWARD and manifest.fields[keys[0]].dtype.kind != "f":
        raise InvalidType(f"{spelled_out(old)} does not hold floats, and rewards do. Use derive to convert it.")

    fields = {moved.get(key, key): row for key, row in manifest.fields.items()}
    _check_what_is_left(manifest.fields, fields)
    arrays = {target: manifest.array_of(key) for key, target in moved.items()}
    retire_arrays(manifest, keys)
    assign_arrays(manifest, arrays)
    set_fields(manifest, fields, {key: moved.get(key, key) for key in manifest.fields})
    _rename_in_settings(manifest, spelled_out(old), name_of(prefix))
    return [*keys, *moved.values()]


def drop_from(manifest: Manifest, names: Collection[Key | str]) -> list[Key]:
    keys = [key for name in names for key in keys_named(manifest.fields, name)]
    fields = {key: row for key, row in manifest.fields.items() if key not in keys}
    _check_what_is_left(manifest.fields, fields)
    retire_arrays(manifest, keys)
    set_fields(manifest, fields)
    for name in names:
        _rename_in_settings(manifest, spelled_out(name), None)
    return keys


def set_fields(manifest: Manifest, fields: dict[Key, Field], moved: Mapping[Key, Key] | None = None) -> None:
    """Replace the fields, and have what they mean follow."""
    manifest.attrs = dict(Meaning(manifest.attrs, manifest.fields).changed(fields, moved).attrs)
    manifest.fields = fields


def as_key(name: Key | str, fields: Collection[Key]) -> Key:
    """The path that a name spells. A number is a position where the store has a tuple, and a dict key elsewhere."""
    path = tuple(name.split("/")) if isinstance(name, str) else name
    is_path = isinstance(path, tuple) and all(isinstance(step, str | int) and step != "" for step in path)
    if not is_path or not 0 < len(path) <= MAX_DEPTH or not isinstance(path[0], str):
        raise InvalidType(f'{name!r} is not a field\'s name. Give one such as "embedding" or "observation/wrist".')
    key: Key = ()
    for step in path:
        in_tuple = any(known[: len(key) + 1] == (*key, 0) for known in fields)
        key += (int(step) if in_tuple and str(step).isdecimal() else step,)
    return key


def refuse_other_writers(backend: Backend, manifest: Manifest, own: Collection[int], keys: Collection[Key]) -> None:
    """A recorder could not go on once its observations or actions no longer fit the store."""
    if other_recorders(backend, manifest, own):
        raise StorageError(
            f"{backend.path}: another writer is recording {name_of(next(iter(keys)))}, and its steps would be refused "
            "after this edit. Close that writer first."
        )


def _change_fields(handle: Handle, action: Action, change: Change) -> None:
    editing(handle)

    def publish(writer: Writer) -> None:
        def checked(manifest: Manifest) -> list[Key]:
            keys = change(manifest)
            required = [key for key in keys if key[0] in REQUIRED]
            if required:
                refuse_other_writers(writer.backend, manifest, writer.draft.parts, required)
            return keys

        require_no_take(writer, action.name)
        flush_before(writer, action.name)
        writer.reread_manifest()
        keys = checked(writer.manifest.copy())  # a rehearsal, so that a refused edit cuts no episode
        if any(key[0] in REQUIRED for key in keys):
            writer.give_back_parts()
        if keys:
            writer.edit(recorded(writer.backend, action, checked))
        writer.follow_fields()

    handle.write(publish)


def _check_what_is_left(before: Collection[Key], after: Collection[Key]) -> None:
    for name in REQUIRED:
        if any(key[0] == name for key in before) and not any(key[0] == name for key in after):
            raise InvalidInput(f"that would leave the store with no {name}, and every step has one. Keep a part of it.")
    children: dict[Key, set[str | int]] = {}
    for key in after:
        for depth in range(1, len(key)):
            children.setdefault(key[:depth], set()).add(key[depth])
    for parent, names in children.items():
        if any(isinstance(name, int) for name in names) and names != set(range(len(names))):
            raise InvalidInput(
                f"{name_of(parent)} is a tuple, and would be left with {sorted(map(str, names))} for its positions. "
                "Only its last element can go. To keep others, write a new store with `diskreplay resample`."
            )


def _rename_in_settings(manifest: Manifest, old: str, new: str | None) -> None:
    """Have whatever goes by fields' names follow. With no `new` name, the entries are removed."""

    def followed(by_name: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in by_name.items() if not covers(old, name)}
        if new is None:
            return kept
        return kept | {new + name[len(old) :]: value for name, value in by_name.items() if covers(old, name)}

    manifest.dtypes = followed(manifest.dtypes)
    if isinstance(manifest.codecs, dict):
        manifest.codecs = followed(manifest.codecs) or None
