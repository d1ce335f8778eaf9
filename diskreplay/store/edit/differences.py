"""What an edit has changed in the manifest, in a form that can be put back after other things have been added."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from diskreplay.block import ranges
from diskreplay.errors import InvalidInput
from diskreplay.storage import layers
from diskreplay.storage.backend import Backend
from diskreplay.storage.history import Action
from diskreplay.storage.manifest import (
    VERSION_LAYERS,
    Manifest,
    Part,
    fields_to_json,
    part_from_json,
    part_to_json,
    row_from_json,
)
from diskreplay.store.read.edits import EditedStrings
from diskreplay.store.read.overlays import checked_batches, records_of
from diskreplay.store.schema import REQUIRED, assign_arrays, check_fields, retire_arrays
from diskreplay.store.write.history_rows import begin_history, record
from diskreplay.store.write.layer_rows import appending, mark_edit, write_strings
from diskreplay.tree import Key, name_of

SETTINGS = ("attrs", "capacity", "codecs", "compress", "dtypes", "info_keys")


class Conflict(Exception):
    """Putting something back would harm what came after. The message completes "it cannot be undone, since"."""


def recorded(backend: Backend, action: Action, change: Callable[[Manifest], object]) -> Callable[[Manifest], None]:
    """Make a change of the manifest an edit with an entry, which `undo` can take back."""

    def change_and_record(manifest: Manifest) -> None:
        begin_history(backend, manifest)
        before = manifest.copy()
        change(manifest)
        layers.drop_unused(manifest)
        mark_edit(backend, manifest)
        record(backend, manifest, action, difference(before, manifest) | _changed_layers(before, manifest))

    return change_and_record


def difference(before: Manifest, after: Manifest) -> dict[str, Any]:
    """The fields and the settings as they were, where they have changed, and how far the parts reached."""
    undo: dict[str, Any] = {"runs": {str(number): part.stop["runs"] for number, part in before.parts.items()}}
    if settings := _way_back(_settings_of(before), _settings_of(after))["keys"]:
        undo["settings"] = settings
    if fields_to_json(before) != fields_to_json(after):
        undo["fields"] = fields_to_json(before)
        undo["new_arrays"] = sorted(set(map(after.array_of, after.fields)) - set(map(before.array_of, before.fields)))
    return undo


def put_back_settings(manifest: Manifest, undo: dict[str, Any]) -> None:
    for name, way in undo.get("settings", {}).items():
        setattr(manifest, name, _gone_back(getattr(manifest, name), way))


def put_back_layers(backend: Backend, manifest: Manifest, undo: dict[str, Any]) -> None:
    """Bring back the earlier layers, with what `update` has written since."""
    for name, change in undo.get("layers", {}).items():
        present = manifest.layers.pop(name, None)
        if change["before"]:
            manifest.layers[name] = part_from_json(change["before"])
        if present and name == layers.STRINGS:
            write_strings(backend, manifest, EditedStrings().by_hash(backend, present))
        elif present and name == layers.updated(str(layers.array_under(name))):
            _carry_updates(backend, manifest, name, present, *change["runs_after"])


def put_back_fields(manifest: Manifest, undo: dict[str, Any], was_added_to: bool) -> list[Key]:
    """Bring back the earlier fields. A new one stays if it has been given values since.

    Returns:
        The keys that a recorder could not go on with: those that come back, and changed observations and actions.
    """
    if "fields" not in undo:
        return []
    present = {key: manifest.array_of(key) for key in manifest.fields}
    arrays = {tuple(entry["key"]): entry["array"] for entry in undo["fields"]}
    fields = {tuple(entry["key"]): row_from_json(entry) for entry in undo["fields"]}
    earlier = set(arrays.values())
    stored = {name for part in manifest.parts.values() for name in part.arrays} if was_added_to else set()

    for key, array in present.items():
        is_new = array in undo["new_arrays"]
        if array in earlier or (is_new and array not in stored and layers.updated(array) not in manifest.layers):
            continue
        try:
            if key in fields or (is_new and "parts" in undo):
                raise InvalidInput
            if key[0] not in REQUIRED:
                check_fields(fields, {key: manifest.fields[key]}, manifest.info_keys)
        except InvalidInput:
            raise Conflict(f"{name_of(key)} has been given values since, which would be lost") from None
        arrays[key] = array
        fields[key] = manifest.fields[key]

    returning = [key for key, array in arrays.items() if array not in present.values()]
    for key in returning:
        if key[0] in REQUIRED and was_added_to:
            raise Conflict(f"steps have been added since, which have no {name_of(key)}")
        if len(key) == 1 and key[0] in manifest.info_keys:
            raise Conflict(f"{key[0]} has since become a key of episode info")
    changed = [key for key in present | arrays if present.get(key) != arrays.get(key)]
    retire_arrays(manifest, changed)
    assign_arrays(manifest, arrays)
    manifest.fields = fields
    for number, part in manifest.parts.items():  # an array that has ended cannot go on
        if any(arrays[key] in part.arrays and part.arrays[arrays[key]].stop is not None for key in returning):
            manifest.parts[number] = replace(part, sealed=True)
    return returning + [key for key in changed if key[0] in REQUIRED]


def _changed_layers(before: Manifest, after: Manifest) -> dict[str, Any]:
    changes = {}
    for name in (before.layers | after.layers).keys() - set(VERSION_LAYERS):
        earlier = before.layers.get(name)
        later = after.layers.get(name)
        has_only_more_strings = name == layers.STRINGS and later and not later.sealed
        if earlier != later and not has_only_more_strings:
            changes[name] = {
                "before": earlier and part_to_json(replace(earlier, sealed=True)),
                "runs_after": [later.start["runs"], later.stop["runs"]] if later else [0, 0],
            }
    return {"layers": changes} if changes else {}


def _carry_updates(backend: Backend, manifest: Manifest, name: str, present: Part, start: int, stop: int) -> None:
    """Append the stretches that a layer of updates has gained since it had those from `start` to `stop`."""
    if stop and present.start["runs"] != start:
        raise Conflict("too many steps have been updated since, to tell their values from earlier ones")
    later = range(max(stop, present.start["runs"]), present.stop["runs"])
    if later:
        with appending(backend, manifest, name) as updates:
            for records, values in checked_batches(backend, present, records_of(backend, present, later)):
                updates.append_values(ranges(records[:, layers.FIRST_ID], records[:, layers.COUNT]), values)


def _settings_of(manifest: Manifest) -> dict[str, Any]:
    return {name: getattr(manifest, name) for name in SETTINGS}


def _way_back(before: Any, after: Any) -> dict[str, Any]:
    """How to make a JSON value what it was, while leaving what is later put beside it."""
    if isinstance(before, dict) and isinstance(after, dict):
        added: dict[str, Any] = {name: {} for name in after.keys() - before.keys()}
        changed = [name for name in before if name not in after or before[name] != after[name]]
        return {"keys": added | {name: _way_back(before[name], after.get(name)) for name in changed}}
    if isinstance(before, list) and isinstance(after, list) and after[: len(before)] == before:
        return {"added": after[len(before) :]}
    return {"value": before}


def _gone_back(value: Any, way: dict[str, Any]) -> Any:
    if "value" in way:
        return way["value"]
    if "added" in way and isinstance(value, list):
        added = set(map(repr, way["added"]))
        return [item for item in value if repr(item) not in added]
    if "keys" in way and isinstance(value, dict):
        ways = way["keys"]
        back = {name: _gone_back(value.get(name), own) for name, own in ways.items() if "value" in own or name in value}
        return {name: own for name, own in (value | back).items() if ways.get(name) != {}}
    return value
