"""Turn a camera's frames into pictures that a browser can draw."""

import colorsys
import io
import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from diskreplay.store.meaning import in_metres
from diskreplay.tools.flags.reading import real, step_bytes
from diskreplay.tools.pictures import grey_or_colour
from diskreplay.tools.viewer.episode_steps import EpisodeSteps, Outdated
from diskreplay.tree import Key, name_of

LONGEST_SIDE = 960
LOSSLESS_PIXELS = 1 << 16
"""Frames up to this size, such as a game's, are sent as PNG. Larger ones are sent as JPEG."""

_DEPTH_STOPS = np.array([[255, 236, 150], [250, 150, 60], [205, 65, 105], [110, 45, 150], [30, 35, 100]])
_DEPTH_COLOURS = np.stack(
    [np.interp(np.arange(256), np.linspace(0, 255, len(_DEPTH_STOPS)), channel) for channel in _DEPTH_STOPS.T], axis=1
).astype(np.uint8)
"""From near to far. The legend in static/style.css has the same colours."""
_LABEL_COLOURS = np.array(
    [(0, 0, 0), *(colorsys.hsv_to_rgb(label * 0.382 % 1, 0.7, 255 - label % 3 * 50) for label in range(255))], np.uint8
)
_DARK = 32
"""Whole numbers that all stay below this are labels, and not a picture."""
_SCALE_BYTES = 128 << 20
"""A scale comes from all of an episode's frames if they fit in this, and otherwise from evenly spaced ones."""
_SCALE_SIDE = 128


class Scale(NamedTuple):
    """How a camera's values become colours. It is fixed for a whole episode, so that the picture does not flicker."""

    kind: Literal["picture", "depth", "labels"]
    low: float
    high: float


def camera(steps: EpisodeSteps, key: Key, depth: dict[str, Any] | None) -> dict[str, Any]:
    """Describe a camera. `depth` is what the store's attribute of that name says about it."""
    name = name_of(key)
    dtype = steps.view.fields[key].dtype
    portions = _frames_for_scale(steps, key)
    first = next(portions, None)
    if first is None:
        raise Outdated("its steps are being evicted.")
    height, width, channels = first.shape[1:]
    is_mask = channels == 1 and dtype.kind in "iu" and re.search("mask|seg|label", name.lower())
    is_depth = channels == 1 and not is_mask and (depth is not None or dtype == np.uint16 or "depth" in name.lower())
    low, high = math.inf, -math.inf
    for frames in chain([first], portions):
        if is_depth:  # A sensor's stray readings would flatten the scale.
            stride = math.ceil(max(height, width) / _SCALE_SIDE)
            measured = [frame[_is_measured(frame)] for frame in frames[:, ::stride, ::stride]]
            values = np.ravel([np.quantile(each.astype(np.float32), [0.01, 0.99]) for each in measured if each.size])
        else:
            values = frames[np.isfinite(frames)]
        if values.size:
            low, high = min(low, float(values.min())), max(high, float(values.max()))
        if dtype == np.uint8 and high >= _DARK and not is_depth and not is_mask:
            low, high = 0, 255
            break
    if low > high:
        low, high = 0, 1
    scale = Scale("depth", low, high) if is_depth else Scale("picture", min(0, low), high)
    if is_mask or (channels == 1 and not is_depth and dtype.kind in "iu" and 1 < high < _DARK):
        scale = Scale("labels", low, high)
    return {"name": name, "width": width, "height": height, "scale": scale, **_legend(scale, depth)}


def _frames_for_scale(steps: EpisodeSteps, key: Key) -> Iterator[np.ndarray]:
    """The first frame comes alone, since for most cameras it settles the scale."""
    extent = steps.extent()
    most = _SCALE_BYTES // step_bytes(steps.view, [key]) + 1
    spans = [(extent.first, extent.first + 1), (extent.first + 1, extent.stop)]
    if extent.stop - extent.first > most:
        starts = np.linspace(extent.first, extent.stop - 1, min(most, 256)).astype(int).tolist()
        spans = [(start, start + 1) for start in starts]
    for start, stop in spans:
        for _, block in steps.portions([key], start, stop):
            yield grey_or_colour(real(block.data[key][: len(block)]))


def _legend(scale: Scale, depth: dict[str, Any] | None) -> dict[str, Any]:
    """The ends of the scale. The levels of a LeRobot depth video are turned into metres."""
    ends = np.array([scale.low, scale.high])
    if depth and "depth_max" in depth:
        return {"ends": in_metres(ends, depth), "unit": "m"}
    return {"ends": ends, "unit": str((depth or {}).get("depth_unit") or "")}


def film(frames: np.ndarray, scale: Scale) -> tuple[bytes, str]:
    """Encode frames as one picture, each below the one before. Return it with its media type."""
    frames = grey_or_colour(real(frames))
    stride = math.ceil(max(frames.shape[1:3]) / LONGEST_SIDE)
    frames = frames[:, ::stride, ::stride]
    if scale.kind == "labels":
        labels = frames[..., 0].astype(np.int64)
        pixels = _LABEL_COLOURS[np.where(labels, (labels - 1) % 255 + 1, 0)]
    else:
        pixels = _as_bytes(frames, scale.low, scale.high)
    if scale.kind == "depth":
        pixels = _DEPTH_COLOURS[pixels[..., 0]] * _is_measured(frames)

    _, height, width, channels = pixels.shape
    picture = Image.fromarray(pixels.reshape(-1, width, 3) if channels == 3 else pixels.reshape(-1, width))
    encoded = io.BytesIO()
    if height * width <= LOSSLESS_PIXELS or scale.kind == "labels":
        picture.save(encoded, "PNG", compress_level=1)
        return encoded.getvalue(), "image/png"
    picture.save(encoded, "JPEG", quality=88, subsampling=0)  # subsampled colour would bleed from frame to frame
    return encoded.getvalue(), "image/jpeg"


def _is_measured(depth: np.ndarray) -> np.ndarray:
    """Sensors give 0, NaN or infinity where they have no reading."""
    return np.isfinite(depth) & (depth != 0)


def _as_bytes(frames: np.ndarray, low: float, high: float) -> np.ndarray:
    if frames.dtype == np.uint8 and (low, high) == (0, 255):
        return frames
    with np.errstate(all="ignore"):
        levels = (frames.astype(np.float32) - low) * (255 / (high - low or 1))
    return np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
