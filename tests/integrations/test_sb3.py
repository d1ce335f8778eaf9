import gc
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from mounts import wait_until
from pages import ROOT, run_page

import diskreplay as dr
from diskreplay.storage import disk

sb3 = pytest.importorskip("stable_baselines3")

import gymnasium as gym  # noqa: E402
import torch  # noqa: E402
from gymnasium import spaces  # noqa: E402
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, VecTransposeImage  # noqa: E402

from diskreplay.integrations.sb3 import DiskReplayBuffer  # noqa: E402
from diskreplay.store.write import background  # noqa: E402

torch.set_num_threads(1)

VECTOR = spaces.Box(-5, 5, (3,))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
TORQUE = spaces.Box(np.float32([-2, 0]), np.float32([2, 10]))
OBSERVATIONS = {
    "vector": VECTOR,
    "float64": spaces.Box(-5, 5, (3,), np.float64),
    "discrete": spaces.Discrete(7),
    "multidiscrete": spaces.MultiDiscrete([3, 4]),
    "binary": spaces.MultiBinary(4),
    "image": IMAGE,
    "dict": spaces.Dict(state=VECTOR, pixels=IMAGE, mode=spaces.Discrete(3)),
}


class Noise(gym.Env):
    """Random observations and rewards, short episodes with every kind of end, and a log of what really happened."""

    def __init__(self, observation_space=VECTOR, action_space=TORQUE):
        self.observation_space, self.action_space = pickle.loads(pickle.dumps((observation_space, action_space)))
        self.log = []

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.left, self.now = self.np_random.integers(1, 8), self.observation_space.sample()
        return self.now, {}

    def step(self, action):
        self.left -= 1
        terminated, truncated = [(True, False), (False, True), (True, True)][self.np_random.integers(3)]
        ends = bool(terminated and not self.left), bool(truncated and not self.left)
        reward = float(self.np_random.normal(0, 3))
        self.log.append((self.now, np.copy(action), reward, *ends))
        self.now = self.observation_space.sample()
        return self.now, reward, *ends, {}


def make_model(path, env=None, algorithm=None, options=None, **settings):
    settings = {"learning_starts": 10**6, "buffer_size": 1000, "batch_size": 8, "seed": 0} | settings
    env = Noise() if env is None else env
    space = env.observation_space
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    return (algorithm or sb3.SAC)(
        policy,
        env,
        replay_buffer_class=DiskReplayBuffer,
        replay_buffer_kwargs={"path": path, **(options or {})},
        policy_kwargs={"net_arch": [8]},
        device="cpu",
        **settings,
    )


def shadow(model, kind, **options):
    """Return a RAM buffer that is given everything the model's own buffer is."""
    ram = kind(model.buffer_size, model.observation_space, model.action_space, "cpu", model.n_envs, **options)
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda *step: (ram.add(*step), add(*step))
    return ram


def arrays(samples):
    named = {}
    for name, value in samples._asdict().items():
        for key, tensor in value.items() if isinstance(value, dict) else [("", value)]:
            named[name, key] = None if tensor is None else tensor.numpy()
    if samples.discounts is not None:  # algorithms only use this product
        named["discounts", ""] = (samples.discounts * (1 - samples.dones)).numpy()
    return named


def assert_same_samples(disk, ram, env=None):
    """Both give the same set of transitions, in the same types. A transition is known by its action and reward."""
    ours, theirs = disk.sample(1500, env), ram.sample(1500, env)
    assert type(ours) is type(theirs)
    ours, theirs = arrays(ours), arrays(theirs)
    assert ours.keys() == theirs.keys()
    marks = [np.hstack([own["actions", ""], 1000 * own["rewards", ""]]) for own in (ours, theirs)]
    distances = np.abs(marks[0][:, None] - marks[1]).sum(2)
    assert max(distances.min(0).max(), distances.min(1).max()) < 0.01
    for name, values in theirs.items():
        if values is None:
            assert ours[name] is None
        else:
            assert (ours[name].dtype, ours[name].shape) == (values.dtype, values.shape), name
            np.testing.assert_allclose(ours[name], values[distances.argmin(1)], atol=1e-5, err_msg=str(name))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "replay.zarr"


def add_demonstration(store, observation=None, action=None):
    observation = np.full((5, 3), 9.0) if observation is None else observation
    action = np.tile([2.0, 2.5], (4, 1)) if action is None else action
    store.add_episode(observation, action, np.full(4, 100.0), terminated=True, expert=True)


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_samples_equal_those_of_the_ram_buffer(path, observations, envs):
    model = make_model(path, DummyVecEnv([lambda: Noise(OBSERVATIONS[observations])] * envs))
    ram = shadow(model, DictReplayBuffer if observations == "dict" else ReplayBuffer)
    model.learn(45)
    assert model.replay_buffer.size() == ram.size()
    assert_same_samples(model.replay_buffer, ram)


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(
    "actions", [spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.Box(0, 3, (2,), np.float64)], ids=str
)
def test_every_kind_of_action_in_every_kind_of_store(tmp_path, kind, actions, envs):
    algorithm = sb3.DQN if isinstance(actions, spaces.Discrete) else sb3.TD3
    env = DummyVecEnv([lambda: Noise(VECTOR, actions)] * envs)
    model = make_model(tmp_path / f"replay{kind.suffix}", env, algorithm, kind.options)
    ram = shadow(model, ReplayBuffer)
    model.learn(48)
    assert_same_samples(model.replay_buffer, ram)
    assert model.replay_buffer.store.compress == (kind.name == "compressed")


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("envs", [1, 3])
def test_n_steps_and_vec_normalize_in_a_ring_that_has_wrapped(path, envs, n_steps, normalized):
    env = DummyVecEnv([Noise] * envs)
    env = VecNormalize(env, clip_reward=0.5, clip_obs=1) if normalized else env
    options = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    model = make_model(path, env, options=options, buffer_size=30)
    ram = shadow(model, NStepReplayBuffer if options else ReplayBuffer, **options)
    model.learn(99)
    assert model.replay_buffer.size() == ram.size() == 30 // envs
    assert_same_samples(model.replay_buffer, ram, model.get_vec_normalize_env())


def test_dict_observations_under_vec_normalize(path):
    env = DummyVecEnv([lambda: Noise(OBSERVATIONS["dict"])] * 2)
    with pytest.raises(dr.InvalidInput, match="VecTransposeImage inside VecNormalize"):
        make_model(path, VecNormalize(env, norm_obs_keys=["state"])).learn(2)
    model = make_model(path, VecNormalize(VecTransposeImage(env), norm_obs_keys=["state"]))
    ram = shadow(model, DictReplayBuffer)
    model.learn(40)
    assert_same_samples(model.replay_buffer, ram, model.get_vec_normalize_env())


def test_time_limits_can_count_as_terminations(path):
    options = {"handle_timeout_termination": False}
    model = make_model(path, options=options, optimize_memory_usage=True)
    ram = shadow(model, ReplayBuffer, **options)
    model.learn(30).learn(30)
    assert_same_samples(model.replay_buffer, ram)
    assert "truncated" in model.replay_buffer.store.episodes["end"]


@pytest.mark.parametrize("envs", [1, 2])
def test_the_store_holds_what_the_environments_saw(path, envs):
    env = DummyVecEnv([Noise] * envs)
    model = make_model(path, VecNormalize(env)).learn(60)
    model.replay_buffer.close()
    store, stored = dr.open(path), {}
    for episode in map(store.episode, range(store.num_episodes)):
        names = ("observation", "action", "reward", "terminated", "truncated")
        stored |= {step[2]: step for step in zip(*(episode[name] for name in names), strict=False)}
    log = [step for own in env.envs for step in own.log]
    assert len(stored) == len(log) == 60
    assert store.num_episodes == sum(any(step[3:]) for step in log) + sum(not any(e.log[-1][3:]) for e in env.envs)
    for observation, action, reward, terminated, truncated in log:
        expected = (observation, action, np.float32(reward), terminated, truncated and not terminated)
        np.testing.assert_equal(stored[np.float32(reward)], expected)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
def test_training_with_everything_at_once(path, name):
    actions = spaces.Discrete(3) if name == "DQN" else TORQUE
    space = spaces.Dict(state=VECTOR, mode=spaces.Discrete(3))
    with dr.open(path, "a") as store:
        observation = {"state": np.zeros((5, 3)), "mode": np.zeros(5, int)}
        add_demonstration(store, observation, np.ones(4) if name == "DQN" else None)
    env = VecNormalize(DummyVecEnv([lambda: Noise(space, actions)] * 2), norm_obs_keys=["state"])
    options = {"n_steps": 3, "gamma": 0.99, "expert_ratio": 0.25}
    model = make_model(path, env, getattr(sb3, name), options, learning_starts=8)
    before = model.policy.parameters_to_vector()
    after = model.learn(40).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (after != before).any()
    assert len(model.replay_buffer.store.online) == 40


def test_demonstrations_are_scaled_take_their_share_and_outlive_the_ring(path):
    with dr.open(path, "a") as store:
        add_demonstration(store)
    buffer = make_model(path, options={"expert_ratio": 0.25}, buffer_size=20).learn(100).replay_buffer
    batch = buffer.sample(64)
    shown = batch.rewards[:, 0] == 100
    assert shown.sum() == 16
    assert batch.actions[shown].unique(dim=0).tolist() == [[1.0, -0.5]]
    assert {batch.observations.dtype, batch.actions.dtype, batch.rewards.dtype} == {torch.float32}
    buffer.reset()
    assert (len(buffer.store.online), len(buffer.store.expert)) == (0, 4)


@pytest.mark.parametrize("envs", [1, 2])
def test_demonstrations_with_channels_last_share_the_store(path, envs):
    env = DummyVecEnv([lambda: Noise(IMAGE)] * envs)
    model = make_model(path, env, options={"compress": True})
    frame = IMAGE.sample()
    add_demonstration(model.replay_buffer.store, np.stack([frame] * 5))
    ram = shadow(model, ReplayBuffer)
    buffer = model.learn(20).replay_buffer
    np.testing.assert_equal(buffer.store.online.episode(0)["observation"][0], env.envs[0].log[0][0])
    batch = buffer.sample(500)
    shown = batch.rewards[:, 0] == 100
    np.testing.assert_equal(batch.observations[shown].unique(dim=0).numpy(), frame.transpose(2, 0, 1)[None])
    assert {row.tobytes() for row in batch.observations[~shown].numpy()} == {
        row.tobytes() for rows in ram.observations[: ram.pos] for row in rows
    }


def test_saving_is_a_flush_and_loading_goes_on_with_the_same_batches(tmp_path, kind):
    path = tmp_path / f"replay{kind.suffix}"
    env = VecNormalize(VecTransposeImage(DummyVecEnv([lambda: Noise(IMAGE)])), norm_obs=False)
    model = make_model(path, env, options=kind.options).learn(100)
    model.replay_buffer.sample(4, env)
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    assert len(dr.open(path)) == 100
    assert (tmp_path / "buffer.pkl").stat().st_size < 30_000  # the bounds of the spaces, and no steps
    expected = model.replay_buffer.sample(16)
    model.load_replay_buffer(tmp_path / "buffer.pkl")
    background.uninterrupted(gc.collect)  # a store that is collected there is closed later, on another thread
    np.testing.assert_equal(arrays(model.replay_buffer.sample(16)), arrays(expected))
    assert model.learn(10).replay_buffer.size() == 110


def test_a_loaded_model_goes_on_from_its_store_with_any_number_of_envs(tmp_path, path):
    model = make_model(path, learning_starts=20).learn(30)
    model.save(tmp_path / "model")
    model.replay_buffer.close()
    lengths = dr.open(path).episodes["length"].tolist()
    loaded = sb3.SAC.load(tmp_path / "model", DummyVecEnv([Noise] * 2)).learn(10, reset_num_timesteps=False)
    assert len(loaded.replay_buffer.store) == 40
    assert loaded.replay_buffer.store.episodes["length"].tolist()[: len(lengths)] == lengths


def test_a_new_model_trains_on_an_earlier_runs_steps_only_if_it_is_told_to(tmp_path, kind):
    path = tmp_path / f"replay{kind.suffix}"
    earlier = make_model(path).learn(30)
    earlier.save_replay_buffer(tmp_path / "buffer.pkl")
    earlier.replay_buffer.close()
    capacity = dr.open(path).capacity

    by_hand = DiskReplayBuffer(2000, VECTOR, TORQUE, "cpu", path=path, scaled_actions=True)
    for use in lambda: make_model(path, buffer_size=2000).learn(1), lambda: by_hand.sample(1), by_hand.reset:
        with pytest.raises(dr.InvalidInput, match=r"already holds 30 online steps.*resume=True"):
            use()
    assert (len(dr.open(path)), dr.open(path).capacity) == (30, capacity)

    make_model(path, options={"resume": True}).learn(5).replay_buffer.close()
    with_saved_buffer = make_model(path)
    with_saved_buffer.load_replay_buffer(tmp_path / "buffer.pkl")
    assert with_saved_buffer.learn(5).replay_buffer.size() == 40


def test_loading_a_model_to_predict_makes_no_store(tmp_path, path):
    model = make_model(path).learn(5)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    model.replay_buffer.close()
    shutil.rmtree(path)
    loaded = sb3.SAC.load(tmp_path / "model")
    assert loaded.predict(VECTOR.sample())[0] in TORQUE
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    with pytest.raises(dr.NotFound, match="is gone"):
        loaded.replay_buffer.sample(1)
    assert not path.exists()


def test_the_models_seed_fixes_the_run(tmp_path):
    runs = [make_model(tmp_path / str(n), learning_starts=10, seed=seed).learn(20) for n, seed in enumerate([1, 1, 2])]
    first, again, other = (model.policy.parameters_to_vector() for model in runs)
    assert (first == again).all()
    assert (first != other).any()


def test_a_small_buffer_size_never_deletes_what_the_store_held(path):
    make_model(path).learn(50).replay_buffer.close()
    with pytest.raises(dr.InvalidInput, match=r"holds 50 online steps.*Raise buffer_size"):
        make_model(path, buffer_size=20).learn(1)
    assert (len(dr.open(path)), dr.open(path).capacity) == (50, 1000)


@pytest.mark.parametrize(
    ("held", "space"),
    [
        (np.zeros((5, 4)), VECTOR),
        (np.zeros((5, 3), int), VECTOR),
        ({"state": np.zeros((5, 3))}, VECTOR),
        (np.zeros((5, 36, 40, 3)), IMAGE),
        (np.zeros((5, 40, 36, 3), np.uint8), IMAGE),
    ],
)
def test_another_tasks_store_is_refused_untouched(path, held, space):
    with dr.open(path, "a") as store:
        add_demonstration(store, held)
    with pytest.raises(dr.InvalidInput, match=r"replay.zarr holds observation.*Use another store"):
        make_model(path, Noise(space)).learn(1)
    assert (len(dr.open(path)), dr.open(path).capacity) == (4, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": None}, "has no store"),
        ({"n_steps": 3}, "gamma is missing"),
        ({"n_steps": 0}, "n_steps is 0"),
        ({"expert_ratio": 2}, "expert_ratio is 2"),
    ],
)
def test_bad_settings_are_refused_at_construction(path, options, message):
    with pytest.raises(dr.InvalidInput, match=message):
        make_model(path, options=options)


def test_a_new_model_starts_afresh_where_the_store_was_deleted(tmp_path, kind, monkeypatch):
    def has_warned():
        gc.collect()  # another thread may get there first, and then the store is closed a moment later
        return any(str(path) in str(warning.message) for warning in caught)

    monkeypatch.setattr("diskreplay.store.write.writer.COMMIT_SECONDS", 1e6)  # no commit runs while files are removed
    path = tmp_path / f"buffer{kind.suffix}"
    old = make_model(path).learn(30)
    disk.remove(path)
    assert len(make_model(path).learn(20).replay_buffer.store) == 20
    with pytest.warns(UserWarning, match="left open") as caught:
        del old
        wait_until(has_warned)


def test_sampling_says_what_is_missing(path):
    model = make_model(path, options={"expert_ratio": 0.5})
    with pytest.raises(dr.NotEnoughData, match="no steps"):
        model.replay_buffer.sample(4)
    with pytest.raises(dr.NotEnoughData, match="no expert steps"):
        model.learn(5).replay_buffer.sample(4)


@pytest.mark.filterwarnings("error:.*n_steps")
@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
def test_the_algorithms_own_n_steps_and_gamma_are_used(tmp_path, path, name):
    env = Noise(VECTOR, spaces.Discrete(3) if name == "DQN" else TORQUE)
    model = make_model(path, env, getattr(sb3, name), n_steps=3, gamma=0.9)
    ram = shadow(model, NStepReplayBuffer, n_steps=3, gamma=0.9)
    model.learn(40)
    assert_same_samples(model.replay_buffer, ram)
    model.save(tmp_path / "model")
    model.replay_buffer.close()
    assert_same_samples(type(model).load(tmp_path / "model").replay_buffer, ram)


@pytest.mark.filterwarnings("error:.*scaled_actions")
def test_a_buffer_assigned_by_hand_serves_the_algorithm_too(path):
    model = sb3.SAC("MlpPolicy", Noise(), n_steps=3, gamma=0.9, buffer_size=100, learning_starts=100, seed=0)
    model.replay_buffer = DiskReplayBuffer(100, VECTOR, TORQUE, "cpu", path=path)
    ram = shadow(model, NStepReplayBuffer, n_steps=3, gamma=0.9)
    assert_same_samples(model.learn(30).replay_buffer, ram)


def test_settings_that_contradict_the_algorithm_are_refused(path):
    with pytest.raises(dr.InvalidInput, match="n_steps=3, and its buffer 5"):
        make_model(path, options={"n_steps": 5, "gamma": 0.99}, n_steps=3)
    with pytest.raises(dr.InvalidInput, match="scaled_actions=False"):
        make_model(path, options={"scaled_actions": False})


@pytest.mark.parametrize(
    ("observations", "envs", "size", "lean"),
    [("vector", 1, 100, False), ("dict", 3, 30, False), ("discrete", 2, 30, False), ("vector", 2, 30, True)],
)
def test_a_loaded_ram_buffer_moves_into_the_store(tmp_path, path, observations, envs, size, lean):
    env = DummyVecEnv([lambda: Noise(OBSERVATIONS[observations])] * envs)
    model = make_model(path, env)
    options = {"optimize_memory_usage": lean, "replay_buffer_kwargs": {"handle_timeout_termination": not lean}}
    in_ram = sb3.SAC(model.policy_class, env, buffer_size=size, learning_starts=100, seed=0, **options).learn(48)
    in_ram.save_replay_buffer(tmp_path / "ram.pkl")
    buffer = model.replay_buffer

    model.load_replay_buffer(tmp_path / "ram.pkl")
    assert model.replay_buffer is buffer
    assert len(dr.open(path)) == min(size, 48) - lean * envs
    assert_same_samples(buffer, in_ram.replay_buffer)

    with pytest.raises(dr.InvalidInput, match=r"already holds \d+ online steps"):
        model.load_replay_buffer(tmp_path / "ram.pkl")
    assert model.replay_buffer is buffer
    with pytest.raises(dr.InvalidInput, match="has the spaces"):
        make_model(tmp_path / "other.zarr", Noise(spaces.Discrete(2))).load_replay_buffer(tmp_path / "ram.pkl")


@pytest.mark.filterwarnings("error:.*scaled_actions")
@pytest.mark.parametrize("count", [1, 3])
def test_called_as_cleanrl_calls_it(path, count):
    envs = gym.vector.SyncVectorEnv([Noise] * count, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    arguments = 100, VECTOR, TORQUE, "cpu", count
    buffer = DiskReplayBuffer(*arguments, handle_timeout_termination=False, path=path)
    ram = ReplayBuffer(*arguments, handle_timeout_termination=False)
    observations, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(20):
        actions = envs.action_space.sample()
        following, rewards, terminated, truncated, infos = envs.step(actions)
        finals = following.copy()
        for env in np.flatnonzero(terminated | truncated):
            finals[env] = infos["final_obs"][env]
        for each in buffer, ram:
            each.add(observations, finals, actions, rewards, terminated, infos)
        observations = following
    assert_same_samples(buffer, ram)
    assert_same_samples(pickle.loads(pickle.dumps(buffer)), ram)
    stored = np.concatenate([buffer.store.episode(n)["action"] for n in range(buffer.store.num_episodes)])
    assert sorted(stored.tolist()) == sorted(step[1].tolist() for env in envs.envs for step in env.log)


def test_a_loop_of_ones_own_is_asked_for_the_units_of_its_actions(tmp_path):
    def stored(name, action, **options):
        buffer = DiskReplayBuffer(9, VECTOR, spaces.Box(-2, 2, (1,)), "cpu", path=tmp_path / name, **options)
        buffer.add(np.zeros((1, 3)), np.ones((1, 3)), np.array([[action]]), [0.0], [False], [{}])
        assert buffer.sample(1).actions.item() == action
        return buffer.store.episode(0)["action"].item()

    assert stored("units", 1.5, scaled_actions=False) == 1.5
    assert stored("scaled", 0.5, scaled_actions=True) == 1.0
    with pytest.raises(dr.InvalidInput, match="cannot tell the units"):
        stored("unsaid", 0.5)
    with pytest.raises(dr.InvalidInput, match=r"1\.5.*scaled_actions=False"):
        stored("too large", 1.5, scaled_actions=True)
    only_samples = DiskReplayBuffer(9, VECTOR, spaces.Box(-2, 2, (1,)), "cpu", path=tmp_path / "units", resume=True)
    with pytest.raises(dr.InvalidInput, match="cannot tell the units"):
        only_samples.sample(1)


def test_assigning_a_setting_works_or_raises(path):
    model = make_model(path)
    buffer = model.replay_buffer
    ram = shadow(model, NStepReplayBuffer, n_steps=2, gamma=0.5)
    model.learn(30)
    buffer.sample(4)
    buffer.gamma = 0.5
    buffer.n_steps = 2
    assert_same_samples(buffer, ram)
    add_demonstration(buffer.store)
    buffer.n_steps = 1
    buffer.expert_ratio = 0.5
    assert (buffer.sample(64).rewards == 100).sum() == 32
    buffer.expert_ratio = 0
    buffer.handle_timeout_termination = False
    samples = buffer.sample(1000)
    assert len(samples.rewards[samples.dones == 1].unique()) == (ram.dones == 1).sum()
    with pytest.raises(dr.InvalidInput, match="expert_ratio"):
        buffer.expert_ratio = -1
    for name in ("buffer_size", "action_space", "pos", "full", "path", "store", "compress", "scaled_actions"):
        with pytest.raises(AttributeError):
            setattr(buffer, name, getattr(buffer, name))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_buffer_pickled_by_a_release_loads(tmp_path, monkeypatch, version):
    """It has the path "replay.zarr", n_steps=3, gamma=0.9 and the state of a sampler that has drawn a batch."""
    monkeypatch.chdir(tmp_path)
    model = make_model("replay.zarr")
    ram = shadow(model, NStepReplayBuffer, n_steps=3, gamma=0.9)
    model.learn(30).replay_buffer.close()
    fixtures = ROOT / "tests" / "fixtures"
    if version > 1:  # the state names its store, which that release recorded from the same seed
        shutil.rmtree("replay.zarr")
        shutil.copytree(fixtures / f"v{version}" / "sb3_buffer.zarr", "replay.zarr")
    model.load_replay_buffer(fixtures / f"sb3_buffer_v{version}.pkl")
    assert_same_samples(model.replay_buffer, ram)
    assert model.learn(5).replay_buffer.size() == 35


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = run_page("docs/stable-baselines3.md")["model"].replay_buffer.store
    assert store.episodes["length"].tolist() == [110, 10]
    assert store.capacity == 50_000_000


@pytest.mark.sweep
def test_the_example_is_killed_and_resumes_with_its_steps():
    command = [sys.executable, ROOT / "examples" / "sac_pendulum.py", "--steps", "600", "--compare"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert int(re.search(r"demonstrations: 2000 steps, return (-\d+)", output)[1]) > -300
    for name in ("disk", "ram"):
        assert f"{name}: killed by signal 9 after step 400" in output
        assert int(re.search(rf"{name}: resumed at step 400 with (\d+) steps", output)[1]) >= 2400
        assert re.search(rf"{name}: return -\d+, [\d.]+ steps a second", output)
