"""diskreplay resample."""

import re
from typing import Any

import click

from diskreplay_cli.common import (
    at_option,
    at_tag,
    codec_option,
    compress_option,
    dtype_option,
    out_option,
    print_written,
)
from diskreplay_cli.filter_options import filter_options, with_filters
from diskreplay_cli.terminal import progress_bar


def read_sizes(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> Any:
    """Read one HxW, or a repeated FIELD=HxW."""
    sizes = {}
    for text in texts:
        match = re.fullmatch(r"(?:(.+)=)?([0-9]{1,9})x([0-9]{1,9})", text)
        if not match:
            raise click.BadParameter(f"{text!r} is not a height and a width, such as 224x224.")
        sizes[match[1]] = int(match[2]), int(match[3])
    if None in sizes and len(texts) > 1:
        raise click.BadParameter("give one size for all images, or name the field of each.")
    return sizes.get(None, sizes) or None


@click.command("resample")
@click.argument("store")
@out_option
@filter_options
@click.option(
    "--validation", type=(float, str), metavar="SHARE PATH", help="Put a random share of episodes in a second store."
)
@click.option("--every", type=int, default=1, metavar="K", help="Keep every K-th step, summing the rewards between.")
@click.option(
    "--actions",
    type=click.Choice(["first", "sum", "mean"]),
    help="Of those K actions keep the first (for targets), the sum (for deltas) or the mean (for velocities).",
)
@click.option(
    "--keep-field",
    "keep_fields",
    multiple=True,
    metavar="FIELD",
    help="Keep only these fields. Observation and action stay whole unless a part of them is named. Repeatable.",
)
@click.option("--drop-field", "drop_fields", multiple=True, metavar="FIELD", help="Leave out a field. Repeatable.")
@dtype_option
@click.option(
    "--image-size",
    multiple=True,
    metavar="[FIELD=]HxW",
    callback=read_sizes,
    help="Resize every image, or one field's, to this height and width. Repeatable.",
)
@click.option("--depth-unit", type=click.Choice(["mm", "m"]), help="Convert every depth image to this unit.")
@click.option("--mark-expert", is_flag=True, help="Write the chosen episodes as expert.")
@compress_option
@codec_option
@at_option
def command(store: str, at: str | None, out: str, **options: Any) -> None:
    """Write chosen episodes, steps and fields to a new store.

    The options combine, and apply in the order listed. A SHARE is a number from 0 to 1. Random choices keep expert and
    online episodes in the proportion they had. `diskreplay info --episodes` lists positions, ids and info.

    Episodes keep their order, ends and info, and get new ids. OUT is compressed if STORE is. It must not exist yet,
    and appears whole or not at all. The store of --validation appears just before it: if the command is killed between
    the two, run it again.

    \b
    Examples:
      diskreplay resample all.zarr -o best.zarr --top 0.1 --mark-expert
      diskreplay resample all.zarr -o train.zarr --validation 0.1 val.zarr
      diskreplay resample all.zarr -o lift.zarr --where task=lift --count 50
      diskreplay resample all.zarr -o even.zarr --balance task
      diskreplay resample all.zarr -o small.zarr --every 4 --dtype action=float32
      diskreplay resample robot.zarr -o small.zarr --image-size 224x224 --codec jpeg
    """
    import diskreplay as dr

    with progress_bar("Resampling") as progress:
        results = dr.resample(at_tag(store, at), out, progress=progress, **with_filters(options))
    for written in results:
        print_written(written)
