"""Making a learner wait for its actors."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from diskreplay.errors import TimedOut
from diskreplay.sampling.draw.id_ranges import count_ids, without
from diskreplay.sampling.draw.pool import Pool
from diskreplay.store.read.rows import Ranges

logger = logging.getLogger("diskreplay")

_POLL_SECONDS = 0.005
_FIRST_REMINDER_SECONDS = 10.0


def wait_until(shortfall: Callable[[], str | None], timeout: float | None) -> None:
    """Call `shortfall` until it has nothing to report. What it says is logged now and then, so that no hang is mute."""
    began = time.monotonic()
    reminder = _FIRST_REMINDER_SECONDS
    while (lacking := shortfall()) is not None:
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise TimedOut(f"after {timeout:g} s, {lacking}. Check that the writers are running, or wait longer.")
        if waited >= reminder:
            logger.warning("A sampler has waited %.0f s for data: %s.", waited, lacking)
            reminder *= 2
        time.sleep(min(_POLL_SECONDS, (timeout or math.inf) - waited))


class Ledger:
    """Counts the steps that have arrived in a sampler's sources, and the items that it may still draw for them."""

    def __init__(self, pools: list[Pool]):
        segments: dict[Any, set[bool]] = {}
        for pool in pools:
            segments.setdefault(pool.rows, set()).update(pool.selection.segments)
        self._segments = list(segments.items())
        self._seen: list[Ranges] = [[] for _ in self._segments]
        self.credit = 0.0

    def earn(self, items_per_step: float) -> None:
        """Add to the credit for the steps that have arrived since the last call."""
        for position, (rows, segments) in enumerate(self._segments):
            visible = rows.ranges(segments)
            self.credit += items_per_step * count_ids(without(visible, self._seen[position]))
            self._seen[position] = visible

    def state(self) -> dict[str, Any]:
        return {"credit": self.credit, "seen": [[list(ids) for ids in ranges] for ranges in self._seen]}

    def load(self, state: dict[str, Any]) -> None:
        self.credit = state["credit"]
        self._seen = [[(low, high) for low, high in ranges] for ranges in state["seen"]]
