"""Stores of every released format keep opening. Run this file with a folder's name to write the newest's fixtures."""

import gzip
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.storage.kinds import backend_for
from diskreplay.storage.manifest import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED_VERSIONS = [1, 2, 3]
KINDS = {"raw.zarr": {}, "compressed.zarr": {"compress": True}, "ring.zarr": {"capacity": 13}, "single.h5": {}}


def observe(numbers):
    numbers = np.asarray(numbers)
    pixels = (numbers[..., None, None] + np.arange(64).reshape(8, 8) // 16).astype(np.uint8)
    return {"pixels": pixels, "arm": (numbers.astype(np.float32) / 4, numbers % 2 == 0)}


def write(path, options):
    """How release 0.1 made the stores of version 1.

    Two demonstrations, two envs over several commits, then single steps that bring a new extra.
    """
    with dr.open(path, "a", **options) as store:
        first, second = np.arange(6), np.arange(10, 14)
        store.add_episode(observe(first), first[:-1], first[:-1] / 2, True, expert=True, info={"task": "öffnen"})
        store.add_episode(observe(second), second, second / 2, truncated=True, expert=True, info={"seed": 7})
        for step in range(6):
            now = np.array([20, 30]) + step
            store.add_batch(observe(now), now, now / 2, observe(now + 1), [step == 5, False])
            if step % 2:
                store.flush()
        store.update_attrs({"env": "counting"})
    with dr.open(path, "a") as store:
        for now in range(40, 44):
            store.add(observe(now), now, now / 2, observe(now + 1), truncated=now == 43, log_prob=-1.5)


def check(store, ring):
    spans = [(0, 5), (10, 14), (22 if ring else 20, 26), (31 if ring else 30, 36), (40, 44)]
    assert store.episodes["end"].tolist() == ["terminated", "truncated", "terminated", "cut", "truncated"]
    assert store.episodes["expert"].tolist() == [True, True, False, False, False]
    assert [store.episode_info(n) for n in range(3)] == [{"task": "öffnen"}, {"seed": 7}, {}]
    assert store.attrs == {"env": "counting"}
    for position, (start, stop) in enumerate(spans):
        episode, numbers = store.episode(position), np.arange(start, stop)
        np.testing.assert_equal(episode["observation"], observe(np.arange(start, stop + (position != 1))))
        assert episode["action"].tolist() == numbers.tolist() == (2 * episode["reward"]).tolist()
        assert (episode["log_prob"] == -1.5 * (position == 4)).all()
    batch = dr.Sampler(store, 500, seed=0).sample()
    assert set(batch["action"]) == {n for span in spans for n in range(*span)} - {13}
    np.testing.assert_equal(batch["next_observation"], observe(batch["action"] + 1))


def version_of(path):
    if path.is_dir():
        return json.loads((path / "zarr.json").read_text())["attributes"]["diskreplay"]["format_version"]
    with h5py.File(path) as file:
        return json.loads(file["manifest"][()])["format_version"]


def copy_of(version, name, folder):
    original, path = FIXTURES / f"v{version}" / name, folder / name
    if original.exists():
        (shutil.copytree if original.is_dir() else shutil.copy)(original, path)
    else:
        path.write_bytes(gzip.decompress(original.with_name(f"{name}.gz").read_bytes()))
    assert version_of(path) == version
    return path


def test_every_format_version_has_fixtures():
    assert list(range(1, FORMAT_VERSION + 1)) == RELEASED_VERSIONS
    assert all(any((FIXTURES / f"v{version}").iterdir()) for version in RELEASED_VERSIONS)


@pytest.mark.parametrize("name", KINDS)
def test_a_store_of_version_1_opens_whole_and_goes_on(tmp_path, name):
    path = copy_of(1, name, tmp_path)
    check(dr.open(path), "ring" in name)
    assert not dr.verify(path).problems
    with dr.open(path, "a") as store:
        known = dr.Sampler(store, 500, seed=0, fields=["id"]).sample()["id"]
        assert store.add(observe(50), 50, 25.0, observe(51)) not in known
    assert dr.open(path).episode(-1)["action"].tolist() == [50]
    assert version_of(path) == FORMAT_VERSION
    assert not dr.verify(path).problems


LOSSLESS = ("zstd", "lz4")
LOSSY = ("jpeg", "h264", "av1")


def images(numbers, codecs):
    """A picture for each number, under the name of each codec. Neighbouring numbers differ by 10 in brightness."""
    ramp = np.arange(64)[:, None, None] // 4 + np.zeros((64, 64, 3), int)
    return dict.fromkeys(codecs, (10 * np.asarray(numbers)[:, None, None, None] + ramp).astype(np.uint8))


def episode_of(numbers, codecs):
    """The arguments of `add_episode` for steps with these numbers, with text and two rewards a step."""
    numbers = np.asarray(numbers)
    observed = np.append(numbers, numbers[-1] + 1)
    return {
        "observation": images(observed, codecs) | {"number": observed},
        "action": numbers,
        "reward": np.stack([numbers / 2, -numbers], 1).astype(np.float32),
        "note": [f"Schritt {number} ✓" for number in numbers],
    }


def write_plain(path, codecs):
    with dr.open(path, "a", codecs={f"observation/{codec}": codec for codec in codecs} or None) as store:
        for numbers in (range(5), range(5, 10)):
            store.add_episode(**episode_of(numbers, codecs), terminated=True)


def write_edited(path, compact):
    with dr.open(path, "a", codecs={f"observation/{codec}": codec for codec in LOSSLESS}) as store:
        for first in range(0, 20, 5):
            numbers = np.arange(first, first + 5)
            store.add_episode(**episode_of(numbers, LOSSLESS), terminated=True, count=numbers, junk=numbers)
        store.set_info([0], success=True, task="öffnen")
        store.trim(2, 1, 4)
        store.mark_expert([3])
        store.delete(np.array([store.episode(n)["action"][0] in (0, 5) for n in range(4)]))
        store.restore(store.deleted["id"][:1])
        store.rename("count", "tally")
        store.drop("junk")
        store.derive("double", lambda batch: 2 * batch["action"], fields=["action"])
        store.update([1, 12], tally=[-1, -12])
        if compact:
            store.compact()


def write_edited_text(path):
    """How release 0.2 made captions.zarr."""
    write_plain(path, ())
    with dr.open(path, "a") as store:
        store.derive("caption", lambda batch: [f"Bild {action}" for action in batch["action"]], fields=["action"])
        store.update([1, 7], caption=["öffnen", ""])


def assert_decoded(codec, found, added):
    """Each lossy picture must be far nearer to its own original than to a neighbour's."""
    if codec in LOSSY:
        assert np.abs(found.astype(int) - added).mean(axis=(1, 2, 3)).max() < 3
    else:
        np.testing.assert_array_equal(found, added)


def check_steps(store, spans, codecs):
    """Compare each episode, and a batch, with what was added."""
    episodes = sorted((store.episode(n) for n in range(store.num_episodes)), key=lambda episode: episode["action"][0])
    assert [episode["action"].tolist() for episode in episodes] == [list(span) for span in spans]
    for episode, span in zip(episodes, spans, strict=True):
        expected = episode_of(span, codecs)
        assert episode["note"].tolist() == expected["note"]
        np.testing.assert_array_equal(episode["reward"], expected["reward"])
        for name, values in expected["observation"].items():
            assert_decoded(name, episode["observation"][name], values)
    batch = dr.Sampler(store, 200, seed=0).sample()
    assert set(batch["action"]) == {number for span in spans for number in span}
    for name, values in images(batch["action"] + 1, codecs).items():
        assert_decoded(name, batch["next_observation"][name], values)
    return batch


def check_goes_on(path, codecs):
    assert not dr.verify(path).problems
    with dr.open(path, "a") as store:
        store.add_episode(**episode_of([20, 21], codecs), terminated=True)
    assert dr.open(path).episode(-1)["action"].tolist() == [20, 21]
    assert not dr.verify(path).problems


def codecs_in(path):
    parts = backend_for(path).read().parts.values()
    return {array.codec.partition(":")[0] for part in parts for array in part.arrays.values()} - {"raw"}


@pytest.mark.parametrize(
    ("version", "name", "codecs"), [(2, "cameras.zarr", LOSSY), (2, "text.h5", ()), (3, "text.h5", ())]
)
def test_a_store_with_cameras_or_text_opens_whole_and_goes_on(tmp_path, version, name, codecs):
    if codecs:
        pytest.importorskip("av")
        pytest.importorskip("simplejpeg")
    path = copy_of(version, name, tmp_path)
    assert codecs_in(path) == set(codecs)
    check_steps(dr.open(path), [range(5), range(5, 10)], codecs)
    check_goes_on(path, codecs)


@pytest.mark.parametrize("name", ["edited.zarr", "compacted.zarr"])
def test_a_store_of_version_2_keeps_its_edits_and_goes_on(tmp_path, name):
    path = copy_of(2, name, tmp_path)
    assert codecs_in(path) == set(LOSSLESS)
    store = dr.open(path)
    check_edits(store)
    assert (1 in store.deleted["id"]) == (name == "edited.zarr")
    check_goes_on(path, LOSSLESS)


def check_edits(store):
    batch = check_steps(store, [range(5), range(11, 14), range(15, 20)], LOSSLESS)
    action = batch["action"]
    assert not {"count", "junk"} & batch.keys()
    np.testing.assert_array_equal(batch["tally"], np.where(np.isin(action, [1, 12]), -action, action))
    np.testing.assert_array_equal(batch["double"], 2 * action)
    np.testing.assert_array_equal(batch["expert"], action >= 15)
    np.testing.assert_array_equal(batch["terminated"], np.isin(action, [4, 19]))
    np.testing.assert_array_equal(batch["truncated"], action == 13)
    infos = {store.episode(n)["action"][0]: store.episode_info(n) for n in range(3)}
    assert infos == {0: {"success": True, "task": "öffnen"}, 11: {}, 15: {}}


def test_a_store_of_version_2_keeps_its_edited_text_and_goes_on(tmp_path):
    path = copy_of(2, "captions.zarr", tmp_path)
    batch = check_steps(dr.open(path), [range(5), range(5, 10)], ())
    updated = {1: "öffnen", 7: ""}
    assert batch["caption"].tolist() == [updated.get(action, f"Bild {action}") for action in batch["action"]]
    check_goes_on(path, ())


def write_tagged(path):
    """Only the tag holds the first episodes, and the last edit can be undone."""
    write_edited(path, compact=False)
    with dr.open(path, "a") as store:
        store.tag("edited")
        store.set_info([0], success=False)
        store.delete([1])
        store.compact()
        store.update_attrs({"cited": dr.open(path, at="edited").fingerprint()})
        store.trim(0, 0, 2)


def test_a_store_of_version_3_keeps_its_tag_and_its_history_and_goes_on(tmp_path):
    path = copy_of(3, "tagged.zarr", tmp_path)
    tagged = dr.open(path, at="edited")
    check_edits(tagged)
    with dr.open(path, "a") as store:
        assert tagged.fingerprint() == store.attrs["cited"]
        assert [entry["action"] for entry in store.history()][-4:] == ["set_info", "delete", "compact", "trim"]
        assert store.episodes["length"][0] == 2
        store.undo()
        assert store.episodes["length"][0] == 5
        store.revert("edited")
        check_edits(store)
    check_goes_on(path, LOSSLESS)


def write_and_die(path, **extras):
    """How releases 0.1 and 0.2 (with a text extra) made killed.zarr and killed.h5: in the middle of a commit."""
    store = dr.open(path, "a")
    for number in range(12):
        store.add(number, number, 1.0, number + 1, number == 4, **extras)
        if number == 7:
            store.flush()
    os.fsync = os.fdatasync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    store.flush()


@pytest.mark.parametrize("name", ["killed.zarr", "killed.h5"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_store_that_an_older_writer_died_in_opens_whole_and_goes_on(tmp_path, version, name):
    path = copy_of(version, name, tmp_path)
    assert dr.open(path).episodes["end"].tolist() == ["terminated", "cut"]
    with dr.open(path, "a") as store:
        store.add(8, 20, 1.0, 9, True)
    store = dr.open(path)
    actions = [store.episode(position)["action"].tolist() for position in range(store.num_episodes)]
    assert actions == [[0, 1, 2, 3, 4], [5, 6, 7], [20]]
    assert not dr.verify(path).problems


def write_version_3(folder):
    write_tagged(folder / "tagged.zarr")
    single = folder / "text.h5"
    write_plain(single, ())
    (folder / "text.h5.gz").write_bytes(gzip.compress(single.read_bytes(), mtime=0))  # it is mostly empty room
    single.unlink()


if __name__ == "__main__":
    write_version_3(Path(sys.argv[1]))
