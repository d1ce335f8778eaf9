"""The one thread of a process that waits for the network, and its pool of connections."""

import asyncio
import atexit
import os
import resource
import selectors
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from diskreplay.optional import require

T = TypeVar("T")

MOST_REQUESTS = 128
"""Under way at once. At 20 ms each that is about the 5,000 a second which S3 and GCS allow to begin with."""


class Network:
    def __init__(self) -> None:
        # Not epoll: a forked child would share its state, and could take the parent's sockets out of it.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_connections = 2 * MOST_REQUESTS if allowed < 0 else max(1, min(2 * MOST_REQUESTS, allowed // 4))
        self.turns = asyncio.Semaphore(min(MOST_REQUESTS, self._most_connections))
        self._sessions: set[Any] = set()
        self._idle_sessions: dict[Any, object] = {}
        """The host of each, from the one that was used longest ago."""
        self._pid = os.getpid()
        threading.Thread(target=self.loop.run_forever, name="diskreplay network", daemon=True).start()
        atexit.register(self._close)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    @asynccontextmanager
    async def session(self, host: object) -> AsyncIterator[Any]:
        """Lend an aiohttp session that has one connection, to this host. Call this on the network's thread.

        One session for all would keep every idle connection to every host, and use up the process's descriptors.
        """
        idle = self._idle_sessions
        session = next((each for each in reversed(idle) if idle[each] == host), None) or _new_session()
        idle.pop(session, None)
        self._sessions.add(session)
        try:
            while idle and len(self._sessions) > self._most_connections:
                oldest = next(iter(idle))
                del idle[oldest]
                self._sessions.remove(oldest)
                await oldest.close()
            yield session
        finally:
            idle[session] = host

    def _close(self) -> None:
        async def close() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.gather(*(session.close() for session in self._sessions))

        if self._pid == os.getpid():
            with suppress(Exception):
                self.start(close()).result(timeout=5)


def _new_session() -> Any:
    aiohttp = require("aiohttp", "remote")
    return aiohttp.ClientSession(
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        requote_redirect_url=False,  # a signature covers its link's exact spelling
        read_bufsize=1 << 20,
    )


_networks: dict[int, Network] = {}
"""By process id. A forked child keeps its parent's, unused, so that nothing in it is ever closed there."""


def network() -> Network:
    pid = os.getpid()
    return _networks.get(pid) or _networks.setdefault(pid, Network())
