"""diskreplay export."""

from pathlib import Path
from typing import Any

import click

from diskreplay.text import counted
from diskreplay_cli.common import at_option
from diskreplay_cli.filter_options import filter_options, with_filters
from diskreplay_cli.terminal import print_notes, printable, progress_bar


@click.command("export")
@click.argument("store")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--format", "format_", metavar="FORMAT", help="One of the listed formats. By default, by OUT's suffix.")
@filter_options
@click.option("--episode", type=int, metavar="N", help="Export only the N-th of the episodes that are left, from 0.")
@click.option("--camera", metavar="FIELD", help="The images that an mp4 shows.")
@click.option("--fps", type=float, help="The frame rate of lerobot and mp4. By default the store's.")
@click.option("--link", is_flag=True, help="For lerobot: write only metadata that points at STORE, to train from it.")
@click.option("--force", is_flag=True, help="Replace OUT if it is a file or an earlier export.")
@at_option
def command(store: str, at: str | None, out: Path, format_: str | None, **options: Any) -> None:
    """Write STORE in a layout that other programs read.

    OUT appears whole or not at all, and holds the steps that STORE had when the export began. Notes say what the
    format cannot hold or spells differently. Importing an export again gives back all that the store held, except
    from lerobot and mp4.

    \b
    Formats:
      npz               state, action, reward, next_state, done (default for .npz)
      npz-d4rl          observations, actions, rewards, terminals, timeouts
      npz-episodes      a folder with one .npz an episode
      d4rl              D4RL's HDF5 file
      minari            a Minari dataset folder, with lossless images
      robomimic         robomimic's HDF5 file
      diffusion-policy  diffusion_policy's Zarr folder (default for .zarr)
      parquet           a table with one row a step (default for .parquet)
      lerobot           a LeRobot v3 dataset folder
      lerobot-v2        a LeRobot v2.1 dataset folder, as openpi and GR00T read
      mp4               a video of one episode (default for .mp4)

    \b
    Examples:
      diskreplay export walker.zarr walker.npz
      diskreplay export walker.zarr good.npz --where success=true --min-length 20
      diskreplay export walker.zarr demos.hdf5 --format robomimic --segment expert
      diskreplay export walker.zarr ~/.minari/datasets/walker-v0 --format minari
      diskreplay export robot.zarr take.mp4 --episode 3
    """
    import diskreplay as dr

    with dr.open(store, at=at) as source, progress_bar(f"Exporting {source.path.name}") as progress:
        done = dr.export(source, out, format=format_, progress=progress, **with_filters(options))
    amount = f"{counted(done.steps, 'step')} in {counted(done.episodes, 'episode')}"
    click.echo(f"Wrote {amount} to {printable(str(out))} ({done.format}).")
    click.echo(f"Arrays: {', '.join(map(printable, done.arrays))}")
    print_notes(done.notes)
