"""Rewrite a damaged store with its sound runs, keeping the original beside it."""

import os
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from diskreplay.errors import CorruptStore
from diskreplay.formats.dtypes import still_true
from diskreplay.formats.new_store import staged
from diskreplay.progress import Progress, silent
from diskreplay.storage import disk
from diskreplay.storage.history import Action, as_final
from diskreplay.storage.kinds import backend_for
from diskreplay.storage.manifest import Manifest
from diskreplay.storage.mirror import mirror
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.store.edit.tagging import replace_tags
from diskreplay.store.store import open
from diskreplay.store.write.history_rows import record, replace_history
from diskreplay.store.write.publishing import edit
from diskreplay.tools.output import Meter
from diskreplay.tools.verify.damage import RunTable
from diskreplay.tools.verify.kept_blocks import kept_blocks
from diskreplay.tools.verify.stored_edits import StoredEdits
from diskreplay.tools.verify.tagged import Versions
from diskreplay.tools.verify.verdict import Verdict, examine


def repair(path: str | os.PathLike[str], *, progress: Progress = silent) -> Verdict:
    """Verify a store and, if it has problems, make it hold just the steps that match their checksums.

    A damaged episode keeps its sound stretches, each as an episode of its own. One that has lost its end is cut.
    Edits are carried out for good: deleted episodes are only in the store that is set aside. Each tag is
    saved as it is, unless it is among `Verdict.damaged_tags`.

    Nothing is deleted: the store as it was gets the name in `Verdict.set_aside`. So the disk needs room for the sound
    steps once more. The change is atomic.

    Steps and episodes get ids that the store has never used, and it counts as another store from then on. So handles,
    pickles and sampler states from before are refused, and an old id names nothing.

    Args:
        path: The store.
        progress: Called with the steps done so far and their total, while verifying and again while writing.

    Returns:
        What was found. If that is no problem, the store is left as it is.

    Raises:
        StorageError: The store has a writer, or there is no room. It is left as it is.
        CorruptStore: It has lost both its manifest and the spare.

    Example:
        ```python
        verdict = dr.repair("walker.zarr")
        print(f"kept {verdict.intact_steps} of {verdict.steps} steps")
        ```
    """
    backend = backend_for(path)
    with disk.blaming(backend.path):
        with suppress(CorruptStore):
            backend.read()  # A path that is no store is refused before any lock is put there.
        with backend.exclusive():
            verdict, commit, edits, versions, kept = examine(backend, progress)
            if kept is None:
                return verdict
            original = backend.path.resolve()
            suffix = backend.path.suffix
            with staged(original.with_name(f"repaired{suffix}")) as draft:
                _write_draft(draft, commit, edits, kept, verdict, progress)
                _carry_versions(draft, versions, verdict)
                aside = _name_for_original(original, suffix)
                unfinished = draft.with_name("original")
                mirror(original, unfinished)
                disk.replace(unfinished, aside)
                disk.sync_path(aside.parent)
                backend.replace_with(draft)
    return replace(verdict, set_aside=aside)


def _write_draft(
    draft: Path, commit: StoredCommit, edits: StoredEdits, kept: RunTable, verdict: Verdict, progress: Progress
) -> None:
    with closing(backend_for(draft)) as backend:
        backend.prepare(_empty_successor(commit.manifest, is_whole=verdict.intact_steps == verdict.steps))
    meter = Meter(progress, verdict.intact_steps)
    with open(draft, "a") as store, store.transaction():
        for block in meter.count(kept_blocks(commit, edits, kept)):
            store.add_block(block)


def _carry_versions(draft: Path, versions: Versions, verdict: Verdict) -> None:
    """The saved tags go on naming their old files, which stay where they are."""

    def change(manifest: Manifest) -> None:
        replace_tags(backend, manifest, versions.sound)
        replace_history(backend, manifest, [as_final(entry) for entry in versions.entries])
        details = {"lost_steps": verdict.steps - verdict.intact_steps, "lost_tags": versions.damaged}
        record(backend, manifest, Action("repair", details, undo=None))

    with closing(backend_for(draft)) as backend:
        backend.prepare(Manifest())
        edit(backend, change)


def _empty_successor(manifest: Manifest, is_whole: bool) -> Manifest:
    """An empty store with the same settings, whose ids and part numbers go on from those of `manifest`."""
    attrs = still_true(manifest.attrs, (), whole=is_whole)
    empty = replace(manifest, uid=Manifest().uid, attrs=attrs, parts={}, layers={}, renamed={}, edit_marks=[])
    return replace(empty, recent_entries=[], has_older_edits=False, held_by_tags={}, held_whole=[], held_for_undo=[])


def _name_for_original(original: Path, suffix: str) -> Path:
    """For walker.zarr, the first free one of walker.damaged.zarr, walker.damaged-2.zarr and so on."""
    stem = original.name.removesuffix(suffix)
    aside = original.with_name(f"{stem}.damaged{suffix}")
    number = 1
    while os.path.lexists(aside):
        number += 1
        aside = original.with_name(f"{stem}.damaged-{number}{suffix}")
    return aside
