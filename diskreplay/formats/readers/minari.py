"""Minari datasets, in HDF5, Arrow or Parquet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import media
from diskreplay.formats.arrays.arrow_columns import convert
from diskreplay.formats.arrays.lazy import Array, reshaped, window
from diskreplay.formats.arrays.whole_files import json_bytes, read_json, refuse_lfs_pointer
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.readers import hdf5, parquet
from diskreplay.optional import require

_DERIVED = ("id", "total_steps", "rewards_sum", "rewards_mean", "rewards_std", "rewards_min", "rewards_max")


def recognises(path: Path, head: bytes) -> bool:
    metadata = _folder(path) / "metadata.json"
    return metadata.is_file() and b'"data_format"' in json_bytes(metadata)


def read(path: Path, job: Job) -> Iterator[Table]:
    folder = _folder(path)
    metadata = read_json(folder / "metadata.json")
    kept = {name: metadata[name] for name in ("observation_space", "action_space", "env_spec") if metadata.get(name)}
    job.attrs |= kept
    shapes = {
        name: shape
        for role in ("observation", "action")
        for name, shape in _shapes(f"{role}s", json.loads(kept.get(f"{role}_space", "{}")))
    }
    count = 0
    read_episodes = _from_hdf5 if metadata["data_format"] == "hdf5" else _from_arrow
    for name, arrays, info in read_episodes(folder, job):
        arrays = {_tuple_path(key, shapes): array for key, array in arrays.items()}
        for key in arrays.keys() & shapes.keys():
            array = arrays[key]
            if len(shapes[key]) > 1 and (array.dtype.kind == "O" or _is_padded_jpeg(array, metadata, shapes[key])):
                array = media.decoded(array)
            arrays[key] = reshaped(array, shapes[key])
        count += 1
        # Row 0 of the infos is what `reset` returned, and row t + 1 what step t did.
        infos = [key for key in arrays if key.split("/")[0] == "infos"]
        own_info = {key: value for key, value in info.items() if key not in _DERIVED}
        yield Table("Minari", arrays, episode=name, info=own_info, late=infos)
    if count < metadata["total_episodes"]:
        missing = f"{metadata['total_episodes'] - count:,} of its {metadata['total_episodes']:,} episodes are missing"
        if not job.partial:
            raise InvalidInput(f"{missing}. Download it again, or import what is there with --partial.")
        job.skip(missing)


def _folder(path: Path) -> Path:
    """Return the `data` folder, given it, the dataset's folder or the HDF5 file."""
    if path.name == "main_data.hdf5":
        return path.parent
    return path / "data" if (path / "data").is_dir() else path


def _shapes(name: str, space: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and the shape of each array of a space."""
    match space.get("type"):
        case "Dict":
            for key, child in space["subspaces"].items():
                yield from _shapes(f"{name}/{key}", child)
        case "Tuple":
            for position, child in enumerate(space["subspaces"]):
                yield from _shapes(f"{name}/_index_{position}", child)
        case "Box":
            yield name, tuple(space["shape"])
        case "MultiDiscrete":
            yield name, np.shape(space["nvec"])
        case "MultiBinary":
            yield name, tuple(np.atleast_1d(space["n"]).tolist())
        case "Discrete" | "Text":
            yield name, ()


def _tuple_path(key: str, shapes: dict[str, tuple[int, ...]]) -> str:
    """Arrow names a tuple's parts "0" and "1", which only the space tells from a dict's."""
    return next((name for name in shapes if name.replace("/_index_", "/") == key), key)


def _is_padded_jpeg(array: Array, metadata: dict[str, Any], shape: tuple[int, ...]) -> bool:
    """Frames that all encode to the same size are saved as a plain table of bytes."""
    flat = array.dtype == np.uint8 and len(array.shape) == 2 and min(shape[:2]) >= 32
    return flat and metadata["data_format"] == "hdf5"


def _from_hdf5(folder: Path, job: Job) -> Iterator[tuple[str, dict[str, Array], dict[str, Any]]]:
    import h5py

    refuse_lfs_pointer(folder / "main_data.hdf5")
    with h5py.File(folder / "main_data.hdf5", "r") as file:
        for name in hdf5.episode_groups(file, job):
            yield name, hdf5.arrays_in(file[name]), hdf5.info_of(file[name], job)


def _from_arrow(folder: Path, job: Job) -> Iterator[tuple[str, dict[str, Array], dict[str, Any]]]:
    episodes = [child for child in folder.iterdir() if child.name.isdecimal()]
    for episode in sorted(episodes, key=lambda episode: int(episode.name)):
        if (episode / "part-0.parquet").is_file():
            arrays = parquet.arrays_in(episode / "part-0.parquet", job)
        else:
            arrays = _arrays_in_arrow(episode / "part-0.arrow", job)
        for name, array in arrays.items():
            if name.split("/")[0] in ("actions", "rewards", "terminations", "truncations"):
                arrays[name] = window(array, 0, array.shape[0] - 1)  # the last row is padding
        info = read_json(episode / "metadata.json")
        yield episode.name, arrays, {key: value for key, value in info.items() if isinstance(value, str | int | float)}


def _arrays_in_arrow(file: Path, job: Job) -> dict[str, Array]:
    arrow = require("pyarrow", "parquet")
    table = arrow.ipc.open_file(arrow.memory_map(str(file))).read_all()
    return convert(table.schema, table.num_rows, lambda name: table[name].chunks, job)
