import importlib
import json
import shutil
from pathlib import Path

import click

from benchmarks.measuring import Result, print_table

SUITES = (
    "online",
    "algorithms",
    "fast_paths",
    "cached",
    "uncached",
    "beyond",
    "working_set",
    "growth",
    "edits",
    "versions",
    "costs",
    "files",
    "import_checks",
    "bags",
    "kinds",
    "training",
    "trainers",
    "viewer",
)
ROOT = Path(__file__).parents[1]
SAVED = ROOT / "benchmarks" / "results.json"


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--folder", type=click.Path(exists=True, path_type=Path), default=".", help="Where the big files go.")
def main(suites: tuple[str, ...], folder: Path) -> None:
    """Run these suites, or all, and print a table for each. Needs Linux, fio, and 70 GB of free disk.

    The results of `online` are drawn to docs/speed.svg.
    """
    if "uncached" in (suites or SUITES) and not shutil.which("fio"):
        raise click.ClickException("fio is not installed. Install it with: apt-get install fio")
    saved = json.loads(SAVED.read_text()) if SAVED.exists() else {}
    for suite in suites or SUITES:
        saved[suite] = print_table(suite, importlib.import_module(f"benchmarks.{suite}").run(folder))
        SAVED.write_text(json.dumps(saved))
    if "online" in (suites or SUITES):
        from benchmarks import chart

        chart.draw([Result(*result) for result in saved["online"]], ROOT / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
