"""The history: an entry for each edit and import, with what it takes to undo it. All of this is part of the format.

The newest few entries are in the manifest, so that most edits need no file for theirs. The others are lines of the
layer `history`. Entries are numbered from 1, and each names the one that `undo` takes next, once it has been undone.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from diskreplay.storage import layers
from diskreplay.storage.layers import GroupReader
from diskreplay.storage.manifest import Manifest, Part, part_from_json
from diskreplay.storage.messages import damaged
from diskreplay.storage.older_formats import earlier_entries
from diskreplay.storage.tags import read_tags

HistoryEntry = dict[str, Any]
"""It has "number", "time", "action", "details" and "previous", and "undo" for as long as it can be undone."""

_FIRST_WINDOW = 8 << 10


@dataclass
class Action:
    """An edit or an import, on its way to becoming an entry.

    Attributes:
        name: The entry's "action".
        details: For people to read. They hold no value of a field.
        undo: What it takes to undo it, as far as that is known before its commit. None if it cannot be undone.
        lines: Which of its commit's lines of the log are its own.
        removes: If it takes something from view: the array of the values, or "" and the lowest id of the episodes.
        entry: What the last attempt to commit it has made of it.
    """

    name: str
    details: dict[str, Any]
    undo: dict[str, Any] | None = field(default_factory=dict)
    lines: range = range(0)
    removes: tuple[str, int] | None = None
    entry: HistoryEntry | None = None


def read_history(reader: GroupReader, manifest: Manifest) -> list[HistoryEntry]:
    """All entries, oldest first. At a tag, those up to it."""
    if manifest.has_older_edits:
        return earlier_entries(reader, manifest)
    entries, lost = sound_entries(reader, manifest)
    if lost:
        raise damaged(reader.path, "has a damaged history")
    return [entry for entry in entries if entry["number"] <= manifest.entries]


def sound_entries(reader: GroupReader, manifest: Manifest) -> tuple[list[HistoryEntry], int]:
    """The stored entries, and how many lines are damaged."""
    layer = manifest.layers.get(layers.HISTORY)
    entries, lost = layers.read_lines(reader, layer) if layer else ([], 0)
    return entries + manifest.recent_entries, lost


def find_entry(reader: GroupReader, manifest: Manifest, number: int) -> HistoryEntry | None:
    """It is looked for from the end, where it mostly is. None if a ring has let go of it."""
    for entry in manifest.recent_entries:
        if entry["number"] == number:
            return entry
    layer = manifest.layers.get(layers.HISTORY)
    window = _FIRST_WINDOW
    while layer:
        start = max(layer.stop["info"] - window, 0)
        content = reader.read_rows(layer, layers.TEXT, range(start, layer.stop["info"])).tobytes()
        position = content.rfind(b' {"number":%d,' % number) - layers.CHECKSUM_DIGITS
        if position >= 0:
            entries = layers.decode_entries(content[position:].partition(b"\n")[0])[0]
            if not entries:
                raise damaged(reader.path, "has a damaged history")
            return entries[0]
        if not start:
            break
        window *= 4
    return None


def can_be_undone(entry: HistoryEntry, manifest: Manifest) -> bool:
    """Whether it could be, once all later entries were."""
    return "undo" in entry and entry["number"] > manifest.undo_floor


def as_final(entry: HistoryEntry) -> HistoryEntry:
    return {name: value for name, value in entry.items() if name != "undo"}


def labels_for_undo(entry: HistoryEntry) -> list[layers.Entry]:
    """The lines of the log by which undoing an entry would give episodes their earlier labels."""
    return [line for line in entry.get("undo", {}).get("log", ()) if "info" in line]


def imports_taken_back(entries: list[HistoryEntry]) -> set[int]:
    """The numbers of the imports whose episodes an undo or a revert has removed."""
    gone = set()
    last_in_force = math.inf
    for entry in reversed(entries):
        if entry["number"] > last_in_force or entry["number"] in gone:
            gone.add(entry["number"])
        elif entry["action"] == "undo":
            gone.add(entry["details"]["entry"])
        else:
            last_in_force = entry.get("undo", {}).get("entries_of_tag", last_in_force)
    return gone & {entry["number"] for entry in entries if entry["action"] == "import"}


def groups_to_bring_back(undo: dict[str, Any]) -> list[Part]:
    """The states of parts and layers that an entry's "undo" needs."""
    layers_before = [change["before"] for change in undo.get("layers", {}).values()]
    return [part_from_json(group) for group in (*undo.get("parts", ()), *layers_before) if group]


def groups_of_versions(reader: GroupReader, manifest: Manifest) -> list[Part]:
    """Every state of a part or a layer that a tag or an undo needs."""
    groups = [group for kept in read_tags(reader, manifest) for group in kept.groups()]
    for hold in manifest.held_for_undo:
        entry = find_entry(reader, manifest, hold["entry"])
        if entry is None:
            raise damaged(reader.path, "has a damaged history")
        groups += groups_to_bring_back(entry["undo"])
    return groups
