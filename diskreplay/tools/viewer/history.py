"""The edits that this viewer has made, and how to take back the latest."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from diskreplay.store.store import Store
from diskreplay.store.view import handle_of
from diskreplay.tools.viewer.steps import Outdated

LISTED = 200


@dataclass
class Entry:
    key: str
    time: str
    action: str
    episode: int
    before: dict[str, Any] | None
    after: dict[str, Any] | None = None
    """The episode's info, or None where it is deleted."""

    @property
    def is_undoable(self) -> bool:
        return self.action not in ("trim", "expert")


class History:
    """Edit and undo while holding the store's lock."""

    def __init__(self, store: Store):
        self._store = store
        self._entries: list[Entry] = []

    def listed(self) -> dict[str, Any]:
        """Return the entries, the latest first."""
        entries = [
            {
                "key": each.key,
                "time": each.time,
                "text": f"{each.action}, id {each.episode}",
                "undoable": each.is_undoable,
            }
            for each in self._entries[::-1][:LISTED]
        ]
        return {"entries": entries, "tags": []}

    def next_undo(self) -> dict[str, Any] | None:
        entries = self.listed()["entries"]
        return entries[0] if entries and entries[0]["undoable"] else None

    @contextmanager
    def recording(self, action: str, episode: int) -> Iterator[Entry]:
        time = datetime.now(timezone.utc).isoformat()
        entry = Entry(time, time, action, episode, self._info(episode))
        yield entry
        entry.after = self._info(episode)
        self._entries.append(entry)

    def undo(self, key: str) -> int:
        """Take back the latest edit, which must be the one with this key. Return its episode's id."""
        entry = self._entries[-1] if self._entries else None
        if not entry or entry.key != key or not entry.is_undoable or self._info(entry.episode) != entry.after:
            raise Outdated("another edit has been made meanwhile.")
        alone = self._store.select_ids([entry.episode])
        if entry.before is None:
            self._store.delete(alone)
        elif entry.after is None:
            self._store.restore([entry.episode])
        else:
            self._store.set_info(alone, **dict.fromkeys(entry.after) | entry.before)
        return self._entries.pop().episode

    def _info(self, episode: int) -> dict[str, Any] | None:
        alone = self._store.select_ids([episode])
        return handle_of(alone).read(lambda: alone.episode_info(0) if alone.num_episodes else None)
