"""diskreplay import."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from diskreplay.text import as_value, counted
from diskreplay_cli.common import codec_option, compress_option, print_way_back, split_pair
from diskreplay_cli.terminal import printable, progress_bar

if TYPE_CHECKING:
    from diskreplay.formats.import_data import Imported


def read_mapping(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> dict[str, list[str]]:
    """Read FIELD=KEY, FIELD=KEY,KEY and FIELD=KEY,FIELD=KEY."""
    mapping: dict[str, list[str]] = {}
    for text in texts:
        field = split_pair(text)[0]
        for part in re.split(r",(?![^\[]*\])", text):
            field, key = split_pair(part) if "=" in part else (field, part)
            mapping.setdefault(field.strip(), []).append(key.strip())
    return mapping


def read_dtypes(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    return dict(split_pair(text) if "=" in text else ("floats", text) for text in texts)


def read_tolerance(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> dict[str, float] | None:
    pairs = [split_pair(text) if "=" in text else ("*", text) for text in texts]
    return {topic: click.FLOAT(seconds, param, ctx) for topic, seconds in pairs} or None


def read_length(ctx: click.Context, param: click.Parameter, text: str | None) -> int | str | None:
    if text is not None and text != "all" and not (text.isdecimal() and int(text)):
        raise click.BadParameter(f"{text!r} is not a positive number of steps, or all.")
    return int(text) if text and text != "all" else text


def read_info(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> dict[str, Any]:
    return {name: as_value(text) for name, text in map(split_pair, texts)}


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE... STORE")
@click.option("--expert", is_flag=True, help="Add the episodes as demonstrations, which are never evicted.")
@click.option(
    "--map",
    "mapping",
    multiple=True,
    metavar="FIELD=KEY",
    callback=read_mapping,
    help="Take a field from this key, from several (observation=x,y), or from columns ('action=pairs[3:5]', "
    "'action=state[elbow,wrist]'). skip=KEY leaves a key out. Repeatable.",
)
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    metavar="[FIELD=]DTYPE",
    callback=read_dtypes,
    help="Cast a field; without FIELD, every float field. Repeatable.",
)
@click.option(
    "--done",
    type=click.Choice(["terminated", "truncated"]),
    help="What an episode's end means, where the file does not tell the two apart.",
)
@click.option(
    "--layout",
    type=click.Choice(["aligned", "late-reward", "late-action-reward", "time-major", "batch-major", "per-agent"]),
    multiple=True,
    metavar="LAYOUT",
    help="The order of the axes: time-major (steps, envs), batch-major (episodes or envs, steps) or per-agent (steps, "
    "agents). Or what a row holds beside its observation: aligned, late-reward or late-action-reward. One of each "
    "may be given.",
)
@click.option(
    "--episode-length",
    metavar="N|all",
    callback=read_length,
    help="Episodes have N steps; or each file is one episode, whatever it looks like.",
)
@click.option("--header/--no-header", default=True, help="Without one, a CSV's columns are called 0, 1, 2, ...")
@click.option("--channels", type=click.Choice(["rgb", "bgr"]), help="The order of the colours inside encoded images.")
@click.option(
    "--info", multiple=True, metavar="KEY=VALUE", callback=read_info, help="Info for every episode. Repeatable."
)
@click.option("--clock", metavar="TOPIC|HZ", help="For ROS bags: the topic whose messages are the steps, or a rate.")
@click.option(
    "--tolerance",
    multiple=True,
    metavar="[TOPIC=]SECONDS",
    callback=read_tolerance,
    help="For ROS bags: how old a value may be before the episode is cut. Repeatable.",
)
@click.option("--allow-pickle", is_flag=True, help="Read the data in pickles. Their code is not run.")
@click.option("--partial", is_flag=True, help="Import what there is of an incomplete download.")
@click.option("--again", is_flag=True, help="Add content even if this store has imported it before.")
@click.option("--dry-run", is_flag=True, help="Read and check everything, and write nothing.")
@compress_option
@codec_option
def command(paths: tuple[str, ...], **options: Any) -> None:
    """Append dataset files or folders to a new or existing STORE.

    Reads .npz, HDF5 (D4RL, robomimic, ManiSkill, ALOHA, d3rlpy), Minari, LeRobot, RLDS, diffusion_policy's Zarr, CSV,
    Parquet, Arrow, JSON, pickles, .pt, TorchRL's dumps, ROS bags, MCAP and other stores. Everything is imported or
    nothing is, and content that STORE has imported before is skipped: a file that has grown adds only its new steps.

    The fields for --map are observation, next_observation, action, reward, terminated, truncated, done, not_done,
    episode_start and episode; any other name makes an extra field.

    \b
    Examples:
      diskreplay import demos.npz walker.zarr --expert
      diskreplay import episodes/ walker.zarr --dtype float32
      diskreplay import hopper-medium.hdf5 hopper.zarr --dry-run
      diskreplay import log.csv maze.zarr --map observation=x,y --map done=over
    """
    *sources, store = paths
    if not sources:
        raise click.UsageError(f"Name the store as well: diskreplay import {printable(store)} STORE")

    from diskreplay.formats.import_data import import_data
    from diskreplay.storage.kinds import backend_class

    with progress_bar("Importing") as progress:
        report = import_data(sources, store, progress=progress, **options)
    print_report(report, store, options["dry_run"])
    if report.steps and not options["dry_run"] and backend_class(store).is_editable:
        print_way_back(store)


def print_report(report: "Imported", store: str, dry_run: bool) -> None:
    ends = [f"{count:,} {end}" for end, count in report.ends.items() if count]
    if report.without_final:
        ends.append(f"{report.without_final:,} without a final observation")
    skipped = list(report.skipped)
    if report.repeats > 3:
        skipped.append(f"{report.repeats:,} already imported in all")
    sections = {
        "Found": report.found,
        "Mapped": report.mapped,
        "Evidence": report.evidence,
        "Assumed": report.assumed,
        "Skipped": skipped,
        "Fields": [f"{name} {spelled}" for name, spelled in report.fields.items()],
        "Ends": [", ".join(ends)] if ends else [],
        "Options": [" ".join(report.options)] if dry_run and report.options else [],
    }
    for title, lines in sections.items():
        for number, line in enumerate(lines):
            click.echo(f"{'' if number else title:9}{printable(line)}")
    files = f" from {report.datasets:,} sources" if report.datasets > 1 else ""
    amount = f"{report.steps:,} steps in {counted(report.episodes, 'episode')}{files}"
    if not report.datasets:
        click.echo(f"Nothing new for {store}.")
    elif dry_run:
        click.echo(f"Would import {amount}. Nothing was written.")
    else:
        click.echo(f"Imported {amount} into {store}.")
