import numpy as np
import pytest

import diskreplay as dr

pytest.importorskip("torchrl")
import torch
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import SoftUpdate, TD3Loss

from diskreplay.integrations.torchrl import ReplayBuffer


def pendulum():
    return TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(7))


def rollout(env, steps=20):
    data = env.rollout(steps, break_when_any_done=False)
    data["log_prob"] = torch.rand(data.shape)
    data["collector", "traj_ids"] = torch.randint(9, data.shape)
    data["next", "success"] = torch.rand(data.shape) > 0.5
    return data


def assert_same(sample, expected):
    for key, value in expected.exclude("done", "terminated", "truncated").items(True, True):
        torch.testing.assert_close(sample[key], value, rtol=0, atol=0, msg=str(key))


@pytest.mark.parametrize("envs", [None, 2])
def test_samples_hold_what_was_added(make_store, envs):
    data = rollout(SerialEnv(envs, pendulum) if envs else pendulum())
    buffer = ReplayBuffer(make_store(), 64, seed=0)
    ids = torch.cat([buffer.extend(data[..., :10]), buffer.extend(data[..., 10:])], -1).flatten().tolist()
    assert len(buffer) == data.numel() and sorted(set(buffer.store.episodes["length"])) == [6, 7]
    for sample in buffer.sample(), buffer.sample(3), next(iter(buffer)):
        assert_same(sample, data.reshape(-1)[[ids.index(own) for own in sample["index"].tolist()]])


def test_slices_stay_in_one_episode_and_have_priorities(store):
    data = rollout(pendulum())
    buffer = ReplayBuffer(store, 32, seed=0, shape=dr.Windows(4), select=dr.Prioritized(alpha=1))
    ids = buffer.extend(data).tolist()
    sample = buffer.sample()
    firsts = torch.tensor([ids.index(own) for own in sample["index"][:, 0].tolist()])
    assert sample.shape == (32, 4) and not sample["next", "done"][:, :-1].any()
    assert_same(sample, data[firsts[:, None] + torch.arange(4)])
    chosen = sample["index"][0, 0]
    sample["td_error"] = 1e9 * (sample["index"] == chosen) * torch.tensor([0, 0, 1, 0])
    buffer.update_tensordict_priority(sample)
    assert (buffer.sample()["index"] == chosen).all()


def td3(env):
    actor = TensorDictModule(MLP(3, 1, num_cells=[16]), ["observation"], ["action"])
    critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
    loss = TD3Loss(actor, critic, action_spec=env.action_spec)
    loss.make_value_estimator(gamma=0.5)
    return loss, SoftUpdate(loss, tau=0.01)


@pytest.mark.parametrize("n_step", [1, 3])
def test_td3_trains_with_priorities(store, n_step):
    torch.manual_seed(0)
    env = pendulum()
    env.set_seed(0)
    loss, target = td3(env)
    optimizer = torch.optim.Adam(loss.parameters(), 0.03)
    buffer = ReplayBuffer(store, 32, seed=0, select=dr.Prioritized(), shape=dr.Transitions(n_step, 0.5))
    buffer.extend(rollout(env, 40))
    errors = []
    for _ in range(40):
        sample = buffer.sample()
        losses = loss(sample)
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"]).backward()
        optimizer.step()
        target.step()
        buffer.update_tensordict_priority(sample)
        errors.append(sample["td_error"].mean().item())
    assert np.mean(errors[-5:]) < errors[0] / 2 and sample["priority_weight"].min() < 1
    assert loss.tensor_keys.priority_weight == "priority_weight"
    if n_step > 1:
        steps = sample[loss.value_estimator.tensor_keys.steps_to_next_obs]
        assert torch.equal(steps, sample["next", "step_count"] - sample["step_count"])


def test_a_checkpoint_goes_on_with_the_same_samples(tmp_path):
    def make(seed):
        return ReplayBuffer(dr.open(tmp_path / "ring", "a", capacity=16), 8, seed=seed, select=dr.Prioritized())

    buffer = make(0)
    buffer.load_state_dict(buffer.state_dict())
    with pytest.raises(dr.NotEnoughData):
        buffer.sample()
    buffer.extend(rollout(pendulum()).set("td_error", torch.arange(20.0)))
    buffer.dumps(tmp_path / "checkpoint")
    expected = buffer.sample()
    buffer.store.close()
    resumed = make(1)
    resumed.loads(tmp_path / "checkpoint")
    assert_same(resumed.sample(), expected)
    assert expected["priority_weight"].min() < 1
    resumed.store.close()


def test_a_lone_done_terminates_and_other_layouts_are_refused(store):
    step = TensorDict(observation=[1.0], action=[2.0], next={"observation": [3.0], "reward": [4.0], "done": [True]})
    buffer = ReplayBuffer(store, 2)
    for wrong in step.exclude("action"), step.exclude("observation"), step.clone().set("expert", True):
        with pytest.raises(dr.InvalidInput):
            buffer.add(wrong)
    buffer.add(step)
    assert store.episode(0)["observation"].tolist() == [[1], [3]] and buffer.sample()["next", "terminated"].all()


def test_a_view_of_steps_from_elsewhere_is_read_in_epochs(store):
    for expert in True, False:
        store.add_episode({"state": np.arange(7.0) + 10 * expert}, np.arange(6), expert=expert, note=list("abcdef"))
    samples = torch.cat(list(ReplayBuffer(store.expert, 4, select=dr.Epochs())))
    assert sorted(samples["state"].tolist()) == [10, 11, 12, 13, 14, 15] and "note" not in samples
    assert torch.equal(samples["next", "state"], samples["state"] + 1) and not samples["next", "reward"].any()


def test_flattened_envs_are_kept_apart(store):
    data = rollout(SerialEnv(2, pendulum), 10)
    buffer = ReplayBuffer(store, 64, seed=0)
    ids = buffer.extend(data.reshape(-1)).tolist()
    sample = buffer.sample()
    assert_same(sample, data.reshape(-1)[[ids.index(own) for own in sample["index"].tolist()]])
    assert store.episodes["length"].tolist() == [7, 3, 7, 3]


@pytest.mark.parametrize("shape", [dr.Transitions(), dr.Windows(2)], ids=["steps", "slices"])
def test_text_in_the_observation_comes_as_strings(store, shape):
    observation = {"state": np.arange(5), "mission": [f"room {number}" for number in range(5)]}
    store.add_episode(observation, np.ones((4, 2)), np.ones(4), terminated=True)
    sample = ReplayBuffer(store, 8, seed=0, shape=shape).sample()
    for step in sample.reshape(-1):
        assert step["mission"] == f"room {step['state']}"
        assert step["next", "mission"] == f"room {step['state'] + 1}"


def counted(length=6):
    states = torch.arange(length + 1.0)[:, None]
    done = states[1:] == length
    following = {"observation": states[1:], "reward": states[1:], "done": done, "terminated": done}
    data = TensorDict({"observation": states[:-1], "action": states[:-1], "next": following}, [length])
    data["next", "truncated"] = torch.zeros_like(done)
    return data.clone()


def in_order(store, data, **options):
    buffer = ReplayBuffer(store, len(data), select=dr.Epochs(), **options)
    buffer.extend(data)
    sample = buffer.sample()
    return sample[sample["index"].argsort()]


@pytest.mark.parametrize("name", ["action", "reward", "index"])
def test_a_part_of_the_observation_takes_the_place_of_nothing(store, name):
    store.add_episode({name: np.zeros(7)}, np.ones(6), np.ones(6), True)
    with pytest.raises(dr.InvalidInput, match=f"two things would be called {name}"):
        ReplayBuffer(store, 2).sample()


def test_text_and_every_end_are_kept(store):
    data = counted()
    data["task"], data["next", "task"] = NonTensorStack(*"abcdef"), NonTensorStack(*"bcdefg")
    data["weight"] = data["next", "weight"] = torch.full((6, 1), 70.0)
    data["next", "done"][2] = True
    sample = in_order(store, data)
    for key in "task", ("next", "task"), "weight", ("next", "done"):
        assert sample.get(key).tolist() == data.get(key).tolist()


def test_a_reward_at_the_root_alone_is_refused(store):
    data = counted()
    data["reward"] = data["next"].pop("reward")
    with pytest.raises(dr.InvalidInput, match="belongs under"):
        ReplayBuffer(store, 2).extend(data)


def test_all_of_next_comes_from_the_last_step_that_is_summed(store):
    data = counted()
    data["next", "distance"] = data["next", "observation"]
    sample = in_order(store, data, shape=dr.Transitions(3, 1.0), transforms=iter([dr.ScaleReward(10.0)]))
    assert sample["next", "distance"].ravel().tolist() == [3, 4, 5, 6, 6, 6]
    assert sample["next", "observation"].ravel().tolist() == [3, 4, 5, 6, 6, 6]
    assert sample["next", "reward"][0] == 60


def test_the_sampler_follows_new_keys_and_the_batch_size(store):
    buffer = ReplayBuffer(store, 2, seed=0, select=dr.Prioritized(alpha=1))
    first = buffer.extend(counted())[:1]
    buffer.update_priority(first, torch.tensor([1e9]))
    later = buffer.extend(counted().set("log_prob", torch.ones(6)))
    buffer.update_priority(later, torch.ones(6))
    buffer.batch_size = 5
    sample = buffer.sample()
    assert sample["index"].tolist() == first.tolist() * 5
    assert sample["log_prob"].tolist() == [0] * 5


def test_slices_whose_keys_differ_in_length_are_refused(store):
    with pytest.raises(dr.InvalidInput, match="Leave out lengths"):
        ReplayBuffer(store, 2, shape=dr.Windows(3, lengths={"observation": 1}))
