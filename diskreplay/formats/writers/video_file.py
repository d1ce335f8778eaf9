"""Write an .mp4 file, from packets as they are or from pixels."""

import io
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.optional import require
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.codecs.lossy import Frames
from diskreplay.storage.images import height_width_channels
from diskreplay.storage.manifest import Field

av = require("av", "video")

_AV1_DELIMITER = b"\x12\x00"
"""A raw AV1 stream has this before each frame, and an .mp4 does not."""
_RAW_FORMATS = {"av1": "obu", "h264": "h264"}


class VideoWriter:
    """Takes either packets or pixels throughout. Frame n is shown at n / fps."""

    def __init__(self, path: Path, fps: float):
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = av.open(str(path), "w", format="mp4")
        self._rate = Fraction(fps).limit_denominator(1001)
        self._stream: Any = None
        self._is_encoding = False
        self.frames = 0
        self.size = 0
        """The bytes of the packets so far."""

    def add_packets(self, codec: str, packets: Iterable[tuple[bytes, bool]]) -> None:
        """Add each packet, given with whether it is a key frame."""
        for content, is_key in packets:
            if self._stream is None:
                self._stream = self._stream_like(codec, content)
            packet = av.Packet(content)
            packet.stream = self._stream
            packet.time_base = 1 / self._rate
            packet.pts = packet.dts = self.frames
            packet.duration = 1
            packet.is_keyframe = is_key
            self._mux([packet])
            self.frames += 1

    def add_images(self, images: np.ndarray) -> None:
        """Encode 8-bit images as H.264 that players accept. An odd side gets one more row or column."""
        _, height, width, _ = images.shape
        if self._stream is None:
            self._start_encoder("libx264", "yuv420p", height + height % 2, width + width % 2, {"crf": "18"})
        for image in images:
            colour = np.broadcast_to(image, (height, width, 3))
            even = np.pad(colour, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            self._encode(av.VideoFrame.from_ndarray(even, "rgb24"))

    def add_depth(self, images: np.ndarray) -> None:
        """Encode 12-bit levels as lossless HEVC, as LeRobot does."""
        _, height, width, _ = images.shape
        if self._stream is None:
            # B-frames stay on: LeRobot cannot append its own videos, which have them, to one without.
            options = {"g": "2", "x265-params": "lossless=1:log-level=error:open-gop=0"}
            self._start_encoder("libx265", "gray12le", height, width, options)
        for image in images:
            frame = av.VideoFrame(width, height, "gray12le")
            plane = frame.planes[0]
            plane.update(np.pad(image[..., 0], ((0, 0), (0, plane.line_size // 2 - width))).astype("<u2").tobytes())
            self._encode(frame)

    def close(self) -> None:
        try:
            if self._is_encoding:
                self._is_encoding = False
                self._mux(self._stream.encode(None))
        finally:
            self._container.close()

    def _stream_like(self, codec: str, key_frame: bytes) -> Any:
        """The container needs the stream's headers, which FFmpeg finds when it opens a key frame as a raw stream."""
        with _opened(codec, key_frame) as raw:
            stream = self._container.add_stream_from_template(raw.streams.video[0], opaque=True)
        stream.time_base = 1 / self._rate
        return stream

    def _start_encoder(self, name: str, pixel_format: str, height: int, width: int, options: dict[str, str]) -> None:
        self._stream = self._container.add_stream(name, rate=self._rate, options=options)
        self._stream.height = height
        self._stream.width = width
        self._stream.pix_fmt = pixel_format
        self._is_encoding = True

    def _encode(self, frame: Any) -> None:
        frame.pts = self.frames
        frame.time_base = 1 / self._rate
        self._mux(self._stream.encode(frame))
        self.frames += 1

    def _mux(self, packets: list[Any]) -> None:
        self.size += sum(packet.size for packet in packets)
        self._container.mux(packets)


class PacketStream:
    """Follows a field's rows, to tell whether their packets go on making one playable stream."""

    def __init__(self, row: Field):
        self._size = height_width_channels(row.shape)
        self._previous: Frames = ()
        self.codec = ""
        self.pixel_format = ""
        self.profile = ""

    def packets(self, rows: Any) -> list[tuple[bytes, bool]] | None:
        """Return the packets to add for these rows, each with whether it is a key frame, or None if none will do.

        If the first row needs earlier frames that the stream lacks, of the episode before, those come first.
        """
        codec = rows.codec.partition(":")[0] if isinstance(rows, Encoded) else None
        if codec not in _RAW_FORMATS or self.codec not in ("", codec):
            return None
        first = rows.frames[0]
        if not self.codec:
            with _opened(codec, first[0]) as raw:
                context = raw.streams.video[0].codec_context
                if (context.height, context.width, 3) != self._size:  # A store pads odd and tiny images to encode them.
                    return None
                self.codec = codec
                self.pixel_format = context.pix_fmt
                self.profile = context.profile
        lead_in = () if first[:-1] == self._previous else first[:-1]
        packets = [(content, position == 0) for position, content in enumerate(lead_in)]
        self._previous = first[:-1]
        for frames in rows.frames:
            if len(frames) > 1 and frames[:-1] != self._previous:
                return None
            packets.append((frames[-1], len(frames) == 1))
            self._previous = frames
        return packets

    def restart(self) -> None:
        """Forget the frames so far, since the next rows go to another file."""
        self._previous = ()


def _opened(codec: str, key_frame: bytes) -> Any:
    if codec == "av1" and not key_frame.startswith(_AV1_DELIMITER):
        key_frame = _AV1_DELIMITER + key_frame
    return av.open(io.BytesIO(key_frame), format=_RAW_FORMATS[codec])
