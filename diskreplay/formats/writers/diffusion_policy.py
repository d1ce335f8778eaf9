"""diffusion_policy's replay buffer: a Zarr v2 folder, written directly since its chunks are the raw rows."""

import json
import math
import os
from pathlib import Path

import numpy as np

from diskreplay.formats.sidecar.export_files import DiffusionPolicy
from diskreplay.formats.writers.columns import PREFIX, ExportColumn, Role, bytes_of
from diskreplay.formats.writers.job import ExportJob, path_of
from diskreplay.storage import disk

_CHUNK_BYTES = 2 << 20
"""The size that diffusion_policy aims its own chunks at."""


def write(job: ExportJob, path: Path) -> None:
    job.add_tree("data/action", "action", separator="_")
    job.add_tree("data/reward", "reward")
    job.add("data/terminated", Role.TERMINATED)
    for key in job.keys("observation"):
        usual_name = "img" if len(job.fields[key].shape) == 3 else "state"
        name = "_".join(path_of(key[1:])) or usual_name
        job.add(f"data/{name}", Role.STEP, key)
    job.add_extras("data/", "_")
    job.note_hidden(info=True, expert=True, other="final observations, whether an episode was truncated or cut")

    for group in (path, path / "data", path / "meta"):
        group.mkdir()
        (group / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
    arrays = [_ZarrArray(path, column, job.steps) for column in job.columns]
    ends = _ZarrArray(path, ExportColumn("meta/episode_ends", Role.STEP, np.dtype(np.int64)), job.num_episodes)
    steps = 0
    for part in job.parts():
        for column, array in zip(job.columns, arrays, strict=True):
            for rows in column.runs(part):
                array.append(rows)
        ends.append(steps + np.cumsum(part.shown, dtype=np.int64)[part.closes])
        steps += len(part.block)
    (path / PREFIX).mkdir()
    size = job.sidecar.save(path / PREFIX / "0", DiffusionPolicy(path).fingerprint())
    _write_metadata(path / PREFIX, np.dtype(np.uint8), (size,), (size,))


class _ZarrArray:
    """An array that is filled in order."""

    def __init__(self, root: Path, column: ExportColumn, size: int):
        self._folder = root / column.name
        self._column = column
        self._size = size
        self._filled = 0
        # The chunks share the rows evenly, since the last one is stored at full size.
        chunks = max(1, min(size, math.ceil(size * column.row_bytes / _CHUNK_BYTES)))
        self._chunk_rows = math.ceil(size / chunks)
        self._folder.mkdir()
        chunk_shape = (self._chunk_rows, *(max(1, length) for length in column.shape))
        _write_metadata(self._folder, column.dtype, (size, *column.shape), chunk_shape)

    def append(self, rows: np.ndarray) -> None:
        while rows.size:
            chunk, used = divmod(self._filled, self._chunk_rows)
            room = self._chunk_rows - used
            head, rows = rows[:room], rows[room:]
            path = self._folder / f"{chunk}{'.0' * len(self._column.shape)}"
            self._filled += len(head)
            with disk.opened(path, os.O_CREAT) as descriptor:
                disk.write(descriptor, bytes_of(head), used * self._column.row_bytes)
                if self._filled == self._size:
                    disk.resize(descriptor, self._chunk_rows * self._column.row_bytes)


def _write_metadata(folder: Path, dtype: np.dtype, shape: tuple[int, ...], chunks: tuple[int, ...]) -> None:
    raw_rows = {"order": "C", "compressor": None, "filters": None, "fill_value": None}
    metadata = {"zarr_format": 2, "dtype": dtype.str, "shape": shape, "chunks": chunks, **raw_rows}
    (folder / ".zarray").write_text(json.dumps(metadata))
