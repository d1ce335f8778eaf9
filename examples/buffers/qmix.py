"""The replay buffer of QMIX, without its learner.

Whole episodes from a PettingZoo parallel env, padded to the batch's longest, with the agents along an axis. It needs
`pip install "mpe2>=1.2"`.

These are the arrays that PyMARL's learner slices out of its batch. If the env has action masks, put them in the
observation as `avail_actions`, and they get T + 1 rows too. Every agent must have a row at every step, so give zeros
for one that has left.
"""

import numpy as np
from mpe2 import simple_spread_v4

import diskreplay as dr


def joint(values: dict) -> np.ndarray:
    return np.array([values[agent] for agent in agents])


rng = np.random.default_rng(0)
with dr.open("runs/qmix.zarr", "a", capacity=125_000) as store:
    for seed, limit in enumerate([10, 25, 25]):
        team = simple_spread_v4.parallel_env(max_cycles=limit)
        agents = team.possible_agents
        seen = {"obs": joint(team.reset(seed=seed)[0]), "state": team.state()}
        while team.agents:
            actions = rng.integers(5, size=len(agents))
            observations, rewards, terminations, truncations, _ = team.step(dict(zip(agents, actions, strict=True)))
            following = {"obs": joint(observations), "state": team.state()}
            store.add(seen, actions, joint(rewards), following, all(terminations.values()), all(truncations.values()))
            seen = following

    fields = ["observation", "action", "reward", "terminated", "next_observation"]
    batch = dr.Sampler(store, 32, shape=dr.Episodes(), fields=fields).sample()

first, later = batch["observation"], batch["next_observation"]
data = {name: np.concatenate([first[name][:, :1], later[name]], 1) for name in first}  # T + 1 rows
data["actions"] = batch["action"][..., None]  # (32, T, agents, 1)
data["reward"] = batch["reward"].sum(2, keepdims=True)  # the team's
data["terminated"] = batch["terminated"][..., None]
data["mask"] = batch["mask"][..., None]
