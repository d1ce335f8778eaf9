"""The files behind a URL, with no cache. A request that goes wrong is made again, and in the end raises."""

import asyncio
import logging
import os
import random
from collections.abc import Mapping
from numbers import Real
from typing import Any

from diskreplay.errors import InvalidInput, StorageError
from diskreplay.storage.messages import damaged
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.remote.clients import Client, Failed, Refused, Reply
from diskreplay.storage.remote.fsspec_client import FsspecClient, S3Client
from diskreplay.storage.remote.http_client import HttpClient
from diskreplay.storage.remote.hub import hub_client
from diskreplay.storage.remote.network import network
from diskreplay.storage.url import Address

TIMEOUT = 15.0
ATTEMPTS = 8
FIRST_PAUSE = 0.1
"""The seconds before the second attempt. Each pause is twice as long as the one before."""
_LONGEST_PAUSE = 30
_LONGEST_WAIT_ASKED = 300
"""The Hugging Face Hub counts requests over five minutes."""
_BYTES_FOR_TIMEOUT = 1 << 20
"""A request may take `timeout` seconds, and as long again for every so many bytes."""
_ATTEMPTS_AT_SHORT_FILE = 3
ADVICE = "Check the credentials, the endpoint and the network, then try again."
_OWN_OPTIONS = ("timeout", "attempts")
"""The storage options that are not passed on to a client."""

_log = logging.getLogger("diskreplay")


class UrlSource(ByteSource):
    """Any thread may use it, and so may a forked child."""

    def __init__(self, address: Address):
        super().__init__(address.url)
        self.address = address
        self.bytes_fetched = 0
        self._timeout = _positive(address, "timeout", TIMEOUT)
        self._attempts = max(1, int(_positive(address, "attempts", ATTEMPTS)))
        self.client_options = {name: value for name, value in address.options.items() if name not in _OWN_OPTIONS}
        self._clients: dict[int, Client] = {}
        self._given_up: str | None = None
        """Why the last request to use up its attempts failed."""
        self._times_given_up = 0
        self.connect()

    def connect(self) -> Client:
        """Return this process's client. Call it before `request`, off the network's thread, which it may need."""
        pid = os.getpid()
        if pid not in self._clients:
            self._clients[pid] = _client_for(self.address, self.client_options)
        return self._clients[pid]

    def fetch(self, file: str, start: int, stop: int | None) -> bytes:
        self.connect()
        return network().start(self.request(file, start, stop)).result().content

    def get(self, file: str, stop: int | None = None) -> bytes | None:
        self.connect()
        try:
            return network().start(self.request(file, 0, stop, latest=True)).result().content
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    async def version_of(self, file: str) -> object:
        """Something that changes when a manifest's file is replaced, if the service gives any."""
        return (await self.request(file, 0, 1, latest=True, with_version=True)).version

    def total_size(self) -> int | None:
        """The bytes in all the files. None if the service cannot list them, or we may not."""
        listing = asyncio.wait_for(self.connect().total_size(), self._timeout * self._attempts)
        try:
            return network().start(listing).result()
        except Exception:  # each service's package has errors of its own
            return None

    async def read_exactly(self, file: str, start: int, stop: int) -> Reply:
        """Like `request`, for bytes that a manifest says are there. Raise `CorruptStore` if they are not."""
        try:
            reply = await self.request(file, start, stop)
        except FileNotFoundError:
            raise damaged(self.spell(file), "is missing") from None
        if len(reply.content) != stop - start:
            raise damaged(self.spell(file), "is short")
        return reply

    async def request(
        self, file: str, start: int, stop: int | None, latest: bool = False, with_version: bool = False
    ) -> Reply:
        """Return what the file has of these bytes.

        Args:
            latest: It is a file that is replaced, such as a manifest.
            with_version: Ask for its version if the reply gives none.

        Raises:
            FileNotFoundError: There is no such file.
            StorageError: The service refused, or every attempt failed.
        """
        times_given_up = self._times_given_up
        for attempt in range(1, self._attempts + 1):
            async with network().turns:
                if self._times_given_up != times_given_up:  # else a long queue would fail one turn at a time
                    break
                try:
                    reply = await self._attempt(file, start, stop, latest, attempt)
                    if with_version and reply.version is None:
                        version = await asyncio.wait_for(self.connect().version_of(file), self._timeout)
                        return reply._replace(version=version)
                    return reply
                except FileNotFoundError:
                    raise FileNotFoundError(self.spell(file)) from None
                except Refused as error:
                    raise self._error(file, self.address.scrubbed(error)) from None
                except Exception as error:
                    cause = self.address.scrubbed(error) or type(error).__name__
                    pause = max(
                        _pause_after(attempt), min(error.wait, _LONGEST_WAIT_ASKED) if isinstance(error, Failed) else 0
                    )
            if attempt == self._attempts:
                self._given_up = f"{cause.rstrip('.')}, after {attempt} attempts"
                self._times_given_up += 1
            else:
                level = logging.WARNING if pause > _LONGEST_PAUSE else logging.INFO
                _log.log(level, "%s: %s. Trying again in %.1f s.", self.spell(file), cause, pause)
                await asyncio.sleep(pause)
        raise self._error(file, str(self._given_up))

    async def _attempt(self, file: str, start: int, stop: int | None, latest: bool, attempt: int) -> Reply:
        request = self.connect().request_latest if latest else self.connect().request
        seconds = self._timeout * (1 + ((stop or start) - start) / _BYTES_FOR_TIMEOUT)
        try:
            reply = await asyncio.wait_for(request(file, start, stop), seconds)
        except asyncio.TimeoutError:
            raise Failed(f"timed out after {seconds:.3g} s") from None
        self.bytes_fetched += len(reply.content)
        if len(reply.content) == stop - start if stop is not None else reply.content:
            return reply
        ends_here = reply.size is not None and len(reply.content) == max(reply.size - start, 0)
        is_too_long = stop is not None and len(reply.content) > stop - start
        # A broken reply can look just like a short file, so that is believed only when it has come several times.
        if ends_here and not is_too_long and attempt >= min(_ATTEMPTS_AT_SHORT_FILE, self._attempts):
            return reply
        raise Failed(f"a reply had {len(reply.content):,} bytes, which is not what was asked for")

    def _error(self, file: str, cause: str) -> StorageError:
        return StorageError(f"{self.spell(file)}: {cause.rstrip('.')}. {ADVICE}")


def _client_for(address: Address, options: Mapping[str, Any]) -> Client:
    if address.scheme in ("http", "https"):
        return HttpClient(address.full_url, options)
    if address.scheme == "hf":
        return hub_client(address.url, options)
    return (S3Client if address.scheme in ("s3", "s3a") else FsspecClient)(address, options)


def _pause_after(attempt: int) -> float:
    """It varies, so that workers do not all come back at once, and draws nothing from the program's own generator."""
    return min(FIRST_PAUSE * 2 ** min(attempt - 1, 30), _LONGEST_PAUSE) * random.SystemRandom().uniform(0.5, 1.5)


def _positive(address: Address, name: str, default: float) -> float:
    value = address.options.get(name, default)
    if not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise InvalidInput(f"storage_options has {name}={value!r}. Give a positive number.")
    return float(value)
