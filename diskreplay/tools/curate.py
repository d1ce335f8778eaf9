"""What `diskreplay edit` needs beside the methods of `Store`: choosing episodes, reading values, finding pauses."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from diskreplay.block import End
from diskreplay.errors import InvalidInput
from diskreplay.formats.filters import check_columns, check_positions_hold, matching
from diskreplay.progress import Progress
from diskreplay.store.schema import REWARD
from diskreplay.store.view import View, handle_of
from diskreplay.text import as_value
from diskreplay.tools.flags import rules
from diskreplay.tools.flags.find import motion_keys
from diskreplay.tools.flags.reading import blocks_of, real, whole_episodes


def choose(view: View, positions: Collection[int], where: Mapping[str, list[str]]) -> View:
    """The episodes at these positions, or all, whose info or index columns hold one of the values in `where`."""
    if positions:
        check_positions_hold(view, "--where id=ID")
    chosen = view.select(list(positions)) if positions else view
    check_columns(view, where)
    index = chosen.episodes.columns(["id", *where])
    return view.select_ids(index["id"][matching(index, {}, where)])


def info_value(view: View, name: str, text: str) -> Any:
    """Read text from a command line as a flag or a number, unless it is neither or the key holds text already."""
    handle = handle_of(view)
    if handle.read(lambda: handle.rows.manifest.info_keys.get(name)) == "str":
        return text
    return as_value(text)


def count_other_values(view: View, name: str, value: Any) -> int:
    """Count the episodes whose info has the key `name`, with another value than this."""
    if name not in view.episodes:
        return 0
    return int(np.count_nonzero(view.episodes.has(name) & (np.asarray(view.episodes[name]) != value)))


def without_pauses(view: View, progress: Progress) -> tuple[dict[int, slice], int]:
    """Find the long pauses at the start and the end of each episode.

    The last still step before the motion stays, and so does the first one after it. A pause at the end stays whole if
    it holds a reward or a termination, or if the episode is still being recorded.

    Returns:
        The steps to keep of each episode that loses some, by its id, and how many pauses at an end stay.
    """
    motion = motion_keys(view)
    if not motion:
        raise InvalidInput(f"{view.path} has no observation or action of floats, so nothing tells when it is idle.")
    index = view.episodes.columns(["id", "length", "end"])
    lengths = dict(zip(index["id"].tolist(), index["length"].tolist(), strict=True))
    still_open = set(index["id"][index["end"] == "open"].tolist())
    outcomes = _steps_to_last_outcome(view, index["id"])
    kept = {}
    ends_left = 0
    for done, (episode, rows) in enumerate(whole_episodes(view, index["id"], motion), start=1):
        progress(done, len(lengths))
        length = lengths[episode]
        at_start, at_end = rules.idle_steps([real(rows[key][:length]) for key in motion])
        never_moves = at_start + at_end > length
        if length < rules.LEAST_STEPS or never_moves:
            continue
        start = at_start - 1 if rules.is_long_pause(at_start, length) else 0
        stop = length - at_end + 1 if rules.is_long_pause(at_end, length) else length
        if stop < length and (episode in still_open or stop < outcomes.get(episode, 0)):
            stop = length
            ends_left += 1
        if (start, stop) != (0, length):
            kept[episode] = slice(start, stop if stop < length else None)
    return kept, ends_left


def _steps_to_last_outcome(view: View, ids: np.ndarray) -> dict[int, int]:
    """For each episode with a reward or a termination, by its id: how many steps it has, up to the last such."""
    counts = {}
    steps_before: dict[int, int] = {}
    for block_ids, block in blocks_of(view, ids, [REWARD] if REWARD in view.fields else []):
        for episode, piece in zip(block_ids.tolist(), block.pieces(), strict=True):
            has_outcome, _ = piece.flags()
            if REWARD in piece.data:
                has_outcome |= piece.data[REWARD].reshape(len(piece), -1).any(axis=1)
            first = steps_before.pop(episode, 0)
            if has_outcome.any():
                counts[episode] = first + int(np.flatnonzero(has_outcome)[-1]) + 1
            if piece.ends[0] == End.OPEN:
                steps_before[episode] = first + len(piece)
    return counts
