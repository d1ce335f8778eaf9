"""What edits promise beyond their results, which test_edit_machine.py compares with a list."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from edit_model import Editor, check
from footage import film, stored_frames
from list_model import shrink
from pages import run_page

import diskreplay as dr
from diskreplay.storage.manifest import Manifest
from diskreplay.storage.read.column import Column
from diskreplay.store import claims
from diskreplay.store.write import hardlink, layer_rows
from diskreplay.tree import flatten

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """A closed store that has had every kind of edit, both before and after it was compacted."""
    shrink(monkeypatch)
    monkeypatch.setattr(claims, "LEASE", 128)
    model = Editor(tmp_path / "edited.zarr")
    for turn in range(2):
        model.add_episode(6, info={"task": "lift"}, extra="cost")
        for step in range(5):
            model.add_batch([step == 2, False, step == 4], extra="Value")
        model.trim(-2 if turn else 0, 1, -1)
        model.delete([2])
        model.set_info([0, -1], success=bool(turn), task=None)
        model.derive("reward", 2 + turn)
        model.update("latent", [1, 7, 8, 30], 100)
        model.drop_extra("Value")
        if not turn:
            model.compact()
    model.update("reward", [2, 9], 50)
    model.rename_image("wrist")
    model.add_episode(2)
    model.store.close()
    return model


def chunks(path):
    return {file: file.read_bytes() for file in path.rglob("c.*")}


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def flip(file, position=0):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


def layer_file(path, layer, array):
    number = json.loads((path / "zarr.json").read_text())["attributes"]["diskreplay"]["layers"][layer]["number"]
    return min((path / "parts" / str(number) / array).glob("c.*"))


def test_plain_zarr_sees_the_edits(edited):
    pytest.importorskip("zarr", minversion="3")  # zarr 2 cannot read the version 3 that stores are in
    found = run_page("docs/format.md")["read_episodes"](edited.path)
    store = dr.open(edited.path)
    check(store, edited.state)
    assert len(found) == store.num_episodes
    for position, episode in enumerate(found):
        expected = {".".join(key): rows for key, rows in flatten(store.episode(position)).items()}
        np.testing.assert_equal(episode, expected | {"info": store.episode_info(position), "expert": False})


def test_a_copy_and_a_merge_see_the_edits(edited, tmp_path):
    dr.copy(edited.path, tmp_path / "copy.zarr", with_hidden=True)
    check(dr.open(tmp_path / "copy.zarr"), edited.state)
    edited.open()
    edited.restore([0])
    edited.update("reward", [3], 9)
    edited.store.close()
    dr.copy(edited.path, tmp_path / "copy.zarr", with_hidden=True)
    check(dr.open(tmp_path / "copy.zarr"), edited.state)
    assert dr.verify(tmp_path / "copy.zarr")
    dr.merge([edited.path], tmp_path / "merged.zarr")
    check(dr.open(tmp_path / "merged.zarr"), edited.state)


def test_a_repair_carries_the_edits_out(edited):
    next(edited.path.glob("parts/*/action/zarr.json")).write_text("{")
    verdict = dr.repair(edited.path)
    assert verdict.problems and not verdict.damaged_episodes
    assert verdict.intact_steps == verdict.steps == len(dr.open(edited.path))
    check(dr.open(edited.path).select(slice(None)), edited.state)


@pytest.mark.parametrize(("layer", "array"), [("log", "_text"), ("derived/reward", "values"), ("gaps", "_ids")])
def test_damage_to_a_layer_is_found_and_never_compacted(edited, layer, array):
    flip(layer_file(edited.path, layer, array), -20)
    verdict = dr.verify(edited.path)
    assert len(verdict.problems) == 1 and "is damaged" in verdict.problems[0]
    assert bool(verdict.damaged_episodes) == (array == "values")
    with pytest.raises(dr.CorruptStore), dr.open(edited.path, "a") as store:
        store.compact()
    dr.repair(edited.path)
    assert dr.verify(edited.path)


def test_damage_to_a_part_is_never_compacted(edited):
    flip(max(edited.path.glob("parts/*/action/c.*")))
    with pytest.raises(dr.CorruptStore, match="wrong checksum"), dr.open(edited.path, "a") as store:
        store.compact()
    assert not dr.verify(edited.path)


def test_edits_never_reach_a_store_that_shares_chunks(tmp_path, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(hardlink, "LEAST_BYTES", 1)
    model = Editor(tmp_path / "source")
    for _ in range(3):
        model.add_episode(9, extra="cost")
    model.set_info([1], success=True)
    with dr.open(tmp_path / "merged", "a") as merged:
        assert merged.add_by_linking(model.store)
    assert any(file.stat().st_nlink > 1 for file in chunks(tmp_path / "merged"))
    before = model.snapshot()
    for edit in (
        lambda: model.update("cost", [0, 1, 20], 5),
        lambda: model.derive("reward", 3),
        lambda: model.delete([0]),
        model.compact,
    ):
        edit()
        model.store.flush()
        check(dr.open(tmp_path / "merged"), before)
    assert dr.verify(tmp_path / "merged")
    model.store.close()


def test_a_version_1_store_is_upgraded_without_rewriting_it(tmp_path):
    path = shutil.copytree(FIXTURES / "raw.zarr", tmp_path / "old.zarr")
    before = chunks(path)
    with dr.open(path, "a") as store:
        actions = store.episode(1)["action"]
        store.delete([0])
        store.derive("reward", lambda batch: np.ones(len(batch["id"])), ["id"])
        store.drop("log_prob")
        assert np.array_equal(store.episode(0)["action"], actions)
        assert store.episodes["return"].tolist() == store.episodes["length"].tolist()
    assert json.loads((path / "zarr.json").read_text())["attributes"]["diskreplay"]["format_version"] == 3
    assert before.items() <= chunks(path).items()
    assert dr.verify(path)


def fails_later(batch):
    return 1 / (0 if batch["step"][0] else 1) + batch["action"]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (fails_later, ZeroDivisionError),
        (lambda batch: batch["action"][1:], dr.InvalidInput),
        (lambda batch: np.zeros((len(batch["id"]), 3)), dr.InvalidInput),
        (lambda batch: None, dr.InvalidType),
    ],
)
def test_a_failing_derive_leaves_the_store_as_it_was(tmp_path, function, error):
    with dr.open(tmp_path / "store", "a") as store:
        store.add_episode(np.arange(9.0), np.arange(8.0), np.ones(8))
    before = {file: file.is_file() and file.read_bytes() for file in store.path.rglob("*")}
    with dr.open(store.path, "a") as store, pytest.raises(error):
        store.derive("reward", function, batch_size=3)
    assert {file: file.is_file() and file.read_bytes() for file in store.path.rglob("*")} == before


def test_derive_reads_only_what_it_names(store):
    store.add_episode({"image": np.zeros((9, 64, 64), np.uint8), "arm": np.arange(9.0)}, np.arange(8), phase=["a"] * 8)
    store.flush()
    read = []
    real = Column.scan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Column, "scan", lambda own, at: read.append(own.name) or real(own, at))
        store.derive("action", lambda batch: (batch["phase"] == "a") / 2 + batch["step"], ["phase", "step"])
    assert {name for name in read if not name.startswith("_")} == {"phase"}
    assert store.episode(0)["action"].tolist() == [step + 0.5 for step in range(8)]  # whole numbers became floats


def test_edits_beside_another_recorder_and_during_a_compaction(tmp_path):
    model = Editor(tmp_path / "store")
    for _ in range(3):
        model.add_episode(4, extra="cost")
    model.store.close()
    curator = dr.open(model.path, "a")
    model.open()
    model.add_episode(2, expert=True, extra="cost")
    model.store.flush()
    with pytest.raises(dr.StorageError, match="another writer is recording"):
        curator.drop("observation/image")

    def meanwhile(done, total):
        if not model.state.deleted[1:]:
            model.set_info([0], success=True)
            model.delete([1])
            model.update("reward", [5], 8)
            model.add_episode(3, expert=True, extra="cost")
            model.store.flush()

    model.delete([0])
    curator.compact(progress=meanwhile)
    for step in model.state.episodes[0].steps:
        step.trimmed = True
    model.store.refresh()
    check(model.store, model.state)
    with pytest.raises(dr.StorageError, match="meanwhile"):
        curator.compact(progress=lambda *_: model.state.deleted and model.restore([0]))

    model.add_episode(2, expert=True, extra="cost")  # staged under the old name
    curator.rename("cost", "price")
    model.store.close()
    curator.refresh()
    assert curator.episode(-1)["price"].tolist() == [step.values["cost"] for step in model.state.episodes[-1].steps]
    curator.close()
    assert dr.verify(model.path)


def test_updates_of_a_ring_take_bounded_space(tmp_path, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(claims, "LEASE", 1 << 32)
    monkeypatch.setattr(layer_rows, "LEAST_CLEANED_ROWS", 4)
    rng = np.random.default_rng(0)
    expected = {}
    sizes = []
    with dr.open(tmp_path / "ring", "a", capacity=60) as store:
        for turn in range(40):
            expected |= dict.fromkeys(store.add_episode(np.zeros(4), np.zeros(3)).tolist(), 0)
            ids = rng.choice(list(expected)[-70:], (2, 10))
            store.update(ids, latent=np.full((2, 10, 1024), turn, np.float32))
            store.flush()
            expected |= dict.fromkeys(ids.ravel().tolist(), turn)
            sizes.append(size_of(store.path))
    visible = list(expected)[-60:]
    assert dr.Sampler(dr.open(store.path), 1).get(visible)["latent"][:, 0].tolist() == [expected[id] for id in visible]
    assert max(sizes) < 4 * 60 * 4096 < 40 * 15 * 4096
    assert dr.verify(store.path)


def test_a_slow_recording_compacts_to_the_size_of_a_bulk_one(tmp_path, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.disk.sync", lambda descriptor: None)
    frames = np.random.default_rng(0).integers(256, size=(31, 16, 40, 40), dtype=np.uint8)
    with dr.open(tmp_path / "slow", "a") as store:
        for step in range(30):
            store.add_batch(frames[step], np.arange(16), None, frames[step + 1], info={"task": "lift"})
            store.flush()
        before = dr.Sampler(store, 1).get(np.arange(480))
        store.compact()
        np.testing.assert_equal(dr.Sampler(store, 1).get(np.arange(480)), before)
    with dr.open(tmp_path / "bulk", "a") as bulk:
        for block in store.blocks():
            bulk.add_block(block)
    assert size_of(store.path) < 1.05 * size_of(bulk.path)
    files = chunks(store.path)
    with dr.open(store.path, "a") as store:
        store.compact()
    assert chunks(store.path) == files


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_video_keeps_its_bytes_and_text_its_strings(tmp_path, codec):
    with dr.open(tmp_path / "store", "a", codecs=codec) as store:
        for first in 0, 10, 20:
            film(store, first, first + 10, phase=[f"step {first + step}" for step in range(9)])
        store.delete([1])
        store.trim(1, 3, 7)
        frames = stored_frames(store)
        store.mark_expert([1])
        store.compact()
        assert stored_frames(store) == frames
        assert dr.open(store.path).episode(1)["phase"].tolist() == [f"step {step}" for step in range(23, 27)]
    assert dr.verify(store.path)


def test_a_trim_is_a_gap_for_windows_across_episodes(store):
    for step in range(12):
        store.add(step + step // 4, step, 0.0, step + step // 4 + 1, truncated=step % 4 == 3)
    store.trim(0, 0, 3)
    for _ in range(2):
        sampler = dr.Sampler(store, 99, shape=dr.Windows(6, across=True), select=dr.Epochs())
        assert sorted(next(iter(sampler))["observation"][:, 0].tolist())[0] == 5
        store.compact()


def test_priorities_and_views_outlive_edits(store):
    ids = [store.add_episode(np.zeros(5), np.zeros(4)) for _ in range(3)]
    view = store.select([2, 0])
    sampler = dr.Sampler(store, 64, select=dr.Prioritized(eps=0), seed=0)
    sampler.update_priorities(np.concatenate(ids), np.isin(np.arange(12), [5, 10]))
    store.delete([1])
    store.trim(1, 1)
    store.compact()
    assert set(sampler.sample()["id"].tolist()) == {ids[2][2]}
    assert view.episodes["id"].tolist() == [2, 0]
    with pytest.raises(dr.UnknownKey):
        sampler.get(ids[1])


def test_copies_that_were_edited_separately_can_be_told():
    original = Manifest()
    original.mark_edit("first")
    later, branch = original.copy(), original.copy()
    later.mark_edit("first")
    branch.mark_edit("second")
    assert later.follows(original) and branch.follows(original)
    assert (original.follows(later), later.follows(branch), branch.follows(later)) == (False, False, False)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda store: store.set_info([0], action=1), "batches or the index use that name"),
        (lambda store: store.set_info([0], tags=["a"]), "strings and numbers"),
        (lambda store: store.restore([7]), "no episode with id 7"),
        (lambda store: store.trim(0, 0.5), "whole numbers"),
        (lambda store: store.derive("observation/mask", len), "one more observation"),
        (lambda store: store.derive("discount", len), "taken by samplers"),
        (lambda store: store.derive("phase", lambda batch: batch["step"]), "not cast to the store's text"),
        (lambda store: store.update([0], phase=[1]), "not cast to the store's text"),
        (
            lambda store: store.derive("action", lambda batch: batch["phase"]),
            "put text in a dict of observations, an extra",
        ),
        (lambda store: store.update([0], action=[1]), "use derive"),
        (lambda store: store.update([0, 1], reward=[1.0]), "a value for each id"),
        (lambda store: store.update([0.0], reward=[1.0]), "whole numbers"),
        (lambda store: store.rename("phase", "action"), "already"),
        (lambda store: store.rename("observation/0", "arm"), "one more observation"),
        (lambda store: store.drop("observation/0"), "is a tuple"),
        (lambda store: store.drop("action"), "no action"),
    ],
)
def test_a_bad_edit_is_refused(store, edit, message):
    store.add_episode((np.zeros(3), np.zeros(3)), [0, 1], phase=["a", "b"])
    with pytest.raises(dr.DiskReplayError, match=message):
        edit(store)
    assert not store._handle.rows.manifest.edit_marks


def test_hdf5_stores_and_readers_refuse_edits(tmp_path, store):
    with dr.open(tmp_path / "store.h5", "a") as single, pytest.raises(dr.InvalidInput, match="diskreplay convert"):
        single.delete([])
    with pytest.raises(dr.ReadOnly):
        dr.open(store.path).compact()


def test_an_episode_that_becomes_expert_says_that_it_has_lost_its_head(tmp_path):
    with dr.open(tmp_path / "ring", "a", capacity=5) as ring:
        for length in 10, 2:
            ring.add_episode(np.arange(length + 1), np.arange(length), terminated=True)
        ring.mark_expert([0, 1])
        assert ring.expert.episodes["evicted_steps"].tolist() == [7, None]
        ring.undo()
        assert ring.episodes["first_step"].tolist() == [7, 0]
        assert "evicted_steps" not in ring.episodes
