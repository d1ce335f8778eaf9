"""The jobs that `costs` times. Run as a script, it calls one and prints its result.

It imports nothing of `benchmarks` and uses only the public API, so it runs on whichever release is on the path.
"""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import diskreplay as dr

_BLOCK_STEPS = 100_000


def make_texts(path: Path, steps: int) -> None:
    length = min(steps, 10_000)
    with dr.open(path, "a") as store:
        for episode in range(steps // length):
            texts = [f"thought {episode} {step}" for step in range(length)]
            store.add_episode(np.zeros((length + 1, 1), np.float32), np.zeros(length), truncated=True, text=texts)


def make_episodes(path: Path, episodes: int) -> None:
    _write(path, episodes, length=1, width=1)


def make_labelled_episodes(path: Path, episodes: int) -> None:
    make_episodes(path, episodes)
    with dr.open(path, "a") as store:
        store.set_info(slice(None), score=0)


def make_labelled_ring(path: Path, episodes: int) -> None:
    """Every episode gets a label of its own, and all but the last hundred are evicted."""
    count = min(episodes, 100)
    with dr.open(path, "a", capacity=10 * count) as store:
        for first in range(0, episodes, count):
            store.add_block(_block(count, 10, 1))
            with store.transaction():
                for position in range(count):
                    store.set_info([position], score=first + position)


def make_long_episodes(path: Path, steps: int) -> None:
    _write(path, steps, length=min(1000, steps // 20), width=17)


def make_short_episodes(path: Path, steps: int) -> None:
    _write(path, steps, length=10, width=17)


def make_images(path: Path, steps: int) -> None:
    length = min(steps, 1000)
    frames = np.random.default_rng(0).integers(256, size=(length + 1, 84, 84), dtype=np.uint8)
    with dr.open(path, "a") as store:
        for _ in range(steps // length):
            store.add_episode(frames, np.zeros(length), np.ones(length), truncated=True)


def make_nothing(path: Path, size: int) -> None:
    """For a job that must record on the handle that it times."""


def sample(path: Path, size: int) -> float:
    sampler = dr.Sampler(dr.open(path), 256)
    return _mean_seconds(sampler.sample, 5)


def label_in_a_transaction(path: Path, episodes: int) -> float:
    positions = iter(range(episodes))
    with dr.open(path, "a") as store, store.transaction():
        return _mean_seconds(lambda: store.set_info([position := next(positions)], score=position), episodes // 100)


def label(path: Path, episodes: int) -> float:
    positions = iter(range(episodes))
    with dr.open(path, "a") as store:
        return _mean_seconds(lambda: store.set_info([next(positions)], score=1), 30)


def open_and_read_labels(path: Path, size: int) -> float:
    return _mean_seconds(lambda: dr.open(path).episodes["score"], 3)


def update_what_where_tests(path: Path, size: int) -> float:
    with dr.open(path, "a") as store:
        sampler = dr.Sampler(store.where(keep=True), 256)
        return _mean_seconds(lambda: store.update(sampler.sample()["id"], keep=np.ones(256, bool)), 10, unmeasured=3)


def delete_under_priorities(path: Path, size: int) -> float:
    with dr.open(path, "a") as store:
        sampler = dr.Sampler(store, 256, select=dr.Prioritized())
        return _mean_seconds(lambda: (store.delete([1]), sampler.sample()), 10, unmeasured=3)


def rename(path: Path, fields: int) -> float:
    extras = {f"extra{number}": np.float32(number) for number in range(fields)}
    with dr.open(path, "a") as store:
        for _ in range(2):
            store.add(np.zeros(2), 0, 0.0, np.zeros(2), **extras)
            store.flush()
        sampler = dr.Sampler(store, 32)
        sampler.sample()
        return _mean_seconds(lambda: store.rename("extra0", "renamed"), 1, unmeasured=0)


def merge(path: Path, size: int) -> float:
    """A selection is copied, where the whole store would be linked."""
    return _copying(path, "out.zarr", lambda store, out: dr.merge([store.select(slice(None))], out))


def convert(path: Path, size: int) -> float:
    return _copying(path, "out.h5", dr.convert)


def export(path: Path, size: int) -> float:
    return _copying(path, "out.npz", dr.export)


def _copying(path: Path, name: str, job: Callable[[dr.View, Path], object]) -> float:
    """The first of two runs loads the code, and brings the store into the page cache."""
    folder = path.with_suffix(".output")
    for _ in range(2):
        folder.mkdir()
        with dr.open(path) as store:
            seconds = _mean_seconds(lambda store=store: job(store, folder / name), 1, unmeasured=0)
        shutil.rmtree(folder)
    return seconds


def _mean_seconds(job: Callable[[], object], calls: int, unmeasured: int = 1) -> float:
    for _ in range(unmeasured):
        job()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    return (time.perf_counter() - start) / calls


def _write(path: Path, steps: int, length: int, width: int) -> None:
    with dr.open(path, "a") as store:
        for first in range(0, steps, _BLOCK_STEPS):
            store.add_block(_block(max(1, min(_BLOCK_STEPS, steps - first) // length), length, width))


def _block(episodes: int, length: int, width: int) -> dr.Block:
    steps = episodes * length
    data = {
        ("observation",): np.random.default_rng(0).random((steps + episodes, width), np.float32),
        ("action",): np.ones((steps, width), np.float32),
        ("reward",): np.ones(steps, np.float32),
        ("keep",): np.ones(steps, bool),
    }
    return dr.Block(data, np.full(episodes, length), np.full(episodes, dr.End.TRUNCATED), np.ones(episodes, bool))


if __name__ == "__main__":
    name, path, size = sys.argv[1:]
    print(globals()[name](Path(path), int(size)))
