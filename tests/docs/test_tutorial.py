"""Follow the tutorial in an empty folder: save its files, run its commands, and compare what they print."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from pages import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text()


def commands():
    """Yield each command of a console block, with the output that the page shows under it."""
    for block in re.findall(r"^```console\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        for entry in block.split("$ ")[1:]:
            command, _, shown = entry.partition("\n")
            yield shlex.split(command), shown


@pytest.mark.slow
def test_the_tutorial_trains_a_policy(tmp_path):
    pytest.importorskip("gymnasium")
    for name, code in re.findall(r'^```python title="(.*?)"\n(.*?)^```', PAGE, re.DOTALL | re.MULTILINE):
        (tmp_path / name).write_text(code)

    for (program, *arguments), shown in commands():
        executable = Path(sys.executable).with_name(program)
        output = subprocess.check_output([executable, *arguments], cwd=tmp_path, text=True)
        if shown:
            assert output == shown

    assert "Mean return: 500" in output
    assert (tmp_path / "report.html").exists()
