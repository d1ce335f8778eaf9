"""The filters that `resample` and `export` share, in Python and in the commands."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import cli

import diskreplay as dr

TASKS = ["lift"] * 8 + ["push"] * 4 + ["wipe"] * 6 + [None] * 2


def add(store, number, steps=3, reward=None, **info):
    rewards = np.full(steps, number if reward is None else reward, float)
    store.add_episode(np.zeros(steps + 1), np.full(steps, number), rewards, truncated=True, info=info)


@pytest.fixture
def store(store):
    for number, task in enumerate(TASKS):
        add(store, number, **({"task": task, "success": number % 2 == 0} if task else {}))
    store.flush()
    return store


def numbers(path):
    if path.suffix == ".npz":
        return list(dict.fromkeys(np.load(path)["action"].tolist()))
    with dr.open(path) as store:
        return [int(store.episode(position)["action"][0]) for position in range(store.num_episodes)]


def tasks(path):
    return Counter(TASKS[number] for number in numbers(path))


@pytest.mark.parametrize(
    ("flags", "options", "count"),
    [
        ("--where success=true --min-return 30", {"where": {"success": True}, "min_return": 30}, 4),
        ("--where success=false", {"where": {"success": False}}, 9),
        ("--max-return 0", {"max_return": 0}, 1),
        ("--top 0.1 --drop 19 --end truncated", {"top": 0.1, "drop": [19], "where": {"end": "truncated"}}, 2),
        ("--count 5 --seed 3 --segment online", {"count": 5, "seed": 3, "where": {"expert": False}}, 5),
        ("--balance task --fraction 0.5", {"balance": "task", "fraction": 0.5}, 6),
    ],
)
def test_export_and_resample_choose_the_same_episodes(store, tmp_path, flags, options, count):
    outs = [tmp_path / name for name in ("a.zarr", "b.npz", "c.zarr", "d.npz")]
    dr.resample(store, outs[0], **options)
    dr.export(store, outs[1], **options)
    for command in ["resample", store.path, "-o", outs[2]], ["export", store.path, outs[3]]:
        result = CliRunner().invoke(cli, [*map(str, command), *flags.split()])
        assert result.exit_code == 0, result.output
    assert len(numbers(outs[0])) == count
    assert all(numbers(out) == numbers(outs[0]) for out in outs)


def test_an_export_of_no_episode_is_refused(store, tmp_path):
    with pytest.raises(dr.NotEnoughData, match="passes the filters"):
        dr.export(store, tmp_path / "out.npz", where={"task": "fold"})
    assert not (tmp_path / "out.npz").exists()


def test_the_episode_of_an_export_counts_among_those_that_pass(store, tmp_path):
    dr.export(store, tmp_path / "out.npz", where={"task": "push"}, episode=1)
    assert numbers(tmp_path / "out.npz") == [9]


@pytest.mark.parametrize(("options", "each"), [({}, 4), ({"count": 6}, 2), ({"fraction": 0.25}, 1), ({"top": 0.5}, 2)])
def test_balance_gives_each_value_as_many_episodes(store, tmp_path, options, each):
    (written,) = dr.resample(store, tmp_path / "out.zarr", balance="task", **options)
    assert tasks(written.path) == dict.fromkeys(["lift", "push", "wipe"], each)
    assert numbers(written.path) == sorted(numbers(written.path))
    assert "Left out: 2 episodes with no task." in written.notes
    if "top" in options:
        assert set(numbers(written.path)) <= {4, 5, 6, 7, 10, 11, 15, 16, 17}


def test_both_sides_of_a_balanced_split_are_balanced(store, tmp_path):
    train, held = dr.resample(store, tmp_path / "a.zarr", balance="task", validation=(0.25, tmp_path / "b.zarr"))
    assert list(tasks(train.path).values()) == [3] * 3 and list(tasks(held.path).values()) == [1] * 3
    assert not set(numbers(train.path)) & set(numbers(held.path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": "tsak"}, "no episode info 'tsak'"),
        ({"balance": "task", "count": 7}, "multiple of 3"),
        ({"balance": "task", "count": 15}, "task=push has 4 episodes"),
        ({"balance": "task", "min_return": 54}, "nothing to balance"),
    ],
)
def test_a_balance_that_cannot_be_had_is_refused(store, tmp_path, options, message):
    with pytest.raises(dr.DiskReplayError, match=message):
        dr.resample(store, tmp_path / "out.zarr", **options)


@pytest.mark.parametrize("options", [{"top": 0.5}, {"min_return": -150}])
@pytest.mark.parametrize("info", [{}, {"first_step": 0}], ids=["plain", "info called first_step"])
def test_a_part_of_an_episode_is_not_judged_by_its_return(tmp_path, options, info):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=207) as ring:
        for number, cost in enumerate([9, 2, 1]):
            add(ring, number, 100, -cost, **info)
        for step in range(2):
            ring.add(np.float64(step), 3, -9.0, np.float64(step + 1))
        assert ring.episodes["length"].tolist() == [5, 100, 100, 2]
        (written,) = dr.resample(ring, tmp_path / "best.zarr", **options)
    assert numbers(written.path) == [2]
    assert "2 episodes with no return" in written.notes[0]


def test_a_cut_episode_is_ranked_only_when_its_end_is_asked_for(tmp_path):
    with dr.open(tmp_path / "costs.zarr", "a") as store:
        for length, truncated in (10, True), (2, False), (8, True):
            store.add_episode(np.zeros(length + 1), np.zeros(length), -np.ones(length), truncated=truncated)
    (written,) = dr.resample(store.path, tmp_path / "best.zarr", top=0.3)
    assert written.steps == 8 and "--end cut" in written.notes[0]
    (written,) = dr.resample(store.path, tmp_path / "any.zarr", top=0.3, where={"end": ["cut", "truncated"]})
    assert written.steps == 2


def by_export(source, out, name):
    dr.export(source, out.with_name(name), format=name)
    dr.import_data(out.with_name(name), out)


@pytest.mark.parametrize(
    "write",
    [
        *(dr.merge, dr.convert, dr.resample, dr.import_data, partial(dr.copy, shard=(0, 1))),
        *(partial(by_export, name=name) for name in ("npz", "minari")),
    ],
)
def test_a_new_store_remembers_that_an_episode_has_lost_its_head(tmp_path, write, monkeypatch):
    for module in "merge", "resample.resampling":
        monkeypatch.setattr(f"diskreplay.tools.{module}.BLOCK_BYTES", 300)
    with dr.open(tmp_path / "ring.zarr", "a", capacity=23) as ring:
        for cost in 3, 2, 1:
            ring.add_episode(np.zeros(11), np.zeros(10), np.full(10, -cost), truncated=True)
    write(ring.path, tmp_path / "new.zarr")
    with dr.open(tmp_path / "new.zarr") as new:
        assert new.episodes["evicted_steps"].tolist() == [7, None, None]
    dr.resample(tmp_path / "new.zarr", tmp_path / "best.zarr", top=0.3)
    with dr.open(tmp_path / "best.zarr") as best:
        assert best.episodes["return"].tolist() == [-10]
