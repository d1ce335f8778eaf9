"""Whether one commit is an earlier state of another. Their uid does not settle it: both may have been appended to.

There are two sorts of evidence. *Marks* compare rows, and so last only until those are evicted or compacted. An
*ancestry* is kept by `copy`, and says in which folders a store was written on its way to a state.
"""

from typing import Any

import xxhash

from diskreplay.storage.manifest import Manifest
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.records import RUNS
from diskreplay.storage.zarr.commit import ZarrCommit

Marks = dict[str, tuple[Any, ...]]
"""For each part: the first and the stop of its last few runs, a hash of their records, and the last edit mark, if any.

A record has its run's checksum, so two parts with the same hash end in the same steps at the same rows. The edit mark
tells apart two that were compacted separately, which may differ only in earlier rows. A layer has no runs. Its mark is
`_LAYER`, and then the last edit mark: the count, and the editor. All this is plain JSON.
"""
Ancestry = list[list[Any]]
"""The latest folders in which the store was written, in order: a name for each, and the `age_of` the store there."""
_LAYER = -1
_MARKED_RUNS = 64


def age_of(manifest: Manifest) -> int:
    """A number that grows with every commit of steps, every edit and every change of the attributes."""
    return manifest.ticket + manifest.edit_count


def noted_ancestry(commit: StoredCommit) -> Ancestry:
    """What the copy that published this commit has noted. It is empty if a writer published it."""
    return list(commit.ancestry) if isinstance(commit, ZarrCommit) else []


def descends(later: Ancestry, earlier: Ancestry) -> bool:
    """Whether a store is known to have been in the state that `earlier` leads to."""
    if not earlier:
        return False
    folder, age = earlier[-1]
    return any(own_folder == folder and own_age >= age for own_folder, own_age in later)


def marks_of(commit: StoredCommit) -> Marks:
    """Mark each layer, and each part that has visible steps."""
    wanted = {}
    for number, part in commit.manifest.parts.items():
        if part.visible:
            stop = part.stop["runs"]
            chunk = part.arrays[RUNS].chunk
            start_of_last_chunk = (stop - 1) // chunk * chunk
            wanted[number] = range(max(stop - _MARKED_RUNS, start_of_last_chunk), stop)
    hashes = _hashes(commit, wanted)
    last_edit = commit.manifest.edit_marks[-1] if commit.manifest.edit_marks else []
    marks = {str(number): (runs.start, runs.stop, hashes[number], *last_edit) for number, runs in wanted.items()}
    for layer in commit.manifest.layers.values():
        editor, count = last_edit or ("", 0)
        marks[str(layer.number)] = _LAYER, count, editor
    return marks


def continues(commit: StoredCommit, marks: Marks) -> dict[int, bool | None]:
    """For each marked group, whether `commit` has it as it was or longer. None if the evidence is gone."""
    found: dict[int, bool | None] = {}
    wanted = {}
    layers = {layer.number for layer in commit.manifest.layers.values()}
    for key, (first, stop, digest, *last_edit) in marks.items():
        number = int(key)
        part = commit.manifest.parts.get(number)
        if first == _LAYER and stop:
            last_edit = [digest, stop]
        has_edits = commit.manifest.follows(Manifest(edit_marks=[last_edit] if last_edit else []))
        if not has_edits:
            found[number] = has_edits
        elif first == _LAYER:
            found[number] = True if number in layers else None
        elif part is None:
            found[number] = None if number < commit.manifest.next_part else False
        elif part.stop["runs"] < stop:
            found[number] = None if part.sealed and commit.manifest.rewinds else False  # a revert shortens parts
        elif not part.visible or first // part.arrays[RUNS].chunk < part.start["runs"] // part.arrays[RUNS].chunk:
            found[number] = None
        else:
            wanted[number] = range(first, stop)
    for number, digest in _hashes(commit, wanted).items():
        found[number] = digest == marks[str(number)][2]
    return found


def _hashes(commit: StoredCommit, wanted: dict[int, range]) -> dict[int, str]:
    """Hash some runs of each part, with all the requests under way together."""
    hashes = {}

    def hash_part(number: int, runs: range) -> None:
        records = commit.read(commit.manifest.parts[number], RUNS, runs)
        hashes[number] = xxhash.xxh3_128_hexdigest(records.tobytes())

    commit.source.run(hash_part, list(wanted.items()), 0)
    return hashes
