""".npz files and folders of .npy files, in the layouts that their keys give away."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import MAX_ARRAYS, Array, is_real, mapped, nonzero, reshaped
from diskreplay.formats.arrays.npy import open_npz, read_npy, split_records
from diskreplay.formats.arrays.whole_files import refuse_lfs_pointer
from diskreplay.formats.ingest import episode_axes, reward_timing, ring_buffers
from diskreplay.formats.ingest.key_roles import FLAGS, usual_field
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects import pickled_arrays
from diskreplay.formats.readers import dreamer

_OGBENCH = {"observations", "actions", "terminals"}
_DRQ = ("observation", "action", "reward", "discount")


def recognises(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return 1 < len(_npy_files(path)) <= MAX_ARRAYS and not any(path.glob("[!.]*.npz"))
    return head.startswith((b"PK", b"\x93NUMPY"))


def read(path: Path, job: Job) -> Iterator[Table]:
    with ExitStack() as stack:
        if path.is_dir() or path.suffix == ".npy":
            arrays = _open_npy_files(path, stack, job)
        else:
            arrays = stack.enter_context(open_npz(path, job))
        table = _layout(path.name, arrays, job)
        has_objects = job.allow_pickle and any(array.dtype.kind == "O" for array in arrays.values())
        for unpacked in pickled_arrays.unpack(table, job) if has_objects else [table]:
            yield from episode_axes.by_name(unpacked, job)


def _npy_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.npy"))


def _open_npy_files(path: Path, stack: ExitStack, job: Job) -> dict[str, Array]:
    """Name each array after its file, without the words that all the files start with."""
    files = _npy_files(path) if path.is_dir() else [path]
    as_paths = [file.stem.replace("_", "/").strip("/") for file in files]
    shared = os.path.commonpath(as_paths).replace("/", "_")
    if usual_field(shared):
        shared = ""  # "run3" of run3_state.npy goes, but not "obs" of obs_rgb.npy.
    arrays: dict[str, Array] = {}
    for file in files:
        refuse_lfs_pointer(file)
        name = file.stem.removeprefix(f"{shared}_")
        arrays[name] = read_npy(name, stack.enter_context(file.open("rb")), job)
    for other in sorted(set(path.glob("[!.]*")) - set(files)):
        job.skip(f"{other.name}: not a NumPy array")
    return split_records(arrays)


def _layout(file: str, arrays: dict[str, Array], job: Job) -> Table:
    """Make the table as the library whose keys these are would mean it."""
    keys = {name for name, array in arrays.items() if array.shape}
    is_dreamers = "is_last" in keys or dreamer.EPISODE.fullmatch(file)
    if is_dreamers and {"is_first", "action", "reward"} <= keys and "next_observation" not in map(usual_field, keys):
        return dreamer.episode_file(file, arrays, job)
    if {"indices", "acts", "obs"} <= keys:
        return _imitation(arrays)
    if {"episode_starts", "obs", "actions"} <= keys and "observations" not in keys:
        if arrays["actions"].dtype.kind in "iu" and arrays["actions"].shape[1:] == (1,):
            arrays["actions"] = reshaped(arrays["actions"], ())
            job.assume("actions are discrete: one number a step, not a vector of one")
        return Table("stable-baselines GAIL .npz", arrays)
    if set(_DRQ) <= keys and _has_drqs_rows(file, arrays, job):
        return _drq(arrays, job)
    if _OGBENCH <= keys <= _OGBENCH | {"qpos", "qvel", "button_states"} and _has_ogbenchs_rows(arrays, job):
        return _ogbench(arrays, job)
    if {"masks", "dones_float"} <= keys:
        return Table("jaxrl .npz", arrays, {"masks": "not_done", "dones_float": "done"})
    arrays = ring_buffers.in_order(arrays, job)
    job.attrs.setdefault("npz_columns", _columns(arrays))
    return Table(".npz", arrays)


def _imitation(arrays: dict[str, Array]) -> Table:
    steps = arrays["acts"].shape[0]
    stops = arrays.pop("indices")[:].astype(np.int64)
    lengths = np.diff(stops, prepend=0, append=steps)
    if len(lengths) > 1 and lengths[-1] == 0 and arrays["obs"].shape[0] < steps + len(lengths):
        lengths = lengths[:-1]  # The indices may or may not include the last episode's stop.
    if lengths.min() < 0:
        raise InvalidInput(f"its indices do not rise from 0 to the {steps:,} rows of acts. Save it again.")
    # `terminal` is set for time limits too, so it does not show that the task ended.
    return Table("imitation .npz", arrays, {"terminal": "done"}, lengths=lengths, done="truncated")


def _has_drqs_rows(file: str, arrays: dict[str, Array], job: Job) -> bool:
    """DrQ's first row is a dummy. A plain table has the same keys, and its first step may hold zeros as well."""
    rows = arrays["action"].shape[0]
    if not rows or any(arrays[name].shape[0] != rows for name in _DRQ):
        return False
    marks_ends = any(usual_field(name) in (*FLAGS, "next_observation") for name in arrays)
    if marks_ends or any(array.dtype.kind == "O" for array in arrays.values()):
        return False
    if job.layout:
        return bool(reward_timing.LATE.get(job.layout))
    has_drqs_name = re.fullmatch(rf".+_\d+_{rows - 1}\.npz", file)
    if any(nonzero(arrays[name][:1]).any() for name in ("action", "reward")):
        fits = ["aligned"]
    elif has_drqs_name or reward_timing.are_dummies(arrays["action"], np.arange(rows) == 0):
        fits = ["late-action-reward"]
    else:
        fits = ["aligned", "late-action-reward"]
    return reward_timing.choose(fits, arrays, job) != "aligned"


def _drq(arrays: dict[str, Array], job: Job) -> Table:
    late = reward_timing.LATE[job.layout or "late-action-reward"]
    job.assume(f"the last row holds the final observation, and a row the {' and '.join(late[:-1])} that led to it")
    flag = "discount is zero"
    arrays[flag] = mapped(arrays["discount"], lambda values: values == 0, arrays["discount"].shape[1:], bool)
    lengths = np.array([arrays["action"].shape[0] - 1])
    return Table("DrQ / ExORL .npz", arrays, {flag: "terminated"}, lengths=lengths, late=(*late, flag))


def _has_ogbenchs_rows(arrays: dict[str, Array], job: Job) -> bool:
    """OGBench's arrays are all equally long, and its last row is flagged."""
    flags = arrays["terminals"]
    if job.mentions("terminals") or len(flags.shape) > 1 or not is_real(flags):
        return False
    return all(array.shape[:1] == flags.shape for array in arrays.values()) and bool(flags[-1:].any())


def _ogbench(arrays: dict[str, Array], job: Job) -> Table:
    job.assume(
        "terminals marks the row of each final observation, as in OGBench, and that row's action is dropped "
        "(otherwise pass --map terminated=terminals)"
    )
    final_rows = np.flatnonzero(nonzero(arrays.pop("terminals")))
    return Table("OGBench .npz", arrays, lengths=np.diff(final_rows, prepend=-1) - 1)


def _columns(arrays: dict[str, Array]) -> dict[str, dict[str, object]]:
    """How rewards and flags were saved, which the store does not otherwise keep."""
    return {
        name: {"dtype": arrays[name].dtype.str, "shape": list(arrays[name].shape[1:])}
        for name in ("reward", "done")
        if name in arrays and is_real(arrays[name]) and set(arrays[name].shape[1:]) <= {1}
    }
