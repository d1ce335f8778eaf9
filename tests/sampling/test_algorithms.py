"""What today's algorithms ask of a buffer, each in its smallest case. The cross product is tested elsewhere."""

import itertools
import json
import threading
import warnings

import numpy as np
import pytest
from counting import assert_frequencies, drawn, numbered

import diskreplay as dr


def play(store, lengths, first=0):
    """One env. Observation 100 * e + t is step t of episode e, and its action and its reward are one more."""
    for episode, length in enumerate(lengths, first):
        for step in range(length):
            now = 100 * episode + step
            store.add(now, now + 1, now + 1.0, now + 1, terminated=step == length - 1)


def everything(source, shape, **options):
    (batch,) = dr.Sampler(source, 10_000, select=dr.Epochs(), shape=shape, **options)
    return {key: values[np.argsort(batch["id"])].tolist() for key, values in batch.items()}


def test_a_final_observation_is_a_row_of_its_own(make_store):
    store = make_store()
    play(store, [2, 1, 2])
    batch = everything(store, dr.Windows(6, across=True), transforms=[dr.Returns(1)])
    assert batch["observation"] == [[0, 1, 2, 100, 101, 200], [1, 2, 100, 101, 200, 201]]
    assert batch["action"][0] == batch["reward"][0] == [1, 2, 0, 101, 0, 201]
    assert batch["return"][0] == [3, 2, 0, 101, 0, 403]
    assert (batch["is_first"][0], batch["is_last"][0]) == ([1, 0, 0, 1, 0, 1], [0, 0, 1, 0, 1, 0])
    assert (batch["terminated"][0], batch["episode"][0]) == ([0, 1, 0, 1, 0, 0], [0, 0, 0, 1, 1, 2])
    assert everything(store, dr.Windows(6, across=True), fields=["id", "row_id"])["row_id"][0] == [0, 1, -1, 2, -1, 3]


def test_windows_across_short_episodes_are_drawn_evenly(store):
    play(store, [3, 1, 7, 2, 5, 4] * 2)
    sampler = dr.Sampler(store, 1000, seed=0, shape=dr.Windows(12, across=True))
    rows_left = [sum(length + 1 for length in ([3, 1, 7, 2, 5, 4] * 2)[e:]) for e in range(12)]
    fits = [left - step >= 12 for left, length in zip(rows_left, [3, 1, 7, 2, 5, 4] * 2) for step in range(length)]  # noqa: B905
    assert_frequencies(sampler.sample(batches=10)["id"].ravel(), fits)


@pytest.mark.parametrize("gap", ["cut", "reopen", "delete", "view", "trim tail", "trim head"])
def test_no_window_crosses_a_gap(store, gap):
    play(store, [2, 2])
    if gap == "cut":
        store.add(150, 1, 1.0, 151)
        store.cut()
    elif gap == "reopen":
        store.close()
        store = dr.open(store.path, "a")
    with store:
        play(store, [2, 2], first=2)
        if gap == "delete":
            store.delete([1])
        elif gap == "trim tail":
            store.trim(1, 0, 1)
        elif gap == "trim head":
            store.trim(2, 1, 2)
        source = store.select([0, 2, 3]) if gap == "view" else store
        windows = np.array(everything(source, dr.Windows(3, across=True))["observation"])
    assert {(low < 200, high < 200) for low, high in windows[:, [0, -1]].tolist()} == {(True, True), (False, False)}
    assert [201, 202, 300] in windows.tolist()


def test_a_stride_starts_windows_at_every_so_many_steps(store):
    numbered(store, 10, 7)
    assert [window[0] for window in everything(store, dr.Windows(4, stride=3))["step"]] == [0, 3, 6, 0, 3]
    batch = everything(store, dr.Windows(6, rows={"action": [0, 5]}, stride=4))
    assert batch["action"] == [[0, 5], [4, 9], [10, 15]]


def test_whole_episodes_are_equally_likely_and_padded_to_the_longest(store):
    numbered(store, 1, 5, 3)
    batch = dr.Sampler(store, 3000, seed=0, shape=dr.Episodes()).sample()
    assert_frequencies(batch["episode"][:, 0], [1, 1, 1])
    assert np.array_equal(batch["mask"].sum(1), np.array([1, 5, 3])[batch["episode"][:, 0]])
    assert everything(store.select([0, 2]), dr.Episodes())["action"] == [[0, 0, 0], [6, 7, 8]]
    assert everything(store, dr.Episodes(max_length=2))["action"] == [[0, 0], [1, 2], [6, 7]]


@pytest.mark.parametrize("select", [dr.Uniform(replace=False), dr.Prioritized(), dr.Epochs()])
def test_each_of_several_batches_is_a_proper_batch(store, select):
    numbered(store, 30, expert=True)
    numbered(store, 70, first=30)
    options = {"seed": 0, "expert_ratio": 0.5, "select": select, "transforms": [dr.Returns(0.5)]}
    together = dr.Sampler(store, 10, **options).sample(batches=6)
    assert together["expert"].sum(1).tolist() == [5] * 6
    one_by_one = dr.Sampler(store, 10, **options)
    for number in range(6):
        np.testing.assert_equal({key: rows[number] for key, rows in together.items()}, one_by_one.sample())


def test_only_the_named_fields_stack_and_rewards_are_mapped_before_the_sum(store):
    store.add_episode({"pixels": np.arange(4), "state": np.arange(4)}, [0, 1, 2], [5.0, -3, 2])
    shape = dr.Transitions(2, gamma=0.5, frame_stack={"observation/pixels": 2}, reward=np.sign)
    batch = dr.Sampler(store, 1, shape=shape).get([0, 2])
    assert batch["reward"].tolist() == [0.5, 1]
    assert batch["next_observation"]["pixels"].tolist() == [[1, 2], [2, 3]]
    assert batch["next_observation"]["state"].tolist() == [2, 3]


def test_array_rewards_are_summed_element_by_element(store):
    rewards = np.random.default_rng(0).integers(5, size=(1100, 2)).astype(float)
    store.add_episode(np.zeros(1101), np.zeros(1100), rewards, terminated=True)
    assert store.episodes["return"].tolist() == [rewards.sum()]
    options = {"transforms": [dr.Returns(1)], "seed": 0}
    batch = dr.Sampler(store, 64, shape=dr.Transitions(3, gamma=1), **options).sample()
    assert batch["reward"].tolist() == [rewards[step : step + 3].sum(0).tolist() for step in batch["step"]]
    tails = rewards[::-1].cumsum(0)[::-1]
    assert np.array_equal(batch["return"], tails[batch["step"]])
    batch = dr.Sampler(store, 8, shape=dr.Windows(5, pad_after=2), **options).sample()
    assert np.array_equal(batch["return"], tails[batch["step"]])


def test_first_priorities_come_from_an_extra_that_another_handle_wrote(store):
    select = dr.Prioritized(alpha=1, eps=0, initial="priority")
    sampler = dr.Sampler(dr.open(store.path), 1000, seed=0, select=select)
    numbered(store, 4, priority=[1.0, -2, 3, 5])
    store.flush()
    assert_frequencies(drawn(sampler, 10), [1, 2, 3, 5])
    ids = numbered(store, 1, first=4, priority=[1.0])
    store.flush()
    sampler.update_priorities(ids, [8])  # the sampler has not yet seen this step
    assert_frequencies(drawn(sampler, 10), [1, 2, 3, 5, 8])
    numbered(store, 2, first=5, priority=[0.0, np.nan])
    store.flush()
    assert_frequencies(drawn(sampler, 10), [1, 2, 3, 5, 8, 8, 8])


def test_weights_within_segments_keep_the_expert_ratio_in_the_loss(store):
    numbered(store, 10, expert=True)
    numbered(store, 990)
    for within_segments, share in (False, 0.01), (True, 0.5):
        select = dr.Prioritized(beta=1, within_segments=within_segments)
        batch = dr.Sampler(store, 64, expert_ratio=0.5, select=select).sample()
        assert batch["weight"][batch["expert"]].sum() / batch["weight"].sum() == pytest.approx(share)


def test_a_learner_waits_for_its_actor(store):
    sampler = dr.Sampler(store, 8, replay_ratio=2)
    with pytest.raises(dr.TimedOut, match="0 of 5 items"):
        sampler.wait(5, timeout=0)
    numbered(store, 9)
    sampler.wait(5, timeout=0)
    drawn(sampler, 2)
    with pytest.raises(dr.TimedOut, match="needs 3 more steps"):
        sampler.wait(timeout=0)

    lengths = []
    learner = threading.Thread(target=lambda: lengths.extend((sampler.sample(), len(store))[1] for _ in range(5)))
    learner.start()
    for _ in range(19):
        numbered(store, 1)
    learner.join()
    assert all(2 * steps >= 8 * batches for batches, steps in enumerate(lengths, 3)) and len(lengths) == 5


def test_missing_ids_can_be_masked(make_store):
    store = make_store(capacity=3)
    ids = numbered(store, 5, first=1)
    batch = dr.Sampler(store, 1).get([ids[4], ids[0], -1], missing="mask")
    assert (batch["action"].tolist(), batch["found"].tolist()) == ([5, 0, 0], [True, False, False])
    assert not dr.Sampler(store, 1, shape=dr.Windows(2, across=True)).get(ids[:1], missing="mask")["found"].any()


@pytest.mark.parametrize("selector", [dr.Uniform, dr.Prioritized])
def test_each_new_window_comes_once_and_first(store, selector):
    play(store, [20], first=9)
    store.close()
    with dr.open(store.path, "a") as store:
        options = {"select": selector(new_first=True), "shape": dr.Windows(4, across=True), "seed": 0}
        sampler, resumed = (dr.Sampler(store, 2, **options) for _ in range(2))
        play(store, [5, 2, 6])
        assert sampler.sample()["observation"].tolist() == [[0, 1, 2, 3], [4, 5, 100, 101]]
        resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        assert resumed.sample()["observation"][0].tolist() == [200, 201, 202, 203]
        assert len({tuple(resumed.sample()["id"]) for _ in range(20)}) > 10


def test_ranks_share_the_new_steps_and_episodes_are_new_once_they_end(store):
    ranks = [dr.Sampler(store, 40, select=dr.Uniform(new_first=True), shard=(rank, 2)) for rank in range(2)]
    episodes = dr.Sampler(store, 2, select=dr.Uniform(new_first=True), shape=dr.Episodes())
    play(store, [30, 10])
    assert sorted(itertools.chain(*(sampler.sample()["id"][:20] for sampler in ranks))) == list(range(40))
    assert episodes.sample()["mask"].sum(1).tolist() == [30, 10]


def test_samplers_are_iterators_and_epochs_have_a_length(store):
    numbered(store, 10)
    sampler = dr.Sampler(store, 4, select=dr.Epochs())
    assert len(sampler) == len(list(sampler)) == 3
    assert len(next(dr.Sampler(store, 4))["id"]) == 4
    assert list(store.episode(0, fields=["action"])) == ["action"]


def warnings_of(sampler):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        drawn(sampler, 150)
    return [str(warning.message) for warning in caught]


def test_one_warning_when_most_steps_fit_no_window(store):
    play(store, [5] * 9 + [15])
    (message,) = warnings_of(dr.Sampler(store, 1, shape=dr.Windows(10)))
    assert "75% of the steps" in message and "across=True" in message
    for shape in dr.Windows(5), dr.Windows(10, across=True), dr.Windows(10, pad_after=9):
        assert not warnings_of(dr.Sampler(store, 1, shape=shape))


def test_one_warning_when_a_last_step_that_is_left_out_holds_a_reward(store):
    store.add_episode([0, 1], [0, 1], [1.0, 0], truncated=True)
    assert not warnings_of(dr.Sampler(store, 1))
    store.add_episode([0, 1], [0, 1], [0.0, 1], truncated=True)
    (message,) = warnings_of(dr.Sampler(store, 1))
    assert "holds a reward" in message
    assert not warnings_of(dr.Sampler(store, 1, fields=["observation", "action"]))
