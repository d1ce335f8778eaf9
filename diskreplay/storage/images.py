"""Which rows are images, where their axes are, and how to give them another size."""

from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.storage import threads
from diskreplay.storage.manifest import Field

Size = tuple[int, int]
"""Height and width."""

_CHANNELS = (1, 3, 4)
_SHORTEST_SIDE = 16
"""Anything smaller is more likely a grid of symbols or a list of points than a picture."""
_LONGEST_SIDE = 1 << 14
_MOST_LABELS = 16


def has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in _CHANNELS and shape[2] not in _CHANNELS


def height_width_channels(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The sizes of an image of two or three axes, whichever order it has them in."""
    if has_channels_first(shape):
        return shape[1], shape[2], shape[0]
    return shape[0], shape[1], shape[2] if len(shape) == 3 else 1


def channels_last(rows: np.ndarray, stored_shape: tuple[int, ...]) -> np.ndarray:
    """View rows, which may have been resized from `stored_shape`, as (rows, height, width, channels)."""
    if len(stored_shape) == 2:
        return rows[..., None]
    return rows.transpose(0, 2, 3, 1) if has_channels_first(stored_shape) else rows


def is_picture(row: Field) -> bool:
    """Whether rows look like a camera's: grey, colour or depth. Two axes of floats could be anything."""
    if len(row.shape) not in (2, 3):
        return False
    height, width, channels = height_width_channels(row.shape)
    is_float_image = row.dtype.kind == "f" and len(row.shape) == 3
    has_pixels = row.dtype in (np.uint8, np.uint16) or is_float_image
    return has_pixels and channels in _CHANNELS and min(height, width) >= _SHORTEST_SIDE


def as_size(size: Any) -> Size:
    """Check a user's (height, width)."""
    sides = tuple(size) if isinstance(size, tuple | list) else ()
    are_whole = all(isinstance(side, int | np.integer) and not isinstance(side, bool) for side in sides)
    if len(sides) != 2 or not are_whole or not all(0 < side <= _LONGEST_SIDE for side in sides):
        raise InvalidInput(f"image_size has {size!r}. Give (height, width) in pixels, such as (224, 224).")
    return int(sides[0]), int(sides[1])


def resized_shape(shape: tuple[int, ...], size: Size) -> tuple[int, ...]:
    return (shape[0], *size) if has_channels_first(shape) else (*size, *shape[2:])


def resize_rows(rows: np.ndarray, out: np.ndarray, positions: np.ndarray) -> None:
    """Resize each of `rows` into its position in `out`, on as many cores as that is worth."""
    sources = channels_last(rows, rows.shape[1:])
    targets = channels_last(out, rows.shape[1:])
    calls = [(source, targets[position]) for source, position in zip(sources, positions.tolist(), strict=True)]
    threads.share(resize, calls, 8 * rows.nbytes)


def resize(image: np.ndarray, target: np.ndarray) -> None:
    """Fill `target` from `image`. Both are (height, width, channels).

    Pictures of bytes, and floats in colour, are blended. Anything else takes the nearest pixel: a blend of a near and
    a far surface would be a point in the air between them, and a blend of two labels would be a third.
    """
    if image.shape == target.shape:
        target[...] = image
    elif (image.dtype == np.uint8 and not _has_labels(image)) or (image.dtype.kind == "f" and image.shape[2] == 3):
        from diskreplay.storage.blending import blend  # here, so that only resizing loads Numba

        blend(image, target)
    else:
        lines = _nearest(image.shape[0], target.shape[0])
        columns = _nearest(image.shape[1], target.shape[1])
        target[...] = image.take(lines, 0).take(columns, 1)


def _has_labels(image: np.ndarray) -> bool:
    """Whether an image of bytes could be a mask: it has one channel, and few levels or large flat areas."""
    if image.shape[2] > 1:
        return False
    levels = np.count_nonzero(np.bincount(image.ravel()))
    return bool(levels <= _MOST_LABELS or 2 * np.count_nonzero(image[:, 1:] != image[:, :-1]) < image.size)


def _nearest(old: int, new: int) -> np.ndarray:
    """For each new pixel along an axis, the old one under its centre."""
    return (2 * np.arange(new) + 1) * old // (2 * new)
