"""The viewer in Chromium, from a fresh `diskreplay view`. `python -m benchmarks.viewer N` takes N episodes."""

import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
from playwright.sync_api import sync_playwright

import diskreplay as dr
from benchmarks import data
from benchmarks.measuring import COMMAND, Result, workspace
from diskreplay.block import Block, End

LENGTH = 10
TASKS = 20
TAKES = 15
LOOKING_MS = 500
"""How long each take is looked at before its key is pressed."""
_UNTIL_THE_TAKE_CHANGES = """() => {
    window.waited = new Promise((resolve) => addEventListener("keydown", (key) => {
        const before = document.querySelector("#facts").textContent;
        const look = () => document.querySelector("#facts").textContent === before
            ? requestAnimationFrame(look) : resolve((performance.now() - key.timeStamp) / 1000);
        look();
    }, { once: true, capture: true }));
}"""


def run(parent: Path, episodes: int = 10**6) -> Iterator[Result]:
    if not shutil.which("chromium"):
        raise click.ClickException("Chromium is not installed. Install it with: apt-get install chromium")
    with workspace(parent, 1e9) as folder, sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        path = _write(folder / "store.zarr", episodes)
        dr.open(path).episodes["return"]  # the first use after installing compiles the index's loops
        with browser.new_page() as page, _viewing(path) as link:
            began = time.perf_counter()
            page.goto(link)
            _wait(page, "#table tbody tr")
            yield Result(f"first page of {episodes:,} episodes", "s", time.perf_counter() - began)
            _wait(page, "#tasks button")
            yield Result("that page and its counts", "s", time.perf_counter() - began)
            yield from _review(page, "s", "after S")
            yield from _review(page, "x", "after X")
            page.goto(f"{link}#q=success%3Dfalse&sort=-return")
            _wait(page, "[aria-sort=descending]")
            page.keyboard.press("/")
            page.keyboard.press("Enter")
            yield from _review(page, "s", "after S, under a search and a sort")
        with browser.new_page() as page, _viewing(_write_cameras(folder / "cameras.zarr")) as link:
            page.goto(link)
            yield from _review(page, "s", "after S, with two JPEG cameras of 640 x 480")


@contextmanager
def _viewing(path: Path) -> Iterator[str]:
    command = [COMMAND, "view", path, "--edit", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield [server.stdout.readline() for _ in range(2)][-1].strip()
        finally:
            server.terminate()


def _wait(page: Any, selector: str) -> None:
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector)


def _review(page: Any, key: str, work: str) -> Iterator[Result]:
    """From the key, through the durable save, until the next take's first step is drawn."""
    waits = []
    for _ in range(TAKES):
        page.wait_for_timeout(LOOKING_MS)
        _wait(page, "#episode[aria-busy=false]:not([hidden])")
        page.evaluate(_UNTIL_THE_TAKE_CHANGES)
        page.keyboard.press(key)
        waits.append(page.evaluate("window.waited"))
    yield Result(f"next take {work}: median of {TAKES}", "s", statistics.median(waits))
    yield Result(f"next take {work}: slowest", "s", max(waits))


def _write_cameras(path: Path) -> Path:
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (61, 30, 40, 3), np.uint8).repeat(16, 1).repeat(16, 2)
    with dr.open(path, "a", codecs="jpeg") as store:
        for _ in range(TAKES + 1):
            store.add_episode({"top": frames, "wrist": frames, "state": rng.random((61, 7))}, rng.random((60, 7)))
    return path


def _write(path: Path, episodes: int) -> Path:
    """No two episodes have the same info, which is the slowest case."""
    rng = np.random.default_rng(0)
    with dr.open(path, "a") as store:
        for numbers in data.portions(episodes, 20_000):
            count = len(numbers)
            rows = {
                ("observation",): rng.random((count * (LENGTH + 1), 3), np.float32),
                ("action",): rng.random(count * LENGTH, np.float32),
                ("reward",): rng.random(count * LENGTH, np.float32),
            }
            infos = [{"task": f"task {n % TASKS}", "success": n % 3 > 0, "seed": n} for n in numbers.tolist()]
            ends = np.full(count, End.TRUNCATED)
            store.add_block(Block(rows, np.full(count, LENGTH), ends, np.ones(count, bool), infos=infos))
    return path


if __name__ == "__main__":
    for result in run(Path(), int(sys.argv[1])):
        print(f"{result.work}: {result.ours:.3f} s")
