"""Put the store's history into words for the page."""

from typing import Any

from diskreplay.storage.history import can_be_undone, find_entry
from diskreplay.store.store import Store
from diskreplay.store.view import handle_of
from diskreplay.text import counted, first_few

LISTED = 200
_DETAILS_CHARACTERS = 200
_NOUNS = {"delete": "deletion", "restore": "restoring", "mark_expert": "expert mark"}

Entry = dict[str, Any]


def listed(store: Store) -> dict[str, Any]:
    """Return the tags, and the latest entries first."""
    entries = store.history()
    latest = [shown(entry) | {"undone": entry["undone"]} for entry in entries[::-1][:LISTED]]
    return {"entries": latest, "total": len(entries), "tags": store.tags}


def next_undo(store: Store) -> Entry | None:
    """Return the entry that `store.undo` would take back. The page asks often, so this reads no other."""
    handle = handle_of(store)

    def read() -> Entry | None:
        manifest = handle.rows.manifest
        entry = find_entry(handle.backend, manifest, manifest.undo_next) if manifest.undo_next else None
        return shown(entry) if entry and can_be_undone(entry, manifest) else None

    return handle.read(read)


def shown(entry: Entry) -> Entry:
    """`id` is that of the entry's episode, if it has just one."""
    details = entry["details"]
    ids = details.get("ids", [])
    episode = ids[0] if len(ids) == 1 else None
    if ids:
        what = f"change to {first_few(details['keys'])}" if "keys" in details else entry["action"]
        which = counted(details["episodes"], "episode") if episode is None else f"id {episode}"
        text = f"{_NOUNS.get(what, what)} of {which}"
    else:
        spelled = ", ".join(f"{name} {value}" for name, value in details.items())
        text = f"{entry['action']}: {spelled[:_DETAILS_CHARACTERS]}" if spelled else entry["action"]
    return {"number": entry["number"], "time": entry["time"], "text": text, "id": episode}
