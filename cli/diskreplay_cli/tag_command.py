"""diskreplay tag."""

import click

from diskreplay_cli.common import open_to_edit, spell_command
from diskreplay_cli.terminal import printable


@click.command("tag")
@click.argument("store")
@click.argument("name")
@click.option("--delete", is_flag=True, help="Remove the tag for good, and free what only it holds.")
def command(store: str, name: str, delete: bool) -> None:
    """Keep a store as it is now, under a name.

    No step is copied. The tag outlasts edits, eviction and compact, and goes along with a copy. Commands that read a
    store take it as --at NAME.

    \b
    Examples:
      diskreplay tag robot.zarr paper-v1
      diskreplay tag robot.zarr paper-v1 --delete
    """
    import diskreplay as dr

    with open_to_edit(store) as opened:
        if delete:
            opened.untag(name)
            click.echo(f"Removed the tag {printable(name)}. That cannot be undone.")
            return
        opened.tag(name)
    with dr.open(store, at=name) as tagged:
        click.echo(f"Tagged {len(tagged):,} steps as {printable(name)}, with the fingerprint {tagged.fingerprint()}.")
    click.echo(f"To take it back: {spell_command('tag', store, name, '--delete')}")
