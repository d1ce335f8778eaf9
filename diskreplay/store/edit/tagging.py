"""`tag`, `untag` and `revert`. Each changes only which manifests are kept, or which one is the present."""

from dataclasses import replace
from functools import partial

import numpy as np

from diskreplay.errors import AlreadyExists, StorageError
from diskreplay.storage import layers, tags
from diskreplay.storage.backend import Backend
from diskreplay.storage.held_chunks import by_number, envelope, hold_for_tag
from diskreplay.storage.history import Action
from diskreplay.storage.manifest import VERSION_LAYERS, Manifest, Part, part_to_json
from diskreplay.store import claims
from diskreplay.store.edit.differences import SETTINGS, recorded
from diskreplay.store.edit.preconditions import editing, flush_before, other_recorders, require_no_take
from diskreplay.store.handle import Handle
from diskreplay.store.schema import assign_arrays, retire_arrays
from diskreplay.store.write.history_rows import note_removal
from diskreplay.store.write.layer_rows import appending, copied_group, mark_edit
from diskreplay.store.write.writer import Writer


def tag(handle: Handle, name: str) -> None:
    backend = handle.backend

    def change(manifest: Manifest) -> None:
        if tags.find_tag(backend, manifest, name):
            raise AlreadyExists(
                f"{backend.path} has a tag {name!r} already, and a tag never moves. Choose another name, or untag it "
                f"first. {tags.listing(backend, manifest)}"
            )
        manifest.tags_made += 1
        _append(backend, manifest, [replace(tags.frozen(manifest), tag=name)])
        mark_edit(backend, manifest)

    editing(handle)
    handle.write(flush_before, "tag")
    handle.write(Writer.edit, change)


def untag(handle: Handle, name: str) -> None:
    backend = handle.backend

    def change(manifest: Manifest) -> None:
        tags.require_tag(backend, manifest, name)
        replace_tags(backend, manifest, [kept for kept in tags.read_tags(backend, manifest) if kept.tag != name])
        mark_edit(backend, manifest)

    editing(handle)
    handle.write(flush_before, "untag")
    handle.write(Writer.edit, change)


def revert(handle: Handle, name: str) -> None:
    backend = handle.backend
    action = Action("revert", {"tag": name})

    def tag_to_revert_to(writer: Writer, manifest: Manifest) -> Manifest:
        kept = tags.require_tag(backend, manifest, name)
        if other_recorders(backend, manifest, writer.draft.parts):
            raise StorageError(
                f"{backend.path}: another writer is recording, and a revert would take its episodes from under it. "
                f"Close that writer first, or read the tag as it is, with at={name!r}."
            )
        if kept.renamed != manifest.renamed:
            require_no_take(writer, "revert")
        return kept

    def publish(writer: Writer) -> None:
        def change(manifest: Manifest) -> None:
            kept = tag_to_revert_to(writer, manifest)
            claims.recover(backend, manifest)
            action.undo = {
                "parts": [part_to_json(part) for part in tags.frozen(manifest).parts.values()],
                "parts_after": list(kept.parts),
                "next_episode": manifest.episodes,
                "removals": manifest.removals,
                "entries_of_tag": kept.entries,
            }
            _go_back(manifest, kept)

        flush_before(writer, "revert")
        if writer.draft.parts:
            writer.edit(partial(tag_to_revert_to, writer))  # so that a refusal cuts no episode
            writer.give_back_parts()
        writer.edit(recorded(backend, action, change))

    editing(handle)
    handle.write(publish)


def replace_tags(backend: Backend, manifest: Manifest, kept: list[Manifest]) -> None:
    """The caller holds the lock, and then publishes."""
    manifest.layers.pop(layers.TAGS, None)
    manifest.held_by_tags = {}
    manifest.held_whole = []
    if kept:
        _append(backend, manifest, kept)
    else:
        manifest.removals = []


def oversized_groups(backend: Backend, manifest: Manifest, kept: list[Manifest]) -> list[list[Part]]:
    """The states of each group that has gone on past all of them, and so has rows which nothing shows."""
    states = by_number(group for each in (manifest, *kept) for group in each.groups())
    ended = [own for own in states.values() if all(state.sealed and not state.writing for state in own)]
    return [own for own in ended if backend.has_more_than(envelope(own))]


def cut_to_size(backend: Backend, manifest: Manifest) -> None:
    """Give each oversized group a successor that shares its full chunks, and ends with the last row that is needed."""
    kept = tags.read_tags(backend, manifest)
    numbers = {}
    for states in oversized_groups(backend, manifest, kept):
        numbers[states[0].number] = copied_group(backend, manifest, states).number

    for each in (manifest, *kept) if numbers else ():
        parts = [replace(part, number=numbers.get(number, number)) for number, part in each.parts.items()]
        each.parts = {part.number: part for part in parts}
        each.layers = {
            name: replace(layer, number=numbers.get(layer.number, layer.number)) for name, layer in each.layers.items()
        }
    if numbers:
        replace_tags(backend, manifest, kept)


def _append(backend: Backend, manifest: Manifest, kept: list[Manifest]) -> None:
    lines = [layers.encode_entries([each.to_json()]) for each in kept]
    with appending(backend, manifest, layers.TAGS) as layer:
        records = []
        start = layer.group.stop["info"]
        for each, line in zip(kept, lines, strict=True):
            records.append(tags.record_of(str(each.tag), start, len(line)))
            start += len(line)
        layer.append(layers.TEXT, "info", np.frombuffer(b"".join(lines), np.uint8))
        layer.append(layers.STRETCHES, "runs", np.concatenate(records))
    for each in kept:
        hold_for_tag(manifest, each)


def _go_back(manifest: Manifest, kept: Manifest) -> None:
    """All but the counters and the versions go back. So no id, part number or array's name is used twice."""
    for name in SETTINGS:
        setattr(manifest, name, getattr(kept, name))
    retire_arrays(manifest, manifest.fields)
    assign_arrays(manifest, {key: kept.array_of(key) for key in kept.fields})
    manifest.fields = kept.fields
    manifest.parts = kept.parts
    manifest.layers = kept.layers | {name: own for name, own in manifest.layers.items() if name in VERSION_LAYERS}
    manifest.rewinds += 1
    manifest.undos += 1

    entry = manifest.entries + 1
    manifest.removals = [[*note[:-1], entry] for note in kept.removals]
    note_removal(manifest, "", entry=entry, first_tag=kept.tags_made + 1)
