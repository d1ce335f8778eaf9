"""diskreplay merge."""

from typing import Any

import click

from diskreplay_cli.common import codec_option, compress_option, dtype_option, out_option, print_written
from diskreplay_cli.terminal import progress_bar


@click.command("merge")
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@out_option
@click.option("--expert", multiple=True, metavar="SOURCE", help="An input whose episodes become expert. Repeatable.")
@dtype_option
@compress_option
@codec_option
def command(sources: tuple[str, ...], out: str, **options: Any) -> None:
    """Join stores and dataset files into a new store.

    Each SOURCE is a store, or a file or folder that `diskreplay import` reads with no options. OUT must not exist yet,
    and appears whole or not at all. It has new ids and no capacity, and is compressed if a source is. Expert marks,
    episode info and attributes are kept. Named elements of vectors are put in the first source's order, and other
    names, units or frame rates are refused.

    Observations, actions and the reward must have the same keys and shapes everywhere. Other fields read as zeros, or
    as empty text, where they are absent. A field takes the widest of its floats or of its integers, and needs --dtype
    if it has both. All conflicts are listed before anything is written.

    Large Zarr stores on one file system are joined by linking their chunks, and can still be appended to or deleted
    afterwards.

    \b
    Examples:
      diskreplay merge monday.zarr tuesday.zarr -o week.zarr
      diskreplay merge online.zarr --expert demos.npz -o all.zarr
      diskreplay merge a.zarr b.h5 -o all.zarr --dtype observation=float32
    """
    import diskreplay as dr

    with progress_bar("Merging") as progress:
        written = dr.merge(sources, out, progress=progress, **options)
    print_written(written)
