"""What the tests ask of LeRobot itself. It runs in LeRobot's own environment, and answers lines of JSON."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

SIZE = (64, 96)
IMAGE_AXES = ["height", "width", "channels"]
FEATURES = {
    "observation.state": {"dtype": "float32", "shape": (2,), "names": ["pan", "lift"]},
    "observation.points": {"dtype": "float32", "shape": (2, 3), "names": None},
    "observation.images.top": {"dtype": "video", "shape": (*SIZE, 3), "names": IMAGE_AXES},
    "observation.images.wrist": {"dtype": "image", "shape": (*SIZE, 3), "names": IMAGE_AXES},
    "observation.depth": {"dtype": "video", "shape": (*SIZE, 1), "names": IMAGE_AXES, "info": {"is_depth_map": True}},
    "action": {"dtype": "float32", "shape": (2,), "names": ["pan", "lift"]},
    "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
}


def record(root, codec, lengths, resume=False, without=()):
    """Record episodes whose task changes after two steps."""
    from lerobot.configs.video import RGBEncoderConfig

    features = {name: feature for name, feature in FEATURES.items() if name not in without}
    options = {"root": root, "rgb_encoder": RGBEncoderConfig(vcodec=codec), "video_backend": "pyav"}
    if resume:
        dataset = LeRobotDataset.resume("any/name", **options)
    else:
        dataset = LeRobotDataset.create("any/name", 10, features, robot_type="arm", **options)
    for length in lengths:
        rng = np.random.default_rng(length)
        for step in range(length):
            frame = {"task": "reach" if step < 2 else "grasp"}
            for name, feature in features.items():
                if name == "observation.depth":
                    frame[name] = rng.integers(100, 9000, feature["shape"], np.uint16)
                elif feature["dtype"] == "float32":
                    frame[name] = rng.random(feature["shape"], np.float32)
                else:
                    frame[name] = rng.integers(256, size=(8, 12, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
            dataset.add_frame(frame)
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def read(root, out, every=1):
    """Save the dataset's items as LeRobot gives them, and return its metadata."""
    dataset = LeRobotDataset("any/name", root=root, return_uint8=True)
    items = [dataset[index] for index in range(0, len(dataset), every)]
    save(items, out)
    meta = dataset.meta
    stats = {name: {key: values.tolist() for key, values in found.items()} for name, found in meta.stats.items()}
    return {"fps": meta.fps, "robot_type": meta.robot_type, "names": meta.names, "stats": stats}


def compare(linked, exported, deltas=None, **options):
    """Assert that both datasets give the same items, ours after pickling. Return the number of them."""
    import torch

    import diskreplay.integrations.lerobot  # noqa: F401

    fps = json.loads(Path(linked, "meta/info.json").read_text())["fps"]
    times = deltas and {name: [step / fps for step in steps] for name, steps in deltas.items()}
    ours, theirs = (LeRobotDataset("any/name", root, delta_timestamps=times, **options) for root in (linked, exported))
    assert (len(ours), ours.num_episodes, ours.features) == (len(theirs), theirs.num_episodes, theirs.features)
    assert ours.reader.absolute_to_relative_idx == theirs.reader.absolute_to_relative_idx
    np.testing.assert_equal(ours.meta.stats, theirs.meta.stats)
    indices = list(range(len(theirs)))[::-1]
    for index, item in zip(indices, pickle.loads(pickle.dumps(ours)).__getitems__(indices), strict=True):
        right = theirs[index]
        assert item.keys() == right.keys()
        for name, value in right.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(item[name], value, rtol=0, atol=0, msg=f"{name}: {{}}".format)
            else:
                assert item[name] == value, name
    return len(ours)


def refusal(root, **options):
    import diskreplay as dr
    import diskreplay.integrations.lerobot

    try:
        LeRobotDataset("any/name", root, **options)
    except dr.InvalidInput as error:
        return str(error)


def read_v2(root, out):
    """As `read`, with the last release that has v2.1."""
    dataset = LeRobotDataset("any/name", root=root, video_backend="pyav")
    save([dataset[index] for index in range(len(dataset))], out)
    return {"fps": dataset.fps, "mean": dataset.meta.stats["action"]["mean"].tolist()}


def save(items, out):
    def as_array(name, value):
        return np.asarray(json.dumps(value, default=float) if name.startswith("language_") else value)

    np.savez(out, **{name: np.stack([as_array(name, item[name]) for item in items]) for name in items[0]})


def scores(root):
    from lerobot.datasets.scores import load_scores

    return load_scores(LeRobotDataset("any/name", root=root), "progress", download=False).with_format(None)[:]


def join(roots, out):
    from lerobot.datasets.aggregate import aggregate_datasets

    aggregate_datasets(["any/name"] * len(roots), "any/name", list(map(Path, roots)), Path(out))
    return True


if __name__ == "__main__":
    for line in sys.stdin:
        function, arguments = json.loads(line)
        print("\nanswer", json.dumps(globals()[function](**arguments)), flush=True)
