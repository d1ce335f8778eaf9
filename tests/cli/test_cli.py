import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from diskreplay_cli import sample_command
from diskreplay_cli.main import COMMANDS
from editing_model import contents, episode, numbers, one_kind_is_quick, read, run, write

import diskreplay as dr

ROOT = Path(__file__).parents[2]
EPISODES = [
    episode(0, 4, "truncated", expert=True, info={"task": "lift"}),
    episode(1, 2, info={"task": "push"}),
    episode(2, 6, "cut", info={"task": "[red]\x1b[2J"}),
]


@pytest.fixture
def path(make_store):
    with write(make_store(), EPISODES) as store:
        return store.path


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def modules_loaded_by(*arguments):
    script = "import sys; from diskreplay_cli.main import cli; cli(standalone_mode=False); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_examples(command):
    assert f"\n  {command} " in run("--help")
    assert f"diskreplay {command} " in run(command, "--help").partition("Examples:")[2]


def test_a_name_that_the_terminal_cannot_show_is_spelled_out(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        store.add_episode(observation=[0, 1], action=[0], höhe=[2])
    command = [sys.executable, "-m", "diskreplay_cli.main", "info", store.path]
    assert rb"h\xf6he" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_help_loads_no_heavy_library():
    assert not modules_loaded_by("--help") & {"numpy", "zarr", "h5py", "rich", "jinja2"}


def test_merging_zarr_stores_loads_no_other_format(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        write(store, EPISODES)
    loaded = modules_loaded_by("merge", store.path, store.path, "-o", tmp_path / "out.zarr")
    assert not loaded & {"zarr", "h5py", "pyarrow", "jinja2"}


@pytest.mark.parametrize("piece", [1, 2, 100])
@one_kind_is_quick
def test_info_as_json(path, monkeypatch, piece):
    monkeypatch.setattr("diskreplay.tools.describe.EPISODES_AT_ONCE", piece)
    summary = strict_json(run("info", path, "--json", "--stats", "--episodes"))
    assert [summary[key] for key in ("steps", "episodes", "expert_steps", "reward_sum")] == [12, 3, 4, 36]
    assert summary["fields"]["observation"] == {"dtype": "float32", "shape": [1], "codec": "raw"}
    assert summary["ends"] == {"open": 0, "terminated": 1, "truncated": 1, "cut": 1}
    assert summary["segments"]["online"]["return"] == {"mean": 15, "min": 3, "max": 27}
    rewards = np.concatenate([each.rewards for each in EPISODES])
    assert summary["stats"]["reward"] == pytest.approx({"mean": 3, "std": rewards.std(), "min": 0, "max": 7})
    assert [(row["position"], row["length"], row["task"]) for row in summary["episode_list"]] == [
        (position, len(each.rewards), each.info["task"]) for position, each in enumerate(EPISODES)
    ]


@one_kind_is_quick
def test_statistics_of_a_field_pool_its_elements(make_store):
    actions = np.random.default_rng(0).normal([0, 10], [1, 3], (50, 2))
    store = make_store()
    store.add_episode(observation=np.zeros((51, 40, 40), np.uint8), action=actions)
    stats = dr.describe(store, stats=True)["stats"]
    assert stats["action"]["std"] == pytest.approx(actions.std())
    assert stats["action"]["elements"]["mean"] == pytest.approx(actions.mean(0))
    assert stats["observation"] == {"mean": 0, "std": 0, "min": 0, "max": 0}


@one_kind_is_quick
def test_info_as_a_table_shows_users_text_as_text(path):
    text = run("info", path, "--stats", "--episodes")
    lines = [line.split() for line in text.splitlines()]
    assert ["steps", "12"] in lines and ["observation", "float32", "(1,)"] in lines
    assert ["online", "8", "2", "15", "3", "27", "4", "2", "6"] in lines
    assert r"task='[red]\x1b[2J'" in text


@pytest.mark.parametrize("episodes", [[], [episode(0, reward=np.nan, info={"score": np.inf})]], ids=["empty", "nan"])
@one_kind_is_quick
def test_info_without_numbers_to_show(make_store, episodes):
    with write(make_store(), episodes) as store:
        pass
    summary = strict_json(run("info", store.path, "--json", "--stats", "--episodes"))
    assert summary["reward_sum"] == (None if episodes else 0)
    assert len(summary["episode_list"]) == len(episodes)
    assert ("not finite" in run("info", store.path, "--stats", "--episodes")) == bool(episodes)


@pytest.mark.parametrize(
    ("options", "row"),
    [
        ("--expert-ratio 0.5", "next_observation float32 (4, 1)"),
        ("--n-step 2 --frame-stack 3", "observation float32 (4, 3, 1)"),
        ("--window 2 --field action --prioritized", "action float32 (4, 2)"),
        ("--working-set 2GB --n-step 2", "next_observation float32 (4, 1)"),
    ],
)
@one_kind_is_quick
def test_sample_shows_shapes_and_a_rate(path, options, row):
    text = run("sample", path, "--batch-size", 4, "--seconds", 0, *options.split())
    assert row in " ".join(text.split()) and "batches/s" in text


def test_the_rate_leaves_out_a_loop_that_a_later_batch_compiles(store, monkeypatch):
    """On this test's clock a batch takes one second, and compiling a thousand."""
    now = 0
    loop = numba.njit(lambda: 0)

    def spend_time(batch):
        nonlocal now
        now += 1
        if now == 3:
            now += 1000 + loop()
        return batch

    monkeypatch.setattr(sample_command, "time", SimpleNamespace(perf_counter=lambda: now))
    sampler = dr.Sampler(write(store, EPISODES), 4, transforms=[spend_time])
    assert sample_command.batches_per_second(sampler, 10, update_priorities=False) == 1
    assert loop.signatures


@one_kind_is_quick
def test_editing_commands_in_a_row(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "24 steps (16 expert) in 6 episodes" in run("merge", path, "--expert", copy_of(path), "-o", "all.zarr")
    filters = "--segment expert --where task=lift --where task=push --end terminated --end cut"
    run("resample", "all.zarr", "-o", "some.zarr", *filters.split())
    assert numbers("some.zarr") == [1]
    text = run("resample", "all.zarr", "-o", "train.zarr", "--validation", 0.5, "val.zarr", "--every", 2)
    assert text.count("in 3 episodes") == 2
    assert "Warning: 3 duplicate episodes" in run("report", "all.zarr")
    assert Path("report.html").is_file()


def copy_of(path):
    run("convert", path, path.with_name("copy.zarr"))
    assert read(path.with_name("copy.zarr")) == EPISODES
    return path.with_name("copy.zarr")


@pytest.mark.parametrize("source", ["missing.zarr", "notes.txt", "folder"])
@pytest.mark.parametrize(
    "command", ["info {}", "sample {}", "report {}", "merge {} -o o.zarr", "resample {} -o o.zarr", "convert {} o.zarr"]
)
def test_bad_input_gets_one_message_and_changes_nothing(tmp_path, monkeypatch, command, source):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("not a store")
    Path("folder").mkdir()
    before = contents(tmp_path)
    text = run(*command.format(source).split(), code=1)
    assert text.startswith("Error: ") and source in text
    assert contents(tmp_path) == before


def test_a_terminated_command_removes_its_draft(path, tmp_path):
    script = (
        "import signal; from diskreplay.tools.output import Meter; from diskreplay_cli.main import main;"
        "Meter.add = lambda *_: signal.raise_signal(signal.SIGTERM); main()"
    )
    before = contents(tmp_path)
    done = subprocess.run([sys.executable, "-c", script, "convert", path, tmp_path / "out.zarr"], capture_output=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGTERM, b"")
    assert contents(tmp_path) == before


def test_the_demo_imports_appends_samples_and_exports(tmp_path):
    store, files = tmp_path / "demo.zarr", [ROOT / "data" / f"cartpole_{name}.npz" for name in ("expert", "random")]
    run("import", files[0], store, "--expert")
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "quickstart.py", store], text=True)
    assert "64 rows are expert" in output
    run("export", store, tmp_path / "demo.npz")
    with np.load(tmp_path / "demo.npz") as exported, np.load(files[0]) as expert, np.load(files[1]) as random:
        for key in expert:
            assert np.array_equal(exported[key], np.concatenate([expert[key], random[key]]))
