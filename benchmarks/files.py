"""Whole commands: importing and exporting a 5 GB file, and merging."""

import os
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import diskreplay as dr
from benchmarks import data
from benchmarks.measuring import COMMAND, Result, evict, run_command, timed, workspace

STEPS = 15_000_000
KEYS = {"state": "observation", "action": "action", "reward": "reward", "next_state": "next_observation"}


def run(parent: Path) -> Iterator[Result]:
    with workspace(parent, 16e9) as folder:
        yield from _npz(folder)
    with workspace(parent, 2e9) as folder:
        yield _merge(folder)


def _npz(folder: Path) -> Iterator[Result]:
    """As a hand-written buffer saves it: float64, with resets that no flag marks. Every input starts uncached."""
    source, store, copy = folder / "buffer.npz", folder / "store.zarr", folder / "copy.npz"
    rows = data.transitions(np.arange(STEPS))
    np.savez(source, **{key: rows.pop(name).astype(np.float64) for key, name in KEYS.items()}, done=np.zeros(STEPS))
    commands = {
        "cp": ("sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', source, copy),
        "import": (COMMAND, "import", source, store),
        "export": (COMMAND, "export", store, copy),
    }
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    for _ in range(3):
        shutil.rmtree(store, ignore_errors=True)
        for name, command in commands.items():
            copy.unlink(missing_ok=True)
            os.sync()
            evict(folder)
            runs[name].append(run_command(*command))
    with zipfile.ZipFile(source) as before, zipfile.ZipFile(copy) as after:
        assert all(after.getinfo(member.filename).CRC == member.CRC for member in before.infolist())
    for name in "import", "export":
        yield Result(f"{name} of a 5 GB .npz", "s", sorted(runs[name])[1][0], "synced cp", sorted(runs["cp"])[1][0])
        yield Result(f"heap for that {name}", "B", max(heap for _, heap in runs[name]))


def _merge(folder: Path) -> Result:
    """Ours is the whole command, and Minari's just the call."""
    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    paths = [data.write_vectors(folder / f"{name}.zarr", 10**6) for name in "ab"]
    for path in paths:
        dr.export(path, folder / f"{path.stem}-v0", format="minari")
    ours = sorted(run_command(COMMAND, "merge", *paths, "-o", folder / f"{n}.zarr")[0] for n in range(3))[1]
    data.check(dr.Sampler(merged := dr.open(folder / "0.zarr"), 4096).sample())
    with warnings.catch_warnings(action="ignore"):
        sets = [minari.load_dataset(f"{name}-v0") for name in "ab"]
        theirs = timed(lambda: minari.combine_datasets(sets, "both-v0"))
        assert minari.load_dataset("both-v0").total_steps == len(merged) == 2 * 10**6
    return Result("merge two sets of 1M steps", "s", ours, "Minari", theirs)
