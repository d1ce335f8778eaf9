"""What a commit's files hold that its readers do not show. Edits only hide data, until `compact` removes it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.block import portions
from diskreplay.storage import layers, run_text
from diskreplay.storage import records as r
from diskreplay.storage.history import labels_for_undo, read_history
from diskreplay.storage.layers import Entry
from diskreplay.storage.manifest import Manifest, Part
from diskreplay.storage.messages import damaged
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.tags import read_tags
from diskreplay.store.read.episode_edits import EpisodeEdits
from diskreplay.text import counted, first_few
from diskreplay.tree import name_of

_RUNS_AT_ONCE = 1 << 16
_VALUES_AT_ONCE = 1 << 22


def hidden_in(commit: StoredCommit) -> list[str]:
    """Return a phrase for each sort of hidden data that a copy of the commit would carry. No field is read."""
    entries = _log_of(commit)
    deleted, trimmed = _count_hidden_steps(commit, entries)
    dropped = _dropped_arrays(commit.manifest)
    replaced = sorted({*_fields_with_old_values(commit.manifest), *_fields_with_old_strings(commit)})
    labels = sorted(_labels_with_old_values(commit, entries))
    phrases = [
        deleted and f"{counted(deleted, 'step')} of deleted episodes",
        trimmed and counted(trimmed, "trimmed step"),
        dropped and f"dropped fields ({first_few(dropped)})",
        replaced and f"values that were replaced ({first_few(replaced)})",
        labels and f"labels that were removed or changed ({first_few(labels)})",
    ]
    return [str(phrase) for phrase in phrases if phrase]


def kept_for_undo(commit: StoredCommit) -> list[str]:
    """The same for the history, which has what it takes to bring data back."""
    manifest = commit.manifest
    if not manifest.entries:
        return []
    entries = read_history(commit, manifest)
    holding = {hold["entry"] for hold in manifest.held_for_undo}
    actions = {entry["action"] for entry in entries if entry["number"] in holding}
    lines = [line for entry in entries for line in labels_for_undo(entry)]
    labels = EpisodeEdits(_log_of(commit)).labels if lines else {}
    for line in lines:
        shown = [dict.fromkeys(line["info"]) | labels.get(episode, {}) for episode in line["episodes"]]
        if any(_replaced_keys(line["info"], own) for own in shown):
            actions.add("set_info")
    return [f"what undo needs to take back {', '.join(sorted(actions))}"] if actions else []


def revealing_tags(commit: StoredCommit) -> list[str]:
    """The tags that show, or hold in their files, what has been taken from view. What a ring evicts does not count."""
    latest = commit.manifest
    arrays = set(map(latest.array_of, latest.fields))
    names = []
    for kept in read_tags(commit, latest):
        own_arrays = set(map(kept.array_of, kept.fields))
        has_removed = any(
            first <= kept.tags_made <= last and (array in own_arrays if array else episode < kept.episodes)
            for first, last, array, episode, _ in latest.removals
        )
        has_old_attrs = any(
            name not in latest.attrs or (isinstance(value, str) and latest.attrs[name] != value)
            for name, value in kept.attrs.items()
        )
        if has_removed or has_old_attrs or own_arrays - arrays or hidden_in(commit.showing(kept)):
            names.append(str(kept.tag))
    return names


def hidden_steps(commit: StoredCommit) -> int:
    """How many of the steps that the manifest counts are deleted or trimmed away."""
    return sum(_count_hidden_steps(commit, _log_of(commit)))


def _log_of(commit: StoredCommit) -> list[Entry]:
    entries, damaged_lines = layers.decode_entries(_text_of(commit, layers.LOG))
    if damaged_lines:
        raise damaged(commit.source.name, "has a damaged log of edits")
    return entries


def _text_of(commit: StoredCommit, name: str) -> bytes:
    layer = commit.manifest.layers.get(name)
    if layer is None or layers.TEXT not in layer.arrays:
        return b""
    return commit.read(layer, layers.TEXT, range(layer.start["info"], layer.stop["info"])).tobytes()


def _runs_of(commit: StoredCommit, episodes: np.ndarray) -> Iterator[tuple[Part, np.ndarray]]:
    """Yield the records of these episodes' runs, in order, with the store's own ids for the episodes."""
    for part in commit.manifest.parts.values():
        if not (part.visible and len(episodes)):
            continue
        for first in range(part.start["runs"], part.stop["runs"], _RUNS_AT_ONCE):
            records = commit.read(part, r.RUNS, range(first, min(first + _RUNS_AT_ONCE, part.stop["runs"])))
            records[:, r.EPISODE] += part.episode_offset
            yield part, records[np.isin(records[:, r.EPISODE], episodes)]


def _count_hidden_steps(commit: StoredCommit, entries: list[Entry]) -> tuple[int, int]:
    """The deleted steps and the trimmed ones. The log alone cannot tell, since it outlasts `compact` and eviction."""
    edits = EpisodeEdits(entries)
    deleted = 0
    trimmed = 0
    for part, records in _runs_of(commit, np.array(list(edits.trims), np.int64)):
        trims = edits.trims_of(records[:, r.EPISODE])
        firsts = records[:, r.STEP] + _evicted_steps(commit, part, records)
        stops = records[:, r.STEP] + records[:, r.LENGTH]
        shown_firsts, shown_stops = trims.applied(firsts, stops)
        shown = shown_stops - shown_firsts
        deleted += int((stops - firsts)[trims.deleted].sum())
        trimmed += int((stops - firsts - shown)[~trims.deleted].sum())
    return deleted, trimmed


def _evicted_steps(commit: StoredCommit, part: Part, records: np.ndarray) -> np.ndarray:
    """How many steps each run has lost at its start."""
    first = part.start["steps"]
    rows = np.arange(first, part.floor)
    if r.ORDER in part.arrays:
        rows = np.sort(rows + commit.read(part, r.ORDER, range(first, part.floor)))
    starts = records[:, r.START]
    return rows.searchsorted(starts + records[:, r.LENGTH]) - rows.searchsorted(starts)


def _stored_arrays(manifest: Manifest) -> Iterator[tuple[Part, str]]:
    for part in manifest.parts.values():
        yield from ((part, name) for name, array in part.arrays.items() if part.visible and part.rows(array))


def _dropped_arrays(manifest: Manifest) -> list[str]:
    in_use = {*map(manifest.array_of, manifest.fields), *r.INDEX}
    return sorted({name for _, name in _stored_arrays(manifest)} - in_use)


def _fields_with_old_values(manifest: Manifest) -> Iterator[str]:
    """A field that `derive` has added has none."""
    lowest_ids: dict[str, int] = {}
    for part, name in _stored_arrays(manifest):
        lowest_ids[name] = min(part.lowest_id, lowest_ids.get(name, part.lowest_id))
    for key in manifest.fields:
        array = manifest.array_of(key)
        derived = manifest.layers.get(layers.derived(array))
        covers_rows = derived is not None and lowest_ids.get(array, derived.lease) < derived.lease
        if covers_rows or layers.updated(array) in manifest.layers:
            yield name_of(key)


def _fields_with_old_strings(commit: StoredCommit) -> list[str]:
    """The derived text fields, if the layer of strings has any that their values no longer use."""
    manifest = commit.manifest
    unused = set(layers.decode_strings(_text_of(commit, layers.STRINGS))[0])
    text_arrays = layers.text_arrays(manifest)
    edited = {name: layer for name, layer in manifest.layers.items() if layers.array_under(name) in text_arrays}
    for layer in edited.values():
        rows = range(layer.start["steps"], layer.stop["steps"])
        for some in portions(rows, _VALUES_AT_ONCE):
            hashes = commit.read(layer, layers.VALUES, some)
            unused.difference_update(np.unique(hashes).tolist())
    arrays = set(map(layers.array_under, edited)) if unused else set()
    return [name_of(key) for key in manifest.fields if manifest.array_of(key) in arrays]


def _labels_with_old_values(commit: StoredCommit, entries: list[Entry]) -> set[str]:
    """The keys of which the log, or the info that an episode was stored with, has a value that is not in force."""
    keys = set()
    labels: dict[int, dict[str, Any]] = {}
    undone = []
    for entry in entries:
        for episode in entry["episodes"] if entry.get("reset") == "info" else ():
            undone.append((episode, labels.pop(episode, {})))
        for episode in entry["episodes"] if "info" in entry else ():
            earlier = labels.get(episode, {})
            keys |= _replaced_keys(earlier, entry["info"])
            labels[episode] = earlier | entry["info"]
    for episode, earlier in undone:
        keys |= _replaced_keys(earlier, dict.fromkeys(earlier) | labels.get(episode, {}))

    for part, records in _runs_of(commit, np.array(list(labels), np.int64)):
        records = records[records[:, r.INFO_SIZE] > 0]
        if not len(records):
            continue
        first = int(records[:, r.INFO_START].min())
        stop = int((records[:, r.INFO_START] + records[:, r.INFO_SIZE]).max())
        text = commit.read(part, r.INFO, range(first, stop))
        for episode, start, size in np.unique(records[:, [r.EPISODE, r.INFO_START, r.INFO_SIZE]], axis=0).tolist():
            try:
                stored = run_text.info_of(text[start - first : start - first + size].tobytes())
            except (ValueError, TypeError):
                raise damaged(commit.source.name, f"has damaged info in the episode with id {episode}") from None
            keys |= _replaced_keys(stored, labels[episode])
    return keys


def _replaced_keys(info: dict[str, Any], changes: dict[str, Any]) -> set[str]:
    """Values are compared as text, so that NaN equals itself."""
    return {key for key, value in changes.items() if info.get(key) is not None and repr(info[key]) != repr(value)}
