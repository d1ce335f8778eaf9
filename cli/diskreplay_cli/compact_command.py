"""diskreplay compact."""

from pathlib import Path

import click

from diskreplay.text import counted
from diskreplay_cli.terminal import printable, progress_bar


@click.command("compact")
@click.argument("store")
def command(store: str) -> None:
    """Return the space of deleted and trimmed steps and of dropped fields.

    It also folds together the small runs of a slow recording, and the small parts of many writers. Deleted episodes can
    no longer be restored. Ids stay, and JPEG and video keep their bytes. Others may sample meanwhile; what a writer is
    still recording into is left for later. The parts that change are written before the old ones go, so the disk needs
    room for both.

    \b
    Examples:
      diskreplay compact robot.zarr
    """
    import humanize

    import diskreplay as dr

    dr.open(store).close()  # mode "a" would make a store where a name is mistyped
    before = bytes_on_disk(Path(store))
    with dr.open(store, "a") as opened, progress_bar("Compacting") as progress:
        deleted = len(opened.deleted["id"])
        opened.compact(progress=progress)
        left = len(opened.deleted["id"])
    sizes = " to ".join(humanize.naturalsize(size) for size in (before, bytes_on_disk(Path(store))))
    click.echo(f"Compacted {printable(store)} from {sizes}, and removed {counted(deleted - left, 'deleted episode')}.")
    if left:
        click.echo(f"Note: {counted(left, 'deleted episode')} must wait until another writer has closed the store.")


def bytes_on_disk(folder: Path) -> int:
    """Chunks are sparse until they are filled, so this counts blocks."""
    total = 0
    for path in folder.rglob("*"):
        try:
            total += path.stat().st_blocks * 512
        except FileNotFoundError:  # another writer has evicted it
            continue
    return total
