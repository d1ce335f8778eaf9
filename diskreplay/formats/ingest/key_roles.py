"""What the name of an array says about its role: observation, action, reward, end flag and so on."""

import re
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache

from diskreplay.formats.arrays.lazy import Array
from diskreplay.formats.ingest.table import Job
from diskreplay.text import first_few

PICKLE_ADVICE = "To read its data without running its code, pass --allow-pickle."

_OBSERVATION = ("observation", "observations", "obs", "obses", "ob", "o", "state", "states", "s")


def _with_affixes(words: Iterable[str], prefixes: Iterable[str], suffixes: Iterable[str]) -> set[str]:
    before = {prefix + word for word in words for prefix in prefixes}
    after = {word + suffix for word in words for suffix in suffixes}
    return before | after


def _flag_names(*words: str) -> set[str]:
    return {*words, *(f"{word}s" for word in words)}


SPELLINGS: dict[str, set[str]] = {
    "observation": {*_OBSERVATION, *_with_affixes(_OBSERVATION, ["current", "old", "prev"], ["old", "t", "before"])},
    "next_observation": {
        "sp",
        *_with_affixes(_OBSERVATION, ["next", "new"], ["next", "new", "2", "tp1", "prime", "after"]),
    },
    "action": {"action", "actions", "act", "acts", "ac", "acs", "a"},
    "reward": {"reward", "rewards", "rew", "rews", "r", "nextreward"},
    "terminated": {*_flag_names("terminated", "terminal", "termination", "term"), "isterminal", "dw", "nextterminated"},
    "truncated": {*_flag_names("truncated", "truncation", "timeout", "trunc"), "nexttruncated", "timelimittruncated"},
    "done": {"done", "dones", "d", "isdone", "nextdone"},
    "not_done": {"notdone", "notdones"},
    "episode_start": {"episodestart", "episodestarts", "isfirst"},
    "episode": {"episode", "episodeid", "episodeids", "episodeindex", "episodeidx", "ep", "epid", "epsid", "trajid"},
}
"""The usual names for each role, as `plain` gives them."""
SKIP = "skip"
ROLES = (*SPELLINGS, SKIP)
END_FLAGS = ("terminated", "truncated", "done")
ENDING = (*END_FLAGS, "not_done")
"""The flags that show where episodes end, whether by being set or by being clear."""
FLAGS = (*ENDING, "episode_start")
OBSERVED = ("observation", "next_observation")
NESTED = (*OBSERVED, "action")
"""The roles that may be a dict of arrays."""

COUNTERS = ("step", "steps", "t", "timestep", "timesteps", "stepindex", "stepid", "frameindex")
"""Names of columns that count the steps of an episode."""
ENVIRONMENTS = ("env", "envid", "envids", "envidx", "envindex", "worker", "workerid")
"""Names of columns that say which environment a step is from."""
AGENTS = ("agent", "agentid", "agentindex", "agentname")

_ROLE_OF = {spelling: role for role, spellings in SPELLINGS.items() for spelling in spellings}
_AXES = re.compile(r"_B_T(_D[a-z]*)?$")  # openai/imitation spells out the axes, as in obs_B_T_Do.
_EPISODES = "(episodes?|eps?|traj|trajectory|paths?)"
_OTHER_WORDS = (
    "prev previous last next first final init initial goal goals desired achieved target hidden rnn lstm recurrent rng "
    "mask masks masked valid legal available avail prob probs probability probabilities log logp logit logits logprob "
    "logprobs dist value values noise mean avg std var min max low high scale shift norm dim dims size shape space "
    "len count num sum total cum cumulative episode ep discounted pred predicted names labels type id ids index "
    "time timestamp timestamps repeat delay cost penalty loss error weight weights pad not"
)
_OTHER_THINGS = frozenset(_OTHER_WORDS.split())
"""Words that make a name stand for something other than its role: `action_mask` is not the action."""


def plain(name: str) -> str:
    """Return a name in lower case, with everything but letters and digits removed."""
    return re.sub(r"[\W_]", "", name.lower())


def words_of(name: str) -> list[str]:
    """Split "expert_nextObs2" into "expert", "next", "obs" and "2"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200])
    return re.findall(r"[^\W\d_]+|\d+", spaced.lower())


@lru_cache(4096)
def usual_field(name: str) -> str | None:
    """Return the field that a name usually stands for: "observation/rgb" for "obs/rgb" or "Obs.rgb"."""
    if name.endswith(("'", "_")) and plain(name) in _OBSERVATION:
        return "next_observation"
    role = _ROLE_OF.get(plain(_AXES.sub("", name)))
    if role:
        return role
    for separator in "/.":
        head, _, rest = name.partition(separator)
        if head == "next":  # TorchRL's group for what follows the action
            inner, _, rest = rest.partition(separator)
            head = f"next_{inner}"
        role = _ROLE_OF.get(plain(head))
        if rest and role in NESTED:
            return f"{role}/{rest.replace(separator, '/')}"
    return None


def role_of(name: str) -> str | None:
    """Return the role that a name usually has: "observation" for "obs/rgb"."""
    field = usual_field(name)
    return field.split("/")[0] if field else None


@lru_cache(4096)
def qualified_field(name: str) -> tuple[str, str] | None:
    """Find a usual name inside a longer one, and return its field and the other words.

    "expert_next_obs" gives ("next_observation", "expert"), and "data/obs/rgb" gives ("observation/rgb", "data").
    """
    group, _, rest = name.partition("/")
    field = usual_field(rest)
    others = words_of(group)
    if field is None:
        field, others = _role_among(words_of(name))
    if field == "observation" and "next" in others:
        field = "next_observation"
        others.remove("next")
    if field in FLAGS:  # "episode_terminated" is the flag, though "episode_reward" is not the reward.
        others = [word for word in others if word not in ("episode", "ep")]
    if field in (None, "episode") or _OTHER_THINGS.intersection(others):
        return None
    return str(field), " ".join(others)


def _role_among(words: list[str]) -> tuple[str | None, list[str]]:
    """Return the role that the longest run of words spells, and the other words."""
    for length in (3, 2, 1):
        for start in range(len(words) - length + 1):
            spelling = "".join(words[start : start + length])
            if _is_telling(spelling):
                others = words[:start] + words[start + length :]
                names_two_roles = any(_is_telling(word) for word in others)
                return (None if names_two_roles else _ROLE_OF[spelling]), others
    return None, words


def _is_telling(spelling: str) -> bool:
    """Whether a part of a longer name shows a role. One or two letters do not, and "episode" is in all sorts."""
    return len(spelling) > 2 and _ROLE_OF.get(spelling) not in (None, "episode")


def named_role(name: str, job: Job) -> str:
    """Return the role that `--map` or the usual spellings give to an array or its group, or "" if there is none."""
    own = name, re.split("[/.]", name)[0]
    pairs = [(field, key) for pair in job.mapping for field, key in (pair, pair[::-1])]
    if any(field == SKIP and key in own for field, key in pairs):
        return SKIP
    for field, key in job.mapping:
        if key in own or (field != SKIP and key.partition("[")[0] in own):
            return role_of(field) or ""
    # Either the option was written as KEY=FIELD, or it gives this name's field to another array.
    others = [key for field, key in job.mapping if field in own]
    return role_of(others[0] if others else name) or ""


def column_role(name: str, job: Job) -> str:
    """Like `named_role`, where a numbered column has the role of its vector."""
    return (not job.mentions(name) and named_role(numbered(name)[0], job)) or named_role(name, job)


def is_needed(role: str, name: str, job: Job) -> bool:
    """Whether an array of this role cannot be left out. An episode's id may be any text, unless the user named it."""
    return role in SPELLINGS and (role != "episode" or job.mentions(name))


def is_wanted(name: str, job: Job) -> bool:
    """Whether a name alone shows that its column cannot be left out."""
    return is_needed(column_role(name, job), name, job)


def numbered(name: str) -> tuple[str, int | None]:
    """Split "obs_3", "obs3" or "obs[3]" into "obs" and 3."""
    match = re.fullmatch(r"(.*?[^\d_.\[ -])[_.\[ -]?(\d{1,9})\]?", name[:1000])
    return (match[1], int(match[2])) if match else (name, None)


def lists_lengths(name: str) -> bool:
    """Whether this is a name for the episodes' lengths, such as `traj_lengths` or `len_B`."""
    return bool(re.fullmatch(rf"{_EPISODES}?(len|length)s?", plain(name.removesuffix("_B"))))


def lists_stops(name: str) -> bool:
    """Whether this is a name for the rows at which episodes stop, such as `episode_ends`."""
    return bool(re.fullmatch(rf"{_EPISODES}ends", plain(name)))


def lists_episodes(name: str) -> bool:
    return lists_lengths(name) or lists_stops(name)


def listing(arrays: Mapping[str, Array]) -> str:
    """List a table's arrays with their shapes, for a message."""
    shown = [f"{name} {'(pickled)' if array.dtype.kind == 'O' else array.shape}" for name, array in arrays.items()]
    return first_few(shown, 40)


def map_option(field: str, name: str) -> str:
    """Spell the option that takes `field` from the array `name`, ready to paste into a shell."""
    return f"--map {shlex.quote(f'{field}={name}')}"
