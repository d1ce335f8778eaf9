"""The arrays of an export: what each one holds, and how its rows come out of a block."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from diskreplay.block import Block, End, ranges
from diskreplay.tree import Key

PREFIX = "diskreplay"
"""Every entry that an export adds to its foreign layout has a name that starts with this."""


class Role(StrEnum):
    """What a column holds. The values are part of the sidecar's format."""

    STEP = "step"
    """A field, one row a step."""
    NEXT = "next"
    """Each step's next observation."""
    CLOSED = "closed"
    """T+1 observations an episode; the last repeats the one before where the final observation is unknown."""
    KNOWN = "known"
    """T+1 observations an episode, or T where the final one is unknown."""
    TERMINATED = "terminated"
    STOPPED = "stopped"
    """True on the last step of an episode that ends without terminating."""
    VALID = "valid"
    """False where a step needs a next observation and has none."""
    ZERO = "zero"


@dataclass(frozen=True)
class Column:
    """One array of an export. `dtype` and `shape` are those of a row as written."""

    name: str
    role: Role
    dtype: np.dtype
    shape: tuple[int, ...] = ()
    key: Key = ()

    def closes(self, block: Block) -> np.ndarray:
        """(E,) whether the piece's closing observation follows its steps in this column."""
        ended = block.ends != End.OPEN
        return {Role.CLOSED: ended, Role.KNOWN: ended & block.final}.get(self.role, np.zeros_like(ended))

    def rows(self, block: Block) -> np.ndarray:
        """Return the block's rows of this column, contiguous, without copying where that is possible."""
        return np.ascontiguousarray(self._values(block), self.dtype).reshape(-1, *self.shape)

    def _values(self, block: Block) -> np.ndarray:
        if self.role == Role.TERMINATED:
            return block.flags()[0]
        if self.role == Role.STOPPED:
            return on_last_steps(block, (block.ends == End.TRUNCATED) | (block.ends == End.CUT))
        if self.role == Role.VALID:
            return ~on_last_steps(block, incomplete(block))
        if self.role == Role.ZERO:
            return np.zeros((len(block), *self.shape), self.dtype)
        values = block.data[self.key]
        if self.key[0] != "observation":
            return values
        shift, counts = int(self.role == Role.NEXT), block.lengths + self.closes(block)
        if len(counts) == 1 or counts.sum() == len(values):
            return values[shift : shift + counts.sum()]
        return values.take(ranges(block.starts + np.arange(len(counts)) + shift, counts), axis=0)


def on_last_steps(block: Block, flags: np.ndarray) -> np.ndarray:
    """Spread one flag a piece to one a step: it lands on the piece's last step."""
    steps = np.zeros(len(block), bool)
    steps[np.cumsum(block.lengths) - 1] = flags
    return steps


def incomplete(block: Block) -> np.ndarray:
    """(E,) pieces whose last step would bootstrap from a final observation that nobody recorded."""
    return ~block.final & ~block.flags()[0][np.cumsum(block.lengths) - 1]
