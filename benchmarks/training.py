"""SAC on Pendulum, as in the example: the same model on the disk buffer and on Stable-Baselines3's own."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger

import diskreplay as dr
from benchmarks.measuring import Result, race, workspace
from diskreplay.integrations.gymnasium import Record
from diskreplay.integrations.sb3 import DiskReplayBuffer
from examples.sac_pendulum import RamBuffer, mean_return, swing_up

STEPS = 50


def run(parent: Path) -> Iterator[Result]:
    torch.set_num_threads(1)
    with workspace(parent, 1e8) as folder:
        with dr.open(path := folder / "pendulum.zarr", "a") as store:
            mean_return(Record(gym.make("Pendulum-v1"), store, expert=True), swing_up, range(10))
        models, settings = {}, {"path": path, "expert_ratio": 0.25}
        for name, buffer in ("ram", RamBuffer), ("disk", DiskReplayBuffer):
            models[name] = model = SAC(
                "MlpPolicy", "Pendulum-v1", replay_buffer_class=buffer, replay_buffer_kwargs=settings, device="cpu"
            )
            model.set_logger(Logger(None, []))
            model.learn(model.learning_starts)
        jobs = {name: partial(model.learn, STEPS, reset_num_timesteps=False) for name, model in models.items()}
        seconds = race(jobs, 1, 40)
        models["disk"].replay_buffer.close()
    yield Result("a step of SAC on Pendulum", "s", seconds["disk"] / STEPS, "Stable-Baselines3", seconds["ram"] / STEPS)
