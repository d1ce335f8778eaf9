"""Cameras on their way in from LeRobot and other datasets, and out to LeRobot and .mp4.

LeRobot itself is not needed here. test_lerobot_itself.py checks the same things against it.
"""

import io
import json
import shutil

import numpy as np
import pytest
from editing_model import run
from footage import SHAPE, film, footage, numbers_in, stored_frames
from import_support import hdf5, notes, refused

import diskreplay as dr
from diskreplay.formats.arrays import mp4_frames
from diskreplay.formats.writers.lerobot import layouts
from diskreplay.storage.codecs.encoded import Encoded

av = pytest.importorskip("av")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
Image = pytest.importorskip("PIL.Image")

CAMERA = "observation.images.top"
FIELD = "observation/images/top"
KEY = ("observation", "images", "top")
SQUARE = (64, 64, 3)
"""The smallest that AV1 holds without padding."""


def write_video(path, images, codec="libx264", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        options = {"g": "4", "bf": "0", "sc_threshold": "0"} | options
        stream = container.add_stream(codec, rate=10, width=images.shape[2], height=images.shape[1], options=options)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())


def played(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def dataset(root, lengths=(5, 6), *, frames=None, camera=CAMERA, columns=None, tasks=None, **video_options):
    """A v3 dataset whose row n has the state, the action and the image n. Its episodes share one video."""
    shutil.rmtree(root, ignore_errors=True)
    stops = np.cumsum(lengths)
    rows = np.arange(stops[-1])
    episode = np.repeat(np.arange(len(lengths)), lengths)
    vectors = pa.array(np.stack([rows, rows], 1).tolist(), pa.list_(pa.float32()))
    task_index = np.zeros_like(rows) if tasks is None else np.array(tasks)
    data = dict.fromkeys(columns or ("observation.state", "action"), vectors)
    described = {name: {"dtype": "float32", "shape": [2], "names": {"motors": ["pan", "lift"]}} for name in data}
    data |= {"timestamp": np.float32((rows - (stops - lengths)[episode]) / 10), "episode_index": episode}
    write_table(root / "data/0.parquet", data | {"index": rows, "task_index": task_index})
    write_video(root / f"videos/{camera}.mp4", footage(0, frames or len(rows)), **video_options)
    texts = ["reach", "grasp"]
    write_table(root / "meta/tasks.parquet", {"task_index": [0, 1], "__index_level_0__": texts})
    listed = {"episode_index": range(len(lengths)), "length": lengths}
    listed["tasks"] = [[texts[task] for task in np.unique(task_index[episode == n])] for n in range(len(lengths))]
    listed |= {f"videos/{camera}/from_timestamp": (stops - lengths) / 10, f"videos/{camera}/to_timestamp": stops / 10}
    write_table(root / "meta/episodes/chunk-000/file-000.parquet", listed)
    info = {"codebase_version": "v3.0", "fps": 10, "robot_type": "arm", "total_episodes": len(lengths)}
    info |= {"data_path": "data/0.parquet", "video_path": "videos/{video_key}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info | {"features": described | {camera: {"dtype": "video"}}}))
    return root


def rows_of(path, key=KEY):
    """A field's row for each step."""
    with dr.open(path) as store:
        blocks = list(store.blocks([key]))
    return np.concatenate([b.data[key][b.observation_rows if key[0] == "observation" else ...] for b in blocks])


def codec_of(path, name=FIELD):
    return dr.describe(path)["fields"][name]["codec"]


@pytest.fixture(autouse=True)
def jpeg_library(request):
    if "jpeg" in f"{request.node.name} {getattr(request.node, 'callspec', '')}":
        pytest.importorskip("simplejpeg")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.zarr"


class TestImport:
    @pytest.mark.parametrize("held_bytes", [1 << 20, 100])
    def test_packets_are_kept_though_an_episode_starts_between_key_frames(self, tmp_path, out, held_bytes, monkeypatch):
        monkeypatch.setattr(mp4_frames, "_HELD_BYTES", held_bytes)
        root = dataset(tmp_path / "robot")
        dr.import_data(root, out)
        assert codec_of(out) == "h264"
        np.testing.assert_array_equal(rows_of(out), played(root / f"videos/{CAMERA}.mp4"))
        names = dict.fromkeys(["observation/state", "action"], ["pan", "lift"])  # noqa: RUF024
        assert {"fps": 10, "robot_type": "arm", "names": names}.items() <= dr.open(out).attrs.items()

    def test_one_frame_is_decoded_however_many_are_kept(self, tmp_path, out, monkeypatch):
        decoded = []
        decode_into = Encoded.decode_into
        monkeypatch.setattr(Encoded, "decode_into", lambda e, *a: decoded.append(len(e)) or decode_into(e, *a))
        dr.import_data(dataset(tmp_path / "robot", [9] * 5), out)
        assert decoded == [1]

    @pytest.mark.parametrize(
        ("options", "name", "cause"),
        [
            ({"g": "40"}, "a.zarr", "more than 32 frames apart"),
            ({"bf": "2", "b_strategy": "0"}, "a.zarr", "B-frames"),
            ({"codec": "mpeg4", "sc_threshold": "1000000000"}, "a.zarr", "mpeg4"),
            ({}, "a.h5", "HDF5"),
        ],
    )
    def test_what_cannot_be_kept_is_decoded_and_the_cost_is_said(self, tmp_path, options, name, cause):
        root = dataset(tmp_path / "robot", (37, 4), **options)
        said = notes(dr.import_data(root, tmp_path / name))
        assert cause in said and "a frame takes 4.6 kB in place of" in said
        np.testing.assert_array_equal(rows_of(tmp_path / name), played(root / f"videos/{CAMERA}.mp4"))

    @pytest.mark.parametrize(
        ("options", "codecs"),
        [
            (["--compress"], ("zstd", "lz4")),
            (["--codec", "raw"], ("raw",)),
            (["--codec", f"{FIELD}=jpeg:80"], ("jpeg:80",)),
            (["--codec", "h264", "--compress"], ("h264",)),
            (["--dtype", f"{FIELD}=int16"], ("raw",)),
        ],
    )
    def test_the_users_choice_wins(self, tmp_path, out, options, codecs):
        assert "is decoded" not in run("import", dataset(tmp_path / "robot"), out, *options)
        assert codec_of(out) in codecs
        assert numbers_in(rows_of(out)).tolist() == list(range(11))

    def test_a_failed_import_leaves_the_stores_codecs(self, tmp_path, out):
        dr.import_data(dataset(tmp_path / "robot"), out)
        with pytest.raises(dr.InvalidInput):
            dr.import_data(dataset(tmp_path / "robot", (5, 7), frames=11), out, codecs="jpeg")
        assert (dr.open(out).codecs, len(dr.open(out))) == (None, 11)

    def test_a_store_passes_its_packets_on(self, tmp_path, out):
        dr.import_data(dataset(tmp_path / "robot"), out)
        dr.import_data(out, tmp_path / "b.zarr")
        assert stored_frames(dr.open(tmp_path / "b.zarr"), FIELD) == stored_frames(dr.open(out), FIELD)

    def test_a_dataset_that_has_grown_adds_only_its_new_episodes(self, tmp_path, out):
        lengths = [(4, 4), (4, 4, 3), (4, 4, 3)]
        assert [dr.import_data(dataset(tmp_path / "robot", each), out).episodes for each in lengths] == [2, 1, 0]
        assert numbers_in(rows_of(out)).tolist() == list(range(11))
        assert dr.import_data(tmp_path / "robot", out, again=True).episodes == 3

    def test_the_same_motions_with_other_footage_are_new_episodes(self, tmp_path, out):
        dr.import_data(root := dataset(tmp_path / "robot"), out)
        write_video(root / f"videos/{CAMERA}.mp4", footage(100, 111))
        assert dr.import_data(root, out).episodes == 2

    def test_cameras_are_observations_whatever_their_names(self, tmp_path, out):
        dr.import_data(dataset(tmp_path / "robot", camera="wrist_image", columns=["state", "actions"]), out)
        assert set(dr.open(out).episode(0)["observation"]) == {"state", "wrist_image"}

    def test_an_action_beside_its_parts(self, tmp_path, out):
        dr.import_data(dataset(tmp_path / "r", columns=["observation.state", "action", "action.joint_position"]), out)
        assert {("action",), ("action_joint_position",)} <= set(dr.open(out).fields)

    def test_a_task_that_changes_within_an_episode(self, tmp_path, out):
        dr.import_data(dataset(tmp_path / "robot", (2, 3), tasks=[1, 1, 0, 0, 1]), out)
        for store in (out, there_and_back(out, tmp_path)[2]):
            assert rows_of(store, ("step_task",)).tolist() == ["grasp", "grasp", "reach", "reach", "grasp"]
            assert dr.open(store).episode_info(1)["task"] == "reach"

    def test_frames_that_are_missing(self, tmp_path):
        refused(dataset(tmp_path / "robot", frames=10), "episode 1", "no frame for 1 of its 6 rows", partial=True)
        (tmp_path / f"robot/videos/{CAMERA}.mp4").unlink()
        refused(tmp_path / "robot", "episode 0", f"{CAMERA}.mp4")

    def test_times_that_end_at_the_last_frame(self, tmp_path, out):
        root = dataset(tmp_path / "robot")
        file = root / "meta/episodes/chunk-000/file-000.parquet"
        listed = pq.read_table(file).to_pydict() | {f"videos/{CAMERA}/to_timestamp": [0.4, 1.0]}
        write_table(file, listed | {f"videos/{CAMERA}/from_timestamp": [0, 0.4]})
        refused(root, "episode 0", "5 rows, and 4 frames")
        write_table(file, listed)
        assert dr.import_data(root, out).steps == 11

    @pytest.mark.parametrize("frames", [3, 6])
    def test_a_frame_count_that_disagrees(self, tmp_path, out, frames):
        root = dataset(tmp_path / "robot")
        file = root / "meta/episodes/chunk-000/file-000.parquet"
        write_table(file, pq.read_table(file).to_pydict() | {f"videos/{CAMERA}/to_timestamp": [frames / 10, 1.1]})
        advice = refused(root, "episode 0", f"5 rows, and {frames} frames")
        assert ("--partial" in advice) == (frames == 6)
        dr.import_data(root, out, partial=True, mapping={} if frames == 6 else {"skip": CAMERA})
        assert len(dr.open(out)) == 11

    def test_a_damaged_packet_is_named_when_it_is_decoded(self, tmp_path, out):
        root = dataset(tmp_path / "robot")
        file = root / f"videos/{CAMERA}.mp4"
        with av.open(str(file)) as container:
            content = bytes(list(container.demux(video=0))[8])
        file.write_bytes(file.read_bytes().replace(content, content[:5] + b"\xff" * (len(content) - 5)))
        refused(root, "episode 1", dry_run=True)
        refused(root, "episode 1", compress=True)
        dr.import_data(root, out)
        with pytest.raises(dr.DiskReplayError, match="episode"):
            dr.open(out).episode(1)


def test_alohas_jpeg_files_are_kept(tmp_path, out):
    def jpeg(image):
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    originals = [jpeg(image * np.uint8([1, 1, 0])) for image in footage(0, 3)]
    padded = [np.frombuffer(file.ljust(4000, b"\0"), np.uint8) for file in originals]
    arrays = {"action": [1, 2, 3], "observations/qpos": [3, 4, 5], "observations/images/top": padded}
    dr.import_data(hdf5(tmp_path / "episode_0.hdf5", arrays, {"/": {"compress": True, "sim": True}}), out)
    assert stored_frames(dr.open(out), FIELD)[:3] == [(file,) for file in originals]
    np.testing.assert_array_equal(rows_of(out), [np.array(Image.open(io.BytesIO(f)))[..., ::-1] for f in originals])


def there_and_back(source, tmp_path, **options):
    """Return the export's notes, its description and the store that importing it makes."""
    written = dr.export(source, tmp_path / "lerobot", format="lerobot", **options)
    dr.import_data(written.path, tmp_path / "back.zarr")
    return "\n".join(written.notes), json.loads((written.path / "meta/info.json").read_text()), tmp_path / "back.zarr"


class TestExport:
    @pytest.mark.parametrize(
        ("codec", "shape", "dtype", "codec_back"),
        [
            ("h264", SHAPE, "video", "h264"),
            ("av1", SQUARE, "video", "av1"),
            ("h264", (33, 47, 3), "image", "raw"),
            ("jpeg", SHAPE, "image", "jpeg"),
            ("zstd", SHAPE, "image", "raw"),
        ],
    )
    def test_no_pixel_changes(self, tmp_path, out, codec, shape, dtype, codec_back):
        with dr.open(out, "a", codecs=codec) as store:
            film(store, 0, 6, shape, info={"task": "lift", "seed": 4})
            film(store, 10, 15, shape, info={"task": "drop", "seed": 5})
        said, info, back = there_and_back(out, tmp_path, fps=30)
        assert info["features"]["observation.image"]["dtype"] == dtype
        assert ("PNG" in said) == (codec_back == "raw")
        assert "final observations" in said
        assert codec_of(back, "observation/image") == codec_back
        np.testing.assert_array_equal(rows_of(back, ("observation", "image")), rows_of(out, ("observation",)))
        info = {"task": "drop", "seed": 5, "episode_index": 1, "source_file": "lerobot"}
        assert dr.open(back).episode_info(1) == info

    def test_an_episode_that_starts_between_key_frames_stays_a_video(self, tmp_path, out):
        dr.import_data(dataset(tmp_path / "robot"), out)
        _, info, back = there_and_back(out, tmp_path, episode=1)
        assert (info["features"][CAMERA]["dtype"], info["fps"], info["robot_type"]) == ("video", 10, "arm")
        assert info["features"]["action"]["names"] == {"motors": ["pan", "lift"]}
        np.testing.assert_array_equal(rows_of(back), rows_of(out)[5:])

    def test_many_files(self, tmp_path, out, monkeypatch):
        monkeypatch.setattr(layouts, "VIDEO_FILE_MB", 0)
        monkeypatch.setattr(layouts, "FILES_IN_CHUNK", 2)
        monkeypatch.setattr(layouts, "DATA_FILE_MB", 0)
        dr.import_data(dataset(tmp_path / "robot", (5, 2, 3)), out)
        back = there_and_back(out, tmp_path)[2]
        assert len(list(tmp_path.glob("lerobot/**/chunk-001/file-000.*"))) == 3
        np.testing.assert_array_equal(rows_of(back), rows_of(out))

    def test_values_ends_and_statistics(self, tmp_path, out):
        rng = np.random.default_rng(0)
        with dr.open(out, "a") as store:
            for steps, end in ((40, "terminated"), (3, "truncated")):
                arrays = rng.random((steps, 2, 3)), 1e6 + rng.random((steps, 2)), rng.random(steps)
                store.add_episode(*arrays, index=np.arange(steps), timestamp=np.ones(steps), **{end: True})
        said, _, back = there_and_back(out, tmp_path, fps=12.5)
        assert "source_timestamp" in said and "source_index" in said
        assert dr.open(back).episodes["end"].tolist() == ["terminated", "truncated"]
        assert dr.open(back).attrs["fps"] == 12.5
        np.testing.assert_array_equal(rows_of(back, ("observation", "state")), rows_of(out, ("observation",)))
        np.testing.assert_array_equal(rows_of(back, ("reward",)), rows_of(out, ("reward",)))
        actions = rows_of(out, ("action",))
        found = json.loads((tmp_path / "lerobot/meta/stats.json").read_text())["action"]
        right = {name: getattr(actions, name)(axis=0) for name in ("min", "max", "mean", "std")}
        for name, values in (right | {"q10": np.quantile(actions, 0.1, axis=0), "count": [43]}).items():
            np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-8)

    def test_depth_keeps_its_levels_and_its_scale(self, tmp_path, out):
        depth = np.random.default_rng(0).integers(4096, size=(5, 32, 40, 1), dtype=np.uint16)
        scale = {"depth_unit": "mm", "depth_min": 0.1, "depth_max": 4.0, "shift": 3.5, "use_log": True}
        with dr.open(out, "a") as store:
            store.add_episode({"depth": depth}, np.arange(5), truncated=True)
            store.update_attrs({"depth": {"observation/depth": scale}})
        _, info, back = there_and_back(out, tmp_path, fps=30)
        assert info["features"]["observation.depth"]["info"]["video.pix_fmt"] == "gray12le"
        np.testing.assert_array_equal(rows_of(back, ("observation", "depth")), depth)
        assert dr.open(back).attrs["depth"] == {"observation/depth": scale}

    def test_force_replaces_only_an_export_that_has_not_grown(self, tmp_path, out):
        dr.import_data(dataset(tmp_path / "robot"), out)
        for _ in range(2):
            dr.export(out, tmp_path / "lerobot", format="lerobot", force=True)
        info = tmp_path / "lerobot/meta/info.json"
        info.write_text(json.dumps(json.loads(info.read_text()) | {"total_episodes": 3}))
        for name in ("lerobot", "robot"):
            with pytest.raises(dr.AlreadyExists):
                dr.export(out, tmp_path / name, format="lerobot", force=True)


class TestMp4:
    @pytest.mark.parametrize("codec", ["h264", "jpeg", "raw"])
    def test_an_episode_with_its_final_observation(self, tmp_path, out, codec):
        with dr.open(out, "a", codecs=codec) as store:
            film(store, 0, 5)
            film(store, 10, 17)
        said = run("export", out, tmp_path / "a.mp4", "--episode", "1")
        assert numbers_in(played(tmp_path / "a.mp4")).tolist() == list(range(10, 17))
        assert ("encoded as H.264" in said) == (codec != "h264")
        if codec == "h264":
            np.testing.assert_array_equal(played(tmp_path / "a.mp4"), dr.open(out).episode(1)["observation"])

    def test_frames_that_only_lead_up_to_an_episode_are_not_shown(self, tmp_path, out):
        dr.import_data(dataset(tmp_path / "robot"), out)
        dr.export(out, tmp_path / "a.mp4", episode=1)
        assert numbers_in(played(tmp_path / "a.mp4")).tolist() == list(range(5, 11))

    @pytest.mark.parametrize(
        ("options", "cause"),
        [({}, "--episode"), ({"episode": 0, "camera": "action"}, FIELD), ({"episode": 0, "fps": 0}, "frame rate")],
    )
    def test_refusals(self, tmp_path, out, options, cause):
        dr.import_data(dataset(tmp_path / "robot"), out)
        with pytest.raises(dr.InvalidInput, match=cause):
            dr.export(out, tmp_path / "a.mp4", **options)
        assert not (tmp_path / "a.mp4").exists()


def test_a_real_dataset_keeps_its_size_and_its_packets(real, tmp_path, out):
    def size(folder):
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    def packets(root):
        with av.open(str(next(root.rglob("*.mp4")))) as container:
            return [(bytes(packet), packet.is_keyframe) for packet in container.demux(video=0)]

    source = real / "lerobot_v3_camera"
    dr.import_data(source, out)
    assert rows_of(out, ("action",)).sum(dtype=np.float64) == pytest.approx(4302.356607)
    assert size(out) < 1.1 * size(source)
    assert packets(dr.export(out, tmp_path / "lerobot", format="lerobot").path) == packets(source)


def test_parts_of_an_observation_come_back_whatever_they_are_called(tmp_path):
    observation = {name: np.arange(6.0).reshape(3, 2) + shift for shift, name in enumerate(["s", "t", "next"])}
    with dr.open(tmp_path / "out.zarr", "a") as store:
        store.add_episode(observation, np.ones((3, 2)), truncated=True)
        store.update_attrs({"fps": 10})
        dr.export(store, tmp_path / "dataset", format="lerobot")
    with dr.open(tmp_path / "back.zarr", "a") as back:
        dr.import_data(tmp_path / "dataset", back)
        np.testing.assert_equal(back.episode(0)["observation"], observation)


@pytest.mark.parametrize("format", ["lerobot", "lerobot-v2"])
def test_a_store_with_no_rate_is_refused_until_it_has_one(tmp_path, out, format):
    with dr.open(out, "a") as store:
        store.add_episode(np.zeros((3, 2)), np.ones((2, 2)), truncated=True)
        with pytest.raises(dr.InvalidInput, match=r"--fps.*update_attrs"):
            dr.export(store, tmp_path / "dataset", format=format)
        assert [path.name for path in tmp_path.iterdir()] == [out.name]
        dr.export(store, tmp_path / "given", format=format, fps=15)
        store.update_attrs({"fps": 50})
        dr.export(store, tmp_path / "stated", format=format)
    for name, fps in ("given", 15), ("stated", 50):
        assert json.loads((tmp_path / name / "meta/info.json").read_text())["fps"] == fps


@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_a_video_plays_through_an_episode_that_was_trimmed_between_key_frames(tmp_path, codec):
    with dr.open(tmp_path / "a.zarr", "a", codecs=codec) as store:
        film(store, 0, 6, (64, 64, 3))
        film(store, 10, 17, (64, 64, 3))
        store.trim(1, 1, 6)
        dr.export(store, tmp_path / "exported", format="lerobot", fps=30)
        stored = np.concatenate([store.episode(position)["observation"][:5] for position in range(2)])
    (video,) = (tmp_path / "exported").rglob("*.mp4")
    with av.open(str(video)) as container:
        played = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    np.testing.assert_array_equal(played, stored)
