"""Video at the ends of an episode, where a row's frames may hold images that the episode does not show.

A row needs the frames back to the last key frame, and in AV1 it may need later ones too. After a trim, or without the
episode next to it, those must not be passed on. So such a row becomes a key frame of its own, with the same pixels.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from diskreplay.block import Block
from diskreplay.storage.codecs.base import Undecodable
from diskreplay.storage.codecs.encoded import Encoded, UndecodableRow, lossy_codec
from diskreplay.storage.codecs.lossy import LONGEST_GROUP, Frames
from diskreplay.tree import Key


class Piece(NamedTuple):
    """Consecutive rows of one episode."""

    episode: int
    rows: int
    is_first: bool
    steps_left: int
    """How many of the episode's steps come in later pieces."""


class Cuts:
    """Follows the rows of one field on their way to one output."""

    def __init__(self) -> None:
        self._previous: Frames = ()
        """The last row that went out. The next episode may go on from it, as in one long video."""
        self._unwanted: dict[int, Frames] = {}
        """For an episode that goes on in a later piece: the frames that its next rows must not start with."""

    def mend(self, rows: Encoded, pieces: Iterable[Piece]) -> Encoded:
        """Return the rows, with those at a cut encoded again.

        Raises:
            UndecodableRow: One of those does not decode.
        """
        codec = lossy_codec(rows.codec)
        frames = rows.frames.copy()

        def encode_again(row: int) -> None:
            try:
                frames[row] = (codec.as_key_frame(frames[row]),)
            except Undecodable:
                raise UndecodableRow(f"an image at the end of an episode is not sound {codec.family}.") from None

        stop = 0
        for piece in pieces:
            start, stop = stop, stop + piece.rows
            unwanted = self._unwanted.pop(piece.episode, ())
            if piece.is_first:
                goes_on = self._previous in (frames[start], frames[start][:-1])
                unwanted = () if goes_on else frames[start][:-1]
            while unwanted and start < stop:
                if frames[start][:-1][: len(unwanted)] == unwanted:
                    encode_again(start)
                    start += 1
                else:
                    unwanted = ()

            last = stop - 1
            while piece.steps_left < LONGEST_GROUP and last >= start and codec.holds_later_images(frames[last]):
                unwanted = frames[last][:1]
                encode_again(last)
                last -= 1
            if unwanted and piece.steps_left:
                self._unwanted[piece.episode] = unwanted
            self._previous = frames[stop - 1]
        return Encoded(rows.codec, rows.row, frames)


class BlockCuts:
    """The same for every encoded field of consecutive blocks."""

    def __init__(self) -> None:
        self._cuts: dict[Key, Cuts] = defaultdict(Cuts)
        self._goes_on = False

    def mend(self, block: Block, steps_left: int) -> Block:
        """Change a block in place. Its last episode has at least `steps_left` more steps, and none if that is 0."""
        last = len(block.lengths) - 1
        for key, rows in block.data.items():
            if isinstance(rows, Encoded):
                pieces = [
                    Piece(0, count, number > 0 or not self._goes_on, steps_left if number == last else 0)
                    for number, count in enumerate((block.lengths + (key[0] == "observation")).tolist())
                ]
                block.data[key] = self._cuts[key].mend(rows, pieces)
        self._goes_on = steps_left > 0
        return block
