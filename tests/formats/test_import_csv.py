import numpy as np
import pytest
from import_support import TRANSITIONS, episodes, imported, notes, outline, refused

import diskreplay as dr

CLEAN = "state,action,reward,next_state,done\n0,5,1.5,1,0\n1,6,2,2,0\n10,7,3,11,0\n11,8,4,12,1\n"


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return tmp_path / "log.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n\n,,,,,,\n"),
        "Run 3, on Monday\n\n" + CLEAN,
        "# " + CLEAN,
        "# " + CLEAN.replace(",", " "),
        CLEAN.replace(",", "   ").replace("\n", " \n "),
        CLEAN.upper(),
        CLEAN.replace(",0\n", ",False\n").replace(",1\n", ",TRUE\n"),
        CLEAN.replace("10,7", CLEAN.partition("\n")[0] + "\n10,7"),
        "\n".join(f"{number or ''},{line}" for number, line in enumerate(CLEAN.splitlines())),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    ],
)
def test_as_people_save_it(write, text):
    found, _ = imported(write(text))
    assert outline(found) == TRANSITIONS
    assert (found[0]["action"], found[0]["reward"]) == ([5, 6], [1.5, 2])


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("[ 1.   -2.5]", [1, -2.5]),
        ("[1e-1, -2]", [0.1, -2]),
        ("(1, 2)", [1, 2]),
        ("1 2 3", [1, 2, 3]),
        ("[[1 2 3]\n [4 5 6]]", [[1, 2, 3], [4, 5, 6]]),
        ("array([1., 2.], dtype=float32)", [1, 2]),
        ("tensor([1., 2.], device='cuda:0')", [1, 2]),
        ("tensor([1., 2.], grad_fn=<TanhBackward0>)", [1, 2]),
        ("tensor(0.5, requires_grad=True)", 0.5),
        ("[np.float32(0.5), np.float32(2.0)]", [0.5, 2]),
        ("np.int64(3)", 3),
        ("[ True False]", [True, False]),
    ],
)
def test_arrays_in_cells(write, cell, value):
    assert imported(write(f'obs,act\n"{cell}",0\n"{cell}",1\n'))[0][0]["observation"] == [value, value]


def test_numbered_columns_go_by_their_numbers(write):
    numbers = sorted(range(11), key=str)
    text = ",".join(f"obs_{n}" for n in numbers) + ",action\n" + ",".join(map(str, numbers)) + ",0\n"
    assert imported(write(text))[0][0]["observation"] == [list(range(11))]


@pytest.mark.parametrize("column", ["episode\n0 0 1 1", "episode\nx x y y", "step\n0 1 0 1", "env_id\n3 3 4 4"])
def test_columns_that_show_where_episodes_end(write, column):
    rows = zip(column.split(), ["obs", "0", "1", "10", "11"], ["act", "0", "0", "0", "0"], strict=True)
    assert outline(imported(write("\n".join(map(",".join, rows))))[0]) == [
        ([0, 1], "truncated"),
        ([10, 11], "truncated"),
    ]


def test_episodes_that_take_turns_are_regrouped_and_the_user_is_told(write):
    found, report = imported(write("episode,obs,act\n0,0,0\n1,10,0\n0,1,0\n1,11,0\n"))
    assert [each["observation"] for each in found] == [[0, 1], [10, 11]]
    assert "episodes took turns" in notes(report)


@pytest.mark.slow
def test_a_float_far_down_makes_the_whole_column_float(write):
    (found,), _ = imported(write("obs,act,task\n" + "1,2,é\n" * 100_000 + "1.5,2,é\n"))
    assert (found["observation"][-2:], len(found["action"]), found["info"]) == ([1, 1.5], 100_001, {"task": "é"})


def test_a_flawed_column_can_be_left_out(write):
    found, _ = imported(write(CLEAN.replace("7,3", "7,N/A")), mapping={"skip": "reward"})
    assert outline(found) == TRANSITIONS


def test_extras_may_have_gaps(write):
    (found,), report = imported(write("obs,act,loss,note\n0,0,,1\n1,0,0.5,oops\n"))
    np.testing.assert_array_equal(found["loss"], [np.nan, 0.5])
    assert "note: its cells are not all numbers" in notes(report)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("7,3", "7,"), "line 4: reward is empty"),
        (CLEAN.replace("7,3", "7,N/A"), "line 4: reward is 'N/A'"),
        (CLEAN.replace("7,3", "7,(3)"), "line 4: reward is '(3)'"),
        (CLEAN.replace("7,3", '7,"1,234"'), "line 4: reward is '1,234'"),
        ("obs;act\n1,234;0\n5;0\n", "line 2: obs is '1,234'"),
        ("obs;act\n1.234;0,5\n", "act has decimal commas and obs has points"),
        ("obs,act\n2 694.5,0\n", "line 2: obs is '2 694.5'"),
        ("obs,act\n1,0\n2,right\n", "line 3: act is 'right', not a plain number"),
        ("obs,act\nA,0\nB,1\n", "line 2: obs is 'A'. Replace the column's text with numbers"),
        ("obs,act\n1,0\n2,\n3,1\n", "line 3: act is empty"),
        ("ep,obs,act\n0,1,0\n0,2,\n0,3,1\n0,4,\n", "row 2 of the data has no action, but its episode goes on"),
        ("obs,act,reward\n1,0,\n2,0,1\n3,,\n", "line 2: reward is empty"),
        ("my_obs,my_action\n1,0\n,1\n", "line 3: my_obs is empty"),
        ("state_x,state_y,act\n1,0,0\n2,oops,0\n", "line 3: state_y is 'oops'"),
        ("x,push,task\n1,2,up\n", "no key is recognised"),
        (CLEAN[:-6], "line 5 has 3 cells"),
        (CLEAN.partition("\n")[2], "no header"),
        (CLEAN.partition("\n")[0], "no steps"),
        (CLEAN.replace("done", "reward"), "2 of its columns are called reward"),
        ("obs,act\n[1 2],0\n[1 2 3],0\n", "line 3: obs is '[1 2 3]', not 2 numbers"),
        ("obs,act\n[1 2 ... 8 9],0\n", "NumPy shortened"),
        ("act,obs\n0,[1 2]\n0,[1 2", "line 3"),
        ("x,y,push\n1,2,3\n", "--map observation=KEY --map action=KEY"),
    ],
)
def test_refusals_name_the_line(write, text, cause):
    refused(write(text), cause)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_named(write, encoding):
    refused(write("obs,act,task\n0,0,café\n", encoding), "UTF-8")


@pytest.mark.parametrize("text", ["obs,act\n0,go(left)\n", "obs,act\n0,1\n1,?\n", "obs,act\n0,1\n?,1\n"])
def test_skipping_what_every_step_needs_is_never_advised(write, text):
    assert "skip" not in refused(write(text), "line ").rpartition("log.csv")[2]


class TestFinalRows:
    def test_rows_that_hold_only_a_final_observation(self, write):
        text = "action,episode_id,reward,state,probs\n5,0,1,0,[1 0]\n6,0,2,1,[0 1]\n,0,,2,\n7,1,3,10,[1 0]\n,1,,11,\n"
        found, _ = imported(write(text))
        assert outline(found) == [([0, 1, 2], "truncated"), ([10, 11], "truncated")]
        assert (found[0]["action"], found[0]["reward"], found[0]["probs"]) == ([5, 6], [1, 2], [[1, 0], [0, 1]])

    def test_rewards_that_start_in_the_second_row(self, write):
        found, _ = imported(write("obs,act,reward\n0,5,\n1,6,1\n2,,2\n10,7,\n11,,3\n"))
        assert [each["reward"] for each in found] == [[1, 2], [3]]

    def test_a_reward_in_such_a_row_is_not_dropped_unasked(self, write):
        file = write("obs,act,reward\n0,5,0\n1,6,1\n2,,2\n")
        refused(file, "--layout late-reward", "--layout aligned")
        assert imported(file, layout="late-reward")[0][0]["reward"] == [1, 2]
        (found,), report = imported(file, layout="aligned")
        assert found["reward"] == [0, 1]
        assert "the reward in an episode's last row" in notes(report)


class TestTextActions:
    def test_words_keep_their_numbers_across_imports(self, write, tmp_path):
        dr.import_data(write("obs,action\n0,right\n1,left\n2,\n"), tmp_path / "a.zarr")
        report = dr.import_data(write("obs,action\n0,down\n1,right\n"), tmp_path / "a.zarr", again=True)
        assert "left = 0, right = 1, down = 2" in notes(report)
        with dr.open(tmp_path / "a.zarr") as store:
            assert [each["action"] for each in episodes(store)] == [[1, 0], [2, 1]]
            assert store.attrs["action_labels"] == ["left", "right", "down"]

    def test_words_do_not_join_plain_numbers(self, write, tmp_path):
        dr.import_data(write("obs,action\n0,1\n"), tmp_path / "a.zarr")
        with pytest.raises(dr.InvalidInput, match="no words attached"):
            dr.import_data(write("obs,action\n0,left\n"), tmp_path / "a.zarr")

    def test_an_accent_is_the_same_in_either_form(self, write):
        assert imported(write("obs,action\n0,l\u00e2cher\n1,la\u0302cher\n"))[0][0]["action"] == [0, 0]

    def test_the_cell_that_is_no_word_is_named(self, write):
        refused(write("obs,action\n0,left\n1,left?\n"), "line 3: action is 'left?'")

    def test_two_spellings_of_one_word(self, write):
        refused(write("obs,action\n0,left\n1,Left\n"), "letter case")


class TestFileForEachField:
    FIELDS = (("observations", [[0.5, 1], [2, 3], [4, 5]]), ("actions", [1, 0, 1]), ("rewards", [0.5, 1, 2]))

    @pytest.fixture
    def folder(self, tmp_path):
        (tmp_path / "run").mkdir()
        return tmp_path / "run"

    def check(self, folder):
        (found,), report = imported(folder)
        assert [found[field] for field in ("observation", "action", "reward")] == [rows for _, rows in self.FIELDS]
        return report

    @pytest.mark.parametrize("delimiter", [" ", ",", ";", "\t"])
    @pytest.mark.parametrize("header", [None, "plain", "comment"])
    def test_savetxt(self, folder, delimiter, header):
        for name, rows in self.FIELDS:
            names = delimiter.join(["x", "y"] if name == "observations" else [name]) if header else ""
            comments = "# " if header == "comment" else ""
            np.savetxt(folder / f"expert_{name}.csv", rows, delimiter=delimiter, header=names, comments=comments)
        self.check(folder)

    @pytest.mark.parametrize("options", [{}, {"index": False}, {"index": False, "header": False}])
    def test_pandas(self, folder, options):
        for name, rows in self.FIELDS:
            pytest.importorskip("pandas").DataFrame(rows).to_csv(folder / f"{name}.csv", **options)
        self.check(folder)

    def test_other_files_are_named(self, folder):
        for name, rows in self.FIELDS:
            np.savetxt(folder / f"{name}.csv", rows)
        (folder / "progress.csv").write_text("loss,note\n1,fine\n")
        assert "progress.csv" in notes(self.check(folder))
        refused(folder / "actions.csv", "import their folder")

    def test_episode_ids_and_words(self, folder):
        (folder / "states.csv").write_text("episode,x,y\n0,1,2\n1,3,4\n")
        (folder / "actions.csv").write_text("up\ndown\n")
        found, _ = imported(folder)
        assert [(each["observation"], each["action"]) for each in found] == [([[1, 2]], [1]), ([[3, 4]], [0])]

    @pytest.mark.parametrize(
        ("observations", "actions", "cause"),
        [
            ("Run 3,\n1,2\n3,4\n", "0\n1\n", "line 2 has 2 cells"),
            ("Observations\n1,2\n3,4\n", "0\n1\n", "line 2 has 2 cells"),
            ("n/a,2\n3,4\n5,6\n", "0\n1\n", "line 1: column 1 is 'n/a'"),
            ("#DIV/0!,2\n3,4\n5,6\n", "0\n1\n", "line 1: column 1 is '#DIV/0!'"),
            ("1,5;2\n3;4\n", "0,5\n1,5\n", "the commas in act.csv may be decimal"),
        ],
    )
    def test_what_could_be_misread_is_refused(self, folder, observations, actions, cause):
        (folder / "obs.csv").write_text(observations)
        (folder / "act.csv").write_text(actions)
        refused(folder, cause)

    def test_an_error_names_the_file_and_the_line(self, folder):
        (folder / "obs.csv").write_text("1 2\n3 x\n")
        (folder / "act.csv").write_text("0\n1\n")
        refused(folder, "obs.csv: line 2: column 2 is 'x'")
