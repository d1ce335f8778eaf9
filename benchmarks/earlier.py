"""This checkout beside an earlier one, taking turns on the same machine.

    git archive COMMIT --prefix=earlier/ | tar -x -C /tmp
    python -m benchmarks.earlier /tmp/earlier

Each runs in a process of its own, and writes its own stores.
"""

import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from benchmarks.measuring import Job, Result, evict, print_table, workspace

LOOPS = ("uniform", "3-step", "64 windows of 32", "prioritised", "uniform, with no add", "add alone")
UNCACHED = "256 Atari stacks, uncached"


def _jobs(folder: Path) -> tuple[dict[str, Job], Any]:
    """The work by name, and the store that it adds to."""
    import numpy as np

    import diskreplay as dr
    from benchmarks import data

    store = dr.open(folder / "ring.zarr", "a", capacity=100_000)
    episode = data.transitions(np.arange(data.LENGTH))
    ticks = [{name: rows[n] if rows.ndim > 1 else rows.item(n) for name, rows in episode.items()} for n in range(1000)]
    steps = itertools.cycle(ticks)
    for _ in range(101_000):
        store.add(**next(steps))
    errors = np.random.default_rng(0).lognormal(0, 1, 256)
    uniform = dr.Sampler(store, 256)
    summed = dr.Sampler(store, 256, shape=dr.Transitions(n_step=3))
    windows = dr.Sampler(store, 64, shape=dr.Windows(32))
    ranked = dr.Sampler(store, 256, select=dr.Prioritized())
    loops = (
        lambda: (store.add(**next(steps)), uniform.sample()),
        lambda: (store.add(**next(steps)), summed.sample()),
        lambda: (store.add(**next(steps)), windows.sample()),
        lambda: (store.add(**next(steps)), ranked.update_priorities(ranked.sample()["id"], errors)),
        uniform.sample,
        lambda: store.add(**next(steps)),
    )
    images = data.write_images(folder / "images.zarr", data.atari_frames(("Pong",)), 300)
    os.sync()
    return dict(zip(LOOPS, loops, strict=True)) | {UNCACHED: data.stack_sampler(images).sample}, store


def _serve(checkout: Path, folder: Path, pipe: Any) -> None:
    sys.path.insert(0, str(checkout))
    import diskreplay

    assert Path(diskreplay.__file__).is_relative_to(checkout)
    folder.mkdir()
    jobs, store = _jobs(folder)
    for job in jobs.values():
        for _ in range(20):
            job()
    pipe.send(None)
    while work := pipe.recv():
        if work == UNCACHED:
            evict(folder / "images.zarr")
        start = time.perf_counter()
        calls = 0
        while not calls or (work != UNCACHED and time.perf_counter() - start < 1.2):  # it outlasts a commit
            for _ in range(1 if work == UNCACHED else 20):
                jobs[work]()
                calls += 1
        store.flush()
        pipe.send((time.perf_counter() - start) / calls)
    store.close()
    pipe.send(None)


def run(parent: Path, earlier: Path, rounds: int) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    with workspace(parent, 5e9) as folder:
        pipes = []
        for number, checkout in enumerate([Path(__file__).resolve().parents[1], earlier.resolve()]):
            ours, theirs = context.Pipe()
            context.Process(target=_serve, args=(checkout, folder / str(number), theirs), daemon=True).start()
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        for work in (*LOOPS, UNCACHED):
            turns = [
                [pipe.send(work) or pipe.recv() for pipe in pipes] for _ in range(60 if work == UNCACHED else rounds)
            ]
            now, before = map(statistics.median, zip(*turns, strict=True))
            yield Result(work, "s", now, earlier.name, before)
        for pipe in pipes:
            pipe.send(None)
            pipe.recv()


@click.command(help=__doc__)
@click.argument("earlier", type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=5)
@click.option("--folder", type=click.Path(exists=True, path_type=Path), default=".", help="Where the big files go.")
def main(earlier: Path, rounds: int, folder: Path) -> None:
    print_table("beside an earlier checkout", run(folder, earlier, rounds))


if __name__ == "__main__":
    main()
