"""A sampler's state as plain data, which JSON and `torch.load` both take, and the check that it fits a sampler."""

import base64
import zlib
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.draw.items import ANCHOR, PLACE, Draw, chances, items_at
from diskreplay.sampling.draw.pool import Pool

STATE_VERSION = 2
"""Version 1 lacks `stores`, `items`, `owed` and `pacing`. It still loads."""
_ALWAYS_THERE = {"version", "settings", "seed", "random", "selector", "queue"}


def pack(array: np.ndarray | None) -> str | None:
    """Spell a flat array of int64 or float64."""
    if array is None:
        return None
    return base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()


def unpack(text: str | None, dtype: type = np.int64) -> Any:
    if text is None:
        return None
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).copy()


def pack_draw(draw: Draw, pools: list[Pool]) -> list[list[Any]]:
    """For each pool: the items' ids, how far past those steps they are anchored, and their chances."""
    packed = []
    for position, drawn in draw.items():
        pool = pools[position]
        items = pool.still_offered(drawn)
        beyond = np.maximum(items[:, ANCHOR] - pool.last_steps(items[:, PLACE]), 0)
        packed.append([position, pack(pool.ids_of(items)), pack(beyond), pack(chances(items))])
    return packed


def unpack_draw(packed: list[list[Any]], pools: list[Pool]) -> Draw:
    draw = {}
    for position, packed_ids, beyond, packed_chances in packed:
        pool = pools[position]
        ids = unpack(packed_ids)
        kept = pool.rows.is_visible(ids)
        items = items_at(pool.index, *pool.places_and_steps(ids[kept]))
        if beyond is not None:
            items[:, ANCHOR] += unpack(beyond)[kept]
        if packed_chances is not None:
            chances(items)[:] = unpack(packed_chances, np.float64)[kept]
        draw[position] = items
    return draw


def check_state(state: Any, identity: dict[str, Any]) -> None:
    """Refuse a state whose ids and positions would name other steps in the sampler with this `identity`."""
    if not isinstance(state, dict) or not state.keys() >= _ALWAYS_THERE or state["version"] not in (1, STATE_VERSION):
        raise InvalidInput("this is not a sampler's state, or is a newer diskreplay's. Give what state_dict gave.")
    for key in ("settings", "items"):
        if state.get(key, identity[key]) != identity[key]:
            raise InvalidInput(
                f"the state is of a sampler with {state[key]}, and this one has {identity[key]}. "
                "Make the sampler with the same settings, and have each rank save its own state."
            )
    if list(state.get("stores", identity["stores"])) != identity["stores"]:
        raise InvalidInput(
            "the state is of a sampler over another store, whose ids name other steps. Open the store that it was "
            "saved with, or a copy of that. After convert, merge or resample, start without a state."
        )
