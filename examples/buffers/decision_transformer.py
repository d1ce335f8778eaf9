"""The replay buffer of Decision Transformer, without its learner.

Twenty steps from any start, with normalised states and the undiscounted return to go.

Windows are padded at the end, and Decision Transformer pads at the front, so the rows are moved. Its padding holds
constants and this repeats a real row; the attention mask hides either.
"""

import numpy as np
from cartpole import play

import diskreplay as dr

with dr.open("runs/transformer.zarr", "a") as store:
    for step in play(500):  # or `dr.import_data` of a D4RL file
        store.add(*step)
    transforms = [dr.Returns(1.0), dr.Normalize(store.stats("observation"))]
    batch = dr.Sampler(store, 64, shape=dr.Windows(20, pad_after=19), transforms=transforms).sample()

padding_first = np.arange(64)[:, None], np.argsort(batch["mask"], axis=1, kind="stable")
states, actions, timesteps, attention_mask = (
    batch[name][padding_first] for name in ("observation", "action", "step", "mask")
)
returns_to_go = batch["return"][padding_first][..., None] / 1000
