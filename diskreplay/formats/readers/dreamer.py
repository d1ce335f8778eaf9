"""Dreamer's replay folders. A row holds an observation and the reward that came with it."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.readers.arrays import Array, chunks_of, streamed
from diskreplay.formats.readers.npy import open_npz
from diskreplay.formats.readers.table import Job, Table

_CHUNK = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<rows>\d+)\.npz")


def recognises(path: Path, head: bytes) -> bool:
    """DreamerV3 cuts each environment's stream into files regardless of episodes, so the folder is read as one."""
    if path.is_dir():
        first = next(path.glob("[!.]*.npz"), None)
        return first is not None and bool(_CHUNK.fullmatch(first.name))
    return bool(_CHUNK.fullmatch(path.name))


def read(path: Path, job: Job) -> Iterator[Table]:
    chunks: dict[str, tuple[Path, int, str]] = {}
    for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
        if not (match := _CHUNK.fullmatch(file.name)):
            job.skip(f"{file.name}: not named as a DreamerV3 chunk")
        elif int(match["rows"]) > chunks.get(match["id"], (file, 0))[1]:  # a chunk is saved again as it grows
            chunks[match["id"]] = file, int(match["rows"]), match["successor"]
    successors = {successor for _, _, successor in chunks.values()}
    for name in sorted(chunks, key=lambda name: name in successors):
        stream = []
        while name in chunks:
            file, rows, name = chunks.pop(name)
            stream.append((file, rows))
        if stream:
            with open_npz(stream[0][0], job) as first:
                total = sum(rows for _, rows in stream)
                arrays: dict[str, Array] = {
                    key: streamed((total, *array.shape[1:]), array.dtype, partial(_rows, stream, key, job))
                    for key, array in first.items()
                }
            yield _table("DreamerV3 replay", arrays, ("reward",), job)


def episode_file(arrays: dict[str, Array], job: Job) -> Table:
    """DreamerV2, DreamerV3 and RLDS use the same keys. Which row holds the dummy values tells them apart."""
    if not arrays["action"][:1].any() and not arrays["reward"][:1].any():
        return _table("DreamerV2 .npz", arrays, ("action", "reward"), job)
    if not arrays["reward"][:1].any() and arrays["reward"][-1:].any():
        return _table("DreamerV3 .npz", arrays, ("reward",), job)
    return _table("RLDS steps in .npz", arrays, (), job)


def _rows(stream: list[tuple[Path, int]], key: str, job: Job) -> Iterator[np.ndarray]:
    for file, rows in stream:
        with open_npz(file, job) as arrays:
            if arrays[key].shape[0] < rows:
                raise ValueError(f"{key} in {file.name} has fewer rows than the file's name says")
            for chunk in chunks_of(arrays[key]):  # early releases saved the unused rows too
                yield chunk[: max(0, rows)]
                rows -= len(chunk)


def _table(format: str, arrays: dict[str, Array], late: tuple[str, ...], job: Job) -> Table:
    if "is_first" not in arrays:
        raise InvalidInput("it is named as a DreamerV3 chunk but has no is_first. Rename it to read it as plain .npz.")
    firsts = arrays.pop("is_first")[:]
    arrays.pop("is_last", None)
    shift = f", and a row holds the {' and '.join(late)} of the step before it" if late else ""
    job.assume(f"is_first starts an episode, whose last row holds its final observation{shift}")
    late = (*late, "is_terminal", *["discount"] * bool(late))
    roles = {name: "skip" for name in arrays if name.startswith(("log_", "log/", "dyn/", "enc/", "dec/"))}
    roles |= {"stepid": "skip", "consec": "skip", "reset": "skip", "discount": "source_discount"}
    lengths = np.diff(np.union1d(np.flatnonzero(firsts), [0, len(firsts)])) - 1
    return Table(format, arrays, roles, observes_rest=True, lengths=lengths, late=late)
