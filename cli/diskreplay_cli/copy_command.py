"""diskreplay copy."""

import re

import click

from diskreplay_cli.terminal import printable, progress_bar


def rank_and_world(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]+)/([0-9]+)", text)):
        raise click.BadParameter(f"{text!r} is not of the form RANK/WORLD, as in 0/8.")
    return int(match[1]), int(match[2])


@click.command("copy")
@click.argument("source")
@click.argument("target")
@click.option(
    "--shard", metavar="RANK/WORLD", callback=rank_and_world, help="Pull only this rank's episodes. Ranks count from 0."
)
@click.option("--with-hidden", is_flag=True, help="Also copy what was deleted, trimmed, dropped or replaced: a backup.")
def command(source: str, target: str, shard: tuple[int, int] | None, with_hidden: bool) -> None:
    """Copy a store to or from object storage.

    SOURCE and TARGET are each a path or a URL. SOURCE may be written meanwhile. Run it again to resume, or to bring
    TARGET up to date: of a Zarr store only the changes are sent, and a changed HDF5 store is sent whole. A TARGET
    that holds anything else is never overwritten.

    Edits only hide data. A SOURCE that has hidden data is refused until `diskreplay compact` has removed it, unless
    this is a download.

    For s3://, credentials come from the usual AWS variables and files. AWS_ENDPOINT_URL names another service.

    \b
    Examples:
      diskreplay copy walker.zarr s3://bucket/walker.zarr
      diskreplay copy s3://bucket/walker.zarr walker.zarr
      diskreplay copy s3://bucket/walker.zarr mine.zarr --shard 3/8
    """
    from humanize import naturalsize

    import diskreplay as dr

    with progress_bar("Copying") as progress:
        copied = dr.copy(source, target, shard=shard, with_hidden=with_hidden, progress=progress)
    click.echo(f"{printable(copied.target)} has {copied.steps:,} steps. Transferred {naturalsize(copied.bytes)}.")
