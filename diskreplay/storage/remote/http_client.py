"""A web server that answers range requests, or that redirects to one which does."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from diskreplay.optional import require
from diskreplay.storage.remote.clients import Client, Link, Refused, Reply, check_options
from diskreplay.storage.remote.http_range import Redirected, get, get_range

_CONNECTION_OPTIONS = ("ssl", "proxy")
_MOST_REDIRECTS = 10


class HttpClient(Client):
    """Credentials go to the URL's own host, and to no other."""

    def __init__(self, url: str, options: Mapping[str, Any], find_token: Callable[[], str | None] | None = None):
        """`find_token` is called for each request to that host, since tokens expire."""
        super().__init__()
        options = {**options.get("client_kwargs", {}), **options}  # fsspec's name for those of the session
        options = {name: value for name, value in options.items() if name not in ("client_kwargs", "trust_env")}
        check_options(options, ("headers", "auth", "cookies", "params", *_CONNECTION_OPTIONS))
        self._yarl = require("yarl", "remote")
        base, _, self._query = url.partition("?")
        self._base = base.rstrip("/")
        self._home = self._yarl.URL(self._base)
        self._params = options.pop("params", None)
        self._options = options
        self._find_token = find_token
        self._redirects = False
        """Whether the server has been seen to. Until then, a file's own URL is taken for its link."""

    async def link_to(self, file: str, is_renewal: bool) -> Link:
        url = await self._follow_redirects(file) if self._redirects else self._url_of(file)
        return partial(self._get_range, url)

    def _url_of(self, file: str) -> Any:
        url = self._yarl.URL(f"{self._base}/{file}") if file else self._home
        query = "&".join(filter(None, [self._query, url.with_query(self._params).raw_query_string]))
        return self._yarl.URL(f"{url}?{query}", encoded=True) if query else url  # a signature covers its exact spelling

    async def _follow_redirects(self, file: str) -> Any:
        """Return the first URL that answers or is on another host. No range is named: a link may be signed for it."""
        url = self._url_of(file)
        for _ in range(_MOST_REDIRECTS):
            try:
                async with get(url, **await self._options_for(url)):
                    return url
            except Redirected as redirect:
                url = url.join(self._yarl.URL(redirect.location, encoded=True))
            if url.origin() != self._home.origin():
                return url
            url = url.with_user(self._home.user).with_password(self._home.password)
        raise Refused("the server redirects the request in a circle")

    async def _get_range(self, url: Any, start: int, stop: int | None) -> Reply:
        try:
            return await get_range(url, start, stop, **await self._options_for(url))
        except Redirected:
            self._redirects = True
            raise

    async def _options_for(self, url: Any) -> dict[str, Any]:
        if url.origin() != self._home.origin():
            return {name: self._options[name] for name in _CONNECTION_OPTIONS if name in self._options}
        token = await asyncio.to_thread(self._find_token) if self._find_token else None
        authorization = {"headers": {"Authorization": f"Bearer {token}"}} if token else {}
        return {**self._options, **authorization, "allow_redirects": False}
