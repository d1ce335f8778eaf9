import cProfile
import ctypes
import json
import pstats
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.storage.read import mapping
from diskreplay.storage.read.array_reader import ArrayReader
from diskreplay.storage.read.page_cache import MissDetector


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.zarr"


def stretches_of_bytes(rng, count, width):
    """Rows of noise, plain runs and repeated patterns of every period, which is all that LZ4 tells apart."""
    pieces = [np.resize(rng.integers(256, size=rng.integers(1, 70)), rng.integers(1, 400)) for _ in range(200)]
    content = np.resize(np.concatenate(pieces), (count, width)).astype(np.uint8)
    content[0] = rng.integers(256, size=width)
    return content


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([(1, 1), (8, 8), (13, 7), (84, 84), (1, 257), (700, 600)]))
def test_the_compiled_decoder_and_plain_zarr_give_back_what_was_stored(tmp_path_factory, seed, shape):
    path = tmp_path_factory.mktemp("lz4") / "store.zarr"
    images = stretches_of_bytes(np.random.default_rng(seed), 5, np.prod(shape)).reshape(5, *shape)
    with dr.open(path, "a", codecs={"observation": "lz4"}) as store:
        store.add_episode(images, np.arange(4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MissDetector, "is_cold", lambda self: False)
        patch.setattr(ArrayReader, "_decode", None)  # the slower reader would hide a failure
        batch = dr.Sampler(dr.open(path), 1).get([3, 0, 1, 1, 2])
    np.testing.assert_array_equal(batch["observation"], images[[3, 0, 1, 1, 2]])
    np.testing.assert_array_equal(batch["next_observation"], images[[4, 1, 2, 2, 3]])
    if int(zarr.__version__.split(".")[0]) >= 3:
        np.testing.assert_array_equal(zarr.open_array(path / "parts/0/observation", mode="r")[:], images)


def test_compress_chooses_for_each_field_by_trying(path):
    noise = np.random.default_rng(0).integers(40, size=(4, 84, 84), dtype=np.uint8)
    with dr.open(path, "a", compress=True, codecs={"observation/exempt": "raw"}) as store:
        flat = noise * 0
        store.add_episode(
            {"flat": flat, "noisy": noise, "large": np.zeros((4, 400, 400), np.uint8), "exempt": flat}, [0] * 3
        )
    assert [field["codec"] for field in dr.describe(path)["fields"].values()] == ["lz4", "zstd", "zstd", "raw", "raw"]


def test_compress_may_choose_lz4_in_a_store_of_version_1(path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/raw.zarr", path)
    with dr.open(path, "a", compress=True) as store:
        store.add_block(next(store.blocks()))
    assert json.loads((path / "zarr.json").read_text())["attributes"]["diskreplay"]["format_version"] == 3
    assert dr.describe(path)["fields"]["observation/pixels"]["codec"] != "raw"


def test_an_uncached_batch_asks_the_disk_for_just_its_entries_and_packets(path, monkeypatch):
    images = stretches_of_bytes(np.random.default_rng(0), 20, 84 * 84).reshape(20, 84, 84)
    with dr.open(path, "a", codecs="lz4") as store:
        store.add_episode(images, np.arange(19))
    asked = []

    def note(pointers, sizes):
        asked.extend(map(ctypes.string_at, pointers.tolist(), sizes.tolist()))

    monkeypatch.setattr(mapping, "prefetch_ranges", note)
    monkeypatch.setattr(ArrayReader, "_decode", None)
    batch = dr.Sampler(dr.open(path), 1).get([11, 3, 4, 3])
    np.testing.assert_array_equal(batch["next_observation"], images[[12, 4, 5, 4]])

    (file,) = (path / "parts/0/observation").glob("c*")
    shard = file.read_bytes()
    entries = np.frombuffer(shard, "<i8", 40).reshape(20, 2)
    stretches = [entries[3:6], entries[11:13]]
    packets = [shard[own[0, 0] : own[-1].sum()] for own in stretches]
    assert asked[-4:] == [own.tobytes() for own in stretches] + packets


@pytest.mark.parametrize("cold", [False, True])
def test_the_python_calls_of_a_batch_do_not_grow_with_its_frames(path, monkeypatch, cold):
    monkeypatch.setattr(MissDetector, "is_cold", lambda self: cold)
    monkeypatch.setattr(MissDetector, "are_maps_warm", True)
    with dr.open(path, "a", codecs="lz4") as store:
        store.add_episode(np.zeros((200, 84, 84), np.uint8), np.arange(199))
    sampler = dr.Sampler(dr.open(path), 32, shape=dr.Transitions(frame_stack=4))
    sampler.sample()

    def count_calls(size):
        time.sleep(0.02)  # a batch looks for a new commit unless the last one has just done so
        with cProfile.Profile() as profile:
            sampler.sample(size)
        return pstats.Stats(profile).total_calls

    # The first batch of a size makes a plan, and the garbage collector may call other libraries' code in any.
    few, many = (min(count_calls(size) for _ in range(8)) for size in (2, 32))
    assert few == many
