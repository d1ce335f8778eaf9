import fcntl
import json
import os
import pickle
import shutil
import signal
import stat
import subprocess
import sys
import threading
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from diskreplay_cli.main import cli
from list_model import CUT, OPEN, TERMINATED, TRUNCATED, Recorder, check, check_batch, shrink
from mounts import wait_until
from pages import run_page
from s3_server import serving

import diskreplay as dr
from diskreplay.integrations.remote import copy_hdf5, copy_shard, places
from diskreplay.integrations.remote.places import drafting, upload_part_size
from diskreplay.storage import disk, manifest
from diskreplay.storage.hdf5.backend import Hdf5File

WRITES = "PUT", "POST", "DELETE"
zarr_only = pytest.mark.parametrize("compress", [False, True], ids=["zarr", "compressed"])


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture(autouse=True)
def s3(server):
    server.before, server.bucket = None, f"s3://b{uuid.uuid4().hex}"
    server.refuses_links = False
    server.fs.mkdir(server.bucket)
    server.log.clear()
    return server


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr("diskreplay.storage.layout._ALIGNED_CHUNK_ALLOWANCE", 0)
    monkeypatch.setattr("diskreplay.storage.remote.url_source.FIRST_PAUSE", 0.001)
    monkeypatch.setattr(Hdf5File, "chunk_bytes", 30_000)


@pytest.fixture
def record(tmp_path):
    made = []

    def make(name="a.zarr", capacity=None, **options):
        made.append(Recorder(tmp_path / name, **options))
        made[-1].open(capacity)
        return made[-1]

    yield make
    for recorder in made:
        recorder.store.close()


@pytest.fixture
def source(record, kind):
    return record("a" + kind.suffix, **kind.options)


def fill(recorder, rounds=1):
    """Episodes of every sort, interleaved, with two left open."""
    for _ in range(rounds):
        recorder.add_episode(3, info={"task": "lift"}, final=False, end=TRUNCATED)
        for ends in [OPEN, OPEN], [OPEN, TERMINATED], [OPEN, OPEN], [TRUNCATED, OPEN], [OPEN, OPEN]:
            recorder.add_batch(ends, infos=[{"score": 2}, None])
    recorder.flush()


def holds(path, steps):
    with dr.open(path) as store:
        check(store, steps)
    assert not dr.verify(path).problems


def pulled(url, tmp_path):
    path = tmp_path / (uuid.uuid4().hex + Path(url).suffix)
    dr.copy(url, path)
    return path


def contents(path):
    return {str(each.relative_to(path)): each.read_bytes() for each in (path, *path.rglob("*")) if each.is_file()}


def names(s3, url):
    return {name[len(url) - len("s3://") + 1 :] for name in s3.fs.find(url)}


def refusing(method, after):
    seen = []

    def before(found, path):
        seen.extend([path] * (found == method))
        return len(seen) > after and found == method

    return before


def stopping(after):
    def progress(done, total):
        seen.append(done)
        if len(seen) > after:
            raise KeyboardInterrupt

    seen = []
    return progress


def own_steps(recorder, rank, world):
    steps = recorder.visible()
    ids = dict(zip(sorted({step.episode for step in steps}), recorder.store.episodes["id"], strict=True))
    evicted = Counter(step.episode for step in recorder.steps) - Counter(step.episode for step in steps)
    noted = {episode: {"evicted_steps": count} for episode, count in evicted.items()}
    own = [step for step in steps if ids[step.episode] % world == rank]
    return [replace(step, info=step.info | noted.get(step.episode, {})) for step in own]


@pytest.mark.slow
def test_a_live_store_goes_there_and_back_and_is_kept_up(s3, source, kind, tmp_path):
    url, back = f"{s3.bucket}/runs/a{kind.suffix}", tmp_path / "new" / f"back{kind.suffix}"
    assert dr.copy(source.path, url).steps == dr.copy(url, back).steps == 0
    with dr.open(back) as reader:
        for extra in None, "log_prob":
            source.add_episode(4, expert=True, extra=extra)
            fill(source)
            committed = source.visible()
            source.add()
            assert dr.copy(source.path, url).steps == dr.copy(url, back).steps == len(committed)
            reader.refresh()
            check(reader, committed, still_open=())
            check_batch(dr.Sampler(reader, 32).sample(), committed)
    source.store.update_attrs({"note": "kept"})
    source.close()
    dr.copy(source.path, url)
    dr.copy(url, back)
    holds(back, source.steps)
    assert dr.open(back).attrs == {"note": "kept"}
    assert os.listdir(back.parent) == [back.name]

    s3.log.clear()
    before = contents(back)
    dr.copy(source.path, url)
    dr.copy(url, back)
    assert not s3.requests(*WRITES)
    assert contents(back) == before


@zarr_only
def test_the_upload_is_the_closed_store_byte_for_byte_and_plain_zarr(s3, record, compress, tmp_path):
    source, url = record(compress=compress), f"{s3.bucket}/a.zarr"
    source.add_episode(2)
    source.add_episode(5, extra="late")
    fill(source)
    dr.copy(source.path, url)
    source.close()
    s3.fs.get(url, str(tmp_path / "plain.zarr"), recursive=True)
    ours, theirs = contents(source.path), contents(tmp_path / "plain.zarr")
    assert ours.keys() == theirs.keys()
    assert {name for name in ours if ours[name] != theirs[name]} == {"zarr.json", "parts/zarr.json"}  # the manifests
    images = zarr.open_group(url, mode="r", storage_options={"endpoint_url": s3.endpoint})["parts/0/observation.image"]
    assert np.array_equal(images[:], zarr.open_group(source.path, mode="r")["parts/0/observation.image"][:])


@zarr_only
def test_an_update_sends_only_what_changed_and_the_manifest_last(s3, record, compress, tmp_path):
    source, url, back = record(compress=compress), f"{s3.bucket}/a.zarr", tmp_path / "back.zarr"
    source.add_episode(3, expert=True)
    source.add_episode(62)
    source.flush()
    dr.copy(source.path, url)
    first = dr.copy(url, back)
    source.add_episode(1)
    source.flush()
    s3.log.clear()
    dr.copy(source.path, url)
    puts = [request.path.split("a.zarr/")[1] for request in s3.requests("PUT")]
    assert puts[-1] == "zarr.json"
    assert not any(name.startswith("parts/0") for name in puts)
    assert [name for name in puts if "image/c" in name] == ["parts/1/observation.image/c.10.0.0.0"]
    assert dr.copy(url, back).bytes < first.bytes / 4
    holds(back, source.steps)


@pytest.mark.sweep
@zarr_only
def test_a_ring_is_whole_at_every_moment_of_an_update(s3, record, compress, tmp_path):
    source, url = record(capacity=14, compress=compress), f"{s3.bucket}/a.zarr"
    fill(source)
    dr.copy(source.path, url)
    s3.fs.get(url, str(seen := tmp_path / "seen.zarr"), recursive=True)
    states = [source.visible()]
    fill(source)
    s3.log.clear()
    dr.copy(source.path, url)
    assert s3.requests("DELETE")
    for method, path, *_ in s3.requests(*WRITES):  # each object is written once, so the order can be replayed
        name = path.split("a.zarr/")[1]
        if name == "zarr.json":
            states.append(source.visible())
        if not name.startswith(("copy.json", "copy.claims/")):
            (seen / name).unlink(missing_ok=True)
            if method == "PUT":
                (seen / name).write_bytes(s3.fs.cat_file(path))
            check(dr.open(seen), states[-1])
    source.close()
    assert names(s3, url) == contents(source.path).keys()


@pytest.mark.sweep
@zarr_only
@pytest.mark.parametrize("pinned", [True, False])
def test_a_ring_that_turns_over_during_the_upload(s3, record, compress, pinned, tmp_path, monkeypatch):
    source, url = record(capacity=60, compress=compress), f"{s3.bucket}/a.zarr"
    fill(source, 5)
    steps = source.visible()
    if not pinned:
        monkeypatch.setattr("resource.getrlimit", lambda _: (1, 1))

    def turn_over(method, path):
        if method == "PUT":
            s3.before = None
            fill(source, 6)

    s3.before = turn_over
    dr.copy(source.path, url)
    monkeypatch.undo()
    holds(pulled(url, tmp_path), steps if pinned else source.visible())


@pytest.mark.parametrize("shard", [None, (0, 1)])
def test_a_download_follows_a_source_that_evicts_meanwhile(s3, record, tmp_path, shard):
    source, url = record(capacity=14), f"{s3.bucket}/a.zarr"
    fill(source)
    dr.copy(source.path, url)
    fill(source, 2)
    arrived, replaced = threading.Event(), threading.Event()

    def replace():
        arrived.wait(120)
        dr.copy(source.path, url)
        replaced.set()

    def hold(method, path):
        if method == "GET" and "image/c" in path:
            arrived.set()
            replaced.wait(120)

    s3.before = hold
    threading.Thread(target=replace).start()
    dr.copy(url, tmp_path / "back.zarr", shard=shard)
    holds(tmp_path / "back.zarr", own_steps(source, *shard) if shard else source.visible())


def test_clearing_reaches_the_copies(s3, record, tmp_path):
    source, url, back = record(), f"{s3.bucket}/a.zarr", tmp_path / "back.zarr"
    source.add_episode(3, expert=True)
    for act in lambda: fill(source), source.clear, lambda: source.add_episode(2), source.close:
        act()
        dr.copy(source.path, url)
        dr.copy(url, back)
    holds(back, source.visible())
    assert names(s3, url) == contents(back).keys() - {"copied/zarr.json"} == contents(source.path).keys()
    assert sorted(os.listdir(back / "parts")) == ["0", "2", "zarr.json"]


@pytest.mark.sweep
@zarr_only
@pytest.mark.parametrize("update", [False, True])
def test_a_failed_upload_resumes_though_the_source_has_grown(s3, record, compress, update, tmp_path):
    source, url = record(compress=compress), f"{s3.bucket}/a.zarr"
    fill(source)
    if update:
        dr.copy(source.path, url)
    old = source.visible()
    fill(source, 2)
    s3.log.clear()
    s3.before = lambda method, path: method == "PUT" and path.endswith("a.zarr/zarr.json")
    with pytest.raises(dr.StorageError, match="Access Denied"):
        dr.copy(source.path, url)
    s3.before, sent = None, {request.path for request in s3.requests("PUT") if "image/c" in request.path}
    if update:
        holds(pulled(url, tmp_path), old)
    else:
        with pytest.raises(dr.NotFound, match="unfinished copy"):
            dr.describe(url)
    fill(source)
    s3.log.clear()
    dr.copy(source.path, url)
    assert len(sent) > 4
    assert len(sent & {request.path for request in s3.requests("PUT")}) == 1 + update  # those that were once the last
    assert "copy.json" not in names(s3, url)
    holds(pulled(url, tmp_path), source.steps)


@pytest.mark.sweep
@zarr_only
def test_a_run_moves_to_another_machine_after_an_unfinished_upload(s3, record, compress, tmp_path):
    first, url = record(compress=compress), f"{s3.bucket}/a.zarr"
    fill(first)
    dr.copy(first.path, url)
    shared = list(first.steps)
    fill(first, 2)
    s3.before = lambda method, path: method == "PUT" and path.endswith("a.zarr/zarr.json")
    with pytest.raises(dr.StorageError):
        dr.copy(first.path, url)
    s3.before = None
    first.close()

    lost, first.path, first.steps = first.path, pulled(url, tmp_path), shared
    first.open()
    fill(first, 3)
    dr.copy(first.path, url)
    holds(pulled(url, tmp_path), first.steps)
    for origin, target in (lost, url), (url, lost):
        with pytest.raises(dr.AlreadyExists, match="has steps that"):
            dr.copy(origin, target)


@pytest.mark.sweep
@zarr_only
def test_an_interrupted_download_resumes_or_is_cleared_by_a_writer(s3, record, compress, tmp_path):
    source, url, back = record(compress=compress), f"{s3.bucket}/a.zarr", tmp_path / "back.zarr"
    fill(source)
    dr.copy(source.path, url)
    with pytest.raises(KeyboardInterrupt):
        dr.copy(url, back, progress=stopping(3))
    with pytest.raises(dr.NotFound, match="unfinished"):
        dr.open(back)
    have = contents(back).keys()
    s3.log.clear()
    dr.copy(url, back)
    assert not have & {request.path.split("a.zarr/")[1] for request in s3.log if "image/c" in request.path}
    old, files = source.visible(), contents(back).keys()

    source.add_episode(20, extra="late")
    source.flush()
    dr.copy(source.path, url)
    with pytest.raises(KeyboardInterrupt):
        dr.copy(url, back, progress=stopping(10))
    holds(back, old)
    dr.open(back, "a").close()
    assert contents(back).keys() - {"copy.json"} == files
    dr.copy(url, back)
    holds(back, source.steps)


def test_a_killed_command_resumes(s3, record, tmp_path):
    source, url = record(), f"{s3.bucket}/a.zarr"
    fill(source, 2)
    started = threading.Event()
    s3.before = lambda method, path: len(s3.requests("PUT")) > 8 and started.wait() and child.kill()
    child = subprocess.Popen([sys.executable, "-m", "diskreplay_cli.main", "copy", source.path, url])
    started.set()
    assert child.wait(120) == -signal.SIGKILL
    s3.before = None
    assert "zarr.json" not in names(s3, url)
    dr.copy(source.path, url)
    holds(pulled(url, tmp_path), source.steps)


def test_hdf5_is_one_commit_however_many_come_during_the_copy(s3, record, tmp_path, monkeypatch):
    monkeypatch.setattr(copy_hdf5, "PIECE_BYTES", 100_000)
    source, url = record("a.h5"), f"{s3.bucket}/a.h5"
    fill(source)
    steps = source.visible()
    dr.copy(source.path, url, progress=lambda done, total: fill(source))
    holds(back := pulled(url, tmp_path), steps)
    with s3.fs.open(url) as upload, h5py.File(upload) as plain:
        assert sorted(plain["parts/0/action"][:]) == [step.number for step in steps]
    with dr.open(back, "a") as store:
        store.add_block(next(store.blocks()))
    assert dr.verify(back)


@pytest.mark.sweep
def test_an_interrupted_hdf5_copy_leaves_the_old_one(s3, record, tmp_path, monkeypatch):
    monkeypatch.setattr(copy_hdf5, "PIECE_BYTES", 8 << 20)
    source, url, back = tmp_path / "a.h5", f"{s3.bucket}/a.h5", tmp_path / "out" / "back.h5"
    options = {"endpoint_url": s3.endpoint, "default_block_size": 5 << 20}
    frames = np.random.default_rng(0).integers(0, 255, (5, 1500, 1500), np.uint8)
    with dr.open(source, "a") as store:
        store.add_episode(frames[:2], np.arange(1))
        store.flush()
        dr.copy(source, url)
        dr.copy(url, back)
        store.add_episode(frames, np.arange(4))
    for target in url, back:
        with pytest.raises(KeyboardInterrupt):
            dr.copy(source, target, storage_options=options, progress=stopping(1))
    assert s3.requests("DELETE") and not s3.fs.list_multipart_uploads(s3.bucket.removeprefix("s3://"))
    assert dr.describe(url)["steps"] == len(dr.open(back)) == 1
    assert os.listdir(back.parent) == ["back.h5"]
    dr.copy(source, url, storage_options=options)
    dr.copy(url, back)
    assert np.array_equal(dr.open(back).episode(1)["observation"], frames)


def test_nothing_else_is_overwritten(s3, source, record, kind, tmp_path):
    other = record("other" + kind.suffix)
    for each in source, other:
        fill(each)
        each.close()
    dr.copy(other.path, f"{s3.bucket}/other{kind.suffix}")
    plain, folder, group = (tmp_path / (name + kind.suffix) for name in ("file", "folder", "group"))
    plain.write_text("mine")
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    zarr.open_group(group, mode="w")
    for path in plain, folder, group:
        s3.fs.put(str(path), f"{s3.bucket}/{path.name}", recursive=True)
    before = contents(tmp_path)
    s3.log.clear()
    for path in other.path, plain, folder, group:
        for target, shard in (path, None), (path, (0, 2)), (f"{s3.bucket}/{path.name}", None):
            with pytest.raises(dr.AlreadyExists, match="not overwritten"):
                dr.copy(source.path, target, shard=shard)
    assert contents(tmp_path) == before
    assert not s3.requests(*WRITES)


def test_an_unfinished_copy_of_another_store_is_not_overwritten(s3, record):
    one, other, url = record(), record("b.zarr"), f"{s3.bucket}/a.zarr"
    fill(one)
    s3.before = refusing("PUT", 3)
    with pytest.raises(dr.StorageError):
        dr.copy(one.path, url)
    s3.before = None
    with pytest.raises(dr.AlreadyExists):
        dr.copy(other.path, url)


def test_steps_that_only_the_target_has_are_never_lost(source, kind, tmp_path):
    fill(source)
    old, branch = tmp_path / f"old{kind.suffix}", tmp_path / f"branch{kind.suffix}"
    dr.copy(source.path, old)
    dr.copy(source.path, branch)
    with pytest.raises(dr.StorageError, match="being written"):
        dr.copy(old, source.path)
    with dr.open(branch, "a") as store:
        store.add_block(next(store.blocks()))
    fill(source, 3)
    source.close()
    before = contents(tmp_path)
    for origin, target in (old, source.path), (source.path, branch), (branch, source.path):
        with pytest.raises(dr.AlreadyExists, match="has steps that"):
            dr.copy(origin, target)
    assert contents(tmp_path) == before


def test_a_written_copy_is_kept_when_the_source_has_nothing_left_to_compare(record, tmp_path):
    source, branch = record(), tmp_path / "branch.zarr"
    fill(source)
    dr.copy(source.path, branch)
    with dr.open(branch, "a") as store:
        store.add_block(next(store.blocks()))
    source.clear()
    fill(source, 3)
    with pytest.raises(dr.AlreadyExists):
        dr.copy(source.path, branch)


def test_an_update_does_not_reach_through_hard_links(record, tmp_path):
    source, back, twin = record(), tmp_path / "back.zarr", tmp_path / "twin.zarr"
    fill(source)
    dr.copy(source.path, back)
    shutil.copytree(back, twin, copy_function=os.link)
    before = contents(twin)
    fill(source)
    dr.copy(source.path, back)
    assert contents(twin) == before
    holds(back, source.steps)


@zarr_only
def test_a_missing_chunk_is_named_and_the_next_upload_restores_it(s3, record, compress, tmp_path):
    source, url = record(compress=compress), f"{s3.bucket}/a.zarr"
    fill(source)
    dr.copy(source.path, url)
    s3.fs.rm_file(f"{url}/parts/0/observation.image/c.1.0.0.0")
    for shard in None, (0, 1):
        with pytest.raises(dr.CorruptStore, match=r"c\.1\.0\.0\.0 is missing"):
            dr.copy(url, tmp_path / f"{bool(shard)}.zarr", shard=shard)
        with pytest.raises(dr.NotFound):
            dr.open(tmp_path / f"{bool(shard)}.zarr")
    dr.copy(source.path, url)
    holds(pulled(url, tmp_path), source.steps)


def test_a_manifest_cannot_name_files_outside_the_target(record, tmp_path):
    source = record()
    fill(source)
    source.close()
    document = json.loads((source.path / "zarr.json").read_text())
    content = manifest.Manifest.from_json(document["attributes"]["diskreplay"], source.path)
    content.parts[0].arrays["../../../escaped"] = content.parts[0].arrays["action"]
    (source.path / "zarr.json").write_text(json.dumps({"attributes": {"diskreplay": content.to_json()}}))
    with pytest.raises(dr.CorruptStore, match="invalid name"):
        dr.copy(source.path, tmp_path / "back.zarr")


@pytest.mark.parametrize("capacity", [None, 23])
def test_shares_and_info_agree_with_the_store(s3, record, kind, capacity, tmp_path, monkeypatch):
    if capacity and kind.name == "hdf5":
        pytest.skip("HDF5 stores have no capacity")
    monkeypatch.setattr(copy_shard, "BLOCK_BYTES", 30_000)
    source, url = record("a" + kind.suffix, capacity, **kind.options), f"{s3.bucket}/a{kind.suffix}"
    source.add_episode(13, expert=True, end=CUT)
    fill(source, 2)
    source.add_episode(2, extra="late")
    source.store.update_attrs({"note": "kept"})
    source.close()
    dr.copy(source.path, url)
    summary = dr.describe(url)
    assert summary == dr.describe(source.path) | {"path": url, "bytes": summary["bytes"]}
    assert summary["bytes"] == s3.fs.du(url)
    for rank, suffix in enumerate([".zarr", ".h5", ".zarr"]):
        dr.copy(url, path := tmp_path / f"{rank}{suffix}", shard=(rank, 3))
        holds(path, own_steps(source, rank, 3))
        assert dr.open(path).attrs["note"] == "kept"
        assert dr.open(path).compress == (kind.name == "compressed" and suffix == ".zarr")


def test_every_floor_of_a_ring_gives_the_same_steps(record, tmp_path):
    source = record(capacity=11)
    for n in range(14):
        source.add_batch([OPEN, TERMINATED if n % 3 == 0 else OPEN, OPEN if n % 2 else None])
        if n % 3 == 1:
            source.flush()
            dr.copy(source.path, tmp_path / f"{n}.zarr", shard=(0, 1))
            holds(tmp_path / f"{n}.zarr", own_steps(source, 0, 1))


def test_a_merged_store_with_inner_terminations(tmp_path, monkeypatch):
    monkeypatch.undo()  # a buffer of such narrow rows has more slots than a shrunk lease has ids
    monkeypatch.setattr("diskreplay.store.write.hardlink.LEAST_BYTES", 0)
    for n in range(2):
        with dr.open(tmp_path / f"{n}.zarr", "a") as store:
            for length in 3, 4, 5:
                store.add_episode(np.arange(length + 1) + n, np.arange(length), terminated=np.arange(length) == 1)
    dr.merge([tmp_path / "0.zarr", tmp_path / "1.zarr"], merged := tmp_path / "merged.zarr")
    dr.copy(merged, tmp_path / "odd.zarr", shard=(1, 2))
    whole, odd = dr.open(merged), dr.open(tmp_path / "odd.zarr")
    wanted = whole.select(whole.episodes["id"] % 2 == 1)
    assert odd.num_episodes == wanted.num_episodes == 3
    np.testing.assert_equal([odd.episode(n) for n in range(3)], [wanted.episode(n) for n in range(3)])


def test_a_share_and_info_download_little(s3, kind, tmp_path, monkeypatch):
    monkeypatch.undo()
    path, url = tmp_path / f"a{kind.suffix}", f"{s3.bucket}/a{kind.suffix}"
    frames = np.random.default_rng(0).integers(0, 255, (16, 21, 64, 64, 3), np.uint8)
    with dr.open(path, "a", **kind.options) as store:
        for episode in frames:
            store.add_episode(episode, np.arange(20), np.ones(20), terminated=True)
    dr.copy(path, url)
    s3.log.clear()
    assert dr.describe(url)["reward_sum"] == 320
    # An HDF5 store's 45 kB of metadata are read twice, the second time to check that the upload was not replaced.
    second_look = 45_000 if kind.name == "hdf5" else 0
    assert sum(request.size for request in s3.requests("GET")) < frames.nbytes / 50 + second_look
    s3.log.clear()
    dr.copy(url, tmp_path / "mine.zarr", shard=(1, 4))
    assert sum(request.size for request in s3.requests("GET")) < frames.nbytes * 0.3
    mine = dr.open(tmp_path / "mine.zarr")
    assert np.array_equal([mine.episode(n)["observation"] for n in range(mine.num_episodes)], frames[1::4])


@pytest.mark.parametrize("suffix", [".zarr", ".h5"])
def test_a_share_resumes_and_follows_the_source(source, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(copy_shard, "BLOCK_BYTES", 30_000)
    mine = tmp_path / "out" / f"mine{suffix}"
    for first in True, False:
        for length in 2, 13, 3, 4, 12, 2, 5, 3:
            source.add_episode(length)
        source.flush()
        with pytest.raises(KeyboardInterrupt):
            dr.copy(source.path, mine, shard=(1, 2), progress=stopping(1))
        assert mine.exists() != first
        source.add_episode(2)
        source.add_episode(3)
        source.flush()
        assert dr.copy(source.path, mine, shard=(1, 2)).steps == len(own_steps(source, 1, 2))
        holds(mine, own_steps(source, 1, 2))
    assert os.listdir(mine.parent) == [mine.name]
    for shard in (0, 2), (1, 3), None:
        with pytest.raises((dr.AlreadyExists, dr.InvalidInput)):
            dr.copy(source.path, mine, shard=shard)
    holds(mine, own_steps(source, 1, 2))


def test_an_episode_that_goes_on_after_a_pull_is_cut_there(source, tmp_path):
    for ends in [OPEN, OPEN], [OPEN, OPEN, TERMINATED]:
        for end in ends:
            source.add(end)
        source.flush()
        dr.copy(source.path, tmp_path / "mine.zarr", shard=(0, 1))
    mine = dr.open(tmp_path / "mine.zarr")
    assert (mine.episodes["length"].tolist(), mine.episodes["end"].tolist()) == ([2, 3], ["cut", "terminated"])
    assert mine.episodes["evicted_steps"].tolist() == [None, 2]
    batch = dr.Sampler(mine, 5, select=dr.Epochs()).sample()
    check_batch(batch | {"id": np.array([source.steps[n - 1].id for n in batch["action"]])}, source.steps)


def test_the_commands(s3, source, kind, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(cli, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.output

    fill(source)
    url = f"{s3.bucket}/a{kind.suffix}"
    assert "has 13 steps" in run("copy", source.path, url)
    assert url in run("info", url)
    assert json.loads(run("info", url + "/", "--json"))["steps"] == 13
    run("copy", url, f"{s3.bucket}/again{kind.suffix}")
    run("copy", f"{s3.bucket}/again{kind.suffix}", f"file://{tmp_path}/mine.zarr", "--shard", "1/2")
    holds(tmp_path / "mine.zarr", own_steps(source, 1, 2))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("copy none.zarr S3/a.zarr", "no store is there"),
        ("copy S3/none.zarr out.zarr", "no store is there"),
        ("copy S3/none.h5 out.h5", "no store is there"),
        ("info S3/none.zarr", "no store is there"),
        ("info S3/notes.h5", "not a diskreplay store"),
        ("info S3/empty.h5", "not a diskreplay store"),
        ("copy a.zarr s3://no-such-bucket/a.zarr", "bucket exists"),
        ("copy a.zarr s3://", "names no bucket"),
        ("copy a.zarr nothing://a/a.zarr", "Protocol not known"),
        ("copy a.zarr S3/a.h5", "diskreplay convert"),
        ("copy a.zarr out.npz", "diskreplay export"),
        ("copy a.zarr a.zarr", "is the source"),
        ("copy a.zarr a.zarr/inner.zarr", "inside"),
        ("copy a.zarr S3/a.zarr --shard 0/2", "pulled to a disk"),
        ("copy a.zarr out.zarr --shard 2/2", "no rank 2"),
        ("copy a.zarr out.zarr --shard 1", "RANK/WORLD"),
    ],
)
def test_bad_input_gives_one_message_and_writes_nothing(s3, record, line, message, tmp_path, monkeypatch):
    record().close()
    s3.fs.pipe({f"{s3.bucket}/notes.h5": b"notes", f"{s3.bucket}/empty.h5": b""})
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(cli, line.replace("S3", s3.bucket).split())
    assert isinstance(result.exception, SystemExit)
    assert message in result.output
    assert os.listdir() == ["a.zarr"]
    assert names(s3, s3.bucket) == {"notes.h5", "empty.h5"}


@pytest.mark.sweep
def test_edits_reach_a_copy_a_share_and_a_reader_and_only_they_are_sent(s3, record, tmp_path):
    source, url, back = record(), f"{s3.bucket}/a.zarr", tmp_path / "back.zarr"
    source.add_episode(4, expert=True, extra="late")
    fill(source, 2)
    source.close()
    dr.copy(source.path, url)
    dr.copy(url, back)
    remote = dr.open(url, cache=tmp_path / "cache", cache_size=1e9)
    ids = np.array([step.id for step in source.steps[:3]])
    edits = [
        lambda store: (store.set_info([1], success=True), store.delete([2]), store.trim(0, 0, 3)),
        lambda store: store.derive("reward", lambda batch: batch["action"] * 2.0, fields=["action"]),
        lambda store: (store.update(ids, reward=np.ones(3)), store.rename("observation/image", "observation/rgb")),
        lambda store: (store.update(ids, reward=np.zeros(3)), store.drop("late")),
        lambda store: store.compact(),
    ]
    for edit in edits:
        with dr.open(source.path, "a") as store:
            edit(store)
        s3.log.clear()
        dr.copy(source.path, url, with_hidden=edit is not edits[-1])
        assert edit is edits[-1] or not [request for request in s3.requests("PUT") if "image" in request.path]
        dr.copy(url, back)
        remote.refresh()
        for copied in dr.open(back), remote:
            np.testing.assert_equal(everything(copied), everything(dr.open(source.path)))
        assert dr.verify(back)
        if edit is edits[1]:
            dr.copy(url, tmp_path / "share.zarr", shard=(0, 1))
            np.testing.assert_equal(everything(dr.open(tmp_path / "share.zarr")), everything(remote))
    assert names(s3, url) == contents(source.path).keys()
    with pytest.raises(dr.AlreadyExists, match="has been edited since"):
        dr.copy(url, tmp_path / "share.zarr", shard=(0, 1))

    for path in back, source.path:
        with dr.open(path, "a") as store:
            store.set_info([0], note=path.name)
    with pytest.raises(dr.AlreadyExists, match="has edits that"):
        dr.copy(source.path, back)


def everything(view):
    return [(view.episode(n), view.episode_info(n)) for n in range(view.num_episodes)]


def test_copies_go_to_a_mount_where_deleted_files_linger(record, mounts):
    source, back = record(capacity=14), mounts[0] / "back.zarr"
    fill(source)
    dr.copy(source.path, back)
    with dr.open(back) as reader:
        check(reader, source.visible(), still_open=())
        fill(source, 2)
        with pytest.raises(KeyboardInterrupt):
            dr.copy(source.path, back, progress=stopping(1))
        for _ in range(2):
            dr.copy(source.path, mounts[0] / "share.h5", shard=(0, 2))
            dr.copy(source.path, back)
    holds(back, source.visible())
    wait_until(lambda: not any(name.startswith(disk.LINGERING) for name in os.listdir(mounts[0])))
    assert sorted(os.listdir(mounts[0])) == ["back.zarr", "share.h5"]


def test_no_draft_folder_stays_where_a_close_takes_effect_late(tmp_path, monkeypatch):
    with drafting(tmp_path / "a.h5") as draft:
        lingering = draft.with_name(".fuse_hidden0001")
        lingering.touch()
        monkeypatch.setattr(places, "time", SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: lingering.unlink()))
    assert not os.listdir(tmp_path)


def test_an_exclusive_lock_is_taken_only_on_a_file_that_is_open_for_writing(source, kind, tmp_path, monkeypatch):
    def flock_as_on_nfs(descriptor, operation, flock=fcntl.flock):
        if operation & fcntl.LOCK_EX and stat.S_ISREG(os.fstat(descriptor).st_mode):
            assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    for _ in range(2):
        fill(source)
        dr.copy(source.path, tmp_path / f"back{kind.suffix}")
        dr.copy(source.path, tmp_path / "share.zarr", shard=(0, 1))
    holds(tmp_path / f"back{kind.suffix}", source.steps)


@pytest.mark.parametrize("size", [1, 52 << 30, 625 << 30, 5 << 40])
def test_an_upload_of_any_size_keeps_within_the_limits_of_s3(size):
    part = upload_part_size(size)
    assert 5 << 20 <= part <= 5 << 30
    assert size / part <= 10_000
    assert part % (256 << 10) == 0  # as GCS wants


def test_training_from_s3_goes_by_signed_links_and_survives_their_refusal(s3, record):
    source, url = record(), f"{s3.bucket}/a.zarr"
    fill(source, 2)
    dr.copy(source.path, url)
    options = {"key": "testing", "secret": "hunter2", "endpoint_url": s3.endpoint}
    sampler = dr.Sampler(dr.open(url, storage_options=options), 8, prefetch=2)
    check_batch(sampler.sample(), source.steps)
    assert any(request.is_signed_link for request in s3.requests("GET") if "image" in request.path)
    assert b"hunter2" not in pickle.dumps(sampler)

    s3.refuses_links = True
    check_batch(dr.Sampler(dr.open(url, storage_options=options), 4).sample(), source.steps)
    s3.before = lambda method, path: True
    with pytest.raises(dr.StorageError, match=f"{url}/zarr.json: Access Denied"):
        dr.open(url, storage_options=options)


def test_the_page_runs(s3, tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    s3.fs.mkdir("s3://bucket")
    page = run_page("docs/object-storage.md")
    assert page["copied"].steps == 800
    assert page["batch"]["observation"].shape == (32, 17)
    assert len(dr.open("mine.zarr")) == 200
