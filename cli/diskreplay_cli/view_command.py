"""diskreplay view."""

import threading
import webbrowser
from contextlib import ExitStack

import click

from diskreplay.text import without_credentials
from diskreplay_cli.common import at_option
from diskreplay_cli.terminal import printable


@click.command("view")
@click.argument("store")
@click.option("--edit", is_flag=True, help="Let the page label, trim and delete episodes. Each edit is saved at once.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Listen on this port, not on any free one."
)
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@at_option
def command(store: str, at: str | None, edit: bool, port: int, no_browser: bool) -> None:
    """Watch and label episodes in a browser.

    It serves a page with a table of episodes to search and sort, and a player for their cameras, plots and text. STORE
    is a path or a URL, and may be recorded meanwhile. Press ? on the page for its keys, and Ctrl-C here to stop.

    Only this machine can connect, and only with the link that is printed. To watch from another machine, give --port
    and forward it: ssh -L 8000:127.0.0.1:8000 HOST

    \b
    Examples:
      diskreplay view robot.zarr
      diskreplay view robot.zarr --edit
      diskreplay view robot.zarr --port 8000 --no-browser
    """
    from diskreplay.tools.viewer.redirect import private_redirect
    from diskreplay.tools.viewer.server import serve

    def announce(link: str) -> None:
        click.echo(
            f"{'Editing' if edit else 'Showing'} {printable(without_credentials(store))} until Ctrl-C, at:\n{link}"
        )
        if not no_browser:
            address = cleanup.enter_context(private_redirect(link))
            # Some browsers return only once they are closed.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    with ExitStack() as cleanup:
        serve(store, announce, edit=edit, at=at, port=port)
