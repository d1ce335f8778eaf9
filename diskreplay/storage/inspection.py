"""What a back end reports when it looks over the files of a store that may be damaged."""

from dataclasses import dataclass, field
from pathlib import Path

from diskreplay.errors import CorruptStore
from diskreplay.storage.read.stored_commit import StoredCommit


@dataclass
class Inspection:
    """The latest commit that can still be read, and what is wrong with the files around its rows.

    Attributes:
        commit: A tolerant one. Chunks that are missing or short are among its `findings`.
        problems: Damage that concerns no rows, such as that of a manifest or of the metadata for other programs.
        warnings: What is worth knowing and needs no repair.
    """

    commit: StoredCommit
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def no_spare(path: Path) -> CorruptStore:
    return CorruptStore(
        f"{path} has a damaged manifest and no spare, so it cannot be repaired. Restore it from a copy."
    )
