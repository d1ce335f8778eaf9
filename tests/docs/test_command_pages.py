"""The examples on the pages about commands run as they are written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from editing_model import run
from import_support import hdf5, npz, transitions
from pages import ROOT

import diskreplay as dr

PAGES = ["importing", "exporting", "inspecting", "merging", "hdf5"]


def examples():
    """Each line of a shell block that needs no server, and each Python block that defines no function."""
    for page in PAGES:
        text = (ROOT / "docs" / f"{page}.md").read_text()
        for number, (language, code) in enumerate(re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M)):
            if language == "python" and "def " not in code:
                yield pytest.param(language, code, id=f"{page}-{number}")
            for row, line in enumerate(code.splitlines()):
                if line.startswith("diskreplay ") and "://" not in line:
                    yield pytest.param(language, line, id=f"{page}-{number}-{row}")


def make(name):
    if name.endswith(".npz") or name == "episodes/":
        npz(Path(name.replace("/", "/0.npz")), **transitions())
    elif name.endswith(".hdf5"):
        hdf5(name, transitions(reward=np.ones(4)))
    else:
        with dr.open(name, "a") as store:
            for number in range(20):
                observations = np.arange(number, number + 5.0)
                store.add_episode(
                    observations, [0] * 4, [250.0] * 4, truncated=True, info={"task": "lift"}, expert=number < 5
                )


@pytest.mark.parametrize(("language", "code"), list(examples()))
def test_an_example_runs(language, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if language != "python":
        _, command, *words = shlex.split(code.replace("~/", "").replace("--seconds 5", "--seconds 0"), comments=True)
        paths = [word for word in words if re.search(r"[a-z]\.[a-z]|/", word)]
        for name in paths[:-1] if command in ("import", "merge") else paths[:1]:
            make(name)
        assert run(command, *words)
        assert all((tmp_path / name).exists() for name in paths) or "--dry-run" in words
        return
    for name in {"episodes/", "more.hdf5", "demos.npz", "tuesday.h5", "source.zarr"}:
        make(name)
    if "dr.resample" in code:
        make("all.zarr")
    before, rows = set(tmp_path.iterdir()), np.zeros((3, 8, 8), np.uint8)
    names = {"observations": rows, "frames": rows, "actions": [0, 1], "rewards": [0.0, 1]}
    with dr.open("source.zarr") as store:
        exec(code, {"dr": dr, "store": store, **names})
    assert set(tmp_path.iterdir()) > before
