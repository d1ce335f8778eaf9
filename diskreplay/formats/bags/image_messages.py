"""Turn `sensor_msgs/Image` and `sensor_msgs/CompressedImage` into pixels. Colour comes out as RGB."""

import re
import struct
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import media

RAW = "sensor_msgs/msg/Image"
COMPRESSED = "sensor_msgs/msg/CompressedImage"

_NAMED = re.compile(r"(?P<order>rgba?|bgra?|mono|bayer_[rgb]{4})(?P<bits>8|16)")
_OPENCV = re.compile(r"(?P<bits>8|16|32|64)(?P<kind>[usf])c(?P<channels>\d{0,3})")
_YUV_POSITIONS = {"yuv422": (1, 0, 2), "uyvy": (1, 0, 2), "yuv422_yuy2": (0, 1, 3), "yuyv": (0, 1, 3)}
"""Where the first Y, the U and the V are in the four bytes of two pixels."""
_YUV_TO_RGB = np.array([[1.164, 1.164, 1.164], [0, -0.392, 2.017], [1.596, -0.813, 0]], np.float32)  # BT.601
_DEPTH_HEADER = struct.Struct("<iff")
_SIGNATURES = (b"\xff\xd8", b"\x89PNG")


def pixels(message: Any) -> np.ndarray:
    """Return a message's image as (height, width, channels), or for a grey JPEG or PNG file as (height, width)."""
    if message.__msgtype__ == RAW:
        return _raw(message)
    if "compresseddepth" in message.format.lower():
        return _compressed_depth(message)
    content = message.data.tobytes()
    if not content.startswith(_SIGNATURES):
        raise InvalidInput(
            f"its format is {message.format!r}, and not JPEG or PNG. Record one of those, or raw images."
        )
    image = media.decode(content)
    if image.dtype != np.uint8:  # Pillow 10 widens 16 bits to 32.
        return image.astype(np.uint16)[..., None]
    return image[..., ::-1] if image.shape[2:] == (3,) and has_swapped_colours(message) else image


def is_jpeg(message: Any) -> bool:
    return message.__msgtype__ == COMPRESSED and message.data[:2].tobytes() == _SIGNATURES[0]


def has_swapped_colours(message: Any) -> bool:
    """Old releases of image_transport gave RGB to OpenCV, which took it for BGR. They say so in the format."""
    return "compressed rgb" in message.format.lower()


def depth_unit(message: Any, topic: str) -> str | None:
    """Return "mm" or "m" for a depth image, as ROS defines them, and otherwise None."""
    encoding = (message.encoding if message.__msgtype__ == RAW else message.format).lower()
    if encoding.startswith("32fc1"):
        return "m"
    is_depth = encoding.startswith("16uc1") or ("depth" in topic.lower() and pixels(message).dtype == np.uint16)
    return "mm" if is_depth else None


def _raw(message: Any) -> np.ndarray:
    encoding = message.encoding.lower()
    if encoding in _YUV_POSITIONS:
        return _from_yuv(_samples(message, "u1", 2), *_YUV_POSITIONS[encoding])
    if named := _NAMED.fullmatch(encoding):
        order = named["order"]
        channels = len(order) if order.startswith(("rgb", "bgr")) else 1
        image = _samples(message, f"u{int(named['bits']) // 8}", channels)
        return image[..., [2, 1, 0, 3][:channels]] if order.startswith("bgr") else image
    if plain := _OPENCV.fullmatch(encoding):
        kind = plain["kind"].replace("s", "i")
        return _samples(message, f"{kind}{int(plain['bits']) // 8}", int(plain["channels"] or 1))
    raise InvalidInput(f"its encoding is {message.encoding!r}, which is not known here. Record it as rgb8 or as JPEG.")


def _samples(message: Any, kind: str, channels: int) -> np.ndarray:
    dtype = np.dtype((">" if message.is_bigendian else "<") + kind)
    height, width, stride = message.height, message.width, message.step
    line = width * channels * dtype.itemsize
    if not height * width or stride < line or len(message.data) < height * stride:
        raise InvalidInput(
            f"{len(message.data):,} bytes in rows of {stride:,} are no {message.encoding} image of {width} x {height}. "
            "Check the node that published it."
        )
    lines = np.ascontiguousarray(message.data[: height * stride].reshape(height, stride)[:, :line])
    return lines.view(dtype).astype(kind, copy=False).reshape(height, width, channels)


def _from_yuv(samples: np.ndarray, y: int, u: int, v: int) -> np.ndarray:
    pairs = samples.reshape(len(samples), -1, 4).astype(np.float32)
    yuv = np.dstack([samples[..., y] - np.float32(16), pairs[..., [u, v]].repeat(2, axis=1) - 128])
    return np.rint(yuv @ _YUV_TO_RGB).clip(0, 255).astype(np.uint8)


def _compressed_depth(message: Any) -> np.ndarray:
    """A header and a PNG file, which holds either millimetres or the quantized inverse of metres."""
    content = message.data.tobytes()
    if not content.startswith(_SIGNATURES, _DEPTH_HEADER.size):
        raise InvalidInput(f"its format is {message.format!r}. Record depth raw, or with the format png.")
    levels = media.decode(content[_DEPTH_HEADER.size :]).astype(np.uint16)[..., None]
    if not message.format.lower().startswith("32f"):
        return levels
    _, scale, offset = _DEPTH_HEADER.unpack_from(content)
    with np.errstate(divide="ignore"):
        return np.where(levels, scale / (levels - np.float32(offset)), np.nan).astype(np.float32)
