"""Commands work within a process's limits, and name the limit when they cannot."""

import gc
import os
import resource
import shutil
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from editing_model import episode, invoke, numbers, run, write

import diskreplay as dr


@contextmanager
def free_descriptors(count):
    """Let the process open only about `count` more files."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))
    gaps = []
    while not gaps or gaps[-1] < highest:
        gaps.append(os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (gaps[-1] + 1 + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in gaps:
            os.close(descriptor)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("suffix", [".zarr", ".h5"])
def test_merge_takes_more_stores_than_it_can_have_open(suffix):
    with dr.open(f"0{suffix}", "a") as store:
        write(store, [episode(1)])
    for number in range(1, 60):
        (shutil.copytree if suffix == ".zarr" else shutil.copy)(f"0{suffix}", f"{number}{suffix}")
    with free_descriptors(40):
        run("merge", *(f"{number}{suffix}" for number in range(60)), "-o", "all.zarr")
    assert numbers("all.zarr") == [1] * 60


@pytest.mark.parametrize(
    "command",
    ["info in.zarr", "merge in.zarr in.npz -o {}.zarr", "resample in.zarr -o {}.h5", "export in.zarr {}.npz"],
)
def test_wherever_descriptors_run_out_the_error_says_so(command):
    with dr.open("in.zarr", "a") as store:
        dr.export(write(store, [episode(1, info={"task": "lift"})]), "in.npz")
    expected = run(*command.format("out").split())  # which also imports all that the command needs
    gc.collect()  # or files that earlier tests left open could be closed meanwhile, and make room
    for count in range(40):
        with free_descriptors(count):
            result = invoke(*command.format(f"out{count}").split())
        if result.exit_code == 0:
            break
        assert "ulimit -n" in result.output and "permissions" not in result.output, result.output
        assert not list(Path().glob(f"out{count}.*"))
    assert count > 0
    assert result.output.replace(f"out{count}", "out") == expected


def peak_memory(command, first_task):
    """Run a command on 2,000 episodes, of which all but the first have a short task."""
    count = 2000
    infos = [{"task": first_task}, *({"task": str(number % 10)} for number in range(count - 1))]
    data = {("observation",): np.zeros(2 * count), ("action",): np.zeros(count)}
    name = str(len(first_task))
    with dr.open(f"{name}.zarr", "a") as store:
        store.add_block(
            dr.Block(data, np.ones(count, int), np.ones(count, np.uint8), np.ones(count, bool), infos=infos)
        )
    tracemalloc.start()
    try:
        output = run(*command.format(name).split())
        assert "--where" not in command or "in 200 episodes" in output
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["info {}.zarr --episodes", "resample {0}.zarr -o {0}.h5 --where task=7", "merge {0}.zarr {0}.zarr -o out{0}.zarr"],
)
def test_one_long_text_does_not_widen_every_episodes_info(command):
    usual = peak_memory(command, "x")
    assert peak_memory(command, "x" * 10_000) < usual + (20 << 20)  # a column as wide as that text would take 80 MB
