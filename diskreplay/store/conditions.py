"""The conditions of `where`: what they name in a store, and whether an episode or a step meets them."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import Block, End, Info
from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.storage.manifest import TEXT, Manifest
from diskreplay.storage.records import WORDS
from diskreplay.storage.run_text import hash_of
from diskreplay.store.read.rows import ReadRows
from diskreplay.store.schema import INDEX_COLUMNS, holds_strings
from diskreplay.tree import Key, covers, name_of

_FLAG_BITS = {"terminated": int(End.TERMINATED), "truncated": int(End.TRUNCATED)}


class Condition(NamedTuple):
    """It is met by any of the values."""

    name: str
    values: tuple[bool | int | float | str, ...]


class Tests(NamedTuple):
    """Conditions, sorted by what they name in one store."""

    of_info: tuple[Condition, ...] = ()
    of_steps: tuple[tuple[Key, Condition], ...] = ()
    unknown: tuple[str, ...] = ()
    """The names that the store does not have, as yet. Nothing meets their conditions."""

    def info_matches(self, info: Info) -> bool:
        return not self.unknown and all(name in info and info[name] in values for name, values in self.of_info)

    def steps_in(self, block: Block) -> np.ndarray:
        """Test the steps of a block that has the fields which are tested."""
        terminated, truncated = block.flags()
        arrays: dict[Any, np.ndarray] = {**block.data, WORDS: terminated + 2 * truncated}
        return self.steps_match(lambda key, rows: arrays[key][rows], np.arange(len(block)), block.observation_rows)

    def steps_match(
        self, read: ReadRows, addresses: np.ndarray, observations: np.ndarray, trimmed_after: Any = False
    ) -> np.ndarray:
        """Test steps, given their addresses and those of their observations, and which a trim has made the last."""
        matches = None
        for key, (name, values) in self.of_steps:
            if name in _FLAG_BITS:
                words = read(WORDS, addresses)
                found = words & _FLAG_BITS[name] != 0
                if name == "truncated":
                    found |= trimmed_after & (words & _FLAG_BITS["terminated"] == 0)
            else:
                found = read(key, observations if key[0] == "observation" else addresses).reshape(-1)
            own = _is_any_of(found, values)
            matches = own if matches is None else matches & own
        return np.ones(len(addresses), bool) if matches is None else matches


def as_conditions(arguments: Mapping[str, Any]) -> tuple[Condition, ...]:
    """Check the arguments of `where`."""
    conditions = []
    for name, given in arguments.items():
        if name in (*INDEX_COLUMNS, "episode", "step"):
            raise InvalidInput(
                f"where takes episode info and stored fields, and {name} is neither. "
                'Choose by the index with a mask, as in store.select(store.episodes["length"] > 100).'
            )
        listed = list(given) if isinstance(given, list | tuple | set | frozenset) else np.ravel(given).tolist()
        values = tuple(value.item() if isinstance(value, np.generic) else value for value in listed)
        if not all(isinstance(value, bool | int | float | str) for value in values):
            raise InvalidType(f"where got {name}={given!r}. Give a number, a flag or a text, or a list of such.")
        conditions.append(Condition(name, values))
    return tuple(conditions)


def sort_conditions(conditions: tuple[Condition, ...], manifest: Manifest) -> Tests:
    """Raise `InvalidInput` if one names a field that is not one value a step."""
    keys = {name_of(key): key for key in manifest.fields}
    of_info = []
    of_steps: list[tuple[Key, Condition]] = []
    unknown = []
    for condition in conditions:
        name = condition.name
        if name in manifest.info_keys:
            of_info.append(condition)
        elif name in _FLAG_BITS:
            of_steps.append(((name,), condition))
        elif name in keys and manifest.fields[keys[name]].shape in ((), (1,)):
            of_steps.append((keys[name], condition))
        elif any(covers(name, known) for known in keys):
            raise InvalidInput(
                f"where names {name}, which has several values for each step. Name a field that has one, or "
                "make such a field with `derive`."
            )
        else:
            unknown.append(name)
    return Tests(tuple(of_info), tuple(of_steps), tuple(unknown))


def _is_any_of(found: np.ndarray, values: tuple[Any, ...]) -> np.ndarray:
    """A float is compared as it would have been stored, so that 0.1 finds a float32."""
    if holds_strings(found.dtype):  # a block has the strings themselves
        return np.isin(found, [value for value in values if isinstance(value, str)])
    is_text = found.dtype == TEXT
    if is_text:
        found = found["hash"]
    matches = []
    for value in values:
        if is_text and isinstance(value, str):
            matches.append(found == np.uint64(hash_of(value)))
        elif not is_text and not isinstance(value, str):
            matches.append(found == (found.dtype.type(value) if found.dtype.kind == "f" else value))
    return reduce(np.logical_or, matches) if matches else np.zeros(len(found), bool)
