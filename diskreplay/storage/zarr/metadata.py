"""The `zarr.json` documents, by which other programs read a store."""

import json
from pathlib import Path
from typing import Any

from diskreplay.storage.codecs.base import LITTLE_ENDIAN_BYTES
from diskreplay.storage.codecs.by_name import RAW
from diskreplay.storage.manifest import Manifest, Part, PartArray, damaged_manifest
from diskreplay.storage.zarr import shard

METADATA = "zarr.json"
GROUP = {"zarr_format": 3, "node_type": "group"}
SPARE = f"parts/{METADATA}"
"""While the store has no writer, this has a copy of the manifest for repair. The next claim takes it out."""
JOURNAL = "copy.json"
"""Lies in the target of a copy for as long as that is unfinished."""


def parse_root(document: bytes, store: Path | str) -> tuple[Manifest, dict[str, Any]] | None:
    """Return the manifest in a root document, and all of its attributes. None if it is some other Zarr group's."""
    try:
        attributes = json.loads(document)["attributes"]
        content = attributes["diskreplay"]
    except (ValueError, RecursionError) as error:
        raise damaged_manifest(store, f"{METADATA} is not JSON") from error
    except (KeyError, TypeError):
        return None
    return Manifest.from_json(content, store), attributes


def part_documents(part: Part) -> dict[str, dict[str, Any]]:
    """The documents by which Zarr reads a part that has no writer, by their names below the store."""
    documents = {f"parts/{part.number}/{METADATA}": GROUP}
    for name, array in part.arrays.items():
        documents[f"parts/{part.number}/{name}/{METADATA}"] = array_metadata(array, part.rows(array).stop)
    return documents


def array_metadata(array: PartArray, stop: int) -> dict[str, Any]:
    """The document of an array of `stop` rows."""
    dtype, shape = array.row
    if array.codec == RAW:
        rows = min(array.chunk, stop)
        codecs = [LITTLE_ENDIAN_BYTES]
    else:
        rows = array.chunk
        codecs = shard.zarr_codecs(array)
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [stop, *shape],
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [rows, *shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
        "codecs": codecs,
    }


def encode(metadata: dict[str, Any]) -> bytes:
    return json.dumps(metadata).encode()
