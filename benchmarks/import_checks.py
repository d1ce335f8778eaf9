"""What checking a reading against the data adds to an import. `python -m benchmarks.import_checks N` takes N steps."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np

import diskreplay as dr
from benchmarks.measuring import Result, print_table, race, workspace
from diskreplay.formats import import_progress
from diskreplay.formats.ingest import conform, flag_checks, row_timing, spare_rows

LENGTH = 500


def run(parent: Path, steps: int = 4_000_000) -> Iterator[Result]:
    with workspace(parent, 500 * steps) as folder:
        store = folder / "store.zarr"
        for name, arrays in _files(steps):
            np.savez(source := folder / "steps.npz", **arrays)
            # Without its checks, an import has to be told the ends that the file does not give.
            told = {} if "terminals" in arrays else {"episode_length": LENGTH}
            jobs = {
                "checked": lambda source=source: dr.import_data(source, store),
                "unchecked": lambda source=source, told=told: _unchecked(source, store, told),
            }
            times = race(jobs, calls=1, rounds=5, before=lambda: shutil.rmtree(store, ignore_errors=True))
            assert dr.import_data(source, folder / "none.zarr", dry_run=True).episodes == dr.open(store).num_episodes
            yield Result(f"import of {name}", "s", times["checked"], "without checks or digests", times["unchecked"])


def _files(steps: int) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Random walks, shaped as HalfCheetah's steps are, and then as Atari's."""
    rng = np.random.default_rng(0)
    walks = rng.random((steps // LENGTH, LENGTH + 1, 17), np.float32) - 0.5
    walks[:, 0] *= 100
    np.cumsum(walks, axis=1, out=walks)
    observations = walks[:, :-1].reshape(-1, 17)
    count = len(observations)
    bare = {"observations": observations, "actions": rng.random((count, 6), np.float32)}
    flagged = bare | {"rewards": rng.random(count, np.float32), "terminals": np.arange(count) % LENGTH == LENGTH - 1}
    yield "observations and actions alone", bare
    yield "flagged steps", flagged
    yield "flagged transitions", flagged | {"next_observations": walks[:, 1:].reshape(-1, 17)}
    frames = rng.integers(256, size=(count // 80, 84, 84), dtype=np.uint8)
    rest = {name: flagged[name][: len(frames)] for name in ("actions", "rewards", "terminals")}
    yield "flagged frames", {"observations": frames, **rest}


def _unchecked(source: Path, store: Path, options: dict[str, int]) -> None:
    with ExitStack() as stack:
        for module, name in (flag_checks, "checked"), (row_timing, "settle"), (spare_rows, "separate"):
            stack.enter_context(patch.object(module, name, lambda unchanged, job: unchanged))
        stack.enter_context(patch.object(import_progress.Tally, "add"))
        stack.enter_context(patch.object(conform, "_steps_with_nan", lambda *_: 0))
        dr.import_data(source, store, **options)


if __name__ == "__main__":
    print_table("import_checks", run(Path(), int(sys.argv[1])))
