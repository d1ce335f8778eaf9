"""Write bags with the writers of `rosbags` and of the `mcap` library."""

import io
from contextlib import contextmanager
from functools import cache

import numpy as np
from mcap.writer import Writer as McapWriter
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START = 1_700_000_000 * 10**9
MILLISECOND = 10**6
KINDS = ["ros1", "db3", "mcap", "db3-zstd-file", "db3-zstd-message", "mcap-library", "mcap-library-ros1"]


@cache
def types_of(is_ros1):
    types = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    types.register(get_types_from_msg("uint8 OPEN=1\nfloat32 width\nstd_msgs/Header header", "lab/msg/Grip"))
    return types


class Bag:
    """Times are milliseconds from `START`. A message is received `delay` after its stamp."""

    def __init__(self, path, is_ros1, add_topic, write):
        self.path = path
        self.is_ros1 = is_ros1
        self.types = types_of(is_ros1)
        self._add_topic = add_topic
        self._write = write
        self._topics = {}

    def new(self, type_name, **fields):
        return self.types.types[type_name.replace("/", "/msg/")](**fields)

    def add(self, topic, time, type_name, delay=0, **fields):
        name = type_name.replace("/", "/msg/")
        stamp = START + round(time * MILLISECOND)
        if "header" in dict(self.types.fielddefs[name][1]):
            moment = self.new("builtin_interfaces/Time", sec=stamp // 10**9, nanosec=stamp % 10**9)
            numbered = {"seq": 0} if self.is_ros1 else {}
            fields["header"] = self.new("std_msgs/Header", stamp=moment, frame_id="base", **numbered)
        if topic not in self._topics:
            self._topics[topic] = self._add_topic(topic, name)
        serialize = self.types.serialize_ros1 if self.is_ros1 else self.types.serialize_cdr
        data = bytes(serialize(self.new(type_name, **fields), name))
        self._write(self._topics[topic], stamp + round(delay * MILLISECOND), data)

    def joints(self, topic, time, positions, delay=0):
        values, empty = np.array(list(positions.values()), float), np.zeros(0)
        fields = {"name": list(positions), "position": values, "velocity": empty, "effort": empty}
        self.add(topic, time, "sensor_msgs/JointState", delay, **fields)

    def number(self, topic, time, value):
        self.add(topic, time, "std_msgs/Float64", data=float(value))

    def compressed(self, topic, time, content, format="bgr8; jpeg compressed bgr8", delay=0):
        data = np.frombuffer(content, np.uint8)
        self.add(topic, time, "sensor_msgs/CompressedImage", delay, format=format, data=data)

    def image(self, topic, time, samples, encoding, padding=0):
        lines = np.pad(samples.reshape(len(samples), -1).view(np.uint8), [(0, 0), (0, padding)], constant_values=255)
        sizes = {"height": len(samples), "width": samples.shape[1], "step": lines.shape[1]}
        order = {"encoding": encoding, "is_bigendian": int(samples.dtype.byteorder == ">")}
        self.add(topic, time, "sensor_msgs/Image", **sizes, **order, data=lines.ravel())


@contextmanager
def writing(stem, kind="mcap"):
    """Write a bag at `stem`, which gets a suffix unless it is a folder."""
    is_ros1 = kind.endswith("ros1")
    types = types_of(is_ros1)
    if kind.startswith("mcap-library"):
        path = stem.with_suffix(".mcap")
        with path.open("wb") as file:
            mcap = McapWriter(file, chunk_size=2000)
            mcap.start("ros1" if is_ros1 else "ros2")

            def add_topic(topic, name):
                definition = types.generate_msgdef(name, ros_version=1 if is_ros1 else 2)[0].encode()
                spelled = name.replace("/msg/", "/") if is_ros1 else name
                schema = mcap.register_schema(spelled, "ros1msg" if is_ros1 else "ros2msg", definition)
                return mcap.register_channel(topic, "ros1" if is_ros1 else "cdr", schema)

            yield Bag(path, is_ros1, add_topic, lambda topic, time, data: mcap.add_message(topic, time, data, time))
            mcap.finish()
        return
    if is_ros1:
        writer = rosbag1.Writer(stem.with_suffix(".bag"))
    else:
        plugin = rosbag2.StoragePlugin.MCAP if kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(stem, version=9, storage_plugin=plugin)
        if "zstd" in kind:
            writer.set_compression(rosbag2.CompressionMode[kind.split("-")[-1].upper()], rosbag2.CompressionFormat.ZSTD)
    with writer:
        yield Bag(writer.path, is_ros1, lambda *names: writer.add_connection(*names, typestore=types), writer.write)


def encoded(pixels, format="JPEG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()
