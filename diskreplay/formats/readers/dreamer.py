"""Dreamer's replay folders. A row holds an observation and the reward that came with it."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, chunks_of, streamed
from diskreplay.formats.arrays.npy import open_npz
from diskreplay.formats.ingest.table import Job, Table

_CHUNK = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<rows>\d+)\.npz")


class _ReplayFile(NamedTuple):
    file: Path
    rows: int
    successor: str


def recognises(path: Path, head: bytes) -> bool:
    """DreamerV3 cuts each environment's stream into files regardless of episodes, so the folder is read as one."""
    if path.is_dir():
        first = next(path.glob("[!.]*.npz"), None)
        return first is not None and bool(_CHUNK.fullmatch(first.name))
    return bool(_CHUNK.fullmatch(path.name))


def read(path: Path, job: Job) -> Iterator[Table]:
    for stream in _streams(_chunks(path, job)):
        total = sum(chunk.rows for chunk in stream)
        with open_npz(stream[0].file, job) as first:
            arrays: dict[str, Array] = {
                key: streamed((total, *array.shape[1:]), array.dtype, partial(_rows, stream, key, job))
                for key, array in first.items()
            }
        if "is_first" not in arrays:
            raise InvalidInput(
                "it is named as a DreamerV3 chunk but has no is_first. Rename it to read it as plain .npz."
            )
        yield Table("DreamerV3 replay", arrays, alignment="late-reward")


def _chunks(path: Path, job: Job) -> dict[str, _ReplayFile]:
    """Return the chunks by their ids. A chunk is saved again as it grows, and the longest copy counts."""
    chunks: dict[str, _ReplayFile] = {}
    for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
        match = _CHUNK.fullmatch(file.name)
        if not match:
            job.skip(f"{file.name}: not named as a DreamerV3 chunk")
            continue
        known = chunks.get(match["id"])
        if int(match["rows"]) > (known.rows if known else 0):
            chunks[match["id"]] = _ReplayFile(file, int(match["rows"]), match["successor"])
    return chunks


def _streams(chunks: dict[str, _ReplayFile]) -> Iterator[list[_ReplayFile]]:
    """Follow the successors, starting with the chunks that no other leads to."""
    successors = {chunk.successor for chunk in chunks.values()}
    remaining = dict(chunks)
    for name in sorted(chunks, key=lambda name: name in successors):
        stream = []
        while name in remaining:
            stream.append(remaining.pop(name))
            name = stream[-1].successor
        if stream:
            yield stream


def _rows(stream: list[_ReplayFile], key: str, job: Job) -> Iterator[np.ndarray]:
    for file, rows, _ in stream:
        with open_npz(file, job) as arrays:
            if arrays[key].shape[0] < rows:
                raise ValueError(f"{key} in {file.name} has fewer rows than the file's name says")
            for chunk in chunks_of(arrays[key]):  # early releases saved the unused rows too
                yield chunk[: max(0, rows)]
                rows -= len(chunk)
