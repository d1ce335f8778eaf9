"""Open a store and serve its page on this machine's loopback address."""

import logging
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlencode

from diskreplay.errors import DiskReplayError, InvalidInput
from diskreplay.formats.new_store import PathLike, takes_settings
from diskreplay.optional import require
from diskreplay.store.store import Store, open

HOST = "127.0.0.1"
_THREADS = 8
"""More than the six connections that a browser opens, so that a slow request holds up no other."""


def serve(
    path: PathLike, announce: Callable[[str], None], *, edit: bool = False, at: str | None = None, port: int = 0
) -> None:
    """Serve the viewer until Ctrl-C.

    Args:
        path: A store's path or URL.
        announce: Called with the page's link once the server listens.
        edit: Whether the page may change the store.
        at: A tag to show, in place of the store as it is.
        port: The port to listen on. 0 takes any free one.

    Raises:
        InvalidInput: The port is taken, or the store cannot be edited.
        MissingDependency: The extra `viewer` is not installed.
    """
    for module in ("flask", "PIL"):
        require(module, "viewer")
    waitress = require("waitress", "viewer")
    from diskreplay.tools.viewer.app import make_app

    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request has to wait
    token = secrets.token_urlsafe(24)
    with _open(path, edit, at) as store, _listen(port) as listener:
        app = make_app(store, token, editable=edit, location=path)
        server = waitress.create_server(
            app,
            sockets=[listener],
            threads=_THREADS,
            max_request_body_size=1 << 20,
            asyncore_use_poll=True,  # `select` fails on descriptors from 1,024 up, which a large store's chunks reach
        )
        query = {"token": token} if at is None else {"token": token, "at": at}
        announce(f"http://{HOST}:{listener.getsockname()[1]}/?{urlencode(query)}")
        if at is None:
            threading.Thread(target=_read_index, args=[store], daemon=True).start()
        server.run()


def _read_index(store: Store) -> None:
    """Do this while the browser starts. If it fails, the page's own request will too, and will say why."""
    with suppress(DiskReplayError):
        store.episodes["id"]


def _open(path: PathLike, edit: bool, at: str | None) -> Store:
    """Open the store as it is now. The page opens a tag by its address, so here that is only checked."""
    if at is not None:
        open(path, "a" if edit else "r", at=at).close()
    if edit and "://" in str(path):
        raise InvalidInput("a store at a URL can only be read. Leave out --edit, or fetch it first: diskreplay copy")
    store = open(path)  # which, unlike mode "a", makes no store where the path is mistyped
    if not edit:
        return store
    store.close()
    if not takes_settings(path):
        raise InvalidInput(f"{path} is an HDF5 store, which cannot be edited. Make a Zarr one: diskreplay convert")
    return open(path, "a")


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise InvalidInput(f"port {port} cannot be used: {error.strerror}. Choose another with --port.") from error
