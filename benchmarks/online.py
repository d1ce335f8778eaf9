"""The loop of online RL: one add and then one batch, on a full ring that is cached, with commits running.

Each peer runs the same loop in RAM. With an expert ratio only diskreplay has the extra work of two segments.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import diskreplay as dr
from benchmarks import data, online_peers
from benchmarks.measuring import Job, Result, against, held_in_cache, race_for, workspace

BATCH = 256
ERRORS = np.random.default_rng(0).lognormal(0, 1, (100, BATCH))


class Setting(NamedTuple):
    name: str
    steps: int = 100_000
    envs: int = 1
    expert_ratio: float | None = None


MAIN = Setting("100,000 steps")
SETTINGS = (
    MAIN,
    Setting("10,000 steps", steps=10_000),
    Setting("1M steps", steps=1_000_000),
    Setting("16 envs", envs=16),
    Setting("a quarter expert", expert_ratio=0.25),
)


def run(parent: Path) -> Iterator[Result]:
    for setting in SETTINGS:
        with workspace(parent, 1e9) as folder:
            yield from _vectors(folder, setting)
    frames = data.atari_frames()
    for setting in SETTINGS:
        with workspace(parent, 2 * setting.steps * data.FRAME) as folder:
            yield from _atari(folder, setting, frames)


def cycle_of(steps_at: Callable[[np.ndarray], dict[str, np.ndarray]], envs: int) -> list[dict[str, np.ndarray]]:
    """One episode of each env, as a dict of arrays with a row for each env at every tick."""
    return [steps_at(np.arange(envs) * data.LENGTH + tick) for tick in range(data.LENGTH)]


def adder(store: dr.Store, ticks: list[dict[str, np.ndarray]]) -> Job:
    """Each contender gets its steps ready-made, in the form that it takes."""
    if len(ticks[0]["reward"]) > 1:
        batches = itertools.cycle(ticks)
        return lambda: store.add_batch(**next(batches))
    steps = itertools.cycle(
        [{name: rows[0] if rows.ndim > 1 else rows.item() for name, rows in tick.items()} for tick in ticks]
    )
    return lambda: store.add(**next(steps))


def full_ring(path: Path, setting: Setting, ticks: list[dict[str, np.ndarray]], **options: Any) -> tuple[dr.Store, Job]:
    """Fill a ring as the loop does, and return it with the job that adds to it."""
    store = dr.open(path, "a", capacity=setting.steps, **options)
    if setting.expert_ratio:
        episode = {name: np.stack([tick[name][0] for tick in ticks[: data.LENGTH]]) for name in ticks[0]}
        observations = np.concatenate([episode["observation"], episode["next_observation"][-1:]])
        for _ in range(10):
            store.add_episode(observations, episode["action"], episode["reward"], truncated=True, expert=True)
    add = adder(store, ticks)
    for _ in range(setting.steps // setting.envs + data.LENGTH):
        add()
    store.flush()
    assert len(store.online) == setting.steps
    return store, add


def _vectors(folder: Path, setting: Setting) -> Iterator[Result]:
    ticks = cycle_of(data.transitions, setting.envs)
    store, add = full_ring(folder / "ring.zarr", setting, ticks)
    peers = online_peers.Vectors(setting.steps, ticks, ERRORS)

    def sampler(size: int, **options: Any) -> dr.Sampler:
        return dr.Sampler(store, size, expert_ratio=setting.expert_ratio, **options)

    def compare(work: str, ours: Job, others: dict[str, Job]) -> Iterator[Result]:
        return against(f"{work}, {setting.name}", race_for(ours, others, store.flush))

    with store:
        uniform = sampler(BATCH)
        others = {"cpprb": peers.cpprb(BATCH)}
        if setting is MAIN:
            others |= {"Stable-Baselines3": peers.sb3(BATCH), "Flashbax": peers.flashbax(BATCH)}
        yield from compare("uniform", lambda: (add(), uniform.sample()), others)
        data.check(uniform.sample())

        prioritized = sampler(BATCH, select=dr.Prioritized())
        errors = itertools.cycle(ERRORS)
        others = {"cpprb": peers.cpprb_prioritized(BATCH)}
        if setting is MAIN:
            others["Flashbax"] = peers.flashbax_prioritized(BATCH)
            try:
                others["TorchRL"] = peers.torchrl_prioritized(BATCH)
            except RuntimeError as error:
                click.echo(f"TorchRL is left out, as its C++ part did not load: {error}", err=True)
        yield from compare(
            "prioritised",
            lambda: (add(), prioritized.update_priorities(prioritized.sample()["id"], next(errors))),
            others,
        )
        data.check(prioritized.sample())

        summed = sampler(BATCH, shape=dr.Transitions(n_step=3, gamma=0.5))
        yield from compare("3-step", lambda: (add(), summed.sample()), {"Stable-Baselines3": peers.sb3(BATCH, 3)})
        data.check_sums(summed.sample())

        windows = sampler(64, shape=dr.Windows(32))
        yield from compare("64 windows of 32", lambda: (add(), windows.sample()), {"cpprb": peers.cpprb(64 * 32)})
        data.check(windows.sample())

        if setting.steps == 100_000 and not setting.expert_ratio:
            yield from compare("add alone", add, {"Stable-Baselines3": peers.sb3(0), "cpprb": peers.cpprb(0)})


def _atari(folder: Path, setting: Setting, frames: np.ndarray) -> Iterator[Result]:
    """Stable-Baselines3 keeps whole stacks, and a million of those need 28 GB. It gets as many as fit well in RAM."""

    def steps_at(numbers: np.ndarray) -> dict[str, np.ndarray]:
        episodes, steps = np.divmod(numbers, data.LENGTH)
        return {
            "observation": frames[episodes % len(frames), steps],
            "action": numbers,
            "reward": np.ones(len(numbers), np.float32),
            "next_observation": frames[episodes % len(frames), steps + 1],
            "terminated": np.zeros(len(numbers), bool),
            "truncated": steps == data.LENGTH - 1,
        }

    ticks = cycle_of(steps_at, setting.envs)
    if setting.envs == 1:  # one env plays all the games in turn
        ticks = [steps_at(np.array([number])) for number in range(len(frames) * data.LENGTH)]
    peer = online_peers.sb3_atari(min(setting.steps, 250_000), ticks, frames, 32)
    for work, compress in ("32 Atari stacks", None), ("32 Atari stacks, compressed", True):
        store, add = full_ring(folder / f"{compress}.zarr", setting, ticks, compress=compress)
        with store, held_in_cache(store.path):
            sampler = dr.Sampler(store, 32, shape=dr.Transitions(frame_stack=4), expert_ratio=setting.expert_ratio)
            for _ in range(setting.steps // 1000):  # the first touch of a page costs a fault, even when it is cached
                sampler.sample(256)
            loop = lambda: (add(), sampler.sample())  # noqa: B023, E731
            yield from against(f"{work}, {setting.name}", race_for(loop, {"Stable-Baselines3": peer}, store.flush))
            newest = store.select([-1])  # a stack of the oldest episode may have lost its first frames
            data.check_stacks(dr.Sampler(newest, 32, shape=sampler.shape).sample(), frames)
