""".npz files and folders of .npy files, in the layouts that their keys give away."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.readers import dreamer, pickled, unfolding
from diskreplay.formats.readers.arrays import MAX_ARRAYS, Array, chunks_of, mapped, reshaped, window
from diskreplay.formats.readers.naming import FLAGS, usual_field
from diskreplay.formats.readers.npy import open_npz, read_npy
from diskreplay.formats.readers.table import Job, Table

_OGBENCH = {"observations", "actions", "terminals"}
_FILL_MARKS = ("size", "crt_size", "current_size", "ptr")


def recognises(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return 1 < len(_npy_files(path)) <= MAX_ARRAYS and not any(path.glob("[!.]*.npz"))
    return head.startswith((b"PK", b"\x93NUMPY"))


def read(path: Path, job: Job) -> Iterator[Table]:
    with ExitStack() as stack:
        arrays: dict[str, Array] = {}
        if path.is_dir() or path.suffix == ".npy":
            files = _npy_files(path) if path.is_dir() else [path]
            shared = os.path.commonpath([file.stem.replace("_", "/").strip("/") for file in files]).replace("/", "_")
            shared = "" if usual_field(shared) else shared  # "run3" of run3_state.npy, but not "obs" of obs_rgb.npy
            for file in files:
                name = file.stem.removeprefix(f"{shared}_")
                arrays |= read_npy(name, stack.enter_context(file.open("rb")), job)
            for other in sorted(set(path.glob("[!.]*")) - set(files)):
                job.skip(f"{other.name}: not a NumPy array")
        else:
            arrays = stack.enter_context(open_npz(path, job))
        table = _layout(arrays, job)
        has_objects = job.allow_pickle and any(array.dtype.kind == "O" for array in arrays.values())
        for unpacked in pickled.unpack(table, job) if has_objects else [table]:
            yield from unfolding.by_name(unpacked, job)


def _npy_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.npy"))


def _layout(arrays: dict[str, Array], job: Job) -> Table:
    keys = {name for name, array in arrays.items() if array.shape}
    if {"is_first", "is_last", "action", "reward"} <= keys and "next_observation" not in map(usual_field, keys):
        return dreamer.episode_file(arrays, job)
    if {"indices", "acts", "obs"} <= keys:
        return _imitation(arrays)
    if {"episode_starts", "obs", "actions"} <= keys and "observations" not in keys:
        if arrays["actions"].dtype.kind in "iu" and arrays["actions"].shape[1:] == (1,):
            arrays["actions"] = reshaped(arrays["actions"], ())
            job.assume("actions are discrete: one number a step, not a vector of one")
        return Table("stable-baselines GAIL .npz", arrays)
    if {"observation", "action", "reward", "discount"} <= keys and _starts_with_dummy(arrays):
        job.assume("row 0 holds only an observation, and each later row the action and reward that led to it")
        arrays["discount == 0"] = mapped(arrays["discount"], lambda rows: rows == 0, arrays["discount"].shape[1:], bool)
        late, lengths = ("action", "reward", "discount", "discount == 0"), np.array([arrays["action"].shape[0] - 1])
        return Table("DrQ / ExORL .npz", arrays, {"discount == 0": "terminated"}, lengths=lengths, late=late)
    if _OGBENCH <= keys <= _OGBENCH | {"qpos", "qvel", "button_states"} and (table := _ogbench(arrays, job)):
        return table
    if {"masks", "dones_float"} <= keys:
        return Table("jaxrl .npz", arrays, {"masks": "not_done", "dones_float": "done"})
    arrays = _filled_part(arrays, job)
    job.attrs.setdefault("npz_columns", _columns(arrays))
    return Table(".npz", arrays)


def _imitation(arrays: dict[str, Array]) -> Table:
    steps, stops = arrays["acts"].shape[0], arrays.pop("indices")[:].astype(np.int64)
    lengths = np.diff(stops, prepend=0, append=steps)
    if len(lengths) > 1 and lengths[-1] == 0 and arrays["obs"].shape[0] < steps + len(lengths):
        lengths = lengths[:-1]
    if lengths.min() < 0:
        raise InvalidInput(f"its indices do not rise from 0 to the {steps:,} rows of acts. Save it again.")
    # `terminal` is set for time limits too, so it does not show that the task ended.
    return Table("imitation .npz", arrays, {"terminal": "done"}, lengths=lengths, done="truncated")


def _starts_with_dummy(arrays: dict[str, Array]) -> bool:
    if any(
        usual_field(name) in (*FLAGS, "next_observation") or array.dtype.kind == "O" for name, array in arrays.items()
    ):
        return False
    same = len({arrays[name].shape[0] for name in ("observation", "action", "reward", "discount")}) == 1
    return same and arrays["action"].shape[0] > 0 and not (arrays["action"][:1].any() or arrays["reward"][:1].any())


def _ogbench(arrays: dict[str, Array], job: Job) -> Table | None:
    flags = arrays["terminals"]
    if any("terminals" in pair for pair in job.mapping) or len(flags.shape) > 1 or flags.dtype.kind not in "biuf":
        return None
    if {array.shape[:1] for array in arrays.values()} != {flags.shape} or not flags[-1:].any():
        return None
    rows = 1 << 20
    stops = [np.flatnonzero(chunk) + number * rows + 1 for number, chunk in enumerate(chunks_of(flags, rows))]
    job.assume(
        "terminals marks the row of each final observation, as in OGBench, and that row's action is dropped "
        "(otherwise pass --map terminated=terminals)"
    )
    del arrays["terminals"]
    return Table("OGBench .npz", arrays, lengths=np.diff(np.concatenate(stops), prepend=0) - 1)


def _filled_part(arrays: dict[str, Array], job: Job) -> dict[str, Array]:
    """A buffer that saved its whole allocation also saved how much was in use. The rest is zeros."""
    marks = [name for name in _FILL_MARKS if name in arrays and arrays[name].shape == ()]
    observations = [array for name, array in arrays.items() if usual_field(name) == "observation" and array.shape]
    if not marks or not observations or arrays[marks[0]].dtype.kind not in "iu":
        return arrays
    size, rows = int(np.asarray(arrays[marks[0]])), observations[0].shape[0]
    for name in marks:
        job.skip(f"{name}: the buffer's own bookkeeping")
    arrays = {name: array for name, array in arrays.items() if name not in marks}
    if not 0 <= size < rows or any(chunk.any() for chunk in chunks_of(window(observations[0], size, rows))):
        return arrays
    job.skip(f"the rows past {marks[0]}, which are zeros that the buffer never filled")
    return {name: window(array, 0, size) if array.shape[:1] == (rows,) else array for name, array in arrays.items()}


def _columns(arrays: dict[str, Array]) -> dict[str, dict[str, object]]:
    """How rewards and flags were saved, which the store does not otherwise keep."""
    return {
        name: {"dtype": array.dtype.str, "shape": list(array.shape[1:])}
        for name in ("reward", "done")
        if (array := arrays.get(name)) is not None and array.dtype.kind in "biuf" and set(array.shape[1:]) <= {1}
    }
