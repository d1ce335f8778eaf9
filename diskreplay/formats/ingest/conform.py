"""Get blocks ready for the store: few and large, in its shapes, and in the dtypes that were asked for."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import Block, End
from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.formats.arrays.lazy import BLOCK_BYTES
from diskreplay.formats.dtypes import cast, rounded_integers, wanted_dtypes
from diskreplay.formats.ingest.key_roles import usual_field
from diskreplay.formats.ingest.table import Job
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.manifest import Field
from diskreplay.store import schema
from diskreplay.store.meaning import SPACES
from diskreplay.store.write import validate
from diskreplay.tree import Key, name_of

FLOATS = "floats"
Sourced = tuple[Path, Block]
_MAX_JOINED = 1024


class Fitter:
    """Checks blocks against the store's fields and those of earlier blocks, so that a dry run finds misfits too."""

    def __init__(
        self, held: Mapping[Key, Field], dtypes: Mapping[str, Any], expert: bool, info: Mapping[str, Any], job: Job
    ):
        self.fields = dict(held)
        job.text_fields.update(name_of(key) for key, field in held.items() if field.dtype == schema.STRINGS)
        self.expert = expert
        self.info = validate.as_info(info, {}, held) if info else {}
        self.job = job
        self.nans: Counter[Key] = Counter()
        """For each field, the steps in which it holds a NaN."""
        self.dtypes = {usual_field(name) or name: dtype for name, dtype in dtypes.items()}
        self.float_dtype = _float_dtype(self.dtypes.pop(FLOATS)) if FLOATS in dtypes else None
        self.seen: dict[Key, Field] = {}
        self.given: dict[Key, Field] = {}
        """The same fields as the sources have them, before any was cast or reshaped."""

    def fit(self, item: Sourced) -> Sourced:
        path, block = item
        data = {key: _text_as_objects(array) for key, array in block.data.items()}
        if schema.REWARD in data and data[schema.REWARD].dtype.kind in "biu" and "reward" not in self.dtypes:
            data[schema.REWARD] = data[schema.REWARD].astype(np.float64)
        wanted: dict[Key, np.dtype] = {}
        if self.float_dtype is not None:
            wanted = {key: self.float_dtype for key, array in data.items() if array.dtype.kind == "f"}
        wanted |= wanted_dtypes([*{**self.fields, **data}], self.dtypes, path)
        if any(key in data and data[key].dtype == schema.STRINGS for key in wanted):
            raise InvalidInput(f"{path}: --dtype names a field that holds text. Name only fields of numbers.")
        fitted = cast(replace(block, data=data), wanted, path).data
        try:
            self._check_keys(fitted)
            fitted = {key: self._conform(key, array) for key, array in fitted.items()}
        except InvalidInput as error:
            raise type(error)(f"{path}: {error}") from error
        for key, array in data.items():
            self.seen[key] = self.fields[key]
            self.given.setdefault(key, Field(array.dtype, array.shape[1:]))
            self.nans += Counter({key: _steps_with_nan(block, key)})
        infos = block.infos
        if self.info:
            infos = infos or [{}] * len(block.lengths)
            merged = {which: info | self.info for which, info in {id(info): info for info in infos}.items()}
            infos = [merged[id(info)] for info in infos]
        return path, replace(block, data=fitted, infos=infos, expert=block.expert or self.expert)

    def _check_keys(self, data: Mapping[Key, np.ndarray]) -> None:
        held = {name_of(key) for key in self.fields if key[0] in SPACES}
        given = {name_of(key) for key in data if key[0] in SPACES}
        if held and held != given:
            raise InvalidInput(
                f"it has {', '.join(sorted(given))}, and the store holds {', '.join(sorted(held))}. "
                "Choose matching arrays with --map, or use another store."
            )
        new = {key: Field(np.dtype(a.dtype.name), a.shape[1:]) for key, a in data.items() if key not in self.fields}
        schema.check_fields(self.fields, new, {})
        self.fields |= new

    def _conform(self, key: Key, array: np.ndarray) -> np.ndarray:
        field = self.fields[key]
        name = name_of(key)
        if schema.STRINGS in (array.dtype, field.dtype):
            schema.check_fields({key: field}, {key: Field(array.dtype, array.shape[1:])}, {})
            return array
        if isinstance(array, Encoded):
            if array.row == field:
                return array
            array = np.asarray(array)
        if array.shape[1:] != field.shape and _squeezed(array.shape[1:]) == _squeezed(field.shape):
            self.job.assume(f"{name} is reshaped from {array.shape[1:]} to the store's {field.shape}")
            array = array.reshape(len(array), *field.shape)
        try:
            result = validate.cast(key, array, field, True)
        except InvalidType as error:
            raise InvalidType(
                f"{name} is {array.dtype}, and the store holds {field.dtype}. If the values fit, pass "
                f"--dtype {name}={field.dtype}; if not, make a new store with --dtype {name}={array.dtype}."
            ) from error
        if field.dtype.kind == "f" and _is_rounded(array, result):
            self.job.assume(f"{name} is rounded from {array.dtype} to the store's {field.dtype}")
        return result


def _is_rounded(array: np.ndarray, floats: np.ndarray) -> bool:
    if array.dtype.kind in "iu":
        return bool(rounded_integers(array, floats).any())
    return not np.can_cast(array.dtype, floats.dtype)


def _steps_with_nan(block: Block, key: Key) -> int:
    array = block.data[key]
    if array.dtype.kind != "f" or not array.size or not np.isnan(array.min()):
        return 0
    rows = array[block.observation_rows] if key[0] == "observation" else array
    return int(np.isnan(rows).reshape(len(rows), -1).any(axis=1).sum())


def _float_dtype(spelling: Any) -> np.dtype:
    """Return the dtype that the user has given to all float fields."""
    (dtype,) = wanted_dtypes([(FLOATS,)], {FLOATS: spelling}, "").values()
    if dtype.kind != "f":
        raise InvalidInput(f"not every float field can be {spelling}. Name one: --dtype action={spelling}")
    return dtype


def _text_as_objects(array: np.ndarray) -> np.ndarray:
    """Text has one dtype in a store's fields, however long its strings are."""
    return array.astype(schema.STRINGS) if array.dtype.kind == "U" else array


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def coalesce(items: Iterable[Sourced]) -> Iterator[Sourced]:
    """Join small blocks that are alike, such as a folder's episodes. The first one's path stands for them all."""
    waiting: list[Sourced] = []
    layout: object = None
    size = 0
    for path, block in items:
        own = block.expert, {key: _kind_of_rows(array) for key, array in block.data.items()}
        weight = sum(array.nbytes for array in block.data.values())
        if waiting and (own != layout or size + weight > BLOCK_BYTES):
            yield _joined(waiting)
            waiting = []
            size = 0
        waiting.append((path, block))
        layout = own
        size += weight
        # Joining arrays copies them, so it stops sooner. Encoded rows are joined without a copy.
        is_encoded = any(isinstance(array, Encoded) for array in block.data.values())
        is_large = size > BLOCK_BYTES // 8 and not is_encoded
        if block.ends[-1] == End.OPEN or is_large or len(waiting) == _MAX_JOINED:
            yield _joined(waiting)
            waiting = []
            size = 0
    if waiting:
        yield _joined(waiting)


def _kind_of_rows(array: np.ndarray | Encoded) -> object:
    return array.dtype, array.shape[1:], array.codec if isinstance(array, Encoded) else None


def _joined(items: list[Sourced]) -> Sourced:
    if len(items) == 1:
        return items[0]
    blocks = [block for _, block in items]
    joined = Block(
        {key: np.concatenate([block.data[key] for block in blocks]) for key in blocks[0].data},
        np.concatenate([block.lengths for block in blocks]),
        np.concatenate([block.ends for block in blocks]),
        np.concatenate([block.final for block in blocks]),
        expert=blocks[0].expert,
    )
    if any(block.terminated is not None for block in blocks):
        joined.terminated = np.concatenate([block.flags()[0] for block in blocks])
    if any(block.infos for block in blocks):
        joined.infos = [info for block in blocks for info in block.infos or [{}] * len(block.lengths)]
    return items[0][0], joined
