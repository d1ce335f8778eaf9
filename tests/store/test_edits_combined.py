"""Edits together with one another, with a ring, and with other handles."""

from contextlib import nullcontext

import numpy as np
import pytest

import diskreplay as dr


def add(store, reward=1.0, **extras):
    store.add_episode(np.arange(4.0), np.arange(3.0), np.full(3, reward), truncated=True, **extras)


@pytest.mark.parametrize("between", ["compact", "add"])
def test_returns_follow_a_reward_that_gets_its_name_back(store, between):
    add(store, dense=np.full(3, 5.0))
    add(store, dense=np.full(3, 5.0))
    store.rename("reward", "sparse")
    store.rename("dense", "reward")
    if between == "compact":
        store.delete([0])
        store.compact()
    else:
        add(store, 5.0, sparse=np.ones(3))
    store.rename("reward", "dense")
    store.rename("sparse", "reward")
    assert set(dr.open(store.path).episodes["return"]) == {3}


def test_a_mask_of_a_segment_is_refused_once_the_ring_has_turned(tmp_path):
    with dr.open(tmp_path / "ring", "a", capacity=9) as store:
        for reward in range(3):
            add(store, reward)
        mask = store.online.episodes["return"] == 3
        add(store)
        with pytest.raises(dr.InvalidInput, match="come and gone"):
            store.online.select(mask)


def test_mark_expert_moves_the_steps_that_its_handle_had_not_seen(store):
    with dr.open(store.path, "a") as labeller:
        for step in range(6):
            store.add(float(step), step, 0.0, step + 1.0)
            store.flush()
            if step == 2:
                labeller.refresh()
        labeller.mark_expert([0])
        assert (len(labeller.expert), len(labeller.online)) == (6, 0)


@pytest.mark.parametrize("within", [nullcontext, dr.Store.transaction])
@pytest.mark.parametrize("own", [{"fps": 30}, {"robot": "quadruped"}])
def test_copy_does_not_write_over_attributes_of_the_target(store, tmp_path, within, own):
    add(store)
    store.flush()
    dr.copy(store.path, tmp_path / "copy")
    store.update_attrs({"robot": "arm"})
    dr.copy(store.path, tmp_path / "copy")
    with dr.open(tmp_path / "copy", "a") as target, within(target):
        target.update_attrs(own)
    add(store)
    store.flush()
    with pytest.raises(dr.AlreadyExists, match="has edits"):
        dr.copy(store.path, tmp_path / "copy")
    assert dr.open(tmp_path / "copy").attrs == {"robot": "arm"} | own


@pytest.mark.parametrize("shard", [None, (0, 1)])
def test_copies_and_shares_follow_the_attributes_of_their_source(store, tmp_path, shard):
    for attrs in {"fps": 30, "robot": "arm"}, {"fps": 15}, {"robot": None}:
        add(store)
        store.update_attrs(attrs)
        store.flush()
        dr.copy(store.path, tmp_path / "copy", shard=shard)
    copy = dr.open(tmp_path / "copy")
    assert (len(copy), copy.attrs["fps"]) == (9, 15)
