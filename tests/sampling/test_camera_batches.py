import multiprocessing
import pickle
import threading

import numpy as np
import pytest
from footage import LOSSY, SHAPE, film, filmed, footage, numbers_in, pixels

import diskreplay as dr
from diskreplay.sampling.sampler import stream_of
from diskreplay.storage.codecs.video import H264

pytest.importorskip("av")
pytest.importorskip("simplejpeg")
pillow = pytest.importorskip("PIL.Image")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return filmed(tmp_path_factory.mktemp("video") / "store.zarr", "h264")


@pytest.fixture
def decoded(monkeypatch):
    """The frames that reach the H.264 decoder, each with the thread that decodes it."""
    frames_seen, decode = [], H264.decode
    leftovers = set(threading.enumerate()) - {threading.current_thread()}  # they may be decoding for earlier tests

    def noting(codec, frames, *others):
        if threading.current_thread() not in leftovers:
            frames_seen.extend((frame, threading.current_thread()) for frame in frames)
        decode(codec, frames, *others)

    monkeypatch.setattr(H264, "decode", noting)
    return frames_seen


def by_pillow(images, size):
    return np.stack([pillow.fromarray(image).resize(size[::-1], pillow.BILINEAR) for image in images])


@pytest.mark.parametrize("image_size", [None, (12, 20)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"select": dr.Prioritized(), "prefetch": 2},
        {"select": dr.Epochs(), "shape": dr.Transitions(n_step=3, frame_stack=3), "prefetch": 1},
        {"shape": dr.Windows(4, pad_before=2, pad_after=2, rows={"observation": [0, 3]}), "prefetch": 1},
        {"shape": dr.Episodes(), "prefetch": 1},
    ],
)
def test_every_sampler_gives_from_video_what_it_gives_from_the_same_pixels(video, path, options, image_size):
    with dr.open(path, "a") as raw:
        for block in video.blocks():
            raw.add_block(block)
    ours, theirs = (dr.Sampler(store, 3, seed=1, image_size=image_size, **options) for store in (video, dr.open(path)))
    for _ in range(4):
        batch, expected = ours.sample(), theirs.sample()
        for name in {"observation", "next_observation"} & set(batch) if image_size else ():
            assert batch[name].shape[-3:] == (*image_size, 3)
            np.testing.assert_array_equal(numbers_in(batch.pop(name)), numbers_in(expected.pop(name)))
        np.testing.assert_equal(batch, expected)


def test_a_batch_decodes_only_the_frames_it_needs_and_each_once(video, decoded):
    sampler = dr.Sampler(video, 1, shape=dr.Transitions(frame_stack=2))
    sampler.get([1, 2, 2, 1])
    assert len(decoded) == len({frame for frame, _ in decoded}) == 4
    decoded.clear()
    dr.Sampler(video, 1, fields=["observation"]).get([2])
    dr.Sampler(video, 8, fields=["action"]).sample()
    assert len(decoded) == 1


def test_with_prefetch_the_next_batch_is_decoded_before_it_is_asked_for(video, decoded):
    sampler = dr.Sampler(video, 4, seed=0, prefetch=1)
    sampler.sample()
    (future,) = stream_of(sampler).sources.readers[0].ahead.started.values()
    future.result()
    decoded.clear()
    batch = sampler.sample()
    assert threading.current_thread() not in {thread for _, thread in decoded}
    np.testing.assert_array_equal(numbers_in(batch["observation"]), batch["action"])


@pytest.mark.parametrize("codec", ["raw", "zstd", "h264"])
def test_prefetched_and_resized_batches_follow_a_ring_with_staged_steps(path, codec):
    with dr.open(path, "a", codecs=codec, capacity=12) as store:
        film(store, 0, 6)
        sampler = dr.Sampler(store, 6, seed=0, prefetch=2, image_size=(15, 16))
        for turn in range(1, 8):
            film(store, 6 * turn, 6 * turn + 6)
            for _ in range(2):
                batch = sampler.sample()
                np.testing.assert_array_equal(numbers_in(batch["observation"]), batch["action"])
                np.testing.assert_array_equal(numbers_in(batch["next_observation"]), batch["action"] + 1)
                if turn % 2:
                    store.flush()
        assert len(stream_of(sampler).sources.readers[0].ahead.started) <= 2


@pytest.mark.parametrize("size", [(12, 20), (31, 7), (64, 50)])
@pytest.mark.parametrize("codec", ["raw", "lz4", *LOSSY])
def test_resized_images_are_what_pillow_makes_of_the_stored_ones(path, codec, size):
    store = filmed(path, codec, lengths=[4])
    found = dr.Sampler(store, 1, image_size=size).get([0, 1, 2, 1])["observation"]
    errors = np.abs(found.astype(int) - by_pillow(pixels(store)[[0, 1, 2, 1]], size))
    assert errors.mean() < 4 if codec in LOSSY else errors.max() <= 1


def test_one_size_takes_every_kind_of_image_and_never_blends_depth(path):
    images = footage(0, 3)
    depth = np.where(images[..., 0] > 128, 60_000, 100).astype(np.uint16)
    others = {"points": np.ones((3, 100, 20), np.float32), "grid": np.ones((3, 7, 7, 3), np.uint8)}
    mask = np.where(images[..., 1] % 2, 10, 0).astype(np.uint8)
    images[..., 0] += 2 * np.arange(images.shape[2], dtype=np.uint8)
    cameras = {"first": images.transpose(0, 3, 1, 2), "grey": images[..., 0], "floats": images / 255, "depth": depth}
    cameras["mask"] = mask
    with dr.open(path, "a") as store:
        store.add_episode(cameras | others, np.arange(2))
        found = dr.Sampler(store, 1, image_size=(10, 14)).get([0, 1])["observation"]
        by_field = {"observation": (10, 14), "observation/depth": (5, 6), "observation/points": (50, 20)}
        shapes = dr.Sampler(store, 1, image_size=by_field).sample()["observation"]
    expected = by_pillow(images[:2], (10, 14))
    np.testing.assert_allclose(found["first"].transpose(0, 2, 3, 1), expected, atol=1)
    np.testing.assert_allclose(found["grey"], expected[..., 0], atol=1)
    np.testing.assert_allclose(found["floats"] * 255, expected, atol=1.01)
    assert found["depth"].shape == (2, 10, 14) and set(found["depth"].flat) == {100, 60_000}
    assert set(found["mask"].flat) == {0, 10}
    assert all(found[name].shape[1:] == rows.shape[1:] for name, rows in others.items())
    assert [shapes[name].shape[1:] for name in ("grey", "depth", "points")] == [(10, 14), (5, 6), (50, 20)]


def test_cameras_of_different_sizes_mix_once_they_are_resized(video, path):
    with dr.open(path, "a", codecs="jpeg") as large:
        film(large, 100, 105, shape=(60, 80, 3))
    batch = dr.Sampler(dr.Mix([(video, 1), (dr.open(path), 1)]), 8, image_size=SHAPE[:2], seed=0).sample()
    assert batch["observation"].shape == (8, *SHAPE) and set(batch["source"]) == {0, 1}
    np.testing.assert_array_equal(numbers_in(batch["observation"]), batch["action"])


@pytest.mark.parametrize(
    ("image_size", "message"),
    [
        (224, "height, width"),
        ((0, 8), "height, width"),
        ({"action": (8, 8)}, "no image"),
        ({"eye": (8, 8)}, "no field"),
    ],
)
def test_a_bad_image_size_is_refused_at_once(video, image_size, message):
    with pytest.raises(ValueError, match=message):
        dr.Sampler(video, 4, image_size=image_size)


@pytest.mark.parametrize("codec", LOSSY)
def test_a_sampler_that_has_decoded_goes_on_in_a_forked_child_and_in_a_pickle(path, codec):
    sampler = dr.Sampler(filmed(path, codec), 8, prefetch=2, select=dr.Epochs(), image_size=(12, 16))

    def check(sampler):
        for _ in range(3):
            batch = sampler.sample()
            assert batch["observation"].shape[1:] == (12, 16, 3)
            np.testing.assert_array_equal(numbers_in(batch["observation"]), batch["action"])

    check(sampler)
    child = multiprocessing.get_context("fork").Process(target=check, args=(sampler,), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    check(pickle.loads(pickle.dumps(sampler)))


@pytest.mark.slow
def test_dataloader_workers_decode_an_epoch_between_them(video):
    torch = pytest.importorskip("torch")
    from diskreplay.integrations.torch import SamplerDataset

    sampler = dr.Sampler(video, 4, select=dr.Epochs(), prefetch=1, image_size=(12, 16))
    sampler.get([0])
    batches = list(torch.utils.data.DataLoader(SamplerDataset(sampler), batch_size=None, num_workers=2))
    numbers = np.concatenate([numbers_in(batch["observation"]) for batch in batches])
    assert sorted(numbers) == [number for number in range(26) if number not in (8, 14)]


def test_edited_and_derived_images_are_resized_too(path):
    with dr.open(path, "a", codecs="jpeg") as store:
        ids = film(store, 0, 6, hint=footage(100, 105))
        store.update(ids[:1], hint=footage(200, 201))
        store.derive("copy", lambda batch: batch["observation"], fields=["observation"])
        batch = dr.Sampler(store, 5, select=dr.Epochs(), image_size=(12, 16), prefetch=1).sample()
    assert batch["hint"].shape == batch["copy"].shape == (5, 12, 16, 3)
    np.testing.assert_array_equal(numbers_in(batch["copy"]), batch["step"])
    np.testing.assert_array_equal(numbers_in(batch["hint"]), np.array([200, 101, 102, 103, 104])[batch["step"]])
