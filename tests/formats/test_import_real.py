"""Public files, as other people saved them."""

import numpy as np
import pytest
from import_support import notes

import diskreplay as dr

ANSWERS = {
    "gail_cartpole.npz": (49527, 100, 49527, 100),
    "imitation_cartpole.npz": (26964, 57, 26964, 0),
    "odd_names.npz": (2000, 5, 2000, 0),
    "d4rl_style.hdf5": (5000, 10, 54.033858, 0),
    "d4rl_maze2d.hdf5": (10000, 137, 0, 137),
    "d4rl_fetch.hdf5": (150, 3, -35, 0),
    "maniskill/trajectory.h5": (100, 2, 2.180840, 0),
    "maniskill": (100, 2, 2.180840, 0),
    "pusht.zarr": (25650, 206, 0, 206),
    "lerobot_v21_partial": (1215, 3, 0, 3),
    "cartpole.csv": (2427, 100, 2427, 0),
    "reacher_trajs.h5": (2650, 53, -207.829767, 53),
    "interleaved.hdf5": (40000, 200, -45493.745885, 0),
    "acrobot.csv": (9804, 30, -9787, 0),
    "csv_per_field": (3997, 20, 0, 20),
    "pendulum_no_ends.npz": (60000, 300, 0, 300),
    "not_done.npz": (11000, 684, 0, 0),
}
"""Steps, episodes, the sum of rewards, and episodes without a final observation."""


@pytest.mark.parametrize("name", ANSWERS)
def test_counts(real, make_store, name):
    store = make_store()
    report = dr.import_data(real / name, store, partial=name.endswith("partial"))
    stored = len(store), store.num_episodes, store.episodes["return"].sum(), (~store.episodes["final"]).sum()
    assert stored == pytest.approx(ANSWERS[name], abs=1e-5)
    assert (report.steps, report.episodes, report.reward_sum, report.without_final) == pytest.approx(stored)


@pytest.mark.parametrize(
    ("name", "is_clear"),
    [
        *((name, True) for name in ("gail_cartpole.npz", "cartpole.csv", "interleaved.hdf5", "reacher_trajs.h5")),
        *((name, False) for name in ("acrobot.csv", "d4rl_maze2d.hdf5")),
    ],
)
@pytest.mark.sweep
def test_resets_without_the_files_own_ends(real, tmp_path, name, is_clear):
    dr.import_data(real / name, tmp_path / "known.zarr")
    known = dr.open(tmp_path / "known.zarr")
    parts = [
        {
            "observation": np.column_stack([rows[:-1] for key, rows in piece.data.items() if key[0] == "observation"]),
            "action": piece.data["action",],
        }
        for block in known.blocks()
        for piece in block.pieces()
    ]
    dr.import_data({key: np.concatenate([part[key] for part in parts]) for key in parts[0]}, tmp_path / "found.zarr")
    lengths = known.episodes["length"].tolist()
    assert dr.open(tmp_path / "found.zarr").episodes["length"].tolist() == (lengths if is_clear else [sum(lengths)])
    assert {dr.import_data(part, tmp_path / "one.zarr", dry_run=True).episodes for part in parts[:60]} == {1}


def test_each_episode_that_was_found_starts_as_cartpole_does(real, make_store):
    dr.import_data(real / "csv_per_field", store := make_store())
    assert all(np.abs(store.episode(number)["observation"][0]).max() <= 0.05 for number in range(20))


def test_pusht_actions(real, make_store):
    dr.import_data(real / "pusht.zarr", store := make_store())
    assert sum(block.data["action",].sum(dtype=np.float64) for block in store.blocks()) == pytest.approx(
        13395167, abs=1
    )


def test_pickled_infos_are_skipped_with_a_note(real, make_store):
    assert "infos: pickled" in notes(dr.import_data(real / "imitation_cartpole.npz", make_store()))


def test_what_is_missing_is_named(real, make_store):
    with pytest.raises(dr.InvalidInput, match="Git LFS pointer"):
        dr.import_data(real / "lfs_pointer.npz", make_store())
    with pytest.raises(
        dr.InvalidInput, match=r"97 of its 100 episodes and the videos of observation\.images\.cam_high"
    ):
        dr.import_data(real / "lerobot_v21_partial", make_store("other"))


def test_demonstrations_mix_with_new_cartpole_steps(real, make_store):
    env, store = pytest.importorskip("gymnasium").make("CartPole-v1"), make_store()
    dr.import_data([real / "gail_cartpole.npz", real / "imitation_cartpole.npz"], store, expert=True)
    observation, _ = env.reset(seed=0)
    for action in (0, 1, 0, 1):
        following, reward, terminated, *_ = env.step(action)
        store.add(
            observation=observation, action=action, reward=reward, next_observation=following, terminated=terminated
        )
        observation = following
    assert (len(store.expert), len(store.online)) == (49527 + 26964, 4)
    batch = dr.Sampler(store, batch_size=8, expert_ratio=0.5, seed=0).sample()
    assert (batch["expert"].sum(), batch["action"].shape) == (4, (8,))
    position, speed = batch["observation"][:, :2].T  # the cart moves by its speed for 0.02 s
    np.testing.assert_allclose(batch["next_observation"][:, 0], position + 0.02 * speed, atol=1e-6)
