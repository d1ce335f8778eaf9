"""Edits of whole episodes. Each is one entry in the log, whatever the size of the store."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.block import Block
from diskreplay.errors import InvalidInput, InvalidType, UnknownKey
from diskreplay.storage import layers
from diskreplay.storage.history import Action
from diskreplay.storage.layers import Entry
from diskreplay.storage.manifest import Manifest
from diskreplay.storage.records import RUN_BITS
from diskreplay.store.edit.actions import one_action
from diskreplay.store.edit.differences import difference
from diskreplay.store.edit.preconditions import editing
from diskreplay.store.handle import Handle
from diskreplay.store.lost_heads import with_lost_heads
from diskreplay.store.read.edits import StagedEntries
from diskreplay.store.read.episode_info import read_infos
from diskreplay.store.schema import enter_info_key
from diskreplay.store.view import View, chosen_ids, handle_of, selection_of
from diskreplay.store.write.add_block import add_block
from diskreplay.store.write.history_rows import write_with_history
from diskreplay.store.write.validate import as_info
from diskreplay.store.write.writer import Writer
from diskreplay.text import counted


def set_info(store: View, which: Any, changes: Mapping[str, Any]) -> None:
    handle = handle_of(store)
    with handle.lock:
        editing(handle)
        ids = _ids_of(store, which)
        info, info_keys = checked_info(handle.read(lambda: handle.rows.manifest), changes)
        if len(ids) and info:
            removes = handle.read(lambda: _replaces_values(handle, ids, info))
            handle.write(_log, {"episodes": ids.tolist(), "info": info}, removes, info_keys)


def _replaces_values(handle: Handle, ids: np.ndarray, info: Mapping[str, Any]) -> bool:
    """That matters only where a tag may go on showing them."""
    if layers.TAGS not in handle.rows.manifest.layers:
        return False
    handle.index.sync()
    places, known = handle.index.places_of(ids)
    infos = read_infos(handle.index, places[known])[0]
    return any(own.get(name, value) != value for own in infos for name, value in info.items())


def checked_info(manifest: Manifest, changes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the changes in plain types, and the type of each key that they give a value."""
    types = dict(manifest.info_keys)
    plain = as_info({name: value for name, value in changes.items() if value is not None}, types, manifest.fields)
    return {name: plain.get(name) for name in changes}, {name: types[name] for name in plain}


def delete(store: View, which: Any, is_edit: bool = True) -> None:
    """Discarding a take is part of recording, and no edit for somebody's `undo` to run into."""
    handle = handle_of(store)
    with handle.lock:
        editing(handle)
        if isinstance(which, View):
            handle_of(which).read(lambda: selection_of(which).require_whole_episodes("delete"))
        ids = _ids_of(store, which)
        if len(ids):
            _end(handle, ids.tolist())
            handle.write(_log, {"episodes": ids.tolist(), "deleted": True}, True, {}, is_edit)


def restore(handle: Handle, episode_ids: Any) -> None:
    with handle.lock:
        editing(handle)
        handle.refresh(wait=True)
        ids = restorable(handle, episode_ids)
        if len(ids):
            handle.write(_log, {"episodes": ids.tolist(), "deleted": False}, False)
        restorable(handle, ids)  # another process may have compacted them away just then


def restorable(handle: Handle, episode_ids: Any) -> np.ndarray:
    """Return the ids as an array, having checked that the episodes still have steps."""
    ids = np.unique(handle.episode_ids(episode_ids))

    def find() -> np.ndarray:
        handle.index.sync()
        places, known = handle.index.places_of(ids)
        firsts, stops, _ = handle.index.if_restored(places[known])
        known[known] = stops > firsts
        return known

    missing = ids[~handle.read(find)]
    if len(missing):
        raise UnknownKey(
            f"{handle.backend.path} has no episode with id {missing[0]} to restore: it was evicted or compacted away, "
            'or never existed. store.deleted["id"] lists those that can be restored.'
        )
    return ids


def trim(store: View, position: int, start: int | None, stop: int | None) -> None:
    handle = handle_of(store)
    try:
        chosen = [operator.index(position)]
        wanted = slice(*(None if bound is None else operator.index(bound) for bound in (start, stop)))
    except TypeError:
        raise InvalidType(f"trim got {position!r}, {start!r} and {stop!r}. Give whole numbers.") from None
    with handle.lock:
        editing(handle)
        trim_each(store, {_ids_of(store, chosen).item(): wanted})


def trim_each(store: View, slices: Mapping[int, slice]) -> None:
    """Keep a slice of the visible steps of some episodes, given by id, in one edit."""
    handle = handle_of(store)
    with handle.lock:
        editing(handle)
        firsts, stops = handle.read(lambda: _visible_steps(handle, np.array(list(slices), np.int64)))
        entry: Entry = {"episodes": [], "start": [], "stop": []}
        for episode, first, stop in zip(slices, firsts.tolist(), stops.tolist(), strict=True):
            visible = range(first, stop)
            kept = kept_steps(episode, visible, slices[episode])
            if kept != visible:
                entry["episodes"].append(episode)
                entry["start"].append(kept.start if kept.start > visible.start else 0)
                entry["stop"].append(kept.stop if kept.stop < visible.stop else layers.NO_LIMIT)
        if entry["episodes"]:
            bounds = zip(entry["episodes"], entry["stop"], strict=True)
            _end(handle, [episode for episode, stop in bounds if stop < layers.NO_LIMIT])
            handle.write(_log, entry, True)


def kept_steps(episode: int, steps: range, wanted: slice) -> range:
    if not steps[wanted]:
        spelled = ":".join("" if bound is None else str(bound) for bound in (wanted.start, wanted.stop))
        raise InvalidInput(
            f"the episode with id {episode} has {counted(len(steps), 'step')}, so {spelled} would keep none. "
            "Give another range, or delete the episode."
        )
    return steps[wanted]


def mark_expert(store: View, which: Any) -> np.ndarray:
    """A part belongs to one segment, so the episodes are copied, and the originals are trimmed to nothing."""
    handle = handle_of(store)
    with handle.lock:
        writer = editing(handle)
        chosen = store.select_ids(np.sort(_ids_of(store, which))).online
        new_ids = np.zeros(0, np.int64)

        def look() -> tuple[np.ndarray, np.ndarray, Iterator[Block]]:
            """All in one read, so that what is hidden is what is copied, though another writer may go on."""
            ids = chosen.episodes["id"]
            return ids, _visible_steps(handle, ids)[1], chosen.blocks(encoded=True)

        def move() -> None:
            nonlocal new_ids
            handle.share()
            ids, stops, blocks = handle.read(look, refresh=True)
            experts_before = handle.read(lambda: _own_experts(handle, writer))
            line = {"episodes": ids.tolist(), "start": stops.tolist()}
            firsts = handle.read(lambda: handle.index.stored_first[handle.index.places_of(ids)[0]].tolist())
            with one_action(writer, "mark_expert", layers.described(line)[1]) as action:
                action.undo = {"moved": {"episodes": line["episodes"], "firsts": firsts}}
                for block in with_lost_heads(chosen, blocks):
                    add_block(writer, replace(block, expert=True))
                writer.stage_entries([line])
            new_ids = np.setdiff1d(handle.read(lambda: _own_experts(handle, writer)), experts_before)

        def move_atomically(writer: Writer) -> None:
            writer.flush()
            streams = writer.streams[True]
            streams.blocks.step = streams.encoded.step = 0  # the first copy must not continue another block's episode
            writer.atomically(move)

        if chosen.num_episodes:
            handle.write(move_atomically)
        return new_ids


def _end(handle: Handle, episodes: list[int]) -> None:
    """Before episodes lose their tails: see to it that no later step goes into them, where it would be hidden too."""
    writer = handle.writing()
    own = {episode for streams in writer.streams.values() for episode in streams.open_episodes()}
    others = set(handle.read(handle.open_episodes, refresh=True)).intersection(episodes) - own
    if others:
        raise InvalidInput(
            f"another writer is still recording the episode with id {min(others)} of {handle.backend.path}, and its "
            'later steps would be lost too. Wait until it ends, or leave it out with store.episodes["end"] != "open".'
        )
    for streams in writer.streams.values():
        streams.cut(own.intersection(episodes))


def _ids_of(store: View, which: Any) -> np.ndarray:
    """The ids of the episodes that `which` stands for, as this handle sees the store now."""
    if not isinstance(which, View):
        return chosen_ids(store, which)
    if handle_of(which).uid != handle_of(store).uid or which.path.resolve() != store.path.resolve():
        raise InvalidInput(f"the view is of {which.path}, and the store is {store.path}. Select from the store itself.")
    return which.episodes["id"]


def _visible_steps(handle: Handle, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's first step, and the step after its last."""
    handle.index.sync()
    places, known = handle.index.places_of(ids)
    if not known.all():
        raise UnknownKey(f"{handle.backend.path} has no episode with id {ids[~known][0]}. It may have been evicted.")
    return handle.index.first[places], handle.index.stop[places]


def _own_experts(handle: Handle, writer: Writer) -> np.ndarray:
    """The ids of the expert episodes in this writer's parts, and in parts that it may come to continue."""
    index = handle.index
    index.sync()
    places = np.flatnonzero(index.expert)
    parts = handle.rows.manifest.parts
    numbers = [number for number, part in parts.items() if number in writer.draft.parts or not part.writing]
    return index.id[places[np.isin(index.last_runs(places) >> RUN_BITS, numbers)]]


def _log(writer: Writer, entry: Entry, removes: bool, info_keys: Mapping[str, str] = {}, is_edit: bool = True) -> None:
    """Add an entry to the log and to the history: at once, or with the open transaction."""
    new_keys: dict[str, Any] = {name: {} for name in info_keys if name not in writer.rows.manifest.info_keys}
    line = len(writer.staged_entries())
    action = Action(*layers.described(entry), lines=range(line, line + 1))
    action.removes = ("", min(entry["episodes"])) if removes else None
    if writer.in_transaction:
        writer.declare({}, info_keys, {})
    else:
        writer.flush()  # the entry may name episodes that are still staged
    if new_keys:
        action.undo = difference(writer.manifest, writer.manifest) | {"settings": {"info_keys": {"keys": new_keys}}}
    if writer.in_transaction:
        writer.stage_entries([entry], action if is_edit else None)
        return

    def change(manifest: Manifest) -> None:
        for name, kind in info_keys.items():
            enter_info_key(manifest.info_keys, name, kind, manifest.fields)
        write_with_history(writer.backend, manifest, (StagedEntries([entry], [action] * is_edit),))

    writer.edit(change)
