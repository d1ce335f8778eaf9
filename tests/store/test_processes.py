"""Real processes on one store: killed, leaving without `close`, forked, and several at once."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
from pages import ROOT

import diskreplay as dr
from diskreplay.storage.locks import is_locked

PRELUDE = """
import os, sys, time
import numpy as np
import diskreplay as dr
store = dr.open(sys.argv[1], "a")
def add(first, count):
    for n in range(first, first + count):
        store.add(np.full(3, n), n, n / 2, np.full(3, n + 1), n % 10 == 9)
"""


def start(code, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + code, *map(str, arguments)], text=True, **options)


@contextmanager
def talking_to(code, *arguments):
    """Run a whole program, with pipes to and from it. It is killed if the test fails."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def actions(store):
    return [n for position in range(store.num_episodes) for n in store.episode(position)["action"].tolist()]


def wait_until(condition):
    stop = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < stop
        time.sleep(0.01)


@pytest.fixture
def path(make_store):
    with make_store() as store:
        return store.path


def test_kill_9_at_random_moments(kind, tmp_path):
    command = [sys.executable, "-m", "benchmarks.kills", "--kills", "20", "--kind", kind.name, "--folder", tmp_path]
    assert "20 kills" in subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("raise ValueError", 1), ("raise KeyboardInterrupt", -2)])
def test_a_writer_that_exits_without_close_loses_nothing(path, ending, status):
    assert start(f"add(0, 13)\n{ending}", path, stderr=subprocess.DEVNULL).wait() == status
    store = dr.open(path)
    assert actions(store) == list(range(13)) and store.episodes["end"].tolist() == ["terminated", "cut"]


def test_an_idle_writer_commits_by_itself_and_its_death_cuts_the_episode(path):
    sampler = dr.Sampler(reader := dr.open(path), 4)
    with start("add(0, 3)\ntime.sleep(600)", path) as writer:
        try:
            wait_until(lambda: sampler.available == 3)
            assert reader.episodes["end"].tolist() == ["open"]
        finally:
            writer.kill()
    assert start("add(3, 2)", path).wait() == 0  # it starts on the very observation that the other left off at
    reader.refresh()
    assert reader.episodes["length"].tolist() == [3, 2] and set(reader.episodes["end"]) == {"cut"}


def test_a_forked_child_neither_commits_again_nor_keeps_the_lock(path):
    code = """
add(0, 5)
if not os.fork():
    assert len(store) == 5
    try:
        add(5, 1)
    except dr.ReadOnly:
        print("refused", flush=True)
    sys.stdin.read()
    sys.exit()
os._exit(0)
"""
    with start(code, path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == "refused\n" and parent.wait() == 0
        assert start("add(20, 2)", path).wait() == 0
        parent.stdin.close()
        parent.stdout.read()  # until the child has gone
    assert actions(dr.open(path)) == [0, 1, 2, 3, 4, 20, 21] and not dr.verify(path).problems


FORK_IN_CONVERT = """
import signal, threading
signal.alarm(120)  # a deadlock must not hang the tests
add(0, 20)
is_converting, has_forked = threading.Event(), threading.Event()

def progress(done, total):
    is_converting.set()
    has_forked.wait()

thread = threading.Thread(target=dr.convert, args=(store, sys.argv[2]), kwargs={"progress": progress})
thread.start()
is_converting.wait()
if not os.fork():
    print(len(store), flush=True)
    sys.stdin.read()
    sys.exit()
if sys.argv[3] == "dies":
    os._exit(0)
has_forked.set()
thread.join()
"""


@pytest.mark.parametrize("parent_then", ["finishes", "dies"])
def test_a_child_forked_while_another_thread_converts_holds_no_lock(path, kind, tmp_path, parent_then):
    out = tmp_path / f"converted{kind.suffix}"
    with talking_to(PRELUDE + FORK_IN_CONVERT, path, out, parent_then) as parent:
        assert parent.wait() == 0
        assert parent.stdout.readline() == "20\n"

        # The child lives until its input is closed.
        assert not [file for file in tmp_path.rglob("*") if is_locked(file)]
        if parent_then == "dies":
            dr.convert(path, out)
        for place in path, out:
            assert start("add(20, 2)", place).wait() == 0
        parent.stdin.close()
        parent.stdout.read()  # until the child has gone
    for place in path, out:
        assert actions(dr.open(place)) == list(range(22))
        assert not dr.verify(place).problems


UNCLOSED_WRITERS = """
import gc, psutil
os.fsync = os.fstat  # waiting for the disk would change nothing here
process = psutil.Process()
store = None

def calls_in_a_fork():
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    child = os.fork()
    sys.setprofile(None)
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    return len(calls)

def background_threads():
    return len(sys._current_frames()) - 1

for first, stop in (0, 10), (10, 1000):
    for number in range(first, stop):
        store = dr.open(sys.argv[1], "a")
        if number % 10 == 0:  # only these start a commit, which takes most of the time
            add(number, 1)
    store = None
    gc.collect()
    deadline = time.monotonic() + 60
    while background_threads() and time.monotonic() < deadline:  # a closed writer's timer ends a moment later
        time.sleep(0.01)
    print(background_threads(), process.num_fds(), calls_in_a_fork(), flush=True)
"""


@pytest.mark.sweep
def test_1000_writers_that_are_never_closed_leave_no_threads_descriptors_or_work_for_a_fork(tmp_path):
    with talking_to(PRELUDE + UNCLOSED_WRITERS, tmp_path / "store.zarr") as process:
        after_few, after_many = [list(map(int, line.split())) for line in process.stdout]
        assert process.wait() == 0
    assert after_many == after_few
    assert after_many[0] == 0
    assert sorted(actions(dr.open(tmp_path / "store.zarr"))) == list(range(0, 1000, 10))


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [None, 300])
def test_three_writers_and_a_reader_that_sees_whole_commits(tmp_path, capacity):
    dr.open(path := tmp_path / "store.zarr", "a", capacity=capacity).close()
    code = """
for first in range(int(sys.argv[2]), int(sys.argv[2]) + 400, 10):
    with store.transaction():
        add(first, 10)
"""
    sampler, writers = dr.Sampler(dr.open(path), 32), [start(code, path, 1000 * n) for n in range(3)]
    while True:
        done = all(writer.poll() is not None for writer in writers)
        count = sampler.available
        assert count % 10 == 0
        if count:
            batch = sampler.sample()
            assert (batch["action"] == batch["observation"].T).all() and (batch["reward"] * 2 == batch["action"]).all()
            assert (batch["next_observation"] == batch["observation"] + 1).all()
        if done:
            break
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    found = actions(store := dr.open(path))
    assert len(set(found)) == len(found) == (capacity or 1200) and set(store.episodes["length"]) == {10}
    for n in range(3):
        own = sorted(action for action in found if action // 1000 == n)
        assert own == list(range(1000 * n + 400 - len(own), 1000 * n + 400))
    assert not dr.verify(path).problems


RECORDER = """
import select
count = 100
while count % 10 or not select.select([sys.stdin], [], [], 0)[0]:
    add(count, 5)
    count += 5
    store.flush()
    time.sleep(0.02)
store.close()
print(count)
"""

SAMPLER = """
import json, select, sys
import numpy as np
import diskreplay as dr
store = dr.open(sys.argv[1])
sampler = dr.Sampler(store, 256)

def check_a_batch(hidden):
    batch = sampler.sample()
    action = batch["action"]
    assert (action == batch["observation"].T).all() and (action + 1 == batch["next_observation"].T).all()
    assert (batch["reward"] == [action / 2, action * 2, -action]).any(0).all()
    assert not np.isin(action, hidden).any()

hidden = []
while True:
    check_a_batch(hidden)
    if select.select([sys.stdin], [], [], 0.001)[0]:
        line = sys.stdin.readline()
        if not line:
            break
        hidden = json.loads(line)
        store.refresh()
        check_a_batch(hidden)
        print("sampled", flush=True)
"""


@pytest.mark.sweep
def test_edits_while_one_process_records_and_another_samples(tmp_path):
    """Step n has the action n, and is in episode n // 10. The recorder adds those from 100 on."""
    path = tmp_path / "store.zarr"
    hidden, rewards, labels, step_ids = [], {}, {}, {}

    def position_of(episode):
        firsts = [store.episode(position, ["action"])["action"][0] for position in range(store.num_episodes)]
        return [first // 10 for first in firsts].index(episode)

    def set_info(episode):
        store.set_info([position_of(episode)], label=episode)
        labels[episode] = {"label": episode}

    def delete_next(episode):
        store.delete([position_of(episode + 1)])
        hidden.extend(range(10 * episode + 10, 10 * episode + 20))

    def trim(episode):
        store.trim(position_of(episode), 2, -1)
        hidden.extend(10 * episode + step for step in (0, 1, 9))

    def doubled_action(batch):
        let_the_others_work()
        for action, step_id in zip(batch["action"].tolist(), batch["id"].tolist(), strict=True):
            rewards[action] = 2 * action
            step_ids[action] = step_id
        return 2.0 * batch["action"]

    def update(episode):
        action = 10 * episode + 5
        store.update([step_ids[action]], reward=[-action])
        store.flush()
        rewards[action] = -action

    def newest_action():
        with dr.open(path) as reader:
            return reader.episode(-1, ["action"])["action"][-1]

    def let_the_others_work():
        print(json.dumps(hidden), file=sampler.stdin, flush=True)
        assert sampler.stdout.readline() == "sampled\n"
        before = newest_action()
        wait_until(lambda: newest_action() > before or recorder.poll() is not None)
        assert recorder.poll() is None

    with dr.open(path, "a") as store:
        for n in range(100):
            store.add(np.full(3, n), n, n / 2, np.full(3, n + 1), n % 10 == 9)
        store.flush()
        with talking_to(PRELUDE + RECORDER, path) as recorder, talking_to(SAMPLER, path) as sampler:
            wait_until(lambda: newest_action() >= 140)
            store.refresh()
            for episode in 0, 10, 2, 12:  # `compact` can rewrite ours, and must leave the recorder's alone
                for edit in set_info, delete_next, trim:
                    edit(episode)
                    let_the_others_work()
                store.derive("reward", doubled_action, ["action", "id"])
                update(episode)
                let_the_others_work()
                store.compact(progress=lambda done, total: let_the_others_work())
                let_the_others_work()
            count = int(recorder.communicate()[0])
            sampler.communicate()
            assert recorder.returncode == sampler.returncode == 0
        store.refresh()
        assert len(store.deleted["id"]) == 2  # the recorder's

        for _ in range(2):  # as the edits have left it, and with the recorder's part compacted too
            with dr.open(path) as reader:
                assert actions(reader) == [n for n in range(count) if n not in hidden]
                for position in range(reader.num_episodes):
                    found = reader.episode(position)
                    numbers = found["action"].tolist()
                    assert found["observation"].tolist() == [[n] * 3 for n in [*numbers, numbers[-1] + 1]]
                    assert found["reward"].tolist() == [rewards.get(n, n / 2) for n in numbers]
                    assert found["terminated"].tolist() == [n % 10 == 9 for n in numbers]
                    assert found["truncated"].tolist() == [n % 10 == 8 and n + 1 in hidden for n in numbers]
                    assert reader.episode_info(position) == labels.get(numbers[0] // 10, {})
            assert not dr.verify(path).problems
            store.compact()


def test_the_system_refusing_a_write_is_an_error_and_a_retry_works(path):
    code = """
import resource, signal
from diskreplay.store.write import writer
writer.COMMIT_SECONDS = 1e6  # or the timer could meet the limit first, and an add would raise
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
add(0, 5)
store.flush()
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (10, unlimited[1]))
add(5, 5)
try:
    store.flush()
    sys.exit("it was not refused")
except dr.StorageError:
    assert len(dr.open(sys.argv[1])) == 5
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
add(10, 2)
store.close()
"""
    assert start(code, path).wait() == 0
    assert actions(dr.open(path)) == list(range(12)) and not dr.verify(path).problems


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_an_import_that_is_stopped_half_way_leaves_nothing_and_can_be_run_again(path, tmp_path, number):
    rows = np.arange(200_000)[:, None] + np.zeros(64, np.int64)
    np.savez(source := tmp_path / "demos.npz", state=rows, next_state=rows + 1, action=rows[:, 0], done=rows[:, 0] < 0)
    code = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
store.close()
def progress(done, total):
    if done > total / 2:
        os.kill(os.getpid(), {int(number)})
dr.import_data([sys.argv[2]], sys.argv[1], progress=progress)
"""
    assert start(code, path, source, stderr=subprocess.DEVNULL).wait() == -number
    assert len(dr.open(path)) == 0
    dr.import_data([source], path)
    assert len(dr.open(path)) == len(rows) and not dr.verify(path).problems
