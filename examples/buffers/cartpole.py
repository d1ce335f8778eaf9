"""A random policy in CartPole, which stands in for the agent of the buffers in this folder."""

from collections.abc import Iterator

import gymnasium as gym
import numpy as np

env, rng = gym.make("CartPole-v1"), np.random.default_rng(0)


def play(steps: int) -> Iterator[tuple]:
    """Yield (observation, action, reward, next_observation, terminated, truncated), the order that `add` takes."""
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        action = int(rng.integers(2))
        following, reward, terminated, truncated, _ = env.step(action)
        yield observation, action, reward, following, terminated, truncated
        observation = env.reset()[0] if terminated or truncated else following
