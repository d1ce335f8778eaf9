"""H.264 and AV1, through PyAV. Frames are kept with no container, so nothing is opened or sought to read one."""

import os
from collections.abc import Mapping
from fractions import Fraction
from functools import cache
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from diskreplay.errors import MissingDependency
from diskreplay.optional import require
from diskreplay.storage.codecs.base import Undecodable
from diskreplay.storage.codecs.lossy import LONGEST_GROUP, Frames, LossyCodec, grouped
from diskreplay.storage.images import resize

_KEY_FRAME_INTERVAL = 2
"""LeRobot's choice too. It halves the size of key frames alone, and a random row costs 1.5 frames of decoding."""
_FRAME_RATE = 30
"""Encoders weigh quality by how long a frame is shown, so they need a rate. No time is stored."""
_AV1_FRAME_HEADERS = 3, 6
"""OBU_FRAME_HEADER and OBU_FRAME."""


class _Decoder:
    """One thread at a time uses it. It starts no threads of its own, so it also works in a forked child."""

    def __init__(self, name: str, options: dict[str, str]):
        av = _library()
        self.context = av.CodecContext.create(name, "r")
        self.context.thread_count = 1
        self.context.options = options
        self._reformatter = av.video.reformatter.VideoReformatter()

    def pixels(self, frame: Any, height: int, width: int, channels: int) -> np.ndarray:
        """Convert and resize a frame in one pass."""
        image = self._reformatter.reformat(frame, width, height, _pixel_format(channels), **_on_this_thread())
        return image.to_ndarray().reshape(height, width, channels)


class VideoCodec(LossyCodec):
    """A frame is one packet of the stream. Key frames carry the stream's headers, and no frame is out of order."""

    option_name = "CRF"
    longest_group = LONGEST_GROUP
    longest_side = 8192
    usual_ratio = 80
    encoder_name: ClassVar[str]
    decoder_name: ClassVar[str]
    decoder_options: ClassVar[dict[str, str]]
    encoder_options: ClassVar[dict[str, str]]
    lossless_options: ClassVar[dict[str, str]]
    shortest_side: ClassVar[int]

    def __init__(self, option: str | None = None):
        super().__init__(option)
        self._idle_decoders: dict[tuple[int, ...], list[_Decoder]] = {}
        """By stored size and target shape, since a change of either makes a decoder set itself up again."""

    def require_library(self) -> None:
        if self.encoder_name not in _library().codecs_available:
            raise MissingDependency(
                f"this PyAV has no {self.encoder_name}, which encodes {self.family}. Its recent wheels do: "
                "pip install --upgrade av"
            )

    def encode(self, images: np.ndarray) -> list[Frames]:
        av = _library()
        _, height, width, channels = images.shape
        coded_height, coded_width = self._coded_size(height, width)
        padding = (0, coded_height - height), (0, coded_width - width), (0, 0)
        encoder = self._new_encoder(coded_height, coded_width)
        reformatter = av.video.reformatter.VideoReformatter()
        packets = []
        for number, image in enumerate(images):
            if (height, width) != (coded_height, coded_width):
                image = np.pad(image, padding, "edge")
            pixels = np.ascontiguousarray(image if channels == 3 else image[..., 0])
            frame = av.VideoFrame.from_ndarray(pixels, _pixel_format(channels))
            frame = reformatter.reformat(frame, format="yuv420p", dst_color_range="MPEG", **_on_this_thread())
            frame.pts = number
            packets += encoder.encode(frame)
        packets += encoder.encode(None)
        assert [packet.pts for packet in packets] == list(range(len(images)))
        return grouped([bytes(packet) for packet in packets], [packet.is_keyframe for packet in packets])

    def decode(self, frames: Frames, stored_size: tuple[int, int], targets: Mapping[int, np.ndarray]) -> None:
        shape = next(iter(targets.values())).shape
        idle = self._idle_decoders.setdefault((*stored_size, *shape), [])
        try:
            decoder = idle.pop()
        except IndexError:
            decoder = _Decoder(self.decoder_name, self.decoder_options)
        pictures = _pictures(decoder.context, frames)
        for number, target in targets.items():
            self._fill(target, decoder, pictures[number], stored_size)
        idle.append(decoder)

    def as_key_frame(self, frames: Frames) -> bytes:
        picture = _pictures(_Decoder(self.decoder_name, self.decoder_options).context, frames)[-1]
        encoder = self._new_encoder(picture.height, picture.width)
        encoder.options = dict(self.lossless_options)
        if picture.format.name in {format.name for format in encoder.codec.video_formats}:
            encoder.pix_fmt = picture.format.name
        encoder.colorspace = picture.colorspace
        encoder.color_range = picture.color_range
        picture.pts = 0
        (packet,) = encoder.encode(picture) + encoder.encode(None)
        return bytes(packet)

    def _fill(self, target: np.ndarray, decoder: _Decoder, picture: Any, stored_size: tuple[int, int]) -> None:
        size = picture.height, picture.width
        if size == stored_size:
            target[...] = decoder.pixels(picture, *target.shape)
        elif size == self._coded_size(*stored_size):
            padded = decoder.pixels(picture, *size, target.shape[2])
            resize(padded[: stored_size[0], : stored_size[1]], target)
        else:
            raise Undecodable

    def _coded_size(self, height: int, width: int) -> tuple[int, int]:
        """Colour is kept for 2 x 2 pixels at a time, so sides are even."""
        return max(height + height % 2, self.shortest_side), max(width + width % 2, self.shortest_side)

    def _new_encoder(self, height: int, width: int) -> Any:
        encoder = _library().CodecContext.create(self.encoder_name, "w")
        encoder.height = height
        encoder.width = width
        encoder.pix_fmt = "yuv420p"
        encoder.time_base = Fraction(1, _FRAME_RATE)
        encoder.framerate = Fraction(_FRAME_RATE)
        encoder.thread_count = 1
        encoder.options = {"crf": str(self.option), "g": str(_KEY_FRAME_INTERVAL), "bf": "0", **self.encoder_options}
        return encoder


class H264(VideoCodec):
    """Frames are in Annex B form."""

    family = "h264"
    options = range(52)
    default_option = 23
    portion_rows = 16
    shortest_side = 2
    encoder_name = "libx264"
    # The tricks that please an eye cost fidelity, and those that look ahead have nothing to gain in groups of two.
    encoder_options: ClassVar = {"preset": "veryfast", "tune": "psnr,fastdecode", "x264-params": "mbtree=0:scenecut=0"}
    # FFmpeg garbles a lossless frame that follows lossy ones, unless something makes it set its decoder up again. A
    # shape of pixel that no other frame has does that.
    lossless_options: ClassVar = {"preset": "veryfast", "qp": "0", "x264-params": "sar=4096/4095"}
    decoder_name = "h264"
    decoder_options: ClassVar = {"err_detect": "explode"}  # by default it paints over damage


class Av1(VideoCodec):
    """A frame is a temporal unit."""

    family = "av1"
    options = range(1, 64)
    default_option = 30
    portion_rows = 256  # the encoder is slow to start
    shortest_side = 64
    encoder_name = "libsvtav1"
    encoder_options: ClassVar = {"preset": "10", "svtav1-params": "lp=1"}
    lossless_options: ClassVar = {"preset": "10", "svtav1-params": "lp=1:lossless=1"}
    decoder_name = "libdav1d"
    decoder_options: ClassVar = {"max_frame_delay": "1"}

    def holds_later_images(self, frames: Frames) -> bool:
        """Each temporal unit shows one image, and may code others ahead of their time."""
        return len(frames) > 1 and sum(map(_images_coded_in, frames)) > len(frames)

    def _new_encoder(self, height: int, width: int) -> Any:
        os.environ.setdefault("SVT_LOG", "1")  # the only way to keep it from printing 20 lines at each start
        return super()._new_encoder(height, width)


def _images_coded_in(unit: bytes) -> int:
    """Count the frame headers in an AV1 temporal unit, other than those that only show an earlier frame."""
    count = 0
    position = 0
    while position < len(unit):
        header = unit[position]
        kind, has_extension, has_size = header >> 3 & 15, header >> 2 & 1, header >> 1 & 1
        position += 1 + has_extension
        size = 0 if has_size else len(unit)
        for shift, byte in enumerate(unit[position : position + 8] if has_size else b""):
            size |= (byte & 0x7F) << 7 * shift
            position += 1
            if byte < 0x80:
                break
        shows_earlier_frame = unit[position : position + 1] >= b"\x80"
        count += kind in _AV1_FRAME_HEADERS and not shows_earlier_frame
        position += size
    return count


def _pictures(context: Any, frames: Frames) -> list[Any]:
    """Decode a group from a clean start, so that a missing reference cannot be taken from an earlier group."""
    av = _library()
    pictures = []
    try:
        for number, frame in enumerate(frames):
            packet = av.Packet(frame)
            packet.pts = number
            pictures += context.decode(packet)
        if len(pictures) < len(frames):
            pictures += context.decode(None)
    except av.FFmpegError:
        raise Undecodable from None
    context.flush_buffers()
    are_in_order = [picture.pts for picture in pictures] == list(range(len(frames)))
    if not are_in_order or any(picture.is_corrupt for picture in pictures):
        raise Undecodable
    return pictures


def _pixel_format(channels: int) -> str:
    return "rgb24" if channels == 3 else "gray"


@cache
def _library() -> ModuleType:
    return require("av", "video")


@cache
def _on_this_thread() -> dict[str, int]:
    """The arguments that keep a conversion from starting threads. Older releases of PyAV start none, and take none."""
    return {"threads": 1} if "threads" in _library().video.reformatter.VideoReformatter.reformat.__doc__ else {}
