"""The snippets of docs/recipes.md and docs/transforms.md, run out of the pages."""

from pathlib import Path

import numpy as np
import pytest
from pages import ROOT, episodes_of, run_page, run_recipes, snippets_by_title, steps_of

import diskreplay as dr

PAGE = "docs/recipes.md"


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)


def run(*titles):
    pytest.importorskip("gymnasium")
    return run_recipes(PAGE, *titles)


def test_each_recipe_is_run_here():
    titles = list(snippets_by_title(PAGE))[1:]
    assert len(titles) == 8
    assert [title for title in titles if f'"{title}")' not in Path(__file__).read_text()] == []


def test_sac_from_demonstrations():
    names, demos = run("SAC from demonstrations"), dict(np.load("data/cartpole_expert.npz"))
    batch, count = names["batch"], len(demos["action"])
    clean = dr.Sampler(names["store"], 1).get(batch["id"])
    assert batch["expert"].tolist() == [True] * 16 + [False] * 48
    assert batch["reward"].tolist() == [100] * 64
    noise = batch["observation"] - clean["observation"]
    assert noise.std() == pytest.approx(0.1 * np.abs(clean["observation"]).mean(), rel=0.5)
    assert np.array_equal(batch["action"], clean["action"])  # integers get no noise
    assert np.array_equal(batch["next_observation"], clean["next_observation"])
    with np.load("runs/sac.npz") as saved:
        for name, column in zip(
            ["state", "action", "reward", "next_state", "done"], zip(*names["played"], strict=True), strict=False
        ):
            assert np.array_equal(saved[name][:count], demos[name])
            assert np.array_equal(saved[name][count:].ravel(), np.ravel(column))

    again = run("SAC from demonstrations")["store"]
    assert (len(again.expert), len(again.online)) == (count, 600)


def test_recurrent_td3():
    torch = pytest.importorskip("torch")
    names = run("Recurrent TD3")
    history, fields = names["history"], names["fields"]
    assert all(rows.dtype == torch.float32 and rows.shape[:2] == (32, 8) for rows in history.values())
    windows = {own[n][0].tobytes(): own[n : n + 8] for own in episodes_of(names["played"]) for n in range(len(own) - 7)}
    for row in range(32):
        steps = windows[history["observation"][row, 0].numpy().tobytes()]
        for name, column in zip(fields, zip(*steps, strict=True), strict=True):
            assert np.array_equal(history[name][row].numpy(), column)


def test_self_imitation():
    batch = run("Self-imitation")["batch"]
    assert len(set(batch["id"])) == 64
    left = np.take([20, 30, 50], batch["episode"]) - batch["step"]
    assert np.allclose(batch["return"], (1 - 0.99**left) / (1 - 0.99))


def test_pixels_and_symbols():
    names = run("Pixels and symbols")
    batch, steps = names["batch"], steps_of(names["batch"], names["played"])
    assert batch["next_observation"]["pixels"].shape == (32, 64, 64, 3)
    for name, position in ("observation", 0), ("next_observation", 3):
        for leaf in "pixels", "symbols":
            assert np.array_equal(batch[name][leaf], [names["see"](step[position])[leaf] for step in steps])


@pytest.mark.slow
def test_an_advice_bonus():
    names = run("Pixels and symbols", "An advice bonus")
    rewards = [
        1.5 if action == (state[2] > 0) else 1 for state, action, *_ in steps_of(names["batch"], names["played"])
    ]
    assert names["batch"]["reward"].tolist() == rewards
    assert set(rewards) == {1, 1.5}


def test_prioritised_replay():
    names = run("Prioritised replay")
    sampler, batch = names["sampler"], names["batch"]
    assert len(set(batch["id"])) == 32
    assert names["select"].beta == 1
    assert batch["weight"].max() == 1 > batch["weight"].min() > 0

    updated, everything = set(batch["id"]), sampler.sample(200)
    own = np.isin(everything["id"], list(updated))
    products = everything["weight"][own] * (np.abs(everything["observation"][own, 2]) + 1e-6) ** 0.6
    assert own.sum() == 32
    assert np.allclose(products, products[0], rtol=1e-4)  # at beta 1, a weight is the inverse of the priority


def test_collect_freeze_train_reset():
    names = run("Collect, freeze, train, reset")
    batch, episodes = names["batch"], episodes_of(names["played"][200:])
    assert (len(names["played"]), len(names["store"])) == (300, 0)
    assert batch["distribution"].tolist() == [[0.5, 0.5]] * 100
    order = np.argsort(batch["id"])
    assert np.array_equal(batch["observation"][order], [step[0] for own in episodes for step in own])
    expected = [sum(0.99**n for n in range(len(own) - step)) for own in episodes for step in range(len(own))]
    assert np.allclose(batch["return"][order], expected)


def test_atari_dqn():
    names = run("Atari DQN")
    batch, screen, episodes = names["batch"], names["screen"], episodes_of(names["played"])
    starts = np.cumsum([0] + [len(own) for own in episodes])

    def stack(episode, newest):
        frames = [step[0] for step in episodes[episode]] + [episodes[episode][-1][3]]
        oldest = max(50 - starts[episode], 0)
        return np.stack([screen(frames[max(n, oldest)]) for n in range(newest - 3, newest + 1)], -1)

    assert len(names["store"]) == 150
    assert np.array_equal(names["stack"], [stack(len(episodes) - 1, len(episodes[-1]))])
    assert batch["observation"].shape == (32, 84, 84, 4)
    for row, (episode, step) in enumerate(zip(batch["episode"], batch["step"], strict=True)):
        assert starts[episode] + step >= 50
        assert np.array_equal(batch["observation"][row], stack(episode, step))
        assert np.array_equal(batch["next_observation"][row], stack(episode, step + 1))


def test_the_transforms_page():
    names = run_page("docs/transforms.md")
    with np.load("data/cartpole_expert.npz") as demos:
        states = demos["state"].astype(float)
    assert np.allclose(names["stats"]["mean"], states.mean(0))
    assert np.allclose(names["observation"], (states[0] - states.mean(0)) / states.std(0), atol=1e-5)
    assert 0.8 < names["batch"]["observation"].std() < 1.2
    assert (names["batch"]["return"] >= 1).all()

    batch = names["relabelled"]
    goals, achieved = batch["observation"]["desired_goal"], batch["next_observation"]["achieved_goal"]
    assert 0.65 < (goals != 5).mean() < 0.95
    assert (goals >= achieved).all()
    assert np.array_equal(batch["reward"], (goals == achieved).all(1) - 1.0)
    assert set(batch["reward"]) == {-1, 0}
    assert isinstance(names["pixels"], dr.Normalize)
