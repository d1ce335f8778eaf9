"""What TensorFlow Datasets' features.json says about each feature, and how to decode its values."""

import zlib
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import media
from diskreplay.formats.arrays.lazy import MAX_STEP_BYTES, TEXT, Array, Shape, check_depth, streamed
from diskreplay.formats.readers.tfrecord import Values

_PNG_BIT_DEPTH = 24
"""The offset of the bits a channel in a PNG file."""


@dataclass(frozen=True)
class TfdsFeature:
    """One leaf of the description. Its shape leaves out the axis of steps, and has -1 for a size that may vary."""

    encoding: str
    """One of "none", "bytes" and "zlib" for a tensor; otherwise "image" or "unsupported"."""
    dtype: str = ""
    shape: Shape = ()


def leaves(description: dict[str, Any], name: str = "") -> dict[str, TfdsFeature]:
    """Return the features under a description, by the names that they have in an example."""
    check_depth(name, name.count("/"))
    if "featuresDict" in description:
        found: dict[str, TfdsFeature] = {}
        for key, child in description["featuresDict"].get("features", {}).items():
            found |= leaves(child, f"{name}/{key}" if name else key)
        return found
    if "sequence" in description and name == "steps":
        return leaves(description["sequence"]["feature"], name)
    if "tensor" in description:
        tensor = description["tensor"]
        return {name: TfdsFeature(tensor.get("encoding", "none").lower(), tensor["dtype"], _shape(tensor))}
    if "image" in description:
        image = description["image"]
        return {name: TfdsFeature("image", image.get("dtype", "uint8"), _shape(image))}
    if "text" in description:
        return {name: TfdsFeature("none", "string")}
    if "classLabel" in description:
        return {name: TfdsFeature("none", "int64")}
    return {name: TfdsFeature("unsupported")}


def _shape(described: dict[str, Any]) -> Shape:
    return tuple(int(size) for size in described.get("shape", {}).get("dimensions", ()))


def is_supported(feature: TfdsFeature) -> bool:
    if feature.encoding == "image":
        return True
    if feature.dtype in ("string", "str"):
        return not feature.shape
    return feature.encoding in ("none", "bytes", "zlib") and -1 not in feature.shape and feature.dtype != "bfloat16"


def decode(name: str, feature: TfdsFeature, values: Values) -> Array:
    """Return an array with a row for each step of the episode, or one row if the feature is the episode's own."""
    if feature.encoding == "image":
        return _images(name, feature, list(values))
    if feature.dtype in ("string", "str"):
        return np.array([value.decode(errors="replace") for value in values], TEXT)
    dtype = np.dtype(feature.dtype)
    size = prod(feature.shape)
    if not size:
        return np.empty(0, dtype)
    if feature.encoding == "none":
        return np.asarray(values).astype(dtype).reshape(-1, *feature.shape)

    row_bytes = size * dtype.itemsize
    if row_bytes > MAX_STEP_BYTES:
        raise InvalidInput(f"one step of {name} is over the limit of {MAX_STEP_BYTES >> 20} MiB. Skip it with --map.")

    def row(content: bytes) -> np.ndarray:
        if feature.encoding == "zlib":
            content = zlib.decompressobj().decompress(content, row_bytes + 1)
        return np.frombuffer(content, dtype).reshape(1, *feature.shape)

    return streamed((len(values), *feature.shape), dtype, lambda: map(row, values))


def _images(name: str, feature: TfdsFeature, files: list[bytes]) -> Array:
    if not files:
        return np.empty(0)
    first = _pixels(name, feature, files[0])
    shape = first.shape

    def row(content: bytes) -> np.ndarray:
        pixels = _pixels(name, feature, content)
        if pixels.shape != shape:
            raise InvalidInput(
                f"{name} has images of the shapes {shape} and {pixels.shape}. Leave it out with --map skip=KEY."
            )
        return pixels[None]

    return media.with_files(streamed((len(files), *shape), feature.dtype, lambda: map(row, files)), files, first)


def _pixels(name: str, feature: TfdsFeature, content: bytes) -> np.ndarray:
    channels = feature.shape[2] if feature.dtype == "uint8" and len(feature.shape) == 3 else None
    pixels = media.decode(content, channels)
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    if feature.dtype == "float32":  # TFDS keeps a float's four bytes as the four channels of a PNG
        return np.ascontiguousarray(pixels).view("<f4")
    is_narrowed = content.startswith(b"\x89PNG") and content[_PNG_BIT_DEPTH] == 16 and pixels.itemsize == 1
    if is_narrowed or feature.shape[2:] not in (pixels.shape[2:], (-1,)):
        raise InvalidInput(
            f"{name} has images that Pillow does not decode to {feature.dtype} {feature.shape}. Leave it out with "
            "--map skip=KEY."
        )
    return pixels.astype(feature.dtype, copy=False)
