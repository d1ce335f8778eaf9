"""Control characters in names, info and paths never reach the terminal."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import COMMANDS, cli

import diskreplay as dr

NAME = "a\x1b]0;title\x07\x1b[2J\x9b2J\u202e\rz"
CONTROLS = set("\x1b\x07\x9b\u202e\r")

LINES = [
    "info {name}.zarr --stats --episodes",
    "info {name}.zarr --stats --episodes --json",
    "sample {name}.zarr --seconds 0 --batch-size 1",
    "sample {name}.zarr --field no{name}",
    "report {name}.zarr -o {name}.html",
    "view missing{name}.zarr --no-browser",
    "export {name}.zarr {name}.npz",
    "export {name}.zarr {name} --format {name}",
    "import {name}-data.npz new{name}.zarr",
    "merge {name}.zarr -o new{name}.zarr",
    "resample {name}.zarr -o new{name}.zarr --drop-field {name}",
    "resample {name}.zarr -o new.zarr --where nothing=1",
    "convert {name}.zarr new{name}.h5",
    "copy {name}.zarr new{name}.zarr",
    "edit {name}.zarr --drop-field {name}",
    "edit {name}.zarr --episode 0 --set note={name}",
    "history {name}.zarr",
    "undo {name}.zarr",
    "tag {name}.zarr {name}",
    "tag {name}.zarr v1",
    "revert {name}.zarr {name}",
    "compact {name}.zarr",
    "verify {name}.zarr",
    "verify missing{name}.zarr",
    "info {name}.zarr {name}",
    "info --{name}",
    "{name}",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dr.open(f"{NAME}.zarr", "a") as store:
        store.add_episode(observation=np.arange(3.0), action=[0, 1], info={f"{NAME}!": NAME}, **{NAME: [np.nan, 1]})
        store.set_info([0], **{f"{NAME}?": 1})
    np.savez(f"{NAME}-data.npz", observation=np.arange(3.0), action=[0, 1], done=[0, 1], **{NAME: [1, 2]})


def test_every_command_is_tried():
    assert {line.split()[0] for line in LINES} >= set(COMMANDS)


@pytest.mark.parametrize("line", LINES)
def test_control_characters_are_spelled_out(line):
    result = CliRunner().invoke(cli, line.format(name=NAME).split(" "), catch_exceptions=False, color=True)
    assert not CONTROLS & set(result.output)
    assert r"\x1b]0;title" in result.output or r"\u001b]0;title" in result.output


def test_a_real_terminal_gets_a_progress_bar_but_no_escape_from_a_warning_or_a_traceback():
    script = (
        "import sys, warnings; from diskreplay.tools.output import Meter; from diskreplay_cli.main import main\n"
        "def fail(*_): warnings.warn(sys.argv[2]); raise RuntimeError(sys.argv[2])\n"
        "Meter.add = fail; main()"
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", script, "convert", f"{NAME}.zarr", "out.zarr"]
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):  # Linux reports the end of a terminal's output as an error
            while more := os.read(ours, 1 << 16):
                shown += more
    os.close(ours)
    assert b"Converting" in shown and b"\x1b[" in shown
    assert rb"UserWarning: a\x1b]0;title" in shown and rb"RuntimeError: a\x1b]0;title" in shown
    assert b"\x1b]0" not in shown and b"\x1b[2J" not in shown


def test_the_librarys_errors_are_safe_to_print():
    with pytest.raises(dr.NotFound) as error:
        dr.open(f"missing{NAME}.zarr")
    assert not CONTROLS & set(str(error.value))
