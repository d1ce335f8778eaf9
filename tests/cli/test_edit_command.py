"""diskreplay edit and diskreplay compact."""

import itertools

import numpy as np
import pytest
from editing_model import run

import diskreplay as dr
from diskreplay.tools.flags import reading


@pytest.fixture
def path(tmp_path):
    """Four takes of 80 steps. All but the last rest for their first 20 steps and their last 20."""
    with dr.open(tmp_path / "robot.zarr", "a") as store:
        for take in range(4):
            position = np.arange(81.0) if take == 3 else np.arange(81.0).clip(20, 60)
            info = {"success": take == 0, "operator": "7"} if take < 2 else None
            store.add_episode({"arm": position, "cam0": position}, position[:-1], depth=np.ones(80), info=info)
    return store.path


EDITS = [
    (
        "--episode 1 --episode -1 --set score=2 --set operator=8",
        "score=2, operator='8' on 2 episodes",
        "score",
        [None, 2, None, 2],
    ),
    ("--all --unset success", "no success on 4 episodes", "success", [None] * 4),
    ("--where success=false --delete", "1 episode (80 steps). Ids for --restore: 1.", "id", [0, 2, 3]),
    ("--episode 0 --trim 5:-10", "15 steps from 1 episode", "length", [65, 80, 80, 80]),
    ("--all --trim 5:", "20 steps from 4 episodes", "length", [75] * 4),
    ("--set operator=7", "operator='7' on 4 episodes", "operator", ["7"] * 4),
    ("--all --set success=true", "success=True on 4 episodes", "success", [True] * 4),
    ("--trim-idle", "117 steps from 3 episodes", "length", [41, 41, 41, 80]),
    ("--where success=true --mark-expert", "1 episode (80 steps) as expert", "expert", [False] * 3 + [True]),
]


@pytest.mark.parametrize(("arguments", "said", "column", "values"), EDITS)
def test_an_edit_says_what_it_does_and_a_dry_run_does_nothing(path, arguments, said, column, values):
    manifest = (path / "zarr.json").read_bytes()
    rehearsal = run("edit", path, *arguments.split(), "--dry-run")
    assert rehearsal.startswith("Would ") and said in rehearsal
    assert (path / "zarr.json").read_bytes() == manifest
    assert said in run("edit", path, *arguments.split())
    assert dr.open(path).episodes[column].tolist() == values


def test_fields_restoring_and_compacting(path):
    run("edit", path, "--rename", "observation/cam0=observation/wrist")
    run("edit", path, "--drop-field", "depth")
    assert set(dr.open(path).fields) == {("observation", "arm"), ("observation", "wrist"), ("action",)}
    run("edit", path, "--episode", 0, "--episode", 2, "--delete")
    assert "Restored 1 episode." in run("edit", path, "--restore", 2)
    assert "removed 1 deleted episode." in run("compact", path)
    assert dr.open(path).episodes["id"].tolist() == [1, 2, 3]
    assert "compacted away" in run("edit", path, "--restore", 0, code=1)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("", 2, "give one of"),
        ("--delete", 2, "needs --episode or --where"),
        ("--trim 15:30", 2, "or --all"),
        ("--trim :", 2, "or --all"),
        ("--mark-expert", 2, "or --all"),
        ("--unset success", 2, "or --all"),
        ("--set success=true", 2, "would replace success on 1 episode"),
        ("--all --episode 0 --delete", 2, "--all chooses every episode"),
        ("--all --drop-field depth", 2, "takes no --episode"),
        ("--episode 0 --delete --mark-expert", 2, "give one of"),
        ("--episode 0 --drop-field depth", 2, "takes no --episode"),
        ("--trim 5", 2, "A:B"),
        ("--all --trim 80:", 1, "would keep none"),
        ("--episode 9 --delete", 1, "no episode at position 9"),
        ("--where operator=nobody --delete", 1, "no episode of"),
        ("--where sucess=true --delete", 1, "no episode info 'sucess'"),
        ("--set success=maybe --dry-run", 1, "bool in other episodes"),
        ("--drop-field observation --dry-run", 1, "no observation"),
    ],
)
def test_a_bad_edit_changes_nothing(path, arguments, code, said):
    manifest = (path / "zarr.json").read_bytes()
    assert said in run("edit", path, *arguments.split(), code=code)
    assert (path / "zarr.json").read_bytes() == manifest


def test_a_mistyped_store_is_not_made(tmp_path):
    run("edit", tmp_path / "typo.zarr", "--set", "a=1", code=1)
    run("compact", tmp_path / "typo.zarr", code=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("block_bytes", [1 << 20, 64], ids=["whole", "in pieces"])
def test_an_idle_end_stays_if_it_holds_a_reward_or_a_termination_or_is_being_recorded(store, monkeypatch, block_bytes):
    monkeypatch.setattr(reading, "BATCH_BYTES", block_bytes)
    position = np.arange(81.0).clip(20, 60)
    steps = np.arange(80)
    for reward_at, terminated in [(79, False), (61, False), (60, False), (-1, True), (-1, steps == 70), (-1, False)]:
        store.add_episode(position, position[:-1], (steps == reward_at) * 1.0, terminated)
    for now, then in itertools.pairwise(position):
        store.add(now, now, 0.0, then)
    store.flush()

    said = run("edit", store.path, "--trim-idle")
    assert "Left the idle end of 5 episodes" in said
    store.add(60.0, 60.0, 1.0, 61.0, terminated=True)
    store.flush()
    store.refresh()
    assert store.episodes["length"].tolist() == [60, 60, 41, 60, 60, 41, 61]
    assert store.episodes["return"].tolist() == [1, 1, 1, 0, 0, 0, 1]
    assert store.episodes["end"][3] == "terminated" and store.episode(4)["terminated"].any()


def test_a_full_ring_that_is_being_recorded_takes_ids_and_no_positions(tmp_path):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=30) as ring:

        def record(episodes):
            for _ in range(episodes):
                ring.add_episode(np.zeros(11), np.zeros(10), truncated=True)
            ring.flush()

        record(2)
        run("edit", ring.path, "--episode", 0, "--set", "seen=true")
        record(2)
        assert "--where id=ID" in run("edit", ring.path, "--episode", 0, "--delete", code=1)
        assert "--drop-id" in run("resample", ring.path, "-o", tmp_path / "out.zarr", "--drop", 0, code=1)
        assert "Ids for --restore: 2." in run("edit", ring.path, "--where", "id=2", "--delete")
    assert "Ids for --restore: 1." in run("edit", ring.path, "--episode", 0, "--delete")
