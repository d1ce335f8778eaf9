"""What `diskreplay edit` needs beside the methods of `Store`: choosing episodes, reading values, finding pauses."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.progress import Progress
from diskreplay.store.view import View, handle_of
from diskreplay.tools.flags import rules
from diskreplay.tools.flags.find import motion_keys
from diskreplay.tools.flags.reading import real, whole_episodes
from diskreplay.tools.resample.filters import check_columns, matching


def choose(view: View, positions: Collection[int], where: Mapping[str, list[str]]) -> View:
    """The episodes at these positions, or all, whose info or index columns hold one of the values in `where`."""
    chosen = view.select(list(positions)) if positions else view
    check_columns(view, where)
    index = chosen.episodes.columns(["id", *where])
    chosen = view.select_ids(index["id"][matching(index, {}, where)])
    for name in where:
        chosen = chosen.select(chosen.episodes.has(name))
    return chosen


def info_value(view: View, name: str, text: str) -> Any:
    """Read text from a command line as a flag or a number, unless it is neither or the key holds text already."""
    handle = handle_of(view)
    if handle.read(lambda: handle.rows.manifest.info_keys.get(name)) == "str":
        return text
    try:
        value = json.loads(text.lower())
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, bool | int | float) else text


def without_pauses(view: View, progress: Progress) -> dict[int, slice]:
    """For each episode that starts or ends with a long pause, by its id: the steps between.

    The last still step before the motion stays, and so does the first one after it.
    """
    motion = motion_keys(view)
    if not motion:
        raise InvalidInput(f"{view.path} has no observation or action of floats, so nothing tells when it is idle.")
    index = view.episodes.columns(["id", "length"])
    lengths = dict(zip(index["id"].tolist(), index["length"].tolist(), strict=True))
    kept = {}
    for done, (episode, rows) in enumerate(whole_episodes(view, index["id"], motion), start=1):
        progress(done, len(lengths))
        length = lengths[episode]
        at_start, at_end = rules.idle_steps([real(rows[key][:length]) for key in motion])
        never_moves = at_start + at_end > length
        if length < rules.LEAST_STEPS or never_moves:
            continue
        start = at_start - 1 if rules.is_long_pause(at_start, length) else 0
        stop = length - at_end + 1 if rules.is_long_pause(at_end, length) else length
        if (start, stop) != (0, length):
            kept[episode] = slice(start, stop)
    return kept
