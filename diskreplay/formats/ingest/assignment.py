"""Put a table's arrays under their fields, and refuse a table whose observation or action is not settled."""

import re
from dataclasses import dataclass, replace

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, check_depth, is_real, is_text, row_bytes, side_by_side
from diskreplay.formats.ingest import column_choice, suggestions
from diskreplay.formats.ingest.field_choices import Arrays, Choice, ambiguous, choose_fields, from_mapping
from diskreplay.formats.ingest.key_roles import (
    FLAGS,
    NESTED,
    PICKLE_ADVICE,
    ROLES,
    SKIP,
    SPELLINGS,
    listing,
    map_option,
    numbered,
    role_of,
    words_of,
)
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.writers.columns import PREFIX
from diskreplay.store.schema import REQUIRED
from diskreplay.tree import Key, name_of

_SMALL_BYTES = 1 << 18


@dataclass
class Named:
    """A table's arrays under their fields. A key starts with a role, or else is an extra's."""

    table: Table
    arrays: dict[Key, Array]
    names: dict[Key, str]
    """What the file calls each array."""

    def under(self, role: str) -> dict[Key, Array]:
        return {key: array for key, array in self.arrays.items() if key[0] == role}

    def first(self, role: str) -> Array:
        return next(array for key, array in self.arrays.items() if key[0] == role)

    def with_small_arrays_read(self) -> "Named":
        """Several checks look at the same rows, and a compressed array would be decoded for each."""
        small = {
            key: array[:]
            for key, array in self.arrays.items()
            if is_real(array) and 0 < len(array.shape) <= 2 and array.shape[0] * row_bytes(array) <= _SMALL_BYTES
        }
        return Named(self.table, self.arrays | small, self.names)

    def extras(self) -> Arrays:
        """Return the arrays that have no role, by the file's names."""
        return {self.names[key]: array for key, array in self.arrays.items() if key[0] not in ROLES}

    def listing(self) -> str:
        return listing({self.names[key]: array for key, array in self.arrays.items()})


def assign(table: Table, job: Job) -> Named:
    """Give every array its field. Raise, and say which `--map` is needed, where that would be a guess."""
    if table.is_mapped:
        return _gather(table, table.arrays, [Choice(field, name) for name, field in table.roles.items()])
    arrays = {name: array for name, array in table.arrays.items() if not name.startswith(PREFIX)}
    if not arrays:
        raise InvalidInput("it holds no arrays. Check that whatever wrote it saved its data and finished.")
    arrays = join_columns(arrays, job)
    table = column_choice.select(replace(table, arrays=arrays), job)
    arrays = table.arrays
    choices = choose_fields(arrays, table, job)
    unwanted = {choice.name for choice in from_mapping(arrays, job) if choice.field == SKIP}
    for choice in choices:
        if choice.field == SKIP:
            job.skip(f"{choice.name}: {'not wanted' if choice.name in unwanted else 'bookkeeping of the format'}")
    named = _gather(table, arrays, [choice for choice in choices if choice.field != SKIP])
    _check_single_roles(named, arrays)
    _separate_arrays_from_groups(named)
    _check_required(named, arrays, job)
    if job.mapping:
        _pair_parts(named)
    for key, name in named.names.items():
        if len(key) == 1 and key[0] in (*NESTED, "reward") and name in arrays and table.is_plain:
            job.chose(map_option(str(key[0]), name))
    return named


def _gather(table: Table, arrays: Arrays, choices: list[Choice]) -> Named:
    """Several arrays for one field make a vector if they are columns of numbers, and otherwise a dict."""
    sources: dict[str, list[str]] = {}
    for choice in choices:
        field = "reward" if choice.role == "reward" else choice.field  # A group of rewards has one for each agent.
        sources.setdefault(field, []).append(choice.name)
    named = Named(table, {}, {})

    def add(path: str, array: Array, name: str) -> None:
        key = _key(path)
        named.arrays[key] = array
        named.names[key] = name

    for field, names in sources.items():
        parts = [arrays[name] for name in names]
        if len(parts) == 1:
            add(field, parts[0], names[0])
        elif field != "episode" and _are_columns(parts):
            add(field, side_by_side(parts), ", ".join(names))
        else:
            for name in names:
                add(f"{field}/{name}", arrays[name], name)
    return named


def _are_columns(arrays: list[Array]) -> bool:
    return all(len(array.shape) == 1 and array.shape == arrays[0].shape and is_real(array) for array in arrays)


def join_columns(arrays: Arrays, job: Job) -> Arrays:
    """Make vectors of numbered columns, in the order of their numbers."""
    families: dict[str, list[tuple[int, str]]] = {}
    for name in arrays:
        base, number = numbered(name)
        if number is not None and base not in arrays and not job.mentions(name):
            families.setdefault(base, []).append((number, name))
    for base, members in families.items():
        numbers, names = zip(*sorted(members), strict=True)
        columns = [arrays[name] for name in names]
        starts_a_count = numbers[0] == 0 or (numbers[0] == 1 and len(numbers) > 1)
        has_no_gap = numbers == tuple(range(numbers[0], numbers[0] + len(numbers)))
        if starts_a_count and has_no_gap and _are_columns(columns):
            for name in names:
                del arrays[name]
            arrays[base] = side_by_side(columns)
            job.assume(f"the columns {names[0]} to {names[-1]} are one vector, {base}")
    return arrays


def _key(path: str) -> Key:
    """Minari spells a tuple's positions _index_0, _index_1, and so do the other readers."""
    parts = [part for part in path.split("/") if part]
    check_depth(path, len(parts))
    inner = [int(part.removeprefix("_index_")) if re.fullmatch(r"_index_\d{1,9}", part) else part for part in parts[1:]]
    return (parts[0], *inner)


def _pair_parts(named: Named) -> None:
    """Name each part of the next observation after its part of the observation: by its words, or else in order."""
    now = [key for key in named.under("observation") if ("next_observation", *key[1:]) not in named.arrays]
    then = [key for key in named.under("next_observation") if ("observation", *key[1:]) not in named.arrays]
    if len(now) != len(then):
        return

    def stem(key: Key) -> set[str]:
        return set(words_of(named.names[key])) - {"next", "new"}

    by_words = [other for key in now for other in then if stem(other) == stem(key)]
    for key, other in zip(now, by_words if sorted(by_words, key=then.index) == then else then, strict=True):
        named.arrays[("next_observation", *key[1:])] = named.arrays.pop(other)
        named.names[("next_observation", *key[1:])] = named.names.pop(other)


def _check_single_roles(named: Named, arrays: Arrays) -> None:
    for role in ("reward", *FLAGS):
        rivals = {named.names[key]: array for key, array in named.under(role).items()}
        if len(rivals) > 1:
            raise ambiguous(role, rivals, arrays, arrays)


def _separate_arrays_from_groups(named: Named) -> None:
    """A field cannot be both an array and a group, so "action.joints" beside "action" becomes "action_joints"."""
    for key in list(named.arrays):
        parent = next((key[:depth] for depth in range(1, len(key)) if key[:depth] in named.arrays), None)
        if parent is None:
            continue
        name = named.names[key]
        renamed = (*parent[:-1], "_".join(map(str, key[len(parent) - 1 :])))
        if renamed in named.arrays or not name.startswith((f"{named.names[parent]}.", f"{named.names[parent]}/")):
            raise InvalidInput(
                f"{name_of(parent)} would be both the array {named.names[parent]} and a group that holds {name}. "
                f"Give one of them another field, as in {map_option('NAME', name)}."
            )
        named.arrays[renamed] = named.arrays.pop(key)
        named.names[renamed] = named.names.pop(key)


def _refuse_lone_array(name: str, array: Array) -> None:
    if not array.shape or not is_real(array):
        return
    advice = "If each field has its own file, import their folder."
    if len(array.shape) > 1 and array.shape[-1] > 1:
        options = f"{map_option('observation', f'{name}[:N]')} {map_option('action', f'{name}[N:]')}"
        advice += f" If it has the columns of both, say at which the action starts: {options}"
    raise InvalidInput(
        f"it is one array, {name} {array.shape}, which cannot be both the observation and the action. {advice}"
    )


def _check_required(named: Named, arrays: Arrays, job: Job) -> None:
    missing = [role for role in REQUIRED if not named.under(role)]
    if len(arrays) == 1:
        _refuse_lone_array(*next(iter(arrays.items())))
    if not missing:
        return
    for field, name in job.mapping:
        if field == SKIP and role_of(name) in missing:
            raise InvalidInput(
                f"{map_option(SKIP, name)} leaves it without an {role_of(name)}, which every step needs. It has "
                f"{listing(arrays)}. Leave that option out, or add {map_option(str(role_of(name)), 'KEY')}."
            )
    if not job.allow_pickle and any(array.dtype.kind == "O" for array in arrays.values()):
        raise InvalidInput(f"its arrays are pickled: it has {listing(arrays)}. {PICKLE_ADVICE}")
    for name, array in arrays.items():
        if is_text(array) and (role := role_of(numbered(name)[0])) in missing and not job.mentions(name):
            raise InvalidInput(f"{name} holds text, so it cannot be a column of the {role}. Save it as numbers.")
    spare = {name: array for name, array in named.extras().items() if not job.mentions(name)}
    chosen = suggestions.for_missing_roles(spare, list(arrays), [role for role in SPELLINGS if not named.under(role)])
    advice = suggestions.options(chosen, missing)
    if chosen.keys() >= set(missing):
        advice = f"Their names and values suggest {advice}"
    else:
        advice = f"Say which is which: {advice}, with one of those names for KEY, or several with commas between"
    raise InvalidInput(
        f"no key is recognised as the {' or the '.join(missing)}. It has {listing(arrays)}. {advice}. "
        f"The fields are {', '.join(SPELLINGS)}."
    )
