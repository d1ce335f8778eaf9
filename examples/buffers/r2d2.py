"""The replay buffer of R2D2, without its learner.

Two actor processes append to one store, with their recurrent states and the first priority of each sequence. The
learner draws sequences of 80 steps that overlap by half.

`pad_after` keeps short episodes and the tails of long ones, and `mask` is false on the padding. `replay_ratio` counts
sequences drawn for each step added, so `4 / 40` replays each about four times, and the learner waits when it is ahead.
To burn in on 40 more steps, make the windows 120 long and leave the first 40 rows out of the loss.
"""

import multiprocessing

import gymnasium as gym
import numpy as np

import diskreplay as dr


def priority(errors: np.ndarray) -> float:
    return 0.9 * np.abs(errors).max() + 0.1 * np.abs(errors).mean()


def actor(number: int) -> None:
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(number)
    with dr.open("runs/r2d2.zarr", "a") as store:
        for _ in range(40):
            observations, actions, rewards = [env.reset(seed=int(rng.integers(1 << 30)))[0]], [], []
            terminated = truncated = False
            while not (terminated or truncated):
                actions.append(int(observations[-1][2] > 0))  # stands in for the policy
                observation, reward, terminated, truncated, _ = env.step(actions[-1])
                observations.append(observation)
                rewards.append(reward)
            states = np.tanh(observations[:-1])  # stands in for the LSTM's state before each step
            errors = states[:, 2]  # and for the actor's TD errors
            priorities = [priority(errors[start : start + 80]) for start in range(len(errors))]
            store.add_episode(
                observations,
                actions,
                rewards,
                terminated,
                truncated,
                state=states,
                priority=priorities,
                info={"actor": number},
            )


if __name__ == "__main__":
    with dr.open("runs/r2d2.zarr", "a", capacity=4_000_000) as store:
        actors = [multiprocessing.get_context("spawn").Process(target=actor, args=(n,)) for n in range(2)]
        for process in actors:
            process.start()
        shape = dr.Windows(80, stride=40, pad_after=79, lengths={"state": 1})
        select = dr.Prioritized(alpha=0.9, beta=0.6, initial="priority")
        sampler = dr.Sampler(store, 32, shape=shape, select=select, replay_ratio=4 / 40)
        sampler.wait(50, timeout=120)
        for _ in range(5):
            batch = sampler.sample()  # unroll from batch["state"][:, 0]
            errors = batch["observation"][..., 3]  # stands in for the learner's
            priorities = [priority(own[mask]) for own, mask in zip(errors, batch["mask"], strict=True)]
            sampler.update_priorities(batch["id"], priorities)
        for process in actors:
            process.join()
