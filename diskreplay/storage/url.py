"""The URL of a store, and the settings that go with it, kept apart from the credentials among them."""

import os
import secrets
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.text import without_credentials

_PUBLIC_OPTIONS = {
    *("timeout", "attempts", "anon", "endpoint", "endpoint_url", "profile", "project", "region_name"),
    *("requester_pays", "use_ssl", "verify", "account_name", "s3", "addressing_style", "signature_version"),
    *("client_kwargs", "config_kwargs"),
}
"""Storage options that are known to hold no secret, at any depth. All others are treated as if they did."""
_PUBLIC_TOKENS = (False, "anon", "google_default", "cloud", "cache")
"""Values of the option `token` that only say where to look for one."""

_addresses: "weakref.WeakValueDictionary[str, Address]" = weakref.WeakValueDictionary()


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path and not path.startswith(("file://", "local://"))


def local_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path for something that is not `is_url`."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidType(f"a store's path is a string or a Path, not {type(path).__name__}.")
    if isinstance(path, Path) and len(path.parts) > 1 and path.parts[0].endswith(":"):
        shown = os.fspath(path).replace(":/", "://", 1)
        raise InvalidInput(f"{shown} looks like a URL that Path has shortened. Give the URL as a string.")
    return Path(os.fspath(path).removeprefix("file://").removeprefix("local://")).expanduser().absolute()


class Url(str):
    """A store's URL with no credentials in it. It stands in for the `Path` of a local store."""

    @property
    def name(self) -> str:
        return PurePosixPath(self).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self).suffix

    def resolve(self) -> "Url":
        return self


class Address:
    """All that it takes to reach a store.

    A pickle of it has no credentials. It gets them back in the process that made it, and in that one's children.

    Attributes:
        url: For people to read.
        full_url: As it was given, with any user, password and query.
        options: The user's `storage_options`.
    """

    def __init__(self, url: str, options: Mapping[str, Any] | None = None):
        if not isinstance(options, Mapping | None):
            raise InvalidType(f"storage_options is a {type(options).__name__}. Give a dict.")
        self.full_url = str(url)
        self.url = Url(without_credentials(url).rstrip("/"))
        self.scheme = self.url.partition(":")[0].lower()
        self.options = dict(options or {})
        self._name = secrets.token_hex(16)
        _addresses[self._name] = self

    def __repr__(self) -> str:
        return f"<Address of {self.url}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:
            # These bytes go down a pipe to a child that is being started, as `multiprocessing` sends its own key.
            return Address, (self.full_url, self.options)
        return _find_address, (self._name, str(self.url), _public(self.options))

    def scrubbed(self, text: object) -> str:
        """A library's message, less whatever it quotes of the credentials."""
        text = without_credentials(text)
        password = self.full_url.partition("://")[2].rpartition("@")[0].rpartition(":")[2]
        query = self.full_url.partition("?")[2]
        is_password = password not in self.url  # and not the path before the @ of a revision
        spellings = (password, unquote(password)) if is_password else ()
        for secret in (*spellings, query, unquote(query), *_secrets(self.options)):
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return text


def _find_address(name: str, url: str, options: dict[str, Any]) -> Address:
    """Unpickle an address. Pickles name this function."""
    return _addresses.get(name) or Address(url, options)


def _public(options: Mapping[str, Any]) -> dict[str, Any]:
    public: dict[str, Any] = {}
    for name, value in options.items():
        if name in _PUBLIC_OPTIONS and isinstance(value, Mapping):
            public[name] = _public(value)
        elif name in _PUBLIC_OPTIONS or (name == "token" and value in _PUBLIC_TOKENS):
            public[name] = without_credentials(value) if isinstance(value, str) else value
    return public


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and not _public({name: value}):
            yield value
            yield value.rpartition(" ")[2]  # as in "Bearer TOKEN"
