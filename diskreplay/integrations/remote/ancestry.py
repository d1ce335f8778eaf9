"""The ancestry of either side of a copy. storage/descent.py says what that is.

A copy notes it beside the manifest, so that the two change together. A writer drops that note, so a target on a disk
also gets one in a group of its own. Nothing is ever written to a source: its folder is known by what the file system
says of it, which stays the same when the folder is renamed, and differs for a duplicate.
"""

import fcntl
import json
import os
import sys
from contextlib import suppress

import xxhash

from diskreplay.integrations.remote.places import Local
from diskreplay.storage import disk
from diskreplay.storage.descent import Ancestry, age_of, noted_ancestry
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.zarr.metadata import GROUP, METADATA, encode

NOTE = f"copied/{METADATA}"
_MOST_FOLDERS = 64
_GET_GENERATION = 0x80087601
"""Linux's FS_IOC_GETVERSION. An inode's generation tells it from an earlier one of the same number."""


def ancestry_of(commit: StoredCommit) -> Ancestry:
    """Its last entry stands for this very commit."""
    place = commit.source
    ancestry = noted_ancestry(commit) or (_kept_in(place) if isinstance(place, Local) else [])
    age = age_of(commit.manifest)
    if ancestry and ancestry[-1][1] == age:
        return ancestry
    earlier = [entry for entry in ancestry if entry[1] < age]
    return [*earlier, [_name_of(place), age]][-_MOST_FOLDERS:]


def keep_ancestry(target: Local, ancestry: Ancestry) -> None:
    """Call once the manifest is in place, so that the note never claims more than the target has."""
    if _kept_in(target) != ancestry:
        target.put(NOTE, encode({**GROUP, "attributes": {"ancestry": ancestry}}))


def _kept_in(place: Local) -> Ancestry:
    try:
        return [[str(name), int(age)] for name, age in json.loads(place.get(NOTE) or b"")["attributes"]["ancestry"]]
    except (ValueError, KeyError, TypeError):  # without a note, a copy is only more careful
        return []


def _name_of(place: ByteSource) -> str:
    """Something that no other folder has, nor one that was made where this one had been."""
    if not isinstance(place, Local):
        return xxhash.xxh3_64_hexdigest(place.name.encode())
    with disk.opened(place.path) as folder:
        facts: list[object] = [os.fstat(folder).st_ino]
        if sys.platform == "linux":
            with suppress(OSError):  # not every file system has generations
                facts.append(fcntl.ioctl(folder, _GET_GENERATION, bytes(8)))
    with suppress(OSError):  # it may never have been the target of a copy
        facts.append(os.stat(place.path / NOTE).st_ctime_ns)
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())
