"""How a byte range is fetched: a service gives a link for each file, once, and all its ranges come by that link.

Services differ only in how they give a link. All of this runs on the network's thread.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from diskreplay.errors import InvalidInput


class Reply(NamedTuple):
    content: bytes
    size: int | None
    """Of the whole file, if the service said."""
    version: object = None
    """Something that changes when the file is replaced, if the service gave any."""


class Refused(Exception):
    """The service said no, and would say so again."""


class Failed(Exception):
    """A request went wrong, and another may not. Any error but `Refused` and `FileNotFoundError` counts as such."""

    def __init__(self, cause: str, wait: float = 0):
        super().__init__(cause)
        self.wait = wait
        """The seconds that the service asked us to wait."""


Link = Callable[[int, int | None], Awaitable[Reply]]
"""Makes one request for a file's bytes from a start to a stop, or with no stop for all of them."""


@dataclass
class _Entry:
    link: Link | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while the link is looked up, so that requests which come meanwhile share it."""


class Client(ABC):
    def __init__(self) -> None:
        self._entries: defaultdict[str, _Entry] = defaultdict(_Entry)
        self._versions: dict[str, object] = {}

    @abstractmethod
    async def link_to(self, file: str, is_renewal: bool) -> Link:
        """Look up a file's link. `is_renewal` says that its last one was refused."""

    async def request(self, file: str, start: int, stop: int | None, is_renewal: bool = False) -> Reply:
        """Ask for some bytes of a file. The caller checks that enough have come."""
        entry = self._entries[file]
        async with entry.lock:
            is_new = entry.link is None
            link = entry.link = entry.link or await self.link_to(file, is_renewal)
        try:
            return await link(start, stop)
        except (Refused, FileNotFoundError) as error:
            if entry.link is link:
                entry.link = None
            if is_renewal or (is_new and isinstance(error, FileNotFoundError)):
                raise
        return await self.request(file, start, stop, is_renewal=True)  # links expire

    async def request_latest(self, file: str, start: int, stop: int | None) -> Reply:
        """Like `request`, for a manifest.

        A link may lead to one version of its file. So this takes a new one, and drops all others if it has changed.
        """
        self._entries.pop(file, None)
        reply = await self.request(file, start, stop)
        if reply.version is None or reply.version != self._versions.get(file):
            self._entries = defaultdict(_Entry, {file: self._entries[file]})
        self._versions[file] = reply.version
        return reply

    async def version_of(self, file: str) -> object:
        """`Reply.version`, where that takes a request of its own."""
        return None

    async def total_size(self) -> int | None:
        """The bytes in all the store's files, if they can be listed."""
        return None


def check_options(options: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name in options.keys() - known:
        allowed = ", ".join(known)
        raise InvalidInput(f"storage_options has {name!r}. For this URL give only {allowed}, timeout and attempts.")
