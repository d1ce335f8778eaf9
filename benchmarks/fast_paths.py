"""Each fast path of the read side, with and without. A ratio is how many times as fast the work is with it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import diskreplay as dr
from benchmarks import data
from benchmarks.measuring import Job, Result, evict, race, workspace
from diskreplay.sampling import returns
from diskreplay.sampling.draw import pool
from diskreplay.sampling.draw.pool import Pool
from diskreplay.sampling.fill import plan
from diskreplay.storage.codecs.zstd import Zstd
from diskreplay.storage.read import column, mapping
from diskreplay.storage.read.page_cache import MissDetector
from diskreplay.store.read.episode_table import LONG_AGO


def run(parent: Path) -> Iterator[Result]:
    frames = data.atari_frames()
    with workspace(parent, 3e9) as folder:
        vectors = data.write_vectors(folder / "vectors", 2_000_000)
        short = data.write_vectors(folder / "short", 1_000_000, length=10)
        long = data.write_vectors(folder / "long", 100_000, length=100_000)
        images = {codec: _write_images(folder / codec, frames, codec) for codec in ("raw", "lz4", "zstd")}

        def batches(path: Path, size: int = 256, **options: Any) -> Callable[[], Job]:
            return lambda: dr.Sampler(dr.open(path), size, **options).sample

        def stacks(codec: str) -> Callable[[], Job]:
            return batches(images[codec], 32, shape=dr.Transitions(frame_stack=4))

        def scan() -> Job:
            store = dr.open(vectors)
            return lambda: sum(map(len, store.select(slice(100)).blocks()))

        def add_and_windows() -> Job:
            store = dr.open(short, "a")
            sampler = dr.Sampler(store, 64, shape=dr.Windows(8))
            steps = itertools.cycle(
                [{name: rows[n] for name, rows in data.transitions(np.arange(10), 10).items()} for n in range(10)]
            )
            return lambda: (store.add(**next(steps)), sampler.sample())

        def one_by_one(codec: Zstd, content: bytes, lengths: np.ndarray, row: Any, decode: Any = Zstd.decode) -> Any:
            stops = lengths.cumsum()
            return [
                decode(codec, content[stop - size : stop], np.array([size]), row)[0]
                for size, stop in zip(lengths, stops, strict=True)
            ]

        def unbound(kernel: Any, *arguments: Any, like: Any) -> Any:
            return partial(kernel, *arguments)

        no_maps = patch.object(mapping, "MAX_BYTES", 0)
        yield _compare("maps of narrow rows: a uniform batch", batches(vectors), no_maps)
        yield _compare(
            "kernels with bound arguments: a uniform batch",
            batches(vectors),
            *(patch.object(module, "bound", unbound) for module in (pool, plan)),
        )
        yield _compare(
            "maps of images: 32 stacks", stacks("raw"), patch.object(mapping, "fits_well_in_ram", lambda _: False)
        )
        yield _compare(
            "the compiled LZ4 loop: 32 stacks", stacks("lz4"), patch.object(column, "map_chunks", lambda *_: None)
        )
        yield _compare(
            "zstd frames decoded together: 32 stacks", stacks("zstd"), patch.object(Zstd, "decode", one_by_one)
        )
        yield _compare(
            "recounting only changed episodes: add and windows",
            add_and_windows,
            patch.object(Pool, "changes", property(lambda _: LONG_AGO, lambda *_: None), create=True),
            calls=10,
        )
        yield _compare(
            "remembered sums: returns in a long episode",
            batches(long, transforms=[dr.Returns(1)]),
            patch.object(returns, "SLOTS", 1),
            calls=3,
        )
        yield _compare(
            "the miss detector: a cached batch",
            batches(vectors),
            patch.object(MissDetector, "is_cold", lambda _: True),
            patch.object(MissDetector, "are_maps_warm", False),
        )

        uncached = {"calls": 1, "before": lambda: evict(folder)}
        yield _compare(
            "prefetching pages: an uncached batch",
            batches(vectors),
            patch.object(MissDetector, "is_cold", lambda _: False),
            **uncached,
        )
        yield _compare(
            "the compiled LZ4 loop: 32 uncached stacks",
            stacks("lz4"),
            patch.object(column, "map_chunks", lambda *_: None),
            **uncached,
        )
        yield _compare(
            "read-ahead: an uncached scan", scan, patch.object(column, "_SHORTEST_SCAN", 1 << 60), **uncached
        )


def _compare(
    work: str, make: Callable[[], Job], *off: AbstractContextManager[Any], calls: int = 100, before: Job = lambda: None
) -> Result:
    """Take turns between a job, and one that is both made and run with the fast path switched `off`."""
    plain = make()
    with ExitStack() as stack:
        for switch in off:
            stack.enter_context(switch)
        slow = make()
        slow()

    def without() -> None:
        with ExitStack() as stack:
            for switch in off:
                stack.enter_context(switch)
            for _ in range(calls):
                slow()

    seconds = race({"with": lambda: deque((plain() for _ in range(calls)), 0), "without": without}, 1, 7, before=before)
    return Result(work, "s", seconds["with"] / calls, "without", seconds["without"] / calls)


def _write_images(path: Path, frames: np.ndarray, codec: str) -> Path:
    with dr.open(path, "a", codecs=codec) as store:
        for episode in range(20):
            store.add_episode(frames[episode % len(frames)], np.arange(data.LENGTH), truncated=True)
    return path
