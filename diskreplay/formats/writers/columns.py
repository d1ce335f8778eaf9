"""The arrays of an export: what each one holds, and which rows of a block go into it.

As in `Block`, a piece is the part of one episode that a block holds, and a block has E of them. A step dangles if it is
its episode's last, did not terminate, and has no recorded next observation.
"""

from dataclasses import dataclass
from enum import Enum
from math import prod

import numpy as np

from diskreplay.block import Block, End, ranges
from diskreplay.tree import Key

PREFIX = "diskreplay"
"""Every entry that an export adds to its foreign layout has a name that starts with this."""

_LONG_RUN_BYTES = 1 << 16
"""Runs of rows at least this long are written one by one. Shorter ones are gathered first."""


class Role(str, Enum):
    """What a column holds. The values are part of the sidecar's format."""

    STEP = "step"
    """A field, one row a step."""
    AFTER_RESET = "after reset"
    """A field, one row a step, after a row of zeros that stands for the episode's reset."""
    NEXT = "next"
    """Each step's next observation. A dangling step has no row."""
    CLOSED = "closed"
    """T+1 observations an episode. An unknown one after a termination repeats the one before."""
    KNOWN = "known"
    """T+1 observations an episode, or T where the final one is unknown."""
    TERMINATED = "terminated"
    STOPPED = "stopped"
    """True on the last step of an episode that ends without terminating."""
    ZERO = "zero"
    """Zeros, for an array that the layout demands and the store lacks."""


def dangling(block: Block) -> np.ndarray:
    """(E,) pieces whose last step would bootstrap from a final observation that nobody recorded."""
    return ~block.final & (block.ends != End.TERMINATED)


@dataclass
class ExportBlock:
    """A block as other programs see it in the export."""

    block: Block
    shown: np.ndarray
    """(E,) steps of each piece in the layout: all of them, or all but a dangling one."""
    closes: np.ndarray
    """(E,) whether the piece holds the last shown step of its episode."""

    @classmethod
    def of(cls, block: Block, following: Block | None, hide_dangling: bool) -> "ExportBlock":
        shown = block.lengths - dangling(block) if hide_dangling else block.lengths
        closes = (block.ends != End.OPEN) & (shown > 0)
        if hide_dangling and following is not None and block.ends[-1] == End.OPEN:
            closes[-1] = following.lengths[0] == 1 and dangling(following)[0]  # only the hidden step is to come
        return cls(block, shown, closes)


@dataclass(frozen=True)
class ExportColumn:
    """One array of an export. `dtype` and `shape` are those of a row as written."""

    name: str
    role: Role
    dtype: np.dtype
    shape: tuple[int, ...] = ()
    key: Key = ()

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * prod(self.shape)

    @property
    def reset_rows(self) -> int:
        """How many rows come before an episode's own. No other method counts them."""
        return 1 if self.role == Role.AFTER_RESET else 0

    def counts(self, part: ExportBlock) -> np.ndarray:
        """(E,) how many rows each piece adds to this column."""
        match self.role:
            case Role.NEXT:
                return part.block.lengths - dangling(part.block)
            case Role.CLOSED:
                return part.shown + part.closes
            case Role.KNOWN:
                return part.shown + (part.closes & part.block.final)
        return part.shown

    def starts(self, part: ExportBlock) -> np.ndarray:
        """(E,) where those rows start in `values`."""
        if self.key[:1] != ("observation",):
            return part.block.starts
        first_observations = part.block.starts + np.arange(len(part.shown))
        return first_observations + 1 if self.role == Role.NEXT else first_observations

    def values(self, part: ExportBlock) -> np.ndarray:
        """Return the block's array that the rows are picked from, in the column's dtype and shape."""
        block = part.block
        if self.key:
            values = block.data[self.key]
        elif self.role == Role.TERMINATED:
            values = block.flags()[0]
        else:
            values = np.zeros(len(block), bool)
            if self.role == Role.STOPPED:
                last_steps = block.starts + part.shown - 1
                values[last_steps[part.closes & (block.ends != End.TERMINATED)]] = True
                values &= ~block.flags()[0]  # a trim may end on an inner termination
        return np.ascontiguousarray(values, self.dtype).reshape(len(values), *self.shape)

    def pieces(self, part: ExportBlock) -> list[np.ndarray]:
        """Return each piece's rows, without copying."""
        values = self.values(part)
        spans = zip(self.starts(part).tolist(), self.counts(part).tolist(), strict=True)
        return [values[start : start + count] for start, count in spans]

    def rows(self, part: ExportBlock) -> np.ndarray:
        """Return the block's rows as one array."""
        values = self.values(part)
        counts = self.counts(part)
        if counts.sum() == len(values):
            return values
        return values.take(ranges(self.starts(part), counts), axis=0)

    def runs(self, part: ExportBlock) -> list[np.ndarray]:
        """Return the block's rows as the arrays that are quickest to write one after another."""
        mean_piece_bytes = len(part.block) * self.row_bytes / len(part.shown)
        return self.pieces(part) if mean_piece_bytes >= _LONG_RUN_BYTES else [self.rows(part)]


def bytes_of(rows: np.ndarray) -> memoryview:
    """Return the bytes of a contiguous array, without copying."""
    return rows.reshape(-1).view(np.uint8).data
