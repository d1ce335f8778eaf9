"""Numba, for the few inner loops. Importing this module loads the compiler, so only code that samples does.

Set NUMBA_DISABLE_JIT=1 to step through a kernel as plain Python, or NUMBA_BOUNDSCHECK=1 to check every index.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile

Function = TypeVar("Function", bound=Callable[..., Any])


class _Cache(FunctionCache):
    """Keeps a kernel's machine code for as long as none of the package's sources change.

    Numba looks only at the kernel's own file, though the code also holds constants and functions from other files.
    A cache only saves time, so one that cannot be read or written is passed over.
    """

    def __init__(self, function: Callable[..., Any]):
        super().__init__(function)
        self._cache_file = IndexDataCacheFile(self._cache_path, self._impl.filename_base, _digest_of_sources())

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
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


def kernel(function: Function) -> Function:
    """Compile a function at its first call, and keep the machine code on disk for later processes.

    A kernel does not check its indexes, so it must check every number that comes from a file before using it as one.
    """
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # no cache folder is writable, so each process compiles for itself
        compiled._cache = _Cache(function)
    return compiled


def inlined(function: Function) -> Function:
    """Compile a small function into each kernel that calls it, where a call would cost more than its work."""
    return numba.njit(function, forceinline=True, error_model="numpy")
