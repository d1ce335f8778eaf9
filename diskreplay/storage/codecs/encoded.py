"""Images that are still encoded, so that they can move between stores and datasets without changing."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from diskreplay.errors import InvalidInput
from diskreplay.storage import threads
from diskreplay.storage.codecs import jpeg
from diskreplay.storage.codecs.base import Undecodable
from diskreplay.storage.codecs.by_name import codec_named
from diskreplay.storage.codecs.lossy import LONGEST_GROUP, Frames, LossyCodec, grouped
from diskreplay.storage.images import channels_last, height_width_channels
from diskreplay.storage.manifest import Field

__all__ = ["LONGEST_GROUP", "Encoded", "UndecodableRow", "lossy_codec"]

_CODING_COST = 16
"""Encoding or decoding an image takes at least as long as copying it this many times."""
_UINT8 = np.dtype(np.uint8)


class UndecodableRow(InvalidInput):
    """An encoded image does not decode.

    Attributes:
        row: Its number in the `Encoded`.
    """

    row = 0


class Encoded:
    """Rows of a JPEG or video field, which can stand for the field's array in a `Block`.

    Slices, arrays of rows, masks and `np.concatenate` give another `Encoded`, and decode nothing. `np.asarray`, a
    single row and all other NumPy functions give pixels.

    Attributes:
        codec: The codec's name, such as "jpeg:90".
        row: The type of a decoded row.
        frames: An object array with the `Frames` of each row. Rows of one group share their bytes.
    """

    def __init__(self, codec: str, row: Field, frames: Sequence[Frames] | np.ndarray):
        self.codec = codec
        self.row = row
        self.frames = frames if isinstance(frames, np.ndarray) else np.fromiter(frames, object, len(frames))

    @classmethod
    def from_pixels(cls, codec: str, rows: np.ndarray, starts: Iterable[int] = ()) -> "Encoded":
        """Encode images, on all cores. The first row and those in `starts` become key frames."""
        coder = lossy_codec(codec)
        images = channels_last(rows, rows.shape[1:])
        frames = np.empty(len(rows), object)

        def encode(start: int, stop: int) -> None:
            frames[start:stop] = np.fromiter(coder.encode(images[start:stop]), object)

        portions = [
            (start, min(start + coder.portion_rows, stop))
            for first, stop in pairwise(sorted({0, *starts, len(rows)}))
            for start in range(first, stop, coder.portion_rows)
        ]
        threads.share_for_commit(encode, portions, _CODING_COST * rows.nbytes, threads.ALL_CORES)
        return cls(codec, Field(rows.dtype, rows.shape[1:]), frames)

    @classmethod
    def from_jpegs(cls, files: Iterable[Any], shape: tuple[int, ...], bgr: bool = False) -> "Encoded":
        """Take JPEG files as they are. With `bgr`, they have red and blue swapped, and decoding swaps those back.

        Raises:
            ValueError: One is not a JPEG file of this shape.
        """
        frames = [(bytes(file),) for file in files]
        size = height_width_channels(shape)[:2]
        for number, (file,) in enumerate(frames):
            if jpeg.size_of(file) != size:
                raise ValueError(f"image {number} is not a JPEG file of {size[0]} x {size[1]} pixels")
        return cls("jpeg:bgr" if bgr else "jpeg", Field(_UINT8, tuple(shape)), frames)

    @classmethod
    def from_video(
        cls, codec: str, packets: Iterable[Any], is_key: Iterable[bool], shape: tuple[int, ...]
    ) -> "Encoded":
        """Take a video's packets as they are: one for each frame, in the order shown, with headers in the key frames.

        Raises:
            ValueError: The first is no key frame, or key frames are more than `LONGEST_GROUP` apart.
        """
        return cls(codec, Field(_UINT8, tuple(shape)), grouped(map(bytes, packets), is_key))

    @staticmethod
    def concatenate(pieces: Sequence[Any]) -> Any:
        """Join rows. The result is an `Encoded` if all pieces are, with one codec, and otherwise an array."""
        kinds = {(piece.codec, piece.row) if isinstance(piece, Encoded) else None for piece in pieces}
        if len(kinds) > 1:
            return np.concatenate([np.asarray(piece) for piece in pieces])
        if kinds == {None}:
            return np.concatenate(pieces)
        return Encoded(pieces[0].codec, pieces[0].row, np.concatenate([piece.frames for piece in pieces]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.frames), *self.row.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.row.dtype

    @property
    def nbytes(self) -> int:
        """The encoded size of the rows' own frames."""
        return sum(len(frames[-1]) for frames in self.frames)

    def __len__(self) -> int:
        return len(self.frames)

    def __repr__(self) -> str:
        return f"<Encoded: {self.shape} as {self.codec}>"

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return np.asarray(self[[rows]])[0]
        if isinstance(rows, tuple):
            return np.asarray(self)[rows]
        return Encoded(self.codec, self.row, self.frames[rows])

    def __setitem__(self, rows: Any, others: "Encoded") -> None:
        if not isinstance(others, Encoded) or (others.codec, others.row) != (self.codec, self.row):
            raise InvalidInput(f"rows of {self!r} can only be replaced by others like them. Decode it with np.asarray.")
        self.frames[rows] = others.frames

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        self.decode_into(out, np.arange(len(out)))
        return out if dtype is None else out.astype(dtype, copy=False)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.concatenate and len(arguments) == 1 and keywords in ({}, {"axis": 0}):
            return Encoded.concatenate(arguments[0])
        return function.__wrapped__(*arguments, **keywords)  # NumPy's own, which calls `__array__` for any pixels

    def take(self, rows: np.ndarray, axis: int = 0) -> Any:
        """As an array's `take`, which is quicker there than indexing."""
        return self[rows] if axis == 0 else np.asarray(self).take(rows, axis)

    def digests(self) -> np.ndarray:
        """A uint64 for each row, which stands for its pixels in a run's checksum."""
        digests = []
        for frames in self.frames:
            digest = 0
            for frame in frames:
                digest = xxhash.xxh3_64_intdigest(frame, digest)
            digests.append(digest)
        return np.array(digests, np.uint64)

    def decode_into(self, out: np.ndarray, positions: np.ndarray) -> None:
        """Decode each row into its position in `out`, at the size of that array's images.

        Each frame is decoded once, however many rows need it, and groups are shared out among all cores.

        Raises:
            UndecodableRow: A row's frames do not decode.
        """
        coder = lossy_codec(self.codec)
        stored_size = height_width_channels(self.row.shape)[:2]
        images = channels_last(out, self.row.shape)
        places = positions.tolist()

        def decode(frames: Frames, rows: list[int]) -> None:
            targets: dict[int, np.ndarray] = {}
            repeats = []
            for row in rows:
                image = images[places[row]]
                original = targets.setdefault(len(self.frames[row]) - 1, image)
                if original is not image:
                    repeats.append((image, original))
            try:
                coder.decode(frames, stored_size, targets)
            except Undecodable:
                error = UndecodableRow(f"image {rows[0]} of these {len(self)} is not sound {coder.family}.")
                error.row = rows[0]
                raise error from None
            for image, original in repeats:
                image[...] = original

        threads.share(decode, self._groups(), _CODING_COST * len(self) * self.row.nbytes, threads.ALL_CORES)

    def _groups(self) -> list[tuple[Frames, list[int]]]:
        """The frames to decode, in groups that start on a key frame. Each comes with the rows it serves, last first."""
        groups = []
        by_key_frame: dict[int, tuple[Frames, list[int]]] = {}
        rows: list[Frames] = self.frames.tolist()
        for row in sorted(range(len(rows)), key=lambda row: -len(rows[row])):
            frames = rows[row]
            group = by_key_frame.get(id(frames[0]))
            if group is None or group[0][: len(frames)] != frames:
                group = by_key_frame[id(frames[0])] = frames, []
                groups.append(group)
            group[1].append(row)
        return groups


def lossy_codec(name: str) -> LossyCodec:
    codec = codec_named(name)
    if not isinstance(codec, LossyCodec):
        raise InvalidInput(f"{name} is lossless, so its rows are passed on as arrays. Name jpeg, h264 or av1.")
    return codec
