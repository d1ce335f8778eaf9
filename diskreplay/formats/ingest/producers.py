"""What some libraries mean by their keys, in whichever container they are saved."""

from dataclasses import replace

from diskreplay.formats.ingest.key_roles import role_of
from diskreplay.formats.ingest.row_timing import DISCOUNT
from diskreplay.formats.ingest.table import Table

_DREAMERS_OWN = ("stepid", "consec", "reset")
_DREAMERS_LOGS_AND_MODEL_STATE = ("log_", "log/", "dyn/", "enc/", "dec/")


def with_known_roles(table: Table) -> Table:
    keys = table.arrays.keys()
    if {"masks", "dones_float"} <= keys:  # jaxrl
        return replace(table, roles={"masks": "not_done", "dones_float": "done", **table.roles})
    is_late = table.alignment in ("late-reward", "late-action-reward")
    if (
        not ({"is_first", "action", "reward"} <= keys and ("is_last" in keys or is_late))
        or table.alignment == "aligned"
    ):
        return table
    if any(("/" in name and role_of(name) == "observation") or role_of(name) == "next_observation" for name in keys):
        return table
    # Dreamer gives each part of the observation a key of its own.
    unwanted = [name for name in keys if name in _DREAMERS_OWN or name.startswith(_DREAMERS_LOGS_AND_MODEL_STATE)]
    roles = {"is_last": "is_last", "discount": DISCOUNT, **dict.fromkeys(unwanted, "skip"), **table.roles}
    return replace(table, roles=roles, observes_rest=True)
