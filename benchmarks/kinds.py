"""HDF5 and compressed stores against the raw Zarr store, cached."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zstandard

import diskreplay as dr
from benchmarks import data
from benchmarks.measuring import Result, files_in, race, workspace

EPISODES = 100


def run(parent: Path) -> Iterator[Result]:
    with workspace(parent, 4e9) as folder:
        paths = {name: data.write_vectors(folder / name, 10**6) for name in ("store.zarr", "store.h5")}
        jobs = {name: dr.Sampler(dr.open(path), 256).sample for name, path in paths.items()}
        data.check(jobs["store.h5"]())
        seconds = race(jobs, 1000)
        yield Result("HDF5 store, cached", "s", seconds["store.h5"], "Zarr store", seconds["store.zarr"])

        frames = data.atari_frames()
        yield from _compression(folder, "Atari frames", frames)
        yield from _compression(folder, "noise", np.random.default_rng(0).integers(0, 256, frames.shape, np.uint8))


def _compression(folder: Path, name: str, frames: np.ndarray) -> Iterator[Result]:
    paths = {on: data.write_images(folder / f"{name} {on}.zarr", frames, EPISODES, on) for on in (True, False)}
    encoder = zstandard.ZstdCompressor(1)
    alone = sum(len(encoder.compress(frame)) for frame in frames.reshape(-1, data.FRAME)) * EPISODES / len(frames)
    alone += 12 * EPISODES * data.LENGTH  # the actions and rewards
    size, raw = (sum(512 * file.stat().st_blocks for file in files_in(path)) for path in paths.values())
    yield Result(f"compressed size, {name}", "B", size, "zstd level 1, frame by frame", alone)
    yield Result(f"compressed size, {name}", "B", size, "raw store", raw)
    jobs = {str(on): data.stack_sampler(path, 32).sample for on, path in paths.items()}
    data.check_stacks(jobs["True"](), frames)
    seconds = race(jobs, 200)
    yield Result(f"compressed, 32 stacks, {name}", "s", seconds["True"], "raw store", seconds["False"])
