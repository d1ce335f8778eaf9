""".npz files and folders of .npy files, which may be compressed with gzip."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import MAX_ARRAYS, Array, is_real, nonzero, reshaped, window
from diskreplay.formats.arrays.npy import is_npy, open_npz, read_npy, split_records
from diskreplay.formats.arrays.whole_files import refuse_lfs_pointer
from diskreplay.formats.ingest import episode_axes, ring_buffers
from diskreplay.formats.ingest.key_roles import usual_field
from diskreplay.formats.ingest.row_timing import LATE
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects import pickled_arrays

_OGBENCH = {"observations", "actions", "terminals"}


def recognises(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return 1 < len(_npy_files(path)) <= MAX_ARRAYS and not any(path.glob("[!.]*.npz"))
    return head.startswith(b"PK") or is_npy(head)


def read(path: Path, job: Job) -> Iterator[Table]:
    with ExitStack() as stack:
        if path.is_dir() and any(path.glob("$store$_*")):
            yield from _dopamine(path, stack, job)
            return
        if path.is_dir() or _starts_as_npy(path):
            arrays = _open_npy_files(path, stack, job)
        else:
            arrays = stack.enter_context(open_npz(path, job))
        table = _table(path.name, arrays, job)
        has_objects = job.allow_pickle and any(array.dtype.kind == "O" for array in arrays.values())
        for unpacked in pickled_arrays.unpack(table, job) if has_objects else [table]:
            yield from episode_axes.by_name(unpacked, job)


def _starts_as_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return is_npy(file.read(1024))


def _npy_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in ("[!.]*.npy", "[!.]*.npy.gz", "$store$_*") for file in folder.glob(pattern))


def _open_npy_files(path: Path, stack: ExitStack, job: Job) -> dict[str, Array]:
    """Name each array after its file, without the words that all the files start with."""
    files = _npy_files(path) if path.is_dir() else [path]
    stems = [file.name.removesuffix(".gz").removesuffix(".npy") for file in files]
    shared = os.path.commonpath([stem.replace("_", "/").strip("/") for stem in stems]).replace("/", "_")
    if usual_field(shared):
        shared = ""  # "run3" of run3_state.npy goes, but not "obs" of obs_rgb.npy.
    arrays: dict[str, Array] = {}
    for file, stem in zip(files, stems, strict=True):
        refuse_lfs_pointer(file)
        name = stem.removeprefix(f"{shared}_")
        arrays[name] = read_npy(name, stack.enter_context(file.open("rb")), job)
    for other in sorted(set(path.glob("[!.]*")) - set(files)):
        job.skip(f"{other.name}: not a NumPy array")
    return split_records(arrays)


def _dopamine(folder: Path, stack: ExitStack, job: Job) -> Iterator[Table]:
    """Each checkpoint is a ring with a file for each field. It may still hold steps of the checkpoint before."""
    checkpoints: dict[int, dict[str, Path]] = {}
    for file in folder.iterdir():
        match = re.fullmatch(r"(?:\$store\$_(\w+)|(add_count))_ckpt\.(\d+)(?:\.gz)?", file.name)
        if match:
            checkpoints.setdefault(int(match[3]), {})[match[1] or match[2]] = file
    added = 0
    for _, files in sorted(checkpoints.items()):
        arrays = {name: read_npy(name, stack.enter_context(file.open("rb")), job) for name, file in files.items()}
        if "add_count" in arrays:
            total = int(np.asarray(arrays.pop("add_count")))
            size = min([total, *(array.shape[0] for array in arrays.values())])
            new = min(size, total - added) if total > added else size
            ring = ring_buffers.oldest_first(arrays, job, size=size, head=total)
            arrays = {name: window(array, size - new, size) for name, array in ring.items()}
            added = total
        yield Table("Dopamine checkpoints", arrays)
        stack.close()


def _table(file: str, arrays: dict[str, Array], job: Job) -> Table:
    """Make the table, with what the library that writes such .npz files means by it."""
    keys = {name for name, array in arrays.items() if array.shape}
    if {"indices", "acts", "obs"} <= keys:
        return _imitation(arrays)
    if {"episode_starts", "obs", "actions"} <= keys and "observations" not in keys:
        if arrays["actions"].dtype.kind in "iu" and arrays["actions"].shape[1:] == (1,):
            arrays["actions"] = reshaped(arrays["actions"], ())
            job.assume("actions are discrete: one number a step, not a vector of one")
        return Table("stable-baselines GAIL .npz", arrays)
    if _OGBENCH <= keys <= _OGBENCH | {"qpos", "qvel", "button_states"} and _has_ogbenchs_rows(arrays, job):
        return _ogbench(arrays, job)
    if {"action", "reward"} <= keys and _is_dreamers_or_drqs(file, arrays):
        return Table("DreamerV2 or DrQ .npz", arrays, alignment="late-action-reward")
    arrays = ring_buffers.in_order(arrays, job)
    job.attrs.setdefault("npz_columns", _columns(arrays))
    return Table(".npz", arrays)


def _is_dreamers_or_drqs(file: str, arrays: dict[str, Array]) -> bool:
    """They name an episode's file after its time and its length, and start it with a dummy action and reward."""
    steps = arrays["action"].shape[0] - 1
    is_named = re.fullmatch(r"\d{8}T\d{6}-\w+-\d+\.npz", file) or (
        "discount" in arrays and re.fullmatch(rf".+_\d+_{steps}\.npz", file)
    )
    outcomes = arrays["action"], arrays["reward"]
    return bool(is_named) and all(is_real(array) and not nonzero(array[:1]).any() for array in outcomes)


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


def _has_ogbenchs_rows(arrays: dict[str, Array], job: Job) -> bool:
    """OGBench's arrays are all equally long, and its last row is flagged."""
    flags = arrays["terminals"]
    if job.mentions("terminals") or LATE.get(job.alignment or "") or len(flags.shape) > 1 or not is_real(flags):
        return False
    is_rare = np.mean(nonzero(flags[: 1 << 16])) <= 0.5 if flags.shape[0] else False
    return all(array.shape[:1] == flags.shape for array in arrays.values()) and bool(is_rare and flags[-1:].any())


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
