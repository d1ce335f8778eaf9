"""Find where episodes end, and lay the steps out as blocks. Nothing here loops over rows."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diskreplay.block import Block, End, Info, ranges
from diskreplay.formats.arrays.lazy import BLOCK_BYTES, Array, as_text, row_bytes
from diskreplay.formats.ingest.checked_table import StepColumn, Steps
from diskreplay.formats.ingest.encoded_rows import bytes_in_block
from diskreplay.formats.ingest.table import VARYING_LENGTH, Job
from diskreplay.formats.next_block import read_ahead
from diskreplay.store.schema import STRINGS
from diskreplay.tree import Key

_INDEX_BYTES = 64
"""About what finding the ends takes for each step, so that blocks of tiny steps stay small too."""

Rows = dict[Key, np.ndarray]


class StepRange:
    """The steps `start` to `stop` of a table, which become one block."""

    def __init__(self, start: int, stop: int, episode_stops: np.ndarray | None):
        self.start = start
        self.stop = stop
        self.count = stop - start
        # A table that lists no episodes counts as one that never stops.
        self._stops = np.array([np.iinfo(np.int64).max]) if episode_stops is None else episode_stops
        self.first_episode, self.last_episode = np.searchsorted(self._stops, [start, stop - 1], "right").tolist()
        stops = self._stops[self.first_episode : self.last_episode + 1]
        self.listed_ends = np.zeros(self.count, bool)
        """Whether each step is the last of a listed episode."""
        self.listed_ends[stops[stops <= stop] - start - 1] = True

    def episodes(self, steps: np.ndarray) -> np.ndarray:
        """Return the number of the listed episode that each step is in. Steps count from the start of the range."""
        return np.searchsorted(self._stops, steps + self.start, "right")

    def with_next(self, column: StepColumn) -> np.ndarray:
        """Read the range's rows, spare ones included, and the row after if there is one."""
        if column.closed:
            return column.array[self.start + self.first_episode : self.stop + self.last_episode + 1]
        return column.array[self.start : self.stop + 1]

    def positions(self, steps: np.ndarray, column: StepColumn) -> np.ndarray:
        """Return where these steps are among the rows that `with_next` reads."""
        if not column.closed:
            return steps
        spare_rows_before = self.episodes(steps) - self.first_episode + column.late
        return steps + spare_rows_before

    def rows(self, column: StepColumn) -> np.ndarray:
        """Read one row for each step."""
        if not column.closed:
            return column.array[self.start : self.stop]
        return self.with_next(column).take(self.positions(np.arange(self.count), column), axis=0)

    def changes(self, array: Array, differ: Callable[[Any, Any], Any] = operator.ne) -> np.ndarray:
        """Flag the steps for which `differ(next row, this row)` holds."""
        rows = array[self.start : self.stop + 1]
        changed = np.zeros(self.count, bool)
        changed[: len(rows) - 1] = differ(rows[1:], rows[:-1])
        return changed


def step_ranges(steps: Steps) -> Iterator[StepRange]:
    """Divide the steps into ranges of a few MiB."""
    size = _steps_in_block(steps)
    episode_stops = None if steps.lengths is None else np.cumsum(steps.lengths)
    for start in range(0, steps.count, size):
        yield StepRange(start, min(start + size, steps.count), episode_stops)


def _steps_in_block(steps: Steps) -> int:
    columns = (*steps.fields.values(), *steps.step_info.values())
    step_bytes = sum(bytes_in_block(column.array) for column in columns) + _INDEX_BYTES
    return max(1, BLOCK_BYTES // step_bytes)


def are_ends(steps: Steps, span: StepRange, rows: np.ndarray, job: Job) -> np.ndarray:
    """Return whether an episode ends at each of these steps of the range. Observations are read only if need be."""
    rows_read = _read_observations(steps, span)[0] | _read_actions(steps, span) if steps.resets else {}
    is_end = _marked_ends(steps, span, rows_read, job)[0] != End.OPEN
    if steps.following and steps.stops is None and not is_end[rows].all():
        is_end |= jumps(*_read_observations(steps, span))
        if steps.environment is not None:
            is_end |= span.changes(steps.environment)
    return is_end[rows]


def cut(steps: Steps, job: Job) -> Iterator[Block]:
    """Yield the steps in blocks of a few MiB. The next block is read while the caller writes this one."""
    blocks = _blocks(steps, job)
    return read_ahead(blocks) if steps.count > _steps_in_block(steps) else blocks


def _blocks(steps: Steps, job: Job) -> Iterator[Block]:
    open_info: Info | None = None  # of the episode that the previous block left open
    for span in step_ranges(steps):
        block = _block(steps, span, job)
        block.infos = _infos(steps, span, block.starts)
        if block.infos:
            block.infos[0] = open_info or block.infos[0]
            open_info = block.infos[-1] if block.ends[-1] == End.OPEN else None
        yield block


def _block(steps: Steps, span: StepRange, job: Job) -> Block:
    observed, following = _read_observations(steps, span)
    acted = _read_actions(steps, span)
    step_ends, terminated = _marked_ends(steps, span, observed | acted, job)
    is_unmarked_tail = span.stop == steps.count and step_ends[-1] == End.OPEN
    is_reset = np.zeros(span.count, bool)
    if following:
        jumped = jumps(observed, following)
        is_reset = ~jumped & (step_ends != End.OPEN) & steps.ends_in_resets
        is_cut = jumped & (step_ends == End.OPEN)
        if is_cut.any() and steps.stops is not None:
            job.skip(
                "the next observations inside an episode that are not the following row's, as --episode-length asks"
            )
            is_cut[:] = False
        if is_cut.any():
            job.assume(
                "an episode is cut where the next observation is not the following row's, though no flag says so"
            )
        if steps.environment is not None:
            is_cut |= span.changes(steps.environment) & (step_ends == End.OPEN)
        step_ends[is_cut] = End.CUT
    if is_unmarked_tail:
        step_ends[-1] = End.CUT

    # From here on, arrays have a value for each piece of an episode. The block's last step always ends a piece.
    last_steps = np.flatnonzero(np.append(step_ends[:-1], End.CUT))
    lengths = np.diff(last_steps, prepend=-1)
    ends = step_ends[last_steps]
    ends_terminated = terminated[last_steps] & (ends != End.OPEN)
    ends[ends_terminated] = End.TERMINATED

    column = next(iter(steps.observations().values()))
    final = (ends == End.OPEN) | bool(following) | (column.closed & span.listed_ends[last_steps])
    final &= ~is_reset[last_steps]
    is_stated_tail = span.stop == steps.count and steps.stops is not None
    if (is_unmarked_tail or is_stated_tail) and column.array.shape[0] > steps.count:
        final[-1] = True  # After a flag, one spare row at the very end might be a reset's. Without one, it cannot be.

    # Each piece takes its steps' observations and one closing row, which repeats the last where it is not known.
    closing_rows = np.cumsum(lengths + 1) - 1
    index = ranges(span.positions(last_steps + 1 - lengths, column), lengths + 1)
    index[closing_rows if following else closing_rows[~final]] -= 1
    is_laid_out = final.all() and not following and (column.closed or len(lengths) == 1)

    data = {}
    for key, field in steps.fields.items():
        if key in acted:
            data[key] = acted[key]
        elif key not in observed:
            data[key] = span.rows(field)
        elif is_laid_out and len(index) == len(observed[key]):
            data[key] = observed[key]
        else:
            data[key] = observed[key].take(index, axis=0)
            if following:
                data[key][closing_rows[final]] = following[key][last_steps[final]]
                if ends[-1] == End.OPEN:  # The next block goes on from its own first observation.
                    data[key][-1] = observed[key][-1]
    has_inner_terminations = np.count_nonzero(terminated) > np.count_nonzero(ends_terminated)
    return Block(data, lengths, ends, final, terminated if has_inner_terminations else None)


def _read_observations(steps: Steps, span: StepRange) -> tuple[Rows, Rows]:
    """Return the observations with the row after, and the next observations if there are any, in one dtype."""
    observed = {key: span.with_next(column) for key, column in steps.observations().items()}
    following = {key: array[span.start : span.stop] for key, array in steps.following.items()}
    for key in following:
        dtype = np.result_type(following[key], observed[key])
        observed[key] = observed[key].astype(dtype, copy=False)
        following[key] = following[key].astype(dtype, copy=False)
    return observed, following


def _read_actions(steps: Steps, span: StepRange) -> Rows:
    return {key: span.rows(column) for key, column in steps.fields.items() if key[0] == "action"}


def _marked_ends(steps: Steps, span: StepRange, rows_read: Rows, job: Job) -> tuple[np.ndarray, np.ndarray]:
    """Return `End.TRUNCATED` for each step at which flags or labels end an episode, and the `terminated` flags."""
    unset = np.zeros(span.count, bool)
    flags = {role: span.rows(column) for role, column in steps.flags.items() if role != "episode_start"}
    terminated = flags.get("terminated", unset)
    truncated = flags.get("truncated", unset)
    done = flags.get("done", unset)
    if "terminated" not in flags and steps.done == "terminated":
        terminated = done & ~truncated
    if steps.all_truncated:
        done = done | terminated
        terminated = unset
    stopped = truncated | (done & ~terminated)

    boundaries = _boundaries(steps, span, rows_read)
    if steps.resets and not steps.resets.is_regular:
        job.chose(VARYING_LENGTH)
    if steps.stops is not None:
        stopped = stopped & boundaries
    elif steps.inner_terminations and steps.lengths is not None:
        if (stopped & ~boundaries).any():
            job.skip("end flags other than terminations inside an episode: the file's own episodes are kept")
        stopped = stopped & boundaries
    if steps.is_cut and span.stop == steps.count:
        boundaries[-1] = stopped[-1] | terminated[-1]
    unexplained = boundaries & ~stopped & ~terminated
    if job.done == "terminated" and not flags:
        terminated = unexplained
    elif unexplained.any() and not job.done:
        alternative = "" if flags else " (otherwise pass --done terminated)"
        job.assume(f"an episode is truncated if the file does not say why it ended{alternative}")

    ended = boundaries | stopped
    if not steps.inner_terminations:
        ended |= terminated
    elif steps.lengths is None and steps.stops is None and "truncated" not in flags:
        ended |= done  # Nothing else marks the ends, so `done` marks them all.
    return np.where(ended, End.TRUNCATED, End.OPEN).astype(np.uint8), terminated


def _boundaries(steps: Steps, span: StepRange, rows_read: Rows) -> np.ndarray:
    """Flag the steps after which another episode starts, by all signs but end flags and next observations."""
    if steps.stops is not None:
        first, last = np.searchsorted(steps.stops, [span.start, span.stop], "right")
        return np.isin(np.arange(span.start + 1, span.stop + 1), steps.stops[first:last])
    labels = list(steps.labels)
    if steps.environment is not None and not steps.following:
        labels.append(steps.environment)
    boundaries = span.listed_ends.copy()
    if steps.resets:
        actions = [rows for key, rows in rows_read.items() if key[0] == "action"]
        boundaries |= steps.resets.after(rows_read, actions, span.start)
    for array in labels:
        boundaries |= span.changes(array)
    for array in steps.counters:
        boundaries |= span.changes(array, operator.le)
    start_flags = steps.flags.get("episode_start")
    if start_flags and not start_flags.closed:
        rows = span.with_next(start_flags)
        boundaries[: len(rows) - 1] |= rows[1:]
    if span.stop == steps.count and (labels or steps.counters or start_flags):
        boundaries[-1] = True
    return boundaries


def jumps(observed: Rows, following: Rows) -> np.ndarray:
    """Flag the steps whose next observation differs from the following row's in any byte, so NaNs compare equal."""
    jumped = np.zeros(len(next(iter(following.values()))), bool)
    for key, rows in observed.items():
        if rows.dtype == STRINGS:
            jumped[: len(rows) - 1] |= rows[1:] != following[key][: len(rows) - 1]
            continue
        size = row_bytes(rows)
        word_size = min(8, size & -size)  # the largest power of two that divides a row
        next_rows = np.ascontiguousarray(rows[1:]).reshape(-1).view(f"u{word_size}")
        claimed = np.ascontiguousarray(following[key], rows.dtype).reshape(-1).view(f"u{word_size}")
        differing_words = np.flatnonzero(next_rows != claimed[: len(next_rows)])
        jumped[differing_words // (size // word_size)] = True
    return jumped


def _infos(steps: Steps, span: StepRange, starts: np.ndarray) -> list[Info] | None:
    """Return the episode info of the pieces that start at these steps."""
    values = {name: array[span.episodes(starts)].tolist() for name, array in steps.episode_info.items()}
    for name, column in steps.step_info.items():
        values[name] = as_text(span.rows(column)[starts]).tolist()
    if not values:
        return [steps.info] * len(starts) if steps.info else None
    return [steps.info | dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
