"""Whether a row holds the action and reward that follow its observation, or those that led to it."""

from collections.abc import Collection, Mapping

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, chunks_of, nonzero
from diskreplay.formats.ingest.table import Job

LATE = {"aligned": (), "late-reward": ("reward", "discount"), "late-action-reward": ("action", "reward", "discount")}
"""For each layout of rows, the arrays whose values are one row after their step's observation."""
_MEANINGS = {
    "aligned": "the action taken at its observation and the reward for it",
    "late-reward": "the action taken at its observation and the reward that led to it, as in DreamerV3",
    "late-action-reward": "the action and the reward that led to its observation, as in DreamerV2 and DrQ",
}


def are_dummies(action: Array, rows: np.ndarray) -> bool:
    """Whether the flagged rows, and no others, hold zeros that no policy would choose. A discrete 0 may be real."""
    if action.dtype.kind not in "biuf" or rows.all() or not rows.any() or not np.array_equal(~nonzero(action), rows):
        return False
    one_hot = True
    for chunk in chunks_of(action):
        values = chunk.reshape(len(chunk), -1)
        if action.dtype.kind == "f" and (values.shape[1] > 1 or (values > np.floor(values)).any()):
            return True
        one_hot &= values.shape[1] > 1 and values.min() >= 0 and values.sum(1).max() <= 1
    return one_hot


def choose(fits: Collection[str], arrays: Mapping[str, Array], job: Job, *, alike: bool = False) -> str:
    """Return the layout that fits, or the first of several that are `alike` in the steps that they give."""
    listed = [layout for layout in LATE if layout in fits]
    if len(listed) != 1 and not alike:
        options = "; ".join(f"--layout {layout} if it holds {_MEANINGS[layout]}" for layout in listed or LATE)
        raise InvalidInput(f"its values do not show which step a row's action and reward belong to. Pass {options}.")
    earlier = job.fitting.setdefault(frozenset(arrays), listed)
    shared = [layout for layout in listed if layout in earlier]
    if not shared:
        raise InvalidInput(
            f"a row seems to hold {_MEANINGS[listed[0]]}, but in an earlier file with the same keys, "
            f"{_MEANINGS[earlier[0]]}. Pass --layout {listed[0]} or --layout {earlier[0]} for all of them, or "
            "import them separately."
        )
    job.fitting[frozenset(arrays)] = shared
    return shared[0]
