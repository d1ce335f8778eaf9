"""Arrays as text, so that a sampler's state is plain data that JSON and `torch.load` both take."""

import base64
import zlib

import numpy as np


def pack(array: np.ndarray) -> str:
    """Spell a flat array of int64 or float64."""
    return base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()


def unpack(text: str, dtype: type = np.int64) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).copy()
