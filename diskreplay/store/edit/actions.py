"""One entry of the history for a job that makes many writes, such as an import."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diskreplay.storage.history import Action
from diskreplay.store.edit.differences import difference
from diskreplay.store.write.writer import Writer

MOST_NAMES = 20
"""An import's entry names only so many of its sources."""


@contextmanager
def one_action(writer: Writer, name: str, details: dict[str, Any]) -> Iterator[Action]:
    """Make the writes inside, which are part of a transaction, one entry. With no writes there is none.

    `details` may be filled in meanwhile. They must hold no absolute path and no credential.
    """
    in_transaction = writer.in_transaction
    writer.require_open()  # a signal handler may have closed the store, which ends the transaction
    assert in_transaction
    writer.flush()
    writer.reread_manifest()
    before = writer.manifest.copy()
    draft_before = writer.draft
    first_line = len(writer.staged_entries())
    earlier_actions = len(writer.staged_entries().actions)
    start = len(writer.episode_jumps), writer.next_episode
    action = Action(name, details)
    yield action

    action.details = json.loads(json.dumps(details))
    action.lines = range(first_line, len(writer.staged_entries()))
    # Other writers may have changed the manifest too, so only what this one has declared is compared.
    after = before.copy()
    draft = writer.draft
    after.fields |= draft.fields
    after.info_keys |= draft.info_keys
    attrs = {name: value for name, value in draft.attrs.items() if draft_before.attrs.get(name, draft) != value}
    after.attrs = {name: value for name, value in (after.attrs | attrs).items() if value is not None}
    episodes = _episodes_since(writer, *start)
    if not (episodes or action.lines):
        return
    action.undo = (action.undo or {}) | difference(before, after) | {"episodes": episodes}
    writer.stage_entries([], action, earlier_actions)


def _episodes_since(writer: Writer, jumps: int, next_episode: int) -> list[list[int]]:
    """The ranges of the ids that the writer has given to episodes."""
    bounds = [next_episode, *(bound for jump in writer.episode_jumps[jumps:] for bound in jump), writer.next_episode]
    return [[first, stop] for first, stop in zip(bounds[::2], bounds[1::2], strict=True) if first < stop]
