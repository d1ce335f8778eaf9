"""Many episodes in a few arrays: the form in which data moves in bulk between stores and files."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from diskreplay.tree import Key

Info = dict[str, str | int | float | bool]
Sliceable = TypeVar("Sliceable", np.ndarray, range)


class End(IntEnum):
    """Why an episode stops. The numbers are part of the file format."""

    OPEN = 0
    TERMINATED = 1
    TRUNCATED = 2
    CUT = 3


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` for each pair."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


@dataclass
class Block:
    """E consecutive pieces of episodes, N steps in all, all of one segment.

    A piece is a whole episode, except that an episode too long for one block goes on in the next: then it is its
    block's last piece, its end is `End.OPEN`, and the next block's first piece starts with its closing observation.
    """

    data: dict[Key, Any]
    """Keys under "observation" have N + E rows: each piece's observations, then its closing one. Others have N.

    Each value is an array, or an `Encoded` that stands for one.
    """
    lengths: np.ndarray
    """(E,) steps in each piece, at least 1."""
    ends: np.ndarray
    """(E,) `End` values."""
    final: np.ndarray
    """(E,) False where the final observation is unknown; the closing row then repeats the row before it."""
    terminated: np.ndarray | None = None
    """(N,) flags, for data with terminations inside episodes. None: only where `ends` says so."""
    infos: list[Info] | None = None
    """(E,) each episode's info, repeated on every piece of it."""
    expert: bool = False
    links: np.ndarray | None = field(default=None, compare=False, repr=False)
    """(E, 2) a name for each piece's episode, and that of the episode which its env ended right before, or -1.

    `blocks` sets this, so that a copy keeps which episode follows which. Drop it if you reorder a block's pieces.
    """

    def __len__(self) -> int:
        return int(self.lengths.sum())

    @property
    def starts(self) -> np.ndarray:
        """(E,) each piece's first step."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def observation_rows(self) -> np.ndarray:
        """(N,) the row of each step's observation. Its next observation is the row after."""
        return ranges(self.starts + np.arange(len(self.lengths)), self.lengths)

    def flags(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (N,) `terminated` and `truncated`. They are never both set."""
        last = np.cumsum(self.lengths) - 1
        terminated = np.zeros(len(self), bool) if self.terminated is None else self.terminated.astype(bool)
        terminated[last[self.ends == End.TERMINATED]] = True
        truncated = np.zeros(len(self), bool)
        truncated[last[self.ends == End.TRUNCATED]] = True
        return terminated, truncated & ~terminated

    def slice(self, start: int, stop: int) -> "Block":
        """Return steps `start` to `stop` without copying. A piece that loses its tail is left open."""
        stops = np.cumsum(self.lengths)
        first, last = (int(piece) for piece in np.searchsorted(stops, [start, stop - 1], "right"))
        pieces = slice(first, last + 1)
        ends = self.ends[pieces].copy()
        final = self.final[pieces].copy()
        if stop < stops[last]:
            ends[-1] = End.OPEN
            final[-1] = True
        links = None if self.links is None else self.links[pieces].copy()
        if links is not None and start > self.starts[first]:
            links[:1, 1] = -1  # without its head, the piece follows nothing
        steps = slice(start, stop)
        observations = slice(start + first, stop + last + 1)
        return replace(
            self,
            data={key: array[observations if key[0] == "observation" else steps] for key, array in self.data.items()},
            lengths=np.diff(np.minimum(stops[pieces], stop), prepend=start),
            ends=ends,
            final=final,
            terminated=None if self.terminated is None else self.terminated[steps],
            infos=None if self.infos is None else self.infos[pieces],
            links=links,
        )

    def pieces(self) -> Iterator["Block"]:
        """Yield each piece as a block of its own, without copying."""
        for piece, (start, length) in enumerate(zip(self.starts.tolist(), self.lengths.tolist(), strict=True)):
            one = slice(piece, piece + 1)
            steps = slice(start, start + length)
            observations = slice(start + piece, start + piece + length + 1)
            yield Block(
                {key: array[observations if key[0] == "observation" else steps] for key, array in self.data.items()},
                self.lengths[one],
                self.ends[one],
                self.final[one],
                None if self.terminated is None else self.terminated[steps],
                None if self.infos is None else self.infos[one],
                self.expert,
                None if self.links is None else self.links[one],
            )


def portions(rows: Sliceable, size: int) -> Iterator[Sliceable]:
    """Go through an array or a range so many at a time."""
    return (rows[first : first + size] for first in range(0, len(rows), size))


def spliced(values: np.ndarray, gone: np.ndarray, before: np.ndarray, new: Any) -> np.ndarray:
    """Remove the sorted rows `gone`, and put `new` values `before` some rows. With neither, nothing is copied."""
    values = np.delete(values, gone) if len(gone) else values
    return np.insert(values, before - gone.searchsorted(before), new) if len(before) else values
