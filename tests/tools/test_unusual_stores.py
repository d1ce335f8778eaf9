"""Every tool and export, on a store with text extras and array rewards, as it was recorded and after edits."""

import json

import numpy as np
import pandas as pd
import pytest
from editing_model import invoke, run
from export_support import NAMES, contents, export, reimport

import diskreplay as dr
from diskreplay.tools.viewer.app import make_app

TEXTS = ["reach", "grasp ✓", "", "lift " * 60]


def add(store, number, steps=range(8), **options):
    """A step's values tell its episode and its number there."""
    values = 100.0 * number + np.array(steps)
    options = {"truncated": True, "info": {"task": "fold", "take": number}} | options
    subtask = [TEXTS[step // 2] for step in steps]
    observation = np.append(values, values[-1] + 1)[:, None]
    store.add_episode(observation, values[:, None], np.stack([values, values / 2], axis=1), subtask=subtask, **options)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with dr.open(tmp_path_factory.mktemp("expected") / "store.zarr", "a") as store:
        add(store, 0, info={"task": "fold", "take": 0, "success": False})
        add(store, 2, range(1, 7))
        add(store, 3, info={"take": 3})
        add(store, 4, expert=True)
    with dr.open(store.path) as store:
        yield store


@pytest.fixture(scope="module", params=["recorded", "edited"])
def store(request, expected, tmp_path_factory):
    if request.param == "recorded":
        yield expected
        return
    with dr.open(tmp_path_factory.mktemp("edited") / "store.zarr", "a") as store:
        for number in range(5):
            add(store, number, wrong=np.zeros(8))
        store.set_info([0], success=False)
        store.set_info([3], task=None)
        store.trim(2, 1, 7)
        store.mark_expert([4])
        store.delete([1])
        store.drop("wrong")
    with dr.open(store.path) as store:
        yield store


def values(view):
    """`contents`, with text as text and not as the addresses of its strings."""
    episodes = contents(view)
    for position, episode in enumerate(episodes):
        episode["arrays"]["subtask",] = view.episode(position)["subtask"].tolist()
    return episodes


def test_describe_and_info(store):
    summary = dr.describe(store, stats=True)
    assert (summary["steps"], summary["episodes"], summary["expert_steps"]) == (30, 4, 8)
    rewards = np.concatenate([store.episode(position)["reward"] for position in range(4)])
    assert summary["reward_sum"] == rewards.sum() == 1.5 * (28 + 1221 + 2428 + 3228)
    assert summary["fields"]["subtask"]["dtype"] == "text" and "subtask" not in summary["stats"]
    assert summary["stats"]["reward"]["elements"]["max"] == [407, 203.5]
    assert "subtask" in run("info", store.path, "--stats", "--episodes")


def test_the_list_of_episodes_tells_a_missing_value_from_false(store):
    listed = json.loads(run("info", store.path, "--episodes", "--json"))["episode_list"]
    assert [(row["success"], row["task"]) for row in listed] == [
        (False, "fold"),
        (None, "fold"),
        (None, None),
        (None, "fold"),
    ]


def test_sample_and_report(store, tmp_path):
    assert "subtask" in run("sample", store.path, "--seconds", 0, "--batch-size", 4, "--n-step", 2)
    assert dr.report(store, tmp_path / "report.html") == []
    assert "grasp ✓" in (tmp_path / "report.html").read_text()


def test_the_viewer(store):
    client = make_app(store, "", editable=False).test_client()
    plots = client.get(f"/api/episodes/{store.episodes['id'][1]}/plots/0/6").json
    assert plots["texts"] == {"subtask": [[step, text[:100]] for step, text in zip([0, 1, 3, 5], TEXTS, strict=True)]}
    assert [line["lows"][0] for line in plots["numbers"]["reward"]["lines"]] == [201, 100.5]


@pytest.mark.parametrize("suffix", [".zarr", ".h5"])
def test_merge_and_convert(store, expected, tmp_path, suffix):
    with dr.open(tmp_path / "plain.zarr", "a") as plain:
        plain.add_episode(np.zeros((3, 1)), np.zeros((2, 1)), np.zeros((2, 2)))
    with dr.open(dr.merge([store, plain.path], tmp_path / f"merged{suffix}").path) as merged:
        assert values(merged)[:4] == values(expected)
        assert merged.episode(4)["subtask"].tolist() == ["", ""]
    with dr.open(dr.convert(store, tmp_path / f"converted{suffix}").path) as converted:
        assert values(converted) == values(expected)


def test_text_and_numbers_do_not_mix(store, tmp_path):
    with dr.open(tmp_path / "numbers.zarr", "a") as numbers:
        numbers.add_episode(np.zeros((3, 1)), np.zeros((2, 1)), np.zeros((2, 2)), subtask=[1, 2])
    with pytest.raises(dr.InvalidInput, match="subtask is text in"):
        dr.merge([store, numbers.path], tmp_path / "merged.zarr")
    assert "text" in invoke("resample", store.path, "-o", tmp_path / "cast.zarr", "--dtype", "subtask=int8").output


def test_resample(store, expected, tmp_path):
    dr.resample(store, tmp_path / "failed.zarr", where={"success": False})
    with dr.open(tmp_path / "failed.zarr") as failed:
        assert values(failed) == values(expected)[:1]
    dr.resample(store, tmp_path / "sparse.zarr", every=3, where={"take": 2})
    with dr.open(tmp_path / "sparse.zarr") as sparse:
        assert sparse.episode(0)["reward"].tolist() == [[606, 303], [615, 307.5]]
        assert sparse.episode(0)["subtask"].tolist() == [TEXTS[0], TEXTS[2]]


@pytest.mark.parametrize("format", NAMES)
def test_an_export_comes_back_the_same(store, expected, tmp_path, format):
    with reimport(export(store, tmp_path, format).path) as back:
        assert values(back) == values(expected)


def test_a_lerobot_export_has_the_same_steps(store, expected, tmp_path):
    table = pd.read_parquet(dr.export(store, tmp_path / "out", format="lerobot", fps=10).path / "data" / "chunk-000")
    assert table["episode_index"].tolist() == np.repeat(np.arange(4), [8, 6, 8, 8]).tolist()
    for column, name in (("action", "action"), ("next.reward", "reward"), ("subtask", "subtask")):
        rows = np.concatenate([expected.episode(position)[name] for position in range(4)])
        assert np.array_equal(np.array(table[column].tolist()), rows.squeeze())
