"""The time for an item through a DataLoader: a linked store beside LeRobot's own reader, with as many workers.

    LEROBOT_PYTHON -m benchmarks.lerobot_link DATASET

It runs in LeRobot's environment, which `make .venv/.lerobot` builds. LeRobot decodes with torchcodec if that is
installed, and otherwise with PyAV. An item is 2 frames of each camera, 2 states and 16 actions, with uint8 for videos.
"""

import json
import os
from functools import partial
from pathlib import Path

import click
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import diskreplay as dr
import diskreplay.integrations.lerobot
from benchmarks.measuring import against, files_in, print_table, race, workspace

BATCH_SIZE = 8


def loader_of(root: Path, batches: int, workers: int) -> torch.utils.data.DataLoader:
    about = json.loads((root / "meta/info.json").read_text())
    tick = 1 / about["fps"]
    deltas = {name: [-tick, 0] for name in about["features"] if name.startswith("observation.")}
    deltas["action"] = [step * tick for step in range(16)]
    dataset = LeRobotDataset("local/dataset", root, delta_timestamps=deltas, return_uint8=True)
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=BATCH_SIZE * batches)
    return torch.utils.data.DataLoader(
        dataset, BATCH_SIZE, sampler=sampler, num_workers=workers, persistent_workers=True
    )


def load(loader: torch.utils.data.DataLoader) -> None:
    for batch in loader:
        assert batch["action"].shape[:2] == (BATCH_SIZE, 16)


@click.command(help=__doc__)
@click.argument("dataset", type=click.Path(exists=True, path_type=Path))
@click.option("--folder", type=click.Path(exists=True, path_type=Path), default=".", help="Where the stores go.")
@click.option("--codec", "codecs", multiple=True, help="Also time the store converted to this codec, such as h264.")
@click.option("--batches", default=12)
@click.option("--rounds", default=3)
@click.option("--workers", default=len(os.sched_getaffinity(0)))
def main(dataset: Path, folder: Path, codecs: tuple[str, ...], batches: int, rounds: int, workers: int) -> None:
    with workspace(folder, 50 * sum(file.stat().st_size for file in files_in(dataset))) as work:
        roots = {"LeRobot": dataset}
        for codec in None, *codecs:
            name = f"As {codec}" if codec else "The same packets"
            dr.import_data(dataset, work / f"{codec}.zarr", **({"codecs": codec} if codec else {}))
            roots[name] = dr.export(work / f"{codec}.zarr", work / f"{codec}", format="lerobot", link=True).path
        loaders = {name: loader_of(root, batches, workers) for name, root in roots.items()}
        turns = race({name: partial(load, loader) for name, loader in loaders.items()}, 1, rounds)
        seconds = {name: own / (batches * BATCH_SIZE) for name, own in turns.items()}
        theirs = {f"LeRobot, {loaders['LeRobot'].dataset._video_backend}": seconds.pop("LeRobot")}
        results = [result for name, own in seconds.items() for result in against(name, {"diskreplay": own} | theirs)]
        print_table(f"An item through a DataLoader with {workers} workers", results)


if __name__ == "__main__":
    main()
