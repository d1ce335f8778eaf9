"""Run `diskreplay view` in a process of its own, and Chromium beside it."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

PATIENCE_MS = 60_000
"""Only a failing test waits so long, and a busy machine is no failure."""
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    """Without Chromium or Playwright the test is skipped, unless CI insists on them."""
    program = shutil.which("chromium")
    if not os.environ.get("DISKREPLAY_REQUIRE_BROWSER"):
        pytest.importorskip("playwright")
        if program is None:
            pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@contextmanager
def viewer(store, *options, pass_fds=()):
    """Give the link that the command prints."""
    command = [sys.executable, "-m", "diskreplay_cli.main", "view", str(store), "--no-browser", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, pass_fds=pass_fds) as process:
        try:
            process.stdout.readline()
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
