"""Look up fields among named arrays before the pipeline assigns them, to tell how a dataset is arranged."""

from collections.abc import Collection, Mapping

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import media
from diskreplay.formats.arrays.lazy import Array, text_array
from diskreplay.formats.ingest.expected_roles import roles_of
from diskreplay.formats.ingest.key_roles import SKIP, map_option, named_role, numbered
from diskreplay.formats.ingest.table import Job
from diskreplay.formats.objects.nested_values import why_not_numbers
from diskreplay.store.schema import REQUIRED


def has_data(names: Collection[str], job: Job) -> bool:
    """Whether any of the names is that of an observation or an action. Settings such as `obs_keys` do not count."""
    return any(named_role(name, job) in REQUIRED for name in names)


def with_role(arrays: Mapping[str, Array], roles: Collection[str], job: Job) -> dict[str, Array]:
    return {name: arrays[name] for name, role in roles_of(arrays, job).items() if role in roles}


def without_objects(arrays: dict[str, Array], job: Job, where: str = "") -> dict[str, Array]:
    """Leave out the extras that are not numbers or text, with a note. Refuse if any other array is not."""
    roles = roles_of(arrays, job)
    kept = {}
    for name, array in arrays.items():
        if array.dtype.kind != "O" or media.holds_files(array):
            kept[name] = array
            continue
        role = roles[name]
        if role == "action" and (labels := _tuples_of_words(array)):
            kept[name] = text_array(labels)
        elif role in ("", SKIP, "episode"):
            job.skip(f"{name}: missing in some rows, or not numbers of one shape")
        else:
            # Without a flag, the episodes that it parts would run together.
            can_go = role in ("reward", "next_observation") or (role in REQUIRED and numbered(name)[1] is not None)
            advice = f", or leave it out: {map_option('skip', name)}" if can_go else ""
            raise InvalidInput(
                f"{where}{why_not_numbers(name, array)}. Give it numbers of one shape in every row{advice}."
            )
    return kept


def _tuples_of_words(array: Array) -> list[str]:
    """Spell actions such as (1, "clockwise") as Python prints them, if all are of that kind."""
    rows = array[:].tolist() if len(array.shape) == 1 else []
    if all(isinstance(row, tuple | list) and any(isinstance(part, str) for part in row) for row in rows):
        return [repr(tuple(row)) for row in rows]
    return []


def equal_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Flag the rows in which two arrays of one shape are equal."""
    return np.asarray((first == second).all(axis=tuple(range(1, first.ndim))))
