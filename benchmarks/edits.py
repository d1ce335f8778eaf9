"""Edits in place: what each costs on small and large stores, and what they cost the sampler afterwards."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import diskreplay as dr
from benchmarks import data
from benchmarks.measuring import Result, files_in, race, run_apart, timed, workspace

SCALE = float(os.environ.get("DISKREPLAY_EDITS_SCALE", 1))
"""Below 1, everything is that much smaller, to see that the suite runs."""
SIZES = {"1M steps": (10**6, 1000), "100M steps": (10**8, 1000), "1M episodes": (10**7, 10)}
LATENT = 1024
"""Floats in a row of 4 KiB."""


def run(parent: Path) -> Iterator[Result]:
    for name, (steps, length) in SIZES.items():
        with workspace(parent, 130 * steps * SCALE) as folder:
            path = data.write_vectors(folder / "store.zarr", _scaled(steps, 100_000), length)
            yield from _small_edits(name, path, length)
            seconds, heap = run_apart(_relabel, path)
            yield Result(f"derive the reward from the action, {name}", "s", seconds)
            yield Result("its heap", "B", heap)
    for suite in _after_edits, _relabelling_images, _updates, _slow_recording:
        with workspace(parent, 4e9 * SCALE) as folder:
            yield from suite(folder)


def _small_edits(name: str, path: Path, length: int) -> Iterator[Result]:
    """The first round, which builds the table of episodes, is not counted."""
    step = {key: rows[0] for key, rows in data.transitions(np.arange(1), length).items()}
    positions = itertools.count()
    names = itertools.cycle([("cost", "price"), ("price", "cost")])
    with dr.open(path, "a") as store:
        store.add(**step, cost=1.0)
        jobs = {
            "one commit": lambda: (store.add(**step), store.flush()),
            "set_info": lambda: store.set_info([next(positions)], success=True),
            "delete": lambda: store.delete([next(positions)]),
            "trim": lambda: store.trim(next(positions), 1, -1),
            "rename": lambda: store.rename(*next(names)),
        }
        seconds = race(jobs, 1, 11)
    commit = seconds.pop("one commit")
    return (Result(f"{edit}, {name}", "s", own, "one commit", commit) for edit, own in seconds.items())


def _relabel(path: Path) -> float:
    with dr.open(path, "a") as store:
        return timed(lambda: store.derive("reward", lambda batch: batch["action"][:, 2], ["action"]))


def _views(store: dr.Store) -> dict[str, dr.View]:
    """Each has about half of the steps."""
    store.set_info(slice(None, None, 2), success=True)
    return {"episode info": store.where(success=True), "a step field": store.where(reward=[0, 2, 4, 6])}


def _after_edits(folder: Path) -> Iterator[Result]:
    """Uniform batches from an edited store, against its unedited twin."""
    steps = _scaled(4 * 10**6, 100_000)
    paths = [data.write_vectors(folder / f"{name}.zarr", steps, 100) for name in ("edited", "twin")]
    with dr.open(paths[0], "a") as store, dr.open(paths[1]) as twin:
        samplers = {"edited": dr.Sampler(store, 256), "twin": dr.Sampler(twin, 256)}

        def compare(work: str, ours: str = "edited") -> Result:
            for sampler in samplers.values():  # the first touch of a page costs a fault, even when it is cached
                for _ in range(20):
                    sampler.sample(steps // 100)
            data.check(samplers[ours].sample(), 100)
            seconds = race({name: sampler.sample for name, sampler in samplers.items()}, _scaled(1000, 10), 9)
            return Result(f"uniform 256, {work}", "s", seconds[ours], "with no edit", seconds["twin"])

        for name, view in _views(store).items():
            samplers["view"] = dr.Sampler(view, 256)
            yield compare(f"a `where` view by {name}", "view")
        del samplers["view"]

        deletions = store.num_episodes // 4
        store.delete(np.random.default_rng(0).choice(store.num_episodes, deletions, replace=False))
        yield compare(f"after {deletions:,} deletions")
        store.derive("reward", lambda batch: batch["reward"], ["reward"])
        yield compare("and a derived reward")
        before = _size(paths[0])
        yield Result(f"compact {steps:,} steps", "s", timed(store.compact))
        yield Result("their size, with a quarter deleted", "B", _size(paths[0]), "before", before)
        yield compare("after compact")


def _relabelling_images(folder: Path) -> Iterator[Result]:
    frames = np.random.default_rng(0).integers(256, size=(1, data.LENGTH + 1, 84, 84), dtype=np.uint8)
    path = data.write_images(folder / "images.zarr", frames, _scaled(100, 1))
    before = _size(path)
    with dr.open(path, "a") as store:
        seconds = timed(lambda: store.derive("reward", lambda batch: batch["action"] / 2, ["action"]))
        yield Result(f"derive the reward of {len(store):,} images", "s", seconds)
    yield Result("what that writes", "B", _size(path) - before, "the store", before)


def _updates(folder: Path) -> Iterator[Result]:
    """Dreamer's loop on a full ring: 16 windows of 64 rows of 4 KiB are sampled, and written back."""
    capacity = _scaled(50_000, 2000)
    latents = np.ones((data.LENGTH, LATENT), np.float32)
    values = np.ones((16, 64, LATENT), np.float32)
    with dr.open(folder / "ring.zarr", "a", capacity=capacity) as store:

        def record() -> None:
            store.add_episode(np.zeros((data.LENGTH + 1, 17), np.float32), np.zeros(data.LENGTH), latent=latents)

        def loop(batches: int, training_seconds: float) -> tuple[float, float]:
            """The mean seconds in `sample` and in `update`. The latter include any wait for a commit."""
            sampling = updating = 0.0
            for _ in range(batches):
                start = time.perf_counter()
                batch = sampler.sample()
                sampling += time.perf_counter() - start
                time.sleep(training_seconds)
                updating += timed(lambda ids=batch["row_id"]: store.update(ids, latent=values))
            return sampling / batches, updating / batches

        for _ in range(capacity // data.LENGTH):
            record()
        store.flush()
        sampler = dr.Sampler(store, 16, shape=dr.Windows(64), fields=["latent", "row_id"])
        unedited = race({"": sampler.sample}, 20, 5)[""]
        for work, training_seconds in ("with 50 ms of training between", 0.05), ("flat out", 0):
            sampling, updating = loop(_scaled(150, 5), training_seconds)
            yield Result(f"update 16 x 64 x 4 KiB, {work}", "s", updating, "sampling them", sampling)
            yield Result("sampling them then", "s", sampling, "with no update", unedited)

        sizes, heaps = [], []
        for _ in range(_scaled(30, 2)):
            record()
            loop(_scaled(30, 3), 0)
            store.flush()
            memory = psutil.Process().memory_info()
            sizes.append(_size(store.path))
            heaps.append(memory.rss - memory.shared)
    half = len(sizes) // 2
    yield Result("the ring's disk, at most, in the later half", "B", max(sizes[half:]), "earlier", max(sizes[:half]))
    yield Result("the heap, likewise", "B", max(heaps[half:]), "earlier", max(heaps[:half]))


def _slow_recording(folder: Path) -> Iterator[Result]:
    """A commit after every step of 16 envs, as at one step a second."""
    frames = np.random.default_rng(0).integers(256, size=(_scaled(200, 20) + 1, 16, 84, 84), dtype=np.uint8)
    with dr.open(folder / "slow.zarr", "a") as store:
        for now, then in itertools.pairwise(frames):
            store.add_batch(now, np.arange(16), np.ones(16), then, info={"task": "lift"})
            store.flush()
    with dr.open(folder / "bulk.zarr", "a") as bulk:
        for block in store.blocks():
            bulk.add_block(block)
    yield Result("16 image envs, a commit a step", "B", _size(store.path), "in bulk", _size(bulk.path))
    with dr.open(store.path, "a") as store:
        store.compact()
    yield Result("the same, compacted", "B", _size(store.path), "in bulk", _size(bulk.path))


def _scaled(count: int, least: int) -> int:
    return max(int(count * SCALE), least)


def _size(path: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in files_in(path))
