"""Copies and exports number each episode's steps from 0, so info says how many first steps a ring had evicted."""

from collections.abc import Iterator

import numpy as np

from diskreplay.block import Block, End
from diskreplay.store.view import View

EVICTED_STEPS = "evicted_steps"


def with_lost_heads(view: View, blocks: Iterator[Block]) -> Iterator[Block]:
    """Add that info to what `view.blocks` has just returned."""
    return with_evicted_steps(blocks, view.episodes.evicted_steps())


def with_evicted_steps(blocks: Iterator[Block], evicted: np.ndarray) -> Iterator[Block]:
    """Add that info to any blocks, given how many first steps each of their episodes lacks."""
    position = 0
    for block in blocks:
        counts = evicted[position : position + len(block.lengths)]
        if counts.any():
            infos = block.infos or [{}] * len(counts)
            block.infos = [
                {**info, EVICTED_STEPS: int(info.get(EVICTED_STEPS, 0)) + count} if count else info
                for info, count in zip(infos, counts.tolist(), strict=True)
            ]
        position += int(np.count_nonzero(block.ends != End.OPEN))
        yield block
