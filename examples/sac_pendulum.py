"""Train SAC on Pendulum with a quarter of each batch from demonstrations, kill it half-way, and resume.

    pip install ".[sb3]"
    python examples/sac_pendulum.py
    python examples/sac_pendulum.py --compare    # then the same run on Stable-Baselines3's RAM buffer

Steps a second count the time inside `learn`, and leave out start-up, checkpoints and evaluation.
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger

import diskreplay as dr
from diskreplay.integrations.gymnasium import Record
from diskreplay.integrations.sb3 import DiskReplayBuffer

EPISODE = 200  # steps, which is Pendulum's time limit
CHECKPOINTS = 8


def swing_up(observation):
    """The demonstrator: pump energy until the pole can reach the top, then balance it."""
    cos, sin, speed = observation
    if cos > 0.85:
        torque = -10 * np.arctan2(sin, cos) - 2 * speed
    else:
        torque = (15 * (1 - cos) - speed**2 / 2) * np.copysign(1, speed)
    return np.float32([np.clip(torque, -2, 2)])


def mean_return(env, policy, seeds):
    """Play one episode from each seed."""
    total = 0.0
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        for _ in range(EPISODE):
            observation, reward, *_ = env.step(policy(observation))
            total += reward
    return total / len(seeds)


class RamBuffer(ReplayBuffer):
    """The stock buffer with the demonstrations in its first rows. The run is too short to overwrite them."""

    def __init__(self, *arguments, path, expert_ratio, **settings):
        super().__init__(*arguments, **settings)
        demonstrations = dr.open(path).expert
        for position in range(demonstrations.num_episodes):
            episode = demonstrations.episode(position)
            observations = episode["observation"]
            actions = episode["action"] / self.action_space.high  # SAC keeps actions scaled to [-1, 1]
            for step, reward in enumerate(episode["reward"]):
                self.add(observations[step], observations[step + 1], actions[step], reward, False, [{}])
        self.expert_steps = self.pos
        self.expert_ratio = expert_ratio

    def sample(self, batch_size, env=None):
        expert_count = int(batch_size * self.expert_ratio)
        expert_rows = np.random.randint(0, self.expert_steps, expert_count)
        online_rows = np.random.randint(self.expert_steps, self.pos, batch_size - expert_count)
        return self._get_samples(np.concatenate([expert_rows, online_rows]), env)


def new_model(name, folder, env, seed):
    """SAC on the buffer that `name` stands for: "disk" or "ram"."""
    model = SAC(
        "MlpPolicy",
        env,
        replay_buffer_class=DiskReplayBuffer if name == "disk" else RamBuffer,
        replay_buffer_kwargs={"path": folder / "pendulum.zarr", "expert_ratio": 0.25},
        learning_rate=1e-3,
        seed=seed,
        device="cpu",
    )
    model.seconds = 0.0  # the time spent learning, which is saved with the model
    return model


def save_checkpoint(model, name, folder):
    """Write each file under another name first, so that a kill cannot leave half of one."""
    model.save_replay_buffer(folder / "draft.pkl")  # for a disk buffer, just a flush
    model.save(folder / "draft.zip")
    for suffix in "pkl", "zip":
        (folder / f"draft.{suffix}").replace(folder / f"{name}.{suffix}")


def load_checkpoint(name, folder, env):
    model = SAC.load(folder / f"{name}.zip", env, device="cpu")  # a disk buffer needs nothing more
    if name == "ram":
        model.load_replay_buffer(folder / "ram.pkl")
    held = model.replay_buffer.size()
    print(f"{name}: resumed at step {model.num_timesteps} with {held} steps in the buffer", flush=True)
    return model


def train(name, folder, steps, seed, kill_after, parent):
    """Go on from the last checkpoint if there is one. Send the results, or the step at which this process is killed."""
    torch.set_num_threads(1)
    env = gym.make("Pendulum-v1")
    resuming = (folder / f"{name}.zip").exists()
    model = load_checkpoint(name, folder, env) if resuming else new_model(name, folder, env, seed)
    model.set_logger(Logger(None, []))

    episodes_per_checkpoint = max(1, steps // EPISODE // CHECKPOINTS)
    while model.num_timesteps < steps:
        began = time.perf_counter()
        model.learn(EPISODE, reset_num_timesteps=False)
        model.seconds += time.perf_counter() - began
        episodes = model.num_timesteps // EPISODE
        if episodes % episodes_per_checkpoint == 0:
            save_checkpoint(model, name, folder)
        if kill_after is not None and model.num_timesteps > kill_after:
            parent.send(model.num_timesteps)
            os.kill(os.getpid(), signal.SIGKILL)

    def policy(observation):
        action, _ = model.predict(observation, deterministic=True)
        return action

    score = mean_return(env, policy, range(1000, 1020))
    parent.send((score, model.num_timesteps / model.seconds))


def run(name, folder, steps, seed, kill_after=None):
    """Train in a process of its own. Return its results, unless it is killed with SIGKILL first."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(name, folder, steps, seed, kill_after, sender))
    process.start()
    sender.close()  # so that `recv` raises, and does not wait for ever, if the process dies
    message = receiver.recv()
    process.join()
    if process.exitcode < 0:
        print(f"{name}: killed by signal {-process.exitcode} after step {message}", flush=True)
        return None
    return message


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8000, help="environment steps, from 600 to 900000 (default 8000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compare", action="store_true", help="also run on the RAM buffer")
    arguments = parser.parse_args()
    if not 3 * EPISODE <= arguments.steps <= 900_000:
        parser.error("--steps is from 600 to 900000")

    speeds = {}
    with tempfile.TemporaryDirectory(prefix="sac_pendulum") as temporary:
        folder = Path(temporary)
        with dr.open(folder / "pendulum.zarr", "a") as store:
            env = Record(gym.make("Pendulum-v1"), store, expert=True)
            score = mean_return(env, swing_up, range(10))
            print(f"demonstrations: {len(store)} steps, return {score:.0f}", flush=True)

        buffers = ["disk", "ram"] if arguments.compare else ["disk"]
        for name in buffers:
            run(name, folder, arguments.steps, arguments.seed, kill_after=arguments.steps // 2)
            score, speed = run(name, folder, arguments.steps, arguments.seed)
            print(f"{name}: return {score:.0f}, {speed:.1f} steps a second", flush=True)
            speeds[name] = speed
    if arguments.compare:
        print(f"disk runs at {speeds['disk'] / speeds['ram']:.1%} of the speed of ram")


if __name__ == "__main__":
    main()
