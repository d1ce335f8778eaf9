"""One commit of an HDF5 store, read by byte ranges."""

import json
from typing import Any

from diskreplay.storage.hdf5.header import FIRST, SECOND, SIGNATURE, SIZE, Head, checksum, latest_head
from diskreplay.storage.hdf5.reader import Table, extents_in
from diskreplay.storage.layout import Extent
from diskreplay.storage.manifest import Manifest, Part, damaged_manifest
from diskreplay.storage.messages import not_a_store
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.read.stored_commit import StoredCommit

_ATTEMPTS = 100


class Hdf5Commit(StoredCommit):
    def __init__(self, source: ByteSource, head: Head, state: dict[str, Any], stamp: bytes, tolerant: bool = False):
        """`state` is the document that the head leads to."""
        super().__init__(source, Manifest.from_json(state["manifest"], source.name), stamp, tolerant)
        self.head = head
        self.overwritten: dict[int, bytes] = {}
        """For a copy: all the bytes of this commit that a later one may change, by their offset."""
        self.tables: dict[str, Table] = state["extents"]

    @classmethod
    def find(cls, source: ByteSource) -> "Hdf5Commit | None":
        """See `Backend.find_commit`.

        A writer reuses the places of the last commit but one, so what was read counts only if the head is unchanged.
        """
        start = source.get("", SIZE)
        if start is None:
            return None
        for _ in range(_ATTEMPTS):
            if not any(start.startswith(SIGNATURE, place) for place in (FIRST, SECOND)):
                raise not_a_store(source.name)
            head = latest_head(start)
            slots = (head.state, head.objects) if head else ()
            documents = {each.offset: source.read("", each.offset, each.offset + each.size) for each in slots}
            before = start
            start = source.get("", SIZE) or b""
            if start != before:
                continue
            if head is None or checksum(documents[head.state.offset]) != head.state.checksum:
                break
            commit = cls(source, head, json.loads(documents[head.state.offset]), start)
            commit.overwritten = head.places() | documents
            return commit
        raise damaged_manifest(source.name, "its checksum does not match")

    def extents(self, part: Part, name: str, rows: range) -> list[Extent]:
        return extents_in(self.tables[str(part.number)], part, name, rows, "")
