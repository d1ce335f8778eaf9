"""Say what a store holds, from its index."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import End
from diskreplay.editing.building import reading
from diskreplay.formats.staging import PathLike
from diskreplay.store.fields import INDEX_COLUMNS
from diskreplay.store.view import View
from diskreplay.tree import Key, name_of

MAX_ELEMENTS = 1024
"""Fields with more elements than this, such as images, get one set of statistics in place of one an element."""


def describe(source: View | PathLike, *, stats: bool = False) -> dict[str, Any]:
    """Return the counts, fields and settings of a store or view, as values that strict JSON can hold.

    NaN and infinities are given as None. No step data is read unless `stats` is set, which reads all of it and adds
    "stats": the mean, std, min and max of each field that is not complex.
    """
    with reading(source) as view:
        summary = summarise(
            str(view.path),
            "zarr" if view.path.is_dir() else "hdf5",
            view.fields,
            view.episodes,
            capacity=view.capacity,
            compress=bool(view.compress),
            size=size_of(view.path),
            attrs=view.attrs,
        )
        if stats:
            keys = [key for key, field in view.fields.items() if field.dtype.kind != "c" and len(view)]
            summary["stats"] = {name_of(key): plain(statistics(view, key)) for key in keys}
        return summary


def summarise(
    path: str,
    kind: str,
    fields: Mapping[Key, Any],
    episodes: Mapping[str, np.ndarray],
    *,
    capacity: int | None,
    compress: bool,
    size: int | None,
    attrs: Mapping[str, Any],
) -> dict[str, Any]:
    """Build the result of `describe` from a store's metadata, wherever that was read."""
    lengths, returns, expert, ends = (episodes[name] for name in ("length", "return", "expert", "end"))
    with np.errstate(all="ignore"):
        summary = {
            "path": path,
            "kind": kind,
            "steps": lengths.sum(),
            "episodes": len(lengths),
            "expert_steps": lengths[expert].sum(),
            "reward_sum": returns.sum(dtype=np.float64),
            "fields": {
                name_of(key): {"dtype": str(field.dtype), "shape": field.shape} for key, field in fields.items()
            },
            "segments": {
                name: {
                    "steps": lengths[rows].sum(),
                    "episodes": rows.sum(),
                    "return": spread(returns[rows]),
                    "length": spread(lengths[rows]),
                }
                for name, rows in (("expert", expert), ("online", ~expert))
            },
            "ends": {end.name.lower(): (ends == end.name.lower()).sum() for end in End},
            "info": [name for name in episodes if name not in INDEX_COLUMNS],
            "capacity": capacity,
            "compress": compress,
            "bytes": size,
            "attrs": attrs,
        }
    return plain(summary)


def listing(view: View) -> Iterator[dict[str, Any]]:
    """Yield each episode's position and row of the index."""
    columns = {name: view.episodes[name] for name in view.episodes}
    for start in range(0, view.num_episodes, 4096):
        rows = zip(*(plain(column[start : start + 4096]) for column in columns.values()), strict=True)
        for position, row in enumerate(rows, start):
            yield {"position": position} | dict(zip(columns, row, strict=True))


def spread(values: np.ndarray) -> dict[str, Any] | None:
    return {"mean": values.mean(), "min": values.min(), "max": values.max()} if len(values) else None


def statistics(view: View, key: Key) -> dict[str, Any]:
    """A field's statistics over all its elements, and under "elements" for each, if they are few."""
    each = dict(view.stats(name_of(key)))
    with np.errstate(all="ignore"):
        whole = {
            "mean": each["mean"].mean(),
            "std": np.sqrt(np.square(each["std"]).mean() + each["mean"].var()),
            "min": each["min"].min(),
            "max": each["max"].max(),
        }
    return whole | {"elements": each} if 1 < each["mean"].size <= MAX_ELEMENTS else whole


def size_of(path: Path) -> int:
    """The bytes in a store's files, less their holes. A live ring's chunks may vanish while they are counted."""
    size = 0
    for file in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):
            status = file.stat()
            size += min(status.st_size, 512 * status.st_blocks) if file.is_file() else 0
    return size


def plain(value: Any) -> Any:
    """Turn NumPy values into Python ones, and those that JSON has no spelling for into None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    return value
