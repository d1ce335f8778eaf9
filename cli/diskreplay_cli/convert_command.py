"""diskreplay convert."""

from typing import Any

import click

from diskreplay_cli.common import at_option, at_tag, codec_option, compress_option, print_written
from diskreplay_cli.terminal import progress_bar


@click.command("convert")
@click.argument("store")
@click.argument("out")
@compress_option
@codec_option
@at_option
def command(store: str, at: str | None, out: str, **options: Any) -> None:
    """Rewrite a store as Zarr or HDF5, or with other codecs.

    OUT is an HDF5 store if it ends in .h5 or .hdf5, and otherwise a Zarr store, compressed if STORE is. It must not
    exist yet, and appears whole or not at all. For other programs' formats, see `diskreplay export`.

    Values, episode ends, expert marks, info and attributes stay as they are, unless --codec names a lossy codec.
    Ids are new. A capacity carries over to a Zarr store; HDF5 has none.

    \b
    Examples:
      diskreplay convert pong.zarr pong.h5
      diskreplay convert pong.h5 small.zarr --compress
      diskreplay convert small.zarr raw.zarr --no-compress
      diskreplay convert robot.zarr video.zarr --codec h264 --codec observation/depth=zstd
    """
    import diskreplay as dr

    with progress_bar("Converting") as progress:
        written = dr.convert(at_tag(store, at), out, progress=progress, **options)
    print_written(written)
