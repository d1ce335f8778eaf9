"""What tags, the history and undo cost: in time on small and large stores, at opening, to a sampler, and to a ring."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import diskreplay as dr
from benchmarks import data
from benchmarks.measuring import Result, files_in, race, workspace
from diskreplay.storage.history import Action
from diskreplay.storage.layers import described
from diskreplay.store.read.edits import StagedEntries
from diskreplay.store.view import handle_of
from diskreplay.store.write.history_rows import write_with_history

SCALE = float(os.environ.get("DISKREPLAY_VERSIONS_SCALE", 1))
"""Below 1, everything is that much smaller, to see that the suite runs."""
SIZES = {"1M steps": (10**6, 1000), "100M steps": (10**8, 1000), "1M episodes": (10**7, 10)}
_STEPS_AT_ONCE = 100_000


def run(parent: Path) -> Iterator[Result]:
    for name, (steps, length) in SIZES.items():
        with workspace(parent, 20 * steps * SCALE) as folder:
            yield from _calls(name, _write_narrow(folder / "store.zarr", _scaled(steps, _STEPS_AT_ONCE), length))
    for suite in _long_history, _ring:
        with workspace(parent, 1e9) as folder:
            yield from suite(folder)


def _calls(name: str, path: Path) -> Iterator[Result]:
    names = map(str, itertools.count())
    with dr.open(path, "a") as store:
        store.tag("first")

        def commit() -> None:
            store.add(np.float32(0), np.float32(0), None, np.float32(0))
            store.flush()

        seconds = race({"one commit": commit, "tag": lambda: store.tag(next(names))}, 1, 11)
        seconds |= race({"undo of a trim": store.undo}, 1, 11, before=lambda: store.trim(0, 1, -1))
        seconds |= race({"revert": lambda: store.revert("first")}, 1, 11)
        seconds |= race({"undo of a revert": store.undo}, 1, 9)
        seconds |= race({"fingerprint": store.fingerprint}, 1, 5)
    one_commit = seconds.pop("one commit")
    return (Result(f"{call}, {name}", "s", own, "one commit", one_commit) for call, own in seconds.items())


def _long_history(folder: Path) -> Iterator[Result]:
    """Two stores with the same steps and labels. One has got them by many edits, with tags between."""
    tags = _scaled(1000, 10)
    path, twin = (data.write_vectors(folder / name, 100_000, 1000) for name in ("versions.zarr", "twin.zarr"))
    for each, count in (path, tags), (twin, 1):
        with dr.open(each, "a") as store:
            store.set_info([0], score=0)
            for tag in range(count):
                _label_one_by_one(store, tag)
                if each == path:
                    store.tag(str(tag))

    work = f"with {tags:,} tags and {100 * tags:,} entries"
    for name, mode, at in ("open", "r", None), ("open to write", "a", None), ("open at a tag", "r", "0"):
        jobs = {
            "versions": lambda mode=mode, at=at: dr.open(path, mode, at=at).close(),
            "twin": lambda mode=mode: dr.open(twin, mode).close(),
        }
        seconds = race(jobs, 5, 11)
        yield Result(f"{name}, {work}", "s", seconds["versions"], "with no tag and 100 entries", seconds["twin"])

    with dr.open(path) as latest, dr.open(path, at="0") as tagged, dr.open(twin) as plain:
        views = {work: latest, "at a tag": tagged, "twin": plain}
        seconds = race({name: dr.Sampler(view, 256).sample for name, view in views.items()}, _scaled(2000, 10), 9)
    for name in work, "at a tag":
        yield Result(f"uniform 256, {name}", "s", seconds[name], "with no tag and 100 entries", seconds["twin"])


def _label_one_by_one(store: dr.Store, first_score: int) -> None:
    """Commit what a transaction of 100 calls of `set_info` would. Making 100,000 such calls takes minutes."""
    lines = [{"episodes": [id], "info": {"score": first_score + id}} for id in range(100)]
    actions = [Action(*described(line), lines=range(id, id + 1), removes=("", id)) for id, line in enumerate(lines)]
    writer = handle_of(store).writing()
    writer.edit(lambda manifest: write_with_history(writer.backend, manifest, (StagedEntries(lines, actions),)))


def _ring(folder: Path) -> Iterator[Result]:
    """Every episode gets a label, and the rewards are derived anew each time that the ring turns over."""
    path = folder / "ring.zarr"
    turns = _scaled(24, 6)
    measured = []
    with dr.open(path, "a", capacity=10_000) as store:
        for turn in range(turns):
            for _ in range(50):
                store.add_episode(np.zeros((201, 17), np.float32), np.zeros((200, 6), np.float32), truncated=True)
                store.set_info([-1], score=turn)
            store.derive("reward", lambda batch: batch["action"][:, 0], ["action"])
            disk = sum(512 * file.stat().st_blocks for file in files_in(path))
            memory = psutil.Process().memory_info()
            opening = race({"open": lambda: dr.open(path).close()}, 3, 3)["open"]
            measured.append((disk, memory.rss - memory.shared, opening))
    _, middle, last = (np.median(third, axis=0) for third in np.array_split(measured, 3))
    for column, (name, unit) in enumerate([("disk", "B"), ("heap", "B"), ("opening", "s")]):
        yield Result(f"a relabelled ring's {name}, last third", unit, last[column], "middle third", middle[column])


def _write_narrow(path: Path, steps: int, length: int) -> Path:
    """A float an observation and an action, since none of the calls reads steps."""
    episodes = _STEPS_AT_ONCE // length
    rows = {
        ("observation",): np.zeros(_STEPS_AT_ONCE + episodes, np.float32),
        ("action",): np.zeros(_STEPS_AT_ONCE, np.float32),
    }
    block = dr.Block(rows, np.full(episodes, length), np.full(episodes, dr.End.TRUNCATED), np.ones(episodes, bool))
    with dr.open(path, "a") as store:
        for _ in range(steps // _STEPS_AT_ONCE):
            store.add_block(block)
    return path


def _scaled(count: int, least: int) -> int:
    return max(round(count * SCALE), least)
