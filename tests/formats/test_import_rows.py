"""Which rows are steps, and in what order: unwritten rows, final observations, and environments that take turns."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from import_support import hdf5, imported, notes, npz, outline, refused

SAVED = Path(__file__).parent / "saved"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "buffer.npz"


@pytest.fixture
def saved(tmp_path):
    """Copy one of the files that a library's own writer made. The scripts beside them say how."""
    return lambda name: Path(shutil.copy(SAVED / name, tmp_path))


def walk(first, last):
    return [[value] for value in range(first, last + 1)]


class TestUnwrittenRows:
    def allocation(self, shape=(20,)):
        arrays = {"obs": np.zeros((*shape, 2)), "next_obs": np.zeros((*shape, 2))}
        arrays |= {name: np.zeros(shape) for name in ("action", "reward", "done")}
        for row in range(5):
            arrays["obs"][row] = row + 1
            arrays["next_obs"][row] = row + 2
            arrays["reward"][row] = 1
        return arrays

    @pytest.mark.parametrize("envs", [(), (1,), (3,)])
    def test_a_tail_of_zeros_is_left_out_with_a_note(self, file, envs):
        _, report = imported(npz(file, **self.allocation((20, *envs))))
        assert report.steps == report.reward_sum == 5 * np.prod(envs)
        assert "the last 15 of 20 are all zero" in notes(report)

    def test_observations_with_one_more_row(self, file):
        arrays = self.allocation()
        arrays["obs"] = np.vstack([arrays["obs"][:1], arrays.pop("next_obs")])
        (found,), report = imported(npz(file, **arrays))
        assert found["observation"] == [[value] * 2 for value in range(1, 7)]
        assert "the last 15 of 20 are all zero" in notes(report)

    def test_the_advice_keeps_them(self, file):
        assert "pass --layout aligned" in notes(imported(npz(file, **self.allocation()))[1])
        assert imported(file, layout="aligned")[1].steps == 20

    def test_zeros_that_may_be_real_are_kept_with_a_note(self, file):
        _, report = imported(npz(file, obs=[0, 1, 0, 0, 0], action=[0, 1, 0, 0, 0]))
        assert report.steps == 5
        assert "the last 3 rows are steps" in notes(report)

    @pytest.mark.parametrize("as_attribute", [False, True])
    def test_hdf5_with_its_size(self, tmp_path, as_attribute):
        arrays = {"obs": [1, 2, 9, 9], "action": [1, 1, 9, 9]}
        marks = {"size": 2, "ptr": 2}
        file = tmp_path / "buffer.h5"
        hdf5(file, arrays, {"/": marks}) if as_attribute else hdf5(file, arrays | marks)
        assert imported(file)[0][0]["observation"] == [1, 2]

    def test_stable_baselines_arrays(self, file):
        buffers = pytest.importorskip("stable_baselines3.common.buffers")
        spaces = pytest.importorskip("gymnasium.spaces")
        buffer = buffers.ReplayBuffer(40, spaces.Box(0, 99, (1,)), spaces.Discrete(2), "cpu")
        for t in range(1, 4):
            buffer.add(np.array([[t]]), np.array([[t + 1]]), np.array([0]), np.array([1]), np.array([t == 3]), [{}])
        names = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
        found, _ = imported(npz(file, **{name: getattr(buffer, name) for name in names}))
        assert outline(found) == [(walk(1, 4), "terminated")]

    @pytest.mark.parametrize(
        ("name", "expected"),
        [
            ("part_filled", [(0, 0, 3, "cut")]),
            ("wrapped", [(0, 4, 8, "terminated"), (0, 8, 10, "cut")]),
            ("vector", [(0, 0, 4, "terminated"), (0, 4, 6, "cut"), (1, 0, 4, "terminated"), (1, 4, 6, "cut")]),
        ],
    )
    def test_tianshou(self, saved, name, expected):
        found, report = imported(saved(f"tianshou_{name}.hdf5"))
        assert outline(found) == [([[env, t] for t in range(a, b + 1)], end) for env, a, b, end in expected]
        assert all(each["reward"] == [t for _, t in each["observation"][:-1]] for each in found)
        assert ("info/note: Tianshou pickled it" in notes(report)) == (name == "part_filled")

    def test_tianshous_keys_can_be_mapped_as_the_file_spells_them(self, saved):
        mapping = {"observation": "_meta/obs", "action": "_meta/act", "skip": "_meta/done"}
        assert imported(saved("tianshou_part_filled.hdf5"), mapping=mapping)[1].steps == 3


def test_d3rlpy_1_keeps_the_files_own_episodes(saved):
    found, _ = imported(saved("d3rlpy_1.h5"))
    assert outline(found) == [(walk(0, 4), "terminated"), (walk(5, 7), "truncated")]
    assert found[0]["terminated"] == [False, False, False, True, True]


class TestLastRows:
    def marked(self, file, action, reward):
        flags = {"is_first": [1, 0, 0], "is_last": [0, 0, 1], "is_terminal": [0, 0, 1]}
        return npz(file, observation=[0, 1, 2], action=action, reward=reward, **flags)

    def test_open_x_puts_a_real_step_in_the_last_row(self, file):
        self.marked(file, [0.5, 0.6, 0.7], [0, 0, 1])
        refused(file, "--layout aligned")
        (found,), report = imported(file, layout="aligned")
        assert (found["action"], found["reward"], found["end"]) == ([0.5, 0.6, 0.7], [0, 0, 1], "terminated")
        assert "last row is a step" in notes(report)

    def test_a_dropped_action_is_reported(self, file):
        _, report = imported(self.marked(file, [0.5, 0.6, 0.7], [0, 0, 1]), layout="late-reward")
        assert "the action in an episode's last row, though it is not zero" in notes(report)

    def test_nan_beside_final_observations(self, file):
        gaps = np.array([5, 6, np.nan, 7, np.nan])
        found, _ = imported(npz(file, obs=[0, 1, 2, 10, 11], action=gaps, reward=gaps, done=[0, 0, 1, 1, 0]))
        assert outline(found) == [([0, 1, 2], "terminated"), ([10, 11], "terminated")]
        assert [each["reward"] for each in found] == [[5, 6], [7]]


def turns(envs, turn, steps=8):
    """Environment e observes 100 e + t at step t, and each writes `turn` steps before the next one does."""
    obs = [100 * env + start + t for start in range(0, steps, turn) for env in range(envs) for t in range(turn)]
    obs = np.array(obs, float)
    return {"obs": obs, "next_obs": obs + 1, "action": obs, "reward": obs, "done": obs % 100 == steps - 1}


class TestTurns:
    WHOLE = tuple((list(range(100 * env, 100 * env + 9)), "terminated") for env in range(3))

    @pytest.mark.parametrize("turn", [1, 2, 4])
    def test_observations_that_chain(self, file, turn):
        found, report = imported(npz(file, **turns(3, turn)))
        assert tuple(outline(found)) == self.WHOLE
        assert all(each["action"] == each["reward"] == each["observation"][:-1] for each in found)
        assert "environments took turns" in notes(report)

    @pytest.mark.parametrize("name", ["env_id", "info/env_id"])
    def test_an_id(self, file, name):
        arrays = turns(3, 1)
        del arrays["next_obs"]
        found, _ = imported(npz(file, **arrays, **{name: (arrays["obs"] // 100).astype(int)}))
        assert outline(found) == [(observations[:-1], end) for observations, end in self.WHOLE]

    def test_agents_that_act_at_once(self, file):
        arrays = {"step": [0, 0, 1, 1], "obs": [0, 10, 1, 11], "action": [0] * 4}
        apart = [([0, 1], "truncated"), ([10, 11], "truncated")]
        assert outline(imported(npz(file, **arrays, agent=list("abab")))[0]) == apart
        refused(npz(file, **arrays, robot=[3, 4, 3, 4]), "pass --map env_id=KEY", "--map my_step=step")
        assert outline(imported(file, mapping={"my_step": "step"})[0]) == [([0, 10, 1, 11], "truncated")]
        assert outline(imported(file, mapping={"env_id": "robot"})[0]) == apart

    def test_players_that_take_turns_share_an_episode(self, file):
        found, _ = imported(npz(file, step=range(4), obs=range(4), action=[0] * 4, agent=[0, 1, 0, 1]))
        assert outline(found) == [([0, 1, 2, 3], "truncated")]

    def test_the_advice_keeps_the_files_order(self, file):
        arrays = turns(3, 2)
        found, _ = imported(npz(file, **arrays), layout="aligned")
        assert [action for each in found for action in each["action"]] == arrays["action"].tolist()

    def test_shuffled_rows_keep_their_order(self, file):
        order = np.random.default_rng(0).permutation(24)
        found, _ = imported(npz(file, **{name: array[order] for name, array in turns(3, 8).items()}))
        assert [action for each in found for action in each["action"]] == turns(3, 8)["action"][order].tolist()

    def test_shuffled_rows_without_next_observations_are_refused(self, file):
        obs = np.random.default_rng(0).permutation(60)
        refused(npz(file, obs=obs, action=obs, episode=obs // 20), "shuffled", "Sort them")

    def test_states_that_recur_settle_nothing(self, file):
        obs = np.array([0, 2, 1, 3] * 6)
        _, report = imported(npz(file, obs=obs, next_obs=obs ^ 1, action=np.arange(24)))
        assert (report.episodes, "took turns" in notes(report)) == (24, False)
