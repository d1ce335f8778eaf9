"""Minari datasets, with raw images. Minari itself is not needed to write them."""

import json
import os
import re
from pathlib import Path

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.sidecar.export_files import SIDECAR_FILE, Minari
from diskreplay.formats.writers.columns import Role
from diskreplay.formats.writers.hdf5 import opened, write_groups
from diskreplay.formats.writers.job import ExportJob, path_of
from diskreplay.store import spaces
from diskreplay.store.spaces import Space
from diskreplay.tree import Key, name_of


def write(job: ExportJob, path: Path) -> None:
    job.hide_dangling()
    _add_space_columns(job, "observation", Role.CLOSED)
    _add_space_columns(job, "action", Role.STEP)
    described = {f"{field}_space": _space(job, field) for field in ("observation", "action")}
    job.add_reward("rewards")
    job.add("terminations", Role.TERMINATED)
    job.add("truncations", Role.STOPPED)
    _add_infos(job)
    job.note_hidden(expert=True)

    data = path / "data"
    data.mkdir(parents=True)
    with opened(data / "main_data.hdf5", "w") as file:
        for episode, group in write_groups(job, file, "episode_"):
            group.attrs["id"] = episode.number
            group.attrs["total_steps"] = episode.sizes[-1]  # only the observations, which come first, have more rows
    metadata = {
        "dataset_id": _dataset_id(job),
        "minari_version": "0.5.0",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": job.num_episodes,
        "total_steps": job.steps,
        "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
        **described,
    }
    spec = job.described("env_spec")
    if spec:
        metadata["env_spec"] = json.dumps(spec)
    (data / "metadata.json").write_text(json.dumps(metadata))
    job.sidecar.save(data / SIDECAR_FILE, Minari(data).fingerprint())


def _add_space_columns(job: ExportJob, field: str, role: Role) -> None:
    if not job.keys(field):
        raise InvalidInput(f"{job.view.path} has no {field}, which Minari needs. Export to npz-episodes instead.")
    for key in job.keys(field):
        parts = [f"_index_{part}" if isinstance(part, int) else part for part in key[1:]]
        if path_of(tuple(parts)) != parts:
            raise InvalidInput(f"Minari cannot hold the name of {name_of(key)!r}. Export to npz-episodes instead.")
        job.add("/".join([f"{field}s", *parts]), role, key)


def _add_infos(job: ExportJob) -> None:
    """Add the extras as Minari's infos, in which row 0 is what `reset` returned and row t + 1 what step t did.

    An import keeps infos under an extra of that name, which is not nested in another `infos` unless names would clash.
    """
    extras = job.extras()
    unwrapped = [key for key in extras if key[0] == "infos" and len(key) > 1]
    if {key[1] for key in unwrapped} & {key[0] for key in extras if key not in unwrapped}:
        unwrapped = []
    for key in extras:
        path = path_of(key[1:] if key in unwrapped else key)
        job.add("/".join(["infos", *path]), Role.AFTER_RESET, key)
    if extras:
        job.notes.append("Each episode's infos start with a row of zeros, where Minari keeps the info of the reset.")


def _dataset_id(job: ExportJob) -> str:
    """Minari finds a dataset by its path under the root, and wants a version at the end of that."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets").resolve()
    name = job.out.relative_to(root).as_posix() if root in job.out.parents else job.out.name
    valid = re.sub(r"[^\w/-]", "_", name)
    if not re.search(r".-v\d+$", name):
        valid += "-v0"
    if root / valid != job.out:
        job.notes.append(f"For minari.load_dataset({valid!r}) to find it, move it to {root / valid}.")
    return valid


def _space(job: ExportJob, field: str) -> str:
    """Return the recorded space if it still describes the field, or else one that holds every value."""
    leaves = job.meaning.spaces(field)
    fits = set(leaves) == set(job.keys(field)) and all(
        space["type"] == "Text" or spaces.bounds_of(space)[0].shape == job.fields[key].shape
        for key, space in leaves.items()
    )
    if not leaves:
        job.notes.append(f"The store records no {field} space, so it is inferred from the data.")
    elif not fits:
        job.notes.append(f"The recorded {field} space does not fit the stored {field}s, so it is inferred.")
    if not fits:
        leaves = {key: _infer(job, key) for key in job.keys(field)}
    return spaces.as_text({key: _as_minari_wants(job, key, space) for key, space in leaves.items()})


def _as_minari_wants(job: ExportJob, key: Key, space: Space) -> Space:
    """A Box must have the dtype of its data, and a bound for each element where a store may keep one for all."""
    row = job.fields[key]
    if space["type"] == "Text":
        return _text_space(job, key, space)
    if space["type"] != "Box":
        return space
    space = space if space.get("dtype") == row.dtype.name else spaces.fitted(space, row)
    return space | {name: np.broadcast_to(space[name], row.shape).tolist() for name in ("low", "high")}


def _text_space(job: ExportJob, key: Key, recorded: Space) -> Space:
    """Widen what is recorded of a Text space until it has every stored string."""
    if job.fields[key].shape:
        raise InvalidInput(f"{name_of(key)} has several texts a step, which no Minari space has. Export to npz.")
    characters = set(recorded.get("charset", ""))
    lengths = {recorded[name] for name in ("min_length", "max_length") if name in recorded}
    for block in job.view.blocks([key], check=False):
        strings = set(block.data[key].tolist())
        characters.update(*strings)
        lengths.update(map(len, strings))
    charset = "".join(sorted(characters))
    return {"type": "Text", "min_length": min(lengths), "max_length": max(lengths), "charset": charset}


def _infer(job: ExportJob, key: Key) -> Space:
    """Return a Discrete space over the values seen for an integer scalar, and else a Box over the dtype's range."""
    dtype = job.fields[key].dtype
    shape = job.fields[key].shape
    if dtype.kind == "S":
        return {"type": "Text"}
    if dtype.kind == "c":
        raise InvalidInput(f"{name_of(key)} is complex, which Minari has no space for. Export to npz instead.")
    if dtype.kind in "iu" and not shape:
        extremes = []
        for block in job.blocks([key]):
            extremes += [int(block.data[key].min()), int(block.data[key].max())]
        low = min(0, *extremes)
        high = max(extremes)
        if high - low < np.iinfo(np.int64).max:
            return {"type": "Discrete", "dtype": "int64", "start": low, "n": high - low + 1}
    return spaces.box(job.fields[key])
