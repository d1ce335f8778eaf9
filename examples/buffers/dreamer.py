"""The replay buffer of DreamerV3, without its learner.

Windows run on through the ends of episodes, and each new one is trained on once before any at random. Each has one row
of context, which gives the latent state to start from, and then 64 rows to train on. Fresh latents are written back.

An episode's final observation is a row of its own, marked `is_last`, as in Dreamer. It keeps no latent: its `row_id` is
-1, which `update` skips, and it is never a window's context. If you start each window from a blank state instead, set
`data["is_first"][:, 0] = True`.
"""

import numpy as np
from cartpole import play

import diskreplay as dr


def as_dreamer(batch: dict) -> tuple[np.ndarray, dict]:
    """In Dreamer, a reward and `is_terminal` belong to the observation that they arrive with, one row later."""
    data = {name: batch[name][:, 1:] for name in ("observation", "action", "is_first", "is_last")}
    data["reward"] = batch["reward"][:, :-1]
    data["is_terminal"] = batch["terminated"][:, :-1]
    data["prevact"] = batch["action"][:, :-1]
    return batch["latent"][:, 0], data


with dr.open("runs/dreamer.zarr", "a", capacity=5_000_000) as store:
    fields = ["observation", "action", "reward", "terminated", "latent", "row_id"]
    shape = dr.Windows(1 + 64, across=True, lengths={"latent": 1})
    sampler = dr.Sampler(store, 16, shape=shape, select=dr.Uniform(new_first=True), fields=fields)
    for turn, step in enumerate(play(400), 1):
        store.add(*step, latent=np.zeros(4, np.float32))  # the policy's own state
        if turn % 100 == 0:
            batch = sampler.sample()
            carry, data = as_dreamer(batch)
            latents = np.tanh(data["observation"])  # stands in for the world model's
            store.update(batch["row_id"][:, 1:], latent=latents)
