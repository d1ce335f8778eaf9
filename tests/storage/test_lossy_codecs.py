import errno
import io
import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from footage import LOSSY, SHAPE, film, filmed, footage, numbers_in, pixels, stored_frames
from hypothesis import given, settings
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.storage import disk
from diskreplay.storage.zarr import shard
from diskreplay.store.view import handle_of

av = pytest.importorskip("av")
pytest.importorskip("simplejpeg")

OBSERVATION = ("observation",)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shard, "rows_for", lambda capacity: 7)


def codecs_of(view):
    return {name: field["codec"] for name, field in dr.describe(view)["fields"].items()}


def foreign_video(count, interval):
    """H.264 as another program makes it, with its own distance between key frames."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width, encoder.pix_fmt = *SHAPE[:2], "yuv420p"
    encoder.options = {"g": str(interval), "bf": "0", "sc_threshold": "0"}
    packets = []
    for number, image in enumerate(footage(0, count)):
        frame = av.VideoFrame.from_ndarray(image, "rgb24")
        frame.pts = number
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    return dr.Encoded.from_video("h264", packets, [packet.is_keyframe for packet in packets], SHAPE)


def episode_block(images, final=True):
    data = {OBSERVATION: images, ("action",): np.arange(len(images) - 1)}
    return dr.Block(data, np.array([len(images) - 1]), np.array([dr.End.TRUNCATED]), np.array([final]))


@pytest.mark.parametrize("codec", LOSSY)
def test_a_lossy_codec_takes_colour_images_and_leaves_the_rest_exact(path, codec, capfd):
    rng = np.random.default_rng(0)
    exact = {
        "depth": rng.integers(1 << 16, size=(6, 32, 32), dtype=np.uint16),
        "labels": rng.integers(9, size=(6, 32, 32), dtype=np.uint8),
        "grid": rng.integers(9, size=(6, 7, 7, 3), dtype=np.uint8),
    }
    odd = footage(0, 6, (33, 47, 3))
    cameras = {"wrist": footage(0, 6), "odd": odd, "transposed": odd.transpose(0, 3, 1, 2)}
    with dr.open(path, "a", codecs=codec) as store:
        store.add_episode(cameras | exact, np.arange(5))
    store = dr.open(path)
    found = store.episode(0)["observation"]
    for name, images in exact.items():
        np.testing.assert_array_equal(found[name], images, strict=True)
    for name, images in cameras.items():
        assert codecs_of(store)[f"observation/{name}"] == codec
        assert found[name].shape == images.shape
        assert 0 < np.abs(found[name].astype(int) - images).mean() < 6
    assert store.codecs == codec
    assert capfd.readouterr().err == ""


def test_codecs_go_by_field_and_a_named_field_may_be_grey(path):
    codecs = {"observation/grey": "h264:10", "observation/depth": "zstd", "*": "jpeg:50"}
    grey = footage(0, 4)[..., 0]
    with dr.open(path, "a", codecs=codecs) as store:
        store.add_episode({"grey": grey, "depth": grey.astype(np.uint16), "eye": footage(0, 4)}, np.arange(3))
    store = dr.open(path)
    assert list(codecs_of(store).values()) == ["h264:10", "zstd", "jpeg:50", "raw"]
    assert np.abs(store.episode(0)["observation"]["grey"].astype(int) - grey).mean() < 3


@pytest.mark.parametrize(
    ("codecs", "message"),
    [
        ("jpg", "no codec 'jpg'"),
        ("jpeg:0", "quality from 1 to 100"),
        ("h264:high", "CRF from 0 to 51"),
        ("lz4:3", "takes no option"),
        ({"observation": 90}, "where a codec's name belongs"),
    ],
)
def test_a_bad_setting_is_refused_before_a_store_is_made(path, codecs, message):
    with pytest.raises(dr.InvalidInput, match=message):
        dr.open(path, "a", codecs=codecs)
    assert not path.exists()


@pytest.mark.parametrize(("name", "message"), [("depth", "only uint8 images"), ("dpeth", "not a field")])
def test_a_codec_that_does_not_fit_its_field_refuses_the_add(path, name, message):
    with dr.open(path, "a", codecs={f"observation/{name}": "jpeg"}) as store:
        with pytest.raises(dr.InvalidInput, match=message):
            store.add_episode({"depth": np.zeros((3, 32, 32), np.uint16)}, np.arange(2))
        assert not store.fields


def test_an_hdf5_store_refuses_codecs_and_decodes_what_comes_encoded(tmp_path):
    with pytest.raises(dr.InvalidInput, match="convert"):
        dr.open(tmp_path / "store.h5", "a", codecs="jpeg")
    video = foreign_video(9, 4)
    with dr.open(tmp_path / "store.h5", "a") as store:
        store.add_block(episode_block(video))
        np.testing.assert_array_equal(pixels(store), np.asarray(video))


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
@pytest.mark.parametrize("envs", [1, 3])
def test_an_observation_has_one_value_however_commits_and_envs_cut_its_episode(path, small_shards, codec, envs):
    images = np.stack([footage(100 * env, 100 * env + 14) for env in range(envs)], axis=1)
    with dr.open(path, "a", codecs=codec) as store:
        for step in range(13):
            ends = np.full(envs, step == 12)
            store.add_batch(images[step], step + 100 * np.arange(envs), np.zeros(envs), images[step + 1], ends, False)
            if step in (0, 1, 4, 9):
                store.flush()
    store = dr.open(path)
    episodes = np.stack([store.episode(env)["observation"] for env in range(envs)])
    batch = dr.Sampler(store, 13 * envs, select=dr.Epochs()).sample()
    env, step = np.divmod(batch["action"], 100)
    np.testing.assert_array_equal(numbers_in(batch["observation"]), batch["action"])
    np.testing.assert_array_equal(batch["observation"], episodes[env, step])
    np.testing.assert_array_equal(batch["next_observation"], episodes[env, step + 1])


def test_a_commit_that_failed_is_written_again_with_the_same_shared_row(path, monkeypatch):
    images = footage(0, 7)
    with dr.open(path, "a", codecs="h264") as store:
        for step in range(6):
            store.add(images[step], step, 0.0, images[step + 1])
            with monkeypatch.context() as patch, pytest.raises(dr.StorageError):
                patch.setattr(disk, "sync_path", lambda path: (_ for _ in ()).throw(OSError(errno.ENOSPC, "full")))
                store.flush()
            store.flush()
    assert numbers_in(pixels(dr.open(path))).tolist() == list(range(7))


@pytest.fixture(scope="module")
def video():
    return foreign_video(40, 5)


@settings(max_examples=20)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 39), st.integers(2, 9)), min_size=1, max_size=3), min_size=1, max_size=3)
)
def test_any_rows_of_a_video_are_stored_without_being_encoded_again(tmp_path_factory, video, episodes):
    path = tmp_path_factory.mktemp("rows") / "store.zarr"
    chosen = [
        np.concatenate([np.arange(first, first + count).clip(max=39) for first, count in cuts]) for cuts in episodes
    ]
    with pytest.MonkeyPatch.context() as patch, dr.open(path, "a") as store:
        patch.setattr(shard, "rows_for", lambda capacity: 7)
        for rows in chosen:
            store.add_block(episode_block(video[rows]))
    store = dr.open(path)
    rows = np.concatenate(chosen)
    manifest = handle_of(store).rows.manifest
    (part,) = (part for part in manifest.parts.values() if part.visible)
    commit = handle_of(store).backend.stored_commit(manifest)
    stored = commit.read_encoded(part, "observation", part.rows(part.arrays["observation"]))
    assert stored.frames.tolist() == video[rows].frames.tolist()
    passed_on = np.concatenate([block.data["observation",] for block in store.blocks(encoded=True)])
    np.testing.assert_array_equal(np.asarray(passed_on), np.asarray(video[rows]))
    batch = dr.Sampler(store, 5, seed=0).sample()
    wanted = [chosen[episode][step] for episode, step in zip(batch["episode"], batch["step"], strict=True)]
    assert numbers_in(batch["observation"]).tolist() == wanted


def test_a_video_that_is_passed_on_takes_no_more_than_its_packets(path, video):
    with dr.open(path, "a") as store:
        store.add_block(episode_block(np.concatenate([video, video[-1:]]), final=False))
    (file,) = path.glob("parts/*/observation/c.*")
    assert file.stat().st_size <= 2048 * 16 + video.nbytes + 13 * 41


def before_the_scan(file):
    return file.replace(b"\xff\xda", b"\x12\x34\x56\xff\xda")


CAMERA_QUIRKS = {
    "stray bytes before the end": lambda file: file[:-2] + b"\x12\x34" * 8 + file[-2:],
    "stray bytes in the header": before_the_scan,
    "padding after the end": lambda file: before_the_scan(file) + bytes(50),
    "zeros for the scan's parameters": lambda file: file.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\0\0\0"),
}


@pytest.mark.parametrize("quirk", CAMERA_QUIRKS)
@pytest.mark.parametrize("image_size", [None, (16, 24)])
def test_a_jpeg_as_a_camera_writes_it_gives_the_pixels_of_a_clean_one(path, quirk, image_size):
    ((clean,),) = dr.Encoded.from_pixels("jpeg", footage(0, 1)).frames
    odd = CAMERA_QUIRKS[quirk](clean)
    assert odd != clean
    with dr.open(path, "a") as store:
        store.add_block(episode_block(dr.Encoded.from_jpegs([odd, clean], SHAPE)))
    batch = dr.Sampler(dr.open(path), 1, image_size=image_size).sample()
    np.testing.assert_array_equal(batch["observation"], batch["next_observation"])


@pytest.mark.parametrize("quirk", [bytes, before_the_scan])
def test_a_truncated_jpeg_is_never_filled_in(quirk):
    ((clean,),) = dr.Encoded.from_pixels("jpeg", footage(0, 1)).frames
    with pytest.raises(ValueError, match="image 0"):
        np.asarray(dr.Encoded.from_jpegs([quirk(clean)[:-40]], SHAPE))


@pytest.mark.parametrize("bgr", [False, True])
def test_jpeg_files_are_kept_and_decode_to_what_pillow_gives(path, bgr):
    pillow = pytest.importorskip("PIL.Image")
    files = [io.BytesIO() for _ in range(4)]
    for file, image in zip(files, footage(0, 4), strict=True):
        pillow.fromarray(image).save(file, "JPEG")
    with dr.open(path, "a") as store:
        store.add_block(episode_block(dr.Encoded.from_jpegs([file.getvalue() for file in files], SHAPE, bgr)))
        assert stored_frames(store) == [(file.getvalue(),) for file in files]
        expected = np.stack([pillow.open(file) for file in files])
        np.testing.assert_array_equal(pixels(store), expected[..., :: -1 if bgr else 1])
    with pytest.raises(ValueError, match="image 1 is not a JPEG file of 32 x 48"):
        dr.Encoded.from_jpegs([files[0].getvalue(), b"\x89PNG"], SHAPE)


def test_key_frames_that_are_far_apart_are_refused():
    with pytest.raises(ValueError, match="more than 32 frames apart"):
        foreign_video(40, 250)


def test_pixels_that_follow_encoded_rows_stay_exact(path, video):
    with dr.open(path, "a") as store:
        for _ in range(2):
            store.add_block(episode_block(video[:5]))
            film(store, 100, 105)
    with dr.open(path, "a") as store:
        film(store, 100, 105)
        store.add_block(episode_block(video[:5]))
    store = dr.open(path)
    assert len(list(path.glob("parts/[0-9]*"))) == 2
    kinds = [type(block.data[OBSERVATION]) for block in store.blocks(encoded=True)]
    assert kinds == [dr.Encoded, np.ndarray, dr.Encoded, np.ndarray, dr.Encoded]
    for position in (1, 3, 4):
        np.testing.assert_array_equal(store.episode(position)["observation"], footage(100, 105))


def test_an_episode_goes_on_over_encoded_blocks_with_an_extra_that_began_late(path, tmp_path):
    images = footage(0, 12)
    with dr.open(path, "a", codecs="h264") as store:
        for step in range(11):
            store.add(images[step], step, 0.0, images[step + 1], step == 10, hint=images[step] if step > 6 else None)
    source = dr.open(path)
    blocks = list(source.blocks(max_bytes=1000, encoded=True))
    assert len(blocks) > 2
    with dr.open(tmp_path / "copy.zarr", "a") as copy:
        for block in blocks:
            copy.add_block(block)
        assert copy.num_episodes == 1
        np.testing.assert_equal(copy.episode(0), source.episode(0))
        assert not copy.episode(0)["hint"][:7].any()


def test_encoded_blocks_are_undone_with_their_transaction(path, video):
    with dr.open(path, "a") as store:
        store.add_block(episode_block(video[:4]))
        with pytest.raises(KeyboardInterrupt), store.transaction():
            store.add_block(replace(episode_block(video[10:20]), ends=np.array([dr.End.OPEN])))
            assert len(store) == 12
            raise KeyboardInterrupt
        store.add_block(episode_block(video[19:23]))
    assert numbers_in(pixels(dr.open(path))).tolist() == [0, 1, 2, 3, 19, 20, 21, 22]


def test_a_ring_with_two_writers_frees_its_shards_and_keeps_every_frame_in_place(path, small_shards):
    with dr.open(path, "a", codecs="h264", capacity=20) as one, dr.open(path, "a") as other:
        sampler = dr.Sampler(one, 16, seed=0)
        for turn in range(12):
            writer = (one, other)[turn % 2]
            film(writer, 10 * turn, 10 * turn + 10)
            writer.flush()
            batch = sampler.sample()
            np.testing.assert_array_equal(numbers_in(batch["observation"]), batch["action"])
            np.testing.assert_array_equal(numbers_in(batch["next_observation"]), batch["action"] + 1)
    assert len(list(path.glob("parts/*/observation/c.*"))) <= 8


def test_a_killed_writer_loses_no_frame_that_it_flushed(path):
    program = f"""
import os, signal, diskreplay as dr
from footage import film
store = dr.open({str(path)!r}, "a", codecs="h264")
film(store, 0, 9)
store.flush()
with store.transaction():
    film(store, 50, 60)
    store.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == -signal.SIGKILL
    with dr.open(path, "a") as store:
        film(store, 9, 14)
    assert numbers_in(pixels(dr.open(path))).tolist() == list(range(14))


@pytest.mark.parametrize("codec", ["jpeg", "h264", "zstd", "lz4"])
def test_a_damaged_packet_names_its_episode_and_spares_the_others(path, codec):
    filmed(path, codec).close()
    (file,) = path.glob("parts/*/observation/c.*")
    content = bytearray(file.read_bytes())
    content[np.frombuffer(content, "<u8", 1, 16 * 11).item() + 20] ^= 1
    file.write_bytes(content)
    store = dr.open(path)
    for read in (lambda: store.episode(1), lambda: pixels(store), dr.Sampler(store, 24, select=dr.Epochs()).sample):
        with pytest.raises(dr.CorruptStore, match=r"c\.0\.0\.0\.0 has an image .* episode with id 1\. Restore"):
            read()
    assert numbers_in(pixels(store.select([0, 2]))).tolist() == [*range(9), *range(15, 27)]


def test_no_damage_to_an_index_gives_a_neighbours_frame(path, small_shards):
    store = filmed(path, "h264", lengths=[15])
    file, other = sorted(path.glob("parts/*/observation/c.*"))[:2]
    sound = file.read_bytes()
    entries = np.frombuffer(sound, "<u8", 14).reshape(7, 2)
    damaged = [np.roll(entries, shift, 0).tobytes() + sound[112:] for shift in (1, 2, -2)] + [other.read_bytes()]
    for row in range(7):
        flipped = entries.copy()
        flipped[row, 1] ^= np.uint64(1)
        damaged.append(flipped.tobytes() + sound[112:])
    sampler = dr.Sampler(store, 1, fields=["observation"])
    for content in damaged:
        file.write_bytes(content)
        failures = 0
        for step in range(7):
            try:
                assert numbers_in(sampler.get([step])["observation"]) == step
            except dr.CorruptStore:
                failures += 1
        assert failures


@pytest.mark.parametrize("codec", LOSSY)
def test_a_frame_that_was_damaged_before_it_came_is_an_error_too(path, codec):
    rows = dr.Encoded.from_pixels(codec, footage(0, 6))
    rows.frames[3] = (*rows.frames[3][:-1], rows.frames[3][-1][:9])
    with dr.open(path, "a") as store:
        store.add_block(episode_block(rows))
        with pytest.raises(dr.CorruptStore, match="episode with id 0"):
            store.episode(0)


def test_takes_and_edits_leave_the_frames_as_they_are(path):
    with dr.open(path, "a", codecs={"observation/cam0": "h264"}) as store:
        for first in (0, 100, 200):
            with store.record() as take:
                for number in range(first, first + 7):
                    take.add({"cam0": footage(number, number + 1)[0]}, number)
                    if number % 3 == 0:
                        store.flush()
                if first == 100:
                    take.discard()
        before = stored_frames(store)
        store.trim(0, 1, 5)
        store.rename("observation/cam0", "observation/wrist")
        store.mark_expert([1])
        (at_the_cut,) = set(stored_frames(store)) - set(before)  # its key frame is trimmed away
        assert sorted(stored_frames(store)) == sorted([at_the_cut, *before[2:6], *before[8:]])
    with dr.open(path, "a") as store:
        store.add_episode({"wrist": footage(300, 303)}, [300, 301], expert=True)
        store.flush()
        assert len(stored_frames(store)) == 5 + 8 + 3
    assert not dr.verify(path).problems


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_images_that_are_encoded_and_decoded_on_several_threads_keep_their_places(path, monkeypatch, codec):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    with dr.open(path, "a", codecs=codec) as store:
        film(store, 0, 50, shape=(48, 64, 3))
    assert numbers_in(dr.open(path).episode(0)["observation"]).tolist() == list(range(50))
