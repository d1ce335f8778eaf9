"""Keep every step's text where it changes inside an episode. Episode info holds only each episode's first."""

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import as_text, mapped
from diskreplay.formats.ingest import episode_ends
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.key_roles import map_option
from diskreplay.formats.ingest.row_alignment import info_name
from diskreplay.formats.ingest.steps import StepColumn, Steps
from diskreplay.formats.ingest.table import Job
from diskreplay.store.schema import STRINGS

PREFIX = "step_"
"""A store cannot use one name for both episode info and a field, so the field of `task` is `step_task`."""


def keep(steps: Steps, named: Named, job: Job) -> None:
    """Add a text extra for each text that changes, and for each that has one already, so that it has no gaps."""
    declared = {info_name(key) for key, name in named.names.items() if name in named.table.step_text}
    for name, column in list(steps.step_info.items()):
        field = PREFIX + name.replace("/", "_")
        if name in job.text_fields:  # The store has recorded this text for every step, so it cannot be info.
            field = name
            del steps.step_info[name]
        is_kept = field in job.text_fields or name in declared
        if not is_kept and not _changes_inside_an_episode(steps, column, job):
            continue
        if (field,) in steps.fields or field in steps.step_info:
            raise InvalidInput(
                f"{name} is text that changes inside an episode, and {field}, the name for that, is taken. Rename one "
                f"of the two, as in {map_option(f'my_{name}', name)}."
            )
        job.text_fields.add(field)
        strings = mapped(column.array, lambda rows: as_text(rows).astype(STRINGS), (), STRINGS)
        steps.fields[tuple(field.split("/"))] = StepColumn(strings, column.closed, column.late)
        job.note("mapped", f"{name} -> {field}")


def _changes_inside_an_episode(steps: Steps, column: StepColumn, job: Job) -> bool:
    previous = None  # the last text so far, unless its episode ended there
    for span in episode_ends.step_ranges(steps):
        texts = span.rows(column)
        if previous is not None and texts[0] != previous:
            return True
        changes = np.flatnonzero(texts[1:] != texts[:-1])
        is_last = span.stop == steps.count
        if is_last and not len(changes):
            return False
        ended = episode_ends.are_ends(steps, span, np.append(changes, span.count - 1), job)
        if not ended[:-1].all():
            return True
        previous = None if ended[-1] else texts[-1]
    return False
