"""Whether a working set learns as well as exact draws, on a store that is sorted by task. It draws docs/mixing.svg.

    python -m benchmarks.mixing

A small network clones 16 policies, one for each task. States drift slowly, so neighbouring steps are much alike. The
working set, and a shard, are a tenth of the store. The loss is on fresh episodes of all the tasks.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import click
import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure

import diskreplay as dr
from benchmarks.measuring import workspace
from diskreplay.sampling.draw import working_set

TASKS = 16
EPISODES = 128
LENGTH = 250
STATE = 8
BATCH = 256
UPDATES = 3000
EVERY = 100
SHARE = 0.1

Batches = Iterator[dict[str, np.ndarray]]


def episodes(task: int, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    states = rng.standard_normal((count, LENGTH + 1, STATE), np.float32)
    for step in range(LENGTH):
        states[:, step + 1] = 0.98 * states[:, step] + 0.2 * states[:, step + 1]
    actions = np.tanh(states[:, :-1] @ np.random.default_rng(task).normal(0, 0.4, (STATE, 4))).astype(np.float32)
    which = np.broadcast_to(np.eye(TASKS, dtype=np.float32)[task], (count, LENGTH + 1, TASKS))
    return np.concatenate([states, which], -1), actions


def train(batches: Batches, test: list[torch.Tensor], seed: int) -> list[float]:
    torch.manual_seed(seed)
    layers = torch.nn.Linear(STATE + TASKS, 96), torch.nn.ReLU(), torch.nn.Linear(96, 96), torch.nn.ReLU()
    network = torch.nn.Sequential(*layers, torch.nn.Linear(96, 4))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    losses = []
    for update, batch in zip(range(1, UPDATES + 1), batches, strict=False):
        loss = torch.nn.functional.mse_loss(
            network(torch.as_tensor(batch["observation"])), torch.as_tensor(batch["action"])
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % EVERY == 0:
            with torch.no_grad():
                losses.append(torch.nn.functional.mse_loss(network(test[0]), test[1]).item())
    return losses


def from_working_set(store: dr.View, stretches_a_row: float, seed: int) -> Batches:
    size = SHARE * len(store) * (4 * (STATE + TASKS + 4) + 8)
    with patch.object(working_set, "STRETCHES_A_ROW", stretches_a_row):
        yield from dr.Sampler(store, BATCH, seed=seed, fields=["observation", "action"], working_set=size)


def from_shards(store: dr.View, seed: int) -> Batches:
    shards = np.array_split(np.arange(store.num_episodes), round(1 / SHARE))
    for shard in np.random.default_rng(seed).permutation(len(shards) * 10) % len(shards):
        yield from dr.Sampler(store.select(shards[shard]), BATCH, seed=seed, select=dr.Epochs())


def draw(curves: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure((7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    updates = np.arange(EVERY, UPDATES + 1, EVERY)
    for name, losses in curves.items():
        axes.plot(updates, np.median(losses, 0), label=name, linewidth=1.2)
        axes.fill_between(updates, losses.min(0), losses.max(0), alpha=0.15)
    axes.set(yscale="log", xlabel="Updates", ylabel="Loss on fresh episodes")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "diskreplay"}):
        figure.savefig(path, metadata={"Date": None})


@click.command(help=__doc__)
@click.option("--seeds", default=4)
@click.option("--folder", type=click.Path(exists=True, path_type=Path), default=".", help="Where the store goes.")
def main(seeds: int, folder: Path) -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    with workspace(folder, 1e8) as root, dr.open(root / "store.zarr", "a") as store:
        for task in range(TASKS):
            for observations, actions in zip(*episodes(task, EPISODES, rng), strict=True):
                store.add_episode(observations, actions, truncated=True)
        store.flush()
        observations, actions = map(
            np.concatenate, zip(*(episodes(task, 16, rng) for task in range(TASKS)), strict=True)
        )
        test = [torch.as_tensor(observations[:, :-1:10]), torch.as_tensor(actions[:, ::10])]

        ways: dict[str, Callable[[int], Batches]] = {
            "exact draws": lambda seed: iter(dr.Sampler(store, BATCH, seed=seed)),
            "working set": partial(from_working_set, store, working_set.STRETCHES_A_ROW),
            "4 times as long": partial(from_working_set, store, working_set.STRETCHES_A_ROW / 4),
            "16 times as long": partial(from_working_set, store, working_set.STRETCHES_A_ROW / 16),
            "shards in turn": partial(from_shards, store),
        }
        curves = {name: np.array([train(way(seed), test, seed) for seed in range(seeds)]) for name, way in ways.items()}
    for name, losses in curves.items():
        ends = losses[:, -5:].mean(1)
        click.echo(f"{name}: {statistics.mean(ends):.4f}, from {min(ends):.4f} to {max(ends):.4f}")
    draw(curves, Path(__file__).parents[1] / "docs" / "mixing.svg")


if __name__ == "__main__":
    main()
