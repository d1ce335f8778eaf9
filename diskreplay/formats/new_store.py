"""Make new stores that appear whole or not at all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from diskreplay.errors import AlreadyExists, InvalidInput
from diskreplay.storage.atomic import published
from diskreplay.storage.atomic import staged as staged
from diskreplay.storage.kinds import backend_for, is_store
from diskreplay.store.store import Store, open

PathLike = str | os.PathLike[str]
_FOREIGN_SUFFIXES = (".npz", ".npy", ".csv", ".parquet", ".zip")


def check_target(out: PathLike) -> None:
    """Refuse a path at which a new store must not be made."""
    _refuse_url(out)
    path = Path(out).expanduser()
    if os.path.lexists(path):
        raise AlreadyExists(f"{out} already exists and is not overwritten. Choose another name, or remove it first.")
    check_name(str(out), path)


def check_name(out: str, path: Path | None) -> None:
    """Refuse a name that no store, new or old, may be written to. `path` is where it lies, or None for a URL."""
    if Path(out).suffix.lower() in _FOREIGN_SUFFIXES:
        raise InvalidInput(f"{out} would be a store. Name it .zarr or .h5; `diskreplay export` writes other formats.")
    for folder in path.resolve().parents if path else ():
        if is_store(folder):
            raise InvalidInput(f"{out} would lie inside the store {folder}. Choose a path outside it.")


def takes_settings(out: PathLike) -> bool:
    """Whether a store at `out` could have a capacity and compress its images."""
    _refuse_url(out)
    backend = backend_for(out)
    return backend.evicts and backend.has_codecs


@contextmanager
def new_stores(targets: Sequence[tuple[PathLike, dict[str, Any]]]) -> Iterator[list[Store]]:
    """Give an empty store for each path and its options to `open`. They appear if the block ends without an error."""
    for out, options in targets:
        if not takes_settings(out) and options.get("compress"):
            raise InvalidInput(f"{out} would be an HDF5 store, which cannot compress. Name it .zarr.")
    outs = [Path(out).expanduser() for out, _ in targets]
    with published(outs, check_target, synced=True) as drafts, ExitStack() as stack:
        stores = []
        for draft, (_, options) in zip(drafts, targets, strict=True):
            store = stack.enter_context(open(draft, "a", **options))
            stack.enter_context(store.transaction())
            stores.append(store)
        yield stores


def _refuse_url(out: PathLike) -> None:
    if "://" in str(out):
        raise InvalidInput(f"{out} is a URL. Write a local store, then upload it with `diskreplay copy`.")
