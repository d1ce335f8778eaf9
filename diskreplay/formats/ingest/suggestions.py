"""Which `--map` a message may suggest.

People paste what a message tells them, so a key is named only on evidence: a word in its name together with a shape
that fits, or values that behave as the role's would. The order of the keys is never evidence. Without any, a message
lists the keys and says `KEY`.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import islice, permutations
from math import prod

import numpy as np

from diskreplay.formats.arrays.lazy import BLOCK_BYTES, Array, is_real, nonzero, row_bytes
from diskreplay.formats.ingest.key_roles import (
    FLAGS,
    NESTED,
    SPELLINGS,
    map_option,
    numbered,
    plain,
    qualified_field,
    role_of,
    words_of,
)

_MAX_COMPARED = 12
"""Values are compared pair by pair only among this many arrays."""
_MAX_NAMES = 200
"""Each name is compared with at most this many others."""
_NEUTRAL_WORDS = {
    *("all", "my", "the", "data", "dataset", "train", "training", "test", "expert", "demo", "demos", "step", "is"),
    *("buf", "buffer", "memory", "array", "arr", "list", "batch", "sequence", "seq", "history"),
    *("taken", "flag", "flags"),
}
"""Words that leave the meaning of a name as it is."""
_END_WORDS = {"over", "finished", "ended", "gameover"}
_GOING_WORDS = {"nonterminal", "nonterminals", "continues", "undone"}


def options(chosen: Mapping[str, str], needed: Iterable[str]) -> str:
    """Spell an option for each role in `chosen`, and one with the placeholder KEY for each other needed role."""
    keys = dict.fromkeys(needed, "KEY") | dict(chosen)
    return " ".join(map_option(role, keys[role]) for role in SPELLINGS if role in keys)


def by_names(arrays: Mapping[str, Array], all_names: Collection[str], roles: Iterable[str]) -> dict[str, str]:
    """Return, for each of the roles, the one array or group whose name and shape point to it, if there is just one.

    `arrays` are the candidates, and `all_names` lists every key of the table.
    """
    candidates: dict[str, set[str]] = {role: set() for role in roles}
    for name, array in arrays.items():
        field, other_words = qualified_field(name) or ("", "")
        role, _, part = field.partition("/")
        if role in candidates and _could_be(role, array) and _only_describe_the_file(other_words, role, all_names):
            candidates[role].add(name[: -len(part) - 1] if part else name)
    return {role: names.pop() for role, names in candidates.items() if len(names) == 1}


def _only_describe_the_file(other_words: str, role: str, all_names: Collection[str]) -> bool:
    """Tell "walker_reward" beside "walker_obs" from "reward_ctrl", which is only a part of the reward."""
    words = set(other_words.split()) - _NEUTRAL_WORDS
    if not words:
        return True
    for name in islice(all_names, _MAX_NAMES):
        field, _ = qualified_field(name) or ("", "")
        if field.split("/")[0] != role and words.issubset(words_of(name)):
            return True
    return False


def _could_be(role: str, array: Array) -> bool:
    if not array.shape or not is_real(array):
        return False
    if role in FLAGS:
        return is_binary(head_of(array))
    return role in NESTED or len(array.shape) <= 2 or prod(array.shape[2:]) == 1


def for_missing_roles(
    spare: Mapping[str, Array], all_names: Collection[str], open_roles: Iterable[str]
) -> dict[str, str]:
    """Return the suggestions for all the open roles at once, so that following them leaves no reward or flag behind."""
    open_roles = set(open_roles)
    chosen = by_names(spare, all_names, open_roles)
    if {"observation", "next_observation"} <= open_roles:
        unnamed = {name: array for name, array in spare.items() if _may_be_observation(name)}
        pair = chained_pair(unnamed)
        if pair and chosen.get("observation", pair[0]) == pair[0]:
            chosen["observation"], chosen["next_observation"] = pair
    if "observation" in open_roles and "observation" not in chosen:
        chosen.pop("next_observation", None)
    return chosen


def _may_be_observation(name: str) -> bool:
    """A previous action chains with the action, and a clock with the next time, just as observations do."""
    words = words_of(name)
    roles = {role_of(word) for word in words if len(word) > 2} - {None, "observation", "next_observation"}
    others = {"time", "timestamp", "step", "index", "hidden", "rnn", "lstm", "goal", "value", "values", "mask"}
    return not roles and not others.intersection(words)


def among_rivals(role: str, rivals: Mapping[str, Array], others: Iterable[str]) -> dict[str, str]:
    """Choose among arrays whose names all stand for `role`, if anything favours one of them."""
    if role != "observation":
        return {}
    following = [plain(name) for name in others if role_of(name) == "next_observation"]
    pair = None if following else chained_pair(rivals)
    if pair:
        return {"observation": pair[0], "next_observation": pair[1]}
    # With next_state in the file, state is the observation. Otherwise obs is: a state beside it is the simulator's.
    is_state = {name: "state" in plain(name) for name in rivals}
    wants_state = any("state" in name for name in following)
    favoured = [name for name in rivals if is_state[name] == wants_state]
    return {role: favoured[0]} if len(favoured) == 1 else {}


def chained_pair(arrays: Mapping[str, Array]) -> tuple[str, str] | None:
    """Return the one pair of arrays of which the second holds the first one's next row, if there is just one."""
    if len(arrays) > _MAX_COMPARED:
        return None
    heads = {name: head_of(array) for name, array in arrays.items() if array.shape and is_real(array)}
    pairs = [(now, then) for now, then in permutations(heads, 2) if follows(heads[now], heads[then])]
    if len(pairs) != 1 or numbered(pairs[0][0])[1] is not None:
        return None
    return pairs[0]


def follows(now: Array, then: Array) -> bool:
    """Whether most rows of `then` differ from the same row of `now` and equal its next row."""
    if now.shape != then.shape or now.shape[0] < 3:
        return False
    now, then = head_of(now), head_of(then)
    count = min(len(now), len(then)) - 1
    if count < 2 or is_binary(now):  # Flags chain by chance, and a start flag always follows an end flag.
        return False
    is_next = ~nonzero(then[:count] != now[1 : count + 1])
    has_moved = nonzero(then[:count] != now[:count])
    return bool(np.mean(is_next & has_moved) > 0.5)


def head_of(array: Array) -> np.ndarray:
    """Read as many of the first rows as a guess needs."""
    return array[: max(3, min(1 << 16, BLOCK_BYTES // 8 // max(1, row_bytes(array))))]


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def flag_role(name: str, flags: np.ndarray, resets: np.ndarray | None) -> str | None:
    """Return the role of a column of 0s and 1s, if its name or its place among the resets shows one.

    Args:
        name: The column's name.
        flags: Its first rows, as booleans.
        resets: For as many rows, whether the episode is seen to end there; or None if the observations do not show it.
    """
    mostly_set = flags.mean() > 0.5
    rare = ~flags if mostly_set else flags
    field, _ = qualified_field(name) or (None, "")
    if field in FLAGS:
        return field
    if resets is not None and resets.mean() <= 0.5:
        count = min(len(rare), len(resets))
        marked = np.flatnonzero(rare[:count])
        if len(marked) and resets[marked].all():
            return "not_done" if mostly_set else "done"
        if len(marked) > 1 and marked[0] == 0 and not mostly_set and resets[marked[1:] - 1].all():
            return "episode_start"
    words = set(words_of(name))
    if words & _END_WORDS and "not" not in words and not mostly_set:
        return "done"
    return "not_done" if words & _GOING_WORDS and mostly_set else None


def leaps(observations: np.ndarray) -> np.ndarray:
    """Flag the rows after which the observation changes several times as much as it usually does, as at a reset."""
    with np.errstate(all="ignore"):
        values = observations.reshape(len(observations), -1).real.astype(np.float64)
        change = np.abs(np.diff(values, axis=0)).sum(axis=1)
        return change > 4 * np.median(change) if len(change) else np.zeros(0, bool)
