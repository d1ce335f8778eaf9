"""diskreplay report."""

import click

from diskreplay_cli.common import at_option, at_tag
from diskreplay_cli.terminal import print_notes, printable


@click.command("report")
@click.argument("store")
@click.option(
    "-o", "--out", default="report.html", show_default=True, metavar="PAGE", help="The page to write or replace."
)
@at_option
def command(store: str, at: str | None, out: str) -> None:
    """Write one HTML page of charts and warnings.

    It shows returns, lengths, each dimension's range, and a few episodes with their images. The page needs no other
    file or network.

    It warns of NaNs, infinities and constant dimensions, and flags episodes that start or end idle, have a frozen
    camera, are unusually long or short, or are duplicates. The warnings are also printed, and leave the exit status 0.

    Of a large store it reads a sample, and the page says how much. STORE may be recorded meanwhile.

    \b
    Examples:
      diskreplay report walker.zarr -o walker.html
    """
    import diskreplay as dr

    print_notes(dr.report(at_tag(store, at), out), "Warning")
    click.echo(f"Wrote {printable(out)}.")
