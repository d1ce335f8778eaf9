"""What keeps a batch quick: few Python calls, and work that follows the change and not the store."""

import sys

import numpy as np
import pytest
from counting import numbered

import diskreplay as dr
from diskreplay.sampling.draw import item_table
from diskreplay.sampling.draw.items import ItemRule
from diskreplay.sampling.draw.selector import Selector, SelectorState
from diskreplay.sampling.engine import sources
from diskreplay.sampling.fill import kernels
from diskreplay.sampling.fill.plan import Plan
from diskreplay.sampling.fill.shape import Shape
from diskreplay.storage.read import page_cache
from diskreplay.store.read import compiled_table
from diskreplay.store.read.rows import Rows


def calls_of(job):
    """The Python functions that a job calls. Numba reports the calls of kernels too, and those are left out."""
    frames = []
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code) if event == "call" else None)
    try:
        job()
    finally:
        sys.setprofile(None)
    modules = kernels, item_table, compiled_table
    compiled = {own.py_func.__code__ for module in modules for own in vars(module).values() if hasattr(own, "py_func")}
    return [code.co_name for code in frames if code not in compiled]


@pytest.mark.parametrize("shape", [dr.Transitions(), dr.Transitions(n_step=3), dr.Windows(32)])
def test_a_steady_batch_after_an_add_makes_25_python_calls_at_most(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(page_cache, "_blocks_read", lambda: 0)  # steady means cached, however busy the machine is
    monkeypatch.setattr(sources, "_QUICK_SECONDS", 1e6)
    with dr.open(tmp_path / "ring", "a", capacity=1000) as store:
        sampler = dr.Sampler(store, 64, shape=shape)
        batches = []
        for step in range(1550):
            store.add(np.full(3, step), 0, 1.0, np.full(3, step + 1), truncated=step % 100 == 99)
            if step == 1200:
                store.flush()
            elif step >= 1500:
                batches.append(calls_of(sampler.sample))
    usual = sorted(batches, key=len)[len(batches) // 2]
    assert len(usual) <= 25, usual


@pytest.fixture
def rows_read(monkeypatch):
    """The sizes of the reads by which views test steps and priorities follow them."""
    sizes = []
    scan, ids_at = Rows.scan, Rows.ids_at
    monkeypatch.setattr(Rows, "scan", lambda rows, key, at: sizes.append(len(at)) or scan(rows, key, at))
    monkeypatch.setattr(Rows, "ids_at", lambda rows, at, read: sizes.append(len(at)) or ids_at(rows, at, read))
    return sizes


@pytest.mark.parametrize("select", [dr.Uniform(), dr.Prioritized()])
@pytest.mark.parametrize("by", ["this handle", "another"])
def test_an_edit_costs_a_sampler_its_episode_and_not_the_store(store, rows_read, select, by):
    ids = numbered(store, *[50] * 100, good=np.ones(50, bool))
    store.flush()
    reader = store if by == "this handle" else dr.open(store.path)
    sampler = dr.Sampler(reader.where(good=True), 1, select=select)
    assert sampler.available == 5000
    edits = [
        (lambda: store.update(ids[70:72], good=[False, False]), 4998),
        (lambda: store.update(ids[71:72], good=[True]), 4999),
        (lambda: store.delete([5]), 4949),
        (lambda: store.trim(7, 10), 4939),
        (lambda: store.set_info([9], note="late"), 4939),
    ]
    for edit, left in edits:
        edit()
        store.flush()
        reader.refresh()
        rows_read.clear()
        assert sampler.available == left
        assert sum(rows_read) < 500


class EveryOther(Shape):
    """A new shape needs no more than this."""

    offsets = np.array([-2, 0, 2])
    rule = ItemRule(lag=2)
    required_keys = ("mask",)


def test_a_new_shape_only_says_which_rows_it_holds(store):
    numbered(store, 4)
    (batch,) = dr.Sampler(store, 8, shape=EveryOther(), select=dr.Epochs())
    rows = sorted(zip(batch["action"].tolist(), batch["mask"].tolist(), strict=True))
    assert rows == [([0, 0, 2], [False, True, True]), ([0, 1, 3], [False, True, True])]


def test_returns_of_a_new_shape_sum_the_steps_between_its_rows(store):
    store.add_episode(np.arange(9), np.arange(8), np.ones(8), truncated=True)
    batch = dr.Sampler(store, 32, shape=EveryOther(), transforms=[dr.Returns(1)]).sample()
    assert np.array_equal(batch["return"], 8 - batch["action"])


@pytest.mark.parametrize("offsets", [np.array([0, -3]), np.array([-6, -3]), np.array([0, 0]), np.arange(2.0), [0, 1]])
def test_a_new_shape_with_unfit_offsets_is_refused(store, offsets):
    shape = EveryOther()
    shape.offsets = offsets
    with pytest.raises(dr.InvalidInput, match="rising array"):
        dr.Sampler(store, 8, shape=shape)


class Backwards(Selector):
    """Its items are a strided view, which the kernels are not compiled for."""

    def start(self, context):
        return BackwardsState(context)


class BackwardsState(SelectorState):
    def draw(self, size):
        return {0: self.pools[0].pick(np.arange(2 * size))[::-2]}


def test_a_new_selector_may_give_its_items_in_any_layout(store):
    numbered(store, 8)
    assert dr.Sampler(store, 4, select=Backwards()).sample()["action"].tolist() == [7, 5, 3, 1]


def test_a_new_selector_is_told_of_its_mistakes(store):
    numbered(store, 7)
    with pytest.raises(AssertionError, match="no item has such a number"):
        dr.Sampler(store, 4, select=Backwards()).sample()
    with pytest.raises(dr.InvalidInput, match="cannot keep to a working set"):
        dr.Sampler(store, 2, select=Backwards(), working_set=1e6)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_batch_whose_read_is_interrupted_is_the_next_one(store, monkeypatch, prefetch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    numbered(store, 20)
    sampler, twin = (dr.Sampler(store, 4, select=dr.Epochs(), seed=0, prefetch=prefetch) for _ in range(2))
    for _ in range(5):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Plan, "read", interrupt)
            sampler.sample()
        assert sampler.sample()["id"].tolist() == twin.sample()["id"].tolist()


def test_ids_stay_right_when_a_batch_of_envs_follows_single_steps_before_a_commit(store):
    ids = [store.add(0, 0, 0.0, 1)]
    sampler = dr.Sampler(store, 64)
    sampler.sample()
    for step in range(3):
        ids += store.add_batch([step] * 2, [2 * step + 1, 2 * step + 2], [0.0] * 2, [step + 1] * 2).tolist()
        batch = sampler.sample()
        assert batch["id"].tolist() == [ids[action] for action in batch["action"]]
