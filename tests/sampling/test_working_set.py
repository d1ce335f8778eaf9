"""Sampling from a working set: it is fair, it keeps to its stretches, and it combines with everything else."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest
from counting import assert_frequencies, drawn
from web_server import serving_folder

import diskreplay as dr
from diskreplay.sampling.fetch.held_rows import HeldRows
from diskreplay.sampling.sampler import stream_of
from diskreplay.storage import layers
from diskreplay.storage.manifest import Field

LENGTHS = [1, 2, 3, 700, 5, 64, 1, 1500, 33, 691]
STEPS = sum(LENGTHS)
STEP_BYTES = 8 + 8 + 8 + 4
THIRD = STEPS * STEP_BYTES / 3


def fill(store, lengths=LENGTHS, first=0, **options):
    for length in lengths:
        actions = first + np.arange(length)
        observations = np.append(actions, -1 - actions[-1])
        store.add_episode(observations, actions, np.ones(length, np.float32), truncated=True, **options)
        first += length
    store.flush()
    return store


def epoch(sampler):
    return np.concatenate([batch["action"] for batch in sampler])


def sorted_rows(sampler):
    batches = list(sampler)
    whole = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    order = np.lexsort(
        [whole["mask"].reshape(len(whole["id"]), -1).sum(1), whole["id"]] if "mask" in whole else [whole["id"]]
    )
    return {key: values[order] for key, values in whole.items()}


@pytest.mark.slow
def test_every_item_is_equally_likely_whatever_its_episode_its_age_or_its_place_in_a_stretch(store):
    """Items of one stretch come together, so this counts one item in many."""
    sampler = dr.Sampler(fill(store), 64, seed=0, working_set=THIRD)
    values = drawn(sampler, 6000)
    assert stream_of(sampler).selector._stretches[0].stay.length > 1
    assert_frequencies(values[::7], np.ones(STEPS))
    assert np.abs(np.bincount(values // 100) / len(values) * 30 - 1).max() < 0.08


@pytest.mark.parametrize("select", [dr.Uniform(), dr.Epochs()])
def test_batches_keep_to_about_the_working_set_and_draw_an_item_once_in_a_stay(store, select):
    fill(store, [1000] * 200)
    held = 20_000
    sampler = dr.Sampler(store, 100, seed=0, select=select, working_set=held * STEP_BYTES)
    values = drawn(sampler, 50)
    assert len(np.unique(values // 8)) * 8 < 1.5 * held
    assert len(np.unique(values)) > 0.97 * len(values)
    assert len(np.unique(values[:100] // 1000)) > 50  # a batch is still well mixed
    assert len(np.unique(drawn(dr.Sampler(store, 100, seed=0, select=select), 50) // 8)) * 8 > 1.5 * held


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("share", [0.05, 0.4, 0.99])
def test_an_epoch_gives_each_item_once_whatever_the_ranks_seeds(store, world, share):
    fill(store)
    options = {"select": dr.Epochs(), "working_set": share * STEPS * STEP_BYTES}
    samplers = [dr.Sampler(store, 16, seed=rank, shard=(rank, world), **options) for rank in range(world)]
    first, second = (np.concatenate([epoch(sampler) for sampler in samplers]) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(STEPS))
    assert (first != second).mean() > 0.9


@pytest.mark.slow
def test_ranks_draw_disjoint_shares_that_make_up_the_store(store):
    fill(store)
    shares = [set(drawn(dr.Sampler(store, 64, shard=(rank, 2), working_set=THIRD), 1000)) for rank in range(2)]
    assert not shares[0] & shares[1] and len(shares[0] | shares[1]) == STEPS


@pytest.mark.parametrize(
    "shape",
    [dr.Transitions(5, frame_stack=3), dr.Windows(9, 2, 3), dr.Windows(4, stride=3), dr.Windows(6, across=True)],
)
@pytest.mark.parametrize("view", [lambda store: store, lambda store: store.where(action=list(range(0, STEPS, 3)))])
@pytest.mark.filterwarnings("ignore:.*never drawn")
def test_no_window_or_sum_is_cut_at_a_stretch_s_edge(make_store, shape, view):
    source = view(fill(make_store()))
    options = {"shape": shape, "select": dr.Epochs()}
    np.testing.assert_equal(
        sorted_rows(dr.Sampler(source, 8, working_set=THIRD, **options)),
        sorted_rows(dr.Sampler(source, 999, **options)),
    )
    sampler = dr.Sampler(source, 8, shape=shape, working_set=THIRD)
    for _ in range(20):
        batch = sampler.sample()
        whole = batch["mask"].all(1) if "mask" in batch else slice(None)
        np.testing.assert_equal(batch["observation"][whole], sampler.get(batch["id"])["observation"][whole])


def test_whole_episodes_come_whole(store):
    fill(store, [5, 6, 7] * 100)
    sampler = dr.Sampler(store, 4, shape=dr.Episodes(), select=dr.Epochs(), working_set=300 * STEP_BYTES)
    assert sorted(np.concatenate([batch["action"][batch["mask"]] for batch in sampler])) == list(range(1800))


@pytest.mark.parametrize("select", [dr.Uniform(), dr.Epochs()])
def test_a_source_that_fits_is_sampled_exactly(store, select):
    fill(store)
    ours, exact = (dr.Sampler(store, 32, seed=1, select=select, working_set=size) for size in (1e6, None))
    np.testing.assert_equal(drawn(ours, 200), drawn(exact, 200))


def test_shares_hold_and_small_sources_stay_whole(store, make_store):
    fill(fill(store, [10], first=-10, expert=True))
    other = fill(make_store("other"), first=10_000)
    mix = dr.Mix([(store, 3), (other, 1)])
    sampler = dr.Sampler(mix, 64, seed=0, expert_ratio=0.25, working_set=THIRD)
    values = drawn(sampler, 300).reshape(300, 64)
    assert ((values < 0).sum(1) == 16).all() and ((values >= 10_000).sum(1) == 12).all()
    assert_frequencies(values[values < 0] + 10, np.ones(10))


def test_a_batch_without_repeats_has_none(store):
    sampler = dr.Sampler(fill(store), 200, seed=0, select=dr.Uniform(replace=False), working_set=THIRD)
    assert all(len(set(sampler.sample()["id"])) == 200 for _ in range(50))


@pytest.mark.parametrize("select", [dr.Uniform(), dr.Epochs()])
@pytest.mark.parametrize("batches", [0, 1, 70])
def test_it_resumes_exactly(store, select, batches):
    options = {"select": select, "working_set": THIRD, "prefetch": 2}
    sampler = dr.Sampler(fill(store), 32, seed=0, **options)
    for _ in range(batches):
        sampler.sample()
    loaded = dr.Sampler(dr.open(store.path), 32, **options)
    loaded.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    unpickled = pickle.loads(pickle.dumps(sampler))
    expected = drawn(sampler, 150)
    np.testing.assert_equal(drawn(loaded, 150), expected)
    np.testing.assert_equal(drawn(unpickled, 150), expected)


@pytest.mark.slow
def test_it_follows_a_ring_that_is_written_to_and_edited(tmp_path):
    def batches(name, flushes):
        with dr.open(tmp_path / name, "a", capacity=2000) as store:
            sampler = dr.Sampler(store, 32, seed=0, working_set=500 * STEP_BYTES)
            found = []
            for first in range(0, 6000, 50):
                actions = first + np.arange(50)
                store.add_episode(np.append(actions, 0), actions, np.ones(50, np.float32), truncated=True)
                if first % 500 == 200:
                    store.delete([-2])
                if first % flushes == 0:
                    store.flush()
                values = drawn(sampler, 6)
                assert values.min() >= first + 50 - 2000
                assert not ((values % 500 // 50 == 3) & (values < first)).any()
                found.append(values)
            return np.array(found)

    found = batches("often", 100)
    np.testing.assert_equal(found, batches("seldom", 1700))
    assert found[-20:].max() > 5700


@pytest.mark.parametrize("select", [dr.Uniform(), dr.Epochs()])
@pytest.mark.parametrize("cache", [{"cache_size": 0}, {}], ids=["no cache", "cache"])
def test_a_url_gives_the_batches_of_the_local_store(tmp_path, make_store, select, cache, monkeypatch):
    monkeypatch.setenv("DISKREPLAY_CACHE", str(tmp_path / "cache"))
    store = fill(make_store())
    store.close()
    with serving_folder(store.path.parent) as web:
        sources = dr.open(f"{web.url}/{store.path.name}", **cache), dr.open(store.path)
        ours, local = (dr.Sampler(source, 8, seed=0, select=select, working_set=THIRD / 4) for source in sources)
        for _ in range(40):
            np.testing.assert_equal(ours.sample(), local.sample())


def test_the_first_batch_comes_from_few_stretches_and_later_ones_from_all(store):
    fill(store, [10_000] * 40)
    sampler = dr.Sampler(store, 2048, seed=0, working_set=150_000 * STEP_BYTES)
    first = sampler.sample()["action"]
    length, rounds = stream_of(sampler).selector._stretches[0].stay
    assert len(set(first // length)) < rounds / 3
    drawn(sampler, 100)
    assert len(set(sampler.sample()["action"] // length)) > rounds / 2


def held_rows(sampler):
    """How many rows of each mapped array the working set has asked for."""
    counts = Counter()
    for read in stream_of(sampler).context.working_set._holdings[0]._held.values():
        for column, _, lengths in read.mapped:
            counts[column.name] += lengths.sum()
    return counts


def test_it_holds_the_rows_that_each_field_needs_and_the_values_of_edits(tmp_path):
    with dr.open(tmp_path / "store.zarr", "a") as store:
        store.add_episode(np.zeros((2001, 4000), np.float32), np.zeros((2000, 4000), np.float32), np.ones(2000))
        store.derive("reward", lambda batch: batch["step"] * 2.0, ["step"])
        sampler = dr.Sampler(store, 8, seed=0, shape=dr.Offsets({"action": range(10)}), working_set=4e6)
        batch = sampler.sample()
        assert np.array_equal(batch["reward"], batch["step"] * 2)
        counts = held_rows(sampler)
        assert counts["action"] > 5 * counts["observation"] > 0
        assert counts[layers.VALUES] >= counts["observation"]


def test_no_held_row_is_requested_again_when_one_stretch_lies_inside_another():
    def read(addresses):
        requested.extend(addresses.tolist())
        return addresses

    held = HeldRows(Field(np.dtype(np.int64), ()))
    drops = []
    for start, stop in (10, 50), (10, 20), (30, 35), (60, 70):
        arrive, drop = held.expect(np.array([start]), np.array([stop - start]))
        arrive(np.arange(start, stop))
        drops.append(drop)
    addresses = np.arange(10, 70)

    requested = []
    assert np.array_equal(held.take(addresses, read), addresses)
    assert requested == [*range(50, 60)]

    drops[0]()
    requested = []
    assert np.array_equal(held.take(addresses, read), addresses)
    assert requested == [*range(20, 30), *range(35, 60)]


def test_a_tag_gives_the_same_batches_after_edits_and_a_compact(tmp_path):
    with fill(dr.open(tmp_path / "store.zarr", "a")) as store:
        store.tag("first")
        before = drawn(dr.Sampler(store, 8, seed=0, working_set=THIRD), 100)
        store.delete([3])
        store.derive("action", lambda batch: -batch["action"])
        store.compact()
    tagged = dr.open(store.path, at="first")
    assert np.array_equal(drawn(dr.Sampler(tagged, 8, seed=0, working_set=THIRD), 100), before)
    assert pickle.loads(pickle.dumps(dr.Dataset(tagged)))[[0, 10, STEPS - 1]]["action"].tolist() == [0, 10, STEPS - 1]


@pytest.mark.slow
@pytest.mark.parametrize("select", [dr.Uniform(), dr.Epochs()])
def test_workers_draw_different_items(store, select):
    torch = pytest.importorskip("torch")
    from diskreplay.integrations.torch import SamplerDataset

    sampler = dr.Sampler(fill(store), 30, seed=0, select=select, working_set=THIRD)
    sampler.sample()
    loader = torch.utils.data.DataLoader(SamplerDataset(sampler), batch_size=None, num_workers=2)
    values = np.concatenate([batch["action"].numpy() for batch, _ in zip(loader, range(100), strict=False)])
    assert len(set(values)) == STEPS if isinstance(select, dr.Epochs) else len(set(values)) > STEPS / 2


def test_too_small_a_working_set_is_refused_with_a_size_that_does(store):
    fill(store)
    with pytest.raises(dr.InvalidInput, match="too small") as refusal:
        dr.Sampler(store, 256, working_set=5000)
    enough = float(str(refusal.value).split("working_set=")[1].split()[0])
    assert len(dr.Sampler(store, 256, working_set=enough).sample()["id"]) == 256
    with pytest.raises(dr.InvalidInput, match="cannot keep to a working set"):
        dr.Sampler(store, 8, select=dr.Prioritized(), working_set=1e9)
