"""diskreplay history."""

import json

import click

from diskreplay_cli.common import spell_entry
from diskreplay_cli.terminal import printable


@click.command("history")
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print what `Store.history` returns.")
def command(store: str, as_json: bool) -> None:
    """List a store's imports and edits, oldest first, and its tags.

    STORE is a path or a URL. Times are in UTC.

    \b
    Examples:
      diskreplay history robot.zarr
    """
    import diskreplay as dr

    with dr.open(store, cache_size=0) as opened:
        entries = opened.history()
        tags = opened.tags
    if as_json:
        click.echo(json.dumps(entries, indent=2))
        return
    for entry in entries:
        time = entry["time"][:19].replace("T", " ") if entry["time"] else "earlier"
        state = "undone" if entry["undone"] else "undoable" if entry["undoable"] else "final"
        click.echo(f"{entry['number']:>5}  {time:<19}  {state:<8}  {spell_entry(entry)}")
    if not entries:
        click.echo("It has had no import or edit.")
    if tags:
        click.echo(f"Tags: {printable(', '.join(tags))}")
