"""Which kind of store a path names, and so which back end reads it."""

import os
from pathlib import Path

from diskreplay.errors import CorruptStore, InvalidInput, NotFound
from diskreplay.storage import disk
from diskreplay.storage.backend import Backend
from diskreplay.storage.hdf5.backend import Hdf5File
from diskreplay.storage.manifest import NewerFormat
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.url import is_url, local_path
from diskreplay.storage.zarr.backend import ZarrFolder

_BY_SUFFIX: dict[str, type[Backend]] = {".h5": Hdf5File, ".hdf5": Hdf5File}


def backend_class(path: str | os.PathLike[str]) -> type[Backend]:
    """The back end for a path, or for the last part of a URL. Its class attributes say what such a store can do."""
    return _BY_SUFFIX.get(Path(path).suffix.lower(), ZarrFolder)


def backend_for(path: str | os.PathLike[str]) -> Backend:
    """Make the back end for a path, touching no file. The path is made absolute, so a later `chdir` does no harm."""
    if is_url(path):
        raise InvalidInput(
            f"{path} is a URL, and this needs a store on a disk. Fetch it first: diskreplay copy URL STORE"
        )
    absolute = local_path(path)
    return backend_class(absolute)(absolute)


def is_store(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is one of our stores, even if it is damaged or too new to open."""
    try:
        backend_for(path).read()
    except (CorruptStore, NewerFormat):
        return True
    except InvalidInput:
        return False
    except OSError as error:
        if error.errno in disk.OUT_OF_RESOURCES:
            raise
        return False
    return True


def find_commit(source: ByteSource) -> StoredCommit | None:
    """Return the latest commit of a store of any kind, which is strict, or None if there is no manifest."""
    return backend_class(source.name).find_commit(source)


def latest_commit(source: ByteSource) -> StoredCommit:
    """Like `find_commit`, but raise `NotFound` if there is none."""
    commit = find_commit(source)
    if commit is not None:
        return commit
    if backend_class(source.name).is_unfinished_copy(source):
        raise NotFound(f"{source} is an unfinished copy. Wait for it, or run the command that began it again.")
    raise NotFound(f"{source}: no store is there. Check the name.")
