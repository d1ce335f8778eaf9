"""Batches that come from the disk: the page cache is emptied before each one."""

import json
import os
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

import diskreplay as dr
from benchmarks import data, peers
from benchmarks.measuring import Job, Result, against, evict, race, workspace

STEPS = 20_000_000
EPISODES = 1000


def run(parent: Path) -> Iterator[Result]:
    with workspace(parent, 8e9) as folder:
        paths = [data.write_vectors(folder / name, STEPS) for name in ("store.zarr", "store.h5")]
        zarr, hdf5 = (dr.Sampler(dr.open(path), 256).sample for path in paths)
        jobs = {"diskreplay": zarr, "TorchRL": peers.torchrl(folder / "torchrl", STEPS).sample, "HDF5": hdf5}
        for job in jobs.values():
            data.check(job())
        yield from _compare("small rows", folder, jobs, "4k/100")

    frames = data.atari_frames()
    with workspace(parent, 3 * EPISODES * data.LENGTH * data.FRAME) as folder:
        paths = [data.write_images(folder / name, frames, EPISODES) for name in ("store.zarr", "store.h5")]
        zarr, hdf5 = (data.stack_sampler(path).sample for path in paths)
        jobs = {"diskreplay": zarr, "TorchRL": peers.torchrl_stacks(folder / "torchrl", frames, EPISODES), "HDF5": hdf5}
        for job in jobs.values():
            data.check_stacks(job(), frames)
        yield from _compare("84 x 84 stacks", folder, jobs, "36k/25:4k/75")


def _compare(rows: str, folder: Path, jobs: dict[str, Job], sizes: str) -> Iterator[Result]:
    """HDF5 has its turns first: fio reads only the Zarr store, which the disk's own cache may then favour."""
    os.sync()
    kinds = race({"Zarr": jobs["diskreplay"], "HDF5": jobs.pop("HDF5")}, 1, 100, before=lambda: evict(folder))
    yield Result(f"HDF5 store, uncached, {rows}", "s", kinds["HDF5"], "Zarr store", kinds["Zarr"])
    turns = [
        race(jobs, 1, 6, before=lambda: evict(folder)) | {"fio": _fio(folder / "store.zarr", sizes)} for _ in range(7)
    ]
    seconds = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
    yield from against(f"uncached, {rows}", seconds)


def _fio(store: Path, sizes: str) -> float:
    """The disk's own time for a batch's reads, four a row: observations, action, reward and flags."""
    folder = store / "parts/0/observation"
    chunks = sorted(folder.glob("c.*"), key=lambda path: int(path.name.split(".")[1]))[:-1]  # the last has holes
    options = "--name=reads --readonly --rw=randread --direct=1 --ioengine=libaio --iodepth=64 --blockalign=4k"
    options += f" --bssplit={sizes} --runtime=2 --time_based --file_service_type=random --output-format=json"
    names = ":".join(chunk.name for chunk in chunks)
    report = subprocess.run(
        ["fio", *options.split(), f"--filename={names}"], cwd=folder, capture_output=True, check=True
    )
    return 4 * 256 / json.loads(report.stdout)["jobs"][0]["read"]["iops"]
