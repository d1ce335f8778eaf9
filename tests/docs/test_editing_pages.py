"""The recipes for curating run as they are written, and do what they say."""

import re
import shlex

import numpy as np
from editing_model import run
from pages import ROOT, run_page

import diskreplay as dr


def test_the_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_page("docs/editing.md")

    dr.import_data("clean.npz", "again.zarr")
    for path in "robot.zarr", "again.zarr":
        with dr.open(path) as store:
            assert store.episodes["length"].tolist() == [40] * 3
            assert store.episodes["success"].all()
            for position, take in enumerate([0, 1, 3]):
                episode = store.episode(position)
                assert np.allclose(episode["observation"]["joints"][:, 0], np.arange(41) * 0.01 * (take + 1))
                assert (episode["observation"]["wrist"] == 50 * take).all()
                assert episode["embedding"].tolist() == [[50 * take] * 3] * 40

    model = page["reward_model"]
    assert np.array_equal(page["relabelled"]["reward"], model(page["relabelled"]))
    for batch in page["batches"]:
        assert not batch["reward"].any() or np.array_equal(batch["reward"], model(batch))
    with dr.open("replay.zarr") as replay:
        written = dr.Sampler(replay, 1).get(page["batch"]["row_id"].ravel())
        assert np.array_equal(written["latent"], np.tanh(written["observation"]))

    commands = re.findall(r"^diskreplay (.*)", (ROOT / "docs/editing.md").read_text(), re.MULTILINE)
    assert len(commands) == 4
    for command in commands:
        run(*shlex.split(command))
    assert dr.open("robot.zarr").episodes["id"].tolist() == [0, 1]


def test_the_story_of_a_tag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_page("docs/versions.md")
    assert (len(page["tagged"]), len(page["store"])) == (100, 110)
