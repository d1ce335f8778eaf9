"""One store used from two hosts, which two mounts of one folder stand in for."""

import errno
import fcntl
import os
import re
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from list_model import crash
from mounts import UNCACHED, as_two_machines, mounted, wait_until, wait_until_unlocked

import diskreplay as dr
from diskreplay.storage import hosts
from diskreplay.storage.kinds import backend_for

OBEDIENT_WRITER = """
import sys
import numpy as np
import diskreplay as dr

def add(first, count):
    for n in range(first, first + count):
        store.add(np.full(3, n), n, n / 2, np.full(3, n + 1), n % 10 == 9)

for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""


class OtherProcess:
    """A writer that runs one line of Python at a time, so that a test decides what happens when."""

    def __init__(self, process):
        self.process = process

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)

    def wait(self):
        assert self.process.stdout.readline() == "done\n"

    def run(self, line):
        self.send(line)
        self.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start_writer():
    """Open a store in another process."""
    with ExitStack() as stack:

        def start(path):
            command = [sys.executable, "-c", OBEDIENT_WRITER]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            writer = OtherProcess(process)
            writer.run(f"store = dr.open({str(path)!r}, 'a')")
            return writer

        yield start


@pytest.fixture(params=["store.zarr", "store.h5"])
def name(request):
    return request.param


def add(store, first, count):
    for n in range(first, first + count):
        store.add(np.full(3, n), n, n / 2, np.full(3, n + 1), n % 10 == 9)


def assert_holds(path, *ranges):
    with dr.open(path) as store:
        actions = [n for block in store.blocks(["action"]) for n in block.data[("action",)].tolist()]
    assert sorted(actions) == [n for numbers in ranges for n in numbers]
    assert not dr.verify(path).problems


def lock_files(folder):
    return sorted(path.name for path in folder.rglob(".lock.*"))


def test_two_hosts_take_turns_where_locks_cross(mount_twice, monkeypatch):
    mounts = mount_twice(locks_cross=True)
    monkeypatch.setattr(hosts, "identify", as_two_machines(mounts))
    with dr.open(mounts.first / "s.zarr", "a") as first, dr.open(mounts.second / "s.zarr", "a") as second:
        for start in range(0, 30, 10):
            add(first, start, 10)
            add(second, 100 + start, 10)
            first.flush()
            second.flush()
    assert_holds(mounts.behind / "s.zarr", range(30), range(100, 130))
    assert not lock_files(mounts.behind)


def test_two_hosts_commit_at_once(mount_twice, start_writer):
    mounts = mount_twice(locks_cross=True)
    writers = [start_writer(point / "s.zarr") for point in (mounts.first, mounts.second)]
    for number, writer in enumerate(writers):
        writer.send(f"[(add({1000 * number} + n, 5), store.flush()) for n in range(0, 100, 5)]; store.close()")
    for writer in writers:
        writer.wait()
    assert_holds(mounts.behind / "s.zarr", range(100), range(1000, 1100))


@pytest.mark.parametrize("same_machine", [True, False])
def test_a_second_host_is_refused_where_locks_do_not_cross(mount_twice, monkeypatch, name, same_machine):
    mounts = mount_twice(locks_cross=False)
    if not same_machine:
        monkeypatch.setattr(hosts, "identify", as_two_machines(mounts))
    with dr.open(mounts.first / name, "a") as store:
        add(store, 0, 3)
        store.flush()
        for point in mounts.second, mounts.behind:
            with pytest.raises(dr.StorageError, match=f"process {os.getpid()} on host .*DISKREPLAY_TAKE_OVER=1"):
                dr.open(point / name, "a")
        with pytest.raises(dr.StorageError, match="may still be"), backend_for(mounts.second / name).exclusive():
            pass
        with dr.open(mounts.second / name) as reader:
            assert reader.episodes["end"].tolist() == ["open"]
        add(store, 3, 7)
    with dr.open(mounts.second / name, "a") as store:
        add(store, 10, 10)
    assert_holds(mounts.behind / name, range(20))
    assert not lock_files(mounts.behind)


def test_opening_on_a_second_host_spares_an_open_transaction(mounts, name):
    rows = np.arange(300_001)[:, None] + np.zeros(16, np.int64)
    with dr.open(mounts.first / name, "a") as store, store.transaction():
        store.add_episode(rows, rows[:-1, 0], np.zeros(300_000), True)
        store.flush()  # The rows are in the files now, though in no manifest.
        if mounts.locks_cross and name.endswith(".zarr"):
            dr.open(mounts.second / name, "a").close()
        else:
            with pytest.raises(dr.StorageError):
                dr.open(mounts.second / name, "a")
    assert_holds(mounts.behind / name, range(300_000))


def test_a_suspended_writer_is_not_taken_for_dead(mount_twice, start_writer, name):
    mounts = mount_twice(locks_cross=False)
    writer = start_writer(mounts.first / name)
    writer.run("add(0, 5); store.flush()")
    writer.process.send_signal(signal.SIGSTOP)
    with pytest.raises(dr.StorageError, match=f"process {writer.process.pid} "):
        dr.open(mounts.second / name, "a")
    writer.process.send_signal(signal.SIGCONT)
    writer.run("add(5, 5); store.close()")
    assert_holds(mounts.behind / name, range(10))


def test_a_killed_job_resumes_through_the_other_mount(mounts, start_writer, name):
    writer = start_writer(mounts.first / name)
    writer.run("add(0, 13); store.flush()")
    writer.kill()
    wait_until_unlocked(mounts.behind)
    with dr.open(mounts.second / name, "a") as store:
        add(store, 20, 10)
        assert store.episodes["end"].tolist() == ["terminated", "cut", "terminated"]
    assert_holds(mounts.behind / name, range(13), range(20, 30))
    assert len(backend_for(mounts.behind / name).read().parts) == 1
    assert not lock_files(mounts.behind)


@pytest.mark.parametrize("way", ["variable", "command"])
def test_both_ways_to_take_over_work_and_stop_a_writer_that_still_lives(mount_twice, monkeypatch, name, way):
    mounts = mount_twice(locks_cross=False)
    monkeypatch.setattr(hosts, "identify", as_two_machines(mounts))
    first = dr.open(mounts.first / name, "a")
    add(first, 0, 10)
    first.flush()
    with pytest.raises(dr.StorageError) as refusal:
        dr.open(mounts.second / name, "a")
    if way == "variable":
        monkeypatch.setenv("DISKREPLAY_TAKE_OVER", "1")
    else:
        subprocess.run(re.search(r"first run: (rm .*)", str(refusal.value))[1], shell=True, check=True)
    with dr.open(mounts.second / name, "a") as second:
        add(second, 100, 10)
        second.flush()
        with pytest.raises(dr.StorageError, match="taken it over"):
            add(first, 10, 10)
            first.flush()
        add(second, 110, 10)
    assert_holds(mounts.behind / name, range(10), range(100, 120))
    crash(first)


def test_a_read_only_mount_opens_beside_a_writer(mount_twice, tmp_path, name):
    mounts = mount_twice(locks_cross=False)
    with dr.open(mounts.first / name, "a") as store:
        add(store, 0, 13)
        store.flush()
        with mounted(mounts.behind, tmp_path / "read-only", options=UNCACHED + ",ro") as point:
            with dr.open(point / name) as reader:
                assert reader.episodes["end"].tolist() == ["terminated", "open"]
            with pytest.raises(dr.StorageError, match='mode "r"'):
                dr.open(point / name, "a")


def test_a_mount_without_locks_is_read_and_not_written(tmp_path, monkeypatch, name):
    with dr.open(tmp_path / name, "a") as store:
        add(store, 0, 3)
        store.flush()

        def no_locks(descriptor, operation):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

        with monkeypatch.context() as patch:
            patch.setattr(fcntl, "flock", no_locks)
            with dr.open(tmp_path / name) as reader:
                assert reader.episodes["length"].tolist() == [3]
            with pytest.raises(dr.StorageError, match="offers no file locks"):
                dr.open(tmp_path / name, "a")


def test_exclusive_locks_are_on_files_open_for_writing(tmp_path, monkeypatch, name):
    flock = fcntl.flock
    locked_files = []

    def as_on_nfs(descriptor, operation):
        if operation & fcntl.LOCK_EX and not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            locked_files.append(descriptor)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with dr.open(tmp_path / name, "a") as store:
        add(store, 0, 10)
    assert locked_files


def test_clear_and_eviction_work_while_deleted_files_linger(mount_twice):
    mounts = mount_twice(locks_cross=False)
    path = mounts.first / "ring.zarr"
    with ExitStack() as readers:

        def keep_chunks_open():
            for chunk in path.glob("parts/*/*/c.*"):
                readers.enter_context(chunk.open("rb"))

        with dr.open(path, "a", capacity=10) as one, dr.open(path, "a") as other:
            add(one, 0, 10)
            add(other, 10, 1)
            one.close()
            keep_chunks_open()
            add(other, 11, 19)
            other.flush()
            assert_holds(path, range(20, 30))
            assert list(mounts.behind.rglob(".fuse_hidden*"))
            keep_chunks_open()
            other.clear()
            add(other, 30, 10)
    assert_holds(path, range(30, 40))
    wait_until(lambda: not list(mounts.behind.rglob(".fuse_hidden*")))
    dr.open(path, "a").close()
    assert len(list(path.glob("parts/[0-9]*"))) == 1


def test_a_store_is_repaired_and_converted_while_deleted_files_linger(mounts, name):
    path = mounts.first / name
    with dr.open(path, "a") as store:
        add(store, 0, 20)
    backend = backend_for(mounts.behind / name)
    (extent,) = backend.extents(backend.read().parts[0], "action", range(1))
    with open(extent.path, "r+b") as file:
        file.seek(extent.offset)
        file.write(b"!")
    with ExitStack() as readers:
        for file in [path] if path.is_file() else path.glob("parts/*/*/c.*"):
            readers.enter_context(file.open("rb"))
        assert dr.repair(path).damaged_episodes == (0,)
    assert_holds(mounts.second / name, range(10, 20))
    dr.convert(path, mounts.first / "converted.zarr")
    assert_holds(mounts.second / "converted.zarr", range(10, 20))
