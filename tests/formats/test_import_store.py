"""What an import does to its store, from Python and from the command line."""

import json
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import cli
from import_support import TRANSITIONS, episodes, hdf5, imported, notes, npz, outline, refused, transitions

import diskreplay as dr
from diskreplay.formats.dtypes import IMPORTED
from diskreplay.formats.import_data import read_source
from diskreplay.formats.ingest.table import token_of
from diskreplay.formats.sidecar.export_files import members_fingerprint


@pytest.fixture
def demos(tmp_path):
    return npz(tmp_path / "demos.npz", **transitions())


def test_the_same_content_is_imported_once(demos, tmp_path, make_store):
    store = make_store()
    dr.import_data([demos, demos], store, expert=True)
    report = dr.import_data(npz(tmp_path / "renamed.npz", True, **transitions()), store, expert=True)
    assert (report.steps, report.repeats, len(store.expert)) == (0, 1, 4)
    assert "already imported" in notes(report)
    assert dr.import_data(npz(tmp_path / "other.npz", **transitions(reward=[1.0, 2, 3, 5])), store).steps == 4
    assert dr.import_data(demos, store, again=True).steps == 4
    assert len(store) == 12


@pytest.mark.parametrize("format", ["npz", "minari", "d4rl"])
def test_exports_that_differ_only_in_their_sidecars(tmp_path, format):
    exports = [tmp_path / f"{task}-v0{'.npz' * (format == 'npz')}" for task in ("lift", "push")]
    for out in exports:
        with dr.open(out.with_suffix(".zarr"), "a") as store:
            store.add_episode(np.arange(4.0), np.zeros(3), np.ones(3), terminated=True, info={"task": out.name[:4]})
            dr.export(store, out, format=format)
    with dr.open(tmp_path / "all.zarr", "a") as store:
        assert [dr.import_data(each, store).steps for each in exports * 2] == [3, 3, 0, 0]
        assert store.episodes["task"].tolist() == ["lift", "push"]


def test_an_export_whose_sidecar_an_earlier_release_did_not_record_is_not_imported_twice(demos, tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        dr.import_data(demos, store)
        dr.export(store, out := tmp_path / "out.npz")
        with zipfile.ZipFile(out) as archive:
            store.update_attrs({IMPORTED: [token_of(members_fingerprint(archive.infolist()).encode(), 1)]})
        assert dr.import_data(out, store).repeats == 1


@pytest.mark.parametrize(("value", "dtype"), [(2**24 + 1, "float32"), (2**63 - 1, "float64"), (-2049, "float16")])
def test_a_cast_does_not_round_integers(tmp_path, value, dtype):
    data = {"observations": np.zeros(2), "actions": np.array([0, value]), "terminals": [False, True]}
    dr.import_data(data, source := tmp_path / "a.zarr")
    for write in dr.import_data, dr.resample, dr.merge:
        with pytest.raises(dr.InvalidInput, match=f"action in .* has the value {value}, which {dtype} cannot hold"):
            write(source, tmp_path / "b.zarr", dtypes={"action": dtype})
    with pytest.raises(dr.InvalidInput, match=f"reward in .* has the value {value}"):
        dr.import_data(data | {"rewards": data["actions"]}, tmp_path / "b.zarr", dtypes={"reward": dtype})
    with dr.open(tmp_path / "exact.zarr", "a") as store:
        dr.import_data(data | {"actions": np.array([-3, 2**15])}, store, dtypes={"action": dtype})
        assert store.episode(0)["action"].tolist() == [-3, 2**15]
        assert "rounded" not in notes(dr.import_data(data | {"actions": np.array([1, 2])}, store))
        assert f"action is rounded from int64 to the store's {dtype}" in notes(dr.import_data(data, store))


def test_an_open_store_knows_what_another_handle_has_imported(demos, tmp_path):
    other = npz(tmp_path / "other.npz", **transitions(reward=[1.0, 2, 3, 5]))
    with dr.open(path := tmp_path / "store.zarr", "a") as store:
        dr.import_data(demos, path)
        assert dr.import_data([other, demos], store).repeats == 1
    assert dr.import_data([other, demos], path).repeats == 2


def test_imports_at_the_same_time_add_a_file_once(demos, tmp_path):
    dr.open(path := tmp_path / "store.zarr", "a").close()
    with ThreadPoolExecutor(4) as pool:
        reports = pool.map(lambda _: dr.import_data(demos, path, progress=lambda *_: time.sleep(0.1)), range(4))
        assert sorted(report.steps for report in reports) == [0, 0, 0, 4]


def test_an_export_of_one_segment_does_not_claim_the_files_of_the_other(demos, tmp_path, make_store):
    store, copy = make_store(), make_store("copy")
    dr.import_data(demos, store, expert=True)
    dr.import_data(npz(tmp_path / "other.npz", **transitions(reward=[1.0, 2, 3, 5])), store)
    dr.export(store.online, tmp_path / "online.npz")
    dr.import_data(tmp_path / "online.npz", copy)
    assert dr.import_data(demos, copy, expert=True).steps == 4


def test_stores_that_differ_only_in_their_info_are_both_imported(make_store):
    target = make_store()
    for task in "lift", "push":
        with make_store(task) as source:
            source.add_episode([0, 1], [0], info={"task": task})
        dr.import_data(source.path, target)
    assert target.episodes["task"].tolist() == ["lift", "push"]


def test_a_failed_import_does_not_turn_on_compression(demos, tmp_path):
    dr.import_data(demos, path := tmp_path / "store.zarr")
    with pytest.raises(dr.InvalidInput):
        dr.import_data(npz(tmp_path / "bad.npz", obs=np.zeros((3, 9)), act=[0, 1]), path, compress=True)
    assert not dr.open(path).compress


def test_a_growing_folder_adds_only_its_new_files(tmp_path, make_store):
    store = make_store()
    for count in (2, 3):
        for number in range(count):  # identical, as a deterministic policy's episodes are
            npz(tmp_path / f"demos/{number}.npz", **transitions())
        (tmp_path / "demos/progress.csv").write_text("epoch,loss\n1,2\n")
        report = dr.import_data(tmp_path / "demos", store)
        assert len(store) == 4 * count
    assert (report.datasets, report.repeats) == (1, 2)
    assert "progress.csv" in notes(report)
    assert len(json.dumps(store.attrs["diskreplay_imported"])) <= 3 * 64  # a token, how far it was read, and its labels


def test_a_store_inside_its_source_folder_is_not_a_source(demos, tmp_path):
    for _ in range(2):
        dr.import_data(tmp_path, tmp_path / "all.zarr")
    assert outline(episodes(tmp_path / "all.zarr")) == TRANSITIONS


def test_one_bad_file_undoes_the_whole_import(demos, tmp_path, make_store):
    store = make_store()
    dr.import_data(demos, store)
    attrs = dict(store.attrs)
    good = npz(tmp_path / "good.npz", obs=np.arange(500_000.0), act=np.zeros(500_000, int), extra=np.ones(500_000))
    bad = npz(tmp_path / "bad.npz", obs=np.ones((2, 3)), act=[0, 0])
    with pytest.raises(
        dr.InvalidInput, match=r"bad\.npz: observation has shape \(3,\) a step, and the store holds \(\)"
    ):
        dr.import_data([good, bad], store)
    assert (outline(episodes(store)), store.attrs, ("extra",) in store.fields) == (TRANSITIONS, attrs, False)
    assert dr.import_data(good, store).steps == 500_000


def test_a_dry_run_checks_everything_and_writes_nothing(demos, tmp_path):
    store = tmp_path / "a.zarr"
    assert dr.import_data(demos, store, dry_run=True).steps == 4
    assert not store.exists()
    dr.import_data(demos, store)
    with pytest.raises(dr.InvalidType, match="--dtype action=int64"):
        dr.import_data(floats := npz(tmp_path / "b.npz", **transitions(action=np.ones(4))), store, dry_run=True)
    assert dr.import_data(floats, store, dry_run=True, dtypes={"action": "int64"}).steps == 4
    assert outline(episodes(store)) == TRANSITIONS


def test_casts(demos):
    _, report = imported(demos, dtypes={"floats": "float32", "action": "uint8", "state": "float16"})
    assert report.fields == {"observation": "float16 ()", "action": "uint8 ()", "reward": "float32 ()"}
    refused(npz(demos, **transitions(action=[0.5] * 4)), "0.5", dtypes={"action": "int64"})
    refused(npz(demos, **transitions(reward=[1e300] * 4)), "1e+300", dtypes={"floats": "float32"})
    refused(demos, "no field 'pixels'", dtypes={"pixels": "uint8"})


def test_a_column_fits_a_store_of_single_numbers(demos, tmp_path, make_store):
    store = make_store()
    dr.import_data([demos, npz(tmp_path / "b.npz", **transitions(action=[[1], [2], [3], [4]]))], store)
    assert episodes(store)[3]["action"] == [3, 4]


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(("reward", "done"), [("f8", "f8"), ("f4", "?"), ("i4", "u1")])
def test_import_then_export_is_bit_for_bit(tmp_path, shape, reward, done):
    rng = np.random.default_rng(0)
    state = rng.random((51, 1, 3))
    state[7, 0] = np.nan, -0.0, np.inf
    arrays = {
        "state": state[:-1],
        "action": rng.random((50, 1)),
        "reward": (rng.random((50, *shape)) * 9).astype(reward),
        "next_state": np.where(rng.random((50, 1, 1)) < 0.1, 5, state[1:]),
        "done": (rng.random((50, *shape)) < 0.1).astype(done),
    }
    dr.import_data(npz(tmp_path / "in.npz", **arrays), tmp_path / "a.zarr")
    dr.export(tmp_path / "a.zarr", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as out:
        for name, array in arrays.items():
            assert (out[name].dtype, out[name].shape, out[name].tobytes()) == (
                array.dtype,
                array.shape,
                array.tobytes(),
            )


def test_stores_and_their_exports_import_without_loss(tmp_path, make_store):
    source = make_store("source")
    source.add_episode(observation=[0.0, 1, 2], action=[1, 2], reward=[1, 2], info={"task": "up"}, expert=True)
    source.add_episode(observation=[5.0], action=[3], reward=[4], truncated=True)
    source.flush()
    dr.export(source, tmp_path / "out.npz")
    expected = episodes(source)
    source.close()
    for number, path in enumerate([source.path, tmp_path / "out.npz"]):
        store = make_store(f"copy{number}")
        assert [dr.import_data(path, store).steps for _ in range(2)] == [3, 0]
        assert (episodes(store), len(store.expert)) == (expected, 2)


def test_an_edited_export_is_read_as_any_other_file(demos, tmp_path):
    dr.import_data(demos, tmp_path / "a.zarr")
    dr.export(tmp_path / "a.zarr", tmp_path / "b.npz")
    with np.load(tmp_path / "b.npz") as arrays:
        found, report = imported(npz(tmp_path / "edited.npz", **dict(arrays) | {"reward": np.zeros(4)}))
    assert [(each["observation"], each["reward"]) for each in found] == [([0, 1, 2], [0, 0]), ([10, 11, 12], [0, 0])]
    assert "changed after the export" in notes(report)


def test_an_export_with_an_episode_removed(demos, tmp_path):
    dr.import_data(demos, tmp_path / "a.zarr")
    dr.export(tmp_path / "a.zarr", tmp_path / "episodes", format="npz-episodes")
    min((tmp_path / "episodes").glob("*.npz")).unlink()
    assert outline(imported(tmp_path / "episodes")[0]) == TRANSITIONS[1:]


def test_an_empty_folder_stays_empty_after_a_failure(demos, tmp_path):
    (folder := tmp_path / "store").mkdir()
    with pytest.raises(dr.InvalidInput):
        dr.import_data([demos, npz(tmp_path / "bad.npz", obs=[1])], folder)
    assert not list(folder.iterdir())
    assert dr.import_data(demos, folder).steps == 4


def test_a_failure_keeps_what_another_writer_has_put_in_the_empty_folder(demos, tmp_path):
    def write_and_fail(*_):
        with dr.open(folder, "a") as store:
            store.add_episode([7.0, 8.0], [0])
        raise KeyboardInterrupt

    (folder := tmp_path / "store").mkdir()
    with pytest.raises(KeyboardInterrupt):
        dr.import_data(demos, folder, progress=write_and_fail)
    assert dr.open(folder).episode(0)["observation"].tolist() == [7, 8]
    assert dr.import_data(demos, folder).steps == 4  # the interrupted import has let go of its lock


def test_an_import_inside_a_transaction_through_a_symlink(demos, make_store, tmp_path):
    make_store().close()
    (target,) = tmp_path.glob("store.*")
    (link := tmp_path / f"link{target.suffix}").symlink_to(target)
    with dr.open(link, "a") as store, store.transaction():
        assert [dr.import_data(demos, store).steps for _ in range(2)] == [4, 0]
    assert outline(episodes(target)) == TRANSITIONS


def test_a_source_can_be_read_twice(demos):
    source = read_source(demos)
    assert [block.lengths.tolist() for _ in range(2) for block in source.blocks()] == [[2, 2]] * 2
    assert any("cut" in note for note in source.notes)


@pytest.mark.parametrize("format", ["npz", "compressed", "hdf5"])
@pytest.mark.sweep
def test_memory_does_not_follow_the_file(tmp_path, format):
    rows = np.broadcast_to(np.arange(1000, dtype=np.float64), (16_000, 1000))  # 128 MB each
    arrays = {"obs": rows, "next_obs": rows, "act": np.zeros(len(rows))}
    path = hdf5(tmp_path / "a.h5", arrays) if format == "hdf5" else npz(tmp_path / "a.npz", format != "npz", **arrays)
    tracemalloc.start()
    try:
        for dry_run, limit in ((True, 100e6), (False, 300e6)):  # a writing store reserves its buffers as well
            assert dr.import_data(path, tmp_path / "a.zarr", dry_run=dry_run).steps == len(rows)
            assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()
        shutil.rmtree(tmp_path)


def run(*arguments):
    return CliRunner().invoke(cli, ["import", *map(str, arguments)], catch_exceptions=False)


def test_the_command_says_what_it_did(tmp_path):
    path, store = npz(tmp_path / "a.npz", x=[0.0, 1], y=[2.0, 3], push=[0, 1], junk=[1, 2]), tmp_path / "a.zarr"
    failed = run(path, store)
    assert (failed.exit_code, failed.stderr.count("\n")) == (1, 1)
    options = "--map", "observation=x,y,push=action", "--map", "skip=junk", "--dtype", "float32", "--expert"
    assert "Would import 2 steps in 1 episode." in run(path, store, *options, "--dry-run").output
    output = run(path, store, *options).output
    for part in ("x, y -> observation", "each file is one episode", "junk", "float32 (2,)", "Imported 2 steps"):
        assert part in output
    assert "Nothing new" in run(path, store, *options).output
    assert outline(episodes(store)) == [([[0, 2], [1, 3]], "truncated")]


def test_forgetting_the_store_harms_no_file(demos, tmp_path):
    other = hdf5(tmp_path / "other.hdf5", transitions())
    content = other.read_bytes()
    assert "The store comes last" in run(demos, other).stderr
    assert f"diskreplay import {other} STORE" in run(other).stderr
    assert other.read_bytes() == content
    assert "does not exist" in run(tmp_path / "typo.npz", tmp_path / "a.zarr").stderr


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_a_folder_of_sources_is_not_taken_for_the_store(demos, tmp_path, options):
    other = npz(tmp_path / "more/a.npz", **transitions())
    assert "The store comes last" in run(demos, other.parent, *options).stderr
    assert list(other.parent.iterdir()) == [other]


def test_an_interrupted_import_leaves_nothing(tmp_path):
    source = tmp_path / "long.csv"
    source.write_text("obs,act\n" + "1,2\n" * 3_000_000)
    command = [sys.executable, "-m", "diskreplay_cli.main", "import", source, tmp_path / "a.zarr"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not list(tmp_path.glob(".*/new/a.zarr")):
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == [source]
