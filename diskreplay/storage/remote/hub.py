"""The Hugging Face Hub. It serves files over plain HTTP; its own file system spends a limited call on every range."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from diskreplay.errors import InvalidInput
from diskreplay.optional import require
from diskreplay.storage.remote.clients import check_options
from diskreplay.storage.remote.http_client import HttpClient

_KINDS = ("model", "dataset", "space", "kernel", "bucket")
_URL = re.compile(
    rf"hf://(?:(?P<kind>{'|'.join(_KINDS)})s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


class HubPath(NamedTuple):
    kind: str
    """The repository's type, such as "dataset", or "bucket"."""
    repository: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        parts = _URL.fullmatch(url)
        if parts is None or parts["repository"].startswith(tuple(f"{kind}s/" for kind in _KINDS)):
            raise InvalidInput(f"{url} names no repository. Give a URL such as hf://datasets/user/name/robot.zarr.")
        if parts["kind"] == "bucket" and parts["revision"]:
            raise InvalidInput(f"{url} names a revision, and buckets have none. Leave out the @ and its name.")
        revision = unquote(parts["revision"] or "main")
        return cls(parts["kind"] or "model", parts["repository"], revision, parts["path"] or "")


def hub_client(url: str, options: Mapping[str, Any]) -> HttpClient:
    check_options(options, ("token", "endpoint"))
    kind, repository, revision, path = HubPath.parse(url)
    hub = require("huggingface_hub", "hub")
    endpoint = options.get("endpoint") or require("huggingface_hub.constants", "hub").ENDPOINT
    names = [
        endpoint.rstrip("/"),
        "" if kind == "model" else f"{kind}s",
        f"{repository}/resolve",
        "" if kind == "bucket" else quote(revision, safe=""),
        quote(path),
    ]
    token = options.get("token")
    return HttpClient("/".join(filter(None, names)), {}, hub.get_token if token in (None, True) else lambda: token)
