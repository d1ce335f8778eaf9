"""Arrays of Python objects in .npy and .npz files, once the user has allowed pickles."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, nonzero, rotated
from diskreplay.formats.ingest.key_roles import END_FLAGS
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects.field_lookup import equal_rows, has_data, with_role, without_objects
from diskreplay.formats.objects.nested_values import named_arrays, simplified
from diskreplay.formats.objects.tables import tables_of


def unpack(table: Table, job: Job) -> Iterator[Table]:
    """Yield tables of numbers for a table that has arrays of objects."""
    if {"safe", "data", "Nstep"} <= table.arrays.keys():
        yield _cpprb(table.arrays, job)
        return
    if table.lengths is not None or table.roles:  # the reader knows the layout
        yield replace(table, arrays=without_objects(named_arrays(table.arrays), job))
        return
    names = list(table.arrays)
    is_mapped = any(side.startswith(f"{names[0]}/") for pair in job.mapping for side in pair)
    if len(names) == 1 and not is_mapped and not (has_data(names, job) and job.mapping):  # np.save(path, everything)
        yield from tables_of(table.arrays[names[0]], table.format, job)
    else:
        yield from tables_of(table.arrays, table.format, job)


def _cpprb(saved: dict[str, Array], job: Job) -> Table:
    if not np.asarray(saved["safe"]):
        raise InvalidInput("cpprb saved it with safe=False, in its own compressed form. Save it with safe=True.")
    if np.asarray(saved["Nstep"]):
        raise InvalidInput(
            "cpprb saved it with Nstep, so its rewards are sums over several steps. Save a buffer without Nstep."
        )
    arrays = without_objects(named_arrays(simplified(saved["data"])), job)
    oldest = _oldest_row(arrays, job)
    if oldest:
        job.assume("the buffer wrapped round, so it is read from the row where its observations jump")
        arrays = {name: rotated(array, oldest) for name, array in arrays.items()}
    return Table("cpprb .npz", arrays)


def _oldest_row(arrays: dict[str, Array], job: Job) -> int:
    """Find where a ring starts. cpprb does not save that, but a wrapped ring's last row leads into its first."""
    observations = list(with_role(arrays, ["observation"], job).values())
    following = list(with_role(arrays, ["next_observation"], job).values())
    if len(observations) != 1 or [array.shape for array in following] != [observations[0].shape]:
        return 0
    now = observations[0][:]
    then = following[0][:]
    if len(now) < 2 or not np.array_equal(then[-1], now[0]):
        return 0
    jumps = ~equal_rows(then[:-1], now[1:])
    unflagged = jumps.copy()
    for flag in with_role(arrays, END_FLAGS, job).values():
        unflagged &= ~nonzero(flag)[:-1]
    if np.count_nonzero(unflagged) == 1:
        return int(unflagged.argmax()) + 1
    job.assume("the buffer seems to have wrapped round, but where is not known, so its rows keep the saved order")
    return 0
