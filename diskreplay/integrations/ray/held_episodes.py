"""The unfinished episodes of one collector, which are kept in its memory until they end."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import Info
from diskreplay.errors import InvalidInput
from diskreplay.store.write.continuity import goes_on
from diskreplay.tree import Key, name_of, nest

Arrays = dict[Key, np.ndarray]


class Step(NamedTuple):
    """One step. `next_observation` has the keys of the observation in `values`."""

    values: Arrays
    next_observation: Arrays
    terminated: bool
    truncated: bool
    info: Info


@dataclass
class HeldEpisode:
    """The steps of an episode so far."""

    expert: bool
    steps: list[Arrays] = field(default_factory=list)
    last_observation: Arrays = field(default_factory=dict)
    info: Info = field(default_factory=dict)
    terminated: bool = False
    truncated: bool = False

    def append(self, step: Step) -> None:
        """Copy a step in, since the caller may reuse its arrays."""
        self.steps.append({key: value.copy() for key, value in step.values.items()})
        self.last_observation = {key: value.copy() for key, value in step.next_observation.items()}
        self.info |= step.info
        self.terminated = step.terminated
        self.truncated = step.truncated

    def jumps_to(self, step: Step) -> bool:
        """Whether `step` starts from another observation than this episode has reached."""
        reached = self.last_observation.items()
        return not all(key in step.values and _same(step.values[key], value) for key, value in reached)

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of `Store.add_episode`. An extra is zeros on the steps that lack it."""
        examples = {key: value for step in self.steps for key, value in step.items()}
        leaves = {}
        for key, example in examples.items():
            if key[0] == "action" and not all(key in step for step in self.steps):
                raise InvalidInput(f"{name_of(key)} is missing from some steps of an episode. Give it every time.")
            blank = np.zeros_like(example)
            rows = [step.get(key, blank) for step in self.steps]
            if key in self.last_observation:
                rows.append(self.last_observation[key])
            if any(row.shape != example.shape for row in rows):
                raise InvalidInput(f"{name_of(key)} changes its shape within an episode. Give it one shape.")
            leaves[key] = np.stack(rows)
        flags = {"terminated": self.terminated, "truncated": self.truncated}
        return nest(leaves) | flags | {"expert": self.expert, "info": self.info or None}


class HeldEpisodes:
    """One episode for each segment and env. The steps of `add` have the env None."""

    def __init__(self, by_flags: bool) -> None:
        self._by_flags = by_flags
        self._episodes: dict[tuple[bool, int | None], HeldEpisode] = {}

    def append(self, expert: bool, env: int | None, step: Step) -> list[HeldEpisode]:
        """Add a step, and return the episodes that it finishes: its own, and one that it does not continue."""
        stream = expert, env
        finished = []
        held = self._episodes.get(stream)
        if held and not goes_on(len(held.steps), held.jumps_to(step), self._by_flags):
            finished.append(self._episodes.pop(stream))
        self._episodes.setdefault(stream, HeldEpisode(expert)).append(step)
        if step.terminated or step.truncated:
            finished.append(self._episodes.pop(stream))
        return finished

    def are_open(self, expert: bool, envs: int) -> np.ndarray:
        """Whether each of so many envs is in the middle of an episode."""
        return np.array([(expert, env) in self._episodes for env in range(envs)], bool)

    def cut(self, envs: list[int] | None) -> list[HeldEpisode]:
        """Remove and return the episodes of these envs, or all."""
        streams = [(expert, env) for expert, env in self._episodes if envs is None or env in envs]
        return [self._episodes.pop(stream) for stream in streams]


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare bit for bit, in the dtype that holds both."""
    dtype = np.result_type(first, second)
    return first.shape == second.shape and np.asarray(first, dtype).tobytes() == np.asarray(second, dtype).tobytes()
