"""A signal handler that flushes, closes or forks, at each moment of each public call in turn.

By default a few moments of each call are tried, and more in the sweep. DISKREPLAY_STRIDE=1 tries them all.
"""

import concurrent.futures.thread
import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from interrupting import Interrupter
from list_model import OPEN, TERMINATED, Recorder, check, check_batch, observe, shrink

import diskreplay as dr
from diskreplay.storage import disk


def transaction(model):
    with model.transaction():
        model.add()
        model.add_episode(11, expert=True)


def sample(model):
    check_batch(model.sampler.sample(), model.steps)


def read_an_episode(model):
    assert model.store.episode(-1)["action"][-1] in {step.number for step in model.steps}


CALLS = {
    "add": lambda model: model.add(),
    "add that starts an episode": lambda model: model.add(TERMINATED, info={"score": len(model.steps)}, jump=True),
    "add_batch": lambda model: model.add_batch([OPEN, None, TERMINATED], infos=[{"score": len(model.steps)}] * 3),
    "add_episode": lambda model: model.add_episode(2, info={"task": "lift"}),
    "add_episode of several buffers": lambda model: model.add_episode(25),
    "add_block": lambda model: model.add_block([1, 2], OPEN),
    "transaction": transaction,
    "update_attrs": lambda model: model.store.update_attrs({"steps": len(model.steps)}),
    "cut": lambda model: model.cut(),
    "flush": lambda model: model.flush(),
    "close": lambda model: model.close(),
    "clear": lambda model: model.clear(),
    "refresh": lambda model: model.store.refresh(),
    "sample": sample,
    "episode": read_an_episode,
}
EVERY_MOMENT = os.environ.get("DISKREPLAY_STRIDE") == "1"
TRIES = [pytest.param(2, id="some"), pytest.param(None if EVERY_MOMENT else 6, id="more", marks=pytest.mark.sweep)]


def at_each_moment(model, call, handler, tries):
    """Make `call` again and again with a step staged, and run `handler` at a later moment of it each time."""

    def attempt(moment):
        if not model.writes():
            model.open()
            model.sampler = dr.Sampler(model.store, 8, seed=0)
        model.add()
        completed = list(model.steps)
        interrupter = Interrupter(moment, lambda: handler(completed))
        try:
            with interrupter:
                call(model)
        except (dr.ReadOnly, dr.StorageError) as error:
            assert "closed" in str(error) and not model.writes()
            model.pending = [], {}
        return interrupter

    attempt(None)  # this declares fields and compiles loops
    moments = attempt(None).moments
    stride = 1 if tries is None else max(1, moments // tries)
    for moment in count(random.Random(moments).randrange(stride), stride):
        if not attempt(moment).struck and moment >= moments:
            break
        yield


def assert_saved(path, steps, may_be_cleared):
    with dr.open(path) as reader:
        found = [number for block in reader.blocks(["action"]) for number in block.data["action",].tolist()]
    assert len(found) == len(set(found))
    if found or not may_be_cleared:
        assert steps[-1].number in found


@pytest.fixture
def model(tmp_path, monkeypatch, request):
    shrink(monkeypatch)
    model = Recorder(tmp_path / f"store{getattr(request, 'param', '.zarr')}")
    yield model
    model.store.close()


def check_at_the_end(model):
    model.close()
    with dr.open(model.path) as reader:
        check(reader, model.visible(), still_open=())
    assert not dr.verify(model.path).problems


@pytest.mark.parametrize("tries", TRIES)
@pytest.mark.parametrize("saving", ["flush", "close"])
@pytest.mark.parametrize(
    ("model", "name"),
    [(".zarr", name) for name in CALLS] + [(".h5", name) for name in ("add", "transaction", "sample")],
    indirect=["model"],
)
def test_a_handler_saves_every_completed_add_and_the_call_goes_on(model, name, saving, tries):
    def handler(completed):
        getattr(model.store, saving)()
        assert_saved(model.path, completed, may_be_cleared=name == "clear")

    def call(model):
        try:
            CALLS[name](model)
        finally:
            if not model.writes():
                model.streams = {}

    for _ in at_each_moment(model, call, handler, tries):
        assert len(model.store) == len(model.visible())
    model.check()
    check_at_the_end(model)


@pytest.mark.parametrize("tries", TRIES)
@pytest.mark.parametrize("name", [name for name in CALLS if name != "clear"])
def test_a_child_forked_at_any_moment_reads_every_completed_add_and_writes_nothing(model, name, tries):
    def handler(completed):
        child = os.fork()
        if not child:
            try:
                assert_saved(model.path, completed, may_be_cleared=False)
                with pytest.raises(dr.ReadOnly):
                    model.store.add(observe(0), 0, 0.0, observe(1))
                model.store.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    for _ in at_each_moment(model, CALLS[name], handler, tries and tries // 2):
        pass
    check_at_the_end(model)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # raised as a generator is dropped
@pytest.mark.parametrize("action", ["flush", "Ctrl-C"])
def test_a_take_stays_whole_wherever_a_signal_lands(tmp_path, monkeypatch, action):
    monkeypatch.setattr(disk, "sync", lambda descriptor: None)
    with dr.open(tmp_path / "store.zarr", "a") as store:

        def record(moment):
            interrupter = Interrupter(moment, store.flush if action == "flush" else None)
            with suppress(KeyboardInterrupt), store.record(info={"task": "fold"}) as take:
                take.add(0, 0, note="0")
                with interrupter:
                    take.add(1, 1, note="1")
                    take.add(2, 2, note="2", terminated=True)
            return interrupter.moments

        record(None)
        moments = record(None)
        tried = range(0, moments, 1 if EVERY_MOMENT else moments // 20)
        for moment in tried:
            record(moment)

    assert store.num_episodes == 2 + len(tried)
    for position in range(store.num_episodes):
        episode = store.episode(position)
        steps = list(range(3 if action == "flush" else len(episode["action"])))
        assert episode["observation"].tolist() == episode["action"].tolist() == list(map(int, episode["note"])) == steps
        assert store.episode_info(position) == {"task": "fold"}
    assert not dr.verify(store.path).problems


def test_a_handler_s_commit_needs_no_lock_of_thread_pools(tmp_path):
    pytest.importorskip("simplejpeg")
    with dr.open(tmp_path / "store.zarr", "a", codecs="jpeg") as store:
        store.add_episode(np.zeros((9, 480, 640, 3), np.uint8), np.arange(8))
        flushing = threading.Thread(target=store.flush)
        with concurrent.futures.thread._global_shutdown_lock:  # as code that is interrupted in `submit` would have it
            flushing.start()
            flushing.join(120)
            assert not flushing.is_alive()


def test_a_handler_that_adds_inside_an_add_is_refused(model):
    outcomes = set()

    def handler(completed):
        try:
            model.store.cut([7])
            outcomes.add("done")
        except dr.InvalidInput as error:
            assert "only flush or close" in str(error)
            outcomes.add("refused")

    list(at_each_moment(model, CALLS["add"], handler, None))
    assert outcomes == {"done", "refused"}
    check_at_the_end(model)


PREEMPTED = """
import os, random, signal, sys
import numpy as np
import diskreplay as dr

store = dr.open(sys.argv[1], "a")
chance, added, signals = random.Random(0), 0, 0

def save(*_):
    global signals
    signals += added > 0  # the first add may be slow
    if signals == 40:
        getattr(store, sys.argv[2])()
        print(added, flush=True)
        os._exit(0)
    store.flush()
    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 2e-3))

signal.signal(signal.SIGALRM, save)
signal.setitimer(signal.ITIMER_REAL, 1e-3)
while True:
    store.add(np.full(3, added), added, 0.0, np.full(3, added + 1), added % 10 == 9)
    added += 1
    if added % 500 == 0:
        store.flush()
"""


@pytest.mark.parametrize("saving", ["flush", "close"])
def test_real_signals_into_a_loop_of_adds(tmp_path, saving):
    path = tmp_path / "store.zarr"
    run = subprocess.run([sys.executable, "-c", PREEMPTED, path, saving], check=True, stdout=subprocess.PIPE)
    store = dr.open(path)
    assert len(store) - int(run.stdout) in (0, 1)
    (block,) = store.blocks(max_bytes=1 << 30)
    assert np.array_equal(block.data["action",], np.arange(len(store)))
    assert np.array_equal(block.data["observation",][block.observation_rows + 1, 0], np.arange(len(store)) + 1)
    assert set(block.lengths[:-1]) <= {10}
    assert not dr.verify(path).problems


def test_a_handler_that_lands_while_a_commit_holds_the_manifest_s_lock(tmp_path, monkeypatch):
    path = tmp_path / "store.zarr"
    store, other = dr.open(path, "a"), dr.open(path, "a")
    store.add(0, 0, 0.0, 1)
    other.add(5, 1, 0.0, 6)
    replace, seen = disk.replace, []

    def signalling(*arguments):
        monkeypatch.setattr(disk, "replace", replace)
        os.kill(os.getpid(), signal.SIGUSR1)
        replace(*arguments)

    def handler(*_):
        other.close()
        store.flush()
        seen.append(len(dr.open(path)))

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        monkeypatch.setattr(disk, "replace", signalling)
        store.flush()
        store.close()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == [2]
