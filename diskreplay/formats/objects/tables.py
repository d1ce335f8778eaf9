"""Tell how a Python object arranges its steps, and yield its tables."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, check_depth
from diskreplay.formats.ingest import episode_axes, ring_buffers
from diskreplay.formats.ingest.expected_roles import roles_of
from diskreplay.formats.ingest.key_roles import END_FLAGS, NESTED, SKIP, named_role
from diskreplay.formats.ingest.table import ORDERS, Job, Table
from diskreplay.formats.objects import buffers, tuples
from diskreplay.formats.objects.episode_lists import episode_tables, has_inner_ends
from diskreplay.formats.objects.field_lookup import has_data, without_objects
from diskreplay.formats.objects.nested_values import (
    attributes_of,
    columns_of,
    is_array,
    name_of_key,
    named_arrays,
    shape_of,
    simplified,
)
from diskreplay.tree import MAX_DEPTH

_ACCEPTED = "a dict of arrays, a list of episodes or a list of steps"
_MAX_TUPLE = 32
_TIME_LIMIT_KEYS = ("info/TimeLimit.truncated", "infos/TimeLimit.truncated")


def tables_of(value: Any, format: str, job: Job) -> Iterator[Table]:
    """Yield the tables of a dict of arrays, a list of episodes, a list of steps, or a buffer object."""
    return _tables(value, Table(format, {}), job, depth=0)


def _tables(value: Any, template: Table, job: Job, depth: int) -> Iterator[Table]:
    """`template` has the format's name, and the episode info that the containers around `value` have given."""
    check_depth("it", depth)
    value = simplified(value)
    if isinstance(value, list | tuple):
        yield from _from_list(value, template, job)
        return
    if is_array(value):
        raise InvalidInput(
            f"it is one array of the shape {value.shape}, with no names for its parts. Give {_ACCEPTED}."
        )
    is_object = not isinstance(value, dict)
    entries = attributes_of(value) if is_object else value
    if entries is None or type(value).__module__.startswith("pandas"):
        advice = "Save it with to_parquet" if type(value).__name__ == "DataFrame" else f"Give {_ACCEPTED}"
        raise InvalidInput(f"it is a {type(value).__name__}. {advice}.")
    entries = {name_of_key(key): entry for key, entry in entries.items()}

    known = buffers.tables_of_library(entries, template.format, job)
    if known is not None:
        yield from known
        return
    datasets = _inner_datasets(entries, job)
    if not datasets:
        yield from _from_columns(entries, template, job, is_object)
        return
    others = {name: entry for name, entry in entries.items() if name not in datasets}
    if len(datasets) == 1:
        (dataset,) = datasets.values()
        yield from _from_wrapper(dataset, others, template, job, depth)
        return
    for name in others:
        job.skip(f"{name}: not part of an episode")
    numbers = _numbers_in(datasets)
    if numbers is not None:
        yield from _from_list([datasets[name] for name in sorted(datasets, key=numbers.__getitem__)], template, job)
        return
    for name, dataset in datasets.items():
        yield from _tables(dataset, replace(template, info=template.info | {"group": name}), job, depth + 1)


def _inner_datasets(entries: dict[str, Any], job: Job) -> dict[str, Any]:
    """Return the entries that are datasets themselves, as in {"train": [...], "val": [...]} or a buffer's deque."""
    if has_data([name for name, entry in entries.items() if not isinstance(entry, int | float | str)], job):
        return {}
    mapped_groups = {side.partition("/")[0] for pair in job.mapping for side in pair if "/" in side}
    candidates = {
        name: entry
        for name, entry in entries.items()
        if name not in mapped_groups and named_role(name, job) != SKIP and _may_be_dataset(entry)
    }
    recognised = {name: entry for name, entry in candidates.items() if _names_data(entry, job, depth=0)}
    if recognised:
        return recognised
    # The keys are unknown. Unless arrays stand beside them, the containers are opened so that the user can map them.
    beside = [entry for name, entry in entries.items() if name not in candidates]
    lists = {name: entry for name, entry in candidates.items() if isinstance(simplified(entry), list)}
    if len(lists) == 1:
        rows = len(simplified(*lists.values()))
        return {} if sum(shape_of(entry)[:1] == (rows,) for entry in beside) > 1 else lists
    if any(shape_of(entry) for entry in beside) or (len(candidates) > 1 and _numbers_in(candidates) is None):
        return {}
    return candidates


def _may_be_dataset(value: Any) -> bool:
    value = simplified(value)
    if not isinstance(value, list):
        return bool(_as_dict(value))
    first = simplified(value[0]) if value else None
    return bool(_as_dict(first)) or _is_episode_of_steps(first) or (isinstance(first, tuple) and len(first) > 3)


def _names_data(value: Any, job: Job, depth: int) -> bool:
    """Whether an observation or an action is named in a dict, or in the first dict of a list, or a little deeper."""
    value = simplified(value)
    if depth > 3:
        return False
    if isinstance(value, list):
        return bool(value) and _names_data(value[0], job, depth + 1)
    entries = _as_dict(value) or {}
    if has_data([name_of_key(key) for key in entries], job):
        return True
    return any(_names_data(entry, job, depth + 1) for entry in list(entries.values())[:50])


def _as_dict(value: Any) -> dict[Any, Any] | None:
    value = simplified(value)
    if isinstance(value, dict):
        return value
    return None if is_array(value) else attributes_of(value)


def _numbers_in(names: Collection[str]) -> dict[str, int] | None:
    """Return the number in each of names such as "demo_0" and "demo_1", or None if they are not numbered alike."""
    matches = [re.fullmatch(r"(\D*)(\d{1,18})", name) for name in names]
    found = [match for match in matches if match]
    if len(found) < len(names) or len({match[1] for match in found}) > 1:
        return None
    return {match[0]: int(match[2]) for match in found}


def _from_wrapper(dataset: Any, others: dict[str, Any], template: Table, job: Job, depth: int) -> Iterator[Table]:
    """A list of steps may be a ring, whose write position is kept beside it."""
    if others:
        job.skip(f"{', '.join(list(others)[:20])}: not part of the steps")
    is_list = isinstance(simplified(dataset), list)
    for table in _tables(dataset, template, job, depth + 1):
        if is_list and not table.lists_episodes:
            table = replace(table, arrays=buffers.in_order(table.arrays, others, job))
        yield table


def _from_columns(entries: dict[str, Any], template: Table, job: Job, is_object: bool) -> Iterator[Table]:
    """Read a dict or an object with an entry a field. The entries hold steps, or else each holds a list of episodes."""
    columns = entries
    if is_object:
        columns = buffers.stored_data(entries, job)
        template = replace(template, roles=buffers.roles_of_attributes(columns))
    episodes = _episodes_in_columns(columns, job)
    if episodes is not None:
        job.assume("each element of the lists is one episode")
        yield from episode_tables([named_arrays(episode) for episode in episodes], template, job)
        return
    arrays = without_objects(named_arrays(columns), job)
    if is_object:
        yield replace(template, arrays=buffers.in_order(arrays, entries, job))
    else:
        yield from episode_axes.by_name(replace(template, arrays=ring_buffers.in_order(arrays, job)), job)


def _episodes_in_columns(entries: dict[str, Any], job: Job) -> list[dict[str, Any]] | None:
    """Split {"obs": [first, second], "act": [first, second]} if its episodes differ in length."""
    roles = roles_of(entries, job)
    columns = {name: simplified(entry) for name, entry in entries.items()}
    actions = [column for name, column in columns.items() if roles[name] == "action"]
    counted = actions[:1] or [column for column in columns.values() if shape_of(column)]
    if not (actions or len(counted) > 1) or not all(map(_holds_unequal_episodes, counted)):
        return None
    if any(roles[name] == "reward" and len(shape_of(column)) == 1 for name, column in columns.items()):
        return None
    count = len(counted[0])

    def part(entry: Any, number: int) -> Any:
        if isinstance(entry, dict):
            return {key: part(child, number) for key, child in entry.items()}
        has_episodes = isinstance(entry, list | tuple) or (is_array(entry) and entry.shape)
        if not has_episodes or shape_of(entry)[0] != count:
            return entry
        return entry[number : number + 1][0]

    return [part(columns, number) for number in range(count)]


def _holds_unequal_episodes(column: Any) -> bool:
    if not isinstance(column, list | tuple) or not column or not shape_of(simplified(column[0])):
        return False
    return len({shape_of(simplified(episode))[:1] for episode in column}) > 1


def _from_list(items: Sequence[Any], template: Table, job: Job) -> Iterator[Table]:
    if not items or items[0] is None:
        raise InvalidInput("it holds no steps. Check that whatever wrote it saved its data and finished.")
    if items[-1] is None:
        job.skip(ring_buffers.NEVER_FILLED)
        items = items[: max(number for number, item in enumerate(items) if item is not None) + 1]
    if set(map(type, items)) not in ({dict}, {tuple}):
        items = [_as_dict(item) or simplified(item) for item in items]

    first = next((item for item in items if not isinstance(item, list) or item), items[0])
    if isinstance(first, dict):
        _check_all(items, dict, "a dict")
        yield from _from_dicts(items, template, job)
    elif _is_episode_of_steps(first):
        _check_all(items, (list, tuple), "a list of steps")
        yield from _from_lists_of_steps(items, template, job)
    elif is_array(first) and shape_of(first) and len(items) <= _MAX_TUPLE and all(map(is_array, items)):
        yield _by_position(list(items), template, job)
    elif isinstance(first, list | tuple):
        yield _from_tuples(items, template, job)
    else:
        kind = "arrays" if is_array(first) else f"{type(first).__name__} values"
        raise InvalidInput(f"it is a list of {kind}, with no names for their parts. Give {_ACCEPTED}.")


def _check_all(items: Sequence[Any], kinds: Any, what: str) -> None:
    if all(issubclass(kind, kinds) for kind in set(map(type, items))):
        return
    number = next(number for number, item in enumerate(items) if not isinstance(item, kinds))
    found = type(items[number]).__name__
    raise InvalidInput(f"element {number:,} of its list is a {found}, where others are each {what}. Make them alike.")


def _is_episode_of_steps(item: Any) -> bool:
    """The parts of a step are unlike each other, since its reward is one number. The steps of an episode are alike."""
    if not isinstance(item, list | tuple) or not item:
        return False
    steps = [simplified(step) for step in item[:_MAX_TUPLE]]
    if all(_as_dict(step) for step in steps):
        return True
    if not all(isinstance(step, list | tuple) for step in steps):
        return False
    return len(set(map(len, steps))) == 1 and len(steps[0]) > 1 and (len(steps[0]) > 3 or isinstance(steps[0], tuple))


def _from_lists_of_steps(episodes: Sequence[Sequence[Any]], template: Table, job: Job) -> Iterator[Table]:
    steps = list(chain.from_iterable(episodes))
    if set(map(type, steps)) not in ({dict}, {tuple}):
        steps = [_as_dict(step) or simplified(step) for step in steps]
    if isinstance(steps[0], dict):
        _check_all(steps, dict, "a dict")
        if _are_episodes(steps, job):  # episodes that were collected in rounds
            yield from _from_dicts(steps, template, job)
            return
        table = _from_steps(steps, template, job)
    else:
        table = _from_tuples(steps, template, job)
    yield replace(table, lengths=np.array([len(episode) for episode in episodes]))


def _from_tuples(steps: Sequence[Any], template: Table, job: Job) -> Table:
    _check_all(steps, (list, tuple), "a tuple")
    widths = sorted(set(map(len, steps)))
    if len(widths) > 1 or not 1 < widths[0] <= _MAX_TUPLE:
        spelled = " or ".join(f"{width:,}" for width in widths[:5])
        raise InvalidInput(f"it is a list of lists of {spelled} values, which are not steps. Give {_ACCEPTED}.")
    return _by_position([list(map(itemgetter(position), steps)) for position in range(widths[0])], template, job)


def _by_position(columns: list[Any], template: Table, job: Job) -> Table:
    arrays = named_arrays(dict(enumerate(columns)))
    roles = tuples.roles_by_position(arrays, len(columns), job)
    return replace(template, arrays=without_objects(arrays, job), roles=roles)


def _from_dicts(items: Sequence[dict[Any, Any]], template: Table, job: Job) -> Iterator[Table]:
    steps_key = _key_of_steps(items[0], job)
    if steps_key is not None:
        episodes = [_opened(item, steps_key, job) for item in items]
        yield from episode_tables(episodes, template, job)
    elif _are_episodes(items, job):
        episodes = [named_arrays(item) for item in items]
        if _may_be_vector_steps(episodes, job):
            yield _from_steps(items, template, job)
        else:
            yield from episode_tables(episodes, template, job)
    else:
        yield _from_steps(items, template, job)


def _from_steps(steps: Sequence[dict[Any, Any]], template: Table, job: Job) -> Table:
    arrays = named_arrays(columns_of(steps))
    roles = {}
    for name in _TIME_LIMIT_KEYS:
        if name in arrays:  # Gym adds it to the last step's info only
            arrays[name] = arrays[name][:].astype(bool)
            if "truncated" not in roles_of([other for other in arrays if other != name], job).values():
                roles[name] = "truncated"
    return replace(template, arrays=without_objects(arrays, job), roles=roles)


def _key_of_steps(episode: dict[Any, Any], job: Job) -> Any:
    """Find the entry that holds an episode's steps, as in {"seed": 3, "steps": [...]}."""
    if has_data([name_of_key(key) for key in episode], job):
        return None
    roles = _roles_of_keys(episode, job)
    lists = [key for key in episode if roles[key] not in NESTED and _is_episode_of_steps(simplified(episode[key]))]
    return lists[0] if len(lists) == 1 else None


def _roles_of_keys(entries: dict[Any, Any], job: Job) -> dict[Any, str]:
    roles = roles_of(map(name_of_key, entries), job)
    return {key: roles[name_of_key(key)] for key in entries}


def _opened(episode: dict[Any, Any], steps_key: Any, job: Job) -> dict[str, Array]:
    others = named_arrays({key: entry for key, entry in episode.items() if key != steps_key})
    steps = [_as_dict(step) or simplified(step) for step in simplified(episode.get(steps_key, []))]
    if not steps:
        raise InvalidInput(f"one of its episodes has nothing in {name_of_key(steps_key)}. Remove that episode.")
    _check_all(steps, dict, "a dict")
    return others | _from_steps(steps, Table("", {}), job).arrays


def _are_episodes(items: Sequence[dict[Any, Any]], job: Job) -> bool:
    """Whether the dicts are episodes or steps. A step has one reward and one flag, and its action has one shape."""
    roles = _roles_of_keys(items[0], job)

    def shapes(item: dict[Any, Any], *wanted: str) -> list[tuple[int, ...]]:
        return [_leaf_shape(item.get(key)) for key, role in roles.items() if role in wanted]

    def rows(*wanted: str) -> set[tuple[int, ...]]:
        return {shape[:1] for item in items for shape in shapes(item, *wanted)}

    actions = shapes(items[0], "action")
    observations = shapes(items[0], "observation")
    if not actions or not observations:  # the pipeline will ask which keys they are, or choose their columns
        with_axes = [key for key, entry in items[0].items() if _leaf_shape(entry)]
        lengths = ({_leaf_shape(item.get(key))[:1] for item in items} - {()} for key in with_axes)
        return len(with_axes) > 1 and all(len(own) > 1 for own in lengths)
    rewards = shapes(items[0], "reward")
    if not all(actions) or not all(observations) or observations[0][0] - actions[0][0] not in (0, 1):
        return any(rewards) and rewards[0][0] > 1
    if rewards and all(rewards):
        return rows("reward") != {(1,)} or observations[0][0] == 2
    if any(shapes(items[0], *END_FLAGS)):
        return rows(*END_FLAGS) != {(1,)}
    if len(rows("action")) > 1:
        return True
    if rewards or actions[0][0] == 1:
        return False
    if len(actions[0]) > 1 or len(observations[0]) > 1:
        return True
    job.assume("each element of the list is one step (if each is an episode, pass --layout batch-major)")
    return False


def _leaf_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of a value, or of the first array in it if it is a dict."""
    for _ in range(MAX_DEPTH):
        value = simplified(value)
        if not isinstance(value, dict):
            break
        value = next(iter(value.values()), None)
    return shape_of(value)


def _may_be_vector_steps(episodes: list[dict[str, Array]], job: Job) -> bool:
    """Episodes of one length look like a vector environment's steps. Stacked, the pipeline tells which they are."""
    first = episodes[0]
    shapes = {name: array.shape for name, array in first.items()}
    if any(shapes != {name: array.shape for name, array in episode.items()} for episode in episodes):
        return False
    if job.axes in ORDERS:
        return True
    by_role = {role: name for name, role in sorted(roles_of(shapes, job).items(), reverse=True)}
    observation = by_role.get("observation")
    following = by_role.get("next_observation")
    if len(episodes) < 2 or observation is None or shapes[observation][:1] != shapes[by_role["action"]][:1]:
        return False
    if any(has_inner_ends(episode, job) for episode in episodes):
        return True
    if following is not None:
        return np.array_equal(first[following][:], episodes[1][observation][:])
    job.assume("each element of the list is an episode (if it is a step of several envs, pass --layout time-major)")
    return False
