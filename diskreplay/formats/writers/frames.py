"""What the two formats with video share: the frame rate, and each episode's rows with images still encoded."""

from collections.abc import Iterator
from math import isfinite
from typing import Any

import numpy as np

from diskreplay.block import Block, End
from diskreplay.errors import InvalidInput
from diskreplay.formats.writers.job import BLOCK_BYTES, ExportJob
from diskreplay.storage.images import channels_last
from diskreplay.tree import Key


def frame_rate(job: ExportJob, default: int | None = None) -> float:
    fps = job.attrs.get("fps")
    if fps is None and default is None:
        raise InvalidInput(
            f"{job.view.path} does not say how many steps a second it has, and a policy would run at whatever rate the "
            "dataset states. Give it with --fps (fps=), or once and for all with store.update_attrs({'fps': RATE})."
        )
    if fps is None:
        job.notes.append(f"The store has no attribute fps, so {default} is written. Give --fps (fps=) otherwise.")
        fps = default
    if isinstance(fps, bool) or not isinstance(fps, int | float) or not isfinite(fps) or not 0.001 <= fps <= 1e6:
        raise InvalidInput(f"fps is {fps!r}, which is no frame rate. Give one with --fps (fps=), such as 30.")
    return int(fps) if fps == int(fps) else fps


def pieces(job: ExportJob, keys: list[Key]) -> Iterator[tuple[Block, bool]]:
    """Yield each piece of an episode as a block of its own, with whether the episode ends there."""
    steps = 0
    for block in job.view.blocks(keys, BLOCK_BYTES, encoded=True):
        for piece in block.pieces():
            yield piece, piece.ends[0] != End.OPEN
        steps += len(block)
        job.progress(steps, max(steps, job.steps))


def pixels(rows: Any) -> Iterator[np.ndarray]:
    """Yield images as (rows, height, width, channels), decoding a few MiB at a time."""
    shape = rows.shape[1:]
    size = max(1, BLOCK_BYTES // (rows.dtype.itemsize * int(np.prod(shape))))
    for start in range(0, len(rows), size):
        yield channels_last(np.asarray(rows[start : start + size]), shape)
