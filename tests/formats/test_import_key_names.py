"""What an array is called, and how its episodes are packed, are independent: each name works in each container."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from import_support import imported, npz, refused

import diskreplay as dr

LENGTHS = (7, 12, 9)


def walks():
    """For each episode: its observations, actions, rewards and flags."""
    rng = np.random.default_rng(0)
    found = []
    for length in LENGTHS:
        observations = rng.normal(size=(length, 3)).cumsum(0) / 10 + 5 * rng.normal(size=3)
        flags = np.arange(length) == length - 1
        found.append((observations, rng.normal(size=(length, 2)), rng.normal(size=length), flags))
    return found


def called(*names):
    return lambda *arrays: dict(zip(names, arrays, strict=True))


def numbered(observations, actions, rewards, flags):
    columns = {f"obs_{number}": column for number, column in enumerate(observations.T)}
    columns |= {f"action_{number}": column for number, column in enumerate(actions.T)}
    return columns | {"reward": rewards, "terminated": flags}


def paired(observations, actions, rewards, flags):
    return {"pairs": np.hstack([observations, actions]), "rew_buf": rewards, "terminated_buf": flags}


UNKNOWN = called("q", "u", "gain", "over")
NAMINGS = {
    "usual": (called("obs", "action", "reward", "terminated"), {}),
    "prefixed": (called("expert_obs", "expert_actions", "expert_rewards", "expert_terminated"), {}),
    "suffixed": (called("obs_buf", "act_buf", "rew_buf", "terminated_buf"), {}),
    "numbered": (numbered, {}),
    "mapped": (UNKNOWN, {"observation": "q", "action": "u", "reward": "gain", "terminated": "over"}),
    "mapped backwards": (called("q", "state", "reward", "terminated"), {"q": "observation", "state": "action"}),
    "chosen columns": (paired, {"observation": "pairs[0:3]", "action": "pairs[3:5]"}),
}


def steps_of(*episodes):
    return [dict(zip(each, row, strict=True)) for each in episodes for row in zip(*each.values(), strict=True)]


CONTAINERS = {
    "steps.json": lambda episodes: steps_of(*episodes),
    "episodes.json": lambda episodes: episodes,
    "columns.json": lambda episodes: {name: [each[name] for each in episodes] for name in episodes[0]},
    "beside_settings.json": lambda episodes: {"obs_keys": ["x"], "action_keys": ["y"], "data": episodes},
    "under_a_key.json": lambda episodes: [{"seed": 1, "episode": steps_of(each)} for each in episodes],
    "steps.parquet": lambda episodes: steps_of(*episodes),
    "episodes.parquet": lambda episodes: episodes,
}


def as_episodes(naming):
    return [{name: array.tolist() for name, array in naming(*walk).items()} for walk in walks()]


def saved(path, episodes):
    content = CONTAINERS[path.name](episodes)
    if path.suffix == ".json":
        path.write_text(json.dumps(content))
    else:
        pq.write_table(pa.Table.from_pylist(content), path)
    return path


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("names", NAMINGS)
def test_every_naming_gives_the_same_episodes(tmp_path, names, container):
    naming, mapping = NAMINGS[names]
    found, _ = imported(saved(tmp_path / container, as_episodes(naming)), mapping=mapping)
    for episode, walk in zip(found, walks(), strict=True):
        for field, array in zip(("observation", "action", "reward", "terminated"), walk, strict=True):
            assert episode[field] == array.tolist()


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("names", ["usual", "prefixed", "suffixed", "chosen columns"])
def test_a_gap_in_a_reward_or_a_flag_is_refused_whatever_it_is_called(tmp_path, names, container):
    naming, mapping = NAMINGS[names]
    for name in list(as_episodes(naming)[0])[-2:]:
        episodes = as_episodes(naming)
        episodes[1][name][-1] = None
        refused(saved(tmp_path / container, episodes), name, mapping=mapping)


@pytest.mark.parametrize("container", ["episodes.json", "columns.json", "episodes.parquet"])
def test_unequal_episodes_with_unknown_keys_are_told_to_map_them(tmp_path, container):
    refused(saved(tmp_path / container, as_episodes(UNKNOWN)), "q (7, 3)", "--map observation=KEY")


@pytest.mark.parametrize("odd", [0, 1])
def test_files_of_which_only_some_have_a_reward_are_refused_and_the_advice_works(tmp_path, odd):
    folder = tmp_path / "demos"
    for number, walk in enumerate(walks()):
        arrays = called("obs", "action", "gain" if number == odd else "rews", "terminated")(*walk)
        npz(folder / f"{number}.npz", **arrays)
    refused(folder, "Zeros would pass for real rewards", "--map reward=KEY", "--map skip=rews")

    found, _ = imported(folder, mapping={"skip": "rews"})
    assert [len(episode["action"]) for episode in found] == list(LENGTHS)
    with dr.open(tmp_path / "out0.zarr") as store:
        assert ("action",) in store.fields
        assert ("reward",) not in store.fields

    found, _ = imported(folder / f"{odd}.npz", mapping={"reward": "gain"})
    assert [episode["reward"] for episode in found] == [walks()[odd][2].tolist()]
