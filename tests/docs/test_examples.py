import re
import subprocess
import sys
from pathlib import Path

import pytest

import diskreplay as dr

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout


@pytest.mark.sweep
def test_cloning_cartpole_learns_to_balance(tmp_path):
    pytest.importorskip("gymnasium")
    pytest.importorskip("torch")
    path = tmp_path / "cartpole.zarr"
    output = run("clone_cartpole.py", path, "--epochs", 8, "--episodes", 3)
    store = dr.open(path)
    before, after = store.online.episodes["return"].reshape(2, 3).mean(1)
    assert len(store.expert) == 3000 and before < 100 and after > 450
    assert f"after training: {after:.1f}" in output


@pytest.mark.sweep
def test_a_second_process_learns_from_the_atari_ring(tmp_path):
    pytest.importorskip("gymnasium")
    pytest.importorskip("ale_py")
    path = tmp_path / "pong.zarr"
    output = run("atari_ring.py", path, "--steps", 4000, "--capacity", 2500, "--updates", 600)
    store = dr.open(path)
    assert (len(store), store.capacity, store.compress) == (2500, 2500, True)
    assert "600 batches with observations of shape (32, 4, 84, 84)" in output
    assert int(re.search(r"explains: (-?\d+)%", output)[1]) > 5
    assert sum(file.stat().st_blocks * 512 for file in path.rglob("*")) < 2500 * 84 * 84 / 4


def test_teleoperating_keeps_the_good_takes(tmp_path):
    pytest.importorskip("simplejpeg")
    output = run("teleoperate.py", tmp_path / "robot.zarr", "--seconds", 0.4)
    assert "Kept 2 takes, with 24 steps." in output and "(4, 1, 120, 160, 3)" in output


@pytest.mark.sweep
def test_rlpd_trains_on_demonstrations_and_its_own_steps(tmp_path, monkeypatch):
    pytest.importorskip("gymnasium")
    pytest.importorskip("optax")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling takes longer than these steps do
    output = run("rlpd_pendulum.py", tmp_path / "pendulum.zarr", "--steps", 20, "--episodes", 1)
    store = dr.open(tmp_path / "pendulum.zarr")
    assert (len(store.expert), len(store.online)) == (2000, 20)
    demonstrator, before, after = map(int, re.findall(r"return (-?\d+)", output))
    assert demonstrator > before != after


@pytest.mark.sweep
def test_a_policy_learns_to_reach_from_chunks_of_relative_actions(tmp_path):
    pytest.importorskip("torch")
    before, after = map(int, re.findall(r"(\d+)%", run("reach_from_demos.py", tmp_path / "reach")))
    assert before < 10 and after > 90
