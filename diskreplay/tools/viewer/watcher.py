"""Keep the index and the flags of a store that may change, so that requests share the work."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import xxhash

from diskreplay.store.store import Store
from diskreplay.store.view import handle_of
from diskreplay.tools.flags.find import COLUMNS, Findings, Flag, find_flags
from diskreplay.tools.viewer.episode_steps import revision
from diskreplay.tools.viewer.index import Index
from diskreplay.tools.viewer.listing import EpisodeTable, FlagsById, Listing


class Watcher:
    """Safe to share between threads. It starts none: the page asks when it wants news.

    Attributes:
        flags: The flags of each episode, by its id, as of the last `check`.
    """

    def __init__(self, store: Store):
        self.store = store
        self.flags: FlagsById = {}
        self._index = Index(store)
        self._index_lock = threading.Lock()
        self._flags_lock = threading.Lock()
        self._checked: object = None
        self._findings = Findings(), 0

    @contextmanager
    def table(self, listing: Listing) -> Iterator[EpisodeTable]:
        """Give the table as of the latest commit."""
        with self._index_lock:
            self._index.follow()
            yield EpisodeTable(self.store, self._index, self.flags, listing)

    def check(self) -> tuple[Findings, int]:
        """Flag the episodes, unless their steps are as they were. Return the findings and the number of episodes."""
        with self._flags_lock:
            steps = handle_of(self.store).read(self._digest, refresh=True)
            if steps != self._checked:
                index = self.store.episodes.columns(COLUMNS)
                findings = find_flags(self.store, index)
                flags: dict[int, list[Flag]] = defaultdict(list)
                for flag in findings.flags:
                    flags[int(index["id"][flag.position])].append(flag)
                self.flags = dict(flags)
                self._findings = findings, len(index["id"])
                self._checked = steps
            return self._findings

    def _digest(self) -> object:
        columns = self.store.episodes.columns(["id", "length"]).values()
        is_open = handle_of(self.store).open_episodes()
        return [
            *(xxhash.xxh3_64_digest(each.data) for each in columns),
            is_open,
            revision(self.store, list(self.store.fields)),
        ]
