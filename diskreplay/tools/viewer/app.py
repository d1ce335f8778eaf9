"""The viewer's requests, and who may make them."""

import json
import math
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from diskreplay.errors import DiskReplayError
from diskreplay.formats.new_store import PathLike
from diskreplay.store.meaning import Meaning
from diskreplay.store.store import Store, open
from diskreplay.tools.viewer import history_text, player
from diskreplay.tools.viewer.editing import Editor, outcomes
from diskreplay.tools.viewer.episode_steps import EpisodeSteps, Gone, Outdated
from diskreplay.tools.viewer.films import Scale
from diskreplay.tools.viewer.listing import Listing
from diskreplay.tools.viewer.plots import plots
from diskreplay.tools.viewer.table_columns import rounded_returns
from diskreplay.tools.viewer.watcher import Watcher

T = TypeVar("T")

MAX_REQUEST_BYTES = 64 << 10
DELETED_LISTED = 200
_EPISODE = f"/api/episodes/<int(max={2**63 - 1}):episode>"
_STEPS = f"<int(max={2**40}):start>/<int(max={2**40}):stop>"
_LARGEST_EXACT = 2**53
"""JavaScript rounds integers above this."""
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
"""Any port will do, since an SSH tunnel may use another than the server's."""
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def make_app(store: Store, token: str, *, editable: bool, location: PathLike | None = None) -> Flask:
    """Return the WSGI application that shows `store` to whoever has `token`.

    Tags are opened from `location`, which unlike the store's path may hold a URL's credentials.
    """
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.before_request(lambda: _check_caller(token))
    app.after_request(_add_headers)
    app.register_error_handler(HTTPException, lambda error: _text(error.description, error.code))
    app.register_error_handler(DiskReplayError, lambda error: _text(str(error), 400))
    app.register_error_handler(Outdated, lambda error: _text(str(error), 409))
    app.register_error_handler(Gone, lambda error: _text(str(error), 410))
    watchers: dict[str | None, Watcher] = {None: Watcher(store)}
    editor = Editor(store)

    def watcher() -> Watcher:
        """That of the store, or of the tag in the address. A page opens its tag anew, since a name can be reused."""
        tag = request.args.get("at")
        if tag is not None and (tag not in watchers or request.endpoint == "about"):
            watchers[tag] = Watcher(open(location or store.path, at=tag))
        return watchers[tag]

    def may_edit() -> bool:
        return editable and "at" not in request.args

    def steps_of(episode: int) -> EpisodeSteps:
        return EpisodeSteps(watcher().store, episode, request.args.get("version"))

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/api/store")
    def about() -> Response:
        shown = watcher().store
        facts = {"name": shown.path.name, "fps": Meaning(shown.attrs, shown.fields).fps, "ring": bool(shown.capacity)}
        return _json(facts | {"editable": may_edit(), "tag": request.args.get("at")})

    @app.get("/api/episodes")
    def episodes() -> Response:
        with watcher().table(_listing()) as table:
            return _json(table.page(request.args.get("offset", 0, int), request.args.get("around", type=int)))

    @app.get("/api/summary")
    def summary() -> Response:
        with watcher().table(_listing()) as table:
            return _json(table.summary())

    @app.get("/api/neighbour")
    def neighbour() -> Response:
        """The way on is from a cursor or, if the page has none yet, from the episode `id`."""
        given = request.args
        with watcher().table(_listing()) as table:
            cursor = given.get("cursor") or table.cursor(_given("id", _as_int, -1))
            found = table.neighbour(cursor, "backwards" in given, _given("also", lambda ids: [*map(_as_int, ids)], []))
            return _json(None if found is None else {"id": found, "cursor": table.cursor(found)})

    @app.get("/api/flags")
    def flags() -> Response:
        findings, count = watcher().check()
        checked = findings.read if findings.watched is None else min(findings.read, findings.watched)
        return _json({"count": len(findings.flags), "sample": checked if checked < count else None})

    @app.get("/api/deleted")
    def deleted() -> Response:
        columns = store.deleted.columns(name for name in ("id", "length", "return", "task") if name in store.deleted)
        latest = {name: column[::-1][:DELETED_LISTED] for name, column in columns.items()}
        return _json({"total": len(columns["id"]), "columns": latest | {"return": rounded_returns(latest["return"])}})

    @app.get("/api/history")
    def entries_and_tags() -> Response:
        return _json(history_text.listed(store))

    @app.get("/api/undo")
    def next_undo() -> Response:
        store.refresh()
        return _json(history_text.next_undo(store))

    @app.get(_EPISODE)
    def one_episode(episode: int) -> Response:
        facts = player.describe(watcher().store, episode)
        with watcher().table(Listing()) as table:
            return _json(facts | {"position": table.position(episode)})

    @app.get(f"{_EPISODE}/cursor")
    def cursor(episode: int) -> Response:
        with watcher().table(replace(_listing(), query="")) as table:
            return _json(table.cursor(episode))

    @app.get(f"{_EPISODE}/fields")
    def fields(episode: int) -> Response:
        return _json(player.fields(steps_of(episode)))

    @app.get(f"{_EPISODE}/flags")
    def episode_flags(episode: int) -> Response:
        return _json(player.flags(watcher().store, episode, watcher().flags.get(episode, ())))

    @app.get(f"{_EPISODE}/clip/{_STEPS}")
    def clip(episode: int, start: int, stop: int) -> Response:
        scales: list[Scale] = _given(
            "scales", lambda given: [Scale(kind, float(a), float(b)) for kind, a, b in given], []
        )
        values, pictures = player.clip(steps_of(episode), start, stop, _firsts(), scales)
        return _form([(_json(values).get_data(), "application/json"), *pictures])

    @app.get(f"{_EPISODE}/plots/{_STEPS}")
    def episode_plots(episode: int, start: int, stop: int) -> Response:
        return _json(plots(steps_of(episode), start, stop, _firsts()))

    @app.get(f"{_EPISODE}/outcomes/{_STEPS}")
    def episode_outcomes(episode: int, start: int, stop: int) -> Response:
        return _json(outcomes(steps_of(episode), start, stop))

    @app.post("/api/edits")
    def edit() -> Response:
        if not may_edit():
            abort(403, "This viewer only reads. Start it with --edit, and open no tag, to change the store.")
        return _json(editor.apply(request.get_json()))

    return app


def _listing() -> Listing:
    given = request.args
    return Listing(given.get("q", ""), given.get("sort", "position"), "descending" in given)


def _firsts() -> dict[str, int]:
    return _given("firsts", lambda firsts: {name: _as_int(first) for name, first in dict(firsts).items()}, {})


def _given(name: str, convert: Callable[[Any], T], default: T) -> T:
    """Return a part of the query that is spelled as JSON."""
    try:
        return convert(json.loads(request.args[name])) if name in request.args else default
    except (ValueError, TypeError, OverflowError):
        abort(400, f"{name} cannot be that. Reload the page.")


def _as_int(value: Any) -> int:
    return int(np.int64(value))


def _check_caller(token: str) -> None:
    """Refuse other users of the machine, and other sites in the user's browser.

    The token goes in each address, and not in a cookie, which a browser would send to every other port too.
    """
    host = request.headers.get("Host", "")
    if not _LOOPBACK.fullmatch(host):
        abort(403, "The viewer answers only at 127.0.0.1 and localhost. From another machine, use an SSH tunnel.")
    if request.headers.get("Origin") not in (None, f"http://{host}"):
        abort(403, "The viewer answers only its own page.")
    is_public = request.endpoint == "static"  # the page's code, which holds nothing of the store
    if not is_public and not secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
        abort(403, "The token is missing or out of date. Open the link that `diskreplay view` printed.")


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response


def _text(message: str, status: int) -> Response:
    return Response(message.encode(errors="backslashreplace"), status, mimetype="text/plain")


def _form(parts: list[tuple[bytes, str]]) -> Response:
    """Send several files, with their media types, as the one kind of answer that a browser can take apart."""
    boundary = secrets.token_hex()
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="part"; filename="part"\r\nContent-Type: '
    body = [f"{head}{media_type}\r\n\r\n".encode() + content + b"\r\n" for content, media_type in parts]
    return Response([*body, f"--{boundary}--\r\n".encode()], content_type=f"multipart/form-data; boundary={boundary}")


def _json(value: Any) -> Response:
    return Response(json.dumps(_plain(value), separators=(",", ":")), mimetype="application/json")


def _plain(value: Any) -> Any:
    """Turn NumPy values into Python ones, and numbers that would not survive JSON into text, such as "nan"."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isfinite(value).all():
        return value.astype(np.float64).tolist()
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(np.float64).tolist() if value.dtype.kind == "f" else value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT:
        return str(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return value
