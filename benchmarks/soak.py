"""Two writer processes and a sampler on a ring that turns over many times. Nothing they hold should grow.

One writer calls `add` and the other `add_batch`. Every sampled row is checked. Heap, descriptors and maps are summed
over the three processes, and disk use includes deleted files that are still mapped. Each batch is
followed by one from a control store that never changes, which shows how much of any drift is the machine's. Linux only.
"""

import itertools
import multiprocessing
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import psutil

import diskreplay as dr
from benchmarks.data import write_vectors
from benchmarks.measuring import workspace

COLUMNS = ("heap MiB", "descriptors", "maps", "disk MiB", "batch us", "% of control")
ENVS, EPISODE, STEP_BYTES = 16, 200, 200


def observe(clock):
    return (np.asarray(clock)[..., None] % 65536 + np.arange(17)).astype(np.float32)


def write(path, envs, rate, added, stop):
    """Add `rate` steps a second, or as many as the machine allows. The reward is the clock, as is the observation."""
    offsets, started = np.arange(envs) * 37 if envs > 1 else np.array(0), time.monotonic()
    actions = np.zeros((*offsets.shape, 6), np.float32)
    with dr.open(path, "a") as store:
        add = store.add_batch if envs > 1 else store.add
        for tick in itertools.count():
            clock = tick + offsets
            add(observe(clock), actions, clock % 65536, observe(clock + 1), False, clock % EPISODE == EPISODE - 1)
            if tick % 50 == 0:
                added.value = tick * envs
                if stop.wait(max(0, started + tick * envs / rate - time.monotonic())):
                    return


def sample(sampler, control, seconds):
    """Return the median time of a batch in microseconds, and as a percentage of the control's."""
    times, stop = [], time.monotonic() + seconds
    while time.monotonic() < stop:
        started = time.perf_counter()
        batch = sampler.sample()
        between = time.perf_counter()
        control.sample()
        times.append((between - started, time.perf_counter() - between))
        assert np.array_equal(batch["observation"], observe(batch["reward"])), "a row is torn"
        assert np.array_equal(batch["next_observation"], observe(batch["reward"] + 1)), "a row is torn"
        time.sleep(0.002)
    own, others = np.median(times, 0)
    return own * 1e6, 100 * own / others


def measure(path, processes):
    heap = sum(memory.rss - memory.shared for memory in (process.memory_info() for process in processes))
    maps = [line for process in processes for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines()]
    files = {}
    for line in maps:
        if str(path) in line and line.endswith("(deleted)"):
            span, _, _, _, inode, *_ = line.split()
            files[int(inode)] = int(span.split("-")[1], 16) - int(span.split("-")[0], 16)
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):  # evicted just now
                status = os.stat(f"{folder}/{name}")
                files[status.st_ino] = status.st_blocks * 512
    return heap / 2**20, sum(process.num_fds() for process in processes), len(maps), sum(files.values()) / 2**20


def show(label, turns, values):
    click.echo(f"{label:>14}{turns:>8}" + "".join(f"{value:>13}" for value in values))


def soak(path, minutes, intervals, capacity, rate):
    """Print a row for each interval, and return the rows."""
    context, rows = multiprocessing.get_context("spawn"), []
    dr.open(path, "a", capacity=capacity).close()
    still = dr.open(write_vectors(path.with_name("control.zarr"), 100_000))
    control = dr.Sampler(still, 256, select=dr.Uniform(replace=False))  # which reads one batch at a time
    stop, counts = context.Event(), [context.RawValue("q") for _ in range(2)]
    writers = [
        context.Process(target=write, args=(path, envs, rate, count, stop))
        for envs, count in zip((1, ENVS), counts, strict=True)
    ]
    for writer in writers:
        writer.start()
    try:
        processes = [psutil.Process(), *(psutil.Process(writer.pid) for writer in writers)]
        with dr.open(path) as store:
            sampler = dr.Sampler(store, 256, seed=0, select=dr.Uniform(replace=False))
            while sampler.available < capacity and all(writer.is_alive() for writer in writers):
                time.sleep(0.2)
            show("minute", "turns", COLUMNS)
            for interval in range(1, intervals + 1):
                assert all(writer.is_alive() for writer in writers), "a writer has failed"
                batch = sample(sampler, control, 60 * minutes / intervals)
                rows.append((*measure(path, processes), *batch))
                turns = sum(count.value for count in counts) / capacity
                show(f"{minutes * interval / intervals:.1f}", f"{turns:.1f}", (f"{value:.0f}" for value in rows[-1]))
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    assert not any(writer.exitcode for writer in writers), "a writer has failed"
    assert not dr.verify(path).problems
    return np.array(rows)


@click.command(help=__doc__)
@click.option("--minutes", default=20.0, show_default=True, help="Counted from when the ring is full.")
@click.option("--intervals", type=click.IntRange(4), default=20, show_default=True)
@click.option("--capacity", default=200_000, show_default=True)
@click.option("--rate", default=20_000, show_default=True, help="The most steps a second that each writer adds.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False, path_type=Path), default=tempfile.gettempdir())
def main(minutes, intervals, capacity, rate, folder):
    with workspace(folder, 2 * capacity * STEP_BYTES) as own:
        rows = soak(own / "ring.zarr", minutes, intervals, capacity, rate)
    first, last = np.median(rows[: intervals // 4], 0), np.median(rows[-(intervals // 4) :], 0)
    click.echo("\nMedians:")
    show("first quarter", "", (f"{value:.0f}" for value in first))
    show("last quarter", "", (f"{value:.0f}" for value in last))
    show("last / first", "", (f"{value:.2f}" for value in last / first))


if __name__ == "__main__":
    main()
