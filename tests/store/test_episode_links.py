"""Which episode follows which: the same env's, with no gap in the recording."""

import gymnasium as gym
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.integrations.gymnasium import Record, RecordVector
from diskreplay.store.read.episode_links import previous_episodes
from diskreplay.store.view import handle_of, selection_of


def predecessors(view):
    """The position of each episode's predecessor in the view, or None."""
    handle = handle_of(view)
    previous = handle.read(lambda: previous_episodes(handle.index, selection_of(view).places()))
    positions = {id: position for position, id in enumerate(view.episodes["id"].tolist())}
    return [positions.get(id) for id in previous.tolist()]


def test_an_episode_follows_the_last_unless_there_is_a_gap(make_store, kind):
    store = make_store()
    store.add(0, 0, 0.0, 1, terminated=True)
    store.add(2, 0, 0.0, 3, truncated=True, info={"task": "lift"})
    store.add(4, 0, 0.0, 5)
    store.add(9, 0, 0.0, 10, terminated=True)  # a jump
    store.cut()
    store.add(0, 0, 0.0, 1, terminated=True)
    store.add_episode([0, 1], [0], terminated=True)
    store.add(0, 0, 0.0, 1, terminated=True)
    expected = [None, 0, 1, None, None, None, 4]
    assert predecessors(store) == expected
    store.close()
    with dr.open(store.path, "a") as store:
        store.add(0, 0, 0.0, 1)
        assert predecessors(store) == [*expected, None]
        assert [store.episode_info(position) for position in (1, 2)] == [{"task": "lift"}, {}]
    assert not dr.verify(store.path).problems


def record_envs(store, steps):
    """Each action is its env's number."""
    chance = np.random.default_rng(0)
    for step in range(steps):
        store.add_batch(np.full(3, step), np.arange(3), None, np.full(3, step + 1), chance.random(3) < 0.3)
        if step % 7 == 0:
            store.flush()


def by_env(view):
    expected, last = [], {}
    for position in range(view.num_episodes):
        env = view.episode(position)["action"][0]
        expected.append(last.get(env))
        last[env] = position
    return expected


def test_a_ring_keeps_each_env_s_order(tmp_path):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=50) as store:
        record_envs(store, 60)
        assert predecessors(store) == by_env(store) == predecessors(dr.open(store.close() or store.path))
    assert not dr.verify(store.path).problems


def test_copies_keep_it_and_never_join_across_what_they_leave_out(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        record_envs(store, 30)
    expected = by_env(store)
    dr.merge([store.path, store.path], tmp_path / "merged.h5")
    again = [None if position is None else position + len(expected) for position in expected]
    assert predecessors(dr.open(tmp_path / "merged.h5")) == expected + again

    chosen = store.select(np.arange(len(expected)) % 4 > 0)
    with dr.open(tmp_path / "b.zarr", "a") as copy:
        for block in chosen.blocks(max_bytes=400):
            copy.add_block(block)
        assert predecessors(copy) == predecessors(chosen)


def test_compacting_keeps_it(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        record_envs(store, 30)
    with dr.open(store.path, "a") as store:
        store.delete([4])
        expected = predecessors(store)
        store.compact()
        assert predecessors(store) == expected and any(expected)


def test_a_recorded_env_links_episodes_that_ran_to_their_end(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        env = Record(gym.make("CartPole-v1", max_episode_steps=2), store)
        for steps in 2, 2, 1, 2, 2:
            env.reset()
            for _ in range(steps):
                env.step(0)
        assert predecessors(store) == [None, 0, 1, None, 3]


@pytest.mark.parametrize("resets", [False, True])
def test_recorded_vector_envs_are_linked_env_by_env(tmp_path, resets):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        envs = RecordVector(gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=2), store)
        envs.reset()
        for step in range(7):
            envs.step(np.arange(2))
            if resets and step == 1:
                envs.reset()
        assert predecessors(store) == by_env(store) == [None, None, 0, 1, 2, 3]
