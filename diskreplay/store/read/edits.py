"""A handle's picture of a store's layers, and of its own edits that are not committed yet."""

from collections.abc import Iterable
from typing import NamedTuple

from diskreplay.block import ranges
from diskreplay.storage import layers
from diskreplay.storage.backend import Backend
from diskreplay.storage.history import Action
from diskreplay.storage.layers import Entry
from diskreplay.storage.manifest import Manifest, Part
from diskreplay.storage.messages import damaged
from diskreplay.store.read.episode_edits import EpisodeEdits
from diskreplay.store.read.gaps import Gaps
from diskreplay.store.read.journal import Journal
from diskreplay.store.read.overlays import DerivedValues, Overlay, StagedValues, UpdatedValues, records_of
from diskreplay.tree import Key


class StagedEntries(list[Entry]):
    """Entries of the log that wait for their commit, and the actions that made them. The list only grows."""

    def __init__(self, entries: Iterable[Entry] = (), actions: Iterable[Action] = ()):
        super().__init__(entries)
        self.actions = list(actions)


StagedEdit = StagedEntries | StagedValues
"""An edit that goes to the disk with its writer's next commit."""


class _Committed(NamedTuple):
    layers: dict[str, Part]
    gaps: Gaps | None
    values: dict[str, DerivedValues | UpdatedValues]


class EditedStrings:
    """Follows the layer of strings, at the cost of what it has gained."""

    def __init__(self) -> None:
        self._read: tuple[int, int, dict[int, str]] = (-1, 0, {})
        """The layer's number, how many of its bytes are read, and their strings."""

    def by_hash(self, backend: Backend, layer: Part | None) -> dict[int, str]:
        """Damaged lines are left out, so only a read that needs one of them fails."""
        if layer is None:
            self._read = (-1, 0, {})
            return {}
        number, start, strings = self._read
        stop = layer.stop["info"]
        if number != layer.number or start > stop:
            start, strings = 0, {}
        if start < stop:
            content = backend.read_rows(layer, layers.TEXT, range(start, stop))
            strings.update(layers.decode_strings(content.tobytes())[0])
        self._read = (layer.number, stop, strings)
        return strings


class FollowedLog:
    """Follows the log, at the cost of what it has gained."""

    def __init__(self) -> None:
        self.episodes = EpisodeEdits()
        self._log: Part | None = None

    def forget(self) -> None:
        self.episodes.start_over(())
        self._log = None

    def move_to(self, backend: Backend, log: Part | None) -> bool:
        """Return whether it is another than before."""
        known = self._log
        if log == known:
            return False
        if log and known and log.number == known.number and log.stop["info"] >= known.stop["info"]:
            self.episodes.apply(read_entries(backend, log, known.stop["info"]))
        else:
            self.episodes.start_over(read_entries(backend, log) if log else ())
        self._log = log
        return True


class Edits:
    """Follows the layers from manifest to manifest, at the cost of what they have gained.

    Attributes:
        episodes: What the log says, with the staged entries.
        gaps: None unless some step's packed id differs from its real one.
        overlays: For each field that has any, its sources of edited values, the newest first.
        updates: The ids of the steps that `update` has changed, for each array whose entry somebody has made.
    """

    def __init__(self, backend: Backend):
        self._backend = backend
        self._log = FollowedLog()
        self.episodes = self._log.episodes
        self.updates: dict[str, Journal] = {}
        self.reset()

    def reset(self) -> None:
        self._committed = _Committed({}, None, {})
        self._strings = EditedStrings()
        self._log.forget()
        self._applied: tuple[StagedEntries | None, int] = (None, 0)
        """The staged entries that `episodes` has, and how many of them."""
        self.show(Manifest(), ())

    def revision(self, key: Key, with_updates: bool = True) -> object:
        """Differs whenever a field's name has passed to other values, or `derive` or `update` have changed them."""
        overlays = self.overlays.get(key, ())
        revisions = [overlay.revision for overlay in overlays if with_updates or isinstance(overlay, DerivedValues)]
        return self._manifest.array_of(key), revisions

    def strings(self) -> dict[int, str]:
        """The strings of committed edits to text extras, by their hashes. They are read when first asked for."""
        return self._strings.by_hash(self._backend, self._committed.layers.get(layers.STRINGS))

    def move_to(self, manifest: Manifest) -> None:
        """Read what is new in the layers of `manifest`. Call `show` afterwards."""
        before = self._committed
        if self._log.move_to(self._backend, manifest.layers.get(layers.LOG)):
            self._applied = (None, 0)  # staged entries come after all of the log
        if manifest.layers == before.layers and not self._backend.is_remote:  # there, the cache may have changed
            return
        for name, journal in zip(map(layers.updated, self.updates), self.updates.values(), strict=True):
            self._note_updates(journal, before.layers.get(name), manifest.layers.get(name))
        same_gaps = manifest.layers.get(layers.GAPS) == before.layers.get(layers.GAPS)
        gaps = before.gaps if same_gaps else read_gaps(self._backend, manifest)
        values = {}
        for name, layer in manifest.layers.items():
            array = layers.array_under(name)
            known = before.values.get(name)
            if known is not None and _goes_on(known.layer, layer):
                known.move_to(layer)
                values[name] = known
            elif array is not None:
                kind = DerivedValues if name == layers.derived(array) else UpdatedValues
                values[name] = kind(self._backend, layer, is_text=array in layers.text_arrays(manifest))
        self._committed = _Committed(dict(manifest.layers), gaps, values)

    def show(self, manifest: Manifest, staged: tuple[StagedEdit, ...]) -> None:
        """Set the attributes, from the committed layers and the `staged` edits."""
        committed = self._committed
        self._manifest = manifest
        self.gaps = committed.gaps
        for entries in staged:
            if isinstance(entries, StagedEntries):
                known, count = self._applied
                self.episodes.apply(entries[count if entries is known else 0 :])
                self._applied = entries, len(entries)

        updates = [edit for edit in reversed(staged) if isinstance(edit, StagedValues)]
        overlays = {}
        for key in manifest.fields if updates or committed.values else ():
            array = manifest.array_of(key)
            sources: list[Overlay] = [update for update in updates if update.array == array]
            names = (layers.updated(array), layers.derived(array))
            sources += [committed.values[name] for name in names if name in committed.values]
            if sources:
                overlays[key] = sources
        self.overlays: dict[Key | str, list[Overlay]] = overlays  # type: ignore[assignment]

    def _note_updates(self, journal: Journal, before: Part | None, now: Part | None) -> None:
        if before == now:
            return
        first = before.stop["runs"] if before else 0
        if now is None or (before and not _goes_on(before, now)) or not now.start["runs"] <= first <= now.stop["runs"]:
            journal.note_all()
        elif first < now.stop["runs"]:
            records = records_of(self._backend, now, range(first, now.stop["runs"]))
            journal.note(ranges(records[:, layers.FIRST_ID], records[:, layers.COUNT]))


def _goes_on(earlier: Part, later: Part) -> bool:
    """False also if an undo has brought back an earlier state of the same layer."""
    has_grown = earlier.start["runs"] <= later.start["runs"] and earlier.stop["runs"] <= later.stop["runs"]
    return earlier.number == later.number and has_grown


def read_entries(backend: Backend, log: Part, start: int = 0) -> list[Entry]:
    """The entries of the log from a byte on."""
    entries, damaged_lines = layers.read_lines(backend, log, start)
    if damaged_lines:
        raise damaged(backend.path, f"has a damaged log of edits in parts/{log.number}")
    return entries


def read_gaps(backend: Backend, manifest: Manifest) -> Gaps | None:
    layer = manifest.layers.get(layers.GAPS)
    if layer is None:
        return None
    records = backend.read_rows(layer, layers.STRETCHES, range(layer.stop["runs"]))
    if (layers.stretch_sums(records) != records[:, layers.CHECK]).any():
        raise damaged(backend.path, f"has a damaged list of step ids in parts/{layer.number}")
    return Gaps(records)
