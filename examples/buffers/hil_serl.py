"""The replay buffer of HIL-SERL, without its learner.

Half of each batch is what a person did, in a demonstration or by taking over, and half is any of the robot's steps. A
correction is stored once, in its episode.

Mark imported demonstrations with `store.derive("intervened", lambda batch: batch["expert"])`, before the robot starts.
This store has no `capacity`, since a ring would evict corrections along with the other online steps.
"""

from cartpole import play

import diskreplay as dr

with dr.open("runs/hil.zarr", "a") as store:
    for step in play(100):
        store.add(*step, expert=True, intervened=True)  # demonstrations
    sampler = dr.Sampler(dr.Mix([(store.where(intervened=True), 1), (store.online, 1)]), 256)
    for step in play(200):
        took_over = abs(step[0][2]) > 0.1  # stands in for `"intervene_action" in info`
        store.add(*step, intervened=took_over)  # with the action that was carried out
        batch = sampler.sample()
