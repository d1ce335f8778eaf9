"""Every call that takes ids or chooses episodes, against narrowed, stale, foreign and empty ids and missing labels."""

import pickle

import numpy as np
import pytest

import diskreplay as dr


def episode(store, value, length=4, **options):
    return store.add_episode(np.full(length + 1, value), np.full(length, value), np.full(length, 1.0), True, **options)


def contents(store):
    return [(store.episode(n)["reward"].tolist(), store.episode_info(n)) for n in range(store.num_episodes)]


def prioritized(store):
    return dr.Sampler(store, 4, seed=0, select=dr.Prioritized())


TAKE_STEP_IDS = {
    "update": lambda store, ids: store.update(ids, reward=np.full(len(ids), -5.0)),
    "get": lambda store, ids: dr.Sampler(store, 1).get(ids, missing="mask"),
    "update_priorities": lambda store, ids: prioritized(store).update_priorities(ids, np.ones(len(ids))),
}
TAKE_EPISODE_IDS = {
    "select_ids": lambda store, ids: store.select_ids(ids),
    "restore": lambda store, ids: store.restore(ids),
}
CHOOSE_EPISODES = {
    "select": lambda store, which: store.set_info(store.select(which), touched=True),
    "set_info": lambda store, which: store.set_info(which, touched=True),
    "delete": lambda store, which: store.delete(which),
    "mark_expert": lambda store, which: store.mark_expert(which),
}


def touched(store):
    """The actions of the episodes that are no longer plain online ones."""
    plain = [
        store.online.episode(n)["action"][0]
        for n in range(store.online.num_episodes)
        if "touched" not in store.online.episode_info(n)
    ]
    return sorted(set(range(3)) - set(plain))


@pytest.fixture
def mixed(store):
    """Its online steps have ids that do not fit 32 bits."""
    episode(store, 0, expert=True)
    store.ids = episode(store, 1)
    assert store.ids[0] >= 1 << 32
    return store


@pytest.mark.parametrize("call", TAKE_STEP_IDS.values(), ids=TAKE_STEP_IDS)
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.float32, np.float64])
def test_narrowed_step_ids_are_refused(mixed, call, dtype):
    before = contents(mixed)
    with pytest.raises(dr.InvalidType, match=r"int64|whole numbers"):
        call(mixed, mixed.ids.astype(dtype))
    assert contents(mixed) == before


@pytest.mark.parametrize("call", TAKE_EPISODE_IDS.values(), ids=TAKE_EPISODE_IDS)
def test_narrowed_episode_ids_are_refused_only_if_they_may_have_wrapped(store, call):
    episode(store, 0)
    store.delete([0])
    call(store, np.array([0], np.int8))
    for value in range(130):
        episode(store, value, 1)
    with pytest.raises(dr.InvalidType, match="int64"):
        call(store, np.array([0], np.int8))


@pytest.mark.parametrize("call", TAKE_STEP_IDS.values(), ids=TAKE_STEP_IDS)
def test_ids_of_evicted_steps_touch_no_other(make_store, call):
    store = make_store(capacity=4)
    stale = episode(store, 0)
    episode(store, 1)
    before = contents(store)
    result = call(store, stale)
    assert contents(store) == before and (result is None or not result["found"].any())


def test_ids_from_another_store_of_a_mix_are_refused(store, make_store):
    other = make_store("other")
    episode(store, 0), episode(other, 1)
    batch = dr.Sampler(dr.Mix([(store, 1), (other, 1)]), 4).sample()
    before = contents(store)
    with pytest.raises(dr.DiskReplayError, match="Mix"):
        TAKE_STEP_IDS["update"](store, batch["id"])
    assert contents(store) == before
    assert dr.Sampler(store, 1).get(batch["id"], missing="mask")["found"].tolist() == [True, True, False, False]


@pytest.mark.parametrize("name", ["update", "update_priorities", *TAKE_EPISODE_IDS, *CHOOSE_EPISODES])
@pytest.mark.parametrize("nothing", [[], np.zeros(0, np.int64)], ids=["list", "array"])
def test_an_empty_choice_changes_nothing(mixed, name, nothing):
    before = contents(mixed), len(mixed.expert)
    (TAKE_STEP_IDS | TAKE_EPISODE_IDS | CHOOSE_EPISODES)[name](mixed, nothing)
    assert (contents(mixed), len(mixed.expert)) == before


@pytest.mark.parametrize("call", CHOOSE_EPISODES.values(), ids=CHOOSE_EPISODES)
@pytest.mark.parametrize(
    ("mask", "chosen"),
    [
        (lambda table: ~table["success"], [1]),
        (lambda table: table["success"], [0]),
        (lambda table: table["score"] < 0.5, [1]),
        (lambda table: table["task"] != "lift", [1]),
        (lambda table: ~table.has("success"), [2]),
    ],
)
def test_a_missing_label_chooses_nothing(store, call, mask, chosen):
    episode(store, 0, info={"success": True, "score": 1.0, "task": "lift"})
    episode(store, 1, info={"success": False, "score": 0.1, "task": "push"})
    episode(store, 2)
    call(store, mask(store.episodes))
    assert touched(store) == chosen


@pytest.mark.parametrize("call", CHOOSE_EPISODES.values(), ids=CHOOSE_EPISODES)
def test_a_mask_is_refused_once_a_ring_has_moved_on(tmp_path, call):
    with dr.open(tmp_path / "ring", "a", capacity=8) as store:
        episode(store, 0), episode(store, 1)
        mask = store.episodes["id"] == 1
        episode(store, 2)
        with pytest.raises(dr.InvalidInput, match="come and gone"):
            call(store, mask)
        assert touched(store) == [0]


def labelled(store, value):
    """All have a task, and every other one has a score."""
    episode(store, value, info={"task": str(value)} | ({"score": value} if value % 2 else {}))


MASKS = {
    "a comparison": lambda columns: columns["id"] == 1,
    "text": lambda columns: columns["task"] == "1",
    "a label that some lack": lambda columns: ~(columns["score"] != 1),
    "several columns": lambda columns: (columns["return"] / columns["length"] > 0) & (columns["score"] == 1),
    "isin": lambda columns: np.isin(columns["task"], ["1", "7"]),
    "has": lambda columns: columns.has("score"),
    "columns": lambda columns: (columns.columns(["id"])["id"] == 1).copy(),
}


@pytest.mark.parametrize("make", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("call", CHOOSE_EPISODES.values(), ids=CHOOSE_EPISODES)
def test_reading_columns_again_does_not_make_an_old_mask_pass(tmp_path, call, make):
    with dr.open(tmp_path / "ring", "a", capacity=8) as store:
        labelled(store, 0), labelled(store, 1)
        mask = make(store.episodes)
        labelled(store, 2)
        fresh = store.episodes["length"] > 0
        for stale in mask, fresh & mask, (store.episodes["score"] > 0) & fresh & mask:
            with pytest.raises(dr.InvalidInput, match="come and gone"):
                call(store, stale)
        assert touched(store) == [0]

        call(store, make(store.episodes))
        assert touched(store) == [0, 1]


def test_a_mask_is_refused_by_an_equal_view_and_as_a_list(tmp_path):
    with dr.open(tmp_path / "ring", "a", capacity=8) as store:
        episode(store, 0, info={"task": "lift"}), episode(store, 1, info={"task": "lift"})
        mask = store.where(task="lift").episodes["id"] == 1
        flags = [id == 1 for id in store.episodes["id"]]
        episode(store, 2, info={"task": "lift"})
        for view, stale in (store.where(task="lift"), mask), (store, flags):
            with pytest.raises(dr.InvalidInput, match="come and gone"):
                view.select(stale)


def test_a_mask_of_one_view_may_choose_from_another_that_is_paired_with_it(store):
    for value in range(4):
        episode(store, value, info={"arm": "left" if value < 2 else "right"})
    mask = store.where(arm="left").episodes["id"] == 1
    assert store.where(arm="right").select(mask).episodes["id"].tolist() == [3]


def test_ids_that_were_read_earlier_may_go_into_a_new_mask(tmp_path):
    with dr.open(tmp_path / "ring", "a", capacity=8) as store:
        episode(store, 0), episode(store, 1)
        old = store.episodes["id"]
        episode(store, 2)
        new = store.episodes["id"]
        for mask in np.isin(new, old), new == old[-1:], (new[:, None] == old[None]).any(axis=1):
            assert store.select(mask).episodes["id"].tolist() == [1]


def test_columns_act_as_plain_arrays(store):
    for value in range(4):
        labelled(store, value)
    ids, scores = store.episodes["id"], store.episodes["score"]
    assert repr(ids) == "array([0, 1, 2, 3])"
    numbers = ids.max(), ids.mean(), ids.std(), np.median(ids), np.nanstd(ids / 2), (ids > 1).any(), scores.mean()
    assert all(isinstance(number, np.generic) for number in numbers)
    for column in ids, scores, ids + scores, (ids > 0) & (scores > 1), (scores > 1) & (ids > 0):
        assert b"diskreplay" not in pickle.dumps(column)
        assert pickle.loads(pickle.dumps(column)).tolist() == column.tolist()


@pytest.mark.parametrize("name", ["set_info", "delete", "mark_expert"])
def test_a_view_of_another_store_is_refused(store, make_store, name):
    other = make_store("other")
    for value in range(3):
        episode(store, value), episode(other, value)
    with pytest.raises(dr.DiskReplayError, match="the view is of"):
        CHOOSE_EPISODES[name](store, other.select([0]))
    assert touched(store) == []


def test_a_view_follows_its_name_to_another_field(store):
    for value in range(3):
        store.add_episode(np.zeros(3), np.full(2, value), bad=np.full(2, value == 0), worse=np.full(2, value == 2))
    view = store.where(bad=True)
    assert view.episodes["id"].tolist() == [0]
    store.drop("bad")
    store.rename("worse", "bad")
    store.delete(view)
    assert touched(store) == [2]


def test_whole_episodes_are_not_taken_for_a_view_of_some_of_their_steps(store):
    store.add_episode(np.zeros(4), np.arange(3), bad=[True, False, False])
    for job in store.delete, lambda view: list(view.blocks()):
        with pytest.raises(dr.InvalidInput, match="select_ids"):
            job(store.where(bad=True))
    assert len(store) == 3
