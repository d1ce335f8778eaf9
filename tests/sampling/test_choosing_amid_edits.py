"""The ways of choosing items, together with edits, eviction and one another."""

import pickle

import numpy as np
import pytest

import diskreplay as dr


def add(store, start=0, length=10, **given):
    states = start + np.arange(length + 1.0)
    return store.add_episode(states, states[:-1], np.ones(length), terminated=True, **given)


@pytest.mark.parametrize("trim", [(0, 0, 3), (1, 3, None)])
def test_windows_do_not_run_across_a_trim_that_is_compacted(store, trim):
    for first in 0.0, 100.0:
        for step in range(6):
            store.add(first + step, 0.0, 0.0, first + step + 1, step == 5)
    store.flush()
    sources = store, dr.open(store.path)
    samplers = [dr.Sampler(source, 500, shape=dr.Windows(3, across=True), seed=0) for source in sources]

    def joins():
        windows = [sampler.sample()["observation"] for sampler in samplers]
        return [((own[:, 0] < 100) & (own[:, -1] >= 100)).any() for own in windows]

    assert joins() == [True, True]
    store.trim(*trim)
    assert joins() == [False, False]
    store.compact()
    assert joins() == [False, False]


def test_where_sees_the_end_that_a_trim_makes(store):
    add(store)
    ends, others = store.where(truncated=True), store.where(truncated=False)
    assert (len(ends), len(others)) == (0, 10)
    store.trim(0, 0, 5)
    assert (len(ends), len(others)) == (1, 4)
    assert not dr.Sampler(others, 100, seed=0).sample()["truncated"].any()
    store.undo()
    assert (len(ends), len(others)) == (0, 10)


def test_a_view_whose_field_is_renamed_does_not_drop_out_of_a_mix(store):
    add(store, intervened=np.arange(10) % 2 == 1)
    sampler = dr.Sampler(dr.Mix([(store.where(intervened=True), 1), (store, 1)]), 10)
    sampler.sample()
    store.rename("intervened", "human")
    for _ in range(2):
        with pytest.raises(dr.UnknownKey, match="renamed or dropped"):
            sampler.sample()
    store.undo()
    assert sampler.sample()["source"].sum() == 5


def test_steps_without_a_first_error_are_not_starved(store):
    add(store, length=100, expert=True)
    add(store, length=100, error=np.ones(100))
    sampler = dr.Sampler(store, 4000, select=dr.Prioritized(initial="error"), seed=0)
    assert sampler.sample()["expert"].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("rename", [{"error": "first"}, {"error": "first", "first": "other"}])
def test_first_errors_go_by_the_name_that_a_source_gives_them(store, rename):
    for error in 1e6, 1e-6:
        add(store, error=np.full(10, error), **{"first": np.full(10, 1 / error)} if "first" in rename else {})
    mix = dr.Mix([dr.Source(store, rename=rename)])
    sampler = dr.Sampler(mix, 50, select=dr.Prioritized(alpha=1, initial="first"), seed=0)
    assert not sampler.sample()["episode"].any()


def test_text_is_no_first_error(store):
    add(store, note=["a"] * 10)
    with pytest.raises(dr.InvalidInput, match="not one real number"):
        dr.Sampler(store, 4, select=dr.Prioritized(initial="note")).sample()


@pytest.mark.parametrize("select", [dr.Uniform, dr.Prioritized])
@pytest.mark.parametrize("anneals", [False, True])
def test_new_steps_keep_their_turn_when_a_batch_drawn_ahead_is_dropped(make_store, select, anneals):
    store = make_store(capacity=1000)
    add(store, expert=True)
    add(store, length=1000)
    sampler = dr.Sampler(store, 128, select=select(new_first=True), expert_ratio=0.0, prefetch=2, seed=0)
    added, led = set(), set()
    for turn in range(45):
        if turn < 40:
            added.update(add(store, length=8))
            sampler.expert_ratio = turn % 2 / 128 * anneals
        led.update(sampler.sample()["id"][:32])
    assert added <= led


@pytest.mark.parametrize("edit", ["undo", "trim and compact"])
def test_an_epoch_is_resumed_after_an_edit_has_unmade_some_of_its_items(store, edit):
    add(store)
    store.trim(0, 1)
    add(store, 100)
    add(store, 200)
    sampler = dr.Sampler(store, 1, shape=dr.Episodes(), select=dr.Epochs(), seed=0)
    sampler.sample()
    if edit == "undo":
        store.undo()
    else:
        store.trim(1, 0, 5)
        store.compact()
    resumed = pickle.loads(pickle.dumps(sampler))
    assert resumed.sample()["id"].tolist() == sampler.sample()["id"].tolist()
