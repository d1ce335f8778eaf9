"""Atari frames that come to one and a half times the machine's RAM. Only one raw copy is on the disk at a time."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.measuring import Job, Result, race, ram, run_apart, timed, workspace
from diskreplay.storage import disk

WORK = "a store 1.5 times RAM"


def run(parent: Path) -> Iterator[Result]:
    frames, episodes = data.atari_frames(), int(1.5 * ram() / data.FRAME / data.LENGTH)
    size = episodes * data.LENGTH * data.FRAME
    yield _append_in_turns(parent, frames)
    with workspace(parent, size) as folder:
        plain = timed(lambda: _write_plainly(folder / "plain", frames, episodes))
    with workspace(parent, 1.1 * size) as folder:
        writing, heap = run_apart(_write, folder / "store.zarr", frames, episodes)
        yield Result(f"writing {size / 1e9:.0f} GB of images, once", "s", writing, "synced sequential write", plain)
        yield Result("heap while writing that store", "B", heap)
        raw, heap = run_apart(_sample, folder / "store.zarr", frames)
        yield Result("heap while sampling it", "B", heap)
        small = data.write_images(folder / "small.zarr", frames, episodes, compress=True)
        yield from _compression(small, folder / "store.zarr", frames)
        yield from _compression_in_less_ram(small, folder / "store.zarr", frames)
    with workspace(parent, size) as folder:
        yield Result(WORK, "s", raw, "TorchRL", run_apart(_sample_torchrl, folder, frames, episodes)[0])


def _compression(compressed: Path, raw: Path, frames: np.ndarray) -> Iterator[Result]:
    for size in 256, 32:
        jobs = {path.name: data.stack_sampler(path, size).sample for path in (compressed, raw)}
        _settle(list(jobs.values()), frames, 60 if size == 256 else 5)
        seconds = race(jobs, 5120 // size, 15)
        yield Result(
            f"{WORK}, compressed, {size} stacks", "s", seconds[compressed.name], "raw store", seconds[raw.name]
        )


def _compression_in_less_ram(compressed: Path, raw: Path, frames: np.ndarray) -> Iterator[Result]:
    """Hold half the RAM. Each store has the rest to itself, since in turns they would evict each other."""
    held, seconds = np.ones(ram() // 2, np.uint8), {}
    for path in compressed, raw:
        samplers = {size: data.stack_sampler(path, size).sample for size in (256, 32)}
        _settle([samplers[256]], frames, 60)
        for size, sample in samplers.items():
            seconds[path, size] = race({"sample": sample}, 5120 // size, 15)["sample"]
    del held
    for size in samplers:
        work = f"a store 3 times RAM, compressed, {size} stacks"
        yield Result(work, "s", seconds[compressed, size], "raw store", seconds[raw, size])


def _append_in_turns(parent: Path, frames: np.ndarray, episodes: int = 400) -> Result:
    """A disk's speed can drift between two long writes, so shorter ones take turns as well."""
    size = episodes * data.LENGTH * data.FRAME
    with workspace(parent, size) as folder:
        path = folder / "written"
        jobs = {
            "ours": lambda: data.write_images(path, frames, episodes),
            "plain": lambda: _write_plainly(path, frames, episodes),
        }
        seconds = race(jobs, 1, 9, before=lambda: (disk.remove(path), os.sync(), _claim_memory(size)))
    return Result(
        "bulk append of images, 2.8 GB in turns", "s", seconds["ours"], "synced sequential write", seconds["plain"]
    )


def _claim_memory(size: int) -> None:
    """A virtual machine may return free pages to its host, and whichever contender touched them next would pay."""
    np.ones(size * 3 // 2, np.uint8)


def _write_plainly(path: Path, frames: np.ndarray, episodes: int) -> None:
    with path.open("wb", buffering=0) as file:
        for episode in range(episodes):
            file.write(frames[episode % len(frames)])
        os.fsync(file.fileno())


def _write(path: Path, frames: np.ndarray, episodes: int) -> float:
    return timed(lambda: data.write_images(path, frames, episodes))


def _sample(path: Path, frames: np.ndarray) -> float:
    return _steady(data.stack_sampler(path).sample, frames)


def _sample_torchrl(folder: Path, frames: np.ndarray, episodes: int) -> float:
    from benchmarks import peers

    sample = peers.torchrl_stacks(folder / "torchrl", frames, episodes)
    os.sync()
    return _steady(sample, frames)


def _steady(sample: Job, frames: np.ndarray) -> float:
    _settle([sample], frames, 60)
    return race({"sample": sample}, 20, 15)["sample"]


def _settle(samplers: list[Job], frames: np.ndarray, seconds: float) -> None:
    """Writing has filled the page cache. Sample and check until it holds what sampling leaves there."""
    stop = time.monotonic() + seconds
    while time.monotonic() < stop:
        for sample in samplers:
            data.check_stacks(sample(), frames)
