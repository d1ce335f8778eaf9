"""A state, an id or a setting means what it did, or is refused."""

import json
import pickle
import pickletools
import shutil

import numpy as np
import pytest
from counting import assert_frequencies, drawn, numbered
from pages import ROOT

import diskreplay as dr


def test_a_state_of_another_store_or_window_is_refused_and_changes_nothing(store, tmp_path):
    numbered(store, 50, 50)
    short = dr.Sampler(store, 4, select=dr.Epochs(), shape=dr.Windows(2))
    short.sample()
    for shape in dr.Windows(40), dr.Windows(2, stride=2), dr.Windows(2, across=True), dr.Windows(3, pad_before=1):
        with pytest.raises(dr.InvalidInput, match="same settings"):
            dr.Sampler(store, 4, select=dr.Epochs(), shape=shape).load_state_dict(short.state_dict())
    with pytest.raises(dr.InvalidInput, match="other items"):
        dr.Sampler(store.select([0]), 4, select=dr.Epochs(), shape=short.shape).load_state_dict(short.state_dict())

    with dr.open(tmp_path / "other", "a") as other:
        numbered(other, 100)
        sampler = dr.Sampler(other, 4, select=dr.Prioritized())
        before = sampler.state_dict()
        with pytest.raises(dr.InvalidInput, match="another store"):
            sampler.load_state_dict(dr.Sampler(store, 4, select=dr.Prioritized()).state_dict())
        assert sampler.state_dict() == before


def test_a_state_fits_a_copy_of_its_store(store, tmp_path):
    numbered(store, 50)
    store.flush()
    dr.copy(store.path, tmp_path / "copy")
    sampler, resumed = dr.Sampler(store, 8), dr.Sampler(dr.open(tmp_path / "copy"), 8)
    resumed.load_state_dict(sampler.state_dict())
    np.testing.assert_equal(resumed.sample(), sampler.sample())


def test_ids_that_may_have_been_narrowed_are_refused(store):
    first = numbered(store, 5)
    sampler = dr.Sampler(store, 8, select=dr.Prioritized())
    assert sampler.get(np.array(first, np.int32))["action"].tolist() == [0, 1, 2, 3, 4]
    second = np.array(numbered(store, 5, expert=True))
    assert second.min() >= 2**32
    for dtype in np.int32, np.uint32:
        with pytest.raises(dr.InvalidType, match="to_jax"):
            sampler.get(second.astype(dtype))
        with pytest.raises(dr.InvalidType, match="to_jax"):
            sampler.update_priorities(second.astype(dtype), np.ones(5))
    with pytest.raises(dr.InvalidType):
        sampler.get(second.astype(np.float32))


def test_every_setting_can_be_assigned_or_says_that_it_cannot(store):
    numbered(store, 20)
    numbered(store, 20, expert=True)
    sampler = dr.Sampler(store, 10, expert_ratio=0.5, select=dr.Prioritized())
    sampler.batch_size = 4
    sampler.expert_ratio = 0.25
    assert sampler.sample()["expert"].tolist() == [True, False, False, False]

    fixed = {"shape": dr.Windows(2), "transforms": [], "fields": ["id"], "source": store, "select": dr.Uniform()}
    fixed |= {"shard": (0, 2), "seed": 1, "beta": 1, "n_step": 3, "replay_ratio": 2, "expert_ratio": None}
    for name, value in fixed.items():
        with pytest.raises(dr.FixedSetting):
            setattr(sampler, name, value)
    with pytest.raises(dr.FixedSetting):
        dr.Sampler(store, 10).expert_ratio = 0.5
    for owner, name, value in (
        (sampler, "expert_ratio", -0.25),
        (sampler, "batch_size", 0),
        (sampler.select, "beta", -1),
    ):
        with pytest.raises(dr.InvalidInput):
            setattr(owner, name, value)
    frozen = (sampler.shape, "n_step"), (dr.Uniform(), "replace"), (dr.Returns(0.9), "gamma"), (sampler, "available")
    for owner, name in frozen:
        with pytest.raises(AttributeError):
            setattr(owner, name, 1)
    assert sampler.sample()["expert"].tolist() == [True, False, False, False]


@pytest.mark.parametrize("release", ["v1", "v2", "v3"])
@pytest.mark.parametrize("way", ["pickle", "state"])
def test_samplers_that_any_release_saved_go_on(tmp_path, release, way):
    folder = shutil.copytree(ROOT / "tests/fixtures/samplers" / release, tmp_path / release)
    saved = json.loads((folder / "states.json").read_text())
    samplers = pickle.loads((folder / "samplers.pkl").read_bytes().replace(b"STORE", bytes(folder / "store.zarr")))
    for name, old in samplers.items() if way == "state" else ():
        options = {option: getattr(old, option) for option in ("select", "shape", "shard", "prefetch", "transforms")}
        samplers[name] = dr.Sampler(old.source, old.batch_size, **options)
        samplers[name].load_state_dict(saved["states"][name])

    def whole_epoch(name):
        return saved["seen"][name] + [np.ravel(steps)[0] for batch in samplers[name] for steps in batch["step"]]

    assert sorted(whole_epoch("windows")) == sorted(whole_epoch("steps")) == list(range(12))
    assert sorted(whole_epoch("rank 0") + whole_epoch("rank 1")) == list(range(12))
    assert_frequencies(drawn(samplers["prioritized"], 10), np.arange(12) % 3)
    batch = samplers["mixed"].sample()
    assert np.array_equal(batch["next_observation"], batch["action"] / 2)
    assert np.array_equal(batch["return"], 12 - batch["action"]) and (batch["reward"] == 3).all()


def test_loading_a_state_leaves_the_beta_of_a_sampler_that_shares_the_selector(store):
    numbered(store, 5)
    select = dr.Prioritized(beta=0.4)
    first, second = dr.Sampler(store, 2, select=select), dr.Sampler(store, 2, select=select)
    first.load_state_dict(dr.Sampler(store, 2, select=dr.Prioritized(beta=0.9)).state_dict())
    assert (first.select.beta, second.select.beta) == (0.9, 0.4)
    select.beta = 1.0
    assert first.select.beta == second.select.beta == 1.0


@pytest.mark.parametrize("whole", [np.uint8, np.uint64, np.int8])
def test_a_shape_takes_numpys_integers_as_pythons(store, whole):
    def batches(whole):
        windows = dr.Windows(whole(4), pad_before=whole(2), pad_after=whole(3), stride=whole(2))
        shapes = windows, dr.Transitions(n_step=whole(2), frame_stack=whole(3)), dr.Episodes(whole(4))
        return [dr.Sampler(store, 16, shape=shape, seed=0).sample() for shape in shapes]

    numbered(store, 9)
    np.testing.assert_equal(batches(whole), batches(int))


def test_pickles_name_no_private_class_that_an_earlier_release_has_not_named(store):
    """Whatever a released pickle names can never move."""
    store.add_episode({"state": np.ones((3, 2))}, np.ones((2, 2)), np.ones(2), truncated=True, info={"task": "lift"})
    transforms = [dr.Goals(current=1), dr.Returns(1), dr.Relative(), dr.Normalize(store.stats("action"), "action")]
    mix = dr.Mix([dr.Source(store.where(task="lift"), transforms=[dr.GaussianNoise(1)])])
    saved = [dr.Dataset(store, transforms=transforms), dr.Sampler(mix, 1, select=dr.Prioritized())]
    opcodes = pickletools.genops(pickle.dumps(saved, 0))
    named = {name.split()[1] for code, name, _ in opcodes if code.name == "GLOBAL" and name.startswith("diskreplay")}
    assert named - set(dr.__all__) == {"Selection", "Condition", "reopen"}
