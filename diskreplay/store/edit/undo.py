"""`undo`: one commit that takes back the latest entry of the history, and leaves what was added since."""

from typing import Any, NamedTuple

import numpy as np

from diskreplay.errors import InvalidInput, StorageError
from diskreplay.storage.backend import Backend
from diskreplay.storage.history import Action, HistoryEntry, can_be_undone, find_entry, read_history
from diskreplay.storage.manifest import Manifest, part_from_json
from diskreplay.storage.records import RUN_BITS, RUN_MASK
from diskreplay.store.edit.differences import Conflict, put_back_fields, put_back_layers, put_back_settings
from diskreplay.store.edit.preconditions import editing, flush_before, other_recorders, require_no_take
from diskreplay.store.handle import Handle
from diskreplay.store.read.edits import StagedEntries
from diskreplay.store.read.episode_info import read_infos
from diskreplay.store.read.versions import as_shown
from diskreplay.store.write.history_rows import DERIVES_KEPT, edits_in, note_removal, record
from diskreplay.store.write.layer_rows import mark_edit, write_edits
from diskreplay.store.write.writer import Writer

_ONLY_HIDE = ("delete", "trim", "drop", "rename", "mark_expert")
"""Undoing these takes nothing from view."""


class _Since(NamedTuple):
    """What has been added since an entry, as of the commit with this ticket."""

    ticket: int
    has_steps: bool
    info_keys: set[str]


class _PartsInUse(Exception):
    """The handle has to stop recording into its parts first."""


def undo(handle: Handle, expected: int | None) -> dict[str, Any]:
    with handle.lock:
        editing(handle)
        handle.write(flush_before, "undo")
        entry = handle.read(lambda: _latest(handle.backend, handle.rows.manifest, expected), refresh=True)
        try:
            since = handle.read(lambda: _look_at_episodes(handle, entry["undo"]))
            handle.write(_publish, entry, since)
        except Conflict as conflict:
            raise InvalidInput(
                f"{handle.backend.path}: the {entry['action']} cannot be undone now, since {conflict}. "
                "Nothing was changed."
            ) from None
    return as_shown(entry, undoable=False, undone=True)


def _latest(backend: Backend, manifest: Manifest, expected: int | None) -> HistoryEntry:
    """The entry to undo. Raise if there is none."""
    if manifest.has_older_edits:
        entry = next(reversed(read_history(backend, manifest)), None)
    else:
        entry = find_entry(backend, manifest, manifest.undo_next) if manifest.undo_next else None
    if entry is None:
        raise InvalidInput(f"{backend.path} has no edit or import to undo. Adds and updates are not in its history.")
    if expected not in (None, entry["number"]):
        raise InvalidInput(
            f"{backend.path}: the next entry to undo is now number {entry['number']}, a {entry['action']}, and not "
            f"number {expected}, so nothing was undone. Look at the history again."
        )
    if can_be_undone(entry, manifest):
        return entry
    if entry["time"] is None:
        reason = "it was made before the store kept a history"
    elif "undo" in entry:
        reason = f"only a field's last {DERIVES_KEPT} derives and a ring's newest entries keep what that takes"
    elif entry["action"] in ("compact", "clear", "repair"):
        reason = "it has removed data for good"
    else:
        reason = "it made the store"
    raise InvalidInput(
        f"{backend.path}: the {entry['action']} that comes next in its history cannot be undone, since {reason}. "
        "A tag reaches further back, with revert."
    )


def _look_at_episodes(handle: Handle, undo: dict[str, Any]) -> _Since:
    """The index is built only if the entry is of a kind that asks, and some part has changed."""
    manifest = handle.rows.manifest
    index = handle.index
    if "moved" in undo:
        index.sync()
        places, known = index.places_of(np.array(undo["moved"]["episodes"], np.int64))
        if not known.all() or (index.stored_first[places] > undo["moved"]["firsts"]).any():
            raise Conflict("the ring has evicted steps of the online episodes, which only the expert ones have")

    stops = undo.get("runs", {})
    has_grown = any(part.stop["runs"] > stops.get(str(number), 0) for number, part in manifest.parts.items())
    if not (has_grown and undo.keys() & {"fields", "settings"}):
        return _Since(manifest.ticket, False, set())
    index.sync()
    runs = index.last_runs(np.arange(index.size))
    is_later = np.zeros(index.size, bool)
    for number in manifest.parts.keys() - set(undo.get("parts_after", ())):
        is_later |= (runs >> RUN_BITS == number) & (runs & RUN_MASK >= stops.get(str(number), 0))
    for first, stop in undo.get("episodes", ()):
        is_later[slice(*index.id.searchsorted([first, stop]))] = False
    places = np.flatnonzero(is_later)
    firsts, ends, _ = index.if_restored(places)
    places = places[ends > firsts]
    infos = read_infos(index, places)[0] if len(places) and "info_keys" in undo.get("settings", {}) else []
    return _Since(manifest.ticket, bool(len(places)), {name for info in infos for name in info})


def _publish(writer: Writer, entry: HistoryEntry, since: _Since) -> None:
    def change(manifest: Manifest) -> None:
        if manifest.undo_next != entry["number"] or not can_be_undone(entry, manifest):
            raise StorageError(f"{writer.backend.path} was edited just now, so nothing was undone. See its history.")
        _take_back(writer, manifest, entry, since)

    if entry["action"] in ("rename", "drop"):
        require_no_take(writer, "undo")
    try:
        writer.edit(change)
    except _PartsInUse:
        writer.give_back_parts()
        writer.edit(change)
    if "fields" in entry["undo"]:
        writer.follow_fields()


def _take_back(writer: Writer, manifest: Manifest, entry: HistoryEntry, since: _Since) -> None:
    backend = writer.backend
    undo = entry["undo"]
    has_recorder = other_recorders(backend, manifest, writer.draft.parts)
    has_unseen_steps = has_recorder or manifest.ticket != since.ticket
    lines = list(undo.get("log", ()))
    if added := [episode for first, stop in undo.get("episodes", ()) for episode in range(first, stop)]:
        lines.append({"episodes": added, "stop": [0] * len(added)})
    if "parts" in undo:  # the log goes back too, and episodes that came later keep their edits
        edits = edits_in(backend, manifest)
        lines += edits.entries([episode for episode in edits.edited() if episode >= undo["next_episode"]])

    info_keys = manifest.info_keys
    put_back_settings(manifest, undo)
    in_use = info_keys.keys() if has_unseen_steps else since.info_keys
    if any(manifest.info_keys.get(name, info_keys[name]) != info_keys[name] for name in since.info_keys):
        raise Conflict("episodes that were added since have info of another type")
    manifest.info_keys = {name: kind for name, kind in info_keys.items() if name in in_use} | manifest.info_keys
    put_back_layers(backend, manifest, undo)
    if put_back_fields(manifest, undo, since.has_steps or has_unseen_steps) or "parts" in undo:
        if has_recorder:
            raise Conflict("another writer is recording, and could not go on afterwards. Close that writer first")
        if writer.draft.parts:
            raise _PartsInUse
    if "parts" in undo:
        later = {number: part for number, part in manifest.parts.items() if number not in undo["parts_after"]}
        manifest.parts = {part.number: part for part in map(part_from_json, undo["parts"])} | later
        manifest.rewinds += 1
    if lines:
        write_edits(backend, manifest, (StagedEntries(lines),))

    number = entry["number"]
    manifest.removals = undo.get("removals", []) + [note for note in manifest.removals if note[-1] != number]
    if entry["action"] not in _ONLY_HIDE:
        note_removal(manifest, "", first_tag=undo["tags_made"] + 1)
    manifest.held_for_undo = [hold for hold in manifest.held_for_undo if hold["entry"] != number]
    manifest.undo_next = entry["previous"]
    manifest.undos += 1
    mark_edit(backend, manifest)
    record(backend, manifest, Action("undo", {"entry": number, "action": entry["action"]}, undo=None))
