"""diskreplay compact."""

from pathlib import Path

import click

from diskreplay.text import counted
from diskreplay_cli.common import open_to_edit, spell_command
from diskreplay_cli.terminal import printable, progress_bar


@click.command("compact")
@click.argument("store")
def command(store: str) -> None:
    """Return the space of deleted and trimmed steps and of dropped fields.

    It also folds together the small runs of a slow recording, and the small parts of many writers. Earlier edits can
    no longer be undone. Ids and tags stay, and JPEG and video keep their bytes. Others may sample meanwhile; what a
    writer is still recording into is left for later. The parts that change are written before the old ones go, so the
    disk needs room for both.

    \b
    Examples:
      diskreplay compact robot.zarr
    """
    import humanize

    from diskreplay.tools.describe import size_on_disk

    with open_to_edit(store) as opened, progress_bar("Compacting") as progress:
        before = size_on_disk(Path(store))
        deleted = len(opened.deleted["id"])
        tags = opened.compact(progress=progress)
        left = len(opened.deleted["id"])
    sizes = " to ".join(humanize.naturalsize(size) for size in (before, size_on_disk(Path(store))))
    click.echo(f"Compacted {printable(store)} from {sizes}, and removed {counted(deleted - left, 'deleted episode')}.")
    click.echo("That cannot be undone, and nor can the edits before it.")
    for tag in tags:
        command = spell_command("tag", store, tag, "--delete")
        click.echo(f"Note: the tag {printable(tag)} holds the rest. To free it, compact again after: {command}")
    if left:
        click.echo(f"Note: {counted(left, 'deleted episode')} must wait until another writer has closed the store.")
