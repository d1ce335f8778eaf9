"""D4RL and robomimic files, and the group an episode that Minari shares with robomimic."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from diskreplay.formats.writers.columns import PREFIX, Column, Role
from diskreplay.formats.writers.job import Episode, Job, path_of
from diskreplay.formats.writers.npz import add_d4rl_columns
from diskreplay.formats.writers.reopening import Hdf5

_ATTRIBUTE_BYTES = 1 << 20
_ROBOMIMIC_GYM_TYPE = 2


def write_d4rl(job: Job, path: Path) -> None:
    add_d4rl_columns(job)
    job.note_hidden(info=True, expert=True)
    with new_file(path) as file:
        datasets = [_Dataset(file, column, job.steps) for column in job.columns]
        for part in job.parts():
            for column, dataset in zip(job.columns, datasets, strict=True):
                for rows in column.runs(part):
                    dataset.append(rows)
    _attach_sidecar(job, path)


def write_robomimic(job: Job, path: Path) -> None:
    def add_flat(group: str, role: Role, keys: list[Any]) -> None:
        for key in keys:  # robomimic's groups are one level deep, and its rows have at least one axis
            job.add(f"{group}/{'_'.join(path_of(key[1:])) or 'flat'}", role, key, shape=job.fields[key].shape or (1,))

    for name in ("obs", "next_obs", "action_dict"):
        job.claim(name)
    add_flat("obs", Role.STEP, job.keys("observation"))
    if job.dangling:
        job.add_next_if_complete("next_obs")
    else:
        add_flat("next_obs", Role.NEXT, job.keys("observation"))
    if action := job.fields.get(("action",)):
        job.add("actions", Role.STEP, ("action",), shape=(int(np.prod(action.shape)),))
    elif job.keys("action"):
        add_flat("action_dict", Role.STEP, job.keys("action"))
        job.notes.append("The action is nested, so its arrays are under action_dict and there is no actions array.")
    job.add_reward("rewards")
    job.add("dones", Role.TERMINATED, dtype=np.dtype(np.int64))
    job.add_extras(separator="_")
    job.note_hidden(other="whether an episode was truncated or cut")

    masks: dict[str, list[bytes]] = {}
    with new_file(path) as file:
        data = file.create_group("data")
        data.attrs["total"], data.attrs["env_args"] = job.steps, _env_args(job)
        for episode, group in write_groups(job, data, "demo_"):
            group.attrs["num_samples"] = episode.sizes[0]
            masks.setdefault("expert" if episode.expert else "online", []).append(b"demo_%d" % episode.number)
        for name, demos in masks.items():
            file[f"mask/{name}"] = np.array(demos)
    _attach_sidecar(job, path)


@contextmanager
def new_file(path: Path) -> Iterator[h5py.File]:
    """The HDF5 1.8 layout is the oldest that has large attributes."""
    with h5py.File(path, "w", libver=("v108", "v108"), locking=False) as file:
        yield file


def write_groups(job: Job, parent: h5py.Group, prefix: str) -> Iterator[tuple[Episode, h5py.Group]]:
    """Write a group for each episode, with its info as attributes, and yield it for the layout's own attributes."""
    for episode, pieces in job.episodes():
        group = parent.create_group(f"{prefix}{episode.number}")
        datasets = [_Dataset(group, column, size) for column, size in zip(job.columns, episode.sizes, strict=True)]
        for piece in pieces:
            for dataset, rows in zip(datasets, piece, strict=True):
                dataset.append(rows)
        for key, value in episode.info.items():
            group.attrs[_storable(key) or "_"] = _storable(value) if isinstance(value, str) else value
        yield episode, group


class _Dataset:
    """A contiguous dataset that is filled in order. The low-level calls take a third of the time of slicing."""

    def __init__(self, group: h5py.Group, column: Column, size: int):
        self._id = group.create_dataset(column.name, (size, *column.shape), column.dtype).id
        self._filled = 0

    def append(self, rows: np.ndarray) -> None:
        if rows.size:
            space = self._id.get_space()
            space.select_hyperslab((self._filled,) + (0,) * (rows.ndim - 1), rows.shape)
            self._id.write(h5py.h5s.create_simple(rows.shape), space, rows)
        self._filled += len(rows)


def _storable(text: str) -> str:
    """HDF5 strings are UTF-8 without NUL. The sidecar keeps the original."""
    return text.encode(errors="replace").decode().replace("\0", "?")


def _env_args(job: Job) -> str:
    if given := job.described("env_args"):
        return json.dumps(given)
    name = job.described("env_spec").get("id")
    if not name:
        job.notes.append("The store names no environment: set data.attrs['env_args'] before robomimic runs rollouts.")
    return json.dumps({"env_name": name or "", "type": _ROBOMIMIC_GYM_TYPE, "env_kwargs": {}})


def _attach_sidecar(job: Job, path: Path) -> None:
    with Hdf5(path) as export:
        sidecar, size = job.sidecar.finish(export.fingerprint())
    with h5py.File(path, "r+", libver=("v108", "v108"), locking=False) as file:
        for number in range(-(-size // _ATTRIBUTE_BYTES)):
            file.attrs[f"{PREFIX}_{number}"] = np.frombuffer(sidecar.read(_ATTRIBUTE_BYTES), np.uint8)
