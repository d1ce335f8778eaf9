"""What a store remembers of the LeRobot dataset that it came from, so that an export can give the same back.

Nothing here is trusted to be still true. An export compares each part with the fields and episodes that it writes.
"""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from dataclasses import fields as dataclass_fields
from typing import Any

import xxhash

ORIGIN = "lerobot"
"""The attribute that holds an `Origin`."""
COLUMNS = "lerobot_columns"
"""The attribute that has, for each imported field, the name of its column."""

SCORES = "scores"
"""A column of `scores/NAME.parquet` is the extra `scores/NAME/COLUMN`."""
IS_SCORED = "is_scored"
"""The extra beside those, which says whether the file has a row for the step."""
SCORE_NUMBERING = ("index", "episode_index", "frame_index")
"""The columns of a file of scores that say which frame a row is about."""
SPLIT = "split"
FIRST_TASK = "first_task"
"""Info of an episode with several tasks: what `task` was when it was imported, which shows if that was corrected."""
IMPORTED_LENGTH = "imported_length"
"""Info of an episode with language or nested values. They may point at frames, so an export must know of a trim."""


@dataclass
class Origin:
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    """As meta/info.json describes them."""
    info: dict[str, Any] = field(default_factory=dict)
    """The entries of meta/info.json that a store has no use for, such as `tools`."""
    flags: dict[str, str] = field(default_factory=dict)
    """Where each flag that follows from the ends is set: "first", "last", "never" or "terminated"."""
    done: str | None = None
    """What the user said that `next.done` means."""
    episode_columns: dict[str, str] = field(default_factory=dict)
    """The further columns of the table of episodes: "plain", or "nested" for those that info has as JSON text."""
    scores: dict[str, str] = field(default_factory=dict)
    """The Arrow schema of each file of scores, in base 64."""
    files: dict[str, str] = field(default_factory=dict)
    """Other files, such as README.md, in base 64 by their paths."""
    episodes: str = ""
    """The `digest_of` its episodes."""

    @classmethod
    def of(cls, attrs: Mapping[str, Any]) -> "Origin":
        """It is empty if the store has no such attribute, or uses the name for something else."""
        saved = attrs.get(ORIGIN)
        names = {each.name for each in dataclass_fields(cls)}
        return cls(**saved) if isinstance(saved, dict) and set(saved) == names else cls()


def digest_of(episodes: Iterable[tuple[Any, int]]) -> str:
    """Digest each episode's number and length."""
    return xxhash.xxh3_64_hexdigest(repr([(number, int(length)) for number, length in episodes]).encode())


def as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
