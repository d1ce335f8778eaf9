"""What a store says of its own past: its history, its fingerprint, and what its tags hold."""

import json
from typing import Any

import numpy as np
import xxhash

from diskreplay.storage import layers
from diskreplay.storage import records as r
from diskreplay.storage.backend import Backend
from diskreplay.storage.codecs.by_name import RAW
from diskreplay.storage.held_chunks import by_number, joined
from diskreplay.storage.history import HistoryEntry, can_be_undone, groups_of_versions, read_history
from diskreplay.storage.manifest import Manifest, Part, fields_to_json
from diskreplay.storage.tags import read_tags
from diskreplay.store.read.rows import Rows


def history(backend: Backend, manifest: Manifest) -> list[dict[str, Any]]:
    entries = read_history(backend, manifest)
    by_own_number = {entry["number"]: entry for entry in entries}
    undoable = set()
    entry = by_own_number.get(manifest.undo_next) if manifest.tag is None else None
    while entry and can_be_undone(entry, manifest):
        undoable.add(entry["number"])
        entry = by_own_number.get(entry["previous"])
    undone = {entry["details"]["entry"] for entry in entries if entry["action"] == "undo"}
    return [as_shown(entry, entry["number"] in undoable, entry["number"] in undone) for entry in entries]


def as_shown(entry: HistoryEntry, undoable: bool, undone: bool) -> dict[str, Any]:
    shown = {name: entry[name] for name in ("number", "time", "action")}
    return shown | {"details": json.loads(json.dumps(entry["details"])), "undoable": undoable, "undone": undone}


def fingerprint(rows: Rows, selection: object) -> str:
    """Hash the records of the runs and of the edited values, whose checksums stand for the steps.

    What no reader can see is left out: the numbers of parts, and the episodes of an import that was undone.
    """
    manifest = rows.manifest
    edits = rows.edits.episodes
    removed = np.array([episode for episode, trim in edits.trims.items() if not trim.stop], np.int64)
    edited = np.array(sorted(edits.edited()), np.int64)
    is_stored = np.zeros(len(edited), bool)
    digests = {}
    for part in manifest.parts.values():
        if not part.visible:
            continue
        first_steps, _, first_ids = np.array(part.spans).T
        of_records = xxhash.xxh3_128()
        of_ids = xxhash.xxh3_128()
        for records in rows.backend.records(part, r.RUNS):
            if len(edited):
                episodes = records[:, r.EPISODE] + part.episode_offset
                is_kept = ~np.isin(episodes, removed)
                is_stored |= np.isin(edited, episodes[is_kept])
                records = records[is_kept]
            if len(records):
                of_records.update(records.data)
                of_ids.update(
                    (first_ids - first_steps)[first_steps.searchsorted(records[:, r.START], "right") - 1].data
                )
                facts = part.expert, part.floor, part.episode_offset
                digests[part.number] = repr((facts, of_records.hexdigest(), of_ids.hexdigest()))

    of_layers = {}
    for name, layer in manifest.layers.items():
        if name == layers.GAPS or layers.array_under(name):
            digest = xxhash.xxh3_128()
            for records in rows.backend.records(layer, layers.STRETCHES):
                digest.update(records.data)
            of_layers[name] = digest.hexdigest()
    log = edits.entries(edited[is_stored].tolist())
    state = manifest.uid, fields_to_json(manifest), manifest.attrs, sorted(digests.values()), of_layers, log, selection
    return xxhash.xxh3_128_hexdigest(json.dumps(state, sort_keys=True).encode())


def tags_that_hold_more(backend: Backend, manifest: Manifest) -> list[str]:
    """The tags that keep steps or values on the disk which the store itself no longer has."""
    present = {group.number: group for group in manifest.groups_in_use()}

    def is_present(group: Part) -> bool:
        own = present.get(group.number)
        return own is not None and own.floor <= group.floor and group.stop["steps"] <= own.stop["steps"]

    return [
        str(kept.tag)
        for kept in read_tags(backend, manifest)
        if not all(is_present(group) for group in kept.groups() if group.stop["steps"])
    ]


def held_bytes(backend: Backend, manifest: Manifest) -> int:
    """About how much space only tags and undo hold. At a URL, compressed rows count as if they were not."""
    present = {group.number: group for group in manifest.groups_in_use()}
    size = 0.0
    for number, states in by_number(groups_of_versions(backend, manifest)).items():
        own = present.get(number)
        for name in {name for state in states for name in state.arrays}:
            holders = [(state, state.rows(state.arrays[name])) for state in states if name in state.arrays]
            shown = own.rows(own.arrays[name]) if own and name in own.arrays else range(0)
            held = joined((rows.start, rows.stop) for _, rows in holders if rows)
            count = sum(
                stop - first - len(range(max(first, shown.start), min(stop, shown.stop))) for first, stop in held
            )
            if count:
                size += count * _bytes_a_row(backend, max(holders, key=lambda holder: len(holder[1]))[0], name)
    return round(size)


def _bytes_a_row(backend: Backend, group: Part, name: str) -> float:
    array = group.arrays[name]
    if array.codec == RAW or backend.is_remote:
        return array.row.nbytes
    extents = backend.extents(group, name, group.rows(array))
    return sum(extent.size for extent in extents) / sum(extent.present - extent.first for extent in extents)
