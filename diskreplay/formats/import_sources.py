"""What `import_data` was given, as a list of datasets: files and folders, or data in memory."""

import json
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from diskreplay.block import Info
from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.formats.arrays.lazy import chunks_of
from diskreplay.formats.ingest import pipeline
from diskreplay.formats.ingest.blame import blaming
from diskreplay.formats.ingest.pipeline import SOURCE_FILE, Streamed
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.new_store import PathLike
from diskreplay.formats.objects.nested_values import host_array, is_array
from diskreplay.formats.objects.tables import tables_of
from diskreplay.formats.readers import registry
from diskreplay.store.view import View


@dataclass
class OnDisk:
    """A file, or a folder that is one dataset."""

    name: Path
    info: Info
    """What its episodes are labelled with, unless they have those keys."""
    _supplements: dict[bool, bytes] = field(default_factory=dict, init=False)

    @cached_property
    def fingerprint(self) -> bytes:
        return pipeline.fingerprint(self.name)

    def full_fingerprint(self, job: Job, *, names_images: bool) -> bytes:
        """Return the fingerprint with its supplement, if it has one."""
        if names_images not in self._supplements:
            self._supplements[names_images] = pipeline.supplement(self.name, job, names_images=names_images)
        return self.fingerprint + self._supplements[names_images]

    def blocks(self, job: Job) -> Generator[Streamed, None, None]:
        yield from pipeline.blocks_of(self.name, job, self.info)


class InMemory:
    """A Python object. Its tables refer to the caller's arrays and do not copy them."""

    name = Path("the data")
    """What messages call it, where they would give a file's path."""

    def __init__(self, data: Any, job: Job):
        with blaming(self.name, is_file=False):
            self.tables: list[Table] = list(tables_of(data, "Python objects", job))

    @cached_property
    def fingerprint(self) -> bytes:
        digest = xxhash.xxh3_128()
        for table in self.tables:
            lengths = None if table.lengths is None else table.lengths.tolist()
            digest.update(json.dumps([lengths, table.info]).encode())
            for name, array in table.arrays.items():
                digest.update(repr((name, array.shape, array.dtype.kind)).encode())
                for chunk in chunks_of(array) if array.shape else [np.asarray(array)]:
                    is_numbers = chunk.dtype.kind in "biufc"
                    digest.update(chunk.tobytes() if is_numbers else repr(chunk.tolist()).encode())
        return digest.digest()

    def full_fingerprint(self, job: Job, *, names_images: bool) -> bytes:
        return self.fingerprint

    def blocks(self, job: Job) -> Iterator[Streamed]:
        return pipeline.blocks_of_tables(self.tables, job, str(self.name), {})


Dataset = OnDisk | InMemory


def local_path(path: PathLike) -> Path:
    if "://" in str(path):
        raise InvalidInput(f"{path} is a URL, and import works on a disk. Download it first.")
    return Path(path).expanduser()


def datasets(sources: Any, target: Path, job: Job) -> list[Dataset]:
    """Return the datasets in a path, in several paths, or in data in memory. `target` is the store's path."""
    if _is_path(sources):
        return [*on_disk([sources], job, target)]
    if isinstance(sources, View):
        raise InvalidType("the source is an open store. Give its path, or use diskreplay.merge for a selection.")
    if hasattr(type(sources), "state_dict") and type(sources).__module__.startswith("torchrl"):
        return [InMemory(sources.state_dict(), job)]
    if not _is_collection(sources):
        return [InMemory(sources, job)]

    items = sources if isinstance(sources, list | tuple) else list(sources)
    if not items:
        raise InvalidInput("there is nothing to import. Give at least one file or folder, or data with a step in it.")
    if not _is_path(items[0]):
        return [InMemory(items, job)]
    if not all(map(_is_path, items)):
        raise InvalidType("the sources mix paths with other things. Import the paths and the data in separate calls.")
    return [*on_disk(items, job, target)]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_collection(value: Any) -> bool:
    """Whether to go through the value's elements. Going through a buffer object may draw random batches forever."""
    if is_array(value):
        values = host_array(value)
        return values.ndim == 1 and values.dtype.kind in "OUT"
    if isinstance(value, Mapping) or hasattr(type(value), "keys") or hasattr(type(value), "_fields"):
        return False
    if isinstance(value, Sequence | Set | ValuesView | Iterator):
        return True
    return isinstance(value, Iterable) and _is_path(next(iter(value), None))


def on_disk(sources: Iterable[PathLike], job: Job, target: Path | None = None) -> list[OnDisk]:
    """Return the datasets in these paths, with the labels that their names give."""
    found: dict[str, OnDisk] = {}
    for source in map(local_path, sources):
        if target and source.resolve() == target.resolve():
            raise InvalidInput(f"{source} is both a source and the store. Name another store.")
        for path in registry.datasets(source, job, besides=target):
            name = Path(os.path.abspath(path)).name if path == source else path.relative_to(source).as_posix()
            found.setdefault(os.path.abspath(path), OnDisk(path, {SOURCE_FILE: name}))
    _label_splits(found, job)
    return list(found.values())


def _label_splits(datasets: dict[str, OnDisk], job: Job) -> None:
    """Tell "cube-val.npz" from "cube.npz" or "cube-train.npz" beside it, as the splits of other formats are."""
    for path, dataset in datasets.items():
        match = re.fullmatch(r"(.*?)([-_.]?)(?<![a-z])(val|valid|validation|test)(\.\w+)", path)
        if not match:
            continue
        stem, separator, split, suffix = match.groups()
        for training in filter(None, map(datasets.get, (stem + suffix, f"{stem}{separator}train{suffix}"))):
            training.info["split"] = "train"
            dataset.info["split"] = split
            job.assume(f'files named "{split}" are held out, so the info split is "{split}" there, and else "train"')
