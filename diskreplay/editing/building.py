"""Make new files and stores under temporary names, so that they appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diskreplay.block import Block
from diskreplay.errors import AlreadyExists, InvalidInput
from diskreplay.progress import Progress
from diskreplay.storage.kinds import is_store
from diskreplay.store.store import Store, open
from diskreplay.store.view import View

PathLike = str | os.PathLike[str]
FOREIGN_SUFFIXES = (".npz", ".npy", ".csv", ".parquet", ".zip")


@dataclass(frozen=True)
class Written:
    """What a job put into a new store."""

    path: Path
    steps: int
    episodes: int
    expert_steps: int
    notes: tuple[str, ...] = ()
    """What was assumed, changed or left out on the way."""

    @classmethod
    def of(cls, path: PathLike, notes: Iterable[str]) -> "Written":
        with open(path) as store:
            return cls(Path(path), len(store), store.num_episodes, len(store.expert), tuple(notes))


@dataclass
class Meter:
    """Counts the steps of a job for its `Progress` callback."""

    progress: Progress
    total: int | None
    done: int = 0

    def add(self, steps: int) -> None:
        self.done += steps
        self.progress(self.done, self.total)

    def count(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            yield block
            self.add(len(block))


@contextmanager
def reading(source: View | PathLike) -> Iterator[View]:
    """Give a view as it is, or open a path for the length of the block."""
    if isinstance(source, View):
        yield source
    else:
        with open(source) as store:
            yield store


def is_hdf5(path: PathLike) -> bool:
    return Path(path).suffix in (".h5", ".hdf5")


def compression(out: PathLike, asked: bool | None, sources: Iterable[View]) -> bool | None:
    """Compress as asked, or else as the sources do, where the target can."""
    if asked is None:
        asked = not is_hdf5(out) and any(source.compress for source in sources)
    return asked or None


def check_target(out: PathLike) -> None:
    if "://" in str(out):
        raise InvalidInput(f"{out} is a URL. Write a local store, then upload it with `diskreplay copy`.")
    if os.path.lexists(out):
        raise AlreadyExists(f"{out} already exists and is not overwritten. Choose another name, or remove it first.")
    if Path(out).suffix.lower() in FOREIGN_SUFFIXES:
        raise InvalidInput(f"{out} would be a store. Name it .zarr or .h5; `diskreplay export` writes other formats.")
    if outer := next(filter(is_store, Path(out).resolve().parents), None):
        raise InvalidInput(f"{out} would lie inside the store {outer}. Choose a path outside it.")


@contextmanager
def staged(out: PathLike) -> Iterator[Path]:
    """Give a path with the same name as `out`, in a hidden folder beside it that is removed afterwards."""
    out = Path(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".diskreplay-", suffix=".partial", dir=out.parent) as folder:
        yield Path(folder) / out.name


@contextmanager
def new_stores(targets: Sequence[tuple[PathLike, dict[str, Any]]]) -> Iterator[list[Store]]:
    """Give an empty store for each path and its options to `open`. They appear if the block ends without an error."""
    outs = [Path(out) for out, _ in targets]
    for out, options in targets:
        check_target(out)
        if options.get("compress") and is_hdf5(out):
            raise InvalidInput(f"{out} would be an HDF5 store, which cannot compress. Name it .zarr.")
    with ExitStack() as folders:
        drafts = [folders.enter_context(staged(out)) for out in outs]
        with ExitStack() as writing:
            stores = []
            for draft, (_, options) in zip(drafts, targets, strict=True):
                stores.append(writing.enter_context(open(draft, "a", **options)))
                writing.enter_context(stores[-1].transaction())
            yield stores
        for out in outs:
            check_target(out)
        for draft, out in zip(drafts, outs, strict=True):
            draft.rename(out)
    for out in outs:
        folder = os.open(out.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
