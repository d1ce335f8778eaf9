"""The replay buffers of Stable-Baselines3, Tianshou and TorchRL, and hand-written ones.

They are recognised by their attributes, not their classes, so that subclasses and pickles of them are too.
"""

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, Lazy, mapped, reshaped, rotated, window
from diskreplay.formats.ingest import ring_buffers
from diskreplay.formats.ingest.key_roles import usual_field
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects.field_lookup import without_objects
from diskreplay.formats.objects.nested_values import attributes_of, is_array, named_arrays, simplified

_SB3_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
_POINTERS = ("ptr", "position", "pos", "idx", "index", "cursor", "top", "head", "pointer", "counter", "next_idx")
_SIZES = ("size", "count", "n_entries", "num_entries", "cur_size", "curr_size", "current_size", "crt_size")
_FULL = ("full", "is_full")
_STORAGE_SUFFIX = re.compile(r"_(buf|buffer|memory|mem|arr|array|list)$")


def tables_of_library(attributes: dict[str, Any], container: str, job: Job) -> Iterator[Table] | None:
    """Return the tables of a buffer of one of the libraries, or None if these are not the attributes of one."""
    if {"observations", "actions", "dones", "pos", "full", "n_envs"} <= attributes.keys():
        return _stable_baselines(attributes, f"Stable-Baselines3 buffer ({container})", job)
    if {"_meta", "maxsize"} <= attributes.keys() and attributes.keys() & {"_size", "buffers"}:
        return _tianshou(attributes, f"Tianshou buffer ({container})", job)
    if {"_storage", "_sampler", "_writer"} <= attributes.keys():
        return _torchrl(attributes, f"TorchRL buffer ({container})", job)
    return None


def _stable_baselines(attributes: dict[str, Any], format: str, job: Job) -> Iterator[Table]:
    """Each array is shaped (rows, environments, ...)."""
    names = [name for name in _SB3_ARRAYS if attributes.get(name) is not None]
    if not attributes.get("handle_timeout_termination", True):
        names.remove("timeouts")  # it was allocated, and never written to
    grids = named_arrays({name: attributes[name] for name in names})
    rows = grids["actions"].shape[0]
    head = int(attributes["pos"])
    size = rows if attributes["full"] else head
    discrete = _discrete_names(attributes)
    if type(attributes.get("action_space")).__name__ == "Box":
        grids["actions"] = _in_environment_units(grids["actions"], size, attributes["action_space"], job)

    for env in range(int(attributes["n_envs"])):
        arrays: dict[str, Array] = {}
        for name, grid in grids.items():
            column = _column(grid, env)
            arrays[name] = reshaped(column, ()) if name in discrete else column
        if "next_observations" in names:
            yield Table(format, ring_buffers.oldest_first(arrays, job, size=size, head=head), stream=env)
        else:
            yield Table(format, _without_next_observations(arrays, size, head, job), stream=env)


def _in_environment_units(actions: Array, size: int, space: Any, job: Job) -> Array:
    """Stable-Baselines3's algorithms scale actions to [-1, 1] before they store them. A loop of one's own may not.

    Exploration fills the range that actions are in, so that is the narrower of the two that holds them all.
    """
    bounds = attributes_of(space) or {}
    low, high = (np.asarray(bounds[name]).reshape(-1) for name in ("low", "high"))
    stored = actions[:size]
    if not np.isfinite(high - low).all() or (np.abs(stored) > 1.001).any() or ((low == -1) & (high == 1)).all():
        return actions
    if ((stored >= low) & (stored <= high)).all() and np.prod((high - low) / 2) < 1:
        return actions
    job.assume("Stable-Baselines3 scaled the actions to the range from -1 to 1, so they are scaled back to their space")
    return mapped(actions, lambda rows: (low + (rows + 1) / 2 * (high - low)).astype(rows.dtype), actions.shape[1:])


def _discrete_names(attributes: dict[str, Any]) -> set[str]:
    """Stable-Baselines3 stores a value of a Discrete space as a vector of one, which the environment does not."""
    spaces = {"actions": attributes.get("action_space")}
    observation_space = attributes.get("observation_space")
    parts = (attributes_of(observation_space) or {}).get("spaces")
    for name in ("observations", "next_observations"):
        spaces[name] = observation_space
        if isinstance(parts, Mapping):
            spaces |= {f"{name}/{key}": space for key, space in parts.items()}
    return {name for name, space in spaces.items() if type(space).__name__ == "Discrete"}


def _without_next_observations(arrays: dict[str, Array], size: int, head: int, job: Job) -> dict[str, Array]:
    """With `optimize_memory_usage`, the row at `head` holds the newest step's next observation."""
    rows = arrays["actions"].shape[0]
    steps = min(size, rows - 1)
    if size == rows:
        job.skip("the oldest row, whose observation was overwritten by the newest step's next one")
    else:
        job.skip(ring_buffers.NEVER_FILLED)
    oldest = (head - steps) % rows
    return {name: window(rotated(array, oldest), 0, steps + (name == "observations")) for name, array in arrays.items()}


def _tianshou(attributes: dict[str, Any], format: str, job: Job) -> Iterator[Table]:
    """A vector buffer gives each environment's own ring a range of rows."""
    whole = without_objects(named_arrays(simplified(attributes["_meta"])), job)
    rings = [attributes]
    if "buffers" in attributes:
        rings = [attributes_of(ring) or {} for ring in simplified(attributes["buffers"])]
    start = 0
    for env, ring in enumerate(rings):
        stop = start + int(ring["maxsize"])
        arrays = {name: array[start:stop] for name, array in whole.items()}
        head = ring["_insertion_idx"] if "_insertion_idx" in ring else ring["_index"]  # the name before version 1.2
        in_order = ring_buffers.oldest_first(dict(arrays), job, size=int(ring["_size"]), head=int(head))
        yield Table(format, in_order, stream=env)
        start = stop


def _torchrl(attributes: dict[str, Any], format: str, job: Job) -> Iterator[Table]:
    """Read a buffer's `state_dict()`."""
    storage = attributes["_storage"]
    writer = attributes["_writer"]
    content = simplified(storage.get("_storage")) if isinstance(storage, dict) else None
    if not isinstance(content, dict) or "_len" not in storage:
        raise InvalidInput("it is a TorchRL buffer in a form that is not read. Save it with buffer.dumps(folder).")
    arrays = {name.replace(".", "/"): array for name, array in named_arrays(content).items()}
    arrays = without_objects(arrays, job)
    yield from torchrl_tables(
        arrays, format, job, length=storage["_len"], cursor=writer.get("_cursor"), written=writer.get("_write_count")
    )


def torchrl_tables(
    arrays: dict[str, Array], format: str, job: Job, *, length: int, cursor: int | None, written: int | None
) -> Iterator[Table]:
    """Yield the tables of a TorchRL storage that holds `length` items and would write next at row `cursor`.

    A storage with `ndim=2` is shaped (rows, environments, ...). It does not save `ndim`, but its length then counts
    every environment's steps, where `cursor` and `written` count rows.
    """
    arrays.pop("index", None)  # each item's own place in the storage
    shapes = [array.shape for array in arrays.values() if array.shape]
    rows = max((shape[0] for shape in shapes), default=0)
    widths = {prod(shape[1:2]) for shape in shapes}
    rows_in_use = min(written, rows) if written else cursor
    envs = widths.pop() if len(widths) == 1 else 1
    if envs == 1 or not (length > rows or (rows_in_use and length == rows_in_use * envs)):
        yield Table(format, ring_buffers.oldest_first(arrays, job, size=length, head=cursor or 0))
        return
    for env in range(envs):
        columns = {name: _column(array, env) for name, array in arrays.items()}
        yield Table(format, ring_buffers.oldest_first(columns, job, size=length // envs, head=cursor or 0), stream=env)


def _column(grid: Array, env: int) -> Array:
    return Lazy((grid.shape[0], *grid.shape[2:]), grid.dtype, lambda start, stop: grid[start:stop][:, env])


def in_order(arrays: dict[str, Array], settings: Mapping[str, Any], job: Job) -> dict[str, Array]:
    """Trim and turn a hand-written buffer's arrays by the write position and the size among its other attributes."""
    numbers = {
        name: np.asarray(value)
        for name, value in settings.items()
        if isinstance(value, int | np.integer | np.bool_) and name not in arrays and not job.mentions(name)
    }
    # A buffer's attribute called "position" can mean little else, though a key of that name in a file could.
    plain = {name.strip("_"): value for name, value in numbers.items()}
    for usual, spellings in (("ptr", _POINTERS), ("size", _SIZES), ("full", _FULL)):
        found = next((spelling for spelling in spellings if spelling in plain), None)
        if found is not None and usual not in arrays:
            numbers[usual] = plain[found]
    ordered = ring_buffers.in_order(arrays | numbers, job)
    return {name: array for name, array in ordered.items() if name in arrays}


def stored_data(attributes: dict[str, Any], job: Job) -> dict[str, Any]:
    """Return an object's arrays and containers, without its settings, devices and random generators."""
    data = {}
    for name, attribute in attributes.items():
        value = simplified(attribute)
        if isinstance(value, dict | list) or (is_array(value) and value.shape):
            data[name] = value
    if len(data) < len(attributes):
        job.skip("the object's attributes that are not arrays")
    return data


def roles_of_attributes(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Find the fields in names such as "obs_buf" and "state_memory"."""
    fields = {name: usual_field(_STORAGE_SUFFIX.sub("", name)) for name in attributes if _STORAGE_SUFFIX.search(name)}
    return {name: field for name, field in fields.items() if field}
