"""Tags: manifests that are kept. All of this is part of the file format.

The layer `tags` has a line of JSON for each, and a record by which one is found without reading the others.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from diskreplay.errors import InvalidInput, UnknownKey
from diskreplay.storage import layers
from diskreplay.storage.layers import GroupReader
from diskreplay.storage.manifest import VERSION_LAYERS, Manifest, Part
from diskreplay.storage.messages import damaged
from diskreplay.storage.records import record_sums
from diskreplay.text import first_few

LONGEST_NAME = 200
_NAME, _START, _SIZE, _CHECK = range(4)


def frozen(manifest: Manifest) -> Manifest:
    """A state of the store that can be come back to. Its groups may go on, so nothing is appended to these states."""
    at_rest = manifest.at_rest()
    return replace(
        at_rest,
        parts={number: replace(part, sealed=True, lease=0) for number, part in at_rest.parts.items()},
        layers={name: replace(own, sealed=True) for name, own in at_rest.layers.items() if name not in VERSION_LAYERS},
        edit_marks=manifest.edit_marks[-1:],
        recent_entries=[],
        held_by_tags={},
        held_whole=[],
        held_for_undo=[],
    )


def record_of(name: str, start: int, size: int) -> np.ndarray:
    """The record of a tag whose line lies at these bytes."""
    record = np.array([[_hash_of(name), start, size, 0]], np.int64)
    record[:, _CHECK] = record_sums(record)
    return record


def tag_names(reader: GroupReader, manifest: Manifest) -> list[str]:
    return [line["tag"] for line in _all_lines(reader, manifest)]


def read_tags(reader: GroupReader, manifest: Manifest) -> list[Manifest]:
    """The kept manifests, oldest first."""
    return [Manifest.from_json(line, reader.path) for line in _all_lines(reader, manifest)]


def sound_lines(reader: GroupReader, manifest: Manifest) -> tuple[list[dict[str, Any]], int]:
    """The kept manifests as JSON, and how many more are damaged."""
    layer = manifest.layers.get(layers.TAGS)
    if layer is None:
        return [], 0
    lines = layers.read_lines(reader, layer)[0]
    return lines, layer.stop["runs"] - len(lines)


def records_are_sound(reader: GroupReader, layer: Part) -> bool:
    records = reader.read_rows(layer, layers.STRETCHES, range(layer.stop["runs"]))
    return bool((record_sums(records) == records[:, _CHECK]).all())


def find_tag(reader: GroupReader, manifest: Manifest, name: Any) -> Manifest | None:
    """Raise `InvalidInput` if no tag could have that name."""
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable() and name == name.strip()):
        raise InvalidInput(
            f"{name!r:.300} cannot name a tag. Give 1 to {LONGEST_NAME} printable characters, with no space at either "
            f"end. {listing(reader, manifest)}"
        )
    layer = manifest.layers.get(layers.TAGS)
    if layer is None:
        return None
    records = reader.read_rows(layer, layers.STRETCHES, range(layer.stop["runs"]))
    is_sound = record_sums(records) == records[:, _CHECK]
    for _, start, size, _ in records[is_sound & (records[:, _NAME] == _hash_of(name))].tolist():
        lines = layers.decode_entries(reader.read_rows(layer, layers.TEXT, range(start, start + size)).tobytes())[0]
        if not lines:
            raise _damaged_list(reader)
        if lines[0]["tag"] == name:
            return Manifest.from_json(lines[0], reader.path)
    if not is_sound.all():
        raise _damaged_list(reader)
    return None


def require_tag(reader: GroupReader, manifest: Manifest, name: Any) -> Manifest:
    kept = find_tag(reader, manifest, name)
    if kept is None:
        raise UnknownKey(f"{reader.path} has no tag {name!r}. {listing(reader, manifest)}")
    return kept


def as_opened(kept: Manifest, latest: Manifest) -> Manifest:
    """A kept manifest for readers, who find its history and the other tags where the latest one has them."""
    lists = {name: layer for name, layer in latest.layers.items() if name in VERSION_LAYERS}
    recent = latest.recent_entries
    return replace(kept, layers=kept.layers | lists, recent_entries=recent, next_part=latest.next_part)


def listing(reader: GroupReader, manifest: Manifest) -> str:
    names = tag_names(reader, manifest)
    return f"Its tags are {first_few([repr(name) for name in names[::-1]], 30)}." if names else "It has no tags."


def _all_lines(reader: GroupReader, manifest: Manifest) -> list[dict[str, Any]]:
    lines, lost = sound_lines(reader, manifest)
    if lost:
        raise _damaged_list(reader)
    return lines


def _damaged_list(reader: GroupReader) -> Exception:
    return damaged(reader.path, "has a damaged list of tags")


def _hash_of(name: str) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(name).encode()) >> 1
