import errno
import json
import os
import re
import resource
import shutil
import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.storage import disk
from diskreplay.storage.codecs.base import Undecodable
from diskreplay.storage.codecs.zstd import Zstd
from diskreplay.storage.read import mapping
from diskreplay.storage.read.page_cache import MissDetector
from diskreplay.storage.zarr import shard

SHAPE = (24, 24)


def frames(first, stop, shape=SHAPE):
    """Images that tell their number, and compress to different sizes."""
    out = np.zeros((stop - first, int(np.prod(shape))), np.uint8)
    for row, number in zip(out, range(first, stop), strict=True):
        row[:4] = np.array([number], "<u4").view(np.uint8)
        row[4 : 4 + number % 50] = np.random.default_rng(number).integers(256, size=number % 50)
    return out.reshape(-1, *shape)


def numbers_of(images):
    return np.reshape(images, (-1, SHAPE[0] * SHAPE[1])).view("<u4")[:, 0].tolist()


def add(store, first, stop, shape=SHAPE, **extras):
    """Add an episode whose observations are the images `first` to `stop`."""
    return store.add_episode(frames(first, stop, shape), np.arange(first, stop - 1), truncated=True, **extras)


def observations(view):
    return np.concatenate([block.data[("observation",)] for block in view.blocks(max_bytes=1 << 30)])


def plain(path, name="observation", part=0):
    pytest.importorskip("zarr", minversion="3")  # zarr 2 cannot read the version 3 that stores are in
    return zarr.open_array(path / "parts" / str(part) / name, mode="r")[:]


def shards(path, name="observation"):
    return sorted(path.glob(f"parts/*/{name}/c.*"), key=lambda file: int(file.name.split(".")[1]))


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def assert_tidy(file, rows, used):
    content = file.read_bytes()
    index = np.frombuffer(content[: 16 * rows], "<u8").reshape(-1, 2)
    assert (index[used:] == 2**64 - 1).all()
    assert index[used - 1].sum() == len(content)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shard, "rows_for", lambda capacity: 16)


@pytest.fixture
def decoded(monkeypatch):
    """The number of each image that reaches the decoder."""
    numbers, decode = [], Zstd.decode

    def noting(codec, content, *sizes):
        images = zstandard.ZstdDecompressor().stream_reader(content, read_across_frames=True).read()
        numbers.extend(numbers_of(np.frombuffer(images, np.uint8)))
        return decode(codec, content, *sizes)

    monkeypatch.setattr(Zstd, "decode", noting)
    return numbers


@pytest.mark.parametrize(
    ("dtype", "shape", "compressed"),
    [
        ("uint8", (84, 84), True),
        ("uint8", (7, 7, 3), True),
        ("uint8", (210, 160, 3), True),
        ("uint16", (16, 16), True),
        ("bool", (10, 10, 4), True),
        ("float32", (32, 32), True),
        ("float32", (8, 8), False),
        ("uint8", (2, 3), False),
        ("uint8", (5000,), False),
    ],
)
def test_images_in_any_field_are_compressed_and_plain_zarr_reads_them(path, dtype, shape, compressed):
    images = np.random.default_rng(0).integers(3, size=(6, *shape)).astype(dtype)
    with dr.open(path, "a", compress=True) as store:
        store.add_episode({"eye": images, "joints": np.ones((6, 3))}, np.arange(5), depth=images[1:])
    episode = dr.open(path).episode(0)
    for name, found, expected in (
        ("observation.eye", episode["observation"]["eye"], images),
        ("depth", episode["depth"], images[1:]),
    ):
        np.testing.assert_array_equal(found, expected, strict=True)
        np.testing.assert_array_equal(plain(path, name), expected, strict=True)
        codec = json.loads((path / "parts/0" / name / "zarr.json").read_text())["codecs"][0]["name"]
        assert codec == ("sharding_indexed" if compressed else "bytes")


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(2, 40), st.sampled_from(["go on", "flush", True, False])), min_size=1, max_size=6)
)
def test_appends_reopens_and_changes_of_setting_keep_every_image(tmp_path_factory, script):
    path, count = tmp_path_factory.mktemp("appends") / "store.zarr", 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard, "rows_for", lambda capacity: 16)
        store = dr.open(path, "a", compress=True)
        for length, then in script:
            add(store, count, count := count + length)
            if then == "flush":
                store.flush()
            elif then != "go on":
                store.close()
                store = dr.open(path, "a", compress=then)
            np.testing.assert_array_equal(observations(store), frames(0, count))
        store.close()
    np.testing.assert_array_equal(observations(dr.open(path)), frames(0, count))


def test_an_image_field_that_appears_late_reads_as_zeros_before(path, small_shards):
    with dr.open(path, "a", compress=True) as store:
        add(store, 0, 22)
        store.flush()
        add(store, 22, 43, mask_image=frames(100, 120))
    expected = np.concatenate([np.zeros((21, *SHAPE), np.uint8), frames(100, 120)])
    np.testing.assert_array_equal(next(dr.open(path).blocks()).data[("mask_image",)], expected)
    np.testing.assert_array_equal(plain(path, "mask_image"), expected)


def test_a_reader_follows_a_shard_that_grows(path, small_shards):
    with dr.open(path, "a", compress=True) as store:
        reader = dr.open(path)
        for count in range(0, 50, 5):
            add(store, count, count + 5)
            store.flush()
            reader.refresh()
            np.testing.assert_array_equal(observations(reader), frames(0, count + 5))


def test_a_batch_decodes_each_of_its_images_once(path, small_shards, decoded):
    with dr.open(path, "a", codecs="zstd") as store:
        add(store, 0, 100)
    batch = dr.Sampler(dr.open(path), batch_size=16, seed=0, shape=dr.Transitions(frame_stack=4)).sample()
    for name, shift in ("observation", 0), ("next_observation", 1):
        wanted = np.maximum(batch["action"][:, None] + np.arange(-3, 1) + shift, 0)
        np.testing.assert_array_equal(batch[name], frames(0, 100)[wanted])
    assert sorted(decoded) == sorted({*numbers_of(batch["observation"]), *numbers_of(batch["next_observation"])})


def test_a_window_of_actions_decodes_only_the_images_asked_for(path, decoded):
    with dr.open(path, "a", codecs="zstd") as store:
        add(store, 0, 100)
    dr.Sampler(dr.open(path), batch_size=4, shape=dr.Windows(16), fields=["action"]).sample()
    assert not decoded
    batch = dr.Sampler(dr.open(path), batch_size=1, shape=dr.Windows(16, lengths={"observation": 1})).sample()
    assert decoded == numbers_of(batch["observation"]) == [batch["action"][0, 0]]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system takes no advice on files")
@pytest.mark.parametrize("compress", [False, True])
def test_a_cold_batch_announces_every_byte_of_its_images_before_copying_any(path, monkeypatch, compress):
    with dr.open(path, "a", compress=compress) as store:
        add(store, 0, 300, (64, 64))
    monkeypatch.setattr(mapping, "fits_well_in_ram", lambda size: False)
    sampler = dr.Sampler(dr.open(path), batch_size=8, seed=0, shape=dr.Transitions(frame_stack=4))
    inode, announced, reads = shards(path)[0].stat().st_ino, set(), []
    pread, preadv = os.pread, os.preadv

    def note(file, offset, size):
        if os.fstat(file).st_ino == inode:
            reads.append((announced.issuperset(range(offset, offset + size)), offset, len(announced)))

    monkeypatch.setattr(os, "posix_fadvise", lambda file, at, size, advice: announced.update(range(at, at + size)))
    monkeypatch.setattr(os, "pread", lambda file, size, at: note(file, at, size) or pread(file, size, at))
    monkeypatch.setattr(os, "preadv", lambda file, to, at: note(file, at, len(to[0])) or preadv(file, to, at))
    sampler.sample()
    assert all(known for known, _, _ in reads)
    assert {so_far for _, offset, so_far in reads if offset >= 2048 * 16} == {len(announced)}


def test_a_small_store_is_small(path):
    with dr.open(path, "a", compress=True) as store:
        add(store, 0, 201, (84, 84))
    assert size_of(path) < 80_000


def test_noise_costs_almost_nothing_extra(path):
    noise = np.random.default_rng(0).integers(256, size=(2000, 84, 84), dtype=np.uint8)
    with dr.open(path, "a", compress=True) as store:
        store.add_episode(noise, np.arange(1999))
    assert size_of(path / "parts/0/observation") < 1.005 * noise.nbytes
    np.testing.assert_array_equal(observations(dr.open(path)), noise)


@pytest.mark.parametrize("game", ["Pong", "Breakout"])
def test_atari_frames_take_about_what_zstd_makes_of_each_and_half_more_as_lz4(tmp_path, game):
    gymnasium = pytest.importorskip("gymnasium")
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    env = gymnasium.make(f"ALE/{game}-v5", obs_type="grayscale", frameskip=1)
    env.reset(seed=0)
    rows, columns = np.linspace(0, 209, 84).astype(int), np.linspace(0, 159, 84).astype(int)
    actions = np.random.default_rng(0).integers(env.action_space.n, size=2000)
    screens = np.array([env.step(action)[0][rows][:, columns] for action in actions])
    reference = sum(len(zstandard.compress(screen.tobytes(), 1)) for screen in screens)
    for codec, settings_for_it, most in ("zstd", {"codecs": "zstd"}, 1.2), ("lz4", {"compress": True}, 1.5):
        path = tmp_path / codec
        with dr.open(path, "a", **settings_for_it) as store:
            store.add_episode(screens, actions)
        assert dr.describe(path)["fields"]["observation"]["codec"] == codec
        assert size_of(path / "parts/0/observation") < most * reference
        np.testing.assert_array_equal(dr.open(path).episode(0)["observation"], screens)


def test_a_ring_frees_its_shards(path):
    with dr.open(path, "a", compress=True, capacity=1000) as store:
        for first in range(0, 6060, 101):
            add(store, first, first + 101, (64, 64))
            store.flush()
            assert len(shards(path)) <= 11  # of 125 rows
        np.testing.assert_array_equal(observations(store), frames(5050, 6060, (64, 64)))
        store.clear()
        assert not shards(path)
    assert len(dr.open(path)) == 0


def test_linking_shares_full_shards_and_both_stores_go_on(path, tmp_path):
    shape, other = (84, 84), tmp_path / "other.zarr"
    with dr.open(path, "a", compress=True) as store, dr.open(other, "a", compress=True) as merged:
        add(store, 0, 2500, shape)
        store.flush()
        assert merged.add_by_linking(store)
        add(store, 2500, 2510, shape)
        add(merged, 7000, 7010, shape)
    assert [file.stat().st_nlink for file in shards(path)] == [2, 1]
    np.testing.assert_array_equal(observations(dr.open(path)), frames(0, 2510, shape))
    np.testing.assert_array_equal(dr.open(other).episode(0)["observation"], frames(0, 2500, shape))
    np.testing.assert_array_equal(dr.open(other).episode(1)["observation"], frames(7000, 7010, shape))
    assert_tidy(other / "parts/0/observation/c.1.0.0", 2048, 2500 - 2048)


def test_a_hard_linked_copy_is_not_written_through(path, tmp_path):
    with dr.open(path, "a", compress=True) as store:
        add(store, 0, 10)
    twin = shutil.copytree(path, tmp_path / "twin.zarr", copy_function=os.link)
    for where, first in (path, 100), (twin, 200):
        with dr.open(where, "a") as store:
            add(store, first, first + 10)
    for where, first in (path, 100), (twin, 200):
        np.testing.assert_array_equal(plain(where), np.concatenate([frames(0, 10), frames(first, first + 10)]))


@pytest.mark.parametrize("which", [0, -1])
@pytest.mark.parametrize("keep", [None, 0, 20, 16 * 16, -1])
def test_a_missing_or_short_shard_is_an_error_at_open(path, small_shards, which, keep):
    with dr.open(path, "a", compress=True) as store:
        add(store, 0, 40)
    file = shards(path)[which]
    file.unlink() if keep is None else file.write_bytes(file.read_bytes()[:keep])
    for mode in "ra":
        with pytest.raises(dr.CorruptStore, match=rf"{file.name} is (missing|short)"):
            dr.open(path, mode)


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_no_changed_byte_of_a_shard_gives_a_wrong_image(path, monkeypatch, codec):
    monkeypatch.setattr(shard, "rows_for", lambda capacity: 8)
    with dr.open(path, "a", codecs=codec) as store:
        add(store, 0, 10)
    file, refused = shards(path)[0], 0
    sampler = dr.Sampler(dr.open(path), 1, fields=["observation"])
    content = file.read_bytes()
    with file.open("r+b", 0) as writable:
        for offset, byte in enumerate(content):
            os.pwrite(writable.fileno(), bytes([byte ^ 1 << offset % 8]), offset)
            try:
                np.testing.assert_array_equal(sampler.get(np.arange(9))["observation"], frames(0, 9))
            except dr.CorruptStore as error:
                assert file.name in str(error)
                refused += 1
            os.pwrite(writable.fileno(), bytes([byte]), offset)
    assert refused > 0.75 * len(content)


def test_big_reads_are_shared_between_threads_and_still_name_the_damaged_shard(path, monkeypatch):
    with dr.open(path, "a", codecs="zstd") as store:
        add(store, 0, 2200, (84, 84))
    meeting, met, decode = threading.Barrier(3, timeout=60), set(), Zstd.decode

    def together(*piece):
        if len(met) < 3 and threading.get_ident() not in met:
            met.add(threading.get_ident())
            meeting.wait()
        return decode(*piece)

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    monkeypatch.setattr(Zstd, "decode", together)
    np.testing.assert_array_equal(dr.open(path).episode(0)["observation"], frames(0, 2200, (84, 84)))
    assert len(met) == 3
    last = shards(path)[-1]
    last.write_bytes(last.read_bytes()[:-100] + bytes(100))
    with pytest.raises(dr.CorruptStore, match=f"{last.name} has an image that does not decode"):
        dr.open(path).episode(0)


@pytest.mark.parametrize("failing", range(8))
def test_a_torn_write_is_harmless_and_can_be_repeated(path, tmp_path, small_shards, monkeypatch, failing):
    write, calls = disk.write, []

    def tearing(descriptor, data, offset):
        calls.append(offset)
        if len(calls) > failing:
            write(descriptor, bytes(data)[: len(data) // 2] + b"\x55" * (len(data) // 2), offset)
            raise OSError(errno.ENOSPC, "No space left on device")
        write(descriptor, data, offset)

    with dr.open(path, "a", compress=True) as store:
        add(store, 0, 10)
        store.flush()
        with monkeypatch.context() as patch, pytest.raises(dr.StorageError, match="No space"):
            patch.setattr(disk, "write", tearing)
            add(store, 10, 40)
            store.flush()
        crashed = shutil.copytree(path, tmp_path / "crashed.zarr")
    np.testing.assert_array_equal(plain(path), frames(0, 40))

    np.testing.assert_array_equal(observations(dr.open(crashed)), frames(0, 10))
    dr.open(crashed, "a").close()
    (file,) = shards(crashed)
    assert_tidy(file, 16, 10)
    with dr.open(crashed, "a") as store:
        add(store, 500, 520)
    np.testing.assert_array_equal(plain(crashed), np.concatenate([frames(0, 10), frames(500, 520)]))


def test_index_entries_that_outlive_their_frames_are_dropped(path, small_shards):
    """After a power loss the entries of uncommitted rows may be on disk while their frames are not."""
    with dr.open(path, "a", compress=True) as store:
        add(store, 0, 10)
        store.flush()
        crashed = shutil.copytree(path, path.with_name("crashed.zarr"))
    (file,) = shards(crashed)
    with file.open("r+b") as writable:
        writable.seek(10 * 16)
        writable.write(struct.pack("<QQ", file.stat().st_size, 40) + bytes(24))
    np.testing.assert_array_equal(observations(dr.open(crashed)), frames(0, 10))
    dr.open(crashed, "a").close()
    assert_tidy(file, 16, 10)


def test_a_rolled_back_transaction_leaves_nothing_in_the_shard(path):
    with dr.open(path, "a", compress=True) as store:
        add(store, 0, 10)
        with pytest.raises(ZeroDivisionError), store.transaction():
            add(store, 100, 3000)
            store.flush()
            raise ZeroDivisionError
        add(store, 10, 20)
        np.testing.assert_array_equal(observations(store), frames(0, 20))
    (file,) = shards(path)
    assert_tidy(file, 2048, 20)


WRITER = """
import sys
import numpy as np
import diskreplay as dr

store = dr.open(sys.argv[1], "a", compress=True, capacity=600)
for first in range(int(sys.argv[2]), 1 << 30, 20):
    numbers = np.arange(first, first + 20, dtype="<u4")
    store.add_episode(np.repeat(numbers, 1024).view(np.uint8).reshape(20, 64, 64), numbers[:-1])
    store.flush()
    print(first + 20, flush=True)
"""


def test_a_killed_writer_loses_nothing_it_flushed(path):
    stop = 0
    for flushes in 3, 40, 17:
        with subprocess.Popen([sys.executable, "-c", WRITER, path, str(stop)], stdout=subprocess.PIPE) as writer:
            flushed = [int(writer.stdout.readline()) for _ in range(flushes)][-1]
            writer.send_signal(signal.SIGKILL)
        numbers = observations(dr.open(path)).reshape(-1, 4096).view("<u4")
        stop = int(numbers[-1, 0]) + 1
        assert stop >= flushed
        assert (numbers == np.arange(stop - len(numbers), stop)[:, None]).all()


def recipe(page, name):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    exec(next(code for code in re.findall(r"```python\n(.*?)```", text, re.S) if f"def {name}" in code), names := {})
    return names[name]


def test_the_documented_recipes_read_every_image(path, small_shards):
    pytest.importorskip("zarr", minversion="3")  # zarr 2 cannot read the version 3 that stores are in
    with dr.open(path, "a", compress=True) as store:
        add(store, 0, 300, expert=True)
        add(store, 300, 320)
        add(store, 320, 330)
    np.testing.assert_array_equal(list(recipe("cameras.md", "read_images")(path)), frames(0, 330))
    episodes = recipe("format.md", "read_episodes")(path)
    assert [len(episode["action"]) for episode in episodes] == [299, 19, 9]
    np.testing.assert_array_equal(np.concatenate([episode["observation"] for episode in episodes]), frames(0, 330))


def test_the_documented_recipe_passes_over_what_a_ring_deleted(path, small_shards):
    pytest.importorskip("zarr", minversion="3")  # zarr 2 cannot read the version 3 that stores are in
    with dr.open(path, "a", compress=True, capacity=40) as store:
        for first in range(0, 220, 11):
            add(store, first, first + 11)
            store.flush()
    images = list(recipe("cameras.md", "read_images")(path))
    assert 44 <= len(images) < 220
    np.testing.assert_array_equal(images, frames(220 - len(images), 220))


@pytest.mark.parametrize("cold", [False, True])
def test_a_batch_spans_more_raw_and_compressed_chunks_than_may_be_open(path, small_shards, monkeypatch, cold):
    for first, compress in (0, True), (150, False), (300, True):
        with dr.open(path, "a", compress=compress) as store:
            add(store, first, first + 150, (64, 64))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (24, 24))  # of which a store takes an eighth
    monkeypatch.setattr(MissDetector, "is_cold", lambda self: cold)
    before = len(os.listdir("/dev/fd"))
    sampler = dr.Sampler(dr.open(path), batch_size=200, seed=0, shape=dr.Transitions(frame_stack=3))
    batch = sampler.sample()
    assert len(os.listdir("/dev/fd")) <= before + 4
    wanted = np.maximum(batch["action"][:, None] + np.arange(-2, 2), batch["action"][:, None] // 150 * 150)
    np.testing.assert_array_equal(batch["observation"], frames(0, 450, (64, 64))[wanted[:, :-1]])
    np.testing.assert_array_equal(batch["next_observation"], frames(0, 450, (64, 64))[wanted[:, 1:]])


def test_a_build_of_zstandard_without_its_batch_calls_gives_the_same_packets_and_rows(monkeypatch):
    rows = frames(0, 5)
    row = dr.Field(rows.dtype, SHAPE)
    packets = [bytes(packet) for packet in Zstd().encode(rows)]
    monkeypatch.setattr(zstandard, "backend_features", {"buffer_types"})
    monkeypatch.delattr(zstandard, "BufferWithSegments")  # which only those calls take
    assert Zstd().encode(rows) == packets
    content = b"".join(packets)
    lengths = np.array([len(packet) for packet in packets])
    assert b"".join(Zstd().decode(content, lengths, row)) == rows.tobytes()
    for place in 0, 5, len(content) - 1:  # the signature, the stated size and the checksum
        with pytest.raises(Undecodable):
            Zstd().decode(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :], lengths, row)
