"""Files that are read whole: JSON, whether it holds the steps or only describes them."""

import gzip
import json
from pathlib import Path
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.memory import is_gzip, loadable_size

_MEMORY_PER_BYTE = 10
"""A number of a few characters becomes a Python object, a slot in a list and an element of an array."""


def refuse_lfs_pointer(path: Path, called: str = "") -> None:
    """A clone that was made without Git LFS has a few lines of text in place of each large file."""
    with path.open("rb") as file:
        if file.read(100).startswith(b"version https://git-lfs"):
            raise InvalidInput(
                f"{called or path.name} is a Git LFS pointer, not the data. Fetch the data with: git lfs pull"
            )


def json_bytes(path: Path) -> bytes:
    """Return the content of a JSON file, which may be compressed with gzip, if there is the memory to parse it."""
    refuse_lfs_pointer(path)
    loadable_size(path.name, path, _MEMORY_PER_BYTE)
    return gzip.decompress(path.read_bytes()) if is_gzip(path) else path.read_bytes()


def read_json(path: Path, *, lines: bool = False) -> Any:
    """Parse a file that describes a dataset. With `lines`, return a list of each line's value."""
    content = json_bytes(path)
    try:
        return [json.loads(line) for line in content.splitlines() if line.strip()] if lines else json.loads(content)
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON ({error})") from error
