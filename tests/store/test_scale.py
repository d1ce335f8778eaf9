"""Work follows the job and not the store. These count bytes, and time nothing."""

import gc
import os
import resource
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
from list_model import crash

import diskreplay as dr
from diskreplay.block import Block, End
from diskreplay.sampling.engine import sources
from diskreplay.storage import backend, disk
from diskreplay.storage.read import mapping, page_cache
from diskreplay.storage.read.column import Column
from diskreplay.store.write import writer


def fill(store, episodes, length, width):
    steps = episodes * length
    data = {("observation",): np.ones((steps + episodes, width), np.uint8), ("action",): np.arange(steps)}
    store.add_block(Block(data, np.full(episodes, length), np.full(episodes, End.TRUNCATED), np.ones(episodes, bool)))
    store.close()
    return store.path


def bytes_from_disk(path, job):
    for file in [path] if path.is_file() else filter(os.path.isfile, path.rglob("*")):
        with open(file) as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    job()
    return 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the page cache cannot be emptied")
@pytest.mark.parametrize("width", [1024, 8192])
def test_opening_reads_no_steps_and_a_cold_batch_reads_little_but_its_rows(make_store, width):
    path = fill(make_store(), 64, (1 << 20) // width, width)

    def sample():
        dr.Sampler(dr.open(path), 256, seed=0, fields=["observation"]).sample()

    sample()
    if not (sampled := bytes_from_disk(path, sample)):
        pytest.skip("this file system does not count reads")
    assert sampled < 256 * (width + 2 * 4096) + (1 << 20)
    assert bytes_from_disk(path, lambda: len(dr.open(path))) < 256 << 10


def test_pages_are_prefetched_only_while_reads_go_to_disk(make_store, monkeypatch):
    """The process's real count of blocks also rises when other work evicts its pages, so the test keeps the count."""
    sampler = dr.Sampler(dr.open(fill(make_store(), 10, 100, 64)), 256)
    blocks = 0
    prefetched = []
    monkeypatch.setattr(page_cache, "_blocks_read", lambda: blocks)
    monkeypatch.setattr(sources, "_QUICK_SECONDS", -1)
    monkeypatch.setattr(Column, "prefetch_pages", lambda column, addresses: prefetched.append(column.name))

    def prefetches():
        prefetched.clear()
        sampler.sample()
        return {"observation", "action"} <= set(prefetched)

    assert prefetches()
    assert [prefetches() for _ in range(10)][3:] == [False] * 7
    assert not prefetched
    blocks += 1000
    assert prefetches()


@pytest.mark.parametrize("options", [{}, {"shape": dr.Windows(3)}, {"shape": dr.Transitions(3, frame_stack=2)}])
def test_an_add_and_a_batch_handle_as_many_bytes_with_100_000_episodes_as_with_1000(tmp_path, options):
    def peak(episodes):
        with dr.open(fill(dr.open(tmp_path / str(episodes), "a"), episodes, 4, 8), "a") as store:
            sampler, same, peaks = dr.Sampler(store, 256, **options), np.ones(8, np.uint8), []
            for _ in range(9):
                tracemalloc.start()
                store.add(same, 0, None, same)
                sampler.sample()
                peaks.append(tracemalloc.get_traced_memory()[1])
                tracemalloc.stop()
            return np.median(peaks)

    assert peak(100_000) < 2 * peak(1000)


def test_an_add_and_a_batch_take_as_many_calls_after_many_killed_writers_as_after_few(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda descriptor: None)
    monkeypatch.setattr(writer, "COMMIT_SECONDS", 1e6)
    monkeypatch.setattr(page_cache, "_blocks_read", lambda: 0)  # a batch that meets the disk takes more calls
    monkeypatch.setattr(sources, "_QUICK_SECONDS", 1e6)  # and so does the one after a slow batch

    def calls_after(kills):
        for _ in range(kills):
            store = dr.open(tmp_path / "store", "a")
            store.add(0, 0, 0.0, 1)
            store.flush()
            crash(store)
        gc.collect()  # or the finalizers of the dropped stores could be counted
        events = []
        with dr.open(tmp_path / "store", "a") as store:
            sampler = dr.Sampler(store, 256, seed=0)
            for step in range(20):
                sys.setprofile(None if step < 10 else lambda frame, event, argument: events.append(event))
                store.add(step, 0, 0.0, step + 1)
                sampler.sample()
            sys.setprofile(None)
        return len(events)

    few = calls_after(3)
    assert calls_after(60) < 1.2 * few


@pytest.mark.parametrize(("limit", "value"), [("MAX_MAPS", 40), ("MAX_BYTES", 1 << 20)])
def test_a_store_too_big_to_map_is_read_all_the_same(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(backend, "CHUNK_BYTES", 1 << 14)
    path = fill(dr.open(tmp_path / "store", "a"), 100, 100, 256)
    monkeypatch.setattr(mapping, limit, value)
    sampler = dr.Sampler(dr.open(path), 256)
    batch = sampler.sample()
    assert (batch["action"] == 100 * batch["episode"] + batch["step"]).all() and batch["observation"].all()
    assert sum(str(path) in entry.path for entry in psutil.Process().memory_maps(grouped=False)) <= 40


@pytest.mark.parametrize(
    "edit",
    [lambda store, position: store.set_info([position], score=1), lambda store, position: store.trim(position, 1)],
    ids=["set_info", "trim"],
)
def test_editing_one_episode_by_its_position_does_not_go_through_the_others(tmp_path, edit):
    episodes = 200_000
    with dr.open(fill(dr.open(tmp_path / "store.zarr", "a"), episodes, 2, 1), "a") as store:
        for position in range(3):
            edit(store, position)
        tracemalloc.start()
        for position in range(3, 6):
            edit(store, position)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 4 * episodes
