"""Say what a store holds, from its index."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import End
from diskreplay.formats.new_store import PathLike
from diskreplay.storage.tags import tag_names
from diskreplay.store.read.versions import held_bytes
from diskreplay.store.schema import dtype_name
from diskreplay.store.view import View, field_codecs, handle_of
from diskreplay.tools.output import fingerprint_of, reading
from diskreplay.tree import Key, name_of

EPISODES_AT_ONCE = 1 << 16
"""How many episodes of the index are read at a time."""
MAX_ELEMENTS = 1024
"""Fields with more elements than this, such as images, get one set of statistics in place of one an element."""

Columns = Mapping[str, np.ndarray]


def describe(source: View | PathLike, *, stats: bool = False) -> dict[str, Any]:
    """Return the counts, fields and settings of a store, as values that strict JSON can hold.

    The keys are:

    - `steps`, `episodes`, `expert_steps`, `reward_sum`: totals.
    - `fields`: the `dtype`, `shape` and `codec` of each field, under names such as "observation/pixels". If
      the codec has changed, it is the newest.
    - `segments`: for `expert` and `online`, the `steps`, the `episodes`, and the `mean`, `min` and `max` of
      `return` and `length`.
    - `ends`: how many episodes have each end.
    - `info`, `attrs`: the keys of episode info, and the store's attributes.
    - `path`, `kind`, `compress`, `capacity`, `bytes`: where and how it is stored. `bytes` is None for a URL
      whose files cannot be listed.
    - `fingerprint`, `tags`, `held_bytes`: its versions, and about how many of the `bytes` only tags and undo hold.
    - `stats`, if asked for: the `mean`, `std`, `min` and `max` of each field that is not complex, over all its
      elements, and under `elements` for each of them if it has from 2 to 1,024.

    Args:
        source: A store, a view or the path or URL of a store.
        stats: Whether to add the statistics of each field. That reads every step; otherwise none is read.

    Returns:
        A dict in which NaN and infinities are None.

    Raises:
        NotFound: No store is at the path.

    Example:
        ```python
        dr.describe("walker.zarr")["segments"]["expert"]["return"]["mean"]
        ```
    """
    with reading(source) as view:
        backend = handle_of(view).backend
        index = (columns for _, columns in _read_index(view, ["length", "return", "expert", "end"]))
        summary = {
            "path": str(view.path),
            "kind": backend.kind,
            **_totals(index),
            "fields": _fields(view.fields, field_codecs(view)),
            "info": view.episodes.info_keys(),
            "capacity": view.capacity,
            "compress": bool(view.compress),
            "bytes": backend.size() if backend.is_remote else size_on_disk(view.path),
            "attrs": view.attrs,
            **_versions(view),
        }
        if stats:
            keys = [key for key, each in view.fields.items() if each.dtype.kind not in "cO"] if len(view) else []
            summary["stats"] = {name_of(key): _statistics(view, key) for key in keys}
    return _plain(summary)


def _versions(view: View) -> dict[str, Any]:
    handle = handle_of(view)

    def read() -> dict[str, Any]:
        manifest = handle.rows.manifest
        held = 0 if manifest.tag else held_bytes(handle.backend, manifest)
        return {"tags": tag_names(handle.backend, manifest), "held_bytes": held}

    return {"fingerprint": fingerprint_of(view), **handle.read(read)}


def listing(view: View) -> Iterator[dict[str, Any]]:
    """Yield each episode's position and its row of the index, with None for the info that it lacks."""
    for positions, columns in _read_index(view, view.episodes):
        rows = zip(*map(_plain, columns.values()), strict=True)
        for position, row in zip(positions.tolist(), rows, strict=True):
            yield {"position": position, **dict(zip(columns, row, strict=True))}


def _read_index(view: View, names: Iterable[str]) -> Iterator[tuple[np.ndarray, Columns]]:
    """Yield positions and columns, a batch of episodes at a time. Those that a ring evicts meanwhile are left out."""
    names = ["id", *(name for name in names if name != "id")]
    ids = view.episodes["id"]
    for start in range(0, len(ids), EPISODES_AT_ONCE):
        wanted = ids[start : start + EPISODES_AT_ONCE]
        columns = view.select_ids(wanted).episodes.columns(names)
        yield start + np.flatnonzero(np.isin(wanted, columns["id"])), columns


def _fields(fields: Mapping[Key, Any], codecs: Mapping[Key, str]) -> dict[str, Any]:
    return {
        name_of(key): {"dtype": dtype_name(each.dtype), "shape": each.shape, "codec": codecs[key]}
        for key, each in fields.items()
    }


@dataclass
class _Spread:
    """The running total of some values, and the extremes of each batch of them."""

    count: int = 0
    total: Any = 0
    extremes: list[Any] = field(default_factory=list)

    def add(self, values: np.ndarray) -> None:
        if len(values):
            self.count += len(values)
            with np.errstate(all="ignore"):
                self.total += values.sum().item()
            self.extremes += [values.min(), values.max()]

    def summary(self) -> dict[str, Any] | None:
        if not self.count:
            return None
        return {"mean": self.total / self.count, "min": np.min(self.extremes), "max": np.max(self.extremes)}


def _totals(index: Iterable[Columns]) -> dict[str, Any]:
    lengths = {"expert": _Spread(), "online": _Spread()}
    returns = {"expert": _Spread(), "online": _Spread()}
    ends = {end.name.lower(): 0 for end in End}
    for columns in index:
        for segment, rows in (("expert", columns["expert"]), ("online", ~columns["expert"])):
            lengths[segment].add(columns["length"][rows])
            returns[segment].add(columns["return"][rows])
        for end in ends:
            ends[end] += int(np.count_nonzero(columns["end"] == end))

    segments = {
        segment: {
            "steps": lengths[segment].total,
            "episodes": lengths[segment].count,
            "return": returns[segment].summary(),
            "length": lengths[segment].summary(),
        }
        for segment in lengths
    }
    return {
        "steps": lengths["expert"].total + lengths["online"].total,
        "episodes": lengths["expert"].count + lengths["online"].count,
        "expert_steps": lengths["expert"].total,
        "reward_sum": float(returns["expert"].total + returns["online"].total),
        "segments": segments,
        "ends": ends,
    }


def _statistics(view: View, key: Key) -> dict[str, Any]:
    """Return a field's statistics over all its elements, and under "elements" for each, if they are few."""
    elements = view.stats(name_of(key))
    with np.errstate(all="ignore"):
        # The variance of all values is the mean variance within an element plus the variance between their means.
        variance = np.square(elements["std"]).mean() + elements["mean"].var()
        whole = {
            "mean": elements["mean"].mean(),
            "std": np.sqrt(variance),
            "min": elements["min"].min(),
            "max": elements["max"].max(),
        }
    if 1 < elements["mean"].size <= MAX_ELEMENTS:
        whole["elements"] = elements
    return whole


def size_on_disk(path: Path) -> int:
    """Count the bytes in a store's files, less their holes. A live ring's chunks may vanish while they are counted."""
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    size = 0
    for file in [path] if path.is_file() else files:
        with suppress(FileNotFoundError):
            status = file.stat()
            size += min(status.st_size, 512 * status.st_blocks)
    return size


def _plain(value: Any) -> Any:
    """Turn NumPy values into Python ones, and those that JSON has no spelling for into None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return value
