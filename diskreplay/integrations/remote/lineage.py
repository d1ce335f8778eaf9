"""Whether the target of a copy is an earlier state of its source, and so may be overwritten."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from diskreplay.block import portions
from diskreplay.errors import AlreadyExists, CorruptStore, InvalidInput, StorageError
from diskreplay.integrations.remote.ancestry import ancestry_of
from diskreplay.integrations.remote.places import Local
from diskreplay.storage.descent import continues, descends, marks_of
from diskreplay.storage.held_chunks import held_numbers
from diskreplay.storage.kinds import backend_for, find_commit, latest_commit
from diskreplay.storage.manifest import NewerFormat, Part
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.records import RUNS

_RUNS_AT_ONCE = 1 << 16
_OTHER_WAY = "and is not overwritten. If it is the newer of the two, copy the other way. Otherwise choose another name."


def existing(target: ByteSource) -> StoredCommit | None:
    """The commit that is at the target of a copy, if any."""
    try:
        return find_commit(target)
    except NewerFormat:
        raise
    except (InvalidInput, CorruptStore) as error:
        raise occupied(target) from error


def shared_parts(source: StoredCommit, target: StoredCommit) -> set[int]:
    """Return the groups whose rows in `target` are known to be those of `source`. Raise if a copy would lose any."""
    ours = source.manifest
    theirs = target.manifest
    if ours.uid != theirs.uid:
        raise occupied(target.source)
    try:
        marks = marks_of(target)
    except CorruptStore as error:
        raise AlreadyExists(f"{target.source} is damaged, and is not overwritten. Remove it first. {error}") from error

    our_ancestry, their_ancestry = ancestry_of(source), ancestry_of(target)
    is_ancestor = descends(our_ancestry, their_ancestry)
    has_branched = not is_ancestor and dict(our_ancestry).keys() & dict(their_ancestry).keys()
    has_edits = ours.follows(theirs)
    if has_edits is False or (has_branched and ours.attrs | theirs.attrs != ours.attrs):
        raise AlreadyExists(f"{target.source} has edits that {source.source} lacks, {_OTHER_WAY}")

    shared = set()
    would_lose = theirs.ticket > ours.ticket
    is_in_doubt = has_edits is None
    marks_of_rows = {number: mark[:3] for number, mark in marks.items()}  # the edits are compared above
    for number, is_continued in continues(source, marks_of_rows).items():
        part = theirs.parts.get(number)
        if part is None:  # a layer, which the edits vouch for
            if is_continued:
                shared.add(number)
        elif is_continued is None:  # the source has evicted or compacted these rows, if it ever had them
            is_in_doubt = True
        elif not is_continued or not _has_same_rows(source, target, number, is_ancestor):
            would_lose = True
        elif part.floor <= ours.parts[number].floor:  # else the target may have zeros for rows that the source keeps
            shared.add(number)
    if would_lose:
        raise AlreadyExists(f"{target.source} has steps that {source.source} lacks, {_OTHER_WAY}")
    if is_in_doubt and not is_ancestor:
        raise AlreadyExists(
            f"{target.source} may have steps or edits that {source.source} lacks, and is not overwritten. It was last "
            "written from somewhere else, and the source has since evicted or compacted what would tell. "
            "Choose another name, or remove it first if nothing in it is needed."
        )
    # What versions hold is not compared, so it is sent again unless the target is known to have it from here.
    held = held_numbers(ours) | held_numbers(theirs)
    return shared | held if is_ancestor else shared - held


def check_unreplaced(commit: StoredCommit) -> None:
    """Call after reading: the files of another store would have had the same names."""
    if latest_commit(commit.source).manifest.uid != commit.manifest.uid:
        raise StorageError(f"{commit.source} was replaced by another store while it was read. Copy it to a new name.")


def occupied(target: ByteSource) -> AlreadyExists:
    return AlreadyExists(
        f"{target} holds something other than an earlier copy of this store, and is not overwritten. "
        "Choose another name, or remove it first."
    )


@contextmanager
def keeping_writers_out(target: Local) -> Iterator[None]:
    """For a target that exists, and is a store or an empty folder."""
    with ExitStack() as stack:
        try:
            stack.enter_context(backend_for(target.path).exclusive())
        except StorageError as error:
            raise StorageError(f"{target} may be being written, and is not overwritten. {error}") from error
        yield


def _has_arrays_of(later: Part, earlier: Part) -> bool:
    """An array gets a `stop` when its field is dropped, and stays the same array."""
    kept = {name: replace(array, stop=None) for name, array in later.arrays.items()}
    return all(kept.get(name) == replace(array, stop=None) for name, array in earlier.arrays.items())


def _has_same_rows(source: StoredCommit, target: StoredCommit, number: int, is_ancestor: bool) -> bool:
    """For a part whose last runs agree. Two branches may differ before those, so all that both keep are compared."""
    ours = source.manifest.parts[number]
    theirs = target.manifest.parts[number]
    runs = range(max(ours.start["runs"], theirs.start["runs"]), theirs.stop["runs"])
    for some in () if is_ancestor else portions(runs, _RUNS_AT_ONCE):
        if not np.array_equal(source.read(ours, RUNS, some), target.read(theirs, RUNS, some)):
            return False
    return _has_arrays_of(ours, theirs)
