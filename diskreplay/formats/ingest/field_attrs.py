"""Join what a source says about its numbers, such as the names of a robot's joints, with what the store says."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.block import Block
from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, mapped
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.table import Job
from diskreplay.formats.readers.lerobot_origin import COLUMNS
from diskreplay.storage.manifest import Field
from diskreplay.store.meaning import BY_FIELD, DEPTH, NAMES, SPACES, Join, Meaning
from diskreplay.tree import Key, name_of


def collect(named: Named, job: Job) -> None:
    """File what the table says about its arrays under their fields, and put their elements in the store's order."""
    said = {
        attribute: {name_of(key): by_array[name] for key, name in named.names.items() if name in by_array}
        for attribute, by_array in named.table.field_attrs.items()
    }
    if not said and DEPTH not in _held(job):
        return
    fields = {}
    for key, array in named.arrays.items():
        is_vector = name_of(key) in said.get(NAMES, ()) and len(array.shape) > 1  # several axes may count its steps
        fields[key] = Field(array.dtype, array.shape[-1:] if is_vector else array.shape[1:])
    for key, order in join(said, fields, job).items():
        twins = [key, ("next_observation", *key[1:])] if key[0] == "observation" else [key]
        named.arrays |= {twin: _in_order(named.arrays[twin], order) for twin in twins if twin in named.arrays}


def joined(blocks: Iterable[Block], attrs: Mapping[str, Any], job: Job) -> Iterator[Block]:
    """Do as `collect` does for a source that has a store's attributes."""
    orders = None
    for block in blocks:
        if orders is None:
            fields = {key: Field(rows.dtype, rows.shape[1:]) for key, rows in block.data.items()}
            orders = join(attrs, fields, job)
        yield replace(block, data=block.data | {key: block.data[key][:, order] for key, order in orders.items()})


def join(said: Mapping[str, Any], fields: Mapping[Key, Field], job: Job) -> dict[Key, np.ndarray]:
    """Add a source's attributes to the job's, or refuse them. Return the source's part of `Join.orders`."""
    held = _held(job)
    described = {name for attribute in BY_FIELD if isinstance(held.get(attribute), dict) for name in held[attribute]}
    earlier = {key: row for key, row in fields.items() if key[0] == "action" or name_of(key) in described}
    earlier |= {key: row for key, row in job.target.fields.items() if key in fields}
    both = Join([("the earlier steps", Meaning(held, earlier)), ("this source", Meaning(said, fields))])
    if both.conflicts:
        raise InvalidInput(f"{' '.join(both.conflicts)} Or import it into another store.")
    for key in both.orders[1]:
        job.assume(f"the elements of {name_of(key)} are put in the store's order, by their names")

    settled = both.attrs()
    for name, value in {**said, **settled}.items():
        is_by_field = isinstance(value, dict) and name in (*BY_FIELD, COLUMNS)
        if is_by_field and not isinstance(held.get(name, {}), dict):
            job.skip(f"the attribute {name}: the store uses that name for something else")
        elif is_by_field and value:
            job.attrs[name] = job.updated_attrs[name] = value | held.get(name, {}) | settled.get(name, {})
        elif name in SPACES.values() or name not in job.attrs:
            job.attrs[name] = value
    return both.orders[1]


def _held(job: Job) -> dict[str, Any]:
    return {**job.attrs, **(job.store_attrs or {}), **job.updated_attrs}


def _in_order(array: Array, order: np.ndarray) -> Array:
    return mapped(array, lambda rows: rows[..., order], array.shape[1:])
