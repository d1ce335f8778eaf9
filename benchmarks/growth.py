"""The same calls on stores of more and more steps and episodes, each against the smallest."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import diskreplay as dr
from benchmarks import data
from benchmarks.measuring import COMMAND, Job, Result, held_in_cache, race, run_apart, run_command, timed, workspace
from diskreplay.storage import backend, disk

SIZES = {
    "1M steps in 100 episodes": (10**6, 10_000),
    "10M steps": (10**7, 1000),
    "100M steps": (10**8, 1000),
    "1M episodes of 10 steps": (10**7, 10),
}


def run(parent: Path) -> Iterator[Result]:
    yield Result("diskreplay --help", "s", min(run_command(COMMAND, "--help")[0] for _ in range(5)))
    yield from _many_chunks(parent)
    with workspace(parent, 14e9) as folder, ExitStack() as stack:
        paths = {name: data.write_vectors(folder / f"{n}.zarr", *SIZES[name]) for n, name in enumerate(SIZES)}
        yield _first_batch(next(iter(paths.values())))
        yield from _rows("open", race({name: partial(dr.open, path) for name, path in paths.items()}, 3, 5))
        firsts = {name: run_apart(_first_window, path) for name, path in paths.items()}
        yield from _rows("open and first window", {name: seconds for name, (seconds, _) in firsts.items()})
        yield Result("heap for that, at most", "B", max(heap for _, heap in firsts.values()))

        stack.enter_context(held_in_cache(folder))
        works: dict[str, dict[str, Job]] = {}
        for name, path in paths.items():
            for work, job in _jobs(stack.enter_context(dr.open(path, "a")), SIZES[name][1]).items():
                works.setdefault(work, {})[name] = job
        for work, jobs in works.items():
            yield from _rows(work, race(jobs, 1000, 7))


def _many_chunks(parent: Path) -> Iterator[Result]:
    """As many chunk files as 10 TB of images have, but of one small row each."""
    chunks = 10**13 // backend.CHUNK_BYTES
    with workspace(parent, 1e9) as folder:
        with (
            patch.object(backend, "CHUNK_BYTES", 1),
            patch.object(disk, "sync", bool),
            dr.open(folder / "s", "a") as store,
        ):
            for numbers in data.portions(chunks, 1000):
                store.add_episode(np.zeros((len(numbers) + 1, 64, 64), np.uint8), numbers)
        yield Result(f"open, {chunks:,} chunk files", "s", race({"": partial(dr.open, folder / "s")}, 1, 3)[""])
        yield Result("its manifest", "B", (folder / "s" / "zarr.json").stat().st_size)


def _first_batch(path: Path) -> Result:
    """The first of the runs may have to compile the loops, which the median leaves out."""
    script = "import sys, diskreplay as dr; dr.Sampler(dr.open(sys.argv[1]), 256).sample()"
    seconds = [run_command(sys.executable, "-c", script, path)[0] for _ in range(5)]
    return Result("a new process that draws one batch", "s", float(np.median(seconds)))


def _first_window(path: Path) -> float:
    """This builds the table of episodes, which plain transitions do without."""
    return timed(lambda: dr.Sampler(dr.open(path), 64, shape=dr.Windows(8)).sample())


def _jobs(store: dr.Store, length: int) -> dict[str, Job]:
    uniform, windows = dr.Sampler(store, 256), dr.Sampler(store, 64, shape=dr.Windows(8))
    for _ in range(20):  # the first touch of a page costs a fault, even when it is cached
        data.check(uniform.sample(len(store) // 1000), length)
        uniform.sample(len(store) // 200)
    data.check(windows.sample(), length)
    rows = data.transitions(np.arange(length), length)
    steps = itertools.cycle([{name: row[n] for name, row in rows.items()} for n in range(length)])
    return {
        "uniform": uniform.sample,
        "windows 64 x 8": windows.sample,
        "add": lambda: store.add(**next(steps)),
        "add, then uniform": lambda: (store.add(**next(steps)), uniform.sample()),
        "add, then windows": lambda: (store.add(**next(steps)), windows.sample()),
    }


def _rows(work: str, seconds: dict[str, float]) -> Iterator[Result]:
    smallest, *others = SIZES
    return (Result(f"{work}, {name}", "s", seconds[name], smallest, seconds[smallest]) for name in others)
