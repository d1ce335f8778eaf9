"""A table whose arrays have been checked and sorted by what they are for."""

from dataclasses import dataclass, field

import numpy as np

from diskreplay.block import Info
from diskreplay.formats.arrays.lazy import Array
from diskreplay.formats.ingest.resets import Resets
from diskreplay.tree import Key


@dataclass
class StepColumn:
    """An array with a row for each step."""

    array: Array
    closed: bool = False
    """It has a spare row for each episode as well, such as the final observation."""
    late: bool = False
    """The spare row comes first, so each value is one row after its step."""


@dataclass
class Steps:
    """A table, ready to be cut into episodes."""

    count: int
    lengths: np.ndarray | None
    """The steps in each episode, if they are known before the flags are read."""
    done: str
    """What a `done` flag means: "terminated" or "truncated"."""
    fields: dict[Key, StepColumn] = field(default_factory=dict)
    following: dict[Key, Array] = field(default_factory=dict)
    """Next observations, under their observation's key."""
    flags: dict[str, StepColumn] = field(default_factory=dict)
    """Booleans, by role."""
    labels: list[Array] = field(default_factory=list)
    """An episode ends where one of these changes."""
    counters: list[Array] = field(default_factory=list)
    """An episode ends where one of these fails to rise."""
    environment: Array | None = None
    """The environment that each step is from. No episode runs on where this changes."""
    inner_terminations: bool = False
    """Terminations do not end episodes."""
    all_truncated: bool = False
    """The user says that the only end flag marks time limits, whatever its name."""
    ends_in_resets: bool = False
    """A flagged step's next observation is no final one if it is the following row's."""
    stops: np.ndarray | None = None
    """Where the user has given the episodes' length: the step after each one's last. Nothing else then ends one."""
    resets: Resets | None = None
    """Tells the ends from the observations, in a table that says nothing of them."""
    is_cut: bool = False
    """The last episode is cut, unless a flag ends it."""
    info: Info = field(default_factory=dict)
    """Episode info that is the same for all episodes."""
    episode_info: dict[str, np.ndarray] = field(default_factory=dict)
    """Episode info with a value for each episode."""
    step_info: dict[str, StepColumn] = field(default_factory=dict)
    """Text with a value for each step, of which an episode keeps the first."""

    def observations(self) -> dict[Key, StepColumn]:
        return {key: column for key, column in self.fields.items() if key[0] == "observation"}
