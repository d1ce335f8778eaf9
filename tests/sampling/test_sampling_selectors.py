"""Which items are drawn, how often, and in which order after a resume."""

import itertools
import json
import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest
from counting import assert_frequencies, drawn, numbered

import diskreplay as dr
from diskreplay.sampling.draw.permutation import Permutation
from diskreplay.sampling.draw.randomness import source_of
from diskreplay.sampling.draw.sum_tree import SumTree, descend
from diskreplay.sampling.sampler import stream_of


@pytest.mark.parametrize("select", [dr.Uniform(), dr.Uniform(replace=False), dr.Prioritized(), dr.Epochs()])
def test_every_item_is_equally_likely_whatever_its_episode_or_segment(store, select):
    numbered(store, 3, 40, expert=True)
    store.flush()
    numbered(store, 1, 7, 49, first=43)
    assert_frequencies(drawn(dr.Sampler(store, 50, seed=0, select=select), 400), np.ones(100))
    starts = drawn(dr.Sampler(store, 50, seed=0, select=select, shape=dr.Windows(4)), 400)[:, 0]
    assert_frequencies(starts, np.concatenate([np.arange(n) <= n - 4 for n in (3, 40, 1, 7, 49)]))


def test_views_of_thousands_of_episodes_are_drawn_evenly(store):
    numbered(store, *[1, 2, 3] * 900)
    chosen = np.arange(2700) % 5 > 1
    sampler = dr.Sampler(store.select(chosen), 4000, seed=0)
    assert_frequencies(drawn(sampler, 20), np.repeat(chosen, [1, 2, 3] * 900))


def test_expert_ratio_is_exact_and_expert_fills_while_online_is_empty(store):
    sampler = dr.Sampler(store, 10, expert_ratio=0.25)
    assert sampler.available == 0
    with pytest.raises(dr.NotEnoughData):
        sampler.sample()
    numbered(store, 5, expert=True)
    assert sampler.sample()["expert"].all()
    numbered(store, 500)
    assert sampler.sample()["expert"].tolist() == [True] * 2 + [False] * 8
    assert [dr.Sampler(store, 4, expert_ratio=ratio).available for ratio in (0, 0.5, 1)] == [500, 505, 5]
    with pytest.raises(dr.NotEnoughData, match="no expert steps"):
        dr.Sampler(store.online, 10, expert_ratio=0.25).sample()


def test_an_empty_source_of_a_mix_yields_its_share(store):
    sampler = dr.Sampler(dr.Mix([(store.expert, 0.7), (store.online, 0.2), (store, 0.1)]), 9)
    numbered(store, 3)
    assert np.bincount(sampler.sample()["source"]).tolist() == [0, 6, 3]
    numbered(store, 3, expert=True)
    assert np.bincount(sampler.sample(batches=10)["source"].ravel()).tolist() == [63, 18, 9]


@pytest.mark.parametrize("select", [dr.Uniform(replace=False), dr.Prioritized(replace=False)])
def test_too_few_items_for_a_batch_without_repeats(store, select):
    numbered(store, 5)
    sampler = dr.Sampler(store, 8, select=select)
    with pytest.raises(dr.NotEnoughData, match="offers 5 items"):
        sampler.sample()
    assert sorted(sampler.sample(sampler.available)["action"]) == [0, 1, 2, 3, 4]


def test_the_same_seed_gives_the_same_batches_whenever_the_commits_fall(tmp_path):
    def run(name, flush_every):
        with dr.open(tmp_path / name, "a", capacity=50) as store:
            samplers = [
                dr.Sampler(store, 8, seed=1, select=select, shape=shape)
                for select in (dr.Uniform(), dr.Prioritized())
                for shape in (dr.Transitions(), dr.Windows(2, pad_before=1))
            ]
            for step in range(60):
                now = np.arange(3) * 1000 + step
                store.add_batch(observation=now, action=now, next_observation=now + 1, terminated=now % 7 == 0)
                if step % flush_every == 0:
                    store.flush()
                yield [sampler.sample()["action"].tolist() for sampler in samplers]

    assert list(run("often", 4)) == list(run("seldom", 25))


@pytest.mark.parametrize("size", [50, 70_000])
def test_priorities_set_frequencies_and_weights(store, size):
    ids = numbered(store, size)
    select = dr.Prioritized(alpha=0.5, beta=0.4, eps=0)
    sampler = dr.Sampler(store, 1000, seed=0, select=select)
    errors = (np.arange(size) % 5) ** 2 * np.where(np.arange(size) < size // 2, -1, 4)
    sampler.update_priorities(ids, errors)
    priorities = np.abs(errors) ** 0.5
    groups = np.arange(size) % 5 + 5 * (10 * np.arange(size) // size)
    assert_frequencies(groups[drawn(sampler, 40)], np.bincount(groups, priorities))
    for select.beta in (0.4, 1.0):
        batch = sampler.sample()
        weights = priorities[batch["action"]] ** -select.beta
        np.testing.assert_allclose(batch["weight"], weights / weights.max(), rtol=1e-6)


def tree_of(weights):
    tree = SumTree(len(weights))
    tree.assign(np.arange(len(weights)), weights)
    return tree


def test_the_extreme_draws_never_land_on_an_empty_slot():
    tree = tree_of(np.array([0.1, 0, 0.3, 0, 0, 0, 0, 0]))
    sums, _, starts = tree.arrays
    assert descend(sums, starts, np.array([0, np.nextafter(1, 0)]) * tree.total()).tolist() == [0, 2]


def test_a_small_update_is_not_swallowed_by_a_huge_total():
    tree = tree_of(np.full(100_000, 1e9))
    tree.assign(np.arange(len(tree.weights)), 0.0)
    tree.assign(np.array([77]), 1e-9)
    assert (tree.total(), tree.peak()) == (1e-9, 1e-9)
    rng = np.random.default_rng(0)
    assert set(tree.draw(100, source_of(rng))) == {77}


def test_new_steps_get_the_current_maximum_and_not_an_old_peak(tmp_path):
    with dr.open(tmp_path / "store", "a", capacity=4) as store:
        ids = numbered(store, 3)
        sampler = dr.Sampler(store, 200, seed=0, select=dr.Prioritized(alpha=1, beta=1, eps=0))
        sampler.update_priorities(ids, [1000, 0.1, 0.1])
        sampler.update_priorities(ids[:1], [0.2])
        numbered(store, 1, first=3)
        batch = sampler.sample()
        assert dict(zip(batch["action"], batch["weight"], strict=True)) == {0: 0.5, 1: 1, 2: 1, 3: 0.5}
        numbered(store, 1, first=4)
        sampler.update_priorities([ids[0], -1, 10**15], [1e9] * 3)  # evicted, or never there
        assert_frequencies(drawn(sampler, 20), [0, 1, 1, 2, 2])


@pytest.mark.parametrize("errors", [[1, np.nan], [1, np.inf], [1], [[1, 2], [3, 4]]])
def test_bad_errors_change_no_priority(store, errors):
    ids = numbered(store, 2)
    sampler = dr.Sampler(store, 50, select=dr.Prioritized())
    with pytest.raises(dr.InvalidInput):
        sampler.update_priorities(ids, errors)
    assert (sampler.sample()["weight"] == 1).all()


def test_priorities_survive_a_resume_on_a_store_that_has_changed(tmp_path):
    select = dr.Prioritized(alpha=1, eps=0)
    with dr.open(tmp_path / "store", "a", capacity=4) as store:
        sampler = dr.Sampler(store, 200, seed=0, select=select)
        sampler.update_priorities(numbered(store, 4), [1, 0, 2, 3])
        state = json.dumps(sampler.state_dict())
    with dr.open(tmp_path / "store", "a") as store:
        numbered(store, 1, first=4)
        sampler = dr.Sampler(store, 200, select=select)
        sampler.load_state_dict(json.loads(state))
        assert_frequencies(drawn(sampler, 20), [0, 0, 2, 3, 3])
        with pytest.raises(dr.InvalidInput, match="same settings"):
            dr.Sampler(store, 200).load_state_dict(json.loads(state))


def test_each_for_is_a_fresh_permutation_with_the_short_batch_kept(store):
    numbered(store, 4, 7)
    sampler = dr.Sampler(store, 4, seed=0, select=dr.Epochs())
    next(iter(sampler))
    epochs = [[batch["action"].tolist() for batch in sampler] for _ in range(2)]
    assert epochs[0] != epochs[1]
    for batches in epochs:
        assert [len(batch) for batch in batches] == [4, 4, 3]
        assert sorted(itertools.chain(*batches)) == list(range(11))


@pytest.mark.parametrize("shape", [dr.Transitions(), dr.Windows(1, lengths={"observation": 1}), dr.Windows(2, 1)])
def test_an_epoch_skips_what_is_evicted_and_leaves_new_steps_to_the_next(tmp_path, shape):
    with dr.open(tmp_path / "store", "a", capacity=20) as store:
        numbered(store, 5, 15)
        batches = iter(dr.Sampler(store.online, 2, seed=0, select=dr.Epochs(), shape=shape, prefetch=2))
        first = set(next(batches)["id"])
        numbered(store, 8, first=20)
        assert sorted(id for batch in batches for id in batch["id"]) == sorted(set(range(8, 20)) - first)


@pytest.mark.parametrize(("size", "batch_size", "world"), [(11, 2, 2), (9, 4, 2), (13, 2, 3), (64, 8, 4), (3, 5, 3)])
def test_ranks_get_disjoint_shares_with_equal_batch_counts(store, size, batch_size, world):
    numbered(store, size)
    ranks = [dr.Sampler(store, batch_size, select=dr.Epochs(), shard=(rank, world)) for rank in range(world)]
    for _ in range(2):
        shares = [[batch["action"].tolist() for batch in sampler] for sampler in ranks]
        assert len({len(batches) for batches in shares}) == 1
        assert sorted(action for batches in shares for batch in batches for action in batch) == list(range(size))
    for select in (dr.Uniform(), dr.Prioritized()):
        ranks = [dr.Sampler(store, 500, seed=0, select=select, shard=(rank, world)) for rank in range(world)]
        assert sorted(action for sampler in ranks for action in set(drawn(sampler, 1))) == list(range(size))
        assert sum(sampler.available for sampler in ranks) == size


def test_ranks_refuse_steps_that_come_during_an_epoch_and_can_share_a_tag(store):
    def ranks_of(**options):
        return [dr.Sampler(dr.open(store.path, **options), 2, select=dr.Epochs(), shard=(rank, 2)) for rank in (0, 1)]

    def epoch_of(ranks):
        return sorted(action for sampler in ranks for batch in sampler for action in batch["action"])

    numbered(store, 12)
    store.tag("start")
    live, tagged = ranks_of(), ranks_of(at="start")
    for sampler in live[0], tagged[0]:
        sampler.sample()
    store.set_info([0], checked=True)
    live[0].sample()
    numbered(store, 8, first=12)
    store.flush()
    with pytest.raises(dr.InvalidInput, match="changed during an epoch that 2 ranks share"):
        live[0].sample()
    tagged[0].sample()
    for sampler in live[1], tagged[1]:
        sampler.sample()
    assert epoch_of(live) == list(range(20))
    assert epoch_of(tagged) == list(range(12))


@pytest.mark.parametrize("size", [2**20 + 1, 3 * 2**20])
def test_a_permutation_too_big_to_list_is_complete_and_shuffled(size):
    order = Permutation(size, [0])[np.arange(size)]
    assert np.array_equal(np.sort(order), np.arange(size))
    assert_frequencies(order[:50_000] * 100 // size, np.ones(100))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.01


RESUME = """
import json, sys, diskreplay as dr
sampler = dr.Sampler(dr.open(sys.argv[1]), 2, select=dr.Epochs(), shard=(int(sys.argv[2]), 2), prefetch=2)
sampler.load_state_dict(json.load(sys.stdin))
print(json.dumps([batch["action"].tolist() for _ in range(3) for batch in sampler][:6]))
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_a_new_process_resumes_an_epoch_exactly_with_prefetch_on(store, rank):
    numbered(store, 11)
    store.flush()
    sampler = dr.Sampler(store, 2, seed=5, select=dr.Epochs(), shard=(rank, 2), prefetch=2)
    batches = (batch["action"].tolist() for _ in range(4) for batch in sampler)
    assert len(list(itertools.islice(batches, 4))) == 4
    command = [sys.executable, "-c", RESUME, str(store.path), str(rank)]
    resumed = subprocess.run(
        command, input=json.dumps(sampler.state_dict()), capture_output=True, text=True, check=True
    )
    assert json.loads(resumed.stdout) == list(itertools.islice(batches, 6))


@pytest.mark.parametrize("select", [dr.Uniform(), dr.Epochs()])
def test_prefetch_changes_no_batch_of_a_store_at_rest(store, select):
    numbered(store, 30)
    plain, ahead = (dr.Sampler(store, 4, seed=0, select=select, prefetch=prefetch) for prefetch in (0, 3))
    assert np.array_equal(drawn(plain, 20), drawn(ahead, 20))


def test_prefetch_hands_out_nothing_that_was_cleared(store):
    numbered(store, 30)
    sampler = dr.Sampler(store, 4, prefetch=3)
    sampler.sample()
    store.clear()
    numbered(store, 2, first=100)
    assert drawn(sampler, 5).min() >= 100


def report_batch(sampler, queue):
    queue.put(tuple(sampler.sample()["action"]))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_draw_batches_of_their_own(store, method):
    numbered(store, 1000)
    sampler, context = dr.Sampler(store, 32, seed=0), multiprocessing.get_context(method)
    queue = context.Queue()
    children = [context.Process(target=report_batch, args=(sampler, queue)) for _ in range(2)]
    for child in children:
        child.start()
    batches = {queue.get(timeout=600) for _ in children}
    for child in children:
        child.join()
    copy = pickle.loads(pickle.dumps(sampler))
    own = tuple(sampler.sample()["action"])
    assert len(batches | {own}) == 3
    assert tuple(copy.sample()["action"]) == own


@pytest.mark.parametrize("shape", [dr.Transitions(n_step=3, frame_stack=2), dr.Windows(4, 1, 2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"expert_ratio": 0.3, "shard": (1, 2)}], ids=["plain", "split"])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_state_from_any_moment_gives_the_same_next_batch(store, shape, options, mixed):
    numbered(store, 30, 41, expert=True)
    numbered(store, 50, 7, 90, first=100)
    store.flush()
    source = dr.Mix([(store, 2), (store.select([0, 3]), 1)]) if mixed else store
    transforms = [dr.GaussianNoise(0.1, fields=["observation"])]
    sampler = dr.Sampler(source, 10, seed=1, shape=shape, transforms=transforms, **options)
    single, previous = dr.Sampler(source, 10, shape=shape, transforms=transforms, **options), {}
    for turn in range(150):
        if turn == 61:
            numbered(store, 20, first=300)
        size = 7 if 110 <= turn < 130 else 10
        single.load_state_dict(sampler.state_dict())
        batch = sampler.sample(size)
        np.testing.assert_equal(batch, single.sample(size))
        assert not any(np.shares_memory(batch[key], previous[key]) for key in previous)
        assert all(values.flags.c_contiguous and values.flags.writeable for values in batch.values())
        previous = batch


def test_a_ring_that_has_wrapped_is_drawn_evenly(make_store):
    store = make_store(capacity=101)
    numbered(store, 130)
    assert_frequencies(drawn(dr.Sampler(store, 1000, seed=0), 200), np.arange(130) >= 29)


@pytest.mark.parametrize("capacity", [None, 1100])
@pytest.mark.parametrize("ratio", [None, 0.25])
@pytest.mark.sweep
def test_a_state_resumes_exactly_while_steps_are_added_evicted_and_undone(make_store, capacity, ratio):
    store = make_store(capacity=capacity)
    numbered(store, 1050)
    if ratio:
        numbered(store, 20, first=10**6, expert=True)
    sampler, single = (dr.Sampler(store, 8, seed=seed, expert_ratio=ratio) for seed in (0, 1))
    newest = 0
    for step in range(1050, 1700):
        extras = {"bonus": 1.5} if step > 1400 else {}
        store.add(float(step), step, step / 2, step + 1.0, terminated=step % 9 == 0, **extras)
        if step % 100 == 0:
            store.flush()
        if step == 1550:
            with pytest.raises(ZeroDivisionError), store.transaction():
                numbered(store, 5, first=-5)
                drawn(sampler, 40)
                raise ZeroDivisionError
        single.load_state_dict(sampler.state_dict())
        np.testing.assert_equal(batch := sampler.sample(), single.sample())
        newest += step in batch["action"]
    assert newest


def test_a_few_cleared_steps_among_many_are_never_drawn_again(store, tmp_path):
    with dr.open(tmp_path / "demos", "a") as demos:
        demos.add_episode(np.zeros((70_018, 64), np.float32), np.arange(70_017), expert=True)
    assert store.add_by_linking(dr.open(tmp_path / "demos"))  # so that the next ids follow with no gap
    store.add_episode(np.zeros((31, 64), np.float32), np.full(30, -1))
    sampler = dr.Sampler(store, 1024, seed=0, fields=["action"])
    assert (drawn(sampler, 400) == -1).any()
    store.clear()
    assert (drawn(sampler, 64) >= 0).all()


def test_the_newest_step_of_a_big_store_is_drawn_as_often_as_any(store):
    numbered(store, 70_000)
    sampler, ages = dr.Sampler(store, 4096, seed=0, fields=["action"]), []
    for step in range(70_000, 71_500):
        store.add(0.0, step, None, 0.0)
        ages.append(step - sampler.sample()["action"])
    ages = np.concatenate(ages)
    assert_frequencies(ages[ages < 100], np.ones(100))


@pytest.mark.parametrize("change", ["none", "an outlier", "a collapse"])
def test_a_tree_follows_its_weights_whatever_they_change_to(change):
    rng = np.random.default_rng(0)
    classes = np.arange(100_000) % 5
    tree = tree_of(np.array([0, 1, 2, 3, -0.0])[classes])
    tree.draw(1, source_of(rng))
    if change == "an outlier":
        tree.assign(np.array([4]), 50_000.0)
    elif change == "a collapse":
        tree.assign(np.flatnonzero(classes == 3), 0.1)
    slots = np.concatenate([tree.draw(500, source_of(rng)) for _ in range(20)])
    assert len(slots) == 10_000
    assert_frequencies(classes[slots], np.bincount(classes, tree.weights))


def test_priorities_with_an_outlier_resume_exactly(store):
    numbered(store, 20_000)
    sampler, resumed = (dr.Sampler(store, 256, seed=seed, select=dr.Prioritized()) for seed in (0, 1))
    errors = np.random.default_rng(0).exponential(size=(60, 256))
    errors[40, 0] = 1e6
    for turn, own in enumerate(errors):
        if turn % 25 == 3:
            resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        batch = sampler.sample()
        sampler.update_priorities(batch["id"], own)
        if turn >= 3:
            np.testing.assert_equal(resumed.sample(), batch)
            resumed.update_priorities(batch["id"], own)


def test_a_deep_tree_draws_in_proportion():
    rng = np.random.default_rng(0)
    slots = np.sort(np.append(rng.choice(2_000_000, 30, replace=False), 2_500_000 + np.arange(0, 300, 7)))
    tree = SumTree(3_000_000)
    tree.assign(slots, own := rng.uniform(1, 5, len(slots)))
    drawn = tree.draw(50_000, source_of(rng))
    assert np.isin(drawn, slots).all()
    assert_frequencies(slots.searchsorted(drawn), own)
    assert tree.peak() == own.max()
    tree.assign(slots[own.argmax(None, keepdims=True)], 0.5)
    assert tree.peak() == np.sort(own)[-2]


@pytest.mark.parametrize("capacity", [None, 8000])
def test_priorities_resume_exactly_in_a_store_that_grew_under_the_sampler(make_store, capacity):
    store = make_store(capacity=capacity)
    sampler, resumed = (dr.Sampler(store, 16, seed=seed, select=dr.Prioritized()) for seed in (0, 1))
    for _ in range(24):
        numbered(store, 500)
        sampler.update_priorities(sampler.sample()["id"], np.arange(16))
        resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        np.testing.assert_equal(resumed.sample(), sampler.sample())


def test_prioritised_shares_follow_neither_envs_nor_episode_lengths(store):
    for step in range(16):
        now = np.arange(100) * 100 + step
        store.add_batch(now / 1, now, None, now + 1.0)
    numbered(store, *[16] * 100, expert=True)
    for rank in range(4):
        options = {"seed": 0, "select": dr.Prioritized(), "shard": (rank, 4)}
        assert 10 < dr.Sampler(store.expert, 8, shape=dr.Windows(16), **options).available < 40
        assert len(set(dr.Sampler(store.online, 2000, **options).sample()["action"] // 100)) > 90


@pytest.mark.parametrize("size", [1, 10])
def test_n_step_sums_resume_to_the_last_bit(store, size):
    store.add_episode(np.zeros(501), np.zeros(500), np.random.default_rng(0).normal(size=500))
    sampler, resumed = (dr.Sampler(store, size, seed=0, shape=dr.Transitions(n_step=10)) for _ in range(2))
    for _ in range(60):
        resumed.load_state_dict(sampler.state_dict())
        np.testing.assert_equal(resumed.sample(), sampler.sample())


def test_a_new_expert_ratio_holds_from_the_next_batch(store):
    numbered(store, 20), numbered(store, 20, expert=True)
    sampler = dr.Sampler(store, 10, expert_ratio=0.5)
    assert {sampler.sample()["expert"].sum() for _ in range(100)} == {5}
    sampler.expert_ratio = 0.2
    assert sampler.sample()["expert"].sum() == 2


def test_a_worker_without_a_batch_says_so(store):
    numbered(store, 4)
    sampler = dr.Sampler(store, 2, select=dr.Epochs())
    stream_of(sampler).become_worker(3, 4)
    with pytest.raises(dr.NotEnoughData, match="fewer workers"):
        sampler.sample()


def test_windows_that_an_undone_transaction_completed_go_with_it(store):
    sampler = dr.Sampler(store, 64, seed=0, select=dr.Prioritized(), shape=dr.Windows(4))
    for n in range(5):
        store.add(n, n, None, n + 1)
    with pytest.raises(ZeroDivisionError), store.transaction():
        for n in range(5, 8):
            store.add(n, n, None, n + 1)
        assert sampler.sample()["action"].max() == 7
        raise ZeroDivisionError
    assert set(map(tuple, sampler.sample()["action"].tolist())) == {(0, 1, 2, 3), (1, 2, 3, 4)}


def test_get_never_gives_another_step_than_the_one_asked_for(store):
    ids = store.add_episode(np.arange(3), np.arange(3), truncated=True)
    with pytest.raises(dr.UnknownKey, match="no next observation"):
        dr.Sampler(store, 1).get(ids)
    assert dr.Sampler(store, 1, fields=["action"]).get(ids)["action"].tolist() == [0, 1, 2]


def draw_ids(sampler):
    return tuple(sampler.sample()["id"])


def test_a_worker_that_is_sent_one_sampler_again_draws_afresh(store):
    numbered(store, 100)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert len(set(pool.map(draw_ids, [dr.Sampler(store, 16, seed=0)] * 4, 1))) == 4


def test_the_state_of_another_rank_is_refused(store):
    numbered(store, 100)
    first, second = (dr.Sampler(store, 4, seed=0, shard=(rank, 2)) for rank in range(2))
    with pytest.raises(dr.InvalidInput, match="each rank"):
        second.load_state_dict(first.state_dict())
