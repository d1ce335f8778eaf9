import numpy as np
import pytest

import diskreplay as dr

d3rlpy = pytest.importorskip("d3rlpy")
from diskreplay.integrations.d3rlpy import ReplayBuffer  # noqa: E402

NAMES = "observations", "actions", "rewards", "next_observations", "next_actions", "terminals", "intervals"
QUIET = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
SMALL = d3rlpy.models.VectorEncoderFactory([8])


def fill(store, nested=False, discrete=False):
    """Fill the store, and return the same episodes as d3rlpy holds them. A step's reward is its number."""
    rng = np.random.default_rng(0)
    episodes = []
    for first, length, terminated, final in (0, 9, True, 1), (100, 7, False, 1), (200, 6, False, 0), (300, 5, True, 0):
        states = np.stack([first + np.arange(length + final), rng.random(length + final)], 1).astype(np.float32)
        actions = rng.integers(3, size=length) if discrete else rng.random((length, 2), np.float32)
        rewards = states[:length, 0]
        observation = {"state": states, "goal": -states} if nested else states
        store.add_episode(observation, actions, rewards, terminated, not terminated, expert=first == 0)
        own = [states[:length], -states[:length]] if nested else states[:length]
        episodes.append(d3rlpy.dataset.Episode(own, actions.reshape(length, -1), rewards[:, None], terminated))
    return episodes


def assert_rows_are(batch, transitions):
    expected = d3rlpy.dataset.TransitionMiniBatch.from_transitions(transitions)
    for name in NAMES:
        np.testing.assert_allclose(getattr(batch, name), getattr(expected, name), rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(("n_step", "nested", "discrete"), [(1, False, False), (3, False, True), (1, True, False)])
def test_batches_equal_its_own(make_store, n_step, nested, discrete):
    store = make_store()
    picker = d3rlpy.dataset.MultiStepTransitionPicker(n_step, 0.9)
    own = d3rlpy.dataset.create_infinite_replay_buffer(fill(store, nested, discrete), picker)
    buffer = ReplayBuffer(store, seed=0, shape=dr.Transitions(n_step, 0.9))
    batch = buffer.sample_transition_batch(400)
    numbers = (batch.observations[0] if nested else batch.observations)[:, 0].astype(int)
    assert_rows_are(batch, [picker(own.episodes[number // 100], number % 100) for number in numbers])
    assert_rows_are(batch, list(batch.transitions))
    assert len(set(numbers)) == own.transition_count - (n_step - 1)  # in the truncated one with a final observation
    assert (buffer.size(), buffer.transition_count) == (own.size(), own.transition_count)
    assert buffer.dataset_info == own.dataset_info


def test_trims_inner_terminations_and_the_expert_ratio_hold(store):
    fill(store)
    states = np.full((7, 2), 400, np.float32) + np.arange(7, dtype=np.float32)[:, None]
    store.add_episode(states, np.ones((6, 2)), np.ones(6), [False, False, True, False, False, False], True)
    store.trim(1, 2, 6)
    batch = ReplayBuffer(store, seed=0, expert_ratio=0.25).sample_transition_batch(200)
    numbers = batch.observations[:, 0]
    assert_rows_are(batch, list(batch.transitions))
    assert set(numbers[batch.terminals[:, 0] == 1]) == {8, 304, 402} and (numbers < 100).sum() == 50
    assert set(numbers[numbers // 100 == 1]) == {102, 103, 104}


@pytest.mark.parametrize("name", ["IQL", "ReBRAC", "CalQL"])
def test_fit_trains_with_scalers_and_evaluators(store, name):
    own = d3rlpy.dataset.create_infinite_replay_buffer(fill(store))
    buffer = ReplayBuffer(store, seed=0)
    scaling = d3rlpy.preprocessing
    algorithm = getattr(d3rlpy.algos, f"{name}Config")(
        batch_size=16,
        actor_encoder_factory=SMALL,
        critic_encoder_factory=SMALL,
        observation_scaler=scaling.StandardObservationScaler(),
        action_scaler=scaling.MinMaxActionScaler(),
        reward_scaler=scaling.ReturnBasedRewardScaler(),
    ).create()
    evaluators = {
        "all": d3rlpy.metrics.TDErrorEvaluator(),
        "some": d3rlpy.metrics.TDErrorEvaluator(buffer.episodes[2:]),
    }
    [(_, metrics)] = algorithm.fit(buffer, 4, 4, evaluators=evaluators, **QUIET)

    scaler = scaling.StandardObservationScaler()
    scaler.fit_with_transition_picker(own.episodes, own.transition_picker)
    np.testing.assert_allclose(algorithm.observation_scaler.std, scaler.std)
    assert algorithm.grad_step == 4 and np.isfinite(metrics["critic_loss"])
    assert metrics["all"] == pytest.approx(d3rlpy.metrics.TDErrorEvaluator()(algorithm, own))
    assert metrics["some"] == pytest.approx(d3rlpy.metrics.TDErrorEvaluator(own.episodes[2:])(algorithm, own))


def test_a_decision_transformer_trains(store):
    fill(store)
    config = d3rlpy.algos.DecisionTransformerConfig(batch_size=4, context_size=3, num_layers=1, encoder_factory=SMALL)
    algorithm = config.create()
    algorithm.fit(ReplayBuffer(store, seed=0), 2, 2, **QUIET)
    assert algorithm.grad_step == 2


def test_what_it_cannot_honour_is_refused_by_name(store):
    with pytest.raises(dr.NotEnoughData):
        ReplayBuffer(store)
    store.add_episode(np.zeros((2, 2)), np.ones((1, 2)), truncated=True)
    refused = {"select": dr.Prioritized(), "transforms": [dr.Returns(1)], "shape": dr.Transitions(frame_stack=2)}
    for name, value in refused.items():
        with pytest.raises(dr.InvalidInput, match=name):
            ReplayBuffer(store, **{name: value})
    with pytest.raises(dr.InvalidInput, match="fit_online"):
        ReplayBuffer(store).append(np.zeros(2), np.ones(2), 0.0)
    with pytest.raises(dr.NotEnoughData, match="next action"):
        ReplayBuffer(store).sample_transition_batch(4)


def test_text_in_the_observation_is_refused_with_a_way_out(store, tmp_path):
    observation = {"state": np.zeros((4, 2)), "mission": ["get a key"] * 4}
    store.add_episode(observation, np.ones((3, 2)), terminated=True, note=["fine"] * 3)
    with pytest.raises(dr.InvalidInput, match=r"resample STORE -o NEW --drop-field observation/mission$"):
        ReplayBuffer(store)
    dr.resample(store, tmp_path / "numbers.zarr", drop_fields=["observation/mission"])
    assert ReplayBuffer(dr.open(tmp_path / "numbers.zarr")).sample_transition_batch(4).observations.shape == (4, 2)


def add_six(store, first=0, **given):
    states = first + np.arange(7.0)[:, None]
    store.add_episode(states, **{"action": states[:6], "reward": np.ones(6), "terminated": True} | given)
    return store


@pytest.mark.parametrize("given", [{"n_steps": np.full(6, 500)}, {"info": {"has_next": False}}])
def test_a_stored_name_is_not_taken_for_what_the_sampler_works_out(store, given):
    with pytest.raises(dr.InvalidInput, match="has its own"):
        ReplayBuffer(add_six(store, **given))


def test_the_actions_of_steps_that_a_view_leaves_out_count_towards_the_size(store):
    add_six(store, action=np.array([0, 1, 2, 3, 0, 1]), good=np.array([1, 1, 0, 0, 1, 1], bool))
    assert ReplayBuffer(store.where(good=True)).dataset_info.action_size == 4


def test_returns_to_go_stop_at_an_inner_termination(store):
    add_six(store, terminated=[0, 0, 1, 0, 0, 1])
    batch = ReplayBuffer(store, seed=0).sample_trajectory_batch(64, 1)
    found = dict(zip(batch.observations.ravel(), batch.returns_to_go.ravel(), strict=True))
    assert found == {0: 3, 1: 2, 2: 1, 3: 3, 4: 2, 5: 1}


def test_a_row_that_was_evicted_is_not_mistaken_for_another(make_store):
    store = add_six(add_six(make_store(capacity=12)), 100)
    batch = ReplayBuffer(store, seed=0).sample_transition_batch(64)
    store.add_episode(np.zeros((3, 1)), np.zeros((2, 1)), np.ones(2), True)
    store.flush()
    for row, number in enumerate(batch.observations[:, 0]):
        if number < 2:
            with pytest.raises(dr.UnknownKey, match="has gone"):
                batch.transitions[row]
        else:
            assert batch.transitions[row].observation[0] == number
