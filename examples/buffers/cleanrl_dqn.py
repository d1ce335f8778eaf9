"""The replay buffer of CleanRL's DQN, without its learner.

Only the line that makes the buffer changes. The calls to `add` and `sample` stay as CleanRL has them.

The store commits about once a second and when Python exits. docs/stable-baselines3.md has the buffer's settings.
"""

import gymnasium as gym
import numpy as np

from diskreplay.integrations.sb3 import DiskReplayBuffer

rng = np.random.default_rng(0)
envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")], autoreset_mode="SameStep")
spaces = envs.single_observation_space, envs.single_action_space
rb = DiskReplayBuffer(10_000, *spaces, "cpu", handle_timeout_termination=False, path="runs/dqn.zarr")

obs, _ = envs.reset(seed=0)
for global_step in range(300):
    actions = rng.integers(2, size=1)
    next_obs, rewards, terminations, truncations, infos = envs.step(actions)
    real_next_obs = np.stack(infos["final_obs"]) if truncations[0] else next_obs
    rb.add(obs, real_next_obs, actions, rewards, terminations, infos)
    obs = next_obs
    if global_step > 100 and global_step % 10 == 0:
        data = rb.sample(128)  # tensors: observations, actions, next_observations, dones and rewards
