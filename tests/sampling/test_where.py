"""`where`: live sources by episode info and by a field of each step."""

import pickle

import numpy as np
import pytest
from counting import assert_frequencies, drawn

import diskreplay as dr

SELECTORS = [dr.Uniform(), dr.Prioritized(), dr.Epochs()]


def play(store, steps, first=0, length=10, every=3, **options):
    """Observations and actions count up, and a person intervenes at every so many."""
    for step in range(first, first + steps):
        ends = step % length == length - 1
        store.add(step, step, 1.0, step + 1, truncated=ends, intervened=step % every == 0, **options)


@pytest.mark.parametrize("select", SELECTORS)
def test_matching_steps_are_drawn_evenly_as_the_ring_turns(make_store, select):
    store = make_store(capacity=60)
    sampler = dr.Sampler(store.where(intervened=True), 10, seed=0, select=select)
    assert sampler.available == 0
    for first in range(0, 200, 20):
        play(store, 20, first)
        if first % 40:
            store.flush()
        matching = [step for step in range(max(first - 40, 0), first + 20) if step % 3 == 0]
        assert sampler.available == len(sampler.source) == len(matching)
    assert_frequencies(drawn(sampler, 300), np.isin(np.arange(200), matching))


def test_reads_keep_their_history(store):
    play(store, 30)
    corrections = store.where(intervened=True)
    shape = dr.Transitions(n_step=3, gamma=1, frame_stack=2)
    np.testing.assert_equal(
        (batch := dr.Sampler(corrections, 50, shape=shape).sample()), dr.Sampler(store, 1, shape=shape).get(batch["id"])
    )
    assert batch["intervened"].all() and (batch["reward"] > 1).any()
    (windows,) = dr.Sampler(corrections, 99, select=dr.Epochs(), shape=dr.Windows(4, pad_before=1, pad_after=3))
    assert sorted(windows["action"][:, 1]) == list(range(0, 30, 3))


def test_a_view_by_steps_has_the_episodes_with_such_a_step(store):
    play(store, 40, every=25)
    view = store.where(intervened=True)
    assert (len(view), view.episodes["id"].tolist(), view.episodes["length"].tolist()) == (2, [0, 2], [10, 10])
    assert view.stats("action")["mean"] == 12.5
    assert set(dr.Sampler(view, 50, shape=dr.Episodes()).sample()["action"][:, 0]) == {0, 20}
    assert len(view.select([1])) == len(pickle.loads(pickle.dumps(view.select([1])))) == 1
    assert len(store.where(truncated=True, intervened=False)) == 4
    assert len(store.where(action=[1, 2, 99], expert=False)) == 2
    for whole in store.delete, dr.View.blocks:
        with pytest.raises(dr.InvalidInput, match="also have 18 steps"):
            whole(view)
    store.delete(store.select_ids(view.episodes["id"]))
    assert store.episodes["id"].tolist() == [1, 3]


@pytest.mark.parametrize("shape", [dr.Transitions(), dr.Windows(3), dr.Windows(3, across=True)])
@pytest.mark.parametrize("select", SELECTORS[:2])
@pytest.mark.parametrize("steps", [{}, {"intervened": [True, False]}], ids=["info", "info and steps"])
def test_an_episode_enters_and_leaves_as_its_info_changes(store, select, shape, steps):
    sampler = dr.Sampler(store.where(success=True, **steps), 400, seed=0, select=select, shape=shape)

    def episodes():
        return set(sampler.sample()["episode"].ravel().tolist()) if sampler.available else set()

    play(store, 9, info={"success": False})
    assert episodes() == set()
    play(store, 1, 9, info={"success": True})
    assert episodes() == {0}
    assert len(set(sampler.sample()["id"])) == sampler.available >= 8
    play(store, 5, 10, info={"success": True})
    store.flush()
    assert episodes() == {0, 1}
    play(store, 5, 15, info={"success": False})
    play(store, 10, 20)
    assert episodes() == {0}
    assert len(set(sampler.sample()["id"])) == sampler.available
    store.set_info([0], success=None)
    store.set_info([2], success=True)
    assert episodes() == {2}
    assert store.where(success=False).episodes["id"].tolist() == [1]


def test_it_follows_other_writers_and_edits_of_the_field(store):
    play(store, 10)
    store.flush()
    with dr.open(store.path) as reader:
        sampler = dr.Sampler(reader.where(intervened=True), 300, seed=0, select=dr.Prioritized())
        with dr.open(store.path, "a") as other:
            play(other, 10, 100)
        play(store, 5, 10)
        store.flush()
        assert set(sampler.sample()["action"]) == {0, 3, 6, 9, 12, 102, 105, 108}
        store.derive("intervened", lambda batch: batch["action"] == 7, fields=["action"])
        assert set(sampler.sample()["action"]) == {7}
        store.update([1], intervened=[True])
        store.flush()
        assert set(sampler.sample()["action"]) == {1, 7}


def test_text_and_float_values(store):
    for step, subtask in enumerate(["reach", "grasp", "grasp", "lift"]):
        store.add(step, step, None, step + 1, subtask=subtask, speed=np.float32(step / 10), info={"task": "fold"})
    assert set(dr.Sampler(store.where(subtask="grasp", task="fold"), 50).sample()["action"]) == {1, 2}
    assert [len(store.where(subtask=["lift", "none"])), len(store.where(speed=0.1)), len(store.where(task=0))] == [
        1,
        1,
        0,
    ]
    assert store.where(subtask="grasp").stats("action")["mean"] == 1.5


def test_bad_conditions(store):
    store.add(np.zeros(2), 0, None, np.zeros(2))
    with pytest.warns(UserWarning, match="'intervend'"):
        view = store.where(intervend=True)
    with pytest.raises(dr.NotEnoughData, match="intervend"):
        dr.Sampler(view, 1).sample()
    for conditions in {"observation": 1}, {"length": 3}, {"action": None}:
        with pytest.raises(dr.InvalidInput):
            store.where(**conditions)


@pytest.mark.parametrize("stride", [1, 3])
def test_steps_are_tested_in_portions_that_end_anywhere(store, monkeypatch, stride):
    monkeypatch.setattr("diskreplay.store.read.matches._STEPS_AT_ONCE", 4)
    wanted = []
    for length in 11, 1, 8, 4, 13:
        good = np.arange(length) % 5 != 1
        ids = store.add_episode(np.zeros(length + 1), np.zeros(length), terminated=True, good=good)
        wanted += ids[::stride][good[::stride]].tolist()
    (batch,) = dr.Sampler(store.where(good=True), 99, shape=dr.Windows(1, stride=stride), select=dr.Epochs())
    assert sorted(batch["id"].tolist()) == wanted
