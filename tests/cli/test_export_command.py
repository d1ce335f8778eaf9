"""The export command, and what a refused, failed or interrupted export leaves behind."""

import resource
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from editing_model import contents, invoke, one_kind_is_quick
from export_support import NAMES, add, add_every_end, export, reimport

import diskreplay as dr
from diskreplay.formats.writers import job

every_format = pytest.mark.parametrize("format", NAMES)


@pytest.fixture
def path(make_store):
    with add_every_end(make_store()) as store:
        return store.path


def run(*arguments):
    return invoke("export", *arguments)


def test_it_says_what_it_wrote(path, tmp_path):
    result = run(path, tmp_path / "new" / "demos.npz", "--segment", "expert")
    assert result.exit_code == 0
    assert "2 steps in 1 episode" in result.output
    assert "episode info, expert marks" in result.output
    assert np.load(tmp_path / "new" / "demos.npz")["state"].tolist() == [[0], [1]]


def test_help_lists_every_format():
    assert {line.split()[0] for line in run("--help").output.splitlines() if line.strip()} >= set(NAMES)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.hdf5", [], "d4rl, robomimic"),
        ("out", [], "does not tell the format"),
        ("out.npz", ["--format", "d4rl"], "npz, npz-d4rl"),
        ("out", ["--format", "rlds"], "rlds is not a format"),
    ],
)
@one_kind_is_quick
def test_an_unclear_format_is_refused_with_the_choices(name, options, message, path, tmp_path):
    result = run(path, tmp_path / name, *options)
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / name).exists()


@one_kind_is_quick
def test_an_empty_segment_is_refused(make_store, tmp_path):
    store = make_store()
    add(store, [0, 1])
    with pytest.raises(dr.InvalidInput, match="no steps"):
        export(store.expert, tmp_path, "npz")


@one_kind_is_quick
def test_steps_without_any_next_observation_point_to_another_format(make_store, tmp_path):
    store = make_store()
    add(store, [0], final=False)
    with pytest.raises(dr.InvalidInput, match="d4rl"):
        export(store, tmp_path, "npz")


@every_format
@one_kind_is_quick
def test_only_force_replaces_an_earlier_export(format, path, tmp_path):
    out = export(path, tmp_path, format).path
    before = contents(tmp_path)
    assert "--force" in run(path, out, "--format", format, "--segment", "expert").output
    assert contents(tmp_path) == before
    assert run(path, out, "--format", format, "--segment", "expert", "--force").exit_code == 0
    assert {entry.name for entry in tmp_path.iterdir()} == {path.name, out.name}
    with reimport(out) as back:
        assert len(back) == 2


def test_force_spares_stores_and_other_peoples_files(path, tmp_path):
    folder = export(path, tmp_path, "npz-episodes").path
    (folder / "thesis.tex").write_text("years of work")
    (tmp_path / "link").symlink_to(path)
    before = contents(tmp_path)
    for out in (path, path / "inside", tmp_path / "link", tmp_path, folder):
        format = {".zarr": "diffusion-policy", ".h5": "d4rl"}.get(out.suffix, "minari")
        result = run(path, out, "--format", format, "--force")
        assert (result.exit_code, "Choose another name" in result.output) == (1, True)
    assert contents(tmp_path) == before


@every_format
@one_kind_is_quick
def test_an_interrupted_export_leaves_the_target_as_it_was(format, path, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    export(path, tmp_path, format)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        export(path, tmp_path, format, force=True, progress=interrupt)
    assert contents(tmp_path) == before


@every_format
@one_kind_is_quick
def test_a_refused_write_gives_one_message_and_leaves_nothing(format, make_store, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    with make_store() as store:
        store.add_episode(observation=np.random.default_rng(0).random((2001, 20)), action=np.zeros(2000))
    before = contents(tmp_path)
    command = [sys.executable, "-Bm", "diskreplay_cli.main", "export", store.path, tmp_path / NAMES[format]]
    result = subprocess.run([*command, "--format", format], preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert "File too large" in result.stderr
    assert contents(tmp_path) == before


RECORDER = """
import itertools, sys
import diskreplay as dr

with dr.open(sys.argv[1], "a") as store:
    for n in itertools.count(0.0):
        store.add(observation=[n], action=0, next_observation=[n + 1], terminated=False, truncated=False)
        if n % 20 == 19:
            store.flush()
            print(flush=True)
"""


def test_another_process_may_go_on_recording(tmp_path):
    with subprocess.Popen([sys.executable, "-c", RECORDER, tmp_path / "live.zarr"], stdout=subprocess.PIPE) as recorder:
        try:
            recorder.stdout.readline()
            done = export(tmp_path / "live.zarr", tmp_path, "npz", progress=lambda *_: recorder.stdout.readline())
        finally:
            recorder.kill()
    with np.load(done.path) as file:
        assert done.steps >= 20
        assert file["state"].ravel().tolist() == (file["next_state"].ravel() - 1).tolist() == list(range(done.steps))


@every_format
@one_kind_is_quick
def test_a_thread_may_go_on_extending_an_open_episode(format, make_store, tmp_path):
    def step(n):
        store.add(observation=[n], action=0, next_observation=[n + 1], terminated=False, truncated=False)

    def record():
        while not stop.wait(0.0002):
            step(float(len(store)))

    store, stop = make_store(), threading.Event()
    step(0.0)
    with ThreadPoolExecutor() as pool:
        recording = pool.submit(record)
        try:
            done = export(store, tmp_path, format)
        finally:
            stop.set()
        recording.result()
    with reimport(done.path) as back:
        assert back.episode(0)["observation"].ravel().tolist() == list(range(done.steps + 1))


def test_it_works_inside_a_transaction(make_store, tmp_path):
    store = make_store()
    with store.transaction():
        add(store, [0, 1, 2])
        assert export(store, tmp_path, "npz").steps == 2


@every_format
@one_kind_is_quick
@pytest.mark.sweep
def test_memory_follows_the_block_size_and_not_the_episode(format, make_store, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "BLOCK_BYTES", 1 << 20)
    store = make_store()
    add(small := make_store("small"), [0, 1])
    export(small, tmp_path / "warm", format)  # so that importing libraries is not counted
    store.add_episode(observation=np.ones((2001, 128, 128), np.uint8), action=np.zeros(2000))
    store.flush()
    tracemalloc.start()
    try:
        export(store, tmp_path, format)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
