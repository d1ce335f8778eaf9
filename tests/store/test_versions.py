"""Tags, the history, undo, revert and fingerprints. test_edit_machine.py mixes them at random with all else."""

import json
import multiprocessing
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from edit_model import Editor, check, check_batch
from list_model import shrink
from pages import run_page
from web_server import serving_folder

import diskreplay as dr

FIXTURES = Path(__file__).parents[1] / "fixtures"


def demos(first=0, episodes=3, width=2):
    actions = np.arange(first, first + 5 * episodes)
    observations = np.repeat(actions[:, None], width, axis=1).astype(np.float32)
    return {
        "observations": observations,
        "next_observations": observations + 1,
        "actions": actions,
        "rewards": actions / 2,
        "terminals": np.arange(len(actions)) % 5 == 4,
    }


def add(store, first, count=5, **extras):
    return [
        store.add(np.full(2, n, np.float32), n, n / 2, np.full(2, n + 1, np.float32), n % 5 == 4, **extras)
        for n in range(first, first + count)
    ]


def column(view, name="action"):
    return [value for block in view.blocks([name]) for value in block.data[name,].tolist()]


def batches(view):
    sampler = dr.Sampler(view, 16, seed=0, shape=dr.Transitions(n_step=2))
    return [sampler.sample() for _ in range(3)]


def files_in(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def assert_sound(path):
    verdict = dr.verify(path)
    assert verdict, verdict.problems


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture
def store(path):
    with dr.open(path, "a") as store:
        add(store, 0, 15, cost=1.0)
        store.flush()
        yield store


def test_the_story(tmp_path, path):
    np.savez(tmp_path / "demos.npz", **demos())
    dr.import_data(tmp_path / "demos.npz", path, expert=True)
    with dr.open(path, "a") as store:
        store.tag("paper-v1")
        trained_on = batches(store)
        fingerprint = store.fingerprint()

        store.derive("reward", lambda batch: -batch["reward"])
        store.trim(0, 3)
        assert store.fingerprint() != fingerprint
        assert [store.undo()["action"], store.undo()["action"]] == ["trim", "derive"]
        assert store.fingerprint() == fingerprint
        add(store, 100, 10)
        assert store.compact() == []
        assert [entry["action"] for entry in store.history()] == ["import", "derive", "trim", "undo", "undo", "compact"]
    assert str(tmp_path) not in json.dumps(dr.open(path).history())

    dr.copy(path, tmp_path / "site" / "store.zarr")
    with serving_folder(tmp_path / "site") as server:
        url = f"{server.url}/store.zarr"
        with dr.open(url, at="paper-v1", cache=tmp_path / "cache") as tagged:
            np.testing.assert_equal(batches(tagged), trained_on)
            np.testing.assert_equal(batches(pickle.loads(pickle.dumps(tagged))), trained_on)
            assert tagged.fingerprint() == fingerprint
        with dr.open(url, cache=tmp_path / "cache") as latest:
            assert (len(latest), latest.tags) == (25, ["paper-v1"])
            assert latest.fingerprint() == dr.open(path).fingerprint()
        assert dr.verify(url)


@pytest.mark.parametrize("compress", [False, True])
def test_a_tag_outlasts_eviction_clear_compact_and_copies(tmp_path, path, monkeypatch, compress):
    shrink(monkeypatch, 10, 32)
    model = Editor(path, 30, compress=compress)
    drawn = {}
    with serving_folder(tmp_path / "site") as server:
        remote = {}
        for name in "one", "two":
            for _ in range(8):
                model.add_episode(7)
            model.derive("reward", 2)
            model.tag(name)
            drawn[name] = batches(model.store)
            dr.copy(path, tmp_path / "site/store", with_hidden=True)
            remote[name] = dr.open(f"{server.url}/store", at=name, cache_size=0)
        for _ in range(8):
            model.add_episode(7)
        dr.copy(path, tmp_path / "site/store", with_hidden=True)
        model.store.clear()
        assert model.store.compact() == ["one", "two"]
        model.store.close()
        dr.copy(path, tmp_path / "site/store", with_hidden=True)
        dr.copy(f"{server.url}/store", tmp_path / "download")
        for name, state in model.tags.items():
            for tagged in dr.open(path, at=name), dr.open(tmp_path / "download", at=name), remote[name]:
                check(tagged, state)
                np.testing.assert_equal(batches(tagged), drawn[name])
    assert_sound(path)
    assert_sound(tmp_path / "download")

    assert dr.describe(path)["held_bytes"] > 1000
    with dr.open(path, "a") as store:
        store.untag("one")
        check(dr.open(path, at="two"), model.tags["two"])
        store.untag("two")
    assert dr.describe(path)["held_bytes"] == 0
    assert not list(path.glob("parts/*/action"))


def test_a_tag_only_reads_and_every_tool_takes_it(tmp_path, store):
    store.tag("v1")
    store.delete([0])
    with dr.open(store.path, at="v1") as tagged:
        with pytest.raises(dr.ReadOnly, match="frozen at a tag"):
            tagged.delete([0])
        assert tagged.history() == []
        assert dr.export(tagged, tmp_path / "out.npz").steps == 15
        assert dr.convert(tagged, tmp_path / "out.h5").steps == 15
        (entry,) = dr.open(tmp_path / "out.h5").history()
        assert entry["details"]["inputs"] == [{"name": "store.zarr", "at": "v1", "fingerprint": tagged.fingerprint()}]
        saved = pickle.dumps(tagged)
    with pytest.raises(dr.ReadOnly):
        dr.open(store.path, "a", at="v1")
    store.untag("v1")
    store.tag("v1")
    with pytest.raises(dr.UnknownKey, match="made anew"):
        pickle.loads(saved)


def test_bad_names_get_the_list_of_tags(tmp_path, store):
    store.tag("../ö v1")
    assert store.tags == ["../ö v1"] and [file.name for file in tmp_path.iterdir()] == ["store.zarr"]
    calls = [lambda name: dr.open(store.path, at=name), store.untag, store.revert]
    cases = [(call, "v2") for call in calls] + [(store.tag, "../ö v1")]
    cases += [(call, name) for call in (*calls, store.tag) for name in ("", " a", "a\n", "x" * 201, 7, "\ud800")]
    for call, name in cases:
        with pytest.raises(dr.DiskReplayError, match=r"Its tags are '../ö v1'"):
            call(name)


EDITS = {
    "set_info": lambda store: store.set_info([0], success=True),
    "delete": lambda store: store.delete([1]),
    "trim": lambda store: store.trim(0, 1, 3),
    "mark_expert": lambda store: store.mark_expert([2]),
    "derive": lambda store: store.derive("cost", lambda batch: batch["reward"]),
    "derive a new field": lambda store: store.derive("note", lambda batch: ["a"] * len(batch["id"])),
    "rename": lambda store: store.rename("reward", "score"),
    "drop": lambda store: store.drop("cost"),
    "import": lambda store: dr.import_data(demos(50), store),
}


@pytest.mark.parametrize("name", EDITS)
def test_undo_gives_back_the_same_data_to_open_samplers(store, name):
    store.set_info([0, 1], success=False)
    store.trim(0, 0, 4)
    reader = dr.open(store.path)
    samplers = [dr.Sampler(view, 99, select=dr.Epochs(), fields=["id"]) for view in (store, reader)]
    before = store.fingerprint(), batches(store), store.fields, store.attrs, store.episode_info(0)
    ids = [set(sampler.sample()["id"]) for sampler in samplers]
    EDITS[name](store)
    assert store.fingerprint() != before[0]
    for sampler in samplers:
        sampler.sample()
    assert store.history()[-1]["undoable"]
    assert store.undo()["action"] == name.split()[0]
    assert [set(sampler.sample()["id"]) for sampler in samplers] == ids
    for view in store, reader:
        np.testing.assert_equal(
            (view.fingerprint(), batches(view), view.fields, view.attrs, view.episode_info(0)), before
        )
    assert [entry["undoable"] for entry in store.history()] == [True, True, False, False]


@pytest.mark.parametrize("name", sorted(EDITS.keys() - {"rename", "drop"}))
@pytest.mark.parametrize("own", [True, False], ids=["own", "other"])
def test_undo_leaves_a_recorder_and_its_steps_alone(store, name, own):
    recorder = store if own else dr.open(store.path, "a")
    EDITS[name](store)
    add(recorder, 100, 7, cost=2.0, info={"success": False})
    with recorder.record() as take:
        take.add(np.zeros(2, np.float32), 0)
    take.discard()
    assert store.undo()["action"] == name.split()[0]
    add(recorder, 107, 3, cost=2.0)
    recorder.close()
    with dr.open(store.path) as after:
        assert column(after) == [*range(15), *range(100, 110)]
        assert column(after, "cost") == [1.0] * 15 + [2.0] * 10
        assert after.episodes["length"].tolist() == [5] * 5
        assert after.episodes["success"].tolist() == [None] * 3 + [False] * 2
        assert ("note",) not in after.fields
    assert_sound(store.path)


@pytest.mark.parametrize("codecs", [None, "lz4", "zstd"])
def test_a_dropped_extra_comes_back_with_zeros_for_later_steps(path, codecs):
    def add_episode(length, **extras):
        store.add_episode(np.zeros(length + 1), np.arange(length), terminated=True, **extras)

    with dr.open(path, "a", codecs=codecs) as store:
        add_episode(3, cost=np.ones(3), depth=np.ones((3, 64, 64), np.uint8))
        store.update([0], cost=[7.0])
        store.drop("cost", "depth")
        add_episode(3000)
        store.undo()
        add_episode(2, cost=np.full(2, 2.0), depth=np.full((2, 64, 64), 2, np.uint8))
        for _ in range(2):
            assert column(store, "cost") == [7, 1, 1, *[0] * 3000, 2, 2]
            (batch,) = dr.Sampler(store, 4000, select=dr.Epochs())
            assert (batch["cost"].sum(), batch["depth"].sum()) == (13, 7 * 64 * 64)
            assert_sound(path)
            store.compact()


def test_updates_since_a_derive_outlast_its_undo(store):
    store.update([0, 1], cost=[5.0, 5.0])
    store.derive("cost", lambda batch: np.zeros(len(batch["id"])))
    store.update([1, 2], cost=[6.0, 6.0])
    store.undo()
    assert column(store, "cost")[:4] == [5, 6, 6, 1]


def test_undo_says_why_it_cannot(tmp_path, store):
    def refused(reason, **options):
        before = store.fingerprint(), store.history()
        with pytest.raises(dr.InvalidInput, match=reason):
            store.undo(**options)
        assert (store.fingerprint(), store.history()) == before

    refused("no edit or import")
    store.drop("cost")
    refused("not number 7", number=7)
    with dr.open(store.path, "a") as recorder:
        add(recorder, 100, 2)
        recorder.flush()
        refused("another writer is recording")
    add(store, 200, cost=3.0)
    refused("cost has been given values since")
    store.compact()
    refused("removed data for good")
    for factor in range(4):
        store.derive("reward", lambda batch, factor=factor: batch["action"] * factor)
    store.undo()
    store.undo()
    assert column(store, "reward") == column(store)
    refused("last 2 derives")
    with store.transaction(), pytest.raises(dr.InvalidInput, match="transaction"):
        store.undo()

    with dr.open(tmp_path / "ring", "a", capacity=10) as store:
        add(store, 0, 10)
        store.mark_expert([0])
        add(store, 10, 2)
        refused("evicted")


def test_an_undone_import_can_be_made_again_or_differently(tmp_path, path):
    np.savez(tmp_path / "a.npz", **demos())
    np.savez(tmp_path / "b.npz", **demos(50))
    for name in "a.npz", "b.npz":
        dr.import_data(tmp_path / name, path)
    with dr.open(path, "a") as store:
        used = set(store.episodes["id"])
        assert store.undo()["details"]["sources"] == ["b.npz"]
        assert not len(store.deleted["id"])
        assert dr.import_data([tmp_path / "a.npz", tmp_path / "b.npz"], store).steps == 15
        assert used.isdisjoint(store.episodes["id"][3:])
        store.undo()
        store.undo()
        assert (len(store), store.fields, store.attrs) == (0, {}, {})
        dr.import_data(demos(width=4), store)
        assert batches(store)[0]["observation"].shape == (16, 4)
        store.compact()
        assert column(store) == list(range(15))
    assert_sound(path)


def test_revert_and_its_undo_keep_open_samplers_right_and_use_no_id_twice(path):
    model = Editor(path)
    model.add_episode(6, extra="cost")
    model.set_info([0], success=True)
    model.tag("v1")
    model.add_episode(6, extra="latent")
    model.delete([0])
    later = model.snapshot()
    samplers = [dr.Sampler(view, 32, select=dr.Prioritized()) for view in (model.store, dr.open(path))]

    def check_all():
        model.store.flush()
        check(model.store, model.state)
        for sampler in samplers:
            check_batch(sampler.sample(), model.state)
        assert_sound(path)

    check_all()
    with dr.open(path, "a") as recorder:
        recorder.add_block(next(model.store.blocks()))
        with pytest.raises(dr.StorageError, match="another writer is recording"):
            model.store.revert("v1")
        recorder.delete([-1])
    model.revert("v1")
    check_all()
    model.add_episode(4)
    check_all()
    new = model.state.episodes[-1]
    assert new.steps[0].id > later.episodes[-1].steps[-1].id

    model.store.undo()
    model.store.undo()
    model.store.delete([1])
    model.store.compact()
    model.state = later
    later.episodes[:] = [later.episodes[1], new]
    check_all()


def test_plain_zarr_reads_a_store_after_undos_and_a_revert(store):
    pytest.importorskip("zarr", minversion="3")
    store.set_info([0], task="lift")
    store.tag("v1")
    add(store, 15, cost=1.0)
    store.delete([1])
    store.revert("v1")
    store.set_info([0], task="drop", note="x")
    store.trim(0, 2)
    add(store, 20, cost=1.0)
    store.drop("cost")
    add(store, 25)
    for _ in range(3):
        store.undo()
    store.close()
    found = run_page("docs/format.md")["read_episodes"](store.path)
    assert [episode["info"] for episode in found] == [{"task": "lift"}, {}, {}, {}, {}]
    for name in "action", "cost":
        assert np.concatenate([episode[name] for episode in found]).tolist() == column(store, name)


def test_copies_that_went_on_apart_differ(tmp_path, store):
    store.close()
    dr.copy(store.path, tmp_path / "twin")
    seen = {store.fingerprint(), dr.open(tmp_path / "twin").fingerprint()}
    assert len(seen) == 1
    for value, each in enumerate([store.path, tmp_path / "twin"]):
        with dr.open(each, "a") as twin:
            add(twin, 15, cost=float(value))
            seen.add(twin.fingerprint())
            twin.update([0], cost=[2.0])
            seen |= {twin.fingerprint(), twin.select([0]).fingerprint(), twin.where(cost=2.0).fingerprint()}
    assert len(seen) == 9


@pytest.mark.slow
def test_a_rings_history_and_disk_stay_flat(path):
    sizes = []
    with dr.open(path, "a", capacity=20) as store:
        for turn in range(900):
            if turn % 10 == 0:
                add(store, 5 * turn)
            store.set_info([-1], score=turn)
            if turn % 100 == 0:
                store.derive("reward", lambda batch: batch["reward"] + 1)
            sizes.append(sum(file.stat().st_size for file in path.glob("parts/*/_text/c.*")))
        assert max(sizes[600:]) < 1.2 * max(sizes[:600])
        assert 200 <= len(store.history()) < 350
        assert len(list(path.glob("parts/*/values"))) <= 3
        for _ in range(30):
            store.undo()
        assert store.episodes["score"].tolist()[0] == 869


@pytest.mark.parametrize("name", ["v1/raw.zarr", "v2/edited.zarr", "v2/compacted.zarr"])
def test_older_stores_are_read_unaltered_and_their_edits_are_final(path, name):
    shutil.copytree(FIXTURES / name, path)
    before = files_in(path)
    with dr.open(path) as old:
        fingerprint, earlier, actions = old.fingerprint(), old.history(), column(old)
        assert old.tags == [] and dr.describe(old)["held_bytes"] == 0
    assert files_in(path) == before
    assert bool(earlier) == name.startswith("v2") and not any(entry["undoable"] for entry in earlier)
    with dr.open(path, "a") as store:
        store.tag("as found")
        store.delete([0])
        store.undo()
        assert store.history()[: len(earlier)] == earlier
        with pytest.raises(dr.InvalidInput, match=r"before the store kept a history|no edit"):
            store.undo()
        assert (store.fingerprint(), column(store)) == (fingerprint, actions)
    assert dr.open(path, at="as found").history() == earlier
    assert_sound(path)


def test_repair_saves_the_sound_tags_and_names_the_others(store):
    store.tag("early")
    add(store, 15)
    store.tag("late")
    store.delete([3])
    store.compact()
    store.close()
    fingerprint = dr.open(store.path, at="early").fingerprint()
    with (store.path / "parts/0/action/c.0").open("r+b") as file:
        file.seek(8 * 17)
        file.write(b"\xff")
    verdict = dr.verify(store.path)
    assert not verdict and verdict.damaged_tags == ("late",)
    assert dr.verify(store.path, at="early") and not dr.verify(store.path, at="late")
    assert dr.repair(store.path).damaged_tags == ("late",)
    assert_sound(store.path)
    with dr.open(store.path, "a") as repaired:
        assert repaired.tags == ["early"] and repaired.history()[-1]["details"]["lost_tags"] == ["late"]
        repaired.compact()
    assert dr.open(store.path, at="early").fingerprint() == fingerprint
    assert column(dr.open(store.path, at="early")) == list(range(15))


def test_compact_leaves_a_tagged_part_to_the_writer_that_holds_it(store):
    store.tag("v1")
    with dr.open(store.path, "a") as other:
        other.clear()
        other.compact()
    add(store, 15, cost=1.0)
    store.close()
    assert (column(store), len(dr.open(store.path, at="v1"))) == (list(range(15, 20)), 15)
    assert_sound(store.path)


def test_many_clears_keep_the_manifest_small(store):
    for _ in range(60):
        add(store, 0, 1)
        store.flush()
        store.clear()
    assert len(store.history()) == 60 and (store.path / "zarr.json").stat().st_size < 4000


def test_two_versions_of_a_store_can_be_merged_and_mixed(tmp_path, store):
    store.tag("v1")
    store.derive("reward", lambda batch: batch["reward"] + 100)
    tagged = dr.open(store.path, at="v1")
    dr.merge([tagged, store], tmp_path / "both.zarr")
    assert column(dr.open(tmp_path / "both.zarr"), "reward") == column(tagged, "reward") + column(store, "reward")
    batch = dr.Sampler(dr.Mix([(tagged, 1), (store, 1)]), 64).sample()
    assert np.array_equal(batch["reward"] >= 100, batch["source"] == 1)
    assert np.array_equal(batch["id"] >= 2**53, batch["source"] == 1)


def test_a_sampler_saved_before_a_tag_resumes_on_it(store):
    sampler = dr.Sampler(store, 4, seed=0, select=dr.Epochs())
    sampler.sample()
    state = sampler.state_dict()
    store.tag("v1")
    expected = sampler.sample()
    add(store, 15)
    store.delete([0])
    store.compact()
    resumed = dr.Sampler(dr.open(store.path, at="v1"), 4, select=dr.Epochs())
    resumed.load_state_dict(state)
    np.testing.assert_equal(resumed.sample(), expected)


@pytest.mark.parametrize("layer", ["tags/_text", "tags/_ids", "history/_text"])
def test_damage_to_the_lists_of_versions_is_found_and_repaired(store, layer):
    for number in range(12):
        store.set_info([0], score=number)
        store.tag(str(number))
    store.close()
    name, array = layer.split("/")
    versions = json.loads((store.path / "zarr.json").read_text())["attributes"]["diskreplay"]["versions"]
    (chunk,) = store.path.glob(f"parts/{versions[name]['number']}/{array}/c.*")
    with chunk.open("r+b") as file:
        file.seek(20)
        file.write(b"\xff")
    with pytest.raises(dr.CorruptStore):
        dr.open(store.path, at="0") if name == "tags" else store.history()
    assert not dr.verify(store.path)
    dr.repair(store.path)
    assert_sound(store.path)
    assert dr.open(store.path).tags == list(map(str, range(layer == "tags/_text", 12)))
    assert dr.open(store.path, at="5").episode_info(0) == {"score": 5}


def record_until(path, stop, count):
    with dr.open(path, "a") as store:
        while not stop.is_set():
            add(store, 15 + count.value, cost=1.0)
            store.flush()
            count.value += 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_edits_tags_and_undos_beside_a_recording_process(store):
    context = multiprocessing.get_context("fork")
    stop, count = context.Event(), context.RawValue("i", 0)
    recorder = context.Process(target=record_until, args=(store.path, stop, count))
    recorder.start()
    sampler = dr.Sampler(dr.open(store.path), 32)
    try:
        for turn, name in enumerate([*EDITS.keys() - {"rename", "drop"}] * 2):
            store.tag(str(turn))
            EDITS[name](store)
            sampler.sample()
            store.undo()
            batch = sampler.sample()
            assert (batch["cost"] == 1).all() and (batch["reward"] == batch["action"] / 2).all()
    finally:
        stop.set()
        recorder.join()
    assert recorder.exitcode == 0 and count.value
    store.compact()
    assert column(store) == list(range(15 + count.value))
    for name in store.tags:
        with dr.open(store.path, at=name) as tagged:
            assert column(tagged) == list(range(len(tagged)))
    assert_sound(store.path)


def test_hdf5_has_a_history_and_refuses_the_rest(tmp_path):
    dr.import_data(demos(), tmp_path / "a.h5")
    dr.merge([tmp_path / "a.h5"], tmp_path / "b.h5", dtypes={"reward": np.float32})
    (entry,) = dr.open(tmp_path / "b.h5").history()
    assert (entry["action"], entry["undoable"]) == ("merge", False)
    assert entry["details"]["inputs"] == [{"name": "a.h5", "fingerprint": dr.open(tmp_path / "a.h5").fingerprint()}]
    with dr.open(tmp_path / "a.h5", "a") as store:
        assert [entry["action"] for entry in store.history()] == ["import"]
        for call in store.undo, lambda: store.tag("v1"):
            with pytest.raises(dr.InvalidInput, match="diskreplay convert"):
                call()


def test_undoing_the_import_of_a_grown_file_brings_its_unfinished_episode_back(tmp_path, path):
    for steps in 8, 15:
        np.savez(tmp_path / "demos.npz", **{name: rows[:steps] for name, rows in demos().items()})
        before = dr.open(path).fingerprint() if path.exists() else None
        dr.import_data(tmp_path / "demos.npz", path)
    with dr.open(path, "a") as store:
        assert [entry["action"] for entry in store.history()] == ["import"] * 2
        store.undo()
        assert (column(store), store.fingerprint()) == (list(range(8)), before)
        dr.import_data(tmp_path / "demos.npz", store)
        assert store.episodes["length"].tolist() == [5] * 3
