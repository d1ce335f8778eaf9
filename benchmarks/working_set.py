"""Narrow rows from a store three times the memory that is left, in batches of 1,024. Times are for a distinct row.

The rest of the machine's RAM is held meanwhile. Set DISKREPLAY_BENCH_SCALE to make the store and the memory larger.
"""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import diskreplay as dr
from benchmarks import data
from benchmarks.measuring import Result, evict, held_in_cache, workspace
from benchmarks.slow_server import serving

BATCH = 1024
STEP_BYTES = 4 * (17 + 6 + 1) + 8
MEMORY = 2e9
WORKING_SET = 1e9
STEPS = int(3 * MEMORY / STEP_BYTES * float(os.environ.get("DISKREPLAY_BENCH_SCALE", 1))) // 10**5 * 10**5 + 10**5
SHARD_STEPS = 3_000_000
"""Two shards of this many, one in use and one being read, take the working set's bytes."""
SECONDS = 10


class Run(NamedTuple):
    row_seconds: float
    """The time for each distinct row."""
    first: float
    """From making the sampler to its first batch."""
    median: float
    slow: float
    """The 99th percentile of a batch's time."""
    resident: int
    """The most that the process has grown by, with mapped pages."""


def run(parent: Path) -> Iterator[Result]:
    with workspace(parent, 2.8 * STEPS * STEP_BYTES) as folder:
        path = data.write_vectors(folder / "store.zarr", STEPS)
        small = data.write_vectors(folder / "small.zarr", 4_000_000)
        shards = _write_shards(folder)
        for select in dr.Uniform(), dr.Epochs():  # this loads the kernels
            dr.Sampler(dr.open(small), BATCH, working_set=1e7, select=select).sample()
        os.sync()
        with held_in_cache(small):
            cached = _measure(lambda: dr.Sampler(dr.open(small), BATCH).sample, 3, counts_repeats=True)
        with held_in_cache(path):
            same_cached = _measure(lambda: dr.Sampler(dr.open(path), BATCH).sample, 5, counts_repeats=True)
        disk = STEP_BYTES / _sequential_rate(path)

        evict(folder)
        held = _spare_memory()
        runs = {}
        for name, make in {
            "working set": lambda: dr.Sampler(dr.open(path), BATCH, working_set=WORKING_SET).sample,
            "epochs": lambda: dr.Sampler(dr.open(path), BATCH, working_set=WORKING_SET, select=dr.Epochs()).sample,
            "exact draws": lambda: dr.Sampler(dr.open(path), BATCH).sample,
            "NumPy shards": lambda: _swapping(shards).__next__,
        }.items():
            evict(folder)
            runs[name] = _measure(make, 5)
        del held

        ours = runs["working set"]
        work = f"a distinct row of {STEPS * STEP_BYTES / 1e9:.0f} GB"
        for name in "exact draws", "NumPy shards", "epochs":
            yield Result(work, "s", ours.row_seconds, name, runs[name].row_seconds)
        yield Result(work, "s", ours.row_seconds, "any row of the same store, cached", same_cached.row_seconds)
        yield Result(work, "s", ours.row_seconds, "any row of a small store, cached", cached.row_seconds)
        yield Result(work, "s", ours.row_seconds, "fio, sequential", disk)
        yield Result("the first batch", "s", ours.first)
        yield Result("a batch, median", "s", ours.median)
        yield Result("a batch, 99th percentile", "s", ours.slow)
        yield Result("resident memory", "B", ours.resident, "the working set", WORKING_SET)
        yield from _from_a_url(folder, path)
    yield from _ten_times(parent, ours)


def _spare_memory() -> np.ndarray:
    return np.ones(max(int(psutil.virtual_memory().available - MEMORY), 0), np.uint8)


def _ten_times(parent: Path, smaller: Run) -> Iterator[Result]:
    with workspace(parent, 10 * STEPS * STEP_BYTES) as folder:
        path = data.write_vectors(folder / "store.zarr", 10 * STEPS)
        os.sync()
        evict(folder)
        held = _spare_memory()
        ours = _measure(lambda: dr.Sampler(dr.open(path), BATCH, working_set=WORKING_SET).sample, 5)
        del held
    work = f"a distinct row of {10 * STEPS * STEP_BYTES / 1e9:.0f} GB"
    yield Result(work, "s", ours.row_seconds, "a tenth of that", smaller.row_seconds)
    yield Result("the first batch", "s", ours.first, "a tenth of that", smaller.first)
    yield Result("a batch, 99th percentile", "s", ours.slow, "a tenth of that", smaller.slow)
    yield Result("resident memory", "B", ours.resident, "a tenth of that", smaller.resident)


def _from_a_url(folder: Path, path: Path) -> Iterator[Result]:
    def sampler(**options: float) -> Callable[[], dict]:
        store = dr.open(f"{server.url}/{path.name}", cache_size=0)
        return dr.Sampler(store, BATCH, **options).sample

    with held_in_cache(path), serving(folder, 0.02) as server:  # else the server's disk would add to its delay
        # Exact draws go last, since they leave thousands of requests under way.
        ours = _measure(lambda: sampler(working_set=WORKING_SET / 2), 15)
        exact = _measure(lambda: sampler(prefetch=4), 3)
    yield Result("a distinct row from a URL, 20 ms away", "s", ours.row_seconds, "exact draws", exact.row_seconds)
    yield Result("the first batch from there", "s", ours.first)


def _measure(make: Callable[[], Callable[[], dict]], warm_up: float, counts_repeats: bool = False) -> Run:
    """Draw for `warm_up` seconds, and then time the batches until they have gone on for long enough or cover a sixth.

    Even fair draws repeat more and more of the store's rows as they go on.
    """
    process = psutil.Process()
    before = process.memory_info().rss
    start = time.perf_counter()
    sample = make()
    sample()
    first = time.perf_counter() - start
    while time.perf_counter() - start < warm_up:
        sample()

    times = [time.perf_counter()]
    numbers = []
    resident = 0
    while times[-1] - times[0] < SECONDS and len(numbers) * BATCH < STEPS / 6:
        batch = sample()
        numbers.append(batch["action"][:, :2].copy())
        if len(numbers) % 256 == 1:
            resident = max(resident, process.memory_info().rss - before)
        times.append(time.perf_counter())
    data.check(batch)
    drawn = data.numbers_of({"action": np.concatenate(numbers)})
    rows = len(drawn) if counts_repeats else 1 + np.count_nonzero(np.diff(np.sort(drawn)))
    return Run((times[-1] - times[0]) / rows, first, *np.percentile(np.diff(times), [50, 99]), resident)


def _write_shards(folder: Path) -> list[Path]:
    paths = []
    for numbers in data.portions(STEPS, SHARD_STEPS):
        paths.append(folder / f"shard{len(paths)}.npz")
        np.savez(paths[-1], **data.transitions(numbers))
    return paths


def _swapping(shards: list[Path]) -> Iterator[dict[str, np.ndarray]]:
    """Each shard gives each of its rows once, in a random order, while a thread reads the next."""

    def load(path: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
        with np.load(path) as file:
            arrays = dict(file)
        return arrays, np.random.default_rng().permutation(len(arrays["reward"]))

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(load, shards[0])
        for number in range(1, 10**9):
            arrays, order = coming.result()
            coming = thread.submit(load, shards[number % len(shards)])
            for start in range(0, len(order) - BATCH, BATCH):
                yield {name: rows.take(order[start : start + BATCH], 0) for name, rows in arrays.items()}
            del arrays


def _sequential_rate(store: Path) -> float:
    """Bytes a second."""
    folder = store / "parts/0/observation"
    chunks = sorted(folder.glob("c.*"), key=lambda path: int(path.name.split(".")[1]))[:-1]  # the last has holes
    options = "--name=reads --readonly --rw=read --direct=1 --ioengine=libaio --iodepth=16 --bs=1m --runtime=4"
    options += " --file_service_type=sequential --output-format=json --filename="
    command = ["fio", *(options + ":".join(chunk.name for chunk in chunks)).split()]
    report = subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return json.loads(report.stdout)["jobs"][0]["read"]["bw_bytes"]
