"""history, tag, undo and revert, and --at on the commands that read."""

import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import cli

import diskreplay as dr


def run(line, status=0):
    result = CliRunner().invoke(cli, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def follow_way_back(output):
    run(output.partition("To take it back: diskreplay ")[2].splitlines()[0])


@pytest.fixture(autouse=True)
def tagged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = np.arange(10.0)
    np.savez("demos.npz", observations=steps, actions=steps, rewards=steps, terminals=steps % 5 == 4)
    follow_way_back(run("import demos.npz 'my store'"))
    run("import demos.npz 'my store'")
    run("tag 'my store' v1")


def test_each_command_that_edits_says_how_to_take_it_back():
    fingerprint = dr.open("my store").fingerprint()
    run("edit 'my store' --episode 0 --delete")
    after = dr.open("my store").fingerprint()
    for line in "edit 'my store' --all --trim 1:", "revert 'my store' v1", "tag 'my store' v2":
        follow_way_back(run(line))
        assert (dr.open("my store").fingerprint(), dr.open("my store").tags) == (after, ["v1"])
    assert "To take it back" not in run("edit 'my store' --all --trim 1: --dry-run")
    assert "delete" in run("undo 'my store'")
    assert fingerprint in run("info 'my store'")
    assert json.loads(run("history 'my store' --json")) == dr.open("my store").history()
    assert 'undoable  import sources=["demos.npz"]' in run("history 'my store'")
    assert "Its tags are 'v1'" in run("revert 'my store' v3", 1)
    assert "no store" in run("undo mistyped", 1).lower()


def test_commands_read_a_tag():
    run("edit 'my store' --episode 0 --delete")
    assert "the tag v1 holds the rest" in run("compact 'my store'")
    assert "held only by tags" in run("info 'my store'")
    assert json.loads(run("info 'my store' --at v1 --json"))["steps"] == 10
    assert "from 10 transitions" in run("sample 'my store' --at v1 --seconds 0.01")
    for line in "export {} out.npz", "convert {} out.h5", "resample {} -o out.zarr", "verify {}":
        assert "10 steps" in run(line.format("'my store'") + " --at v1")
    run("report 'my store' -o report.html --at v1")
    assert "Its tags are 'v1'" in run("view 'my store' --at v3 --no-browser", 1)
    assert dr.open("out.zarr").history()[0]["details"]["inputs"][0]["at"] == "v1"
