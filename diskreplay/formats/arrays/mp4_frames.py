"""The frames of an .mp4 file at given times, as pixels or as the file's own packets."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import MAX_STEP_BYTES, streamed
from diskreplay.formats.arrays.media import OTHER_PIXELS, Footage
from diskreplay.optional import require
from diskreplay.storage.codecs.encoded import LONGEST_GROUP, Encoded, UndecodableRow

_HELD_BYTES = 16 << 20
"""A clip's packets stay in memory up to this size. A longer clip is read from the file a second time."""
_TRIED_FRAMES = 8
_LEAST_COLOUR = 32
_UNSPECIFIED = 2
"""The colour space of a video that names none."""
_DIGESTED_TAIL = 16
"""Joining videos can add headers to the front of a packet, so only its last bytes identify it."""


@dataclass
class _Packets:
    """Consecutive packets from a key frame on, in the order of the file."""

    stamps: list[int] = field(default_factory=list)
    """When each is shown, in the stream's time base."""
    is_key: list[bool] = field(default_factory=list)
    tails: list[bytes] = field(default_factory=list)
    contents: list[bytes] = field(default_factory=list)
    """Those that fitted in the limit that they were read with."""
    size: int = 0


class VideoFile:
    """An open file. `trials` remembers, for each kind of stream, whether a store decodes it as its container does."""

    def __init__(self, path: Path, *, is_depth: bool, trials: dict[object, bool]):
        self.path = path
        self._av = require("av", "video")
        self._container = self._av.open(str(path), format="mp4")
        self._stream = self._container.streams.video[0]
        self._trials = trials
        context = self._stream.codec_context
        self.codec = {"libdav1d": "av1", "libaom-av1": "av1"}.get(context.name, context.name)
        if context.format is None or context.height * context.width > MAX_STEP_BYTES:
            raise ValueError(f"{path.name} claims frames of {context.height} x {context.width} in {context.format}")
        self.bits = context.format.components[0].bits
        self.is_depth = self.bits > 8 and (is_depth or context.format.name.startswith("gray"))
        """Whether a frame is one channel of 16-bit numbers."""
        self.row_shape = (context.height, context.width, 1 if self.is_depth else 3)

    def close(self) -> None:
        self._container.close()

    @property
    def frame_count(self) -> int:
        """The frames that are shown. Those before the time 0 only lead up to the first."""
        self._container.seek(0, stream=self._stream)
        hidden = takewhile(lambda packet: packet.is_discard, self._container.demux(self._stream))
        return int(self._stream.frames) - sum(1 for _ in hidden)

    def clip(self, times: np.ndarray, fps: float) -> tuple[Footage, bytes]:
        """Return the frames at these times, in seconds, and a digest of them. Nothing is decoded until it is read."""
        ticks = times / float(self._stream.time_base)
        margin = 0.5 / fps / float(self._stream.time_base)
        packets = self._read(ticks[0] - margin, ticks[-1] + margin, _HELD_BYTES)
        positions = self._positions(packets, ticks, margin)
        stamps = np.array(packets.stamps)[positions]
        digest = xxhash.xxh3_128_digest(b"".join(packets.tails[position] for position in positions.tolist()))

        dtype = np.uint16 if self.is_depth else np.uint8
        pixels = streamed((len(times), *self.row_shape), dtype, lambda: self._decode(stamps.tolist()))

        def encoded(start: int, stop: int) -> Encoded:
            wanted = stamps[start:stop]
            is_held = len(packets.contents) == len(packets.stamps)
            return self._rows(packets if is_held else self._read(wanted[0], wanted[-1], np.inf), wanted)

        obstacle = self._obstacle(packets, int(positions[0]))
        if obstacle is None and not self._decodes_alike(encoded, stamps.tolist()):
            obstacle = OTHER_PIXELS
        return Footage(pixels, packets.size // len(packets.stamps), encoded, obstacle), digest

    def _read(self, first: float, last: float, limit: float) -> _Packets:
        """Read the packets that it takes to decode the frames from the tick `first` to the tick `last`."""
        self._container.seek(max(0, int(first)), stream=self._stream)
        demuxed = (packet for packet in self._container.demux(self._stream) if packet.dts is not None)
        if self.codec == "h264":  # An .mp4 keeps the stream's headers apart, and a store keeps them in the key frames.
            annex_b = self._av.BitStreamFilterContext("h264_mp4toannexb", self._stream)
            demuxed = (converted for packet in demuxed for converted in annex_b.filter(packet))
        packets = _Packets()
        for packet in demuxed:
            if packet.dts > last:
                break
            if packet.is_corrupt:
                raise ValueError(f"{self.path.name} is cut short")
            content = bytes(packet)
            packets.stamps.append(packet.pts)
            packets.is_key.append(packet.is_keyframe)
            packets.tails.append(content[-_DIGESTED_TAIL:])
            packets.size += len(content)
            if packets.size <= limit:
                packets.contents.append(content)
        return packets

    def _positions(self, packets: _Packets, ticks: np.ndarray, margin: float) -> np.ndarray:
        """Return which packet is shown at each time. A frame that is missing is never replaced by its neighbour."""
        order = np.argsort(packets.stamps)
        shown = np.append(np.array(packets.stamps)[order], np.inf)
        nearest = np.searchsorted(shown, ticks - margin, "right")
        missing = np.flatnonzero(shown[nearest] > ticks + margin)
        if len(missing):
            seconds = ticks[missing[0]] * float(self._stream.time_base)
            raise InvalidInput(
                f"{self.path.name} has no frame for {len(missing):,} of its {len(ticks):,} rows, the first at "
                f"{seconds:.3f} s. Download that video again, or leave its camera out with --map skip=KEY."
            )
        return order[nearest]

    def _obstacle(self, packets: _Packets, first: int) -> str | None:
        if self.bits > 8:
            return f"it has {self.bits} bits a value"
        if self.codec not in ("av1", "h264"):
            return f"it is {self.codec} video"
        if (np.diff(packets.stamps) <= 0).any():
            return "its frames are stored out of order (B-frames)"
        bounds = np.flatnonzero([*packets.is_key, True])
        if bounds[0] > first:
            return "it does not start with a key frame"
        if np.diff(bounds)[bounds[1:] > first].max() > LONGEST_GROUP:
            return f"its key frames are more than {LONGEST_GROUP} frames apart"
        return None

    def _rows(self, packets: _Packets, stamps: np.ndarray) -> Encoded:
        positions = np.searchsorted(packets.stamps, stamps)
        start = next(position for position in range(positions[0], -1, -1) if packets.is_key[position])
        span = slice(start, positions[-1] + 1)
        rows = Encoded.from_video(self.codec, packets.contents[span], packets.is_key[span], self.row_shape)
        return rows[positions - start]

    def _decodes_alike(self, encoded: Any, stamps: list[int]) -> bool:
        """A container can say things about colour, or hold headers, that the packets alone do not.

        A colour space does not show in grey, so a few frames of each clip are compared until one has colour.
        """
        context = self._stream.codec_context
        kind = (self.codec, self.row_shape, context.extradata, context.color_range, context.colorspace)
        if kind in self._trials:
            return self._trials[kind]
        for row in sorted({*range(0, len(stamps), -(-len(stamps) // _TRIED_FRAMES)), len(stamps) - 1}):
            expected = next(self._decode([stamps[row]]))
            try:
                is_alike = np.array_equal(np.asarray(encoded(row, row + 1)), expected)
            except UndecodableRow:
                is_alike = False
            if not is_alike or context.colorspace == _UNSPECIFIED or np.ptp(expected, axis=-1).max() > _LEAST_COLOUR:
                self._trials[kind] = is_alike
                return is_alike
        return True

    def _decode(self, stamps: list[int]) -> Iterator[np.ndarray]:
        """This may run on another thread, so it opens the file for itself."""
        with self._av.open(str(self.path), format="mp4") as container:
            stream = container.streams.video[0]
            stream.thread_type = "AUTO" if len(stamps) > 1 else "NONE"
            container.seek(stamps[0], stream=stream)
            frames = container.decode(stream)
            latest: list[Any] = []
            for stamp in stamps:
                try:
                    frame = next((frame for frame in chain(latest, frames) if frame.pts >= stamp), None)
                except self._av.FFmpegError:
                    frame = None
                if frame is None or frame.pts != stamp or frame.is_corrupt:
                    raise ValueError(f"{self.path.name} is damaged near {float(stamp * stream.time_base):.3f} s")
                latest = [frame]
                yield (_first_plane(frame) if self.is_depth else frame.to_ndarray(format="rgb24"))[None]


def _first_plane(frame: Any) -> np.ndarray:
    plane = frame.planes[0]
    rows = np.frombuffer(plane, "<u2").reshape(frame.height, plane.line_size // 2)
    return rows[:, : frame.width, None].copy()
