import io
import json
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import zarr
from import_support import TRANSITIONS, hdf5, imported, notes, outline, refused, transitions

import diskreplay as dr
from diskreplay.formats.ingest.table import Table
from diskreplay.formats.readers import registry


@pytest.fixture
def file(tmp_path):
    return tmp_path / "demos.hdf5"


def encoded(pixels, format):
    content = io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(pixels).save(content, format)
    return content.getvalue()


class TestHdf5:
    @pytest.mark.parametrize("options", [{}, {"compression": "gzip", "chunks": (3,)}])
    def test_five_tuples(self, file, options):
        assert outline(imported(hdf5(file, transitions(), **options))[0]) == TRANSITIONS

    def test_text(self, file):
        found, _ = imported(hdf5(file, transitions(done=["False"] * 3 + ["True"], task=["é", "é", "b", "b"])))
        assert (outline(found), found[0]["info"]) == (TRANSITIONS, {"task": "é"})

    def test_episodes_by_steps(self, file):
        found, _ = imported(hdf5(file, {"obs": [[0, 1, 2], [5, 6, 7]], "act": np.ones((2, 2)), "rew": np.ones((2, 2))}))
        assert outline(found) == [([0, 1, 2], "truncated"), ([5, 6, 7], "truncated")]

    def test_d4rl(self, file):
        arrays = {"observations": [0, 1, 10, 11, 20], "actions": [0] * 5, "rewards": [1.0] * 5, "infos/qpos": range(5)}
        flags = {"terminals": [0, 0, 0, 1, 0], "timeouts": [0, 1, 0, 0, 0]}
        found, report = imported(hdf5(file, arrays | flags | {"metadata/algorithm": "SAC", "metadata/w": [0.5] * 5}))
        assert outline(found) == [([0, 1], "truncated"), ([10, 11], "terminated"), ([20], "cut")]
        assert found[1]["infos"] == {"qpos": [2, 3]}
        assert "metadata" not in found[1]
        assert "metadata/w: bookkeeping" in notes(report)
        assert "time limits" not in notes(report)

    def test_terminals_without_timeouts_may_be_time_limits(self, file):
        hdf5(file, {"observations": [0, 1, 10], "actions": [0] * 3, "rewards": [1.0] * 3, "terminals": [0, 1, 1]})
        found, report = imported(file)
        assert outline(found) == [([0, 1], "terminated"), ([10], "terminated")]
        assert "pass --done truncated" in notes(report)
        assert outline(imported(file, done="truncated")[0]) == [([0, 1], "truncated"), ([10], "truncated")]

    def test_antmaze_terminals_do_not_end_episodes(self, file):
        goal = [0, 1, 1, 1, 0, 0]
        arrays = {"observations": range(6), "actions": range(6), "rewards": goal, "terminals": goal}
        found, _ = imported(hdf5(file, arrays | {"timeouts": [0, 0, 0, 0, 1, 0]}))
        assert outline(found) == [([0, 1, 2, 3, 4], "truncated"), ([5], "cut")]
        assert found[0]["terminated"] == goal[:5]

    def test_robomimic(self, file):
        arrays = {"mask/train": np.array(["demo_10"], "S"), "mask/valid": np.array([], "S")}
        for number in (10, 2):
            demo = {"obs/pos": [number, 1, 2], "next_obs/pos": [1, 2, 3], "actions": [[0.5]] * 3, "states": [7, 8, 9]}
            demo |= {"rewards": [0.0, 1, 1], "dones": [0, 1, int(number == 10)]}
            arrays |= {f"data/demo_{number}/{name}": values for name, values in demo.items()}
        env_args = json.dumps({"env_name": "Lift", "type": 1})
        found, _ = imported(hdf5(file, arrays, {"data": {"env_args": env_args}, "data/demo_2": {"num_samples": 3}}))
        assert outline(found) == [({"pos": [2, 1, 2, 3]}, "truncated"), ({"pos": [10, 1, 2, 3]}, "terminated")]
        assert (found[0]["terminated"], found[0]["states"]) == ([False, True, False], [7, 8, 9])
        infos = [{"env_name": "Lift", "mask_train": mark, "mask_valid": False} for mark in (False, True)]
        assert [each["info"] for each in found] == infos
        with dr.open(file.parent / "out0.zarr") as store:
            assert store.attrs["env_args"] == env_args

    def test_robosuite_has_states_only(self, file):
        found, _ = imported(hdf5(file, {"data/demo_1/states": [1, 2], "data/demo_1/actions": [3, 4]}))
        assert outline(found) == [([1, 2], "truncated")]

    def test_libero_keeps_the_instruction(self, file):
        arrays = {"data/demo_0/obs/ee_pos": [1, 2], "data/demo_0/actions": [3, 4], "data/demo_0/dones": [0, 1]}
        (found,), _ = imported(hdf5(file, arrays, {"data": {"problem_info": '{"language_instruction": "open it"}'}}))
        assert found["info"] == {"language_instruction": "open it"}

    def test_maniskill_without_observations(self, file):
        arrays = {"traj_0/actions": [5, 6], "traj_0/env_states/cube": [0, 1, 2], "traj_0/truncated": [True, False]}
        with h5py.File(hdf5(file, arrays), "a") as opened:
            opened.create_group("traj_0/obs")
        file.with_suffix(".json").write_text('{"episodes": [{"episode_id": 0, "success": true}]}')
        found, _ = imported(file)
        assert outline(found) == [({"cube": [0, 1, 2]}, "truncated")]
        assert found[0]["info"] == {"success": True, "episode_id": 0}

    def test_aloha_jpegs_come_back_in_their_channel_order(self, file):
        frames = np.full((2, 16, 16, 3), [[[[200, 100, 0]]], [[[0, 50, 250]]]], np.uint8)
        padded = [np.frombuffer(encoded(frame[..., ::-1], "JPEG").ljust(2000, b"\0"), np.uint8) for frame in frames]
        arrays = {"action": [1, 2], "observations/qpos": [3, 4], "observations/images/top": padded}
        (found,), _ = imported(
            hdf5(file, arrays | {"compress_len": [[9.0, 9]]}, {"/": {"compress": True, "sim": True}})
        )
        np.testing.assert_allclose(found["observation"]["images"]["top"], frames, atol=3)
        assert (found["observation"]["qpos"], found["end"], found["info"]) == ([3, 4], "truncated", {"sim": True})

    def test_d3rlpy_1(self, file):
        arrays = {"observations": [0, 1, 10, 11], "actions": [0] * 4, "rewards": [0.0] * 4, "discrete_action": True}
        found, _ = imported(hdf5(file, arrays | {"terminals": [0.0, 0, 0, 1], "episode_terminals": [0.0, 1, 0, 1]}))
        assert outline(found) == [([0, 1], "truncated"), ([10, 11], "terminated")]

    def test_d3rlpy_2(self, file):
        arrays = {"columns": [b"observations"], "num_episodes": 11, "version": "2.1"}
        for number in range(11):
            arrays |= {f"observations_{number}_0": [number, 1], f"observations_{number}_1": [[2], [3]]}
            arrays |= {f"actions_{number}": [[1], [0]], f"rewards_{number}": [[0.5], [1]]}
            arrays[f"terminated_{number}"] = number == 2
        found, _ = imported(hdf5(file, arrays))
        ends = ["terminated" if number == 2 else "truncated" for number in range(11)]
        assert outline(found) == [(([number, 1], [[2], [3]]), end) for number, end in enumerate(ends)]
        assert found[0]["action"] == [1, 0]

    def test_an_error_names_the_episode(self, file):
        arrays = {"episode_0/obs": [0], "episode_0/act": [0], "episode_1/obs": [0] * 5, "episode_1/act": [0]}
        refused(hdf5(file, arrays), "episode_1", "lengths do not match")

    def test_no_keys(self, file):
        refused(hdf5(file, {}), "holds no arrays")

    def test_truncated(self, file):
        file.write_bytes(hdf5(file, transitions()).read_bytes()[:-10])
        refused(file, "truncated")

    def test_an_array_that_was_never_written(self, file):
        with h5py.File(file, "w") as opened:
            for name in ("obs", "act"):
                opened.create_dataset(name, (10**12, 4), "f4", chunks=(1000, 4))
        refused(file, "claims 16,000,000,000,000 bytes")

    def test_a_group_that_contains_itself(self, file):
        with h5py.File(hdf5(file, transitions()), "a") as opened:
            opened["loop"] = opened["/"]
        refused(file, "more than 16 deep")

    def test_other_files_are_not_opened(self, file):
        with h5py.File(hdf5(file, transitions(state=None)), "a") as opened:
            opened["state"] = h5py.ExternalLink(hdf5(file.with_name("other.h5"), transitions()), "state")
        refused(file, "state is kept in another file")


class TestMinari:
    @pytest.mark.parametrize("format", ["hdf5", "arrow", "parquet"])
    @pytest.mark.parametrize("jpeg", [False, True])
    def test_equals_what_minari_reads(self, tmp_path, monkeypatch, format, jpeg):
        pytest.importorskip("minari", minversion="0.5.4")  # the first that can store images as they are
        minari, spaces = pytest.importorskip("minari"), pytest.importorskip("gymnasium.spaces")
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        parts = {
            "image": spaces.Box(0, 255, (32, 32, 3), np.uint8),
            "pair": spaces.Tuple([spaces.Discrete(9), spaces.Box(-1, 1, (2, 3))]),
        }
        rng, buffers = np.random.default_rng(0), []
        for number in range(11):
            pixels = rng.integers(0, 256, (3, 32, 32, 3), np.uint8) * (number % 2)
            pair = rng.integers(9, size=3), rng.random((3, 2, 3), np.float32)
            buffers.append(
                minari.data_collector.EpisodeBuffer(
                    seed=number,
                    observations={"image": pixels, "pair": pair},
                    actions=np.array([number, 1]),
                    rewards=[1.0, 2.0],
                    terminations=[False, number == 1],
                    truncations=[False, number != 1],
                    infos={"height": np.array([[4.0], [5], [6]])},
                )
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dataset = minari.create_dataset_from_buffers(
                "walk-v0",
                buffers,
                observation_space=spaces.Dict(parts),
                action_space=spaces.Discrete(11),
                data_format=format,
                jpeg_encoding=jpeg,
            )
        found, _ = imported(tmp_path / "walk-v0")
        for number, (ours, theirs) in enumerate(zip(found, dataset, strict=True)):
            assert ours["observation"]["image"] == theirs.observations["image"].tolist()
            assert ours["observation"]["pair"] == tuple(part.tolist() for part in theirs.observations["pair"])
            assert (ours["action"], ours["reward"], ours["infos"]) == ([number, 1], [1, 2], {"height": [[5], [6]]})
            assert (ours["end"], ours["info"]) == ("terminated" if number == 1 else "truncated", {"seed": number})
        with dr.open(tmp_path / "out0.zarr") as store:
            assert json.loads(store.attrs["action_space"])["n"] == 11


class TestDiffusionPolicy:
    def make(self, path, ends):
        is_zarr_2 = zarr.__version__.startswith("2.")
        root = zarr.open_group(path, mode="w", **{} if is_zarr_2 else {"zarr_format": 2})
        create = root.create_dataset if is_zarr_2 else root.create_array
        for name, values in {"data/state": [0, 1, 10], "data/img": [4, 5, 6], "data/action": [7, 8, 9]}.items():
            create(name, data=np.array(values), chunks=(2,))
        create("meta/episode_ends", data=np.array(ends))
        return path

    @pytest.mark.parametrize("zipped", [None, "contents", "folder"])
    def test_folder_or_zip(self, tmp_path, zipped):
        path = self.make(tmp_path / "push.zarr", [2, 3])
        if zipped:
            where = (path,) if zipped == "contents" else (tmp_path, path.name)
            path = tmp_path / shutil.make_archive(path, "zip", *where)
        found, _ = imported(path)
        assert outline(found) == [
            ({"state": [0, 1], "img": [4, 5]}, "truncated"),
            ({"state": [10], "img": [6]}, "truncated"),
        ]

    def test_choosing_the_observation(self, tmp_path):
        found, _ = imported(self.make(tmp_path / "push.zarr", [3]), mapping={"observation": "state"})
        assert (found[0]["observation"], found[0]["img"]) == ([0, 1, 10], [4, 5, 6])

    def test_the_data_group_alone_does_not_join_the_episodes(self, tmp_path):
        path = self.make(tmp_path / "push.zarr", [2, 3])
        refused(path / "data", f"Import {path.resolve()}.")

    def test_ends_that_do_not_match_the_rows(self, tmp_path):
        refused(self.make(tmp_path / "push.zarr", [2, 5]), "episode_ends")

    def test_a_lost_chunk_is_not_read_as_zeros_unnoticed(self, tmp_path):
        (self.make(tmp_path / "push.zarr", [3]) / "data/action/1").unlink()
        assert "action: 1 of its 2 chunks" in notes(imported(tmp_path / "push.zarr")[1])


def parquet(path, columns):
    arrow, library = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path.parent.mkdir(parents=True, exist_ok=True)
    library.write_table(arrow.table(columns), path, row_group_size=3)
    return path


class TestParquet:
    def test_lists_structs_and_text(self, tmp_path):
        columns = {
            "obs": [{"grid": [[n, 0], [0, n]], "x": n} for n in range(4)],
            "action": [[0.5, n] for n in range(4)],
            "episode_id": ["a", "a", "b", "b"],
            "task": ["up", "up", "down", "down"],
            "tags": [[], [1], [], []],
        }
        found, report = imported(parquet(tmp_path / "a.parquet", columns))
        assert found[1]["observation"] == {"grid": [[[2, 0], [0, 2]], [[3, 0], [0, 3]]], "x": [2, 3]}
        assert (found[1]["action"], found[1]["info"]) == ([[0.5, 2], [0.5, 3]], {"task": "down"})
        assert "tags" in notes(report)

    def test_encoded_images(self, tmp_path):
        pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
        files = [encoded(image, "PNG") for image in pixels]
        columns = {"obs": [{"bytes": file, "path": ""} for file in files], "act": [0, 1], "blob": [b"a", b"bc"]}
        (found,), report = imported(parquet(tmp_path / "a.parquet", columns))
        assert found["observation"] == pixels.tolist()
        assert "blob: not numbers" in notes(report)
        assert imported(parquet(tmp_path / "a.parquet", columns | {"obs": files}))[0] == [found]
        refused(parquet(tmp_path / "a.parquet", columns | {"obs": columns["blob"]}), "obs holds bytes")

    def test_an_export_that_was_saved_again_keeps_its_images(self, tmp_path):
        library, pixels = pytest.importorskip("pyarrow.parquet"), np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3)
        with dr.open(tmp_path / "a.zarr", "a") as store:
            store.add_episode(pixels, [0, 1], terminated=True)
            path = dr.export(store, tmp_path / "a.parquet").path
        library.write_table(library.read_table(path).slice(1), path)
        assert outline(imported(path)[0]) == [(pixels[1:].tolist(), "terminated")]

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [({"reward": [1.0, 2, 3, None]}, "missing values"), ({"action": [[1], [2], [3], [4, 5]]}, "differ in length")],
    )
    def test_gaps(self, tmp_path, changes, cause):
        refused(parquet(tmp_path / "a.parquet", transitions(**changes)), cause)


def write_video(path, shades):
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=16, gop_size=4)
        for shade in shades:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), shade, np.uint8))))
        container.mux(stream.encode())


def lerobot(path, version):
    """Two episodes of three frames. Row n has the state n, a video frame of shade 40 n and a picture of shade n."""
    v3, rows = version == "v3.0", np.arange(6)
    columns = {
        "observation.state": [[float(n)] for n in rows],
        "observation.images.wrist": [
            {"bytes": encoded(np.full((2, 2, 3), n, np.uint8), "PNG"), "path": ""} for n in rows
        ],
        "action": [[0.5]] * 6,
        "next.reward": rows * 1.0,
        "next.done": rows % 3 == 2,
        "timestamp": (rows % 3 / 10).astype(np.float32),
        "episode_index": rows // 3,
    }
    name = (
        "chunk-{chunk_index:03d}/file-{file_index:03d}"
        if v3
        else "chunk-{episode_chunk:03d}/episode_{episode_index:06d}"
    )
    about = {
        "codebase_version": version,
        "fps": 10,
        "total_episodes": 2,
        "data_path": f"data/{name}.parquet",
        "video_path": f"videos/{{video_key}}/{name}.mp4",
        "features": {"observation.images.top": {"dtype": "video"}, "observation.images.wrist": {"dtype": "image"}},
    }
    listed = {"episode_index": [0, 1], "tasks": [["lift"], ["drop"]], "length": [3, 3]}
    for file, part in (
        {"file-000": rows}.items() if v3 else {"episode_000000": rows[:3], "episode_000001": rows[3:]}.items()
    ):
        parquet(
            path / f"data/chunk-000/{file}.parquet", {key: [value[n] for n in part] for key, value in columns.items()}
        )
        write_video(path / f"videos/observation.images.top/chunk-000/{file}.mp4", part * 40)
    (path / "meta").mkdir()
    (path / "meta/info.json").write_text(json.dumps(about))
    if v3:
        video = "videos/observation.images.top"
        listed |= {f"{owner}/{index}_index": [0, 0] for owner in ("data", video) for index in ("chunk", "file")}
        parquet(path / "meta/episodes/chunk-000/file-000.parquet", listed | {f"{video}/from_timestamp": [0, 0.3]})
    else:
        lines = [json.dumps({key: values[number] for key, values in listed.items()}) for number in (0, 1)]
        (path / "meta/episodes.jsonl").write_text("\n".join(lines))
    return path


class TestLeRobot:
    @pytest.mark.parametrize("version", ["v2.1", "v3.0"])
    def test_frames_line_up_with_rows(self, tmp_path, version):
        (_, second), _ = imported(lerobot(tmp_path / "robot", version))
        images = second["observation"]["images"]
        assert np.shape(images["top"]) == (3, 16, 32, 3)
        np.testing.assert_allclose(np.mean(images["top"], axis=(1, 2, 3)), [120, 160, 200], atol=5)
        assert np.mean(images["wrist"], axis=(1, 2, 3)).tolist() == second["reward"] == [3, 4, 5]
        assert (second["end"], second["info"]) == ("truncated", {"task": "drop", "episode_index": 1})

    def test_a_missing_video(self, tmp_path):
        path = lerobot(tmp_path / "robot", "v2.1")
        next(path.rglob("episode_000000.mp4")).unlink()
        refused(path, "1 of its 2 episodes", "--partial")
        assert [each["info"]["task"] for each in imported(path, partial=True)[0]] == ["drop"]
        assert len(imported(path, mapping={"skip": "observation.images.top"})[0]) == 2

    def test_paths_stay_inside_the_dataset(self, tmp_path):
        about = lerobot(tmp_path / "robot", "v2.1") / "meta/info.json"
        about.write_text(about.read_text().replace('"data/', '"../data/'))
        refused(tmp_path / "robot", "outside the dataset")


def test_the_manuals_example_of_a_new_format(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/importing.md").read_text()
    names = {"np": np, "json": json, "Table": Table}
    exec(manual.rpartition("```python")[2].partition("```")[0], names)
    monkeypatch.setattr(registry, "READERS", [SimpleNamespace(**names), *registry.READERS])
    (tmp_path / "a.jsonl").write_text('{"rollout": {"obs": [0, 1], "torque": [5]}}\n' * 2)
    assert outline(imported(tmp_path / "a.jsonl")[0]) == [([0, 1], "truncated")] * 2
