"""The Zarr replay buffers of diffusion_policy and UMI, as a folder or a zip."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, by_whole_chunks, check_claim, check_depth
from diskreplay.formats.ingest.table import Job, Table

_MARKS = (".zgroup", "zarr.json")


def recognises(path: Path, head: bytes) -> bool:
    if path.suffix == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.rpartition("/")[2] in _MARKS for name in archive.namelist())
    return any((path / mark).is_file() for mark in _MARKS)


def read(path: Path, job: Job) -> Iterator[Table]:
    folder = path.resolve()
    if folder.name == "data" and (folder.parent / "meta/episode_ends").is_dir():
        raise InvalidInput(f"it is part of a dataset whose episode ends lie outside it. Import {folder.parent}.")
    size = sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
    with _root_group(path) as root:
        if "meta/episode_ends" not in root or "data" not in root:
            yield Table("Zarr", _arrays(root, size, job))
            return
        arrays = _arrays(root["data"], size, job)
        meta = _arrays(root["meta"], size, job)
        lengths = np.diff(meta.pop("episode_ends")[:].astype(np.int64), prepend=0)
        rows = {name: array.shape[0] for name, array in arrays.items() if array.shape}
        if lengths.min(initial=0) < 0 or set(rows.values()) != {lengths.sum()}:
            raise InvalidInput(
                f"meta/episode_ends must rise to the number of rows, but it ends at {lengths.sum():,} and the rows are "
                f"{rows}. The recording was interrupted or the copy is incomplete; save it again."
            )
        for name in meta:
            job.skip(f"meta/{name}: not a row a step")
        yield Table("diffusion_policy Zarr", arrays, observes_rest=True, lengths=lengths)


@contextmanager
def _root_group(path: Path) -> Iterator[Any]:
    import zarr

    if path.is_dir():
        if (path / "zarr.json").is_file() and zarr.__version__.startswith("2."):
            raise InvalidInput(f"it is in Zarr's format 3, which zarr {zarr.__version__} cannot read. Install zarr 3.")
        yield zarr.open_group(str(path), mode="r")
        return
    with zipfile.ZipFile(path) as archive:
        entries = [name.rpartition("/") for name in archive.namelist()]
    # Zipping the folder by hand puts it one level down.
    inside = min((folder for folder, _, name in entries if name in _MARKS), key=len)
    with zarr.storage.ZipStore(str(path), mode="r") as store:
        yield zarr.open_group(store, path=inside, mode="r")


def _members(group: Any, prefix: str = "") -> dict[str, Any]:
    """Return the arrays at any depth, by calls that zarr 2 and 3 both have."""
    check_depth(prefix, prefix.count("/"))
    members = {prefix + name: array for name, array in group.arrays()}
    for name, child in group.groups():
        members |= _members(child, f"{prefix}{name}/")
    return members


def _arrays(group: Any, size_on_disk: int, job: Job) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, node in sorted(_members(group).items()):
        check_claim(name, node, size_on_disk)
        if not node.shape:
            arrays[name] = np.asarray(node[()])
            continue
        absent = 0 if getattr(node, "shards", None) else node.nchunks - node.nchunks_initialized
        if absent:
            job.assume(
                f"{name}: {absent:,} of its {node.nchunks:,} chunks have no file, so they hold {node.fill_value} "
                "(Zarr leaves such chunks out, but so does an incomplete copy)"
            )
        arrays[name] = by_whole_chunks(name, node, node.chunks)
    return arrays
