"""The manifest: the one small document that says which rows of which arrays make up a store.

Every commit writes the newest format version, so the upgrade of an older store is as atomic as any other commit. The
keys that version 1 lacks are the attributes made by `optional`. Their values must come back from JSON equal, so they
hold lists and string keys, not tuples.
"""

# ruff: noqa: RUF009 - `optional` makes a dataclass field

import copy
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from diskreplay.errors import CorruptStore, InvalidInput
from diskreplay.tree import Key

FORMAT_VERSION = 3
"""The version that this release writes. It also reads all earlier ones."""
_MOST_EDIT_MARKS = 32

SPACES = ("steps", "observations", "runs", "info", "commits")
"""The things a part counts. Arrays of one space have the same number of rows."""

TEXT = np.dtype([("hash", np.uint64)])
"""The dtype of a text field, whose rows hold the hashes of strings. It is no number, so nothing takes it for one."""


CodecSetting = str | dict[str, str] | None
"""The `codecs` argument of `open`: one codec for the images, or codecs by field name."""


Holds = dict[str, dict[str, list[list[int]]]]
"""For each group's number and each of its arrays, ranges of chunks."""
VERSION_LAYERS = ("history", "tags")
"""These layers are about all states of a store, and belong to none. They are stored under the key "versions"."""


class NewerFormat(InvalidInput):
    """A later release wrote the store."""


def optional(default: Any) -> Any:
    """Declare an attribute that is stored only if it differs from `default`."""
    return field(default_factory=lambda: copy.copy(default), metadata={"default": default})


class Field(NamedTuple):
    """The type of one row."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * prod(self.shape)


@dataclass(frozen=True)
class PartArray:
    """One array of a part."""

    space: str
    row: Field
    chunk: int
    """Rows in a chunk."""
    first: int
    """Rows before this one were never written, and read as zeros."""
    codec: str = "raw"
    """The name of its codec, with the option if there is one, as in "jpeg:90"."""
    stop: int | None = optional(None)
    """If its field was dropped and the part went on without it: the row at which it ends."""


class Span(NamedTuple):
    """From this step and run of a part on, ids count up from `id`."""

    step: int
    run: int
    id: int


def _nothing() -> dict[str, int]:
    return dict.fromkeys(SPACES, 0)


@dataclass(frozen=True)
class Part:
    """A group of append-only arrays with one writer at a time. Change one with `dataclasses.replace`."""

    number: int
    expert: bool
    compress: bool = False
    arrays: dict[str, PartArray] = field(default_factory=dict)
    start: dict[str, int] = field(default_factory=_nothing)
    """For each space, the first row that is kept: that of the oldest commit with a visible step."""
    stop: dict[str, int] = field(default_factory=_nothing)
    """For each space, the number of rows ever committed."""
    floor: int = 0
    """How many steps are evicted, in the order they were added."""
    spans: tuple[Span, ...] = ()
    lease: int = 0
    """The last span may use ids below this one."""
    blind: int = 0
    """How many episodes ever ended with neither a termination nor a final observation."""
    writing: bool = False
    """A writer took the part and has not given it back. It may have died."""
    open: tuple[int, ...] = ()
    """The episodes which that writer may still continue."""
    sealed: bool = False
    """Nothing is appended: it was linked from another store, or it is an earlier state of files that have gone on."""
    episode_offset: int = 0
    ticket_offset: int = 0
    codecs: CodecSetting = optional(None)
    """Like `compress`, the store's setting when the part was made. It decides the codecs of the part's new arrays."""
    clean_at: int = optional(0)
    """For a layer that is cleaned: once it keeps this many rows, those that are out of date are freed."""

    @property
    def visible(self) -> int:
        """How many steps are not evicted. Deleted ones count until they are compacted away."""
        return self.stop["steps"] - self.floor

    @property
    def lowest_id(self) -> int:
        """No step that is not evicted has a lower id."""
        span = self.spans[0]
        return span.id + self.floor - span.step

    def spans_and_stops(self) -> Iterator[tuple[Span, int]]:
        """Each span, with the step before which it ends."""
        return zip(self.spans, [*(span.step for span in self.spans[1:]), self.stop["steps"]], strict=False)

    def rows(self, array: PartArray) -> range:
        """The rows of `array` that must be on disk."""
        stop = self.stop[array.space] if array.stop is None else array.stop
        return range(max(array.first, self.start[array.space]), stop)


@dataclass
class Manifest:
    """One state of a store. Each read makes a new object, so a reader's copy never changes under it."""

    uid: str = field(default_factory=lambda: uuid.uuid4().hex)
    capacity: int | None = None
    compress: bool = False
    dtypes: dict[str, str] = field(default_factory=dict)
    fields: dict[Key, Field] = field(default_factory=dict)
    info_keys: dict[str, str] = field(default_factory=dict)
    """The type of each key of episode info: "str", "int", "float" or "bool"."""
    attrs: dict[str, Any] = field(default_factory=dict)
    parts: dict[int, Part] = field(default_factory=dict)
    ticket: int = 0
    """Counts commits, to order those of different parts."""
    episodes: int = 0
    """Committed episodes have ids below this."""
    next_episode: int = 0
    next_id: int = 0
    next_part: int = 0
    codecs: CodecSetting = optional(None)
    layers: dict[str, Part] = optional({})
    """What edits have laid over the parts, by the names that storage/layers.py describes."""
    renamed: dict[str, str] = optional({})
    """The array of each field that is not under its usual name, by that name. See `array_of`."""
    edit_marks: list[list[Any]] = optional([])
    """For the latest turns at editing: a random name for the editor, and how many edits the store had by its end."""
    entries: int = optional(0)
    """Counts the entries of the history."""
    recent_entries: list[dict[str, Any]] = optional([])
    """The newest of them. storage/history.py says where the others are."""
    has_older_edits: bool = optional(False)
    """Whether it has edits from before format version 3, which have no entries yet."""
    undo_next: int = optional(0)
    """The number of the entry that `undo` takes next, or 0."""
    undo_floor: int = optional(0)
    """No entry up to this one can be undone."""
    undos: int = optional(0)
    """Counts undos and reverts. A long edit that began before one must not be published."""
    rewinds: int = optional(0)
    """Counts those of them that took parts back to an earlier state. Readers then start afresh."""
    tags_made: int = optional(0)
    """Counts tags. In a kept manifest, it is that tag's number."""
    tag: str | None = optional(None)
    """In a kept manifest, the name of its tag."""
    held_by_tags: Holds = optional({})
    """The chunks that tags need of parts and of layers of updates, which free their oldest rows."""
    held_whole: list[list[int]] = optional([])
    """Ranges of the numbers of the other layers that tags need."""
    held_for_undo: list[dict[str, Any]] = optional([])
    """For each entry that holds files: its number as "entry", the field that it "derives" if any, and the "chunks"."""
    removals: list[list[Any]] = optional([])
    """What has been taken from view since tags were made: the first and last tag, and see `note_removal`."""
    stamp: Any = field(default=None, compare=False)
    """Whatever the back end needs to tell whether this is still the latest. It is not stored."""

    def array_of(self, key: Key) -> str:
        """The name of a field's array in every part. Renaming a field keeps it, and a dropped one's is never reused."""
        name = array_name(key)
        return self.renamed.get(name, name)

    def groups(self) -> list[Part]:
        """Everything that has a folder of arrays: the parts, and the layers."""
        return [*self.parts.values(), *self.layers.values()]

    def groups_in_use(self) -> list[Part]:
        """Like `groups`, less the parts whose steps are all evicted. Those may have no files."""
        return [*(part for part in self.parts.values() if part.visible), *self.layers.values()]

    @property
    def edit_count(self) -> int:
        return self.edit_marks[-1][1] if self.edit_marks else 0

    def mark_edit(self, editor: str) -> None:
        """Count an edit, so that copies of a store which were edited separately can be told apart."""
        earlier = self.edit_marks[:-1] if self.edit_marks and self.edit_marks[-1][0] == editor else self.edit_marks
        self.edit_marks = [*earlier, [editor, self.edit_count + 1]][-_MOST_EDIT_MARKS:]

    def follows(self, earlier: "Manifest") -> bool | None:
        """Whether it has all the edits of another state of the store. None if they are too long ago to tell."""
        if not earlier.edit_marks:
            return True
        editor, count = earlier.edit_marks[-1]
        covering = [mark for mark in self.edit_marks if mark[1] >= count]
        if covering and covering[0][0] == editor:
            return True
        return None if len(covering) == _MOST_EDIT_MARKS else False

    def new_part(self, number: int, expert: bool) -> Part:
        """Return an empty part that its writer holds, and that encodes rows as the store is now set to."""
        return Part(number, expert, self.compress, writing=True, codecs=self.codecs)

    def at_rest(self) -> "Manifest":
        """The manifest as it would be if its writers had stopped at this commit."""
        parts = {
            number: replace(part, writing=False, open=(), lease=0) if part.writing else part
            for number, part in self.parts.items()
            if part.visible
        }
        layers = {name: replace(layer, writing=False) for name, layer in self.layers.items()}
        return replace(self, parts=parts, layers=layers, next_episode=self.episodes)

    def copy(self) -> "Manifest":
        """Parts, and the values of attributes, are replaced and never changed, so they are shared."""
        own: Any = {name: value.copy() for name, value in vars(self).items() if isinstance(value, dict | list)}
        return replace(self, **own)

    def to_json(self) -> dict[str, Any]:
        content = {"format_version": FORMAT_VERSION, **_stored_attributes(self)}
        del content["stamp"]
        content["fields"] = fields_to_json(self)
        content["parts"] = [part_to_json(part) for part in self.parts.values()]
        content.pop("layers", None)
        for name, layer in self.layers.items():
            content.setdefault("versions" if name in VERSION_LAYERS else "layers", {})[name] = part_to_json(layer)
        return {**content, "checksum": _checksum(content)}

    @classmethod
    def from_json(cls, content: Any, path: Path | str) -> "Manifest":
        """Parse the manifest of the store at `path`.

        Raises:
            CorruptStore: It is not as it was written.
            NewerFormat: Its version, or one of its keys, is unknown to this release.
        """
        try:
            content = {**content}
            if content["format_version"] > FORMAT_VERSION:
                raise NewerFormat(
                    f"{path} has format version {content['format_version']}, newer than the {FORMAT_VERSION} that "
                    "this diskreplay reads. Open it with a later release of diskreplay."
                )
            if content.pop("checksum") != _checksum(content):
                raise damaged_manifest(path, "its checksum does not match")
        except (KeyError, TypeError) as error:
            raise damaged_manifest(path, f"it lacks {error}") from error
        if content.pop("format_version") < 3 and content.get("edit_marks"):
            content["has_older_edits"] = True
        content.pop("try_lz4", None)  # a key of version 2
        try:
            content["fields"] = {tuple(entry["key"]): row_from_json(entry) for entry in content["fields"]}
            content["parts"] = {entry["number"]: part_from_json(entry) for entry in content["parts"]}
            layers = content.get("layers", {}) | content.pop("versions", {})
            content["layers"] = {name: part_from_json(entry) for name, entry in layers.items()}
            return cls(**content)
        except TypeError as error:
            raise NewerFormat(
                f"{path} has a manifest that this diskreplay does not understand ({error}). "
                "Open it with a later release of diskreplay."
            ) from error


def damaged_manifest(path: Path | str, cause: str) -> CorruptStore:
    return CorruptStore(
        f"{path} has a damaged manifest: {cause}. Restore the store from a copy, or see whether a spare manifest is "
        "left with: diskreplay verify STORE"
    )


@lru_cache(1 << 16)
def array_name(key: Key) -> str:
    """Name a field's array. The name is safe as a file name and differs from others even if case is ignored."""
    spelled = ".".join(map(str, key))
    plain = ".".join("".join(c if c.isascii() and c.isalnum() else "_" for c in str(name)) for name in key)
    if spelled == plain.lower() and len(plain) <= 100 and plain[:1].isalnum() and plain != "zarr.json":
        return plain
    return f"{plain.strip('_.')[:100]}-{xxhash.xxh3_64_hexdigest(json.dumps(key).encode())}"


def space_of(key: Key) -> str:
    """Observations have rows of their own, since an episode has one more of them than steps."""
    return "observations" if key[0] == "observation" else "steps"


@cache
def _defaults(kind: type) -> dict[str, Any]:
    """The default of each of a class's optional attributes."""
    return {each.name: each.metadata["default"] for each in fields(kind) if each.metadata}


def _stored_attributes(entry: object) -> dict[str, Any]:
    kind: type = type(entry)
    content = dict(vars(entry))
    for name, value in _defaults(kind).items():
        if content[name] == value:
            del content[name]
    return content


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


@lru_cache(1024)
def _row_to_json(row: Field) -> dict[str, Any]:
    return {"dtype": "text" if row.dtype == TEXT else row.dtype.name, "shape": row.shape}


def fields_to_json(manifest: Manifest) -> list[dict[str, Any]]:
    return [{"key": key, "array": manifest.array_of(key), **_row_to_json(row)} for key, row in manifest.fields.items()]


def row_from_json(entry: dict[str, Any]) -> Field:
    return Field(TEXT if entry["dtype"] == "text" else np.dtype(entry["dtype"]), tuple(entry["shape"]))


def _array_to_json(array: PartArray) -> dict[str, Any]:
    content = _stored_attributes(array)
    row = content.pop("row")
    return content | _row_to_json(row)


def _array_from_json(entry: dict[str, Any]) -> PartArray:
    others = {name: value for name, value in entry.items() if name not in ("dtype", "shape")}
    return PartArray(row=row_from_json(entry), **others)


def part_to_json(part: Part) -> dict[str, Any]:
    arrays = {name: _array_to_json(array) for name, array in part.arrays.items()}
    return _stored_attributes(part) | {"arrays": arrays}


def part_from_json(entry: dict[str, Any]) -> Part:
    arrays = {name: _array_from_json(array) for name, array in entry["arrays"].items()}
    spans = tuple(Span(*span) for span in entry["spans"])
    return Part(**{**entry, "arrays": arrays, "spans": spans, "open": tuple(entry["open"])})
