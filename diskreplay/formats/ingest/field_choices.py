"""Choose a field for each array: from `--map`, from the format, and from ever weaker signs in its name."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array
from diskreplay.formats.ingest import suggestions
from diskreplay.formats.ingest.key_roles import (
    FLAGS,
    NESTED,
    OBSERVED,
    ROLES,
    SKIP,
    listing,
    map_option,
    plain,
    qualified_field,
    role_of,
    usual_field,
)
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.store.schema import REQUIRED, RESERVED

_PART_OF_OBSERVATION = re.compile(
    r"(?P<before>next_|new_)?(?:obs|observations?|state)_(?P<after>next_)?(?P<part>\D.*)", re.IGNORECASE
)
_STORAGE_WORDS = ("buf", "buffer", "mem", "memory")
_STATISTICS = ("mean", "std", "var", "min", "max", "low", "high", "shape", "dim", "dims", "size")
Arrays = dict[str, Array]


class Choice(NamedTuple):
    """The array `name` is the field `field`, or a part of it if several are."""

    field: str
    name: str

    @property
    def role(self) -> str:
        return self.field.split("/")[0]


def choose_fields(arrays: Arrays, table: Table, job: Job) -> list[Choice]:
    """Return at least one choice for every array. Those that get no role are extras."""
    choices = from_mapping(arrays, job)
    # To name one part of the observation leaves room for the others.
    in_parts = {choice.role for choice in choices if choice.role in OBSERVED and "/" in choice.field}
    choices = [
        Choice(f"{choice.field}/{choice.name}", choice.name) if choice.field in in_parts else choice
        for choice in choices
    ]
    in_parts -= {usual_field(field) for field, _ in job.mapping}
    if "observation" in in_parts and not any(choice.role == "next_observation" for choice in choices):
        in_parts.add("next_observation")
    mapped = len(choices)
    # Each way of guessing sees the arrays that are left, and may fill only the roles that are still open.
    guesses = _from_format, _from_spelling, _from_suffix, _from_shared_words, _from_prefix, _from_twins, _from_rest
    for guess in guesses:
        taken = {choice.name for choice in choices}
        settled = {choice.role for choice in choices[:mapped]} - in_parts
        settled = (settled | {choice.role for choice in choices[mapped:]}) - {SKIP}
        free = {name: array for name, array in arrays.items() if name not in taken}
        choices += [choice for choice in guess(free, table, settled) if choice.role not in settled]
    choices[mapped:] = _beside_mapped_parts(choices[mapped:], choices[:mapped], in_parts, job)
    taken = {choice.name for choice in choices}
    return choices + [Choice(_extra(name), name) for name in arrays if name not in taken]


def _beside_mapped_parts(guessed: list[Choice], mapped: list[Choice], roles: set[str], job: Job) -> Iterator[Choice]:
    """Where the user has named parts of a role, what was guessed for it becomes further parts."""
    fields = {choice.field for choice in mapped}
    for choice in guessed:
        if choice.role in roles and "/" not in choice.field:
            choice = Choice(f"{choice.field}/{choice.name}", choice.name)
            job.assume(f"{choice.name} is a part of the {choice.role} (otherwise pass {map_option(SKIP, choice.name)})")
        if choice.role not in roles or choice.field not in fields:
            yield choice


def _choose(field: str, name: str, arrays: Collection[str]) -> list[Choice]:
    """Choose the array called `name` for the field, or each array in the group of that name for a part of it."""
    if name in arrays:
        return [Choice(field, name)]
    members = [full for full in arrays if full.startswith((f"{name}/", f"{name}."))]
    return [Choice(field if field == SKIP else f"{field}/{full[len(name) + 1 :]}", full) for full in members]


def from_mapping(arrays: Arrays, job: Job) -> list[Choice]:
    """Return the choices that the user made."""
    choices = []
    for field, name in job.mapping:
        if _is_reversed(field, name, arrays):
            field, name = name, field
        target = field if field == SKIP else usual_field(field) or _extra(field)
        found = _choose(target, name, arrays)
        if not found and field != SKIP:
            raise InvalidInput(
                f"{map_option(field, name)} names nothing in it. It has {listing(arrays)}. Use one of those names."
            )
        choices += found
    skipped = {choice.name for choice in choices if choice.field == SKIP}
    return [choice for choice in choices if choice.field == SKIP or choice.name not in skipped]


def _is_reversed(left: str, right: str, arrays: Arrays) -> bool:
    """Whether a `--map` was written as KEY=FIELD, which shows in its right side being more like a field."""

    def likeness(side: str) -> tuple[bool, bool, bool]:
        is_in_file = bool(_choose(SKIP, side, arrays))
        return not is_in_file, side in ROLES, bool(usual_field(side))

    if SKIP in (left, right):
        return right == SKIP
    if usual_field(left) and not usual_field(right):
        return False  # "reward=gain" is a mistake if there is no gain. It never renames the reward.
    return likeness(right) > likeness(left)


def _from_format(free: Arrays, table: Table, settled: set[str]) -> list[Choice]:
    return [choice for name, field in table.roles.items() for choice in _choose(field, name, free)]


def _from_spelling(free: Arrays, table: Table, settled: set[str]) -> Iterator[Choice]:
    by_role: dict[str, list[Choice]] = {}
    for name, array in free.items():
        field = usual_field(name)
        # A single value is a setting, such as timeout=500, unless it is a flag for the whole file.
        if field and (array.shape or (field in FLAGS and np.asarray(array).item() in (0, 1))):
            choice = Choice(field, name)
            by_role.setdefault(choice.role, []).append(choice)
    for role, found in by_role.items():
        if role in settled or (table.observes_rest and role == "observation"):
            continue
        found = [choice for choice in found if len(plain(choice.name)) > 1] or found  # "action" outranks "a"
        following = [choice for choice in found if choice.name.startswith(("next/", "next."))]
        if following and role not in NESTED:
            # TorchRL's flags outside `next` describe the state before the action.
            yield from (Choice(SKIP, choice.name) for choice in found if choice not in following and role in FLAGS)
            found = following
        rivals = {re.split("[/.]", choice.name)[0]: free[choice.name] for choice in found}
        if role != "episode" and len(rivals) > 1:
            raise ambiguous(role, rivals, free, table.arrays)
        yield from found


def _from_suffix(free: Arrays, table: Table, settled: set[str]) -> list[Choice]:
    """Take "obs_buf" and "reward_memory", whose last word says only that they are arrays."""
    found = []
    for name, array in free.items():
        stem, _, suffix = name.rpartition("_")
        field = usual_field(stem)
        if field and suffix in _STORAGE_WORDS and array.shape and not table.observes_rest:
            found.append(Choice(field, name))
    fields = [choice.field for choice in found]
    return [choice for choice in found if fields.count(choice.field) == 1]


def _from_shared_words(free: Arrays, table: Table, settled: set[str]) -> list[Choice]:
    """Take "expert_obs", "expert_actions" and so on, if those are the only candidates for observation and action."""
    if table.observes_rest or settled.issuperset(REQUIRED):
        return []
    by_words: dict[str, list[Choice]] = {}
    for name, array in free.items():
        found = qualified_field(name)
        if found and array.shape:
            by_words.setdefault(found[1], []).append(Choice(found[0], name))
    sets = [choices for choices in by_words.values() if any(choice.role in REQUIRED for choice in choices)]
    if len(sets) != 1 or settled.intersection(REQUIRED):
        return []
    fields = [choice.field for choice in sets[0]]
    is_complete = {choice.role for choice in sets[0]}.issuperset(REQUIRED)
    return sets[0] if is_complete and len(set(fields)) == len(fields) else []


def _from_prefix(free: Arrays, table: Table, settled: set[str]) -> Iterator[Choice]:
    """Take "obs_rgb" and "next_obs_rgb" for parts of a dict."""
    for name, array in free.items():
        match = _PART_OF_OBSERVATION.fullmatch(name)
        if match and array.shape and not table.observes_rest and plain(match["part"]) not in _STATISTICS:
            role = "next_observation" if match["before"] or match["after"] else "observation"
            yield Choice(f"{role}/{match['part']}", name)


def _from_twins(free: Arrays, table: Table, settled: set[str]) -> Iterator[Choice]:
    """TorchRL keeps each observation twice, as "pixels" and as "next/pixels", and a few counters likewise."""
    if "observation" in settled or "next_observation" in settled:
        return
    for name in free:
        if f"next/{name}" in free and name not in ("step_count", "is_init", "episode_reward") and not role_of(name):
            yield Choice(f"observation/{name}", name)
            yield Choice(f"next_observation/{name}", f"next/{name}")


def _from_rest(free: Arrays, table: Table, settled: set[str]) -> Iterator[Choice]:
    names = [name for name, array in free.items() if array.shape and table.observes_rest]
    for name in names:
        field = usual_field(name) or ""
        is_whole_observation = field == "observation" and len(names) == 1
        if not is_whole_observation and not field.startswith("observation/"):
            field = f"observation/{name}"
        yield Choice(field, name)


def _extra(name: str) -> str:
    """Return the field for an array without a role, which must not take a name that the store reserves."""
    head = name.strip("/").split("/")[0]
    return f"source_{name}" if head in RESERVED or head in ROLES or not head else name


def ambiguous(role: str, rivals: Arrays, others: Iterable[str], arrays: Arrays) -> InvalidInput:
    """Return the error for several arrays that could each have the role."""
    chosen = suggestions.among_rivals(role, rivals, others)
    return InvalidInput(
        f"{' and '.join(list(rivals)[:6])} could each be the {role}. It has {listing(arrays)}. "
        f"Choose one, as in {suggestions.options(chosen, [role])}; the others become extra fields."
    )
