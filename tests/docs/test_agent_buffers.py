"""The buffers of published agents in examples/buffers, compared with what the env gave."""

import importlib
import re
import runpy
import sys

import numpy as np
import pytest
from pages import ROOT, episodes_of, steps_of

import diskreplay as dr

BUFFERS = ROOT / "examples" / "buffers"

gym = pytest.importorskip("gymnasium")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(BUFFERS)


def run(name):
    """Run a script, and return its names, with "played": every step that `play` gave."""
    sys.modules.pop("cartpole", None)  # so that each script starts from the same random state
    cartpole = importlib.import_module("cartpole")
    play, played = cartpole.play, []

    def noting(steps):
        for step in play(steps):
            played.append(step)
            yield step

    cartpole.play = noting
    return runpy.run_path(str(BUFFERS / name), run_name="__main__") | {"played": played}


def row_set(*columns):
    """The rows of these columns, as a set of tuples of float32."""
    flat = [np.asarray(column, np.float32).reshape(len(column), -1) for column in columns]
    return set(map(tuple, np.concatenate(flat, 1).tolist()))


def test_the_manual_lists_each_buffer():
    listed = re.findall(r"^\| [^|]+ \| `(\w+\.py)`", (ROOT / "docs" / "recipes.md").read_text(), re.MULTILINE)
    assert len(listed) == 9
    assert {*listed, "cartpole.py"} == {script.name for script in BUFFERS.glob("*.py")}


def test_dreamer():
    names = run("dreamer.py")
    data = names["data"]
    stream = []  # the rows that Dreamer's own driver makes
    for episode in episodes_of(names["played"]):
        arrived = 0
        for number, (observation, action, reward, *_) in enumerate(episode):
            stream.append((observation, action, arrived, number == 0, False, False))
            arrived = reward
        if episode[-1][4]:
            stream.append((episode[-1][3], 0, arrived, False, True, True))
    keys = "observation", "action", "reward", "is_first", "is_last", "is_terminal"
    columns = dict(zip(keys, map(np.array, zip(*stream, strict=True)), strict=True))
    places = {observation.tobytes(): place for place, observation in enumerate(columns["observation"])}

    contexts = np.array([places[first.tobytes()] for first in names["batch"]["observation"][:, 0]])
    rows = contexts[:, None] + np.arange(1, 65)
    for key, column in columns.items():
        assert np.array_equal(data[key], column[rows]), key
    assert np.array_equal(data["prevact"], columns["action"][rows - 1])
    assert data["is_terminal"].any()

    # The online queue holds windows that tile the stream, though none starts on a final observation.
    starts = [0]
    while starts[-1] + 65 < len(stream):
        starts.append(starts[-1] + 65 + columns["is_last"][starts[-1] + 65])
    rows_at_third_batch = places[names["played"][300][0].tobytes()]
    new = [start for start in starts if rows_at_third_batch < start + 65 <= len(stream)]
    assert new and contexts[: len(new)].tolist() == new

    ids = names["batch"]["row_id"][:, 1:]
    assert np.array_equal(ids == -1, data["is_last"])
    written = dr.Sampler(dr.open("runs/dreamer.zarr"), 1, fields=["observation", "latent"]).get(ids[ids >= 0])
    assert np.array_equal(written["latent"], np.tanh(written["observation"]))
    carried = names["carry"].any(1)
    assert np.array_equal(names["carry"][carried], np.tanh(columns["observation"][contexts[carried]]))


def test_rlpd():
    jax = pytest.importorskip("jax")
    names = run("rlpd.py")
    batches = names["batches"]
    assert all(isinstance(rows, jax.Array) and rows.shape[:2] == (20, 256) for rows in batches.values())
    keys = "observations", "actions", "rewards", "next_observations", "masks", "dones"
    *columns, terminated, truncated = map(np.array, zip(*names["played"], strict=True))
    online = row_set(*columns, ~terminated, terminated | truncated)
    with np.load("data/cartpole_expert.npz") as demos:
        expert = row_set(*(demos[name] for name in ("state", "action", "reward", "next_state")))
    for batch in zip(*(np.asarray(batches[key]) for key in keys), strict=True):
        assert row_set(*(rows[:128] for rows in batch[:4])) <= expert
        assert row_set(*(rows[128:] for rows in batch)) <= online
    assert not batches["masks"][:, 128:].all()


def test_hil_serl():
    names = run("hil_serl.py")
    demonstrations, robot = names["played"][:100], names["played"][100:]
    corrections = [step for step in robot if abs(step[0][2]) > 0.1]
    batches = names["sampler"].sample(batches=50)
    assert (batches["source"] == np.repeat([0, 1], 128)).all()
    for source, steps in enumerate([demonstrations + corrections, robot]):
        drawn = batches["observation"][batches["source"] == source]
        assert row_set(drawn) == row_set([step[0] for step in steps])
    assert 0 < len(corrections) < len(robot)
    assert names["store"].online.episodes["length"].tolist() == [len(own) for own in episodes_of(robot)]


def test_hil_serl_with_imported_demonstrations():
    with dr.open("hil.zarr", "a") as store:
        dr.import_data("data/cartpole_expert.npz", store, expert=True)
        store.derive("intervened", lambda batch: batch["expert"])
        assert len(store.where(intervened=True)) == len(store) == 3000


def test_hiql():
    names = run("hiql.py")
    batch, data = names["batch"], names["data"]
    paths = [[step[0] for step in own] + [own[-1][3]] for own in episodes_of(names["played"])]
    for row, (episode, step) in enumerate(zip(batch["episode"], batch["step"], strict=True)):
        ahead = paths[episode][step:]
        subgoal = ahead[:26][-1]
        distance = batch["high_goal_steps"][row]
        assert np.array_equal(data["low_goals"][row], subgoal)
        assert distance < 0 or np.array_equal(data["high_goals"][row], ahead[distance])
        assert np.array_equal(data["high_targets"][row], ahead[distance] if 0 < distance < 25 else subgoal)
    reached = (data["goals"] == data["observations"]).all(1)
    assert np.array_equal(data["rewards"], np.where(reached, 0, -1))
    assert np.array_equal(data["masks"], ~reached)
    assert reached.mean() == pytest.approx(0.2, abs=0.08)
    assert (batch["high_goal_steps"] < 0).mean() == pytest.approx(0.3, abs=0.09)


def test_r2d2():
    names = run("r2d2.py")
    batch, store = names["batch"], dr.open("runs/r2d2.zarr")
    assert [process.exitcode for process in names["actors"]] == [0, 0]
    assert np.bincount(store.episodes["actor"]).tolist() == [40, 40]
    assert np.array_equal(batch["state"], np.tanh(batch["observation"][:, :1]))
    for row, start in enumerate(batch["step"][:, 0]):
        steps = store.select_ids(batch["episode"][row, 0]).episode(0)["observation"][:-1][start : start + 80]
        assert start % 40 == 0
        assert np.array_equal(batch["observation"][row][batch["mask"][row]], steps)

    # At a beta of 1 a weight is the inverse of the priority, which is the actor's or else the learner's.
    sampler = dr.Sampler(store, 32, shape=names["shape"], select=names["select"])  # no replay ratio holds it back
    sampler.load_state_dict(names["sampler"].state_dict())
    sampler.select.beta = 1
    drawn = sampler.sample(2000)
    assert sampler.available == np.ceil(store.episodes["length"] / 40).sum()
    sequences = [own[mask] for own, mask in zip(drawn["observation"], drawn["mask"], strict=True)]
    errors = [(np.tanh(own[:, 2]), own[:, 3]) for own in sequences]
    priorities = np.array([[0.9 * abs(own).max() + 0.1 * abs(own).mean() for own in pair] for pair in errors])
    by_actor, by_learner = ((priorities + 1e-6) ** 0.9 * drawn["weight"][:, None]).T
    updated = np.isin(drawn["id"], batch["id"])
    product = by_learner[updated][0]
    assert np.allclose(by_learner[updated], product, rtol=1e-3)
    untouched = np.isclose(by_actor, product, rtol=1e-3)
    assert untouched.any()
    assert (untouched | np.isclose(by_learner, product, rtol=1e-3)).all()


def test_qmix():
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    data = run("qmix.py")["data"]
    shapes = {name: rows.shape[1:] for name, rows in data.items()}
    column = (25, 1)
    assert shapes == {"obs": (26, 3, 18), "state": (26, 54), "actions": (25, 3, 1)} | dict.fromkeys(
        ["reward", "terminated", "mask"], column
    )
    assert not data["terminated"].any()  # they end at a time limit

    team = spread.parallel_env(max_cycles=25)
    for seed, length in enumerate([10, 25, 25]):
        team.reset(seed=seed)
        row = np.flatnonzero((data["state"][:, 0] == team.state()).all(1))[0]
        assert data["mask"][row, :, 0].tolist() == [True] * length + [False] * (25 - length)
        for step in range(length):
            actions = dict(zip(team.agents, data["actions"][row, step, :, 0], strict=True))
            observations, rewards, *_ = team.step(actions)
            assert np.array_equal(data["obs"][row, step + 1], list(observations.values()))
            assert np.array_equal(data["state"][row, step + 1], team.state())
            assert data["reward"][row, step, 0] == pytest.approx(sum(rewards.values()), rel=1e-5)


def test_drq():
    names = run("drq.py")
    batch = names["batch"]
    assert names["store"].fields["observation",].shape == (3, 84, 84)
    assert names["reward"].shape == names["discount"].shape == (256, 1)
    env = gym.wrappers.FrameStackObservation(names["pixels"], 3)
    for episode in range(2):
        actions = np.float32(np.sin(40 * episode + np.arange(40)))[:, None]
        first, _ = env.reset(seed=episode)
        later, rewards, *_ = zip(*map(env.step, actions), strict=True)
        stacks = [np.concatenate(stack) for stack in (first, *later)]
        for row in np.flatnonzero(batch["episode"] == episode):
            step = batch["step"][row]
            summed = rewards[step : step + 3]
            assert np.array_equal(names["obs"][row], stacks[step])
            assert np.array_equal(names["next_obs"][row], stacks[step + len(summed)])
            assert names["action"][row] == actions[step]
            assert np.isclose(names["reward"][row, 0], sum(0.99**n * reward for n, reward in enumerate(summed)))
            assert np.isclose(names["discount"][row, 0], 0.99 ** len(summed))


def test_decision_transformer():
    names = run("decision_transformer.py")
    batch, episodes = names["batch"], episodes_of(names["played"])
    seen = np.array([step[0] for step in names["played"]])
    assert names["returns_to_go"].shape == (64, 20, 1)
    assert not names["attention_mask"].all()
    for row, (episode, start) in enumerate(zip(batch["episode"][:, 0], batch["step"][:, 0], strict=True)):
        numbers = np.arange(start, min(start + 20, len(episodes[episode])))
        steps = steps_of({"episode": [episode] * len(numbers), "step": numbers}, names["played"])
        real = slice(20 - len(steps), None)
        assert names["attention_mask"][row].tolist() == [False] * real.start + [True] * len(steps)
        assert np.allclose(names["states"][row, real], ([s[0] for s in steps] - seen.mean(0)) / seen.std(0), atol=1e-4)
        assert names["actions"][row, real].tolist() == [step[1] for step in steps]
        assert np.array_equal(names["timesteps"][row, real], numbers)
        assert np.allclose(names["returns_to_go"][row, real, 0], (len(episodes[episode]) - numbers) / 1000)


def test_cleanrl_gets_what_its_ram_buffer_gives():
    pytest.importorskip("gymnasium", "1.1")
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    names = run("cleanrl_dqn.py")
    in_ram = {"ReplayBuffer": buffers.ReplayBuffer}
    script = (BUFFERS / "cleanrl_dqn.py").read_text()
    exec(script.replace("= DiskReplayBuffer(", "= ReplayBuffer(").replace(', path="runs/dqn.zarr"', ""), in_ram)

    assert type(in_ram["rb"]) is buffers.ReplayBuffer
    for ours, theirs in zip(names["data"][:5], in_ram["data"][:5], strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    drawn = row_set(*(rows.numpy() for rows in names["rb"].sample(10_000)[:5]))
    assert len(drawn) == 300
    assert drawn == row_set(*(rows.numpy() for rows in in_ram["rb"].sample(10_000)[:5]))
    names["rb"].close()
