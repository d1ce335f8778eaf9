import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from pages import ROOT

import diskreplay as dr

RNG = np.random.default_rng(0)
STATES, ACTIONS = RNG.random((2, 3, 61, 7), np.float32)


@pytest.fixture(autouse=True)
def robot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dr.open("robot.zarr", "a") as store:
        for states, actions in zip(STATES, ACTIONS, strict=True):
            observation = {"state": states, "images": {"top": np.zeros((61, 24, 32, 3), np.uint8)}}
            store.add_episode(observation, actions[:60], terminated=True, info={"task": "lift"})


def run_section(title):
    sections = re.split(r"^## ", (ROOT / "docs/trainers.md").read_text(), flags=re.MULTILINE)
    [section] = [own for own in sections if own.startswith(f"{title}\n")]
    names = {"dr": dr}
    for snippet in re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
        exec(snippet, names)
    return names


def test_datasets():
    page = run_section("Datasets")
    assert page["item"]["action"].shape == (50, 7) and page["item"]["is_pad"]["action"].shape == (50,)
    assert page["stats"]["quantiles"].shape == (2, 7) and page["batch"]["n_steps"].max() == 3


def test_d3rlpy():
    pytest.importorskip("d3rlpy")
    with dr.open("pendulum.zarr", "a") as store:
        for states, actions in zip(STATES, ACTIONS, strict=True):
            store.add_episode(states, actions[:60], np.ones(60), truncated=True)
    assert run_section("d3rlpy")["iql"].grad_step == 10


def test_torchrl():
    pytest.importorskip("torchrl")
    assert run_section("TorchRL")["sample"]["next", "observation"].shape == (256, 3) and len(dr.open("run.zarr")) == 200


def test_openpi_gets_absolute_chunks_and_the_statistics_of_relative_ones():
    item = pickle.loads(pickle.dumps(run_section("openpi")["create_dataset"](50)))[np.int64(61)]
    np.testing.assert_array_equal(item["action"], ACTIONS[1, 1:51])
    assert item["task"] == "lift" and item["action"].flags.writeable  # DeltaActions subtracts in place
    assert item["observation"]["images"]["top"].shape == (24, 32, 3)

    states = STATES[:, :60] * ([1] * 6 + [0])
    chunks = [ACTIONS[:, step : min(step + 50, 60)] - states[:, step, None] for step in range(60)]
    expected = {"state": STATES[:, :60].reshape(-1, 7), "actions": np.concatenate(chunks, 1).reshape(-1, 7)}
    saved = json.loads(Path("assets/CONFIG_NAME/REPO_ID/norm_stats.json").read_text())["norm_stats"]
    assert saved.keys() == expected.keys()
    for key, rows in expected.items():
        assert list(saved[key]) == ["mean", "std", "q01", "q99"]
        right = [rows.mean(0), rows.std(0), *np.quantile(rows, (0.01, 0.99), axis=0)]
        np.testing.assert_allclose(list(saved[key].values()), right, atol=1e-6)
