"""What rows hold, in the small cases where replay buffers are known to go wrong."""

import itertools
from concurrent.futures import Future

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.sampling.fetch.row_reader import RowReader
from diskreplay.storage import threads
from diskreplay.store.write import writer


def everything(source, **options):
    """One batch with each item once, in the order the steps were added."""
    (batch,) = dr.Sampler(source, 1000, select=dr.Epochs(), **options)
    return {key: values[np.argsort(batch["id"], kind="stable")].tolist() for key, values in batch.items()}


def record(store, observations, rewards=None, **end):
    for step, (now, then) in enumerate(itertools.pairwise(observations)):
        flags = end if step == len(observations) - 2 else {}
        store.add(observation=now, action=step, reward=rewards[step] if rewards else 0, next_observation=then, **flags)


def test_a_time_limit_bootstraps_from_its_own_final_observation(make_store):
    store = make_store()
    record(store, [0, 1, 2], truncated=True)
    record(store, [10, 11], terminated=True)
    batch = everything(store)
    assert list(zip(batch["observation"], batch["next_observation"], strict=True)) == [(0, 1), (1, 2), (10, 11)]
    assert batch["discount"] == [0.99, 0.99, 0]
    assert (batch["truncated"], batch["terminated"]) == ([False, True, False], [False, False, True])


def test_the_newest_step_of_a_ring_has_its_real_next_observation(make_store):
    store = make_store(capacity=4)
    sampler = dr.Sampler(store, 64, seed=0)
    for value in range(1, 7):
        store.add(observation=value, action=0, next_observation=value + 1)
        batch = sampler.sample()
        assert (batch["next_observation"] == batch["observation"] + 1).all()
        assert set(batch["observation"]) == set(range(max(1, value - 3), value + 1))


def test_windows_of_parallel_envs_do_not_interleave(make_store):
    store = make_store()
    for step in range(4):
        store.add_batch(observation=[step, 100 + step], action=[0, 0], next_observation=[step + 1, 101 + step])
    windows = everything(store, shape=dr.Windows(3))["observation"]
    assert sorted(windows) == [[0, 1, 2], [1, 2, 3], [100, 101, 102], [101, 102, 103]]


def test_a_stack_does_not_reach_across_a_truncation(make_store):
    store = make_store()
    record(store, [1, 2], truncated=True)
    record(store, [7, 8, 9])
    batch = everything(store, shape=dr.Transitions(frame_stack=3))
    assert batch["observation"] == [[1, 1, 1], [7, 7, 7], [7, 7, 8]]
    assert batch["next_observation"] == [[1, 1, 2], [7, 7, 8], [7, 8, 9]]


@pytest.mark.parametrize(("end", "discounts"), [("truncated", [0.125, 0.25]), ("terminated", [0.125, 0])])
def test_a_shortened_sum_has_the_discount_of_the_steps_summed(make_store, end, discounts):
    store = make_store()
    record(store, [0, 1, 2, 3, 4], [1, 2, 4, 8], **{end: True})
    batch = everything(store, shape=dr.Transitions(n_step=3, gamma=0.5))
    assert (batch["reward"][::2], batch["next_observation"][::2], batch["discount"][::2]) == ([3, 8], [3, 4], discounts)


def test_a_padded_window_of_a_view_reads_that_episode(make_store):
    store = make_store()
    for first in (0, 10, 20):
        record(store, [first, first + 1, first + 2], terminated=True)
    batch = everything(store.select([2]), shape=dr.Windows(3, pad_before=1))
    assert (batch["observation"], batch["mask"]) == ([[20, 20, 21]], [[False, True, True]])


def test_get_shifts_inside_the_episode_and_refuses_vanished_ids(make_store):
    store = make_store(capacity=6)
    first = store.add_episode(observation=np.arange(5), action=np.arange(4))
    second = store.add_episode(observation=np.arange(10, 15), action=np.arange(4))
    sampler = dr.Sampler(store, 1, transforms=[lambda batch: {}])
    ids, offsets = [first[3], first[3], second[1], second[1], second[3]], [-1, -2, 2, -2, 1]
    shifted = sampler.get(ids, offset=offsets, missing="mask")
    assert shifted["found"].tolist() == [True, False, True, False, False]
    assert shifted["observation"].tolist() == [2, 0, 13, 0, 0]
    assert sampler.get([first[3], second[0]], offset=-9)["observation"].tolist() == [2, 10]
    assert sampler.get([second[1], second[1]], offset=[1, 9])["observation"].tolist() == [12, 13]
    with pytest.raises(dr.UnknownKey, match="evicted"):
        sampler.get(first[:1])


def test_only_the_fields_and_rows_asked_for_are_read(make_store, monkeypatch):
    store = make_store()
    observation = {"pixels": np.zeros((41, 64, 64), np.uint8), "depth": np.zeros((41, 64, 64), np.uint8)}
    store.add_episode(observation=observation, action=np.arange(40), cost=np.ones(40), info={"task": "lift"})
    store.flush()
    rows = {}
    touched = set()
    take, pointers = RowReader.take, RowReader.pointers
    monkeypatch.setattr(RowReader, "take", lambda self, key, at: rows.update({key: at.size}) or take(self, key, at))
    monkeypatch.setattr(RowReader, "pointers", lambda self, key: touched.add(key) or pointers(self, key))
    shape = dr.Windows(16, lengths={"observation": 1})
    batch = dr.Sampler(store, 1, shape=shape, fields=["observation/pixels", "action", "task"]).sample()
    assert {key for key in touched if isinstance(key, tuple)} == {("observation", "pixels"), ("action",)}
    assert rows["observation", "pixels"] == 1 and batch["action"].shape == (1, 16)
    assert list(batch) == ["observation", "action", "task", "mask"]
    assert (list(batch["observation"]), batch["task"].tolist()) == (["pixels"], [["lift"] * 16])


@pytest.mark.parametrize("helped", [True, False])
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_big_batch_is_right_whether_or_not_other_threads_get_to_it(make_store, monkeypatch, n_step, helped):
    if not helped:
        monkeypatch.setattr(threads, "start", lambda *_: Future())
    monkeypatch.setattr(writer, "COMMIT_SECONDS", 1e6)
    store, firsts = make_store(), np.arange(8) * 100
    for step in range(20):
        store.add_batch(
            firsts + step, firsts + step, firsts + step, firsts + step + 1, truncated=np.full(8, step == 19)
        )
        if step == 9:
            store.flush()
    sampler = dr.Sampler(store, 4096, seed=0, shape=dr.Transitions(n_step, gamma=1))
    for _ in range(5):  # the first few count as cold
        batch = sampler.sample()
        numbers = batch["observation"]
        stops = numbers + np.minimum(n_step, 20 - numbers % 100)
        assert len(set(numbers)) == 160
        assert np.array_equal(batch["action"], numbers)
        assert np.array_equal(batch["next_observation"], stops)
        assert batch["reward"].tolist() == [sum(range(*ends)) for ends in zip(numbers, stops, strict=True)]


def test_batches_are_fresh_and_outlive_their_store(make_store):
    store = make_store()
    store.add_episode(observation=np.ones((3, 2)), action=[1, 1], reward=[1, 1])
    sampler = dr.Sampler(store, 4)
    for values in sampler.sample().values():
        values[:] = 0
    batch = sampler.sample()
    store.close()
    assert all(batch[name].all() for name in ("observation", "next_observation", "action", "reward"))
    assert all(values.flags.c_contiguous for values in batch.values())


def test_a_mix_widens_dtypes_and_fills_what_a_store_lacks(make_store):
    plain, rich, other = make_store("plain"), make_store("rich"), make_store("other")
    plain.add_episode(observation=np.ones((2, 3), np.float32), action=[1])
    rich.add_episode(observation=np.ones((2, 3)), action=[1], reward=[2], cost=[3], info={"task": "lift"})
    other.add_episode(observation=np.ones((2, 4)), action=[1])
    fields = ["observation", "reward", "cost", "task", "id"]
    with pytest.raises(dr.InvalidInput, match="one has no reward"):
        dr.Sampler(dr.Mix([(plain, 1), (rich, 1)]), 2, fields=fields)
    assert dr.Sampler(dr.Mix([(plain, 1), (rich, 1)]), 2, fields=["cost"]).sample()["cost"].tolist() == [0, 3]
    batch = dr.Sampler(dr.Mix([(plain, 1), (rich, 1)], pad=True), 2, fields=fields).sample()
    assert batch["valid"]["reward"].tolist() == [False, True]
    assert batch["observation"].dtype == np.float64
    assert [batch[name].tolist() for name in ("reward", "cost", "task")] == [[0, 2], [0, 3], ["", "lift"]]
    assert batch["id"][0] != batch["id"][1]
    with pytest.raises(dr.InvalidInput, match="do not fit together"):
        dr.Sampler(dr.Mix([(plain, 1), (other, 1)]), 2)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda store: dr.Sampler(store, 0), "batch_size"),
        (lambda store: dr.Sampler(store, 2.5), "whole number"),
        (lambda store: dr.Sampler("store.zarr", 1), "Give a store"),
        (lambda store: dr.Sampler(store, 1, expert_ratio=1.5), "from 0 to 1"),
        (lambda store: dr.Sampler(store, 1, fields=["obs"]), "Use one of: observation"),
        (lambda store: dr.Sampler(store, 1, fields=["weight"]), "no field 'weight'"),
        (lambda store: dr.Sampler(store, 1, select=dr.Uniform), "select"),
        (lambda store: dr.Sampler(store, 1, shape=dr.Epochs()), "shape"),
        (lambda store: dr.Sampler(store, 1, shard=(2, 2)), "rank"),
        (lambda store: dr.Sampler(store, 1, transforms=[3]), "callable"),
        (lambda store: dr.Sampler(store, 1, shape=dr.Windows(2, lengths={"obs": 1})), "no field 'obs'"),
        (lambda store: dr.Windows(4, lengths={"action": 5}), "from 1 to 4"),
        (lambda store: dr.Windows(4, pad_before=4), "pad_before"),
        (lambda store: dr.Transitions(n_step=0), "n_step"),
        (lambda store: dr.Transitions(gamma=float("nan")), "gamma"),
        (lambda store: dr.Prioritized(alpha=-1), "alpha"),
        (lambda store: dr.Mix([(store, 0)]), "positive weight"),
        (lambda store: dr.Mix([store]), "pairs"),
    ],
)
def test_bad_settings_are_refused_at_once(tmp_path, make, reason):
    with dr.open(tmp_path / "store", "a") as store:
        record(store, [0, 1])
        with pytest.raises(dr.DiskReplayError, match=reason):
            make(store)
