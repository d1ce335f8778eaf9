"""What the jobs that build a new store share: their source, progress and result."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from diskreplay.block import Block
from diskreplay.formats.new_store import PathLike
from diskreplay.progress import Progress
from diskreplay.store.store import open
from diskreplay.store.view import View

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


@contextmanager
def reading(source: View | PathLike) -> Iterator[View]:
    """Give a view as it is, or keep a path open until the block ends."""
    if isinstance(source, View):
        yield source
    else:
        with open(source) as store:
            yield store
