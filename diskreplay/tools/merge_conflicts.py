"""Settle the differences between the inputs of a merge, or name all those that cannot be settled."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.dtypes import IMPORTED, still_true
from diskreplay.storage.images import is_picture
from diskreplay.storage.manifest import Field
from diskreplay.store.meaning import SPACES, Join
from diskreplay.store.schema import REWARD, dtype_name
from diskreplay.tools.merge_inputs import Input
from diskreplay.tree import Key, name_of

_KINDS = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex"}
_KEYS_ADVICE = (
    "Rename a field with `diskreplay edit STORE --rename OLD=NEW`, "
    "or copy a store without it with `diskreplay resample STORE -o NEW --drop-field FIELD`."
)
_REWARD_ADVICE = (
    "Zeros would pass for real rewards. Give a store its rewards with `store.derive('reward', function)`, "
    "or copy the others without theirs with `diskreplay resample STORE -o NEW --drop-field reward`. "
    "A dataset file must be imported first, with `--map reward=KEY` if it has them."
)
_SIZE_ADVICE = "Copy a store with another size of image with `diskreplay resample STORE -o NEW --image-size FIELD=HxW`."


def all_keys(inputs: Sequence[Input]) -> list[Key]:
    """Return the fields of all inputs, in the order in which they first appear."""
    return list(dict.fromkeys(key for each in inputs for key in each.fields))


def merged_dtypes(inputs: Sequence[Input], chosen: Mapping[Key, np.dtype], notes: list[str]) -> dict[Key, np.dtype]:
    """Return each field's dtype in the merged store, and add what that changes to `notes`. Or raise every conflict."""
    inputs = [each for each in inputs if each.fields]
    keys = all_keys(inputs)
    dtypes = dict(chosen)
    conflicts = []
    advice = set()
    for key in keys:
        name = name_of(key)
        fields = {each.name: each.fields[key] for each in inputs if key in each.fields}
        lacking = [each.name for each in inputs if key not in each.fields]

        if lacking:
            having = next(iter(fields))
            clashing = [other for other in keys if _clash(key, other)]
            if key[0] in SPACES or key == REWARD:
                conflicts.append(f"{name} is in {having} but not in {lacking[0]}")
                advice.add(_REWARD_ADVICE if key == REWARD else _KEYS_ADVICE)
            elif clashing:
                conflicts.append(f"{name} of {having} is nested differently from {name_of(clashing[0])}")
                advice.add(_KEYS_ADVICE)
            else:
                more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
                filler = "empty text" if dtype_name(fields[having].dtype) == "text" else "zeros"
                notes.append(f"{name} is not in {lacking[0]}{more}; it reads as {filler} there.")

        shapes = _differences({source: field.shape for source, field in fields.items()})
        if shapes:
            conflicts.append(f"{name} has shape {shapes}")
            if all(is_picture(field) for field in fields.values()):
                advice.add(_SIZE_ADVICE)

        found = {source: field.dtype for source, field in fields.items()}
        spelled = {source: dtype_name(dtype) for source, dtype in found.items()}
        if "text" in spelled.values():
            if _differences(spelled):
                conflicts.append(f"{name} is {_differences(spelled)}")
        elif key not in chosen:
            widest = dtypes[key] = np.result_type(*set(found.values()))
            differences = _differences(found)
            if any(_KINDS.get(dtype.kind) != _KINDS.get(widest.kind) for dtype in found.values()):
                conflicts.append(f"{name} is {differences} (choose with --dtype {name}=DTYPE)")
            elif differences:
                notes.append(f"{name} is {differences}; it is stored as {widest}.")

    conflicts += _info_conflicts(inputs, keys)
    conflicts += Join([(each.name, each.meaning) for each in inputs]).conflicts
    if conflicts:
        listing = "".join(f"  {conflict}\n" for conflict in conflicts)
        next_steps = "\n".join(["Make them agree, or leave an input out.", *sorted(advice)])
        raise InvalidInput(f"the inputs conflict, so nothing was written:\n{listing}{next_steps}")
    return dtypes


def merged_attrs(inputs: Sequence[Input], dtypes: Mapping[Key, np.dtype], notes: list[str]) -> dict[str, Any]:
    """Return the attributes of the merged store, and tell each input how to order its vectors' elements.

    Of those that say nothing about the numbers, the first input's wins, with a note.
    Lists of imported files are joined.
    """
    sources = []
    for each in inputs:
        recast = {key: Field(dtypes[key], each.fields[key].shape) for key in each.recast(dtypes)}
        sources.append((each.name, each.meaning.changed({**each.fields, **recast})))
    join = Join(sources)
    for each, orders in zip(inputs, join.orders, strict=True):
        each.orders = orders
        notes += [f"The elements of {name_of(key)} in {each.name} are put in order by their names." for key in orders]

    settled = join.attrs()
    attrs: dict[str, Any] = {}
    for each, (_, meaning) in zip(inputs, sources, strict=True):
        for name, value in still_true(meaning.attrs, each.recast(dtypes), whole=True).items():
            if name in settled:
                continue
            if name not in attrs:
                attrs[name] = value
            elif name == IMPORTED:
                attrs[name] = list(dict.fromkeys([*attrs[name], *value]))
            elif attrs[name] != value and name != "npz_columns":  # that one only says how an export spells columns
                notes.append(f"The attribute {name} of {each.name} differs from an earlier input's, which is kept.")
    return attrs | settled


def _info_conflicts(inputs: Sequence[Input], keys: list[Key]) -> Iterator[str]:
    for name in dict.fromkeys(name for each in inputs for name in each.info):
        kinds = {each.name: _info_kind(each.info[name]) for each in inputs if name in each.info}
        differences = _differences(kinds)
        if differences:
            yield f"episode info {name} is {differences}"
        elif any(key[0] == name for key in keys):
            yield f"{name} is episode info in {next(iter(kinds))} but a field elsewhere"


def _clash(key: Key, other: Key) -> bool:
    """Whether one value cannot hold both paths: an array where the other has a dict, or a dict where it has a tuple."""
    for mine, theirs in zip(key, other, strict=False):
        if mine != theirs:
            return type(mine) is not type(theirs)
    return len(key) < len(other)


def _info_kind(dtype: np.dtype) -> str:
    if dtype.kind == "b":
        return "true or false"
    return "a number" if dtype.kind in "iuf" else "text"


def _differences(values: Mapping[str, Any]) -> str:
    """Spell each distinct value with one source that has it, or return "" if all agree."""
    first_source: dict[Any, str] = {}
    for source, value in values.items():
        first_source.setdefault(value, source)
    if len(first_source) < 2:
        return ""
    return " but ".join(f"{value} in {source}" for value, source in first_source.items())
