"""Images that a dataset keeps encoded, as arrays of pixels that can also give their rows still encoded."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, MissingDependency
from diskreplay.formats.arrays.lazy import MAX_STEP_BYTES, Array, Lazy, Shape
from diskreplay.optional import require
from diskreplay.storage.codecs.encoded import Encoded, UndecodableRow

OTHER_PIXELS = "a store would not decode it to the same pixels"
_JPEG_SIGNATURE = b"\xff\xd8"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass
class Footage:
    """An array of pixels that come from JPEG files or a video."""

    pixels: Array
    frame_bytes: int
    """About how large one frame is in the source."""
    encoded: Callable[[int, int], Any]
    """Returns the rows from `start` to `stop` as an `Encoded`. It is only for footage without an `obstacle`."""
    obstacle: str | None = None
    """Why a store cannot hold the frames as they are."""

    @property
    def shape(self) -> Shape:
        return self.pixels.shape

    @property
    def dtype(self) -> np.dtype:
        return self.pixels.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.pixels[rows]


class Decoded(Lazy):
    """An array of pixels that come from files which a store cannot hold as they are, such as PNG."""


def is_image_name(text: str) -> bool:
    return text.strip().lower().endswith((".jpg", ".jpeg", ".png", ".bmp", ".webp"))


def holds_files(array: Array) -> bool:
    """Whether each row is a JPEG or PNG file: a string of bytes, or a row of uint8 that may be padded with zeros."""
    is_bytes = array.dtype.kind in "SOV" if len(array.shape) == 1 else len(array.shape) == 2 and array.dtype == np.uint8
    if not is_bytes or not array.shape[0]:
        return False
    first = array[:1][0]
    if not isinstance(first, bytes | np.void) and getattr(first, "dtype", None) != np.uint8:
        return False
    content = bytes(first)
    is_jpeg = content.startswith(_JPEG_SIGNATURE + b"\xff") and b"\xff\xda" in content  # It has a scan as well.
    return is_jpeg or content.startswith(_PNG_SIGNATURE)


def decode(content: Any, channels: int | None = None) -> np.ndarray:
    """Return an image's pixels. With `channels`, one of 8 bits is converted to grey, RGB or RGBA as need be."""
    with require("PIL.Image", "images").open(io.BytesIO(content)) as image:
        if image.width * image.height > MAX_STEP_BYTES:
            raise ValueError(f"an image claims {image.width} x {image.height} pixels")
        if channels in _MODES and image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK"):
            return np.asarray(image.convert(_MODES[channels]))
        return np.asarray(image)


def decoded(files: Array, *, reverse_channels: bool = False, name: str = "a column") -> Array:
    """Decode an array whose rows are JPEG or PNG files."""

    def pixels(row: int, content: Any) -> np.ndarray:
        try:
            image = decode(content)
        except OSError as error:
            raise ValueError(f"row {row + 1:,} of {name} is not a whole image") from error
        return image[None, ..., ::-1] if reverse_channels and image.shape[2:] == (3,) else image[None]

    first = pixels(0, files[:1][0])

    def read(start: int, stop: int) -> np.ndarray:
        images = []
        for batch in range(start, stop, 16):
            for row, content in enumerate(files[batch : min(batch + 16, stop)], batch):
                images.append(pixels(row, content))
                if images[-1].shape != first.shape:
                    raise InvalidInput(
                        f"the image in row {row + 1:,} of {name} has the shape {images[-1].shape[1:]}, and the first "
                        f"has {first.shape[1:]}. Make them alike."
                    )
        return np.concatenate(images)

    array = Lazy((files.shape[0], *first.shape[1:]), first.dtype, read)
    return with_files(array, files, first[0], reverse_channels=reverse_channels and first.ndim == 4)


def with_files(pixels: Array, files: Any, first_image: np.ndarray, *, reverse_channels: bool = False) -> Array:
    """Return `pixels` as `Footage` if the files that they are decoded from are JPEG."""
    first_file = _unpadded(files[:1][0])
    if not first_file.startswith(_JPEG_SIGNATURE):
        return Decoded(pixels.shape, pixels.dtype, lambda start, stop: pixels[start:stop])

    def encoded(start: int, stop: int) -> Any:
        try:
            return Encoded.from_jpegs(map(_unpadded, files[start:stop]), pixels.shape[1:], bgr=reverse_channels)
        except ValueError:  # There are other files among them, which Pillow reads or says what is wrong with.
            return pixels[start:stop]

    try:
        first = Encoded.from_jpegs([first_file], pixels.shape[1:], bgr=reverse_channels)
        obstacle = None if np.array_equal(first[0], first_image) else OTHER_PIXELS
    except MissingDependency:
        obstacle = "the extra [jpeg] is not installed"
    except (ValueError, UndecodableRow):
        obstacle = OTHER_PIXELS
    return Footage(pixels, len(first_file), encoded, obstacle)


def _unpadded(file: Any) -> bytes:
    """ALOHA pads its files with zeros to one length. A JPEG file's own last byte is never zero."""
    return bytes(file).rstrip(b"\0")
