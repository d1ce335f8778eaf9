"""Buffers and datasets that other libraries' own code wrote.

Step t of env e has the observation [e, t] and the action and reward t, and every fourth step ends an episode.
"""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from import_support import episodes, imported, notes, refused

import diskreplay as dr

HERE = Path(__file__).parent


def step(env, t):
    return np.float32([env, t]), t, float(t), np.float32([env, t + 1]), t % 4 == 3


def check(found, steps, envs=1):
    """The store has exactly these steps of each env, in order, and ends where the envs did."""
    runs = [[t for t in steps if t // 4 == episode] for episode in sorted({t // 4 for t in steps})]
    right = [
        ([[env, t] for t in [*run, run[-1] + 1]], run, run, "terminated" if run[-1] % 4 == 3 else "cut")
        for env in range(envs)
        for run in runs
    ]
    assert [(e["observation"], np.ravel(e["action"]).tolist(), e["reward"], e["end"]) for e in found] == right


def copied(source, folder):
    return Path((shutil.copytree if source.is_dir() else shutil.copy)(source, folder / source.name))


@pytest.mark.parametrize(
    ("added", "options", "kept"),
    [
        (5, {}, range(5)),
        (10, {}, range(3, 10)),
        (10, {"optimize_memory_usage": True, "handle_timeout_termination": False}, range(4, 10)),
    ],
)
def test_stable_baselines3(added, options, kept, tmp_path):
    common = pytest.importorskip("stable_baselines3.common")
    spaces = pytest.importorskip("gymnasium").spaces
    buffer = common.buffers.ReplayBuffer(14, spaces.Box(0, 99, (2,)), spaces.Discrete(99), "cpu", 2, **options)
    for t in range(added):
        state, action, reward, following, done = map(np.array, zip(step(0, t), step(1, t), strict=True))
        buffer.add(state, following, action, reward, done, [{}, {}])
    common.save_util.save_to_pkl(tmp_path / "replay_buffer.pkl", buffer)
    found, _ = imported(tmp_path / "replay_buffer.pkl", allow_pickle=True)
    if options:  # The row after an episode's end holds the next episode's first observation.
        assert [episode["action"] for episode in found] == [[4, 5, 6, 7], [8, 9]] * 2
        assert found[1]["observation"] == [[0, 8], [0, 9], [0, 10]]
    else:
        check(found, kept, envs=2)
    dr.import_data(buffer, tmp_path / "live.zarr")
    assert episodes(tmp_path / "live.zarr") == found


@pytest.mark.parametrize("bound", [0.4, 1, 2])
@pytest.mark.parametrize("is_scaled", [True, False])
def test_stable_baselines3_actions_get_the_environments_units(bound, is_scaled, tmp_path):
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    box = pytest.importorskip("gymnasium").spaces.Box
    buffer = buffers.ReplayBuffer(9, box(0, 99, (2,)), box(-bound, bound, (1,)), "cpu")
    taken = np.linspace(-0.9, 0.9, 4) * bound
    for t, action in enumerate(taken / bound if is_scaled else taken):
        buffer.add(step(0, t)[0], step(0, t)[3], np.array([action]), 0, t == 3, [{}])
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(buffer))
    (found,), _ = imported(tmp_path / "a.pkl", allow_pickle=True)
    assert np.ravel(found["action"]) == pytest.approx(taken, abs=1e-6)


def test_a_lerobot_v1_camera_is_not_taken_for_its_timestamps(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    frames = [{"path": "videos/top.mp4", "timestamp": t / 50} for t in range(3)]
    table = arrow.table({"observation.images.top": frames, "observation.state": [1, 2, 3], "action": [0] * 3})
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    (found,), report = imported(tmp_path / "a.parquet")
    assert found["observation"] == {"state": [1, 2, 3]}
    assert "observation.images.top: its frames are in videos" in notes(report)


@pytest.mark.parametrize(("name", "kept", "envs"), [("wrapped", range(4, 10), 1), ("vector", range(6), 2)])
def test_tianshou(name, kept, envs, tmp_path):
    check(imported(copied(HERE / f"saved/tianshou_{name}.pkl.gz", tmp_path), allow_pickle=True)[0], kept, envs)


@pytest.mark.parametrize(("added", "kept"), [(5, range(5)), (10, range(3, 10))])
def test_cpprb(added, kept, tmp_path):
    fields = {"obs": {"shape": 2}, "act": {}, "rew": {}, "next_obs": {"shape": 2}, "done": {}}
    buffer = pytest.importorskip("cpprb").ReplayBuffer(7, fields)
    for t in range(added):
        buffer.add(**dict(zip(fields, step(0, t), strict=True)))
    buffer.save_transitions(str(tmp_path / "a.npz"))
    refused(tmp_path / "a.npz", "--allow-pickle")
    check(imported(tmp_path / "a.npz", allow_pickle=True)[0], kept)


@pytest.mark.parametrize(("added", "envs", "kept"), [(5, 1, range(5)), (10, 1, range(3, 10)), (10, 2, range(3, 10))])
def test_torchrl(added, envs, kept, tmp_path):
    data = pytest.importorskip("torchrl.data")
    tensordict = pytest.importorskip("tensordict")
    kind = data.TensorDictReplayBuffer if envs == 1 else data.ReplayBuffer
    buffer = kind(storage=data.LazyTensorStorage(7 * envs, ndim=min(envs, 2)))
    for t in range(added):
        state, action, reward, following, done = map(np.array, zip(*(step(e, t) for e in range(envs)), strict=True))
        after = {"observation": following, "reward": reward[:, None], "done": done[:, None]}
        after |= {"terminated": done[:, None]}
        steps = tensordict.TensorDict({"observation": state, "action": action, "next": after}, [envs])
        buffer.extend(steps.unsqueeze(1) if envs > 1 else steps)
    buffer.dumps(tmp_path / "buffer")
    check(imported(tmp_path / "buffer")[0], kept, envs)
    dr.import_data(buffer, tmp_path / "live.zarr")
    check(episodes(tmp_path / "live.zarr"), kept, envs)


class TestPyTorch:
    @pytest.fixture
    def tensors(self):
        torch = pytest.importorskip("torch")
        columns = zip(*(step(0, t) for t in range(6)), strict=True)
        names = ("states", "actions", "rewards", "next_states", "dones")
        tensors = {name: torch.tensor(np.array(column)) for name, column in zip(names, columns, strict=True)}
        tensors["states"] = tensors["states"].T.contiguous().T.requires_grad_()
        tensors["rewards"] = tensors["rewards"].bfloat16()
        return tensors

    @pytest.mark.parametrize("allow_pickle", [False, True])
    def test_tensors_need_no_flag(self, tensors, allow_pickle, tmp_path):
        pytest.importorskip("torch").save(tensors, tmp_path / "a.pt")
        check(imported(tmp_path / "a.pt", allow_pickle=allow_pickle)[0], range(6))

    def test_other_objects_need_the_flag(self, tensors, tmp_path):
        pytest.importorskip("torch").save(tensors | {"dones": tensors["dones"].numpy()}, tmp_path / "a.pt")
        refused(tmp_path / "a.pt", "--allow-pickle")
        check(imported(tmp_path / "a.pt", allow_pickle=True)[0], range(6))

    def test_tensors_in_a_plain_pickle(self, tensors, tmp_path):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(tensors))
        check(imported(tmp_path / "a.pkl", allow_pickle=True)[0], range(6))


def test_rllib(tmp_path):
    pytest.importorskip("lz4")
    check(imported(copied(HERE / "saved/rllib_plain.json", tmp_path))[0], range(4), envs=2)
    compressed = copied(HERE / "saved/rllib_compressed.json", tmp_path)
    refused(compressed, "--allow-pickle")
    check(imported(compressed, allow_pickle=True)[0], range(4), envs=2)


@pytest.mark.parametrize("rows", ["steps", "episodes"])
def test_hugging_face_datasets(rows, tmp_path):
    datasets = pytest.importorskip("datasets")
    names = ("obs", "action", "reward", "next_obs", "done")
    table = [dict(zip(names, step(0, t), strict=True)) for t in range(6)]
    if rows == "episodes":
        table = [{name: [each[name] for each in run] for name in names} for run in (table[:4], table[4:])]
    dataset = datasets.Dataset.from_list(table)
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in ("a.parquet", "saved"):
        found, _ = imported(tmp_path / source)
        if rows == "episodes":  # An episode that a file lists has ended, whether or not a flag says why.
            assert found[1]["end"] == "truncated"
            found[1]["end"] = "cut"
        check(found, range(6))
    assert found[0]["info"] == {"split": "train"}


class TestRlds:
    @pytest.fixture
    def folder(self, tmp_path):
        pytest.importorskip("google.protobuf")
        pytest.importorskip("google_crc32c")
        return copied(HERE / "tfds/drawers", tmp_path)

    def test_values_are_those_that_tfds_reads(self, folder, tmp_path):
        report = dr.import_data(folder, tmp_path / "a.zarr")
        assert "objects" in notes(report)
        with dr.open(tmp_path / "a.zarr") as store, np.load(HERE / "tfds/as_tfds_reads_it.npz") as right:
            assert store.episodes["end"].tolist() == ["terminated", "truncated", "terminated", "terminated"]
            assert [store.episode_info(number)["split"] for number in range(4)] == ["train"] * 3 + ["val"]
            assert store.episode_info(2)["language_instruction"] == "öffne drawer 2"
            assert store.episode(1)["step_language_instruction"].tolist() == ["öffne drawer 1"] * 2
            assert dr.describe(store)["fields"]["observation/image"]["codec"] == "jpeg"
            assert store.episode_info(2)["file_path"] == "run/2.npy"
            found = [store.episode(number) for number in range(4)]
            for name in set(right) - {"discount", "is_first", "is_last", "is_terminal"}:
                group, _, key = name.partition("/")
                values = np.concatenate([episode[group][key] if key else episode[group] for episode in found])
                assert values.dtype == right[name].dtype, name
                # TensorFlow decodes JPEG with a faster and less exact transform.
                tolerance = 6 if key == "image" else 1e-7 if key == "force" else 0
                np.testing.assert_allclose(values.astype(float), right[name], 0, tolerance, err_msg=name)

    def test_a_missing_shard(self, folder):
        next(folder.glob("*/*-val.*")).unlink()
        refused(folder, "drawers-val", "--partial")
        assert len(imported(folder, partial=True)[0]) == 3

    @pytest.mark.parametrize("damage", ["checksum", "cut short"])
    def test_a_damaged_shard(self, folder, damage):
        shard = next(folder.glob("*/*-train.*"))
        content = shard.read_bytes()
        shard.write_bytes(content[:-9] + (b"123456789" if damage == "checksum" else b""))
        refused(folder, shard.name, damage)


def test_real_pickled_trajectories(real, tmp_path):
    report = dr.import_data(real / "hopper_paths.pkl", tmp_path / "a.zarr", allow_pickle=True)
    assert (report.steps, report.episodes, report.reward_sum) == pytest.approx((2000, 2, 7435.025987))


def test_real_rlds(real, tmp_path):
    pytest.importorskip("google_crc32c")
    dr.import_data(real / "rlds_bridge", tmp_path / "a.zarr")
    with dr.open(tmp_path / "a.zarr") as store:
        assert (len(store), store.num_episodes, store.episode_info(49)["split"]) == (500, 50, "val")
        actions = [block.data["action",].sum(dtype=np.float64) for block in store.blocks()]
        assert sum(actions) == pytest.approx(358.383715)
        assert store.episode_info(0)["language_instruction"] == "put cup from counter or drying rack into sink"
