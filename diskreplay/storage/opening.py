"""The back end for a store that is to be read, wherever it is."""

import os
from collections.abc import Mapping
from typing import Any

from diskreplay.storage.backend import Backend
from diskreplay.storage.kinds import backend_for
from diskreplay.storage.url import Address, is_url


def backend_to_read(
    path: str | os.PathLike[str], cache: Any = None, cache_size: Any = None, options: Mapping[str, Any] | None = None
) -> Backend:
    """Like `backend_for`, for a URL too. A local store needs none of the settings, so one script serves both."""
    if not is_url(path):
        return backend_for(path)
    from diskreplay.storage.remote import backend  # here, so that a program with local stores does not load asyncio

    return backend.RemoteStore(Address(str(path), options), backend.CacheSettings.checked(cache, cache_size))
