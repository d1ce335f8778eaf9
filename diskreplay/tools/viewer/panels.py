"""Decide how each field is shown: as a camera, as text or as a plot, and under which names and units."""

from collections.abc import Collection, Mapping
from math import prod

import numpy as np

from diskreplay.store.meaning import Meaning
from diskreplay.store.schema import STRINGS
from diskreplay.store.view import View
from diskreplay.tools.pictures import is_camera
from diskreplay.tree import Key, name_of

LINES = 32
"""A plot shows this many dimensions at a time."""
_ROLES = ("observation", "action", "reward")
_SUCCESS_KEYS = ("success", "is_success", "episode_success")
_NOTE_KEYS = ("note", "episode_note")


class Panels:
    """A store's fields, sorted into cameras, plots and texts."""

    def __init__(self, view: View):
        self.fields = view.fields
        self.meaning = Meaning(view.attrs, self.fields)
        keys = sorted(self.fields, key=lambda key: _ROLES.index(key[0]) if key[0] in _ROLES else len(_ROLES))
        keys = [key for key in keys if 0 not in self.fields[key].shape]
        self.cameras = [key for key in keys if is_camera(key, self.fields[key])]
        self.texts = [key for key in keys if self.fields[key].dtype == STRINGS]
        self.plots = [key for key in keys if key not in (*self.cameras, *self.texts)]

    def dimensions(self, key: Key) -> int:
        return prod(self.fields[key].shape)

    def lines(self, key: Key, firsts: Mapping[str, int]) -> range:
        """The dimensions that a plot shows, given the first one of each plot that does not start at 0."""
        dimensions = range(self.dimensions(key))
        first = firsts.get(name_of(key), 0)
        return dimensions[first:][:LINES] if first in dimensions else dimensions[:LINES]

    def line_names(self, key: Key, lines: range) -> list[str]:
        names = self.meaning.names(key)
        if names:
            return [names[line] for line in lines]
        shape = self.fields[key].shape
        return [str([int(at) for at in np.unravel_index(line, shape)]) if shape else "" for line in lines]

    def line_units(self, key: Key, lines: range) -> list[str]:
        units = self.meaning.units(key)
        if isinstance(units, list) and len(units) == self.dimensions(key):
            return [str(units[line] or "") for line in lines]
        return [units if isinstance(units, str) else ""] * len(lines)


def info_roles(kinds: Mapping[str, str], fields: Collection[Key]) -> dict[str, str | None]:
    """Return the keys of episode info that hold the success, the note and the task.

    A store that has no key for the first two gets the first usual one which no field or other info has taken.
    """

    def choose(usual: tuple[str, ...], fitting: tuple[str, ...]) -> str:
        own = [key for key in usual if kinds.get(key) in fitting]
        unused = [key for key in usual if key not in kinds and all(field[0] != key for field in fields)]
        return [*own, *unused, usual[0]][0]

    instructions = sorted(key for key in kinds if "instruction" in key.lower() and kinds[key] == "str")
    return {
        "success": choose(_SUCCESS_KEYS, ("bool", "int", "float")),
        "note": choose(_NOTE_KEYS, ("str",)),
        "task": "task" if "task" in kinds else next(iter(instructions), None),
    }
