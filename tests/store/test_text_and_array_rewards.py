"""Text extras and array rewards, through every way in and out."""

import numpy as np
import pytest
from export_support import NAMES

import diskreplay as dr


def said(number):
    return "" if number % 5 == 0 else f"step {number // 2} \n ö"


def fill(store):
    """Each action is a number, and `note` is what is said of it."""
    store.add(0, 0, 0.0, 1)
    for number in range(1, 4):
        store.add(number, number, 0.0, number + 1, note=said(number))
    store.add_batch([0, 0, 0], [6, 0, 7], None, [1, 1, 1], mask=[True, False, True], note=[said(6), None, said(7)])
    store.add_episode(np.arange(5), np.arange(8, 12), note=np.array([said(number) for number in range(8, 12)]))


def check(view, steps=10):
    assert len(view) == steps
    assert view.fields["note",] == (np.dtype(object), ())
    batches = [view.episode(position) for position in range(view.num_episodes)]
    batches.append(dr.Sampler(view, 64, seed=0).sample())
    batches.append(dr.Sampler(view, 16, shape=dr.Windows(3), seed=0).sample())
    for batch in batches:
        assert batch["note"].dtype.kind == "U" and batch["note"].shape == batch["action"].shape
        assert batch["note"].ravel().tolist() == [said(number) for number in batch["action"].ravel()]


def test_text_comes_back_staged_committed_and_merged(make_store, tmp_path):
    store = make_store()
    fill(store)
    check(store)
    store.close()
    check(dr.open(store.path))
    assert not dr.verify(store.path).problems
    dr.merge([store.path, store.path], tmp_path / "merged.zarr")
    check(dr.open(tmp_path / "merged.zarr"), 20)


def test_two_writers_of_a_ring_need_no_shared_table(tmp_path):
    path = tmp_path / "ring.zarr"
    with dr.open(path, "a", capacity=10) as one, dr.open(path, "a") as other:
        for number in range(60):
            store = other if number % 2 else one
            store.add(number, number, 0.0, number + 2, note=said(number))
            if number % 7 < 2:
                store.flush()
    check(dr.open(path))


def test_a_mix_with_a_store_that_lacks_the_text(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as one, dr.open(tmp_path / "b.zarr", "a") as other:
        fill(one)
        other.add(0, 5, 0.0, 1)
        batch = dr.Sampler(dr.Mix([(other, 1), (one, 1)]), 32, seed=0).sample()
    assert batch["note"].tolist() == [said(number) for number in batch["action"]]


def test_repair_and_the_tools_keep_text(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        fill(store)
    assert dr.describe(store, stats=True)["fields"]["note"]
    dr.report(store, tmp_path / "report.html")
    dr.resample(store.path, tmp_path / "resampled.zarr")
    check(dr.open(tmp_path / "resampled.zarr"))
    (store.path / "zarr.json").write_text("{")
    assert dr.repair(store.path).set_aside
    check(dr.open(store.path))


@pytest.mark.parametrize(("format", "name"), NAMES.items())
def test_text_survives_an_export(tmp_path, format, name):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        fill(store)
    dr.export(store, tmp_path / name, format=format)
    if name == "out.npz":
        assert np.load(tmp_path / name)["note"][1] == said(1)
    dr.import_data(tmp_path / name, tmp_path / "b.zarr")
    check(dr.open(tmp_path / "b.zarr"))


def test_text_follows_edits(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        fill(store)
        store.trim(0, 1)
        store.delete([1])
        check(store, 8)
        store.rename("note", "other")
        store.rename("other", "note")
        store.compact()
        check(store, 8)
    assert not dr.verify(store.path).problems


def test_text_in_padded_shapes_and_across_episodes(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        for number in range(1, 12):
            store.add(number, number, 0.0, number + 1, number % 3 == 0, note=said(number))
        for shape in dr.Episodes(), dr.Windows(5, across=True):
            batch = dr.Sampler(store, 8, shape=shape, seed=0).sample()
            assert batch["note"].ravel().tolist() == [said(number) for number in batch["action"].ravel()]
            store.flush()


def test_text_and_numbers_do_not_mix(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        store.add(0, 0, 0.0, 1, note="a", value=1.0)
        for wrong in {"note": 1}, {"value": "1"}, {"note": ["a", "b"]}, {"other": ["a", 1]}:
            with pytest.raises(dr.InvalidInput):
                store.add(1, 0, 0.0, 2, **wrong)
        with pytest.raises(dr.InvalidType, match="put text in a dict of observations, an extra"):
            store.add("1", 0, 0.0, 2)
        assert len(store) == 1


def test_the_return_of_array_rewards_is_their_total(make_store):
    store = make_store()
    store.add(0, 0, [1, 2], 1)
    store.add(1, 0, np.array([0.5, 0.25]), 2, True)
    store.add_batch([0, 0], [0, 0], [[1, 1], [2, 2]], [1, 1], True)
    store.add_episode([0, 1, 2], [0, 0], np.ones((2, 2)))
    with pytest.raises(dr.InvalidInput, match="shape"):
        store.add(0, 0, 1.0, 1)
    assert store.episodes["return"].tolist() == [3.75, 2, 4, 4]
    store.close()
    assert store.episodes["return"].tolist() == [3.75, 2, 4, 4]
    assert store.episode(0)["reward"].tolist() == [[1, 2], [0.5, 0.25]]
    assert not dr.verify(store.path).problems
