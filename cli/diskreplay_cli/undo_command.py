"""diskreplay undo."""

import click

from diskreplay_cli.common import open_to_edit, spell_entry


@click.command("undo")
@click.argument("store")
def command(store: str) -> None:
    """Take back the latest edit or import.

    Run it again for the one before, as far back as the last compact. Steps that were added since stay, and others may
    record meanwhile. `diskreplay history` shows what comes next.

    \b
    Examples:
      diskreplay undo robot.zarr
    """
    with open_to_edit(store) as opened:
        click.echo(f"Took back {spell_entry(opened.undo())}")
