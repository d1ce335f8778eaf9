"""The services that fsspec has a package for."""

import asyncio
import errno
from collections.abc import Mapping
from functools import partial
from typing import Any

from diskreplay.errors import InvalidInput, MissingDependency
from diskreplay.optional import require
from diskreplay.storage.remote.clients import Client, Link, Refused, Reply
from diskreplay.storage.remote.http_range import get_range
from diskreplay.storage.remote.network import network
from diskreplay.storage.url import Address

_VERSION_FACTS = ("generation", "etag", "ETag", "LastModified", "mtime", "created")
"""What the packages for GCS, Azure, S3 and others call them."""


class FsspecClient(Client):
    """A file's link is a call to the service's package."""

    def __init__(self, address: Address, options: Mapping[str, Any]):
        super().__init__()
        options = {**options, "use_listings_cache": False}
        self._fs, self._root = filesystem(address, options, loop=network().loop)

    async def link_to(self, file: str, is_renewal: bool) -> Link:
        return partial(self._read, self._key(file))

    async def _read(self, key: str, start: int, stop: int | None) -> Reply:
        try:
            content = await self._call("cat_file", key, start=start, end=stop)
        except FileNotFoundError:
            raise
        except Exception as error:
            if _is_refusal(error):
                raise Refused(str(error)) from None
            is_past_the_end = getattr(error, "errno", None) == errno.EINVAL or getattr(error, "code", None) == 416
            if not is_past_the_end:
                raise
            content = b""
        if stop is None:
            return Reply(content, start + len(content))
        is_short = len(content) < stop - start
        return Reply(content, await self._call("size", key) if is_short else None)

    async def version_of(self, file: str) -> object:
        facts = await self._call("info", self._key(file))
        return [facts[name] for name in _VERSION_FACTS if name in facts] or None

    async def total_size(self) -> int | None:
        entries = await self._call("find", self._root, detail=True)
        return sum(entry["size"] for entry in entries.values())

    def _key(self, file: str) -> str:
        return f"{self._root}/{file}" if file else self._root

    async def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        if self._fs.async_impl:  # fsspec's documented name for a coroutine has a leading underscore
            return await getattr(self._fs, f"_{method}")(*arguments, **keywords)
        return await asyncio.to_thread(getattr(self._fs, method), *arguments, **keywords)


class S3Client(FsspecClient):
    """A file's link is a URL that s3fs signs, since botocore spends milliseconds on a request.

    Signed URLs do not work everywhere: not with a private certificate authority, or a bucket whose requester pays.
    """

    def __init__(self, address: Address, options: Mapping[str, Any]):
        config = {"signature_version": "s3v4", "retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
        super().__init__(address, {**options, "config_kwargs": config | dict(options.get("config_kwargs", {}))})
        self._fs.retries = 1  # the caller tries again
        self._aiohttp = require("aiohttp", "remote")
        self._yarl = require("yarl", "remote")
        self._has_own_proxy = "proxies" in options.get("config_kwargs", {})
        self._takes_signed_urls: bool | None = None

    async def link_to(self, file: str, is_renewal: bool) -> Link:
        through_s3fs = await super().link_to(file, is_renewal)
        if not self._has_own_proxy and (self._takes_signed_urls is None or is_renewal):
            await through_s3fs(0, 1)  # s3fs so learns the bucket's region, which a signature names
            try:
                await (await self._signed_link(file))(0, 1)
                self._takes_signed_urls = True
            except (Refused, self._aiohttp.ClientConnectorError):
                self._takes_signed_urls = False
        return await self._signed_link(file) if self._takes_signed_urls else through_s3fs

    async def _signed_link(self, file: str) -> Link:
        try:
            return partial(get_range, self._yarl.URL(await self._call("url", self._key(file)), encoded=True))
        except Exception as error:
            raise Refused(str(error)) from None


def filesystem(address: Address, options: Mapping[str, Any], loop: Any = None) -> tuple[Any, str]:
    """Return the fsspec file system for an address, and the store's path in it."""
    fsspec = require("fsspec", "remote")
    # gcsfs's default class also opens a gRPC channel, which crashes in a forked child.
    plain_gcs = require("gcsfs.core", "gcs").GCSFileSystem if address.scheme in ("gs", "gcs") else None
    try:
        if loop and (plain_gcs or fsspec.get_filesystem_class(address.scheme)).async_impl:
            options = {**options, "loop": loop}
        if plain_gcs:
            fs, root = plain_gcs(**options), address.url.partition("://")[2]
        else:
            fs, root = fsspec.url_to_fs(address.full_url, **options)
    except ImportError as error:
        raise MissingDependency(f"{address.url} needs another package: {error}") from error
    except (ValueError, TypeError) as error:
        cause = address.scrubbed(error)
        raise InvalidInput(f"{address.url}: {cause}. Give a path, or a URL such as s3://bucket/walker.zarr.") from None
    if not root.rstrip("/"):
        raise InvalidInput(f"{address.url} names no bucket. Give a URL such as s3://bucket/walker.zarr.")
    return fs, root.rstrip("/")


def _is_refusal(error: Exception) -> bool:
    """Each service's package has errors of its own, with no common base."""
    if isinstance(error, PermissionError | TypeError) or getattr(error, "code", None) in (400, 401, 403):
        return True
    return "Credentials" in type(error).__name__ or str(error).startswith("Forbidden")
