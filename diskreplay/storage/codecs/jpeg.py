"""JPEG, through libjpeg-turbo. It is the quickest to encode and to decode, and takes several times video's space."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from diskreplay.optional import require
from diskreplay.storage.codecs.base import Undecodable
from diskreplay.storage.codecs.lossy import Frames, LossyCodec
from diskreplay.storage.images import resize

_HARMLESS = re.compile("extraneous bytes before marker|Invalid SOS parameters for sequential")
"""What libjpeg says of files that cameras write, whose pixels are all there."""
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"


class Jpeg(LossyCodec):
    """A frame is a whole JPEG file.

    "jpeg:bgr" is for files with red and blue swapped, as they are when OpenCV is given RGB images to encode.
    """

    family = "jpeg"
    option_name = "quality"
    options = range(1, 101)
    default_option = 90
    longest_side = 65_500
    usual_ratio = 20
    portion_rows = 4

    def __init__(self, option: str | None = None):
        self._colours = "BGR" if option == "bgr" else "RGB"
        super().__init__(None if option == "bgr" else option)

    @property
    def name(self) -> str:
        return "jpeg:bgr" if self._colours == "BGR" else super().name

    def require_library(self) -> None:
        _library()

    def encode(self, images: np.ndarray) -> list[Frames]:
        colours, subsampling = (self._colours, "420") if images.shape[3] == 3 else ("GRAY", "Gray")
        encode_jpeg = _library().encode_jpeg
        return [(encode_jpeg(np.ascontiguousarray(image), self.option, colours, subsampling),) for image in images]

    def decode(self, frames: Frames, stored_size: tuple[int, int], targets: Mapping[int, np.ndarray]) -> None:
        if len(frames) != 1 or size_of(frames[0]) != stored_size:
            raise Undecodable
        target = targets[0]
        height, width, channels = target.shape
        colours = self._colours if channels == 3 else "GRAY"
        decode = _library().decode_jpeg
        try:
            if (height, width) == stored_size and target.flags.c_contiguous:
                _read(decode, frames[0], colorspace=colours, buffer=target)
                return
            # The library can leave out fine detail and give a half, a quarter or an eighth of the size for less work.
            image = _read(decode, frames[0], colorspace=colours, min_height=height, min_width=width, min_factor=2)
        except ValueError:
            raise Undecodable from None
        resize(image, target)


def size_of(file: bytes) -> tuple[int, int] | None:
    """The height and width that a JPEG file's header gives, or None if it is not one."""
    try:
        height, width, _, _ = _read(_library().decode_jpeg_header, file)
    except (ValueError, IndexError, KeyError):
        return None
    return height, width


def _read(function: Callable[..., Any], file: bytes, **options: Any) -> Any:
    """Call the library strictly at first, since it would otherwise fill a truncated image with grey."""
    try:
        return function(file, **options)
    except ValueError as error:
        is_complete = file.rfind(_END_OF_IMAGE) > file.rfind(_START_OF_SCAN)  # only the first complaint is reported
        if not (is_complete and _HARMLESS.search(str(error))):
            raise
    return function(_with_tidy_header(file), strict=False, **options)


def _with_tidy_header(file: bytes) -> bytes:
    """Leave out stray bytes between the header's segments, which simplejpeg refuses even when it is not strict."""
    segments = [file[:2]]
    position = 2
    while marker := _MARKER.search(file, position):
        if marker[0] == _START_OF_SCAN:
            return b"".join([*segments, file[marker.start() :]])
        position = marker.end() + int.from_bytes(file[marker.end() : marker.end() + 2], "big")
        segments.append(file[marker.start() : position])
    return file


@cache
def _library() -> ModuleType:
    return require("simplejpeg", "jpeg")
