"""A script of edits, hit by a power loss, a full disk, an I/O error or a kill. Each edit is whole or absent.

By default every few points are tried. DISKREPLAY_STRIDE=1 tries them all.
"""

import copy
import errno
import multiprocessing
import os
import random
import shutil
import signal
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from edit_model import TEXT, Editor, check, matches
from faulty_disk import CALLS, FailingDisk, RecordingDisk
from list_model import shrink

import diskreplay as dr
from diskreplay.storage import disk
from diskreplay.store import claims
from diskreplay.store.write import layer_rows

STRIDE = int(os.environ.get("DISKREPLAY_STRIDE", 0))


def update(model, name="latent"):
    model.update(name, range(2, 12), 10)
    model.store.flush()


SCRIPT = [
    lambda model: model.set_info([0, 2], success=True),
    lambda model: model.tag("first"),
    lambda model: model.delete([1]),
    lambda model: model.delete([0]),
    lambda model: model.undo(),
    lambda model: model.trim(0, 1, -1),
    lambda model: model.derive("reward", 3),
    lambda model: model.derive("latent", 2),
    update,
    update,
    update,
    lambda model: model.derive(TEXT, 2),
    partial(update, name=TEXT),
    lambda model: model.mark_expert([1]),
    lambda model: model.rename_image("wrist"),
    lambda model: model.drop_extra("cost"),
    lambda model: model.undo(),
    lambda model: model.tag("second"),
    lambda model: model.revert("first"),
    lambda model: model.set_info([1], success=False),
    lambda model: model.undo(),
    lambda model: model.undo(),
    lambda model: model.untag("second"),
    lambda model: model.compact(),
]


@pytest.fixture
def begin(tmp_path, monkeypatch):
    """Gives a model of a fresh copy of the same small store, which is in the folder `run`."""
    shrink(monkeypatch)
    monkeypatch.setattr(claims, "LEASE", 128)
    monkeypatch.setattr(layer_rows, "LEAST_CLEANED_ROWS", 4)
    first = Editor(tmp_path / "first" / "store")
    first.add_episode(6, extra="cost")
    for step in range(3):
        first.add_batch([step == 2] * 3)
    first.store.close()

    def begin():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        model = copy.copy(first)
        model.path = shutil.copytree(first.path, tmp_path / "run" / "store")
        model.state = first.snapshot()
        return model

    return begin


def rehearse(model, after_each=lambda: None):
    """Run the script, and return the states before, between and after its edits, and those of its tags."""
    model.open()
    states = [model.snapshot()]
    tags = {}
    for edit in SCRIPT:
        edit(model)
        states.append(model.snapshot())
        tags |= model.tags
        after_each()
    model.store.close()
    return states, tags


def check_recovery(path, states, tags):
    """The store is in one of the states, is sound once a writer has been there, and can be compacted.

    Each tag that it has shows what it did.
    """
    with dr.open(path) as reader:
        state = next((state for state in states if matches(reader, state)), None)
    assert state is not None
    with dr.open(path, "a") as store:
        verdict = dr.verify(path)
        assert verdict, verdict.problems
        store.compact()
        check(store.select(slice(None)), state)
        for name in store.tags:
            with dr.open(path, at=name) as tagged:
                check(tagged, tags[name])


def test_power_loss_at_every_write(begin, tmp_path, monkeypatch):
    model = begin()
    ends = []
    with monkeypatch.context() as patch:
        recording = RecordingDisk(patch, model.path.parent)
        states, tags = rehearse(model, lambda: ends.append(recording.time))

    chance = random.Random(0)
    fates = [lambda: "dropped", lambda: "applied", partial(chance.choice, ["applied", "dropped", "torn"])]
    cases = [(time, fate) for time in range(1, recording.time + 1) for fate in fates]
    for time, fate in cases[:: STRIDE or len(cases) // 60 * 3 + 1]:
        done = sum(end <= time for end in ends)
        recording.rebuild(tmp_path / "image", time, fate)
        check_recovery(tmp_path / "image" / "store", states[done : done + 2], tags)
        shutil.rmtree(tmp_path / "image")
    print(f"{recording.time} writes, {len(cases)} images")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
def test_error_at_every_write(begin, monkeypatch, code):
    failing = FailingDisk(monkeypatch, code)
    states, tags = rehearse(begin())
    calls = failing.calls
    struck = 0
    for at in range(code % 7, calls, STRIDE or calls // 6):
        failing.start(None)
        model = begin()
        model.open()
        failing.at = at
        done = 0
        try:
            for edit in SCRIPT:
                edit(model)
                done += 1
        except dr.StorageError as error:
            assert error.errno == code
            struck += 1
            assert any(matches(model.store, state) for state in states[done : done + 2])
        failing.at = None
        model.store.close()
        check_recovery(model.path, states[done : done + 2], tags)
    assert struck
    print(f"{calls} calls, {struck} raised")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["v1/raw.zarr", "v2/edited.zarr"])
def test_an_upgrade_is_whole_or_absent(tmp_path, monkeypatch, name):
    def begin():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return shutil.copytree(Path(__file__).parents[1] / "fixtures" / name, tmp_path / "run" / "store")

    def upgrade(path):
        with dr.open(path, "a") as store:
            store.tag("as found")
            store.delete([0])

    def check_whole(path):
        with dr.open(path, "a") as store:
            if len(store.history()) > len(history):
                store.undo()
            assert store.history()[: len(history)] == history
            assert {dr.open(path, at=tag).fingerprint() for tag in (None, *store.tags)} == {fingerprint}
        assert dr.verify(path)

    with dr.open(path := begin()) as old:
        fingerprint, history = old.fingerprint(), old.history()
    with monkeypatch.context() as patch:
        recording = RecordingDisk(patch, path.parent)
        upgrade(path)
    for time in range(1, recording.time + 1, STRIDE or 5):
        recording.rebuild(tmp_path / "image", time, partial(random.Random(time).choice, ["applied", "dropped", "torn"]))
        check_whole(tmp_path / "image" / "store")
        shutil.rmtree(tmp_path / "image")

    for code in errno.ENOSPC, errno.EIO:
        with monkeypatch.context() as patch:
            failing = FailingDisk(patch, code)
            upgrade(begin())
            for at in range(code % 7, failing.calls, STRIDE or 17):
                failing.start(at)
                with suppress(dr.StorageError):
                    upgrade(begin())
                failing.at = None
                check_whole(path)

    def die_in_upgrade(at):
        die_at_call(at)
        upgrade(path)

    for at in range(1, recording.time, STRIDE or 23):
        begin()
        child = multiprocessing.get_context("fork").Process(target=die_in_upgrade, args=(at,))
        child.start()
        child.join()
        check_whole(path)


def die_at_call(at):
    calls = count()

    def call(real, *arguments):
        if next(calls) == at:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    for name in CALLS:
        setattr(disk, name, partial(call, getattr(disk, name)))


def die_at(model, at, done):
    die_at_call(at)
    rehearse(model, lambda: setattr(done, "value", done.value + 1))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kill_at_every_write(begin, monkeypatch):
    with monkeypatch.context() as patch:
        counting = FailingDisk(patch, errno.EIO)
        states, tags = rehearse(begin())
    context = multiprocessing.get_context("fork")
    for at in range(3, counting.calls - 1, STRIDE or counting.calls // 5):
        model = begin()
        done = context.RawValue("i", 0)
        child = context.Process(target=die_at, args=(model, at, done))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        check_recovery(model.path, states[done.value : done.value + 2], tags)
    print(f"{counting.calls} calls")
