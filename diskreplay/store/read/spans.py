"""The table of spans, which leads from a step's id or a run's number to an address.

A span is steps of one part whose ids count up without a gap. An address is a row's number across all parts. Staged
rows have negative addresses, which count from the end of the staging arrays. The ids here are packed: see gaps.py.
"""

import numpy as np

from diskreplay.searching import NOWHERE, shift_table
from diskreplay.storage.manifest import Part
from diskreplay.storage.read.snapshot import Snapshot
from diskreplay.storage.records import RUN_BITS
from diskreplay.store.staging.buffer import Buffer

SPAN = np.dtype(
    [
        ("part", np.int64),
        ("expert", np.int64),
        ("episode_offset", np.int64),
        # The first step's id, its number in the part in the order of adding, and its run.
        ("first_id", np.int64),
        ("first_step", np.int64),
        ("first_run", np.int64),
        # The ids from `low` up to `high` are visible. Adds and evictions move these two in place.
        ("low", np.int64),
        ("high", np.int64),
        # What turns the part's number for a step row, an observation row or a run into an address.
        ("step_offset", np.int64),
        ("observation_offset", np.int64),
        ("run_offset", np.int64),
        # The addresses that hold rows. An index that leads anywhere else is damaged.
        ("step_start", np.int64),
        ("step_stop", np.int64),
        ("observation_start", np.int64),
        ("observation_stop", np.int64),
        ("run_start", np.int64),
        ("run_stop", np.int64),
    ]
)
_SPACES = ("steps", "observations", "runs")


def span_table(parts: dict[int, Part], buffers: list[Buffer], snapshot: Snapshot) -> np.ndarray:
    """Return the spans of these parts and of the buffers that follow them, sorted by id, with every step visible."""
    spans = []
    for part in parts.values():
        spans += _committed_spans(part, snapshot)
    for buffer in buffers:
        spans.append(_staged_span(parts[buffer.part], buffer))
    table = np.array(spans, SPAN)
    return table[np.argsort(table["first_id"])]


def ids_by_address(spans: np.ndarray) -> np.ndarray:
    """A `shift_table` to packed ids, from the addresses that steps would have if they lay in the order of adding."""
    origins = spans["first_step"] + spans["step_offset"]
    starts = np.maximum(origins, spans["step_start"])
    stops = np.where(spans["step_start"] < 0, spans["step_stop"], origins + spans["high"] - spans["first_id"])
    order = starts.argsort()
    return shift_table(starts[order], (stops - starts)[order], (spans["first_id"] + starts - origins)[order], NOWHERE)


def _committed_spans(part: Part, snapshot: Snapshot) -> list[tuple[int, ...]]:
    offsets = [snapshot.offset(space, part.number) for space in _SPACES]
    limits = []
    for space, offset in zip(_SPACES, offsets, strict=True):
        limits += [part.start[space] + offset, part.stop[space] + offset]

    spans = []
    for span, stop in part.spans_and_stops():
        if stop > max(span.step, part.start["steps"]):
            spans.append((*_header(part, span.id, span.step, span.run, stop - span.step), *offsets, *limits))
    return spans


def _staged_span(part: Part, buffer: Buffer) -> tuple[int, ...]:
    offsets = [buffer.address - buffer.first_step, buffer.address - buffer.first_step, buffer.address - buffer.run]
    limits = [buffer.address, buffer.address + buffer.slots] * len(_SPACES)
    return (*_header(part, buffer.id, buffer.first_step, buffer.run, buffer.count), *offsets, *limits)


def _header(part: Part, first_id: int, first_step: int, first_run: int, count: int) -> tuple[int, ...]:
    run = part.number << RUN_BITS | first_run
    return part.number, part.expert, part.episode_offset, first_id, first_step, run, first_id, first_id + count
