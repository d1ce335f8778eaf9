"""One scripted run, hit by a power loss, a full disk, an I/O error or Ctrl-C at each point in turn.

By default every few points are tried. DISKREPLAY_STRIDE=1 tries them all.
"""

import copy
import errno
import os
import random
import shutil
import traceback
from contextlib import suppress
from functools import partial

import pytest
import xxhash
from faulty_disk import FailingDisk, RecordingDisk
from interrupting import Interrupter
from list_model import OPEN, TERMINATED, TRUNCATED, Recorder, check, observe, shrink

import diskreplay as dr
from diskreplay.store.write.publishing import Commit

STRIDE = int(os.environ.get("DISKREPLAY_STRIDE", 0))


@pytest.fixture(autouse=True)
def small_and_repeatable(monkeypatch):
    """A background commit runs at once, in the caller's thread, so that each run makes the same calls."""

    def start(commit):
        with suppress(Exception):
            commit.run()

    shrink(monkeypatch)
    monkeypatch.setattr(Commit, "start", start)


def script(kind):
    def call(name, *arguments, **options):
        return lambda model: getattr(model, name)(*arguments, **options)

    def transaction(model):
        with model.transaction():
            model.add_episode(11, expert=True, info={"task": "lift"})
            model.add_block([2, 1])
            model.store.update_attrs({"imported": True})

    ring = kind.name != "hdf5"
    return [
        call("open", 20 if ring else None),
        call("add_episode", 3),
        call("flush"),
        call("add", info={"task": "push"}),
        call("add"),
        call("add_batch", [OPEN, OPEN], infos=[{"task": "pull"}, None]),
        call("add_batch", [TERMINATED, OPEN], extra="log_prob"),
        call("add_batch", [OPEN, OPEN]),
        call("add_batch", [OPEN, OPEN]),
        call("add_batch", [OPEN, OPEN]),
        call("add_episode", 14, TRUNCATED, final=False),
        call("add"),
        call("crash"),
        transaction,
        call("add_block", [2, 5], OPEN),
        call("add_block", [3]),
        call("clear" if ring else "flush"),
        call("add"),
        call("close"),
    ]


def check_at_rest(model, steps=None):
    """The store holds the steps, is sound, takes one more, and gives that a new id."""
    steps = model.visible() if steps is None else steps
    with dr.open(model.path) as reader:
        check(reader, steps, still_open=())
    assert not dr.verify(model.path).problems
    with dr.open(model.path, "a", **model.options) as store:
        assert store.add(observe(0), 0, 0.0, observe(1)) not in {step.id for step in steps}
        assert store.online.episode(-1)["action"].tolist() == [0]
    assert not dr.verify(model.path).problems


def digest_of(folder):
    entries = [
        (path, xxhash.xxh3_128_digest(path.read_bytes()) if path.is_file() else None) for path in folder.rglob("*")
    ]
    return frozenset(entries)


def test_power_loss_at_every_write(kind, tmp_path, monkeypatch):
    (root := tmp_path / "run").mkdir()
    model, moments = Recorder(root / f"store{kind.suffix}", **kind.options), []
    with monkeypatch.context() as patch:
        recording = RecordingDisk(patch, root)
        for action in script(kind):
            before = copy.copy(model)
            action(model)
            moments += [(before, copy.copy(model))] * (recording.time - len(moments))
            moments[-1] = copy.copy(model), copy.copy(model)

    chance = random.Random(0)
    fates = [lambda: "dropped", lambda: "applied", *[partial(chance.choice, ["applied", "dropped", "torn"])] * 3]
    cases = [(time, fate) for time in range(1, len(moments) + 1) for fate in fates]
    checked = set()
    for time, fate in cases[:: STRIDE or len(cases) // 300 * 5 + 1]:
        (before, after), image = moments[time - 1], tmp_path / "image"
        recording.rebuild(image, time, fate)
        case = id(before), digest_of(image)
        if case in checked:  # Within one call of the script, many losses leave the very same files.
            shutil.rmtree(image)
            continue
        checked.add(case)
        model = copy.copy(after)
        model.path, model.flushed = image / after.path.name, before.flushed
        if before.store is None:  # the store may not exist yet
            dr.open(model.path, "a").close()
        with dr.open(model.path) as reader:
            model.floor = before.floor if len(reader.online) else after.floor
            steps = model.visible(model.reach(reader))
            assert ("imported" in reader.attrs) == any(step.expert for step in steps)
        check_at_rest(model, steps)
        shutil.rmtree(image)
    print(f"{len(moments)} writes, {len(cases)} images, {len(checked)} distinct ones checked")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
def test_error_at_every_write(kind, tmp_path, monkeypatch, code):
    failing = FailingDisk(monkeypatch, code)

    def run(at):
        failing.start(at)
        model, errors = Recorder(tmp_path / str(at) / f"store{kind.suffix}", **kind.options), 0
        for position, action in enumerate(script(kind)):
            try:
                action(model)
            except dr.StorageError as error:
                assert error.errno == code
                errors, kept = errors + 1, model.writes() and model.reconcile()
                assert not kept or position in (10, 13), "only a transaction can take effect and still fail"
                if position:
                    with dr.open(model.path) as reader:
                        check(reader, model.visible(model.reach(reader)))
                    model.check()
                failing.at = None
                if not kept:
                    action(model)
        failing.at, calls = None, failing.calls
        check_at_rest(model)
        shutil.rmtree(model.path.parent)
        return calls, errors

    calls = run(None)[0]
    errors = [run(at)[1] for at in range(0, calls, STRIDE or calls // 8)]
    assert max(errors) == 1
    print(f"{calls} calls, {sum(errors)} raised")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # raised in a destructor
def test_ctrl_c_at_every_place(kind, tmp_path):
    actions, cases = script(kind), {}
    model = Recorder(tmp_path / f"first{kind.suffix}", **kind.options)
    for position, action in enumerate(actions):
        with Interrupter() as interrupter:
            action(model)
        for place, name in interrupter.seen.items() if position not in (0, 12) else ():
            cases.setdefault(place, (name, []))[1].append(position)

    def run(place, position, further):
        model, held = Recorder(tmp_path / "run" / f"store{kind.suffix}", **kind.options), []
        for action in actions[:position]:
            action(model)
        try:
            with Interrupter(place):
                actions[position](model)
        except KeyboardInterrupt as interrupt:
            held.append(interrupt)  # with its frames, as a notebook would
        if model.path.is_dir():
            dr.open(model.path, "a").close()  # this would wait for ever if the manifest's lock were still held
        if model.writes():
            model.reconcile()
            model.check()
            for action in actions[position:][:further]:
                action(model)
        model.close()
        check_at_rest(model)
        return len(held)

    chance, struck, failures = random.Random(0), 0, []
    for place, (name, positions) in list(cases.items())[:: STRIDE or len(cases) // 25]:
        try:
            struck += run(place, position := chance.choice(positions), chance.choice([0, 2]))
        except (AssertionError, dr.DiskReplayError):
            failures.append(f"action {position}, {name}: {traceback.format_exc()}")
        shutil.rmtree(tmp_path / "run")
    print(f"{len(cases)} places, {struck} struck", *failures, sep="\n")
    assert struck and not failures
