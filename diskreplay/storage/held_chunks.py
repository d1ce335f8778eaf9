"""Which chunks must stay on the disk: those of the store as it is, of its tags, and of what `undo` can bring back.

Committed bytes never change, so all states of a group are stretches of the same rows. The manifest sums up the chunks
of the other states as `Holds`, and so a commit need not read any tag to know what it may remove.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from diskreplay.storage.layers import array_under, updated
from diskreplay.storage.manifest import SPACES, Holds, Manifest, Part

Ranges = list[list[int]]
"""Sorted pairs of a first number and a stop, which do not touch."""
_NO_END = 1 << 62


def holds_of(groups: Iterable[Part], earlier: Holds | None = None) -> Holds:
    """The chunks of these states of groups, with the `earlier` ones."""
    holds = {number: dict(arrays) for number, arrays in (earlier or {}).items()}
    for group in groups:
        arrays = holds.setdefault(str(group.number), {})
        for name, array in group.arrays.items():
            if rows := group.rows(array):
                chunks = [rows.start // array.chunk, -(-rows.stop // array.chunk)]
                arrays[name] = joined([*arrays.get(name, ()), chunks])
    return holds


def hold_for_tag(manifest: Manifest, kept: Manifest) -> None:
    """A layer that never frees a row needs only its number noted, which keeps the manifest small with many tags."""
    whole = {own.number for name, own in kept.layers.items() if name != updated(str(array_under(name)))}
    manifest.held_whole = joined([*manifest.held_whole, *((number, number + 1) for number in whole)])
    manifest.held_by_tags = holds_of([own for own in kept.groups() if own.number not in whole], manifest.held_by_tags)


def held_numbers(manifest: Manifest) -> set[int]:
    """The groups of which a tag or an undo needs something."""
    whole = {number for first, stop in manifest.held_whole for number in range(first, stop)}
    return whole | {int(number) for holds in _all_holds(manifest) for number in holds}


def kept_chunks(manifest: Manifest, number: int, group: Part | None) -> dict[str, Ranges]:
    """The chunks to keep of each array of a group. `group` is its present state, if it has one."""
    kept: dict[str, Ranges] = {}
    if group is not None:  # its writer may be adding chunks
        kept = {name: [[group.start[array.space] // array.chunk, _NO_END]] for name, array in group.arrays.items()}
    for holds in _all_holds(manifest):
        for name, ranges in holds.get(str(number), {}).items():
            kept[name] = joined([*kept.get(name, ()), *ranges])
    return kept


def envelope(states: Sequence[Part]) -> Part:
    """The shortest state of a group that has the rows of all these."""
    longest = max(states, key=lambda state: sum(state.stop.values()))
    arrays = {name: array for state in (*states, longest) for name, array in state.arrays.items()}
    start = {space: min(state.start[space] for state in states) for space in SPACES}
    return replace(longest, arrays=arrays, start=start, floor=min(state.floor for state in states))


def by_number(groups: Iterable[Part]) -> dict[int, list[Part]]:
    states: dict[int, list[Part]] = {}
    for group in groups:
        states.setdefault(group.number, []).append(group)
    return states


def joined(ranges: Iterable[Sequence[int]]) -> Ranges:
    result: Ranges = []
    for first, stop in sorted(map(tuple, ranges)):
        if result and first <= result[-1][1]:
            result[-1][1] = max(result[-1][1], stop)
        else:
            result.append([first, stop])
    return result


def is_within(number: int, ranges: Ranges) -> bool:
    return any(first <= number < stop for first, stop in ranges)


def _all_holds(manifest: Manifest) -> list[Holds]:
    return [manifest.held_by_tags, *(hold["chunks"] for hold in manifest.held_for_undo)]
