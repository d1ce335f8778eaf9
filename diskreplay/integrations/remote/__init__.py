"""Copy stores to and from object storage. Reading one where it is, is `open(URL)`.

`places` reads and writes files on either side, and `hidden` finds what a source should not give away. `lineage`
decides whether a target may be overwritten, with the help of `ancestry`. There is a module for each sort of copy: a
Zarr store, an HDF5 store, and one rank's share.
"""

import operator
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diskreplay.errors import InvalidInput, StorageError
from diskreplay.formats.new_store import check_name
from diskreplay.integrations.remote.copy_hdf5 import copy_file
from diskreplay.integrations.remote.copy_shard import copy_share
from diskreplay.integrations.remote.copy_zarr import copy_folder
from diskreplay.integrations.remote.hidden import hidden_in, hidden_steps, kept_for_undo, revealing_tags
from diskreplay.integrations.remote.hub_repository import HubRepository
from diskreplay.integrations.remote.places import Local, Place, Remote
from diskreplay.progress import Progress, silent
from diskreplay.storage import disk
from diskreplay.storage.hdf5.commit import Hdf5Commit
from diskreplay.storage.kinds import backend_class, latest_commit
from diskreplay.storage.manifest import Manifest
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.remote.hub import HubPath
from diskreplay.storage.url import Address, is_url, local_path
from diskreplay.storage.zarr.commit import ZarrCommit
from diskreplay.text import first_few

__all__ = ["Copied", "copy"]

_ATTEMPTS = 10
_COPIERS: dict[type[StoredCommit], Callable[[Any, Place, Progress], None]] = {
    ZarrCommit: copy_folder,
    Hdf5Commit: copy_file,
}
"""How a whole store of each kind is copied."""


@dataclass(frozen=True)
class Copied:
    """What a copy did.

    Attributes:
        target: Its path, or its URL with no credentials.
        steps: How many the target has now, less any that are deleted or trimmed away.
        bytes: How many were read and written at the target if that is a URL, and otherwise read from the source.
    """

    target: str
    steps: int
    bytes: int


def copy(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    shard: tuple[int, int] | None = None,
    with_hidden: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Copied:
    """Make `target` a copy of the last commit of `source`, or bring an earlier copy up to it.

    The source may be written meanwhile. The target shows one whole commit or the next, even if this is interrupted.
    Of a Zarr store only what the target lacks is sent, so another call also resumes. An HDF5 store that has changed is
    sent whole.

    A Zarr update sends new chunks and the last chunk of each array that grew or, to a disk, just the new rows. It also
    sends what edits wrote, and the parts that `compact` rewrote. Open episodes show as cut until the next update.
    Checksums are copied, for `verify` to check. Plain `zarr` can read an upload, except during an update. A local
    ring's disk space can double during the copy.

    At a URL a Zarr copy holds a lease, so another machine can take over a stopped one after ten minutes. A copy to a
    Hub repository is one commit. A killed upload of a large HDF5 store leaves multipart fragments, which a lifecycle
    rule on the bucket removes.

    Shares are disjoint, about equal in episodes, and have new ids. Pulling one again resumes, or appends what the
    source has gained; the later steps of an episode that was open arrive as another episode. A Zarr share evicts by
    itself, at the source's `capacity`.

    Args:
        source: A path or a URL.
        target: The same.
        shard: (rank, world). Pull only the episodes whose id modulo `world` is `rank`, into a local store of any kind.
        with_hidden: Also copy what edits have deleted, trimmed, dropped or replaced, as for a backup. Without this, a
            source that has any, if only under a tag or for `undo`, is refused, unless it is being downloaded. A share
            never has any, and has no tags.
        storage_options: Settings for the URL's service, as in {"endpoint_url": ..., "profile": ...}.
        progress: Called with the work done so far, and its total.

    Returns:
        What the target holds, and how much was sent.

    Raises:
        AlreadyExists: The target holds something else, or steps or edits that the source lacks.
        InvalidInput: The source holds hidden data. `compact` removes it.
        NotFound: No store is at `source`, or the target's bucket does not exist.
        StorageError: A disk or a service refused, or something else is writing the target.

    Example:
        ```python
        dr.copy("walker.zarr", "s3://bucket/walker.zarr")
        ```
    """
    share = None if shard is None else _as_share(shard)
    origin = _place_of(source, storage_options)
    destination = _place_of(target, storage_options)
    _check_names(origin, destination, whole=share is None)

    is_download = isinstance(origin, Remote) and isinstance(destination, Local)

    def send(commit: StoredCommit) -> int:
        """Return how many steps the target then shows."""
        if share and isinstance(destination, Local):
            copy_share(origin, commit, destination, *share, progress)
            return _visible_steps(latest_commit(destination))
        if not (with_hidden or is_download):
            _refuse_hidden(commit)
        steps = _visible_steps(commit)
        with destination.changing():
            _COPIERS[type(commit)](commit, destination, progress)
        return steps

    local_side = destination if isinstance(destination, Local) else origin
    with disk.blaming(Path(local_side.name)):
        steps = _with_latest_commit(origin, send)
    counted_side = destination if isinstance(destination, Remote) else origin
    return Copied(destination.name, steps, counted_side.bytes_moved)


def _place_of(name: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Place:
    if name == "":
        raise InvalidInput("a store's name is empty. Give a path or a URL.")
    if not is_url(name):
        return Local(local_path(name))
    address = Address(str(name), options)
    has_commits = address.scheme == "hf" and HubPath.parse(address.url).kind != "bucket"
    return HubRepository(address) if has_commits else Remote(address)


def _with_latest_commit(place: Place, job: Callable[[StoredCommit], int]) -> int:
    """Run `job` on the latest commit. If steps of it are evicted before they are read, run it on a later one."""
    commit = latest_commit(place)
    for _ in range(_ATTEMPTS):
        try:
            with place.pinning(commit.evictable()):
                return job(commit)
        except StorageError:
            earlier = commit.manifest
            commit = latest_commit(place)
            nothing_was_evicted = _first_rows(commit.manifest).items() >= _first_rows(earlier).items()
            if nothing_was_evicted:
                raise
    raise StorageError(f"{place} evicts steps faster than they can be read. Pause its writers, then run it again.")


def _first_rows(manifest: Manifest) -> dict[int, int]:
    return {group.number: group.start["steps"] for group in manifest.groups()}


def _visible_steps(commit: StoredCommit) -> int:
    return sum(part.visible for part in commit.manifest.parts.values()) - hidden_steps(commit)


def _refuse_hidden(commit: StoredCommit) -> None:
    hidden = hidden_in(commit) + kept_for_undo(commit)
    tags = revealing_tags(commit)
    if tags:
        hidden.append(f"data that has been removed or replaced, under the tags {first_few(list(map(repr, tags)))}")
    if not hidden:
        return
    store = shlex.quote(commit.source.name) if isinstance(commit.source, Local) else "STORE"
    commands = [f"diskreplay tag {store} {shlex.quote(tag)} --delete" for tag in tags[:10]]
    remedy = "close its writers and run" if isinstance(commit.source, Local) else "download the store, and first run"
    remedy += ": " + " && ".join([*commands, f"diskreplay compact {store}"])
    raise InvalidInput(
        f"{commit.source} still holds {', '.join(hidden)}. Whoever has the copy could read them, so nothing was "
        f"copied. To remove them for good, {remedy}\n"
        "For a backup that keeps them, give --with-hidden, or with_hidden=True in Python."
    )


def _as_share(shard: Any) -> tuple[int, int]:
    try:
        rank, world = map(operator.index, shard)
    except (TypeError, ValueError):
        raise InvalidInput(f"shard is {shard!r}. Give two whole numbers, (rank, world).") from None
    if not 0 <= rank < world < 1 << 62:
        raise InvalidInput(f"there is no rank {rank} in a world of {world}. Ranks count from 0 to world - 1.")
    return rank, world


def _check_names(source: Place, target: Place, whole: bool) -> None:
    if f"{target.real_name}/".startswith(f"{source.real_name}/"):
        raise InvalidInput(f"{target} is the source, or lies inside it. Choose a target outside {source}.")
    check_name(target.name, target.path if isinstance(target, Local) else None)
    if target.name.startswith(("http://", "https://")):
        raise InvalidInput(f"{target} is a web address, which can only be read. Copy to the folder that it serves.")
    if target.name.startswith(("ftp://", "sftp://", "ssh://")):
        raise InvalidInput(
            f"{target} is on a service that shows half-written files, so an interrupted copy could damage it. "
            "Copy to a folder on a disk, and send that with a tool such as rsync."
        )
    if isinstance(source, Remote) and isinstance(target, Remote):
        _check_one_service(source, target)
    if not whole and isinstance(target, Remote):
        raise InvalidInput(f"a share is pulled to a disk, and {target} is a URL. Give a path, then copy that.")
    if whole and backend_class(source.name) is not backend_class(target.name):
        raise InvalidInput(
            f"one of {source} and {target} names an HDF5 store (.h5 or .hdf5) and the other a Zarr store. "
            "Give the target a name of the same kind, or change the kind with `diskreplay convert`."
        )


def _check_one_service(source: Remote, target: Remote) -> None:
    if source.service_options and source.address.scheme != target.address.scheme:
        raise InvalidInput(
            f"storage_options would go to the services of both {source} and {target}, and one would get the other's "
            "credentials. Set up each by its environment variables, or copy by way of a disk."
        )
