"""Transforms together with each other, with a Mix and its sources, and with a dataset's statistics."""

import numpy as np
import pytest

import diskreplay as dr

STATES = np.array([[1.0, 100], [2, 200], [4, 400], [8, 800], [16, 1600]])


@pytest.fixture
def store(tmp_path):
    with dr.open(tmp_path / "store", "a") as store:
        store.add_episode({"state": STATES}, STATES[1:], np.ones(4), terminated=True, other=-STATES[1:])
        yield store


def robot(path, joints, gripper=()):
    """Each joint's action lies 1 above its state, and a gripper's is a half."""
    store = dr.open(path, "a")
    state = np.array([10.0 * ord(joint) for joint in joints])
    store.add_episode({"state": np.tile(state, (3, 1))}, np.tile([*state + 1, *[0.5] * len(gripper)], (2, 1)))
    store.update_attrs({"names": {"observation/state": list(joints), "action": [*joints, *gripper]}})
    return store


def test_a_sources_normalize_goes_by_the_new_name(store):
    normalize = dr.Normalize({"mean": 0, "std": 2}, "action")
    source = dr.Source(store, rename={"action": "joints", "other": "action"}, transforms=[normalize])
    batch = dr.Sampler(dr.Mix([source]), 8).sample()
    assert np.array_equal(batch["joints"], STATES[batch["step"] + 1])
    assert np.array_equal(batch["action"], -batch["joints"] / 2)


def test_statistics_of_a_group_whose_names_were_swapped_are_refused(tmp_path):
    store = dr.open(tmp_path / "store", "a")
    store.add_episode({"a": STATES, "b": -STATES}, STATES[1:])
    swap = {"observation/a": "observation/b", "observation/b": "observation/a"}
    with pytest.raises(dr.InvalidInput, match="a Normalize of its own"):
        dr.Sampler(dr.Mix([dr.Source(store, rename=swap, transforms=[dr.Normalize(store.stats("observation"))])]), 1)
    own = dr.Normalize(store.stats("observation/a"), "observation/b")
    (batch,) = dr.Sampler(dr.Mix([dr.Source(store, rename=swap, transforms=[own])]), 4, select=dr.Epochs())
    assert np.allclose(batch["observation"]["b"].mean(0), 0)


def test_relative_pairs_only_like_elements_of_a_mix(tmp_path):
    stores = [robot(tmp_path / joints, joints, ["grip"]) for joints in ("ab", "abc")]
    mix = dr.Mix([(store, 1) for store in stores], pad=True)
    with pytest.raises(dr.InvalidInput, match=r"element 2 of action \(grip\)"):
        dr.Sampler(mix, 2, transforms=[dr.Relative(dims=range(3))]).sample()
    sources = [dr.Source(own, transforms=[dr.Relative(dims=range(2 + n))]) for n, own in enumerate(stores)]
    assert dr.Sampler(dr.Mix(sources, pad=True), 2).sample()["action"].tolist() == [[1, 1, 0.5, 0], [1, 1, 0.5, 1]]

    stores = [robot(tmp_path / joints, joints) for joints in ("xy", "yx")]
    sampler = dr.Sampler(dr.Mix([(store, 1) for store in stores]), 2, transforms=[dr.Relative()])
    assert (sampler.sample()["action"] == 1).all()
    stores[1].update_attrs({"names": {"action": ["y", "x"]}})  # its state is now taken to be in the first one's order
    with pytest.raises(dr.InvalidInput, match="same thing"):
        sampler.sample()


def test_relative_refuses_a_store_whose_names_are_in_two_orders(store):
    store.update_attrs({"names": {"action": ["x", "y"], "observation/state": ["y", "x"]}})
    with pytest.raises(dr.InvalidInput, match="same thing"):
        dr.Dataset(store, transforms=[dr.Relative()])[0]
    store.update_attrs({"names": {"action": ["x.goal", "y.goal"], "observation/state": ["x", "y"]}})
    assert dr.Dataset(store, transforms=[dr.Relative()])[1]["action"].tolist() == [2, 200]


def test_relative_never_subtracts_a_stored_state_from_changed_values(store):
    halve = {"mean": 0, "std": 2}
    transforms = [dr.Normalize(halve, "observation/state"), dr.Normalize(halve, "action"), dr.Relative()]
    assert dr.Dataset(store, dr.Offsets({"observation": [-1, 0]}), transforms=transforms)[2]["action"][0] == 2
    with pytest.raises(dr.InvalidInput, match="Put it first"):
        dr.Dataset(store, dr.Offsets({"observation": [-2, -1]}), transforms=transforms)
    with pytest.raises(dr.InvalidInput, match="Put it first"):
        dr.Sampler(dr.Mix([dr.Source(store, transforms=transforms[1:])]), 1, fields=["action"])
    with pytest.raises(dr.InvalidInput, match="Source's transforms"):
        dr.Sampler(
            dr.Mix([dr.Source(store, transforms=transforms[1:2])]), 1, fields=["action"], transforms=transforms[2:]
        )


@pytest.mark.parametrize("frames", [2, 3])
def test_relative_observations_are_the_same_on_either_axis(store, frames):
    relative = dr.Relative("observation/state", to="observation/state")
    shapes = [dr.Transitions(frame_stack=frames, stack_axis=axis) for axis in (1, -1)]
    first, last = (dr.Dataset(store, shape, ["observation"], None, [relative])[2]["observation"] for shape in shapes)
    assert np.array_equal(first["state"], STATES[3 - frames : 3] - STATES[2])
    assert np.array_equal(last["state"], first["state"].T)
    with pytest.raises(dr.InvalidInput, match="goal/state absolute"):
        dr.Dataset(store, transforms=[dr.Goals(current=1), relative])[0]


def test_a_goal_in_a_padded_mix_keeps_its_padding(tmp_path):
    mix = dr.Mix([(robot(tmp_path / joints, joints), 1) for joints in ("ab", "abc")], pad=True)
    transforms = [dr.Goals(current=1), dr.Normalize({"mean": 5, "std": 2}, "observation/state")]
    batch = dr.Sampler(mix, 2, transforms=transforms).sample()
    np.testing.assert_equal(batch["goal"], batch["observation"])
    np.testing.assert_equal(batch["valid"]["goal"], batch["valid"]["observation"])
    assert batch["goal"]["state"][0, 2] == 0


def test_next_values_change_with_their_field(store):
    normalize = dr.Normalize({"mean": 0, "std": 2}, "action")
    batch = dr.Dataset(store, fields=["action", "next_action", "has_next"])[:3]
    assert np.array_equal(normalize(batch)["next_action"], STATES[2:] / 2)
    del batch["has_next"]
    with pytest.raises(dr.InvalidInput, match="has_next"):
        normalize(batch)

    hindsight = dr.Hindsight(np.add, "final", probability=1, achieved="observation/state", desired="other")
    item = dr.Dataset(store, dr.Transitions(), ["other", "next_other"], transforms=[hindsight])[0]
    assert item["other"].tolist() == item["next_other"].tolist() == STATES[-1].tolist()


@pytest.mark.parametrize("shape", [None, dr.Windows(2), dr.Episodes(), dr.Transitions(frame_stack=2, stack_axis=-1)])
def test_statistics_of_goals_are_those_of_the_items(store, shape):
    data = dr.Dataset(
        store, shape, transforms=[dr.Goals(current=1), dr.Normalize({"mean": 3, "std": 2}, "observation/state")]
    )
    goals = np.moveaxis(data[:]["goal"]["state"], 1, -1).reshape(-1, 2)
    assert np.allclose(data.stats("goal")["mean"]["state"], goals.mean(0))
    assert data.stats("goal_steps")["max"] == 0


def test_statistics_keep_the_transforms_that_a_function_may_depend_on(store):
    def copy_state(batch):
        return {**batch, "action": batch["observation"]["state"]}

    data = dr.Dataset(store, transforms=[dr.Normalize({"mean": 0, "std": 2}, "observation/state"), copy_state])
    assert data.stats("action")["max"].tolist() == [4, 400]


def test_statistics_leave_out_every_kind_of_padding(store):
    data = dr.Dataset(store, dr.Offsets({"return": range(3)}), transforms=[dr.Returns(1)])
    assert data[2]["is_pad"]["return"].tolist() == [False, False, True]
    assert data.stats("return")["mean"] == pytest.approx(np.mean([4, 3, 2, 3, 2, 1, 2, 1, 1]))
    assert dr.Dataset(store, fields=["next_action"]).stats("next_action")["min"].tolist() == [4, 400]
    windows = dr.Windows(3, pad_after=2, rows={"mask": [0]})
    assert dr.Dataset(store, windows).stats("action")["mean"][0] == pytest.approx(
        np.mean([2, 4, 8, 4, 8, 16, 8, 16, 16])
    )

    data = dr.Dataset(store, windows, transforms=[lambda batch: {**batch, "action": batch["action"][:, :2]}])
    with pytest.raises(dr.InvalidInput, match="changed the rows of action"):
        data.stats("action")


def test_a_sources_transforms_keep_the_rules_of_a_samplers(store):
    def sampler(transform):
        return dr.Sampler(dr.Mix([dr.Source(store, transforms=[transform]), (store, 1)]), 6, seed=0)

    ids = dr.Dataset(store)[:]["id"]
    noisy, twin = sampler(dr.GaussianNoise(1)), sampler(dr.GaussianNoise(1))
    assert np.array_equal(noisy.get(ids)["action"], STATES[1:])
    np.testing.assert_equal(noisy.sample(), twin.sample())
    with pytest.raises(dr.InvalidInput, match="ScaleReward would not have changed"):
        sampler(dr.ScaleReward(2)).get(ids)

    batches = sampler(lambda batch: {**batch, "action": batch["action"] - batch["action"].mean(0)}).sample(batches=8)
    assert np.allclose(batches["action"][:, :3].mean(1), 0)
    assert np.array_equal(batches["action"][:, 3:], STATES[batches["step"][:, 3:] + 1])

    with pytest.raises(dr.InvalidInput, match="reshaped action"):
        sampler(lambda batch: {**batch, "action": batch["action"][:, :1]}).sample()
    with pytest.raises(dr.InvalidInput, match="one vector from another"):
        sampler(dr.Relative(to="reward")).sample()


def test_get_refuses_ids_that_two_sources_have_under_different_names(store):
    sampler = dr.Sampler(dr.Mix([(store, 1), dr.Source(store, rename={"action": "other", "other": "action"})]), 2)
    with pytest.raises(dr.InvalidInput, match="in this Mix twice"):
        sampler.get(sampler.sample()["id"])
