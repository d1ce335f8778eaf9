"""The store's public behaviour, one rule at a time."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.tree import flatten


def episode(store, observations, **more):
    steps = len(observations) - 1
    return store.add_episode(np.array(observations), np.arange(steps), np.ones(steps), **more)


def test_a_store_reopens_and_continues(make_store):
    with make_store() as store:
        first = episode(store, [0, 1, 2], terminated=True, expert=True)
    with make_store() as store:
        second = episode(store, [5, 6], truncated=True)
    store = dr.open(store.path)
    assert (len(store), store.num_episodes, len(store.expert), len(store.online)) == (3, 2, 2, 1)
    assert store.episodes["end"].tolist() == ["terminated", "truncated"]
    assert store.episode(-1)["observation"].tolist() == [5, 6]
    assert len({*first, *second}) == 3


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint64", "float16", "float32", "float64", "complex64"])
def test_values_come_back_bit_for_bit(make_store, dtype):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (50, 48), np.uint8)
    with make_store() as store:
        store.add_episode(bits.view(dtype), bits.view(dtype)[1:])
    found = dr.open(store.path).episode(0)["observation"]
    assert found.dtype == dtype and found.tobytes() == bits.tobytes()


def test_nested_values_and_awkward_keys_come_back_nested_the_same_way(make_store):
    def observe(n):
        return {"arm": (np.full(2, n), {"a/b": n, "A/B": -n}), "../zarr.json": np.float32(n), "0": n}

    with make_store() as store:
        store.add(observe(1), (3, np.ones(2)), 1, observe(2), hidden={"h": np.ones(3)})
    batch = dr.Sampler(dr.open(store.path), 1).sample()
    for name, given in ("observation", observe(1)), ("next_observation", observe(2)), ("action", (3, np.ones(2))):
        np.testing.assert_equal({key: rows[0] for key, rows in flatten(batch[name]).items()}, flatten(given))
    assert batch["hidden"]["h"].tolist() == [[1, 1, 1]]
    assert [path.name for path in store.path.parent.iterdir()] == [store.path.name]


def test_the_caller_may_reuse_its_arrays(make_store):
    store, now, then = make_store(), np.zeros(2), np.ones(2)
    for _ in range(3):
        store.add(now, 0, 0, then)
        now += 1
        then += 1
    assert store.episode(0)["observation"][:, 0].tolist() == [0, 1, 2, 3]


def test_values_are_cast_within_their_kind(make_store):
    store = make_store(dtypes={"observation": "float32", "action": "uint8"})
    store.add(np.array([0.5]), 255, 1, np.array([2]))
    found = store.episode(0)
    assert [found[name].dtype.name for name in ("observation", "action", "reward")] == ["float32", "uint8", "float64"]
    assert found["observation"].tolist() == [[0.5], [2]] and found["action"].tolist() == [255]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"action": 256}, "do not fit"),
        ({"action": -1}, "do not fit"),
        ({"action": 1.0}, "not cast"),
        ({"action": "left"}, "booleans and numbers"),
        ({"observation": np.zeros(3, np.float32)}, "shape"),
        ({"next_observation": np.zeros(1, np.float32)}, "shape"),
        ({"next_observation": np.full(2, 1e300)}, "do not fit"),
        ({"next_observation": None}, "next_observation is missing"),
        ({"observation": {"x": np.zeros(2)}}, "Nest it"),
        ({"reward": [1, 2]}, "one number"),
        ({"terminated": 0.5}, "0 and 1"),
        ({"discount": 1.0}, "taken by samplers"),
        ({"new": 1, "info": {"task": [1]}}, "strings and numbers"),
    ],
)
def test_a_refused_add_changes_nothing(make_store, change, reason):
    store, same = make_store(), np.zeros(2, np.float32)
    good = {"observation": same, "action": np.uint8(1), "reward": 1.0, "next_observation": same}
    store.add(**good)
    fields = store.fields
    with pytest.raises(dr.InvalidInput, match=reason):
        store.add(**good | change)
    store.add(**good)
    assert store.episodes["length"].tolist() == [2] and store.fields == fields


def test_rewards_and_extras_read_as_zeros_where_absent(make_store):
    with make_store() as store:
        store.add_episode([0, 1], [0], expert=True)
        store.add(5, 0, 2.0, 6, log_prob=-1.0)
        store.add(6, 0, None, 7)
    store = dr.open(store.path)
    assert [store.episode(n)["reward"].tolist() for n in (0, 1)] == [[0], [2, 0]]
    assert [store.episode(n)["log_prob"].tolist() for n in (0, 1)] == [[0], [-1, 0]]


def test_a_jump_cuts_the_episode_and_keeps_both_observations(make_store):
    store = make_store()
    for now, then in (0.0, 1.0), (1.0, np.nan), (np.nan, 3.0), (7.0, 8.0):
        store.add(now, 0, 0, then)
    assert store.episodes["end"].tolist() == ["cut", "open"]
    np.testing.assert_equal([store.episode(n)["observation"] for n in (0, 1)], [[0, 1, np.nan, 3], [7, 8]])


def test_termination_wins_over_truncation(make_store):
    store = make_store()
    store.add(0, 0, 0, 1, terminated=True, truncated=True)
    assert store.episodes["end"].tolist() == ["terminated"] and not store.episode(0)["truncated"][0]


def test_info_is_a_column_of_the_index_and_a_field_of_batches(make_store):
    with make_store() as store:
        episode(store, [0, 1], info={"task": "öffne =die \n Tür", "seed": 7})
        episode(store, [2, 3])
    store = dr.open(store.path)
    assert store.episodes["task"].tolist() == ["öffne =die \n Tür", None]
    assert store.episodes["seed"].tolist() == [7, None]
    assert dr.Sampler(store.select([0]), 2, fields=["seed"]).sample()["seed"].tolist() == [7, 7]


def test_segments_are_live_views_and_selections_are_fixed(make_store):
    store = make_store()
    episode(store, [0, 1])
    episode(store, [2, 3, 4])
    online, chosen = store.online, store.select([1, 0, 1])
    episode(store, [5, 6])
    assert len(online) == 4 and chosen.episodes["length"].tolist() == [2, 1]
    assert chosen.select([False, True]).episode(0)["observation"].tolist() == [0, 1]
    with pytest.raises(IndexError, match="position 2"):
        chosen.episode(2)


def test_settings_persist(tmp_path):
    dr.open(tmp_path / "s", "a", capacity=2, compress=True, dtypes={"observation": "float32"}).close()
    with dr.open(tmp_path / "s", "a") as store:
        episode(store, [0, 1, 2, 3])
        assert (len(store), store.compress, store.episode(0)["observation"].dtype) == (2, True, np.float32)


def test_reading_makes_nothing_and_writes_nothing(make_store, kind, tmp_path):
    with pytest.raises(FileNotFoundError):
        dr.open(tmp_path / ("absent" + kind.suffix))
    assert not list(tmp_path.iterdir())
    with pytest.raises(dr.ReadOnly, match='mode "a"'):
        dr.open(make_store().path).add(0, 0, 0, 1)
    with pytest.raises(ValueError, match="new path"):
        dr.open(tmp_path / "store", "w")


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(dr.InvalidInput, match="not a diskreplay store"):
        dr.open(tmp_path, "a")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("mode", "ra")
def test_a_newer_format_is_refused_and_left_alone(tmp_path, mode):
    dr.open(tmp_path / "s", "a").close()
    root = json.loads((tmp_path / "s/zarr.json").read_text())
    root["attributes"]["diskreplay"]["format_version"] = 4
    (tmp_path / "s/zarr.json").write_text(text := json.dumps(root))
    with pytest.raises(dr.DiskReplayError, match="format version 4, newer"):
        dr.open(tmp_path / "s", mode)
    assert (tmp_path / "s/zarr.json").read_text() == text


def test_a_small_store_is_small_as_plain_file_sizes(make_store, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (201, 84, 84), np.uint8)
    with make_store() as store:
        for n in range(200):
            store.add(frames[n], n, 1.0, frames[n + 1])
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < frames.nbytes + 2**21


@pytest.mark.parametrize("by", ["a new store", "an earlier copy"])
@pytest.mark.parametrize("late", ["flush", "close", "update_attrs"])
def test_a_writer_leaves_alone_the_store_that_took_its_place(make_store, kind, tmp_path, monkeypatch, by, late):
    monkeypatch.setattr("diskreplay.store.write.writer.COMMIT_SECONDS", 1e6)
    old = make_store()
    episode(old, [0, 1])
    old.flush()
    other = tmp_path / f"other{kind.suffix}"
    if by == "an earlier copy":
        (shutil.copytree if old.path.is_dir() else shutil.copy)(old.path, other)
    with dr.open(other, "a") as new:
        episode(new, [7] * 101)
        steps = len(new)
    episode(old, [2, 3])
    old.path.rename(tmp_path / "moved")
    other.rename(old.path)
    with pytest.raises(dr.StorageError, match="replaced"):
        old.update_attrs({"by": "old"}) if late == "update_attrs" else getattr(old, late)()
    with suppress(dr.StorageError), old:
        pass
    with dr.open(old.path) as new:
        assert (len(new), new.attrs) == (steps, {})
        assert set(new.episode(-1)["observation"]) == {7}
    assert dr.verify(old.path)


def test_an_idle_handle_does_not_clear_the_store_that_took_its_place(tmp_path):
    with dr.open(path := tmp_path / "store.zarr", "a") as old:
        shutil.rmtree(path)
        with dr.open(path, "a") as new:
            episode(new, [0, 1, 2])
        with pytest.raises(dr.StorageError, match="replaced"), old:
            old.clear()
    assert len(dr.open(path)) == 2


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda store: store.add_batch([0, 1], [0, 0], None, [1, 2], expert=[False, False]), "one flag"),
        (lambda store: store.add(0, 0, None, 1, expert=np.array([True, False])), "one flag"),
        (lambda store: store.add(0, 0, next_obs=1), "next_observation is missing"),
        (lambda store: store.add_episode([0], [0], next_observation=[1]), "one observation more"),
        (lambda store: store.add_block({}), "blocks"),
        (lambda store: store.cut("a"), "rows of add_batch"),
        (dr.verify, "path"),
        (dr.repair, "path"),
    ],
)
def test_likely_slips_are_named(tmp_path, call, reason):
    with dr.open(tmp_path / "store.zarr", "a") as store:
        with pytest.raises(dr.DiskReplayError, match=reason):
            call(store)
        assert not len(store)


def test_the_keys_of_fields_serve_as_names(make_store):
    store = make_store(dtypes={("observation", "x"): "float32"})
    store.add({"x": 2.0}, 0, 1.0, {"x": 3.0})
    assert store.fields["observation", "x"].dtype == np.float32
    assert [store.stats(key)["max"] for key in store.fields] == [2, 0, 1]
    assert dr.Sampler(store, 1, fields=store.fields).sample().keys() == {"observation", "action", "reward"}


def test_every_public_name_imports():
    assert all(getattr(dr, name).__name__ == name for name in dr.__all__)
    assert {"open", "Sampler", "Block", "CorruptStore"} <= set(dir(dr))
