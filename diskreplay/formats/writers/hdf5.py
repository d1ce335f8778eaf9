"""D4RL and robomimic files, and the group an episode that Minari shares with robomimic."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from math import ceil, prod
from pathlib import Path

import h5py
import numpy as np

from diskreplay.formats.sidecar.export_files import Hdf5
from diskreplay.formats.writers.columns import PREFIX, ExportColumn, Role, bytes_of
from diskreplay.formats.writers.job import ExportedEpisode, ExportJob, as_valid_utf8, path_of
from diskreplay.formats.writers.npz import add_d4rl_columns
from diskreplay.storage import disk
from diskreplay.tree import Key

_ATTRIBUTE_BYTES = 1 << 20
_ROBOMIMIC_GYM_TYPE = 2
_MASK_PREFIX = "mask_"
"""An import turns robomimic's mask/train into the episode info mask_train."""

_RESERVE = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
_RESERVE.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
_RESERVE.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
_RESERVE.set_obj_track_times(False)
_MAKE_PARENTS = h5py.h5p.create(h5py.h5p.LINK_CREATE)
_MAKE_PARENTS.set_create_intermediate_group(True)
_MAKE_PARENTS.set_char_encoding(h5py.h5t.CSET_UTF8)


def write_d4rl(job: ExportJob, path: Path) -> None:
    add_d4rl_columns(job)
    job.note_hidden(info=True, expert=True)
    with opened(path, "w") as file:
        descriptor = file.id.get_vfd_handle()
        datasets = [_FilledInOrder(file, column, job.steps, descriptor) for column in job.columns]
        for part in job.parts():
            for column, dataset in zip(job.columns, datasets, strict=True):
                for rows in column.runs(part):
                    dataset.append(rows)
    _attach_sidecar(job, path)


def write_robomimic(job: ExportJob, path: Path) -> None:
    _add_robomimic_columns(job)
    job.note_hidden(other="whether an episode was truncated or cut")
    mask_names = _mask_names(job)
    masks: dict[str, list[bytes]] = {name: [] for name in mask_names.values()}

    with opened(path, "w") as file:
        data = file.create_group("data")
        data.attrs["total"] = job.steps
        data.attrs["env_args"] = _env_args(job)
        for episode, group in write_groups(job, data, "demo_", omit_info=mask_names):
            group.attrs["num_samples"] = episode.sizes[0]
            demo = b"demo_%d" % episode.number
            for key, name in mask_names.items():
                if episode.info.get(key):
                    masks[name].append(demo)
            segment = "expert" if episode.expert else "online"
            if segment not in mask_names.values():  # the user's own mask of that name wins
                masks.setdefault(segment, []).append(demo)
        for name, demos in masks.items():
            file[f"mask/{name}"] = np.array(demos, "S")
    _attach_sidecar(job, path)


def _add_robomimic_columns(job: ExportJob) -> None:
    def add_group(group: str, role: Role, keys: list[Key]) -> None:
        for key in keys:  # robomimic's groups are one level deep, and its rows have at least one axis
            name = "_".join(path_of(key[1:])) or "flat"
            job.add(f"{group}/{name}", role, key, shape=job.fields[key].shape or (1,))

    for name in ("obs", "next_obs", "action_dict"):
        job.claim(name)
    add_group("obs", Role.STEP, job.keys("observation"))
    if job.has_every_next("next_obs"):
        add_group("next_obs", Role.NEXT, job.keys("observation"))
    if ("action",) in job.fields:
        job.add("actions", Role.STEP, ("action",), shape=(prod(job.fields["action",].shape),))
    elif job.keys("action"):
        add_group("action_dict", Role.STEP, job.keys("action"))
        job.notes.append("The action is nested, so its arrays are under action_dict and there is no actions array.")
    job.add_reward("rewards")
    job.add("dones", Role.TERMINATED, dtype=np.dtype(np.int64))
    job.add_extras(separator="_")


def _mask_names(job: ExportJob) -> dict[str, str]:
    """Map the keys of episode info that stand for masks to the masks' names."""
    names = {}
    for key, kind in job.survey.info_types.items():
        name = key.removeprefix(_MASK_PREFIX)
        if kind is bool and key.startswith(_MASK_PREFIX) and path_of((name,)) == [name]:
            names[key] = name
    return names


@contextmanager
def opened(path: Path, mode: str) -> Iterator[h5py.File]:
    """Open a file in the HDF5 1.8 layout, the oldest with large attributes. A failed write is always an OSError."""
    file = h5py.File(path, mode, driver="sec2", libver=("v108", "v108"), locking=False)
    try:
        yield file
        file.close()
    except BaseException as error:
        with suppress(RuntimeError, OSError):
            file.close()
        number = re.search(r"errno = (\d+)", str(error))  # h5py gives it only in the text of a RuntimeError
        if number:
            raise OSError(int(number[1]), str(error)) from error
        raise


def write_groups(
    job: ExportJob, parent: h5py.Group, prefix: str, omit_info: Collection[str] = ()
) -> Iterator[tuple[ExportedEpisode, h5py.Group]]:
    """Write a group for each episode, with its info as attributes, and yield it for the layout's own attributes."""
    descriptor = parent.file.id.get_vfd_handle()
    for episode, pieces in job.episodes():
        group = parent.create_group(f"{prefix}{episode.number}")
        sized_columns = zip(job.columns, episode.sizes, strict=True)
        datasets = [_FilledInOrder(group, column, size, descriptor) for column, size in sized_columns]
        for piece in pieces:
            for dataset, rows in zip(datasets, piece, strict=True):
                dataset.append(rows)
        for key, value in episode.info.items():
            if key not in omit_info:
                group.attrs[_storable(key) or "_"] = _storable(value) if isinstance(value, str) else value
        yield episode, group


class _FilledInOrder:
    """A contiguous dataset that is filled in order.

    HDF5 only sets the space aside. Writing the rows into it directly is quicker, and a full disk is then reported at
    once: HDF5 holds small writes back until the dataset is closed, where h5py can only print the failure.
    """

    def __init__(self, group: h5py.Group, column: ExportColumn, size: int, descriptor: int):
        space = h5py.h5s.create_simple((column.reset_rows + size, *column.shape))
        kind = h5py.h5t.py_create(column.dtype, logical=True)
        dataset = h5py.h5d.create(group.id, column.name.encode(), kind, space, _RESERVE, _MAKE_PARENTS)
        self._descriptor = descriptor
        self._offset = dataset.get_offset() or 0  # an empty dataset has no offset
        if column.reset_rows:
            self.append(np.zeros((column.reset_rows, *column.shape), column.dtype))

    def append(self, rows: np.ndarray) -> None:
        disk.write(self._descriptor, bytes_of(rows), self._offset)
        self._offset += rows.nbytes


def _storable(text: str) -> str:
    """HDF5 strings are UTF-8 without NUL. The sidecar keeps the original."""
    return as_valid_utf8(text).replace("\0", "?")


def _env_args(job: ExportJob) -> str:
    """Return robomimic's description of the environment: the store's own, or one that names its Gymnasium id."""
    given = job.described("env_args")
    if given:
        return json.dumps(given)
    name = job.described("env_spec").get("id")
    if not name:
        job.notes.append("The store names no environment: set data.attrs['env_args'] before robomimic runs rollouts.")
    return json.dumps({"env_name": name or "", "type": _ROBOMIMIC_GYM_TYPE, "env_kwargs": {}})


def _attach_sidecar(job: ExportJob, path: Path) -> None:
    with Hdf5(path) as export:
        sidecar, size = job.sidecar.finish(export.fingerprint())
    with opened(path, "r+") as file:
        for number in range(ceil(size / _ATTRIBUTE_BYTES)):
            file.attrs[f"{PREFIX}_{number}"] = np.frombuffer(sidecar.read(_ATTRIBUTE_BYTES), np.uint8)
