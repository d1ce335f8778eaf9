"""Donkey Car's tubs: JSON records that name their images, in catalogs or, before version 4, in a file each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.formats.arrays.whole_files import read_json
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects.field_lookup import without_objects
from diskreplay.formats.objects.nested_values import columns_of, named_arrays

_ROLES = {"cam/image_array": "observation", "user/angle": "action", "user/throttle": "action", "_index": "skip"}


def recognises(path: Path, head: bytes) -> bool:
    has_catalogs = (path / "manifest.json").is_file() and any(path.glob("*.catalog"))
    return has_catalogs or ((path / "meta.json").is_file() and any(path.glob("record_*.json")))


def read(path: Path, job: Job) -> Iterator[Table]:
    records = _records(path, job)
    if not records:
        return
    job.show("an episode ends with its session, and where records were deleted")
    steps = list(records.values())
    sessions = np.array([str(step.get("_session_id")) for step in steps])
    is_last = np.append((np.diff(list(records)) != 1) | (sessions[1:] != sessions[:-1]), True)
    arrays = without_objects(named_arrays(columns_of(steps)), job)
    yield Table("Donkey Car tub", arrays, _ROLES, lengths=np.diff(np.flatnonzero(is_last), prepend=-1))


def _records(tub: Path, job: Job) -> dict[int, dict[str, Any]]:
    """Return the records by their numbers, in order."""
    if not (tub / "manifest.json").is_file():
        files = {int(file.stem.removeprefix("record_")): file for file in tub.glob("record_*.json")}
        return {number: read_json(files[number]) for number in sorted(files)}
    listed = read_json(tub / "manifest.json", lines=True)[-1]
    deleted = set(listed["deleted_indexes"])
    if deleted:
        job.skip("the records that were deleted from the tub")
    records = (record for name in listed["paths"] for record in read_json(tub / Path(name).name, lines=True))
    return {number: record for number, record in enumerate(records) if number not in deleted}
