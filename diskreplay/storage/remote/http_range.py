"""One HTTP request for a byte range, and the checks on its reply."""

import re
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from diskreplay.storage.remote.clients import Failed, Refused, Reply
from diskreplay.storage.remote.network import network

_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept-Encoding": "identity", "Cache-Control": "no-cache"}
"""Ranges of a compressed reply would count compressed bytes, and a proxy's old copy of a chunk would lack rows."""
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)")


class Redirected(Refused):
    """The answer to a request that was not to follow redirects."""

    def __init__(self, location: str):
        super().__init__("the server redirects the request")
        self.location = location


async def get_range(url: Any, start: int, stop: int | None, **options: Any) -> Reply:
    """The `options` are aiohttp's."""
    if stop is not None:
        options["headers"] = {**options.get("headers", {}), "Range": f"bytes={start}-{stop - 1}"}
    async with get(url, **options) as response:
        said = response.headers
        stated = _CONTENT_RANGE.fullmatch(said.get("Content-Range", ""))
        size = int(stated[2]) if stated and stated[2] else None
        if response.status == 416:
            return Reply(b"", start if size is None else size)
        if said.get("Content-Encoding", "identity") != "identity":
            raise Refused("the server compresses its replies, and so cannot give byte ranges")
        if response.status == 206 and not (stated and stated[1] and int(stated[1]) == start):
            raise Failed("the server sent other bytes than were asked for")
        if response.status == 200 and stop is not None:
            if response.content_length is None or response.content_length > stop:
                raise Refused("the server does not answer range requests")
            if start:
                raise Failed("the server sent other bytes than were asked for")
        content = await response.read()
        if response.status == 200:
            size = len(content)
        version = said.get("ETag"), said.get("Last-Modified"), size
        return Reply(content, size, version if any(version[:2]) else None)


@asynccontextmanager
async def get(url: Any, headers: Mapping[str, str] | None = None, **options: Any) -> AsyncIterator[Any]:
    """Give a response whose body is still to be read. Raise for a status that says it has none of the file."""
    options.setdefault("proxy", _proxy_for(url.scheme, url.host))
    async with (
        network().session(url.origin()) as session,
        session.get(url, headers={**_HEADERS, **(headers or {})}, **options) as response,
    ):
        if response.status in _REDIRECTS and "Location" in response.headers:
            await response.content.read(1 << 16)  # a connection is used again only if the body was read
            raise Redirected(response.headers["Location"])
        _check_status(response)
        yield response


def _check_status(response: Any) -> None:
    if response.status in (200, 206, 416):
        return
    cause = f"the server answered {response.status} {response.reason}"
    if response.status in (404, 410):
        raise FileNotFoundError(cause)
    if response.status not in _PASSING_STATUSES and response.status != 204:
        raise Refused(cause)
    # The Hugging Face Hub gives the seconds until its limit is reset as "t=55" in a header of its own.
    wait = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
    if wait is None and response.status == 429:
        wait = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    raise Failed(cause, int(wait[1]) if wait else 0)


@lru_cache(256)
def _proxy_for(scheme: str, host: str) -> str | None:
    """What the environment says. aiohttp would look it up again, in another thread, for every request."""
    proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
    return proxy if proxy is None or urlsplit(proxy).netloc else f"http://{proxy}"
