"""Importing a robot's bag, against a loop that only deserializes it. `python -m benchmarks.bags N` takes N seconds."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import simplejpeg
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

import diskreplay as dr
from benchmarks.measuring import COMMAND, Result, race, run_command, workspace

JOINTS = [f"joint_{number}" for number in range(14)]
MAPPING = {
    "observation/state": "/joint_states.position",
    "observation/top": "/top/compressed",
    "observation/wrist": "/wrist/compressed",
    "action": "/command.position",
}


def run(parent: Path, seconds: int = 120) -> Iterator[Result]:
    with workspace(parent, 3e7 * seconds) as folder:
        store = folder / "store.zarr"

        def clear() -> None:
            shutil.rmtree(store, ignore_errors=True)

        for name in "take.bag", "db3", "mcap":
            bag = _write(folder / name, seconds)
            jobs = {
                "bare": lambda bag=bag: _read(bag),
                "ours": lambda bag=bag: dr.import_data(bag, store, mapping=MAPPING),
            }
            times = race(jobs, calls=1, rounds=3, before=clear)
            assert abs(len(dr.open(store)) - 30 * seconds) <= 1
            work = f"import of a {seconds} s .{name.removeprefix('take.')}"
            yield Result(work, "s", times["ours"], "rosbags' bare loop", times["bare"])
        options = [f"--map={field}={source}" for field, source in MAPPING.items()]
        for length, bag in (seconds, folder / "mcap"), (4 * seconds, _write(folder / "long_mcap", 4 * seconds)):
            clear()
            yield Result(f"heap for a {length} s .mcap", "B", run_command(COMMAND, "import", bag, store, *options)[1])


def _read(bag: Path) -> None:
    with AnyReader([bag]) as reader:
        for connection, _, data in reader.messages():
            reader.deserialize(data, connection.msgtype)


def _write(path: Path, seconds: int) -> Path:
    """Two JPEG cameras of 640 x 480 at 30 Hz, joint states at 500 Hz and commands at 100 Hz."""
    is_ros1 = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    plugin = rosbag2.StoragePlugin.MCAP if path.name.endswith("mcap") else rosbag2.StoragePlugin.SQLITE3
    writer = rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=9, storage_plugin=plugin)

    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (30, 40, 3), np.uint8).repeat(16, 0).repeat(16, 1) // 2
    jpeg = simplejpeg.encode_jpeg(pixels + rng.integers(0, 12, pixels.shape, np.uint8), 80, colorsubsampling="420")
    image = {"format": "jpeg", "data": np.frombuffer(jpeg, np.uint8)}
    joints = {"name": JOINTS} | {name: rng.random(len(JOINTS)) for name in ("position", "velocity", "effort")}
    topics = {
        "/joint_states": (500, "sensor_msgs/msg/JointState", joints),
        "/command": (100, "sensor_msgs/msg/JointState", joints),
        "/top/compressed": (30, "sensor_msgs/msg/CompressedImage", image),
        "/wrist/compressed": (30, "sensor_msgs/msg/CompressedImage", image),
    }
    one_second = sorted((n * 10**9 // rate, topic) for topic, (rate, _, _) in topics.items() for n in range(rate))
    with writer:
        connections = {topic: writer.add_connection(topic, topics[topic][1], typestore=store) for topic in topics}
        for second in range(1_700_000_000, 1_700_000_000 + seconds):
            for nanosecond, topic in one_second:
                _, type_name, fields = topics[topic]
                stamp = store.types["builtin_interfaces/msg/Time"](second, nanosecond)
                header = store.types["std_msgs/msg/Header"](*([0] if is_ros1 else []), stamp, "base")
                data = serialize(store.types[type_name](header=header, **fields), type_name)
                writer.write(connections[topic], second * 10**9 + nanosecond, data)
    return path


if __name__ == "__main__":
    for result in run(Path(), int(sys.argv[1])):
        print(*result)
