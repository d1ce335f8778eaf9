"""The built-in transforms: with every sampling option against the list model, and then one at a time."""

import copy
import itertools
import json
import multiprocessing
import pickle
import tracemalloc

import numpy as np
import pytest
import sampling_model
from conftest import KINDS
from sampling_model import Model, assert_rows_match, items_of, observe

import diskreplay as dr
from diskreplay.sampling import returns
from diskreplay.storage.read.page_cache import MissDetector
from diskreplay.tree import flatten

GAMMA, BATCH = 0.75, 12
SELECTORS = [dr.Uniform(), dr.Uniform(replace=False), dr.Epochs(), dr.Prioritized()]
SOME = ["observation/state", "observation/desired_goal", "action", "reward", "step", "return"]
SHAPES = {
    "plain": (dr.Transitions(), None),
    "n-step, no next": (dr.Transitions(n_step=2, gamma=0.5), SOME),
    "n-step stack": (dr.Transitions(n_step=3, gamma=0.5, frame_stack=3), None),
    "channels last": (dr.Transitions(frame_stack=2, stack_axis=-1), None),
    "windows": (dr.Windows(3, lengths={"observation": 2, "reward": 2}), None),
    "padded": (dr.Windows(3, pad_before=2, pad_after=2), [*SOME, "next_observation"]),
}
STATS = {"mean": {"state": np.array([40.0, -8.0])}, "std": {"state": np.array([2.0, 4.0])}}


def goal(values):
    return np.asarray(values, np.float32)[..., None] + np.array([0, 0.25, 0.5], np.float32)


def with_goals(values):
    return observe(values) | {"achieved_goal": goal(values), "desired_goal": goal(np.full(np.shape(values), -1))}


def distance(achieved, desired):
    return -np.abs(achieved - desired)[..., 0] - 0.5


@pytest.fixture
def goals(monkeypatch):
    """Give the model's observations goals, and make the cells of `Returns` so small that short episodes have levels."""
    monkeypatch.setattr(sampling_model, "observe", with_goals)
    monkeypatch.setattr(returns, "FAN", 2)
    monkeypatch.setattr(returns, "SLOTS", 16)
    monkeypatch.setattr(returns, "_AT_ONCE", 3)
    monkeypatch.setattr("diskreplay.sampling.hindsight._BYTES_AT_ONCE", 5000)


def all_five(strategy="future"):
    return [
        dr.Hindsight(distance, strategy, probability=0.7),
        dr.Returns(GAMMA),
        dr.ScaleReward(4),
        dr.Normalize(STATS),
        dr.GaussianNoise(0.01, fields=["observation/state"]),
    ]


def returns_of(rewards, terminated, gamma):
    total, found = 0.0, []
    for reward, stops in zip(reversed(rewards), reversed(terminated), strict=True):
        total = reward + (0 if stops else gamma * total)
        found.append(total)
    return found[::-1]


def check_all_five(batch, plain, episodes, shape, wants_next, strategy="future"):
    """`batch` is what the five make of `plain`. Return how many of its items were relabelled."""
    by_action = {step["action"]: (own, n) for own in episodes for n, step in enumerate(own.steps)}
    windows, expected, relabelled = isinstance(shape, dr.Windows), flatten(copy.deepcopy(plain)), 0
    axis = 0 if windows or shape.stack_axis == 1 else -1
    expected["return",] = np.zeros(plain["action"].shape)
    for row, actions in enumerate(plain["action"]):
        episode, held = by_action[np.ravel(actions)[0]][0], [by_action[action][1] for action in np.ravel(actions)]
        rewards, flags = ([step[name] for step in episode.steps] for name in ("reward", "terminated"))
        expected["return",][row] = np.take(returns_of(rewards, flags, GAMMA), held).reshape(actions.shape)

        if (value := batch["observation"]["desired_goal"][row].flat[0]) == -1:
            continue
        relabelled, frames = relabelled + 1, episode.observations
        known = len(frames) - 1 if wants_next and not flags[-1] else len(flags)
        while not windows and len(held) < shape.n_step and not flags[held[-1]] and held[-1] + 1 < known:
            held.append(held[-1] + 1)
        assert value in frames[held[-1] + 1 :]
        assert strategy == "future" or value == frames[-1]
        new = [-abs(frames[n + 1] - value) - 0.5 for n in held]
        summed = new[: plain["reward"].shape[1]] if windows else sum(shape.gamma**n * r for n, r in enumerate(new))
        expected["reward",][row] = summed
        for_goal = [-abs(frame - float(value)) - 0.5 for frame in frames[1:]] + [0] * (len(flags) + 1 - len(frames))
        own_rows = held[: actions.size]
        expected["return",][row] = np.take(returns_of(for_goal, flags, GAMMA), own_rows).reshape(actions.shape)
        for key, rows in expected.items():
            if key[-1] == "desired_goal":
                (np.moveaxis(rows[row], axis, 0) if rows.ndim > 2 else rows[row])[:] = goal(value)
    expected["reward",] *= 4
    for key, rows in expected.items():
        if key[-1] == "state":
            states = np.moveaxis(rows, -1, 1) if axis == -1 else rows
            states[:] = (states - [40, -8]) / [2, 4]

    found = flatten(batch)
    assert found.keys() == expected.keys()
    for key, rows in found.items():
        assert (rows.dtype, rows.shape) == (expected[key].dtype, expected[key].shape), key
        if key == ("observation", "state"):
            assert 0.003 < (rows - expected[key]).std() < 0.03
            assert np.abs(rows - expected[key]).max() < 0.06
        elif key == ("return",):
            assert np.allclose(rows, expected[key], 1e-12, 1e-12)
        else:
            assert np.array_equal(rows, expected[key]), key
    return relabelled


def pair(source, shape, fields, transforms, **options):
    """A sampler with transforms, and one without that draws the same items."""
    plain = fields and [name for name in fields if name != "return"]
    return (
        dr.Sampler(source, BATCH, seed=3, shape=shape, fields=fields, transforms=transforms, **options),
        dr.Sampler(source, BATCH, seed=3, shape=shape, fields=plain, **options),
    )


def wants_next(shape, fields):
    return "next_observation" in fields if fields else isinstance(shape, dr.Transitions)


def same(one, other):
    np.testing.assert_equal(one, other)


@pytest.mark.parametrize(
    ("kind", "capacity"),
    [
        pytest.param(kind, capacity, id=f"{kind.name}-{capacity}", marks=[] if is_quick else pytest.mark.sweep)
        for kind in KINDS
        for capacity in (None, 60)
        for is_quick in [kind.name == "zarr" and capacity]
    ],
)
@pytest.mark.parametrize(("shape", "fields"), SHAPES.values(), ids=SHAPES)
@pytest.mark.filterwarnings("ignore:.*never drawn")
def test_transforms_work_with_every_option(make_store, goals, capacity, shape, fields):
    model, other = Model(make_store(capacity=capacity)).fill(), Model(make_store("other"), seed=1).fill()
    episodes, following = model.visible() + other.visible(), wants_next(shape, fields)
    view = model.store.select([n for n, episode in enumerate(model.visible()) if episode.expert or n % 3])
    mix = dr.Mix([(model.store, 0.5), (view, 0.25), (other.store, 0.25)])
    items, relabelled = items_of(episodes, shape, following), []
    for turn, (source, select) in enumerate(itertools.product([model.store, view, mix], SELECTORS)):
        strategy = "future" if turn % 5 else "final"
        options = {
            "select": select,
            "expert_ratio": 0.25 if turn % 3 else None,
            "prefetch": 2 * ((turn + turn // 4) % 2),
        }
        sampler, plain = pair(source, shape, fields, all_five(strategy), **options)
        for _ in range(2):
            assert_rows_match(untouched := plain.sample(), items, ["id"])
            relabelled.append(check_all_five(sampler.sample(), untouched, episodes, shape, following, strategy))

        resumed = dr.Sampler(source, BATCH, shape=shape, fields=fields, transforms=all_five(strategy), **options)
        resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        copies = [resumed] + [pickle.loads(pickle.dumps(sampler))] * (turn % 3 == 2) if turn > 4 else [resumed]
        for batch in [sampler.sample(), sampler.sample()]:
            for own in copies:
                same(own.sample(), batch)
    assert 0.45 < np.mean(relabelled) / BATCH < 0.8


@pytest.mark.parametrize(("capacity", "shape"), [(None, "padded"), (9, "n-step stack"), (40, "windows")])
def test_transforms_follow_every_add_and_eviction(make_store, goals, capacity, shape):
    model, (shape, fields) = Model(make_store(capacity=capacity), seed=2), SHAPES[shape]
    sampler, plain = pair(model.store, shape, fields, all_five())
    checked = 0
    for turn in range(80):
        (model.add_batch if turn % 3 else model.add)()
        if turn % 11 == 5:
            model.store.flush()
        if turn == 50:
            model.add_episode(11, "cut", False, final=False, inner=True)
        if plain.available:
            checked += check_all_five(
                sampler.sample(), plain.sample(), model.visible(), shape, wants_next(shape, fields)
            )
    assert checked > 300


def test_transforms_follow_another_handles_ring(make_store, goals):
    model, shape = Model(make_store(capacity=30), seed=3), dr.Transitions(n_step=2, gamma=0.5)
    model.add()
    model.store.flush()
    with dr.open(model.store.path) as reader:
        sampler, plain = pair(reader, shape, None, all_five())
        for turn in range(20):
            for _ in range(25 if turn % 9 == 8 else 3):
                model.add_batch()
            model.store.flush()
            assert check_all_five(sampler.sample(), plain.sample(), model.visible(), shape, True)


def test_transforms_are_the_same_when_reads_go_to_disk(make_store, goals, monkeypatch):
    model = Model(make_store()).fill()
    for shape, fields in SHAPES.values():
        sampler, plain = pair(model.store, shape, fields, all_five(), prefetch=2)
        monkeypatch.setattr(MissDetector, "is_cold", lambda self: True)
        for _ in range(2):
            assert check_all_five(sampler.sample(), plain.sample(), model.visible(), shape, wants_next(shape, fields))


def add_numbers(store, rewards, start=0, **options):
    """An episode whose observations and actions count up from `start`."""
    numbers = start + np.arange(len(rewards) + 1.0)
    return store.add_episode(observation=numbers, action=numbers[:-1], reward=np.asarray(rewards), **options)


def everything(source, *transforms, **options):
    """One batch of every item, in the order of their actions."""
    sampler = dr.Sampler(source, 1, select=dr.Uniform(replace=False), transforms=transforms, seed=0, **options)
    return in_order(sampler)


def in_order(sampler):
    batch = sampler.sample(sampler.available)
    order = np.argsort(batch["action"].reshape(sampler.available, -1)[:, 0])
    return {"/".join(key): rows[order] for key, rows in flatten(batch).items()}


# Returns


def test_returns_stop_at_inner_terminations_and_at_the_episodes_end(make_store):
    store = make_store()
    add_numbers(store, [1.0, 2, 4, 8], terminated=[False, True, False, False], truncated=True)
    add_numbers(store, [16.0, 32], 10, terminated=True)
    assert everything(store, dr.Returns(0.5))["return"].tolist() == [2, 2, 8, 8, 32, 32]
    assert everything(store, dr.Returns(1))["return"].tolist() == [3, 2, 12, 8, 48, 32]
    assert everything(store, dr.Returns(0))["return"].tolist() == [1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize("gamma", [0.1, 0.999, 1])
def test_returns_of_a_long_episode_stay_right_as_it_grows(make_store, gamma):
    store, rng = make_store(), np.random.default_rng(0)
    rewards, flags = rng.normal(size=40_000), np.isin(np.arange(40_000), [31, 32, 1024, 5000])
    add_numbers(store, rewards, -50_000, terminated=flags, truncated=True)
    sampler = dr.Sampler(store, 500, seed=0, transforms=[dr.Returns(gamma)])
    batch = sampler.sample()
    assert np.allclose(batch["return"], np.take(returns_of(rewards, flags, gamma), batch["step"]))

    growing = dr.Sampler(store.expert, 200, seed=0, transforms=[dr.Returns(gamma)])
    for n in range(1100):
        store.add(float(n), float(n), rewards[n], n + 1.0, expert=True)
        if n in (0, 31, 32, 40, 41, 1023, 1024, 1099):
            batch = growing.sample()
            expected = returns_of(rewards[: n + 1], [False] * (n + 1), gamma)
            assert np.allclose(batch["return"], np.take(expected, batch["step"]))


def test_returns_take_bounded_memory(tmp_path):
    steps = 6_000_000
    with dr.open(tmp_path / "long.zarr", "a") as store:
        store.add_episode(np.zeros(steps + 1, np.uint8), np.zeros(steps, np.uint8), np.ones(steps, np.float32))
    with dr.open(tmp_path / "long.zarr") as store:
        sampler = dr.Sampler(store, 64, seed=0, transforms=[dr.Returns(1)])
        tracemalloc.start()
        batch = sampler.sample()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert batch["return"].tolist() == (steps - batch["step"]).tolist()
    assert peak < 56 << 20  # four tables of 8 MiB that do not grow with the episode, and the work on 4,096 cells


def test_returns_forget_writes_that_were_undone(make_store):
    store = make_store()
    sampler = dr.Sampler(store, 1, select=dr.Uniform(replace=False), transforms=[dr.Returns(1)])
    with pytest.raises(KeyboardInterrupt), store.transaction():
        add_numbers(store, np.ones(100))
        assert in_order(sampler)["return"][0] == 100
        raise KeyboardInterrupt
    add_numbers(store, np.full(100, 2.0))
    assert in_order(sampler)["return"].tolist() == list(range(200, 0, -2))


def test_a_nan_reward_spoils_only_the_returns_that_include_it(make_store):
    store, rewards = make_store(), np.ones(100)
    rewards[70] = np.nan
    add_numbers(store, rewards, terminated=np.arange(100) == 49)
    spoiled = [50 <= n <= 70 for n in range(100)]
    assert np.isnan(everything(store, dr.Returns(0.9))["return"]).tolist() == spoiled
    windows = everything(store, dr.Returns(0.9), shape=dr.Windows(4))
    assert np.array_equal(np.isnan(windows["return"]), np.take(spoiled, windows["step"]))


def test_returns_have_the_rewards_dtype_and_are_zero_without_rewards(make_store):
    bare, half, double = make_store("bare"), make_store("half"), make_store("double")
    bare.add_episode(np.arange(3.0), np.arange(2.0))
    add_numbers(half, np.full(2, 60_000, np.float16), 10)
    add_numbers(double, [1.0], 20)
    for store, expected in (bare, [0, 0]), (half, [120_000, 60_000]):
        np.testing.assert_array_equal(everything(store, dr.Returns(1))["return"], np.float32(expected), strict=True)
    with pytest.raises(dr.InvalidInput, match="no reward"):
        dr.Sampler(dr.Mix([(bare, 1), (double, 1)]), 2, fields=["action"], transforms=[dr.Returns(1)]).sample()
    batch = dr.Sampler(dr.Mix([(bare, 1), (double, 1)], pad=True), 2, transforms=[dr.Returns(1)]).sample()
    np.testing.assert_array_equal(batch["return"], np.float64([0, 1]), strict=True)


def test_fields_may_name_only_the_return(make_store):
    add_numbers(store := make_store(), [3.0])
    same(dr.Sampler(store, 2, fields=["return"], transforms=[dr.Returns(1)]).sample(), {"return": [3, 3]})


def test_lengths_may_name_the_return(make_store):
    add_numbers(store := make_store(), [1.0, 2, 4, 8])
    batch = everything(store, dr.Returns(1), shape=dr.Windows(3, lengths={"return": 1}))
    assert batch["return"].tolist() == [[15], [14]]


# Hindsight


def add_goals(store, values, **options):
    observation = {"achieved_goal": goal(values), "desired_goal": goal([-1] * len(values))}
    store.add_episode(observation, np.float32(values[:-1]), np.full(len(values) - 1, 7.0), **options)


def test_future_goals_are_even_and_the_share_is_the_probability(make_store):
    add_goals(store := make_store(), [0, 1, 2, 3, 4])
    batch = dr.Sampler(store, 40_000, seed=0, transforms=[dr.Hindsight(distance)]).sample()
    for step in range(4):
        drawn = batch["observation"]["desired_goal"][batch["step"] == step, 0]
        values, counts = np.unique(drawn, return_counts=True)
        assert values.tolist() == [-1, *range(step + 1, 5)]
        assert np.allclose(counts / len(drawn), [0.2] + [0.8 / (4 - step)] * (4 - step), atol=0.02)


def test_no_goal_comes_from_after_a_restart(make_store):
    def record(store, values):
        for now, then in itertools.pairwise(values):
            now, then = ({"achieved_goal": goal(n), "desired_goal": goal(-1)} for n in (now, then))
            store.add(now, 0, 0.0, then)

    with make_store() as store:
        record(store, [0, 1, 2])
    record(store := make_store(), [50, 51])
    for strategy, pairs in ("future", {(0, 1), (0, 2), (1, 2), (50, 51)}), ("final", {(0, 2), (1, 2), (50, 51)}):
        batch = dr.Sampler(store, 200, seed=0, transforms=[dr.Hindsight(distance, strategy, probability=1)]).sample()
        seen = (batch["observation"][name][:, 0].tolist() for name in ("achieved_goal", "desired_goal"))
        assert set(zip(*seen, strict=True)) == pairs
        assert not batch["terminated"].any()


def test_a_step_with_an_unknown_outcome_keeps_its_goal_and_gives_none(make_store):
    observation = {"achieved_goal": goal([0, 1, 2]), "desired_goal": goal([-1] * 3)}
    (store := make_store()).add_episode(observation, np.arange(3), np.full(3, 7.0), terminated=True)
    batch = everything(store, dr.Hindsight(distance, "final", probability=1))
    assert batch["observation/desired_goal"][:, 0].tolist() == [2, 2, -1]
    assert batch["reward"].tolist() == [-1.5, -0.5, 7]


@pytest.mark.parametrize("shape", [dr.Transitions(frame_stack=2, stack_axis=-1), dr.Windows(2, pad_after=1)])
def test_the_goal_may_be_an_extra_and_a_whole_observation(make_store, shape):
    (store := make_store()).add_episode(np.arange(4), np.arange(3), target=np.full(3, 9))
    hindsight = dr.Hindsight(np.equal, "final", probability=1, achieved="observation", desired="target")
    batch = everything(store, hindsight, shape=shape)
    assert (batch["target"] == 3).all()
    assert np.array_equal(batch["reward"], batch["step"] == 2)


@pytest.mark.parametrize("order", [1, -1], ids=["returns last", "returns first"])
def test_returns_are_those_for_the_new_goal(make_store, order):
    add_goals(store := make_store(), [0, 1, 2, 3], terminated=[False, True, False])
    transforms = [dr.Hindsight(distance, "final", probability=1), dr.Returns(0.5)][::order]
    assert everything(store, *transforms)["return"].tolist() == [-2.5 - 0.75, -1.5, -0.5]
    chunks = everything(store, *transforms, shape=dr.Offsets({"return": [0, 1]}))
    assert chunks["return"].tolist() == [[-3.25, -1.5], [-1.5, -0.5], [-0.5, -0.5]]


def test_probability_zero_changes_nothing(make_store):
    add_goals(store := make_store(), [0, 1, 2])
    same(everything(store, dr.Hindsight(distance, probability=0)), everything(store))


@pytest.mark.parametrize("reward", [lambda a, d: 0.0, lambda a, d: a - d, lambda a, d: None])
def test_a_reward_function_must_return_a_number_a_row(make_store, reward):
    add_goals(store := make_store(), [0, 1, 2])
    with pytest.raises(dr.InvalidInput, match="one number for each row"):
        everything(store, dr.Hindsight(reward, probability=1))


# Noise, scaling and normalising


def test_noise_has_the_asked_size_and_leaves_the_rest_alone():
    batch = {
        "observation": {"big": np.full((5000, 2), -50, np.float32), "pixels": np.ones((5000, 2), np.uint8)},
        "action": (np.full(5000, 2.0), np.full(5000, 3, np.float16)),
        "next_observation": np.ones(5000),
    }
    given = copy.deepcopy(batch)
    for relative, sizes in (False, [0.1, 0, 0.1, 0.1, 0]), (True, [5, 0, 0.2, 0.3, 0]):
        noisy = flatten(dr.GaussianNoise(0.1, relative)(batch, 0))
        for (key, rows), size in zip(flatten(batch).items(), sizes, strict=True):
            assert noisy[key].dtype == rows.dtype
            change = noisy[key].astype(float) - rows
            assert change.std() == pytest.approx(size, rel=0.05)
            assert abs(change.mean()) <= size / 20
    same(batch, given)


def test_one_nan_does_not_spread_through_relative_noise():
    noisy = dr.GaussianNoise(0.1, relative=True)({"action": np.array([np.nan, np.inf, *[10] * 2000])}, 0)["action"]
    assert noisy[2:].std() == pytest.approx(1, rel=0.1)


def _first_batch(sampler, queue):
    queue.put(sampler.sample()["action"].tolist())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_draw_their_own_noise(tmp_path, method):
    with dr.open(tmp_path / "store.zarr", "a") as store:
        add_numbers(store, [1.0])
        sampler = dr.Sampler(store, 4, seed=0, transforms=[dr.Returns(0.9), dr.GaussianNoise(1)])
        context = multiprocessing.get_context(method)
        queue = context.Queue()
        children = [context.Process(target=_first_batch, args=(sampler, queue)) for _ in range(2)]
        for child in children:
            child.start()
        drawn = [*queue.get(timeout=600), *queue.get(timeout=600), *sampler.sample()["action"].tolist()]
        for child in children:
            child.join()
    assert len(set(drawn)) == 12


def test_transforms_run_in_order_and_get_skips_them(make_store):
    ids = add_numbers(store := make_store(), np.float32([2]))

    def bonus(batch):
        return {**batch, "reward": batch["reward"] + 1}

    sampler = dr.Sampler(store, 1, transforms=[dr.ScaleReward(np.float64(10)), bonus, dr.Returns(1), dr.ScaleReward(2)])
    batch = sampler.sample()
    assert (batch["reward"].tolist(), batch["reward"].dtype, batch["return"].tolist()) == ([42], np.float32, [2])
    assert dr.Sampler(store, 1, transforms=[bonus]).get(ids)["reward"].tolist() == [2]
    with pytest.raises(dr.InvalidInput, match="ScaleReward would not have changed"):
        sampler.get(ids)


def test_get_refuses_a_sampler_whose_actions_are_relative(store):
    ids = store.add_episode({"state": np.ones((3, 2))}, np.ones((2, 2)), truncated=True)
    with pytest.raises(dr.InvalidInput, match="Relative would not have changed"):
        dr.Sampler(store, 1, transforms=[dr.Relative()]).get(ids)


def test_normalize_standardises_by_the_stores_statistics(make_store):
    store, rng = make_store(), np.random.default_rng(0)
    state = (rng.normal(size=(201, 3)) * [1, 50, 0] + [0, 1000, 0.1]).astype(np.float32)
    pixels, action = rng.integers(256, size=(201, 4, 4), dtype=np.uint8), np.arange(200.0)
    store.add_episode({"state": state, "pixels": pixels}, action)
    batch = everything(store, dr.Normalize(store.stats("observation")), dr.Normalize(store.stats("action"), "action"))
    for name, rows in ("state", state), ("pixels", pixels):
        mean, std = rows[:-1].mean(0, float), rows[:-1].std(0, float)
        expected = (rows - mean) / np.where(std > 1e-6, std, 1)
        assert batch[f"observation/{name}"].dtype == np.float32
        assert np.allclose(batch[f"observation/{name}"], expected[:-1], atol=1e-5)
        assert np.allclose(batch[f"next_observation/{name}"], expected[1:], atol=1e-5)
    assert np.allclose(batch["action"], (action - action.mean()) / action.std())

    one = everything(store, dr.Normalize({"mean": 0, "std": 255}, "observation/pixels"))
    assert np.allclose(one["observation/pixels"], pixels[:-1] / 255)
    assert np.array_equal(one["observation/state"], state[:-1])


def test_normalize_serves_one_observation_for_acting():
    stats = {"mean": np.array([1.0, 2.0]), "std": np.array([2.0, 4.0])}
    normalize = dr.Normalize(stats)
    stats["mean"] += 100
    assert normalize({"observation": [3.0, 10.0]})["observation"].tolist() == [1, 2]
    stacked = normalize({"observation": np.array([[3.0, 5.0], [10.0, 14.0]])}, stack_axis=-1)
    assert stacked["observation"].tolist() == [[1, 2], [2, 3]]


# Refusals


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: dr.Returns(1.5), "gamma is 1.5"),
        (lambda: dr.Returns("0.9"), "Give a number"),
        (lambda: dr.ScaleReward(np.nan), "scale is nan"),
        (lambda: dr.GaussianNoise(-1), "std is -1"),
        (lambda: dr.GaussianNoise(1, ["action"]), "relative is"),
        (lambda: dr.GaussianNoise(1, fields=[]), "list of names"),
        (lambda: dr.Normalize({"mean": 0}), 'no "mean" and "std"'),
        (lambda: dr.Normalize({"mean": np.nan, "std": 1}), "not all finite"),
        (lambda: dr.Normalize({"mean": 0, "std": -1}), "negative"),
        (lambda: dr.Normalize({"mean": [0, 0], "std": [1, 1, 1]}), "differ in shape"),
        (lambda: dr.Normalize({"mean": {"a": 0}, "std": 1}), "Nest them the same way"),
        (lambda: dr.Hindsight("future"), "Give a function"),
        (lambda: dr.Hindsight(distance, "episode"), "strategy is 'episode'"),
        (lambda: dr.Hindsight(distance, probability=4), "probability is 4"),
        (lambda: dr.Hindsight(distance, achieved="action"), "part of the observation"),
    ],
)
def test_bad_arguments_are_refused(make, reason):
    with pytest.raises(dr.DiskReplayError, match=reason):
        make()


MISFITS = {
    "no such goal": (
        [dr.Hindsight(distance, achieved="observation/position")],
        None,
        "no field 'observation/position'",
    ),
    "unlike goals": ([dr.Hindsight(distance, achieved="observation/state")], None, "one shape and kind"),
    "goal not read": ([dr.Hindsight(distance)], ["action"], "Hindsight needs observation/desired_goal"),
    "hindsight late": ([dr.ScaleReward(2), dr.Hindsight(distance)], None, "Put it first"),
    "reward not read": ([dr.ScaleReward(2)], ["action"], "ScaleReward needs reward"),
    "misspelt noise": ([dr.GaussianNoise(1, fields=["actions"])], None, "GaussianNoise needs actions"),
    "noise on integers": ([dr.GaussianNoise(1, fields=["observation/pixels"])], None, "only floats"),
    "other statistics": ([dr.Normalize({"mean": [0] * 4, "std": 1}, "action")], None, "does not fit action"),
    "misspelt statistics": ([dr.Normalize({"mean": {"joints": 0}, "std": {"joints": 1}})], None, "observation/joints"),
    "return too early": ([dr.Normalize({"mean": 0, "std": 1}, "return"), dr.Returns(1)], None, "needs return"),
}


@pytest.fixture
def model(tmp_path, goals):
    with dr.open(tmp_path / "store.zarr", "a") as store:
        yield Model(store)


@pytest.mark.parametrize(("transforms", "fields", "reason"), MISFITS.values(), ids=MISFITS)
def test_misfits_are_refused_when_the_sampler_is_made(model, transforms, fields, reason):
    model.add()
    with pytest.raises(dr.DiskReplayError, match=reason):
        dr.Sampler(model.store, 4, fields=fields, transforms=transforms)


@pytest.mark.parametrize(("transforms", "fields", "reason"), MISFITS.values(), ids=MISFITS)
def test_misfits_with_an_empty_store_are_refused_by_the_first_batch(model, transforms, fields, reason):
    with pytest.raises(dr.DiskReplayError, match=reason):
        sampler = dr.Sampler(model.store, 3, fields=fields, transforms=transforms)
        model.add()
        sampler.sample()


def test_a_transform_may_rely_on_an_earlier_one(model):
    model.add()
    noise, unit = dr.GaussianNoise(1, fields=["observation/pixels"]), {"mean": 0, "std": 255}
    for first in dr.Normalize(unit, "observation/pixels"), lambda batch: {"observation": {"pixels": np.zeros(4)}}:
        assert dr.Sampler(model.store, 4, transforms=[first, noise]).sample()["observation"]["pixels"].std() > 0.01
    batch = dr.Sampler(model.store, 4, transforms=[dr.Returns(1), dr.Normalize(unit, "return")]).sample()
    assert np.array_equal(batch["return"], batch["reward"] / 255)


@pytest.mark.parametrize("shape", [dr.Transitions(2, gamma=0.5), dr.Windows(2), dr.Windows(2, across=True)], ids=repr)
def test_hindsight_relabels_array_rewards_element_by_element(store, shape):
    positions = np.arange(7.0)[:, None] * [1, 10]
    store.add_episode({"achieved_goal": positions, "desired_goal": -positions}, np.zeros(6), np.ones((6, 2)), True)

    def sample(reward):
        hindsight = dr.Hindsight(reward, "final", probability=1)
        return dr.Sampler(store, 2, seed=0, shape=shape, transforms=[hindsight]).sample(40)

    batch = sample(np.subtract)
    step = batch["step"]
    if isinstance(shape, dr.Transitions):
        expected = (step - 5) + 0.5 * np.minimum(step - 4, 0)
    else:
        expected = np.minimum(batch["observation"]["achieved_goal"][..., 0] - 5, 0)
    np.testing.assert_allclose(batch["reward"], expected[..., None] * [1, 10])
    with pytest.raises(dr.InvalidInput, match=r"an array of shape \(2,\)"):
        sample(lambda achieved, desired: achieved[:, 0])


def test_hindsight_pads_goals_as_its_mix_does(tmp_path):
    with dr.open(tmp_path / "short.zarr", "a") as short, dr.open(tmp_path / "long.zarr", "a") as long:
        for store, length in ((short, 2), (long, 3)):
            positions = np.arange(5.0)[:, None] * np.ones(length)
            store.add_episode({"achieved_goal": positions, "desired_goal": -positions}, np.zeros(4), np.ones(4), True)
        hindsight = dr.Hindsight(lambda achieved, desired: (achieved - desired).sum(1), "final", probability=1)
        batch = dr.Sampler(dr.Mix([(short, 1), (long, 1)], pad=True), 8, transforms=[hindsight]).sample()
    assert np.array_equal(batch["observation"]["desired_goal"], np.array([[4, 4, 0], [4, 4, 4]])[batch["source"]])
    assert np.array_equal(batch["reward"], (batch["step"] - 3) * (2 + batch["source"]))


@pytest.mark.parametrize("codec", ["raw", "zstd"])
def test_hindsight_resizes_goals_that_are_images(tmp_path, codec):
    images = np.arange(5, dtype=np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    with dr.open(tmp_path / "images.zarr", "a", codecs=codec) as store:
        store.add_episode({"achieved_goal": images, "desired_goal": 0 * images}, np.zeros(4), np.ones(4), True)
        hindsight = dr.Hindsight(lambda achieved, desired: (achieved == desired).all((1, 2, 3)), "final", probability=1)
        batch = dr.Sampler(store, 8, image_size=(8, 8), transforms=[hindsight]).sample()
    assert np.array_equal(batch["observation"]["desired_goal"], np.full((8, 8, 8, 3), 4))
    assert np.array_equal(batch["reward"], batch["step"] == 3)
