"""A file that is saved again and again adds only what is new."""

import json
import pickle

import numpy as np
import pytest
from import_support import episodes, hdf5, notes, npz

import diskreplay as dr
from diskreplay.formats.ingest import episode_ends


def recording(steps, following=True):
    t = np.arange(steps)
    state = (t + 100.0 * (t // 20))[:, None]
    arrays = {"state": state, "action": t % 7, "reward": t // 25 / 2, "done": t % 20 == 19}
    return arrays | {"next_state": state + 1} if following else arrays


def save(folder, kind, steps):
    folder.mkdir(exist_ok=True)
    arrays = recording(steps, following=kind != "bare")
    if kind == "h5":
        return hdf5(folder / "demos.h5", arrays)
    if kind == "envs":
        both = {name: np.stack([array, array + 5000 * ("state" in name)], axis=1) for name, array in arrays.items()}
        return npz(folder / "demos.npz", **both)
    if kind == "csv":
        rows = zip(*(array.ravel().tolist() for array in arrays.values()), strict=True)
        (folder / "demos.csv").write_text("\n".join([",".join(arrays), *(",".join(f"{v:g}" for v in r) for r in rows)]))
        return folder / "demos.csv"
    if kind == "episodes":
        parts = [{name: array[t : t + 20] for name, array in arrays.items()} for t in range(0, steps, 20)]
        (folder / "demos.pkl").write_bytes(pickle.dumps(parts))
        return folder / "demos.pkl"
    return npz(folder / "demos.npz", **arrays)


def in_order(store):
    return sorted(episodes(store), key=lambda each: each["observation"])


@pytest.mark.parametrize("kind", ["npz", "bare", "h5", "csv", "envs", "episodes"])
def test_the_store_is_as_if_only_the_last_version_was_imported(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(episode_ends, "BLOCK_BYTES", 700)
    for steps in (7, 13, 40, 50, 50, 95):
        source = save(tmp_path, kind, steps)
        expected = dr.import_data(source, tmp_path / "grown.zarr", allow_pickle=True, dry_run=True)
        assert dr.import_data(source, tmp_path / "grown.zarr", allow_pickle=True).steps == expected.steps
    dr.import_data(source, tmp_path / "once.zarr", allow_pickle=True)
    assert in_order(tmp_path / "grown.zarr") == in_order(tmp_path / "once.zarr")
    assert len(json.dumps(dr.open(tmp_path / "grown.zarr").attrs["diskreplay_imported"])) < 150


def lengths(store):
    return store.episodes["length"].tolist()


@pytest.fixture
def store(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as opened:
        dr.import_data(save(tmp_path / "run", "npz", 30), opened, dtypes={"floats": "float16"})
        yield opened


def test_labels_stay_with_the_episode(tmp_path, store):
    store.set_info([1], note="slipped")
    report = dr.import_data(save(tmp_path / "run", "npz", 45), store)
    assert (lengths(store), store.episode_info(1)["note"], report.steps) == ([20, 20, 5], "slipped", 25)


def test_deleted_steps_do_not_come_back(tmp_path, store):
    store.delete([1])
    assert "no longer has its start" in notes(dr.import_data(save(tmp_path / "run", "npz", 45), store))
    assert lengths(store) == [20, 10, 5]


def test_an_hdf5_store_adds_the_rest_as_an_episode(tmp_path):
    for steps in (30, 45):
        dr.import_data(save(tmp_path, "npz", steps), tmp_path / "a.h5")
    assert lengths(dr.open(tmp_path / "a.h5")) == [20, 10, 10, 5]


def test_a_file_that_has_moved(tmp_path, store):
    dr.import_data(save(tmp_path / "moved", "npz", 45), store)
    assert lengths(store) == [20, 20, 5]


def test_another_file_of_the_same_name(tmp_path, store):
    other = recording(45) | {"action": np.ones(45, int)}
    dr.import_data(npz(tmp_path / "other/demos.npz", **other), store)
    dr.import_data(save(tmp_path / "run", "npz", 40), store)
    assert lengths(store) == [20, 20, 20, 5, 20]


@pytest.mark.parametrize("steps", [25, 45])
def test_changed_rows_are_refused_with_the_choices(tmp_path, store, steps):
    arrays = recording(steps)
    arrays["reward"][3] += steps > 30
    source = npz(tmp_path / "run/demos.npz", **arrays)
    with pytest.raises(dr.InvalidInput, match=r"demos\.npz no longer starts with the 30 steps.*--again.*new store"):
        dr.import_data(source, store)
    assert lengths(store) == [20, 10]
    assert dr.import_data(source, store, again=True).steps == steps


def test_a_failure_leaves_the_unfinished_episode(tmp_path, store):
    with pytest.raises(dr.InvalidInput):
        dr.import_data([save(tmp_path / "run", "npz", 45), npz(tmp_path / "bad.npz", obs=[1])], store)
    assert lengths(store) == [20, 10]
    dr.import_data(tmp_path / "run", store)
    assert lengths(store) == [20, 20, 5]


def test_the_record_outlasts_compact_and_merge(tmp_path, store):
    store.delete([0])
    store.compact()
    dr.merge([store], tmp_path / "merged.zarr")
    dr.import_data(save(tmp_path / "run", "npz", 45), tmp_path / "merged.zarr")
    assert lengths(dr.open(tmp_path / "merged.zarr")) == [20, 5]


@pytest.mark.parametrize("differs_in", ["info", "text"])
def test_the_same_numbers_under_other_labels_are_other_data(tmp_path, differs_in):
    def export(word, folder):
        with dr.open(tmp_path / f"{word}.zarr", "a") as source:
            labels = {"info": {"task": word}} if differs_in == "info" else {"task": [word, "stop"]}
            source.add_episode(np.arange(3.0), np.arange(2), terminated=True, **labels)
            dr.export(source, tmp_path / folder / "demos.npz", force=True)
        return tmp_path / folder / "demos.npz"

    with dr.open(tmp_path / "all.zarr", "a") as store:
        dr.import_data(export("lift", "a"), store)
        dr.import_data(export("push", "b"), store)
        assert store.num_episodes == 2
        with pytest.raises(dr.InvalidInput, match="labels have changed"):
            dr.import_data(export("pull", "a"), store)


def test_a_file_that_is_only_saved_again_adds_nothing(tmp_path, store):
    np.savez_compressed(tmp_path / "run/demos.npz", **dict(reversed(recording(30).items())))
    assert dr.import_data(tmp_path / "run/demos.npz", store).steps == 0
