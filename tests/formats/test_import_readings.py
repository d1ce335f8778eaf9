"""Files with known truth, in every container and layout: each imports rightly, or is refused with options that do."""

import gzip
import json
import pickle
import re
import shlex

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import cli
from import_support import episodes, hdf5, imported, notes, npz, outline, refused, transitions

import diskreplay as dr
from diskreplay.formats.ingest import episode_ends


def simulate(lengths, seed=0):
    """A damped point that is pushed about, and starts each episode anywhere."""
    rng = np.random.default_rng(seed)
    found = []
    for length in lengths:
        action = rng.normal(size=(length, 2))
        observation = [3 * rng.normal(size=4)]
        for push in action:
            place, speed = np.split(observation[-1], 2)
            observation.append(np.r_[place + speed / 20, 0.95 * speed + push / 10] + rng.normal(size=4) / 500)
        found.append({"obs": np.array(observation), "action": action, "reward": 1 + rng.random(length)})
    return found


LENGTHS = [20, 31, 17, 25, 22]


def flat(truth, *, following=False, **more):
    """A row a step. `more` gives a function of the flags at last steps for each further key."""
    arrays = {name: np.concatenate([each[name][: len(each["action"])] for each in truth]) for name in truth[0]}
    if following:
        arrays["next_obs"] = np.concatenate([each["obs"][1:] for each in truth])
    last = np.concatenate([np.arange(len(each["action"]))[::-1] == 0 for each in truth])
    return arrays | {name: make(last) for name, make in more.items()}


def with_spare_row(episode, alignment, dummy):
    late = {"aligned": (), "late-reward": ("reward",), "late-action-reward": ("action", "reward")}[alignment]
    padded = {
        name: np.insert(episode[name], 0 if name in late else len(episode[name]), dummy, axis=0)
        for name in ("action", "reward")
    }
    return episode | padded


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def save(folder, container, arrays):
    path = folder / f"data.{container}"
    if container == "npz":
        npz(path, True, **arrays)
    elif container == "h5":
        hdf5(path, arrays)
    elif container == "pkl":
        path.write_bytes(pickle.dumps(arrays))
    elif container == "json":
        path.write_text(json.dumps({name: array.tolist() for name, array in arrays.items()}))
    else:
        path.mkdir()
        for name, array in arrays.items():
            np.save(path / name, array)
    return path


def run(source, *options):
    """Run the command into a new store. Return what it said, and the episodes if it succeeded."""
    store = source.parent / f"out{len(list(source.parent.glob('out*')))}.zarr"
    result = CliRunner().invoke(cli, ["import", str(source), str(store), "--allow-pickle", *options])
    assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
    return result.output, episodes(store) if store.exists() else None


def is_right(found, truth, *, final=True):
    return [len(each["action"]) for each in found] == [len(each["action"]) for each in truth] and all(
        np.array_equal(ours["observation"], theirs["obs"] if final else theirs["obs"][:-1])
        and np.array_equal(ours["action"], theirs["action"])
        and np.array_equal(ours["reward"], theirs["reward"])
        for ours, theirs in zip(found, truth, strict=True)
    )


def check(source, truth, *options, final=True):
    """The import is right, and so is one with the options that a dry run shows."""
    said, found = run(source, *options)
    assert found and is_right(found, truth, final=final), said
    shown = re.search(r"^Options +(.*)$", run(source, *options, "--dry-run")[0], re.MULTILINE)[1]
    assert run(source, *shlex.split(shown))[1] == found, shown
    return said, found


@pytest.mark.parametrize("alignment", ["aligned", "late-reward", "late-action-reward"])
@pytest.mark.parametrize("axes", ["flat", "batch-major", "time-major"])
@pytest.mark.parametrize("dummy", [0, np.nan])
@pytest.mark.parametrize(
    "container", ["h5", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("npz", "pkl", "json", "npy"))]
)
def test_every_layout_is_right_or_is_refused_with_the_right_option(tmp_path, container, axes, alignment, dummy):
    truth = simulate(LENGTHS if axes == "flat" else [12] * 5)
    parts = [with_spare_row(each, alignment, dummy) for each in truth]
    if axes == "flat":
        arrays = joined([part | {"episode": np.full(len(part["obs"]), n)} for n, part in enumerate(parts)])
    else:
        arrays = {name: np.stack([part[name] for part in parts], int(axes == "time-major")) for name in parts[0]}
    source = save(tmp_path, container, arrays)
    options = []
    said, found = run(source)
    while found is None:
        wanted = [each for each in (axes, alignment) if each not in options and f"--layout {each}" in said]
        assert wanted, said
        options += ["--layout", wanted[0]]
        said, found = run(source, *options)
    check(source, truth, *options)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "demos.npz"


class TestMarkedRows:
    def test_step_types(self, tmp_path):
        truth = simulate(LENGTHS)
        parts = [with_spare_row(each, "late-action-reward", 0) for each in truth]
        for number, part in enumerate(parts):
            middle = np.ones(len(part["obs"]) - 2)
            part |= {"step_type": np.r_[0, middle, 2], "discount": np.r_[1, middle, number % 2]}
        _, found = check(save(tmp_path, "h5", joined(parts)), truth)
        assert [each["end"] for each in found[:2]] == ["terminated", "truncated"]

    def test_a_saved_tensordict_with_nan_in_its_first_rows(self, tmp_path):
        torch = pytest.importorskip("torch")
        truth = simulate([6] * 3)
        parts = [with_spare_row(each, "late-action-reward", np.nan) for each in truth]
        arrays = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
        torch.save(pytest.importorskip("tensordict").TensorDict(arrays, [3, 7]), tmp_path / "chunk_0.pt")
        check(tmp_path / "chunk_0.pt", truth)

    def test_the_options_combine(self, file):
        truth = simulate([6] * 4)
        envs = [joined([with_spare_row(each, "late-reward", 7) for each in pair]) for pair in (truth[:2], truth[2:])]
        table = np.stack([np.c_[env["obs"], env["action"], env["reward"]] for env in envs], axis=1)
        maps = "--map observation=all[:4] --map action=all[4:6] --map reward=all[-1]"
        options = f"{maps} --layout time-major --layout late-reward --episode-length 6 --info split=val --info day=3"
        said, found = run(npz(file, all=table), *options.split())
        assert is_right(found, truth), said
        assert found[3]["info"] == {"split": "val", "day": 3}

    def test_a_missing_value_in_the_first_row_shifts_nothing(self, file):
        assert imported(npz(file, obs=[0, 1, 2], act=[np.nan, 6, 7], reward=[1, 1, 1]))[1].steps == 3
        refused(npz(file, obs=[0, 1, 2], act=[5, 6, 7], reward=[np.nan, 1, 2]), "--layout aligned", "late-reward")
        assert imported(file, layout="aligned")[0][0]["reward"][1:] == [1, 2]
        assert imported(file, layout="late-reward")[0][0]["reward"] == [1, 2]

    def test_liberos_observations_can_be_paired_with_the_next_actions(self, tmp_path):
        rows = {"obs/joints": [1, 2, 3], "actions": [0.5, 1.5, 2.5], "rewards": [0, 0, 1], "dones": [0, 0, 1]}
        arrays = {f"data/demo_0/{name}": values for name, values in rows.items()}
        source = hdf5(tmp_path / "demo.h5", arrays, {"data": {"problem_info": "{}"}})
        assert "pass --layout late-action-reward" in run(source)[0]
        (found,) = run(source, "--layout", "late-action-reward")[1]
        assert (found["action"], found["reward"], found["end"]) == ([1.5, 2.5], [0, 1], "terminated")

    def test_two_of_a_kind_are_refused(self, file):
        with pytest.raises(dr.InvalidInput, match="exclude each other"):
            dr.import_data(npz(file, **transitions()), file.with_suffix(".zarr"), layout=["time-major", "batch-major"])

    def test_padding_without_flags(self, file):
        truth = simulate([9, 12, 4])
        arrays = {name: np.zeros((3, 12, *truth[0][name].shape[1:])) for name in truth[0]}
        for number, each in enumerate(truth):
            for name, array in arrays.items():
                array[number, : len(each["action"])] = each[name][: len(each["action"])]
        check(npz(file, **arrays), truth, "--layout", "batch-major", final=False)


class TestFlags:
    TRUTH = simulate(LENGTHS)

    @pytest.mark.parametrize("following", [True, False])
    @pytest.mark.parametrize("flag", [{"dones": lambda last: 1.0 - last}, {"not_done": lambda last: last}])
    def test_a_flag_that_means_the_opposite(self, file, flag, following):
        said, found = check(npz(file, **flat(self.TRUTH, following=following, **flag)), self.TRUTH, final=following)
        assert {each["end"] for each in found} == {"terminated"}
        assert "where episodes end" in said

    def test_one_that_the_observations_do_not_settle(self, file):
        arrays = flat(self.TRUTH, dones=lambda last: ~last)
        arrays["obs"] = np.random.default_rng(0).random(arrays["obs"].shape)
        refused(npz(file, **arrays), "pass --map not_done=dones", "pass --map done=dones")
        assert len(run(file, "--map", "not_done=dones")[1]) == len(LENGTHS)
        assert len(run(file, "--map", "done=dones")[1]) == sum(LENGTHS) - len(LENGTHS) + 1

    def test_episodes_of_one_step_are_not_inverted(self, file):
        truth = simulate([1] * 40 + [2])
        check(npz(file, **flat(truth, following=True, dones=lambda last: last)), truth)

    @pytest.mark.parametrize("following", [True, False])
    def test_flags_beside_the_next_episodes_first_observation(self, file, following):
        arrays = flat(self.TRUTH, following=following, dones=lambda last: np.r_[False, last[:-1]])
        _, found = check(npz(file, **arrays), self.TRUTH, final=following)
        assert [each["end"] for each in found] == ["terminated"] * 4 + ["cut"]
        assert len(run(file, "--layout", "aligned")[1][0]["action"]) == (20 if following else 21)

    def test_a_next_observation_that_is_the_reset(self, file):
        arrays = flat(self.TRUTH, truncated=lambda last: last)
        said, _ = check(npz(file, **arrays, next_obs=np.roll(arrays["obs"], -1, 0)), self.TRUTH, final=False)
        assert "the final one is unknown" in said

    def test_each_file_of_a_folder_is_judged_by_itself(self, tmp_path):
        npz(tmp_path / "runs/0.npz", **flat(self.TRUTH, dones=lambda last: np.r_[False, last[:-1]]))
        npz(tmp_path / "runs/1.npz", **flat(self.TRUTH, dones=lambda last: last))
        check(tmp_path / "runs", self.TRUTH * 2, final=False)

    def test_flags_that_come_a_row_before_the_jumps_are_refused(self, file):
        refused(npz(file, **flat(self.TRUTH, dones=lambda last: np.roll(last, -1))), "pass --layout aligned")
        assert len(run(file, "--layout", "aligned")[1][0]["action"]) == LENGTHS[0] - 1

    def test_a_time_limit_without_a_reset_keeps_its_final_observation(self, file):
        arrays = flat(simulate([100]), following=True, truncated=lambda last: np.arange(100) % 20 == 19)
        assert imported(npz(file, **arrays))[1].without_final == 0

    @pytest.mark.parametrize("following", [True, False])
    def test_the_step_that_a_vector_env_spends_on_its_reset(self, file, following):
        gymnasium = pytest.importorskip("gymnasium")
        envs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="sync")
        envs.action_space.seed(0)
        observation, _ = envs.reset(seed=0)
        rows = []
        for _ in range(150):
            action = envs.action_space.sample()
            rows.append((observation, action, *envs.step(action)[:4]))
            observation = rows[-1][2]
        names = ["obs", "action", "next_obs", "reward", "terminated", "truncated"]
        arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
        if not following:
            del arrays["next_obs"]
        found, report = imported(npz(file, **arrays), layout="time-major")
        assert report.steps == report.reward_sum == arrays["reward"].sum()
        assert report.ends["terminated"] == arrays["terminated"].sum()
        assert all(np.abs(each["observation"][0]).max() <= 0.05 for each in found)
        assert all(abs(each["observation"][-1][2]) > 0.2 for each in found if each["end"] == "terminated")

    def test_starts_of_mixed_shape(self, file):
        starts = np.fromiter([True, *np.array([[False], [True], [False]])], object, 4)
        found, _ = imported(npz(file, obs=range(4), actions=range(4), episode_starts=starts), allow_pickle=True)
        assert [each["action"] for each in found] == [[0, 1], [2, 3]]
        starts[1] = np.array([True, False])
        npz(file, obs=range(4), actions=range(4), episode_starts=starts)
        assert "skip" not in refused(file, allow_pickle=True)


class TestNoEnds:
    @pytest.mark.parametrize("lengths", [LENGTHS, [25] * 6, [150, 90]])
    def test_resets_are_found(self, file, lengths):
        said, _ = check(npz(file, **flat(truth := simulate(lengths))), truth, final=False)
        assert "the observations jump" in said
        assert len(run(file, "--episode-length", "all")[1]) == 1

    @pytest.mark.slow
    def test_a_short_episode_after_the_rows_that_were_sampled(self, file, monkeypatch):
        monkeypatch.setattr(episode_ends, "BLOCK_BYTES", 100_000)
        lengths = [50] * 660 + [20, 50, 50, 30]
        report = dr.import_data(npz(file, **flat(simulate(lengths))), file.with_suffix(".zarr"))
        assert dr.open(file.with_suffix(".zarr")).episodes["length"].tolist() == lengths
        assert "--episode-length 50" not in report.options

    @pytest.mark.parametrize("kind", ["smooth", "noise", "angle", "gripper", "pauses", "grid", "bounces"])
    def test_one_long_episode_is_not_cut(self, kind, tmp_path):
        for seed in range(5):
            rng = np.random.default_rng(seed)
            arrays = flat(simulate([600], seed))
            t = np.arange(600)
            walk = arrays["obs"]
            arrays["obs"] = {
                "smooth": walk,
                "noise": rng.normal(size=(600, 4)),
                "angle": np.c_[walk, t / 9 % (2 * np.pi)],
                "gripper": np.c_[walk, t // 70 % 2],
                "pauses": walk[np.cumsum(t % 100 < 10)],
                "grid": np.cumsum(rng.integers(-1, 2, (600, 2)), axis=0).clip(-4, 4),
                "bounces": np.c_[walk, np.abs(t % 80 - 40), np.sign(t % 80 - 39.5)],
            }[kind]
            assert dr.import_data(arrays, tmp_path / "a.zarr", dry_run=True).episodes == 1

    def test_resets_in_images(self, file):
        rng = np.random.default_rng(0)
        frames = np.concatenate([np.repeat(rng.integers(200, size=(1, 40, 40)), n, axis=0) for n in LENGTHS])
        frames += rng.integers(4, size=frames.shape)
        dr.import_data(npz(file, obs=frames.astype(np.uint8), act=np.ones(len(frames))), file.with_suffix(".zarr"))
        assert dr.open(file.with_suffix(".zarr")).episodes["length"].tolist() == LENGTHS

    def test_a_stated_length(self, file):
        rows = np.arange(7)
        found, report = imported(npz(file, obs=rows, act=rows), episode_length=3)
        assert outline(found) == [([0, 1, 2], "truncated"), ([3, 4, 5], "truncated"), ([6], "cut")]
        assert "left over" in notes(report)
        assert imported(file, episode_length=3, done="terminated")[0][0]["end"] == "terminated"

    def test_with_a_final_observation_for_each_episode(self, file):
        truth = simulate([5] * 3)
        refused(npz(file, **joined(truth)), "pass --episode-length 5")
        check(file, truth, "--episode-length", "5")

    def test_it_overrules_flags_and_jumps(self, file):
        (found,), _ = imported(npz(file, **transitions(done=[0, 1, 0, 1])), episode_length="all")
        assert (found["observation"], found["terminated"]) == ([0, 1, 10, 11, 12], [False, True, False, True])

    def test_it_counts_each_environments_steps(self, file):
        found, _ = imported(npz(file, obs=range(8), act=range(8), env_id=[0, 1] * 4), episode_length=2)
        assert [each["action"] for each in found] == [[0, 2], [4, 6], [1, 3], [5, 7]]

    @pytest.mark.parametrize("length", [0, -1, 2.5, "some", True])
    def test_bad_lengths(self, file, length):
        with pytest.raises(dr.InvalidInput, match="positive whole number"):
            dr.import_data(npz(file, **transitions()), file.with_suffix(".zarr"), episode_length=length)


class TestColumns:
    def test_one_matrix(self, tmp_path):
        np.save(source := tmp_path / "pairs.npy", np.arange(8).reshape(2, 4))
        refused(source, "one array", mapping={"observation": "pairs", "action": "pairs"})
        advice = re.search(r"--map .*\]'", refused(source))[0].replace("N", "3")
        (found,) = run(source, *shlex.split(advice))[1]
        assert (found["observation"], found["action"], "pairs" in found) == ([[0, 1, 2], [4, 5, 6]], [[3], [7]], False)
        (found,) = run(source, "--map", "observation=pairs[2,0:2],action=pairs[3]")[1]
        assert (found["observation"], found["action"]) == ([[2, 0, 1], [6, 4, 5]], [3, 7])
        for columns in ("4", "0:9", "2:2", "elbow"):
            refused(source, "from 0 to 3", mapping={"observation": "pairs[0]", "action": f"pairs[{columns}]"})

    def test_by_name(self, tmp_path):
        (folder := tmp_path / "log").mkdir()
        (folder / "state.csv").write_text("shoulder,elbow,wrist\n1,2,3\n4,5,6\n")
        (folder / "action.csv").write_text("0\n1\n")
        (found,) = run(folder, "--map", "action=state[wrist,elbow]")[1]
        assert (found["observation"], found["action"]) == ([[1, 2, 3], [4, 5, 6]], [[3, 2], [6, 5]])
        refused(folder, "shoulder, elbow, wrist", mapping={"action": "state[knee]"})

    @pytest.mark.parametrize("text", ["0.5,1,left\n1.5,0,right\n", "sep=;\r\n0,5;1;left;\r\n\r\n1,5;0;right;\r\n"])
    def test_a_table_without_a_header(self, tmp_path, text):
        (source := tmp_path / "log.csv").write_text(text)
        refused(source, "--no-header")
        (found,) = run(source, "--no-header", "--map", "observation=0,1", "--map", "action=2")[1]
        assert (found["observation"], found["action"]) == ([[0.5, 1], [1.5, 0]], [0, 1])
        assert "3" not in found

    def test_a_gap_inside_a_vector_is_named_with_its_row(self, tmp_path):
        (source := tmp_path / "a.json").write_text('{"obs": [[1, 2], [3, null]], "act": [0, 1]}')
        refused(source, "obs in row 1 holds 'None'")

    @pytest.mark.parametrize("state", ["obs/state", "state"])
    def test_naming_one_part_keeps_the_others(self, file, state):
        npz(file, **{state: [1, 2], "fixed": [[3], [4]], "action": [0, 0]})
        (found,), _ = imported(file, mapping={"observation/top": "fixed"})
        assert found["observation"] == {"state": [1, 2], "top": [[3], [4]]}

    @pytest.mark.parametrize("following", [["next_arm", "next_puck"], ["next_puck", "next_arm"], ["after", "moved"]])
    def test_listed_parts_of_the_next_observation(self, file, following):
        values = {"next_arm": [[2], [3]], "next_puck": [[6], [7]], "after": [[2], [3]], "moved": [[6], [7]]}
        npz(file, arm=[[1], [2]], puck=[[5], [6]], act=[0, 0], **{name: values[name] for name in following})
        (found,), _ = imported(file, mapping={"observation": ["arm", "puck"], "next_observation": following})
        assert found["observation"] == {"arm": [[1], [2], [3]], "puck": [[5], [6], [7]]}

    def test_actions_that_are_tuples_with_words(self, tmp_path):
        actions = [(1, "clockwise"), (0, "back"), (1, "clockwise")]
        (tmp_path / "a.csv").write_text("obs,act\n" + "".join(f'0,"{action}"\n' for action in actions))
        (tmp_path / "a.pkl").write_bytes(pickle.dumps({"obs": [0] * 3, "act": actions}))
        for name in ("a.csv", "a.pkl"):
            assert run(tmp_path / name)[1][0]["action"] == [1, 0, 1]

    def test_a_clock_is_not_offered_as_the_reward(self, file):
        assert "timestamp" not in notes(imported(npz(file, obs=[0, 1], act=[0, 0], timestamp=[0.0, 0.1]))[1])

    def test_nans_are_counted(self, file):
        report = imported(npz(file, obs=[[0, np.nan], [1, 1], [np.nan] * 2], act=[0, 1, 0]))[1]
        assert "observation is NaN in 2 steps" in notes(report)


class TestSources:
    def test_each_episode_knows_its_file_and_its_split(self, tmp_path):
        for number, name in enumerate(["cube.npz", "cube-val.npz", "more/interval.npz"]):
            npz(tmp_path / "data" / name, obs=[number], act=[0])
        dr.import_data([tmp_path / "data", npz(tmp_path / "one.npz", obs=[9], act=[0])], tmp_path / "a.zarr")
        store = dr.open(tmp_path / "a.zarr")
        assert [store.episode_info(number) for number in range(4)] == [
            {"source_file": "cube-val.npz", "split": "val"},
            {"source_file": "cube.npz", "split": "train"},
            {"source_file": "more/interval.npz"},
            {"source_file": "one.npz"},
        ]

    def test_a_key_called_source_file_keeps_its_values(self, file):
        for number, value in enumerate(["mine", [5, 6]]):
            dr.import_data(npz(file, obs=[0, 1], act=[0, 0], source_file=value), file.parent / f"{number}.zarr")
        assert dr.open(file.parent / "0.zarr").episode_info(0) == {"source_file": "mine"}
        assert dr.open(file.parent / "1.zarr").episode(0)["source_file"].tolist() == [5, 6]

    def test_dopamines_checkpoints(self, tmp_path):
        steps = np.concatenate([np.r_[0, 0, 0, 10 * episode + np.arange(1, 5)] for episode in range(4)])
        (tmp_path / "logs").mkdir()
        for checkpoint, added in enumerate([14, 28]):
            ring = np.zeros(20, int)
            ring[np.arange(added) % 20] = steps[:added]
            arrays = {"observation": ring[:, None], "action": ring, "reward": ring, "terminal": ring % 10 == 4}
            for name, array in ({f"$store$_{name}": a for name, a in arrays.items()} | {"add_count": added}).items():
                with gzip.open(tmp_path / f"logs/{name}_ckpt.{checkpoint}.gz", "wb") as file:
                    np.save(file, array)
        found, _ = imported(tmp_path / "logs")
        assert [each["action"] for each in found] == [[10 * n + t for t in range(1, 5)] for n in range(4)]
        assert "damaged" not in refused(tmp_path / "logs/$store$_action_ckpt.0.gz", "import their folder")

    def test_a_tianshou_vector_buffer_without_its_own_size(self, tmp_path):
        class Buffer:
            def __init__(self, **attributes):
                vars(self).update(attributes)

        rows = np.array([1, 2, 0, 11, 12, 0])
        rings = [Buffer(maxsize=3, _index=2, _size=2)] * 2
        buffer = Buffer(maxsize=6, buffers=rings, _meta={"obs": rows, "act": rows, "obs_next": rows + 1})
        dr.import_data(buffer, tmp_path / "a.zarr")
        assert outline(episodes(tmp_path / "a.zarr")) == [([1, 2, 3], "cut"), ([11, 12, 13], "cut")]

    def test_info_points_to_a_dry_run(self, file):
        assert "--dry-run" in CliRunner().invoke(cli, ["info", str(npz(file, **transitions()))]).output
