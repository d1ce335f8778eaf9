"""diskreplay export"""

from pathlib import Path

import click

from diskreplay_cli.common import progress_bar


@click.command("export")
@click.argument("store", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--format", "format_", metavar="FORMAT", help="One of the formats above.")
@click.option("--segment", type=click.Choice(["expert", "online"]), help="Export only this segment.")
@click.option("--force", is_flag=True, help="Replace OUT if it is a file or an earlier export.")
def command(store: Path, out: Path, format_: str | None, segment: str | None, force: bool) -> None:
    """Write STORE in a layout that other programs read.

    Importing an export again gives back all that the store held.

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

    \b
    Examples:
      diskreplay export walker.zarr walker.npz
      diskreplay export walker.zarr demos.hdf5 --format robomimic --segment expert
      diskreplay export walker.zarr ~/.minari/datasets/walker-v0 --format minari
    """
    import diskreplay as dr
    from diskreplay.formats.writers.job import count

    with dr.open(store) as source, progress_bar(f"Exporting {store.name}") as progress:
        view = getattr(source, segment) if segment else source
        done = dr.export(view, out, format=format_, force=force, progress=progress)
    click.echo(f"Wrote {count(done.steps, 'step')} in {count(done.episodes, 'episode')} to {out} ({done.format}).")
    click.echo(f"Arrays: {', '.join(done.arrays)}")
    for note in done.notes:
        click.echo(f"Note: {note}")
