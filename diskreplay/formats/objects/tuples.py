"""Steps that are tuples, whose fields have no names. The positions are called 0, 1, 2, ... in messages and `--map`."""

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, is_real
from diskreplay.formats.ingest.key_roles import END_FLAGS, listing, map_option
from diskreplay.formats.ingest.table import Job
from diskreplay.formats.objects.field_lookup import equal_rows, has_data
from diskreplay.formats.objects.nested_values import why_not_numbers

_ORDERS: tuple[tuple[str, ...], ...] = (
    ("observation", "action", "reward", "next_observation"),
    ("observation", "action", "next_observation", "reward"),
    ("observation", "action", "reward", "next_observation", "done"),
    ("observation", "action", "next_observation", "reward", "done"),
    ("observation", "action", "reward", "done", "next_observation"),
    ("observation", "next_observation", "action", "reward", "done"),
    ("observation", "action", "reward", "next_observation", "terminated", "truncated"),
    ("observation", "action", "next_observation", "reward", "terminated", "truncated"),
)
"""The orders in common use. Those of one length differ in where the next observation stands."""
_COMPARED_ROWS = 1000

Parts = dict[str, Array]
"""The arrays at one position, by the rest of their names: several if a dict stands there."""


def roles_by_position(arrays: dict[str, Array], width: int, job: Job) -> dict[str, str]:
    """Return each position's field, if the values fit exactly one of the usual orders and the user has named none."""
    if has_data(arrays, job):
        return {}
    for name, array in arrays.items():
        if array.dtype.kind == "O" and "/" not in name and ("skip", name) not in job.mapping:
            raise InvalidInput(
                f"its steps are tuples, and position {why_not_numbers(name, array)}. Give it numbers of one shape in "
                f"every step, or leave it out: {map_option('skip', name)}."
            )
    positions = [_parts_at(position, arrays) for position in range(width)]
    fitting = [order for order in _ORDERS if len(order) == width and _fits(order, positions)]
    if len(fitting) > 1:
        fitting = [order for order in fitting if _mostly(_continues(order, positions))]
    if len(fitting) != 1:
        raise InvalidInput(
            f"its steps are tuples, and their values do not show which position is which. They are {listing(arrays)}. "
            "Name each position, as in --map observation=N --map action=N --map reward=N --map next_observation=N "
            "--map done=N."
        )
    order = fitting[0]
    job.assume(f"a step is ({', '.join(order)}) (otherwise name every position, as in --map observation=0)")
    return {str(position): role for position, role in enumerate(order)}


def _parts_at(position: int, arrays: dict[str, Array]) -> Parts:
    split = {name: name.partition("/") for name in arrays}
    return {rest: arrays[name] for name, (head, _, rest) in split.items() if head == str(position)}


def _fits(order: tuple[str, ...], positions: list[Parts]) -> bool:
    at = dict(zip(order, positions, strict=True))
    if not at["observation"] or _shapes(at["observation"]) != _shapes(at["next_observation"]):
        return False
    reward = _numbers(at["reward"])
    if reward is None or reward.dtype.kind == "b":
        return False
    flags = [_numbers(at[role]) for role in END_FLAGS if role in at]
    if any(flag is None or not np.isin(flag, (0, 1)).all() for flag in flags):
        return False
    # Two flags that are set together may as well be "done" and "terminated".
    return len(flags) < 2 or not np.all(np.array(flags), axis=0).any()


def _shapes(parts: Parts) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in parts.items()}


def _numbers(parts: Parts) -> np.ndarray | None:
    """Return the position's values if they are one number a step."""
    array = parts.get("")
    if array is None or not array.shape or not is_real(array) or set(array.shape[1:]) - {1}:
        return None
    return array[:].reshape(-1)


def _continues(order: tuple[str, ...], positions: list[Parts]) -> np.ndarray:
    """Flag the steps, among the first ones, whose next observation is the following step's observation."""
    following = positions[order.index("next_observation")]
    matches = []
    for name, observation in positions[0].items():
        later = observation[1 : _COMPARED_ROWS + 1]
        matches.append(equal_rows(later, following[name][: len(later)]))
    return np.asarray(np.logical_and.reduce(matches))


def _mostly(flags: np.ndarray) -> bool:
    return bool(2 * np.count_nonzero(flags) > len(flags))
