"""Timing contenders side by side, emptying the page cache, and watching a process's heap."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click
import humanize
import numpy as np
import psutil

Job = Callable[[], Any]
COMMAND = Path(sys.executable).with_name("diskreplay")


class Result(NamedTuple):
    """Less is better, in every unit."""

    work: str
    unit: str
    ours: float
    peer: str = ""
    theirs: float | None = None


def print_table(title: str, results: Iterable[Result]) -> list[Result]:
    """Print each result as it comes, and return them all."""
    click.echo(f"\n## {title}\n\n| Work | diskreplay | Against | Its figure | Ratio |\n|---|---|---|---|---|")
    printed = []
    for result in results:
        ratio = f"{result.theirs / result.ours:.2f}" if result.theirs else ""
        ours, theirs = (_spell(value, result.unit) for value in (result.ours, result.theirs))
        click.echo(f"| {result.work} | {ours} | {result.peer} | {theirs} | {ratio} |")
        printed.append(result)
    return printed


def _spell(value: float | None, unit: str) -> str:
    return "" if value is None else humanize.metric(value, unit)


def race(
    jobs: dict[str, Job], calls: int, rounds: int = 25, before: Job = lambda: None, after: Job = lambda: None
) -> dict[str, float]:
    """Take turns, so that drift hits all alike. Return each job's median over the rounds of its mean seconds a call.

    `after` is timed with each turn and `before` is not.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            before()
            start = time.perf_counter()
            for _ in range(calls):
                job()
            after()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def race_for(ours: Job, others: dict[str, Job], flush: Job, rounds: int = 3) -> dict[str, float]:
    """Like `race`, for a store that is being added to. Its turns outlast a background commit, and end with a flush.

    So it pays for all of its commits, and none of them falls into another's turn.
    """
    turns = {"diskreplay": (ours, 1.2, flush)} | {name: (job, 0.4, lambda: None) for name, job in others.items()}
    times: dict[str, list[float]] = {name: [] for name in turns}
    for job, _, _ in turns.values():
        for _ in range(20):
            job()
    for _ in range(rounds):
        for name, (job, seconds, finish) in turns.items():
            start = time.perf_counter()
            calls = 0
            while time.perf_counter() - start < seconds:
                for _ in range(20):
                    job()
                calls += 20
            finish()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(own) for name, own in times.items()}


def timed(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def against(work: str, seconds: dict[str, float]) -> Iterator[Result]:
    """Compare "diskreplay" with each of the others."""
    return (Result(work, "s", seconds["diskreplay"], peer, seconds[peer]) for peer in seconds if peer != "diskreplay")


@contextmanager
def workspace(parent: Path, size: float) -> Iterator[Path]:
    """A folder with room for `size` bytes, which is deleted afterwards."""
    gc.collect()  # an earlier folder's files take room for as long as a dropped sampler has them mapped
    if (free := shutil.disk_usage(parent).free) < size + 2e9:
        raise click.ClickException(f"{parent} has {free / 1e9:.0f} GB free, and this needs {size / 1e9 + 2:.0f} GB.")
    with tempfile.TemporaryDirectory(dir=parent, prefix="diskreplay-benchmark-") as folder:
        yield Path(folder).resolve()
    os.sync()


def files_in(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def evict(path: Path) -> None:
    """Take the files under `path` out of the page cache. Mapped pages stay there unless they are unmapped first."""
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(path) in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    for file in files_in(path):
        with file.open() as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def held_in_cache(path: Path) -> Iterator[None]:
    """Lock the files under `path` into the page cache. Some hosts drop pages that lie idle for a few seconds.

    A peer's arrays in RAM are safe from that as they are.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    maps = [np.memmap(file, mode="r") for file in files_in(path) if file.stat().st_size]
    if any(libc.mlock(ctypes.c_void_p(each.ctypes.data), ctypes.c_size_t(len(each))) for each in maps):
        click.echo(f"The store may not stay cached: {os.strerror(ctypes.get_errno())}. Raise `ulimit -l`.", err=True)
    for each in maps:
        each[:: mmap.PAGESIZE].sum()  # in a virtual machine, the first touch of a page that was read in is slow
    yield


def run_command(*arguments: Any) -> tuple[float, int]:
    """Run a program. Return its seconds and its peak heap."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL) as process:
        peak = _watch(process.pid, lambda: process.poll() is None)
    assert process.returncode == 0, arguments
    return time.perf_counter() - start, peak


def run_for_output(arguments: list[Any], environment: dict[str, str], limit: float) -> tuple[str, int]:
    """Run a program that prints little, for `limit` seconds at most. Return what it printed, and its peak heap."""
    deadline = time.monotonic() + limit
    with subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, env=environment, text=True) as process:
        peak = _watch(process.pid, lambda: process.poll() is None and time.monotonic() < deadline)
        if process.poll() is None:
            process.kill()
            raise subprocess.TimeoutExpired(process.args, limit)
        output, _ = process.communicate()
    assert process.returncode == 0, arguments
    return output, peak


def run_apart(job: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """Call `job` in a fresh process. Return its result and that process's peak heap."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pid, result = pool.apply(os.getpid), pool.apply_async(job, arguments)
        peak = _watch(pid, lambda: not result.ready())
        return result.get(), peak


def ram() -> int:
    return psutil.virtual_memory().total


def _watch(pid: int, running: Callable[[], bool]) -> int:
    """The heap is the resident memory that no file backs."""
    peak = 0
    while running():
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peak = max(peak, 1024 * int(found[1]))
        time.sleep(0.005)
    return peak
