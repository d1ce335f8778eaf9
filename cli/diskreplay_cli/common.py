"""Options and output that several commands share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

compress_option = click.option(
    "--compress/--no-compress", default=None, help="Compress each image losslessly (Zarr stores only)."
)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Give a `Progress` callback that draws on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
