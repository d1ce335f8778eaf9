"""Turn a field's frames into small pictures that a page can hold."""

import base64
import math
import struct
import zlib

import numpy as np

from diskreplay.tools.pictures import grey_or_colour
from diskreplay.tools.report.charts import Axis

PICTURE_SIDE = 160


def pictures(frames: np.ndarray) -> list[str]:
    """Turn (frames, ...) images into PNG data URLs. Values that are not bytes are scaled to their range."""
    frames = grey_or_colour(frames)
    stride = math.ceil(max(frames.shape[1:3]) / PICTURE_SIDE)
    frames = frames[:, ::stride, ::stride]
    if frames.dtype != np.uint8 or frames.max() == 1:
        percentages = Axis.over(frames)(frames)
        frames = np.nan_to_num(percentages * 255 / 100).round().astype(np.uint8)
    return ["data:image/png;base64," + base64.b64encode(_png(frame)).decode() for frame in frames]


def _png(image: np.ndarray) -> bytes:
    """Encode (height, width, 1 or 3) bytes. Pillow is optional, and the report has to work without it."""
    height, width, channels = image.shape
    colour_type = 2 if channels == 3 else 0
    header = struct.pack(">2I5B", width, height, 8, colour_type, 0, 0, 0)
    lines = np.pad(image.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with a 0, for "no filter"
    chunks = _chunk(b"IHDR", header) + _chunk(b"IDAT", zlib.compress(lines.tobytes())) + _chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
