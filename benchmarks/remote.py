"""Camera batches from a server that adds 20 ms to each request, beside the same batches from a local disk.

    python -m benchmarks.remote LEROBOT_DATASET

The dataset is repeated to make a large store. Each turn starts with an empty cache of a quarter of the store's size. An
item is 2 frames of each camera, 2 states and 16 actions. Lance, if it is installed, reads the same JPEG bytes from the
same server, with as many batches ahead, and they are decoded by the same library.
"""

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import diskreplay as dr
from benchmarks.measuring import files_in, timed, workspace
from benchmarks.slow_server import Server, serving

DELAY = 0.02
BATCH_SIZE = 32
PREFETCH = 4
WARM_UP = 4
"""So many batches of each turn are not timed. Their bytes do count."""
CODECS = {"own": None, "h264": "h264", "jpeg": "jpeg"}
SHAPE = dr.Windows(17, pad_before=1, pad_after=15, rows={"observation": [0, 1], "action": list(range(1, 17))})

Loader = Callable[[], Any]


class Turn(NamedTuple):
    samples_a_second: float
    requests: int
    bytes: int


def sampler_for(store: dr.View, working_set: float | None = None) -> dr.Sampler:
    fields = ["observation", "action"]
    return dr.Sampler(store, BATCH_SIZE, seed=0, shape=SHAPE, fields=fields, prefetch=PREFETCH, working_set=working_set)


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_in(path))


def repeat(once: Path, path: Path, size: float) -> None:
    blocks = list(dr.open(once).blocks(encoded=True))
    with dr.open(path, "a") as store:
        for block in blocks * max(1, round(size / size_of(once))):
            store.add_block(block)


def episodes_of(path: Path) -> list[dict[Any, Any]]:
    """Each episode's rows, with a tuple of packets for each image: those that it takes to decode it."""
    store = dr.open(path)
    blocks = (next(store.select([n]).blocks(max_bytes=1 << 40, encoded=True)) for n in range(store.num_episodes))
    return [{key: getattr(rows, "frames", rows) for key, rows in block.data.items()} for block in blocks]


def bytes_needed(once: Path, path: Path, batches: int) -> int:
    """What the first so many batches hold of the store, before decoding. No index is counted."""
    episodes = episodes_of(once)
    store = dr.open(path)
    sampler = dr.Sampler(store, BATCH_SIZE, seed=0, shape=replace(SHAPE, rows=None), fields=["episode", "step"])
    total = 0
    for _ in range(batches):
        batch = sampler.sample()
        for position, steps in zip(
            store.episodes["id"].searchsorted(batch["episode"][:, 0]), batch["step"], strict=True
        ):
            for key, rows in episodes[position % len(episodes)].items():
                if key[0] == "action":
                    total += rows[np.unique(steps[1:])].nbytes
                elif key[0] == "observation" and rows.dtype == object:
                    total += sum(map(len, {bytes(packet) for step in steps[:2] for packet in rows[step]}))
                elif key[0] == "observation":
                    total += rows[np.unique(steps[:2])].nbytes
    return total


@contextmanager
def our_loader(
    place: Any, cache: Path, cache_size: float, options: dict[str, Any] | None, working_set: float | None = None
) -> Iterator[Loader]:
    shutil.rmtree(cache, ignore_errors=True)
    with dr.open(place, cache=cache, cache_size=cache_size, storage_options=options) as store:
        yield sampler_for(store, working_set).sample


def write_lance(once: Path, path: Path, rows: int) -> None:
    import lance
    import pyarrow as pa

    columns: dict[str, list[Any]] = {}
    for episode in episodes_of(once):
        length = len(episode["action",])
        for key, values in episode.items():
            if key[0] in ("observation", "action"):
                cells = [bytes(cell[0]) for cell in values] if values.dtype == object else values.tolist()
                columns.setdefault("_".join(key), []).extend(cells[:length])
    table = pa.table(columns)
    for position, field in enumerate(table.schema):
        if pa.types.is_list(field.type):
            vectors = pa.list_(pa.float32(), len(columns[field.name][0]))
            table = table.set_column(position, field.name, table[field.name].cast(vectors))
    lance.write_dataset(pa.concat_tables([table] * (rows // len(table))), path)


@contextmanager
def lance_loader(place: Any, options: dict[str, str] | None) -> Iterator[Loader]:
    import lance
    import simplejpeg

    dataset = lance.dataset(place, storage_options=options)
    observations = [name for name in dataset.schema.names if name != "action"]
    rng = np.random.default_rng(0)
    count = dataset.count_rows()

    def load(starts: np.ndarray) -> Any:
        actions = takers.submit(dataset.take, (starts[:, None] + np.arange(1, 17)).ravel(), ["action"])
        table = dataset.take((starts[:, None] + np.arange(2)).ravel(), observations)
        images = []
        for name in observations:
            cells = table[name].to_pylist()
            if isinstance(cells[0], bytes):
                frames = np.empty((len(cells), *simplejpeg.decode_jpeg_header(cells[0])[:2], 3), np.uint8)
                for cell, frame in zip(cells, frames, strict=True):
                    simplejpeg.decode_jpeg(cell, buffer=frame)
                images.append(frames)
        return images, table, actions.result()

    def next_batch() -> Any:
        while len(ahead) <= PREFETCH:
            ahead.append(loaders.submit(load, rng.integers(count - 17, size=BATCH_SIZE)))
        return ahead.popleft().result()

    ahead: deque[Any] = deque()
    with ThreadPoolExecutor(PREFETCH + 1) as takers, ThreadPoolExecutor(PREFETCH + 1) as loaders:
        yield next_batch


def take_turn(make_loader: Callable[[], Any], server: Server, batches: int) -> Turn:
    server.counts[:] = 0, 0
    with make_loader() as load:
        for _ in range(WARM_UP):
            load()
        seconds = timed(lambda: [load() and None for _ in range(batches)])
        time.sleep(0.6)  # what was started ahead ends in this turn, and its bytes count here
    return Turn(BATCH_SIZE * batches / seconds, *server.counts)


def first_batch(url: str, cache: Path) -> float:
    """The seconds from starting Python, with an empty cache."""
    shutil.rmtree(cache, ignore_errors=True)
    script = (
        "import os, diskreplay as dr; from benchmarks.remote import sampler_for; "
        f"sampler_for(dr.open({url!r}, cache={str(cache)!r}, cache_size=1e8)).sample(); os._exit(0)"
    )
    return timed(lambda: subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1]))


def contenders(once: Path, path: Path, server: Server, cache: Path, with_lance: bool) -> dict[tuple[str, str], Any]:
    ours = partial(our_loader, cache=cache, cache_size=size_of(path) / 4)
    s3_options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
    url = f"{server.url}/bucket/{path.name}"
    loaders = {
        ("diskreplay", "disk"): partial(ours, path, options=None),
        ("diskreplay", "HTTP"): partial(ours, url, options=None),
        ("diskreplay", "HTTP, a working set"): partial(ours, url, options=None, working_set=size_of(path) / 8),
        ("diskreplay", "S3"): partial(ours, f"s3://bucket/{path.name}", options=s3_options),
    }
    if with_lance:
        table = path.with_suffix(".lance")
        write_lance(once, table, len(dr.open(path)))
        options = {"endpoint": server.url, "allow_http": "true", "region": "us-east-1"}
        options |= {"access_key_id": "dummy", "secret_access_key": "dummy"}
        loaders["Lance", "disk"] = partial(lance_loader, table, None)
        loaders["Lance", "S3"] = partial(lance_loader, f"s3://bucket/{table.name}", options)
    return loaders


@click.command(help=__doc__)
@click.argument("dataset", type=click.Path(exists=True, path_type=Path))
@click.option("--codec", "codecs", multiple=True, type=click.Choice(list(CODECS)), default=list(CODECS))
@click.option("--size", default=4e8, help="The bytes of each store.")
@click.option("--batches", default=25, help="In each turn.")
@click.option("--rounds", default=2)
@click.option("--links", default=100, help="For the first batch, the store is also joined to itself so many times.")
@click.option("--folder", type=click.Path(exists=True, path_type=Path), default=".", help="Where the big files go.")
def main(dataset: Path, codecs: list[str], size: float, batches: int, rounds: int, links: int, folder: Path) -> None:
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", no_proxy="127.0.0.1")
    has_lance = importlib.util.find_spec("lance") is not None
    with workspace(folder, 6 * size) as root, serving(root, DELAY) as server:
        bucket, cache, original = root / "bucket", root / "cache", root / "original.zarr"
        dr.import_data(dataset, original)
        click.echo(
            "| Frames | Reader | From | Samples a second | Of local | Requests a batch | Bytes, of those needed |"
        )
        click.echo("|---|---|---|---|---|---|---|")
        for codec in codecs:
            once, path = root / f"{codec}.zarr", bucket / f"{codec}.zarr"
            dr.convert(original, once, codecs=CODECS[codec])
            repeat(once, path, size)
            loaders = contenders(once, path, server, cache, with_lance=has_lance and codec == "jpeg")
            turns: dict[tuple[str, str], list[Turn]] = {name: [] for name in loaders}
            for _ in range(rounds):
                for name, make_loader in loaders.items():
                    turns[name].append(take_turn(make_loader, server, batches))

            drawn = WARM_UP + batches + PREFETCH
            needed = bytes_needed(once, path, drawn)
            rates = {name: statistics.median(turn.samples_a_second for turn in own) for name, own in turns.items()}
            for (reader, place), rate in rates.items():
                last = turns[reader, place][-1]
                traffic = f"{last.requests / drawn:.0f} | {last.bytes / needed:.2f}x" if last.requests else " | "
                click.echo(
                    f"| {codec} | {reader} | {place} | {rate:.0f} | {rate / rates[reader, 'disk']:.0%} | {traffic} |"
                )

        click.echo()
        small = bucket / f"{codecs[0]}.zarr"
        dr.merge([small] * links, bucket / "large.zarr")  # by hard links
        for path in small, bucket / "large.zarr":
            seconds = first_batch(f"{server.url}/bucket/{path.name}", cache)
            click.echo(f"First batch of {len(dr.open(path)):,} frames: {seconds:.2f} s from starting Python.")


if __name__ == "__main__":
    main()
