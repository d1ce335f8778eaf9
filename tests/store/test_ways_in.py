"""Every way of adding steps: the same steps give the same episodes."""

import multiprocessing

import numpy as np
import pytest

import diskreplay as dr

EPISODES = [(3, "terminated"), (1, "truncated"), (5, "truncated"), (1, "terminated"), (4, "terminated")]


def steps(flags):
    """Each step as the arguments of `add`."""
    for number, (length, end) in enumerate(EPISODES):
        for step in range(length):
            now = 100.0 * number + step
            yield now, step, now / 2, now + 1, flags(end if step == length - 1 else None)


SPELLINGS = {
    "both": lambda end: {"terminated": end == "terminated", "truncated": end == "truncated"},
    "done and truncated": lambda end: {"done": end is not None, "truncated": end == "truncated"},
    "done and terminated": lambda end: {"done": end is not None, "terminated": end == "terminated"},
}


def one_by_one(add, flags):
    for *values, own in steps(flags):
        add(*values, **own)


def as_batches(add_batch, flags):
    for *values, own in steps(flags):
        add_batch(*([value, value] for value in values), mask=[False, True], **own)


def taking_turns(store, flags):
    """`add`, `add_batch` and streams of both sorts take turns. The others' steps are deleted afterwards."""
    ours, lone, vector = store.stream(), store.stream(), store.stream(2)
    for turn, (*values, own) in enumerate(steps(flags)):
        ours.add(*values, **own)
        for add in store.add, lone.add:
            add(-1.0 - turn, 0, 0.0, -2.0 - turn, info={"other": True})
        for add in store.add_batch, vector.add_batch:
            add(np.full(2, -1.0 - turn), [0, 0], [0.0, 0.0], np.full(2, -2.0 - turn), info={"other": True})
    assert store.where(other=True).episodes["length"].tolist() == [turn + 1] * 6
    store.delete(store.where(other=True))


def whole(store, flags):
    for number, (length, end) in enumerate(EPISODES):
        observations = 100.0 * number + np.arange(length + 1)
        store.add_episode(observations, np.arange(length), observations[:-1] / 2, **flags(end))


def from_blocks(store, flags):
    with dr.open(store.path.with_name("source"), "a") as source:
        whole(source, flags)
        for block in source.blocks(max_bytes=1):
            store.add_block(block)


WAYS = {
    "add": lambda store, flags: one_by_one(store.add, flags),
    "add with commits": lambda store, flags: one_by_one(lambda *a, **k: (store.add(*a, **k), store.flush()), flags),
    "add_batch": lambda store, flags: as_batches(store.add_batch, flags),
    "stream": lambda store, flags: one_by_one(store.stream().add, flags),
    "vector stream": lambda store, flags: as_batches(store.stream(2).add_batch, flags),
    "taking turns": taking_turns,
    "add_episode": whole,
    "add_block": from_blocks,
}


@pytest.mark.parametrize("continuity", [{}, {"continuity": "flags"}], ids=["default", "flags"])
@pytest.mark.parametrize("flags", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_same_steps_give_the_same_episodes(tmp_path, way, flags, continuity):
    with dr.open(tmp_path / "store", "a", **continuity) as store:
        way(store, flags)
    store = dr.open(tmp_path / "store")
    assert list(zip(store.episodes["length"], store.episodes["end"], strict=True)) == EPISODES
    for number, (length, _) in enumerate(EPISODES):
        found = store.episode(number)
        assert found["observation"].tolist() == [100 * number + step for step in range(length + 1)]
        assert found["reward"].tolist() == (found["observation"][:-1] / 2).tolist()


def rescaled(store, add):
    """Each observation comes back a little changed, as from a normaliser whose statistics move."""
    for step in range(40):
        add(store, step + 0.25, 0, 1.0, step + 1.0, step % 20 == 19)


ADDS = {
    "add": dr.Store.add,
    "add_batch": lambda store, *values: store.add_batch(*([value] for value in values)),
}


@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
@pytest.mark.parametrize(
    "options",
    [
        {"shape": dr.Transitions(n_step=3)},
        {"shape": dr.Transitions(frame_stack=2)},
        {"shape": dr.Windows(4)},
        {"shape": dr.Episodes()},
        {"transforms": [dr.Returns(0.9)]},
        {"transforms": [dr.Goals(future=1)]},
    ],
)
def test_neighbours_are_not_read_from_steps_that_were_all_cut_apart(tmp_path, add, options):
    with dr.open(tmp_path / "cut", "a") as store:
        rescaled(store, add)
        sampler = dr.Sampler(store, 8, **options)
        for _ in range(2):
            with pytest.raises(dr.InvalidInput, match=r'store\.stream\(\).*continuity="flags"'):
                sampler.sample()
        assert len(dr.Sampler(store, 8).sample()["id"]) == 8
    with dr.open(tmp_path / "flags", "a", continuity="flags") as store:
        rescaled(store, add)
        assert store.episodes["length"].tolist() == [20, 20]
        assert store.episode(0)["observation"][:-1].tolist() == [step + 0.25 for step in range(20)]
        assert len(dr.Sampler(store, 8, **options).sample()["id"]) == 8


def test_the_first_steps_of_many_envs_are_no_cuts(store):
    store.add_batch(np.arange(64.0), np.zeros(64), np.ones(64), np.arange(64.0) + 100)
    assert dr.Sampler(store, 8, shape=dr.Transitions(n_step=3)).sample()["reward"].tolist() == [1] * 8


def test_closing_inside_a_take_keeps_its_newest_step(make_store):
    store = make_store()
    with pytest.raises(SystemExit), store.record() as take:
        for step in range(3):
            take.add(step, step)
        store.close()
        raise SystemExit
    assert dr.open(store.path).episode(0)["action"].tolist() == [0, 1, 2]


def add_and_keep_open(path):
    global kept_open
    kept_open = dr.open(path, "a")
    kept_open.add(0, 0, 0.0, 1)


def test_a_pool_that_ends_its_workers_loses_none_of_their_steps(tmp_path):
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=None) as pool:
        pool.map(add_and_keep_open, [tmp_path / "store"] * 2, chunksize=1)
    assert len(dr.open(tmp_path / "store")) == 2


LAST, NONE = np.arange(4) == 3, np.zeros(4, bool)


@pytest.mark.parametrize(
    ("flags", "end"),
    [
        ({"done": LAST, "terminated": True}, "terminated"),
        ({"done": True, "terminated": LAST}, "terminated"),
        ({"done": True, "truncated": NONE}, "terminated"),
        ({"done": True, "truncated": LAST}, "truncated"),
        ({"done": LAST, "truncated": True}, "truncated"),
    ],
)
def test_a_single_flag_of_an_episode_is_that_of_its_last_step(store, flags, end):
    store.add_episode(np.arange(5.0), np.zeros(4), **flags)
    assert store.episodes["end"].tolist() == [end]
    assert store.episode(0)[end].tolist() == LAST.tolist()
    assert not store.episode(0)["terminated"][:-1].any()


def test_an_episode_that_is_done_twice_is_refused(store):
    with pytest.raises(dr.InvalidInput, match="step 1 of 4, so these are several episodes"):
        store.add_episode(np.arange(5.0), np.zeros(4), done=[0, 1, 0, 1])
    assert len(store) == 0
