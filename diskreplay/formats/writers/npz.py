"""NumPy archives: one file of transitions, or a folder with a file for each episode."""

import io
import shutil
import zipfile
from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path
from typing import IO

import numpy as np
from zlib_ng.zlib_ng import crc32

from diskreplay.formats.sidecar.export_files import SIDECAR_FILE, NpzEpisodes, members_fingerprint
from diskreplay.formats.writers.columns import PREFIX, ExportColumn, Role, bytes_of
from diskreplay.formats.writers.job import ExportJob
from diskreplay.storage import disk
from diskreplay.store.schema import REWARD


def write_buffer(job: ExportJob, path: Path) -> None:
    """The arrays of a hand-written replay buffer."""
    job.hide_dangling()
    job.add_tree("state", "observation")
    job.add_tree("action", "action")
    reward_dtype, reward_shape = _as_imported(job, "reward")
    if reward_shape is not None and REWARD in job.fields and prod(reward_shape) != prod(job.fields[REWARD].shape):
        reward_shape = None
    if reward_dtype is not None and not _holds_rewards(job, reward_dtype):
        reward_dtype = None
    job.add_reward("reward", reward_dtype, reward_shape)
    job.add_tree("next_state", "observation", Role.NEXT)
    done_dtype, done_shape = _as_imported(job, "done")
    job.add("done", Role.TERMINATED, dtype=done_dtype, shape=done_shape)
    job.add("truncated", Role.STOPPED)
    job.add_extras()
    _write_flat(job, path)


def add_d4rl_columns(job: ExportJob) -> None:
    job.add_tree("observations", "observation")
    job.add_tree("actions", "action")
    job.add_reward("rewards")
    if job.has_every_next("next_observations"):
        job.add_tree("next_observations", "observation", Role.NEXT)
    job.claim("next_observations")
    job.add("terminals", Role.TERMINATED)
    job.add("timeouts", Role.STOPPED)
    job.add_extras()


def write_d4rl(job: ExportJob, path: Path) -> None:
    add_d4rl_columns(job)
    _write_flat(job, path)


def write_episodes(job: ExportJob, path: Path) -> None:
    job.add_tree("observation", "observation", Role.KNOWN)
    job.add_tree("action", "action")
    job.add_tree("reward", "reward")
    job.add("terminated", Role.TERMINATED)
    job.add("truncated", Role.STOPPED)
    job.add_extras()
    job.note_hidden(info=True, expert=True)
    path.mkdir()
    digits = max(6, len(str(job.num_episodes - 1)))
    for episode, pieces in job.episodes():
        with (path / f"episode_{episode.number:0{digits}}.npz").open("wb") as file:
            batches = ([[rows] for rows in piece] for piece in pieces)
            _write_archive(file, job.columns, episode.sizes, batches).close()
    job.sidecar.save(path / SIDECAR_FILE, NpzEpisodes(path).fingerprint())


def _as_imported(job: ExportJob, name: str) -> tuple[np.dtype | None, tuple[int, ...] | None]:
    """Return the dtype and row shape that a column had in the .npz which the store was first filled from."""
    column = job.described("npz_columns").get(name)
    return (np.dtype(column["dtype"]), tuple(column["shape"])) if column else (None, None)


def _holds_rewards(job: ExportJob, dtype: np.dtype) -> bool:
    """Steps added after the import may have rewards that the file's dtype would change."""
    if REWARD not in job.fields or dtype == job.fields[REWARD].dtype:
        return True
    with np.errstate(all="ignore"):
        rewards = (block.data[REWARD] for block in job.blocks([REWARD]))
        return all(values.astype(dtype).astype(values.dtype).tobytes() == values.tobytes() for values in rewards)


def _write_flat(job: ExportJob, path: Path) -> None:
    job.note_hidden(info=True, expert=True)
    batches = ((column.runs(part) for column in job.columns) for part in job.parts())
    sizes = [job.steps] * len(job.columns)
    with path.open("wb") as file, _write_archive(file, job.columns, sizes, batches) as archive:
        sidecar, size = job.sidecar.finish(members_fingerprint(archive.filelist))
        with archive.open(f"{PREFIX}.npy", "w", force_zip64=True) as member:
            member.write(_npy_header(np.dtype(np.uint8), (size,)))
            shutil.copyfileobj(sidecar, member)


def _write_archive(
    file: IO[bytes], columns: list[ExportColumn], sizes: Sequence[int], batches: Iterable[Iterable[list[np.ndarray]]]
) -> zipfile.ZipFile:
    """Write an uncompressed zip whose members all grow at once, so the source is read a single time.

    Each batch has a list of arrays for each column. Closing the returned archive writes its directory.
    """
    members = []
    end = 0
    for column, size in zip(columns, sizes, strict=True):
        members.append(_Member(file.fileno(), end, column, size))
        end = members[-1].end
    for batch in batches:
        for member, runs in zip(members, batch, strict=True):
            for rows in runs:
                member.append(rows)
    for member in members:
        member.write_headers()
    file.seek(end)
    archive = zipfile.ZipFile(file, "w")
    archive.filelist.extend(member.entry for member in members)
    return archive


class _Member:
    """One .npy file of an archive, whose place and size are fixed before its rows are written."""

    def __init__(self, descriptor: int, offset: int, column: ExportColumn, size: int):
        self._descriptor = descriptor
        self._npy_header = _npy_header(column.dtype, (size, *column.shape))
        self.entry = zipfile.ZipInfo(f"{column.name}.npy")
        self.entry.header_offset = offset
        self.entry.CRC = crc32(self._npy_header)
        self.entry.external_attr = 0o644 << 16
        self.entry.file_size = self.entry.compress_size = len(self._npy_header) + size * column.row_bytes
        start = offset + len(self.entry.FileHeader(zip64=True))
        self._position = start + len(self._npy_header)
        self.end = start + self.entry.file_size

    def append(self, rows: np.ndarray) -> None:
        content = bytes_of(rows)
        self.entry.CRC = crc32(content, self.entry.CRC)
        disk.write(self._descriptor, content, self._position)
        self._position += rows.nbytes

    def write_headers(self) -> None:
        """Call this after the rows, since the zip's header holds their checksum."""
        disk.write(self._descriptor, self.entry.FileHeader(zip64=True) + self._npy_header, self.entry.header_offset)


def _npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()
