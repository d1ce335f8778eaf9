from dataclasses import replace

import numpy as np
import pytest
from editing_model import by_segment, contents, episode, episodes_of, numbers, one_kind_is_quick, read, write
from hypothesis import given, settings
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.tools.resample.frame_skip import skip_frames

ENDS = ("terminated", "truncated", "cut")
EPISODES = [
    episode(n, n + 1, ENDS[n % 3], reward=1, expert=n < 4, info={"task": "ab"[n % 2], "level": n // 6, "won": n > 9})
    for n in range(12)
]


@pytest.fixture
def store(make_store):
    return write(make_store(), EPISODES)


@pytest.fixture
def out(tmp_path, kind):
    return tmp_path / f"out{kind.suffix}"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, range(12)),
        ({"min_return": 10}, [9, 10]),  # every third is cut, so its return is not known
        ({"min_length": 3, "max_return": 5}, [3, 4]),
        ({"max_length": 2}, [0, 1]),
        ({"where": {"end": ["cut", "truncated"], "expert": True}}, [1, 2]),
        ({"where": {"task": "a", "level": "1"}}, [6, 8, 10]),
        ({"where": {"won": "True"}}, [10, 11]),
        ({"drop": [0, 5, -1]}, [1, 2, 3, 4, 6, 7, 8, 9, 10]),
        ({"top": 0.25}, [9, 10]),
        ({"top": 0.25, "where": {"end": ENDS}}, [9, 10, 11]),
        ({"top": 0.001}, [10]),
        ({"top": 0.5, "where": {"expert": True}}, [1, 3]),
        ({"expert_share": 1}, range(4)),
        ({"expert_share": 0}, range(4, 12)),
    ],
)
@one_kind_is_quick
def test_the_chosen_episodes_are_written_unchanged(store, out, options, expected):
    dr.resample(store, out, **options)
    assert read(out) == [EPISODES[number] for number in expected]


@one_kind_is_quick
def test_an_episode_is_dropped_by_id(store, out):
    dr.resample(store.online, out, drop_ids=store.online.episodes["id"][:6].tolist())
    assert numbers(out) == [10, 11]


@one_kind_is_quick
def test_random_choices_follow_the_seed_and_keep_the_mix_of_segments(store, tmp_path):
    draws = []
    for number, seed in enumerate((0, 0, 1, 2)):
        dr.resample(store, tmp_path / f"{number}.zarr", fraction=0.5, seed=seed)
        draws.append(numbers(tmp_path / f"{number}.zarr"))
        assert len(set(draws[-1])) == 6 and sum(n < 4 for n in draws[-1]) == 2
    assert draws[0] == draws[1] != draws[2] != draws[3]


@pytest.mark.parametrize(("share", "expert_steps", "steps"), [(0.5, 20, 40), (0.2, 10, 50)])
@one_kind_is_quick
def test_the_expert_share_is_reached_by_dropping_from_one_segment(make_store, out, share, expert_steps, steps):
    store = write(make_store(), [episode(n, 2, expert=n < 10) for n in range(30)])
    (written,) = dr.resample(store, out, expert_share=share)
    assert (written.expert_steps, written.steps) == (expert_steps, steps)


def test_a_split_is_disjoint_and_complete(store, out, tmp_path):
    train, held = dr.resample(store.path, out, validation=(0.25, tmp_path / "val.zarr"))
    assert (train.episodes, held.episodes) == (9, 3)
    assert sorted(numbers(out) + numbers(held.path)) == list(range(12))


def thinned(each, every):
    groups = [slice(start, start + every) for start in range(0, len(each.rewards), every)]
    return replace(
        each,
        observations=each.observations[: len(each.rewards) : every] + each.observations[len(each.rewards) :],
        rewards=[sum(each.rewards[group]) for group in groups],
        terminated=[any(each.terminated[group]) for group in groups],
        end="terminated" if any(each.terminated[groups[-1]]) else each.end,
    )


@st.composite
def episode_lists(draw):
    episodes = []
    for number in range(draw(st.integers(1, 4))):
        length, end = draw(st.integers(1, 12)), draw(st.sampled_from(ENDS))
        each = episode(number, length, end, final=draw(st.booleans()), expert=draw(st.booleans()))
        if length > 1 and draw(st.booleans()):
            each.terminated[draw(st.integers(0, length - 2))] = True
        episodes.append(each)
    return episodes


def test_thinning_matches_the_model_wherever_blocks_end(tmp_path):
    @settings(max_examples=40)
    @given(episodes=episode_lists(), every=st.integers(2, 14), max_bytes=st.integers(1, 1500))
    def check(episodes, every, max_bytes):
        write(source, episodes, flush=False)
        for block in skip_frames(latest(source, episodes).blocks(max_bytes=max_bytes), every):
            target.add_block(block)
        assert episodes_of(latest(target, episodes)) == by_segment([thinned(each, every) for each in episodes])

    def latest(store, episodes):
        return store.select(slice(-len(episodes), None))

    with dr.open(tmp_path / "in.zarr", "a") as source, dr.open(tmp_path / "out.zarr", "a") as target:
        check()


def test_all_options_combine(store, out, tmp_path):
    results = dr.resample(
        store,
        out,
        min_length=3,
        drop=[11],
        top=0.67,
        count=4,
        validation=(0.25, tmp_path / "val.zarr"),
        every=3,
        dtypes={"observation": "float64"},
        mark_expert=True,
    )
    assert [written.episodes for written in results] == [3, 1]
    best = [replace(thinned(each, 3), expert=True) for each in EPISODES[5:11]]
    assert all(each in best for written in results for each in read(written.path))
    assert dr.describe(out)["fields"]["observation"]["dtype"] == "float64"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"drop_fields": ["observation/eye", "cost"]}, {"observation/arm/0", "observation/arm/1", "action", "reward"}),
        ({"keep_fields": ["observation/eye", "reward"]}, {"observation/eye", "action", "reward"}),
        ({"keep_fields": ["observation/arm"], "drop_fields": ["observation/arm/0"]}, {"observation/arm/0", "action"}),
    ],
)
@one_kind_is_quick
def test_fields_are_kept_or_dropped(make_store, out, options, expected):
    store = make_store()
    observation = {"arm": (np.zeros(3), np.ones(3)), "eye": np.zeros((3, 2))}
    store.add_episode(observation=observation, action=np.zeros(2), reward=np.ones(2), cost=np.ones(2))
    store.update_attrs({"observation_space": "{}", "action_space": "{}", "diskreplay_imported": ["x"]})
    dr.resample(store, out, **options)
    summary = dr.describe(out)
    assert set(summary["fields"]) == expected
    assert summary["attrs"] == {"action_space": "{}"}
    if "observation/arm/0" in expected:
        with dr.open(out) as result:
            assert result.episode(0)["observation"]["arm"][-1].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": 50}, "fraction cannot be 50"),
        ({"top": float("nan")}, "top cannot be nan"),
        ({"every": 0}, "every cannot be 0"),
        ({"seed": -1}, "seed cannot be -1"),
        ({"count": 13}, "13 episodes were asked for, out of 12"),
        ({"min_return": 99}, "none of the 12 episodes"),
        ({"where": {"tusk": "a"}}, "no episode info 'tusk'.*task"),
        ({"where": {"level": "high"}}, "is a number"),
        ({"drop": [12]}, "no episode at position 12"),
        ({"drop_ids": [1 << 70]}, "no episode with id"),
        ({"expert_share": 0.5, "min_length": 6}, "needs expert episodes"),
        ({"drop_fields": ["action"]}, "needs its action"),
        ({"keep_fields": ["state"]}, "no field 'state'"),
        ({"dtypes": {"observation": "uint8"}}, "observation.*uint8"),
        ({"dtypes": {"observation": "text"}}, "text"),
        ({"dtypes": {"reward": "int32"}}, "reward"),
    ],
)
@one_kind_is_quick
def test_a_bad_request_writes_nothing(store, out, tmp_path, options, message):
    before = contents(tmp_path)
    with pytest.raises(dr.DiskReplayError, match=message):
        dr.resample(store, out, validation=(0.5, tmp_path / "val.zarr"), **options)
    assert contents(tmp_path) == before
