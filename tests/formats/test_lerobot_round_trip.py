"""A LeRobot dataset comes back with all that it had, and is still right after edits."""

import json

import numpy as np
import pytest
from editing_model import run
from footage import footage, numbers_in
from import_support import notes
from test_lerobot import CAMERA, av, dataset, played, pq, rows_of, write_table, write_video

import diskreplay as dr
from diskreplay.formats.readers import lerobot_beside

from lerobot_annotations import SIDE_FILES, annotate  # isort: skip


@pytest.fixture
def source(tmp_path):
    return annotate(dataset(tmp_path / "source", (6, 4, 6), tasks=[0] * 6 + [1] * 4 + [0, 0, 1, 1, 1, 1], g="2"))


@pytest.fixture
def store(source, store):
    dr.import_data(source, store)
    return store


class Exported:
    def __init__(self, store, name="exported", format="lerobot", **options):
        written = dr.export(store, store.path.parent / name, format=format, **options)
        self.root = written.path
        self.notes = "\n".join(written.notes)
        self.info = info_of(self.root)
        self.rows = table_of(self.root, "data")


def info_of(root):
    return json.loads((root / "meta/info.json").read_text())


def table_of(root, folder):
    tables = [pq.read_table(file).to_pydict() for file in sorted((root / folder).rglob("*.parquet"))]
    return {name: [value for table in tables for value in table[name]] for name in tables[0]}


def tasks_of(exported):
    tasks = pq.read_table(exported.root / "meta/tasks.parquet")["task"].to_pylist()
    return [tasks[number] for number in exported.rows["task_index"]]


def test_everything_comes_back(source, store):
    exported = Exported(store)
    right = table_of(source, "data")
    assert exported.rows.keys() == {*right, "frame_index"}
    assert {name: exported.rows[name] for name in right} == right
    for name, feature in info_of(source)["features"].items():
        if name != CAMERA:  # which the source does not describe
            assert exported.info["features"][name] == feature
    assert all(exported.info[name] == info_of(source)[name] for name in ("splits", "tools", "fps", "robot_type"))
    episodes = table_of(exported.root, "meta/episodes")
    assert (episodes["success"], episodes["key_frames"]) == ([True, False, None], [[1], [2, 3], [4]])
    assert table_of(exported.root, "scores") == table_of(source, "scores")
    assert all((exported.root / name).read_bytes() == content for name, content in SIDE_FILES.items())
    assert pq.read_table(exported.root / "meta/subtasks.parquet")["subtask"].to_pylist() == ["reach", "grasp", "lift"]
    assert not exported.notes


def test_a_second_trip_changes_nothing(store, tmp_path):
    store.trim(0, 1)
    first = Exported(store)
    with dr.open(tmp_path / "again.zarr", "a") as again:
        dr.import_data(first.root, again)
        second = Exported(again, "second")
    assert (second.rows, second.info) == (first.rows, first.info)
    assert table_of(second.root, "scores") == table_of(first.root, "scores")


def test_a_text_that_changes_has_its_own_name_at_every_step(source, store):
    assert rows_of(store.path, ("phase",)).tolist() == table_of(source, "data")["phase"]
    assert len(store.where(phase="grasp")) == 6
    assert store.episodes["operator"].tolist() == ["arm 0", "arm 1", "arm 2"]


def test_annotations_follow_a_deletion_and_a_trim(store):
    store.trim(2, 3, 4)
    store.delete([0])
    exported = Exported(store)
    rows = exported.rows
    assert "source_timestamp" not in rows and rows["timestamp"] == np.float32([0, 0.1, 0.2, 0.3, 0]).tolist()
    said = [(each["content"], each["timestamp"]) for each in rows["language_persistent"][-1]]
    assert said == [("grasp", 0), ("do it", 0)]
    assert [len(events) for events in rows["language_events"]] == [0, 0, 0, 1, 1]
    assert tasks_of(exported) == ["grasp"] * 5
    assert exported.info["splits"] == {"train": "0:1", "val": "1:2"}
    scores = {"index": [4], "episode_index": [1], "frame_index": [0], "progress": [13], "remark": ["slow"]}
    assert table_of(exported.root, "scores") == scores
    assert table_of(exported.root, "meta/episodes")["key_frames"] == [[2, 3], None]
    assert (exported.root / "README.md").exists() and not (exported.root / "notes").exists()
    assert all(name in exported.notes for name in ("notes/takes.txt", "key_frames", "language_persistent"))


def test_new_labels_are_exported(store):
    store.trim(1, 1)
    store.set_info([1], task="wipe", operator="left arm", success=True)
    store.set_info([2], task="poke", quality=0.5)
    store.set_info([0], split="val")
    exported = Exported(store)
    assert exported.info["splits"] == {"val": "0:2", "train": "2:3"}
    assert tasks_of(exported) == ["reach"] * 6 + ["poke"] * 2 + ["grasp"] * 4 + ["wipe"] * 3
    assert exported.rows["operator"][-1] == "left arm"
    episodes = table_of(exported.root, "meta/episodes")
    assert (episodes["success"], episodes["quality"]) == ([True, None, True], [None, 0.5, None])


def test_a_renamed_field_is_exported_under_its_new_name(store):
    store.rename("action_gripper", "claw")
    store.rename("observation/images/top", "observation/images/front")
    exported = Exported(store)
    assert {"claw", "observation.images.front"} <= exported.info["features"].keys()
    assert not {"action.gripper", CAMERA} & exported.info["features"].keys()
    assert "modality.json is left out" in exported.notes


def test_takes_of_ones_own_have_no_scores_and_the_usual_times(store, tmp_path):
    with dr.open(tmp_path / "takes.zarr", "a", codecs="h264") as takes:
        observation = {"state": np.zeros((2, 2)), "images": {"top": footage(0, 2)}}
        takes.add_episode(observation, np.zeros((2, 2)), truncated=True, info={"task": "wave", "split": "val"})
    dr.merge([store, takes.path], tmp_path / "all.zarr")
    exported = Exported(dr.open(tmp_path / "all.zarr"))
    assert exported.rows["timestamp"][-2:] == np.float32([0, 0.1]).tolist() and "source_timestamp" not in exported.rows
    assert exported.rows["language_persistent"][-1] == [] and tasks_of(exported)[-1] == "wave"
    assert set(table_of(exported.root, "scores")["episode_index"]) == {0, 2}


def test_thinning_keeps_the_times_of_messages(store, tmp_path):
    dr.resample(store, tmp_path / "thin.zarr", every=2, actions="first")
    exported = Exported(dr.open(tmp_path / "thin.zarr"))
    assert exported.info["fps"] == 5 and exported.rows["timestamp"][:3] == np.float32([0, 0.2, 0.4]).tolist()
    assert [each["timestamp"] for each in exported.rows["language_persistent"][0]] == np.float32(
        [0, 0.2, 0.4, 0]
    ).tolist()


def test_force_replaces_the_files_that_it_wrote_and_no_others(store):
    for _ in range(2):
        exported = Exported(store, force=True)
    (exported.root / "scores/other.parquet").write_bytes(b"made since")
    with pytest.raises(dr.AlreadyExists):
        Exported(store, force=True)


def test_side_files_stay_inside_the_dataset_and_within_the_limit(source, tmp_path):
    (tmp_path / "private.txt").write_text("not part of it")
    (source / "link.txt").symlink_to(tmp_path / "private.txt")
    (source / "large.bin").write_bytes(bytes(lerobot_beside.MOST_SIDE_BYTES + 1))
    with dr.open(tmp_path / "a.zarr", "a") as store:
        said = notes(dr.import_data(source, store))
        assert "link.txt: it is not a file inside" in said and "large.bin: a store keeps 1 MiB" in said
        origin = store.attrs["lerobot"]
        assert origin["files"].keys() == SIDE_FILES.keys()
        store.update_attrs({"lerobot": origin | {"files": {"../README.md": "", str(tmp_path / "README.md"): ""}}})
        Exported(store)
    assert not list(tmp_path.glob("README.md"))


def test_rows_with_irregular_times_keep_their_own_frames(tmp_path):
    root = dataset(tmp_path / "robot", (12,))
    rows = table_of(root, "data")
    write_table(root / "data/0.parquet", rows | {"timestamp": np.float32(rows["timestamp"]) * 0.9})
    dr.import_data(root, tmp_path / "a.zarr")
    assert numbers_in(rows_of(tmp_path / "a.zarr")).tolist() == list(range(12))


def test_colour_that_only_the_container_states_counts_though_the_first_frame_is_black(tmp_path):
    root = dataset(tmp_path / "robot", (5,))
    images = np.zeros_like(footage(0, 5))
    images[1:] = 200, 40, 20
    write_video(tmp_path / "plain.mp4", images)
    with av.open(str(tmp_path / "plain.mp4")) as plain, av.open(str(root / f"videos/{CAMERA}.mp4"), "w") as tagged:
        stream = tagged.add_stream_from_template(plain.streams.video[0], opaque=True)
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = context.color_range = 1
        for packet in plain.demux():
            if packet.dts is not None:
                packet.stream = stream
                tagged.mux(packet)
    dr.import_data(root, tmp_path / "a.zarr")
    np.testing.assert_array_equal(rows_of(tmp_path / "a.zarr"), played(root / f"videos/{CAMERA}.mp4"))


class TestVersion2:
    def test_each_episode_has_its_own_files_and_comes_back(self, store, tmp_path):
        store.trim(2, 1)  # it now starts between two key frames
        run("export", store.path, tmp_path / "v2", "--format", "lerobot-v2")
        info = info_of(tmp_path / "v2")
        assert (info["codebase_version"], info["total_videos"]) == ("v2.1", 3)
        video = tmp_path / "v2" / info["video_path"].format(episode_chunk=0, video_key=CAMERA, episode_index=2)
        assert numbers_in(played(video)).tolist() == [11, 12, 13, 14, 15]
        with dr.open(tmp_path / "again.zarr", "a") as again:
            dr.import_data(tmp_path / "v2", again)
            assert Exported(again, "second").rows == Exported(store).rows
        np.testing.assert_array_equal(rows_of(again.path), rows_of(store.path))

    def test_modality_follows_the_names(self, tmp_path):
        with dr.open(tmp_path / "a.zarr", "a", codecs="h264") as store:
            store.add_episode(
                {"state": np.zeros((3, 5)), "images": {"top": footage(0, 3)}}, np.zeros((3, 2)), done=True
            )
            store.update_attrs({"fps": 10})
            assert "There is no meta/modality.json" in Exported(store, "unnamed", "lerobot-v2").notes
            joints = ["left_elbow", "left_wrist", "left_gripper", "right_elbow", "right_gripper.pos"]
            store.update_attrs({"names": {"observation/state": joints, "action": ["pan", "gripper"]}})
            modality = json.loads((Exported(store, "named", "lerobot-v2").root / "meta/modality.json").read_text())
        ranges = {
            kind: {name: (own["start"], own["end"]) for name, own in modality[kind].items()}
            for kind in ("state", "action")
        }
        assert ranges == {
            "state": {"left_arm": (0, 2), "left_gripper": (2, 3), "right_arm": (3, 4), "right_gripper": (4, 5)},
            "action": {"single_arm": (0, 1), "gripper": (1, 2)},
        }
        assert modality["video"] == {"top": {"original_key": CAMERA}}
