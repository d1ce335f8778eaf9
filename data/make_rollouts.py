"""Record the CartPole rollouts in this folder: python data/make_rollouts.py (needs the gymnasium extra).

They are saved as a hand-written replay buffer saves itself: float64 throughout, one row a step, and `done` set only
on termination, so that no flag marks the reset after a time limit.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np

KEYS = ("state", "action", "reward", "next_state", "done")


def expert(state, rng):
    """Push the cart under the pole, with a pull back to the middle of the track."""
    return int(state @ [0.1, 0.5, 10.0, 2.0] > 0)


def random(state, rng):
    return int(rng.integers(2))


def record(policy, episodes, seed):
    env, rng, rows = gym.make("CartPole-v1"), np.random.default_rng(seed), []
    for episode in range(episodes):
        state, _ = env.reset(seed=seed + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            action = policy(state, rng)
            next_state, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, action, reward, next_state, terminated))
            state = next_state
    return {key: np.array(column, np.float64) for key, column in zip(KEYS, zip(*rows, strict=True), strict=True)}


if __name__ == "__main__":
    for policy, episodes, seed in ((expert, 6, 0), (random, 100, 1000)):
        path = Path(__file__).with_name(f"cartpole_{policy.__name__}.npz")
        arrays = record(policy, episodes, seed)
        np.savez_compressed(path, **arrays)
        print(f"{path.name}: {episodes} episodes, {len(arrays['reward'])} steps")
