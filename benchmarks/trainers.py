"""Our buffers for d3rlpy and TorchRL beside their own, on the same steps. A batch has 256 transitions."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import d3rlpy
import numpy as np
import structlog
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

import diskreplay as dr
from benchmarks import data
from benchmarks.measuring import Result, against, race, timed, workspace
from diskreplay.integrations import d3rlpy as our_d3rlpy
from diskreplay.integrations import torchrl as our_torchrl

BATCH = 256
STEPS = max(int(1000 * float(os.environ.get("DISKREPLAY_BENCH_SCALE", 1))), 2) * data.LENGTH


def run(parent: Path) -> Iterator[Result]:
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))  # d3rlpy's log
    with workspace(parent, 500 * STEPS) as folder:
        store = dr.open(data.write_vectors(folder / "store.zarr", STEPS))
        yield from _d3rlpy(store)
        yield from _torchrl(store, folder)
        chunks = dr.Dataset(
            store,
            dr.Offsets({"action": range(50)}),
            transforms=[dr.Relative("action", to="observation", dims=range(6))],
        )
        seconds = timed(lambda: chunks.stats("action", quantiles=(0.01, 0.99)))
        yield Result(f"Statistics of {STEPS:,} chunks of 50 relative actions", "s", seconds)


def _d3rlpy(store: dr.View) -> Iterator[Result]:
    ours = our_d3rlpy.ReplayBuffer(store)
    theirs = d3rlpy.dataset.create_infinite_replay_buffer(list(ours.episodes))
    jobs = {
        "diskreplay": lambda: ours.sample_transition_batch(BATCH),
        "d3rlpy, in RAM": lambda: theirs.sample_transition_batch(BATCH),
    }
    for job in jobs.values():
        batch = job()
        expected = data.transitions(data.numbers_of({"action": batch.actions}))
        assert np.array_equal(batch.next_observations, expected["next_observation"])
    yield from against("A batch for d3rlpy", race(jobs, 50))


def _torchrl(store: dr.View, folder: Path) -> Iterator[Result]:
    ours = our_torchrl.ReplayBuffer(store, BATCH)
    theirs = TensorDictReplayBuffer(storage=LazyMemmapStorage(STEPS, scratch_dir=folder / "maps"), batch_size=BATCH)
    for numbers in data.portions(STEPS):
        theirs.extend(_rollout(numbers))
    jobs = {"diskreplay": ours.sample, "TorchRL, memory-mapped": theirs.sample}
    for job in jobs.values():
        sample = job()
        assert (sample.exclude("index") == _rollout(data.numbers_of(sample))).all()
    yield from against("A batch for TorchRL", race(jobs, 200))

    rollout = _rollout(np.arange(data.LENGTH))
    with dr.open(folder / "online.zarr", "a") as online:
        ours = our_torchrl.ReplayBuffer(online, BATCH)
        jobs = {"diskreplay": lambda: ours.extend(rollout), "TorchRL, memory-mapped": lambda: theirs.extend(rollout)}
        yield from against("Extending by 1,000 steps", race(jobs, 10, rounds=9, after=online.flush))


def _rollout(numbers: np.ndarray) -> TensorDict:
    steps = data.transitions(numbers)
    following = {name: steps[name][:, None] for name in ("reward", "terminated", "truncated")}
    following |= {"observation": steps["next_observation"], "done": following["truncated"]}
    return TensorDict({"observation": steps["observation"], "action": steps["action"], "next": following}, len(numbers))
