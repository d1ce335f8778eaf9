"""Append another store's parts as they are, sharing their chunk files."""

from dataclasses import replace

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.storage import disk
from diskreplay.storage.codecs.settings import suits_settings
from diskreplay.storage.layers import Entry
from diskreplay.storage.manifest import Manifest, Part, Span
from diskreplay.storage.records import INDEX
from diskreplay.store import claims
from diskreplay.store.read.episode_edits import EpisodeEdits
from diskreplay.store.read.episode_info import relabelled
from diskreplay.store.schema import REQUIRED, check_fields
from diskreplay.store.selection import Selection
from diskreplay.store.write.writer import Writer

LEAST_BYTES = 16 << 20
"""Smaller parts are repacked, so that merging many small stores does not make a store of many parts."""


def link(writer: Writer, source: Selection, expert: bool) -> bool:
    """Append `source` if it can be linked, and return whether it could."""
    writer.require_open()
    if not _can_link(writer, source):
        return False
    backend = writer.backend
    origin = source.handle.backend
    theirs: Manifest = source.handle.rows.manifest

    def graft() -> None:
        writer.declare(theirs.fields, theirs.info_keys, {})
        writer.flush()
        first_episode = first_ticket = None
        for part in theirs.parts.values():
            if part.expert not in source.segments or not part.visible:
                continue
            empty, first_id, ticket = _make_room(writer, part, part.expert or expert)
            first_ticket = ticket if first_ticket is None else first_ticket
            if first_episode is None:
                writer.reserve_episodes(theirs.episodes)
                first_episode = writer.next_episode
                writer.next_episode += theirs.episodes
            linked = replace(
                part,
                number=empty.number,
                expert=empty.expert,
                spans=(Span(part.start["steps"], part.start["runs"], first_id),),
                lease=0,
                writing=True,
                open=(),
                sealed=True,
                episode_offset=part.episode_offset + first_episode,
                ticket_offset=part.ticket_offset + first_ticket,
            )
            backend.graft(origin, part, linked.number)
            writer.draft = replace(
                writer.draft,
                parts={**writer.draft.parts, linked.number: linked},
                episodes=max(writer.draft.episodes, first_episode + theirs.episodes),
                ticket=first_ticket + theirs.ticket,
            )
        if first_episode is not None:
            for entry in source.handle.read(lambda: _entries_of(source)):
                writer.stage_entries([{**entry, "episodes": [first_episode + own for own in entry["episodes"]]}])
        writer.rows.load()

    with disk.blaming(backend.path):
        writer.atomically(graft)
    return True


def _can_link(writer: Writer, source: Selection) -> bool:
    if source.ids is not None or not writer.backend.can_graft(source.handle.backend):
        return False
    source.handle.share()
    ours = writer.rows.manifest
    theirs = source.handle.read(lambda: source.handle.rows.manifest)
    chosen = [part for part in theirs.parts.values() if part.expert in source.segments and part.visible]
    size = sum(part.visible for part in chosen) * sum(field.nbytes for field in theirs.fields.values())
    try:
        check_fields(ours.fields, theirs.fields, ours.info_keys)
    except InvalidInput:
        return False
    return (
        not ours.capacity
        and not source.handle.rows.staged
        and source.handle.read(lambda: _show_what_they_store(source, chosen))
        and all(ours.array_of(key) == theirs.array_of(key) for key in theirs.fields)
        and size >= LEAST_BYTES * max(1, len(chosen))
        and all(suits_settings(ours, theirs, part) for part in chosen)
        and all(key in theirs.fields for key in ours.fields if key[0] in REQUIRED)
        and ours.dtypes.items() <= theirs.dtypes.items()
    )


def _show_what_they_store(source: Selection, parts: list[Part]) -> bool:
    """False if the parts hold rows or labels that are evicted, or that an edit has hidden or changed."""
    rows = source.handle.rows
    arrays = {*map(rows.manifest.array_of, rows.manifest.fields), *INDEX}
    has_dropped_arrays = any(not arrays.issuperset(part.arrays) for part in parts)
    if rows.edits.overlays or has_dropped_arrays or any(part.floor for part in parts):
        return False
    index = source.handle.index
    index.sync()
    is_relabelled = np.isin(index.expert[relabelled(index)], list(source.segments)).any()
    return not is_relabelled and source.count_steps() == rows.count(source.segments)


def _entries_of(source: Selection) -> list[Entry]:
    """The edits of just the episodes that are linked."""
    places = source.places()
    episodes = set(source.handle.index.id[places].tolist())
    edits = EpisodeEdits(source.handle.rows.edits.episodes.entries(episodes))
    edits.forget_removals(episodes)
    return edits.entries(episodes)


def _make_room(writer: Writer, part: Part, expert: bool) -> tuple[Part, int, int]:
    """Return a new part, the first of enough ids for the steps of `part`, and the first free ticket."""
    count = part.stop["steps"] - part.start["steps"]

    def change(manifest: Manifest) -> None:
        empty = claims.create(writer.backend, manifest, expert)
        writer.draft = replace(writer.draft, parts={**writer.draft.parts, empty.number: empty})
        claims.reserve_ids(manifest, count)

    manifest = writer.edit(change)
    new_part = manifest.parts[manifest.next_part - 1]
    first_id = manifest.next_id - count
    return new_part, first_id, max(manifest.ticket, writer.draft.ticket)
