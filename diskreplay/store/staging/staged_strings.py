"""Text fields on their way in. A row holds a string's hash, and each run lists the strings of its own rows.

So rows keep a fixed width, writers need not agree on anything, and a ring frees a string along with its steps.
"""

from collections.abc import Sequence

import numpy as np

from diskreplay.storage.manifest import TEXT
from diskreplay.storage.run_text import hash_of


class StagedStrings:
    """The strings of one buffer or one edit, by their hashes."""

    def __init__(self) -> None:
        self.by_hash: dict[int, str] = {}

    def rows_for(self, strings: np.ndarray) -> np.ndarray:
        """Remember an array of strings, and return the rows that stand for them."""
        listed = strings.ravel().tolist()
        hashes = {string: hash_of(string) for string in set(listed)}
        self.by_hash.update((number, string) for string, number in hashes.items())
        return np.array([hashes[string] for string in listed], np.uint64).view(TEXT).reshape(strings.shape)

    def named_by(self, rows: Sequence[np.ndarray]) -> list[str]:
        """The distinct strings that these rows stand for, but for the empty one."""
        hashes = np.unique(np.concatenate([each.view(np.uint64).ravel() for each in rows]))
        return [self.by_hash[number] for number in hashes.tolist() if number]
