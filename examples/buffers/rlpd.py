"""The replay buffer of RLPD in JAX, without its learner.

Twenty batches for each step, and each of them is half demonstrations. examples/rlpd_pendulum.py has a whole agent.

RLPD's own `update` takes one long batch and slices it, so give it each array as `rows.reshape(-1, *rows.shape[2:])`. Do
not slice `sample(20 * 256)` that way: its expert rows all come first.
"""

import numpy as np
from cartpole import play

import diskreplay as dr
from diskreplay.integrations.jax import to_jax


def as_rlpd(batch: dict) -> dict:
    return {
        "observations": batch["observation"],
        "actions": batch["action"],
        "rewards": batch["reward"],
        "masks": 1 - batch["terminated"].astype(np.float32),  # a time limit still bootstraps
        "dones": batch["terminated"] | batch["truncated"],
        "next_observations": batch["next_observation"],
    }


with dr.open("runs/rlpd.zarr", "a", capacity=1_000_000) as store:
    dr.import_data("data/cartpole_expert.npz", store, expert=True)
    sampler = dr.Sampler(store, 256, expert_ratio=0.5)
    for step in play(50):
        store.add(*step)
        batches = to_jax(as_rlpd(sampler.sample(batches=20)))  # (20, 256, ...), as `jax.lax.scan` takes them
