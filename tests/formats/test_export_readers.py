"""What each format's own reader, or the plain library, finds in an export."""

import warnings
import zipfile

import gymnasium as gym
import h5py
import minari
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import zarr
from editing_model import one_kind_is_quick
from export_support import TRANSITIONS, add, add_every_end, contents, export, reimport
from minari.data_collector import EpisodeBuffer
from minari.serialization import serialize_space

import diskreplay as dr
from diskreplay.formats.writers import job

ALL_STEPS = [0, 1, 10, 20, 21, 22, 30, 40, 41, 50, 51]


@pytest.fixture(params=[1, 350, 1 << 20], ids="{}-byte blocks".format)
def store(request, make_store, monkeypatch):
    monkeypatch.setattr(job, "BLOCK_BYTES", request.param)
    return add_every_end(make_store())


@pytest.fixture
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def triples(observations, following, terminated):
    return list(zip(np.ravel(observations), np.ravel(following), np.ravel(terminated), strict=True))


@one_kind_is_quick
def test_npz_holds_only_true_transitions(store, tmp_path):
    done = dr.export(store, tmp_path / "out.npz")
    with np.load(done.path) as file:
        assert triples(file["state"], file["next_state"], file["done"]) == TRANSITIONS
        assert np.array_equal(file["action"], file["state"] + 0.5)
        assert np.array_equal(file["reward"], file["state"][:, 0] * 2)
        assert file["state"][file["truncated"], 0].tolist() == [1, 21, 51]
        assert all(file[name].dtype != object for name in file.files)
    assert (done.format, done.steps, done.episodes) == ("npz", 9, 5)
    assert any("2 episodes stopped with no final observation" in note for note in done.notes)
    with zipfile.ZipFile(done.path) as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize(("format", "load"), [("npz-d4rl", np.load), ("d4rl", h5py.File)])
@one_kind_is_quick
def test_d4rl_flags_every_end_and_invents_no_next_observation(format, load, store, tmp_path):
    with load(export(store, tmp_path, format).path) as file:
        observations = file["observations"][:][:, 0]
        assert observations.tolist() == ALL_STEPS
        assert observations[file["terminals"][:]].tolist() == [10, 41]
        assert observations[file["timeouts"][:]].tolist() == [1, 22, 30, 51]
        assert "next_observations" not in file
    with load(export(store.select([0, 1]), tmp_path, format, force=True).path) as file:
        assert triples(file["observations"], file["next_observations"], file["terminals"]) == TRANSITIONS[:3]


@one_kind_is_quick
def test_npz_episodes_has_a_file_for_each_episode(store, tmp_path):
    files = [np.load(file) for file in sorted(export(store, tmp_path, "npz-episodes").path.glob("*.npz"))]
    observations = [[0, 1, 2], [10, 11], [20, 21, 22], [30], [40, 41], [50, 51, 52]]
    assert [file["observation"].ravel().tolist() for file in files] == observations
    assert [len(file["action"]) for file in files] == [2, 1, 3, 1, 2, 2]
    assert [file["terminated"][-1] for file in files] == [False, True, False, False, True, False]
    assert all(file["truncated"].sum() + file["terminated"].sum() == 1 for file in files)


@one_kind_is_quick
def test_minari_loads_only_true_transitions(store, minari_root):
    done = dr.export(store, minari_root / "lab" / "ends-v2", format="minari")
    dataset = minari.load_dataset("lab/ends-v2")
    assert (dataset.total_steps, dataset.total_episodes) == (done.steps, done.episodes) == (9, 5)
    found = [triples(e.observations[:-1], e.observations[1:], e.terminations) for e in dataset]
    assert [step for episode in found for step in episode] == TRANSITIONS
    assert [episode.truncations.tolist() for episode in dataset] == [[0, 1], [0], [0, 1], [0, 0], [0, 1]]
    assert dataset.filter_episodes(lambda episode: episode.terminations[-1]).total_steps == 3
    assert next(dataset.storage.get_episode_metadata([0]))["task"] == "open"
    assert list(minari.list_local_datasets()) == [dataset.spec.dataset_id] == ["lab/ends-v2"]


def test_minari_images_are_exact_and_inferred_spaces_hold_the_data(make_store, minari_root):
    pytest.importorskip("minari", minversion="0.5.4")  # earlier ones take every image for JPEG
    store, rng = make_store(), np.random.default_rng(0)
    pixels = rng.integers(0, 256, (4, 32, 32, 3), np.uint8)
    observation = {"pixels": pixels, "arm": (rng.random((4, 2)), rng.random((4, 3)) < 0.5)}
    store.add_episode(observation=observation, action=[0, 3, 1], reward=[1, 2, 3], log_prob=[-1.0, -2.0, -3.0])
    dr.export(store, minari_root / "pixels-v0", format="minari")
    dataset = minari.load_dataset("pixels-v0")
    seen = dataset[0].observations
    assert np.array_equal(seen["pixels"], pixels)
    assert dataset[0].infos["log_prob"].tolist() == [0, -1, -2, -3]
    assert dataset.action_space == gym.spaces.Discrete(4)
    assert {"pixels": seen["pixels"][0], "arm": (seen["arm"][0][0], seen["arm"][1][0])} in dataset.observation_space


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_comes_back_with_its_environment(minari_root, tmp_path):
    env, buffers = gym.make("CartPole-v1", max_episode_steps=12), []
    for seed in range(4):
        first, steps, actions = env.reset(seed=seed)[0], [], []
        while not steps or not any(steps[-1][2:]):
            actions.append(seed * len(steps) % 2)
            steps.append(env.step(actions[-1])[:4])
        following, rewards, terminations, truncations = map(np.array, zip(*steps, strict=True))
        observations = np.vstack([first, following])
        buffers.append(EpisodeBuffer(None, seed, None, observations, actions, rewards, terminations, truncations))
    original = minari.create_dataset_from_buffers("cartpole-v0", buffers, env=env)
    with reimport(minari_root / "cartpole-v0") as store:
        done = dr.export(store, minari_root / "again-v0", format="minari")
    again = minari.load_dataset("again-v0")
    assert not done.notes
    assert again.observation_space == original.observation_space
    assert again.recover_environment().spec.max_episode_steps == 12
    for ours, theirs in zip(again, original, strict=True):
        for name in ("observations", "actions", "rewards", "terminations"):
            assert np.array_equal(getattr(ours, name), getattr(theirs, name))
    assert minari.combine_datasets([original, again], "both-v0").total_steps == 2 * original.total_steps


def test_minari_infos_have_a_row_for_the_reset_and_are_nested_once(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "BLOCK_BYTES", 1)
    with dr.open(tmp_path / "store.zarr", "a") as store:
        add(store, [0, 1, 2, 3], "terminated", infos={"success": [False, False, True]}, cost=[4, 5, 6])
        add(store, [7, 8, 9], final=False, infos={"success": [False, True, False]}, cost=[1, 2, 3])
        path = export(store, tmp_path, "minari").path
        with reimport(path) as back:
            assert contents(back) == contents(store)
    found = [{name: rows.tolist() for name, rows in each.infos.items()} for each in minari.MinariDataset(path / "data")]
    assert found == [
        {"success": [False, False, False, True], "cost": [0, 4, 5, 6]},
        {"success": [False, False, True], "cost": [0, 1, 2]},
    ]


def test_minari_infos_stay_nested_where_names_would_clash(tmp_path):
    with dr.open(tmp_path / "store.zarr", "a") as store:
        add(store, [0, 1], infos={"cost": {"left": [1]}}, cost=[2])
        infos = minari.MinariDataset(export(store, tmp_path, "minari").path / "data")[0].infos
    assert (infos["infos"]["cost"]["left"].tolist(), infos["cost"].tolist()) == ([0, 1], [0, 2])


@one_kind_is_quick
def test_a_recorded_space_that_no_longer_fits_is_not_used(make_store, tmp_path):
    store = make_store()
    add(store, [0, 1, 2])
    space = serialize_space(gym.spaces.Box(-9, 9, (1,)))
    store.update_attrs({"observation_space": serialize_space(gym.spaces.Box(0, 1, (5,))), "action_space": space})
    done = export(store, tmp_path, "minari")
    dataset = minari.MinariDataset(done.path / "data")
    assert dataset.observation_space.shape == (1,)
    assert dataset.action_space == gym.spaces.Box(-9, 9, (1,))
    assert any("observation space does not fit" in note for note in done.notes)


@one_kind_is_quick
def test_robomimic_layout(store, tmp_path):
    with h5py.File(export(store, tmp_path, "robomimic").path) as file:
        demos = [file[f"data/demo_{number}"] for number in range(len(file["data"]))]
        assert np.concatenate([demo["obs/flat"] for demo in demos]).ravel().tolist() == ALL_STEPS
        assert [demo.attrs["num_samples"] for demo in demos] == [2, 1, 3, 1, 2, 2]
        assert [demo["dones"][-1] for demo in demos] == [0, 1, 0, 0, 1, 0]
        assert file["data"].attrs["total"] == 11
        assert file["mask/expert"][:].tolist() == [b"demo_0"]
        assert not any("next_obs" in demo for demo in demos)


def test_robomimic_masks_survive_and_follow_the_new_numbers(tmp_path):
    with h5py.File(tmp_path / "lift.hdf5", "w") as file:
        for number in range(4):
            file[f"data/demo_{number}/obs/arm"] = np.full((2, 1), float(number))
            file[f"data/demo_{number}/actions"] = np.zeros((2, 1))
        file["mask/train"] = np.array([b"demo_0", b"demo_2", b"demo_3"])
        file["mask/valid"] = np.array([b"demo_1"])

    def masks(view):
        with h5py.File(export(view, tmp_path, "robomimic", force=True).path) as file:
            arms = {name.encode(): demo["obs/arm"][0, 0] for name, demo in file["data"].items()}
            return {name: [arms[demo] for demo in file["mask"][name]] for name in ("train", "valid")}

    with reimport(tmp_path / "lift.hdf5") as store:
        assert masks(store) == {"train": [0, 2, 3], "valid": [1]}
        assert masks(store.select([2, 3])) == {"train": [2, 3], "valid": []}


def test_robomimic_own_loader(make_store, tmp_path):
    datasets = pytest.importorskip("robomimic.utils.dataset")
    from robomimic.utils import obs_utils

    store = make_store()
    for first, expert in ((0, True), (10, False)):
        observation = {"arm": {"angle": np.arange(first, first + 3.0)}}
        store.add_episode(observation=observation, action=[1, 0], reward=[0, 1], terminated=True, expert=expert)
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": ["arm_angle"]}})
    path = export(store, tmp_path, "robomimic").path
    keys = ["actions", "rewards", "dones"]
    steps = datasets.SequenceDataset(str(path), ["arm_angle"], keys, filter_by_attribute="online", load_next_obs=True)
    found = [(s["obs"]["arm_angle"].item(), s["next_obs"]["arm_angle"].item()) for s in (steps[0], steps[1])]
    assert (len(steps), found) == (2, [(10, 11), (11, 12)])
    assert steps[1]["actions"].shape == (1, 1)


@one_kind_is_quick
def test_diffusion_policy_is_zarr_2_with_episode_ends(store, tmp_path):
    done = dr.export(store, tmp_path / "out.zarr")
    assert (done.path / ".zgroup").exists()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        root = zarr.open_group(done.path, mode="r")
        assert set(root.group_keys()) == {"data", "meta"}
        assert set(root["data"].array_keys()) == {"state", "action", "reward", "terminated"}
    assert root["data/state"][:].ravel().tolist() == ALL_STEPS
    assert root["meta/episode_ends"][:].tolist() == [2, 3, 6, 7, 9, 11]
    assert any("final observations" in note for note in done.notes)


def test_diffusion_policy_images_span_chunks(make_store, tmp_path):
    store, frames = make_store(), np.random.default_rng(0).integers(0, 256, (203, 96, 96, 3), np.uint8)
    store.add_episode(observation=frames, action=np.zeros((203, 2)))
    images = zarr.open_array(export(store, tmp_path, "diffusion-policy").path / "data" / "img", mode="r")
    assert images.nchunks > 1
    assert np.array_equal(images[:], frames)


@one_kind_is_quick
def test_parquet_has_a_row_for_each_step(store, tmp_path):
    table = pd.read_parquet(dr.export(store, tmp_path / "out.parquet").path)
    assert np.concatenate(table["observation"]).tolist() == ALL_STEPS
    assert table["episode"].tolist() == [0, 0, 1, 2, 2, 2, 3, 4, 4, 5, 5]
    assert table["step"].tolist() == [0, 1, 0, 0, 1, 2, 0, 0, 1, 0, 1]
    assert table["expert"].tolist() == table["task"].notna().tolist() == [True] * 2 + [False] * 9
    assert (table["task"][1], table["seed"][1]) == ("open", 3)
    known = table[table["next_observation"].notna()]
    observations = (np.stack(known[name]) for name in ("observation", "next_observation"))
    assert triples(*observations, known["terminated"]) == TRANSITIONS


def test_parquet_images_are_raw_bytes(make_store, tmp_path):
    store, frames = make_store(), np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3)
    store.add_episode(observation={"front": frames}, action=[0, 1])
    table = pq.read_table(export(store, tmp_path, "parquet").path)
    assert table["next_observation.front"].to_pylist() == [frame.tobytes() for frame in frames[1:]]


@pytest.mark.parametrize("final", [True, False])
@pytest.mark.slow
def test_hugging_face_datasets_opens_parquet_with_images(tmp_path, final):
    datasets = pytest.importorskip("datasets")
    frames = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)
    steps = len(frames) - final
    with dr.open(tmp_path / "store.zarr", "a") as store:
        observation = {"front": frames, "arm": np.ones((3, 2, 2), np.float16)}
        store.add_episode(observation=observation, action=np.arange(steps), truncated=True, info={"task": "lift"})
        path = export(store, tmp_path, "parquet").path
    table = datasets.Dataset.from_parquet(str(path), cache_dir=str(tmp_path / "cache"))
    assert [row["observation.front"] for row in table] == [frame.tobytes() for frame in frames[:steps]]
    assert (table[-1]["next_observation.front"] is not None) == final
    assert (table[1]["observation.arm"], table[1]["task"]) == ([[1, 1], [1, 1]], "lift")
