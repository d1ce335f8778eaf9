"""What is particular to HDF5 stores: the file, its one writer, and what other programs see."""

import errno
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.errors import CorruptStore, InvalidInput, NotFound, StorageError
from diskreplay.storage import disk
from diskreplay.storage.hdf5 import header
from diskreplay.storage.hdf5.backend import Hdf5File
from diskreplay.storage.kinds import is_store
from diskreplay.store.write import writer
from diskreplay.tree import flatten


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.h5"


@pytest.fixture
def read_episodes():
    page = (Path(__file__).parents[2] / "docs" / "hdf5.md").read_text()
    exec(next(code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "def " in code), names := {})
    return names["read_episodes"]


def append(store, steps, width=3):
    """Add an episode in which every value of a step is that step's number in the store."""
    numbers = np.arange(len(store), len(store) + steps + 1)
    store.add_episode(np.repeat(numbers[:, None], width, 1), numbers[:-1], numbers[:-1], terminated=True)


def make(path, *lengths, width=3):
    with dr.open(path, "a") as store:
        for steps in lengths:
            append(store, steps, width)


def check(view):
    """Return how many steps there are, having seen that each is what `append` wrote."""
    total = 0
    for block in view.blocks():
        numbers, total = np.arange(total, total + len(block)), total + len(block)
        assert (block.data["observation",][block.observation_rows] == numbers[:, None]).all()
        assert (block.data["observation",][block.observation_rows + 1] == numbers[:, None] + 1).all()
        assert (block.data["action",] == numbers).all() and (block.data["reward",] == numbers).all()
    return total


def steps_in(path):
    with dr.open(path) as store:
        return check(store)


def actions_in_h5py(path):
    with h5py.File(path, "r") as file:
        return file["parts/0/action"][:].tolist(), bool(file["current"][()])


def test_a_closed_store_is_one_small_file_that_can_be_copied(path, tmp_path_factory):
    make(path, 100, 100, width=17)
    assert os.listdir(path.parent) == [path.name] and path.stat().st_size < 300_000
    copy = shutil.copy(path, tmp_path_factory.mktemp("elsewhere") / "COPY.HDF5")
    make(copy, 5, width=17)
    assert (steps_in(path), steps_in(copy)) == (200, 205)


def test_reopening_takes_no_more_room_and_reading_changes_nothing(path):
    make(path, 1)
    make(path, 1)  # both slots of each kind are in use from here on
    size = path.stat().st_size
    for _ in range(29):
        make(path, 1)
    content = path.read_bytes()
    make(path)
    assert steps_in(path) == 31 and len(content) == size and path.read_bytes() == content


def test_the_documented_recipe_reads_every_episode(path, read_episodes):
    random = np.random.default_rng(0)

    def observe(*shape):
        return {"pixels": random.integers(0, 255, (*shape, 96, 96, 3), np.uint8), "Arm/1": random.random((*shape, 2))}

    with dr.open(path, "a") as store:
        store.add_episode(observe(4), np.arange(3), truncated=True, expert=True, info={"task": "öffnen"})
        store.add_episode(observe(3), np.arange(3), np.ones(3), terminated=[False, True, False])
        observation = observe(2)
        for step in range(60):
            following, extras = observe(2), {"late": random.random(2)} if step > 40 else {}
            ends = [step % 7 == 6, False]
            store.add_batch(observation, [step, -step], [1.0, 2.0], following, ends, info={"tick": step}, **extras)
            observation = following
            if step % 5 == 0:
                store.flush()
    episodes, store = read_episodes(path), dr.open(path)
    assert len(episodes) == store.num_episodes == 12
    for position, episode in enumerate(episodes):
        assert episode.pop("info") == store.episode_info(position)
        assert episode.pop("expert") == store.episodes["expert"][position]
        expected = {".".join(key).replace("/", "_"): rows for key, rows in flatten(store.episode(position)).items()}
        np.testing.assert_equal({name.split("-")[0]: rows for name, rows in episode.items()}, expected)


def test_h5py_reads_an_empty_store_and_its_attributes(path, read_episodes):
    with dr.open(path, "a") as store:
        store.update_attrs({"note": "x" * 200_000})
    assert read_episodes(path) == [] and dr.open(path).attrs == {"note": "x" * 200_000}


def test_h5py_reads_every_dtype(path):
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
    values = np.array([[0, 1.5], [-2.25, 100], [3, -1e4]])
    fields = {name: (values * (1 + 2j) if "complex" in name else values) for name in names.split()}
    fields = {name: (rows.astype(int) if "int" in name else rows).astype(name) for name, rows in fields.items()}
    with dr.open(path, "a") as store:
        store.add_episode(np.arange(4), np.arange(3), **fields)
    with h5py.File(path, "r") as file:
        for name, rows in fields.items():
            np.testing.assert_array_equal(file["parts/0"][name][:], rows, strict=True)


def test_a_long_array_has_few_extents_and_a_deep_chunk_index(path, monkeypatch):
    monkeypatch.setattr(Hdf5File, "chunk_bytes", 1)
    monkeypatch.setattr(disk, "sync", lambda descriptor: None)
    with dr.open(path, "a") as store:
        for _ in range(220):
            append(store, 20, width=512)
            store.flush()
    backend = Hdf5File(path)
    assert len(backend.extents(backend.read().parts[0], "observation", range(4620))) < 70 and steps_in(path) == 4400
    with h5py.File(path, "r") as file:
        dataset = file["parts/0/observation"]
        assert dataset.id.get_num_chunks() == 4620 > 64 * 64
        assert (dataset[:] == (np.arange(220)[:, None] * 20 + np.arange(21)).reshape(-1, 1)).all()


@pytest.mark.parametrize("width", [1, 17, 511, 600])
def test_a_reader_follows_arrays_as_they_move_and_grow(path, width):
    with dr.open(path, "a") as store, dr.open(path) as reader:
        for steps in [1, 2, 900, 1, 1500, 3000, 7]:
            append(store, steps, width)
            store.flush()
            reader.refresh()
            assert check(reader) == check(store) == len(store)
        column = reader._handle.rows.snapshot.columns["observation",]
        assert column.mapped is not None


def test_a_failed_transaction_gives_its_space_back(path):
    make(path, 2)
    make(path, 3)
    size = path.stat().st_size
    with dr.open(path, "a") as store:
        with pytest.raises(ZeroDivisionError), store.transaction():
            for _ in range(3):
                store.add_episode(np.ones((50_001, 3), int), np.ones(50_000, int), late=np.ones(50_000))
                store.flush()
            raise ZeroDivisionError
        assert path.stat().st_size == size
        append(store, 3000)
        store.flush()
        store.add_episode(np.ones((2, 3), int), [1], late=np.ones(1, np.int8))
        assert not store.episode(2)["late"].any() and check(store.select([0, 1, 2])) == 3005


@pytest.mark.parametrize("option", [{"capacity": 10}, {"compress": True}])
def test_what_only_zarr_has_is_refused_by_name(path, option):
    with pytest.raises(InvalidInput, match="Zarr"):
        dr.open(path, "a", **option)
    assert not path.exists()
    with dr.open(path, "a") as store, pytest.raises(InvalidInput, match="Zarr"):
        store.clear()


def test_a_second_writer_is_refused_until_the_first_closes(path):
    with dr.open(path, "a") as store:
        with pytest.raises(StorageError, match="another writer"):
            dr.open(path, "a")
        with pytest.raises(OSError, match="lock"):
            h5py.File(path, "r+")
        append(store, 5)
    make(path, 3)
    assert steps_in(path) == 8


def test_an_open_h5py_file_is_named_as_the_obstacle(path):
    make(path, 5)
    with h5py.File(path, "r"), pytest.raises(StorageError, match="locking=False"):
        assert steps_in(path) == 5
        dr.open(path, "a")
    with h5py.File(path, "r", locking=False):
        make(path, 3)


def test_a_reader_neither_blocks_the_writer_nor_sees_half_a_commit(path):
    make(path, 5)
    with dr.open(path) as reader:
        assert check(reader) == 5
        with dr.open(path, "a") as store:
            append(store, 3)
            store.add([8] * 3, 8, 8, [9] * 3)
            store.flush()
            assert len(reader) == len(reader.episode(0)["action"]) == 5
            reader.refresh()
            assert check(reader) == 9 and reader.episodes["end"][-1] == "open"
        assert reader.episodes["end"][-1] == "cut"


def follow(store, steps, started):
    started.set()
    while check(store) < steps:
        store.refresh()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_follow_a_live_store(path, method):
    context = multiprocessing.get_context(method)
    with dr.open(path, "a") as store:
        append(store, 1000)
        assert check(store) == 1000 and len(pickle.dumps(store)) < 1000
        worker = context.Process(target=follow, args=(store, 61_000, started := context.Event()), daemon=True)
        worker.start()
        assert started.wait(60)
        for _ in range(60):
            append(store, 1000)
            store.flush()
    make(path, 1)  # a worker does not keep the lock
    worker.join(60)
    assert worker.exitcode == 0


def test_a_killed_writer_needs_no_clearing_up(path):
    make(path, 5)
    script = f"""
import diskreplay as dr, numpy as np
store = dr.open({str(path)!r}, "a")
while True:
    numbers = np.arange(len(store), len(store) + 501)
    store.add_episode(np.repeat(numbers[:, None], 3, 1), numbers[:-1], numbers[:-1])
    store.flush()
    print(len(store), flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        flushed = [int(process.stdout.readline()) for _ in range(10)][-1]
        process.send_signal(signal.SIGKILL)
    assert actions_in_h5py(path) == (list(range(5)), False)
    h5py.File(path, "r+").close()  # libhdf5 cuts a file to the size that the superblock gives
    make(path)
    assert (steps := steps_in(path)) >= flushed
    assert actions_in_h5py(path) == (list(range(steps)), True)


@pytest.mark.slow
@pytest.mark.parametrize("lasting", [False, True])
def test_a_write_that_is_torn_by_a_full_disk_loses_nothing(path, monkeypatch, lasting):
    """With `lasting` no later write works either, which leaves the file as a kill would."""
    monkeypatch.setattr(writer, "COMMIT_SECONDS", 1e6)
    monkeypatch.setattr(disk, "sync", lambda descriptor: None)
    make(path, 5)
    original, write = path.read_bytes(), disk.write
    for failing in count():
        path.write_bytes(original)
        calls, flushed = count(), 5

        def fail(descriptor, data, offset, calls=calls, failing=failing):
            if (call := next(calls)) <= failing or not lasting:
                write(descriptor, data[: len(data) // 2] if call == failing else data, offset)
            if call == failing or (lasting and call > failing):
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(disk, "write", fail)
            try:
                with dr.open(path, "a") as store:
                    append(store, 3000)
                    store.flush()
                    flushed = 3005
                break
            except StorageError as error:
                assert error.errno == errno.ENOSPC
        assert (steps := steps_in(path)) in (flushed, 3005)
        make(path, 2)
        assert steps_in(path) == steps + 2 and actions_in_h5py(path) == (list(range(steps + 2)), True)
    assert failing > 15


def test_a_failed_creation_leaves_no_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk, "sync", fail)
    with pytest.raises(StorageError, match="No space"):
        dr.open(path, "a")
    assert not os.listdir(path.parent)
    with pytest.raises(NotFound):
        dr.open(path)


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("content", ["hdf5", b"", b"state,action\n" * 5000, "folder"], ids=lambda text: text[:5])
def test_a_foreign_file_is_left_untouched(path, mode, content):
    if content == "hdf5":
        with h5py.File(path, "w") as file:
            file["observations"] = np.ones((1000, 3))
    elif content == "folder":
        path.mkdir()
    else:
        path.write_bytes(content)
    before = path.stat().st_mtime_ns, path.is_dir() or path.read_bytes()
    with pytest.raises(InvalidInput, match="diskreplay import"):
        dr.open(path, mode)
    assert (path.stat().st_mtime_ns, path.is_dir() or path.read_bytes()) == before
    assert os.listdir(path.parent) == [path.name] and not is_store(path)


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("kept", [200, 5000, 20_000, 200_000, -1])
def test_a_truncated_file_is_an_error_at_open(path, mode, kept):
    make(path, 10_000)
    path.write_bytes(content := path.read_bytes()[:kept])
    with pytest.raises(CorruptStore, match="truncated"):
        dr.open(path, mode)
    assert path.read_bytes() == content and is_store(path)


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("offset", [0, 100, header.FIRST + 20, header.SECOND + 20])
def test_damage_to_one_fixed_place_is_mended(path, offset):
    make(path, 5, 3)
    content = path.read_bytes()
    flip(path, offset)
    assert steps_in(path) == 8
    make(path)
    assert path.read_bytes() == content


def test_a_damaged_manifest_is_an_error_and_not_an_older_commit(path):
    make(path, 5, 3)
    with disk.opened(path) as descriptor:
        flip(path, header.read_state(descriptor, path)[0].state.offset + 50)
    with pytest.raises(CorruptStore, match="damaged manifest"):
        dr.open(path)


def test_what_another_program_added_is_not_discarded(path):
    make(path, 5)
    with h5py.File(path, "r+") as file:
        file["notes"] = np.arange(10_000)
    content = path.read_bytes()
    with pytest.raises(InvalidInput, match="another program"):
        dr.open(path, "a")
    assert steps_in(path) == 5 and path.read_bytes() == content


def test_a_hard_linked_copy_is_not_written_through(path):
    make(path, 5)
    os.link(path, early := path.with_name("early.h5"))
    with dr.open(path) as reader, dr.open(path, "a") as store:
        append(store, 3)
        store.flush()
        os.link(path, late := path.with_name("late.h5"))
        content = late.read_bytes()
        append(store, 4)
        store.flush()
        assert late.read_bytes() == content
        make(early, 1)
        make(late, 2)
        with pytest.raises(StorageError, match="another writer"):
            dr.open(path, "a")
        reader.refresh()
        assert check(reader) == check(store) == 12
    assert (steps_in(early), steps_in(late)) == (6, 10) and len(os.listdir(path.parent)) == 3


def test_a_symbolic_link_stays_one(path):
    (link := path.with_name("link.h5")).symlink_to(path)
    make(link, 5)
    os.link(path, path.with_name("twin.h5"))
    make(link, 3)
    assert link.is_symlink() and steps_in(path) == 8


def test_a_writer_does_not_write_over_a_file_that_took_its_place(path):
    make(other := path.with_name("other.h5"), 2)
    with pytest.raises(StorageError, match="replaced"), dr.open(path, "a") as store:
        append(store, 5)
        store.flush()
        other.replace(path)
        append(store, 3)
    assert steps_in(path) == 2
