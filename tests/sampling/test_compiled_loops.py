"""What compiling must not cost: start-up, a writable install, or safety from a damaged index."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from counting import numbered
from pages import ROOT

import diskreplay as dr
from diskreplay.storage import records

WITHOUT_SAMPLING = """
import sys
from diskreplay_cli.main import main

for command in (
    ["import", sys.argv[1], "store"], ["info", "store", "--episodes"], ["verify", "store"],
    ["export", "store", "out.npz"], ["merge", "store", "store", "-o", "merged"],
):
    try:
        sys.argv[1:] = command
        main()
    except SystemExit as exit:
        assert not exit.code, command
    assert "numba" not in sys.modules, command
"""


def test_commands_that_do_not_sample_load_no_compiler(tmp_path):
    command = [sys.executable, "-c", WITHOUT_SAMPLING, ROOT / "data/cartpole_expert.npz"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.sweep
def test_an_install_with_nowhere_to_keep_machine_code_samples(store, tmp_path):
    """A file where a cache folder would go stops even root from making it."""
    numbered(store, 5)
    store.flush()
    package = shutil.copytree(ROOT / "diskreplay", tmp_path / "site/diskreplay", ignore=lambda *_: ["__pycache__"])
    for folder, _, _ in list(os.walk(package)):
        open(os.path.join(folder, "__pycache__"), "w").close()
    nowhere = str(package / "__pycache__")
    environment = os.environ | {"HOME": nowhere, "XDG_CACHE_HOME": nowhere, "NUMBA_CACHE_DIR": nowhere}
    code = "import sys, diskreplay as dr; print(dr.__file__, len(dr.Sampler(dr.open(sys.argv[1]), 7).sample()['id']))"
    printed = subprocess.check_output([sys.executable, "-c", code, store.path], cwd=package.parent, env=environment)
    assert printed.decode().split() == [str(package / "__init__.py"), "7"]


@pytest.mark.filterwarnings("ignore:.*never drawn")
@pytest.mark.parametrize("array", ["_steps", "_runs", "_order", "_place"])
def test_a_damaged_index_gives_an_error_or_stored_rows_and_never_a_crash(tmp_path, array):
    path = tmp_path / "store"
    with dr.open(path, "a") as store:
        for step in range(12):
            now = 1000 + 100 * np.arange(3) + step
            store.add_batch(now, now, now, now + 1, terminated=now % 5 == 0)
            if step % 4 == 3:
                store.flush()
    (chunk,) = (path / "parts/0" / array).glob("c.*")
    sound = np.fromfile(chunk, np.int32 if array in ("_order", "_place") else np.int64)
    used = np.flatnonzero(sound)[-1]
    limits = np.iinfo(sound.dtype)
    rng = np.random.default_rng(0)
    shapes = dr.Transitions(), dr.Transitions(3, frame_stack=2), dr.Windows(3, 1, 1), dr.Windows(4, across=True)

    errors = 0
    for turn in range(60):
        damaged = sound.copy()
        damaged[rng.integers(used)] = rng.choice([-1, -40, 50, 1000, 2**30, limits.max, limits.min, limits.max // 3])
        damaged.tofile(chunk)
        try:
            with dr.open(path) as reader:
                select = dr.Prioritized() if turn % 3 == 0 else dr.Uniform()
                sampler = dr.Sampler(reader, 300, seed=0, shape=shapes[turn % 4], select=select)
                batch = sampler.sample()
                again = sampler.get(batch["id"], missing="mask")
                observations = np.append(batch["observation"], again["observation"][again["found"]])
        except dr.CorruptStore:
            errors += 1
        else:
            assert ((observations >= 1000) & (observations < 1300)).all()
    assert errors > 5


@pytest.mark.parametrize("column", [records.START, records.SHIFT, records.LENGTH])
@pytest.mark.parametrize("run", [0, 3, 7])
def test_one_flipped_bit_in_a_run_pairs_no_action_with_another_episode_s_observation(tmp_path, run, column):
    with dr.open(tmp_path / "store", "a") as store:
        for number in range(8):
            store.add_episode(np.full((11, 1), number), np.full(10, number), truncated=True)
    (chunk,) = (store.path / "parts/0/_runs").glob("c.*")
    sound = np.fromfile(chunk, np.int64)
    for bit in range(7):
        damaged = sound.copy()
        damaged[run * (records.CHECK + 1) + column] ^= 1 << bit
        damaged.tofile(chunk)
        with pytest.raises(dr.CorruptStore, match="damaged index"):
            dr.Sampler(dr.open(store.path), 8).sample()


CALLER = """
from diskreplay.compiling import kernel
from diskreplay.store.read.episode_table import LOG_SIZE

@kernel
def constant():
    return LOG_SIZE
"""


@pytest.mark.slow
def test_machine_code_follows_every_source_and_a_broken_cache_stops_nothing(tmp_path):
    package = shutil.copytree(ROOT / "diskreplay", tmp_path / "diskreplay", ignore=lambda *_: ["__pycache__"])
    (package / "caller.py").write_text(CALLER)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}

    def run():
        code = "from diskreplay.caller import constant; print(constant(), sum(constant.stats.cache_hits.values()))"
        return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path, env=environment).split()

    assert run() == [b"16384", b"0"]
    table = package / "store/read/episode_table.py"
    table.write_text(table.read_text().replace("LOG_SIZE = 1 << 14", "LOG_SIZE = 1 << 15"))
    assert run() == [b"32768", b"0"]
    assert run() == [b"32768", b"1"]
    (index,) = package.glob("__pycache__/caller*.nbi")
    index.write_bytes(b"")
    assert run() == [b"32768", b"0"]
