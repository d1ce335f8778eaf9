"""What a store's numbers mean, and what becomes of that when fields are renamed, dropped, cast, thinned or joined.

It is kept in these attributes, and whatever changes or combines fields comes here for the new ones:

    fps                               steps a second
    names[FIELD]                      the name of each element of a vector
    units[FIELD]                      any text, such as "rad"
    depth[FIELD]                      marks a depth image, and has its unit or the scale of its levels
    labels[FIELD], action_labels      the word that each number stands for
    observation_space, action_space   Gymnasium spaces

An attribute that has one of these names and another form is the user's own, and is left alone.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import isclose
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.storage.manifest import Field
from diskreplay.store import spaces
from diskreplay.store.spaces import Space
from diskreplay.tree import Key, name_of

FPS = "fps"
NAMES = "names"
UNITS = "units"
DEPTH = "depth"
LABELS = "labels"
ACTION_LABELS = "action_labels"
SPACES = {"observation": "observation_space", "action": "action_space"}
"""The fields that every store has, and the attributes that describe them."""
BY_FIELD = (NAMES, UNITS, DEPTH, LABELS)

DEPTH_LEVELS = 4096
DEPTH_DTYPES: dict[str, np.dtype] = {"mm": np.dtype(np.uint16), "m": np.dtype(np.float32)}
_METRES = {"mm": 0.001, "m": 1.0}
_SCALE = ("depth_min", "depth_max", "shift", "use_log")
_RATE_TOLERANCE = 0.01
"""Rates that were measured, and not set, differ by a little."""


@dataclass(frozen=True)
class Meaning:
    """A store's attributes, read together with its fields."""

    attrs: Mapping[str, Any]
    fields: Mapping[Key, Field]

    @property
    def fps(self) -> float | None:
        fps = self.attrs.get(FPS)
        return fps if isinstance(fps, int | float) and not isinstance(fps, bool) and fps > 0 else None

    def names(self, key: Key) -> list[str] | None:
        names = self._entry(NAMES, key)
        fits = isinstance(names, list) and (len(names),) == (self.fields[key].shape or (1,))
        return list(map(str, names)) if fits else None

    def units(self, key: Key) -> Any:
        return self._entry(UNITS, key)

    def depth(self, key: Key) -> dict[str, Any] | None:
        depth = self._entry(DEPTH, key)
        return depth if isinstance(depth, dict) else None

    def labels(self, key: Key) -> list[Any] | None:
        labels = self.attrs.get(ACTION_LABELS) if key == ("action",) else self._entry(LABELS, key)
        return labels if isinstance(labels, list) else None

    def spaces(self, top: str) -> dict[Key, Space]:
        """Return the space of each array of the observation or the action."""
        return spaces.leaves_of(self.attrs.get(SPACES[top]), (top,))

    def depth_images(self) -> list[Key]:
        return [key for key in self.fields if self.depth(key) is not None]

    def changed(self, fields: Mapping[Key, Field], moved: Mapping[Key, Key] | None = None) -> "Meaning":
        """Return the meaning of the same values as other `fields`: renamed, dropped, cast or resized.

        Args:
            fields: All that there are afterwards.
            moved: The new key of each field that stays. By default, those that are in `fields` keep theirs.
        """
        moved = {key: key for key in self.fields if key in fields} if moved is None else moved
        attrs = dict(self.attrs)
        known = {name_of(key) for key in (*self.fields, *fields)}
        for attribute in BY_FIELD:
            if not isinstance(entries := attrs.get(attribute), dict):
                continue
            attrs[attribute] = {name: value for name, value in entries.items() if name not in known} | {
                name_of(new): entries[name_of(old)]
                for old, new in moved.items()
                if name_of(old) in entries and (attribute != NAMES or self.fields[old].shape == fields[new].shape)
            }
            if entries and not attrs[attribute]:
                del attrs[attribute]

        origins = {new: old for old, new in moved.items()}
        for top, attribute in SPACES.items():
            before = {key: (key, row) for key, row in self.fields.items() if key[0] == top}
            after = {key: (origins.get(key), row) for key, row in fields.items() if key[0] == top}
            if attribute in attrs and before != after:
                del attrs[attribute]
                attrs |= _with_spaces(top, self._moved_spaces(top, after), fields)
        return Meaning(attrs, fields)

    def thinned(self, every: int, actions: str) -> "Meaning":
        """Return the meaning of every k-th step, whose action is the "first", "sum" or "mean" of k."""
        attrs = dict(self.attrs)
        if self.fps:
            rate = self.fps / every
            attrs[FPS] = int(rate) if rate.is_integer() else rate
        if actions == "sum" and every > 1:
            leaves = self.spaces("action")
            for key, space in leaves.items():
                if key in self.fields and self.fields[key].dtype.kind == "f":
                    low, high = spaces.bounds_of(spaces.fitted(space, self.fields[key]))
                    # An episode's last step may stand for a single one.
                    low, high = np.minimum(low, every * low), np.maximum(high, every * high)
                    leaves[key] = spaces.box(self.fields[key], low, high)
            attrs |= _with_spaces("action", leaves, self.fields)
        return Meaning(attrs, self.fields)

    def in_depth_unit(self, unit: str) -> "Meaning":
        """Return the meaning once `as_distances` has been applied to every depth image."""
        if unit not in DEPTH_DTYPES:
            raise InvalidInput(f"the depth unit cannot be {unit!r}. Give mm or m.")
        keys = self.depth_images()
        unknown = [key for key in keys if _depth_scale(self.depth(key)) is None]
        if unknown or not keys:
            name = name_of(unknown[0]) if unknown else "FIELD"
            raise InvalidInput(
                f"the store does not say what the depth in {name if unknown else 'any field'} is measured in. Say it "
                f'first, as in store.update_attrs({{"depth": {{"{name}": {{"depth_unit": "mm"}}}}}}).'
            )
        rows = {key: Field(DEPTH_DTYPES[unit], self.fields[key].shape) for key in keys}
        same = {key: key for key in self.fields if key not in keys}
        attrs = dict(self.changed({**self.fields, **rows}, same).attrs)
        attrs[DEPTH] = attrs.get(DEPTH, {}) | {name_of(key): {"depth_unit": unit} for key in keys}
        return Meaning(attrs, {**self.fields, **rows})

    def _entry(self, attribute: str, key: Key) -> Any:
        entries = self.attrs.get(attribute)
        return entries.get(name_of(key)) if isinstance(entries, dict) else None

    def _moved_spaces(self, top: str, after: Mapping[Key, tuple[Key | None, Field]]) -> dict[Key, Space]:
        leaves = self.spaces(top)
        return {
            key: leaves[old] if row == self.fields[old] else spaces.fitted(leaves[old], row)
            for key, (old, row) in after.items()
            if old is not None and old in leaves and (row == self.fields[old] or row.dtype.kind in "biuf")
        }


class Join:
    """How the steps of several sources become one dataset. What a source does not say, it is taken to share.

    Attributes:
        orders: For each source, the vectors whose elements must be moved, each with the index that does it.
        conflicts: What cannot be settled, each with both sides and a way on.
    """

    def __init__(
        self,
        sources: Sequence[tuple[str, Meaning]],
        is_wanted: Callable[[str], bool] = lambda name: True,
        pad: bool = False,
    ):
        """Each source comes with its name.

        With `pad` they may be different robots: rates may differ, and elements with different names may share a
        column. An index in `orders` is then for a vector that has been padded to the longest.
        """
        self._sources = sources
        self.orders: list[dict[Key, np.ndarray]] = [{} for _ in sources]
        self.conflicts: list[str] = []
        self._keys = list(dict.fromkeys(key for _, meaning in sources for key in meaning.fields))
        if not pad:
            self._compare_rates()
        for key in self._keys:
            if is_wanted(name_of(key)):
                self._line_up(key, pad)
                self._compare_depth(key)
                self._compare_words(key)

    def attrs(self) -> dict[str, Any]:
        """Return the attributes that hold the meaning of the whole. The sources' fields must have the same dtypes."""
        attrs: dict[str, Any] = {}
        rates = [meaning.fps for _, meaning in self._sources if meaning.fps]
        if rates:
            attrs[FPS] = rates[0]
        for key in self._keys:
            for attribute, read in (NAMES, Meaning.names), (UNITS, Meaning.units):
                for _, _, value in self._stated(key, read)[:1]:
                    attrs.setdefault(attribute, {})[name_of(key)] = value
            if depths := [value for _, _, value in self._stated(key, Meaning.depth)]:
                attrs.setdefault(DEPTH, {})[name_of(key)] = next(filter(_depth_scale, depths), depths[0])
            if labels := max((value for _, _, value in self._stated(key, Meaning.labels)), key=len, default=None):
                if key == ("action",):
                    attrs[ACTION_LABELS] = labels
                else:
                    attrs.setdefault(LABELS, {})[name_of(key)] = labels
        for top in SPACES:
            attrs |= self._joined_spaces(top)
        return attrs

    def _stated(self, key: Key, read: Callable[[Meaning, Key], Any]) -> list[tuple[int, str, Any]]:
        """The number and name of each source that says this about a field, and what it says."""
        holders = [(number, name, own) for number, (name, own) in enumerate(self._sources) if key in own.fields]
        return [(number, name, value) for number, name, own in holders if (value := read(own, key)) is not None]

    def _compare_rates(self) -> None:
        rates = [(meaning.fps, name) for name, meaning in self._sources if meaning.fps]
        if not rates or isclose(min(rates)[0], max(rates)[0], rel_tol=_RATE_TOLERANCE):
            return
        (slow, slower), (fast, faster) = min(rates), max(rates)
        every = round(fast / slow)
        way_on = "Keep them in separate stores"
        if isclose(fast / every, slow, rel_tol=_RATE_TOLERANCE):
            way_on = f"Thin the faster with `diskreplay resample STORE -o NEW --every {every}`, or keep them apart"
        self.conflicts.append(
            f"fps is {fast:g} in {faster} but {slow:g} in {slower}. {way_on}, and train on a Mix with pad=True."
        )

    def _line_up(self, key: Key, pad: bool) -> None:
        """Elements go to the column in which an earlier source has their name."""
        stated = self._stated(key, Meaning.names)
        if not stated or all(names == stated[0][2] for _, _, names in stated):
            return
        width = max((own.fields[key].shape or (1,))[0] for _, own in self._sources if key in own.fields)
        _, first_source, first = stated[0]
        column_of = {name: column for column, name in enumerate(first)}
        for number, source, names in stated[1:]:
            if names == first:
                continue
            taken = [column_of[name] for name in names if name in column_of]
            is_unclear = len(set(taken)) < len(taken) or any(first.count(name) > 1 for name in names)
            if is_unclear or (not pad and sorted(names) != sorted(first)):
                self.conflicts.append(
                    f"{name_of(key)} has the elements {', '.join(first)} in {first_source} but {', '.join(names)} in "
                    f'{source}. If they are the same, name them alike in the attribute "{NAMES}", with update_attrs.'
                )
                return
            free = [column for column in range(width) if column not in taken]
            columns = [column_of[name] if name in column_of else free.pop(0) for name in names]
            column_of |= dict(zip(names, columns, strict=True))
            if columns != list(range(len(names))):
                self.orders[number][key] = np.argsort(columns + free)

    def _compare_depth(self, key: Key) -> None:
        """Levels on a scale are never taken for granted, and neither are whole numbers beside floats."""
        holders = [(name, own) for name, own in self._sources if key in own.fields]
        known = [(name, own, scale) for name, own in holders if (scale := _depth_scale(own.depth(key)))]
        for name, own in holders if known else ():
            first_source, first, scale = known[0]
            theirs = _depth_scale(own.depth(key))
            are_alike = (own.fields[key].dtype.kind == "f") == (first.fields[key].dtype.kind == "f")
            if theirs != scale and (theirs is not None or "depth_max" in scale or not are_alike):
                self.conflicts.append(
                    f"{name_of(key)} measures depth in {_spell_depth(scale)} in {first_source} but in "
                    f"{_spell_depth(theirs)} in {name}. Give both one unit: `diskreplay resample STORE -o NEW "
                    "--depth-unit mm` converts a store that states its own."
                )
                return

    def _compare_words(self, key: Key) -> None:
        units = self._stated(key, Meaning.units)
        for _, source, own in [each for each in units if each[2] != units[0][2]][:1]:
            self.conflicts.append(
                f"{name_of(key)} is in {units[0][2]} in {units[0][1]} but in {own} in {source}. Convert one, and "
                f'correct its attribute "{UNITS}".'
            )
        labels = sorted(self._stated(key, Meaning.labels), key=lambda each: -len(each[2]))
        for _, source, own in [each for each in labels if each[2] != labels[0][2][: len(each[2])]][:1]:
            number = next(number for number, word in enumerate(own) if word != labels[0][2][number])
            self.conflicts.append(
                f"{name_of(key)} {number} stands for {labels[0][2][number]!r} in {labels[0][1]} but for "
                f"{own[number]!r} in {source}. Renumber one with store.derive and correct its labels, or leave the "
                "field out."
            )

    def _joined_spaces(self, top: str) -> dict[str, str]:
        leaves: dict[Key, Space] = {}
        fields: dict[Key, Field] = {}
        texts = []
        for (_, own), orders in zip(self._sources, self.orders, strict=True):
            fields = {**own.fields, **fields}
            own_leaves = own.spaces(top)
            texts += [(own.attrs[SPACES[top]], dict(own_leaves))] if own_leaves else []
            for key, space in own_leaves.items():
                if key in own.fields:
                    space = spaces.reordered(space, orders[key], own.fields[key]) if key in orders else space
                    leaves[key] = spaces.union(leaves.get(key, space), space, own.fields[key])
        if texts and texts[0][1] == leaves:
            return {SPACES[top]: texts[0][0]}
        return _with_spaces(top, leaves, fields)


def as_distances(values: np.ndarray, depth: Mapping[str, Any], unit: str) -> np.ndarray:
    """Convert a depth image, given its entry in the attribute `depth`, to whole millimetres or to metres."""
    distances = in_metres(values, depth) / _METRES[unit]
    if unit == "mm":
        distances = np.where(np.isfinite(distances), np.rint(distances), 0)  # 0 is the usual mark for no reading
        if distances.size and not 0 <= distances.min() <= distances.max() <= np.iinfo(np.uint16).max:
            raise InvalidInput("a depth is below 0 or above 65.535 m, which millimetres cannot hold. Choose m.")
    return distances.astype(DEPTH_DTYPES[unit])


def in_metres(values: np.ndarray, depth: Mapping[str, Any]) -> np.ndarray:
    if "depth_max" not in depth:
        return values.astype(np.float64) * _METRES[depth["depth_unit"]]
    low, high, shift, use_log = (depth[name] for name in _SCALE)
    share = values / (DEPTH_LEVELS - 1)
    if use_log:
        return (low + shift) * ((high + shift) / (low + shift)) ** share - shift
    return low + share * (high - low)


def _depth_scale(depth: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """What decides the distance that a value stands for. Beside a scale, the unit is only the one to show it in."""
    if depth and all(name in depth for name in _SCALE):
        return {name: depth[name] for name in _SCALE}
    return {"depth_unit": depth["depth_unit"]} if depth and depth.get("depth_unit") in tuple(_METRES) else None


def _spell_depth(scale: Mapping[str, Any] | None) -> str:
    if scale is None:
        return "a unit that is not stated"
    if "depth_max" not in scale:
        return scale["depth_unit"]
    spacing = f"logarithmic levels, shifted by {scale['shift']}," if scale["use_log"] else "even levels"
    return f"{spacing} from {scale['depth_min']} to {scale['depth_max']} m"


def _with_spaces(top: str, leaves: Mapping[Key, Space], fields: Mapping[Key, Field]) -> dict[str, str]:
    """The attribute for these spaces, if there are any. An array that has none may have any value."""
    own = {key: row for key, row in fields.items() if key[0] == top}
    if not leaves or any(key not in leaves and row.dtype.kind not in "biuf" for key, row in own.items()):
        return {}
    return {SPACES[top]: spaces.as_text({key: leaves.get(key) or spaces.box(row) for key, row in own.items()})}
