"""The replay buffer of HIQL, without its learner.

The value function gets one goal and the high-level policy another. Subgoals lie 25 steps ahead, or at the episode's end
if that is nearer, and the high-level policy's target never overshoots its goal.
"""

import numpy as np
from cartpole import play

import diskreplay as dr

with dr.open("runs/hiql.zarr", "a") as store:
    for step in play(500):
        store.add(*step)
    goals = [
        dr.Goals(current=0.2, future=0.5, random=0.3, geometric=0.99),
        dr.Goals(future=0.7, random=0.3, name="high_goal"),
    ]
    sampler = dr.Sampler(store, 1024, transforms=goals)
    batch = sampler.sample()

    def ahead(steps: int | np.ndarray) -> np.ndarray:
        return sampler.get(batch["id"], offset=steps - 1)["next_observation"]

    reached = batch["goal_steps"] == 0
    distance = batch["high_goal_steps"]  # -1 for a goal from elsewhere
    data = {
        "observations": batch["observation"],
        "actions": batch["action"],
        "next_observations": batch["next_observation"],
        "rewards": reached - 1.0,
        "masks": 1.0 - reached,
        "goals": batch["goal"],
        "low_goals": ahead(25),
        "high_goals": batch["high_goal"],
        "high_targets": ahead(np.where(distance > 0, np.minimum(distance, 25), 25)),
    }
