import re
import subprocess
import sys

import numpy as np
import pytest
import zarr
from footage import LOSSY, film, pixels
from pages import ROOT, run_page

import diskreplay as dr
from diskreplay.storage.zarr import shard

pytest.importorskip("av")
pytest.importorskip("simplejpeg")


def test_the_cameras_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("docs/cameras.md")
    fields = dr.describe("robot.zarr")["fields"]
    assert fields["observation/wrist"]["codec"] == "h264" and fields["observation/depth"]["codec"] in ("lz4", "zstd")
    assert dr.describe("jpeg.zarr")["fields"]["observation/wrist"]["codec"] == "jpeg:95"
    assert (dr.open("jpeg.zarr").episode(0)["observation"]["depth"][:, 0, 0] == 1000 + np.arange(40)).all()


@pytest.mark.parametrize("codec", [*LOSSY, "jpeg:bgr"])
def test_the_format_page_reads_frames_without_diskreplay(tmp_path, monkeypatch, codec):
    pytest.importorskip("PIL")
    monkeypatch.setattr(shard, "rows_for", lambda capacity: 5)
    with dr.open(tmp_path / "store.zarr", "a", codecs=codec) as store:
        film(store, 0, 12, shape=(33, 48, 3))
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.DOTALL)
    names = {}
    exec(next(snippet for snippet in snippets if "def read_camera" in snippet), names)
    found = list(names["read_camera"](tmp_path / "store.zarr", 0, "observation", range(12)))
    np.testing.assert_array_equal(found, pixels(dr.open(tmp_path / "store.zarr")))
    if int(zarr.__version__.split(".")[0]) >= 3:
        assert zarr.open_group(tmp_path / "store.zarr", mode="r")["parts/0"]["action"][:].tolist() == list(range(11))


@pytest.mark.sweep
def test_an_action_chunking_policy_learns_from_a_lerobot_dataset(real, tmp_path):
    pytest.importorskip("torch")
    arguments = [real / "lerobot_v3_camera", tmp_path / "robot.zarr", "--updates=40", "--batch-size=8"]
    command = [sys.executable, ROOT / "examples/action_chunking.py", *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    before, after = map(float, re.findall(r"training: ([\d.]+)", output))
    assert after < 0.7 * before
    assert dr.describe(tmp_path / "robot.zarr")["bytes"] < 5e6
