"""Checking a store's history and every tagged version. Rows that several versions share are read once."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diskreplay.storage import layers
from diskreplay.storage.checking.checksums import check_part, commit_records_are_sound
from diskreplay.storage.held_chunks import Ranges, joined
from diskreplay.storage.history import HistoryEntry, sound_entries
from diskreplay.storage.manifest import VERSION_LAYERS, Manifest, Part
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.tags import records_are_sound, sound_lines
from diskreplay.text import counted
from diskreplay.tools.verify.damage import RunTable
from diskreplay.tools.verify.stored_edits import StoredEdits


@dataclass
class Versions:
    """What is left of a store's versions.

    Attributes:
        entries: The sound entries of the history.
        sound: The kept manifests whose every row matches its checksum.
        damaged: The names of the other tags, as far as they can be read.
        problems: A sentence for each.
    """

    entries: list[HistoryEntry] = field(default_factory=list)
    sound: list[Manifest] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check_versions(commit: StoredCommit, table: RunTable) -> Versions:
    """`table` has the runs of the commit itself, which are checked already."""
    manifest = commit.manifest
    entries, lost_entries = sound_entries(commit, manifest)
    lines, lost_tags = sound_lines(commit, manifest)
    found = Versions(entries)
    if lost_entries:
        found.problems.append(f"{commit.source}: the history is damaged. A repair keeps its other entries.")
    if lost_tags:
        found.problems.append(f"{commit.source}: the list of tags has lost {counted(lost_tags, 'tag')}.")
    elif lines and not records_are_sound(commit, manifest.layers[layers.TAGS]):
        found.problems.append(f"{commit.source}: the index of the tags is damaged. A repair rebuilds it.")

    checker = _Checker(commit, table)
    for line in lines:
        kept = Manifest.from_json(line, commit.path)
        if checker.is_sound(kept):
            found.sound.append(kept)
        else:
            found.damaged.append(str(kept.tag))
            found.problems.append(f"{commit.source}: the tag {kept.tag!r} is damaged. A repair cannot save it.")
    return found


class _Checker:
    def __init__(self, commit: StoredCommit, table: RunTable):
        self._commit = commit
        self._checked: dict[int, Ranges] = {}
        """For each part, the runs that have been read."""
        self._bad: dict[int, list[int]] = {}
        self._layers: dict[Any, bool] = {}
        at_fault = {finding.part for finding in commit.findings.values()}  # that may be damage which the table hides
        for number, part in commit.manifest.parts.items():
            if number not in at_fault:
                self._checked[number] = [[part.start["runs"], part.stop["runs"]]]
                self._bad[number] = table.run[(table.part == number) & (table.mismatch != 0)].tolist()

    def is_sound(self, kept: Manifest) -> bool:
        commit = self._commit.showing(kept)
        key = repr([layer for name, layer in kept.layers.items() if name not in VERSION_LAYERS])
        if key not in self._layers:
            StoredEdits(commit)
            self._layers[key] = not commit.findings
        return self._layers[key] and all(self._part_is_sound(commit, part) for part in kept.parts.values())

    def _part_is_sound(self, commit: StoredCommit, part: Part) -> bool:
        wanted = range(part.start["runs"], part.stop["runs"])
        checked = self._checked.get(part.number, [])
        bad = self._bad.setdefault(part.number, [])
        bounds = np.clip([wanted.start, *np.ravel(checked), wanted.stop], wanted.start, wanted.stop).astype(int)
        for first, stop in bounds.reshape(-1, 2).tolist():
            for some in check_part(commit, part, range(first, stop)):
                bad += some.runs.numbers[(some.mismatch != 0) | bool(some.rebuilt)].tolist()
        self._checked[part.number] = joined([*checked, (wanted.start, wanted.stop)])
        return not any(run in wanted for run in bad) and commit_records_are_sound(commit, part)
