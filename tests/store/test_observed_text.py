"""Text as a part of the observation, through every way in and out."""

import numpy as np
import pytest
from export_support import NAMES

import diskreplay as dr


def said(number):
    """Each observation has a text of its own, so a final observation's is in no step."""
    return "" if number % 7 == 0 else f"go to the {number} ö\n"


def seen(numbers):
    return {"at": numbers, "mission": np.vectorize(said, [object])(numbers).tolist()}


def fill(store):
    for number in range(10, 14):
        store.add(seen(number), 0, 1.0, seen(number + 1), truncated=number == 13)
    for step in range(3):
        now = np.array([20, 30]) + step
        store.add_batch(seen(now), [0, 1], [1.0, 1.0], seen(now + 1), truncated=step == 2)
    store.add_episode(seen(np.arange(40, 45)), [0] * 4, [1.0] * 4, terminated=True)
    stream = store.stream()
    for number in range(50, 53):
        stream.add(seen(number), 1, 1.0, seen(number + 1), truncated=number == 52)


def agree(observation):
    assert observation["mission"].shape == observation["at"].shape
    assert observation["mission"].ravel().tolist() == [said(number) for number in observation["at"].ravel()]


def check(view, steps=17):
    assert len(view) == steps
    assert view.fields["observation", "mission"] == (np.dtype(object), ())
    for shape in dr.Transitions(), dr.Transitions(n_step=3, frame_stack=2):
        batch = dr.Sampler(view, 128, shape=shape, seed=0).sample()
        agree(batch["observation"])
        agree(batch["next_observation"])
    for shape in dr.Windows(2), dr.Offsets({"observation": [-1, 0, 3]}):
        agree(dr.Sampler(view, 32, shape=shape, seed=0).sample()["observation"])
    for position in range(view.num_episodes):
        agree(view.episode(position)["observation"])


def test_it_comes_back_staged_committed_merged_and_repaired(make_store, tmp_path):
    store = make_store()
    fill(store)
    check(store)
    assert store.num_episodes == 5
    store.close()
    check(dr.open(store.path))
    assert not dr.verify(store.path).problems
    merged = tmp_path / "merged.zarr"
    dr.merge([store.path, store.path], merged)
    check(dr.open(merged), 34)
    (merged / "zarr.json").write_text("{")
    assert dr.repair(merged).set_aside
    check(dr.open(merged), 34)


def test_another_text_is_another_observation(store):
    store.add({"at": 0, "mission": "left"}, 0, 0.0, {"at": 1, "mission": "left"})
    store.add({"at": 1, "mission": "left"}, 0, 0.0, {"at": 2, "mission": "left"})
    store.add({"at": 2, "mission": "right"}, 0, 0.0, {"at": 3, "mission": "right"})
    assert store.episodes["length"].tolist() == [2, 1]


@pytest.mark.parametrize("continuity", ["observations", "flags"])
def test_a_ring_frees_text_with_its_steps(tmp_path, continuity):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=10, continuity=continuity) as store:
        for number in range(60):
            store.add(seen(number), 0, 0.0, seen(number + 1), number % 8 == 0)
            if number % 3 == 0:
                store.flush()
    check(dr.open(store.path), 10)


def test_it_follows_edits_and_what_is_removed_leaves_no_byte(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        fill(store)
        store.tag("whole")
        store.trim(0, 1, 3)
        store.delete([1])
        store.derive("words", lambda batch: np.char.str_len(batch["next_observation"]["mission"]))
        check(store, 12)
        check(dr.open(store.path, at="whole"))
        store.untag("whole")
        store.compact()
    store = dr.open(store.path)
    check(store, 12)
    assert store.episode(0)["words"].tolist() == [len(said(12)), len(said(13))]
    assert not dr.verify(store.path).problems
    content = b"".join(file.read_bytes() for file in store.path.rglob("*") if file.is_file())
    assert [number for number in (10, 11, 13, 20, 23) if f"to the {number} ".encode() in content] == [11, 13]


def test_the_tools_take_it(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        fill(store)
    store = dr.open(store.path)
    assert dr.describe(store, stats=True)["fields"]["observation/mission"]
    dr.report(store, tmp_path / "report.html")
    dr.resample(store.path, tmp_path / "thin.zarr", every=2, actions="first")
    check(dr.open(tmp_path / "thin.zarr"), 10)
    assert dr.Dataset(store).stats("observation")["max"] == {"at": 52}
    item = dr.Dataset(store)[1]
    assert item["observation"]["mission"] == said(11) and type(item["observation"]["mission"]) is str


def test_a_recording_of_floats_is_reviewed_and_thinned(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        for _ in range(2):
            store.add_episode(seen(np.arange(61.0)), np.linspace(-1, 1, 60), terminated=True)
        dr.report(store, tmp_path / "report.html")
    assert "the same as episode 0" in (tmp_path / "report.html").read_text()
    dr.resample(store.path, tmp_path / "thin.zarr", every=3)
    agree(dr.open(tmp_path / "thin.zarr").episode(1)["observation"])


def test_normalising_an_observation_leaves_its_text(store):
    fill(store)
    batch = dr.Sampler(store, 64, transforms=[dr.Normalize(store.stats("observation"))], seed=0).sample()
    assert abs(batch["observation"]["at"]).max() < 2 and batch["observation"]["mission"].dtype.kind == "U"


@pytest.mark.parametrize(("format", "name"), [*NAMES.items(), ("lerobot", "out")])
def test_it_survives_an_export(tmp_path, format, name):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        fill(store)
        store.update_attrs({"fps": 10})
    dr.export(store, tmp_path / name, format=format)
    dr.import_data(tmp_path / name, tmp_path / "b.zarr")
    back = dr.open(tmp_path / "b.zarr")
    assert back.num_episodes == 5
    for position in range(5):
        agree(back.episode(position)["observation"])


def save_table(path, first=1, with_next=True):
    now = np.array([0, 1, 2, 10, 11]) + first
    roles = {"observations": now, "next_observations": now + 1} if with_next else {"observations": now}
    arrays = {f"{role}/{name}": np.array(rows) for role, at in roles.items() for name, rows in seen(at).items()}
    np.savez(path, **arrays, actions=np.zeros(5), timeouts=np.array([0, 0, 1, 0, 1]))
    return path


@pytest.mark.parametrize("with_next", [True, False])
def test_an_import_keeps_it_and_labels_each_episode_with_its_first(tmp_path, with_next):
    dr.import_data(save_table(tmp_path / "table.npz", with_next=with_next), tmp_path / "a.zarr")
    store = dr.open(tmp_path / "a.zarr")
    assert store.episodes["mission"].tolist() == [said(1), said(11)]
    assert store.episode(0)["observation"]["mission"].tolist() == [said(number) for number in range(1, 4 + with_next)]
    assert {key[0] for key in store.fields} == {"observation", "action"}


def test_a_store_whose_observation_lacks_the_text_takes_it_as_a_label(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        store.add({"at": 0}, 0.0, None, {"at": 1}, True)
    dr.import_data(save_table(tmp_path / "table.npz"), store.path)
    assert dr.open(store.path).episodes["mission"].tolist() == [None, said(1), said(11)]


def test_text_and_numbers_do_not_mix(store):
    store.add(seen(1), 0, 0.0, seen(2))
    for wrong in {"at": 2, "mission": 5}, {"at": "2", "mission": ""}, {"at": 2, "mission": ["a", "b"]}:
        with pytest.raises(dr.InvalidInput):
            store.add(wrong, 0, 0.0, seen(3))
        with pytest.raises(dr.InvalidInput):
            store.add(seen(2), 0, 0.0, wrong)
    assert len(store) == 1
