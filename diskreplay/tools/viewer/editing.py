"""The edits that the page can ask for. Each names its episode by id, and is refused if the page was out of date."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.store.schema import REWARD
from diskreplay.store.store import Store
from diskreplay.store.view import handle_of
from diskreplay.tools.viewer import history_text
from diskreplay.tools.viewer.episode_steps import EpisodeSteps, Outdated
from diskreplay.tools.viewer.panels import info_roles
from diskreplay.tools.viewer.player import describe
from diskreplay.tools.viewer.table_columns import rounded_returns

_LABEL_TYPES = {"int": int, "float": float}
_REMEMBERED = 1000
_UNKNOWN_EDIT = "that is not an edit which the viewer makes. Reload the page."


class Editor:
    """Makes one durable edit at a time. Safe to share between threads."""

    def __init__(self, store: Store):
        self._store = store
        self._answers: dict[str, dict[str, Any]] = {}

    def apply(self, edit: Any) -> dict[str, Any]:
        """Return the id of the episode to show afterwards, the number of the edit's entry, and what an undo would be.

        An edit has a `key` of the page's choosing. If the answer is lost and it is sent again, it is not made twice.
        """
        if not isinstance(edit, dict) or not isinstance(edit.get("key"), str):
            raise InvalidInput(_UNKNOWN_EDIT)
        with handle_of(self._store).lock:
            if edit["key"] not in self._answers:
                self._store.refresh()
                self._answers[edit["key"]] = self._make(edit)
                if len(self._answers) > _REMEMBERED:
                    del self._answers[next(iter(self._answers))]
            return self._answers[edit["key"]] | {"undo": history_text.next_undo(self._store)}

    def _make(self, edit: Mapping[str, Any]) -> dict[str, Any]:
        before = history_text.next_undo(self._store)
        match edit:
            case {"action": "undo", "entry": int(number)}:
                if not before or before["number"] != number:
                    raise Outdated("another edit has been made or undone meanwhile, so nothing was undone.")
                self._store.undo(number=number)
                is_there = before["id"] is not None and self._store.select_ids([before["id"]]).num_episodes
                return {"id": before["id"] if is_there else None, "entry": None}
            case {"action": str(), "id": int(episode)} if 0 <= episode < 2**63:
                shown_next = self._edit(episode, edit)
                entry = history_text.next_undo(self._store)
                is_own = entry is not None and entry != before and entry["id"] == episode
                return {"id": shown_next, "entry": entry["number"] if entry and is_own else None}
        raise InvalidInput(_UNKNOWN_EDIT)

    def _edit(self, episode: int, edit: Mapping[str, Any]) -> int:
        store = self._store
        if edit["action"] == "restore":
            store.restore([episode])
            return episode
        now = describe(store, episode)
        alone = store.select_ids([episode])
        kinds = handle_of(store).read(lambda: handle_of(store).rows.manifest.info_keys)
        roles = info_roles(kinds, store.fields)
        match edit:
            case {"action": "label", "success": bool() | None as success}:
                key = str(roles["success"])
                as_stored = _LABEL_TYPES.get(kinds.get(key, "bool"), bool)
                store.set_info(alone, **{key: None if success is None else as_stored(success)})
            case {"action": "note", "text": str(text), "was": str(was)}:
                if now["note"] not in (was, text):
                    raise Outdated(f"its note has become {now['note']!r} meanwhile.")
                store.set_info(alone, **{str(roles["note"]): text or None})
            case {"action": "delete"}:
                store.delete(alone)
            case {
                "action": "trim",
                "start": int(start),
                "stop": int() | None as stop,
                "seen": [str(version), int(end)],
            }:
                if version != now["version"] or (stop is not None and end != now["stop"]):
                    raise Outdated("its steps have changed since they were shown. Look at it again.")
                first = now["first"]
                position = int(np.searchsorted(store.episodes["id"], episode))
                store.trim(position, max(0, start - first), None if stop is None else max(0, stop - first))
            case {"action": "expert"}:
                if now["end"] == "open":
                    raise InvalidInput("it is still being recorded, and would be split in two. Wait until it ends.")
                new_ids = store.mark_expert(alone)  # none if it is expert already
                return int(new_ids[0]) if len(new_ids) else episode
            case _:
                raise InvalidInput(_UNKNOWN_EDIT)
        return episode


def outcomes(steps: EpisodeSteps, start: int, stop: int) -> dict[str, Any]:
    """Say what a trim of these steps would drop: how many have a reward, their sum, and whether one terminates."""
    keys = [REWARD] if REWARD in steps.view.fields else []
    rewarded = 0
    total = 0.0
    terminates = False
    for _, block in steps.portions(keys, start, stop):
        terminates |= bool(block.flags()[0].any())
        if keys:
            rewards = block.data[REWARD].reshape(len(block), -1)
            rewarded += int(np.count_nonzero(rewards.any(axis=1)))
            total += float(rewards.sum(dtype=np.float64))
    return {"rewarded": rewarded, "reward": rounded_returns(np.array([total]))[0], "terminates": terminates}
