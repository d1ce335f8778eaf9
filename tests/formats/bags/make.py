"""Write the bags in this folder with ROS 1's own recorder library.

Run it with Debian's Python, after `apt-get install python3-rosbag python3-sensor-msgs`.
"""

import os
from pathlib import Path

import rosbag
from genpy import Time
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Float64MultiArray


def write(bag):
    for step in range(20):
        stamp, received = Time(1000, step * 10**8), Time(1000, step * 10**8 + 10**6)
        names = ["elbow", "wrist"][:: -1 if step % 2 else 1]
        joints = JointState(name=names, position=[step + 0.5 * (name == "wrist") for name in names])
        image = Image(height=2, width=2, encoding="bgr8", step=8, data=bytes([1, 2, step, 1, 2, step, 0, 0] * 2))
        joints.header.stamp = image.header.stamp = stamp
        bag.write("/command", Float64MultiArray(data=[-step]), stamp)
        bag.write("joint_states", joints, received)
        bag.write("/cam/image_raw", image, received)


os.chdir(Path(__file__).parent)
for compression in "bz2", "lz4":
    with rosbag.Bag(f"{compression}.bag", "w", compression=compression, chunk_threshold=4000) as bag:
        write(bag)
killed = rosbag.Bag("killed.bag.active", "w", chunk_threshold=4000)
write(killed)
killed._file.flush()
os._exit(0)
