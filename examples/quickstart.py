"""Append online steps to a store of demonstrations, then sample a mix of both.

    diskreplay import data/cartpole_expert.npz cartpole.zarr --expert
    python examples/quickstart.py cartpole.zarr

The online steps are recorded rollouts of a random policy, so that this runs without Gymnasium. In training they
come from `env.step`.
"""

import sys
from pathlib import Path

import numpy as np

import diskreplay as dr

if len(sys.argv) != 2:
    sys.exit(__doc__)

with np.load(Path(__file__).parents[1] / "data" / "cartpole_random.npz") as rollouts:
    steps = zip(*(rollouts[key] for key in ("state", "action", "reward", "next_state", "done")), strict=True)

with dr.open(sys.argv[1], "a") as store:
    for state, action, reward, next_state, done in steps:
        store.add(observation=state, action=action, reward=reward, next_observation=next_state, terminated=bool(done))
    print(f"The store holds {len(store.expert)} expert steps and {len(store.online)} online steps.")

    batch = dr.Sampler(store, batch_size=256, expert_ratio=0.25, seed=0).sample()
    print(f"A batch has observations of shape {batch['observation'].shape}; {batch['expert'].sum()} rows are expert.")
