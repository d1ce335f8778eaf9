"""Numba, for the few inner loops. Importing this module loads the compiler, so only code that samples does.

Set NUMBA_DISABLE_JIT=1 to step through a kernel as plain Python, or NUMBA_BOUNDSCHECK=1 to check every index.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
import xxhash
from numba.core import types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.extending import intrinsic, overload, register_jitable

from diskreplay.searching import last_at_most, shifted

Function = TypeVar("Function", bound=Callable[..., Any])

_entry_points: dict[tuple[Any, ...], Callable[..., Any]] = {}
"""The machine code of a kernel, for some kinds of arguments. Those are far quicker to name than Numba's types are."""


class _Cache(FunctionCache):
    """Keeps a kernel's machine code for as long as none of the package's sources change.

    Numba looks only at the kernel's own file, though the code also holds constants and functions from other files.
    A cache only saves time, so one that cannot be read or written is passed over.
    """

    def __init__(self, function: Callable[..., Any]):
        super().__init__(function)
        self._cache_file = IndexDataCacheFile(self._cache_path, self._impl.filename_base, _digest_of_sources())

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first imports all that it can compile, SciPy's linear algebra too, which takes about 0.4 s.

        Code that is compiled already needs only the runtime that allocates arrays.
        """
        try:
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # a damaged file fails to unpickle in many ways
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, code: Any) -> None:
        try:
            super().save_overload(signature, code)
        except Exception:
            # The index is written first, and must not point to a file of older code that could not be replaced.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


@cache
def _digest_of_sources() -> str:
    digest = xxhash.xxh3_128()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def kernel(function: Callable[..., Any], allocates: bool = True) -> Callable[..., Any]:
    """Compile a function at its first call, and keep the machine code on disk for later processes.

    A kernel does not check its indexes, so it must check every number that comes from a file before using it as one.
    """
    compiled = numba.njit(function, nogil=True, error_model="numpy", _nrt=allocates)
    with suppress(RuntimeError):  # no cache folder is writable, so each process compiles for itself
        compiled._cache = _Cache(function)
    return compiled


def in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `kernel` that makes no array and returns none. It is spared counting references, which can double its speed."""
    return kernel(function, allocates=False)


def bound(function: Any, *arguments: Any, like: tuple[Any, ...] = ()) -> partial[Any]:
    """`functools.partial` for a kernel that is called for every batch, which saves up to a tenth of a small one's time.

    Numba does not look at the types again. The remaining arguments must have the very types of those in `like`.
    """
    if numba.config.DISABLE_JIT:
        return partial(function, *arguments)
    examples = (*arguments, *like)
    kinds = [(own.dtype, own.ndim, own.flags.num) if isinstance(own, np.ndarray) else type(own) for own in examples]
    key = (function, *kinds)
    if key not in _entry_points:
        _entry_points[key] = function.compile(tuple(map(numba.typeof, examples)))
    return partial(_entry_points[key], *arguments)


def inlined(function: Function) -> Function:
    """Compile a small function into each kernel that calls it, where a call would cost more than its work.

    It can make no array.
    """
    return numba.njit(function, forceinline=True, error_model="numpy", _nrt=False)


def allow_in_kernels(*functions: Callable[..., Any]) -> None:
    """Like `inlined`, for plain functions from modules that must not load the compiler."""
    for function in functions:
        register_jitable(forceinline=True, error_model="numpy", _nrt=False)(function)


@intrinsic
def _choose(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """An `if` with no branch. In a binary search, the processor would guess half of the branches wrong."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chosen = builder.select(*arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate


@overload(last_at_most, jit_options={"forceinline": True, "_nrt": False})
def _last_at_most(values: Any, wanted: Any) -> Any:
    def search(values: Any, wanted: Any) -> Any:
        position = 0
        size = len(values)
        while size > 1:
            half = size >> 1
            middle = position + half
            position = _choose(values[np.uint64(middle)] <= wanted, middle, position)
            size -= half
        return position

    return search


allow_in_kernels(shifted)
