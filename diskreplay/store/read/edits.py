"""A handle's picture of a store's layers, and of its own edits that are not committed yet."""

from typing import NamedTuple

from diskreplay.storage import layers
from diskreplay.storage.backend import Backend
from diskreplay.storage.layers import Entry
from diskreplay.storage.manifest import Manifest, Part
from diskreplay.storage.messages import damaged
from diskreplay.store.read.episode_edits import EpisodeEdits
from diskreplay.store.read.gaps import Gaps
from diskreplay.store.read.overlays import DerivedValues, Overlay, StagedValues, UpdatedValues
from diskreplay.tree import Key

StagedEdit = Entry | StagedValues
"""An edit that goes to the disk with its writer's next commit."""


class _Committed(NamedTuple):
    layers: dict[str, Part]
    episodes: EpisodeEdits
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


class Edits:
    """Follows the layers from manifest to manifest, at the cost of what they have gained.

    Attributes:
        trims: The episodes that are trimmed or deleted. It is a new object whenever one of them changes.
        shortens: Whether any of those is trimmed, and not just deleted.
        labels: The episodes whose info is edited. The same holds.
        gaps: None unless some step's packed id differs from its real one.
        overlays: For each field that has any, its sources of edited values, the newest first.
        version: Goes up whenever `trims` or `labels` change.
    """

    def __init__(self, backend: Backend):
        self._backend = backend
        self.version = 0
        self.reset()

    def reset(self) -> None:
        self._committed = _Committed({}, EpisodeEdits(), None, {})
        self._strings = EditedStrings()
        self._shown: tuple[EpisodeEdits | None, list[Entry]] = (None, [])
        self.show(Manifest(), ())

    @property
    def hides_steps(self) -> bool:
        """Whether the spans may count steps that are not visible, so that only the table of episodes can tell."""
        return len(self.trims.ids) > 0

    def entries(self) -> list[Entry]:
        """A short log that says the same as the store's."""
        return EpisodeEdits(self.trims, self.labels).entries()

    def revision(self, key: Key) -> list[object]:
        """Differs whenever `derive` or `update` have changed a field's values."""
        return [overlay.revision for overlay in self.overlays.get(key, ())]

    def strings(self) -> dict[int, str]:
        """The strings of committed edits to text extras, by their hashes. They are read when first asked for."""
        return self._strings.by_hash(self._backend, self._committed.layers.get(layers.STRINGS))

    def move_to(self, manifest: Manifest) -> None:
        """Read what is new in the layers of `manifest`. Call `show` afterwards."""
        before = self._committed
        if manifest.layers == before.layers and not self._backend.is_remote:  # there, the cache may have changed
            return
        episodes = self._read_log(manifest.layers.get(layers.LOG))
        same_gaps = manifest.layers.get(layers.GAPS) == before.layers.get(layers.GAPS)
        gaps = before.gaps if same_gaps else read_gaps(self._backend, manifest)
        values = {}
        for name, layer in manifest.layers.items():
            array = layers.array_under(name)
            known = before.values.get(name)
            if known is not None and known.layer.number == layer.number:
                known.move_to(layer)
                values[name] = known
            elif array is not None:
                kind = DerivedValues if name == layers.derived(array) else UpdatedValues
                values[name] = kind(self._backend, layer, is_text=array in layers.text_arrays(manifest))
        self._committed = _Committed(dict(manifest.layers), episodes, gaps, values)

    def show(self, manifest: Manifest, staged: tuple[StagedEdit, ...]) -> None:
        """Set the attributes, from the committed layers and the `staged` edits."""
        committed = self._committed
        self.gaps = committed.gaps
        entries = [edit for edit in staged if isinstance(edit, dict)]
        if self._shown[0] is not committed.episodes or self._shown[1] != entries:
            self.trims, self.labels = committed.episodes.after(entries)
            self.shortens = bool(((self.trims.starts > 0) | (self.trims.stops < layers.NO_LIMIT)).any())
            self.version += 1
            self._shown = (committed.episodes, entries)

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

    def _read_log(self, log: Part | None) -> EpisodeEdits:
        known = self._committed.layers.get(layers.LOG)
        if log == known:
            return self._committed.episodes
        if log is None:
            return EpisodeEdits()
        if known is None or known.number != log.number:
            return EpisodeEdits().after(read_entries(self._backend, log))
        return self._committed.episodes.after(read_entries(self._backend, log, known.stop["info"]))


def read_entries(backend: Backend, log: Part, start: int = 0) -> list[Entry]:
    """The entries of the log from a byte on."""
    content = backend.read_rows(log, layers.TEXT, range(start, log.stop["info"]))
    entries, damaged_lines = layers.decode_entries(content.tobytes())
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
