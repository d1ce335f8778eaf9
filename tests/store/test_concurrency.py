"""Threads, forks, pools and background commits: nothing is lost, and nothing waits for ever."""

import errno
import logging
import os
import subprocess
import sys
import threading
import time

import pytest
from faulty_disk import FailingDisk

import diskreplay as dr
from diskreplay.store.write import writer

PATIENCE = 120
"""Seconds after which a wait counts as a deadlock."""

POOL = """
import multiprocessing, sys
import diskreplay as dr

def start(path):
    global store
    store = dr.open(path, "a")

def add(number):
    store.add(number, number, 0.0, number + 1, True)

if __name__ == "__main__":
    pool = multiprocessing.get_context(sys.argv[2]).Pool(2, start, [sys.argv[1]])
    pool.map(add, range(100))
    pool.close()
    pool.join()
"""


def wait_until(condition):
    stop = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < stop
        time.sleep(0.005)


def in_thread(job):
    thread = threading.Thread(target=job, daemon=True)
    thread.start()
    return thread


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.sweep)])
def test_a_pool_s_workers_save_their_steps_without_closing(tmp_path, method):
    (tmp_path / "pool.py").write_text(POOL)
    subprocess.run([sys.executable, tmp_path / "pool.py", tmp_path / "a.zarr", method], check=True)
    store = dr.open(tmp_path / "a.zarr")
    assert sorted(number for block in store.blocks() for number in block.data["action",]) == list(range(100))


@pytest.mark.parametrize("failing", ["disk", "anything else"])
def test_background_commits_outlast_an_error_and_log_it(tmp_path, monkeypatch, caplog, failing):
    def errors():
        """Only this store's: a writer that an earlier test dropped runs on until it is collected."""
        messages = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
        return [message for message in messages if str(store.path) in message]

    monkeypatch.setattr(writer, "COMMIT_SECONDS", 0.02)
    with dr.open(tmp_path / "a.zarr", "a") as store:
        store.add(0, 0, 0.0, 1)
        store.flush()
        with monkeypatch.context() as patch:
            if failing == "disk":
                FailingDisk(patch, errno.ENOSPC).start(0)
            else:
                patch.setattr(store._handle.writer, "_has_news", lambda: os.close(-1))
            store.add(1, 1, 0.0, 2)
            wait_until(errors)
        wait_until(lambda: len(dr.open(store.path)) == 2)
    (error,) = errors()
    assert "keep failing" in error


def test_clear_drops_what_a_full_disk_cannot_take(tmp_path, monkeypatch):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        ids = [store.add(0, 0, 0.0, 1)]
        store.flush()

        def no_room(*arguments):
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(type(store._handle.backend), "write", no_room)
            ids.append(store.add(1, 1, 0.0, 2))
            with pytest.raises(dr.StorageError):
                store.flush()
            store.clear()
        assert len(store) == 0
        assert store.add(5, 5, 0.0, 6) not in ids
    assert dr.open(store.path).episode(0)["action"].tolist() == [5]


@pytest.mark.parametrize("swapped", [False, True])
def test_copying_in_a_transaction_while_another_thread_samples_both_stores(tmp_path, swapped):
    with dr.open(tmp_path / "x.zarr", "a") as x, dr.open(tmp_path / "y.zarr", "a") as y:
        for store in x, y:
            store.add_episode([0, 1, 2], [0, 1])
        sampler = dr.Sampler(dr.Mix([(x, 1), (y, 1)]), 4)
        sampler.sample()
        target, source = (y, x) if swapped else (x, y)
        batches = []

        def copy():
            with target.transaction():
                sampling = in_thread(lambda: batches.append(sampler.sample()))
                sampling.join(0.1)  # time for it to take whichever lock it can get
                for block in source.blocks():
                    target.add_block(block)

        copying = in_thread(copy)
        copying.join(PATIENCE)
        assert not copying.is_alive()
        wait_until(lambda: batches)
        assert len(target) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_does_not_wait_for_another_thread_s_transaction(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        store.add_episode([0, 1], [0])
        has_begun, has_forked = threading.Event(), threading.Event()

        def transact():
            with store.transaction():
                store.add_episode([0, 1], [1])
                has_begun.set()
                assert has_forked.wait(PATIENCE)

        thread = in_thread(transact)
        has_begun.wait()
        child = os.fork()
        if not child:
            try:
                os._exit(len(store))
            finally:
                os._exit(99)
        steps_in_child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        has_forked.set()
        thread.join()
        assert steps_in_child == 1
        assert len(store) == 2
