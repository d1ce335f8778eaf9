"""What the jobs that build a new store share: their source, progress and result."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import Block
from diskreplay.formats.new_store import PathLike
from diskreplay.progress import Progress
from diskreplay.storage.history import Action
from diskreplay.storage.kinds import is_store
from diskreplay.storage.url import is_url, local_path
from diskreplay.store.store import Store, open
from diskreplay.store.view import View, handle_of
from diskreplay.tree import spelled_out

BLOCK_BYTES = 4 << 20
"""Small, because a cast can widen a block eightfold and skipping frames indexes each of its steps."""


@dataclass(frozen=True)
class Written:
    """What `merge`, `convert` or `resample` put into a new store.

    Attributes:
        path: The new store.
        steps: How many steps it holds.
        episodes: How many episodes it holds.
        expert_steps: How many of the steps are expert.
        notes: What was assumed, changed or left out on the way.
    """

    path: Path
    steps: int
    episodes: int
    expert_steps: int
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: PathLike, notes: Iterable[str]) -> "Written":
        """Count what the store at `path` holds."""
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
        """Yield the blocks, and count each once the caller has dealt with it."""
        for block in blocks:
            yield block
            self.add(len(block))


def described_input(source: View | PathLike) -> dict[str, Any]:
    """How the history of an output names a store or a dataset file that it was made from."""
    if not isinstance(source, View) and not is_url(source) and not is_store(source):
        from diskreplay.formats.ingest import pipeline

        path = local_path(source)
        return {"name": path.name, "fingerprint": pipeline.fingerprint(path).hex()}
    with reading(source) as view:
        tag = handle_of(view).backend.tag
        at = {"at": tag} if tag else {}
        return {"name": Path(view.path).name, **at, "fingerprint": fingerprint_of(view)}


def fingerprint_of(view: View) -> str | None:
    """None inside a transaction, where a store has no fingerprint."""
    writer = handle_of(view).writer
    return None if writer and writer.in_transaction else view.fingerprint()


def note_origin(store: Store, action: str, inputs: list[dict[str, Any]], options: Mapping[str, Any]) -> None:
    """Give a new store the first entry of its history. Options that were left out are not listed."""
    given = {name: plain for name, value in options.items() if (plain := _plain(value)) not in (None, [], {})}
    handle_of(store).writing().stage_entries([], Action(action, {"inputs": inputs, "options": given}, undo=None))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {spelled_out(name): _plain(own) for name, own in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(own) for own in value]
    is_json = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else getattr(value, "__name__", str(value))


@contextmanager
def reading(source: View | PathLike) -> Iterator[View]:
    """Give a view as it is, or keep a path open until the block ends."""
    if isinstance(source, View):
        yield source
    else:
        with open(source) as store:
            yield store
