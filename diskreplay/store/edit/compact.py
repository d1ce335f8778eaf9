"""`compact`: which parts are worth writing anew, and the one commit that puts the new ones in their place."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.errors import CorruptStore, StorageError
from diskreplay.progress import Progress
from diskreplay.storage import disk, layers
from diskreplay.storage import records as r
from diskreplay.storage.checking.checksums import check_part
from diskreplay.storage.codecs.by_name import RAW
from diskreplay.storage.history import Action, HistoryEntry, as_final, imports_taken_back, labels_for_undo, read_history
from diskreplay.storage.layers import FIRST_ID, Entry
from diskreplay.storage.manifest import Manifest, Part
from diskreplay.storage.messages import damaged
from diskreplay.storage.tags import read_tags
from diskreplay.store.edit.long_edit import LongEdit, long_edit
from diskreplay.store.edit.packing import Packer, shares_frames
from diskreplay.store.edit.preconditions import editing, flush_before
from diskreplay.store.edit.tagging import cut_to_size, oversized_groups
from diskreplay.store.handle import Handle
from diskreplay.store.read.edits import read_entries
from diskreplay.store.read.episode_edits import EpisodeEdits, Trim
from diskreplay.store.read.episode_info import read_infos, recorded_infos, relabelled
from diskreplay.store.read.versions import tags_that_hold_more
from diskreplay.store.write.history_rows import ORIGINS, begin_history, record, replace_history
from diskreplay.store.write.layer_rows import GroupWriter, appending, check_values, mark_edit, replace_lines
from diskreplay.store.write.writer import Writer

SMALL_PART_BYTES = 256 << 20
"""Parts with fewer bytes of rows than this are folded together. A larger one is left alone unless it has waste."""
_WORTHWHILE_WASTE = 0.03
"""Surplus runs, with their repeated observations, must take this share of a part for it to be written anew."""
_RUN_BYTES = r.INDEX[r.RUNS][1].nbytes


def compact(handle: Handle, progress: Progress) -> list[str]:
    editing(handle)
    handle.write(flush_before, "compact")
    handle.write(Writer.give_back_parts)
    with long_edit(handle) as job:
        idle = _claim_idle_parts(job)
        compaction = job.reader.read(lambda: _Compaction(job, idle, progress))
        if compaction.changes_something():
            try:
                with disk.blaming(job.backend.path):
                    compaction.write()
            except CorruptStore:
                compaction.refuse_if_overtaken()
                raise
            job.publish(compaction.swap_in)
    return handle.read(lambda: tags_that_hold_more(handle.backend, handle.rows.manifest))


def _claim_idle_parts(job: LongEdit) -> set[int]:
    """Take the parts that nobody is writing, and move the reader to the commit in which that is so."""
    idle = set()

    def claim(manifest: Manifest) -> None:
        is_evicting = manifest.capacity and any(part.writing and not part.expert for part in manifest.parts.values())
        for number, part in manifest.parts.items():
            if not part.writing and (part.expert or not is_evicting) and job.claim(number):
                idle.add(number)

    job.locked(claim)
    job.reader.refresh()
    return idle


class _Compaction:
    """The work on one commit of a store."""

    def __init__(self, job: LongEdit, idle: set[int], progress: Progress):
        self._job = job
        self._progress = progress
        self._index = job.reader.index
        self._index.sync()
        self._edits = job.reader.rows.edits
        self._before = job.reader.rows.manifest
        self._part_of_episode = self._index.last_runs(np.arange(self._index.size)) >> r.RUN_BITS
        self._idle = idle
        self._relabelled = set(self._part_of_episode[relabelled(self._index)].tolist())
        self._groups = self._choose([part for number, part in self._before.parts.items() if number in idle])
        self._sources = {part.number: part for group in self._groups for part in group}
        self._entries = self._entries_left()
        self._new_parts: list[Part] = []
        self._gaps = [self._gaps_left()]
        self._done = 0

    def changes_something(self) -> bool:
        log = self._before.layers.get(layers.LOG)
        log_shrinks = log is not None and len(layers.encode_entries(self._entries)) < log.stop["info"]
        if self._groups or log_shrinks or self._before.held_for_undo:
            return True
        backend = self._job.backend
        holds_labels = any(labels_for_undo(entry) for entry in read_history(backend, self._before))
        return holds_labels or bool(oversized_groups(backend, self._before, read_tags(backend, self._before)))

    def write(self) -> None:
        """Write the new parts, having checked the old ones: damage must not get a new checksum."""
        backend = self._job.backend
        for name in self._value_layers() if self._groups else ():
            check_values(backend, self._before.layers[name])
        commit = backend.stored_commit(self._before)
        for part in self._sources.values():
            for checked in check_part(commit, part):
                if checked.mismatch.any() or checked.rebuilt:
                    raise damaged(backend.path, f"has a wrong checksum in part {part.number}, so it was not compacted")
                self._advance(int(checked.runs.records[:, r.LENGTH].sum()))

        for group in self._groups:
            first = group[0]
            empty = replace(self._job.new_group(), expert=first.expert, compress=first.compress, codecs=first.codecs)
            output = GroupWriter(backend, empty, self._before.capacity)
            packer = Packer(self._index, output, group, self._advance)
            part = packer.pack()
            if part.visible:
                output.finish()
                self._new_parts.append(part)
                self._gaps += packer.gaps

    def refuse_if_overtaken(self) -> None:
        """After a failed read: files may be gone because another writer has freed them, and not through damage."""
        starts = {group.number: group.start for group in self._job.backend.read().groups()}
        groups = [*self._sources.values(), *self._before.layers.values()]
        if any(starts.get(group.number) != group.start for group in groups):
            raise self._overtaken() from None

    def swap_in(self, manifest: Manifest) -> None:
        before = self._before
        begin_history(self._job.backend, manifest)
        later_entries = self._later_entries(manifest)
        has_same_parts = all(manifest.parts.get(number) == part for number, part in self._sources.items())
        if not has_same_parts or manifest.layers.get(layers.GAPS) != before.layers.get(layers.GAPS):
            raise self._overtaken()
        for number in self._sources:
            del manifest.parts[number]

        # Values that were edited are in the new parts now, but their layers may also serve the parts that stay.
        lowest_id = min((part.lowest_id for part in manifest.parts.values() if part.visible), default=manifest.next_id)
        for array in set(map(layers.array_under, self._value_layers())):
            names = [layers.derived(str(array)), layers.updated(str(array))]
            own = [before.layers.get(name) for name in names]
            is_folded = all(layer is None or layer.lease <= lowest_id for layer in own)
            if is_folded and own == [manifest.layers.get(name) for name in names]:
                manifest.layers = {name: layer for name, layer in manifest.layers.items() if name not in names}
        manifest.parts.update((part.number, part) for part in self._new_parts)

        replace_lines(self._job.backend, manifest, layers.LOG, self._entries + later_entries)
        manifest.layers.pop(layers.GAPS, None)
        gaps = np.concatenate(self._gaps)
        if len(gaps):
            with appending(self._job.backend, manifest, layers.GAPS) as layer:
                layer.append_stretches(gaps[gaps[:, FIRST_ID].argsort()])
        self._close_history(manifest)
        cut_to_size(self._job.backend, manifest)
        mark_edit(self._job.backend, manifest)

    def _close_history(self, manifest: Manifest) -> None:
        """Make all entries final, and take out of them what has been removed from the store."""
        backend = self._job.backend
        entries = read_history(backend, manifest)
        removed = self._job.reader.read(lambda: self._removed_texts(entries))
        taken_back = imports_taken_back(entries)
        final = []
        for entry in entries:
            details = _without(entry["details"], removed) if entry["action"] in ORIGINS else entry["details"]
            if entry["number"] in taken_back:
                details = _without(details, set(details["sources"]))
            final.append(as_final(entry) | {"details": details})
        replace_history(backend, manifest, final)
        record(backend, manifest, Action("compact", {"parts": len(self._sources)}, undo=None))

    def _removed_texts(self, entries: list[HistoryEntry]) -> set[str]:
        """The values of info that no episode shows any more. An import's or a merge's details may quote them."""
        index = self._index
        if not any(entry["action"] in ORIGINS for entry in entries) or not self._edits.episodes.edited():
            return set()
        earlier = [*recorded_infos(index, np.flatnonzero(index.stored_stop > index.stored_first))[0]]
        earlier += [line["info"] for entry in entries for line in labels_for_undo(entry)]
        earlier += self._edits.episodes.labels.values()
        shown = read_infos(index, np.flatnonzero(index.stop > index.first))[0]
        return _texts_in(earlier) - _texts_in(shown)

    def _choose(self, idle: list[Part]) -> list[list[Part]]:
        """Group the parts that become one. Those of a ring stay apart, since they take turns to be evicted."""
        alike: dict[str, list[Part]] = {}
        for part in idle:
            codecs = sorted((name, array.codec) for name, array in part.arrays.items() if array.codec != RAW)
            in_ring = bool(self._before.capacity) and not part.expert
            kind = part.number if in_ring else (part.expert, part.compress, part.codecs, codecs)
            alike.setdefault(repr(kind), []).append(part)

        groups = []
        for parts in alike.values():
            wasteful = {part.number for part in parts if self._has_waste(part)}
            small = {part.number for part in parts if _row_bytes(part) < SMALL_PART_BYTES and not self._is_tagged(part)}
            group = [part for part in parts if part.number in wasteful | small]
            if wasteful or len(group) > 1:
                groups.append(group)
        return groups

    def _is_tagged(self, part: Part) -> bool:
        """Its files stay, so writing it anew saves no space."""
        return str(part.number) in self._before.held_by_tags

    def _has_waste(self, part: Part) -> bool:
        index = self._index
        manifest = self._before
        places = np.flatnonzero(self._part_of_episode == part.number)
        if (index.stop[places] - index.first[places]).sum() < part.visible or part.number in self._relabelled:
            return True
        if not part.arrays.keys() <= {*map(manifest.array_of, manifest.fields), *r.INDEX}:
            return True
        if any(part.lowest_id < manifest.layers[name].lease for name in self._value_layers()):
            return True
        if self._edits.episodes.trims and shares_frames(index, part, places):
            return True

        kept = {space: stop - part.start[space] for space, stop in part.stop.items()}
        observation_bytes = sum(array.row.nbytes for array in part.arrays.values() if array.space == "observations")
        repeats = kept["observations"] - kept["steps"] - len(places)
        waste = repeats * observation_bytes + (kept["runs"] - len(places)) * _RUN_BYTES
        return waste > _WORTHWHILE_WASTE * _row_bytes(part) and not self._is_tagged(part)

    def _value_layers(self) -> list[str]:
        return [name for name in self._before.layers if layers.array_under(name)]

    def _entries_left(self) -> list[Entry]:
        """The log, without what the new parts will hold themselves, and without evicted episodes.

        Steps keep the numbers that they were stored with, so the log still says where a trimmed episode starts.
        """
        index = self._index
        is_rewritten = np.isin(self._part_of_episode, list(self._sources))
        edits = self._edits.episodes
        left = EpisodeEdits(
            edits.entries(set(index.id[~is_rewritten & (index.stored_stop > index.stored_first)].tolist()))
        )
        # No part that is idle and stays holds a value which a label removes.
        left.forget_removals(set(index.id[np.isin(self._part_of_episode, list(self._idle))].tolist()))
        late = np.flatnonzero(is_rewritten & (index.stop > index.first) & (index.origin > 0))
        left.trims.update(zip(index.id[late].tolist(), map(Trim, index.origin[late].tolist()), strict=True))
        return left.entries(left.edited())

    def _gaps_left(self) -> np.ndarray:
        """The stretches that belong to parts which stay."""
        gaps = self._edits.gaps
        spans = self._job.reader.rows.spans
        if gaps is None or not len(spans):
            return np.zeros((0, layers.CHECK + 1), np.int64)
        lasts = gaps.records[:, layers.TARGET] + gaps.records[:, layers.COUNT] - 1
        homes = spans[spans["first_id"].searchsorted(lasts, "right") - 1]
        is_kept = (homes["low"] <= lasts) & (lasts < homes["high"]) & ~np.isin(homes["part"], list(self._sources))
        return gaps.records[is_kept]

    def _later_entries(self, manifest: Manifest) -> list[Entry]:
        """The entries that others have added to the log meanwhile."""
        earlier = self._before.layers.get(layers.LOG)
        log = manifest.layers.get(layers.LOG)
        if earlier is not None and (log is None or log.number != earlier.number):
            raise self._overtaken()
        if log is None:
            return []
        entries = read_entries(self._job.backend, log, earlier.stop["info"] if earlier else 0)
        if any(entry.get("deleted") is False for entry in entries):
            raise self._overtaken()
        return entries

    def _overtaken(self) -> StorageError:
        return StorageError(
            f"{self._job.backend.path}: another writer has edited, evicted or compacted steps meanwhile, so nothing "
            "was compacted. Try again."
        )

    def _advance(self, steps: int) -> None:
        """Each step is passed twice: to check it, and to copy it."""
        self._done += steps
        self._progress(self._done // 2, _total_steps(self._sources.values()))


def _texts_in(infos: Iterable[Mapping[str, Any]]) -> set[str]:
    return {value for info in infos for value in info.values() if isinstance(value, str)}


def _without(details: Any, removed: set[str]) -> Any:
    if isinstance(details, dict):
        return {name: _without(value, removed) for name, value in details.items()}
    if isinstance(details, list):
        return [_without(value, removed) for value in details]
    return "(removed)" if details in removed else details


def _total_steps(parts: Iterable[Part]) -> int:
    """The mean of the steps that are checked, which are all those stored, and of those that are copied."""
    return sum(part.stop["steps"] - part.start["steps"] + part.visible for part in parts) // 2


def _row_bytes(part: Part) -> int:
    """What its rows would take without compression."""
    return sum(len(part.rows(array)) * array.row.nbytes for array in part.arrays.values())
