"""Bring a copy of a Zarr store up to date: the journal, the chunks, the manifest, and only then the removals.

A chunk's size does not tell how many rows it holds, since Zarr pads the last one. The target's manifest does, and
for chunks that are newer than that, the journal: it says what each will hold once it exists.

At a URL the journal is also a lease. Two copies at once would overwrite each other's chunks.
"""

import json
import re
import time
from dataclasses import replace
from typing import Any

import xxhash

from diskreplay.errors import StorageError
from diskreplay.integrations.remote import lineage
from diskreplay.integrations.remote.ancestry import ancestry_of, keep_ancestry
from diskreplay.integrations.remote.places import Local, Place, in_threads, make_folders, overlaid
from diskreplay.progress import Progress
from diskreplay.storage.descent import continues, descends, marks_of
from diskreplay.storage.held_chunks import envelope
from diskreplay.storage.manifest import Manifest
from diskreplay.storage.records import INDEX, INFO
from diskreplay.storage.roster import PREFIX
from diskreplay.storage.zarr.commit import ChunkFile, Pieces, ZarrCommit
from diskreplay.storage.zarr.metadata import GROUP, JOURNAL, METADATA, SPARE, encode, part_documents

THREADS = 4
"""Each holds a chunk in memory."""
LEASE_SECONDS = 600
"""For so long after a journal was written, copies from other machines stay away."""
RENEWAL_SECONDS = 30
CLAIMS = "copy.claims"
"""The folder in which copies that start at the same instant see each other, before either has a journal."""
_BOOKKEEPING = INDEX.keys() - {INFO}


def copy_folder(source: ZarrCommit, target: Place, progress: Progress) -> None:
    if not isinstance(target, Local):
        _Update(source, target).run(progress)
        return
    # Other data is refused before the lock is taken, so that no lock file is made among it.
    if target.path.exists() and not target.path.is_dir():
        raise lineage.occupied(target)
    if lineage.existing(target) is None:
        _Update(source, target)  # This only checks the target.
    make_folders(target.path)
    with lineage.keeping_writers_out(target):
        _Update(source, target).run(progress)


class _Update:
    """Making one only reads, and raises if the target must not be overwritten."""

    def __init__(self, source: ZarrCommit, target: Place):
        self._source = source
        self._target = target
        self._manifest = source.manifest.at_rest()
        self._ancestry = ancestry_of(source)
        self._chunks = source.chunks()

        old = lineage.existing(target)
        assert old is None or isinstance(old, ZarrCommit)
        self._old = old
        self._old_root = old.stamp if old else None
        self._sizes = {file: size for file, size in target.sizes().items() if not file.startswith(f"{CLAIMS}/")}
        self._journal = journal = target.get(JOURNAL)
        self._journal_time = 0.0
        if old is None and journal is None and self._sizes.keys() - {JOURNAL + ".tmp"}:
            raise lineage.occupied(target)
        self._is_tidy = old is not None and old.copied and journal is None
        """Whether the target's last chunks and array metadata are just what its manifest says."""
        self._committed: dict[str, ChunkFile] = {}
        """The chunks of the target's manifest whose rows are the source's."""
        if old is not None:
            shared = lineage.shared_parts(source, old)
            self._committed = {file: chunk for file, chunk in old.chunks().items() if chunk.part.number in shared}

        stops = {file: chunk.stop for file, chunk in self._committed.items() if chunk.full or self._is_tidy}
        if journal is not None:
            stops |= self._vouched_for_by(journal)
        self._due = [file for file, chunk in self._chunks.items() if not self._is_there(file, chunk, stops.get(file))]

    def run(self, progress: Progress) -> None:
        target = self._target
        root = _root_document(self._manifest, {"copied": True, "ancestry": self._ancestry})
        documents = _documents(self._source)
        target.check_room([*self._chunks, *documents])
        changed = self._outdated(documents)
        if root != self._old_root and isinstance(target, Local) and SPARE not in changed:
            changed.append(SPARE)  # a writer may have left a manifest there, which this outdates

        if self._due or changed:
            with target.claimed(CLAIMS, LEASE_SECONDS):
                plan = self._begin()
                self._write_journal(plan)
            for done, _ in enumerate(in_threads(self._send, self._due, THREADS), start=1):
                if time.time() - self._journal_time > RENEWAL_SECONDS:
                    self._check_alone()
                    self._write_journal(plan)
                progress(done, len(self._due))
            list(in_threads(lambda file: target.put(file, documents[file]), changed, THREADS))
            lineage.check_unreplaced(self._source)
            self._check_alone()
        if root != self._old_root:
            target.put(METADATA, root)
        if isinstance(target, Local):
            keep_ancestry(target, self._ancestry)

        in_parts = [file for file in self._sizes if _part_of(file) is not None]
        stale = [file for file in in_parts if file not in self._chunks and file not in documents]
        if isinstance(target, Local):
            stale += [str(mark.relative_to(target.path)) for mark in target.path.glob(f"parts/*/{PREFIX}*")]
        list(in_threads(target.remove, stale, THREADS))
        if self._due or changed or JOURNAL in self._sizes:
            target.remove(JOURNAL)

    def _vouched_for_by(self, content: bytes) -> dict[str, int]:
        """Where the chunks stop that an interrupted copy left, if that was of this very history."""
        try:
            journal = json.loads(content)
            uid, root, marks, stops = (journal[name] for name in ("uid", "root", "marks", "stops"))
        except (ValueError, KeyError, TypeError):
            raise lineage.occupied(self._target) from None
        if uid != self._manifest.uid:
            raise lineage.occupied(self._target)
        self._check_lease(journal)
        if root != _digest(self._old_root):  # something was published since
            return {}
        if not descends(self._ancestry, journal.get("ancestry", [])):
            return {}
        same_parts = {number for number, is_continued in continues(self._source, marks).items() if is_continued}
        return {file: stop for file, stop in stops.items() if _part_of(file) in same_parts}

    def _check_lease(self, journal: dict[str, Any]) -> None:
        """A journal that was written under the lock which we now hold is that of a copy that has ended."""
        lock = self._target.lock_name()
        age = time.time() - journal.get("time", 0)
        if lock and journal.get("lock") != lock and abs(age) < LEASE_SECONDS:
            raise StorageError(
                f"a copy from another machine may be writing {self._target}. Wait for it, then run this one again. "
                f"If it has been stopped, this one can take over in {LEASE_SECONDS - age:.0f} seconds."
            )

    def _check_alone(self) -> None:
        if self._target.get(JOURNAL) != self._journal or self._target.get(METADATA) != self._old_root:
            raise StorageError(f"another copy is writing {self._target}. Wait for it, then run this one again.")

    def _is_there(self, file: str, chunk: ChunkFile, stop: int | None) -> bool:
        """Whether the target has a chunk just as it should be, given where its rows are known to `stop`."""
        return stop == chunk.stop and file in self._sizes and chunk.size in (None, self._sizes[file])

    def _outdated(self, documents: dict[str, bytes]) -> list[str]:
        held = _documents(self._old) if self._old and self._is_tidy else {SPARE: documents[SPARE]}
        return [file for file, content in documents.items() if file not in self._sizes or held.get(file) != content]

    def _begin(self) -> dict[str, Any]:
        """Prepare the target, and return what its journal is to say."""
        if self._old and isinstance(self._target, Local):
            # Look like a crashed writer, so that a real one who comes before the next copy clears away our rows.
            old = self._old.manifest
            parts = {number: replace(part, writing=not part.sealed) for number, part in old.parts.items()}
            layers = {name: replace(layer, writing=not layer.sealed) for name, layer in old.layers.items()}
            crashed = replace(old, parts=parts, layers=layers)
            notes = {"copied": True, "ancestry": self._old.ancestry} if self._old.copied else {}
            self._old_root = _root_document(crashed, notes)
            self._target.put(METADATA, self._old_root)

        # Of a chunk that is about to be overwritten, nobody could tell later whether that has happened.
        overwritten = self._sizes.keys() & self._due
        stops = {file: chunk.stop for file, chunk in self._chunks.items() if file not in overwritten}
        source = {"uid": self._manifest.uid, "ancestry": self._ancestry, "marks": marks_of(self._source)}
        self._check_alone()
        return {**source, "root": _digest(self._old_root), "stops": stops}

    def _write_journal(self, plan: dict[str, Any]) -> None:
        self._journal_time = time.time()
        self._journal = encode({**plan, "lock": self._target.lock_name(), "time": self._journal_time})
        self._target.put(JOURNAL, self._journal)

    def _send(self, file: str) -> None:
        chunk = self._chunks[file]
        target = self._target
        shrinks = self._committed.get(file, chunk).stop > chunk.stop
        is_patched = isinstance(target, Local) and file in self._sizes and not shrinks
        first = self._first_missing_row(file, chunk) if is_patched else chunk.base
        pieces, size = self._source.committed_bytes(file, chunk, first)
        pieces = self._without_evicted_rows(file, chunk, pieces)
        if is_patched and isinstance(target, Local):
            target.patch(file, pieces, size)
        else:
            target.put(file, b"".join(content for _, content in pieces), size)

    def _without_evicted_rows(self, file: str, chunk: ChunkFile, pieces: Pieces) -> Pieces:
        """Put zeros for them, since they may have been deleted or cleared. The target's readers keep those it has."""
        blank = {}
        for evicted in () if file.split("/")[2] in _BOOKKEEPING else self._source.evicted_bytes(file, chunk):
            is_held = file in self._committed and evicted and evicted.start < self._sizes.get(file, 0)
            held = self._target.fetch(file, evicted.start, min(evicted.stop, self._sizes[file])) if is_held else b""
            blank[evicted.start] = held.ljust(len(evicted), b"\0")
        if not blank:
            return pieces
        return [(offset, overlaid(content, offset, blank)) for offset, content in pieces]

    def _first_missing_row(self, file: str, chunk: ChunkFile) -> int:
        old_chunk = self._committed.get(file)
        if self._old and old_chunk and self._old.is_long_enough(file, old_chunk, self._sizes[file]):
            return old_chunk.stop
        return chunk.base


def _documents(commit: ZarrCommit) -> dict[str, bytes]:
    """All the metadata but the root's, for other programs."""
    documents = {SPARE: GROUP}
    for states in commit.states.values():
        documents |= part_documents(envelope(states))
    return {file: encode(document) for file, document in documents.items()}


def _root_document(manifest: Manifest, notes: dict[str, Any]) -> bytes:
    """A writer drops the `notes` with its first commit."""
    return encode({**GROUP, "attributes": {"diskreplay": manifest.to_json(), **notes}})


def _digest(document: bytes | None) -> str:
    return xxhash.xxh3_128_hexdigest(document or b"")


def _part_of(file: str) -> int | None:
    match = re.match(r"parts/([0-9]+)/", file)
    return int(match[1]) if match else None
