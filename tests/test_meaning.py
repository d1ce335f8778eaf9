"""Numbers keep their meaning through every operation: their rate, names, units, depth scale, labels and spaces.

`facts` reads a store as a robot would, by its attributes alone. A new operation joins with a line in `OPERATIONS`, or
in `JOINS` if it combines two stores.
"""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import cli

import diskreplay as dr
from diskreplay.tree import flatten, name_of

STEPS = 6
JOINTS = {"left": 0.5, "right": -1.5, "grip": 0.125}
LIMITS = {"left": 1.0, "right": 2.0, "grip": 0.25}
SCALE = {"depth_unit": "mm", "depth_min": 0.0, "depth_max": 8.19, "shift": 0.0, "use_log": False}
"""A level is 2 mm."""
IMAGE = (16, 16)


def box(low, high, shape, dtype="float32"):
    return {"type": "Box", "dtype": dtype, "shape": shape, "low": low, "high": high}


def robot(path, joints=tuple(JOINTS), dtype="float32", levels=True, attrs=None):
    """Both cameras see a wall at half a metre. Each joint has a value of its own, and so has its limit."""
    vector = np.array([JOINTS.get(name, 9) for name in joints], dtype)
    limits = np.array([LIMITS.get(name, 9) for name in joints])
    vectors = box((-limits).tolist(), limits.tolist(), [len(joints)], dtype)
    parts = {"state": vectors, "depth": box(0, 4095, [*IMAGE, 1], "uint16"), "lidar": box(0, 10, IMAGE)}
    observation = {
        "state": np.tile(vector, (STEPS + 1, 1)),
        "depth": np.full((STEPS + 1, *IMAGE, 1), 250 if levels else 500, np.uint16),
        "lidar": np.full((STEPS + 1, *IMAGE), 0.5, np.float32),
    }
    described = {
        "fps": 30,
        "names": {"action": list(joints), "observation/state": list(joints)},
        "units": {"observation/state": "rad"},
        "depth": {
            "observation/depth": SCALE if levels else {"depth_unit": "mm"},
            "observation/lidar": {"depth_unit": "m"},
        },
        "labels": {"phase": ["reach", "grasp"]},
        "observation_space": json.dumps({"type": "Dict", "subspaces": parts}),
        "action_space": json.dumps(vectors),
    }
    with dr.open(path, "a") as store:
        store.update_attrs(described | (attrs or {}))
        actions = np.tile(vector, (STEPS, 1))
        store.add_episode(observation, actions, truncated=True, info={"task": path.stem}, phase=np.ones(STEPS, int))
    return path


def facts(path, position=0):
    """What one episode's first step says, whatever its fields are called."""
    with dr.open(path) as store:
        attrs = store.attrs
        episode = store.episode(position)
    rows = {name_of(key): values[0] for key, values in flatten(episode).items()}
    found = {"seconds": round(len(episode["action"]) / attrs["fps"], 6)}
    for name, names in attrs["names"].items():
        top = name.split("/")[0]
        found[top] = dict(zip(names, rows[name].tolist(), strict=True))
        space = space_of(attrs, name)
        assert space is None or space["dtype"] == rows[name].dtype.name
        found[f"{top} limits"] = space and dict(zip(names, space["high"], strict=True))
    found["units"] = {name.split("/")[0]: unit for name, unit in attrs["units"].items() if name in rows}
    found["metres"] = []
    for name, depth in attrs["depth"].items():
        metres_each = depth["depth_max"] / 4095 if "depth_max" in depth else {"mm": 0.001, "m": 1}[depth["depth_unit"]]
        found["metres"].append(round(float(rows[name].max()) * metres_each, 6))
        space = space_of(attrs, name)
        assert space is None or tuple(space["shape"]) == rows[name].shape
    found["phase"] = [words[rows[name]] for name, words in attrs.get("labels", {}).items()]
    return found


def space_of(attrs, name):
    top, *parts = name.split("/")
    space = json.loads(attrs.get(f"{top}_space", "null"))
    for part in parts:
        space = space and space["subspaces"][part]
    return space


TRUTH = {
    "seconds": STEPS / 30,
    "observation": JOINTS,
    "action": JOINTS,
    "observation limits": LIMITS,
    "action limits": LIMITS,
    "units": {"observation": "rad"},
    "metres": [0.5, 0.5],
    "phase": ["grasp"],
}


def edited(edit):
    def run(path, out):
        dr.convert(path, out)
        with dr.open(out, "a") as store:
            edit(store)

    return run


def resampled(**options):
    return lambda path, out: dr.resample(path, out, **options)


def exported(format, name="export"):
    def run(path, out):
        dr.import_data(dr.export(path, out.with_name(name), format=format).path, out)

    return run


def rename_all(store):
    store.rename("observation/depth", "observation/cameras/wall")
    store.rename("observation/state", "observation/joints")
    store.rename("phase", "stage")


def reuse_a_name(store):
    store.drop("observation/lidar")
    store.rename("observation/state", "observation/lidar")


def times(factor, values):
    return {name: factor * value for name, value in values.items()}


WITHOUT_SPACES = {"observation limits": None, "action limits": None}
OPERATIONS = {
    "convert": (dr.convert, {}),
    "copy": (dr.copy, {}),
    "merge": (lambda path, out: dr.merge([path], out), {}),
    "merge, cast": (lambda path, out: dr.merge([path], out, dtypes={"action": "float64"}), {}),
    "rename": (edited(rename_all), {}),
    "drop": (edited(lambda store: store.drop("observation/lidar", "phase")), {"metres": [0.5], "phase": []}),
    "rename to a dropped field's name": (edited(reuse_a_name), {"metres": [0.5]}),
    "compact": (edited(lambda store: (rename_all(store), store.compact())), {}),
    "every": (resampled(every=3), {}),
    "every, mean": (resampled(every=3, actions="mean"), {}),
    "every, sum": (resampled(every=3, actions="sum"), {"action": times(3, JOINTS), "action limits": times(3, LIMITS)}),
    "cast": (resampled(dtypes={"observation/state": "float16", "action": "float64"}), {}),
    "resize": (resampled(image_size=(8, 4)), {}),
    "drop a field": (resampled(drop_fields=["observation/depth"]), {"metres": [0.5]}),
    "depth in mm": (resampled(depth_unit="mm", image_size=(8, 4)), {}),
    "depth in m": (resampled(depth_unit="m"), {}),
    "npz": (exported("npz", "export.npz"), {}),
    "minari": (exported("minari", "export-v0"), {}),
    "import": (dr.import_data, {}),
    "import, cast": (lambda path, out: dr.import_data(path, out, dtypes={"action": "float64"}), {}),
    "lerobot": (exported("lerobot"), WITHOUT_SPACES),
    "lerobot-v2": (exported("lerobot-v2"), WITHOUT_SPACES),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_keeps_the_meaning(name, tmp_path):
    operation, changes = OPERATIONS[name]
    if "lerobot" in name:
        pytest.importorskip("av")
    source = robot(tmp_path / "a.zarr")
    assert facts(source) == TRUTH
    operation(source, tmp_path / "out.zarr")
    assert facts(tmp_path / "out.zarr") == TRUTH | changes


def test_a_depth_image_of_floats_is_resized_like_any_other(tmp_path):
    with dr.open(robot(tmp_path / "a.zarr")) as store:
        assert dr.Sampler(store, 2, image_size=(8, 4)).sample()["observation"]["lidar"].shape == (2, 8, 4)


# Joining


def merge(first, second, out):
    dr.merge([first, second], out)


def mix(first, second, out):
    """Write what a batch has of each source as an episode, with the first one's attributes."""
    stores = [dr.open(first), dr.open(second)]
    sampler = dr.Sampler(dr.Mix([(store, 1) for store in stores]), 2 * STEPS)
    batch = sampler.sample()
    assert (batch["next_observation"]["state"] == batch["observation"]["state"]).all()
    with dr.open(out, "a") as joined:
        joined.update_attrs(stores[0].attrs)
        for source in range(2):
            own = batch["source"] == source
            observation = {name: rows[own] for name, rows in batch["observation"].items()}
            joined.add_episode(observation, batch["action"][own], truncated=True, phase=batch["phase"][own])


def imported(format):
    def run(first, second, out):
        if format == "lerobot":
            pytest.importorskip("av")
        if format:
            second = dr.export(second, out.with_name("second"), format=format).path
        dr.import_data(first, draft := out.with_name("draft.zarr"))
        dr.import_data(second, draft)
        draft.rename(out)

    return run


JOINS = {
    "merge": merge,
    "Mix": mix,
    "import of a store": imported(None),
    "import of an export": imported("npz-episodes"),
    "import of LeRobot": imported("lerobot"),
}
each_join = pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)


@each_join
def test_names_put_the_elements_in_order(join, tmp_path):
    join(robot(tmp_path / "a.zarr"), robot(tmp_path / "b.zarr", ["right", "grip", "left"]), tmp_path / "out.zarr")
    assert facts(tmp_path / "out.zarr", 0) == facts(tmp_path / "out.zarr", 1) == TRUTH


CONFLICTS = {
    "rate": ({"attrs": {"fps": 5}}, "fps is 30 in .* but 5 in .*--every 6"),
    "names": ({"joints": ["left", "right", "wrist"]}, "left, right, grip in .* but left, right, wrist in"),
    "units": ({"attrs": {"units": {"observation/state": "deg"}}}, "in rad in .* but in deg in"),
    "depth": ({"levels": False}, "levels from 0.0 to 8.19 m in .* but in mm in"),
    "unknown depth": ({"levels": False, "attrs": {"depth": None}}, "but in a unit that is not stated"),
    "labels": ({"attrs": {"labels": {"phase": ["grasp", "reach"]}}}, "'reach' in .* but for 'grasp' in"),
}


@each_join
@pytest.mark.parametrize("conflict", CONFLICTS)
def test_what_cannot_be_settled_is_refused_with_both_sides(join, conflict, tmp_path):
    options, message = CONFLICTS[conflict]
    with pytest.raises(dr.InvalidInput, match=message):
        join(robot(tmp_path / "a.zarr"), robot(tmp_path / "b.zarr", **options), tmp_path / "out.zarr")
    assert not (tmp_path / "out.zarr").exists()


def test_the_advice_on_depth_and_rate_leads_to_the_right_data(tmp_path):
    first = robot(tmp_path / "a.zarr")
    second = robot(tmp_path / "b.zarr", levels=False, attrs={"depth": None, "fps": 10})
    with pytest.raises(dr.InvalidInput, match="update_attrs"):
        dr.resample(second, tmp_path / "d.zarr", depth_unit="mm")
    with dr.open(second, "a") as store:
        store.update_attrs(
            {"depth": {"observation/depth": {"depth_unit": "mm"}, "observation/lidar": {"depth_unit": "m"}}}
        )
    for source, out, more in (first, "c.zarr", ["--every", "3"]), (second, "d.zarr", []):
        result = CliRunner().invoke(
            cli, ["resample", str(source), "-o", str(tmp_path / out), "--depth-unit", "mm", *more]
        )
        assert result.exit_code == 0, result.output
    dr.merge([tmp_path / "c.zarr", tmp_path / "d.zarr"], tmp_path / "out.zarr")
    assert facts(tmp_path / "out.zarr", 0) == TRUTH
    assert facts(tmp_path / "out.zarr", 1) == TRUTH | {"seconds": STEPS / 10}


def test_a_merge_that_widens_keeps_the_spaces_and_takes_in_what_a_source_does_not_say(tmp_path):
    silent = dict.fromkeys(["fps", "names", "units", "labels", "observation_space", "action_space"])
    dr.merge(
        [robot(tmp_path / "a.zarr", dtype="float64", attrs=silent), robot(tmp_path / "b.zarr")], tmp_path / "c.zarr"
    )
    assert facts(tmp_path / "c.zarr", 0) == facts(tmp_path / "c.zarr", 1) == TRUTH


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        (box([-1], [1], [1], "int64"), box([0], [3], [1], "int64"), {"low": [-1], "high": [3]}),
        ({"type": "MultiDiscrete", "nvec": [2]}, {"type": "MultiDiscrete", "nvec": [5]}, {"nvec": [5], "start": [0]}),
        ({"type": "MultiBinary", "n": 1}, {"type": "MultiDiscrete", "nvec": [3]}, {"type": "Box", "high": [2]}),
    ],
)
def test_a_merged_space_has_the_values_of_both(first, second, joined, tmp_path):
    for name, space in ("a", first), ("b", second):
        with dr.open(tmp_path / name, "a") as store:
            store.update_attrs({"action_space": json.dumps(space)})
            store.add_episode(np.zeros(3), np.ones((2, 1), np.int64), truncated=True)
    dr.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "c")
    assert joined.items() <= json.loads(dr.open(tmp_path / "c").attrs["action_space"]).items()


def test_a_mix_minds_only_the_fields_that_it_reads(tmp_path):
    stores = [dr.open(robot(tmp_path / "a.zarr")), dr.open(robot(tmp_path / "b.zarr", levels=False))]
    batch = dr.Sampler(dr.Mix([(store, 1) for store in stores]), 4, fields=["action"]).sample()
    assert batch["action"].shape == (4, 3)


@pytest.mark.parametrize("stack", [{}, {"frame_stack": 2, "stack_axis": -1}], ids=["plain", "stacked"])
def test_a_padded_mix_lines_up_the_names_that_robots_share(tmp_path, stack):
    second = robot(tmp_path / "b.zarr", ["grip", "tail"], attrs={"fps": 5})
    mix = dr.Mix([(dr.open(robot(tmp_path / "a.zarr")), 1), (dr.open(second), 1)], pad=True)
    batch = dr.Sampler(mix, 2, shape=dr.Transitions(**stack), fields=["observation/state", "action"]).sample()
    row = batch["source"].argmax()
    assert batch["action"][row].tolist() == [9, 0, JOINTS["grip"]]
    assert batch["valid"]["action"][row].tolist() == [True, False, True]
    assert batch["observation"]["state"][row].reshape(3, -1)[:, 0].tolist() == [9, 0, JOINTS["grip"]]
    assert batch["valid"]["observation"]["state"][row].reshape(3, -1)[:, 0].tolist() == [True, False, True]
    stats = mix.stats("action", quantiles=[0, 1])
    assert stats["mean"].tolist() == [(9 + JOINTS["left"]) / 2, JOINTS["right"], JOINTS["grip"]]
    assert stats["quantiles"].tolist() == [list(JOINTS.values()), [9, JOINTS["right"], JOINTS["grip"]]]


# Thinning


@pytest.mark.parametrize("block_bytes", [400, 1 << 20])
def test_actions_that_are_changes_of_the_state_are_summed_or_refused(store, tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("diskreplay.tools.resample.resampling.BLOCK_BYTES", block_bytes)
    moves = np.random.default_rng(0).normal(size=(11, 2))
    store.add_episode(np.vstack([np.zeros(2), moves.cumsum(0)]), moves, truncated=True)
    with pytest.raises(dr.InvalidInput, match="--actions sum"):
        dr.resample(store, tmp_path / "out.zarr", every=4)
    for actions, steps in ("sum", [1, 1, 1]), ("mean", [4, 4, 3]):
        (written,) = dr.resample(store, tmp_path / actions, every=4, actions=actions)
        episode = dr.open(written.path).episode(0)
        np.testing.assert_allclose((episode["action"].T * steps).T, np.diff(episode["observation"], axis=0))


def test_whole_numbers_have_no_sum(store, tmp_path):
    store.add_episode(np.arange(5.0), np.ones(4, int), truncated=True)
    with pytest.raises(dr.InvalidInput, match="not floats"):
        dr.resample(store, tmp_path / "out.zarr", every=2, actions="sum")


@pytest.mark.parametrize("observations", [4, 5])
def test_an_episode_of_encoded_images_keeps_its_bytes(store, observations):
    pytest.importorskip("simplejpeg")
    images = dr.Encoded.from_pixels(
        "jpeg:90", np.arange(observations, dtype=np.uint8).repeat(768).reshape(-1, 16, 16, 3)
    )
    ids = store.add_episode({"camera": images}, np.zeros(4), truncated=True)
    stored = next(store.blocks(encoded=True)).data["observation", "camera"]
    assert len(ids) == 4 and stored.frames[:observations].tolist() == images.frames.tolist()


@pytest.mark.parametrize("pad", [False, True])
def test_transforms_line_up_the_elements_of_fields_that_the_batch_leaves_out(tmp_path, pad):
    """Both stores hold the same steps. The second has its elements the other way round and, to be padded, one more."""
    values = np.arange(STEPS + 1)[:, None] * np.array([1.0, 10.0, 100.0])
    stores = []
    for names, columns in ("ab", [0, 1]), ("cba", [2, 1, 0]) if pad else ("ba", [1, 0]):
        store = dr.open(tmp_path / names, "a")
        own = values[:, columns]
        store.add_episode({"state": own, "target": own}, 3 * own[:-1], own[:-1], truncated=True)
        fields = "action", "reward", "observation/state", "observation/target"
        store.update_attrs({"names": {field: list(names) for field in fields}})
        stores.append(store)

    def sample(transform, *fields):
        mix = dr.Mix([(store, 1) for store in stores], pad=pad)
        batch = dr.Sampler(mix, 16, fields=["step", *fields], transforms=[transform]).sample()
        return batch, values[batch["step"], :2]

    batch, now = sample(dr.Relative(), "action")
    assert np.array_equal(batch["action"][:, :2], 2 * now)
    batch, now = sample(dr.Goals(current=1))
    assert np.array_equal(batch["goal"]["state"][:, :2], now)
    batch, now = sample(dr.Returns(0))
    assert np.array_equal(batch["return"][:, :2], now)
    hindsight = dr.Hindsight(np.subtract, "final", probability=1, achieved="observation/state", desired=fields[-1])
    batch, _ = sample(hindsight, "observation/target")
    assert (batch["observation"]["target"][:, :2] == values[-1, :2]).all()

    stores[1].update_attrs({"units": {"observation/state": "deg"}})
    stores[0].update_attrs({"units": {"observation/state": "rad"}})
    with pytest.raises(dr.InvalidInput, match="deg"):
        sample(dr.Relative(), "action")
