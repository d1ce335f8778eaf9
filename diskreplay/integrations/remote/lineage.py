"""Whether the target of a copy is an earlier state of its source, and so may be overwritten."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from diskreplay.errors import AlreadyExists, CorruptStore, InvalidInput, StorageError
from diskreplay.integrations.remote.places import Local
from diskreplay.storage.history import continues, marks_of
from diskreplay.storage.manifest import Manifest, NewerFormat, Part
from diskreplay.storage.read.commit import StoredCommit
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.registry import backend_for, find_commit, latest_commit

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

    has_edits = ours.follows(theirs)
    if has_edits is False or (has_edits is None and not target.copied):
        raise AlreadyExists(f"{target.source} has edits that {source.source} lacks, {_OTHER_WAY}")

    shared = set()
    was_edited_since = ours.edit_count > theirs.edit_count
    would_lose = theirs.ticket > ours.ticket
    for number, is_continued in continues(source, marks).items():
        part = theirs.parts.get(number)
        if part is None:  # a layer, which the edits vouch for
            if is_continued:
                shared.add(number)
        elif is_continued is None:
            # The source has evicted or compacted these rows, if it ever had them. It had, if only copies came here.
            would_lose |= not target.copied or (part.expert and not was_edited_since)
        elif is_continued and _has_arrays_of(ours.parts[number], part):
            shared.add(number)
        else:
            would_lose = True
    if would_lose:
        raise AlreadyExists(f"{target.source} has steps that {source.source} lacks, {_OTHER_WAY}")
    return shared


def check_unreplaced(commit: StoredCommit) -> None:
    """Call after reading: the files of another store would have had the same names."""
    if latest_commit(commit.source).manifest.uid != commit.manifest.uid:
        raise StorageError(f"{commit.source} was replaced by another store while it was read. Copy it to a new name.")


def at_rest(manifest: Manifest) -> Manifest:
    """The manifest as it would be if its writers had stopped at this commit."""
    parts = {number: _let_go(part) for number, part in manifest.parts.items() if part.visible}
    layers = {name: replace(layer, writing=False) for name, layer in manifest.layers.items()}
    return replace(manifest, parts=parts, layers=layers, next_episode=manifest.episodes)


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


def _let_go(part: Part) -> Part:
    return replace(part, writing=False, open=(), lease=0) if part.writing else part


def _has_arrays_of(later: Part, earlier: Part) -> bool:
    """An array gets a `stop` when its field is dropped, and stays the same array."""
    kept = {name: replace(array, stop=None) for name, array in later.arrays.items()}
    return all(kept.get(name) == replace(array, stop=None) for name, array in earlier.arrays.items())
