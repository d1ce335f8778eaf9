"""A million steps of 17 + 6 floats, all in the page cache."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tensordict import TensorDict

import diskreplay as dr
from benchmarks import data, peers
from benchmarks.measuring import Result, against, race, timed, workspace

STEPS = 1_000_000


def run(parent: Path) -> Iterator[Result]:
    with workspace(parent, 3e9) as folder:
        path = data.write_vectors(folder / "store.zarr", STEPS)
        yield from _sampling(folder, dr.open(path))
        with dr.open(path, "a") as store:
            yield from _adding(folder, store)
        yield from _vector_envs(folder)


def _sampling(folder: Path, store: dr.Store) -> Iterator[Result]:
    in_ram, rival = peers.cpprb_buffer(STEPS), peers.sb3(STEPS)
    jobs = {
        "diskreplay": dr.Sampler(store, 256).sample,
        "cpprb": lambda: in_ram.sample(256),
        "TorchRL": peers.torchrl(folder / "uniform", STEPS).sample,
    }
    for job in jobs.values():
        data.check(job())
    yield from against("uniform", race(jobs | {"Stable-Baselines3": lambda: rival.sample(256)}, 1000))

    jobs = {
        "diskreplay": dr.Sampler(store, 64, shape=dr.Windows(32)).sample,
        "TorchRL": peers.torchrl_windows(folder / "windows", STEPS, 64, 32),
    }
    for job in jobs.values():
        data.check(job())
    yield from against("windows 64 x 32", race(jobs, 300))

    rng = np.random.default_rng(0)
    yield from _prioritized("prioritised sample and update", store, rng.exponential(size=(100, 256)))
    yield from _prioritized("the same, with heavy-tailed errors", store, rng.lognormal(0, 2, (100, 256)))

    sampler, rival = dr.Sampler(store, 256, shape=dr.Transitions(n_step=3, gamma=0.5)), peers.sb3(STEPS, n_step=3)
    numbers = data.numbers_of(batch := sampler.sample())
    rewards = sum(0.5**n * ((numbers + n) % 7) * (numbers % data.LENGTH + n < data.LENGTH) for n in range(3))
    assert np.array_equal(batch["reward"], rewards)
    jobs = {"diskreplay": sampler.sample, "Stable-Baselines3": lambda: rival.sample(256)}
    yield from against("3-step transitions", race(jobs, 500))


def _prioritized(work: str, store: dr.Store, batches: np.ndarray) -> Iterator[Result]:
    sampler, in_ram = dr.Sampler(store, 256, select=dr.Prioritized()), peers.cpprb_buffer(STEPS, prioritized=True)
    errors = itertools.cycle(batches)
    data.check(sampler.sample())
    jobs = {
        "diskreplay": lambda: sampler.update_priorities(sampler.sample()["id"], next(errors)),
        "cpprb": lambda: in_ram.update_priorities(in_ram.sample(256)["indexes"], next(errors)),
    }
    yield from against(work, race(jobs, 500))


def _adding(folder: Path, store: dr.Store) -> Iterator[Result]:
    """Each gets its steps ready-made, in the form that it takes."""
    rows = data.transitions(np.arange(data.LENGTH))
    steps = [
        {name: row[n] if row.ndim > 1 else row[n].item() for name, row in rows.items()} for n in range(data.LENGTH)
    ]
    order = "observation", "next_observation", "action", "reward", "truncated"
    batched = [(*(rows[name][n : n + 1] for name in order), [{}]) for n in range(data.LENGTH)]
    plain, for_cpprb, for_sb3 = itertools.cycle(steps), itertools.cycle(steps), itertools.cycle(batched)
    tensors = itertools.cycle(TensorDict(rows, [data.LENGTH]).unbind(0))
    rival, in_ram = peers.sb3(STEPS), peers.cpprb_buffer(STEPS)

    jobs = {
        "diskreplay": lambda: store.add(**next(plain)),
        "Stable-Baselines3": lambda: rival.add(*next(for_sb3)),
        "cpprb": lambda: in_ram.add(**next(for_cpprb)),
    }
    yield from against("add one step", race(jobs, 10_000, after=store.flush))

    sampler, mapped = dr.Sampler(store, 256), peers.torchrl(folder / "loop", STEPS, room=STEPS)
    jobs = {
        "diskreplay": lambda: (store.add(**next(plain)), sampler.sample()),
        "TorchRL": lambda: (mapped.add(next(tensors)), mapped.sample()),
    }
    yield from against("add one, then sample", race(jobs, 1000, after=store.flush))
    data.check(sampler.sample())


def _vector_envs(folder: Path) -> Iterator[Result]:
    envs, length = 4096, 100
    steps = [data.transitions(np.arange(envs) * length + n, length) for n in range(length)]

    def record() -> None:
        with dr.open(folder / "envs.zarr", "a") as store:
            for step in steps * 20:
                store.add_batch(**step)

    yield Result("add_batch of 4,096 envs, with commits: a step", "s", timed(record) / (20 * length * envs))
    data.check(dr.Sampler(dr.open(folder / "envs.zarr"), 4096).sample(), length)
