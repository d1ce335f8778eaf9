"""diskreplay report."""

import click

from diskreplay_cli.common import printable


@click.command("report")
@click.argument("store")
@click.option("-o", "--out", default="report.html", show_default=True, metavar="PAGE", help="The page to write.")
def command(store: str, out: str) -> None:
    """Write one HTML page of charts and warnings.

    It shows returns, lengths, each dimension's range, a few episodes and their images, and warns of NaNs, constant
    dimensions and duplicate episodes. Of a large store it reads a sample. The page needs no other file or network.

    \b
    Examples:
      diskreplay report walker.zarr -o walker.html
    """
    import diskreplay as dr

    for warning in dr.report(store, out):
        click.echo(f"Warning: {printable(warning)}")
    click.echo(f"Wrote {out}.")
