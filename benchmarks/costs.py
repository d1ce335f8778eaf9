"""Costs that must not grow faster than their job, at one size and at ten times that; and what checking sums costs.

To compare with another checkout: `python -m benchmarks.costs --against PYTHONPATH`.
"""

import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.measuring import Result, print_table, run_for_output, workspace

SCALE = float(os.environ.get("DISKREPLAY_COSTS_SCALE", 1))
"""Below 1, everything is that much smaller, to see that the suite runs."""
JOBS = Path(__file__).with_name("cost_jobs.py")
OURS = str(Path(__file__).parents[1])
TIME_LIMIT = 600


class Case(NamedTuple):
    work: str
    """It has a place for the size."""
    make: str
    measure: str
    """These two name functions of `cost_jobs`. Each runs in a process of its own, so the heap is the latter's alone."""
    size: int
    rounds: int = 1


class Cost(NamedTuple):
    seconds: float
    heap: float


GROWING = [
    Case("a batch of 256, {:,} distinct texts", "make_texts", "sample", 10**6),
    Case("set_info in a transaction, on 1% of {:,} episodes", "make_episodes", "label_in_a_transaction", 10**5),
    Case("set_info, {:,} episodes labelled", "make_labelled_episodes", "label", 10**5),
    Case("open, {:,} episodes labelled", "make_labelled_episodes", "open_and_read_labels", 10**5),
    Case("open a ring, after {:,} labels", "make_labelled_ring", "open_and_read_labels", 400),
    Case("open a ring, after {:,} labels", "make_labelled_ring", "open_and_read_labels", 10**4),
    Case("a batch, and update what where tests, {:,} steps", "make_long_episodes", "update_what_where_tests", 10**6),
    Case("delete, and a prioritised batch, {:,} steps", "make_long_episodes", "delete_under_priorities", 10**6),
    Case("rename, {:,} fields", "make_nothing", "rename", 2000),
]
CHECKED = [
    Case(f"{work}, {data}", make, measure, size, rounds=3)
    for data, make, size in [
        ("{:,} steps in episodes of 1,000", "make_long_episodes", 4 * 10**6),
        ("{:,} steps in episodes of 10", "make_short_episodes", 2 * 10**6),
        ("{:,} images", "make_images", 10**5),
    ]
    for work, measure in [("copying merge", "merge"), ("convert to HDF5", "convert"), ("export to npz", "export")]
]


def run(parent: Path, against: str | None = None, only: str = "", limit: float = TIME_LIMIT) -> Iterator[Result]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each field is a file
    releases = [OURS, against] if against else [OURS]
    growing = [case._replace(size=factor * case.size) for case in GROWING for factor in (1, 10)]
    for case in growing + CHECKED:
        size = max(int(case.size * SCALE), 100)
        work = case.work.format(size)
        if only not in work:
            continue
        with workspace(parent, 4e9 * SCALE) as folder:
            ours, *others = _measure(case, size, releases, folder, limit)
        theirs = others[0] if others else None
        if ours is None:
            click.echo(f"{work}: not done within {limit:g} s.", err=True)
            continue
        peer = "" if not against else "the other checkout" if theirs else f"the other checkout: over {limit:g} s"
        yield Result(work, "s", ours.seconds, peer, theirs.seconds if theirs else None)
        yield Result("its heap", "B", ours.heap, peer, theirs.heap if theirs else None)


def _measure(case: Case, size: int, releases: list[str], folder: Path, limit: float) -> list[Cost | None]:
    """Each release makes its own store, and then they take turns. One that runs out of time gets None."""
    costs: dict[int, list[Cost]] = {number: [] for number in range(len(releases))}
    for job in [case.make, *[case.measure] * case.rounds]:
        for number in list(costs):
            command = [sys.executable, JOBS, job, folder / f"{number}.zarr", size]
            try:
                output, heap = run_for_output(command, os.environ | {"PYTHONPATH": releases[number]}, limit)
            except subprocess.TimeoutExpired:
                del costs[number]
                continue
            if job == case.measure:
                costs[number].append(Cost(float(output), heap))
    medians = {number: Cost(*map(statistics.median, zip(*own, strict=True))) for number, own in costs.items()}
    return [medians.get(number) for number in range(len(releases))]


@click.command()
@click.option("--against", metavar="PYTHONPATH", help="Run each job with this path too, such as an older checkout.")
@click.option("--only", default="", metavar="TEXT", help="Run just the rows that have this text.")
@click.option("--limit", default=TIME_LIMIT, type=float, help="Give up on a job, or on making its store, after this.")
@click.option("--folder", type=click.Path(exists=True, path_type=Path), default=".", help="Where the big files go.")
def main(against: str | None, only: str, limit: float, folder: Path) -> None:
    """Print the seconds a call and the peak heap of each job. A ratio above 1 means that this checkout does better."""
    if against and not any(Path(entry, "diskreplay").is_dir() for entry in against.split(os.pathsep)):
        raise click.BadParameter(f"{against} has no folder diskreplay.", param_hint="--against")
    print_table("costs", run(folder, against, only, limit))


if __name__ == "__main__":
    main()
