"""Damage stores by hand, then verify and repair them against the list."""

import os
import pickle
import random
import shutil
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import cli
from faulty_disk import RecordingDisk
from footage import LOSSY, film, footage, pixels, stored_frames
from list_model import OPEN, TERMINATED, TRUNCATED, Recorder, check, crash, observe, shrink

import diskreplay as dr
from diskreplay.storage import records as r
from diskreplay.storage.checking import checksums, runs
from diskreplay.storage.hdf5 import header
from diskreplay.storage.kinds import backend_for


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shrink(monkeypatch, slots=16)
    monkeypatch.setattr(runs, "BATCH_BYTES", 50_000)
    monkeypatch.setattr(checksums, "RECORDS_AT_ONCE", 7)


@pytest.fixture
def model(kind, tmp_path):
    """Episodes of one run and of many, interleaved, with info, a late extra and an unknown final observation.

    The plain Zarr store is a ring, whose oldest commit is partly evicted.
    """
    model = Recorder(tmp_path / "good" / f"store{kind.suffix}", **kind.options)
    model.open(35 if kind.name == "zarr" else None)
    model.add_episode(3, expert=True, info={"task": "lift"})
    for turn in range(8):
        model.add_batch([OPEN, TRUNCATED if turn == 4 else OPEN, OPEN], infos=[{"score": turn}, None, None])
    model.add_batch([TERMINATED, OPEN, OPEN], extra="log_prob")
    model.add_episode(20, TRUNCATED, final=False)
    model.add_episode(1, expert=True)
    model.add()
    model.add()
    model.store.update_attrs({"robot": "arm", "diskreplay_imported": ["token"]})
    model.close()
    with dr.open(model.path) as store:
        episodes = sorted({step.episode for step in model.visible()})
        model.episode_of = dict(zip(store.episodes["id"].tolist(), episodes, strict=True))
    return model


def copy_of(model):
    shutil.rmtree(folder := model.path.parent.with_name("bad"), ignore_errors=True)
    return Path(shutil.copytree(model.path.parent, folder)) / model.path.name


def locate(path, name, row, expert=False):
    """The file and the offset of a row: in a compressed shard, of its frame."""
    backend = backend_for(path)
    part = next(part for part in backend.read().parts.values() if part.expert == expert)
    row = part.rows(part.arrays[name])[row]
    (extent,) = backend.extents(part, name, range(row, row + 1))
    if extent.codec == "raw":
        return Path(extent.path), extent.offset + (row - extent.first) * part.arrays[name].row.nbytes
    return Path(extent.path), int(
        np.fromfile(extent.path, "<u8", 1, offset=extent.offset + 16 * (row - extent.first))[0]
    )


def flip(file, offset, bits=1):
    with open(file, "r+b") as stream:
        os.pwrite(stream.fileno(), bytes([os.pread(stream.fileno(), 1, offset)[0] ^ bits]), offset)


def contents(path):
    return {file.relative_to(path): file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}


def actions_of(store):
    return [number for block in store.blocks(["action"]) for number in block.data[("action",)].tolist()]


def split_at_gaps(steps, kept):
    """The `steps` whose numbers are `kept`. Each gap starts a new episode, with the last info that is left."""
    infos = {step.episode: step.info for step in steps if step.number in kept}
    gaps = Counter()
    result = []
    for step in steps:
        if step.number in kept:
            result.append(replace(step, episode=(step.episode, gaps[step.episode]), info=infos[step.episode]))
        else:
            gaps[step.episode] += 1
    return result


def check_repair(model, path):
    """Repair agrees with verify, loses steps of just the episodes that it names, and deletes nothing."""
    before, verdict = contents(path), dr.verify(path)
    assert verdict.problems and contents(path) == before
    repaired = dr.repair(path)
    assert repaired.damaged_episodes == verdict.damaged_episodes
    assert contents(repaired.set_aside) == before
    assert sorted(os.listdir(path.parent)) == sorted([path.name, repaired.set_aside.name])
    lost = {model.episode_of[id] for id in verdict.damaged_episodes}
    with dr.open(path, "a") as store:
        kept = set(actions_of(store))
        assert {step.episode for step in model.visible() if step.number not in kept} == lost
        assert (verdict.steps, verdict.intact_steps) == (len(model.visible()), len(kept))
        check(store, split_at_gaps(model.visible(), kept), still_open=())
        assert not model.episode_of.keys() & set(store.episodes["id"].tolist())
        assert store.attrs == {"robot": "arm", **({} if lost else {"diskreplay_imported": ["token"]})}
        assert (store.capacity, store.compress) == (model.capacity, bool(model.options))
        assert store.add(observe(0), 0, 0.0, observe(1)) not in model.ids
    assert not dr.verify(path).problems
    return lost


def test_a_sound_store_is_left_alone(model):
    before, seen = contents(model.path), []
    verdict = dr.repair(model.path, progress=lambda *counts: seen.append(counts))
    assert verdict == dr.verify(model.path)
    assert (verdict.problems, verdict.warnings, verdict.damaged_episodes, verdict.set_aside) == ((), (), (), None)
    assert verdict.steps == verdict.intact_steps == len(model.visible())
    assert contents(model.path) == before and seen[-1][0] == seen[-1][1]


def test_a_flipped_byte_costs_its_episode_alone(model):
    for row in (-1, -10, -25, -29):
        file, offset = locate(path := copy_of(model), "action", row)
        number = np.fromfile(file, np.int64, 1, offset=offset)[0]
        flip(file, offset + 3)
        assert check_repair(model, path) == {step.episode for step in model.visible() if step.number == number}


@pytest.mark.parametrize(
    ("damaged_steps", "stretches"),
    [
        ([19_990], [(0, 19_000, "cut")]),
        ([0], [(1000, 20_000, "terminated")]),
        ([5500, 6500, 9000], [(0, 5000, "cut"), (7000, 9000, "cut"), (10_000, 20_000, "terminated")]),
    ],
)
def test_a_long_episode_loses_only_its_damaged_runs(make_store, monkeypatch, damaged_steps, stretches):
    monkeypatch.undo()
    store = make_store()
    for first in range(0, 20_000, 1000):
        steps = np.arange(first, first + 1001)
        end = TERMINATED if first == 19_000 else OPEN
        data = {("observation",): steps / 2, ("action",): steps[:-1], ("reward",): np.ones(1000, np.float32)}
        store.add_block(dr.Block(data, np.array([1000]), np.array([end]), np.array([True]), infos=[{"reached": first}]))
        store.flush()
    store.close()
    for step in damaged_steps:
        flip(*locate(store.path, "action", step))

    verdict = dr.repair(store.path)
    assert verdict.damaged_episodes == (0,)
    with dr.open(store.path) as repaired:
        assert repaired.episodes["end"].tolist() == [end for _, _, end in stretches]
        assert set(repaired.episodes["reached"].tolist()) == {stretches[-1][1] - 1000}
        for position, (start, stop, _) in enumerate(stretches):
            episode = repaired.episode(position)
            assert episode["action"].tolist() == list(range(start, stop))
            assert (episode["observation"] * 2).tolist() == list(range(start, stop + 1))


def test_nothing_from_before_a_repair_names_other_steps(model):
    with dr.open(model.path) as store:
        sampler = dr.Sampler(store.select([3]), 4, seed=0)
        step_ids = sampler.sample()["id"]
        episode_ids = store.episodes["id"]
        pickles = [pickle.dumps(each) for each in (store, store.select([3]), sampler)]
        state = dr.Sampler(store, 4, select=dr.Prioritized()).state_dict()
        flip(*locate(model.path, "action", 0, expert=True))
        aside = dr.repair(model.path).set_aside
        with pytest.raises(dr.StorageError, match="Open it again"):
            store.refresh()

    for pickled in pickles:
        with pytest.raises(dr.InvalidInput, match="not the store that was pickled"):
            pickle.loads(pickled)
    with dr.open(model.path) as store:
        assert store.episodes["id"].min() > episode_ids.max()
        assert not dr.Sampler(store, 4).get(step_ids, missing="mask")["found"].any()
        with pytest.raises(dr.InvalidInput, match="another store"):
            dr.Sampler(store, 4, select=dr.Prioritized()).load_state_dict(state)
    with dr.open(aside) as original:
        dr.Sampler(original, 4, select=dr.Prioritized()).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_what_zarr_adds_is_no_damage_and_outlives_a_repair(tmp_path):
    zarr = pytest.importorskip("zarr", minversion="3")
    path = tmp_path / "store.zarr"
    with dr.open(path, "a") as store:
        for _ in range(2):
            store.add_episode(np.zeros((4, 3)), np.arange(3))
    zarr.open_group(path, mode="r+").attrs["note"] = "mine"
    zarr.consolidate_metadata(path)
    assert dr.verify(path)
    flip(*locate(path, "action", 0))
    assert dr.repair(path).intact_steps == 3
    group = zarr.open_group(path, mode="r")
    assert group.attrs["note"] == "mine"
    assert group["parts/1/action"][:].tolist() == [0, 1, 2]


@pytest.mark.parametrize("harm", ["flipped", "short"])
@pytest.mark.parametrize("codec", ["lz4", "zstd", *LOSSY])
def test_every_codec_is_verified_and_repaired_without_a_change(tmp_path, monkeypatch, codec, harm):
    monkeypatch.undo()
    monkeypatch.setattr(runs, "BATCH_BYTES", 100_000)
    path = tmp_path / "store.zarr"
    with dr.open(path, "a", codecs=codec) as store:
        film(store, 0, 9)
        store.flush()
        film(store, 9, 15, mask_image=footage(100, 105))
        film(store, 15, 27, mask_image=footage(200, 211))
    assert dr.verify(path)
    names = ["observation", "mask_image"]
    with dr.open(path) as store:
        first_two = store.select([0, 1])
        before = [pixels(first_two, name) for name in names]
        frames = stored_frames(first_two) if codec in LOSSY else None

    file, offset = locate(path, "observation", -2)
    flip(file, offset + 12) if harm == "flipped" else os.truncate(file, offset)
    verdict = dr.repair(path)
    assert (verdict.damaged_episodes, verdict.intact_steps) == ((2,), 13)
    assert dr.verify(path)
    with dr.open(path) as store:
        assert store.codecs == codec
        np.testing.assert_equal([pixels(store, name) for name in names], before)
        assert frames is None or stored_frames(store) == frames


def test_repair_leaves_what_is_no_store_alone(tmp_path, kind):
    other = tmp_path / f"other{kind.suffix}"
    with pytest.raises(dr.NotFound):
        dr.repair(other)
    other.write_text("not a store")
    for job in dr.verify, dr.repair:
        with pytest.raises(dr.InvalidInput, match="not a diskreplay store"):
            job(other)
    assert os.listdir(tmp_path) == [other.name]


@pytest.mark.parametrize("name", ["observation.image", "observation.state", "reward", "log_prob"])
def test_a_flipped_byte_in_each_array(model, name):
    file, offset = locate(path := copy_of(model), name, -1)
    flip(file, offset + 7 + 13 * name.startswith("observation"))
    assert check_repair(model, path) == {model.steps[-1].episode}


def test_flipped_info(model):
    flip(*locate(path := copy_of(model), r.INFO, 3, expert=True))
    assert check_repair(model, path) == {model.steps[0].episode}


@pytest.mark.parametrize("name", [r.WORDS, r.ORDER, r.PLACE, r.COMMITS])
def test_an_index_that_follows_from_the_rest_is_rebuilt(model, name):
    file, offset = locate(path := copy_of(model), name, 1)
    with open(file, "r+b") as stream:
        os.pwrite(stream.fileno(), b"\xa5" * 40, offset)
    assert name in dr.verify(path).problems[0]
    assert not check_repair(model, path)


@pytest.mark.sweep
@pytest.mark.parametrize("column", range(r.CHECK + 1))
def test_a_broken_record_takes_no_other_episode_with_it(model, column, monkeypatch):
    monkeypatch.setattr(runs, "RUN_BYTES", 50_000)
    chance = random.Random(column)
    for run in chance.sample(range(-9, 0), 2):
        file, offset = locate(path := copy_of(model), r.RUNS, run)
        record = np.fromfile(file, np.int64, 10, offset=offset)
        flip(file, offset + 8 * column + chance.choice([0, 0, 1, 7]), chance.choice([1, 2, 128]))
        assert check_repair(model, path) == {model.episode_of[record[r.EPISODE]]}


def test_a_lost_index_never_gives_wrong_steps(model):
    file, offset = locate(path := copy_of(model), r.RUNS, -6)
    with open(file, "r+b") as stream:
        os.pwrite(stream.fileno(), bytes(3 * 80), offset)
    verdict = dr.repair(path)
    assert "3 records of the index" in verdict.problems[-1]
    by_number = {step.number: step for step in model.visible()}
    with dr.open(path) as store:
        assert 0 < len(store) == verdict.intact_steps < verdict.steps
        for position in range(store.num_episodes):
            episode = store.episode(position)
            own = [by_number[number] for number in episode["action"]]
            expected = [step.observation for step in own] + [own[-1].following] * own[-1].final
            assert episode["observation"]["state"][:, 0].tolist() == expected
            assert [step.following for step in own[:-1]] == [step.observation for step in own[1:]]


@pytest.mark.parametrize("name", ["observation.image", "observation.state", "action", r.WORDS, r.COMMITS])
@pytest.mark.parametrize("harm", ["missing", "short"])
def test_a_missing_or_short_chunk(model, name, harm):
    if model.path.suffix == ".h5":
        pytest.skip("an HDF5 store is one file")
    file, offset = locate(path := copy_of(model), name, -1)
    file.unlink() if harm == "missing" else os.truncate(file, offset)
    for mode in "ra":
        with pytest.raises(dr.CorruptStore, match=f"{file} is {harm}.*--repair"):
            dr.open(path, mode)
    assert dr.verify(path).problems[0].startswith(f"{file} is {harm}")
    lost = check_repair(model, path)
    if name.startswith("_"):
        assert not lost
    elif harm == "short":
        assert lost == {model.steps[-1].episode}
    else:
        assert model.steps[-1].episode in lost and model.steps[0].episode not in lost


def test_a_truncated_hdf5_file(tmp_path):
    model = Recorder(tmp_path / "store.h5")
    model.open()
    for _ in range(12):
        model.add_episode(5)
    model.store.update_attrs({"robot": "arm"})
    model.close()
    model.episode_of = {n: n for n in range(12)}
    os.truncate(model.path, max(locate(model.path, f"observation.{name}", -1)[1] for name in ("image", "state")))
    for mode in "ra":
        with pytest.raises(dr.CorruptStore, match="truncated"):
            dr.open(model.path, mode)
    assert check_repair(model, model.path) == {11}


@pytest.mark.sweep
def test_random_flips_are_found_or_harmless(model):
    chance, found = random.Random(0), 0
    for _ in range(12):
        path = copy_of(model)
        files = {file: np.flatnonzero(np.frombuffer(content, np.uint8)) for file, content in contents(path).items()}
        file = chance.choice(sorted(file for file in files if len(files[file])))
        flip(path / file, chance.choice(files[file]), chance.randrange(1, 256))
        if dr.verify(path).problems:
            found += 1
            assert len(check_repair(model, path)) <= 1
        else:
            with dr.open(path) as store:
                check(store, model.visible(), still_open=())
    assert found


def test_metadata_for_other_readers(model):
    path = copy_of(model)
    if path.is_dir():
        (path / "parts/0/action/zarr.json").write_text("{}")
    else:
        flip(path, path.read_bytes().rindex(b"TREE"))
    assert not check_repair(model, path)


def lose_manifest(path, harm="flipped"):
    file = path / "zarr.json" if path.is_dir() else path
    if path.is_dir() and harm == "gone":
        file.unlink()
    elif path.is_dir():
        flip(file, file.read_bytes().index(b"ticket"))
    else:
        flip(file, header.latest_head(file.read_bytes()).state.offset + 30)


@pytest.mark.parametrize("harm", ["flipped", "gone"])
def test_a_damaged_manifest_has_a_spare(model, harm):
    lose_manifest(path := copy_of(model), harm)
    for mode in "ra":
        with pytest.raises(dr.CorruptStore, match=r"damaged manifest.*diskreplay verify"):
            dr.open(path, mode)
    assert not check_repair(model, path)


def test_a_spare_that_lacks_later_commits_is_not_kept(tmp_path):
    model = Recorder(tmp_path / "store.zarr")
    for end in model.close, model.flush:
        model.open()
        model.add_episode(3)
        end()
    crash(model.store)
    lose_manifest(model.path)
    before = contents(model.path)
    with pytest.raises(dr.CorruptStore, match="no spare"):
        dr.repair(model.path)
    assert contents(model.path) == before


@pytest.mark.sweep
def test_power_loss_inside_repair(model, tmp_path, monkeypatch):
    flip(*locate(path := copy_of(model), "action", -1))
    before, chance, outcomes = contents(path), random.Random(0), set()
    with monkeypatch.context() as patch:
        recording = RecordingDisk(patch, path.parent)
        aside = dr.repair(path).set_aside
    for time in [*range(0, recording.time, 25), *range(recording.time - 45, recording.time + 1)]:
        recording.rebuild(image := tmp_path / "image", time, lambda: chance.choice(["applied", "dropped", "torn"]))
        outcomes.add(repaired := not dr.verify(image / path.name).problems)
        assert before.items() <= contents(image / (aside if repaired else path).name).items()
        shutil.rmtree(image)
    assert outcomes == {False, True} and repaired


def test_nan_and_infinity_are_warnings(make_store):
    store = make_store()
    for value, reward in (0, 0), (np.nan, 0), (0, 1), (np.inf, -np.inf):
        store.add_episode({"arm": np.array([0, 1, value], np.float32)}, [0, 0], [0.0, reward])
    store.flush()
    verdict = dr.verify(store.path)
    assert not verdict.problems
    assert verdict.warnings == (
        "observation/arm has NaN or infinite values in episodes 1, 3.",
        "reward has NaN or infinite values in episode 3.",
    )


def test_repair_waits_for_no_writer_and_keeps_earlier_originals(model):
    with dr.open(model.path, "a") as store:
        store.add(observe(0), 0, 0.0, observe(1))
        with pytest.raises(dr.StorageError, match="writer"):
            dr.repair(model.path)
    reader, names = dr.open(model.path), []
    for _ in range(2):
        flip(*locate(model.path, "action", -1))
        names.append(dr.repair(model.path).set_aside.name)
    assert names == [f"store.damaged{model.path.suffix}", f"store.damaged-2{model.path.suffix}"]
    with pytest.raises(dr.StorageError, match="Open it again"):
        reader.refresh()


def test_a_working_writer_is_no_damage(make_store, kind):
    store, stop = make_store(capacity=None if kind.name == "hdf5" else 40), threading.Event()

    def write():
        while not stop.wait(0.001):
            store.add_episode(observe(range(6)), np.arange(5))
            store.flush()

    (thread := threading.Thread(target=write)).start()
    try:
        verdicts = [dr.verify(store.path, progress=lambda *counts: stop.wait(0.002)) for _ in range(8)]
    finally:
        stop.set()
        thread.join()
    assert [(verdict.problems, verdict.warnings) for verdict in verdicts] == [((), ())] * 8


def test_the_command(model):
    def run(*arguments):
        result = CliRunner().invoke(cli, ["verify", *map(str, arguments)], catch_exceptions=False)
        return result.exit_code, result.output

    assert run(model.path) == (0, f"{model.path} is OK: {len(model.visible())} steps match their checksums.\n")
    flip(*locate(model.path, "action", 0, expert=True))
    code, output = run(model.path)
    assert code == 1 and "Damaged: episode 0." in output and f"verify {model.path} --repair" in output
    code, output = run(model.path, "--repair")
    assert code == 0 and f"keeps {len(model.visible()) - 3} of its" in output and "store.damaged" in output
    assert run(model.path)[0] == 0
    code, output = run(model.path.with_stem("absent"))
    assert code == 1 and "no store is there" in output
