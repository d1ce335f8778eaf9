import shutil
from dataclasses import replace

import numpy as np
import pytest
from conftest import KINDS
from editing_model import by_segment, contents, episode, one_kind_is_quick, read, write

import diskreplay as dr
from diskreplay.tree import flatten

FIRST = [
    episode(1, 4, "truncated", expert=True, info={"task": "lift"}),
    episode(2, 1),
    episode(3, 5, "cut", final=False, info={"score": 0.5}),
]
SECOND = [episode(4, 2, info={"task": "push"}), replace(episode(5, 3, "truncated"), terminated=[False, True, False])]


@pytest.fixture
def out(tmp_path, kind):
    return tmp_path / f"out{kind.suffix}"


def add(store, *, observation=None, action=None, **more):
    store.add_episode(
        observation=np.zeros((3, 2), np.float32) if observation is None else observation,
        action=np.zeros(2, np.float32) if action is None else action,
        **more,
    )
    store.flush()
    return store


def test_episodes_ends_marks_and_info_are_kept(make_store, out):
    first, second = write(make_store("a"), FIRST), write(make_store("b"), SECOND)
    written = dr.merge([first.path, second], out)
    assert read(out) == by_segment(FIRST + SECOND)
    assert (written.steps, written.episodes, written.expert_steps) == (15, 5, 4)


@pytest.mark.parametrize("also_listed", [True, False])
@one_kind_is_quick
def test_an_input_is_marked_as_expert_and_added_once(make_store, out, also_listed):
    first, second = write(make_store("a"), FIRST), write(make_store("b"), SECOND)
    dr.merge([first, second][: 1 + also_listed], out, expert=[str(second.path)])
    assert read(out) == by_segment(FIRST + [replace(each, expert=True) for each in SECOND])


def test_a_missing_reward_is_refused_and_both_ways_on_work(make_store, out, tmp_path):
    paid, unpaid = make_store("paid"), dr.open(tmp_path / "unpaid.zarr", "a")
    add(paid, reward=np.ones(2, np.float32))
    add(unpaid)
    with pytest.raises(dr.InvalidInput, match=r"(?s)reward is in \S*paid\S* but not in .*derive.*--drop-field"):
        dr.merge([unpaid, paid], out)
    assert not out.exists()

    dr.resample(paid, tmp_path / "without.zarr", drop_fields=["reward"])
    dr.merge([unpaid, tmp_path / "without.zarr"], tmp_path / "neither.zarr")
    assert ("reward",) not in dr.open(tmp_path / "neither.zarr").fields
    unpaid.derive("reward", lambda batch: np.full(len(batch["id"]), 3, np.float32), ["id"])
    dr.merge([unpaid, paid], out)
    unpaid.close()
    with dr.open(out) as merged:
        assert merged.episodes["return"].tolist() == [6, 2]


def test_a_subset_has_its_own_rows_when_sampled_merged_and_exported(make_store, out, tmp_path):
    store = make_store()
    for start in (0, 10, 20):
        store.add_episode(observation=start + np.arange(3.0), action=np.zeros(2), reward=np.ones(2), truncated=True)
    third = store.select([2])
    dr.merge([third], out)
    dr.export(third, tmp_path / "third.npz")
    dr.merge([tmp_path / "third.npz"], tmp_path / "again.zarr")
    with dr.open(out) as merged, dr.open(tmp_path / "again.zarr") as again:
        for view in (third, merged, again):
            assert view.num_episodes == 1
            assert view.episode(0)["observation"].tolist() == [20, 21, 22]
            batch = dr.Sampler(view, batch_size=1, shape=dr.Windows(3, pad_before=1)).sample()
            assert batch["observation"].tolist() == [[20, 20, 21]]
            assert batch["mask"].tolist() == [[False, True, True]]


@one_kind_is_quick
def test_a_dataset_file_merges_with_a_store(make_store, out, tmp_path):
    state = np.array([[9000.0], [9001.0]])
    np.savez(tmp_path / "d.npz", state=state, action=-state[:, 0], reward=[9.0, 10], next_state=state + 1, done=[0, 1])
    written = dr.merge([write(make_store(), SECOND)], out, expert=[tmp_path / "d.npz"])
    assert read(out) == [episode(9, 2, expert=True, info={"source_file": "d.npz"}), *SECOND]
    assert any("observation is float32" in note and "stored as float64" in note for note in written.notes)


def test_files_get_the_labels_that_an_import_gives_them(tmp_path):
    (folder := tmp_path / "cube").mkdir()
    files = folder / "cube-train.npz", folder / "cube-val.npz", tmp_path / "more.npz"
    for number, file in enumerate(files):
        np.savez(file, obs=np.full((3, 1), float(number)), action=[0, 1], done=[0, 1])
    dr.merge([folder, files[-1]], tmp_path / "merged.zarr")
    dr.import_data([folder, files[-1]], tmp_path / "imported.zarr")
    for name in "merged.zarr", "imported.zarr":
        episodes = dr.open(tmp_path / name).episodes
        assert episodes["source_file"].tolist() == [file.name for file in files]
        assert episodes["split"].tolist() == ["train", "val", None]


@one_kind_is_quick
def test_a_folder_whose_later_files_have_wider_floats_is_rounded_only_when_asked(out, tmp_path):
    (folder := tmp_path / "episodes").mkdir()
    for dtype in "float32", "float64":
        np.savez(folder / f"{dtype}.npz", obs=np.full((3, 1), 0.1, dtype), action=[0, 1], done=[0, 1])
    with pytest.raises(dr.InvalidInput, match="--dtype observation="):
        dr.merge([folder], out)
    dr.merge([folder], out, dtypes={"observation": "float64"})
    assert dr.open(out).episode(1)["observation"].tolist() == [[0.1]] * 3


@one_kind_is_quick
def test_a_file_that_needs_options_is_sent_to_import(out, tmp_path):
    np.savez(tmp_path / "odd.npz", alpha=np.zeros((4, 2)), beta=np.zeros(4))
    with pytest.raises(dr.InvalidInput, match=r"(?s)odd\.npz.*--map.*import it, then merge"):
        dr.merge([tmp_path / "odd.npz"], out)


def test_following_the_advice_joins_cameras_of_other_names_and_sizes(tmp_path):
    ours, theirs, resized, merged = (tmp_path / f"{name}.zarr" for name in ("ours", "theirs", "resized", "merged"))
    with dr.open(theirs, "a") as store:
        add(store, observation={"top": np.zeros((3, 16, 16, 3), np.uint8)})
    with dr.open(ours, "a") as store:
        add(store, observation={"cam0": np.zeros((3, 32, 32, 3), np.uint8)})
        with pytest.raises(dr.InvalidInput, match="--rename OLD=NEW") as error:
            dr.merge([ours, theirs], merged)
        assert "--image-size" not in str(error.value)
        store.rename("observation/cam0", "observation/top")

    with pytest.raises(dr.InvalidInput, match="--image-size FIELD=HxW") as error:
        dr.merge([ours, theirs], merged)
    assert "--drop-field" not in str(error.value)
    dr.resample(ours, resized, image_size={"observation/top": (16, 16)})
    assert dr.merge([resized, theirs], merged).episodes == 2


@one_kind_is_quick
def test_every_conflict_is_named_before_anything_is_written(make_store, out, tmp_path):
    first = add(make_store("a"), cost=np.zeros(2), info={"task": "lift", "speed": 1})
    second = add(
        make_store("b"),
        observation=np.zeros((3, 5), np.float32),
        action=np.zeros(2, np.int64),
        cost={"left": np.zeros(2)},
        speed=np.zeros(2),
        info={"task": 3},
    )
    before = contents(tmp_path)
    with pytest.raises(dr.InvalidInput) as error:
        dr.merge([first, second], out, progress=lambda *_: pytest.fail("writing began"))
    for conflict in (
        f"observation has shape (2,) in {first.path} but (5,) in {second.path}",
        "--dtype action=DTYPE",
        "nested differently from cost/left",
        "episode info task is text",
        "speed is episode info",
    ):
        assert conflict in str(error.value)
    assert contents(tmp_path) == before


@one_kind_is_quick
def test_a_missing_part_of_the_observation_is_a_conflict(make_store, out):
    first = add(make_store("a"), observation={"arm": np.zeros(3), "hand": np.zeros(3)})
    second = add(make_store("b"), observation={"arm": np.zeros(3)})
    with pytest.raises(dr.InvalidInput, match=r"observation/hand is in .*a\..* but not in .*b\."):
        dr.merge([first, second], out)


@one_kind_is_quick
def test_missing_extras_read_as_zeros_and_dtypes_settle_a_conflict(make_store, out):
    first = add(make_store("a"), action=np.array([1.0, 2.0]))
    second = add(make_store("b"), action=np.array([3, 4]), cost=np.array([5, 6]))
    written = dr.merge([first, second, make_store("empty")], out, dtypes={"action": "int8", "cost": "int16"})
    assert any("cost" in note and "zeros" in note for note in written.notes)
    with dr.open(out) as store:
        assert [store.episode(i)["action"].tolist() for i in (0, 1)] == [[1, 2], [3, 4]]
        assert [store.episode(i)["cost"].tolist() for i in (0, 1)] == [[0, 0], [5, 6]]
        assert store.episode(0)["action"].dtype == np.int8


@one_kind_is_quick
def test_attributes_are_joined(make_store, out):
    first, second = add(make_store("a")), add(make_store("b"))
    first.update_attrs({"robot": "arm", "day": 1, "diskreplay_imported": ["x", "y"]})
    second.update_attrs({"lab": "north", "day": 2, "diskreplay_imported": ["y", "z"]})
    written = dr.merge([first, second], out)
    with dr.open(out) as store:
        assert store.attrs == {"robot": "arm", "lab": "north", "day": 1, "diskreplay_imported": ["x", "y", "z"]}
    assert len(written.notes) == 1 and "attribute day" in written.notes[0]


def test_large_stores_are_linked_and_stay_independent(tmp_path):
    def rows(number):
        return np.arange(70_001 * 256, dtype=np.int32).reshape(-1, 256) + number

    def append(path, number):
        with dr.open(path, "a") as store:
            store.add_episode(observation=rows(number), action=np.full(70_000, number), terminated=True)

    def check(path, expected):
        with dr.open(path) as store:
            assert store.num_episodes == len(expected)
            for position, number in enumerate(expected):
                assert np.array_equal(store.episode(position)["observation"], rows(number))
                assert (store.episode(position)["action"] == number).all()

    first, second, out = (tmp_path / name for name in ("a.zarr", "b.zarr", "out.zarr"))
    append(first, 1)
    append(second, 2)
    dr.merge([first, second], out)
    assert any(path.is_file() and path.stat().st_nlink > 1 for path in out.rglob("*"))
    append(second, 3)
    append(out, 4)
    shutil.rmtree(first)
    check(second, [2, 3])
    check(out, [1, 2, 4])
    shutil.rmtree(tmp_path)


def test_an_interrupted_merge_leaves_nothing(make_store, out, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    store = write(make_store(), FIRST)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        dr.merge([store, store], out, progress=interrupt)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("store.zarr", {}, "already exists"),
        ("store.zarr/inner.zarr", {}, "inside the store"),
        ("file/out.zarr", {}, "file/out.zarr cannot be made"),
        ("out.npz", {}, "diskreplay export"),
        ("out.h5", {"compress": True}, "cannot compress"),
    ],
)
@pytest.mark.parametrize("job", ["merge", "convert", "resample"])
def test_a_bad_target_is_refused(tmp_path, job, name, options, message):
    with dr.open(tmp_path / "store.zarr", "a") as store:
        write(store, FIRST)
    (tmp_path / "file").touch()
    before = contents(tmp_path)
    with pytest.raises(dr.DiskReplayError, match=message):
        getattr(dr, job)(tmp_path / "store.zarr", tmp_path / name, **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("target", KINDS, ids=lambda kind: kind.name)
def test_convert_is_lossless(make_store, tmp_path, target):
    rng, store = np.random.default_rng(0), make_store()
    for number, length in enumerate((3, 1, 6)):
        rows = length + (number != 2)
        store.add_episode(
            observation={
                "pixels": rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8),
                "joints": (
                    rng.integers(1 << 32, size=(rows, 2), dtype=np.uint32).view(np.float32),
                    rng.random(rows) > 0.5,
                ),
            },
            action=rng.integers(9, size=length),
            reward=rng.random(length),
            terminated=number == 0,
            truncated=number == 1,
            expert=number == 0,
            info={"task": f"täsk {number}", "success": number == 1},
        )
    store.update_attrs({"robot": {"arms": 2}, "diskreplay_imported": ["x"]})
    out, compress = tmp_path / f"out{target.suffix}", target.options.get("compress", False)
    dr.convert(store, out, compress=compress)
    with dr.open(out) as copy:
        assert (copy.fields, copy.attrs, bool(copy.compress)) == (store.fields, store.attrs, compress)
        for name in set(store.episodes) - {"id"}:
            assert np.array_equal(copy.episodes[name], store.episodes[name])
        for position in range(3):
            ours, theirs = (flatten(view.episode(position)) for view in (copy, store))
            assert {key: rows.tobytes() for key, rows in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}


def test_convert_keeps_a_ring_and_merge_takes_its_visible_steps(tmp_path):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=7) as ring:
        write(ring, FIRST + SECOND)
    dr.convert(tmp_path / "ring.zarr", tmp_path / "copy.zarr")
    dr.merge([tmp_path / "ring.zarr"] * 2, tmp_path / "twice.zarr")
    expert, headless, *others = read(tmp_path / "ring.zarr")
    kept = [expert, replace(headless, info=headless.info | {"evicted_steps": 3}), *others]
    assert read(tmp_path / "copy.zarr") == kept
    assert read(tmp_path / "twice.zarr") == by_segment(kept * 2)
    assert [dr.describe(tmp_path / name)["capacity"] for name in ("copy.zarr", "twice.zarr")] == [7, None]
