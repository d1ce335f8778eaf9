"""Keep every step's text where it is observed, or changes inside an episode. Info holds only each episode's first."""

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, as_text, is_text, mapped
from diskreplay.formats.ingest import episode_ends
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.checked_table import StepColumn, Steps
from diskreplay.formats.ingest.key_roles import map_option
from diskreplay.formats.ingest.row_alignment import info_name
from diskreplay.formats.ingest.table import Job
from diskreplay.store.schema import STRINGS
from diskreplay.tree import name_of

PREFIX = "step_"
"""A store cannot use one name for both episode info and a field, so the field of `task` is `step_task`."""


def keep(steps: Steps, named: Named, job: Job) -> None:
    """Add a text extra for each text that changes, and for each that has one already, so that it has no gaps."""
    observed = _keep_observed(steps, named, job)
    declared = {info_name(key) for key, name in named.names.items() if name in named.table.step_text}
    for name, column in list(steps.step_info.items()):
        field = PREFIX + name.replace("/", "_")
        if name in job.text_fields:  # The store has recorded this text for every step, so it cannot be info.
            field = name
            del steps.step_info[name]
        is_kept = field in job.text_fields or name in declared
        if not is_kept and (name in observed or not _changes_inside_an_episode(steps, column, job)):
            continue
        if (field,) in steps.fields or field in steps.step_info:
            raise InvalidInput(
                f"{name} is text that changes inside an episode, and {field}, the name for that, is taken. Rename one "
                f"of the two, as in {map_option(f'my_{name}', name)}."
            )
        job.text_fields.add(field)
        steps.fields[tuple(field.split("/"))] = StepColumn(_as_strings(column.array), column.closed, column.late)
        job.note("mapped", f"{name} -> {field}")


def _keep_observed(steps: Steps, named: Named, job: Job) -> set[str]:
    """Make a text a part of the observation if it has a row wherever the numbers have. Return their info names.

    The first steps of a store fix its observation, so a store that has one without the text goes on without.
    """
    numbers = next(iter(steps.observations().values()))
    is_fixed = any(key[0] == "observation" for key in job.target.fields)
    kept = set()
    for key, array in named.under("observation").items():
        arrays = [array, named.arrays.get(("next_observation", *key[1:]))] if steps.following else [array]
        fits = all(each is not None and is_text(each) and each.shape == numbers.array.shape[:1] for each in arrays)
        if not fits or (is_fixed and key not in job.target.fields):
            continue
        steps.fields[key] = StepColumn(_as_strings(array), numbers.closed)
        if steps.following:
            steps.following[key] = _as_strings(named.arrays[("next_observation", *key[1:])])
        job.note("mapped", f"{named.names[key]} -> {name_of(key)}")
        kept.add(info_name(key))
    return kept


def _as_strings(array: Array) -> Array:
    return mapped(array, lambda rows: as_text(rows).astype(STRINGS), (), STRINGS)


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
