"""`derive`: a new layer with a value for every step, which one commit lays over a field."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from diskreplay.block import End
from diskreplay.errors import InvalidInput, InvalidType, NotEnoughData, StorageError
from diskreplay.progress import Progress
from diskreplay.storage import disk, layers
from diskreplay.storage.history import Action
from diskreplay.storage.manifest import TEXT, Field, Manifest, Part
from diskreplay.storage.records import NO_NEXT
from diskreplay.store.edit.differences import recorded
from diskreplay.store.edit.fields import as_key, refuse_other_writers, set_fields
from diskreplay.store.edit.long_edit import long_edit
from diskreplay.store.edit.preconditions import editing, flush_before
from diskreplay.store.handle import Handle
from diskreplay.store.read.episode_info import infos_in_batch
from diskreplay.store.read.steps import FoundSteps, find_steps
from diskreplay.store.read.strings import read_strings
from diskreplay.store.schema import NO_REWARD, REWARD, STRINGS, as_values, check_fields, keys_listed, retire_arrays
from diskreplay.store.staging.staged_strings import StagedStrings
from diskreplay.store.write.layer_rows import GroupWriter, write_strings
from diskreplay.store.write.validate import cast, new_field, next_key
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key, name_of, nest

BATCH_BYTES = 16 << 20
"""About the most that the function is given at once, and the most that it is expected to return."""
_FIRST_BATCH = 256
"""It is not known at first how much the function returns for a step."""
_LONGEST_BATCH = 1 << 16
_FROM_INDEX = ("terminated", "truncated", "id", "episode", "step", "expert")


def derive(
    handle: Handle,
    name: Key | str,
    function: Callable[[dict[str, Any]], Any],
    fields: Iterable[Key | str] | None,
    batch_size: int | None,
    progress: Progress,
) -> None:
    editing(handle)
    if not callable(function):
        raise InvalidType(f"derive got {function!r}. Give a function that maps a batch to a value for each step.")
    if batch_size is not None and not (isinstance(batch_size, int | np.integer) and batch_size > 0):
        raise InvalidInput(f"batch_size is {batch_size!r}. Give a positive whole number, or leave it out.")
    handle.write(flush_before, "derive")

    with long_edit(handle) as job:
        reader = job.reader
        before = reader.read(lambda: reader.rows.manifest)
        key = _target(before, name)
        keys = _keys_to_read(before, fields)
        output = GroupWriter(job.backend, job.new_group(), before.capacity)
        strings = StagedStrings()
        row = None
        batches = _Batches(reader, keys, batch_size, output, progress)
        for steps, batch in batches:
            ids = steps.id
            values = _one_row_each(key, function(batch), len(ids))
            if fields is None and batch.was_listed and batch.has_given_next and batches.some_lack_next:
                raise InvalidInput(
                    f"the function goes through the whole batch, so it is unclear whether {name_of(key)} depends on "
                    f"next_observation, which some last steps of {job.backend.path} lack. Nothing was changed. Give "
                    "`fields`, with only those that it uses."
                )
            row = row or _row_for(before, key, values)
            values = cast(key, values, row, batched=True)
            if batch.has_given_next and not steps.has_next.all():
                values = values.copy()
                values[~steps.has_next] = reader.read(partial(batches.held, key, ids[~steps.has_next], values.dtype))
            with disk.blaming(job.backend.path):
                output.append_values(ids, strings.rows_for(values) if row.dtype == TEXT else values)
        if row is None:
            raise NotEnoughData(f"{job.backend.path} has no steps to derive {name_of(key)} from. Add some first.")
        with disk.blaming(job.backend.path):
            layer = output.finish()

        def swap_in(manifest: Manifest) -> None:
            if _is_overtaken(manifest, before, key, layer):
                raise StorageError(f"{job.backend.path}: {name_of(key)} was changed by another edit. Derive it again.")
            if manifest.fields.get(key, row) != row:
                # The old values go, so the layer must have a value for every step.
                own = handle.writer.draft.parts if handle.writer else ()
                refuse_other_writers(job.backend, manifest, own, [key])
                if manifest.ticket != before.ticket:
                    raise StorageError(
                        f"{job.backend.path} was written to while {name_of(key)} was derived with another dtype, so "
                        "the field is as it was. Derive it again while nothing is added, or under another name."
                    )
                retire_arrays(manifest, [key])
                set_fields(manifest, manifest.fields | {key: row})
            elif key not in manifest.fields:
                check_fields(manifest.fields, {key: row}, manifest.info_keys)
            manifest.fields[key] = row
            _lay_over(manifest, before, manifest.array_of(key), layer)
            write_strings(job.backend, manifest, strings.by_hash)

        def publish(writer: Writer) -> None:
            writer.flush()
            action = Action("derive", {"field": name_of(key)}, removes=(before.array_of(key), 0))
            job.publish(recorded(job.backend, action, swap_in))
            writer.follow_fields()

        # No add of this handle may come between the last look at its steps and a change of the field's dtype.
        handle.write(publish)


class _Batch(dict[str, Any]):
    """Notes whether the function has looked at the next observations, some of which may only be stand-ins."""

    has_given_next = False
    was_listed = False
    """A function that goes through all the fields, as to make tensors of them, may not use them all."""

    def __getitem__(self, name: str) -> Any:
        self.has_given_next |= name == "next_observation"
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        """With this overridden, `dict(batch)` and `**batch` go through `keys` and `__getitem__`."""
        self.was_listed = True
        return super().__iter__()

    # A dict's own versions of these would go through neither `__getitem__` nor `__iter__`.
    keys = Mapping.keys  # type: ignore[assignment]
    get = Mapping.get  # type: ignore[assignment]
    items = Mapping.items  # type: ignore[assignment]
    values = Mapping.values  # type: ignore[assignment]

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Batches:
    """The steps that a store has now, by rising id, with those of deleted episodes: they may be restored."""

    def __init__(self, reader: Handle, keys: list[Key], size: int | None, output: GroupWriter, progress: Progress):
        self._reader = reader
        self._keys = keys
        self._size = size
        self._output = output
        self._progress = progress
        self._manifest = reader.rows.manifest

    def __iter__(self) -> Iterator[tuple[FoundSteps, _Batch]]:
        reader = self._reader
        ranges = reader.read(lambda: reader.rows.ranges((False, True)))
        total = sum(high - low for low, high in ranges)
        done = 0
        for low, high in ranges:
            while low < high:
                wanted = np.arange(low, min(low + self._next_size(), high))
                steps, batch = reader.read(partial(self._read, wanted))
                if len(steps.id):
                    yield steps, _Batch(batch)
                low += len(wanted)
                done += len(wanted)
                self._progress(done, total)

    def held(self, key: Key, ids: np.ndarray, dtype: np.dtype) -> Any:
        """The values that these steps have now. A field that is new, or a step that is gone, has zeros."""
        rows = self._reader.rows
        blank = "" if dtype == STRINGS else 0
        if key not in self._manifest.fields:
            return blank
        values = np.full((len(ids), *self._manifest.fields[key].shape), blank, dtype)
        is_stored = rows.is_visible(ids)
        values[is_stored] = self._field(key, find_steps(rows, rows.packed_ids(ids[is_stored])))
        return values

    @cached_property
    def some_lack_next(self) -> bool:
        """Ask the index, so that a refusal comes after the first batch and not hours later."""
        return self._reader.read(self._find_unknown_next)

    def _find_unknown_next(self) -> bool:
        index = self._reader.index
        index.sync()
        firsts, stops, ends = index.if_restored(np.arange(index.size))
        return bool(((firsts < stops) & (ends >= NO_NEXT)).any())

    def _next_size(self) -> int:
        if self._size is not None:
            return self._size
        fields = self._manifest.fields
        given = sum(fields[_stored_key(key)].nbytes for key in self._keys if _stored_key(key) in fields)
        output = self._output.group.arrays.get(layers.VALUES)
        longest = _FIRST_BATCH if output is None else min(BATCH_BYTES // output.row.nbytes, _LONGEST_BATCH)
        return max(1, min(BATCH_BYTES // max(given, 1), longest))

    def _read(self, ids: np.ndarray) -> tuple[FoundSteps, dict[str, Any]]:
        rows = self._reader.rows
        index = self._reader.index
        if rows.manifest.renamed != self._manifest.renamed:
            raise StorageError(f"{rows.backend.path}: its fields were changed by another edit. Derive again.")
        steps = find_steps(rows, rows.packed_ids(ids[rows.is_visible(ids)]))
        index.sync()
        places = index.places_of(steps.episode)[0]
        firsts, stops, ends = index.if_restored(places)
        is_kept = (firsts <= steps.number) & (steps.number < stops)
        is_last = ((steps.number + 1 == stops) & (ends == End.TRUNCATED))[is_kept]
        steps = steps.only(is_kept)
        places = places[is_kept]

        terminated = (steps.entry & End.TERMINATED) != 0
        truncated = (((steps.entry & End.TRUNCATED) != 0) | is_last) & ~terminated
        numbers = steps.number - index.origin[places]
        from_index = terminated, truncated, steps.id, steps.episode, numbers, steps.expert
        arrays: dict[Key, np.ndarray] = {(name,): own.copy() for name, own in zip(_FROM_INDEX, from_index, strict=True)}
        kinds = {name: kind for name, kind in self._manifest.info_keys.items() if (name,) in self._keys}
        if kinds:
            infos = infos_in_batch(index, places, kinds)
            arrays.update(((name,), values) for name, values in infos.items())
        return steps, nest({key: arrays[key] if key in arrays else self._field(key, steps) for key in self._keys})

    def _field(self, key: Key, steps: FoundSteps) -> np.ndarray:
        rows = self._reader.rows
        if key == REWARD and key not in self._manifest.fields:
            return np.zeros(len(steps.id), NO_REWARD.dtype)
        stored = _stored_key(key)
        addresses = steps.observation + (key != stored) if stored[0] == "observation" else steps.address
        values = rows.scan(stored, addresses)
        return read_strings(rows, stored, values, addresses) if values.dtype == TEXT else values


def _target(manifest: Manifest, name: Key | str) -> Key:
    """Check all that can be checked before the function has run."""
    key = next((key for key in manifest.fields if name in (key, name_of(key))), None) or as_key(name, manifest.fields)
    if key[0] == "observation":
        raise InvalidInput(
            f"derive cannot write {name_of(key)}, since an episode has one more observation than steps. "
            'Give it a name outside of observation, such as "embedding".'
        )
    if key not in manifest.fields:
        check_fields(manifest.fields, {key: NO_REWARD}, manifest.info_keys)
    return key


def _keys_to_read(manifest: Manifest, names: Iterable[Key | str] | None) -> list[Key]:
    nexts = [next_key(key) for key in manifest.fields if key[0] == "observation"]
    usual = list(dict.fromkeys([*manifest.fields, REWARD, *nexts, *((name,) for name in _FROM_INDEX)]))
    if names is None:
        return usual
    known = [*usual, *((name,) for name in manifest.info_keys)]
    return keys_listed(known, names) or [("id",)]


def _stored_key(key: Key) -> Key:
    return ("observation", *key[1:]) if key[0] == "next_observation" else key


def _one_row_each(key: Key, result: Any, count: int) -> np.ndarray:
    values = as_values(key, list(result) if isinstance(result, tuple) else result)
    if values.shape[:1] != (count,):
        raise InvalidInput(
            f"the function returned shape {values.shape} for a batch of {count} steps, so {name_of(key)} is as it was. "
            "Have it return a value for each step."
        )
    return values


def _row_for(manifest: Manifest, key: Key, values: np.ndarray) -> Field:
    """A field that exists keeps its shape and its dtype, except that whole numbers and flags may become floats."""
    row = new_field(manifest, key, values.dtype, values.shape[1:])
    held = manifest.fields.get(key)
    if held is None:
        check_fields(manifest.fields, {key: row}, manifest.info_keys)
        return row
    if key == REWARD:
        return held
    if row.shape != held.shape:
        raise InvalidInput(
            f"the function returned shape {row.shape} a step, and {name_of(key)} has {held.shape}, so it is as it was. "
            "Have it return that shape, or derive under another name."
        )
    if TEXT in (held.dtype, row.dtype):
        return held
    if (values.dtype == bool) != (held.dtype == bool):
        return row
    are_integers = values.dtype.kind in "iu" and held.dtype.kind in "iu"
    return held if are_integers or np.can_cast(values.dtype, held.dtype, "same_kind") else row


def _is_overtaken(manifest: Manifest, before: Manifest, key: Key, layer: Part) -> bool:
    """Whether the field was edited since `before` in a way that the new layer would undo."""
    array = before.array_of(key)
    if manifest.array_of(key) != array or manifest.fields.get(key) != before.fields.get(key):
        return True
    new_parts = [part for number, part in manifest.parts.items() if number not in before.parts and part.visible]
    was_compacted = any(part.lowest_id < layer.lease for part in new_parts)
    if was_compacted and manifest.edit_count > before.edit_count + 1:
        return True  # another edit may have gone into the new parts, where nothing tells it from older values
    derived = manifest.layers.get(layers.derived(array))
    if derived is not None and derived != before.layers.get(layers.derived(array)):
        return True
    earlier = before.layers.get(layers.updated(array))
    updates = manifest.layers.get(layers.updated(array))
    if earlier is None or updates is None or updates.number != earlier.number:
        return bool(earlier and updates and earlier.sealed)  # its successor holds the earlier updates too
    return updates.start != earlier.start  # a cleaning has mixed the earlier updates in with the later ones


def _lay_over(manifest: Manifest, before: Manifest, array: str, layer: Part) -> None:
    """The new values replace the updates that were made before they were derived, and yield to later ones."""
    manifest.layers[layers.derived(array)] = layer
    name = layers.updated(array)
    earlier = before.layers.get(name)
    updates = manifest.layers.get(name)
    if earlier is None or updates is None or updates.number != earlier.number:
        return
    if updates.stop == earlier.stop:
        del manifest.layers[name]
    else:
        manifest.layers[name] = replace(updates, start=earlier.stop)
