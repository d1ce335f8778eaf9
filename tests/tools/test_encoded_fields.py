"""Merge, convert and resample on JPEG and video fields."""

import numpy as np
import pytest
from editing_model import run
from footage import film, filmed, footage, numbers_in, pixels, stored_frames

import diskreplay as dr
from diskreplay.store.write import hardlink
from diskreplay.tools import merge as merging
from diskreplay.tools.resample import resampling

pytest.importorskip("av")
pytest.importorskip("simplejpeg")


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Two envs over several commits, so that runs cut groups of frames, and then an episode with no final image."""
    path = tmp_path_factory.mktemp("video") / "video.zarr"
    images = np.stack([footage(0, 14), footage(100, 114)], axis=1)
    with dr.open(path, "a", codecs="h264:20") as store:
        for step in range(13):
            store.add_batch(images[step], [step, 100 + step], [1.0, 1.0], images[step + 1], [step == 12] * 2, False)
            if step % 5 == 2:
                store.flush()
        store.add_episode(footage(200, 207), np.arange(200, 207), np.ones(7))
    return dr.open(path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (merging, resampling):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1000)


def codec_of(path, name="observation"):
    return dr.describe(path)["fields"][name]["codec"]


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"compress": False}, {"codecs": "h264"}])
def test_convert_passes_frames_on(video, out, small_blocks, options):
    dr.convert(video, out, **options)
    assert stored_frames(dr.open(out)) == stored_frames(video)
    assert dr.open(out).num_episodes == 3
    assert not dr.verify(out).problems


@pytest.mark.parametrize("links", [False, True])
def test_merge_keeps_each_sources_bytes_and_makes_nothing_lossy(video, tmp_path, out, monkeypatch, links):
    monkeypatch.setattr(hardlink, "LEAST_BYTES", 0 if links else 1 << 40)
    jpeg = filmed(tmp_path / "jpeg.zarr", "jpeg", first=300)
    raw = filmed(tmp_path / "raw.zarr", None, first=400)
    for source in raw, jpeg:
        with dr.open(source.path, "a") as store:
            store.derive("reward", lambda batch: np.zeros(len(batch["id"]), video.fields["reward",].dtype), ["id"])
            store.compact()  # so that it can still be linked
        source.refresh()
    dr.merge([video, raw, jpeg, video.select([1])], out)
    merged = dr.open(out)
    assert stored_frames(merged.select([0, 1, 2, 6, 7, 8])) == stored_frames(video) + stored_frames(jpeg)
    assert stored_frames(merged.select([9])) == stored_frames(video.select([1]))
    np.testing.assert_array_equal(pixels(merged.select([3, 4, 5])), footage(400, 427))
    assert not dr.verify(out).problems

    batch = dr.Sampler(merged, 64, seed=0, fields=["observation", "action"]).sample()
    np.testing.assert_array_equal(numbers_in(batch["observation"]), batch["action"])
    with dr.open(out, "a") as store:
        assert store.codecs == "h264:20"
        film(store, 500, 504)
        assert len(stored_frames(store.select([10]))) == 4


@pytest.mark.parametrize("every", [1, 2, 3, 7])
def test_resample_skips_frames_without_encoding_any_again(video, out, small_blocks, every):
    dr.resample(video, out, every=every, drop=[0])
    result = dr.open(out)
    assert set(stored_frames(result)) <= set(stored_frames(video))
    np.testing.assert_array_equal(
        result.episode(0)["observation"], video.episode(1)["observation"][[*range(0, 13, every), 13]]
    )
    np.testing.assert_array_equal(result.episode(1)["observation"], video.episode(2)["observation"][::every])


@pytest.mark.parametrize(
    ("name", "options", "codec"),
    [("out.zarr", {"codecs": "raw"}, "raw"), ("out.zarr", {"codecs": "zstd"}, "zstd"), ("out.h5", {}, "raw")],
)
def test_a_lossless_codec_or_an_hdf5_store_gets_the_decoded_pixels(video, tmp_path, name, options, codec):
    dr.convert(video, tmp_path / name, **options)
    assert codec_of(tmp_path / name) == codec
    np.testing.assert_array_equal(pixels(dr.open(tmp_path / name)), pixels(video))


def test_a_cast_gets_the_decoded_pixels(video, out):
    dr.resample(video, out, dtypes={"observation": "float32"})
    np.testing.assert_array_equal(pixels(dr.open(out)), pixels(video).astype(np.float32), strict=True)


def test_the_commands_take_codecs_by_field_and_resize(tmp_path, out):
    depth = footage(0, 6)[..., 0].astype(np.uint16) * 200
    with dr.open(tmp_path / "raw.zarr", "a") as store:
        store.add_episode({"eye": footage(0, 6), "depth": depth}, np.arange(5))
    run("convert", tmp_path / "raw.zarr", out, "--codec", "jpeg:80", "--codec", "observation/depth=zstd")
    assert "jpeg:80" in run("info", out)
    np.testing.assert_array_equal(pixels(dr.open(out), "observation/depth"), depth)

    assert "encoded again as jpeg:80" in run("resample", out, "-o", tmp_path / "small.zarr", "--image-size", "16x24")
    small = dr.open(tmp_path / "small.zarr").episode(0)["observation"]
    assert numbers_in(small["eye"]).tolist() == list(range(6))
    np.testing.assert_array_equal(small["depth"], depth[:, 1::2, 1::2])
    assert codec_of(tmp_path / "small.zarr", "observation/depth") == "zstd"

    run("resample", out, "-o", tmp_path / "one.zarr", "--image-size", "observation/depth=8x8")
    assert stored_frames(dr.open(tmp_path / "one.zarr"), "observation/eye") == stored_frames(
        dr.open(out), "observation/eye"
    )


def test_resizing_video_that_nobody_chose_a_codec_for_keeps_the_result_exact(video, tmp_path, out):
    with dr.open(tmp_path / "imported.zarr", "a") as imported:
        for block in video.blocks(encoded=True):
            imported.add_block(block)
    (written,) = dr.resample(tmp_path / "imported.zarr", out, image_size=(12, 16))
    assert "is now exact" in written.notes[0]
    expected = dr.Sampler(video.select([0]), 13, select=dr.Epochs(), image_size=(12, 16)).sample()
    np.testing.assert_array_equal(dr.open(out).episode(0)["observation"][expected["step"]], expected["observation"])


@pytest.mark.parametrize(
    ("name", "codecs", "message"),
    [
        ("out.h5", "jpeg", "HDF5"),
        ("out.zarr", {"eye": "jpeg"}, "no field 'eye'"),
        ("out.zarr", {"action": "av1"}, "uint8"),
    ],
)
def test_codecs_that_cannot_be_used_are_refused_before_anything_is_written(video, tmp_path, name, codecs, message):
    with pytest.raises(ValueError, match=message):
        dr.convert(video, tmp_path / name, codecs=codecs)
    assert not list(tmp_path.iterdir())


def test_copy_sends_the_frames_as_they_are(video, out):
    dr.copy(video.path, out)
    assert stored_frames(dr.open(out)) == stored_frames(video)
    assert not dr.verify(out).problems
