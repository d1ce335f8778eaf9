"""Importing an export gives back what the store held."""

import itertools
import shutil

import h5py
import numpy as np
import pytest
from editing_model import one_kind_is_quick
from export_support import NAMES, add, add_every_end, contents, export, reimport
from hypothesis import given, settings
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.formats.sidecar import codec
from diskreplay.formats.writers import job

every_format = pytest.mark.parametrize("format", NAMES)

episodes = st.lists(
    st.fixed_dictionaries(
        {
            "length": st.sampled_from([1, 1, 2, 3, 4, 7]),
            "end": st.sampled_from(["terminated", "truncated", "cut"]),
            "final": st.booleans(),
            "expert": st.booleans(),
            "inner": st.booleans(),
            "info": st.fixed_dictionaries({}, optional={"task": st.text(max_size=4), "seed": st.integers(0, 2**62)}),
        }
    ),
    max_size=6,
)


def add_nested(store, rng, length, end, final, expert, inner, info):
    rows = length + final
    terminated = (rng.random(length) < 0.4) & inner
    terminated[-1] = end == "terminated"
    store.add_episode(
        observation={
            "pixels": rng.integers(0, 256, (rows, 3, 2, 3), np.uint8),
            "arm": (rng.random((rows, 2)), {"grip": rng.random(rows) < 0.5}),
        },
        action=rng.integers(-2, 5, length),
        reward=rng.random(length, np.float32),
        log_prob=rng.random((length, 2, 2)).astype(np.float16),
        terminated=terminated,
        truncated=end == "truncated",
        expert=expert,
        info=info,
    )


@every_format
@pytest.mark.parametrize("examples", [4, pytest.param(20, marks=pytest.mark.sweep)])
def test_any_episodes_in_any_blocks(format, examples, tmp_path, monkeypatch):
    numbers = itertools.count()

    @settings(max_examples=examples)
    @given(episodes, st.sampled_from([1, 500, 700, 1 << 20]))
    def check(drawn, block_bytes):
        monkeypatch.setattr(job, "BLOCK_BYTES", block_bytes)
        folder, rng = tmp_path / str(next(numbers)), np.random.default_rng(0)
        folder.mkdir()
        with dr.open(folder / "store.zarr", "a") as store:
            for episode in drawn:
                add_nested(store, rng, **episode)
            add_nested(store, rng, 2, "truncated", True, False, False, {})
            with reimport(export(store, folder, format).path) as back:
                assert contents(back) == contents(store)

    check()


@every_format
@one_kind_is_quick
def test_every_end_and_the_attributes(format, make_store, tmp_path):
    store = add_every_end(make_store())
    store.add(observation=[60.0], action=[0.0], reward=1.0, next_observation=[61.0], terminated=False, truncated=False)
    store.update_attrs({"robot": {"arms": 2}})
    with reimport(export(store, tmp_path, format).path) as back:
        assert contents(back) == contents(store)
        assert back.attrs["robot"] == {"arms": 2}


@every_format
@one_kind_is_quick
def test_a_view_exports_only_its_episodes(format, make_store, tmp_path):
    store = make_store()
    for first in (0, 10, 20):
        add(store, [first, first + 1, first + 2])
    done = export(store.select([2]), tmp_path, format)
    assert (done.steps, done.episodes) == (2, 1)
    with reimport(done.path) as back:
        assert back.num_episodes == 1
        assert back.episode(0)["observation"].ravel().tolist() == [20, 21, 22]


@every_format
def test_a_long_episode_of_wide_rows(format, make_store, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "BLOCK_BYTES", 1 << 20)
    store, rng = make_store(), np.random.default_rng(0)
    for length in (150, 5, 6):
        frames = rng.integers(0, 256, (length + 1, 84, 84, 3), np.uint8)
        store.add_episode(observation=frames, action=rng.random((length, 2)), reward=rng.random(length), truncated=True)
    with reimport(export(store, tmp_path, format).path) as back:
        assert contents(back) == contents(store)


@every_format
@one_kind_is_quick
def test_no_reward_is_invented_on_the_way_back(format, make_store, tmp_path):
    store = make_store()
    store.add_episode(observation=np.arange(6.0).reshape(3, 2), action={"arm": np.ones((2, 3)), "grip": [1, 0]})
    with reimport(export(store, tmp_path, format).path) as back:
        assert list(back.fields) == list(store.fields)
        assert contents(back) == contents(store)


@every_format
@one_kind_is_quick
def test_extras_named_like_the_formats_own_arrays(format, kind, make_store, tmp_path):
    names = ["state", "done", "dones", "timeouts", "obs", "observations", "diskreplay", "diskreplay_0", "größe x.y"]
    with dr.open(tmp_path / "store.zarr", "a", **kind.options) as store:
        add(store, [0, 1, 2], info={"total_steps": "many"}, **{f"x{n}": [n, n + 0.5] for n in range(len(names))})
        for n, name in enumerate(names):  # an add would take some of them for flags
            store.rename(f"x{n}", name)
    if kind.name == "hdf5":  # it cannot rename
        dr.convert(store.path, tmp_path / "store.h5")
    store = make_store()
    with reimport(export(store, tmp_path, format).path) as back:
        assert contents(back) == contents(store)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(("reward", "done"), [("f8", "f8"), ("f4", "?"), ("i8", "u1")])
def test_a_hand_written_buffer_comes_back_bit_for_bit(shape, reward, done, tmp_path):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(21, 3))
    arrays = {
        "state": states[:-1].copy(),
        "action": rng.normal(size=(20, 1)),
        "reward": (rng.normal(size=(20, *shape)) * 9).astype(reward),
        "next_state": states[1:],
        "done": (np.arange(20) == 11).reshape(20, *shape).astype(done),
    }
    arrays["state"][[5, 12]] = [-0.0, np.nan, 7]  # one reset that no flag marks, and one that is flagged
    np.savez(tmp_path / "buffer.npz", **arrays)
    reimport(tmp_path / "buffer.npz").close()
    with np.load(dr.export(tmp_path / "back.zarr", tmp_path / "again.npz").path) as again:
        for name, array in arrays.items():
            assert (again[name].dtype, again[name].shape) == (array.dtype, array.shape)
            assert again[name].tobytes() == array.tobytes()


@one_kind_is_quick
def test_later_rewards_are_not_rounded_to_the_imported_dtype(make_store, tmp_path):
    store = make_store()
    store.update_attrs({"npz_columns": {"reward": {"dtype": "<i8", "shape": [1]}}})
    add(store, [1, 0.25, 2])
    assert np.load(export(store, tmp_path, "npz").path)["reward"].tolist() == [[2], [0.5]]


def edit_npz(path):
    arrays = dict(np.load(path))
    arrays["done"][0] = True
    np.savez(path, **arrays)


def edit_hdf5(path, name):
    with h5py.File(path, "r+") as file:
        file[name][0] = 1


EDITS = {
    "npz": edit_npz,
    "npz-episodes": lambda path: (path / "episode_000001.npz").unlink(),
    "d4rl": lambda path: edit_hdf5(path, "terminals"),
    "robomimic": lambda path: edit_hdf5(path, "data/demo_0/dones"),
    "minari": lambda path: edit_hdf5(path / "data" / "main_data.hdf5", "episode_0/terminations"),
    "diffusion-policy": lambda path: shutil.copytree(path / "data" / "state", path / "data" / "more"),
}


@pytest.mark.parametrize("format", EDITS)
@one_kind_is_quick
def test_an_edited_export_is_not_overruled_by_its_sidecar(format, make_store, tmp_path):
    path = export(add_every_end(make_store()), tmp_path, format).path
    assert codec.restore(path).steps == 11
    EDITS[format](path)
    with pytest.raises(codec.Stale, match="changed after the export"):
        codec.restore(path)


@one_kind_is_quick
def test_an_npz_saved_again_with_compression_still_restores(make_store, tmp_path):
    store = add_every_end(make_store())
    np.savez_compressed(tmp_path / "small.npz", **np.load(export(store, tmp_path, "npz").path))
    with reimport(tmp_path / "small.npz") as back:
        assert contents(back) == contents(store)


@one_kind_is_quick
def test_a_flipped_bit_in_an_npz_is_reported(make_store, tmp_path):
    path = export(add_every_end(make_store()), tmp_path, "npz").path
    content = bytearray(path.read_bytes())
    content[content.index(np.float32(50.5).tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(dr.InvalidInput, match="damaged"):
        reimport(path)
