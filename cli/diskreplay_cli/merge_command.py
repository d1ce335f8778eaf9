"""diskreplay merge."""

from typing import Any

import click

from diskreplay_cli.common import compress_option, dtype_option, print_written, progress_bar


@click.command("merge")
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@click.option("-o", "--out", required=True, metavar="OUT", help="The new store.")
@click.option("--expert", multiple=True, metavar="SOURCE", help="An input whose episodes become expert. Repeatable.")
@dtype_option
@compress_option
def command(sources: tuple[str, ...], out: str, **options: Any) -> None:
    """Join stores and dataset files into a new store.

    Expert marks, episode info and attributes are kept. Large Zarr stores on one file system are joined by linking
    their chunks, and can still be appended to or deleted afterwards.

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
