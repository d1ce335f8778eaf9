"""Appending to layers. Their rows count once a manifest that lists them is published, just as a part's do."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from diskreplay.block import ranges
from diskreplay.errors import StorageError
from diskreplay.storage import layers
from diskreplay.storage.backend import Backend
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.held_chunks import envelope, holds_of
from diskreplay.storage.layers import CHECK, COUNT, FIRST_ID, TARGET, Entry
from diskreplay.storage.manifest import TEXT, Field, Manifest, Part
from diskreplay.storage.records import EPISODE, RUNS
from diskreplay.store.claims import claim_new_number
from diskreplay.store.read.edits import EditedStrings, StagedEdit, StagedEntries, read_entries, read_gaps
from diskreplay.store.read.episode_edits import EpisodeEdits
from diskreplay.store.read.overlays import StagedValues, checked_batches, records_of

LEAST_CLEANED_ROWS = 1 << 14
_LEAST_CLEANED_LOG = 1024
_editors: WeakKeyDictionary[Backend, str] = WeakKeyDictionary()
_stored_strings: WeakKeyDictionary[Backend, EditedStrings] = WeakKeyDictionary()


class GroupWriter:
    """Appends to the arrays of a claimed layer or new part.

    Attributes:
        group: The group as it will be, with the rows that are written so far.
    """

    def __init__(self, backend: Backend, group: Part, capacity: int | None):
        self._backend = backend
        self._capacity = capacity
        self.group = replace(group, arrays=dict(group.arrays), stop=dict(group.stop))

    def plan(self, name: str, space: str, row: Field, codec: str = "raw") -> None:
        """Give the group this array from its next row on, unless it has it."""
        if name not in self.group.arrays:
            self.group.arrays[name] = self._backend.plan(self.group, space, row, self._capacity, codec)

    def write(self, name: str, space: str, first: int, rows: np.ndarray | Encoded) -> None:
        """Write rows without counting them, since the arrays of a space are counted together."""
        self.plan(name, space, Field(rows.dtype, rows.shape[1:]))
        self._backend.write(self.group, name, first, rows)

    def append(self, name: str, space: str, rows: np.ndarray) -> None:
        self.write(name, space, self.group.stop[space], rows)
        self.group.stop[space] += len(rows)

    def append_entries(self, entries: list[Entry]) -> None:
        self.append(layers.TEXT, "info", np.frombuffer(layers.encode_entries(entries), np.uint8))

    def append_values(self, ids: np.ndarray, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values.view(np.uint64) if values.dtype == TEXT else values)
        rows = self.group.stop["steps"] + np.arange(len(ids))
        self.append_stretches(layers.stretch_records(ids, rows, layers.LONGEST_STRETCH), values)
        self.append(layers.VALUES, "steps", values)

    def append_stretches(self, records: np.ndarray, values: np.ndarray | None = None) -> None:
        records[:, CHECK] = layers.stretch_sums(records, values)
        self.append(layers.STRETCHES, "runs", records)
        stop_id = int((records[:, FIRST_ID] + records[:, COUNT]).max())
        self.group = replace(self.group, lease=max(self.group.lease, stop_id))

    def finish(self) -> Part:
        """Make the rows durable, and plain to Zarr."""
        self._backend.tidy(self.group)
        return self.group


def claim_group(backend: Backend, manifest: Manifest) -> Part:
    """Claim a number that `manifest` has never used, and return an empty group. The caller holds the lock."""
    group = Part(claim_new_number(backend, manifest), expert=False)
    try:
        backend.tidy(group)  # an edit that was killed may have left files there
    except BaseException:
        backend.release(group.number)
        raise
    return group


def copied_group(backend: Backend, manifest: Manifest, states: list[Part]) -> Part:
    """Make a new group with the rows of some states of one, and no later rows. The caller holds the lock."""
    whole = envelope(states)
    copy = replace(whole, number=claim_group(backend, manifest).number, sealed=False)
    try:
        backend.graft(backend, whole, copy.number, holds_of(states)[str(whole.number)])
        backend.tidy(copy)
    finally:
        backend.release(copy.number)
    return copy


@contextmanager
def appending(backend: Backend, manifest: Manifest, name: str) -> Iterator[GroupWriter]:
    """Append to a layer of `manifest`, which gains it if need be. The caller holds the lock, and then publishes."""
    layer = manifest.layers.get(name)
    if layer and layer.sealed:
        layer = copied_group(backend, manifest, [layer])
    if layer is None:
        layer = claim_group(backend, manifest)
    elif not backend.claim(layer.number):
        raise StorageError(f"{backend.path}: another writer has not let go of parts/{layer.number}. Close it first.")
    try:
        writer = GroupWriter(backend, layer, manifest.capacity)
        yield writer
        manifest.layers[name] = writer.finish()
    finally:
        backend.release(layer.number)


def mark_edit(backend: Backend, manifest: Manifest) -> None:
    manifest.mark_edit(_editors.setdefault(backend, uuid.uuid4().hex[:12]))


def write_edits(backend: Backend, manifest: Manifest, edits: tuple[StagedEdit, ...]) -> None:
    """Write edits to their layers. The caller holds the lock. Writing the same ones again changes nothing."""
    if not any(edits):
        return
    mark_edit(backend, manifest)
    entries = [entry for edit in edits if isinstance(edit, StagedEntries) for entry in edit]
    if entries:
        with appending(backend, manifest, layers.LOG) as log:
            log.append_entries(entries)
        _clean_log(backend, manifest)
    arrays = set(map(manifest.array_of, manifest.fields))
    strings: dict[int, str] = {}
    for edit in edits:
        if isinstance(edit, StagedValues) and edit.array in arrays:  # another writer may have dropped the field
            name = layers.updated(edit.array)
            ids, rows = edit.latest()
            with appending(backend, manifest, name) as updates:
                updates.append_values(ids, edit.read(rows, in_order=True))
            strings |= edit.strings.by_hash
    write_strings(backend, manifest, strings)
    for name in [layers.updated(array) for array in arrays]:
        if name in manifest.layers:
            _clean(backend, manifest, name)


def write_strings(backend: Backend, manifest: Manifest, strings: dict[int, str]) -> None:
    """Add to the layer of strings those that it lacks. The caller holds the lock, and calls this once a commit."""
    if not strings:
        return
    stored = _stored_strings.setdefault(backend, EditedStrings()).by_hash(backend, manifest.layers.get(layers.STRINGS))
    entries = [{"text": string} for number, string in strings.items() if number and number not in stored]
    if entries:
        with appending(backend, manifest, layers.STRINGS) as layer:
            layer.append_entries(entries)


def replace_lines(backend: Backend, manifest: Manifest, name: str, entries: list[Entry]) -> None:
    """The caller holds the lock, and then publishes."""
    manifest.layers.pop(name, None)
    if entries:
        with appending(backend, manifest, name) as layer:
            layer.append_entries(entries)


def _clean_log(backend: Backend, manifest: Manifest) -> None:
    """Keep the log to about twice what it says of the episodes that are left, since opening a store reads it."""
    log = manifest.layers[layers.LOG]
    parts = [part for part in manifest.parts.values() if part.stop["runs"] > part.start["runs"]]
    runs = sum(part.stop["runs"] - part.start["runs"] for part in parts)  # cleaning a ring's log reads them all
    least = max(8 * runs, _LEAST_CLEANED_LOG) if manifest.capacity else 4 * _LEAST_CLEANED_LOG
    if log.stop["info"] < max(log.clean_at, least):
        return
    edits = EpisodeEdits(read_entries(backend, log))
    edited = edits.edited()
    left = {episode for part in manifest.parts.values() for episode in part.open} if manifest.capacity else edited
    for part in parts if manifest.capacity else ():
        for records in backend.records(part, RUNS):
            left |= edited.intersection((records[:, EPISODE] + part.episode_offset).tolist())
    entries = edits.entries(left)
    size = len(layers.encode_entries(entries))
    if 4 * size < 3 * log.stop["info"]:
        replace_lines(backend, manifest, layers.LOG, entries)
    if layers.LOG in manifest.layers:
        manifest.layers[layers.LOG] = replace(manifest.layers[layers.LOG], clean_at=2 * size)


def _clean(backend: Backend, manifest: Manifest, name: str) -> None:
    """Keep a layer of updates to about twice the values that are in force, by freeing its oldest rows.

    Those of them that are still in force are written again at the end. Most have been updated or evicted since.
    """
    layer = manifest.layers[name]
    length = layer.stop["steps"] - layer.start["steps"]
    if length < max(layer.clean_at, min(layer.arrays[layers.VALUES].chunk, LEAST_CLEANED_ROWS)):
        return
    records = records_of(backend, layer)
    ids = ranges(records[:, FIRST_ID], records[:, COUNT])
    distinct, from_end = np.unique(ids[::-1], return_index=True)
    in_force = np.zeros(length, bool)
    in_force[length - 1 - from_end[_are_kept(backend, manifest, distinct)]] = True
    needed = int(np.count_nonzero(in_force))

    # Free whole stretches from the oldest on, and leave at least one and a half times the rows in force.
    starts = records[:, TARGET] - layer.start["steps"]
    freed = max(int(starts.searchsorted(length - needed * 3 // 2, "right")) - 1, 0)
    to_move = np.flatnonzero(np.add.reduceat(in_force, starts, dtype=np.int64)[:freed])
    if len(to_move):
        with appending(backend, manifest, name) as updates:
            for batch, values in checked_batches(backend, layer, records[to_move]):
                rows = ranges(batch[:, TARGET] - layer.start["steps"], batch[:, COUNT])
                updates.append_values(ids[rows][in_force[rows]], values[in_force[rows]])

    start = {**layer.start, "steps": int(records[freed, TARGET]), "runs": layer.start["runs"] + freed}
    layer = manifest.layers[name]
    clean_at = max(2 * needed, layer.stop["steps"] - start["steps"] + needed // 2)
    manifest.layers[name] = replace(layer, start=start, clean_at=clean_at)


def check_values(backend: Backend, layer: Part) -> None:
    """Raise `CorruptStore` unless a layer's values match their checksums."""
    for _ in checked_batches(backend, layer, records_of(backend, layer)):
        pass


def _are_kept(backend: Backend, manifest: Manifest, ids: np.ndarray) -> np.ndarray:
    """Whether these steps are neither evicted nor compacted away."""
    gaps = read_gaps(backend, manifest)
    packed = ids if gaps is None else gaps.packed_if_kept(ids)
    bounds = []
    for part in manifest.parts.values():
        for span, stop in part.spans_and_stops():
            if stop > max(span.step, part.floor):
                bounds += [span.id + max(part.floor - span.step, 0), span.id + stop - span.step]
    # The bounds are the starts and stops of disjoint ranges, so an id inside one has an odd number up to it.
    return np.sort(bounds).searchsorted(packed, "right") % 2 == 1
