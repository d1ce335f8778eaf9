"""Tables for a list of episodes. Episodes that are alike share a table, since each table has a fixed cost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from diskreplay.formats.arrays.lazy import Array, chunks_of, is_real, is_text, nonzero, streamed, text_array
from diskreplay.formats.ingest.expected_roles import roles_of
from diskreplay.formats.ingest.key_roles import END_FLAGS
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects.field_lookup import with_role, without_objects

Episode = dict[str, Array]


def episode_tables(episodes: Sequence[Episode], template: Table, job: Job, first_number: int = 0) -> Iterator[Table]:
    """Yield tables like `template` that hold the episodes in order. Messages count them from `first_number`."""
    episodes = [
        without_objects(episode, job, f"episode {number}: ") for number, episode in enumerate(episodes, first_number)
    ]
    episodes = _in_common_dtypes(episodes)
    if episodes and is_imitations(episodes[0]):
        template = replace(template, roles={"terminal": "done", "infos": "skip"}, done="truncated")
    by_names = roles_of(sorted({name for episode in episodes for name in episode}), job)
    roles = {name: template.roles.get(name.partition("/")[0]) or role for name, role in by_names.items()}
    number = first_number
    for layout, group in groupby(episodes, lambda episode: _layout(episode, roles)):
        alike = list(group)
        if layout is not None and len(alike) > 1:
            lengths = np.array([_length(episode, roles) for episode in alike])
            arrays = {name: _joined([episode[name] for episode in alike]) for name in alike[0]}
            yield replace(template, arrays=arrays, lengths=lengths)
        else:
            for offset, episode in enumerate(alike):
                name = None if _holds_several(episode, roles) else f"episode {number + offset}"
                yield replace(template, arrays=episode, episode=name)
        number += len(alike)


def is_imitations(episode: Episode) -> bool:
    """The imitation library sets an episode's `terminal` for time limits too, so it does not mean terminated."""
    return {"obs", "acts", "terminal"} <= set(episode) and not episode["terminal"].shape


def has_inner_ends(episode: Episode, job: Job) -> bool:
    flags = with_role(episode, END_FLAGS, job).values()
    return any(_goes_on_after_end(flag) for flag in flags)


def _holds_several(episode: Episode, roles: dict[str, str]) -> bool:
    """A list may hold rollouts, each with several episodes. Flags that stay set to the end only mark a success."""
    return any(_goes_on_after_end(array) for name, array in episode.items() if roles[name] in END_FLAGS)


def _goes_on_after_end(flag: Array) -> bool:
    if not flag.shape or not is_real(flag) or not np.count_nonzero(flag[:-1]):
        return False
    is_set = nonzero(flag)
    return bool((is_set[:-1] & ~is_set[1:]).any())


def _length(episode: Episode, roles: dict[str, str]) -> int:
    return next((array.shape[0] for name, array in episode.items() if roles[name] == "action" and array.shape), 0)


def _layout(episode: Episode, roles: dict[str, str]) -> dict[str, object] | None:
    """Describe what must be equal for episodes to share a table. None stands for an episode that needs its own."""
    length = _length(episode, roles)
    if length < 2 or _holds_several(episode, roles):  # with one step, a value an episode looks like a value a step
        return None
    layout: dict[str, object] = {}
    for name, array in episode.items():
        spare_rows = array.shape[0] - length if array.shape else None
        allowed = (None, 0, 1) if roles[name] in ("observation", "", "skip") else (None, 0)
        if spare_rows not in allowed or (spare_rows is None and roles[name] not in (*END_FLAGS, "", "skip")):
            return None
        layout[name] = (spare_rows, array.shape[1:], array.dtype.kind if is_text(array) else array.dtype)
    return layout


def _joined(parts: list[Array]) -> Array:
    if not parts[0].shape:
        return text_array([np.asarray(part).item() for part in parts]) if is_text(parts[0]) else np.array(parts)
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    dtype = np.result_type(*{part.dtype for part in parts})
    return streamed(shape, dtype, lambda: (chunk for part in parts for chunk in chunks_of(part)))


def _in_common_dtypes(episodes: list[Episode]) -> list[Episode]:
    """An episode whose numbers happen to be whole must not decide the dtype of a field for the others."""
    dtypes: dict[str, set[np.dtype]] = {}
    for episode in episodes:
        for name, array in episode.items():
            if isinstance(array, np.ndarray) and is_real(array) and array.size:
                dtypes.setdefault(name, set()).add(array.dtype)
    common = {name: np.result_type(*found) for name, found in dtypes.items() if len(found) > 1}

    def widened(name: str, array: Array) -> Array:
        if name in common and isinstance(array, np.ndarray) and is_real(array):
            return array.astype(common[name], copy=False)
        return array

    return [{name: widened(name, array) for name, array in episode.items()} for episode in episodes]
