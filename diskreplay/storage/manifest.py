"""The manifest: the one small document that says which rows of which arrays make up a store."""

import json
import uuid
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from diskreplay.errors import CorruptStore, InvalidInput
from diskreplay.tree import Key

FORMAT_VERSION = 1

SPACES = ("steps", "observations", "runs", "info", "commits")
"""The things a part counts. Arrays of one space have the same number of rows."""


class NewerFormat(InvalidInput):
    """A later release wrote the store."""


class Field(NamedTuple):
    """The type of one row."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * prod(self.shape)


@dataclass(frozen=True)
class Array:
    """One array of a part."""

    space: str
    row: Field
    chunk: int
    """Rows in a chunk."""
    first: int
    """Rows before this one were never written, and read as zeros."""
    codec: str = "raw"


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
    arrays: dict[str, Array] = field(default_factory=dict)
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
    """Linked from another store, whose numbers it keeps, so nothing is appended."""
    episode_offset: int = 0
    ticket_offset: int = 0

    @property
    def visible(self) -> int:
        return self.stop["steps"] - self.floor

    def rows(self, array: Array) -> range:
        """The rows of `array` that must be on disk."""
        return range(max(array.first, self.start[array.space]), self.stop[array.space])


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
    stamp: Any = field(default=None, compare=False)
    """Whatever the back end needs to tell whether this is still the latest. It is not stored."""

    def copy(self) -> "Manifest":
        """Parts, and the values of attributes, are replaced and never changed, so they are shared."""
        own: Any = {name: dict(value) for name, value in vars(self).items() if isinstance(value, dict)}
        return replace(self, **own)

    def to_json(self) -> dict[str, Any]:
        content = {"format_version": FORMAT_VERSION, **vars(self)}
        del content["stamp"]
        content["fields"] = [
            {"key": key, "array": array_name(key), **_row_to_json(row)} for key, row in self.fields.items()
        ]
        content["parts"] = [
            {**vars(part), "arrays": {name: _array_to_json(array) for name, array in part.arrays.items()}}
            for part in self.parts.values()
        ]
        return {**content, "checksum": _checksum(content)}

    @classmethod
    def from_json(cls, content: Any, path: Path) -> "Manifest":
        try:
            content = dict(content)
            if content["format_version"] > FORMAT_VERSION:
                raise NewerFormat(
                    f"{path} has format version {content['format_version']}, newer than the {FORMAT_VERSION} that "
                    "this diskreplay reads. Open it with a later release of diskreplay."
                )
            if content.pop("checksum") != _checksum(content):
                raise damaged_manifest(path, "its checksum does not match")
        except (KeyError, TypeError) as error:
            raise damaged_manifest(path, f"it lacks {error}") from error
        del content["format_version"]
        content["fields"] = {tuple(entry["key"]): _row_from_json(entry) for entry in content["fields"]}
        content["parts"] = {entry["number"]: _part_from_json(entry) for entry in content["parts"]}
        return cls(**content)


def damaged_manifest(path: Path, cause: str) -> CorruptStore:
    return CorruptStore(
        f"{path} has a damaged manifest: {cause}. Restore the store from a copy, or see whether a spare manifest is "
        "left with: diskreplay verify STORE"
    )


@lru_cache(1024)
def array_name(key: Key) -> str:
    """Name a field's array. The name is safe as a file name and differs from others even if case is ignored."""
    spelled = ".".join(map(str, key))
    plain = ".".join("".join(c if c.isascii() and c.isalnum() else "_" for c in str(name)) for name in key)
    if spelled == plain.lower() and len(plain) <= 100 and plain[:1].isalnum() and plain != "zarr.json":
        return plain
    return f"{plain.strip('_.')[:100]}-{xxhash.xxh3_64_hexdigest(json.dumps(key).encode())}"


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


@lru_cache(1024)
def _row_to_json(row: Field) -> dict[str, Any]:
    return {"dtype": row.dtype.name, "shape": row.shape}


def _row_from_json(entry: dict[str, Any]) -> Field:
    return Field(np.dtype(entry["dtype"]), tuple(entry["shape"]))


def _array_to_json(array: Array) -> dict[str, Any]:
    return {name: value for name, value in vars(array).items() if name != "row"} | _row_to_json(array.row)


def _part_from_json(entry: dict[str, Any]) -> Part:
    arrays = {
        name: Array(array["space"], _row_from_json(array), array["chunk"], array["first"], array["codec"])
        for name, array in entry["arrays"].items()
    }
    spans = tuple(Span(*span) for span in entry["spans"])
    return Part(**{**entry, "arrays": arrays, "spans": spans, "open": tuple(entry["open"])})
