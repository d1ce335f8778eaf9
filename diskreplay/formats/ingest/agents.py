"""Tables in which several agents share each step, so that rewards and flags have a value for each agent."""

from dataclasses import replace
from math import prod

import numpy as np

from diskreplay.formats.arrays.lazy import Array, Lazy, is_real
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.key_roles import END_FLAGS, FLAGS
from diskreplay.formats.ingest.table import Job


def with_shared_flags(named: Named, job: Job) -> Named:
    """Give each step one flag of each kind. The agents' own flags become extras."""
    flags = {
        str(key[0]): array
        for key, array in named.arrays.items()
        if key[0] in FLAGS and is_real(array) and prod(array.shape[1:]) > 1
    }
    if not flags:
        return named
    job.assume("an episode ends at a step where every agent's does, and is terminated if every agent's is")
    arrays = dict(named.arrays)
    names = dict(named.names)
    for role, array in flags.items():
        arrays[role,] = _shared(role, flags)
        arrays[f"agent_{role}",] = array
        names[f"agent_{role}",] = names[role,]
    return replace(named, arrays=arrays, names=names)


def _shared(role: str, flags: dict[str, Array]) -> Array:
    def read(start: int, stop: int) -> np.ndarray:
        rows = {name: array[start:stop].reshape(stop - start, -1) != 0 for name, array in flags.items()}
        if role == "not_done":
            return rows[role].any(axis=1)
        if role != "truncated":
            return rows[role].all(axis=1)
        # Some agents may have terminated by the time that the others run out of time.
        ended = np.logical_or.reduce([rows[name] for name in END_FLAGS if name in rows])
        return rows[role].any(axis=1) & ended.all(axis=1)

    return Lazy(flags[role].shape[:1], np.dtype(bool), read)
