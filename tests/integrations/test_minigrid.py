"""The real MiniGrid, whose observation has a mission in words, through the recorders and Minari."""

import string

import numpy as np
import pytest

import diskreplay as dr

gym = pytest.importorskip("gymnasium")
minari = pytest.importorskip("minari")
pytest.importorskip("minigrid")

from diskreplay.integrations.gymnasium import Record, RecordVector  # noqa: E402

ENVS = ["MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToObj-v0"]


def play(env):
    """Return each episode's observations."""
    episodes = []
    for seed in range(5):
        observations = [env.reset(seed=seed)[0]]
        ended = False
        while not ended:
            observation, _, terminated, truncated, _ = env.step(len(observations) % 4)
            observations.append(observation)
            ended = terminated or truncated
        episodes.append({name: np.array([each[name] for each in observations]) for name in observations[0]})
    assert len({episode["mission"][0] for episode in episodes}) > 1
    return episodes


def assert_same(got, expected):
    assert len(got) == len(expected)
    for one, other in zip(got, expected, strict=True):
        assert one.keys() == other.keys()
        assert all(np.array_equal(one[name], other[name]) for name in other)


def observations_in(path):
    with dr.open(path) as store:
        return [store.episode(position)["observation"] for position in range(store.num_episodes)]


@pytest.mark.parametrize("name", ENVS)
def test_a_recording_goes_to_minari_with_its_missions(tmp_path, name):
    with dr.open(tmp_path / "grid.zarr", "a") as store:
        episodes = play(Record(gym.make(name, max_episode_steps=6), store))
    assert_same(observations_in(store.path), episodes)

    dr.export(store.path, tmp_path / "grid-v0", format="minari")
    dataset = minari.MinariDataset(tmp_path / "grid-v0" / "data")
    assert_same([episode.observations for episode in dataset], episodes)
    assert all(episode["mission"][0] in dataset.observation_space["mission"] for episode in episodes)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_what_minari_collected_is_imported_with_its_missions(tmp_path, monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make(ENVS[0], max_episode_steps=6)
    words = gym.spaces.Text(99, charset=string.ascii_lowercase + " ")
    space = gym.spaces.Dict({**env.observation_space, "mission": words})
    collector = minari.DataCollector(env, observation_space=space, data_format=data_format)
    episodes = play(collector)
    collector.create_dataset("grid-v0")

    dr.import_data(tmp_path / "grid-v0", tmp_path / "grid.zarr")
    assert_same(observations_in(tmp_path / "grid.zarr"), episodes)
    mission = episodes[1]["mission"][0]
    batch = dr.Sampler(dr.open(tmp_path / "grid.zarr").where(mission=mission), 8).sample()
    assert set(batch["next_observation"]["mission"]) == {mission}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_env_keeps_each_mission_with_its_episode(store, mode):
    makers = [lambda: gym.make(ENVS[0], max_episode_steps=3)] * 2
    envs = RecordVector(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), store)
    missions = set(envs.reset(seed=0)[0]["mission"])
    for _ in range(11):
        missions.update(envs.step(np.zeros(2, int))[0]["mission"])
    stored = [set(store.episode(position)["observation"]["mission"]) for position in range(store.num_episodes)]
    assert all(len(own) == 1 for own in stored) and set().union(*stored) == missions and len(missions) > 2
