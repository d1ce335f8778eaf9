"""The replay buffer of DrQ-v2, without its learner.

The env gives stacks of three colour frames, and each frame is stored once. Batches hold three-step returns.

DrQ-v2's own buffer never starts at an episode's last two steps. Here they are drawn too, with shorter sums and the
`discount` to match. The random shifts stay in the agent, where DrQ-v2 has them.
"""

import gymnasium as gym
import numpy as np

import diskreplay as dr
from diskreplay.integrations.gymnasium import Record


def draw(state: np.ndarray) -> np.ndarray:
    frame = np.zeros((3, 84, 84), np.uint8)
    frame[:, int(42 - 40 * state[0]), int(42 + 40 * state[1])] = 255  # the pendulum's tip
    return frame


pendulum = gym.make("Pendulum-v1", max_episode_steps=40)
pixels = gym.wrappers.TransformObservation(pendulum, draw, gym.spaces.Box(0, 255, (3, 84, 84), np.uint8))

with dr.open("runs/drq.zarr", "a", capacity=1_000_000, compress=True) as store:
    stacked = Record(gym.wrappers.FrameStackObservation(pixels, 3), store, unstack=3)
    for seed in range(2):
        stacked.reset(seed=seed)
        for _ in range(40):
            stacked.step(np.float32([np.sin(len(store))]))
    batch = dr.Sampler(store, 256, shape=dr.Transitions(n_step=3, gamma=0.99, frame_stack=3)).sample()

obs, next_obs = (batch[name].reshape(256, 9, 84, 84) for name in ("observation", "next_observation"))
action, reward, discount = batch["action"], batch["reward"][:, None], batch["discount"][:, None]
