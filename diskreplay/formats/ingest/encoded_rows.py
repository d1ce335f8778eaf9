"""Pass a source's JPEG files and video packets on to the store as they are, or say why they are decoded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import humanize
import numpy as np

from diskreplay.block import Block
from diskreplay.formats.arrays.lazy import BLOCK_BYTES, Lazy, row_bytes
from diskreplay.formats.arrays.media import Footage
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.checked_table import Steps
from diskreplay.formats.ingest.table import Job
from diskreplay.storage.codecs import settings
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.manifest import Field
from diskreplay.tree import Key, name_of


@dataclass
class _StillEncoded(Lazy):
    """An array whose slices are `Encoded`."""

    frame_bytes: int = 0


def bytes_in_block(array: Any) -> int:
    """About how much memory a row of the array takes once it has been read."""
    if isinstance(array, _StillEncoded):
        return max(array.frame_bytes, row_bytes(array) // 100)  # The frames that were measured may be black.
    return row_bytes(array)


def keep(steps: Steps, named: Named, job: Job) -> None:
    """Have the columns of footage give their rows still encoded, where they can."""
    for key, column in steps.fields.items():
        footage = named.table.arrays.get(named.names.get(key, ""))
        if not isinstance(footage, Footage):
            continue
        obstacle = footage.obstacle
        if steps.following:
            obstacle = "it has to be compared with the next observations"
        elif column.array is not footage:
            obstacle = "its rows have to be rearranged"
        if obstacle is None:
            column.array = _StillEncoded(footage.shape, footage.dtype, footage.encoded, None, footage.frame_bytes)
        else:
            _note_decoded(key, Field(footage.dtype, footage.shape[1:]), footage.frame_bytes, obstacle, job)


def as_wanted(blocks: Iterable[Block], job: Job) -> Iterator[Block]:
    """Decode the encoded rows that the store is not to hold as they are, a few MiB at a time."""
    for block in blocks:
        encoded = {key: rows for key, rows in block.data.items() if isinstance(rows, Encoded)}
        unwanted = [key for key, rows in encoded.items() if not _is_kept(key, rows, job)]
        if job.dry_run:
            unwanted = list(encoded)  # Only decoding shows that a frame is sound.
        if not unwanted:
            yield block
            continue
        size = max(1, BLOCK_BYTES // sum(encoded[key].row.nbytes for key in unwanted))
        for start in range(0, len(block), size):
            part = block.slice(start, min(start + size, len(block)))
            yield replace(part, data=part.data | {key: np.asarray(part.data[key]) for key in unwanted})


def _is_kept(key: Key, rows: Encoded, job: Job) -> bool:
    target = job.target
    name = name_of(key)
    is_cast = any(f"{name}/".startswith(f"{group}/") for group in target.cast)
    if is_cast or settings.recodes(target.codecs, key, rows.row, rows.codec):
        return False
    if target.compress and not _has_named_codec(key, rows.row, job):
        return False
    if not target.has_codecs or target.fields.get(key, rows.row) != rows.row:
        reason = "the store's field has another type" if target.has_codecs else "an HDF5 store holds only raw rows"
        _note_decoded(key, rows.row, rows.nbytes // len(rows), reason, job)
        return False
    job.note("mapped", f"{name} keeps its {rows.codec.partition(':')[0]} frames as they are")
    return True


def _has_named_codec(key: Key, row: Field, job: Job) -> bool:
    return settings.recodes(job.target.codecs, key, row, codec="")


def _note_decoded(key: Key, row: Field, frame_bytes: int, reason: str, job: Job) -> None:
    """Say what decoding costs, once a field, unless the user has chosen how to store it."""
    opening = f"{name_of(key)} is decoded, because {reason}:"
    is_said = any(note.startswith(opening) for note in job.notes["assumed"])
    if is_said or job.target.compress or _has_named_codec(key, row, job):
        return
    advice = "--codec h264 or --compress makes it smaller" if row.dtype == np.uint8 else "--compress makes it smaller"
    if not job.target.has_codecs:
        advice = "a .zarr store can be smaller"
    raw = humanize.naturalsize(row.nbytes)
    job.assume(f"{opening} a frame takes {raw} in place of about {humanize.naturalsize(frame_bytes)} ({advice})")
