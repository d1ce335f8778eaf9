"""Which fields the tools show as pictures, and where the picture is, however its axes are laid out."""

import numpy as np

from diskreplay.storage.manifest import Field
from diskreplay.tree import Key, name_of

_SHORTEST_SIDE = 16
_SHORTEST_SIDE_OF_FLOATS = 32
"""Two axes of floats are more likely a chunk of actions or a history of states, unless both are this long."""


def is_camera(key: Key, field: Field) -> bool:
    """Whether a field is a picture or a stack of them: two of its two to four axes are long."""
    if len(field.shape) not in (2, 3, 4) or key[0] in ("action", "reward") or field.dtype == object:
        return False
    is_matrix = len(field.shape) == 2 and field.dtype.kind in "fc" and "depth" not in name_of(key).lower()
    return sorted(field.shape)[-2] >= (_SHORTEST_SIDE_OF_FLOATS if is_matrix else _SHORTEST_SIDE)


def grey_or_colour(frames: np.ndarray) -> np.ndarray:
    """Return (frames, ...) images as (frames, height, width, 1 or 3).

    Channels may come first or last. Of a stack of frames the last is kept, and an alpha channel is dropped.
    """
    if frames.ndim == 5:
        stack_axis = 1 if frames.shape[1] < 16 else 4
        frames = frames.take(-1, stack_axis)
    if frames.ndim == 3:
        return frames[..., None]
    shortest_axis = min((3, 2, 1), key=lambda axis: frames.shape[axis])
    frames = np.moveaxis(frames, shortest_axis, -1)

    channels = frames.shape[-1]
    if channels == 4 and (frames[..., 3] == 255).all():  # opaque RGBA, and not four grey frames
        return frames[..., :3]
    return frames[..., -3:] if channels % 3 == 0 else frames[..., -1:]  # frames may be stacked along the channels
