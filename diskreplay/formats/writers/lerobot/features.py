"""One column or camera of a LeRobot dataset: how its rows are written, described and summed up."""

import io
from concurrent.futures import Executor
from typing import Any

import numpy as np

from diskreplay.formats.readers.lerobot_metadata import depth_in, facts_in, names_in
from diskreplay.formats.writers import frames
from diskreplay.formats.writers.lerobot import layouts
from diskreplay.formats.writers.lerobot.layouts import pa
from diskreplay.formats.writers.lerobot.statistics import Statistics
from diskreplay.optional import require
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.images import channels_last, height_width_channels
from diskreplay.storage.manifest import Field
from diskreplay.store.meaning import DEPTH_DTYPES, DEPTH_LEVELS, as_distances, in_metres

_FRAMES_APART = 32
_SAMPLED_SIDE = 64
"""A camera's statistics are those of a grid of pixels in some of its frames, as LeRobot's own are."""


class DoesNotFit(Exception):
    """A camera's rows cannot go into a video as they are."""

    def __init__(self, feature: "Feature"):
        self.feature = feature


class Feature:
    """Numbers, or the base of the other kinds."""

    def __init__(self, name: str, row: Field, names: list[str] | None = None):
        self.name = name
        self.row = row
        self._names = names
        self._of_episode = Statistics()
        self._of_all = Statistics()

    def describe(self) -> dict[str, Any]:
        return {"dtype": self.row.dtype.name, "shape": list(self.row.shape or (1,)), "names": self._names}

    def describe_as(self, imported: dict[str, Any] | None) -> dict[str, Any]:
        """Prefer the description that it came with, since LeRobot joins only datasets that spell theirs alike."""
        ours = self.describe()
        return imported if imported and imported.get("dtype") == ours["dtype"] and self._is(imported, ours) else ours

    def add(self, rows: Any) -> Any:
        """Take the next rows of the episode, and return their Arrow column, or None if they are stored elsewhere."""
        self._count(rows)
        column = pa.array(rows.reshape(-1))
        for size in reversed(() if self.row.shape == (1,) else self.row.shape):  # LeRobot stores [1] as a number
            column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size, dtype=np.int32), column)
        return column

    def end_episode(self) -> dict[str, Any]:
        """Return the columns of the table of episodes that say where this one's frames are."""
        return {}

    def statistics_of_episode(self) -> dict[str, Any]:
        """Return those of the rows since the last call."""
        statistics, self._of_episode = self._of_episode, Statistics()
        return self._result(statistics)

    def notes(self) -> list[str]:
        return []

    def statistics(self) -> dict[str, Any]:
        return self._result(self._of_all)

    def close(self) -> None:
        pass

    def _is(self, imported: dict[str, Any], ours: dict[str, Any]) -> bool:
        return imported.get("shape") == ours["shape"] and names_in(imported) == ours["names"]

    def _count(self, values: np.ndarray) -> None:
        self._of_episode.add(values)
        self._of_all.add(values)

    def _result(self, statistics: Statistics) -> dict[str, Any]:
        return statistics.result()


class Text(Feature):
    def describe(self) -> dict[str, Any]:
        return {"dtype": "string", "shape": [1], "names": None}

    def add(self, rows: Any) -> Any:
        return pa.array(rows.tolist(), pa.string())

    def _result(self, statistics: Statistics) -> dict[str, Any]:
        return {}


class Distances(Feature):
    """A depth image as an array of numbers, where it cannot be an image."""

    def __init__(self, name: str, row: Field, depth: dict[str, Any]):
        self._depth = depth
        super().__init__(name, _without_levels(row, depth))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"info": {"is_depth_map": True, "depth_unit": _unit_of(self._depth)}}

    def add(self, rows: Any) -> Any:
        return super().add(as_written_distances(rows, self._depth))

    def notes(self) -> list[str]:
        return [f"{self.name} is written as an array of distances in {_unit_of(self._depth)}, and not as an image."]


def _unit_of(depth: dict[str, Any]) -> Any:
    return ("m" if depth.get("depth_unit") == "m" else "mm") if "depth_max" in depth else depth.get("depth_unit")


def _without_levels(row: Field, depth: dict[str, Any] | None) -> Field:
    """Only a video has a place for the scale of its levels."""
    return Field(DEPTH_DTYPES[_unit_of(depth)], row.shape) if depth and "depth_max" in depth else row


def as_written_distances(rows: Any, depth: dict[str, Any] | None) -> Any:
    return as_distances(rows, depth, _unit_of(depth)) if depth and "depth_max" in depth else rows


class Camera(Feature):
    """`depth` is what the store's attribute of that name says about the field."""

    def __init__(self, name: str, row: Field, depth: dict[str, Any] | None):
        super().__init__(name, row)
        self.size = height_width_channels(row.shape)
        self.depth = depth

    def describe(self) -> dict[str, Any]:
        info = {"is_depth_map": self.row.dtype != np.uint8}
        if self.depth and _unit_of(self.depth):
            info["depth_unit"] = _unit_of(self.depth)
        return {"dtype": "image", "shape": list(self.size), "names": ["height", "width", "channels"], "info": info}

    def _is(self, imported: dict[str, Any], ours: dict[str, Any]) -> bool:
        height, width, channels = self.size
        facts = facts_in(imported)
        return (
            imported.get("shape") in ([height, width, channels], [channels, height, width])
            and all(facts.get(name, value) == value for name, value in ours["info"].items())
            and depth_in(imported) == depth_in(ours)
        )

    def _sample(self, rows: Any) -> None:
        stride = max(1, max(self.size[:2]) // _SAMPLED_SIDE)
        for images in frames.pixels(rows[::_FRAMES_APART]):
            self._count(self._as_loaded(images[:, ::stride, ::stride]))

    def _as_loaded(self, images: np.ndarray) -> np.ndarray:
        return images / 255 if images.dtype == np.uint8 else images

    def _result(self, statistics: Statistics) -> dict[str, Any]:
        return statistics.result((-1, 1, 1))


class Images(Camera):
    """A file for each frame, in the rows: a JPEG as it is stored, floats as a TIFF, and anything else as a PNG."""

    def __init__(self, name: str, row: Field, depth: dict[str, Any] | None, threads: Executor):
        super().__init__(name, _without_levels(row, depth), depth)
        self._threads = threads
        self._has_png = False

    def notes(self) -> list[str]:
        if not self._has_png:
            return []
        advice = " For a video, first convert the store with --codec h264." if self.size[2] == 3 else ""
        kind = "TIFF" if self.row.dtype.kind == "f" else "PNG"
        return [f"{self.name} is written as {kind} images, which lose nothing and are large.{advice}"]

    def add(self, rows: Any) -> Any:
        rows = as_written_distances(rows, self.depth)
        self._sample(rows)
        if isinstance(rows, Encoded) and rows.codec.startswith("jpeg") and rows.codec != "jpeg:bgr":
            files = [file for (file,) in rows.frames]
        else:
            self._has_png = True
            files = [file for images in frames.pixels(rows) for file in self._threads.map(_as_file, images)]
        columns = [pa.array(files, pa.binary()), pa.nulls(len(files), pa.string())]
        return pa.StructArray.from_arrays(columns, ["bytes", "path"])


class LinkedImages(Camera):
    """Described as `Images` are, and left in the store."""

    def __init__(self, name: str, row: Field, depth: dict[str, Any] | None):
        super().__init__(name, _without_levels(row, depth), depth)

    def add(self, rows: Any) -> None:
        self._sample(as_written_distances(rows, self.depth))


def _as_file(image: np.ndarray) -> bytes:
    file = io.BytesIO()
    pixels = np.ascontiguousarray(image[..., 0] if image.shape[2] == 1 else image)
    options = {"format": "TIFF"} if image.dtype.kind == "f" else {"format": "PNG", "compress_level": 1}
    require("PIL.Image", "images").fromarray(pixels).save(file, **options)
    return file.getvalue()


class Video(Camera):
    """The stored packets as they are, or the levels of a depth video, encoded again without loss."""

    def __init__(self, name: str, row: Field, depth: dict[str, Any] | None, fps: float, layout: layouts.FolderLayout):
        from diskreplay.formats.writers import video_file  # It needs PyAV.

        super().__init__(name, row, depth)
        self._layout = layout
        self._fps = fps
        self._new_file = video_file.VideoWriter
        self._stream = video_file.PacketStream(row)
        self._file: video_file.VideoWriter | None = None
        self._file_number = 0
        self._first_frame: int | None = None
        """Where in the file the current episode starts."""

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        height, width, channels = self.size
        video: dict[str, Any] = {"height": height, "width": width, "channels": channels, "fps": self._fps}
        if self.depth is None:
            video |= {"codec": self._stream.codec, "pix_fmt": self._stream.pixel_format}
        else:
            video |= {"codec": "hevc", "pix_fmt": "gray12le"}
            video |= {name: value for name, value in self.depth.items() if name != "depth_unit"}
        described["info"] |= {f"video.{name}": value for name, value in video.items()} | {"has_audio": False}
        return described | {"dtype": "video"}

    def add(self, rows: Any) -> None:
        if self._file is None:
            self._file = self._new_file(self._layout.video_file(self.name, self._file_number), self._fps)
        if self.depth is not None:
            if rows.max() >= DEPTH_LEVELS:
                raise DoesNotFit(self)
            self._file.add_depth(channels_last(rows, self.row.shape))
        else:
            packets = self._stream.packets(rows)
            # Frames that only lead up to the first row can lie between two episodes, but not inside one.
            if packets is None or (len(packets) > len(rows) and self._first_frame is not None):
                raise DoesNotFit(self)
            if not self._layout.shares_files:  # the episode must start at 0, and players skip what comes before
                self._file.frames -= len(packets) - len(rows)
            self._file.add_packets(self._stream.codec, packets)
        if self._first_frame is None:
            self._first_frame = self._file.frames - len(rows)
        self._sample(rows)

    def end_episode(self) -> dict[str, Any]:
        assert self._file is not None and self._first_frame is not None
        times = {"from_timestamp": self._first_frame / self._fps, "to_timestamp": self._file.frames / self._fps}
        place = layouts.place_of(self._file_number) | times
        self._first_frame = None
        if self._file.size >= layouts.VIDEO_FILE_MB << 20 or not self._layout.shares_files:
            self.close()
            self._file_number += 1
            self._stream.restart()
        return {f"videos/{self.name}/{name}": value for name, value in place.items()}

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _as_loaded(self, images: np.ndarray) -> np.ndarray:
        """LeRobot keeps a depth video's statistics in the unit that it was recorded in."""
        if self.depth is None:
            return super()._as_loaded(images)
        metres = in_metres(images, self.depth)
        return metres if self.depth.get("depth_unit") == "m" else metres * 1000
