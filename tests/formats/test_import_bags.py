import json
import re
import shlex
import shutil
import sqlite3
import struct
import subprocess
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rosbags")
from bag_writers import KINDS, MILLISECOND, START, encoded, writing
from editing_model import invoke
from pages import ROOT

import diskreplay as dr

SAVED = Path(__file__).with_name("bags")
CAMERA = "/wrist/image_raw/compressed"
ARM = {"observation/state": "/joint_states.position", "observation/wrist": CAMERA, "action": "/gripper_command"}
PLAIN = {"observation": "/x", "action": "/x"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frame(time):
    return encoded(np.full((16, 24, 3), (time // 50 * 5 % 256, 90, 200), np.uint8))


def arm(name="take", kind="mcap", milliseconds=1000, silent=(), joints=("elbow", "wrist")):
    """Joints at 100 Hz in changing order, a late camera at 20 Hz and commands at 50 Hz. Values tell their times."""
    with writing(Path(name), kind) as bag:
        bag.add("/task", 0, "std_msgs/String", data="fold")
        for time in range(0, milliseconds, 10):
            if time not in silent:
                listed = joints[:: -1 if time % 20 else 1]
                bag.joints("/joint_states", time + 3, {each: time + 0.5 * (each == "wrist") for each in listed}, 1)
            if time % 20 == 0:
                bag.number("/gripper_command", time + 5, time)
            if time % 50 == 40:
                bag.compressed(CAMERA, time - 40, frame(time - 40), delay=46)
    return bag.path


def imported(path, mapping, store="store.zarr", **options):
    report = dr.import_data(path, store, mapping=mapping, **options)
    return dr.open(store), report


def rows(store, name):
    return np.concatenate([np.asarray(piece.data[tuple(name.split("/"))])[: len(piece)] for piece in pieces(store)])


def pieces(store):
    return [piece for block in store.blocks(encoded=True) for piece in block.pieces()]


@pytest.mark.parametrize("writer", KINDS)
def test_each_tick_has_the_latest_values_by_their_stamps(writer):
    store, report = imported(arm(kind=writer), ARM | {"task": "/task"}, clock=CAMERA, tolerance=0.05)
    ticks = np.arange(50, 1000, 50)
    assert store.episodes["length"].tolist() == [19] and store.episodes["task"].tolist() == ["fold"]
    np.testing.assert_array_equal(rows(store, "observation/state"), (ticks - 10)[:, None] + [0, 0.5])
    np.testing.assert_array_equal(rows(store, "action"), (ticks - 5) // 20 * 20)
    np.testing.assert_array_equal(rows(store, "time_ns"), START + ticks * MILLISECOND)
    np.testing.assert_array_equal(rows(store, "source_time_ns/joint_states"), START + (ticks - 7) * MILLISECOND)
    files = pieces(store)[0].data["observation", "wrist"].frames
    assert [file for (file,) in files[:19]] == [frame(tick) for tick in ticks]
    assert store.attrs["fps"] == 20 and store.attrs["names"] == {"observation/state": ["elbow", "wrist"]}
    assert any(line.startswith("/joint_states: 81 of 100 messages dropped") for line in report.skipped)
    assert "there is no reward; it reads as zero" in report.assumed
    assert dr.Sampler(store, 4).sample()["observation"]["wrist"].shape == (4, 16, 24, 3)


@pytest.mark.parametrize(
    ("times", "rewards"),
    [
        (range(0, 1000, 100), [1] * 10),
        (range(0, 1000, 500), [1, 0, 0, 0, 0, 1, 0, 0, 0, 0]),
        (range(0, 901, 25), [1] + [4] * 9),
        ([930], [0] * 9 + [1]),
    ],
    ids=["each step", "rarer", "more often", "only after the last step"],
)
def test_each_reward_and_flag_counts_once(times, rewards):
    with writing(Path("take"), "mcap") as bag:
        for time in range(0, 1000, 5):
            if time % 100 == 0:
                bag.number("/x", time, time)
            if time in times:
                bag.number("/reward", time, 1)
            if time in (250, 600):
                bag.add("/ended", time, "std_msgs/Bool", data=time == 250)
    store, report = imported(bag.path, PLAIN | {"reward": "/reward", "terminated": "/ended"})
    assert rows(store, "reward").tolist() == rewards
    assert np.flatnonzero(store.episode(0)["terminated"]).tolist() == [3]
    assert any(line.startswith(f"/reward: 0 of {len(times)} messages dropped") for line in report.skipped)


@pytest.mark.parametrize("name", ["bz2.bag", "lz4.bag", "killed.bag.active"])
def test_bags_that_ros_itself_wrote(name):
    mapping = {"observation/state": "/joint_states.position", "observation/cam": "/cam/image_raw", "action": "/command"}
    if name.endswith("active"):
        with pytest.raises(dr.InvalidInput, match=r"cut off or damaged after 60 messages.*--partial"):
            imported(SAVED / name, mapping)
    store, _ = imported(SAVED / name, mapping, partial=True)
    steps = np.arange(20)
    np.testing.assert_array_equal(rows(store, "observation/state"), steps[:, None] + [0, 0.5])
    np.testing.assert_array_equal(rows(store, "action"), -steps[:, None])
    assert rows(store, "observation/cam")[7].tolist() == [[[7, 2, 1]] * 2] * 2


def test_the_listing_suggests_a_command_that_works():
    Path("takes").mkdir()
    arm("takes/1", "ros1")
    arm("takes/2", "db3", joints=("wrist", "elbow"))
    arm("takes/10", "mcap-library", milliseconds=500)
    result = invoke("import", "takes", "store.zarr")
    assert result.exit_code and not Path("store.zarr").exists()
    assert re.search(
        r"/joint_states +sensor_msgs/JointState, 100 at 100 Hz: position \(2\).*elbow, wrist", result.output
    )
    assert "std_msgs/String, 1 message: data" in result.output
    result = invoke("import", "takes", "store.zarr", *shlex.split(result.output.splitlines()[-1]))
    assert result.output.count("messages dropped") == 4, result.output
    store = dr.open("store.zarr")
    assert store.episodes["length"].tolist() == [19, 19, 9]
    assert (np.diff(rows(store, "observation/state")) == 0.5).all()
    assert rows(store, "observation/images/wrist").shape == (47, 16, 24, 3)


def test_the_manuals_commands_run():
    Path("takes").mkdir()
    arm("takes/1")
    page = (ROOT / "docs/ros-bags.md").read_text()
    _, *commands = re.findall(r"^diskreplay (.*)", page.replace("\\\n", ""), re.MULTILINE)
    assert [invoke(*shlex.split(line)).exit_code for line in commands] == [0]
    names = {"dr": dr, "np": np}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert len(names["rows"]["force"]) == len(names["rows"]["cam"])


def test_the_options_of_other_formats_apply_and_the_import_can_be_undone():
    options = {"episode_length": 8, "info": {"split": "val"}, "channels": "bgr", "dtypes": {"floats": "float32"}}
    store, _ = imported(arm(kind="ros1"), ARM, **options)
    assert store.episodes["length"].tolist() == [8, 8, 3] and rows(store, "action").dtype == np.float32
    assert store.episode_info(2) == {"split": "val", "source_file": "take.bag"}
    np.testing.assert_allclose(rows(store, "observation/wrist")[0, 0, 0], [200, 90, 5], atol=4)
    with pytest.raises(dr.InvalidInput, match=r"elbow, wrist .* but elbow, knee"):
        imported(arm("other", joints=("elbow", "knee")), ARM)
    imported(arm("third", milliseconds=500), ARM)
    with dr.open(store.path, "a") as store:
        assert len(store) == 19 + 9 and store.undo()["action"] == "import" and len(store) == 19


def test_a_stale_topic_cuts_the_episode():
    path = arm(silent=range(300, 600, 10))
    store, report = imported(path, ARM, tolerance=0.05, done="terminated")
    assert store.episodes["length"].tolist() == [6, 7]
    assert report.ends == {"terminated": 1, "truncated": 0, "cut": 1}
    assert any("6 ticks stale; about 30 messages missing" in line for line in report.skipped)
    assert any("0.295 to 0.645 s, where /joint_states is older than 0.05 s" in line for line in report.skipped)
    assert imported(path, ARM, "default.zarr")[0].num_episodes == 2
    options = [f"--map={field}={source}" for field, source in ARM.items()]
    invoke("import", path, "held.zarr", *options, "--tolerance", "0.05", "--tolerance", "/joint_states=inf")
    assert dr.open("held.zarr").num_episodes == 1


def test_no_step_spans_a_pause_of_the_clock_and_a_repeated_stamp_is_one_step():
    with writing(Path("take")) as bag:
        for number, time in enumerate([0, 100, 100, 200, 5000, 5100]):
            bag.number("/x", time, number)
    store, _ = imported(bag.path, PLAIN)
    assert store.episodes["length"].tolist() == [3, 2] and rows(store, "action").tolist() == [0, 2, 3, 4, 5]


def test_a_rate_gives_what_align_gives_in_any_order_of_writing(monkeypatch):
    for module in "topics", "timeline":
        monkeypatch.setattr(f"diskreplay.formats.bags.{module}.ROWS_AT_ONCE", 7)
    rng = np.random.default_rng(0)
    times = {topic: np.cumsum(rng.integers(1, 30, 200)) for topic in ("/x", "/y")}
    with writing(Path("take"), "mcap-library") as bag:
        for topic in times:
            for time in times[topic].tolist():
                bag.number(topic, time, time)
    store, _ = imported(bag.path, {"observation": "/x", "action": "/y"}, clock="25", tolerance=10)
    expected = dr.align({topic: (each, each) for topic, each in times.items()}, clock=1 / 40)
    np.testing.assert_array_equal(rows(store, "observation"), expected["/x"])
    np.testing.assert_array_equal(rows(store, "action"), expected["/y"])
    with pytest.raises(dr.InvalidInput, match="Pass --clock 25"):
        imported(bag.path, {"observation": "/x", "action": "/y"}, clock=50, again=True)


def test_joints_from_two_publishers_chosen_and_joined():
    with writing(Path("take")) as bag:
        for time in range(0, 100, 10):
            bag.joints("/joints", time, {"elbow": time, "wrist": time + 1})
            bag.joints("/joints", time - 2, {"finger": -time}, delay=3)
            point = {name: bag.new("geometry_msgs/Vector3", x=1.0, y=2.0, z=time) for name in ("linear", "angular")}
            bag.add("/cmd_vel", time, "geometry_msgs/Twist", **point)
            bag.add("/grip", time, "lab/Grip", width=0.25)
    maps = ["observation=/joints.position", "action=/joints.position[finger,elbow],/cmd_vel.linear[1:3],/grip.width"]
    result = invoke("import", bag.path, "store.zarr", *(f"--map={each}" for each in maps))
    assert result.exit_code == 0, result.output
    store = dr.open("store.zarr")
    assert len(store) == 10 and rows(store, "observation")[3].tolist() == [30, 31, -30]
    assert rows(store, "action")[3].tolist() == [-30, 30, 2, 30, 0.25]
    assert store.attrs["names"]["action"] == ["finger", "elbow", "y", "z", "grip.width"]


COLOUR = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)
DEPTH = np.arange(0, 24_000, 1000, dtype=np.uint16).reshape(4, 6, 1)
RED = np.full((4, 6, 3), (254, 0, 0), np.uint8)


@pytest.mark.parametrize(
    ("encoding", "samples", "expected", "unit"),
    [
        ("rgb8", COLOUR, COLOUR, None),
        ("bgr8", COLOUR[..., ::-1].copy(), COLOUR, None),
        ("mono8", COLOUR[..., 0].copy(), COLOUR[..., :1], None),
        ("yuv422_yuy2", np.tile(np.uint8([[81, 90], [81, 240]]), (4, 3, 1)), RED, None),
        ("yuv422", np.tile(np.uint8([[90, 81], [240, 81]]), (4, 3, 1)), RED, None),
        ("16UC1", DEPTH.astype(">u2"), DEPTH, "mm"),
        ("32FC1", DEPTH / np.float32(1000), DEPTH / np.float32(1000), "m"),
        ("bgr8; png compressed bgr8", encoded(COLOUR, "PNG"), COLOUR, None),
        ("rgb8; png compressed rgb8", encoded(COLOUR[..., ::-1], "PNG"), COLOUR, None),
        ("16UC1; compressedDepth png", bytes(12) + encoded(DEPTH[..., 0], "PNG"), DEPTH, "mm"),
        (
            "32FC1; compressedDepth png",
            struct.pack("<iff", 0, 4000, -1000) + encoded(DEPTH[..., 0], "PNG"),
            np.where(DEPTH, np.float32(4000) / (DEPTH + 1000), np.float32("nan")),
            "m",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_by_their_encoding(encoding, samples, expected, unit):
    with writing(Path("take")) as bag:
        for time in 0, 100:
            bag.number("/x", time, 0)
            if isinstance(samples, bytes):
                bag.compressed("/cam", time, samples, encoding)
            else:
                bag.image("/cam", time, samples, encoding, padding=3)
    store, _ = imported(bag.path, {"observation": "/cam", "action": "/x"})
    np.testing.assert_array_equal(rows(store, "observation")[1], expected, strict=True)
    assert store.attrs.get("depth", {}).get("observation", {}).get("depth_unit") == unit


@pytest.mark.parametrize("writer", ["ros1", "db3", "mcap-library"])
def test_what_is_left_of_a_truncated_bag_is_right(writer):
    path = arm(kind=writer, milliseconds=3000)
    whole, _ = imported(path, ARM, "whole.zarr")
    file = next(path.glob("*.db3")) if path.is_dir() else path
    content = file.read_bytes()
    for share in 0.71, 0.83:
        file.write_bytes(content[: int(len(content) * share)])
        with pytest.raises(dr.InvalidInput, match=r"take.*cut off or damaged.*--partial"):
            imported(path, ARM, f"{share}.zarr")
        store, report = imported(path, ARM, f"{share}.zarr", partial=True)
        assert 10 < len(store) <= len(whole) and report.ends["cut"] == 1
        for name in ARM:
            np.testing.assert_array_equal(rows(store, name), rows(whole, name)[: len(store)])


def test_the_log_of_a_killed_sqlite_recorder_is_read():
    file = next(arm(kind="db3").glob("*.db3"))
    recorder = """
import os, sqlite3, sys
database = sqlite3.connect("killed?#.db3", isolation_level=None)
database.execute("PRAGMA journal_mode = WAL")
database.executescript("".join(sqlite3.connect(sys.argv[1]).iterdump()))
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", recorder, file], check=True)
    assert len(imported("killed?#.db3", ARM)[0]) == 19


def test_a_split_bag_is_one_episode():
    for name, times in ("take", range(0, 100, 10)), ("rest", range(100, 200, 10)):
        with writing(Path(name)) as bag:
            for time in times:
                bag.number("/x", time, time)
    metadata = Path("take/metadata.yaml")
    metadata.write_text(re.sub(r"( *- )take.mcap\n", r"\g<0>\1rest.mcap\n", metadata.read_text(), count=1))
    with pytest.raises(dr.InvalidInput, match=r"rest\.mcap is missing"):
        imported("take", PLAIN)
    shutil.move("rest/rest.mcap", "take")
    assert imported("take", PLAIN)[0].episodes["length"].tolist() == [20]


def test_a_bag_without_definitions_has_only_the_standard_types():
    with writing(Path("take"), "db3") as bag:
        for time in 0, 10:
            bag.number("/x", time, time)
            bag.add("/grip", time, "lab/Grip", width=1.0)
    with closing(sqlite3.connect("take/take.db3")) as database:
        database.execute("DROP TABLE message_definitions")
    with pytest.raises(dr.InvalidInput, match=r"/grip has the type lab/msg/Grip.*--partial"):
        imported(bag.path, PLAIN | {"grip": "/grip"})
    store, report = imported(bag.path, PLAIN | {"grip": "/grip"}, partial=True)
    assert rows(store, "action").tolist() == [0, 10] and "grip" not in report.fields


def test_a_type_defined_in_idl_with_big_endian_messages():
    from mcap.writer import Writer

    parts = {
        "lab/msg/Force": "module lab { module msg { struct Force { std_msgs::msg::Header header; double z; }; }; };",
        "std_msgs/msg/Header": "module std_msgs { module msg { struct Header { "
        "builtin_interfaces::msg::Time stamp; string frame_id; }; }; };",
    }
    definition = "".join(f"{'=' * 80}\nIDL: {name}\n{text}\n" for name, text in parts.items())
    with open("take.mcap", "wb") as file:
        writer = Writer(file, use_chunking=False)
        writer.start("ros2")
        channel = writer.register_channel(
            "/x", "cdr", writer.register_schema("lab/msg/Force", "ros2idl", definition.encode())
        )
        for step in range(3):
            writer.add_message(channel, 7, bytes(4) + struct.pack(">iII4sd", 5, step * 10**8, 4, b"arm", step), 7)
        writer.finish()
    store, _ = imported("take.mcap", dict.fromkeys(PLAIN, "/x.z"))
    assert rows(store, "action").tolist() == [0, 1, 2] and rows(store, "time_ns")[1] == 5_100_000_000


def test_a_bag_goes_on_to_lerobot_with_its_rate_and_names():
    pytest.importorskip("pyarrow")
    store, _ = imported(arm(), ARM | {"task": "/task"})
    dr.export(store, "dataset", format="lerobot")
    described = json.loads(Path("dataset/meta/info.json").read_text())
    assert described["fps"] == 20 and described["features"]["observation.state"]["names"] == ["elbow", "wrist"]


def test_a_clock_that_runs_backwards():
    with writing(Path("take")) as bag:
        for received, stamp in enumerate([0, 10, 20, 30, 0, 10, 20, 30, 40, 50]):
            bag.joints("/x", stamp, {"elbow": received}, delay=10 * received - stamp)
    mapping = dict.fromkeys(PLAIN, "/x.position")
    with pytest.raises(dr.InvalidInput, match=r"clock of /x runs backwards by 0.03 s.*--partial"):
        imported(bag.path, mapping)
    assert rows(imported(bag.path, mapping, partial=True)[0], "action").ravel().tolist() == [0, 1, 2, 3]


def test_stamps_from_another_clock_give_way_to_the_recorders():
    with writing(Path("take")) as bag:
        for time in range(0, 100, 10):
            bag.number("/x", time, time)
            bag.joints("/joints", time + 3000, {"elbow": time}, delay=-3000)
    store, report = imported(bag.path, {"observation": "/joints.position", "action": "/x"})
    assert rows(store, "observation").ravel().tolist() == rows(store, "action").tolist() == list(range(0, 100, 10))
    assert any("different clocks" in line for line in report.assumed)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"action": "/gripper"}, {}, r"no messages on /gripper\. Its topics are"),
        ({"action": "/joint_states.positions"}, {}, "has no positions. Name one of position"),
        ({"action": "/joint_states"}, {}, "go by joint name"),
        ({"action": "/joint_states.velocity"}, {}, "0 values for the joints"),
        ({"action": "/joint_states.position[0:9]"}, {}, "no column 0:9. Choose among elbow, wrist"),
        ({"action": "/joint_states.position[knee]"}, {}, "no column knee. Choose among elbow, wrist"),
        ({"action": ["/gripper_command", CAMERA]}, {}, "cannot be joined"),
        ({}, {"clock": -3}, "a rate in Hz"),
        ({}, {"tolerance": 0}, "at no tick"),
    ],
)
def test_a_mistake_gets_its_cause(change, options, message):
    with pytest.raises(dr.InvalidInput, match=message):
        imported(arm(), ARM | change, **options)
    assert not Path("store.zarr").exists()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_bag():
    def peak(count):
        with writing(Path(str(count)), "ros1") as bag:
            for time in range(count):
                bag.number("/x", time, time)
        tracemalloc.start()
        try:
            dr.import_data(bag.path, "store.zarr", mapping=PLAIN, clock=1, dry_run=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(32_000) > peak(64_000) - 100_000
