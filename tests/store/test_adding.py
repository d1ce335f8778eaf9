"""Slips that are named, values of other libraries, and what slow recording costs."""

from collections import UserDict

import numpy as np
import pytest

import diskreplay as dr

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def store(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        yield store


@pytest.mark.parametrize("name", ["termination", "terminate", "Terminated", "truncate", "dones"])
def test_an_extra_named_like_a_flag_is_refused_unless_the_store_has_it(store, name):
    with pytest.raises(dr.InvalidInput, match=f"{name} would be stored as an extra, and end no episode"):
        store.add(0, 0, 0.0, 1, **{name: True})
    store.add(0, 0, 0.0, 1, flag=True)
    store.rename("flag", name)
    store.add(1, 0, 0.0, 2, **{name: True})
    assert store.episode(0)[name].tolist() == [True, True]


def test_an_extra_named_like_another_argument_gives_a_warning(store):
    with pytest.warns(UserWarning, match="is_expert is stored as an extra") as warnings:
        store.add(0, 0, 0.0, 1, is_expert=True)
    assert warnings[0].filename == __file__


def test_a_mask_of_one_minus_done_is_refused(store):
    done = np.array([0, 1])
    store.add_batch([0, 0], [0, 0], None, [1, 1])
    with pytest.raises(dr.InvalidInput, match="seems to be 1 - done"):
        store.add_batch([1, 1], [0, 0], None, [2, 2], done, mask=1 - done)
    assert len(store) == 2
    store.add_batch([2, 2], [0, 0], None, [3, 3], mask=[False, True])


def test_consecutive_steps_as_a_batch_give_a_warning(store):
    states = np.arange(101)
    with pytest.warns(UserWarning, match="seem to be consecutive steps"):
        store.add_batch(states[:-1], np.zeros(100), None, states[1:])


def test_values_may_be_any_mapping_and_any_library_s_arrays(store):
    torch = pytest.importorskip("torch")
    observation = UserDict(state=torch.full((2,), 1.5, dtype=torch.bfloat16))
    store.add(observation, torch.ones(1, requires_grad=True), torch.tensor(1.0), observation, torch.tensor(False))
    assert store.fields["observation", "state"] == (np.float32, (2,))
    assert store.episode(0)["observation"]["state"].tolist() == [[1.5, 1.5]] * 2


def test_jax_s_bfloat16_is_widened(store):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    store.add_episode(np.full((3, 2), 1.5, bfloat16), [0, 0])
    assert store.episode(0)["observation"].dtype == np.float32


def test_an_info_is_written_once_however_many_commits_its_episode_spans(store):
    infos = [{"task": f"task {env}"} for env in range(4)]
    sizes = set()
    for step in range(5):
        store.add_batch([step] * 4, [0] * 4, None, [step + 1] * 4, info=infos)
        store.flush()
        sizes.add(store._handle.read(lambda: store._handle.rows.manifest).parts[0].stop["info"])
    assert len(sizes) == 1
    assert [store.episode_info(env) for env in range(4)] == infos


def test_a_batch_may_lie_in_memory_in_any_way(store):
    frames = np.arange(48.0).reshape(4, 2, 3, 2)
    actions = np.broadcast_to(np.int8(7), (2, 5))
    ends = np.array([[False, False], [False, False], [False, True]], order="F")
    for step in range(3):
        extras = {"note": np.arange(4)[::-2]} if step != 1 else {}
        store.add_batch(np.asfortranarray(frames[step]), actions, None, frames[step + 1], ends[step], **extras)
    for env, note in enumerate([3, 1]):
        episode = store.episode(env)
        assert (episode["observation"] == frames[:, env]).all()
        assert (episode["action"] == 7).all()
        assert episode["note"].tolist() == [note, 0, note]
        assert episode["terminated"].tolist() == ends[:, env].tolist()
