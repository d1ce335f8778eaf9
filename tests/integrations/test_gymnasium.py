import copy
import gc
import json
from functools import partial

import numpy as np
import pytest
from pages import run_page

import diskreplay as dr
from diskreplay.tree import flatten

gym = pytest.importorskip("gymnasium")
from gymnasium import spaces  # noqa: E402
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv  # noqa: E402

from diskreplay.integrations.gymnasium import Record, RecordVector  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
HAS_MODES = hasattr(gym.vector, "AutoresetMode")  # Gymnasium 1.0 always resets in the next step.
MODES = ["NextStep", "SameStep", "Disabled"] if HAS_MODES else ["NextStep"]
needs_modes = pytest.mark.skipif(not HAS_MODES, reason="needs Gymnasium 1.1")
NESTED = spaces.Dict(
    rgb=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    arm=spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(5, start=-2)]),
    keys=spaces.MultiBinary([2, 3]),
    dials=spaces.MultiDiscrete([3, 4], start=[1, 0]),
)
CONTROLS = spaces.Tuple([spaces.MultiBinary(2), spaces.Dict(push=spaces.Box(-1, 1, (1,)), gear=spaces.Discrete(3))])


class Counter(gym.Env):
    """Episode n observes first + 10 n, and counts up from there. Even ones terminate and odd ones are truncated."""

    observation_space, action_space = spaces.Discrete(10_000), spaces.Discrete(2)

    def __init__(self, first=0, length=2):
        self.first, self.length, self.episode = first, length, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.first + 10 * self.episode, {"time": -1, "fresh": True}

    def step(self, action):
        self.time += 1
        info, over = {"time": self.time, "hand": {"at": np.full(2, self.time / 2)}}, self.time >= self.length
        info |= {"won": np.True_, "pair": [1, 2]} if over else {}
        now = self.first + 10 * self.episode + self.time
        return now, float(now), over and self.episode % 2 == 0, over and self.episode % 2 == 1, info


class Still(Counter):
    """Always observes 0, so the observations show no boundary."""

    def reset(self, **arguments):
        return 0, super().reset(**arguments)[1]

    def step(self, action):
        return 0, *super().step(action)[1:]


class Noise(gym.Env):
    """Keeps its own list of the episodes it has finished."""

    def __init__(self, observation_space=NESTED, action_space=CONTROLS):
        self.observation_space, self.action_space, self.finished = observation_space, action_space, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observations, self.actions = [self.observation_space.sample()], []
        return self.observations[-1], {}

    def step(self, action):
        self.observations.append(self.observation_space.sample())
        self.actions.append(action)
        if over := bool(self.np_random.random() < 0.3):
            self.finished.append({"observation": self.observations, "action": self.actions})
        return self.observations[-1], 1, over, False, {}


@pytest.fixture
def store(tmp_path):
    with dr.open(tmp_path / "store.zarr", "a") as store:
        yield store


def in_mode(mode):
    return {"autoreset_mode": mode} if HAS_MODES else {}


def act(env, observation):
    """By the observation where it is a count, so that two runs act alike."""
    is_count = np.asarray(observation).dtype == np.int64 and np.shape(observation) == env.action_space.shape
    return observation % 2 if is_count else env.action_space.sample()


def run(envs, steps, seed=None):
    disabled = HAS_MODES and envs.metadata["autoreset_mode"].value == "Disabled"
    observations, _ = envs.reset(seed=seed)
    for _ in range(steps):
        observations, _, terminated, truncated, _ = envs.step(act(envs, observations))
        if disabled and (terminated | truncated).any():
            observations, _ = envs.reset(options={"reset_mask": terminated | truncated})
    envs.close()


def play(env, steps, seed=None):
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        observation, _, terminated, truncated, _ = env.step(act(env, observation))
        if terminated or truncated:
            observation, _ = env.reset()
    env.close()


def episodes(store):
    return [store.episode(position) for position in range(store.num_episodes)]


def stories(store):
    return sorted(zip((each["observation"].tolist() for each in episodes(store)), store.episodes["end"], strict=True))


def exported(store, folder):
    minari = pytest.importorskip("minari")
    dr.export(store, folder / "recorded-v0", format="minari")
    return minari.MinariDataset(folder / "recorded-v0" / "data")


def test_the_step_that_resets_is_not_a_transition(make_store):
    store = make_store()
    run(RecordVector(SyncVectorEnv([Counter, partial(Counter, 20, 99)]), store), 4)
    assert stories(store) == [([0, 1, 2], "terminated"), ([10, 11], "cut"), ([20, 21, 22, 23, 24], "cut")]
    batch = next(iter(dr.Sampler(store, 99, select=dr.Epochs())))
    assert len(batch["id"]) == 7 and (batch["next_observation"] == batch["observation"] + 1).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "vector",
    [SyncVectorEnv, partial(SyncVectorEnv, copy=False), AsyncVectorEnv, partial(AsyncVectorEnv, shared_memory=False)],
    ids=["sync", "reused", "async", "unshared"],
)
def test_every_mode_gives_the_episodes_and_extras_of_single_envs(tmp_path, store, vector, mode):
    makers = [partial(Counter, 1000 * n, length) for n, length in enumerate((1, 2, 5))]
    extras = ["time", "hand", "won", "pair", "fresh"]
    run(RecordVector(vector(makers, **in_mode(mode)), store, extras=extras), 18)
    with dr.open(tmp_path / "single.zarr", "a") as single:
        for make in makers:
            play(Record(make(), single, extras=extras), 18)

    def first_three(view):
        found = sorted(
            (e for e in episodes(view) if e["observation"][0] % 1000 < 30), key=lambda e: e["observation"][0]
        )
        return [{key: (rows.dtype, rows.tolist()) for key, rows in flatten(each).items()} for each in found]

    assert len(first_three(store)) == 9 and first_three(store) == first_three(single)
    for episode in episodes(store):
        time = episode["observation"][1:] % 10
        assert time.tolist() == episode["time"].tolist() == list(range(1, len(time) + 1))
        assert (episode["reward"] == episode["observation"][1:]).all() and "fresh" not in episode
        assert (episode["won"] == episode["terminated"] | episode["truncated"]).all()
        assert np.equal(episode["hand"]["at"].T, time / 2).all() and (episode["pair"][:, 1] == 2 * episode["won"]).all()


@pytest.mark.parametrize("mode", [*MODES, None])
def test_every_kind_of_space_comes_back_exactly(make_store, tmp_path, mode):
    store, envs = make_store(), [Noise() for _ in range(3 if mode else 1)]
    if mode:
        run(RecordVector(SyncVectorEnv([lambda e=e: e for e in envs], False, **in_mode(mode)), store), 15, seed=0)
    else:
        play(Record(envs[0], store), 15, seed=0)

    def spelled(episode):
        leaves = flatten({name: episode[name] for name in ("observation", "action")})
        return repr(sorted((str(key), rows.dtype.name, rows.tolist()) for key, rows in leaves.items()))

    def stacked(values, space):
        utils = gym.vector.utils
        return utils.concatenate(space, values, utils.create_empty_array(space, len(values)))

    expected = [
        {"observation": stacked(each["observation"], NESTED), "action": stacked(each["action"], CONTROLS)}
        for env in envs
        for each in env.finished
    ]
    finished = store.select(store.episodes["end"] == "terminated")
    assert expected and sorted(map(spelled, episodes(finished))) == sorted(map(spelled, expected))
    dataset = exported(store, tmp_path)
    assert (dataset.observation_space, dataset.action_space) == (NESTED, CONTROLS)


def test_values_are_stored_in_the_dtypes_of_their_spaces(store):
    env = Record(Noise(spaces.Discrete(2), CONTROLS), store)
    env.reset()
    env.step([np.array([1.0, 0.0]), {"gear": True, "push": 0.5}])
    buttons, controls = store.episode(0)["action"]
    assert (buttons.dtype, controls["gear"].dtype, controls["push"].dtype) == (np.int8, np.int64, np.float32)
    assert (buttons.tolist(), controls["gear"].tolist(), controls["push"].tolist()) == ([[1, 0]], [1], [[0.5]])


def test_arrays_that_the_env_changes_in_place_are_recorded_as_they_were(store):
    class InPlace(gym.Env):
        observation_space = action_space = spaces.Box(-9, 9, (1,))

        def reset(self, **_):
            self.state = np.zeros(1, np.float32)
            return self.state, {}

        def step(self, action):
            self.state += np.clip(action, -1, 1, out=action)
            return self.state, 0.0, False, False, {}

    env = Record(InPlace(), store)
    env.reset()
    env.step(np.float32([5])), env.step(np.float32([5]))
    assert (stories(store), store.episode(0)["action"].tolist()) == ([([[0], [1], [2]], "open")], [[5], [5]])


@needs_modes
@pytest.mark.parametrize("mode", MODES)
def test_a_reset_cuts_only_its_own_episodes(store, mode):
    lone, other = Record(Still(length=99), store), Record(Still(length=99), store)
    envs = RecordVector(SyncVectorEnv([partial(Still, length=99)] * 2, **in_mode(mode)), store)
    lone.reset(seed=1), other.reset(seed=2), envs.reset(seed=3)
    for time in range(7):
        lone.step(0), other.step(0), envs.step([0, 0])
        if time == 0:
            lone.reset(seed=5)
        if time == 1:
            other.reset(seed=6)
        if time == 2:
            envs.reset(seed=[None, 7], options={"reset_mask": np.array([False, True])})
    index = store.episodes
    assert dict(zip(index["seed"], zip(index["length"], index["end"], strict=True), strict=True)) == {
        **{1: (1, "cut"), 2: (2, "cut"), 4: (3, "cut")},
        **{3: (7, "open"), 5: (6, "open"), 6: (5, "open"), 7: (4, "open")},
    }


def test_recorders_that_share_a_store_keep_their_episodes_apart(make_store):
    store = make_store()
    inner = SyncVectorEnv([lambda n=n: Record(Counter(100 * n, 3), store, extras=["hand"]) for n in range(3)])
    pairs = [RecordVector(SyncVectorEnv([partial(Counter, n + m, 3) for m in (0, 100)]), store) for n in (300, 500)]
    demonstrator = RecordVector(SyncVectorEnv([partial(Counter, 700, 3)]), store, expert=True)
    for envs in (inner, *pairs, demonstrator):
        envs.reset()
    for _ in range(3):
        for envs in (inner, *pairs, demonstrator):
            envs.step(envs.action_space.sample())
    assert stories(store) == [([n, n + 1, n + 2, n + 3], "terminated") for n in range(0, 800, 100)]
    assert stories(store.expert) == stories(store)[-1:]


def test_a_new_recorder_does_not_continue_a_dropped_ones_episode(store):
    for _ in range(2):
        envs, env = RecordVector(SyncVectorEnv([Still]), store), Record(Still(), store)
        envs.reset(), envs.step([0]), env.reset(), env.step(0)
        del envs, env
        gc.collect()
    assert store.episodes["length"].tolist() == [1] * 4


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv, partial(AsyncVectorEnv, shared_memory=False)])
def test_an_explicit_reset_in_place_of_a_pending_one(store, vector):
    envs = RecordVector(vector([partial(Counter, length=3)]), store)
    envs.reset()
    for _ in range(3):
        envs.step([0])
    run(envs, 2)
    assert [len(story) for story, _ in stories(store)] in ([4, 3], [4, 2])
    assert all((np.diff(story) == 1).all() and story[0] % 10 == 0 for story, _ in stories(store))


def test_a_single_env_that_resets_itself(store):
    env = Record(gym.wrappers.Autoreset(Counter()), store)
    env.reset()
    for _ in range(5):
        env.step(0)
    assert stories(store) == [([0, 1, 2], "terminated"), ([10, 11, 12], "truncated")]


@pytest.mark.parametrize("vector", [False, True])
def test_a_step_that_failed_leaves_a_cut_and_no_false_transition(store, vector):
    class Flaky(Counter):
        def step(self, action):
            result = super().step(action)
            if self.time == 2:
                raise TimeoutError
            return result

    env = RecordVector(SyncVectorEnv([lambda: Flaky(length=5)]), store) if vector else Record(Flaky(length=5), store)
    env.reset(), env.step(env.action_space.sample())
    with pytest.raises(TimeoutError):
        env.step(env.action_space.sample())
    for _ in range(3):
        env.step(env.action_space.sample())
    assert stories(store) == [([0, 1], "cut"), ([3, 4, 5], "terminated")]


def test_close_commits_and_subprocesses_can_record_themselves(tmp_path):
    path = tmp_path / "store.zarr"
    run(AsyncVectorEnv([lambda n=n: Record(Counter(n, 9), dr.open(path, "a")) for n in (0, 100)]), 2)
    assert stories(dr.open(path)) == [([0, 1, 2], "cut"), ([100, 101, 102], "cut")]


@needs_modes
def test_seeds_are_kept_only_with_the_episodes_they_began(store):
    play(Record(Counter(), store), 4, seed=0)
    play(Record(Counter(), store), 1, seed=2**100)
    run(RecordVector(SyncVectorEnv([Counter] * 2, autoreset_mode="SameStep"), store), 3, seed=8)
    infos = [store.episode_info(position) for position in range(store.num_episodes)]
    assert infos == [{"seed": 0}, {}, {"long_seed": str(2**100)}, {"seed": 8}, {"seed": 9}, {}, {}]


def test_the_seed_of_a_natively_vectorised_env_is_not_an_episodes_seed(store):
    run(RecordVector(gym.make_vec("CartPole-v1", 2), store), 1, seed=3)
    assert [store.episode_info(position) for position in range(2)] == [{"vector_seed": 3}] * 2


def scaled(env):
    return gym.wrappers.ClipReward(env, 0.0, 0.5)


# No pole falls within six steps. One that fell on the last would be stored as terminated only.
RECORDINGS = {
    "single": lambda store: play(Record(scaled(gym.make("CartPole-v1", max_episode_steps=6)), store), 30, seed=4),
    **{
        how: lambda store, how=how: run(
            RecordVector(gym.make_vec("CartPole-v1", 2, how, wrappers=[scaled], max_episode_steps=6), store), 30, seed=4
        )
        for how in ("sync", "async")
    },
}


@pytest.mark.parametrize("how", RECORDINGS)
def test_minari_recovers_the_env_and_the_seeds_replay_the_episodes(make_store, tmp_path, how):
    RECORDINGS[how](store := make_store())
    if how == "async" and not HAS_MODES:
        assert len(store) > 0 and "env_spec" not in store.attrs
        return
    dataset = exported(store, tmp_path)
    env = dataset.recover_environment()
    assert (dataset.observation_space, dataset.action_space) == (env.observation_space, env.action_space)
    seeds = [entry.get("seed") for entry in dataset.storage.get_episode_metadata(range(len(dataset)))]
    assert [seed for seed in seeds if seed is not None] == ([4] if how == "single" else [4, 5])
    for episode, seed in zip(dataset, seeds, strict=True):
        if seed is not None:
            assert (env.reset(seed=int(seed))[0] == episode.observations[0]).all()
            observations, *rest, _ = zip(*map(env.step, episode.actions), strict=True)
            assert np.array_equal(observations, episode.observations[1:])
            assert np.array_equal(rest, [episode.rewards, episode.terminations, episode.truncations])


@pytest.mark.parametrize("how", ["vector_entry_point", "async"])
def test_the_spec_of_a_vector_env_makes_one_env(store, tmp_path, how):
    run(RecordVector(gym.make_vec("CartPole-v1", 2, how, max_episode_steps=7, sutton_barto_reward=True), store), 9)
    spec = exported(store, tmp_path).recover_environment().spec
    assert (spec.id, spec.max_episode_steps, spec.kwargs) == ("CartPole-v1", 7, {"sutton_barto_reward": True})


def test_a_spec_that_would_not_make_the_env_is_left_out(store):
    def doubled():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 2 * reward)

    play(Record(doubled(), store), 1)
    run(RecordVector(AsyncVectorEnv([doubled]), store), 1)
    run(
        RecordVector(gym.wrappers.vector.DtypeObservation(gym.make_vec("CartPole-v1", 1, "sync"), np.float64), store), 1
    )
    assert len(store) == 3 and set(store.attrs) == {"observation_space", "action_space"}
    assert gym.make(Record(gym.make("CartPole-v1"), store).spec).spec.id == "CartPole-v1"


def test_large_spaces_stay_small_and_export_whole(store, tmp_path):
    space = spaces.Dict(screen=spaces.Box(0, 255, (210, 160, 3), np.uint8), depth=spaces.Box(0, np.inf, (40, 40)))
    play(Record(Noise(space), store), 2)
    assert len(json.dumps(store.attrs)) < 1000
    assert exported(store, tmp_path).observation_space == space


@needs_modes
def test_the_mode_is_the_envs_own_where_a_class_shares_its_metadata(store):
    ale = pytest.importorskip("ale_py")
    stores, options = {}, {"stack_num": 1, "max_num_frames_per_episode": 60, "noop_max": 0, "num_threads": 1}
    made = {mode: ale.AtariVectorEnv("breakout", 2, autoreset_mode=mode, **options) for mode in MODES[:2]}
    for mode, envs in made.items():
        with dr.open(store.path.with_name(mode), "a") as stores[mode]:
            envs = RecordVector(envs, stores[mode], extras=["lives"])
            envs.reset(seed=0)
            for _ in range(40):
                envs.step(np.array([2, 3]))
            envs.close()
    first, second = ([e for e in episodes(each) if e["truncated"][-1]][:4] for each in stores.values())
    assert len(first) == 4 and first[0]["lives"].all()
    np.testing.assert_equal(first, second)
    with pytest.raises(dr.InvalidInput, match="without batch_size"):
        RecordVector(ale.AtariVectorEnv("breakout", 2, batch_size=1), store)


@pytest.mark.parametrize(("name", "steps"), [("gail_cartpole.npz", 49527), ("imitation_cartpole.npz", 26964)])
@needs_modes
def test_public_demonstrations_mix_with_recorded_steps(real, kind, make_store, tmp_path, name, steps):
    make_store().close()
    dr.import_data(real / name, tmp_path / f"store{kind.suffix}", expert=True)
    store = make_store()
    play(Record(gym.make("CartPole-v1"), store), 100, seed=0)
    run(RecordVector(gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}), store), 100, seed=1)
    assert (len(store.expert), len(store.online)) == (steps, 300)
    batch = dr.Sampler(store, 512, seed=0, expert_ratio=0.25).sample()
    assert batch["expert"].sum() == 128 and batch["action"].shape == (512,)
    (x, speed, _, _), (next_x, next_speed, _, _) = batch["observation"].T, batch["next_observation"].T
    np.testing.assert_allclose(next_x, x + 0.02 * speed, atol=1e-5)
    assert ((next_speed > speed) == batch["action"]).all()


def test_bad_input_is_refused_before_the_env_moves(store):
    with pytest.raises(dr.InvalidType, match="use RecordVector"):
        Record(SyncVectorEnv([Counter]), store)
    with pytest.raises(dr.InvalidType, match="use Record for"):
        RecordVector(Counter(), store)
    with pytest.raises(dr.InvalidType, match="open"):
        Record(Counter(), str(store.path))
    with pytest.raises(dr.ReadOnly, match='mode "a"'):
        Record(Counter(), dr.open(store.path))
    with pytest.raises(dr.InvalidType, match="observation/goal is in a Sequence space"):
        Record(Noise(spaces.Dict(goal=spaces.Sequence(spaces.Discrete(2)))), store)
    with pytest.raises(dr.InvalidType, match="observation is in a Text space"):
        Record(Noise(spaces.Text(5)), store)
    with pytest.raises(dr.InvalidInput, match="cannot be named 'episode'"):
        Record(Counter(), store, extras=["episode"])
    silent = gym.vector.VectorWrapper(SyncVectorEnv([Counter]))
    silent.metadata = {} if HAS_MODES else {"autoreset_mode": None}
    with pytest.raises(dr.InvalidInput, match="autoreset_mode"):
        RecordVector(silent, store)
    assert not store.attrs

    env = Record(Counter(), store)
    with pytest.raises(dr.InvalidInput, match="Call reset"):
        env.step(0)
    env.reset(), env.step(0)
    for action, cause in ((0.5, "cannot hold"), ([0, 1], "has shape"), ("left", "holds")):
        with pytest.raises(dr.InvalidInput, match=cause):
            env.step(action)
    env.step(1)
    assert stories(store) == [([0, 1, 2], "terminated")]


@pytest.mark.skipif(HAS_MODES, reason="needs Gymnasium 1.0")
def test_without_autoreset_modes_a_reset_is_of_all_envs_and_a_same_step_env_is_refused(store):
    envs = RecordVector(SyncVectorEnv([partial(Still, length=99)] * 2), store)
    envs.reset()
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([False, True])})
    envs.step([0, 0])
    assert store.episodes["length"].tolist() == [1] * 4

    class SameStep(gym.vector.VectorWrapper):
        def step(self, actions):
            return *super().step(actions)[:4], {"final_observation": [0]}

    with pytest.raises(dr.InvalidInput, match="resets in the same step"):
        run(RecordVector(SameStep(SyncVectorEnv([Counter])), store), 1)


@pytest.mark.parametrize("vector", [False, True])
def test_assigning_a_setting_works_or_raises(store, vector):
    env = RecordVector(SyncVectorEnv([Counter]), store) if vector else Record(Counter(), store)
    env.reset()
    env.step(env.action_space.sample())
    env.extras = ["time"]
    env.step(env.action_space.sample())
    assert store.episode(0)["time"].tolist() == [0, 2]
    for name in ("store", "expert", "unstack"):
        with pytest.raises(AttributeError):
            setattr(env, name, getattr(env, name))


def stacked(env, **options):
    return gym.wrappers.FrameStackObservation(env, 4, **options)


@pytest.mark.filterwarnings("error:.*first stack")
@pytest.mark.parametrize("mode", [*MODES, None])
@pytest.mark.parametrize("space", [spaces.Box(0, 255, (8, 8), np.uint8), NESTED], ids=["image", "nested"])
def test_unstacked_frames_are_sampled_as_the_stacks_that_the_env_gave(tmp_path, space, mode):
    def stacks(name, shape, **options):
        """Record the same episodes each time, and return all their transitions."""
        envs = [stacked(Noise(copy.deepcopy(space), spaces.Discrete(1))) for _ in range(2)]
        for seed, env in enumerate(envs):
            env.unwrapped.observation_space.seed(seed)
        with dr.open(tmp_path / name, "a") as store:
            if mode:
                vector = SyncVectorEnv([lambda env=env: env for env in envs], **in_mode(mode))
                run(RecordVector(vector, store, **options), 30, seed=0)
            else:
                play(Record(envs[0], store, **options), 30, seed=0)
            assert store.num_episodes > 3 and store.episodes["length"].max() > 4
            return store.fields, dr.Sampler(store, 1, shape=shape).get(np.arange(len(store)))

    whole_fields, whole = stacks("whole.zarr", dr.Transitions())
    fields, rebuilt = stacks("frames.zarr", dr.Transitions(frame_stack=4), unstack=4)
    assert all(whole_fields[key].shape == (4, *fields[key].shape) for key in fields if key[0] == "observation")
    np.testing.assert_equal(rebuilt, whole)


def test_an_unstacked_recording_describes_the_env_of_single_frames(store, tmp_path):
    play(Record(stacked(gym.make("CartPole-v1")), store, unstack=4), 5)
    dataset = exported(store, tmp_path)
    assert dataset.observation_space == dataset.recover_environment().observation_space
    assert dataset.observation_space.shape == (4,)


def test_unstack_can_name_the_stacked_fields(store):
    def with_state():
        env = stacked(Counter(length=9))
        space = spaces.Dict(frames=env.observation_space, state=spaces.Box(0, 99, (4,)))
        return gym.wrappers.TransformObservation(env, lambda own: {"frames": own, "state": own[[3] * 4]}, space)

    play(Record(with_state(), store, unstack={"observation/frames": 4}), 2)
    expected = {"frames": [0, 1, 2], "state": [[0] * 4, [1] * 4, [2] * 4]}
    np.testing.assert_equal(store.episode(0)["observation"], expected)
    with pytest.raises(dr.InvalidInput, match="observation/state did not move on by one frame"):
        play(Record(with_state(), store, unstack=4), 2)
    assert len(store) == 2
    with pytest.raises(dr.InvalidInput, match="unstack names 'frames'"):
        Record(with_state(), store, unstack={"frames": 4})
    with pytest.raises(dr.InvalidInput, match="no stack of 3 frames"):
        Record(with_state(), store, unstack=3)


def test_stacks_that_begin_with_zeros_are_refused(store):
    def make():
        return stacked(Counter(5), padding_type="zero")

    for env in Record(make(), store, unstack=4), RecordVector(gym.vector.SyncVectorEnv([make] * 2), store, unstack=4):
        with pytest.raises(dr.InvalidInput, match='padding_type="reset"'):
            env.reset()
    assert len(store) == 0


def test_the_manual(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.chdir(tmp_path)
    page = run_page("docs/gymnasium.md")
    assert page["batch"]["expert"].sum() == 64 and page["recovered"].spec.id == "CartPole-v1"
    assert page["stacks"]["observation"].shape == (32, 4, 3)
