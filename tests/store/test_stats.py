"""`stats` against NumPy on plain lists."""

import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from sampling_model import Model, observe

import diskreplay as dr
from diskreplay.store import stats


def check(found, rows, leaf=None):
    rows = np.asarray(rows, np.float64)
    assert list(found) == ["mean", "std", "min", "max"]
    for name, value in found.items():
        value = value if leaf is None else value[leaf]
        assert (value.dtype, value.shape) == (np.float64, rows.shape[1:])
        assert np.allclose(value, getattr(rows, name)(0), 1e-10, 1e-10), name


def check_view(view, episodes):
    steps = [(step, own.observations[n]) for own in episodes for n, step in enumerate(own.steps) if step["visible"]]
    observations, found = observe([frame for _, frame in steps]), view.stats("observation")
    for leaf, rows in observations.items():
        check(found, rows, leaf)
    check(view.stats("observation/state"), observations["state"])
    for name in "action", "reward":
        check(view.stats(name), [step[name] for step, _ in steps])


@pytest.mark.parametrize("capacity", [None, 50])
def test_stats_follow_growth_and_eviction_in_every_view(make_store, monkeypatch, capacity):
    monkeypatch.setattr(stats, "_ELEMENTS", 20)
    model = Model(store := make_store(capacity=capacity))
    for _ in range(3):
        episodes = model.fill().visible()
        check_view(store, episodes)
        check_view(store.expert, [episode for episode in episodes if episode.expert])
        check_view(store.online, [episode for episode in episodes if not episode.expert])
        check_view(store.select([5, 0, -1]), [episodes[n] for n in (5, 0, -1)])
    store.close()
    with dr.open(store.path) as reader:
        check_view(reader, episodes)


def test_a_small_spread_survives_a_large_mean(make_store):
    values = 1e9 + np.random.default_rng(0).normal(size=300_001) * 1e-3
    (store := make_store()).add_episode(values, np.zeros(300_000, bool))
    assert store.stats("observation")["std"] == pytest.approx(values[:-1].std(), rel=1e-4)


def test_tuples_booleans_and_late_extras(make_store):
    store = make_store()
    store.add_episode((np.arange(3), np.array([True, False, True])), np.zeros(2))
    store.add_episode((np.arange(3), np.array([True, True, False])), np.zeros(2), value=[4.0, 8.0])
    found = store.stats("observation")
    assert isinstance(found["mean"], tuple)
    check(found, [0, 1, 0, 1], 0)
    check(found, [1, 0, 1, 1], 1)
    check(store.stats("observation/1"), [1, 0, 1, 1])
    check(store.stats("value"), [0, 0, 4, 8])
    check(store.stats("reward"), [0, 0, 0, 0])


def test_a_nan_shows_in_its_own_element_only(make_store):
    (store := make_store()).add_episode(np.zeros(3), np.array([[1, np.nan], [3, 0]]))
    expected = {"mean": [2, np.nan], "std": [1, np.nan], "min": [1, np.nan], "max": [3, np.nan]}
    np.testing.assert_equal(store.stats("action"), expected)


def test_what_has_no_statistics_is_refused(make_store):
    store = make_store()
    with pytest.raises(dr.NotEnoughData, match="no steps"):
        store.stats("observation")
    store.add_episode(np.zeros(2), np.zeros(1, complex))
    with pytest.raises(dr.NotEnoughData, match="no steps"):
        store.expert.stats("observation")
    with pytest.raises(dr.UnknownKey, match="Use one of: observation, action"):
        store.stats("state")
    with pytest.raises(dr.InvalidType, match="complex"):
        store.stats("action")


def test_stats_take_bounded_memory(make_store):
    store, frames = make_store(), np.arange(1600) % 251
    store.add_episode(np.broadcast_to(frames.astype(np.uint8)[:, None, None], (1600, 200, 200)), np.zeros(1600))
    store.close()
    with dr.open(store.path) as reader:
        tracemalloc.start()
        found = reader.stats("observation")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert np.allclose(found["mean"], frames.mean()) and np.allclose(found["std"], frames.std())
    assert peak < 40 << 20  # the field is 61 MiB, and eight times that as float64


CHURN = """
import numpy as np

def churn(store, stop):
    frames = np.broadcast_to(np.uint8([1, 3] * 20)[:, None, None], (40, 100, 100))
    while not stop():
        store.add_episode(frames, np.zeros(40), terminated=True)
        store.flush()
"""


def check_while_it_turns(store):
    """The ring holds whole episodes, of ones and threes in equal numbers, and takes several blocks to read."""
    while len(store) < store.capacity:
        store.refresh()
    for _ in range(5):
        found = store.stats("observation")
        assert np.allclose(found["mean"], 2) and np.allclose(found["std"], 1)


def test_stats_of_a_ring_that_another_thread_turns(tmp_path):
    exec(CHURN, names := {})
    with dr.open(tmp_path / "ring.zarr", "a", capacity=1000) as store:
        stop = threading.Event()
        (writer := threading.Thread(target=names["churn"], args=(store, stop.is_set))).start()
        try:
            check_while_it_turns(store)
        finally:
            stop.set()
            writer.join()


@pytest.mark.slow
def test_stats_of_a_ring_that_another_process_turns(tmp_path):
    dr.open(path := tmp_path / "ring.zarr", "a", capacity=1000).close()
    script = f"{CHURN}\nimport diskreplay\nchurn(diskreplay.open({str(path)!r}, 'a'), bool)"
    with subprocess.Popen([sys.executable, "-c", script]) as writer, dr.open(path) as store:
        try:
            check_while_it_turns(store)
        finally:
            writer.kill()


def add_frames(store, value, count):
    store.add_episode(np.full((count, 100, 100), value, np.uint8), np.zeros(count))
    store.flush()


@pytest.mark.parametrize("evicted", [1, 1950])
def test_steps_evicted_during_the_pass_are_left_out(make_store, monkeypatch, evicted):
    store, add, pending = make_store(capacity=2000), stats.Summary.add, [evicted]
    for _ in range(20):
        add_frames(store, 1, 100)

    def evict_and_add(moments, rows):
        while pending:
            add_frames(store, 9, pending.pop())
        add(moments, rows)

    monkeypatch.setattr(stats.Summary, "add", evict_and_add)
    assert (store.stats("observation")["mean"] == 1).all()


def test_a_reader_that_the_ring_has_lapped_still_gets_stats(make_store):
    add_frames(store := make_store(capacity=200), 1, 200)
    with dr.open(store.path) as reader:
        for _ in range(40):
            add_frames(store, 9, 200)
        assert np.unique(reader.stats("observation")["mean"]).tolist() in ([1], [9])
