"""Make a new file or store under a temporary name, so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diskreplay.errors import AlreadyExists
from diskreplay.store.store import Store, open
from diskreplay.store.view import View

PathLike = str | os.PathLike[str]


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
    def of(cls, store: View, path: PathLike, notes: list[str]) -> "Written":
        return cls(Path(path), len(store), store.num_episodes, len(store.expert), tuple(notes))


@contextmanager
def reading(source: View | PathLike) -> Iterator[View]:
    """Give a view as it is, or open a path for the length of the block."""
    if isinstance(source, View):
        yield source
    else:
        with open(source) as store:
            yield store


def refuse_existing(out: PathLike) -> None:
    if os.path.lexists(out):
        raise AlreadyExists(f"{out} already exists and is not overwritten. Choose another name, or remove it first.")


@contextmanager
def staged(out: PathLike) -> Iterator[Path]:
    """Give a path with the same name as `out`, in a hidden folder beside it that is removed afterwards."""
    out = Path(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".diskreplay-", suffix=".partial", dir=out.parent) as folder:
        yield Path(folder) / out.name


@contextmanager
def new_store(out: PathLike, **options: Any) -> Iterator[Store]:
    """Give an empty store, opened with `options`, that becomes `out` if the block ends without an error."""
    refuse_existing(out)
    with staged(out) as draft:
        with open(draft, "a", **options) as store, store.transaction():
            yield store
        refuse_existing(out)
        draft.rename(out)
    folder = os.open(Path(out).parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
