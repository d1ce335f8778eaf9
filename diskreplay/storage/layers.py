"""Layers: what edits lay over the parts, which never change. All of this is part of the file format.

A layer is stored as a part is, in a group of append-only arrays. The manifest lists it under one of these names:

    log              a line of JSON for each edit of episodes: their info, their deletion, their trimming
    derived/ARRAY    a field's values by step id, as `derive` made them
    updated/ARRAY    the same, from `update`. Later values win, and all of them win over derived ones.
    strings          a line of JSON for each string whose hash is among those values
    gaps             the ids of steps that `compact` has moved closer together
    history, tags    see history.py and tags.py
"""

import json
from typing import Any, Protocol

import numpy as np
import xxhash

from diskreplay.storage.manifest import TEXT as TEXT_DTYPE
from diskreplay.storage.manifest import VERSION_LAYERS, Manifest, Part
from diskreplay.storage.records import record_sums, row_sums
from diskreplay.storage.run_text import hash_of

LOG = "log"
STRINGS = "strings"
GAPS = "gaps"
HISTORY, TAGS = VERSION_LAYERS

TEXT = "_text"
"""The bytes of the log or of the strings, counted in the space "info"."""
VALUES = "values"
"""A field's values, counted in the space "steps"."""
STRETCHES = "_ids"
"""A record for each stretch of ids that count up, counted in the space "runs"."""

# The columns of a stretch's record.
FIRST_ID = 0
COUNT = 1
TARGET = 2
"""The row of `VALUES` for its first id or, in the gaps, the packed id that stands for it."""
CHECK = 3

LONGEST_STRETCH = 2048
"""A stretch of values has one checksum, so this is the most steps that one damaged byte can cost."""

NO_LIMIT = (1 << 63) - 1
"""The "stop" of an episode that keeps its tail."""

Entry = dict[str, Any]
"""A line of the log: "episodes", and "info", "deleted", "reset", or "start" and "stop" with a number for each."""
CHECKSUM_DIGITS = 16
_MOST_IDS_SHOWN = 20


class GroupReader(Protocol):
    """A back end, or a stored commit."""

    @property
    def path(self) -> Any: ...

    def read_rows(self, part: Part, name: str, rows: range) -> np.ndarray: ...


def derived(array: str) -> str:
    return f"derived/{array}"


def updated(array: str) -> str:
    return f"updated/{array}"


def array_under(layer: str) -> str | None:
    """The name of the array that a layer of values lies over. None for the other layers."""
    return layer.partition("/")[2] or None


def text_arrays(manifest: Manifest) -> set[str]:
    """The arrays of the text extras."""
    return {manifest.array_of(key) for key, row in manifest.fields.items() if row.dtype == TEXT_DTYPE}


def described(entry: Entry) -> tuple[str, dict[str, Any]]:
    """The action and the details that the history gives for a line of the log. They hold no label's value."""
    details = {"episodes": len(entry["episodes"]), "ids": entry["episodes"][:_MOST_IDS_SHOWN]}
    if "info" in entry:
        return "set_info", details | {"keys": list(entry["info"])}
    if "deleted" in entry:
        return "delete" if entry["deleted"] else "restore", details
    return "trim", details


def encode_entries(entries: list[Entry]) -> bytes:
    """Each line is a checksum in hex, a space, and the JSON that it is the checksum of."""
    texts = [json.dumps(entry, separators=(",", ":")).encode() for entry in entries]
    return b"".join(b"%s %s\n" % (_line_checksum(text), text) for text in texts)


def decode_entries(content: bytes) -> tuple[list[Entry], int]:
    """Return the entries of the sound lines, and how many lines are damaged."""
    lines = [line.partition(b" ") for line in content.removesuffix(b"\n").split(b"\n")] if content else []
    texts = [text for checksum, _, text in lines if checksum == _line_checksum(text)]
    entries = json.loads(b"[%s]" % b",".join(texts))
    return entries, len(lines) - len(entries)


def read_lines(reader: GroupReader, layer: Part, start: int = 0) -> tuple[list[Entry], int]:
    """`decode_entries` for a layer's text, from a byte on."""
    return decode_entries(reader.read_rows(layer, TEXT, range(start, layer.stop["info"])).tobytes())


def decode_strings(content: bytes) -> tuple[dict[int, str], int]:
    """Return the strings of the sound lines by their hashes, and how many lines are damaged."""
    entries, damaged = decode_entries(content)
    return {hash_of(entry["text"]): entry["text"] for entry in entries}, damaged


def stretch_records(ids: np.ndarray, targets: np.ndarray, longest: int | None = None) -> np.ndarray:
    """Group ids that count up along with their targets. The records have no checksums yet."""
    is_first = np.ones(len(ids), bool)
    is_first[1:] = (np.diff(ids) != 1) | (np.diff(targets) != 1)
    if longest:
        is_first[::longest] = True
    firsts = np.flatnonzero(is_first)
    counts = np.diff(firsts, append=len(ids))
    return np.stack([ids[firsts], counts, targets[firsts], np.zeros_like(counts)], axis=1)


def stretch_sums(records: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
    """The checksum of each record, with its values if it has any. Those lie end to end in `values`."""
    sums = record_sums(records)
    if values is not None:
        counts = records[:, COUNT]
        sums += row_sums(values, counts.cumsum() - counts, counts)
    return sums


def drop_unused(manifest: Manifest) -> None:
    """Take out of `manifest` the layers of fields that are gone, and those whose steps are all evicted."""
    if not manifest.layers:
        return
    arrays = {None, *map(manifest.array_of, manifest.fields)}
    lowest_id = min((part.lowest_id for part in manifest.parts.values() if part.visible), default=manifest.next_id)
    for name, layer in list(manifest.layers.items()):
        if name not in (LOG, STRINGS, *VERSION_LAYERS) and (
            array_under(name) not in arrays or layer.lease <= lowest_id
        ):
            del manifest.layers[name]
    if STRINGS in manifest.layers and text_arrays(manifest).isdisjoint(map(array_under, manifest.layers)):
        del manifest.layers[STRINGS]


def _line_checksum(text: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(text).encode()
