"""An unpickler whose time and memory follow the size of its file, whatever the file claims."""

import pickle
import struct
from collections.abc import Callable, Collection, Iterable
from typing import IO, Any, ClassVar

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import MAX_CHUNK_BYTES, MAX_EXPANSION

MAX_NESTING = 1000
"""Python's own pickler stops sooner. The steps may nest far less, but other objects beside them are never opened."""
MAX_KEY_PARTS = 1000

_NUMBERS = frozenset({bool, int, float, type(None)})
_Step = Callable[[Any], None]


class _Content:
    """A file of a known size. Python sets aside the memory for a read before it knows that the bytes are there."""

    def __init__(self, file: IO[bytes], size: int):
        self.file = file
        self.size = size
        self.readline = file.readline

    def read(self, count: int) -> bytes:
        content = self.file.read(count) if count <= self.size else b""
        if len(content) < count:
            raise EOFError("the pickle ends early")
        return content


def check_keys(keys: Iterable[Any]) -> None:
    """Hashing a tuple goes through all that it holds, with no guard against running out of stack."""
    for key in keys:
        parts = [key]
        for part in parts:
            if isinstance(part, tuple):
                parts += part
                if len(parts) > MAX_KEY_PARTS:
                    raise InvalidInput(f"a key in it nests or holds more than {MAX_KEY_PARTS:,} values. Flatten it.")


def _hashing(opcode: bytes, keys: slice) -> dict[int, _Step]:
    """Return the step for an opcode that hashes these items of the stack, with a check before it."""
    step = pickle._Unpickler.dispatch[opcode[0]]

    def checked(unpickler: Any) -> None:
        check_keys(unpickler.stack[keys])
        step(unpickler)

    return {opcode[0]: checked}


def _load_bytearray(unpickler: Any) -> None:
    (count,) = struct.unpack("<Q", unpickler.read(8))
    unpickler.append(unpickler.read(count))


class LimitedUnpickler(pickle._Unpickler):
    """This extends the unpickler that is written in Python. The one in C allocates a table as long as any index."""

    dispatch: ClassVar[dict[int, _Step]] = {
        **pickle._Unpickler.dispatch,
        **_hashing(pickle.SETITEM, slice(-2, -1)),
        **_hashing(pickle.SETITEMS, slice(0, None, 2)),
        **_hashing(pickle.DICT, slice(0, None, 2)),
        **_hashing(pickle.ADDITEMS, slice(None)),
        **_hashing(pickle.FROZENSET, slice(None)),
        pickle.BYTEARRAY8[0]: _load_bytearray,
    }

    def __init__(self, file: IO[bytes], size: int):
        content: Any = _Content(file, size)
        super().__init__(content, encoding="latin1")  # Python 2 saved an array's bytes as a string


def check_extent(value: Any, size: int, parts_of: Callable[[Any], Collection[Any]]) -> None:
    """Refuse a value that nests too deeply, or that its references make far larger than its `size` bytes on disk."""
    sizes: dict[int, int] = {}  # of each container, by its id. One that holds itself counts as empty there.
    path = [(0, iter([value]))]
    totals = [0]
    while path:
        for item in path[-1][1]:
            if id(item) in sizes:
                totals[-1] += sizes[id(item)]
            elif parts := parts_of(item):
                sizes[id(item)] = 0
                path.append((id(item), iter(() if _NUMBERS.issuperset(map(type, parts)) else parts)))
                totals.append(8 * len(parts))
                break
            elif isinstance(item, np.ndarray):
                totals[-1] += item.nbytes
        else:
            finished, _ = path.pop()
            total = sizes[finished] = totals.pop()
            if total > max(MAX_CHUNK_BYTES, MAX_EXPANSION * size):
                raise InvalidInput(
                    f"it refers to the same values so often that they make {total:,} bytes of {size:,}, over the limit "
                    f"of {MAX_EXPANSION:,} to 1. Save the steps as .npz."
                )
            if totals:
                totals[-1] += total
        if len(path) > MAX_NESTING:
            raise InvalidInput(f"it is nested more than {MAX_NESTING:,} deep. Flatten it.")
