"""diskreplay revert."""

import click

from diskreplay.text import counted
from diskreplay_cli.common import open_to_edit, print_way_back
from diskreplay_cli.terminal import printable


@click.command("revert")
@click.argument("store")
@click.argument("name")
def command(store: str, name: str) -> None:
    """Make a whole store what it was at a tag.

    Later steps and edits go from view, and `diskreplay undo` brings them back until the next compact. It is refused
    while something records to the store. To read a tag and change nothing, give --at to the command that reads.

    \b
    Examples:
      diskreplay revert robot.zarr paper-v1
    """
    with open_to_edit(store) as opened:
        before = len(opened)
        opened.revert(name)
        click.echo(f"Reverted to {printable(name)}: from {before:,} to {counted(len(opened), 'step')}.")
    print_way_back(store)
