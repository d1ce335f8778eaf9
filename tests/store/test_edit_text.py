"""`update` and `derive` on text extras."""

import numpy as np
import pytest
from pages import run_page
from web_server import serving_folder

import diskreplay as dr
from diskreplay.storage.kinds import backend_for
from diskreplay.storage.manifest import Manifest
from diskreplay.storage.run_text import hash_of
from diskreplay.store.write import layer_rows

LONG = "fold the towel\n" * 20 + "折る"
EDITED = {
    "subtask": ["reach", "grasp", "", "reach", "lift", "lift", LONG, "lift"],
    "caption": ["step 0", "step 1", "step 2", "step 3", "step 0", "redone", "step 2", "step 3"],
    "note": ["", "", "", "", "", "", "", "slipped"],
}


def record(store, **extras):
    """The action of each step is its position in the store."""
    first = len(store)
    store.add_episode(np.zeros(5), first + np.arange(4), np.ones(4), truncated=True, **extras)


def column(view, name):
    return [value for position in range(view.num_episodes) for value in view.episode(position)[name].tolist()]


def ids_of(store):
    batch = dr.Sampler(store, 256, seed=0).sample()
    return np.unique(batch["id"])


def check(view, expected=EDITED):
    batch = dr.Sampler(view, 64, seed=0).sample()
    for name, strings in expected.items():
        assert column(view, name) == strings
        assert [value for block in view.blocks() for value in block.data[name,].tolist()] == strings
        assert batch[name].tolist() == [strings[position] for position in batch["action"]]
        for string in set(strings):
            found = dr.Sampler(view.where(**{name: string}), 64, seed=0).sample()["action"]
            assert set(found.tolist()) == {position for position, own in enumerate(strings) if own == string}


def manifest_of(path) -> Manifest:
    return backend_for(path).read()


def strings_file(path):
    (file,) = (path / f"parts/{manifest_of(path).layers['strings'].number}/_text").glob("c*")
    return file


@pytest.fixture
def edited(tmp_path):
    """A store whose last updates are not committed yet."""
    with dr.open(tmp_path / "edited.zarr", "a") as store:
        record(store, subtask=["reach"] * 4)
        record(store, subtask=["lift"] * 4)
        ids = ids_of(store)
        store.derive("caption", lambda batch: [f"step {step}" for step in batch["step"]])
        store.update(ids[[1, 2]], subtask=["wrong", None])
        store.flush()
        store.update(ids[[1, 6]], subtask=np.array(["grasp", LONG]))
        store.update(ids[5], caption="redone")
        store.update(ids[7:], note=["slipped"])
        yield store


def test_edited_text_is_read_before_and_after_its_commit_and_after_compact(edited):
    other = dr.open(edited.path)
    check(edited)
    edited.flush()
    other.refresh()
    for view in edited, other, dr.open(edited.path):
        check(view)
    unread = dr.open(edited.path)
    edited.compact()
    assert not manifest_of(edited.path).layers
    for view in edited, other, unread, dr.open(edited.path):
        check(view)
    assert dr.verify(edited.path)


def test_merges_exports_copies_and_urls_have_the_edited_text(edited, tmp_path):
    edited.close()
    dr.merge([edited.path], tmp_path / "merged.zarr")
    check(dr.open(tmp_path / "merged.zarr"))
    dr.export(dr.open(edited.path), tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as exported:
        assert {name: exported[name].tolist() for name in EDITED} == EDITED
    dr.copy(edited.path, tmp_path / "copy.zarr", with_hidden=True)
    with dr.open(edited.path, "a") as store:
        store.update(ids_of(store)[:1], note=["later"])
    dr.copy(edited.path, tmp_path / "copy.zarr", with_hidden=True)
    later = EDITED | {"note": ["later", *EDITED["note"][1:]]}
    check(dr.open(tmp_path / "copy.zarr"), later)
    with serving_folder(tmp_path) as server:
        check(dr.open(f"{server.url}/copy.zarr", cache=tmp_path / "cache"), later)


def test_the_plain_zarr_recipe_gives_the_edited_hashes(edited):
    pytest.importorskip("zarr", "3")
    edited.close()
    episodes = run_page("docs/format.md")["read_episodes"](edited.path)
    for name, strings in EDITED.items():
        assert np.concatenate([episode[name] for episode in episodes]).tolist() == list(map(hash_of, strings))


def test_derive_replaces_text_and_may_give_several_strings_a_step(edited):
    edited.derive("subtask", lambda batch: tuple(text.upper() for text in batch["subtask"]), batch_size=3)
    edited.derive("pair", lambda batch: np.stack([batch["note"], batch["caption"]], 1))
    check(edited, {"subtask": [text.upper() for text in EDITED["subtask"]]})
    assert column(edited, "pair") == list(map(list, zip(EDITED["note"], EDITED["caption"], strict=True)))
    assert dr.verify(edited.path)


def test_a_failed_derive_or_transaction_leaves_the_text_as_it_was(edited):
    edited.flush()
    ids = ids_of(edited)
    before = manifest_of(edited.path).layers
    with pytest.raises(dr.InvalidType):
        edited.derive("subtask", lambda batch: [0] if batch["step"][0] else ["new"], batch_size=1)
    with pytest.raises(ZeroDivisionError), edited.transaction():
        edited.update(ids[:1], subtask=["new"], fresh=["new"])
        assert column(edited, "fresh")[:2] == ["new", ""]
        raise ZeroDivisionError
    check(edited)
    assert manifest_of(edited.path).layers == before
    with edited.transaction():
        edited.update(ids[:1], subtask=["new"])
    assert column(dr.open(edited.path), "subtask")[0] == "new"


def test_text_and_numbers_do_not_mix(store):
    record(store, cost=np.zeros(4), subtask=["reach"] * 4)
    for name, value in ("cost", "high"), ("reward", "high"), ("subtask", 1.0):
        with pytest.raises(dr.InvalidType, match="text"):
            store.update([0], **{name: [value]})
        with pytest.raises(dr.InvalidType, match="text"):
            store.derive(name, lambda batch, value=value: [value] * 4)
    assert not manifest_of(store.path).edit_marks


def test_strings_are_stored_once_and_go_with_the_last_edited_text(edited):
    edited.flush()
    ids = ids_of(edited)
    with dr.open(edited.path, "a") as other:
        other.update(ids[:2], note=["grasp", "theirs"])
    edited.update(ids[2:4], note=["grasp", "theirs"])
    edited.flush()
    content = strings_file(edited.path).read_bytes()
    assert content.count(b"grasp") == content.count(b"theirs") == 1
    edited.drop("subtask", "caption")
    edited.rename("note", "remark")
    assert column(dr.open(edited.path), "remark")[:4] == ["grasp", "theirs"] * 2
    edited.drop("remark")
    assert manifest_of(edited.path).layers.keys() <= {"history"}
    edited.update(ids[:1], note=["grasp"])
    edited.flush()
    assert column(dr.open(edited.path), "note")[:2] == ["grasp", ""]


def test_text_updates_of_a_ring_outlast_cleaning(tmp_path, monkeypatch):
    monkeypatch.setattr(layer_rows, "LEAST_CLEANED_ROWS", 4)
    with dr.open(tmp_path / "ring.zarr", "a", capacity=8) as ring:
        for turn in range(8):
            record(ring)
            ring.update(ids_of(ring)[-4:], subtask=[f"turn {turn}"] * 4)
            ring.flush()
    assert manifest_of(ring.path).layers["updated/subtask"].start["steps"]
    assert column(dr.open(ring.path), "subtask") == ["turn 6"] * 4 + ["turn 7"] * 4
    assert dr.verify(ring.path)


def damage(path, string):
    file = strings_file(path)
    file.write_bytes(file.read_bytes().replace(string, string.upper()))


def test_a_damaged_string_is_reported_and_repair_keeps_the_other_steps(edited):
    edited.close()
    damage(edited.path, b"grasp")
    with pytest.raises(dr.CorruptStore, match="--repair"):
        dr.open(edited.path).episode(0)
    with dr.open(edited.path, "a") as store, pytest.raises(dr.CorruptStore):
        store.compact()
    verdict = dr.verify(edited.path)
    assert "edited strings" in verdict.problems[0] and verdict.intact_steps == 4
    dr.repair(edited.path)
    assert dr.verify(edited.path)
    assert {name: column(dr.open(edited.path), name) for name in EDITED} == {
        name: strings[4:] for name, strings in EDITED.items()
    }


def test_repair_keeps_text_that_was_never_recorded(store):
    record(store)
    store.derive("subtask", lambda batch: ["unused"] * 4)
    store.derive("subtask", lambda batch: ["reach"] * 4)
    store.close()
    damage(store.path, b"unused")
    assert dr.repair(store.path).set_aside
    assert column(dr.open(store.path), "subtask") == ["reach"] * 4


def test_a_running_sampler_follows_edits_beside_a_recorder_and_a_partial_compact(store):
    record(store, subtask=["reach"] * 4)
    store.flush()
    windows = dr.Sampler(store, 32, shape=dr.Windows(2), seed=0)
    windows.sample()
    with dr.open(store.path, "a") as recorder:
        for action in range(4, 8):
            recorder.add(0.0, action, 1.0, 0.0, False, False, subtask="lift")
        recorder.update(ids_of(recorder)[[0, 7]], subtask=["first", "last"])
        expected = np.array(["first", *["reach"] * 3, *["lift"] * 3, "last"])
        assert column(recorder, "subtask") == expected.tolist()
        recorder.flush()
        store.compact()
        assert "strings" in manifest_of(store.path).layers
        batch = windows.sample()
        assert batch["subtask"].tolist() == expected[batch["action"]].tolist()
        assert {"first", "last"} <= set(batch["subtask"].ravel().tolist())
