"""Keep every k-th step of each episode, standing for the k steps that begin there."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from math import prod

import numpy as np

from diskreplay.block import Block, End, ranges
from diskreplay.store.schema import REWARD
from diskreplay.tree import Key

_STEPS: Key = (0,)
"""Beside the fields of a folded block: how many steps each of its steps stands for."""
_WIDEST_STATE = 256
_MOST_MISFIT = 0.3
_MOST_COMPARED = 2000


def skip_frames(
    blocks: Iterable[Block], every: int, summed: Collection[Key] = (), averaged: Collection[Key] = ()
) -> Iterator[Block]:
    """Fold each group of `every` steps into its first, with the group's summed reward and any termination in it.

    An episode's last group may be shorter. Ends and final observations stay. A group that spans blocks is carried as
    one folded step, so memory does not depend on `every`. Sums and averages come as float64.
    """
    carried: Block | None = None
    carried_steps = 0
    for block in blocks:
        totals = [key for key in (REWARD, *summed, *averaged) if key in block.data]
        folded = _fold(block, every, carried_steps, totals)
        if carried is not None:
            _join_halves(folded, carried, totals)
        _mend_unknown_finals(folded)

        carried_steps = _steps_in_unfinished_group(block, every, carried_steps)
        complete = len(folded) - 1 if carried_steps else len(folded)
        carried = folded.slice(complete, complete + 1) if carried_steps else None
        if not complete:
            continue
        ready = folded.slice(0, complete) if carried_steps else folded
        steps = ready.data.pop(_STEPS)
        for key in totals:
            if key in averaged:
                ready.data[key] = (ready.data[key].T / steps).T
        yield ready


def state_moved_by(block: Block, action: Key) -> Key | None:
    """Return a part of the observation that moves by about this action at each step, if there is one."""
    rows = block.observation_rows
    known = np.setdiff1d(np.arange(len(block)), (np.cumsum(block.lengths) - 1)[~block.final])[:_MOST_COMPARED]
    if len(known) < 2:
        return None
    actions = block.data[action][known].reshape(len(known), -1).astype(np.float64)
    actions = actions[:, actions.any(axis=0)]
    for key, states in block.data.items():
        if key[0] == "observation" and states.dtype.kind not in "OU" and actions.size:
            moves = (states[rows[known] + 1].astype(np.float64) - states[rows[known]]).reshape(len(known), -1)
            with np.errstate(all="ignore"):
                # The squared distance between each element of the action and each element's moves.
                sizes = np.square(actions).sum(axis=0)[:, None]
                misfits = sizes - 2 * actions.T @ moves + np.square(moves).sum(axis=0)
                if (misfits < _MOST_MISFIT**2 * sizes).any(axis=1).mean() >= 0.5:
                    return key
    return None


def could_be_state(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return dtype.kind == "f" and 0 < prod(shape) <= _WIDEST_STATE


def _fold(block: Block, every: int, carried_steps: int, totals: list[Key]) -> Block:
    """Fold one block, whose first group began `carried_steps` before it. The `totals` come back as float64."""
    head_starts = np.zeros_like(block.lengths)
    head_starts[0] = carried_steps
    lengths = (block.lengths + head_starts + every - 1) // every

    piece_of_group = np.repeat(np.arange(len(lengths)), lengths)
    group_in_piece = ranges(np.zeros_like(lengths), lengths)
    step_in_piece = np.maximum(group_in_piece * every - head_starts[piece_of_group], 0)
    steps = block.starts[piece_of_group] + step_in_piece
    # Each piece has one more observation than steps, which stays as its last.
    observations = np.insert(steps + piece_of_group, np.cumsum(lengths), _closing_rows(block))

    data = {key: array[observations if key[0] == "observation" else steps] for key, array in block.data.items()}
    data |= {key: np.add.reduceat(block.data[key], steps, dtype=np.float64) for key in totals}
    data[_STEPS] = np.diff(steps, append=len(block))
    terminated, _ = block.flags()
    return replace(block, data=data, lengths=lengths, terminated=np.logical_or.reduceat(terminated, steps))


def _join_halves(folded: Block, carried: Block, totals: list[Key]) -> None:
    """Make the first step of `folded` stand for the whole group, which began in `carried`."""
    for key, array in folded.data.items():
        if key in (*totals, _STEPS):
            array[0] += carried.data[key][0]
        elif array.dtype.kind == "U":  # a block's strings are only as wide as its longest
            folded.data[key] = np.concatenate([carried.data[key][:1], array[1:]])
        else:
            array[:1] = carried.data[key][:1]
    assert folded.terminated is not None and carried.terminated is not None
    folded.terminated[0] |= carried.terminated[0]


def _mend_unknown_finals(folded: Block) -> None:
    """The row of an unknown final observation must repeat the row before it, which is now another one."""
    unknown = _closing_rows(folded)[~folded.final]
    for key, array in folded.data.items():
        if key[0] == "observation":
            array[unknown] = array[unknown - 1]


def _steps_in_unfinished_group(block: Block, every: int, carried_steps: int) -> int:
    """Count the steps so far of the group that goes on in the next block, if there is one."""
    if block.ends[-1] != End.OPEN:
        return 0
    steps = int(block.lengths[-1])
    if len(block.lengths) == 1:
        steps += carried_steps
    return steps % every


def _closing_rows(block: Block) -> np.ndarray:
    return np.cumsum(block.lengths + 1) - 1
