import tempfile
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from diskreplay_cli import import_command
from hypothesis import given, settings
from hypothesis import strategies as st
from import_support import TRANSITIONS, hdf5, imported, notes, npz, outline, refused, transitions

import diskreplay as dr
from diskreplay.formats.ingest import episode_ends
from diskreplay.formats.ingest.table import LAYOUTS


@pytest.fixture
def file(tmp_path):
    return tmp_path / "demos.npz"


@pytest.mark.parametrize("compressed", [False, True])
def test_a_jump_cuts_the_episode(file, compressed):
    found, report = imported(npz(file, compressed, **transitions()))
    assert outline(found) == TRANSITIONS
    assert [(each["action"], each["reward"]) for each in found] == [([5, 6], [1, 2]), ([7, 8], [3, 4])]
    assert "state -> observation" in report.mapped
    assert "cut where" in notes(report)


def test_successors_never_cross_a_timeout(file):
    arrays = transitions(done=None, timeouts=[0, 1, 0, 0], terminals=[0, 0, 0, 1])
    found, _ = imported(npz(file, **arrays))
    assert outline(found) == [([0, 1, 2], "truncated"), ([10, 11, 12], "terminated")]
    assert [sum(each["reward"]) for each in found] == [3, 7]

    del arrays["next_state"]
    found, report = imported(npz(file, **arrays))
    assert outline(found) == [([0, 1], "truncated"), ([10, 11], "terminated")]
    assert report.without_final == 2


def test_a_one_step_episode_keeps_its_final_observation(file):
    found, _ = imported(npz(file, obs=[5, 6], acts=[0], rews=[1], timeouts=[True]))
    assert outline(found) == [([5, 6], "truncated")]


def test_jumps_are_found_by_bytes(file):
    state, following = [0.0, np.nan, 0.0, 3.0], [np.nan, -0.0, 3.0, 4.0]
    found, _ = imported(npz(file, **transitions(state=state, next_state=following)))
    assert [len(each["action"]) for each in found] == [2, 2]


EPISODES = st.lists(
    st.tuples(st.integers(1, 6), st.sampled_from(["terminated", "truncated", "cut"])), min_size=1, max_size=6
)


@settings(max_examples=40)
@given(EPISODES, st.sampled_from(["next", "closed", "bare", "indices"]), st.integers(1, 7), st.booleans())
@pytest.mark.slow
def test_episodes_do_not_depend_on_where_blocks_end(model, layout, block_steps, compressed):
    if layout != "next":
        model = [(length, "truncated" if end == "cut" or layout == "indices" else end) for length, end in model]
    rows = [np.arange(length + 1) + 100 * number for number, (length, _) in enumerate(model)]
    ends = np.array([end if step == length - 1 else "" for length, end in model for step in range(length)])
    first = np.concatenate([each[:-1] for each in rows])
    arrays = {"obs": np.concatenate(rows) if layout in ("closed", "indices") else first, "acts": -first}
    if layout == "indices":
        arrays["indices"] = np.cumsum([length for length, _ in model])[:-1]
    else:
        arrays |= {"terminals": ends == "terminated", "timeouts": ends == "truncated"}
    if layout == "next":
        arrays["next_obs"] = first + 1
    with tempfile.TemporaryDirectory() as folder, patch.object(episode_ends, "BLOCK_BYTES", 80 * block_steps):
        found, _ = imported(npz(Path(folder, "a.npz"), compressed, **arrays))
    kept = [each[:-1] if layout == "bare" else each for each in rows]
    assert outline(found) == [(each.tolist(), end) for each, (_, end) in zip(kept, model, strict=True)]
    assert [each["action"] for each in found] == [(-each[:-1]).tolist() for each in rows]


@pytest.mark.slow
def test_shuffled_transitions_keep_their_pairs(tmp_path, make_store):
    state = np.random.default_rng(0).permutation(200_000) * 2.0
    store = make_store()
    dr.import_data(npz(tmp_path / "a.npz", obs=state, act=state, next_obs=state + 1), store)
    assert store.num_episodes == len(store) == 200_000
    rows = np.concatenate([block.data["observation",] for block in store.blocks()])
    np.testing.assert_array_equal(rows, np.stack([state, state + 1], 1).ravel())


@pytest.mark.parametrize(
    "names",
    [
        "obs acts rews next_obs dones",
        "Observations Actions Rewards Next_Observations Terminals",
        "states actions rewards next_states terminated",
        "s a r sp d",
        "obs act rew obs2 done",
        "state action reward newState is_terminal",
    ],
)
def test_usual_spellings(file, names):
    found, _ = imported(npz(file, **dict(zip(names.split(), transitions().values(), strict=True))))
    assert outline(found) == TRANSITIONS


@pytest.mark.parametrize(
    "flags",
    [
        {"not_done": [[1.0], [1], [1], [0]]},
        {"done": ["False", "False", "False", "True"]},
        {"done": np.array([b"0", b"0", b"0", b"1"])},
        {"done": np.array([0, 0, 0, 1], ">i4").reshape(4, 1, 1)},
    ],
)
def test_flags_in_other_forms(file, flags):
    assert outline(imported(npz(file, **transitions(done=None) | flags))[0]) == TRANSITIONS


def test_done_is_termination_unless_something_says_otherwise(file):
    both = [0, 1, 0, 1]
    for changes, options, ends in [
        ({}, {}, ["terminated", "terminated"]),
        ({}, {"done": "truncated"}, ["truncated", "truncated"]),
        ({"timeouts": [0, 1, 0, 0]}, {}, ["truncated", "terminated"]),
        ({"terminated": [0, 0, 0, 1]}, {}, ["truncated", "terminated"]),
        ({"done": None, "terminated": both, "truncated": both}, {}, ["terminated", "terminated"]),
    ]:
        found, _ = imported(npz(file, **transitions(**{"done": both} | changes)), **options)
        assert [each["end"] for each in found] == ends


@pytest.mark.parametrize(
    "flags",
    [
        {"terminated": [0, 0, 0, 1], "truncated": [0, 1, 0, 0]},
        {"done": [0, 1, 0, 1], "timeouts": [0, 1, 0, 0]},
        {"done": [0, 1, 0, 1], "not_done": [1, 1, 1, 0]},
    ],
)
def test_done_truncated_keeps_the_terminations_that_a_file_tells_apart(file, flags):
    found, report = imported(npz(file, **transitions(done=None) | flags), done="truncated")
    assert [each["end"] for each in found] == ["truncated", "terminated"]
    assert "--done truncated, where two flags" in notes(report)


def test_an_end_without_a_reason_is_a_truncation(file):
    npz(file, **transitions(done=None, next_state=None, episode_starts=[1, 0, 1, 0]))
    assert outline(imported(file)[0]) == [([0, 1], "truncated"), ([10, 11], "truncated")]
    assert outline(imported(file, done="terminated")[0]) == [([0, 1], "terminated"), ([10, 11], "terminated")]


def test_one_spare_observation_closes_only_an_unfinished_episode(file):
    npz(file, obs=[0, 1, 10, 11, 12], act=[0] * 4, done=[0, 1, 0, 0])
    assert outline(imported(file)[0]) == [([0, 1], "terminated"), ([10, 11, 12], "cut")]
    npz(file, obs=[0, 1, 10, 11, 20], act=[0] * 4, done=[0, 1, 0, 1])
    assert outline(imported(file)[0]) == [([0, 1], "terminated"), ([10, 11], "terminated")]


def test_an_episode_never_borrows_the_next_ones_first_observation(file):
    found, _ = imported(npz(file, obs=[0, 1, 10, 11, 12], act=[0] * 4, episode=[0, 0, 1, 1]))
    assert [each["observation"] for each in found] == [[0, 1], [10, 11, 12]]


def test_a_single_flag_is_about_the_whole_file(file):
    (found,), _ = imported(npz(file, qpos=[7, 8, 9], obs=[0, 1, 2], act=[0, 0], terminated=True, timeout=500))
    assert (found["end"], found["qpos"], found["info"]) == ("terminated", [7, 8], {"timeout": 500})


def test_extras_and_info_are_kept_or_named(file):
    extras = {"log_prob": [1.0, 2, 3, 4], "weight": [4, 3, 2, 1], "seed": 7, "task": list("aabb"), "mean": [0.0, 1, 2]}
    found, report = imported(npz(file, **transitions(), **extras))
    assert (found[1]["log_prob"], found[1]["source_weight"]) == ([3, 4], [2, 1])
    assert [each["info"] for each in found] == [{"seed": 7, "task": "a"}, {"seed": 7, "task": "b"}]
    assert [note.split(":")[0] for note in report.skipped] == ["mean"]


def test_nested_observations_jump_if_any_part_does(file):
    arrays = {"obs/a": [0, 1, 2], "obs/b": [5, 6, 9], "next_obs/a": [1, 2, 3], "next_obs/b": [6, 7, 10], "act": [0] * 3}
    found, _ = imported(npz(file, **arrays))
    assert [each["observation"] for each in found] == [{"a": [0, 1, 2], "b": [5, 6, 7]}, {"a": [2, 3], "b": [9, 10]}]


def test_the_unused_part_of_a_buffer_is_left_out(file):
    arrays = {name: np.pad(array, (0, 6)) for name, array in transitions().items()}
    found, report = imported(npz(file, True, **arrays, ptr=4, size=4))
    assert outline(found) == TRANSITIONS
    assert "never filled" in notes(report)


@pytest.mark.parametrize("compressed", [False, True])
def test_fortran_order_and_big_endian(file, compressed):
    rows = np.arange(30_003.0).reshape(-1, 3)
    npz(file, compressed, obs=np.asfortranarray(rows), act=np.arange(10_000, dtype=">i4"))
    (found,), _ = imported(file)
    assert (found["observation"], found["action"]) == (rows.tolist(), list(range(10_000)))


def test_a_structured_array(tmp_path):
    arrays = transitions()
    np.save(tmp_path / "buffer.npy", np.rec.fromarrays(list(arrays.values()), names=list(arrays)))
    assert outline(imported(tmp_path / "buffer.npy")[0]) == TRANSITIONS


def records(**columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


@pytest.mark.parametrize("container", ["npz", "hdf5", "folder"])
def test_a_structured_array_for_each_episode(tmp_path, container):
    arrays = {"episode_0": records(obs=[0, 1], action=[5, 6]), "episode_1": records(obs=[2, 3, 4], action=[7, 8, 9])}
    source = tmp_path / f"demos.{container}"
    if container == "npz":
        npz(source, **arrays)
    elif container == "hdf5":
        hdf5(source, arrays)
    else:
        source.mkdir()
        for name, array in arrays.items():
            np.save(source / name, array)
    assert outline(imported(source)[0]) == [([0, 1], "truncated"), ([2, 3, 4], "truncated")]


def test_structured_arrays_with_the_same_fields_do_not_replace_each_other(file):
    steps = records(obs=[0, 1], action=[5, 6])
    refused(npz(file, train=steps, test=steps), "train/obs", "test/obs")
    refused(npz(file, **{"a": steps, "b": steps, "a/obs": [2, 3]}), "same name")

    found, _ = imported(npz(file, obs=[2, 3], action=[7, 8], log=steps))
    assert (found[0]["observation"], found[0]["action"]) == ([2, 3], [7, 8])


class TestMapping:
    @pytest.mark.parametrize(
        "mapping",
        [
            {"observation": "before", "next_observation": "after"},
            {"before": "observation", "after": "next_observation"},
            {"state": "before", "after": "next_state"},
        ],
    )
    def test_either_direction(self, file, mapping):
        npz(file, **dict(zip(["before", "action", "reward", "after", "done"], transitions().values(), strict=True)))
        refused(file, "before (4,)", "--map observation=before")
        assert outline(imported(file, mapping=mapping)[0]) == TRANSITIONS

    def test_two_candidates_need_a_choice(self, file):
        npz(file, obs=[1, 2], state=[3, 4], action=[0, 0])
        refused(file, "obs and state", "--map observation=obs")
        (found,), _ = imported(file, mapping={"observation": "state"})
        assert (found["observation"], found["obs"]) == ([3, 4], [1, 2])

    def test_several_keys_make_a_vector_or_a_dict(self, file):
        npz(file, x=[1, 2], y=[3, 4], rgb=[[5], [6]], action=[0, 0])
        assert imported(file, mapping={"observation": ["y", "x"]})[0][0]["observation"] == [[3, 1], [4, 2]]
        (found,), _ = imported(file, mapping={"observation": ["x", "rgb"], "skip": "y"})
        assert found["observation"] == {"x": [1, 2], "rgb": [[5], [6]]}
        assert "y" not in found

    def test_a_key_that_is_not_there(self, file):
        refused(npz(file, **transitions()), "--map reward=gain", "state (4,)", mapping={"reward": "gain"})

    def test_ends_under_an_unknown_name_are_not_overlooked(self, file):
        npz(file, **transitions(done=None, next_state=None, over=[0, 1, 0, 1]))
        refused(file, "--map done=over")
        assert len(imported(file, mapping={"done": "over"})[0]) == 2
        assert imported(file, mapping={"over": "over"})[0][0]["over"] == [0, 1, 0, 1]

    @pytest.mark.parametrize(("role", "flags"), [("done", [0, 0, 0, 1]), ("not_done", [1, 1, 1, 0])])
    def test_nor_are_terminations_where_jumps_show_the_ends(self, file, role, flags):
        found, report = imported(npz(file, **transitions(done=None, over=flags)))
        assert [each["end"] for each in found] == ["cut", "cut"]
        assert f"--map {role}=over" in notes(report)
        assert outline(imported(file, mapping={role: "over"})[0]) == TRANSITIONS


class TestLayouts:
    GRID = np.array([[0, 1, 2, 3], [10, 11, 12, 13]])

    @pytest.mark.parametrize("compressed", [False, True])
    def test_episodes_by_steps(self, file, compressed):
        npz(file, compressed, obs=self.GRID[..., None], acs=-self.GRID[:, :3], rews=np.ones((2, 3)), ep_rets=[3, 4])
        found, _ = imported(file)
        assert outline(found) == [(rows[:, None].tolist(), "truncated") for rows in self.GRID]
        assert (found[1]["action"], found[1]["info"]) == ([-10, -11, -12], {"ep_rets": 4})

    @pytest.mark.parametrize("more", [{"lengths": [2, 4]}, {"done": [[0, 1, 1, 1], [0, 0, 0, 1]]}])
    def test_padding_is_dropped(self, file, more):
        found, report = imported(npz(file, obs=self.GRID, act=self.GRID, rew=self.GRID, **more))
        assert [each["observation"] for each in found] == [[0, 1], [10, 11, 12, 13]]
        assert "padding" in notes(report)

    @pytest.mark.parametrize("more", [{"ep_rets": [3.0, 4]}, {"lengths": [4, 4]}])
    def test_discrete_actions_by_episodes_need_a_sign(self, file, more):
        arrays = {"obs": self.GRID[..., None], "acs": self.GRID}
        assert "the first axis counts steps" in notes(imported(npz(file, **arrays))[1])
        assert [each["action"] for each in imported(npz(file, **arrays, **more))[0]] == self.GRID.tolist()

    @pytest.mark.parametrize(
        ("name", "values"), [("traj_lengths", [3, 2]), ("episode_ends", [3, 5]), ("episode_starts", [0, 3])]
    )
    @pytest.mark.parametrize("episodes", [([0, 1, 2], [10, 11]), ([0, 1, 2, 3], [10, 11, 12])])
    def test_flat_arrays_with_a_list_of_episodes(self, file, name, values, episodes):
        arrays = {"obs": np.concatenate(episodes), "actions": range(5), "success": [True, False]}
        found, _ = imported(npz(file, **arrays, **{name: values}))
        assert outline(found) == [(each, "truncated") for each in episodes]
        assert (found[1]["action"], found[1]["info"]) == ([3, 4], {"success": False})
        refused(npz(file, **arrays, **{name: [2, 4]}), f"--map skip={name}")

    @pytest.mark.parametrize(
        "flags",
        [
            {"dones_float": [0, 1, 0, 1], "masks": [1, 1, 1, 0]},
            {"not_done": [1, 1, 1, 0], "done": [0, 1, 0, 1]},
            {"done": [0, 1, 0, 1], "dw": [0, 0, 0, 1]},
            {"done": [0, 1, 0, 1], "TimeLimit.truncated": [0, 1, 0, 0]},
            {"term": [0, 0, 0, 1], "trunc": [0, 1, 0, 0]},
        ],
    )
    def test_two_flags_tell_time_limits_from_terminations(self, file, flags):
        found, _ = imported(npz(file, **transitions(done=None), **flags))
        assert outline(found) == [([0, 1, 2], "truncated"), ([10, 11, 12], "terminated")]

    def test_steps_by_environments(self, file):
        steps = self.GRID.T
        found, _ = imported(npz(file, obs=steps[:3], next_obs=steps[1:], act=steps[:3], rew=steps[:3]))
        assert outline(found) == [(rows.tolist(), "cut") for rows in self.GRID]

    def test_steps_by_one_environment(self, file):
        found, _ = imported(npz(file, obs=np.ones((3, 1, 4)), act=np.ones((3, 1, 2)), rew=np.ones((3, 1))))
        assert (np.shape(found[0]["observation"]), np.shape(found[0]["action"])) == ((3, 4), (3, 2))

    @pytest.mark.parametrize("pattern", ["{name}_{number}", "episode_{number}/{name}"])
    def test_numbered_episodes_come_in_order(self, file, pattern):
        arrays = {
            pattern.format(name=name, number=number): [number] * rows
            for number in (0, 1, 10, 2)
            for name, rows in (("obs", 3), ("actions", 2))
        }
        assert [each["observation"] for each in imported(npz(file, **arrays))[0]] == [[n] * 3 for n in (0, 1, 2, 10)]

    def test_ogbench(self, file):
        npz(file, observations=[0, 1, 2, 9, 10, 11], actions=[5, 6, 0, 0, 7, 0], terminals=[0, 0, 1, 1, 0, 1])
        found, _ = imported(file)
        assert outline(found) == [([0, 1, 2], "truncated"), ([10, 11], "truncated")]
        assert [each["action"] for each in found] == [[5, 6], [7]]
        assert len(imported(file, mapping={"terminated": "terminals"})[0]) == 3

    def test_drq_rows_are_shifted(self, tmp_path):
        for index, discount in ((10, 0), (2, 1)):
            arrays = {"action": [0, 5, 6], "reward": [[0], [1], [2]], "discount": [[1], [1], [discount]]}
            npz(
                tmp_path / f"buffer/20240131T120000_{index}_2.npz",
                observation=[index, 1, 2],
                physics=[7, 8, 9],
                **arrays,
            )
        found, _ = imported(tmp_path / "buffer")
        assert outline(found) == [([2, 1, 2], "truncated"), ([10, 1, 2], "terminated")]
        assert (found[0]["action"], found[0]["reward"], found[0]["physics"]) == ([5, 6], [1, 2], [7, 8])

    def test_dreamer_v2_rows_are_shifted(self, tmp_path):
        flags = {"is_first": [1, 0, 0], "is_last": [0, 0, 1], "is_terminal": [0, 0, 1]}
        path = tmp_path / "20240131T120000-abc-2.npz"
        (found,), _ = imported(npz(path, image=[0, 1, 2], action=[0, 5, 6], reward=[0, 1, 2], log_x=[0] * 3, **flags))
        assert (found["observation"], found["end"]) == ({"image": [0, 1, 2]}, "terminated")
        assert (found["action"], found["reward"]) == ([5, 6], [1, 2])

    def test_rlds_rows_are_not_shifted(self, file):
        flags = {"is_first": [1, 0, 0], "is_last": [0, 0, 1], "is_terminal": [0, 0, 1]}
        arrays = {"observation": [0, 1, 2], "action": [5, 6, 0], "reward": [0, 2, 0], **flags}
        for more, options in [({"discount": [1, 0, 0]}, {}), ({}, {"layout": "aligned"})]:
            (found,), _ = imported(npz(file, **arrays, **more), **options)
            assert (found["action"], found["reward"], found["end"]) == ([5, 6], [0, 2], "terminated")

    def test_dreamer_v3_follows_successors(self, tmp_path):
        def chunk(name, image, terminal):
            image = np.array([*image, 99])  # a row past the count in the name
            flags = {"is_first": image % 10 == 0, "is_last": image == terminal, "is_terminal": image == terminal}
            npz(tmp_path / f"replay/20240131T{name}.npz", image=image, action=-image, reward=image % 10, **flags)

        chunk("120000F1-a-c-2", [0, 1], None)
        chunk("120000F2-b-gone-3", [20, 21, 22], None)
        chunk("120000F3-c-0-4", [2, 3, 10, 11], 3)
        found, _ = imported(tmp_path / "replay")
        assert outline(found) == [
            ({"image": [0, 1, 2, 3]}, "terminated"),
            ({"image": [10, 11]}, "truncated"),
            ({"image": [20, 21, 22]}, "truncated"),
        ]
        assert (found[0]["action"], found[0]["reward"]) == ([0, -1, -2], [1, 2, 3])

    def test_a_folder_of_npy_files_for_each_episode(self, tmp_path):
        for number in (10, 9):
            (folder := tmp_path / f"demos/episode_{number}").mkdir(parents=True)
            for name, values in {"obs_rgb": [number, 1, 2], "obs_state": [3, 4, 5], "actions": [0, 1]}.items():
                np.save(folder / name, values)
        found, _ = imported(tmp_path / "demos")
        assert [each["observation"] for each in found] == [{"rgb": [n, 1, 2], "state": [3, 4, 5]} for n in (9, 10)]

    def test_npy_files_named_after_their_run(self, tmp_path):
        (tmp_path / "buffers").mkdir()
        for name, values in transitions().items():
            np.save(tmp_path / f"buffers/Robust_Hopper_0_{name}", values)
        assert outline(imported(tmp_path / "buffers")[0]) == TRANSITIONS


def rows(action, reward, **more):
    """One episode under the keys that Dreamer and RLDS share, with a row for its final observation."""
    steps = np.arange(len(action))
    flags = {"is_first": steps == 0, "is_last": steps == steps[-1], "is_terminal": steps == steps[-1]}
    return {"observation": steps, "action": action, "reward": reward, **flags, **more}


def steps_of(source, **options):
    return [(each["action"], each["reward"]) for each in imported(source, **options)[0]]


class TestLateRows:
    def test_a_discrete_zero_is_not_taken_for_a_dummy(self, tmp_path):
        for first in (0, 1):
            npz(tmp_path / f"rlds/{first}.npz", **rows([first, 2, 3, 0], [0, 0, 1, 0]))
        refused(tmp_path / "rlds", "0.npz", "--layout aligned", "--layout late-action-reward")
        assert steps_of(tmp_path / "rlds", layout="aligned") == [([0, 2, 3], [0, 0, 1]), ([1, 2, 3], [0, 0, 1])]

    def test_a_last_reward_of_zero_does_not_show_rlds(self, file):
        npz(file, **rows([1, 2, 3, 0], [0, 1, 0, 0]))
        assert "late-action-reward" not in refused(file, "--layout aligned", "--layout late-reward")
        assert steps_of(file, layout="late-reward") == [([1, 2, 3], [1, 0, 0])]

    def test_last_rows_that_no_layout_would_drop(self, file):
        refused(npz(file, **rows([1, 2, 3], [0, 0, 1])), "--layout aligned", "--layout late-reward")

    @pytest.mark.parametrize(
        ("arrays", "steps"),
        [
            (rows([0, 2, 0], [4, 0, 0]), ([0, 2], [4, 0])),
            (rows([0, 2, 0], [0, 4, 0], discount=[1, 0, 0]), ([0, 2], [0, 4])),
            (rows([0, 2, 0], [0, 4, 0], discount=[1, 1, 0], is_terminal=[0, 0, 0]), ([0, 2], [0, 4])),
            (rows([1, 2, 0], [0, 0, 0]), ([1, 2], [0, 0])),
            (rows([1, 2, 0], [0, 0, 4]), ([1, 2], [0, 4])),
            (rows([1, 2, 0], [np.nan, 3, 4]), ([1, 2], [3, 4])),
            (rows([0, 2, 0], [0, 4, 0], stepid=np.ones((3, 20), np.uint8)), ([0, 2], [4, 0])),
            (rows([0, 0.5, 1], [0, 4, 0]), ([0.5, 1], [4, 0])),
            (rows([[0, 0], [0, 1], [1, 0]], [0, 4, 0]), ([[0, 1], [1, 0]], [4, 0])),
            (rows([[0.0, 0], [2, 1], [1, 3]], [0, 4, 0]), ([[2, 1], [1, 3]], [4, 0])),
        ],
    )
    def test_signs_that_leave_one_reading(self, file, arrays, steps):
        assert steps_of(npz(file, **arrays)) == [steps]

    @pytest.mark.parametrize("action", [[0.0, 2, 1, 1], [[0, 0], [2, 1], [1, 1], [1, 0]], [0, 0, 0.5, 0.5]])
    def test_zeros_that_a_policy_may_choose(self, file, action):
        refused(npz(file, **rows(action, [0, 4, 0, 0])), "--layout late-action-reward")

    @pytest.mark.parametrize("left_out", ["is_last", "is_terminal"])
    def test_dreamer_v2s_file_name_is_a_sign(self, tmp_path, left_out):
        arrays = rows([0, 2, 0], [0, 4, 0])
        del arrays[left_out]
        assert steps_of(npz(tmp_path / "20240131T120000-abc-2.npz", **arrays)) == [([2, 0], [4, 0])]

    def test_every_episode_of_a_file_counts(self, file):
        one, two = rows([0, 2, 0], [0, 1, 0]), rows([1, 2, 0], [3, 4, 0])
        npz(file, **{key: np.concatenate([one[key], two[key]]) for key in one})
        assert steps_of(file) == [([0, 2], [0, 1]), ([1, 2], [3, 4])]

    def test_files_that_disagree(self, tmp_path):
        npz(tmp_path / "mixed/0.npz", **rows([1, 2, 0], [3, 4, 0]))
        npz(tmp_path / "mixed/1.npz", **rows([0, 2, 1], [0, 4, 5]))
        refused(tmp_path / "mixed", "1.npz", "an earlier file", "--layout aligned", "separately")

    def test_a_plain_table_with_drqs_keys(self, file):
        npz(file, observation=[7, 8, 9], action=[0, 1, 2], reward=[0, 0, 1], discount=[1, 1, 1])
        refused(file, "--layout aligned", "--layout late-action-reward")
        assert steps_of(file, layout="aligned") == [([0, 1, 2], [0, 0, 1])]
        assert steps_of(file, layout="late-action-reward") == [([1, 2], [0, 1])]

    def test_drq_terminates_by_a_flat_discount(self, file):
        (found,), report = imported(
            npz(file, observation=[7, 8, 9], action=[0, 0.5, 1], reward=[0, 0, 1], discount=[1, 1, 0])
        )
        assert (found["action"], found["end"]) == ([0.5, 1], "terminated")
        assert set(report.fields) == {"observation", "action", "reward", "source_discount"}

    @pytest.mark.parametrize("layout", ["late-reward", "time-major"])
    def test_a_layout_that_does_not_apply(self, file, layout):
        refused(npz(file, **transitions()), f"--layout {layout} is for", layout=layout)

    def test_the_command_offers_every_layout(self, file):
        (option,) = (each for each in import_command.command.params if each.name == "layout")
        assert tuple(option.type.choices) == LAYOUTS
        with pytest.raises(dr.InvalidInput, match="Give one of aligned"):
            dr.import_data(file, file.with_suffix(".zarr"), layout="rlds")


def rollout(steps, envs, resets=False):
    """Time-major arrays with scattered ends. Each action is its environment's number."""
    rng = np.random.default_rng(0)
    dones, obs = rng.random((steps, envs)) < 0.1, rng.normal(size=(steps, envs, 3))
    for step in range(1, steps if resets else 0):
        obs[step] = np.where(dones[step - 1, :, None], obs[step], obs[step - 1] + obs[step] / 20)
    return {"obs": obs, "actions": np.tile(np.arange(envs), (steps, 1)), "rewards": obs[..., 0], "dones": dones}


class TestAxes:
    def check(self, file, arrays, time_major, **options):
        saved = arrays if time_major else {name: array.swapaxes(0, 1) for name, array in arrays.items()}
        found, _ = imported(npz(file, True, **saved), **options)
        assert all(len(set(each["action"])) == 1 for each in found)
        assert [reward for each in found for reward in each["reward"]] == pytest.approx(arrays["rewards"].T.ravel())

    @pytest.mark.parametrize("shape", [(24, 64), (24, 24), (64, 24)])
    @pytest.mark.parametrize("flagged", [True, False])
    def test_the_longer_axis_is_no_sign(self, file, shape, flagged):
        arrays = rollout(*shape)
        arrays["dones"] &= flagged
        refused(npz(file, **arrays), str(shape), "--layout time-major", "--layout batch-major")
        self.check(file, arrays, True, layout="time-major")
        self.check(file, arrays, False, layout="batch-major")

    @pytest.mark.parametrize("shape", [(24, 64), (64, 4)])
    @pytest.mark.parametrize("time_major", [True, False])
    @pytest.mark.parametrize("sign", ["resets", "next", "starts", "lockstep"])
    def test_signs_of_the_order(self, file, shape, time_major, sign):
        arrays = rollout(*shape, resets=sign == "resets")
        if sign == "next":
            arrays["next_obs"] = np.roll(arrays["obs"], -1, 0)
        elif sign == "starts":
            arrays["episode_starts"] = np.vstack([np.ones(shape[1], bool), arrays.pop("dones")[:-1]])
        elif sign == "lockstep":
            arrays["dones"][:] = np.arange(shape[0])[:, None] % 8 == 7
        self.check(file, arrays, time_major)

    def test_the_option_unfolds_discrete_actions_without_rewards(self, file):
        npz(file, obs=np.ones((3, 2, 4)), act=[[0, 1]] * 3)
        assert [each["action"] for each in imported(file, layout="time-major")[0]] == [[0] * 3, [1] * 3]

    def test_the_option_cannot_overrule_final_observations(self, file):
        npz(file, obs=np.ones((4, 2)), act=np.ones((3, 2)), rew=np.ones((3, 2)))
        refused(file, "the other axis", layout="batch-major")


class TestRings:
    WRAPPED = np.array([10, 11, 12, 3, 4, 5, 6, 7, 8, 9])

    @pytest.mark.parametrize("compressed", [False, True])
    @pytest.mark.parametrize("marks", [{"ptr": 3, "size": 10}, {"ptr": 3}, {"ptr": 13}])
    def test_the_oldest_row_comes_first(self, file, compressed, marks, monkeypatch):
        monkeypatch.setattr(episode_ends, "BLOCK_BYTES", 240)
        npz(file, compressed, obs=self.WRAPPED, act=-self.WRAPPED, done=self.WRAPPED == 5, **marks)
        found, _ = imported(file)
        assert outline(found) == [([3, 4, 5], "terminated"), ([6, 7, 8, 9, 10, 11, 12], "cut")]
        assert found[1]["action"] == [-6, -7, -8, -9, -10, -11, -12]
        assert imported(file, mapping={"skip": "ptr"})[0][0]["observation"] == [10, 11, 12, 3, 4, 5]

    def test_a_full_stable_baselines_buffer(self, file):
        arrays = {"observations": self.WRAPPED, "actions": self.WRAPPED, "dones": [0] * 10, "pos": 3, "full": True}
        assert outline(imported(npz(file, **arrays, next_observations=self.WRAPPED + 1))[0]) == [
            (list(range(3, 14)), "cut")
        ]
        arrays["observations"] = np.where(self.WRAPPED == 3, 13, self.WRAPPED)  # optimize_memory_usage
        assert outline(imported(npz(file, **arrays))[0]) == [(list(range(4, 13)), "cut")]

    @pytest.mark.parametrize(
        ("marks", "rest"), [({"pos": 4, "full": False}, 0), ({"ptr": 4, "size": 10}, 0), ({"ptr": 4, "size": 4}, 1)]
    )
    def test_unfilled_rows(self, file, marks, rest):
        arrays = {name: np.pad(array, (0, 6), constant_values=rest) for name, array in transitions().items()}
        found, report = imported(npz(file, **arrays, **marks))
        assert outline(found) == TRANSITIONS
        assert "never filled" in notes(report)

    def test_a_list_of_episodes_cannot_be_turned(self, file):
        refused(npz(file, obs=self.WRAPPED, act=self.WRAPPED, episode_ends=[6, 10], ptr=3), "--map skip=ptr")


def objects(*values):
    return np.fromiter(values, object, len(values))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class TestPickles:
    def test_nothing_is_unpickled_without_the_flag(self, file, tmp_path):
        trap = objects(*[Trap(tmp_path / "ran")] * 4)
        refused(npz(file, **transitions(state=trap)), "state is pickled", "--allow-pickle")
        refused(npz(file, data=trap), "--allow-pickle")
        found, report = imported(npz(file, **transitions(infos=trap)))
        assert outline(found) == TRANSITIONS
        assert "infos: pickled" in notes(report)
        assert not (tmp_path / "ran").exists()

    def test_rows_of_objects(self, file):
        arrays = {name: objects(*array) for name, array in transitions().items()}
        npz(file, **arrays, infos=objects(*[{"x": n} for n in range(4)]))
        found, _ = imported(file, allow_pickle=True)
        assert (outline(found), found[1]["infos"]) == (TRANSITIONS, {"x": [2, 3]})

    def test_a_pickled_dict(self, file):
        assert outline(imported(npz(file, arr_0=transitions()), allow_pickle=True)[0]) == TRANSITIONS

    def test_ragged_episodes(self, file):
        episodes = [{"obs": np.arange(3), "acts": [1, 2]}, {"obs": np.arange(2), "acts": [3]}]
        by_key = {name: objects(*(each[name] for each in episodes)) for name in ("obs", "acts")}
        for arrays in (by_key, by_key | {"ep_rets": [2.0, 1]}, {"paths": objects(*episodes)}):
            found, _ = imported(npz(file, **arrays), allow_pickle=True)
            assert outline(found) == [([0, 1, 2], "truncated"), ([0, 1], "truncated")]


class TestRefusals:
    @pytest.mark.parametrize("name", list(transitions()))
    @pytest.mark.parametrize("rows", [3, 5])
    def test_mismatched_lengths(self, file, name, rows):
        refused(npz(file, **transitions(**{name: np.zeros(rows)})), "lengths do not match", f"{name} ({rows},)")

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"done": [0, 0.5, 0, 1]}, "done holds 0.5"),
            ({"done": [0, np.nan, 0, 1]}, "done holds nan"),
            ({"done": np.ones((4, 2))}, "one number a step"),
            ({"next_state": np.ones((4, 2))}, "must be alike"),
            ({"state": ["a.txt"] * 4}, "holds text"),
            ({"state": ["a.png"] * 4}, "the image 'a.png', which state names in row 1"),
            ({name: [] for name in transitions()}, "holds no steps"),
        ],
    )
    def test_values_that_cannot_be_used(self, file, changes, cause):
        refused(npz(file, **transitions(**changes)), cause)

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (b"", "empty"),
            (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3\n", "git lfs pull"),
            (b"\n<!DOCTYPE html><html>", "web page"),
            (b"\x80\x04K\x01.", "pickle"),
            (b"hello", "none of the formats"),
        ],
    )
    def test_other_things_under_the_name(self, file, content, cause):
        file.write_bytes(content)
        refused(file, cause)

    @pytest.mark.parametrize(
        ("members", "cause"),
        [
            (["demos/a.npz", "demos/data.pkl"], "Unzip it"),
            (["[Content_Types].xml", "xl/workbook.xml"], "spreadsheet"),
            (["mimetype", "content.xml"], "spreadsheet"),
            (["buffer/data.pkl", "buffer/data/0", "buffer/version"], "damaged"),
            ([], "holds no arrays"),
        ],
    )
    def test_other_zip_files(self, file, members, cause):
        with zipfile.ZipFile(file, "w") as archive:
            for name in members:
                archive.writestr(name, "x")
        refused(file, cause)

    def test_a_truncated_zip(self, file):
        file.write_bytes(npz(file, **transitions()).read_bytes()[:-100])
        refused(file, "truncated")

    @pytest.mark.parametrize("compressed", [False, True])
    def test_a_flipped_bit_in_a_large_array(self, file, compressed):
        rows = np.random.default_rng(0).random((300_000, 4))
        content = bytearray(npz(file, compressed, obs=rows, act=rows[:, 0]).read_bytes())
        content[5_000_000] ^= 1
        file.write_bytes(content)
        refused(file, "damaged")

    def test_a_header_that_claims_more_than_there_is(self, file):
        with zipfile.ZipFile(file, "w") as archive, archive.open("obs.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**14, 4)})
        refused(file, "claims the shape")

    def test_a_step_over_the_limit(self, file):
        refused(npz(file, True, obs=np.zeros((1, 33 << 20), np.uint8), act=[0]), "limit of 32 MiB")
