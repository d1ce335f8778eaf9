"""Importing, merging, resampling and exporting stores that have been edited, and files that have wrapped or grown."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.tools.output import BLOCK_BYTES


def save(path, steps=20):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(21, 3)).cumsum(0)
    columns = {"state": states[:-1], "next_state": states[1:], "action": rng.normal(size=(20, 2))}
    columns |= {"reward": np.ones(20), "done": np.arange(20) == 9, "cost": np.full(20, 7)}
    np.savez(path, **{name: rows[:steps] for name, rows in columns.items()})
    return path


@pytest.mark.parametrize("name", ["reward", "label", "risk"])
def test_a_file_that_has_grown_leaves_edited_steps_as_they_are(store, tmp_path, name):
    dr.import_data(save(tmp_path / "log.npz", 15), store)
    if name == "risk":
        store.rename("cost", name)
    else:
        store.derive(name, lambda batch: 100 * batch["reward"], ["reward"])
    before = store.episode(1)[name].tolist()
    dr.import_data(save(tmp_path / "log.npz"), store)
    assert len(store) == 20 and store.episode(1)[name][:5].tolist() == before


def test_a_reward_of_another_shape_than_the_imported_one_is_exported(store, tmp_path):
    dr.import_data(save(tmp_path / "log.npz"), store)
    store.drop("reward")
    store.derive("reward", lambda batch: batch["action"], ["action"])
    dr.export(store, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as exported:
        assert np.allclose(exported["reward"], exported["action"])


def test_a_trim_that_ends_on_a_termination_is_not_exported_as_truncated(store, tmp_path):
    store.add_episode(np.arange(6.0), np.zeros(5), np.ones(5), terminated=[0, 0, 1, 0, 0], truncated=True)
    store.trim(0, 0, 3)
    dr.export(store, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as exported:
        assert exported["done"].tolist() == [0, 0, 1] and not exported["truncated"].any()


def save_ring(path, rows):
    """It has had 37 steps, in episodes of 5. A state is its step's number."""
    numbers = np.zeros(rows)
    for number in range(37):
        numbers[number % rows] = number
    np.savez(path, state=numbers[:, None], action=np.zeros((rows, 1)), reward=np.ones(rows), ptr=37 % rows, size=rows)
    return path


def test_the_episode_length_of_a_wrapped_buffer_counts_from_its_first_row(store, tmp_path):
    with pytest.raises(dr.InvalidInput, match="may be anywhere in an episode"):
        dr.import_data(save_ring(tmp_path / "odd.npz", 24), store, episode_length=5)
    dr.import_data(save_ring(tmp_path / "even.npz", 25), store, episode_length=5)
    firsts = [store.episode(position)["observation"][0].item() for position in range(store.num_episodes)]
    assert firsts == [12, 15, 20, 25, 30, 35]


def test_a_view_under_expert_comes_once(store, tmp_path):
    for _ in range(2):
        store.add_episode(np.arange(4.0), np.zeros(3), terminated=True)
    dr.merge([store.online], tmp_path / "same", expert=[store.online])
    assert dr.open(tmp_path / "same").episodes["expert"].tolist() == [True, True]
    dr.merge([store.select([1])], tmp_path / "apart", expert=[store.select([0])])
    assert sorted(dr.open(tmp_path / "apart").episodes["expert"]) == [False, True]
    with pytest.raises(dr.InvalidInput, match="would come twice"):
        dr.merge([store], tmp_path / "overlapping", expert=[store.select([0])])


def test_skipping_steps_keeps_text_whole_where_a_group_spans_blocks(store, tmp_path):
    steps = BLOCK_BYTES // 700

    def add(long_texts):
        texts = ["pick up the red cup"] * long_texts + ["stop"] * (steps - long_texts)
        store.add_episode(np.zeros((steps + 1, 200), np.float32), np.zeros(steps, int), terminated=True, say=texts)

    add(1)
    first_block = len(next(store.blocks(None, BLOCK_BYTES)))
    add(first_block)
    dr.resample(store.select([1]), tmp_path / "out", every=first_block - 1)
    assert dr.open(tmp_path / "out").episode(0)["say"].tolist() == ["pick up the red cup"] * 2


def test_a_summed_reward_fits_its_dtype_or_is_refused(tmp_path):
    with dr.open(tmp_path / "store", "a", dtypes={"reward": "float16"}) as store:
        store.add_episode(np.arange(5.0), np.zeros(4, int), np.full(4, 30_000.0), terminated=True)
    with pytest.raises(dr.InvalidInput, match="reward"):
        dr.resample(store.path, tmp_path / "narrow", every=4)
    dr.resample(store.path, tmp_path / "wide", every=4, dtypes={"reward": "float32"})
    assert dr.open(tmp_path / "wide").episode(0)["reward"].tolist() == [120_000]
