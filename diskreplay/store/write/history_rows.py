"""Writing the history. An entry goes into the same commit as its edit. The caller holds the lock, and publishes."""

import json
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any
from weakref import WeakKeyDictionary

from diskreplay.storage import layers
from diskreplay.storage.backend import Backend
from diskreplay.storage.held_chunks import holds_of
from diskreplay.storage.history import Action, HistoryEntry, find_entry, groups_to_bring_back, read_history
from diskreplay.storage.manifest import Manifest
from diskreplay.store.read.edits import FollowedLog, StagedEdit, StagedEntries
from diskreplay.store.read.episode_edits import EpisodeEdits
from diskreplay.store.read.overlays import StagedValues
from diskreplay.store.write.layer_rows import appending, replace_lines, write_edits

DERIVES_KEPT = 2
"""Each `derive` that can be undone keeps the values that it replaced, so only the latest few of a field can."""
LEAST_ENTRIES_IN_RING = 200
"""A ring keeps an entry for each run that it holds, and at least this many."""
ORIGINS = ("import", "merge", "resample", "convert")
"""These say where the data came from, so a ring keeps them all."""
_MOST_RECENT_BYTES = 2048
_MOST_REMOVALS = 24
_logs: WeakKeyDictionary[Backend, FollowedLog] = WeakKeyDictionary()


def write_with_history(backend: Backend, manifest: Manifest, edits: tuple[StagedEdit, ...]) -> None:
    """Write staged edits, and an entry for each of their actions."""
    staged = next((edit for edit in edits if isinstance(edit, StagedEntries)), StagedEntries())
    first = staged.actions[0].entry if staged.actions else None
    if first and find_entry(backend, manifest, first["number"]) == first:
        return  # an earlier attempt has published all this, and failed afterwards
    if staged.actions:
        begin_history(backend, manifest)
        inverses = _inverses(backend, manifest, staged)
        for action, inverse in zip(staged.actions, inverses, strict=True):
            record(backend, manifest, action, {"log": inverse} if inverse else {})
    elif any(line.get("deleted") for line in staged):  # a discarded take
        note_removal(manifest, "", min(min(line["episodes"]) for line in staged))
    for edit in edits:
        if isinstance(edit, StagedValues):
            note_removal(manifest, edit.array)
    write_edits(backend, manifest, edits)


def begin_history(backend: Backend, manifest: Manifest) -> None:
    """Call before an edit. In a store of an older format, it gives entries to the edits that came before."""
    if manifest.has_older_edits:
        manifest.recent_entries = read_history(backend, manifest)
        manifest.entries = manifest.undo_next = len(manifest.recent_entries)
        manifest.has_older_edits = False


def record(backend: Backend, manifest: Manifest, action: Action, undo: dict[str, Any] | None = None) -> None:
    """Add an entry. `undo` adds to what the action has for undoing it."""
    manifest.entries += 1
    entry: HistoryEntry = {
        "number": manifest.entries,
        "time": datetime.now(timezone.utc).isoformat(),
        "action": action.name,
        "details": action.details,
        "previous": manifest.undo_next,
    }
    if action.undo is not None and backend.is_editable:
        entry["undo"] = action.undo | (undo or {}) | {"tags_made": manifest.tags_made}
        _hold(manifest, entry)
    elif action.name != "undo":
        raise_floor(manifest, manifest.entries)
    if action.name != "undo":
        manifest.undo_next = manifest.entries
    if action.removes:
        note_removal(manifest, *action.removes, entry=manifest.entries)
    action.entry = json.loads(json.dumps(entry))
    manifest.recent_entries.append(action.entry)
    with suppress(OSError) if action.name == "clear" else nullcontext():  # that has to work on a full disk
        _move_recent_entries(backend, manifest)


def replace_history(backend: Backend, manifest: Manifest, entries: list[HistoryEntry]) -> None:
    manifest.layers.pop(layers.HISTORY, None)
    manifest.recent_entries = entries
    _move_recent_entries(backend, manifest)


def raise_floor(manifest: Manifest, number: int) -> None:
    """Make this entry and all before it final, and let go of what they hold."""
    manifest.undo_floor = max(manifest.undo_floor, number)
    manifest.held_for_undo = [hold for hold in manifest.held_for_undo if hold["entry"] > manifest.undo_floor]


def note_removal(manifest: Manifest, array: str, episode: int = 0, entry: int = 0, first_tag: int = 1) -> None:
    """Note that the tags so far may show what the store no longer does, so that `copy` can tell.

    Args:
        manifest: The store.
        array: That of the values which were replaced, or "" for whole steps and for info.
        episode: The lowest id of the episodes that have lost something.
        entry: The entry that takes the note along if it is undone, if any.
        first_tag: The number of the first tag that is concerned.
    """
    if layers.TAGS not in manifest.layers or first_tag > manifest.tags_made:
        return
    for first, last, own_array, own_episode, own_entry in manifest.removals:
        covers = first <= first_tag and last == manifest.tags_made and own_array == array and own_episode <= episode
        if covers and (entry or not own_entry):
            return
    manifest.removals.append([first_tag, manifest.tags_made, array, episode, entry])
    if len(manifest.removals) > _MOST_REMOVALS:  # fewer notes, which name more tags
        lowest: dict[str, int] = {}
        for _, _, own_array, own_episode, _ in manifest.removals:
            lowest[own_array] = min(own_episode, lowest.get(own_array, own_episode))
        manifest.removals = [[1, manifest.tags_made, *pair, 0] for pair in lowest.items()]


def edits_in(backend: Backend, manifest: Manifest) -> EpisodeEdits:
    """What the log of a published manifest says. It must not be changed."""
    log = _logs.setdefault(backend, FollowedLog())
    log.move_to(backend, manifest.layers.get(layers.LOG))
    return log.episodes


def _inverses(backend: Backend, manifest: Manifest, staged: StagedEntries) -> list[list[layers.Entry]]:
    """For each action, the lines of the log that would take its own back."""
    if not staged:
        return [[] for _ in staged.actions]
    edits = edits_in(backend, manifest).only({episode for line in staged for episode in line["episodes"]})
    inverses = []
    for line in staged:
        inverses.append(edits.inverse_of(line))
        edits.apply([line])
    return [[line for own in reversed(action.lines) for line in inverses[own]] for action in staged.actions]


def _hold(manifest: Manifest, entry: HistoryEntry) -> None:
    """Keep the files that undoing the entry needs."""
    groups = groups_to_bring_back(entry["undo"])
    if not groups:
        return
    field = entry["details"]["field"] if entry["action"] == "derive" else None
    manifest.held_for_undo.append({"entry": entry["number"], "derives": field, "chunks": holds_of(groups)})
    derives = [hold["entry"] for hold in manifest.held_for_undo if field and hold["derives"] == field]
    if len(derives) > DERIVES_KEPT:
        raise_floor(manifest, derives[-DERIVES_KEPT - 1])


def _move_recent_entries(backend: Backend, manifest: Manifest) -> None:
    """Every commit writes the manifest, so it keeps few. An HDF5 store has no layers, and only imports to list."""
    if not backend.is_editable or len(json.dumps(manifest.recent_entries)) <= _MOST_RECENT_BYTES:
        return
    with appending(backend, manifest, layers.HISTORY) as layer:
        layer.append_entries(manifest.recent_entries)
    manifest.recent_entries = []
    if manifest.capacity and layer.group.stop["info"] > layer.group.clean_at:
        _forget_oldest(backend, manifest)


def _forget_oldest(backend: Backend, manifest: Manifest) -> None:
    """Keep a ring's history from growing for ever, as it would while its episodes are labelled and evicted."""
    entries = read_history(backend, manifest)
    runs = sum(part.stop["runs"] - part.start["runs"] for part in manifest.parts.values())
    floor = manifest.entries - max(runs, LEAST_ENTRIES_IN_RING)
    kept = [entry for entry in entries if entry["number"] > floor or entry["action"] in ORIGINS]
    if len(kept) < len(entries):
        raise_floor(manifest, floor)
        replace_lines(backend, manifest, layers.HISTORY, kept)
    layer = manifest.layers[layers.HISTORY]
    manifest.layers[layers.HISTORY] = replace(layer, clean_at=layer.stop["info"] * 3 // 2)
