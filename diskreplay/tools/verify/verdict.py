"""Check every stored byte of a store, and tell which episodes the damage hits."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from diskreplay.errors import CorruptStore
from diskreplay.progress import Progress, silent
from diskreplay.storage import disk
from diskreplay.storage import records as r
from diskreplay.storage.backend import Backend
from diskreplay.storage.checking.checksums import check_part, commit_records_are_sound
from diskreplay.storage.manifest import VERSION_LAYERS, Manifest, Part
from diskreplay.storage.opening import backend_to_read
from diskreplay.storage.read.stored_commit import Finding, StoredCommit
from diskreplay.text import counted, first_few
from diskreplay.tools.output import Meter
from diskreplay.tools.verify.damage import RunTable, assess
from diskreplay.tools.verify.non_finite import NonFinite
from diskreplay.tools.verify.stored_edits import StoredEdits
from diskreplay.tools.verify.tagged import Versions, check_versions


@dataclass(frozen=True)
class Verdict:
    """What `verify` found, and what `repair` did about it. It is true if the store was sound.

    Attributes:
        path: The store.
        steps: How many steps it had.
        intact_steps: How many of them a repair keeps.
        problems: A sentence for each. Empty if the store is sound.
        damaged_episodes: The episodes that have lost some or all of their steps, by `store.episodes["id"]`.
        warnings: What is worth knowing and needs no repair, such as NaN values.
        set_aside: Where `repair` put the store as it was.
        damaged_tags: The tags that show damaged data. A repair saves all the others.
    """

    path: Path
    steps: int
    intact_steps: int
    problems: tuple[str, ...]
    damaged_episodes: tuple[int, ...]
    warnings: tuple[str, ...]
    set_aside: Path | None = None
    damaged_tags: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return not self.problems


class Examination(NamedTuple):
    """A verdict, and what a repair needs to act on it."""

    verdict: Verdict
    commit: StoredCommit
    edits: StoredEdits
    versions: Versions
    kept: RunTable | None
    """If there are problems: the runs to keep, by episode and then by step."""


def verify(path: str | os.PathLike[str], *, at: str | None = None, progress: Progress = silent) -> Verdict:
    """Compare a store and all its tags with their checksums. It changes nothing, and writers may go on meanwhile.

    Args:
        path: The store, or its URL.
        at: Check only what this tag shows.
        progress: Called with the steps read so far, and their total.

    Returns:
        What was found. Damage is returned, not raised.

    Raises:
        CorruptStore: The store has lost both its manifest and the spare, so nothing can be checked.
        NotFound: No store is there.

    Example:
        ```python
        verdict = dr.verify("walker.zarr")
        assert verdict, verdict.problems
        ```
    """
    backend = backend_to_read(path, cache_size=0)
    backend.tag = at
    with disk.blaming(backend.path, "Check the path and its permissions."):
        return examine(backend, progress).verdict


def examine(backend: Backend, progress: Progress) -> Examination:
    inspection = backend.inspect()
    commit = inspection.commit
    manifest = commit.manifest
    non_finite = NonFinite(manifest)
    edits = StoredEdits(commit)
    table, lost_values = _check_all_runs(commit, edits, non_finite, progress)

    versions = Versions() if manifest.tag else check_versions(commit, table)
    if versions.problems and _have_changed(manifest, _latest_manifest(backend, otherwise=manifest)):
        return examine(backend, progress)

    problems = inspection.problems + versions.problems
    if commit.findings or table.mismatch.any():
        # What a writer has evicted meanwhile is gone, not damaged.
        latest = _latest_manifest(backend, otherwise=manifest)
        table = table.still_in(latest)
        problems += [finding.text for finding in commit.findings.values() if finding.matters(latest)]
        for number, count in Counter(table.part[table.mismatch != 0].tolist()).items():
            problems.append(f"{backend.path}: part {number} has {counted(count, 'wrong checksum')}.")

    warnings = list(inspection.warnings)
    for name, episodes in non_finite.episodes.items():
        warnings.append(f"{name} has NaN or infinite values in {listed(sorted(episodes), 10)}.")

    sound = table.only(table.mismatch == 0)
    hidden = sound.count_steps() - edits.trimmed(sound).count_steps()
    steps = sum(part.visible for part in manifest.parts.values()) - hidden
    if not problems:
        return Examination(Verdict(backend.path, steps, steps, (), (), tuple(warnings)), commit, edits, versions, None)
    damage = assess(manifest, table, edits.episodes, lost_values)
    if damage.unmatched:
        problems.append(
            f"{backend.path}: {counted(damage.unmatched, 'record')} of the index can no longer be matched with an "
            "episode. Unnamed episodes may be lost, or have lost their ends."
        )
    kept = edits.trimmed(damage.kept)
    kept = kept.only(kept.evicted < kept.length)
    intact_steps = kept.count_steps()
    verdict = Verdict(backend.path, steps, intact_steps, tuple(problems), tuple(damage.episodes), tuple(warnings))
    return Examination(replace(verdict, damaged_tags=tuple(versions.damaged)), commit, edits, versions, kept)


def _have_changed(earlier: Manifest, later: Manifest) -> bool:
    """Whether the files of the versions may be gone because a writer has listed those anew."""
    numbers = {group.number for group in later.groups()}
    return any(layer.number not in numbers for name, layer in earlier.layers.items() if name in VERSION_LAYERS)


def listed(ids: Sequence[int], most: int) -> str:
    """Spell some episode ids, as in "episodes 1, 3 and 20 more"."""
    noun = "episode" if len(ids) == 1 else "episodes"
    return f"{noun} {first_few(ids, most)}"


def _check_all_runs(
    commit: StoredCommit, edits: StoredEdits, non_finite: NonFinite, progress: Progress
) -> tuple[RunTable, list[int]]:
    """Read every run. Files and index arrays that are at fault are noted in `commit.findings`.

    Also return the runs that have an edited value which is damaged, each as its part and its number there.
    """
    lost_values: list[int] = []
    parts = commit.manifest.parts.values()
    meter = Meter(progress, sum(part.stop["steps"] - part.start["steps"] for part in parts))
    table = RunTable.with_room_for(commit.manifest)
    filled = 0
    for part in parts:
        if not commit_records_are_sound(commit, part):
            _note_damaged_index(commit, part, r.COMMITS, part.stop["runs"])
        for checked in check_part(commit, part):
            entries = RunTable.of(checked)
            table.put(filled, entries)
            filled += len(entries.run)
            for name in checked.rebuilt:
                _note_damaged_index(commit, part, name, int(entries.run[-1]) + 1)
            is_hit = edits.lay_over(checked.runs, checked.mismatch == 0)
            lost_values += (part.number << r.RUN_BITS | entries.run[is_hit]).tolist()
            non_finite.search(checked.runs, edits.trimmed(entries._replace(mismatch=entries.mismatch | is_hit)))
            meter.add(int(entries.length[checked.runs.readable].sum()))
    return table, lost_values


def _note_damaged_index(commit: StoredCommit, part: Part, name: str, runs_stop: int) -> None:
    text = f"{commit.source}: the index array parts/{part.number}/{name} is damaged. A repair rebuilds it."
    commit.findings[part.number, name] = Finding(text, part.number, "runs", runs_stop)


def _latest_manifest(backend: Backend, otherwise: Manifest) -> Manifest:
    try:
        return backend.read()
    except CorruptStore:
        return otherwise  # No writer gets past a damaged manifest, so nothing has been evicted.
