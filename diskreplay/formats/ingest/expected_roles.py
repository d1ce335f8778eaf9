"""The roles that a table's arrays will get, for a reader that has to know before it has read them."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.ingest.assignment import join_columns
from diskreplay.formats.ingest.field_choices import choose_fields
from diskreplay.formats.ingest.key_roles import SPELLINGS, column_role, is_needed, numbered
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.store.schema import REQUIRED


def roles_of(names: Iterable[str], job: Job) -> Mapping[str, str]:
    """Return each name's role, or "" for an extra.

    The pipeline's own choice is tried on stand-ins. A name goes by itself if that finds no observation and action, or
    if `--map` chooses among its columns.
    """
    return _roles_of(tuple(names), tuple(job.mapping))


def wanted_roles(names: Iterable[str], job: Job) -> dict[str, str]:
    """Like `roles_of`, for only the arrays whose flaws stop the import."""
    return {name: role for name, role in roles_of(names, job).items() if is_needed(role, name, job)}


@lru_cache(16)  # every episode of a list asks
def _roles_of(names: tuple[str, ...], mapping: tuple[tuple[str, str], ...]) -> dict[str, str]:
    trial = Job(list(mapping))
    stand_in = np.zeros(1)
    selections = {key: key.partition("[")[0] for _, key in mapping if key.endswith("]") and key not in names}
    arrays = join_columns({name: stand_in for name in (*names, *selections) if name}, trial)
    try:
        choices = choose_fields(arrays, Table("", arrays), trial)
    except InvalidInput:  # the pipeline will say so, with the true shapes
        choices = []
    is_complete = {choice.role for choice in choices}.issuperset(REQUIRED)
    chosen = {choice.name: choice.role for choice in choices if choice.role in SPELLINGS}

    def role(name: str) -> str:
        if is_complete and not name.startswith(tuple(selections.values())):
            return chosen.get(name if name in arrays else numbered(name)[0], "")
        return chosen.get(name) or column_role(name, trial)

    return {name: role(name) for name in names}
