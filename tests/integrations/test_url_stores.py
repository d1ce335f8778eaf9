"""Stores that are opened at a URL: what they give, what they request, and what the cache keeps."""

import asyncio
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import cli
from hypothesis import given, settings
from hypothesis import strategies as st
from list_model import OPEN, TERMINATED, TRUNCATED, Recorder, check, check_batch, shrink
from mounts import wait_until
from web_server import serving_folder

import diskreplay as dr
from diskreplay.sampling.sampler import stream_of
from diskreplay.storage.remote import cached_source, url_source
from diskreplay.storage.remote.disk_cache import CachedChunk, DiskCache, on_disk
from diskreplay.storage.remote.network import network
from diskreplay.store.view import handle_of

pytest.importorskip("aiohttp")

pytestmark = pytest.mark.filterwarnings("ignore:the last step of")

KEY = "0" * 16 + "-" + "0" * 31


@pytest.fixture(autouse=True)
def small(request, monkeypatch, tmp_path):
    if "big_chunks" not in request.fixturenames:
        shrink(monkeypatch)
        monkeypatch.setattr("diskreplay.storage.layout._ALIGNED_CHUNK_ALLOWANCE", 0)
    monkeypatch.setattr(url_source, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr("diskreplay.storage.remote.disk_cache._LOCK_SECONDS", 120)
    monkeypatch.setenv("DISKREPLAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def web(tmp_path):
    (tmp_path / "site").mkdir()
    with serving_folder(tmp_path / "site") as server:
        yield server


def record(path, capacity=None, rounds=2, **options):
    recorder = Recorder(path, **options)
    recorder.open(capacity)
    recorder.add_episode(6, expert=True)
    for _ in range(rounds):
        recorder.add_episode(7, info={"task": "lift"}, final=False, end=TRUNCATED)
        for ends in [OPEN, OPEN], [OPEN, TERMINATED], [OPEN, OPEN], [TRUNCATED, OPEN]:
            recorder.add_batch(ends)
    recorder.add_episode(3, extra="late")
    recorder.close()
    return recorder


@pytest.fixture
def recorded(web):
    return record(web.folder / "a.zarr")


def cameras(path, episodes, length=50, seed=0, **options):
    """Add episodes of noise, which does not compress, beside a narrow action. Return the frames."""
    rng = np.random.default_rng(seed)
    frames = rng.integers(0, 255, (episodes, length + 1, 64, 64, 3), np.uint8)
    with dr.open(path, "a", **options) as store:
        for episode in frames:
            store.add_episode(episode, rng.random((length, 6), np.float32), truncated=True)
    return frames


@pytest.fixture
def big_chunks(monkeypatch):
    monkeypatch.setattr("diskreplay.storage.backend.CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr("diskreplay.storage.disk.sync", lambda descriptor: None)


def same_batches(remote, local, count=3, size=8, **options):
    samplers = [dr.Sampler(store, size, seed=1, **options) for store in (remote, local)]
    for _ in range(count):
        np.testing.assert_equal(*(sampler.sample() for sampler in samplers))


def space_in(folder):
    return sum(on_disk(file.stat().st_size) for file in folder.iterdir() if file.name != "ledger")


def remote_arrays(store):
    store.refresh()
    return {key for key, column in handle_of(store).rows.snapshot.columns.items() if column.is_remote}


def wait_for_downloads():
    """Batches are read ahead, and chunks are completed, after the call that asked for them has returned."""

    async def wait():
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)

    network().start(wait()).result(120)


@pytest.mark.parametrize("cache_size", [pytest.param(0, marks=pytest.mark.sweep), 100_000, 1e9])
def test_every_sampler_and_view_gives_what_a_local_copy_does(web, kind, cache_size):
    path = web.folder / f"a{kind.suffix}"
    recorder = record(path, None if kind.name == "hdf5" else 27, **kind.options)
    remote, local = dr.open(f"{web.url}/{path.name}", cache_size=cache_size), dr.open(path)
    same_batches(remote, local, prefetch=2)
    same_batches(remote, local, shape=dr.Transitions(3, frame_stack=2), expert_ratio=0.5, prefetch=1)
    same_batches(remote, local, shape=dr.Windows(3), select=dr.Epochs(), prefetch=3)
    same_batches(remote, local, shape=dr.Episodes(), size=2, prefetch=2)
    same_batches(remote, local, select=dr.Prioritized(), transforms=[dr.Returns(0.9)])
    same_batches(*(dr.Mix([(each.expert, 1), (each.select([1, 3]), 2)]) for each in (remote, local)), prefetch=2)
    check(remote, recorder.visible())
    np.testing.assert_equal(remote.stats("action"), local.stats("action"))
    assert remote.path == f"{web.url}/{path.name}"


@pytest.mark.parametrize("compress", [False, True])
def test_batches_fetch_little_more_than_they_need_and_the_cache_stays_bounded(web, big_chunks, compress, tmp_path):
    frames = cameras(web.folder / "a.zarr", 24, compress=compress)
    remote = dr.open(f"{web.url}/a.zarr", cache_size=600_000)
    assert {request.path.split("/")[-2] for request in web.log} == {"a.zarr", "_runs"}
    sampler, local = (dr.Sampler(each, 8, seed=0, prefetch=2) for each in (remote, dr.open(web.folder / "a.zarr")))
    for _ in range(12):
        np.testing.assert_equal(sampler.sample(), local.sample())
    wait_for_downloads()
    assert sum(request.size for request in web.log) < 1.5 * 12 * 8 * 2 * frames[0, 0].nbytes
    assert len(web.chunk_requests("action")) <= 2
    with DiskCache(tmp_path / "cache", 0).locked():
        assert 0 < space_in(tmp_path / "cache") <= 600_000


def test_narrow_fields_of_a_large_store_come_by_row_until_frames_have_paid_for_more(web, big_chunks, monkeypatch):
    monkeypatch.setattr(cached_source, "FIRST_CREDIT", 0)
    monkeypatch.setattr(cached_source, "INDEX_LOAN", 0)
    cameras(web.folder / "a.zarr", 24)
    sampler = dr.Sampler(dr.open(f"{web.url}/a.zarr"), 2, seed=0)
    sampler.sample()
    assert max(request.size for request in web.chunk_requests("_steps")) < 1000
    for _ in range(8):
        sampler.sample()
    wait_for_downloads()
    *by_row, whole = sorted(request.size for request in web.chunk_requests("_steps"))
    assert whole == 24 * 50 * 8  # in one request, and not one for each gap between the rows
    assert sum(by_row) < 100


def test_a_batch_has_all_its_requests_under_way_at_once_and_prefetch_starts_the_next(web, big_chunks):
    cameras(web.folder / "a.zarr", 24)
    remote = dr.open(f"{web.url}/a.zarr", cache_size=0)
    together = threading.Barrier(6, timeout=60)
    web.before = lambda request: ("observation" in request.name and together.wait() and None) or None
    dr.Sampler(remote, 6, seed=0).sample()
    assert not together.broken

    web.before = None
    web.log.clear()
    remote = dr.open(f"{web.url}/a.zarr", cache_size=0)
    len(remote.episodes["length"])
    dr.Sampler(remote, 1, fields=["terminated"]).get(np.arange(1200))
    dr.Sampler(remote, 4, seed=1, prefetch=2).sample()
    wait_until(lambda: len(web.chunk_requests("observation")) >= 11)


def test_a_cache_with_room_comes_to_hold_it_all_and_is_then_read_like_a_local_store(web, kind, big_chunks, tmp_path):
    path, url = web.folder / f"a{kind.suffix}", f"{web.url}/a{kind.suffix}"
    cameras(path, 3, **kind.options)
    remote = dr.open(url)
    sampler, local = (dr.Sampler(each, 32, seed=0, prefetch=1) for each in (remote, dr.open(path)))

    def is_all_local():
        np.testing.assert_equal(sampler.sample(), local.sample())
        return remote_arrays(remote) <= {"_info", "_runs", "_order"}  # batches read none of these

    wait_until(is_all_local)
    later = dr.open(url)
    assert handle_of(later).rows.snapshot.columns["action",].mapped is not None
    wait_for_downloads()
    web.log.clear()
    same_batches(later, dr.open(path), shape=dr.Windows(4))
    assert not web.log

    wait_for_downloads()
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_equal(later.episode(2), dr.open(path).episode(2))
    same_batches(later, dr.open(path))


@pytest.mark.parametrize("codec", ["raw", "lz4"])
@pytest.mark.parametrize("share_left", [0, 0.9])
def test_a_file_in_the_cache_that_was_cut_short_is_fetched_again(web, big_chunks, codec, share_left, tmp_path):
    cameras(web.folder / "a.zarr", 1, codecs=codec)
    local = dr.open(web.folder / "a.zarr")

    def read_until_whole():
        with dr.open(f"{web.url}/a.zarr") as remote:
            wait_until(lambda: same_batches(remote, local, size=64) or ("observation",) not in remote_arrays(remote))

    read_until_whole()
    largest = max((tmp_path / "cache").glob("*.whole"), key=os.path.getsize)
    content = largest.read_bytes()
    largest.unlink()  # the first reader may still have it mapped
    largest.write_bytes(content[: int(len(content) * share_left)])
    read_until_whole()
    assert largest.read_bytes() == content


def test_refresh_picks_up_a_newer_upload_and_keeps_what_was_cached(web, tmp_path):
    recorder = record(tmp_path / "a.zarr")
    dr.copy(recorder.path, web.folder / "a.zarr")
    remote, old = dr.open(f"{web.url}/a.zarr"), recorder.visible()
    unread = dr.open(f"{web.url}/a.zarr", cache_size=0)
    sampler = dr.Sampler(remote, 16)
    check(remote, old)
    recorder.open()
    recorder.add_episode(9)
    recorder.close()
    dr.copy(recorder.path, web.folder / "a.zarr")
    check(unread, old)
    check_batch(sampler.sample(), old)
    wait_for_downloads()
    web.log.clear()
    remote.refresh()
    check(remote, recorder.visible())
    check_batch(sampler.sample(), recorder.visible())
    assert not [request for request in web.log if "parts/0/observation.image" in request.path]


def test_a_reader_moves_on_when_an_upload_has_evicted_its_chunks(web):
    recorder = record(web.folder / "a.zarr", capacity=14)
    remote = dr.open(f"{web.url}/a.zarr")
    recorder.open()
    for _ in range(5):
        recorder.add_episode(7)
    recorder.close()
    check_batch(dr.Sampler(remote, 32).sample(), recorder.visible())


@pytest.mark.parametrize("has_etags", [True, False])
@pytest.mark.parametrize("successor", ["another store", "a branch"])
def test_nothing_stale_or_foreign_is_read_after_the_store_is_replaced(web, big_chunks, successor, has_etags, tmp_path):
    web.has_etags = has_etags
    url, path, other = f"{web.url}/a.zarr", web.folder / "a.zarr", tmp_path / "other.zarr"
    cameras(path, 1, 40)
    if successor == "a branch":
        shutil.copytree(path, other)
    else:
        cameras(other, 1, 40, seed=3)
    old, new = cameras(path, 2, 40, seed=1), cameras(other, 2, 40, seed=2)
    before = dr.open(url)
    assert np.array_equal(before.episode(1)["observation"], old[0])

    path.rename(tmp_path / "old.zarr")
    other.rename(path)
    with pytest.raises(dr.StorageError, match="replaced"):
        before.episode(2)
    with pytest.raises(dr.StorageError, match="replaced"):
        before.refresh()
    assert np.array_equal([dr.open(url).episode(n)["observation"] for n in (1, 2)], new)

    wait_for_downloads()
    shutil.rmtree(path)
    (tmp_path / "old.zarr").rename(path)
    assert np.array_equal([dr.open(url).episode(n)["observation"] for n in (1, 2)], old)


FAULTS = ["hang", "drop", "cut", "short", "empty", "other bytes", 429, 500, 503]


@pytest.mark.sweep
@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_names_the_url(web, recorded, fault):
    seen = set()

    def first_time(request):
        wanted = request.name, request.headers.get("Range")
        is_first = wanted not in seen
        seen.add(wanted)
        return fault if is_first and (fault != "hang" or "action" in request.name) else None

    web.before = first_time
    options = {"timeout": 0.3, "attempts": 100} if fault == "hang" else {}
    same_batches(dr.open(f"{web.url}/a.zarr", cache_size=0, storage_options=options), dr.open(recorded.path), count=1)

    web.before = None
    remote = dr.open(f"{web.url}/a.zarr", storage_options={"attempts": 3})
    handle_of(remote).backend.origin._timeout = 0.05 if fault == "hang" else 60
    web.before = lambda request: fault
    sampler = dr.Sampler(remote, 8, prefetch=2)
    cause = "" if fault == "empty" else "/.*after 3 attempts"  # files that are empty every time count as damaged
    with pytest.raises(dr.StorageError, match=f"{web.url}/a.zarr{cause}"):
        sampler.sample()
    web.before = None
    handle_of(remote).backend.origin._timeout = 60
    check(dr.open(f"{web.url}/a.zarr"), recorded.visible())


def test_the_wait_that_a_server_asks_for_is_kept(web, recorded, monkeypatch):
    headers = [{"Retry-After": "7"}, {"RateLimit": '"resolvers";r=0;t=55'}, {}, {}]
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    wait_for_downloads()  # those of earlier tests may pause too
    monkeypatch.setattr(url_source.asyncio, "sleep", sleep)
    web.before = lambda request: request.answer(429, headers=headers.pop(0)) if headers else None
    assert len(dr.open(f"{web.url}/a.zarr")) == len(recorded.visible())
    assert pauses[:2] == [7, 55]
    assert 0.002 <= pauses[2] <= 0.006 and 0.004 <= pauses[3] <= 0.012


@pytest.mark.parametrize(
    ("harm", "error", "message"),
    [
        (os.remove, dr.CorruptStore, r"image/c\.0\.0\.0\.0 is missing"),
        (lambda file: os.truncate(file, 10), dr.CorruptStore, r"image/c\.0\.0\.0\.0 is short"),
        ("no ranges", dr.StorageError, "does not answer range requests"),
        (403, dr.StorageError, "403 Forbidden. Check the credentials"),
    ],
)
def test_what_no_retry_can_mend_is_named(web, recorded, harm, error, message):
    remote = dr.open(f"{web.url}/a.zarr")
    if callable(harm):
        harm(recorded.path / "parts/1/observation.image/c.0.0.0.0")
    else:
        web.before = lambda request: harm if "image" in request.name else None
    with pytest.raises(error, match=message):
        list(remote.blocks())


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("none.zarr", {}, dr.NotFound, "no store is there"),
        ("a.zarr", {"mode": "a"}, dr.ReadOnly, "diskreplay copy"),
        ("a.zarr", {"cache_size": -1}, dr.InvalidInput, "cache_size is -1"),
        ("a.zarr", {"cache_size": "50 GB"}, dr.InvalidInput, "such as 50e9"),
        ("a.zarr", {"cache": True}, dr.InvalidInput, "folder"),
        ("a.zarr", {"cache": "/dev/null/cache"}, dr.StorageError, "another folder for the cache"),
        ("a.zarr", {"storage_options": {"anon": True}}, dr.InvalidInput, "has 'anon'"),
        ("a.zarr", {"storage_options": {"timeout": 0}}, dr.InvalidInput, "positive"),
    ],
)
def test_bad_arguments(web, recorded, name, arguments, error, message):
    with pytest.raises(error, match=message):
        dr.open(f"{web.url}/{name}", **arguments)


def test_writes_are_refused(web, recorded):
    remote = dr.open(f"{web.url}/a.zarr")
    for write in remote.clear, lambda: remote.add(0, 0, 0, 0), lambda: remote.update_attrs({"a": 1}):
        with pytest.raises(dr.ReadOnly, match="is a URL"):
            write()


def batch_of(sampler):
    return sampler.sample()


@pytest.mark.parametrize("how", ["password", "query", "header"])
def test_credentials_reach_the_server_and_nothing_else(web, recorded, how, tmp_path, caplog):
    caplog.set_level("INFO", "diskreplay")
    url = {"password": web.url.replace("://", "://me:hunter2@") + "/a.zarr", "query": f"{web.url}/a.zarr?sig=hunter2"}
    options = {"headers": {"Authorization": "Bearer hunter2"}} if how == "header" else {}
    web.before = lambda request: None if request.query or "Authorization" in request.headers else 401
    url = url.get(how, f"{web.url}/a.zarr")
    remote = dr.open(url, storage_options=options)
    pickled = pickle.dumps(dr.Sampler(remote.online, 8))
    check_batch(pickle.loads(pickled).sample(), recorded.visible())

    shown = [pickled, repr(remote), json.dumps(dr.describe(remote))]
    wait_for_downloads()
    for fault, arguments in ("drop", {}), (403, {}), (None, {"mode": "a"}), (None, {"capacity": 1}):
        web.before = lambda request, fault=fault: fault
        with pytest.raises(dr.DiskReplayError) as caught:
            dr.open(url, storage_options=options, **arguments)
        shown += traceback.format_exception(caught.value)
    wait_for_downloads()
    for file in (tmp_path / "cache").iterdir():
        shown += [file.name, file.read_bytes()]
    assert "hunter2" not in f"{shown} {caplog.text}"


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.sweep)])
def test_child_processes_share_the_cache_and_the_credentials(web, recorded, method):
    web.before = lambda request: None if "Authorization" in request.headers else 401
    remote = dr.open(f"{web.url}/a.zarr", storage_options={"headers": {"Authorization": "Bearer hunter2"}})
    child = multiprocessing.get_context(method).Process(target=check, args=(remote, recorded.visible()))
    child.start()
    child.join()
    assert child.exitcode == 0
    web.log.clear()
    check(remote, recorded.visible())
    assert not web.chunk_requests("image")


def test_a_reader_that_is_killed_leaves_a_cache_that_others_can_use(web, recorded):
    script = f"import diskreplay as dr; list(dr.open('{web.url}/a.zarr').blocks(max_bytes=1))"
    started = threading.Event()

    def kill_in_the_second_part(request):
        if "parts/1/" in request.name and len(web.chunk_requests("image")) > 6:
            started.wait()
            child.kill()

    web.before = kill_in_the_second_part
    child = subprocess.Popen([sys.executable, "-c", script])
    started.set()
    assert child.wait(120) == -signal.SIGKILL
    web.before = None
    web.log.clear()
    check(dr.open(f"{web.url}/a.zarr"), recorded.visible())
    assert not [request for request in web.log if "0/observation.image/c.0." in request.path]


ranges = st.tuples(st.integers(0, 99_999), st.integers(1, 40_000))
actions = st.sampled_from(["add"] * 4 + ["read"] * 3 + ["tear", "flip", "zero", "remove", "complete"])


@settings(max_examples=60)
@given(st.lists(st.tuples(actions, st.integers(0, 1), st.integers(0, 2), ranges), min_size=10, max_size=40))
def test_the_cache_gives_the_right_bytes_or_none_whatever_befalls_its_logs(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("cache")
    (folder / "notes.txt").touch()
    truths = [np.random.default_rng(n).bytes(100_000) for n in range(3)]
    caches = DiskCache(folder, 250_000), DiskCache(folder, 250_000)
    users = [[CachedChunk(cache, f"{KEY}{n}") for n in range(3)] for cache in caches]
    for action, user, number, (start, length) in steps:
        chunk, truth, log = users[user][number], truths[number], folder / f"{KEY}{number}.log"
        stop = min(start + length, len(truth))
        if action == "add":
            chunk.add(start, truth[start:stop])
        elif action == "complete":
            chunk.add(0, truth)
            chunk.make_whole(len(truth))
        elif action == "read":
            chunk.look()
        elif log.exists():
            content = bytearray(log.read_bytes())
            place = start % (len(content) or 1)
            changes = {"tear": b"", "zero": bytes(len(content) - place), "remove": content[place:]}
            content[place:] = changes.get(
                action, bytes(byte ^ 1 for byte in content[place:][:1]) + content[place + 1 :]
            )
            log.unlink() if action == "remove" else log.write_bytes(content)
        for own in users:
            assert own[number].read(start, stop) in (None, truth[start:stop])
        assert space_in(folder) <= 250_000
    assert (folder / "notes.txt").exists()


def test_reading_goes_on_while_the_cache_cannot_be_written(web, recorded, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("diskreplay.storage.remote.disk_cache._LOCK_SECONDS", 0.01)
    with DiskCache(tmp_path / "cache", 10**9).locked():
        check(dr.open(f"{web.url}/a.zarr"), recorded.visible())
    assert caplog.text.count("cannot be written") == 1


def test_the_commands_that_only_read(web, recorded, tmp_path, monkeypatch):
    def run(line, store):
        result = CliRunner().invoke(cli, line.replace("STORE", store).split())
        assert result.exit_code == 0, (line, result.output, result.exception)
        return result.output

    monkeypatch.chdir(tmp_path)
    url = f"{web.url}/a.zarr"
    ours, theirs = (json.loads(run("info STORE --json --stats --episodes", each)) for each in (url, str(recorded.path)))
    assert ours == theirs | {"path": url, "bytes": None}
    for line in (
        "verify STORE",
        "sample STORE",
        "report STORE -o report.html",
        "export STORE out.npz",
        "convert STORE converted.h5",
        "resample STORE -o resampled.zarr",
        "merge STORE resampled.zarr -o merged.zarr",
        "copy STORE copied.zarr",
        "copy STORE share.zarr --shard 0/1",
    ):
        run(line, url)
    for name in "converted.h5", "resampled.zarr", "copied.zarr", "share.zarr":
        np.testing.assert_equal(dr.open(name).episode(1), dr.open(recorded.path).episode(1))
    assert len(dr.open("merged.zarr")) == 2 * len(recorded.visible())


def test_reads_that_a_sum_which_stops_early_has_no_use_for_do_not_pile_up(web):
    with dr.open(web.folder / "a.zarr", "a") as store:
        store.add_episode(np.arange(41.0), np.arange(40), np.ones(40), terminated=np.arange(40) % 2 == 1)
    sampler = dr.Sampler(dr.open(f"{web.url}/a.zarr", cache_size=0), 8, shape=dr.Transitions(n_step=3), seed=0)
    for _ in range(10):
        batch = sampler.sample()
        assert (batch["next_observation"] == batch["action"] // 2 * 2 + 2).all()
    assert len(stream_of(sampler).sources.readers[0].ahead.started) <= 1
