"""LeRobot writes what we import, and reads what we export. `make lerobot` installs it and runs these."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from footage import film, footage
from lerobot_annotations import annotate

import diskreplay as dr

PYTHON = os.environ.get("DISKREPLAY_LEROBOT_PYTHON")
PYTHON_V2 = os.environ.get("DISKREPLAY_LEROBOT_V2_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="DISKREPLAY_LEROBOT_PYTHON does not name a Python with LeRobot")


@pytest.fixture(scope="module")
def lerobot(tmp_path_factory):
    yield from serving(PYTHON, tmp_path_factory)


@pytest.fixture(scope="module")
def lerobot_v2(tmp_path_factory):
    if not PYTHON_V2:
        pytest.skip("DISKREPLAY_LEROBOT_V2_PYTHON does not name a Python with LeRobot 0.3.3")
    yield from serving(PYTHON_V2, tmp_path_factory)


def serving(python, tmp_path_factory):
    """Call a function of lerobot_peer.py. LeRobot is slow to import, so one process serves all the tests."""
    script = Path(__file__).parents[1] / "support/lerobot_peer.py"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path_factory.mktemp("cache"))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([python, "-I", script], env=environment, text=True, **pipes) as process:

        def call(function, **arguments):
            print(json.dumps([function, arguments], default=str), file=process.stdin, flush=True)
            answer = next((line for line in process.stdout if line.startswith("answer ")), None)
            assert answer, "LeRobot failed; see its output"
            return json.loads(answer.removeprefix("answer "))

        yield call


@pytest.fixture
def read(lerobot, tmp_path):
    def read(root, every=1):
        metadata = lerobot("read", root=root, out=tmp_path / "items.npz", every=every)
        with np.load(tmp_path / "items.npz") as items:
            return dict(items), metadata

    return read


def steps_of(store, *key):
    """A field's row for each step, with an image's channels first, as LeRobot has them."""
    blocks = store.blocks([key])
    rows = np.concatenate([b.data[key][b.observation_rows if key[0] == "observation" else ...] for b in blocks])
    return rows.transpose(0, 3, 1, 2) if rows.ndim == 4 else rows


def assert_same_pixels(found, right):
    """LeRobot gives images that are not from a video as floats."""
    np.testing.assert_array_equal(found if found.dtype == np.uint8 else np.rint(found * 255), right)


@pytest.mark.parametrize("codec", ["libsvtav1", "h264"])
def test_a_recording_survives_the_trip(lerobot, read, tmp_path, codec):
    root = tmp_path / "recorded"
    lerobot("record", root=root, codec=codec, lengths=[5])
    assert dr.import_data(root, tmp_path / "a.zarr").episodes == 1
    lerobot("record", root=root, codec=codec, lengths=[4, 3], resume=True)
    assert dr.import_data(root, tmp_path / "a.zarr").episodes == 2
    right, right_metadata = read(root)

    with dr.open(tmp_path / "a.zarr") as store:
        assert dr.describe(store)["fields"]["observation/images/top"]["codec"] == codec.removeprefix("libsvt")
        for camera in ("top", "wrist"):
            assert_same_pixels(right[f"observation.images.{camera}"], steps_of(store, "observation", "images", camera))
        assert steps_of(store, "step_task").tolist() == right["task"].tolist()
        scale = store.attrs["depth"]["observation/depth"]
        low, high = (scale[name] + scale["shift"] for name in ("depth_min", "depth_max"))
        metres = low * (high / low) ** (steps_of(store, "observation", "depth") / 4095) - scale["shift"]
        np.testing.assert_allclose(1000 * metres, right["observation.depth"], rtol=0, atol=0.51)
        dr.export(store, tmp_path / "exported", format="lerobot")

    found, metadata = read(tmp_path / "exported")
    del right["task_index"]  # LeRobot numbers an episode's tasks in the order of a set. Their text is compared.
    for name, values in right.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name, strict=True)
    assert (metadata["fps"], metadata["robot_type"], metadata["names"]["action"]) == (10, "arm", ["pan", "lift"])
    for name in ("min", "max", "mean", "std", "count"):
        np.testing.assert_allclose(metadata["stats"]["action"][name], right_metadata["stats"]["action"][name], 1e-4)
    for camera in ("observation.images.top", "observation.depth"):
        np.testing.assert_allclose(metadata["stats"][camera]["mean"], right_metadata["stats"][camera]["mean"], 0.1)


@pytest.mark.parametrize("codec", ["h264", "av1", "jpeg", "raw"])
def test_our_own_recordings(read, tmp_path, codec):
    """The second episode is trimmed, so that it starts between two key frames."""
    with dr.open(tmp_path / "a.zarr", "a", codecs=codec) as store:
        film(store, 0, 6, (64, 64, 3), info={"task": "lift"}, note=list("abcde"))
        film(store, 10, 17, (64, 64, 3), info={"task": "drop"})
        store.trim(1, 1, 6)
        said = dr.export(store, tmp_path / "exported", format="lerobot", fps=30).notes
        assert any("PNG" in note for note in said) == (codec == "raw")
        found, _ = read(tmp_path / "exported")
        assert_same_pixels(found["observation.image"], steps_of(store, "observation"))
    assert found["action"].tolist() == [0, 1, 2, 3, 4, 11, 12, 13, 14, 15]
    assert found["task"].tolist() == ["lift"] * 5 + ["drop"] * 5
    assert found["note"].tolist() == list("abcde") + [""] * 5


def test_a_real_dataset_survives_the_trip(real, read, tmp_path):
    dr.import_data(real / "lerobot_v3_camera", tmp_path / "a.zarr")
    dr.export(tmp_path / "a.zarr", tmp_path / "exported", format="lerobot")
    right, right_metadata = read(real / "lerobot_v3_camera", every=13)  # row 221 is the second episode's first
    found, metadata = read(tmp_path / "exported", every=13)
    assert found.keys() == right.keys()
    for name, values in right.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name, strict=True)
    assert metadata["names"]["action"] == right_metadata["names"]["action"]
    np.testing.assert_allclose(metadata["stats"]["action"]["mean"], right_metadata["stats"]["action"]["mean"], 0, 1e-5)


@pytest.fixture(scope="module")
def annotated(lerobot, tmp_path_factory):
    """Under pandas 3, LeRobot cannot join a column of two axes, even one of its own."""
    root = tmp_path_factory.mktemp("annotated") / "dataset"
    lerobot("record", root=root, codec="libsvtav1", lengths=[6, 5, 7], without=["observation.points"])
    return annotate(root)


def test_an_annotated_dataset_comes_back_and_joins_its_source(lerobot, read, annotated, tmp_path):
    dr.import_data(annotated, tmp_path / "a.zarr")
    exported = dr.export(tmp_path / "a.zarr", tmp_path / "exported", format="lerobot").path
    right, _ = read(annotated)
    assert lerobot("scores", root=exported) == lerobot("scores", root=annotated)
    lerobot("join", roots=[str(annotated), str(exported)], out=tmp_path / "joined")
    del right["task_index"]
    for root, rows in (exported, slice(None)), (tmp_path / "joined", slice(18, None)):
        found, _ = read(root)
        for name in right.keys() - (set() if root == exported else {"index", "episode_index"}):
            np.testing.assert_array_equal(found[name][rows], right[name], err_msg=name)


def test_an_edited_dataset_still_loads_and_joins_its_source(lerobot, read, annotated, tmp_path):
    dr.import_data(annotated, tmp_path / "a.zarr")
    with dr.open(tmp_path / "a.zarr", "a") as store:
        store.trim(2, 3, 6)
        store.delete([0])
        exported = dr.export(store, tmp_path / "exported", format="lerobot").path
    kept = [6, 7, 8, 9, 10, 14, 15, 16]
    right, _ = read(annotated)
    lerobot("join", roots=[str(exported), str(annotated)], out=tmp_path / "joined")
    for root in exported, tmp_path / "joined":
        found, _ = read(root)
        for name in "observation.images.top", "observation.depth", "action", "task", "phase", "language_events":
            np.testing.assert_array_equal(found[name][: len(kept)], right[name][kept], err_msg=name)
    assert lerobot("scores", root=exported)["progress"] == [14, 15, 16]


@pytest.mark.parametrize("codec", ["av1", "h264", "jpeg"])
def test_the_release_that_has_v2_reads_it(lerobot_v2, annotated, tmp_path, codec):
    """The last episode is trimmed, so that it starts between two key frames."""
    dr.import_data(annotated, tmp_path / "a.zarr", codecs={"observation/images/top": codec})
    with dr.open(tmp_path / "a.zarr", "a") as store:
        store.trim(2, 3)
        dr.export(store, tmp_path / "exported", format="lerobot-v2")
        said = lerobot_v2("read_v2", root=tmp_path / "exported", out=tmp_path / "items.npz")
        found = np.load(tmp_path / "items.npz")
        for camera in "top", "wrist":
            assert_same_pixels(found[f"observation.images.{camera}"], steps_of(store, "observation", "images", camera))
        np.testing.assert_array_equal(found["action"], steps_of(store, "action"))
        np.testing.assert_allclose(said["mean"], store.stats("action")["mean"], 1e-5)
        assert found["task"].tolist() == steps_of(store, "step_task").tolist()
    assert said["fps"] == 10 and 100 <= found["observation.depth"].min() < found["observation.depth"].max() <= 9005


def export_and_link(source, folder, **options):
    roots = {"exported": folder / "exported", "linked": folder / "linked"}
    for name, root in roots.items():
        dr.export(source, root, format="lerobot", link=name == "linked", **options)
    return roots


def test_a_linked_recording_gives_the_items_of_its_export(lerobot, annotated, tmp_path):
    dr.import_data(annotated, tmp_path / "a.zarr")
    roots = export_and_link(tmp_path / "a.zarr", tmp_path)
    deltas = {"action": [0, 1, 9], "observation.images.top": [0], "observation.images.wrist": [-1, 0], "next.done": [2]}
    assert lerobot("compare", **roots) == 18
    assert lerobot("compare", **roots, deltas=deltas, episodes=[2, 0], return_uint8=True) == 13
    assert lerobot("compare", **roots, deltas={"observation.depth": [-2, 0]}, depth_output_unit="m") == 18


@pytest.mark.parametrize("codec", ["h264", "jpeg", "raw"])
def test_our_own_linked_recordings(lerobot, tmp_path, codec):
    with dr.open(tmp_path / "a.zarr", "a", codecs=codec) as store:
        film(store, 0, 6, (64, 64, 3), info={"task": "lift", "split": "train"}, note=list("abcde"))
        film(store, 10, 17, (64, 64, 3), info={"task": "drop", "split": "val"}, reward=np.arange(6.0))
        film(store, 20, 24, (64, 64, 3), info={"task": "lift", "split": "train"}, force=np.ones((3, 1), np.int16))
        store.trim(1, 1, 6)
        roots = export_and_link(store, tmp_path, fps=30)
    deltas = {"observation.image": [-1, 0], "action": [0, 1], "next.done": [0, 1], "force": [0]}
    assert lerobot("compare", **roots, deltas=deltas, return_uint8=True) == lerobot("compare", **roots) == 13


def test_a_stale_link_is_refused_and_one_to_a_tag_lasts(lerobot, tmp_path):
    path = tmp_path / "a.zarr"
    with dr.open(path, "a", codecs="h264") as store:
        film(store, 0, 6, (64, 64, 3))
        film(store, 10, 14, (64, 64, 3))
        store.update_attrs({"fps": 30})
        store.tag("v1")
        dr.export(store, tmp_path / "live", format="lerobot", link=True)
        roots = export_and_link(dr.open(path, at="v1"), tmp_path)
        assert lerobot("refusal", root=tmp_path / "live") is None
        store.trim(0, 1, 4)
    assert "has changed since" in lerobot("refusal", root=tmp_path / "live")
    assert lerobot("compare", **roots) == 8
    assert "video_decoder_cache_size" in lerobot("refusal", root=roots["linked"], video_decoder_cache_size=4)
    path.rename(tmp_path / "moved.zarr")
    assert "did not open" in lerobot("refusal", root=roots["linked"])


def test_act_trains_from_a_linked_store(tmp_path):
    rng = np.random.default_rng(0)
    with dr.open(tmp_path / "a.zarr", "a", codecs="h264") as store:
        observation = {"state": rng.random((13, 2), np.float32), "images": {"top": footage(0, 13, (64, 64, 3))}}
        store.add_episode(observation, rng.random((12, 2), np.float32), info={"task": "lift"})
        dr.export(store, tmp_path / "linked", format="lerobot", link=True, fps=30)
    policy = {"type": "act", "device": "cpu", "push_to_hub": "false", "pretrained_backbone_weights": "null"}
    policy |= {"chunk_size": 4, "n_action_steps": 4, "dim_model": 32, "dim_feedforward": 32}
    options = {f"policy.{name}": value for name, value in policy.items()}
    options |= {"dataset.repo_id": "any/name", "dataset.root": tmp_path / "linked", "output_dir": tmp_path / "out"}
    options |= {"steps": 2, "batch_size": 2, "num_workers": 1}
    command = [PYTHON, "-m", "diskreplay.integrations.lerobot", *(f"--{name}={own}" for name, own in options.items())]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}, check=True)
    assert (tmp_path / "out/checkpoints/last/pretrained_model/model.safetensors").exists()
